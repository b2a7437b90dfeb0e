import io
import math

import numpy as np
import pytest

import gradrules as gr
from gradrules.testing import check_gradient, check_rule

X = np.array([0.3, -0.7, 1.1])
Z = X + 1j * X[::-1] ** 2
A = np.array([[1.0, 2, 0], [-1, 3, 5], [4, 0.5, 2]])


def ruled(function, pullback, value=None):
    f = gr.primitive(lambda x: function(x))

    @gr.grad(of=f)
    def my_rule(x):
        return (value or f)(x), lambda g: pullback(g, x)

    return f


def sine(pullback, value=None):
    return ruled(np.sin, pullback, value)


def right(g, x):
    return (g * np.conj(np.cos(x)),)


WRONG = {
    "constant factor: 2 ": (sine(lambda g, x: (2 * g * np.cos(x),)), X),
    "factor: 1.0001": (sine(lambda g, x: (1.0001 * g * np.cos(x),)), X),
    "factor: 1.1": (sine(lambda g, x: (1.1 * g * np.cos(x),)), X.astype("f4")),
    "factor: 3 ": (sine(lambda g, x: (3 * g * np.cos(x),)), X * 1e-6),
    "sign": (sine(lambda g, x: (-g * np.cos(x),)), X * 1e6),
    "conjugate": (sine(lambda g, x: (g * np.cos(x),)), Z),
    "transpose is": (ruled(lambda x: A @ x, lambda g, x: (A @ g,)), X),
    "A transpose": (ruled(lambda x: np.sum(A * x), lambda g, x: (g * A.T,)), A),
    "zero or None": (sine(lambda g, x: (None,)), X),
    "NaN": (sine(lambda g, x: (g * np.nan,)), X),
    r"x\[71\]": (sine(lambda g, x: (g * np.cos(x) * (np.arange(99) != 71),)), np.ones(99)),
    "value that differs": (sine(right, np.cos), X),
    "2 tangents": (sine(lambda g, x: (g, g)), X),
    "shape": (sine(lambda g, x: (g[:2],)), X),
    "dtype float32": (sine(lambda g, x: ((g * np.cos(x)).astype("f4"),)), X),
    "not linear": (sine(lambda g, x: (np.clip(g * np.cos(x), -9, 9),)), X),
    "modifies its argument x": (sine(lambda g, x: (g * np.cos(x, out=x),)), X),
    "second derivative": (sine(lambda g, x: (g * np.cos(gr.stop_gradient(x)),)), X),
    "kink": (ruled(np.abs, lambda g, x: (g,)), 0.0),
}


@pytest.mark.parametrize("diagnosis", WRONG)
def test_wrong_rules_fail(diagnosis):
    with pytest.raises(AssertionError, match=diagnosis) as caught:
        check_rule(*WRONG[diagnosis])
    assert "my_rule (test_rules.py:" in str(caught.value)


def test_wrong_forward_rule_beside_a_right_pullback():
    f = sine(right)

    @gr.grad(of=f, mode="forward")
    def pushed(x):
        return f(x), lambda t: 2 * t * np.cos(x)

    with pytest.raises(AssertionError, match=r"pushed .* forward mode: it gives 2 times"):
        check_rule(f, X)


def test_pullback_with_state():
    @gr.grad
    def double(x):
        factors = iter(range(2, 99))
        return 2 * x, lambda g: (g * next(factors),)

    with pytest.raises(AssertionError, match="twice"):
        check_rule(double, X)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("x", [X, X.astype("f4"), 0.4, np.linspace(0, 1, 50)])
def test_right_rules_pass_at_any_scale(x, scale):
    for f in (
        sine(right),
        ruled(np.tanh, lambda g, x: (g * (1 - np.tanh(x) ** 2),)),
        ruled(lambda x: np.sum(x**3), lambda g, x: (3 * g * x**2,)),
    ):
        assert check_rule(f, x * scale) is None


def test_containers_keywords_and_declined_arguments():
    @gr.grad
    def f(p, n, c, s=1.0, *, f=2.0):
        tangents = lambda g: (  # noqa: E731
            {"w": g[0] * n * s * f, "b": g[1] * c},
            None,
            gr.NotImplementedTangent("no"),
            np.sum(g[0] * p["w"]) * n * f,
        )
        return (p["w"] * n * s * f, p["b"] * c, "text"), tangents

    assert check_rule(f, {"w": X, "b": 2.0}, 3, 1.5, s=0.5, f=4.0) is None


def test_kinds_of_rule():
    @gr.grad
    def foreign(x):
        return math.sin(x), lambda g: (float(g) * math.cos(x),)

    @gr.grad(mode="forward")
    def forward(x, y):
        return x * y, lambda s, t: s * y + x * t

    power = gr.primitive(lambda x, y: x**y)
    gr.scalar_rule(of=power)(lambda z, x, y: (y * z / x, z * np.log(x)))

    @gr.grad_from_rule(rule=lambda f, x: (f(x), lambda g: (None, 2 * g)))
    def imported(x):
        return 2 * x

    calls = (foreign, 0.3), (forward, X, 2.0), (power, X**2, 1.5), (imported, X), (sine(right), Z)
    for call in (*calls, (np.linalg.solve, A, X)):
        assert check_rule(*call) is None


@pytest.mark.usefixtures("numpy_rules_restored")
def test_numpy_function_with_a_users_rule():
    ufunc = np.frompyfunc(math.sin, 1, 1)
    gr.scalar_rule(of=ufunc)(lambda y, x: -np.cos(x))
    with pytest.raises(AssertionError, match="sign"):
        check_rule(ufunc, 0.3)


