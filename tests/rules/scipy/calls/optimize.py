"""Differences of a solver's results need tight tolerances, or long steps."""

import math

import numpy as np
from scipy import optimize

from . import Call

P = [1.3, 0.6]
T = np.linspace(0, 2, 7)
Y = np.array([2.1, 1.5, 1.3, 0.8, 1.4, 0.55, 0.4])
A = np.array([[2.0, 0.3, 1], [0.1, 1, 0.5], [1, -1, 0.2], [0.5, 0.5, 2]])
EXACT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
LOOSE = {"tol": 2e-4, "step": 3e-2}


def bowl(x, p):
    return math.exp(x[0]) - p[0] * x[0] + (x[1] - p[1] * x[0] - 1) ** 2


def bowl_slope(x, p):
    miss = x[1] - p[1] * x[0] - 1
    return np.array([math.exp(x[0]) - p[0] - 2 * p[1] * miss, 2 * miss])


def valley(x, p):
    return np.exp(x) - p[0] * x + p[1] * x * x


def cubic(x, a, b):
    return x**3 + a * x - b


def contraction(x, p):
    return p[1] * np.cos(x) / 2 + p[0]


def fields(report, names):
    return [report[name] for name in names.split()]


def bounded(p):
    options = {"jac": bowl_slope, "tol": 1e-15, "bounds": optimize.Bounds([p[1], -9], 9)}
    return fields(optimize.minimize(bowl, [1, 1], (p,), **options), "x fun")


def constrained(p):
    constraints = [
        optimize.LinearConstraint([[1, p[0]]], -np.inf, 9),
        optimize.NonlinearConstraint(lambda x: x @ x, 0, p[1]),
    ]
    report = optimize.minimize(bowl, [0, 0], (p,), constraints=constraints, tol=1e-14)
    return fields(report, "x fun")


def robust(p):
    report = optimize.least_squares(
        lambda x, rate: x[0] * np.exp(-x[1] * T**rate) - Y,
        [1, 1],
        "cs",
        loss="soft_l1",
        f_scale=p[1],
        kwargs={"rate": p[0]},
        **EXACT,
    )
    return fields(report, "x cost fun jac")


def decay(t, height, rate):
    return height * np.exp(-rate * t)


def decay_slopes(t, height, rate):
    return np.exp(-rate * t)[:, None] * np.stack([t**0, -height * t], 1)


def unconstrained(name, **options):
    solver = getattr(optimize, name)
    return Call(
        f"optimize.{name}",
        lambda p: solver(bowl, np.zeros(2), args=(p,), disp=0, **options)[:2],
        P,
        order=1,
        **LOOSE,
    )


def fixed(name, **options):
    solver = getattr(optimize, name)
    return Call(
        f"optimize.{name}",
        lambda p: solver(lambda x: contraction(x, p) - x, np.ones(2), f_tol=1e-11, **options),
        P,
        order=1,
    )


def boxed(name, **options):
    def f(p):
        solver = getattr(optimize, name)
        return solver(lambda x: valley(x[0], p), [(-1, 1)], **options).fun

    return Call(f"optimize.{name}", f, P, order=1, **LOOSE)


def each_root(p):
    from scipy.optimize import elementwise

    ends = elementwise.bracket_root(cubic, 0.0, args=(p, p[1])).bracket
    return elementwise.find_root(cubic, ends, args=(p, p[1])).x


def each_minimum(p):
    from scipy.optimize import elementwise

    def f(x, a):
        return np.exp(x) - a * x

    points = elementwise.bracket_minimum(f, 0.0, args=(p,)).bracket
    return fields(elementwise.find_minimum(f, points, args=(p,)), "x f_x")


