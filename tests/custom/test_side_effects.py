"""Rules that use what a primitive leaves behind."""

import numpy as np
import pytest

import gradrules as gr


def through_a_buffer():
    work = np.zeros(1)

    @gr.primitive
    def sine(x):
        work[0] = np.cos(x)
        return np.sin(x)

    @gr.grad(of=sine)
    def rule(x):
        y, slope = sine(x), work[0]
        return y, lambda g: (g * slope,)

    return sine


def in_a_scalar_rule():
    work = {}

    @gr.primitive
    def sine(x):
        work["slope"] = np.cos(x)
        return np.sin(x)

    gr.scalar_rule(of=sine)(lambda y, x: work["slope"])
    return sine


def through_an_attribute():
    class Solver:
        @gr.primitive
        def sine(self, x):
            self.slope = np.cos(x)
            return np.sin(x)

        @gr.grad(of=sine)
        def rule(self, x):
            return self.sine(x), lambda g: (None, g * self.slope)

    return Solver().sine


@pytest.mark.parametrize("make", [through_a_buffer, in_a_scalar_rule, through_an_attribute])
@pytest.mark.parametrize("x", [0.5, 1.0])
def test_a_second_derivative_is_told(make, x):
    sine = make()
    assert gr.gradient(sine)(x) == np.cos(x)
    for _ in range(2):
        with pytest.warns(gr.DerivativeWarning, match="leaves behind"):
            gr.hessian(sine)(x)


@pytest.mark.parametrize("make", [through_a_buffer, in_a_scalar_rule, through_an_attribute])
def test_a_replay_calls_the_rule_afresh(make):
    gradient = gr.prepare(gr.gradient(make()), engine="numpy")
    assert [gradient(1.0), gradient(2.0)] == [np.cos(1.0), np.cos(2.0)]


def test_a_warm_start_is_healthy_and_keeps_its_state():
    state = {"root": 1.0, "points": set()}

    @gr.primitive
    def root(a):
        state["points"].add(float(a))
        y = state["root"]
        while abs(y * y - a) > 1e-9:
            y = (y + a / y) / 2
        state["root"] = y
        return y

    @gr.grad(of=root)
    def rule(a):
        y = root(a)
        return y, lambda g: (g / (2 * y),)

    assert gr.hessian(root)(4.0) == pytest.approx(-1 / 32)
    assert state["points"] == {4}
