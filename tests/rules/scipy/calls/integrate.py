import numpy as np
from scipy import integrate

from . import Call

P, TIGHT, MESH = [1.3, 0.6], {"rtol": 1e-11, "atol": 1e-12}, np.linspace(0, 1, 9)


def pendulum(p):
    def slope(t, y):
        return [y[1], t - p[0] * np.sin(y[0])]

    sol = integrate.solve_ivp(
        slope, (p[1], 2), [p[1], 0], t_eval=[1, p[0]], dense_output=True, **TIGHT
    )
    return sol.t, sol.y, sol.sol(2 * p[1])


def samples(p, n):
    x = np.linspace(0.1, 1, n) ** p[0]
    y = np.sin(np.outer(x, p))
    sums = integrate.cumulative_trapezoid(y, x, axis=0, initial=0)
    return integrate.simpson(sums, x=x, axis=0), integrate.trapezoid(y.T, dx=p[1])


def string(p):
    def slopes(x, y):
        return np.vstack([y[1], -p[0] * np.exp(y[0])])

    sol = integrate.solve_bvp(slopes, lambda a, b: [a[0], b[0] - p[1] / 9], MESH, np.zeros((2, 9)))
    return sol.y, sol.yp


def bell(p):
    return lambda x: np.exp(-p[0] * x * x)


CALLS = [
    Call("integrate.solve_ivp", pendulum, P),
    Call(
        "integrate.odeint",
        lambda p: integrate.odeint(lambda y, t, k: -k * y * y, p, [0, 1], (p[0],), **TIGHT),
        P,
    ),
    Call("integrate.solve_bvp", string, P, tol=1e-3, order=1),
    Call("integrate.quad", lambda p: integrate.quad(bell(p), p[1], p[0])[0], P),
    Call(
        "integrate.quad",
        lambda p: integrate.quad(lambda x, q: q[1] * np.exp(-q[0] * x), 0, np.inf, (p,))[0],
        P,
    ),
    Call("integrate.quad", lambda p: integrate.quad(bell(p), 0, 3, weight="cos", wvar=9)[0], P),
    Call(
        "integrate.quad_vec", lambda p: integrate.quad_vec(lambda x: np.sin(p * x), 0, p[1])[0], P
    ),
    Call(
        "integrate.dblquad integrate.nquad",
        lambda p: integrate.dblquad(lambda y, x: np.cos(p[0] * x * y), 0, p[1], 0, 1)[0],
        P,
        order=1,
    ),
    Call("integrate.fixed_quad", lambda p: integrate.fixed_quad(bell(p), 0, p[1])[0], P),
    Call(
        "integrate.simpson integrate.trapezoid integrate.cumulative_trapezoid",
        lambda p: (samples(p, 5), samples(p, 6)),
        P,
    ),
    Call(
        "integrate.romb integrate.cumulative_simpson",
        lambda p: (
            integrate.romb(bell(p)(MESH), p[1]),
            integrate.cumulative_simpson(bell(p)(MESH), x=p[1] * MESH),
        ),
        P,
    ),
]
