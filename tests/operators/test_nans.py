import inspect
import math
import warnings

import numpy as np
import pytest
from scipy import special, stats

import gradrules as gr

pytestmark = pytest.mark.filterwarnings(
    "ignore:(invalid value|divide by zero|overflow):RuntimeWarning"
)
A = np.array
MODES = {
    "reverse": lambda f: gr.jacobian(f, backend=gr.Reverse()),
    "forward": lambda f: gr.jacobian(f, backend=gr.Forward()),
    "columns": lambda f: gr.jacobian(f, backend=gr.Forward(1)),
    "checkpoint": lambda f: gr.jacobian(gr.checkpoint(f), backend=gr.Reverse()),
    "overdub": lambda f: gr.jacobian(gr.overdub(f), backend=gr.Reverse()),
}
ORDERS = {
    f"{type(outer).__name__} over {type(inner).__name__}": gr.SecondOrder(outer, inner)
    for outer in (gr.Forward(), gr.Reverse())
    for inner in (gr.Forward(), gr.Reverse())
}
each_mode = pytest.mark.parametrize("mode", MODES)
each_order = pytest.mark.parametrize("order", ORDERS)


def eager_and_replayed(derivative, x):
    yield derivative(x)
    fast = gr.prepare(derivative, engine="numpy")
    fast(x + 0.25)
    yield fast(x)
    yield fast(x)


def differences(f, x, h=1e-4):
    steps = h * np.eye(x.size).reshape(x.size, *x.shape)
    columns = [(8 * (f(x + e) - f(x - e)) - f(x + 2 * e) + f(x - 2 * e)) / (12 * h) for e in steps]
    return np.stack(columns, -1).reshape(np.shape(columns[0]) + x.shape)


