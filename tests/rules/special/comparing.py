"""Derivatives of any order in any arguments, by gradrules and by differences in mpmath."""

import mpmath as mp
import numpy as np

import gradrules as gr


def exact(f, point, by):
    """A derivative by each of these arguments in turn."""
    if not by:
        return f(*map(mp.mpf, point))
    with mp.workdps(80):
        i, h = by[0], mp.mpf(10) ** -12 * (abs(point[by[0]]) or 1)
        up, down = ([*point[:i], point[i] + k * h, *point[i + 1 :]] for k in (1, -1))
        return (exact(f, up, by[1:]) - exact(f, down, by[1:])) / (2 * h)


def derivative(f, by):
    for i in by:

        def f(*point, inner=f, i=i):
            return gr.gradient(lambda x: np.sum(inner(*point[:i], x, *point[i + 1 :])))(point[i])

    return f


def assert_derivatives(f, reference, points, orders, rtol=1e-11):
    """All points go in one call, so that each takes its own branch among the others."""
    for by in orders:
        expected = [float(exact(reference, point, by)) for point in points]
        found = derivative(f, by)(*np.array(points, float).T)
        np.testing.assert_allclose(found, expected, rtol * 30 ** (len(by) - 1), err_msg=str(by))
