"""What several test modules need."""

import numpy as np


def central_differences(f, x, step=1e-3):
    """The gradient of a real scalar function, extrapolated to an error near 1e-11."""
    x = np.array(x, float)

    def slope(index, h):
        up, down = x.copy(), x.copy()
        up[index] += h
        down[index] -= h
        return (f(up) - f(down)) / (up[index] - down[index])

    gradient = np.empty(x.shape)
    for index in np.ndindex(x.shape):
        h = step * max(abs(x[index]), 0.5)
        a, b, c = (slope(index, h / 2**k) for k in range(3))
        gradient[index] = (64 * c - 20 * b + a) / 45
    return gradient


def assert_close(actual, expected, tol=1e-12):
    """Equal shapes, and equal values relative to the largest one."""
    assert np.shape(actual) == np.shape(expected)
    scale = np.max(np.abs(expected), initial=0.0, where=np.isfinite(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * (scale or 1.0))


def foreign(x):
    """A float array, by way of raw bytes, as C code would get it. Nothing can trace this."""
    return np.frombuffer(np.asarray(x, dtype=float).tobytes()).reshape(np.shape(x))
