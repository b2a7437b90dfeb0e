"""solve_ivp and odeint, against solutions in closed form."""

import math

import mpmath as mp
import numpy as np
import pytest
from scipy import interpolate, linalg, optimize
from scipy.integrate import odeint, solve_ivp, trapezoid
from support import assert_close, central_differences

import gradrules as gr
from gradrules.rules.scipy.integrate import carriers

from .checks import TIGHT, assert_like, assert_slopes


@pytest.fixture(params=["sensitivities", "adjoint"])
def either_way(request, monkeypatch):
    if request.param == "adjoint":
        monkeypatch.setattr(carriers, "_FEW_STATES", 0)


def gradient(f, x):
    return gr.gradient(gr.overdub(f))(x)


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"])
def test_every_method_at_its_default_tolerance(method, either_way):
    def f(p):
        return solve_ivp(lambda t, y: -p[0] * y**2, (0, 2), [p[1]], method=method).y[0, -1]

    p = np.array([1.3, 0.6])
    assert_close(gradient(f, p), gr.gradient(lambda p: 1 / (1 / p[1] + 2 * p[0]))(p), 1e-6)


@pytest.mark.parametrize("end", [2.0, -1.0])
def test_the_start_the_end_and_the_first_state(end, either_way):
    def f(p):
        return solve_ivp(lambda t, y: -p[0] * t * y, (p[1], p[2]), [p[3]], **TIGHT).y[0, -1]

    assert_like(f, lambda p: p[3] * np.exp(p[0] * (p[1] ** 2 - p[2] ** 2) / 2), [0.7, 0.3, end, 2])


def test_third_derivatives():
    f = gr.overdub(lambda k: odeint(lambda y, t: -k * y, 1.0, [0, 2], **TIGHT)[1, 0])
    third = gr.derivative(gr.gradient(gr.gradient(f)))(0.5)
    assert third == pytest.approx(-8 / np.e, rel=1e-6)


def test_a_stiff_state_that_follows_its_forcing(either_way):
    times = np.linspace(1, 9, 5)

    def f(p):
        slope = lambda t, y: -1e7 * (y - p[0] * np.cos(p[1] * t))  # noqa: E731
        return np.sum(solve_ivp(slope, (0, 9), [0.0], "BDF", times, **TIGHT).y)

    assert_like(f, lambda p: np.sum(p[0] * np.cos(p[1] * (times - 1e-7))), [2, 0.8], order=1)


def test_robertsons_kinetics(either_way):
    def f(p):
        def slope(y, t):
            a, b, c = 0.04 * p[0] * y[0], 3e7 * p[1] * y[1] ** 2, 1e4 * p[2] * y[1] * y[2]
            return [c - a, a - b - c, b]

        y = odeint(slope, [1, 0, 0], [0, 1, 1e4], rtol=1e-11, atol=1e-16, mxstep=10000)
        return y[2, 0] + 1e4 * y[1, 1]

    assert_close(gradient(f, np.ones(3)), central_differences(f, np.ones(3), 0.03), 1e-6)


@pytest.mark.parametrize(("n", "method"), [(120, "RK45"), (320, "BDF")])
def test_many_states(n, method):
    mode, rate = np.sin(np.pi * np.arange(1, n + 1) / (n + 1)), 2 - 2 * np.cos(np.pi / (n + 1))
    scale = 1 if method == "RK45" else 1 / rate

    def f(p):
        def slope(t, y):
            return scale * p[0] * np.diff(np.concatenate([[0], y, [0]]), 2)

        return solve_ivp(slope, (0, 1), p[1] * mode, method).y[:, -1] @ mode

    exact = gr.gradient(lambda p: p[1] * np.exp(-scale * rate * p[0]) * (mode @ mode))
    assert_close(gradient(f, np.array([0.7, 2])), exact(np.array([0.7, 2])), 1e-6)


def test_a_solution_that_is_zero_has_sensitivities(either_way):
    def f(k):
        return solve_ivp(lambda t, y: [y[1], k - 25 * y[0]], (0, 7), [0.0, 0.0]).y[0, -1]

    assert gradient(f, 0.0) == pytest.approx((1 - np.cos(35)) / 25, rel=1e-6)


def test_complex_states():
    def f(p):
        y = solve_ivp(lambda t, y: (1j * p[0] - p[1]) * y, (0, 2), [1 + 0j], **TIGHT).y[0, -1]
        return y.real + 2 * y.imag

    assert_like(
        f, lambda p: np.exp(-2 * p[1]) * (np.cos(2 * p[0]) + 2 * np.sin(2 * p[0])), [1.3, 0.2]
    )


def test_dense_output_in_the_time_alone():
    assert_like(
        lambda t: solve_ivp(lambda t, y: -y, (0, 1), [1.0], dense_output=True, **TIGHT).sol(t[0])[
            0
        ],
        lambda t: np.exp(-t[0]),
        [0.4],
    )


