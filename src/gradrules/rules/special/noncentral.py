"""The noncentral chi-square, F and t distributions, as mixtures of central ones.

Each cumulative formula sums the smaller tail. It is right only up to a constant, which is enough.
"""

import math
from typing import Any

import numpy as np

from gradrules.core.tangents import Thunk
from gradrules.core.values import Function
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.families import declare, family, searches, with_density
from gradrules.rules.special.formulas import normal_density
from gradrules.rules.special.incomplete import beta_mass, beta_tail, gamma_tail, poisson_mass
from gradrules.rules.special.jets import evaluated, flat, piecewise, plain, slopes, undefined
from gradrules.rules.special.summation import from_peak, integral


def _on_half_line(formula: Function) -> Function:
    """For parameters that must not be negative, and then the variable."""

    def inside(*args: Any) -> Any:
        return piecewise((args[-1] < 0) | (args[-1] == np.inf), flat, formula, *args)

    def guarded(*args: Any) -> Any:
        valid = args[-1] == args[-1]
        for parameter in args[:-1]:
            valid = valid & (parameter >= 0) & (parameter < np.inf)
        return piecewise(valid, inside, undefined, *args)

    return guarded


def _larger_root(a: Any, b: Any, c: Any) -> Any:
    """Of a x**2 - b x - c, which is where the terms below have their peaks."""
    a, b, c = map(plain, (a, b, c))
    root = np.sqrt(b * b + 4 * a * c)
    return np.where(b >= 0, (b + root) / (2 * a), 2 * c / (root - b))


def _chi_square_mixture(central: Function, df: Any, nc: Any, x: Any) -> Any:
    def term(j: Any, df: Any, nc: Any, x: Any) -> Any:
        return poisson_mass(j, nc / 2) * central(df / 2 + j, x / 2)

    return from_peak(term, _larger_root(1, -df / 2, nc * x / 4), df, nc, x)


@_on_half_line
def chi_square_pdf(df: Any, nc: Any, x: Any) -> Any:
    return _chi_square_mixture(lambda a, z: poisson_mass(a - 1, z) / 2, df, nc, x)


@_on_half_line
def _chi_square_cdf(df: Any, nc: Any, x: Any) -> Any:
    upper = x > df + nc
    tail = _chi_square_mixture(lambda a, z: gamma_tail(a, z, upper), df, nc, x)
    return np.where(upper, -tail, tail)


def chi_square(x: Any, df: Any, nc: Any) -> Any:
    return (
        Thunk(lambda: evaluated(chi_square_pdf, df, nc, x)),
        slopes(_chi_square_cdf, df, nc, x)[0],
        Thunk(lambda: -evaluated(chi_square_pdf, df + 2, nc, x)),
    )


def _f_mixture(central: Function, m: Any, n: Any, nc: Any, x: Any) -> Any:
    def term(j: Any, m: Any, n: Any, nc: Any, x: Any) -> Any:
        total = n + m * x
        return poisson_mass(j, nc / 2) * central(m / 2 + j, n / 2, m * x / total, n / total)

    pull = nc / 2 * m * x / (n + m * x)
    return from_peak(term, _larger_root(1, pull - m / 2, pull * (m + n) / 2), m, n, nc, x)


@_on_half_line
def f_pdf(m: Any, n: Any, nc: Any, x: Any) -> Any:
    return _f_mixture(beta_mass, m, n, nc, x) * (m / (n + m * x)) * (n / (n + m * x))


@_on_half_line
def _f_cdf(m: Any, n: Any, nc: Any, x: Any) -> Any:
    def lower(*args: Any) -> Any:
        return _f_mixture(beta_tail, *args)

    def upper(*args: Any) -> Any:
        return -_f_mixture(lambda a, b, x, y: beta_tail(b, a, y, x), *args)

    return piecewise(m * x < m + nc, lower, upper, m, n, nc, x)


def _student_mixture(normal: Function) -> Function:
    """The mean of `normal(s, nc, t)`, where s**2 is a chi-square variable over its degrees."""

    def integrand(u: Any, peak: Any, df: Any, nc: Any, t: Any) -> Any:
        stretch = np.exp(np.minimum(-u - 4, 50))  # with few degrees the left tail is very long
        log_s = np.minimum(np.log(peak) + u - stretch + math.exp(-4), 50)
        weight = np.exp(df * (log_s - np.expm1(2 * log_s) / 2)) * (1 + stretch)
        return weight * normal(np.exp(log_s), nc, t)

    def mean(df: Any, nc: Any, t: Any) -> Any:
        s = _larger_root(df + t * t, t * nc, df + 1)
        step = 0.8 / np.sqrt(plain((df + t * t) * s * s + df) + 16)
        return df * poisson_mass(df / 2, df / 2) * integral(integrand, 0.0, step, s, df, nc, t)

    def valid(df: Any, nc: Any, t: Any) -> Any:
        return piecewise(df == np.inf, lambda df, *rest: normal(1, *rest), mean, df, nc, t)

    def finite(df: Any, nc: Any, t: Any) -> Any:
        return piecewise((df > 0) & np.isfinite(nc + t), valid, undefined, df, nc, t)

    return lambda df, nc, t: piecewise(np.abs(t) == np.inf, flat, finite, df, nc, t)


def _normal_pdf(s: Any, nc: Any, t: Any) -> Any:
    return s * normal_density(t * s - nc)


def _normal_cdf(s: Any, nc: Any, t: Any) -> Any:
    side = np.where(t < nc, 1, -1)
    return side * sp.ndtr(side * (t * s - nc))


student_pdf = _student_mixture(_normal_pdf)
f = with_density(_f_cdf, lambda *args: evaluated(f_pdf, *args))
student = with_density(_student_mixture(_normal_cdf), lambda *args: evaluated(student_pdf, *args))

declare(family(chi_square, "x df nc", "chndtr"))
declare(searches(chi_square, "x df nc", sp.chndtr, chndtrix="P df nc"))
declare(searches(chi_square, "x df nc", sp.chndtr, chndtridf="x P nc", chndtrinc="x df P"))
declare(family(f, "m n nc x", "ncfdtr"))
declare(searches(f, "m n nc x", sp.ncfdtr, ncfdtri="m n nc P", ncfdtrinc="m n P x"))
declare(searches(f, "m n nc x", sp.ncfdtr, ncfdtridfn="P n nc x", ncfdtridfd="m P nc x"))
declare(family(student, "df nc t", "nctdtr"))
declare(searches(student, "df nc t", sp.nctdtr, nctdtrit="df nc P"))
declare(searches(student, "df nc t", sp.nctdtr, nctdtridf="P nc t", nctdtrinc="df P t"))
