import dataclasses

import numpy as np
import pytest

from gradrules.program.passes.pipeline import optimise
from gradrules.program.tracer import Tracer


def traced(f):
    with Tracer() as tracer:
        return tracer.finish(f(tracer.input(np.ones(3))))


def test_dead_and_repeated_steps_go():
    def f(x):
        np.cos(x)
        return np.sin(x) * 1.0 + np.sin(x), x * 0.0, x * -0.0

    program = optimise(traced(f))
    program.check()
    assert str(program).splitlines() == [
        "program(v0: float64[3]):",
        "  v1: float64[3] = np.sin(v0)",
        "  v2: float64[3] = np.add(v1, v1)",
        "  v3: float64[3] = np.multiply(v0, 0.0)",
        "  v4: float64[3] = np.multiply(v0, -0.0)",
        "  return (v2, v3, v4)",
    ]


def test_the_checker_finds_broken_programs():
    program = traced(lambda x: np.sin(np.cos(x)))
    for steps, message in [(program.steps[::-1], "no earlier step"), (program.steps * 2, "second")]:
        with pytest.raises(ValueError, match=message):
            dataclasses.replace(program, steps=steps).check()