def test_an_empty_span():
    assert_slopes(lambda t: solve_ivp(lambda t, y: -2 * y, (0, t), [3.0]).y[0, -1], 0.0, -6, 0.01)
    assert_slopes(lambda t: odeint(lambda y, t: -2 * y, [3.0], np.stack([0 * t, t]))[1, 0], 0.0, -6)


PULSES = {
    "grid": lambda k: odeint(
        lambda y, t: -0.1 * y + k * np.exp(-((t - 50) ** 2)), [0.0], np.linspace(0, 60, 61)
    )[-1, 0],
    "tcrit": lambda k: odeint(
        lambda y, t: -0.1 * y + (k if 50 <= t <= 50.5 else 0.0),
        [0.0],
        np.linspace(0, 60, 121),
        tcrit=[50.0, 50.5],
    )[-1, 0],
    "first_step": lambda k: solve_ivp(
        lambda t, y: k * np.exp(-1e8 * (t - 3e-4) ** 2) + 0 * y,
        (0, 9),
        [0.0],
        first_step=1e-4,
        **TIGHT,
    ).y[0, -1],
}


@pytest.mark.parametrize("name", PULSES)
def test_a_pulse_that_the_solve_saw(name, either_way):
    assert gradient(PULSES[name], 2.0) == pytest.approx(PULSES[name](1.0), rel=1e-5)


def test_a_pulse_that_the_solve_missed_raises():
    def f(k):
        return odeint(lambda y, t: k * (t > 50) * (t < 50.01), [0.0], [0, 60])[-1, 0]

    assert f(2.0) == 0
    with pytest.raises(gr.GradRulesError, match=r"at t = 60, y\[0\] is 0 and not 0.02"):
        gradient(f, 2.0)


@pytest.mark.parametrize(("n", "method"), [(2.0, "RK45"), (1.0, "BDF"), (0.7, "LSODA")])
def test_a_hill_response_from_zero(n, method, either_way):
    def f(p):
        def slope(t, y):
            c = np.maximum(y[0], 0) ** p[1]
            return [p[0] * (t > 0.5) - y[0], c / (1 + c)]

        return solve_ivp(slope, (0, 2.5), [0.0, 0.0], method, **TIGHT).y[1, -1]

    def exact(a, n):
        return mp.quad(lambda t: 1 / (1 + (a * -mp.expm1(-t)) ** -n), [0, 2])

    expected = [float(mp.diff(exact, (1.5, n), k, h=1e-5)) for k in [(1, 0), (0, 1)]]
    assert_close(gradient(f, np.array([1.5, n])), expected, 1e-5)


def dosed(p):
    """At the time 4, with a dose `p[0]` that stops at `p[1]`, and is eliminated at `p[2]`."""
    return p[0] / p[2] * (np.exp(-p[2] * (4 - p[1])) - np.exp(-4 * p[2]))


STEP = interpolate.interp1d([-9, 0, 9], [1, 0, 0], kind="previous")
UNTIL = {
    "if": lambda t, end: 1.0 if t < end else 0.0,
    "mask": lambda t, end: np.where(np.array([t, 9]) >= end, 0, 1)[0],
    "heaviside": lambda t, end: np.heaviside(end - t, 0.5),
    "sign": lambda t, end: (1 - np.sign(t - end)) / 2,
    "floor": lambda t, end: 1 - math.floor((t - end) / 10 + 1),
    "int": lambda t, end: [1, 0][int((t - end) / 10 + 1)],
    "remainder": lambda t, end: ((t - end) % 10 - (t - end)) / 10,
    "searchsorted": lambda t, end: 1 - np.searchsorted(np.stack([end, end + 9]), t),
    "argmax": lambda t, end: np.argmax(np.stack([t, end])),
    "interp1d": lambda t, end: STEP(t - end),
}


@pytest.mark.parametrize("name", UNTIL)
def test_a_dose_that_stops_at_a_fitted_time(name):
    def f(p):
        slope = lambda t, y: p[0] * UNTIL[name](t, p[1]) - p[2] * y  # noqa: E731
        return solve_ivp(slope, (0, 4), [0.0], **TIGHT).y[0, -1]

    p = np.array([2, 1.3, 0.1])
    assert_close(gradient(f, p), gr.gradient(dosed)(p), 1e-7)


@pytest.mark.parametrize("dose", [2.0, 0.0])
def test_a_dose_to_second_order(dose, either_way):
    def f(p):
        return odeint(lambda y, t: p[0] * (t < p[1]) - p[2] * y, 0.0, np.linspace(0, 4, 41))[-1, 0]

    assert_like(f, dosed, [dose, 1.3, 0.1])


