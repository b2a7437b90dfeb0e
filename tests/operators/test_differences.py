import numpy as np
import pytest

import gradrules as gr

ROUGH = [
    (lambda x: np.sin(1e5 * x), 1.0),
    (np.floor, 1.0),
    (lambda x: np.abs(x - 1), 1 + 1e-6),
    (lambda x: 1000 + np.abs(x - 1), 1 + 1e-4),
]


@pytest.mark.parametrize("f, x", ROUGH)
def test_rough_differences_are_told(f, x):
    gradient = gr.gradient(f, backend=gr.FiniteDifference())
    prepared = gr.prepare(gradient, engine="numpy")
    for run in (gradient, prepared, prepared):
        with pytest.warns(gr.DerivativeWarning, match="two sure digits"):
            run(x)


@pytest.mark.parametrize("f, x", ROUGH[2:])
def test_the_rule_tells_of_a_kink_nearby(f, x):
    boxed = gr.grad_from_rule(rule=gr.finite_difference_rule())(f)
    with pytest.warns(gr.DerivativeWarning, match="two sure digits"):
        gr.gradient(boxed)(x)


@pytest.mark.parametrize("f", [np.cos, np.abs, lambda x: x**3, lambda x: (100 * x) ** 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_slope_of_zero_is_not_rough(f, dtype):
    found = gr.gradient(f, backend=gr.FiniteDifference())(dtype(0))
    assert abs(found) <= 1e-5 * max(1, f(1.0))
