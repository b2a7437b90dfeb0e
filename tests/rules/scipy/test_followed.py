"""SciPy's Python functions and classes as primitives, with no overdub."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import integrate, interpolate, linalg, signal
from scipy.spatial import distance
from support import assert_close, central_differences

import gradrules as gr

X = np.array([0.3, 0.9, 1.4, 2.2, 2.9, 3.5, 4.4, 5.0])
GRID = np.arange(8.0)
OTHER = np.sin(GRID)

FUNCTIONS = {
    integrate.trapezoid: lambda f, x: f(x**2, x),
    integrate.simpson: lambda f, x: f(np.sin(x), x=x),
    integrate.cumulative_trapezoid: lambda f, x: f(x**2, x),
    interpolate.interpn: lambda f, x: f((GRID,), x, [[2.3]]),
    linalg.block_diag: lambda f, x: f(x.reshape(2, 4), x[:1]),
    signal.fftconvolve: lambda f, x: f(x, OTHER),
    signal.oaconvolve: lambda f, x: f(x, OTHER),
    signal.filtfilt: lambda f, x: f([0.3, 0.2], [1, 0.1], x),
    **{
        getattr(distance, name): lambda f, x: f(x, OTHER)
        for name in ("braycurtis", "chebyshev", "cityblock", "euclidean", "sqeuclidean")
    },
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_a_function(function):
    use = FUNCTIONS[function]
    found = gr.gradient(lambda x: np.sum(use(gr.primitive(function), x) ** 2))(X)
    assert_close(found, central_differences(lambda x: np.sum(use(function, x) ** 2), X), 1e-6)


# A primitive changes its class for good, so these have a process of their own.
CLASSES = """
import numpy as np, gradrules as gr
from scipy.interpolate import BSpline, CubicSpline, RegularGridInterpolator, interp1d
grid, knots = np.arange(8.0), np.arange(11.0)
for cls in (BSpline, CubicSpline, RegularGridInterpolator, interp1d):
    gr.primitive(cls)
for linear in [
    lambda y: CubicSpline(grid, y)(2.3),
    lambda y: CubicSpline(grid, y).derivative()(2.3),
    lambda y: CubicSpline(grid, y).antiderivative()([2.3, 4])[1],
    lambda y: CubicSpline(grid, y).integrate(1, 3),
    lambda y: interp1d(grid, y)([2.3, 4])[0],
    lambda y: interp1d(grid, y, "cubic")(2.3),
    lambda y: RegularGridInterpolator((grid,), y)([[2.3]])[0],
    lambda y: BSpline(knots, y, 2)(4.3),
    lambda y: BSpline(knots, y, 2).derivative()(4.3),
    lambda y: BSpline(knots, y, 2).antiderivative()(4.3),
    lambda y: BSpline(knots, y, 2).integrate(3, 4.3),
]:
    expected = [linear(unit) for unit in np.eye(8)]
    np.testing.assert_allclose(gr.gradient(linear)(np.sin(grid)), expected, atol=1e-12)
"""


def test_the_methods_of_a_class():
    subprocess.run([sys.executable, "-W", "error", "-c", CLASSES], check=True)


def test_a_spline_that_overdubbed_code_returns():
    make = gr.overdub(lambda y: interpolate.CubicSpline(GRID, y))
    expected = interpolate.CubicSpline(GRID, np.eye(8))(2.3, 1)
    assert_close(gr.gradient(lambda y: make(y).derivative()(2.3))(X), expected)
