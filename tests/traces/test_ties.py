"""Decisions on a knife's edge are told in every mode, and no others are."""

import bisect
import math
import warnings

import numpy as np
import pytest
import scipy
from scipy import integrate, special

import gradrules as gr
from gradrules.testing import check_gradient

X = np.array([0.3, 0.7, 1.1])
ZERO = np.zeros(3)
Y = np.array([2.0, 3.0, 5.0])


def total(f):
    return lambda x: np.sum(f(x))


MODES = {
    "reverse": lambda f: gr.gradient(total(f)),
    "rows": lambda f: gr.jacobian(f, backend=gr.Reverse()),
    "columns": lambda f: gr.jacobian(f, backend=gr.Forward()),
    "chunks": lambda f: gr.jacobian(f, backend=gr.Forward(1)),
    "long jvp": lambda f: lambda x: gr.jvp(f, (x,), (1e14 * np.abs(x + (x == 0)) * Y,)),
    "short jvp": lambda f: lambda x: gr.jvp(f, (x,), (1e-14 * np.abs(x + (x == 0)) * Y,)),
    "hessian": lambda f: gr.hessian(total(f)),
    "sparse": lambda f: gr.jacobian(f, backend=gr.Sparse()),
    "checkpoint": lambda f: gr.gradient(total(gr.checkpoint(gr.checkpoint(f)))),
    "overdub": lambda f: gr.gradient(gr.overdub(total(f))),
}


