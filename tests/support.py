"""What several test modules need."""

import numpy as np
import pytest
import scipy


def _version(module):
    return tuple(map(int, module.__version__.split(".")[:2]))


NUMPY, SCIPY = _version(np), _version(scipy)


def since(version, have=NUMPY):
    """Marks a test of something that older versions of NumPy or SciPy do not have."""
    return pytest.mark.skipif(have < version, reason=f"the plain call needs version {version}")


def if_numpy(version, make):
    """`make()`, a list of cases or results, if the plain calls in it work in this NumPy."""
    return make() if NUMPY >= version else []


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


def assert_close(actual, expected, tol=1e-12, noise=0.0):
    """Equal shapes, and values within `tol` of the largest one and `sqrt(tol)` of their own size.

    A zero has no size, so only the first holds for it. Where the reference leaves rounding errors
    in place of zeros, `noise` says up to what share of the largest value they count as such.
    """
    assert np.shape(actual) == np.shape(expected)
    actual, expected = np.asarray(actual) * 1.0, np.asarray(expected) * 1.0
    scale = np.max(np.abs(expected), initial=0.0, where=np.isfinite(expected)) or 1.0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * scale)
    sized = np.abs(expected) > noise * scale
    np.testing.assert_allclose(actual[sized], expected[sized], rtol=tol**0.5, atol=0)


def foreign(x):
    """A float array, by way of raw bytes, as C code would get it. Nothing can trace this."""
    return np.frombuffer(np.asarray(x, dtype=float).tobytes()).reshape(np.shape(x))
