"""Running a function of one number in every mode."""

import numpy as np
import pytest

import gradrules as gr

MODES = (gr.Reverse(), gr.Forward())


def check_slope(f, x, expected, tol=1e-7):
    for backend in MODES:
        value, slope = gr.value_and_derivative(gr.overdub(f), backend=backend)(x)
        np.testing.assert_array_equal(value, f(x))
        np.testing.assert_allclose(slope, expected, tol, tol * np.max(np.abs(expected)) + 1e-14)


def check_refusal(f, x, message):
    for backend in MODES:
        with pytest.raises(gr.NoRuleError, match=message):
            gr.derivative(gr.overdub(f), backend=backend)(x)


def replayed(f, points):
    """The slopes from one trace."""
    traces = []
    followed = gr.overdub(f)
    prepared = gr.prepare(gr.gradient(lambda x: traces.append(1) or followed(x)), engine="numpy")
    slopes = [prepared(x) for x in points]
    assert len(traces) == 1
    return slopes
