"""Solvers keep their default tolerances here, and the slopes are those of the exact minimum."""

import math

import numpy as np
import pytest
from scipy import optimize
from scipy.optimize import minimize, minimize_scalar
from support import assert_close

import gradrules as gr

from .modes import check_refusal, check_slope, replayed


def banana(x, a):
    return (a - x[0]) ** 2 + 10 * (x[1] - x[0] ** 2) ** 2


def banana_slope(x, a):
    return np.array([2 * (x[0] - a) - 40 * x[0] * (x[1] - x[0] ** 2), 20 * (x[1] - x[0] ** 2)])


def banana_curvature(x, a):
    return np.array([[2 - 40 * x[1] + 120 * x[0] ** 2, -40 * x[0]], [-40 * x[0], 20]])


@pytest.mark.parametrize("method", ["Nelder-Mead", "CG", "BFGS", "SLSQP"])
def test_a_free_minimum(method):
    check_slope(lambda a: minimize(banana, [1, 1], (a,), method).x, 1.2, [1, 2.4])


def test_the_users_derivatives_are_for_the_solver():
    def together(a):
        return minimize(lambda x: (banana(x, a), banana_slope(x, a)), [0, 0], jac=True).x

    def apart(a):
        return minimize(banana, [1, 1], (a,), "trust-exact", banana_slope, banana_curvature).x

    check_slope(together, 1.2, [1, 2.4])
    check_slope(apart, 1.2, [1, 2.4])


@pytest.mark.parametrize("method", ["Nelder-Mead", "TNC"])
def test_a_bound_that_moves(method):
    def f(a):
        return minimize(banana, [0, 0], (2,), method, bounds=[(-1, a), (-5, 5)]).x

    check_slope(f, 1.2, [1, 2.4])


def test_bounds_that_the_method_ignores():
    with pytest.warns(RuntimeWarning, match="cannot handle bounds"):
        check_slope(lambda a: minimize(banana, [1, 1], a, "BFGS", bounds=[(0, 1)] * 2).x[0], 1.2, 1)


def on_a_simplex(gain, method="SLSQP"):
    return minimize(
        lambda w: w @ w / 2 - gain * w[0],
        np.ones(3) / 3,
        method=method,
        bounds=optimize.Bounds([0, 0, 0], 1),
        constraints=optimize.LinearConstraint(np.ones(3), 1, 1),
    ).x


class Model:
    def __init__(self, a):
        self.target = np.zeros(2)
        self.target[0] = a

    def __call__(self, x):
        return (x[0] - self.target[0]) ** 2 + (x[1] - math.sin(x[0])) ** 2


def reused(a):
    x, bounds, total = np.zeros(2), optimize.Bounds(np.zeros(2), np.full(2, 9.0)), 0
    for k in (1, 2):
        bounds.ub = np.array([k * a, 9])
        x = minimize(lambda x: (x[0] - 5) ** 2 + (x[1] - x[0]) ** 2, x, bounds=bounds).x
        total = total + x
    return total


def in_a_ball(r):
    inside = {"type": "ineq", "fun": lambda x, r: r * r - x @ x, "args": (r,)}
    report = minimize(lambda x: 3 * x[0] + 4 * x[1], [0.1, 0], constraints=inside)
    return np.append(report.x, report.fun)


def on_a_line(s):
    return minimize(lambda x: x @ x, [1, 1], constraints=optimize.LinearConstraint([1, s], s, s)).x


def in_two_stages(a):
    return minimize(banana, minimize(banana, [-1, 1], (a,), options={"maxiter": 2}).x, (a,)).x


def root_inside(s):
    def miss(k):
        return (optimize.brentq(lambda y: y**3 - k, -9, 9, xtol=1e-14) - s) ** 2

    return minimize_scalar(miss, (1, 2)).x


@gr.grad(opaque=True)
def foreign(x, a):
    return np.exp(x) - a * x, lambda g: (g * (np.exp(x) - a), -g * x)


def positive(objective, n=1):
    return minimize(objective, np.ones(n), bounds=[(0, None)] * n)


