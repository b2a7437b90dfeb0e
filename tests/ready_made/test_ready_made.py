import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradrules as gr
from gradrules.ready_made.implicit import multiplier

MODES = [gr.Reverse(), gr.Forward()]
A = np.array([[3.0, 1, 0], [-1, 4, 2], [0.5, 0, 5]])
X = np.array([0.5, 1.0, 2.0])


def ruled(rule, f):
    return gr.grad_from_rule(rule=rule)(f)


def agree(f, reference, x, second=True):
    def loss(h):
        return lambda x: np.sum(np.abs(h(x) + 1) ** 3)

    expected = gr.gradient(loss(reference))
    for mode in MODES:
        found = gr.gradient(loss(f), backend=mode)
        assert_allclose(found(x), expected(x), rtol=1e-8)
        prepared = gr.prepare(found, engine="numpy")
        for point in (x, 1.5 * x):
            assert_allclose(prepared(point), expected(point), rtol=1e-8)
        for outer in MODES if second else []:
            again = [gr.gradient(loss(g), backend=outer)(x) for g in (found, expected)]
            assert_allclose(*again, rtol=1e-8)


root = ruled(gr.implicit_rule(lambda x, a, n: x**n - a), lambda a, n=3: a ** (1 / n))
solve = ruled(
    gr.implicit_rule(lambda x, a, b, *, act: a @ x - act(b)),
    lambda a, b, *, act: np.linalg.solve(a, act(b)),
)


@pytest.mark.parametrize("x", [2.0, X, X + 0.5j])
def test_elementwise(x):
    agree(root, lambda a: a ** (1 / 3), x)


@pytest.mark.parametrize("x", [X, X + 0.5j])
def test_dense(x):
    agree(lambda b: solve(A * b, b, act=np.sin), lambda b: np.linalg.solve(A * b, np.sin(b)), x)


def test_third_order_and_replay():
    third = gr.prepare(gr.gradient(gr.derivative(gr.gradient(root))), engine="numpy")
    for a in (2.0, 5.0):
        assert_allclose(third(a), 10 / 27 * a ** (-8 / 3))


def test_containers():
    rule = gr.implicit_rule(lambda s, p: (s["u"] + s["v"] - p[0], s["u"] - s["v"] - p[1] ** 2))
    f = ruled(rule, lambda p: {"u": (p[0] + p[1] ** 2) / 2, "v": (p[0] - p[1] ** 2) / 2, "n": 4})
    agree(lambda x: f((1.0, x))["v"], lambda x: (1 - x**2) / 2, 0.5)


def test_a_million_elements():
    a = np.linspace(1, 2, 10**6)
    assert_allclose(gr.gradient(lambda a: root(a).sum())(a), a ** (-2 / 3) / 3)


def test_matrix_free():
    def circulant(b, c):
        kernel = np.zeros(b.size)
        kernel[:2] = c, -1
        return np.fft.irfft(np.fft.rfft(b) / np.fft.rfft(kernel))

    rule = gr.implicit_rule(lambda x, b, c: c * x - np.roll(x, 1) - b)
    f, b = ruled(rule, circulant), np.random.default_rng(0).normal(size=20_000)
    assert_allclose(gr.jvp(lambda b: f(b, 3.0), (b,), (b,))[1], f(b, 3.0), atol=1e-10)
    assert_allclose(gr.vjp(f, b, 3.0)[1](b)[0], f(b[::-1], 3.0)[::-1], atol=1e-10)
    with pytest.raises(gr.NoRuleError, match="did not converge"):
        gr.vjp(ruled(rule, lambda b, c: b), np.zeros(6000), 1.0)[1](np.ones(6000))


@pytest.mark.parametrize("mode", MODES)
def test_bad_solutions(mode):
    rule = gr.implicit_rule(lambda x, a: x**2 - a)
    slope = gr.prepare(gr.gradient(ruled(rule, lambda a: a), backend=mode), engine="numpy")
    assert slope(1.0) == 0.5
    with pytest.raises(gr.GradRulesError, match="does not satisfy"):
        slope(2.0)
    with pytest.raises(gr.GradRulesError, match="singular"):
        slope(0.0)
    flat = ruled(gr.implicit_rule(lambda x, a: x.sum() * X - a * X), lambda a: np.full(3, a / 3))
    with pytest.raises(gr.GradRulesError, match="singular"):
        gr.jacobian(flat, backend=mode)(1.0)


def test_multiplier():
    found = multiplier(lambda x, b: A @ x - b, X, X, A @ X)
    assert_allclose(A.T @ found, -X)


@pytest.mark.parametrize("x", [X, X + 0.5j])
def test_linear(x):
    rule = gr.linear_rule(lambda g, m: m.conj().T @ np.frombuffer(g, complex))
    f = ruled(rule, lambda x, m: m @ np.frombuffer(x, x.dtype))
    agree(lambda x: f(x, A + 1j), lambda x: (A + 1j) @ x, x)
    for mode in MODES:
        with pytest.raises(gr.NoRuleError, match="first argument"):
            gr.gradient(lambda m: f(x, m).real.sum(), backend=mode)(A + 1j)


@pytest.mark.parametrize("x", [X, X + 0.5j])
def test_differences(x):
    f = ruled(gr.finite_difference_rule(), lambda p, k=2: [np.sin(p["x"]) * k, "text"])
    agree(lambda x: f({"x": x, "n": 1.0})[0], lambda x: 2 * np.sin(x), x, second=False)


def test_the_calls_and_limits_of_differences():
    calls = []
    f = ruled(gr.finite_difference_rule(), lambda x, c: calls.append(0) or math.fsum(x * c))
    pullback = gr.vjp(lambda x: f(x, X), X)[1]
    assert_allclose(pullback(1.0)[0] + pullback(2.0)[0], 3 * X)
    gr.jvp(lambda x: f(x, X), (X,), (X,))
    assert len(calls) == (1 + 8 * 3) + (1 + 8)
    with pytest.raises(gr.NoRuleError, match="first derivative"):
        gr.hessian(f)(X, X)
    with pytest.raises(gr.NoRuleError, match="do not settle"):
        gr.gradient(ruled(gr.finite_difference_rule(), lambda x: np.floor(x)))(1.0)


def test_differences_are_judged_in_the_units_of_the_result():
    fast = ruled(gr.finite_difference_rule(), lambda x: 1e-9 * math.sin(1e5 * x))
    with pytest.raises(gr.NoRuleError, match="do not settle"):
        gr.gradient(fast)(1.0)
    flat = ruled(gr.finite_difference_rule(), lambda x: 1e-9 * (x - 1) ** 3)
    for x in (1.0, np.float32(1)):
        assert abs(gr.gradient(flat)(x)) < 1e-16


def test_an_affine_function_is_refused_in_forward_mode():
    f = gr.grad_from_rule(rule=gr.linear_rule(lambda g: 2 * g))(lambda x: 2 * x + 1)
    with pytest.raises(gr.NoRuleError, match="not linear"):
        gr.jvp(f, (1.0,), (1.0,))
