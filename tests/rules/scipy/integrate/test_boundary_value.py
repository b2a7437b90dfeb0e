"""solve_bvp, against solutions in closed form."""

import numpy as np
import pytest
from scipy.integrate import solve_bvp

import gradrules as gr

from .checks import assert_like

MESH = np.linspace(0, 1, 21)


def test_the_solution_between_nodes():
    def f(p):
        def ends(a, b):
            return np.array([a[0], b[0] - p[1]])

        sol = solve_bvp(
            lambda x, y: np.vstack([y[1], p[0] ** 2 * y[0]]), ends, MESH, np.zeros((2, 21))
        )
        return sol.sol(0.43)[0]

    assert_like(f, lambda p: p[1] * np.sinh(0.43 * p[0]) / np.sinh(p[0]), [1.2, 2], 1e-5)


def test_an_eigenvalue_on_a_range_that_moves():
    def f(p):
        guess = np.array([np.sin(np.pi * MESH), np.cos(np.pi * MESH)])
        return solve_bvp(
            lambda x, y, k: np.vstack([y[1], -k[0] * p[0] * y[0]]),
            lambda a, b, k: np.array([a[0], b[0], a[1] - 1]),
            p[1] * MESH,
            guess,
            p=[2.0],
        ).p[0]

    assert_like(f, lambda p: np.pi**2 / (p[0] * p[1] ** 2), [1.1, 2], 1e-5, order=1)


def test_a_singular_term():
    def f(p):
        return solve_bvp(
            lambda x, y: np.vstack([y[1], p[0] ** 2 * y[0]]),
            lambda a, b: np.array([a[1], b[0] - 1]),
            MESH,
            np.zeros((2, 21)),
            S=np.array([[0, 0], [0, -2.0]]),
        ).y[0, 0]

    assert_like(f, lambda p: p[0] / np.sinh(p[0]), [1.2], 1e-5, order=1)


def test_a_jump_that_moves_is_refused():
    def f(c):
        slopes = lambda x, y: np.vstack([y[1], 1e-3 * (x < c)])  # noqa: E731
        return solve_bvp(slopes, lambda a, b: np.array([a[0], b[0]]), MESH, np.zeros((2, 21))).y[
            1, 0
        ]

    with pytest.raises(gr.NoRuleError, match=r"jumps at 0\.33"):
        gr.gradient(gr.overdub(f))(0.33)


def test_a_singular_term_does_not_count_as_a_write_by_the_callback():
    def centre(k):
        return solve_bvp(
            lambda x, y: np.vstack([y[1], k**2 * y[0]]),
            lambda a, b: np.array([a[1], b[0] - 1]),
            np.linspace(0, 1, 11),
            np.ones((2, 11)),
            S=np.diag([0.0, -2.0]),
        ).y[0, 0]

    expected = gr.gradient(lambda k: k / np.sinh(k))(1.5)
    assert gr.gradient(gr.overdub(centre))(1.5) == pytest.approx(expected, rel=1e-3)