@pytest.mark.parametrize("room", [20.0, 293.0])
def test_a_jump_is_seen_in_any_units(room):
    def f(off):
        return solve_ivp(lambda t, y: (t < off) - 0.1 * (y - room), (0, 4), [room]).y[0, -1]

    assert gradient(f, 1.3) == pytest.approx(np.exp(-0.27), rel=1e-6)


def test_a_rate_that_changes_at_a_threshold(either_way):
    def f(p):
        return solve_ivp(lambda t, y: y if y[0] < p[1] else p[2] * y, (0, 2), [p[0]], **TIGHT).y[
            0, -1
        ]

    assert_like(f, lambda p: p[1] * np.exp(p[2] * (2 - np.log(p[1] / p[0]))), [0.3, 1, 1.02])


def test_a_kink_to_second_order():
    def f(p):
        return solve_ivp(lambda t, y: np.minimum(y, p[1]), (0, 2), [p[0]], **TIGHT).y[0, -1]

    assert_like(f, lambda p: p[1] * (3 - np.log(p[1] / p[0])), [0.3, 1])


def test_a_tank_that_stays_empty():
    def f(p):
        y = solve_ivp(lambda t, y: [-p[1] if y[0] > 0 else 0, y[0]], (0, 5), [p[0], 0], **TIGHT).y
        return y[0, -1] + y[1, -1]

    assert_like(f, lambda p: p[0] ** 2 / (2 * p[1]), [2, 0.9])


def test_repeated_doses():
    def f(p):
        slope = lambda y, t: ((t - p[0]) % 2 < p[1]) - 0.3 * y  # noqa: E731
        return odeint(slope, 0.0, [0, 7.9], hmax=0.1, mxstep=5000, **TIGHT)[1, 0]

    def exact(p):
        starts = p[0] + np.arange(0, 8, 2)
        return np.sum(np.exp(0.3 * (starts - 7.9)) * np.expm1(0.3 * p[1])) / 0.3

    assert_like(f, exact, [0.4, 0.5], order=1)


def test_switches_that_coincide():
    def f(lags):
        return odeint(lambda y, t: (t > lags) @ np.array([1.0, 3.0]), 0.0, [0, 4])[1, 0]

    assert_slopes(f, [1, 1], [-1, -3])


@pytest.mark.parametrize("lag", [0.0, 2.0, 4.0])
def test_a_switch_at_the_start_or_at_an_output_has_the_mean_slope(lag):
    def f(lag):
        return np.sum(odeint(lambda y, t: 1.0 * (t > lag), 0.0, [0, 2, 4]))

    assert gradient(f, lag) == pytest.approx({0: -1, 2: -1.5, 4: -0.5}[lag])


def test_a_span_that_ends_at_its_switch():
    def f(off):
        return solve_ivp(lambda t, y: (t < off) - y, (0, off), [0.0], **TIGHT).y[0, -1]

    assert gradient(f, 1.3) == pytest.approx(np.exp(-1.3), rel=1e-6)


def test_sliding_along_a_switch_is_refused():
    def f(k):
        return solve_ivp(lambda t, y: -k * np.sign(y), (0, 1.001), [1.0]).y[0, -1]

    with pytest.raises(gr.NoRuleError, match="slides along a switch"):
        gradient(f, 1.0)


def test_a_special_case_in_the_function_is_told():
    def f(k):
        return odeint(lambda y, t: 1.0 if k == 0 else np.exp(k * t), 0.0, [0, 2])[1, 0]

    with pytest.warns(gr.DerivativeWarning, match="test of equality"):
        gradient(f, 0.0)


def test_a_jump_in_a_primitive_is_refused():
    @gr.grad(opaque=True)
    def until(t, end):
        return float(t < end), lambda g: (0 * g, 0 * g)

    with pytest.raises(gr.NoRuleError, match="seems to jump"):
        gradient(lambda end: odeint(lambda y, t: until(t, end) - y, 0.0, [0, 2])[1, 0], 1.3)


def test_a_solver_in_the_function():
    def f(k):
        slope = lambda y, t: optimize.brentq(lambda u: u + k * y[0], -9, 9, xtol=1e-14)  # noqa: E731
        return odeint(slope, 1.0, [0, 0.5])[1, 0]

    assert gradient(f, 0.7) == pytest.approx(-0.5 * np.exp(-0.35), rel=1e-6)


def falling(p, terminal=True, **options):
    def lands(t, y):
        return y[0] - p[2]

    lands.terminal = terminal
    return solve_ivp(lambda t, y: [y[1], -p[0]], (0, 3), [p[1], 0], events=lands, **options)


def landing(p):
    return np.sqrt(2 * (p[1] - p[2]) / p[0])


