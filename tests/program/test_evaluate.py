"""A program that is called on tracked values."""

import pytest

import gradrules as gr


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_a_float_that_became_a_constant_is_told(backend):
    program = gr.trace(lambda x: x * float(x), 0.3)
    assert program(0.3) == pytest.approx(0.09)
    with pytest.warns(gr.DerivativeWarning, match=r"test_evaluate\.py.* as a plain number"):
        gr.gradient(program, backend=backend)(0.3)


@pytest.mark.parametrize(
    "factor", [lambda x: 2 if x > 1 else 0, int, lambda x: float(gr.stop_gradient(x)) - 0.5]
)
def test_a_decision_or_a_stopped_value_is_not_told(factor):
    assert gr.gradient(gr.trace(lambda x: x * factor(x), 2.5))(2.5) == 2
