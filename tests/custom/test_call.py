import itertools
import math
import types

import numpy as np
import pytest
from support import assert_close, foreign

import gradrules as gr

X = np.array([1.0, 2.0])


@pytest.fixture(params=["eager", "native", "numpy"])
def run(request):
    """Call a function, or prepare it at one point and replay it at the one given."""

    def call(f, x):
        if request.param == "eager":
            return f(x)
        prepared = gr.prepare(f, engine=request.param)
        prepared(x + 0.25)
        return prepared(x)

    return call


def second(f):
    return gr.gradient(gr.gradient(f))


def test_every_level_differentiates_the_value_by_the_rule(run):
    f = gr.grad(lambda x: (4 * x, lambda g: (3 * g,)))
    assert run(second(lambda x: f(x) ** 2), 1.0) == 18


def test_a_body_that_calls_its_primitive_has_every_order(run):
    exp = gr.primitive(lambda x: math.exp(x))

    @gr.grad(of=exp)
    def rule(x):
        y = exp(x)
        return y, lambda g: (g * y,)

    assert_close(run(gr.gradient(second(lambda x: exp(2 * x))), 0.5), 8 * math.e)


def test_an_opaque_solver_with_a_scalar_rule_has_every_order(run):
    @gr.primitive
    def cube_root(a):
        x = 1.0
        while abs(x**3 - a) > 1e-14:
            x -= (x**3 - float(a)) / (3 * x**2)
        return x

    gr.scalar_rule(of=cube_root)(lambda y, a: 1 / (3 * y**2))
    assert_close(run(gr.gradient(second(cube_root)), 8.0), 10 / 27 * 8 ** (-8 / 3))


@pytest.mark.parametrize("where", ["body", "pullback", "partials"])
def test_a_rule_that_cannot_be_followed_has_only_the_first_order(run, where):
    f = gr.primitive(lambda x: math.sin(x))
    if where == "partials":
        gr.scalar_rule(of=f)(lambda y, x: math.cos(x))
    else:
        value = math.sin if where == "body" else f
        gr.grad(of=f)(lambda x: (value(x), lambda g: (g * math.cos(x),)))
    assert_close(run(gr.gradient(f), 1.0), math.cos(1))
    assert_close(run(gr.gradient(lambda x: gr.value_and_gradient(f)(x)[0]), 1.0), math.cos(1))
    with pytest.raises(gr.NoRuleError, match="only a first derivative"):
        run(second(f), 1.0)


def test_an_unfollowable_pullback_is_still_linear_in_its_cotangent(run):
    f = gr.grad(lambda x: (x**2, lambda g: (2 * x * foreign(g),)))

    def outer(w):
        return np.sum(gr.gradient(lambda x: np.sum(w * f(x)))(X) ** 2)

    assert_close(run(gr.gradient(outer), X), 8 * X**3)


def test_a_reused_buffer_as_value_tangent_and_residual(run):
    value, tangent = np.empty(2), np.empty(2)

    @gr.grad
    def exp(x):
        np.exp(foreign(x), out=value)
        return value, lambda g: (np.multiply(foreign(g), value, out=tangent),)

    found = run(gr.gradient(lambda x: np.sum(exp(x) * exp(2 * x))), X)
    assert_close(found, 3 * np.exp(3 * X))


def test_arguments_are_seen_as_they_were(run):
    scale = gr.grad(lambda x, w, more: (x * w * more[0], lambda g: (g * w * more[0], None, None)))

    def f(x):
        w, more, total = np.zeros(2), [0.0], 0.0
        for k in (1.0, 2.0):
            w[:], more[0] = k, k
            total = total + np.sum(scale(x, w, more))
        return total

    assert run(gr.gradient(f), X).tolist() == [5, 5]


@pytest.mark.parametrize("tracked_argument", [False, True])
@pytest.mark.parametrize("use", ["computed", "returned", "pullback"])
def test_a_tracked_value_from_a_closure(run, tracked_argument, use):
    def f(w):
        @gr.grad
        def leaky(x):
            value = {"computed": lambda: x * w, "returned": lambda: w}.get(use, lambda: x)()
            return value, lambda g: (g * w,)

        return leaky(w if tracked_argument or use == "pullback" else 1.0)

    with pytest.raises(gr.EscapeError, match=r"test_call\.py"):
        run(gr.gradient(f), 2.0)


@pytest.mark.parametrize("part", ["rule", "pullback"])
def test_an_exception_names_the_rule_and_leaves_no_trace(run, part):
    def fail(when):
        if when in broken:
            raise KeyError("mine")
        return 3

    f = gr.grad(lambda x: (fail("rule") * x, lambda g: (fail("pullback") * g,)))
    broken = [part]
    with pytest.raises(KeyError, match="mine") as caught:
        run(gr.gradient(lambda x: f(x)), 1.0)
    assert "called at test_call.py" in caught.value.__notes__[0]
    broken.clear()
    assert run(gr.gradient(f), 1.0) == 3


class Solver:
    __slots__ = ("rebound", "reused")

    def __init__(self):
        self.reused = np.zeros(2)

    def adjoint(self, g):
        return foreign(g) * (self.reused + self.rebound)


def test_a_solver_object_is_seen_as_it_was(run):
    solver = Solver()

    @gr.grad
    def square(x):
        solver.reused[:] = solver.rebound = foreign(x)
        return x * x, lambda g: (solver.adjoint(g),)

    assert_close(run(gr.gradient(lambda x: np.sum(square(x) + square(3 * x))), X), 20 * X)


def test_an_untracked_object_is_seen_as_it_was(run):
    scale = gr.grad(lambda x, c: (x * c.k, lambda g: (g * c.k, None)))

    def f(x):
        config, total = types.SimpleNamespace(), 0.0
        for config.k in (1.0, 2.0, 3.0):
            total = total + scale(x, config)
        return total

    assert run(gr.gradient(f), 1.0) == 6


def test_an_opaque_rule_runs_once_for_all_levels(run):
    factors = itertools.count(2)

    @gr.grad(opaque=True)
    def noisy(x):
        k = next(factors)
        return k * x, lambda g: (k * g,)

    def outer(a):
        return gr.value_and_gradient(lambda x: noisy(x * a))(1.0)

    (value, inner_slope), outer_slope = run(gr.value_and_gradient(outer, has_aux=True), 1.0)
    assert value == inner_slope == outer_slope


SLOPE = None


def test_rebound_variables_are_seen_as_they_were(run):
    @gr.grad
    def square(x):
        global SLOPE
        SLOPE = 2 * x
        return x * x, lambda g: (g * SLOPE,)

    def loop(x):
        total = 0.0
        for k in (1.0, 2.0, 3.0):
            total = total + gr.grad(lambda z: (k * z, lambda g: (k * g,)))(x)  # noqa: B023
        return total

    assert run(gr.gradient(lambda x: square(x) + square(3 * x)), 1.0) == 20
    assert run(gr.gradient(loop), 1.0) == 6


def test_a_pullback_keeps_its_own_count():
    calls = 0

    def pullback(g):
        nonlocal calls
        calls += 1
        return (g,)

    f = gr.grad(lambda x: (x, pullback))
    gr.gradient(lambda x: f(f(f(x))))(1.0)
    assert calls == 3
