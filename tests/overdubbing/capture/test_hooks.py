import functools

import numpy as np
import pytest
from overdubbing.capture.flows import FLOWS

import gradrules as gr

POINTS = np.random.default_rng(0).uniform(-1, 1, (6, 12))
V = np.cos(np.arange(12.0))
MODES = {
    "value": lambda f: f,
    "reverse": gr.gradient,
    "forward": lambda f: lambda x: gr.jvp(f, (x,), (V,))[1],
    "forward over reverse": lambda f: lambda x: gr.hvp(f)(x, V),
    "reverse over reverse": lambda f: gr.gradient(lambda x: gr.gradient(f)(x) @ V),
}


@functools.cache
def eager(name, mode, point):
    """It takes longer than a replay, so the modes and engines that agree share it."""
    if mode == "forward":
        return eager(name, "reverse", point) @ V
    if mode == "forward over reverse":
        return eager(name, "reverse over reverse", point)
    return MODES[mode](FLOWS[name] if mode == "value" else gr.overdub(FLOWS[name]))(POINTS[point])


def check(name, mode, engine, count):
    fast = gr.prepare(MODES[mode](FLOWS[name]), engine=engine)
    for point, x in enumerate(POINTS[:count]):
        expected = eager(name, mode, point)
        np.testing.assert_allclose(fast(x), expected, 1e-9, 1e-10 * np.max(np.abs(expected)))
    return fast.explain(POINTS[0])


@pytest.mark.parametrize("mode", ["value", "reverse"])
@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_is_compiled_for_all_points(name, mode, engine):
    text = check(name, mode, engine, 6 if mode == "value" else 3)
    assert "compiled: the " in text and "guards: none" in text, text
    assert all("it is short" in line for line in text.splitlines() if " since " in line), text


@pytest.mark.parametrize("mode", list(MODES)[2:])
@pytest.mark.parametrize("name", FLOWS)
def test_other_derivatives_of_a_flow(name, mode):
    assert "compiled: the " in check(name, mode, "numpy", 2)