SLOPES = {
    "simplex": (on_a_simplex, 0.5, [2 / 3, -1 / 3, -1 / 3]),
    "vertex": (lambda gain: on_a_simplex(gain, "trust-constr"), 50.0, [0, 0, 0]),
    "ball": (in_a_ball, 1.5, [-0.6, -0.8, -5]),
    "slope": (lambda a: positive(lambda x: (x[0] + a) ** 2).jac, 1.0, [2]),
    "line": (on_a_line, 1.0, [0, 0.5]),
    "object": (lambda a: minimize(Model(a), [1, 1]).x, 1.2, [1, math.cos(1.2)]),
    "reused": (reused, 1.2, [3, 3]),
    "two stages": (in_two_stages, 1.2, [1, 2.4]),
    "only the guess": (lambda a: minimize(banana, [a, 1], (1.0,)).x, 1.5, [0, 0]),
    "at zero": (lambda a: minimize(banana, [1, 1], (a,), "Nelder-Mead").x, 0.0, [1, 0]),
    "concave": (lambda a: minimize_scalar(lambda x: -x * x, bounds=(0, a)).x, 2.0, 1),
    "golden": (lambda k: optimize.golden(lambda x: np.exp(x) - k * x), 2.0, 0.5),
    "nested": (root_inside, 1.3, 3 * 1.3**2),
    "abs at a bound": (lambda a: positive(lambda x: abs(x[0]) + (x[0] - a) ** 2).x, 0.2, [0]),
    "weak but still": (lambda a: positive(lambda x: x[0] ** 2 + (x[1] - a) ** 2, 2).x, 2.0, [0, 1]),
    "weak value": (lambda a: positive(lambda x: (x[0] - a) ** 2 + a).fun, 0.0, 1),
    "value of a line": (lambda a: minimize(lambda x: (sum(x) - a) ** 2 + a, [0, 0]).fun, 1.5, 1),
    "value of a ring": (lambda a: minimize(lambda x: (x @ x - a) * (x @ x), [1, 2]).fun, 1.0, -0.5),
    "flat value": (lambda a: minimize_scalar(lambda x: (x - a) ** 4 + a * a).fun, 1.5, 3),
    "no Hessian": (lambda a: minimize_scalar(foreign, args=(a,)).fun, 1.2, -math.log(1.2)),
}


@pytest.mark.parametrize("name", SLOPES)
def test_slopes(name):
    check_slope(*SLOPES[name])


def barrier(a):
    return minimize_scalar(lambda x: (x - 1) ** 2 + 9 * (x < a), (1.1, 2)).fun


REFUSED = {
    "few steps": (lambda a: minimize(banana, [-1, 1], a, options={"maxiter": 2}).x, "converge"),
    "from the guess": (
        lambda a: minimize(banana, [-a, 1], 1, options={"maxiter": 2}).x,
        "converge",
    ),
    "no first step": (lambda a: minimize(lambda x: 1e-10 * (x[0] - a) ** 2, [0]).x, "converge"),
    "no minimum": (lambda a: minimize(lambda x: np.exp(-a * x[0]), [3]).x, "converge"),
    "kink": (lambda a: minimize_scalar(lambda x: abs(x - a) + x * x / 9).fun, "kink"),
    "small kink": (
        lambda a: minimize_scalar(lambda x: abs(x - 1.0005) / 500 + (x - a) ** 2).x,
        "kink",
    ),
    "jump": (lambda a: barrier(a + 0.005), "jump"),
    "saddle": (lambda a: minimize(lambda x: (x[0] - a) ** 2 - x[1] ** 2, [1, 0]).fun, "saddle"),
    "inflection": (lambda a: minimize(lambda x: x[0] ** 3 + a, [0]).fun, "saddle"),
    "line": (lambda a: minimize(lambda x: (sum(x) - a) ** 2, [0, 0]).x, "singular"),
    "quartic": (lambda a: minimize_scalar(lambda x: x**4 - (a - 1) * x).x, "singular"),
    "tilting": (lambda a: positive(lambda x: (a - 1) * x[0]).fun, "singular"),
    "weak": (lambda a: positive(lambda x: (x[0] + 1 - a) ** 2).x, "weakly active"),
    "no Hessian": (lambda a: minimize_scalar(foreign, args=(a + 1,)).x, "only a first derivative"),
    "hess_inv": (lambda a: positive(lambda x: (x[0] - 2 * a) ** 2).hess_inv.todense(), "hess_inv"),
    "grid": (lambda a: optimize.brute(lambda x: (x - a) ** 2, [(0, 2)], finish=None), "finish"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    check_refusal(REFUSED[name][0], 1.0, REFUSED[name][1])


def test_a_kink_that_newton_does_not_leave_is_told():
    def f(a):
        return minimize(lambda x: abs(x[0]) + (x[0] - a) ** 2, [0.0], method="Nelder-Mead").x[0]

    with pytest.warns(gr.DerivativeWarning, match="kink"):
        gr.gradient(gr.overdub(f))(0.0)


def test_a_failure_that_is_tested_for_raises_nothing():
    def f(a):
        report = minimize(banana, [-1, 1], (a,), options={"maxiter": 2})
        return report.fun if report.success else 2 * a

    check_slope(f, 1.0, 2)


def test_a_replay_finds_its_own_active_set():
    def f(a):
        report = minimize(lambda x: (x[0] - a) ** 2, [0.5], bounds=[(0, 1)])
        assert type(report) is optimize.OptimizeResult
        return report.x[0] + report.fun

    assert_close(replayed(f, [0.3, 2.0, -1.0, 0.7]), [1, 2, -2, 1], 1e-9)


def test_many_variables():
    targets = np.cos(np.arange(1500))

    def f(s):
        def objective(x):
            return np.sum((x - s * targets) ** 2), 2 * (x - s * targets)

        return minimize(objective, 0 * targets, jac=True, bounds=optimize.Bounds(0, 9)).x.sum()

    check_slope(f, 1.3, np.maximum(targets, 0).sum())
