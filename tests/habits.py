"""Comparing a function of tracked values with its plain call."""

import numpy as np
from support import assert_close, central_differences

import gradrules as gr


def total(result):
    """One number that depends on each element of a result, and on its position."""
    if isinstance(result, (tuple, list)):
        return sum((1 + i / 3) * total(part) for i, part in enumerate(result))
    if hasattr(result, "to_numpy"):
        result = result.to_numpy()
        result = result if result.dtype == object else np.where(np.isnan(result), 7.0, result)
    weights = np.sqrt(np.arange(1.0, np.size(result) + 1)).reshape(np.shape(result))
    return np.sum(weights * result)


def assert_as_plain(function, x):
    """The plain call's value and its derivative: eagerly, and replayed at new points."""

    def f(x):
        return total(function(x * 1.0))

    both, followed = gr.value_and_gradient(f), gr.value_and_gradient(gr.overdub(f))
    prepared, prepared_both = gr.prepare(f, engine="numpy"), gr.prepare(both, engine="numpy")
    for point in (x, x * 1.07, x[::-1] * 0.93):
        expected = central_differences(f, point)
        assert_close(prepared(point), f(point))
        for value, gradient in (both(point), followed(point), prepared_both(point)):
            assert_close(value, f(point))
            assert_close(gradient, expected, 1e-8)