@pytest.mark.parametrize(
    ("f", "exact"),
    [
        (lambda p: falling(p).t_events[0][0], landing),
        (lambda p: falling(p, False, t_eval=[3]).y_events[0][0, 1], lambda p: -p[0] * landing(p)),
        (lambda p: falling(p).t[-1] * falling(p).y[1, -1], lambda p: -p[0] * landing(p) ** 2),
    ],
)
def test_events(f, exact, either_way):
    assert_like(f, exact, [4, 2, 0.1])


def test_an_event_where_the_function_jumps():
    def f(p):
        slope = lambda t, y: -p[0] * (y + 1) * (y > 0)  # noqa: E731
        return solve_ivp(slope, (0, 5), [p[1]], events=lambda t, y: y[0]).t_events[0][0]

    assert_like(f, lambda p: np.log1p(p[1]) / p[0], [0.7, 2], order=1)


def test_a_ball_that_bounces():
    def f(p):
        def ground(t, y):
            return y[0]

        ground.terminal, ground.direction = True, -1
        t, y = 0.0, [p[0], 0.0]
        for _ in range(3):
            sol = solve_ivp(lambda t, y: [y[1], -2], (t, 9), y, events=ground)
            t, y = sol.t[-1], [0.0, -p[1] * sol.y[1, -1]]
        return t

    assert_like(f, lambda p: np.sqrt(p[0]) * (1 + 2 * p[1] + 2 * p[1] ** 2), [2, 0.8], order=1)


def test_an_integral_over_the_solvers_own_steps():
    def area(k):
        sol = solve_ivp(lambda t, y: -k * y, (0, 3), [1.0], rtol=1e-6)
        assert type(sol.t) is np.ndarray
        return trapezoid(sol.y[0], sol.t)

    with pytest.warns(gr.DerivativeWarning, match="solver's own steps"):
        assert gradient(area, 1.0) == pytest.approx(4 * np.exp(-3) - 1, rel=0.02)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_own_steps_are_told_only_if_they_are_used_and_move(backend):
    def slope(use, **options):
        f = gr.overdub(lambda k: use(solve_ivp(lambda t, y: -k * y, (0, 3), [1.0], **options).y[0]))
        return gr.jacobian(f, backend=backend)(1.0)

    with pytest.warns(gr.DerivativeWarning, match="Give t_eval"):
        slope(np.sum)
    assert slope(lambda y: y @ np.eye(len(y))[-1]) == pytest.approx(-3 * np.exp(-3))
    times = np.linspace(0, 3, 13)
    assert slope(np.sum, first_step=0.25, max_step=0.25) == pytest.approx(-times @ np.exp(-times))


def test_a_failed_solve_raises_only_for_its_derivative():
    def f(p, tests):
        sol = solve_ivp(lambda t, y: p * y * y, (0, 5), [1.0])
        return 2 * p if tests and not sol.success else sol.y[0, -1]

    assert gradient(lambda p: f(p, True), 1.0) == 2
    with pytest.raises(gr.GradRulesError, match="solve_ivp did not converge, so"):
        gr.prepare(gr.gradient(gr.overdub(lambda p: f(p, False))), engine="numpy")(1.0)


def test_the_result_is_scipys_own_class():
    def f(p):
        sol = solve_ivp(lambda t, y: -p * y, (0, 1), [1.0])
        assert type(sol) is type(solve_ivp(lambda t, y: y, (0, 1), [1.0]))
        return sol["y"][0, -1]

    assert gradient(f, 1.0) == pytest.approx(-1 / np.e)


def test_a_jacobian_with_many_rows(either_way):
    times, matrix = np.linspace(0, 1, 4), np.array([[-1.0, 2], [0.5, -3]])

    def f(p):
        return odeint(lambda y, t: p[0] * matrix @ y, [1, p[1]], times)

    def exact(p):
        return np.stack([linalg.expm(t * p[0] * matrix) @ np.stack([1, p[1]]) for t in times])

    assert_like(f, gr.overdub(exact), [0.8, 2], order=1)


def test_an_operator_in_the_function_is_overdubbed_too():
    def f(k):
        force = lambda y, t: -gr.gradient(lambda u: k * math.pow(u, 2) / 2)(y[0])  # noqa: E731
        return odeint(force, 1.0, [0, 1])[1, 0]

    assert gradient(f, 0.7) == pytest.approx(-np.exp(-0.7), rel=1e-6)


def test_states_in_very_different_units(either_way):
    def f(p):
        def slope(y, t):
            return [-p[0] * y[0], 1e25 * p[1] * y[0] - y[1], 1e-45 * y[1]]

        return odeint(slope, [1, 0, 0], [0, 2], atol=[1e-9, 1e16, 1e-29])[1, 2] * 1e20

    def exact(p):
        return p[1] / (1 - p[0]) * (np.expm1(-2) - np.expm1(-2 * p[0]) / p[0])

    assert_like(f, exact, [0.4, 2], order=1)