CALLS = [
    Call("optimize.minimize optimize.Bounds", bounded, P),
    Call("optimize.LinearConstraint optimize.NonlinearConstraint", constrained, P, **LOOSE),
    Call(
        "optimize.minimize_scalar",
        lambda p: fields(optimize.minimize_scalar(valley, args=(p,)), "x fun"),
        P,
        **LOOSE,
    ),
    Call(
        "optimize.golden optimize.brent optimize.fminbound",
        lambda p: [
            optimize.golden(valley, (p,)),
            optimize.brent(valley, (p,), full_output=True)[:2],
            optimize.fminbound(valley, p[1], 2, (p,), 1e-9),
        ],
        P,
        order=1,
        **LOOSE,
    ),
    unconstrained("fmin", xtol=1e-9, ftol=1e-15, full_output=True),
    unconstrained("fmin_powell", xtol=1e-9, ftol=1e-15),
    unconstrained("fmin_cg", fprime=bowl_slope, gtol=1e-8, full_output=True),
    unconstrained("fmin_bfgs", fprime=bowl_slope, gtol=1e-8),
    unconstrained("fmin_ncg", fprime=bowl_slope, avextol=1e-8, full_output=True),
    unconstrained("fmin_slsqp", ieqcons=[lambda x, p: p[1] - x[1]], acc=1e-14, full_output=True),
    Call(
        "optimize.fmin_l_bfgs_b optimize.fmin_tnc",
        lambda p: [
            solver(bowl, [1, 1], bowl_slope, (p,), bounds=[(p[1], None), (None, 9)], **options)[0]
            for solver, options in (
                (optimize.fmin_l_bfgs_b, {"pgtol": 1e-9}),
                (optimize.fmin_tnc, {"disp": 0, "ftol": 0, "xtol": 0}),
            )
        ],
        P,
        order=1,
        **LOOSE,
    ),
    Call(
        "optimize.fmin_cobyla",
        lambda p: optimize.fmin_cobyla(
            lambda x: x[0], [1], lambda x: x[0] ** 3 - p[0], rhoend=1e-8
        ),
        P,
        order=1,
        **LOOSE,
    ),
    boxed("differential_evolution", seed=0, popsize=5, maxiter=3, tol=9),
    boxed("dual_annealing", seed=0, maxiter=3),
    boxed("shgo", n=5),
    boxed("direct", len_tol=1e-4, maxfun=9999),
    Call(
        "optimize.basinhopping optimize.brute",
        lambda p: [
            optimize.basinhopping(bowl, [0, 0], 1, minimizer_kwargs={"args": (p,)}, seed=0).fun,
            optimize.brute(bowl, [(0, 1), (0, 2)], (p,), 3, full_output=True)[1],
        ],
        P,
        order=1,
        **LOOSE,
    ),
    Call("optimize.least_squares", robust, P, order=1, **LOOSE),
    Call(
        "optimize.leastsq",
        lambda y: optimize.leastsq(lambda x: decay(T, *x) - y, [1, 1], full_output=True, **EXACT)[
            0
        ],
        Y,
        order=1,
        **LOOSE,
    ),
    Call(
        "optimize.curve_fit",
        lambda d: optimize.curve_fit(decay, d[0], d[1], sigma=d[2], jac=decay_slopes, **EXACT),
        [T, Y, 1 + T],
        **LOOSE,
    ),
    Call("optimize.nnls", lambda m: optimize.nnls(m[:, :3], m[:, 3]), np.c_[A, [2, -1, 2, 1]]),
    Call(
        "optimize.lsq_linear",
        lambda p: fields(optimize.lsq_linear(p[0] * A, Y[:4], (0, p[1]), "bvls"), "x cost fun"),
        P,
    ),
    Call(
        "optimize.linprog",
        lambda m: fields(optimize.linprog(-m[3], m[:3], Y[:3] * m[3, 0]), "x fun slack"),
        A,
        order=1,
    ),
    Call(
        "optimize.isotonic_regression",
        lambda d: fields(optimize.isotonic_regression(d[0], weights=d[1], increasing=False), "x"),
        [Y, 1 + T],
    ),
    Call(
        "optimize.brentq optimize.brenth optimize.bisect optimize.ridder optimize.toms748",
        lambda p: [
            getattr(optimize, name)(cubic, 0, 3, tuple(p), xtol=1e-14)
            for name in ("brentq", "brenth", "bisect", "ridder", "toms748")
        ],
        P,
        order=1,
    ),
    Call(
        "optimize.newton optimize.root_scalar",
        lambda p: [
            optimize.newton(cubic, np.ones(2), args=(p, 2.0), tol=1e-13),
            optimize.root_scalar(cubic, tuple(p), bracket=[0, 3]).root,
        ],
        P,
    ),
    Call(
        "optimize.fsolve optimize.root",
        lambda p: [
            optimize.fsolve(cubic, [1, 1], (p, p[0]), xtol=1e-12),
            optimize.root(lambda x: contraction(x[::-1], p) - x * p, [1, 1], tol=1e-12).x,
        ],
        P,
    ),
    Call("optimize.fixed_point", lambda p: optimize.fixed_point(contraction, p, (p,), 1e-13), P),
    *map(fixed, ("newton_krylov", "broyden1", "broyden2", "diagbroyden")),
    *[fixed(name, alpha=0.7) for name in ("linearmixing", "excitingmixing")],
    fixed("anderson", alpha=0.7, M=1),
    Call(
        "optimize.elementwise.find_root optimize.elementwise.bracket_root",
        each_root,
        P,
        since=(1, 15),
    ),
    Call(
        "optimize.elementwise.find_minimum optimize.elementwise.bracket_minimum",
        each_minimum,
        P,
        since=(1, 15),
        **LOOSE,
    ),
    Call(
        "optimize.approx_fprime optimize.check_grad",
        lambda p: [
            optimize.approx_fprime(p, bowl, 1e-2, p),
            optimize.check_grad(bowl, bowl_slope, p, p, epsilon=1e-2),
        ],
        P,
        order=1,
    ),
    Call(
        "optimize.rosen optimize.rosen_der optimize.rosen_hess optimize.rosen_hess_prod",
        lambda x: [
            *(optimize.rosen(x), optimize.rosen_der(x), optimize.rosen_hess(x)),
            optimize.rosen_hess_prod(x, x),
        ],
        Y[:3],
    ),
]
