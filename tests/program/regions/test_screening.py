"""Kinks and knife edges inside compiled loops."""

import bisect

import numpy as np
import pytest

import gradrules as gr

SERIES = np.sin(np.arange(1.0, 25.0) ** 1.3)
AWAY, ZERO = np.array([0.3, 0.6]), np.zeros(2)
SQUARES = np.sum(SERIES**2)


def huber(p):
    total = 0.0
    for x in SERIES:
        r = abs(p[0] * x)
        total += 0.5 * r**2 if r < 1 else r - 0.5
    return total


def squares_a_norm_from_before(p):
    total, r = 0.0, np.linalg.norm(p[:1])
    for x in SERIES:
        if x > p[1] - 2:
            total += 0.5 * r**2 * x**2
    return total


def differentiates_in_the_loop(p):
    total = 0.0
    for x in SERIES:
        if x > p[1] - 2:
            total += gr.gradient(lambda u: 0.5 * abs(u) ** 2)(p[0] * x) * x
    return total


@pytest.mark.parametrize("points", [(AWAY, ZERO), (ZERO, AWAY)])
@pytest.mark.parametrize("f", [huber, squares_a_norm_from_before])
def test_the_square_of_a_size_is_smooth_at_zero(f, points):
    fast = gr.prepare(gr.hessian(f), engine="numpy")
    for p in points:
        assert fast(p)[0, 0] == pytest.approx(SQUARES, rel=1e-12)


def test_a_derivative_in_the_loop_is_the_first_of_two():
    fast = gr.prepare(gr.gradient(differentiates_in_the_loop), engine="numpy")
    for p in (AWAY, ZERO):
        assert fast(p)[0] == pytest.approx(SQUARES, rel=1e-12)


@pytest.mark.parametrize("kinked", [np.abs, lambda u: np.maximum(u, 0), lambda u: np.sign(u) * u])
def test_a_second_derivative_at_a_kink_is_told(kinked):
    def f(p):
        total = 0.0
        for x in SERIES:
            if x > p[1] - 0.1:
                total += np.cos(1 + kinked(p[0] * x))
        return total

    fast = gr.prepare(gr.hessian(f), engine="numpy")
    fast(AWAY)
    with pytest.warns(gr.DerivativeWarning, match="kink"):
        fast(ZERO)


@pytest.mark.parametrize("is_zero", [lambda n: n < 1e-8, lambda n: n == 0, lambda n: not n > 0])
def test_a_test_of_a_size_that_is_also_used_is_told(is_zero):
    def f(p):
        total = 0.0
        for x in SERIES:
            n = np.linalg.norm(p * x)
            if not is_zero(n):
                total += np.sin(n) / n * p[0]
        return total

    fast = gr.prepare(gr.gradient(f), engine="numpy")
    fast(AWAY)
    with pytest.warns(gr.DerivativeWarning):
        fast(ZERO)


def test_an_input_within_a_tolerance_is_told():
    def f(p):
        total = 0.0
        for x in SERIES:
            total += x if abs(p[0]) < 1e-8 else np.expm1(x * p[0]) / p[0]
        return total

    with pytest.warns(gr.DerivativeWarning, match="tolerance"):
        gr.prepare(gr.gradient(f), engine="numpy")(np.array([1e-12, 1.0]))


def test_a_distance_to_itself_is_not_told():
    def f(q):
        total = 0.0
        for a in q:
            for b in q:
                if (r := np.linalg.norm(a - b)) > 1e-12:
                    total += 1 / r
        return total

    q, fast = SERIES.reshape(12, 2), gr.prepare(gr.gradient(f), engine="numpy")
    np.testing.assert_allclose(fast(q), gr.gradient(f)(q), 1e-10)
    assert "compiled: the loop" in fast.explain(q)


def test_a_bound_may_be_an_array_with_no_axes():
    def f(p):
        return sum(p[1] for x in SERIES if p[0] * x > np.array(0.1))

    fast = gr.prepare(gr.gradient(f), engine="numpy")
    assert fast(AWAY)[1] == np.sum(AWAY[0] * SERIES > 0.1)
    assert "unrolled" not in fast.explain(AWAY)


def test_a_gap_is_as_near_as_the_values_that_cancelled_in_it():
    def f(p):
        total = 0.0
        for x in SERIES:
            nanoseconds = 1e9 * p[0]
            if nanoseconds > x and nanoseconds - 3e8 > 0:
                total += p[1] * x
        return total

    fast = gr.prepare(gr.gradient(f), engine="numpy")
    assert fast(np.array([0.4, 1.0]))[1] == pytest.approx(np.sum(SERIES))
    for slope in (gr.gradient(f), fast):
        with pytest.warns(gr.DerivativeWarning, match="an ordering"):
            slope(np.array([0.3 + 1e-14, 1.0]))


def test_a_bisection_on_an_edge_is_told():
    edges, rates = [-0.5, 0.0, 0.75], [1.0, 2.0, 3.0, 4.0]

    def f(p):
        total = 0.0
        for x in SERIES:
            total += rates[bisect.bisect(edges, p[0] + np.floor(x) / 100)] * p[0]
        return total

    fast = gr.prepare(gr.gradient(f), engine="numpy")
    assert fast(AWAY)[0] == 3 * len(SERIES)
    assert "unrolled" not in fast.explain(AWAY)
    with pytest.warns(gr.DerivativeWarning, match="an ordering"):
        fast(np.array([0.75, 0.0]))
