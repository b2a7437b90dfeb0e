"""scipy.integrate in every mode, and whole programs that call solvers."""

import math

import numpy as np
import pytest
from cases.programs import PROGRAMS
from scipy import integrate
from support import assert_close, central_differences

import gradrules as gr

TIGHT = {"rtol": 1e-11, "atol": 1e-12}


class Model:
    def __init__(self, p):
        self.k = np.zeros(2)
        self.k[:] = p

    def slope(self, t, y):
        return [y[1], -self.k[0] * math.sin(y[0]) + t]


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
    return integrate.simpson(sums, x=x, axis=0) @ integrate.trapezoid(y.T, dx=p[1])


CASES = {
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


def test_a_failed_solve_is_not_integrated_again():
    def f(p):
        return integrate.solve_ivp(lambda t, y: p * y * y, (0, 5), [1.0]).y[0, -1]

    with pytest.raises(gr.GradRulesError, match="solve_ivp did not converge, so"):
        gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy")(1.0)


def test_a_small_jump_that_moves_is_counted():
    def area(p):
        return integrate.quad(lambda x: p * p * x + 1e-3 * (x < p), 0, 1)[0]

    assert_close(gr.gradient(gr.overdub(area))(0.4), 0.401, 1e-9)


@pytest.mark.parametrize("end", [1, np.inf])
@pytest.mark.parametrize("place", [0.1, 0.23, 0.25, 1 / 3, 0.4, 0.5, 0.79])
def test_a_jump_at_a_round_number_is_counted(place, end):
    def area(p):
        return integrate.quad(lambda x: np.exp(-p * x) * (x < p), 0, end)[0]

    left = math.exp(-(place**2))
    assert_close(gr.gradient(gr.overdub(area))(place), 2 * left - (1 - left) / place**2, 1e-8)


def test_a_vector_over_an_infinite_range():
    def areas(p):
        return integrate.quad_vec(lambda x: np.exp(-p * x * x), -np.inf, np.inf)[0]

    assert_close(gr.jacobian(gr.overdub(areas))(P), np.diag(-np.sqrt(np.pi / P**3) / 2), 1e-8)