def test_check_gradient_finds_the_rule():
    good = sine(right)

    @gr.grad
    def cube(u):
        return u**3, lambda g: (2 * g * u**2,)

    assert check_gradient(lambda x, y: np.sum(good(x) * y), X, X) is None
    with pytest.raises(AssertionError, match=r"called at test_rules.py:\d+: the rule cube") as e:
        check_gradient(lambda x: np.sum(good(cube(good(x)))), X)
    assert "my_rule" not in str(e.value)
    with pytest.raises(AssertionError, match=r"No rule is at fault.*stop_gradient"):
        check_gradient(lambda x: np.sum(good(x) * gr.stop_gradient(x)), X)


def test_a_derivative_that_cancels_to_rounding_passes():
    f = ruled(lambda x: x / np.sqrt(x * x), lambda g, x: ((g - x * (g * x) / (x * x)) / abs(x),))
    assert check_rule(f, X * 1e-6) is None


@pytest.mark.parametrize("x", [X * 1e-6, X.astype("f4") * 1e-6, np.linspace(1e-6, 2e-6, 30)])
@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x: np.exp(-x) - 1, lambda x: -np.exp(-x)),
        (lambda x: 1 - np.cos(x), np.sin),
        (lambda x: np.log(1 + x * x), lambda x: 2 * x / (1 + x * x)),
    ],
)
def test_values_that_cancel(function, slope, x):
    check_rule(ruled(function, lambda g, x: (g * slope(x),)), x)
    with pytest.raises(AssertionError, match="constant factor"):
        check_rule(ruled(function, lambda g, x: (2 * g * slope(x),)), x)


def test_real_stairs_and_flats_are_not_smoothed():
    check_rule(ruled(np.floor, lambda g, x: (0 * g,)), 1e6 + 0.5)
    for function, x in [(np.floor, 1.9), (lambda x: x - np.clip(x, -1e-5, 1e-5), 1e-6)]:
        with pytest.raises(AssertionError, match="wrong derivative"):
            check_rule(ruled(function, lambda g, x: (g,)), x)


@pytest.mark.parametrize("x", [[30.0, -10], [1e-3, -40]])
def test_a_large_entry_does_not_hide_a_small_one(x):
    check_rule(ruled(np.exp, lambda g, x: (g * np.exp(x),)), np.array(x))
    with pytest.raises(AssertionError, match=r"x\[1\]"):
        check_rule(ruled(np.exp, lambda g, x: (g * np.exp(x) * np.array([1, 2]),)), np.array(x))


def test_curvature_is_no_kink():
    with pytest.raises(AssertionError, match=r"constant factor: 1\.01 "):
        check_rule(sine(lambda g, x: (1.01 * g * np.cos(x),)), X * 1e6)


def test_one_wrong_entry_is_no_constant_factor():
    x = np.random.default_rng(0).uniform(0.5, 1.5, 2005)[5:]
    factors = np.where(np.arange(2000) == 1999, 1.01, 1)
    with pytest.raises(AssertionError, match=r"x\[1999\]") as caught:
        check_rule(sine(lambda g, x: (g * np.cos(x) * factors,)), x)
    assert "constant factor" not in str(caught.value)


def with_value(function, value, slope):
    f = gr.primitive(lambda x: function(x))
    gr.grad(of=f)(lambda x: (value(x), lambda g: (slope(g, x),)))
    return f


@pytest.mark.parametrize("size", [2, 50])
def test_a_large_value_does_not_hide_a_small_one(size):
    x = np.r_[-40.0, np.ones(size - 1)]
    exact, naive = lambda x: np.logaddexp(0, x), lambda x: np.log(1 + np.exp(x))
    slope = lambda g, x: g / (1 + np.exp(-x))  # noqa: E731
    check_rule(with_value(exact, lambda x: np.log1p(np.exp(x)), slope), x)
    with pytest.raises(AssertionError, match=r"value\[0\]: 0 against 4.2"):
        check_rule(with_value(exact, naive, slope), x)
    with pytest.raises(AssertionError, match="wrong derivative"):
        check_rule(with_value(exact, exact, lambda g, x: slope(g, x) * (1 + (x < 0))), x)


def test_a_value_that_cancels_may_be_rounded_another_way():
    a = np.array([[0.1, 0.2, -0.3], [1.0, 1, 1]])
    other = lambda x: a[:, ::-1] @ x[::-1] + 1e-17  # noqa: E731
    check_rule(with_value(lambda x: a @ x, other, lambda g, x: g @ a), np.ones(3))


def test_a_pullback_that_reads_a_librarys_state():
    memory = io.BytesIO()

    @gr.grad(opaque=True)
    def square(x):
        memory.seek(0)
        memory.write(np.float64(2 * x).tobytes())
        return x * x, lambda g: (g * np.frombuffer(memory.getvalue())[0],)

    with pytest.raises(AssertionError, match="wrong derivative"):
        check_rule(square, 1.5)


@pytest.mark.parametrize("angle", [X, 0.4])
def test_a_scalar_rule_with_several_results(angle):
    def polar(wrong=None, factor=2):
        f = gr.primitive(lambda r, t: (r * np.cos(t), r * np.sin(t), np.int64(0)))

        @gr.scalar_rule(of=f)
        def partials(result, r, t):
            found = [np.cos(t), -result[1], np.sin(t), result[0]]
            found = [factor * p if i == wrong else p for i, p in enumerate(found)]
            return tuple(found[:2]), tuple(found[2:]), None

        return f

    check_rule(polar(), 1.5, angle)
    for wrong, name in enumerate("rtrt"):
        with pytest.raises(AssertionError, match=rf"partials .* wrong derivative in {name}\."):
            check_rule(polar(wrong), 1.5, angle)