def told(call, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(*args)
    return result, [w for w in caught if w.category is gr.DerivativeWarning]


W = A([[2.0, 0.5], [0.5, 1]])
ROOTS = {
    "products": lambda d: np.sqrt(d[0] * d[0] + d[1] * d[1]),
    "power": lambda d: np.sum(d**2) ** 0.5,
    "mean": lambda d: np.sqrt(np.mean(np.square(d))),
    "matmul": lambda d: np.sqrt(d @ d),
    "quadratic form": lambda d: np.sqrt(d @ W @ d),
    "einsum": lambda d: np.sqrt(np.einsum("i,ij,j", d, W, d)),
    "weighted": lambda d: np.sqrt(np.sum(1e12 * np.exp(d) * d * d)),
    "moduli": lambda d: np.sqrt(np.sum(np.abs(d * (1 + 2j)) ** 2)),
    "clipped": lambda d: np.sqrt(np.maximum(d @ d, 0)),
    "variance": lambda d: np.sqrt(np.var(d + 1)),
    "chord": lambda d: np.sqrt(2 - 2 * np.cos(d[0] - d[1])),
    "expanded": lambda d: np.sqrt((d + 1) @ (d + 1) - 2 * np.sum(d + 1) + 2),
    "nested": lambda d: np.sqrt(np.sqrt(d @ d) * np.sqrt(d @ d) + d[0] ** 2),
    "smoother": lambda d: (d @ d) ** 0.75,
}


@each_mode
@pytest.mark.parametrize("name", ROOTS)
def test_a_root_of_squares_is_flat_at_zero(name, mode):
    derivative = MODES[mode](lambda x: ROOTS[name](x - 1) + x @ A([3.0, 4]))
    for found in eager_and_replayed(derivative, np.ones(2)):
        assert found.tolist() == [3, 4]


def test_roots_in_other_types():
    assert gr.gradient(gr.overdub(lambda x: math.sqrt(x * x) + x))(0.0) == 1
    found = gr.gradient(lambda x: np.sqrt(x @ x))(np.zeros(2, np.float32))
    assert found.dtype == np.float32 and not found.any()
    assert gr.gradient(lambda z: np.sqrt(np.real(z * np.conj(z))))(0j) == 0


POINTS = A([[0.1, 0], [0.1, 0], [2.3, 2], [0.7, 0.3], [0.7, 0.3], [0.1, 0]])


def distances(z):
    return np.sqrt(((z[:, None] - z) ** 2).sum(-1))


def matern(r):
    return np.sum(np.arange(1.0, 7) * (1 + r) * np.exp(-r))


SQUARES = distances(POINTS) ** 2
LOGITS, EDGES = A([0.3, -np.inf, 1.2]), A([-np.inf, 0.5, 1, np.inf])


def by_hand(logits):
    terms = np.exp(logits)
    return terms / terms.sum()


def binned(cdf):
    return lambda p: np.sum(np.log(np.diff(cdf((EDGES - p[0]) / p[1]))))


SMOOTH = {
    "length scale": lambda p: p[0] * matern(distances(POINTS / p[1])),
    "length scales": lambda p: np.sum(np.exp(-distances(POINTS * p))),
    "weights": lambda p: matern(np.sqrt((POINTS[:, None] - POINTS) ** 2 @ p)),
    "scaled squares": lambda p: matern(np.sqrt(p[0] * SQUARES / p[1] ** 2)),
    "steep power": lambda p: np.sum((SQUARES / p[1]) ** (p[0] / 2)),
    "own distances": lambda p: np.sum(distances(np.stack([np.cos(p - 0.7), np.sin(p - 0.7)], 1))),
    "softmax": lambda p: special.softmax(LOGITS * p[0] / p[1])[0],
    "by hand": lambda p: by_hand((LOGITS + p[0]) / p[1]) @ A([1.0, 2, 3]),
    "logsumexp": lambda p: special.logsumexp(LOGITS / p[1]) * p[0],
    "log_softmax": lambda p: special.log_softmax(LOGITS / p[1])[2] * p[0],
    "entropy": lambda p: np.sum(special.entr(by_hand(LOGITS * p[0] / p[1]))),
    "root of a probability": lambda p: np.sum(np.sqrt(by_hand(LOGITS * p[0] / p[1]))),
    "logaddexp": lambda p: np.logaddexp(-np.inf * p[0], p[1] * p[0]),
    "einsum": lambda p: np.sum(np.exp(np.einsum("i,j", p, LOGITS))),
    "ndtr": binned(special.ndtr),
    "log_ndtr": binned(lambda z: np.exp(special.log_ndtr(z))),
    "expit": binned(special.expit),
    "logistic": binned(lambda z: 1 / (1 + np.exp(-z))),
    "erf": binned(special.erf),
    "tanh": binned(np.tanh),
    "arctan": binned(np.arctan),
    "arctan2": binned(lambda z: np.arctan2(1, -z)),
    "gumbel": binned(lambda z: np.exp(-np.exp(-z))),
    "stdtr": binned(lambda z: special.stdtr(4, z)),
    "gammainc": lambda p: special.gammainc(2.5, A([0, 1, np.inf]) * p[0] / p[1]).sum(),
    "weibull": lambda p: np.exp(-((A([0, 1, np.inf]) / p[1]) ** p[0])).sum(),
    "log-logistic": lambda p: special.expit(p[0] * np.log(A([0, 1, np.inf]) / p[1])).sum(),
    "geometric": lambda p: np.sum(p[0] ** A([1, 2, np.inf])) * p[1],
}
P = A([0.7, 1.3])


@each_mode
@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_through_a_singular_term(name, mode):
    f = SMOOTH[name]
    for found in eager_and_replayed(MODES[mode](gr.overdub(f)), P):
        np.testing.assert_allclose(found, differences(f, P), 1e-7, 1e-9)


@each_order
@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives_through_a_singular_term(name, order):
    f = SMOOTH[name]
    want = differences(lambda p: differences(f, p, 1e-3), P, 1e-3)
    for found in eager_and_replayed(gr.hessian(gr.overdub(f), backend=ORDERS[order]), P):
        np.testing.assert_allclose(found, want, 1e-6, 1e-7)


@pytest.mark.parametrize("name", ["length scale", "softmax", "ndtr", "entropy", "weibull"])
def test_third_derivatives_and_sparse_ones(name):
    f = gr.overdub(SMOOTH[name])
    hessian = gr.hessian(f)
    np.testing.assert_allclose(gr.jacobian(hessian)(P), differences(hessian, P), 1e-6, 1e-8)
    np.testing.assert_allclose(gr.hessian(f, backend=gr.Sparse())(P).toarray(), hessian(P))


def test_one_row_is_mended_beside_a_pole():
    def f(x):
        return np.stack([np.sqrt(x[0] * x[0]) + 2 * x[1], np.sqrt(x[1]), x[0] - np.inf])

    found = gr.jacobian(f, backend=gr.Reverse())(np.zeros(2))
    assert found.tolist() == [[0, 2], [0, np.inf], [1, 0]]


@pytest.mark.parametrize("engine", ["numpy", "auto"])
def test_a_replay_follows_the_singular_elements(engine):
    fast = gr.prepare(gr.gradient(lambda z: np.sum(np.sqrt(np.sum(z * z, 1)))), engine=engine)
    for z in ([[3, 4], [0, 0]], [[0, 0], [0, 2]], [[1, 0], [0, 1]], [[3, 4], [0, 0]]):
        z = A(z, float)
        want = z / np.maximum(np.linalg.norm(z, axis=1, keepdims=True), 1)
        np.testing.assert_allclose(fast(z), want)


def test_large_arrays_whose_values_the_sweep_frees():
    logits = np.where(np.arange(5000) % 2, -np.inf, 1.0)
    found = gr.gradient(lambda t: np.sum(np.exp(logits / t)))(2.0)
    assert found == pytest.approx(-2500 * math.exp(0.5) / 4)
    rng = np.random.default_rng(0)
    found, caught = told(gr.gradient(lambda t: np.sum(np.exp(logits / t)) * rng.random()), 2.0)
    assert np.isnan(found) and caught


@each_mode
def test_a_root_of_a_variable_stays_infinite(mode):
    assert MODES[mode](np.sqrt)(0.0) == np.inf
    assert MODES[mode](lambda x: np.sqrt(x * x) + np.sqrt(x))(1.0) == 1.5


# Each has a finite value at 0, but not the slope 0.
HIDDEN = {
    "square of a root": lambda x: np.sqrt(x) * np.sqrt(x),
    "cusp": lambda x: np.sqrt(np.abs(x)),
    "cusp of a norm": lambda x: np.sqrt(np.linalg.norm(np.stack([x, x]))),
    "root of a root": lambda x: np.sqrt(np.sqrt(x * x)),
    "rough power": lambda x: np.sqrt(x**1.5),
    "small cusp": lambda x: np.sqrt(x * x + 1e-20 * np.abs(x)),
    "fourth root": lambda x: (x * x) ** 0.25,
    "cube root": lambda x: np.cbrt(x**3),
    "through a pole": lambda x: np.exp(np.log(x)),
    "scaled pole": lambda x: np.arctan(2 / x * (x + 1)),
    "steep after a pole": lambda x: np.cbrt(np.exp(3 * np.log(x))),
    "pole after a root": lambda x: np.cbrt(np.sqrt(x * x)),
    "infinity over zero": lambda x: np.arctan(np.inf / x),
    "two zero factors": lambda x: np.cbrt(x * x * x),
}


@each_mode
@pytest.mark.parametrize("name", HIDDEN)
def test_a_slope_that_is_not_known_stays_nan_and_is_told(name, mode):
    derivative = MODES[mode](HIDDEN[name])
    fast = gr.prepare(derivative, engine="numpy")
    fast(np.float64(1))
    for call in (derivative, fast, fast):
        found, caught = told(call, np.float64(0))
        assert np.isnan(found) and len(caught) == 1
    fast(np.float64(2))


MOVING = {
    "square": lambda x: np.cos(np.sqrt(x * x)),
    "quartic": lambda x: np.sqrt(x**4),
    "square of a square": lambda x: np.sqrt((x * x) ** 2),
    "residuals": lambda x: np.sqrt(np.stack([x * x, 0 * x]) @ np.stack([x * x, 0 * x])),
    "expanded": lambda x: np.cos(np.sqrt((x + 1) * (x + 1) - 2 * (x + 1) + 1)),
}


@each_order
@pytest.mark.parametrize("name", MOVING)
def test_a_second_derivative_at_a_root_that_moves_is_nan_and_told(name, order):
    found, caught = told(gr.hessian(MOVING[name], backend=ORDERS[order]), 0.0)
    assert np.isnan(found) and caught


def angle(t):
    harmless = np.sqrt(np.where(t > 1, t, 0.0)) + np.sqrt(t * t)
    turned = np.arccos(np.cos(t))
    return np.sum(harmless + turned * turned)


@pytest.mark.parametrize("mode", [*MODES, "gradient", "hessian"])
def test_the_warning_names_the_operation_and_its_line_once(mode):
    derivative = (MODES.get(mode) or getattr(gr, mode))(angle)
    fast = gr.prepare(derivative, engine="numpy")
    for call in (derivative, fast, fast):
        (warning,) = told(call, np.zeros(3))[1]
        line = inspect.getsourcelines(angle)[1] + 2
        assert (warning.filename, warning.lineno) == (__file__, line)
        assert f"test_nans.py:{line}, np.arccos" in str(warning.message)


def test_the_warning_does_not_run_the_function_again():
    calls = []
    assert told(gr.gradient(lambda t: calls.append(1) or angle(t)), 0.0)[1]
    assert len(calls) == 1


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_no_warning_where_nan_is_due(backend):
    assert np.isnan(gr.gradient(np.sqrt, backend=backend)(-1.0))
    found = gr.jacobian(np.sqrt, backend=backend)(A([-1.0, 4]))
    assert np.isnan(found[0, 0]) and found[1, 1] == 0.25
    assert np.isnan(gr.jvp(np.sin, (1.0,), (np.nan,), backend=backend)[1])
    assert np.isnan(gr.vjp(np.sin, 1.0)[1](np.nan)[0])


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_each_output_is_judged_alone(backend):
    f = gr.jacobian(lambda x: np.stack([np.log(x[0]), angle(x[1])]), backend=backend)
    assert told(f, A([-1.0, 0]))[1]


def test_debug_nans_raises_instead_and_passes_what_is_mended():
    with gr.debug_nans():
        assert gr.gradient(lambda x: np.sqrt(x * x))(0.0) == 0
        with pytest.raises(FloatingPointError, match=r"np\.arccos"):
            gr.gradient(angle)(0.0)


def test_a_program_has_no_guard_for_the_warning():
    program = gr.trace(gr.gradient(lambda x: np.sum(np.sqrt(x * x))), np.ones(2))
    assert "guard" not in str(program)


FAMILIES = {
    **dict.fromkeys("norm cauchy laplace logistic uniform halfnorm halfcauchy expon".split(), ()),
    **dict.fromkeys("rayleigh gumbel_l gumbel_r".split(), ()),
    **dict.fromkeys("t lognorm gamma chi2 invgamma weibull_min pareto genextreme".split(), (0.5,)),
    **{"beta": (0.5, 3), "f": (4, 5), "truncnorm": (-1, np.inf)},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_distributions_at_infinite_bounds_and_at_zero(name):
    dist, x = getattr(stats, name), A([-np.inf, 0, 0.6, 1.9, np.inf])

    def f(p):
        moved, scaled = dist(*FAMILIES[name], p[0] / 2, p[1]), dist(*FAMILIES[name], 0, p[1])
        return np.sum(moved.cdf(x) + scaled.sf(x) ** 2 + np.exp(2 * moved.logcdf(x)))

    for mode in ("reverse", "forward"):
        np.testing.assert_allclose(MODES[mode](gr.overdub(f))(P), differences(f, P), 1e-6, 1e-9)
    want = differences(lambda p: differences(f, p, 1e-3), P, 1e-3)
    np.testing.assert_allclose(gr.hessian(gr.overdub(f))(P), want, 1e-5, 1e-7)


def test_a_large_root_of_zero_needs_no_second_run():
    calls, squares = [], np.arange(5000.0)
    found = gr.gradient(lambda s: calls.append(1) or np.sum(np.sqrt(squares * s)))(1.0)
    assert found == pytest.approx(np.sqrt(squares).sum() / 2) and len(calls) == 1


@each_order
def test_both_levels_of_a_hessian_give_one_warning(order):
    def f(p):
        return np.sum((1 / (1 + (p[0] / A([0, 1, np.inf])) ** p[1])) ** 2)

    with pytest.warns(gr.DerivativeWarning, match="NaN") as seen:
        gr.hessian(f, backend=ORDERS[order])(A([0.3, 2]))
    assert [each.category for each in seen].count(gr.DerivativeWarning) == 1


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize("f", [lambda x: 1 / (1 + np.exp(x)), lambda x: 2 / np.cosh(x) ** 2])
def test_an_exponential_that_overflows_has_a_flat_reciprocal(f, backend):
    slopes = gr.gradient(lambda x: np.sum(f(x) + x), backend=backend)
    assert slopes(np.array([900.0, 1000.0])).tolist() == [1, 1]
