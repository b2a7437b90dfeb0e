"""Sparse matrices as arguments, results and tangents."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import spsolve

import gradrules as gr

X = np.array([1.0, 2, 3, 4])
# A duplicate at (0, 0), an explicit zero at (3, 1), and no order.
ROW, COL = np.array([0, 0, 0, 1, 2, 2, 3, 3]), np.array([2, 0, 0, 1, 2, 1, 3, 1])
DATA = np.array([1.0, 2, 3, 4, 5, 1, 6, 0])
COO = sp.coo_array((DATA, (ROW, COL)), shape=(4, 4))
STORED = sp.coo_array((np.ones(8), (ROW, COL))).toarray() != 0
MATRICES = {
    **{f: (COO.copy().asformat(f), STORED) for f in ("coo", "csr", "csc", "lil", "dok")},
    "raw": (sp.csr_matrix((DATA, COL, [0, 3, 4, 6, 8])), STORED),
    "unsorted": (sp.csr_array((np.delete(DATA, 1), np.delete(COL, 1), [0, 2, 3, 5, 7])), STORED),
    "bsr": (COO.tobsr((2, 2)), np.ones((4, 4), bool)),
    "dia": (
        sp.dia_array(([[0, 0, 1.0, 2], [4, 5, 6, 7]], [2, 0]), shape=(4, 4)),
        np.eye(4, dtype=bool) | np.eye(4, k=2, dtype=bool),
    ),
}
each_matrix = pytest.mark.parametrize(("A", "stored"), MATRICES.values(), ids=MATRICES)
BACKENDS = [None, gr.Forward(), gr.FiniteDifference()]


def loss(A):
    return np.sum((A @ X) ** 2)


def loss_gradient(A):
    return 2 * np.outer(A @ X, X)


@each_matrix
@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient(A, stored, backend):
    found = gr.gradient(loss, backend=backend)(A)
    assert type(found) is type(A)
    assert_allclose(found.toarray(), loss_gradient(A) * stored, 1e-6)


@each_matrix
@pytest.mark.filterwarnings("error")
def test_prepared(A, stored):
    fast = gr.prepare(gr.gradient(lambda p: loss(p["A"])))
    for k in range(1, 40):  # more often than it would trace
        B = k * A
        want = gr.gradient(loss)(B).toarray()
        assert_allclose(fast({"A": B})["A"].toarray(), want)


@each_matrix
def test_products_and_jacobians(A, stored):
    V = np.arange(16.0).reshape(4, 4) * stored
    for tangent in (V, sp.csc_matrix(V)):
        assert_allclose(gr.jvp(lambda A: A @ X, (A,), (tangent,))[1], V @ X)
        assert_allclose(gr.hvp(loss)(A, tangent).toarray(), loss_gradient(V) * stored)
    assert_allclose(gr.jacobian(lambda A: A @ X)(A), np.eye(4)[:, :, None] * X * stored)
    assert_allclose(np.tensordot(gr.hessian(loss)(A), V), loss_gradient(V) * stored)
    value, pullback = gr.vjp(lambda A: 2 * A, A)
    assert_allclose(value.toarray(), 2 * A.toarray())
    assert_allclose(pullback(np.ones((4, 4)))[0].toarray(), 2 * stored)


def test_unsorted_entries_keep_their_order():
    A = MATRICES["unsorted"][0]
    assert_allclose(gr.gradient(lambda A: np.sum(A.data**2))(A).data, 2 * A.data)


def test_direction_outside_the_pattern_is_told():
    with pytest.raises(gr.TangentError, match=r"element \(0, 1\)"):
        gr.jvp(loss, (COO,), (np.ones((4, 4)),))


def test_result_with_duplicates():
    f = gr.overdub(lambda d: sp.coo_array((d**2, (ROW, COL)), shape=(4, 4)))
    want = np.zeros((4, 4, 8))
    want[ROW, COL, range(8)] = 2 * DATA
    for backend in BACKENDS:
        assert_allclose(gr.jacobian(f, backend=backend)(DATA), want, atol=1e-6)
    assert_allclose(gr.derivative(lambda t: f(t * DATA))(1.0).toarray(), 2 * f(DATA).toarray())
    fast = gr.prepare(f)
    for data in (DATA, DATA + 1):
        assert type(fast(data)) is sp.coo_array
        assert_allclose(fast(data).toarray(), f(data).toarray())


def on_pattern(A, w, u):
    at = A.tocoo()
    return sp.csr_array((-w[at.row] * u[at.col], (at.row, at.col)), A.shape)


TANGENTS = {
    "pattern": on_pattern,
    "dense": lambda A, w, u: -np.outer(w, u),
    "wider": lambda A, w, u: sp.lil_matrix(-np.outer(w, u)),
}


def solver(tangent):
    @gr.grad
    def solve(A, b):
        u = solve(A, b) if isinstance(A @ b, gr.Tracked) else spsolve(sp.csc_array(A), b)

        def pullback(g):
            w = solve(A.T, g)
            return tangent(A, w, u), w

        return u, pullback

    return solve


@each_matrix
@pytest.mark.parametrize("tangent", TANGENTS.values(), ids=TANGENTS)
def test_pullback_is_projected(A, stored, tangent):
    solve = solver(tangent)

    def dense(A):
        return gr.gradient(lambda M: np.linalg.solve(M, X).sum())(A.toarray())

    def f(A):
        return solve(A, X).sum()

    for backend in BACKENDS[:2]:
        assert_allclose(gr.gradient(f, backend=backend)(A).toarray(), dense(A) * stored)
    fast = gr.prepare(gr.gradient(f))
    fast(A)
    B = A.copy()
    B *= 2
    assert_allclose(fast(B).toarray(), gr.gradient(f)(B).toarray())


def test_rule_to_second_order():
    solve = solver(TANGENTS["dense"])

    def build(x):
        return COO + sp.diags_array(x)

    want = gr.hessian(lambda x: np.linalg.solve(COO.toarray() + np.diag(x), X).sum())(X)
    assert_allclose(gr.hessian(gr.overdub(lambda x: solve(build(x), X).sum()))(X), want)


@pytest.mark.parametrize("opaque", [False, True])
def test_rule_returns_a_matrix(opaque):
    @gr.grad(opaque=opaque)
    def assemble(d):
        return sp.coo_array((d, (ROW, COL)), shape=(4, 4)), lambda g: (g.toarray()[ROW, COL],)

    def f(d):
        return loss(assemble(d))

    want = loss_gradient(COO)[ROW, COL]
    for backend in BACKENDS:
        assert_allclose(gr.gradient(f, backend=backend)(DATA), want, 1e-6)
    fast = gr.prepare(gr.gradient(f))
    fast(DATA + 1)
    assert_allclose(fast(DATA), want)


def test_constant_keeps_its_identity():
    seen = []

    @gr.grad
    def times(A, x):
        seen.append(A)
        return A.toarray() @ x, lambda g: (None, A.toarray().T @ g)

    def f(x, A):
        return np.sum(times(A, x) ** 2)

    gr.hessian(f)(X, COO)
    assert seen and all(A is COO for A in seen)
    assert COO.nnz == 8


def test_implicit_rule():
    @gr.grad_from_rule(rule=gr.implicit_rule(lambda u, A, b: A @ u - b))
    def solve(A, b):
        return spsolve(A, b)

    A, dense = COO.tocsr(), COO.toarray()
    want = gr.gradient(lambda M: np.linalg.solve(M, X).sum())(dense) * STORED
    assert_allclose(gr.gradient(lambda A: solve(A, X).sum())(A).toarray(), want)
    assert_allclose(gr.jacobian(lambda b: solve(A, b))(X), np.linalg.inv(dense), atol=1e-14)
