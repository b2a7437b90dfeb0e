"""A fine search is found by its values, whatever else is compared in its turns."""

import math
import warnings

import numpy as np
import pytest

import gradrules as gr


def halfway(low, high):
    return (low + high) / 2


def cube_root(a):
    low, high = 0 * a, 2 * a
    for _ in range(50):
        middle = halfway(low, high)
        for _ in range(6):
            if np.any(low > high):
                return 0 * a
        above = middle**3 > a
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return np.sum(middle)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_other_orderings_do_not_hide_a_search(shape):
    for a in np.linspace(1.1, 9, 8):
        with pytest.warns(gr.DerivativeWarning, match="comparisons of a search"):
            gr.gradient(cube_root)(np.full(shape, a))


SIGNS = {
    "copysign": lambda u: np.copysign(1.0, u),
    "math.copysign": lambda u: math.copysign(1.0, u),
    "signbit": lambda u: 1 - 2.0 * np.signbit(u),
    "heaviside": lambda u: 2 * np.heaviside(u, 0.5) - 1,
}
MODES = {
    "reverse": lambda f: gr.gradient(gr.overdub(f)),
    "forward": lambda f: gr.gradient(gr.overdub(f), backend=gr.Forward()),
    "prepared": lambda f: gr.prepare(gr.gradient(f), engine="numpy"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sign", SIGNS.values(), ids=list(SIGNS))
def test_a_search_by_signs_is_told(sign, mode):
    def root(a):
        x = 1.5
        for k in range(40):
            x += 0.75 * 0.5**k * sign(a - x * x)
        return a * x

    with pytest.warns(gr.DerivativeWarning, match="comparisons of a search"):
        MODES[mode](root)(2.0)


@pytest.mark.parametrize("mode", MODES)
def test_a_large_residual_that_converges_to_zero_is_not_told(mode):
    def root(a):
        x, high = 3.0, 9.0
        for _ in range(12):
            residual = 1e9 * (x * x - a)
            if residual > 0:
                high = x
            x = x - residual / (2e9 * x)
        return x if high > 1 else high

    gradient = MODES[mode](root)
    with warnings.catch_warnings():
        warnings.simplefilter("error", gr.DerivativeWarning)
        for a in np.linspace(1.1, 8, 12):
            assert gradient(a) == pytest.approx(0.5 / a**0.5)