def told(f, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f(*args)
    return [w for w in caught if w.category is gr.DerivativeWarning]


def bisection(x, scale=1.0):
    low, high = 0.0, 5.0
    for _ in range(55):
        middle = (low + high) / 2
        low, high = (low, middle) if scale * (middle**3 - x[1]) > 0 else (middle, high)
    return middle + 0 * x[0]


def newton(x, y=1.0, tolerance=1e-13):
    while abs(y * y - x[1]) > tolerance:
        y = (y + x[1] / y) / 2
    return y + 0 * x[0]


def box_cox(is_zero):
    return lambda x: np.log(Y) + 0 * x[1] if is_zero(x[0]) else (Y ** x[0] - 1) / x[0]


def memo(is_same):
    return lambda x: 1.0 + 0 * x[0] if is_same(x, X) else x @ x


def written(x):
    gaps = np.zeros_like(x)
    gaps[:2] = np.abs(x - X)[:2]
    return x[0] if gaps.max() == 0 else x[1]


def stable(x):
    y, last = x[1], 0.0
    for _ in range(20):
        last, y = y, (y + x[1] / y) / 2
        if y == last or y * y - x[1] == 0:
            break
    return y


def contraction(x):
    y, last = x, x + 1
    while not np.allclose(y, last):
        y, last = np.cos(x * y / 2), y
    return y


def checked(x):
    assert x[0] >= 0
    if not np.isclose(np.sum(x), 0):
        raise ValueError("not centred")
    return x * x


def series(x):
    t = x[0]
    if abs(t) < 1e-8:
        return 1 + t / 2 + t * t / 6
    return np.expm1(t) / t


def symmetric(x):
    a = np.outer(x, Y) + np.outer(Y, x)
    return np.where(a == a.T, a, 0).sum(0)


def repelling(x):
    r = np.abs(x[:, None] - x)
    return np.sum(np.where(r == 0, 0, 1 / np.where(r == 0, 1, r)), axis=0)


def shortcut(w):
    angle = np.linalg.norm(w)
    if angle < 1e-8:
        return np.zeros_like(w)
    return np.sin(angle) * w / angle


def rotation(w):
    angle = np.linalg.norm(w)
    turned = np.cross(w, Y)
    if angle < 1e-8:
        return Y + turned + np.cross(w, turned) * (1 / 2 - angle**2 / 24)
    return Y + np.sin(angle) / angle * turned + (1 - np.cos(angle)) / angle**2 * np.cross(w, turned)


def utility(x):
    g = x[0] + 1
    if abs(g - 1) < 1e-8:
        return g * np.log(Y)
    return g * (Y ** (1 - g) - 1) / (1 - g)


def series_first(x):
    rate = x[0]
    z = 2 * rate
    y = 1 + rate + 2 * rate**2 / 3
    if abs(z) > 1e-6:
        y = np.expm1(z) / z
    return y


def purity(x):
    p = np.abs(x) ** 2
    return np.where(p > 1e-12, p**2 * np.log(np.where(p > 1e-12, p, 1)), 0)


def masked_case(x):
    small = np.abs(x) < 1e-8
    return np.where(small, np.log(Y), (Y**x - 1) / np.where(small, 1, x))


def masked_series(x):
    large = np.abs(x) > 1e-8
    safe = np.where(large, x, 1)
    return np.where(~large, 1 + x / 2 + x**2 / 6, np.expm1(safe) / safe)


def filled_series(x):
    y = 1 + x / 2 + x**2 / 6
    large = np.abs(x) > 1e-8
    y[large] = np.expm1(x[large]) / x[large]
    return y


def roots(x, y):
    while np.any(np.abs(y * y - x) > 1e-12):
        y = (y + x / y) / 2
    return y + 0 * x


def raising(t):
    if t == 0:
        raise ValueError("no formula")
    return (Y**t - 1) / t


def caught(x):
    try:
        return raising(x[0])
    except ValueError:
        return np.log(Y) + 0 * x


def replacing(replace):
    def f(x):
        with np.errstate(invalid="ignore"):
            return replace(np.expm1(x) / x)

    return f


def checked_later(x):
    is_centred = np.isclose(np.sum(x), 0)
    if not is_centred:
        raise ValueError("not centred")
    return x * x


def logged(x):
    history = []
    history.append(np.sum(x != 0))
    return np.logaddexp(0, x)


def small_units(x):
    energy = 6.6e-34 * 3e8 / x[0] - x[1]
    return energy * 1e19 if energy > 3e-19 else 0 * energy


# The function, a point on the edge, and a word of the advice. X + 1 is on no edge.
EDGES = {
    "==": (box_cox(lambda t: t == 0), ZERO, "special case"),
    "!=": (box_cox(lambda t: not t != 0), ZERO, "special case"),
    "truth": (box_cox(lambda t: not t), ZERO, "special case"),
    "in": (box_cox(lambda t: t in (-1, 0)), ZERO, "special case"),
    "isclose": (box_cox(lambda t: np.isclose(t, 0)), ZERO, "special case"),
    "abs": (box_cox(lambda t: abs(t) < 1e-13), ZERO, "special case"),
    "abs, wider": (box_cox(lambda t: abs(t) < 1e-8), ZERO, "special case"),
    "abs, beside": (box_cox(lambda t: abs(t - 1e-9) < 1e-8), ZERO, "special case"),
    "mask": (lambda x: np.where(x == 0.3, 1.0, x), X, "special case"),
    "in array": (lambda x: x[0] if 0.7 in x else x[2], X, "special case"),
    "any": (lambda x: x * x if x.any() else 0 * x, ZERO, "shortcut"),
    "norm": (lambda x: x * x if np.linalg.norm(x) == 0 else x, ZERO, "special case"),
    "dot": (lambda x: x[0] if x @ x == 0 else x[1], ZERO, "special case"),
    "root": (lambda x: x[0] if np.sqrt(np.sum(x * x)) > 0 else x[1], ZERO, "kink"),
    "std": (lambda x: x[0] if x.std() == 0 else x[1], ZERO + 2, "special case"),
    "written": (written, X, "special case"),
    "array_equal": (memo(np.array_equal), X, "memo"),
    "array_equiv": (memo(np.array_equiv), X, "memo"),
    "allclose": (memo(np.allclose), X, "memo"),
    "all": (memo(lambda a, b: (a == b).all()), X, "memo"),
    "tuples": (memo(lambda a, b: tuple(a) == tuple(b)), X, "memo"),
    "largest gap": (memo(lambda a, b: np.max(np.abs(a - b)) < 1e-12), X, "memo"),
    "squares": (memo(lambda a, b: np.sum((a - b) ** 2) == 0), X, "cache"),
    "max": (lambda x: max(x[0], 0 * x[1]), ZERO, "np.maximum"),
    "shared maximum": (lambda x: np.where(x == x.max(), x, 0), np.array([1.0, 2, 2]), "equality"),
    "warm start": (lambda x: newton(x, 0.7**0.5), X, "gr.implicit_rule"),
    "warm start of arrays": (lambda x: roots(x, X**0.5), X, "gr.implicit_rule"),
    "abs, widest": (box_cox(lambda t: abs(t) < 1e-5), ZERO, "special case"),
    "abs, off zero": (box_cox(lambda t: abs(t) < 1e-8), ZERO + 5e-9, "special case"),
    "isclose, off zero": (box_cox(lambda t: np.isclose(t, 0)), ZERO - 2e-16, "special case"),
    "two bounds": (box_cox(lambda t: -1e-8 < t < 1e-8), ZERO, "special case"),
    "rounded": (box_cox(lambda t: round(t, 8) == 0), ZERO, "special case"),
    "sign": (box_cox(lambda t: np.sign(t) == 0), ZERO, "special case"),
    "no series": (shortcut, ZERO, "series"),
    "no series in the gap": (utility, ZERO, "series"),
    "mask of a tolerance": (masked_case, ZERO, "special case"),
    "mask, off zero": (masked_case, np.array([1, 1e-17, 2]), "special case"),
    "all gaps": (memo(lambda a, b: np.all(np.abs(a - b) < 1e-12)), X, "memo"),
    "relative gaps": (memo(lambda a, b: (np.abs(a - b) <= 1e-9 * np.abs(b)).all()), X, "memo"),
    "lists": (memo(lambda a, b: a.tolist() == b.tolist()), X, "memo"),
    "where": (lambda x: np.sum(x[np.where(x)]), X - 0.3, "shortcut"),
    "condition": (lambda x: np.where(x, x, 0), X - 0.3, "shortcut"),
    "flatnonzero": (lambda x: np.sum(x[np.flatnonzero(x)]), X - 0.3, "shortcut"),
    "argwhere": (lambda x: np.sum(x[np.argwhere(x)]), X - 0.3, "shortcut"),
    "astype": (lambda x: x * x.astype(bool), X - 0.3, "shortcut"),
    "logical": (lambda x: x * np.logical_and(Y, x), X - 0.3, "shortcut"),
    "isin": (lambda x: x * ~np.isin(x, [0.0, 9.0]), X - 0.3, "shortcut"),
    "trim_zeros": (lambda x: np.sum(np.trim_zeros(x)), X - 0.3, "shortcut"),
    "poly1d": (lambda x: np.poly1d(x)(2.0), X - 0.3, "np.polyval"),
    "polyadd": (lambda x: np.polynomial.polynomial.polyadd(x, [1.0])[-1], X - 1.1, "np.polyval"),
    "caught": (caught, ZERO, "special case"),
    "nan_to_num": (replacing(lambda r: np.nan_to_num(r, nan=1)), X - 0.3, "0 / 0"),
    "isnan": (replacing(lambda r: np.where(np.isnan(r), 1, r)), X - 0.3, "0 / 0"),
    "isfinite": (replacing(lambda r: np.where(np.isfinite(r), r, 1)), X - 0.3, "0 / 0"),
}
HEALTHY = {
    "maximum": (lambda x: np.where(x == x.max(), x, 0), X),
    "scalar maximum": (lambda x: x[0] if x[2] >= x.max() else x[1], X),
    "nan": (lambda x: np.where(x != x, 0, x), X),
    "masks": (lambda x: np.where(x > 0, x, 0), ZERO),
    "diagonal": (repelling, X),
    "symmetric": (symmetric, X),
    "newton": (newton, X),
    "newton, loosely": (lambda x: newton(x, 0.83, 1e-8), X),
    "until stable": (stable, X),
    "until stable, large": (stable, 1e4 * X),
    "contraction": (contraction, X),
    "wide band": (lambda x: x[0] if np.isclose(x[0], 0.3, atol=0.01) else x[1], X),
    "small input": (lambda x: x[0] if x[0] > 0 else x[1], 1e-20 * X),
    "close to the edge": (lambda x: x[0] if x[0] - 0.3 > 0 else x[1], X + 1e-9),
    "floor": (lambda x: max(x[0], 1e-8 + 0 * x[1]), ZERO),
    "checks": (checked, ZERO),
    "series": (series, ZERO),
    "rectified": (lambda x: np.where(np.maximum(x - 0.5, 0) == 0, x, 0), X),
    "stopped": (lambda x: x[0] if gr.stop_gradient(x[0]) == 0 else x[1], ZERO),
    "infinite": (lambda x: np.where(x + [0, 0, np.inf] == np.inf, 0, x), X),
    "our own": (lambda x: np.sinc(x) + np.nan_to_num(x), ZERO),
    "pivot": (lambda x: x[0] if abs(x[0]) > abs(x[1]) else x[1], 1e-8 * X),
    "limiter": (lambda x: np.where(np.abs(x) < np.abs(x[::-1] * 1.1), x, 0), 1e-8 * X),
    "series first": (series_first, ZERO),
    "mask of squares": (purity, ZERO),
    "rotation": (rotation, ZERO),
    "masked series": (masked_series, ZERO),
    "filled series": (filled_series, ZERO),
    "one root is known": (lambda x: roots(x, np.ones(3)), np.array([0.3, 1, 2])),
    "checked later": (checked_later, ZERO),
    "logged": (logged, ZERO),
    "small units": (small_units, np.array([4e-7, 0, 1])),
    "inner zero": (lambda x: np.poly1d(x)(2.0) + np.trim_zeros(x), X - 0.7),
    "missing data": (lambda x: np.nan_to_num((x - [1, np.nan, 2]) / x), X),
    "rounded for show": (lambda x: [round(x[0], 8), x][1], X),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", EDGES)
def test_an_edge_is_told_once_eagerly_and_in_each_replay(name, mode):
    f, x, advice = EDGES[name]
    derivative = MODES[mode](f)
    (warning,) = told(derivative, x)
    assert advice in str(warning.message) and warning.filename == __file__
    assert f"test_ties.py:{warning.lineno}," in str(warning.message)
    for points in ([X + 1, x, X + 1, x], [x, X + 1, x]):
        fast = gr.prepare(derivative, engine="numpy")
        assert [len(told(fast, point)) for point in points] == [point is x for point in points]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_code_is_not_told(name, mode):
    f, x = HEALTHY[name]
    fast = gr.prepare(MODES[mode](f), engine="numpy")
    assert not told(MODES[mode](f), x) + told(fast, x) + told(fast, x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_a_bisection_is_told_at_any_scale(scale, mode):
    (warning,) = told(MODES[mode](lambda x: bisection(x, scale)), X)
    assert "a search" in str(warning.message) and "gr.implicit_rule" in str(warning.message)
    assert warning.lineno == bisection.__code__.co_firstlineno + 4


@pytest.mark.parametrize("mode", MODES)
def test_single_precision(mode):
    assert told(MODES[mode](bisection), X.astype(np.float32))
    assert not told(MODES[mode](stable), X.astype(np.float32))


def test_only_the_lines_that_move_are_named():
    def f(x):
        a = np.where(x == x.max(), x, 0)
        b = np.where(x == 0.3, 0, x)
        return np.sum(a + b) + (x[1] == 0.7)

    first = f.__code__.co_firstlineno
    for backend in (gr.Reverse(), gr.Forward()):
        assert [w.lineno - first for w in told(gr.gradient(f, backend=backend), X)] == [2, 3]


def test_math_isclose_and_pythons_floats():
    f = gr.overdub(lambda t: 1.0 if math.isclose(t, 1) else math.log(t) / (t - 1))
    assert len(told(gr.gradient(f), 1.0)) == 1 and not told(gr.gradient(f), 1.001)
    assert not told(gr.gradient(gr.overdub(lambda t: float(t) ** 2.0)), 0.0)


def test_the_extra_sweep_changes_no_result():
    def f(x):
        y = x * 1.0
        y[0] = y[1] * y[2]
        if np.linalg.eigh(np.diag(x[[0, 0]]))[1][0, 0] == 1:  # its pullback raises
            y[1] = y[0] ** 2
        return y

    value, pullback = gr.vjp(f, X)
    assert value.tolist() == f(X).tolist()
    assert pullback(np.ones(3))[0] == pytest.approx([0, 1.1 * 2.54, 1 + 0.7 * 2.54])


def test_a_replay_judges_the_direction_that_it_is_given():
    fast = gr.prepare(lambda x, v: gr.jvp(box_cox(lambda t: t == 0), (x,), (v,)))
    assert [len(told(fast, ZERO, v)) for v in np.eye(3)[[1, 0, 2, 0]]] == [0, 1, 0, 1]


@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_a_replay_tells_of_a_tie_that_no_branch_shows(engine):
    for f in (lambda x: np.where(x == x.max(), x, 0), lambda x: np.where(x[1] < x[2], x, 0)):
        fast = gr.prepare(gr.gradient(total(f)), engine=engine)
        points = [X, X[::-1].copy(), np.array([1.0, 2, 2]), Y]
        assert [len(told(fast, x)) for x in points] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("f", "points", "most"),
    [
        (HEALTHY["maximum"][0], np.random.default_rng(0).normal(size=(50, 9)), 1),
        (HEALTHY["rectified"][0], np.random.default_rng(0).normal(size=(50, 99)), 5),
        (HEALTHY["small input"][0], X * 0.1 ** np.arange(60)[:, None], 2),
        (newton, X + np.linspace(0, 0.05, 50)[:, None], 3),
    ],
)
def test_the_guards_seldom_trace_again(f, points, most):
    traces = []
    derivative = gr.gradient(total(f))
    fast = gr.prepare(lambda x: traces.append(1) or derivative(x), engine="numpy")
    for x in points:
        assert fast(x) == pytest.approx(derivative(x))
    assert len(traces) <= most


def test_inside_a_solver_only_a_tie_that_lasts_is_told():
    def decay(y0):
        found = integrate.odeint(lambda y, t: 1 - max(y[0], 0), [y0], [0, 1], rtol=1e-10)
        return found[1, 0]

    def area(power):
        return integrate.quad(lambda y: box_cox(lambda t: t == 0)([power, y])[0], 1, 2)[0]

    assert gr.gradient(gr.overdub(decay))(0.0) == pytest.approx(np.exp(-1))
    with pytest.warns(gr.DerivativeWarning, match="special case"):
        gr.gradient(gr.overdub(area))(0.0)


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_check_gradient_fails_whatever_the_filters(action):
    f = total(box_cox(lambda t: t == 0))
    with warnings.catch_warnings():
        warnings.simplefilter(action)
        with pytest.raises(AssertionError, match=r"test_ties.py:\d+, a test of equality"):
            check_gradient(f, ZERO)
        check_gradient(f, X)
        check_gradient(lambda x, labels: np.sum(x * (labels == 1)), X, np.array([0.0, 1, 1]))


def test_a_function_inside_an_assert_is_no_check():
    assert told(gr.gradient(lambda t: 1.0 if t == 0 else t + 1), 0.0)


@pytest.mark.parametrize("mode", ["reverse", "columns"])
@pytest.mark.parametrize(
    "is_below",
    [
        lambda m, x: m * m < x[0],
        lambda m, x: m * m < x[:1],
        lambda m, x: np.sign(m * m - x[0]) == np.sign(-x[0]),
    ],
)
def test_a_bisection_is_told_at_a_loose_tolerance(is_below, mode):
    def f(x):
        low, high = 0.0, 3.0
        while high - low > 1e-8:
            middle = (low + high) / 2
            low, high = (middle, high) if is_below(middle, x) else (low, middle)
        return low + 0 * x[0]

    for x in np.random.default_rng(0).uniform(0.1, 8, (20, 2)):
        (warning,) = told(MODES[mode](f), x)
        assert "a search" in str(warning.message)


def test_many_close_calls_are_no_search():
    def steps(x):
        t = 0 * x[0]
        while t < x[1]:
            t = t + x[0]
        return t

    assert not told(gr.gradient(steps), np.array([1.0001e-4, 0.500051]))
    for x in 1 + 1e-6 * np.random.default_rng(0).normal(size=(20, 100)):
        assert not told(gr.gradient(lambda x: sum(max(v, 1) for v in x)), x)
    table, keys = np.linspace(0, 1, 1001).tolist(), np.random.default_rng(0).uniform(size=2000)
    assert not told(gr.gradient(lambda x: sum(v * bisect.bisect(table, v) for v in x)), keys)
    assert not told(gr.gradient(lambda x: sorted(x)[5]), keys)
    assert not told(gr.gradient(lambda t: np.sign(t) * t * t), 0.0)


@pytest.mark.parametrize("engine", ["numpy", "native"])
@pytest.mark.parametrize("mode", ["reverse", "columns", "hessian"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_replay_finds_anew_whether_a_tie_moves(first, mode, engine):
    def scalar(x):
        gain = np.maximum(x[0] - 2, 0) * x[1]
        return x[0] if gain == 0 else x[0] + np.sin(gain)

    def mask(x):
        return np.where(np.maximum(x[::2] - 2, 0) * x[1::2] == 0, x[::2], 1)

    points = np.array([[1.0, 2, 3, 4], [3, 0, 3, 4], [3, 4, 1, 2], [3, 4, 3, 0], [1, 1, 3, 4]])
    for f, expected in ((scalar, [0, 1, 0, 0, 0]), (mask, [0, 1, 0, 1, 0])):
        fast = gr.prepare(MODES[mode](f), engine=engine)
        assert [len(told(fast, x)) for x in points[first:]] == expected[first:]


def test_a_replay_tells_of_an_ordering_that_has_come_closer():
    fast = gr.prepare(gr.gradient(lambda t: t if t - 0.3 > 0 else 0 * t))
    assert [len(told(fast, 0.3 + gap)) for gap in (1e-9, 1e-13, 1e-10)] == [0, 1, 0]


def test_a_series_must_reach_the_order_of_the_derivative():
    def f(x):
        return 1 + x / 2 if abs(x) < 1e-8 else np.expm1(x) / x

    assert gr.gradient(f)(0.0) == 0.5
    assert len(told(gr.hessian(f), 0.0)) == 1


def test_a_handler_for_a_division_by_zero_is_a_special_case():
    def f(x):
        try:
            return (3.0**x - 1) / x
        except ZeroDivisionError:
            return math.log(3)

    fast = gr.prepare(gr.gradient(f))
    for derivative in (gr.gradient(f), gr.gradient(f, backend=gr.Forward()), fast):
        assert [len(told(derivative, x)) for x in (0.5, 0.0, 0.5, 0.0)] == [0, 1, 0, 1]


@pytest.mark.parametrize("mode", ["reverse", "columns"])
def test_other_bisections_are_told(mode):
    def of_arrays(x):
        low, high = np.zeros(3), np.full(3, 5.0)
        for _ in range(50):
            middle = (low + high) / 2
            above = middle**3 > x
            low, high = np.where(above, low, middle), np.where(above, middle, high)
        return middle + 0 * x

    def by_signs(x):
        def f(y):
            return y**3 - x[1]

        low, high = 0.0, 5.0
        while True:
            middle = (low + high) / 2
            if abs(f(middle)) < 1e-6:
                return middle + 0 * x
            low, high = (low, middle) if f(low) * f(middle) < 0 else (middle, high)

    for f in (of_arrays, by_signs):
        assert "gr.implicit_rule" in str(told(MODES[mode](f), X)[0].message)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_a_secant_that_has_converged_is_not_told(backend):
    def cube_root(a):
        x0, x1 = 1.0, 2.0
        while (f0 := x0**3 - a) != (f1 := x1**3 - a) and abs(x1 - x0) > 1e-12:
            x0, x1 = x1, x1 - f1 * (x1 - x0) / (f1 - f0)
        return x1

    for a in np.linspace(0.51, 2.9, 60):
        assert gr.gradient(cube_root, backend=backend)(a) == pytest.approx(a ** (-2 / 3) / 3)


@pytest.mark.skipif(
    np.lib.NumpyVersion(scipy.__version__) < "1.15.0", reason="its softmax takes no object array"
)
def test_scipy_may_order_an_object_array():
    assert gr.gradient(lambda x: special.softmax(x)[0])(np.zeros(2)).tolist() == [0.25, -0.25]


def test_a_memo_of_rounded_values_is_told():
    def f(x):
        return 1.0 if np.array_equal(np.round(x, 10), np.round(X, 10)) else x @ x

    assert "memo" in str(told(gr.gradient(f), X)[0].message)


def test_is_integer_is_a_special_case():
    (warning,) = told(gr.gradient(lambda n: 4.0 if n.is_integer() else 2.0**n), 2.0)
    assert "a test of equality" in str(warning.message)


def test_check_gradient_fails_within_two_bounds():
    with pytest.raises(AssertionError, match="against a tolerance"):
        check_gradient(total(box_cox(lambda t: -1e-8 < t < 1e-8)), ZERO)


@pytest.mark.parametrize("mode", ["reverse", "columns"])
def test_a_band_as_narrow_as_rounding_is_not_left_by_rounding(mode):
    def turn(t):
        return np.stack([np.stack([np.cos(t), -np.sin(t)]), np.stack([np.sin(t), np.cos(t)])])

    def f(x):
        rotation = turn(0.3) @ turn(x[0])
        error = rotation @ rotation.T - np.eye(2)
        return rotation[0, 1] if np.sum(error * error) < 1e-29 else 0 * x[0]

    for t in np.linspace(0, 1, 20):
        assert not told(MODES[mode](f), np.array([t]))
