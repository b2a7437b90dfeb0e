"""A fine search is found by its values, whatever else is compared in its turns."""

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
