"""Jumps, spikes and kinks that no comparison in the user's own code shows."""

import numpy as np
import pytest
from scipy import special, stats
from scipy.integrate import odeint, qmc_quad, quad, quad_vec, solve_bvp, solve_ivp

import gradrules as gr

from .checks import TIGHT, assert_like, assert_slopes


def gradient(f, x):
    return gr.gradient(gr.overdub(f))(x)


def area(rate, **options):
    return solve_ivp(lambda t, y: [rate(t)], (0, 2), [0.0], **options).y[0, -1]


def test_the_end_of_a_density_moves():
    def absorbed(p):
        return area(lambda t: stats.expon.pdf(t, p[0], p[1]), **TIGHT)

    assert_like(absorbed, lambda p: 1 - np.exp((p[0] - 2) / p[1]), [0.3, 0.7], order=1)


def test_both_ends_of_a_density_move_in_an_integral():
    def mean(p):
        return quad(lambda x: x * stats.uniform.pdf(x, p[0], p[1]), 0, 2, limit=200)[0]

    assert_slopes(mean, [0.31, 0.83], [1, 0.5])


def test_a_switch_that_the_user_stopped_stays():
    def dosed(p):
        return area(lambda t: p * (t < gr.stop_gradient(p)), **TIGHT)

    assert gradient(dosed, 0.3) == pytest.approx(0.3)


@pytest.mark.parametrize("method", ["RK45", "BDF"])
def test_a_quotient_that_jumps_is_refused(method):
    def pushed(p):
        def slope(t, y):
            return (t - p) / np.sqrt((t - p) ** 2) - y

        return solve_ivp(slope, (0, 2), [0.0], method, rtol=1e-5).y[0, -1]

    with pytest.raises(gr.NoRuleError, match="seems to jump"):
        gradient(pushed, 0.31)


def test_a_quotient_that_jumps_in_an_integral():
    def signed(place, height):
        return quad(lambda x: height * (x - place) / abs(x - place), 0, 1)[0]

    assert gradient(lambda height: signed(0.31, height), 1.0) == pytest.approx(0.38)
    with pytest.raises(gr.NoRuleError, match="seems to jump"):
        gradient(lambda place: signed(place, 1.0), 0.31)


@pytest.mark.parametrize("end", [23, np.inf])
def test_a_steep_edge_is_a_spike_of_the_derivative(end):
    def electrons(level):
        return quad(lambda e: e * special.expit((level - e) / 1e-3), 0, end)[0]

    assert gradient(electrons, 5.1) == pytest.approx(5.1)


def test_a_function_that_remembers_is_refused():
    def latched(k):
        state = {"on": False}

        def slope(t, y):
            state["on"] = state["on"] or y[0] > 0.9
            return [np.cos(t), k * (1 + 0.05 * state["on"])]

        return solve_ivp(slope, (0, 6), [0.0, 0.0], max_step=0.2).y[1, -1]

    with pytest.raises(gr.NoRuleError, match="depends on its earlier calls"):
        gradient(latched, 1.0)


@pytest.mark.parametrize("lag", [0.0, 1.0])
@pytest.mark.parametrize("rate", [lambda t: 1.0 * (t > 0), lambda t: np.maximum(t, 0)])
def test_a_second_derivative_where_a_switch_is_at_an_output_time(rate, lag):
    def total(p):
        return odeint(lambda y, t: rate(t - p) - y, [0.0], [0, 1, 2], **TIGHT).sum()

    with pytest.warns(gr.DerivativeWarning, match="exactly at a kink"):
        gr.hessian(gr.overdub(total))(lag)


def test_a_second_derivative_where_a_switch_is_at_a_limit():
    def total(p):
        return quad(lambda x: (x > p) * np.exp(x), 0, 1)[0]

    with pytest.warns(gr.DerivativeWarning, match="exactly at a kink"):
        gr.hessian(gr.overdub(total))(0.0)


KNOTS, HEIGHTS = np.array([-1.0, 0.0, 1.0, 3.0]), np.array([3.0, 0.0, 2.0, 0.0])


def test_a_second_derivative_of_a_shifted_table():
    def total(p):
        return area(lambda t: np.interp(t - p, KNOTS, HEIGHTS), **TIGHT)

    assert gr.hessian(gr.overdub(total))(0.3) == pytest.approx(2)  # the slopes are -3 and -1


def test_a_mesh_that_is_too_coarse_for_the_derivative():
    def bent(load, nodes):
        def slopes(x, y):
            return np.vstack([y[1], load * np.sin(20 * x)])

        mesh = np.linspace(0, 1, nodes)
        ends = lambda a, b: np.array([a[0], b[0]])  # noqa: E731
        return solve_bvp(slopes, ends, mesh, np.zeros((2, nodes))).sol(0.3)[0]

    expected = (0.3 * np.sin(20) - np.sin(6)) / 400
    assert gradient(lambda load: bent(load, 101), 0.0) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(gr.GradRulesError, match="too coarse for the derivative"):
        gradient(lambda load: bent(load, 4), 0.0)


def test_a_refusal_is_not_hidden_by_a_check_of_the_callback():
    unreadable = eval("lambda x: np.asarray(x, float)[0]", {"np": np})
    with pytest.raises(gr.EscapeError, match="source is not available"):
        gradient(lambda end: qmc_quad(unreadable, np.zeros(2), end).integral, np.ones(2))


@pytest.mark.skipif(not hasattr(stats, "normal_inverse_gamma"), reason="needs SciPy 1.15")
def test_a_callback_without_source_whose_callee_writes():
    density = eval("lambda x: stats.normal_inverse_gamma.pdf(x, [1.0, 2.0])", {"stats": stats})
    with pytest.raises(gr.EscapeError, match="source is not available"):
        gradient(lambda end: quad_vec(density, 0, end)[0].sum(), 1.0)
