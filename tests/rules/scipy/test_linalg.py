import warnings

import numpy as np
import pytest
from scipy import linalg as sl
from support import SCIPY, assert_close, central_differences, since

import gradrules as gr

RNG = np.random.default_rng(0)
X, STEP, OTHER = RNG.normal(size=(3, 4, 4))
SHIFT = 9 * np.eye(4)
BAND = 9.0 * (np.arange(3) == 0)[:, None]
STRUCTURES = "gen,sym,her,pos,diagonal,tridiagonal,banded,upper triangular,lower triangular"


def assuming(structure, lower):
    return lambda a: sl.solve(a + SHIFT, a[0], assume_a=structure, lower=lower)


def signless(w, v):
    """The default driver's signs jump with rounding, so differences cannot follow them."""
    return w, v * np.conjugate(v[0])


CASES = {
    **{f"solve {s}": assuming(s, s == "her") for s in STRUCTURES.split(",")},
    "solve transposed": lambda a: sl.solve(
        a.real + SHIFT, a.real, transposed=True, assume_a="upper triangular"
    ),
    "solve stack": lambda a: sl.solve(np.stack([a, a.T]) + SHIFT, a[0], assume_a="pos"),
    "triangular": lambda a: sl.solve_triangular(a + SHIFT, a[0], trans="T", lower=True),
    "triangular unit": lambda a: sl.solve_triangular(a, a[:, :2], trans=2, unit_diagonal=True),
    "banded": lambda a: sl.solve_banded((2, 1), a, a[0]),
    "banded lower": lambda a: sl.solveh_banded(a[:3] + BAND, a, lower=True),
    "banded upper": lambda a: sl.solveh_banded(a[:3] + BAND[::-1], a[0]),
    "cholesky_banded": lambda a: sl.cholesky_banded(a[:3] + BAND, lower=True),
    "cho_solve_banded": lambda a: sl.cho_solve_banded(
        (sl.cholesky_banded(a[:3] + BAND[::-1]), False), a[3]
    ),
    "cholesky": lambda a: sl.cholesky(a + SHIFT),
    "cho_factor": lambda a: sl.cho_factor(a + SHIFT, lower=True)[0],
    "cho_solve": lambda a: sl.cho_solve(sl.cho_factor(a + SHIFT), a[0]),
    "lu": lambda a: sl.lu(a),
    "lu tall": lambda a: sl.lu(a[:, :2], permute_l=True),
    "lu wide": lambda a: sl.lu(a[:3], p_indices=True),
    "lu_solve": lambda a: [sl.lu_solve(sl.lu_factor(a), OTHER + a[0], t) for t in range(3)],
    "lu_solve stack": lambda a: sl.lu_solve(sl.lu_factor(np.stack([a, a.T])), a[0]),
    "qr": lambda a: sl.qr(a[:, :3], mode="economic", pivoting=True),
    "qr r": lambda a: sl.qr(a[:, :2], mode="r"),
    "svd": lambda a: (*sl.svd(a[:3], full_matrices=False), sl.svdvals(a)),
    "eigh": lambda a: signless(*sl.eigh(a, lower=False)),
    "eigh subset": lambda a: sl.eigh(a, a.T + SHIFT, subset_by_index=[1, 2]),
    "eigh types": lambda a: (*sl.eigh(a, a.T + SHIFT, type=2), *sl.eigh(a, a + SHIFT, type=3)),
    "eigvalsh": lambda a: sl.eigvalsh(a, a.T + SHIFT, lower=False),
    "eig": lambda a: (*sl.eig(a), sl.eigvals(a + a.T)),
    "inv": lambda a: (sl.inv(a), sl.det(a), sl.norm(a, 1)),
    "inv definite": lambda a: sl.inv(a + SHIFT, assume_a="pos"),
    "pinv": lambda a: (sl.pinv(a[:3]), *sl.pinv(a, atol=1.0, return_rank=True)),
    "lstsq": lambda a: [sl.lstsq(a[:, :2], a[3])[i] for i in (0, 1, 3)],
    "expm": lambda a: sl.expm(np.stack([a, a.T / 9])),
    "sqrtm": lambda a: sl.sqrtm(a + SHIFT),
    "logm": lambda a: sl.logm(a + SHIFT),
    "sylvester": lambda a: sl.solve_sylvester(a + SHIFT, a[:2, :2], a[:, 2:]),
    "continuous": lambda a: sl.solve_continuous_lyapunov(a - SHIFT, a),
    "discrete": lambda a: sl.solve_discrete_lyapunov(a / 9, a),
    "block_diag": lambda a: sl.block_diag(a[:2], 2.0, a[0, 0], [a[1, 1], 1]),
    "toeplitz": lambda a: (sl.toeplitz(a[0]), sl.toeplitz(a[:2], a[1, :3]), sl.circulant(a[0])),
    "hankel": lambda a: (sl.hankel(a[0]), sl.hankel(a[0], a[1, :2])),
}
# The versions of SciPy from which the plain calls work.
SINCE = {
    **{f"solve {s}": (1, 15) for s in [*STRUCTURES.split(",")[4:], "transposed"]},
    **{"solve stack": (1, 16), "lu_solve stack": (1, 16), "inv definite": (1, 17)},
}
CASES = {name: case for name, case in CASES.items() if SCIPY >= SINCE.get(name, (1, 13))}


