"""scipy.optimize and scipy.integrate under overdub."""

import functools
import math

import numpy as np
import pytest
from cases.programs import PROGRAMS
from scipy import integrate, optimize
from support import assert_close, central_differences

import gradrules as gr

TIGHT = {"rtol": 1e-11, "atol": 1e-12}


class Model:
    def __init__(self, p):
        self.k = np.zeros(2)
        self.k[:] = p

    def equations(self, x):
        return [x[0] ** 3 + x[1] - self.k[0], x[1] - self.k[1] * math.sin(x[0])]

    def slope(self, t, y):
        return [y[1], -self.k[0] * math.sin(y[0]) + t]


def cubic(x, a, b):
    return x**3 + a * x - b


def in_a_loop(p):
    total = 0.0
    for b in (1.0, 2.0):
        total += optimize.brentq(lambda x: cubic(x, p[0], b * p[1]), 0, 3, xtol=1e-15)  # noqa: B023
    return total


def system(p):
    sol = optimize.root(Model(p).equations, [1.0, 0.5], tol=1e-12)
    return sol.x[0] * sol["x"][1] + sol.fun[0] if sol.success else np.inf


def ivp(p):
    sol = integrate.solve_ivp(Model(p).slope, (p[1], 2), [p[1], 0], t_eval=[1, p[0]], **TIGHT)
    return np.sum(sol.y[0] * sol.t)


def dense(p):
    sol = integrate.solve_ivp(lambda t, y: -p[0] * y, (0, 1), [1], dense_output=True, **TIGHT)
    return sol.sol(p[1])[0]


def samples(p, n):
    x = np.linspace(0.1, 1, n) ** p[0]
    y = np.sin(np.outer(x, p))
    sums = integrate.cumulative_trapezoid(y, x, axis=0, initial=0)
    return integrate.simpson(sums, x, axis=0) @ integrate.trapezoid(y.T, dx=p[1])


CASES = {
    "loop": in_a_loop,
    "toms748": lambda p: optimize.toms748(cubic, 0, 3, tuple(p), full_output=True)[1].root,
    "newton": lambda p: optimize.newton(functools.partial(cubic, a=p[0], b=p[1]), p[0], tol=1e-13),
    "newtons": lambda p: optimize.newton(cubic, np.ones(2), args=(p, 2.0), tol=1e-13).sum(),
    "scalar": lambda p: optimize.root_scalar(cubic, (p[0], p[1]), bracket=[0, 3]).root,
    "fsolve": lambda p: optimize.fsolve(Model(p).equations, [1, 0.5], xtol=1e-12)[1],
    "root": system,
    "quad": lambda p: integrate.quad(lambda x: math.exp(-p[0] * x * x), p[1], p[0])[0],
    "tail": lambda p: integrate.quad(lambda x, q: q[1] * np.exp(-q[0] * x), 0, np.inf, (p,))[0],
    "ivp": ivp,
    "dense": dense,
    "odeint": lambda p: integrate.odeint(lambda y, t, k: -k * y * y, p, [0, 1], (p[0],), **TIGHT)[
        1, 1
    ],
    "even": lambda p: samples(p, 6),
    "odd": lambda p: samples(p, 5),
}
P = np.array([1.3, 0.6])


@pytest.mark.parametrize("name", CASES)
def test_every_mode(name):
    f, g = CASES[name], gr.overdub(CASES[name])
    value, gradient = gr.value_and_gradient(g)(P)
    assert_close(value, f(P))
    assert_close(gradient, central_differences(f, P, 1e-2), 1e-7)
    assert_close(gr.gradient(g, backend=gr.Forward())(P), gradient, 1e-9)
    traces = []
    prepared = gr.prepare(gr.gradient(lambda p: traces.append(1) or g(p)), engine="numpy")
    prepared(P)
    up, down = (prepared(P + np.array([h, 0])) for h in (1e-3, -1e-3))
    assert len(traces) == 1
    assert_close(gr.hessian(g)(P)[0], (up - down) / 2e-3, 1e-4)


