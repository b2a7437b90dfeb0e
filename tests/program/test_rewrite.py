import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest

import gradrules as gr

X = np.array([0.3, 0.7])
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    path = EXAMPLES / f"{name}.py"
    assert len(path.read_text().splitlines()) < 40
    return runpy.run_path(str(path), run_name="__main__")


def test_the_counter():
    found = example("count_operations")
    assert found["count_operations"](found["loss"], X) == {"sin": 2, "multiply": 2, "mean": 1}


def test_the_inverse():
    found = example("invert")
    assert found["undo"](found["chain"](0.4)) == pytest.approx(0.4)


def test_the_pass():
    assert example("optimisation_pass")["fast"](np.full(2, 1e-20)) == 2e-20


def test_a_program_is_a_sequence():
    program = gr.trace(lambda x: np.exp(np.sin(x)), X)
    assert isinstance(program, gr.Program)
    assert [step.op for step in program] == [np.sin, np.exp]
    assert len(program) == 2
    assert program[1].args[0] is program[0].outputs[0]
    assert "np.exp" in str(program)


def test_a_call_is_checked():
    program = gr.trace(lambda p, n: p["x"] * n if p["x"][0] > 0 else p["x"], {"x": X}, 2)
    np.testing.assert_allclose(program({"x": 2 * X}, 2), 4 * X)
    for args, text in [
        (({"x": -X}, 2), "guard"),
        (({"x": np.ones(3)}, 2), "shape"),
        (({"x": X}, 3), "constant 2"),
        ((X, 2), "parts"),
    ]:
        with pytest.raises(gr.GradRulesError, match=text):
            program(*args)


def test_a_tracked_closure_is_refused():
    with pytest.raises(gr.EscapeError):
        gr.derivative(lambda a: gr.trace(lambda x: a * x, 1.0)(2.0))(3.0)


@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_replacements(engine):
    def change(step):
        if step.op is np.sin:
            return lambda x: x - np.mean(x), step.args[0]
        return np.full(2, 5.0) if step.op is np.cos else None

    f = gr.prepare(
        lambda x: np.sin(x) * np.cos(x), engine=engine, passes=[lambda p: p.rewrite(change)]
    )
    np.testing.assert_allclose(f(X), [-1, 1])


def test_an_error_names_the_pass():
    def forgets(program):
        return None

    def drops(program):
        return dataclasses.replace(program, steps=program[1:])

    def reshapes(program):
        return program.rewrite(lambda step: (np.sum, step.args[0]))

    for bad in (forgets, drops, reshapes):
        with pytest.raises(gr.GradRulesError, match=bad.__name__):
            gr.prepare(np.sin, passes=[bad])(X)