def total(result):
    parts = result if isinstance(result, (tuple, list)) else [result]
    flat = np.concatenate([np.ravel(part) for part in parts])
    return np.sum(np.real(flat * np.exp(1j * np.arange(flat.size))))


@pytest.mark.parametrize("kind", ["real", "complex"])
@pytest.mark.parametrize("name", CASES)
def test_value_and_derivatives(name, kind):
    case = CASES[name]

    def f(x):
        return total(case(x if kind == "real" else x + 0.3j * x[::-1]))

    g = gr.overdub(f)
    value, gradient = gr.value_and_gradient(g)(X)
    assert_close(value, f(X), 1e-10)
    slope = central_differences(lambda t: f(X + t * STEP), 0.0, 1e-4)
    assert_close(np.sum(gradient * STEP), slope, 1e-7)
    assert_close(gr.jvp(g, (X,), (STEP,))[1], slope, 1e-7)
    first = gr.gradient(g)
    second = gr.gradient(lambda x: np.sum(first(x) * STEP))(X)
    expected = (first(X + 1e-6 * STEP) - first(X - 1e-6 * STEP)) / 2e-6
    assert_close(second + gradient, expected + gradient, 1e-6)
    calls = []
    prepared = gr.prepare(lambda x: calls.append(1) or first(x), engine="numpy")
    prepared(X)
    assert_close(prepared(X + 0.01 * STEP), first(X + 0.01 * STEP), 1e-9)
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_dtypes_and_shapes(name, dtype, monkeypatch):
    monkeypatch.setitem(globals(), "SHIFT", SHIFT.astype(dtype))
    monkeypatch.setitem(globals(), "BAND", BAND.astype(dtype))
    x = X.astype(dtype)
    found, expected = gr.vjp(gr.overdub(CASES[name]), x)[0], CASES[name](x)
    if not isinstance(expected, (tuple, list)):
        found, expected = [found], [expected]
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-4)
        assert type(b) in (float, int) or a.dtype == b.dtype


def test_eigenvectors_have_scipys_signs():
    assert_close(gr.vjp(gr.overdub(lambda a: sl.eigh(a)[1]), X)[0], sl.eigh(X)[1])


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda a: sl.eig(a, np.ones((4, 4)))[0], "nearly singular"),
        (lambda a: sl.eig(a - a.T, SHIFT)[1], "phases"),
        (lambda a: sl.schur(a, output="complex")[0], "phases"),
        (lambda a: sl.schur(SHIFT + 0 * a)[1], "repeated"),
        (lambda a: sl.schur(a - a.T)[1], "rotation"),
        (lambda a: sl.hessenberg(np.triu(a)), "not unique"),
        (lambda a: sl.ldl(a * 0)[1], "singular"),
        (lambda a: sl.polar(a[:2].T @ a[:2])[0], "full rank"),
        (lambda a: sl.null_space(a[:2]), "projector"),
        (lambda a: sl.qr_update(*sl.qr(a), a[0], a[1]), "Factorise"),
        (lambda a: sl.signm(np.diag(a[0] * [1, 1, 1, 0])), "imaginary axis"),
        (lambda a: sl.fractional_matrix_power(a[:2].T @ a[:2], 0.5), "zero or negative"),
        (lambda a: sl.funm(SHIFT + np.triu(a, 1), np.exp, disp=False)[0], "full set"),
        (lambda a: sl.funm(a - a.T, np.abs), "analytic"),
        (lambda a: sl.solve_continuous_are([[-0.0]], a[:1, :1], [[0.0]], [[1.0]]), "stable"),
        (lambda a: sl.qr(a, mode="raw")[1], "raw"),
        (lambda a: sl.sqrtm(a[:2].T @ a[:2]), "zero or negative"),
        (lambda a: sl.logm(a - a.T - SHIFT - np.triu(a - a.T)), "zero or negative"),
        (lambda a: sl.solve_sylvester(np.triu(a), -np.triu(a), a), "singular"),
        (lambda a: sl.eigh(SHIFT + 0 * a)[1], "repeated"),
    ],
)
def test_refusals(f, message):
    with pytest.raises(gr.NoRuleError, match=message):
        gr.gradient(gr.overdub(lambda a: total(f(a))))(X)


