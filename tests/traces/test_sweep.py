"""The reverse pass reuses large arrays in place, and must never change one still needed."""

import numpy as np
import pytest
from support import assert_close

import gradrules as gr

X = np.random.default_rng(0).uniform(0.5, 1.5, (80, 80))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(np.exp(x) * 2 + x),
        lambda x: np.sum(np.exp(x)) + np.sum(x * X) - np.sum(x[0] - x),
        lambda x: np.sum(np.sin(y := x**2 + 1) * y / (y + np.exp(y))),
        lambda x: np.sum((x[1:] - x[:-1] ** 2) ** 2 * x[0, 0] + (x + x)[1:]),
        lambda x: np.sum(np.sum(np.hypot(x, x.T) + np.logaddexp(x, 1.0), axis=0) ** 2),
    ],
)
def test_large_arrays_against_forward_mode(f):
    direction = np.cos(X * 100)
    expected = gr.jvp(f, (X,), (direction,))[1]
    pullback = gr.vjp(f, X)[1]
    for gradient in (gr.gradient(f)(X), pullback(1.0)[0], pullback(2.0)[0] / 2):
        assert_close(np.sum(gradient * direction), expected, 1e-10)