@pytest.mark.parametrize("name", ["sir_solve_ivp", "pipes_brentq"])
def test_programs(name):
    case = next(case for case in PROGRAMS if case["name"] == name)
    f, x = case["f"], case["x"]
    prepared = gr.prepare(gr.value_and_gradient(gr.overdub(f)), engine="numpy")
    assert_close(prepared(x)[1], gr.gradient(gr.overdub(f))(x), 1e-9)
    value, gradient = prepared(1.02 * x)
    assert_close(value, f(1.02 * x))
    assert_close(gradient, central_differences(f, 1.02 * x), case["tol"])


def test_the_end_of_a_span():
    def f(p):
        return integrate.solve_ivp(lambda t, y: -p[0] * y, (0, p[1]), [1.0], **TIGHT).y[0, -1]

    assert_close(gr.gradient(gr.overdub(f))(P), -P[::-1] * np.exp(-P.prod()), 1e-9)


REFUSED = {
    "did not converge": lambda p: optimize.brentq(cubic, 0, 3, (p, 1.0), maxiter=2, disp=False),
    "singular": lambda p: optimize.bisect(lambda x: x**3 - (p - 1), -1, 2),
    "fjac": lambda p: optimize.root(lambda x: x - p, [0.0]).fjac[0, 0],
    "jump": lambda p: integrate.quad(lambda x: 1.0 if x < p else 0.0, 0, 3, points=[p])[0],
    "seems to jump": lambda p: integrate.odeint(lambda y, t: (t < p) - y, 0.0, [0, 2])[1, 0],
    "solve_ivp seems to jump": lambda p: integrate.solve_ivp(
        lambda t, y: (t < p) - y, (0, 2), [0.0], **TIGHT
    ).y[0, -1],
    "t_events": lambda p: integrate.solve_ivp(
        lambda t, y: -p, (0, 2), [1.0], events=lambda t, y: y[0]
    ).t_events[0][0],
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(gr.GradRulesError, match=message):
        gr.gradient(gr.overdub(REFUSED[message]))(1.0)


def test_a_failed_solve_is_not_integrated_again():
    def f(p):
        return integrate.solve_ivp(lambda t, y: p * y * y, (0, 5), [1.0]).y[0, -1]

    with pytest.raises(gr.GradRulesError, match="solve_ivp did not converge, so"):
        gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy")(1.0)


def test_the_callback_keeps_its_side_effects():
    def f(p):
        calls = 0

        def counted(x):
            nonlocal calls
            calls += 1
            return x * x - p

        root, report = optimize.brentq(counted, 0, 3, full_output=True)
        assert calls == report.function_calls
        return root

    assert_close(gr.gradient(gr.overdub(f))(4.0), 0.25)


def test_a_small_jump_that_moves_is_told():
    def area(p):
        return integrate.quad(lambda x: p * p * x + 1e-3 * (x < p), 0, 1)[0]

    with pytest.warns(gr.DerivativeWarning, match="seems to jump"):
        gr.gradient(gr.overdub(area))(0.4)


@pytest.mark.parametrize("end", [1, np.inf])
@pytest.mark.parametrize("place", [0.1, 0.23, 0.25, 1 / 3, 0.4, 0.5, 0.79])
def test_a_jump_at_a_round_number_is_found(place, end):
    def area(p):
        return integrate.quad(lambda x: np.exp(-p * x) * (x < p), 0, end)[0]

    with pytest.raises(gr.NoRuleError, match="seems to jump"):
        gr.gradient(gr.overdub(area))(place)


def test_a_root_that_is_zero_but_for_rounding():
    f = gr.overdub(lambda w: optimize.brentq(lambda x: np.expm1(x) - w, -1, 2))
    assert gr.gradient(f)(0.0) == pytest.approx(1)
