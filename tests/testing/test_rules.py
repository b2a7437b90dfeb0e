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
    "modifies its cotangent": (sine(lambda g, x: (np.multiply(g, np.cos(x), out=g),)), X),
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