def test_a_replay_checks_that_its_matrix_is_finite():
    inverse = gr.prepare(gr.overdub(lambda a: sl.inv(a)), engine="numpy")
    assert inverse(np.array([[2.0]])) == 0.5
    with pytest.raises(ValueError, match="infs or NaNs"):
        inverse(np.array([[np.inf]]))


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e19, np.float32), (1e-30, np.float32), (1e200, float), (1e-200, float)]
)
def test_a_norm_neither_overflows_nor_underflows(scale, dtype, engine):
    def f(s):
        y = sl.norm((s * np.array([3, 4])).astype(dtype))
        assert type(y) is float
        return y

    both = gr.value_and_gradient(gr.overdub(f))
    prepared = gr.prepare(both, engine=engine)
    prepared(1.0)
    for found in (both(scale), prepared(scale)):
        assert_close(np.divide(found, [scale, 1]), [5, 5], 1e-6)


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-9, 1e-6, 1e-4, 1e-2])
def test_funm_as_eigenvalues_part(gap):
    turn = np.linalg.qr(X).Q
    a = (turn * [1, 1 + gap, 1 + 3 * gap, 2]) @ turn.T
    found, expected = (
        gr.overdub(lambda a, f=f: total(f(a)))
        for f in (lambda a: sl.funm(a, np.exp, 0)[0], sl.expm)
    )
    assert_close(gr.gradient(found)(a), gr.gradient(expected)(a), 1e-9)
    assert_close(gr.hvp(found)(a, STEP), gr.hvp(expected)(a, STEP), 1e-5)


def test_funm_in_a_parameter_of_its_function_alone():
    f = gr.overdub(lambda t: sl.funm(X, lambda z: np.exp(t * z)))
    assert_close(gr.derivative(f)(0.5), X @ sl.expm(X / 2))


def test_riccati_with_scalars():
    """The equation 2 a x - x**2 / r + 1 = 0 has the root r (a + sqrt(a**2 + 1 / r))."""
    found = gr.overdub(lambda p: sl.solve_continuous_are(p[0], 1, 1, p[1])[0, 0])
    expected = gr.hessian(lambda p: p[1] * (p[0] + np.sqrt(p[0] ** 2 + 1 / p[1])))
    for backend in (None, gr.Forward()):
        assert_close(gr.hessian(found, backend=backend)(np.ones(2)), expected(np.ones(2)))


def test_a_refusal_waits_until_the_derivative_is_needed():
    def f(a):
        return sl.orthogonal_procrustes(a[:2], a[:2])[1] + np.sum(sl.schur(a, "complex")[0] != 0)

    assert_close(gr.gradient(gr.overdub(f))(X), 2 * X * (np.arange(4) < 2)[:, None])


def test_a_matrix_does_not_lose_its_class_unseen():
    square = gr.overdub(lambda a: np.asmatrix(a) ** 2)
    with pytest.warns(PendingDeprecationWarning):
        assert_close(gr.vjp(square, X)[0], X @ X)
        with pytest.raises(gr.NoRuleError, match="lose its class"):
            gr.gradient(lambda a: np.sum(square(a) * square(a)))(X)


def test_the_ground_state_of_a_long_chain():
    """With d on the diagonal and e beside it, it is d - 2 e cos(pi / (n + 1))."""
    n = 20_000

    def lowest(p):
        return sl.eigvalsh_tridiagonal(np.full(n, p[0]), np.full(n - 1, p[1]), "i", (0, 0))[0]

    assert_close(gr.gradient(gr.overdub(lowest))(np.ones(2)), [1, -2 * np.cos(np.pi / (n + 1))])


def test_spectral_sums_have_hessians_at_the_identity():
    def f(a):
        by_eigenvalues = np.sum(np.log(sl.eigh(a @ a.T, SHIFT[:2, :2])[0]))
        return by_eigenvalues + np.sum(np.log(sl.svdvals(a)))

    expected = gr.hessian(lambda a: 3 * np.linalg.slogdet(a).logabsdet)(np.eye(2))
    assert_close(gr.hessian(gr.overdub(f))(np.eye(2)), expected)


@pytest.mark.parametrize(
    "f", [sl.expm, lambda a: sl.solve_sylvester(a, a, a), lambda a: sl.polar(a)[0]]
)
@since((1, 15), SCIPY)
def test_empty_matrices(f):
    assert gr.gradient(gr.overdub(lambda a: np.sum(f(a))))(np.zeros((0, 0))).shape == (0, 0)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()], ids=["reverse", "forward"])
@pytest.mark.parametrize("rates", [(1.0, 1.0), (0.3, 0.7), (0.1, 1 / 3)])
def test_a_null_vector_from_lu_whose_last_pivot_vanishes(rates, backend):
    def stationary_odds(x):
        a, b = x
        generator = np.array([[-a, a, 0], [b, -a - b, a], [0, b, -b]])
        lu, _ = sl.lu_factor(generator.T)
        return sl.solve_triangular(lu[:-1, :-1], -lu[:-1, -1])[0]  # (b / a) ** 2

    a, b = rates
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sl.LinAlgWarning)
        found = gr.gradient(gr.overdub(stationary_odds), backend=backend)(np.array(rates))
    assert_close(found, np.array([-2 * b**2 / a**3, 2 * b / a**2]))
