"""A rule that assigns to a container which was rebuilt for it."""

from types import SimpleNamespace

import pytest

import gradrules as gr
from gradrules.errors import ArgumentError


@gr.grad
def counted(state):
    state.calls += 1
    state.square = state.a**2
    return state.square, lambda g: (SimpleNamespace(a=2 * state.a * g, calls=None, square=None),)


def test_counters_go_back():
    state = SimpleNamespace(a=None, calls=0, square=0.0)

    def f(a):
        state.a = a
        return counted(state) + counted(state)

    assert gr.gradient(f)(3.0) == 12
    assert state.calls == 2


def test_reading_a_float_that_was_thrown_away_is_told():
    def f(a):
        state = SimpleNamespace(a=a, calls=0, square=0.0)
        return counted(state) + state.square

    with pytest.warns(gr.DerivativeWarning, match="copy of `square`"):
        gr.gradient(f)(3.0)


def test_replacing_a_tracked_part_is_refused():
    @gr.grad
    def step(state):
        state["u"] = 2 * state["u"]
        return 1.0, lambda g: (None,)

    with pytest.raises(ArgumentError, match="replaced a tracked part of a dict"):
        gr.gradient(lambda u: step({"u": u}) * u)(1.0)


def test_a_container_of_constants_gets_everything():
    options = {"scale": 2.0, "once": True}

    @gr.grad
    def scaled(x, options):
        options["used"] = options.pop("once")
        return x * options["scale"], lambda g: (g * options["scale"], None)

    assert gr.gradient(lambda x: scaled(x, options))(1.0) == 2
    assert options == {"scale": 2.0, "used": True}
