"""A bisection whose bracket moves is told however coarse it is, and other halving is not."""

import warnings

import numpy as np
import pytest

import gradrules as gr

MODES = {
    "reverse": gr.gradient,
    "forward": lambda f: gr.gradient(f, backend=gr.Forward()),
    "prepared": lambda f: gr.prepare(gr.gradient(f), engine="numpy"),
}


def square(t):
    for bound in (-3.0, -2.0, -1.0, 0.0, 1e-9):  # other orderings come between the choices
        if not t > bound:
            raise ValueError("out of range")
    return t * t


def root(a, tolerance=1e-3):
    low, high = 0 * a, a + 1
    while high - low > tolerance:
        middle = (low + high) / 2
        low, high = (low, middle) if square(middle) > a else (middle, high)
    return low


@pytest.mark.parametrize("mode", MODES)
def test_a_coarse_bisection_is_told(mode):
    for a in np.random.default_rng(0).uniform(2, 8, 5):
        with pytest.warns(gr.DerivativeWarning, match="comparisons of a search"):
            MODES[mode](root)(a)


def scaled_and_squared(a):
    count = 0
    while a > 1e-4:
        a, count = a / 2 if a > 0 else a, count + 1
    return (1 + a + a * a / 2) ** 2**count


def in_proportion(a):
    """The solution keeps its place in the bracket, so the steps have its derivative."""
    low, high = 0 * a, a
    while high - low > 1e-4:
        middle = (low + high) / 2
        low, high = (low, middle) if middle * middle > 0.3 * a * a else (middle, high)
    return low


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("f", "slope"), [(scaled_and_squared, np.e**1.3), (in_proportion, 0.3**0.5)]
)
def test_other_halving_is_not_told(f, slope, mode):
    with warnings.catch_warnings():
        warnings.simplefilter("error", gr.DerivativeWarning)
        assert MODES[mode](f)(1.3) == pytest.approx(slope, rel=1e-3)
