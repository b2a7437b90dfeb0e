"""Sparse solvers and eigensolvers: their operands, their costs and their failures."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse import linalg
from support import assert_close, foreign

import gradrules as gr
from gradrules.rules.scipy.sparse import eigen

X = np.array([0.7, 1.3, 0.4, 2.1, 0.9])
M = np.diag(4 + np.arange(5.0)) - np.eye(5, k=1) - np.eye(5, k=-1)
G = M + np.eye(5, k=2)
B = np.cos(np.arange(5.0))


def gradient(f, x=X):
    return gr.gradient(gr.overdub(f))(x)


def along(f, v, x=X):
    return gr.jvp(gr.overdub(f), (x,), (v,))[1]


def chain(n):
    return sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n)).tocsr()


@pytest.mark.parametrize(
    "solve",
    [
        lambda A: linalg.spsolve(A, B),
        lambda A: (lu := linalg.splu(A)).solve(lu.solve(B), "T"),
        lambda A: linalg.factorized(A)(B),
    ],
)
def test_matrix_is_factorised_once(solve, monkeypatch):
    def f(x):
        return np.sum(solve((sp.csr_array(G) + sp.diags_array(x)).tocsc()) ** 2)

    def counted(*args, **kwargs):
        calls.append(1)
        return factorise(*args, **kwargs)

    superlu = scipy.sparse.linalg._dsolve._superlu
    calls, factorise = [], superlu.gstrf
    monkeypatch.setattr(superlu, "gstrf", counted)
    gr.hvp(gr.overdub(f))(X, B)
    assert len(calls) == 1
    fast, expected = gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy"), gradient(f, X + 1)
    fast(X)
    calls.clear()
    assert_close(fast(X + 1), expected)
    assert len(calls) == 1


def test_singular_matrix_is_told_as_by_scipy():
    with pytest.warns(linalg.MatrixRankWarning):
        gr.vjp(gr.overdub(lambda x: linalg.spsolve(sp.diags_array(x - X[0]).tocsr(), B)), X)
    with pytest.raises(RuntimeError, match="singular"):
        gradient(lambda x: linalg.splu(sp.diags_array(x - X[0]).tocsc()).shape[0] * x[0])


def test_triangular_solve_with_a_unit_diagonal():
    def f(x):
        U = sp.csr_array(np.triu(G) * x)
        return linalg.spsolve_triangular(U, B, lower=False, unit_diagonal=True).sum()

    expected = gr.gradient(lambda x: np.linalg.solve(np.triu(G, 1) * x + np.eye(5), B).sum())(X)
    assert_close(gradient(f), expected)


def test_guess_and_preconditioner_have_no_derivative():
    def f(x):
        return linalg.cg(M, B * x[0], x0=x, M=np.diag(x**2))[0].sum()

    assert_close(gradient(f), np.eye(5)[0] * np.linalg.solve(M, B).sum(), 1e-9)


class Shifted(linalg.LinearOperator):
    def __init__(self, x):
        super().__init__(float, (5, 5))
        self.x = x

    def _matvec(self, v):
        out = np.zeros(5)
        out[:] = G @ v + self.x * v
        return out


OPERANDS = {
    "dense": lambda x: G + np.diag(x),
    "subclass": Shifted,
    "wrong rmatvec": lambda x: linalg.LinearOperator((5, 5), lambda v: G @ v + x * v, np.flip),
    "product": lambda x: linalg.aslinearoperator(sp.csr_array(G + np.diag(x)) / 2).T.H * 2,
}


@pytest.mark.parametrize("make", OPERANDS.values(), ids=OPERANDS)
def test_operands(make):
    def f(x):
        return np.abs(linalg.gmres(make(x), B, rtol=1e-12)[0]).sum()

    expected = gr.gradient(lambda x: np.abs(np.linalg.solve(G + np.diag(x), B)).sum())(X)
    assert_close(gradient(f), expected, 1e-9)
    assert_close(along(f, B), expected @ B, 1e-9)


def test_foreign_operator_with_a_tracked_right_side():
    A = linalg.LinearOperator((5, 5), lambda v: foreign(M @ foreign(v)))
    assert_close(gradient(lambda b: linalg.cg(A, b)[0] @ B), np.linalg.solve(M, B), 1e-9)


def test_operator_that_changes_after_the_solve():
    def f(b):
        matrix = M.copy()
        x = linalg.cg(linalg.LinearOperator((5, 5), lambda v: matrix @ v), b)[0]
        matrix *= 2
        return x @ B

    assert_close(gradient(f), np.linalg.solve(M, B), 1e-9)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 1e-4), (np.complex128, 1e-6)])
def test_other_dtypes(dtype, tol):
    def loss(solve):
        def f(x):
            A = (G * (1 + 0.5j if dtype is np.complex128 else 1) + np.diag(x)).astype(dtype)
            return np.real(solve(A, (B * x).astype(dtype)).sum() * (1 + 2j))

        return f

    expected = gr.gradient(loss(np.linalg.solve))(X)
    for solve in (
        lambda A, b: linalg.gmres(A, b)[0],
        lambda A, b: linalg.lsqr(A, b, iter_lim=20)[0],
    ):
        assert_close(gradient(loss(solve)), expected, tol)


def test_solve_that_did_not_converge():
    with pytest.raises(gr.NoRuleError, match="cg did not converge"):
        gradient(lambda b: linalg.cg(M, b, maxiter=1)[0].sum())
    with pytest.raises(gr.NoRuleError, match="lsqr did not converge"):
        gradient(lambda b: linalg.lsqr(M, b, iter_lim=1)[0].sum())


def test_unfinished_solve_depends_on_its_guess():
    for derivative in (gradient, lambda f: along(f, B)):
        with pytest.raises(gr.NoRuleError, match="did not converge"):
            derivative(lambda x: linalg.cg(M, B, x0=x, maxiter=1)[0].sum())
        assert not derivative(lambda x: linalg.cg(M, B, x0=x)[0].sum()).any()


def test_singular_system_has_a_derivative_only_in_its_range():
    L = 5 * np.eye(5) - 1

    def solution(x):
        return linalg.cg(L * x[0], x - x.mean())[0]

    def difference(x):
        return solution(x) @ [1, -1, 0, 0, 0]

    assert_close(gradient(difference), gr.gradient(lambda x: (x[0] - x[1]) / (5 * x[0]))(X), 1e-9)
    with pytest.raises(gr.NoRuleError, match="residual"):
        gradient(lambda x: solution(x)[0])
    with pytest.raises(gr.NoRuleError, match="full rank"):
        along(lambda x: linalg.lsqr(np.outer(B, x), B)[0], B)


def test_prepared_solve_is_traced_once_and_checks_each_replay():
    def f(x):
        runs.append(1)
        A = sp.csr_array(M) + sp.diags_array(x)
        return linalg.cg(A, B, M=sp.diags_array(1 / A.diagonal()), maxiter=9)[0].sum()

    runs, fast = [], gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy")
    fast(X)
    count = len(runs)
    expected = gr.gradient(lambda x: np.linalg.solve(M + np.diag(x), B).sum())(2 * X)
    assert_close(fast(2 * X), expected, 1e-4)
    assert len(runs) == count
    with pytest.raises(gr.NoRuleError, match="converge"), np.errstate(all="ignore"):
        fast(X * np.nan)


@pytest.mark.parametrize("as_operator", [False, True])
def test_modes_of_a_long_chain(as_operator):
    """The potential is tracked, and first-order perturbation theory gives the answer."""
    n, potential = 250, np.zeros(250)
    potential[100] = 3
    w, v = np.linalg.eigh(chain(n).toarray() + np.diag(potential))

    def f(x):
        A = chain(n) + sp.diags_array(x)
        w, v = linalg.eigsh(linalg.aslinearoperator(A) if as_operator else A, 1, which="LA")
        return w[0] + v[101, 0] ** 2

    shift = v[:, :-1] @ (v[101, :-1] / (w[-1] - w[:-1])) * v[:, -1]
    assert_close(gradient(f, potential), v[:, -1] ** 2 + 2 * v[101, -1] * shift, 1e-9, 1e-9)


def test_values_alone_keep_scipys_order():
    def values(x):
        A = M + np.diag(x) - 7 * np.eye(5)
        w = linalg.eigsh(A, 3, return_eigenvectors=False)
        return np.concatenate([w, linalg.svds(A, 2, return_singular_vectors=False)])

    assert_close(along(values, B), (values(X + 1e-5 * B) - values(X - 1e-5 * B)) / 2e-5, 1e-7)


def test_complex_hermitian_modes():
    def matrix(x):
        return M + np.diag(x) + 1j * x[0] * (np.eye(5, k=1) - np.eye(5, k=-1))

    def f(x, size=abs):
        w, v = linalg.eigsh(matrix(x), 1)
        return w[0] + size(v[3, 0])

    def dense(x):
        w, v = np.linalg.eigh(matrix(x))
        return w[-1] + abs(v[3, -1])

    assert_close(gradient(f), gr.gradient(dense)(X), 1e-9)
    with pytest.raises(gr.NoRuleError, match="phase"):
        gradient(lambda x: f(x, np.real))


def test_repeated_eigenvalues():
    def pairs(x, k=3):
        return linalg.eigsh(np.diag([1.0, 2, 5, 5, 9]) + x[0] * M, k, ncv=5, v0=1 + B)

    zero = np.zeros(1)
    assert_close(gradient(lambda x: pairs(x)[0].sum(), zero), [np.trace(M[2:, 2:])])
    for found in (
        gradient(lambda x: pairs(x)[1][3, 2] * pairs(x)[1][4, 2], zero),
        along(lambda x: pairs(x)[1][3, 2] * pairs(x)[1][4, 2], zero + 1, zero),
    ):
        assert_close(found.sum(), -1 / 4)
    for k in (3, 2):  # the other one is found, or not
        with pytest.raises(gr.NoRuleError, match="repeated"):
            gradient(lambda x, k=k: pairs(x, k)[1][:, 0] @ B, zero)


def test_constraints_of_lobpcg_leave_only_the_eigenvalues():
    def pairs(x):
        d = np.arange(1.0, 31)[:, None] ** 2 * x[0]
        start, first = np.ones((30, 1)), np.eye(30, 1)
        return linalg.lobpcg(lambda V: d * V, start, M=lambda V: V / d, Y=first, largest=False)

    assert_close(gradient(lambda x: pairs(x)[0][0], X[:1]), [4], 1e-6)
    with pytest.raises(gr.NoRuleError, match="Y="):
        gradient(lambda x: pairs(x)[1][1, 0])


def test_eigsh_of_a_matrix_that_is_not_symmetric():
    with pytest.raises(gr.NoRuleError, match="symmetric"):
        gradient(lambda x: linalg.eigsh(G + np.diag(x), 1)[0][0])


@pytest.mark.filterwarnings("ignore:Trace of LinearOperator")
@pytest.mark.parametrize("wrap", [sp.csr_array, linalg.aslinearoperator])
@pytest.mark.parametrize("scale", [0.0, -3 + 8j])
def test_action_of_the_exponential(wrap, scale):
    def matrix(x):
        return scale * (G - 4 * np.eye(5)) + np.diag(x - X) @ G

    def f(x):
        return np.sum(linalg.expm_multiply(wrap(matrix(x)), np.outer(B, x[:2])).real)

    expected = gradient(lambda x: np.sum((scipy.linalg.expm(matrix(x)) @ np.outer(B, x[:2])).real))
    assert_close(gradient(f), expected, 1e-10)


LARGEST = {
    "eigsh": lambda A: linalg.eigsh(A, 1, v0=np.ones(8))[0][0],
    "svds": lambda A: linalg.svds(A, 1, v0=np.ones(8))[1][0],
    "lobpcg": lambda A: linalg.lobpcg(A, np.ones((8, 1)), maxiter=100)[0][0],
}


@pytest.mark.parametrize("name", LARGEST)
def test_a_k_that_splits_a_tie_is_told_if_the_copies_part(name):
    largest, values = LARGEST[name], np.array([1.0, 2, 3, 4, 5, 6, 9, 9])
    with pytest.warns(gr.DerivativeWarning, match="only some copies"):
        gradient(lambda d: largest(np.diag(d)), values)
    assert gradient(lambda scale: largest(scale * np.diag(values)), 1.0) == pytest.approx(9)


@pytest.mark.parametrize("solve", [linalg.eigsh, linalg.eigs])
def test_a_split_tie_does_no_harm_to_the_other_values(solve):
    def largest(d):
        w = solve(np.diag(d), 2, v0=np.ones(8), return_eigenvectors=False).real
        return w[np.argmax(w)]

    assert_close(gradient(largest, np.array([1.0, 2, 3, 4, 5, 7, 7, 9])), np.eye(8)[-1], 1e-9, 1e-9)


def test_a_run_for_the_vectors_must_find_the_same_values():
    f = gr.overdub(lambda w: eigen._in_order(np.array([1.0, 2]), w)[0])
    for backend in (gr.Reverse(), gr.Forward()):
        assert_close(gr.jacobian(f, backend=backend)(np.array([2.0, 1])), [0, 1])
        with pytest.raises(gr.NoRuleError, match="found other values"):
            gr.jacobian(f, backend=backend)(np.array([3.0, 1]))


def test_a_faint_singular_value_is_not_taken_for_zero():
    def values(scale):
        return linalg.svds(scale * np.diag([1, 1e-7, 1e-12, 0]), 2, v0=np.ones(4))[1]

    assert gradient(lambda scale: np.max(values(scale)), 1.0) == pytest.approx(1)
    with pytest.raises(gr.NoRuleError, match="so small"):
        gradient(lambda scale: np.min(values(scale)), 1.0)
