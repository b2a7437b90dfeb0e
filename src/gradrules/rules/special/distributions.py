"""Incomplete gamma and beta functions, the distributions made of them, and their inverses."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.families import declare, family, searches, with_density
from gradrules.rules.special.formulas import normal_density
from gradrules.rules.special.gamma import psi_step
from gradrules.rules.special.incomplete import beta_tail, gamma_tail, log_poisson_mass
from gradrules.rules.special.jets import flat, piecewise, slopes


def gamma_density(a: Any, x: Any) -> Any:
    large = (a > 20) & (x > 1) & (x < np.inf)  # where the logarithms would cancel
    x_power = sp.xlogy(a - 1, np.where(x == np.inf, 1, x))
    density = np.exp(x_power - x - sp.gammaln(a))
    if np.any(large):
        a, x = np.where(large, a, 1.0), np.where(large, x, 1.0)
        density = np.where(large, np.exp(log_poisson_mass(a, x)) * (a / x), density)
    return density[()]


def _gamma_partials(y: Any, a: Any, x: Any) -> Any:
    return (
        Thunk(lambda: y * (np.log(np.where(x == np.inf, 1, x)) - sp.psi(a))),
        Thunk(lambda: y * ((a - 1) / x - 1)),
    )


def beta_density(a: Any, b: Any, x: Any) -> Any:
    large = (a + b > 40) & (np.minimum(a, b) > 0) & (x > 1e-100) & (x < 1)  # as for the gamma
    density = np.exp(sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b))
    if np.any(large):
        a, b, x = (np.where(large, value, 0.5) for value in (a, b, x))
        n = a + b
        masses = log_poisson_mass(a, n * x) + log_poisson_mass(b, n * (1 - x))
        log_factor = np.log(a / n * b / x / (1 - x)) - log_poisson_mass(n, n)
        density = np.where(large, np.exp(masses + log_factor), density)
    return density[()]


def _beta_partials(y: Any, a: Any, b: Any, x: Any) -> Any:
    return (
        Thunk(lambda: y * (np.log(x) + psi_step(a, b))),
        Thunk(lambda: y * (np.log1p(-x) + psi_step(b, a))),
        Thunk(lambda: y * ((a - 1) / x - (b - 1) / (1 - x))),
    )


_gamma_inside = operation(gamma_density).bind
builtin.scalar_rule(gamma_density, in_double=True)(_gamma_partials)
_beta_inside = operation(beta_density).bind
builtin.scalar_rule(beta_density, in_double=True)(_beta_partials)


# At the ends of the support only the form with powers has all its derivatives.
def _gamma_pdf(a: Any, x: Any) -> Any:
    end = x == 0
    at, shape = np.where(end, x, 1), np.where(end, a, 1)
    at_end = at ** (shape - 1) * np.exp(-at) * sp.rgamma(shape)
    return np.where(end, at_end, _gamma_inside(a, np.where(end, 1, x)))


def _beta_pdf(a: Any, b: Any, x: Any) -> Any:
    end = (x == 0) | (x == 1)
    at, p, q = np.where(end, x, 0.5), np.where(end, a, 1), np.where(end, b, 1)
    at_end = at ** (p - 1) * (1 - at) ** (q - 1) / np.maximum(sp.beta(p, q), 1e-300)
    return np.where(end, at_end, _beta_inside(a, b, np.where(end, 0.5, x)))


def _chi_square_pdf(df: Any, x: Any) -> Any:
    return _gamma_pdf(df / 2, x / 2) / 2


def _f_pdf(m: Any, n: Any, x: Any) -> Any:
    # Measured from the nearer end of the beta distribution, since 1 - w loses the tail.
    low, total = m * x < n, n + m * x
    a, b, w = np.where(low, m, n) / 2, np.where(low, n, m) / 2, np.where(low, m * x, n) / total
    return _beta_pdf(a, b, w) * (m / total) * (n / total)


def _student_pdf(df: Any, t: Any) -> Any:
    df = np.minimum(df, 1e30)  # as good as normal, which an infinite df stands for
    peak = np.where(df > 1e15, np.sqrt(df / 2), sp.poch(df / 2, 0.5)) / np.sqrt(np.pi * df)
    return peak * np.exp(-(df + 1) / 2 * np.log1p(t * t / df))


def _beta_cdf(a: Any, b: Any, x: Any) -> Any:
    return beta_tail(a, b, x, 1 - x)


def _f_cdf(m: Any, n: Any, x: Any) -> Any:
    def finite(m: Any, n: Any, x: Any) -> Any:
        return beta_tail(m / 2, n / 2, m * x / (n + m * x), n / (n + m * x))

    return piecewise(x == np.inf, flat, finite, m, n, x)


def _student_cdf(df: Any, t: Any) -> Any:
    def by_beta(df: Any, t: Any) -> Any:
        tail = beta_tail(df / 2, 0.5, 1 / (1 + t * t / df), t * t / (df + t * t)) / 2
        return np.where(t < 0, tail, 1 - tail)

    def near_zero(df: Any, t: Any) -> Any:  # where t * t would hide the slope in t
        log_peak = log_poisson_mass(df / 2, df / 2) - log_poisson_mass(df / 2 - 0.5, df / 2)
        return t * (1 - (1 + 1 / df) * t * t / 6) * np.exp(log_peak) / np.sqrt(2 * np.pi)

    def nearly_normal(df: Any, t: Any) -> Any:  # Fisher's expansion, where the fraction cancels
        u = t * t
        terms = (u + 1) / 4 + (((3 * u - 7) * u - 5) * u - 3) / (96 * df)
        return sp.ndtr(t) - normal_density(t) * t * terms / df

    def usual(df: Any, t: Any) -> Any:
        return piecewise(t * t * (1 + 1 / df) < 1e-8, near_zero, by_beta, df, t)

    def finite(df: Any, t: Any) -> Any:
        return piecewise(df > 1e5 * (1 + t * t * t * t), nearly_normal, usual, df, t)

    return piecewise(np.abs(t) == np.inf, flat, finite, df, t)


def _rate_gamma(rate: Any, shape: Any, x: Any) -> Any:
    def in_rate() -> Any:  # at either end the probability is the same for every rate
        is_end = (x == 0) | (x == np.inf)
        inside = np.where(is_end, 1, x)
        return np.where(is_end, 0, inside * _gamma_pdf(shape, rate * inside))

    in_shape = slopes(gamma_tail, shape, rate * x)[0]
    return Thunk(in_rate), in_shape, Thunk(lambda: rate * _gamma_pdf(shape, rate * x))


def _poisson(k: Any, mean: Any) -> Any:
    return None, Thunk(lambda: -_gamma_pdf(np.floor(k) + 1.0, mean))


def _binomial_slope(k: Any, n: Any, p: Any) -> Any:
    """That of the cumulative function, in p."""
    return np.where(k == n, 0, -_beta_pdf(k + 1.0, np.where(k == n, 1.0, n - k), p))


def _binomial(k: Any, n: Any, p: Any) -> Any:
    return None, None, Thunk(lambda: _binomial_slope(np.floor(k), np.trunc(n), p))


def _negative_binomial(k: Any, n: Any, p: Any) -> Any:
    return None, None, Thunk(lambda: _beta_pdf(np.trunc(n) * 1.0, np.trunc(k) + 1.0, p))


def _normal(mean: Any, sd: Any, x: Any) -> Any:
    z = (x - mean) / sd
    density = normal_density(z) / sd
    return -density, -z * density, density


def _poisson_cdf(k: Any, mean: Any) -> Any:
    return gamma_tail(k + 1, mean, upper=True)


def _binomial_cdf(k: Any, n: Any, p: Any) -> Any:
    return piecewise(k >= n, flat, lambda k, n, p: beta_tail(n - k, k + 1, 1 - p, p), k, n, p)


def _negative_binomial_cdf(k: Any, n: Any, p: Any) -> Any:
    return _beta_cdf(n, k + 1, p)


def _chi_square_cdf(df: Any, x: Any) -> Any:
    return gamma_tail(df / 2, x / 2)


_gamma = with_density(gamma_tail, _gamma_pdf)
beta = with_density(_beta_cdf, _beta_pdf)
_chi_square = with_density(_chi_square_cdf, _chi_square_pdf)
_f = with_density(_f_cdf, _f_pdf)
_student = with_density(_student_cdf, _student_pdf)
declare(family(_gamma, "a x", "gammainc", "gammaincc", gammaincinv="a P", gammainccinv="a Q"))
declare(family(beta, "a b x", "betainc", "betaincc", betaincinv="a b P", betainccinv="a b Q"))
declare(family(beta, "a b x", "btdtr", btdtri="a b P"))
declare(family(_chi_square, "df x", "chdtr", "chdtrc", chdtri="df Q"))
declare(family(_f, "m n x", "fdtr", "fdtrc", fdtri="m n P"))
declare(family(_student, "df t", "stdtr", stdtrit="df P"))
declare(family(_rate_gamma, "a b x", "gdtr", "gdtrc", gdtrix="a b P"))
declare(searches(beta, "a b x", sp.betainc, btdtria="P b x", btdtrib="a P x"))
declare(searches(_chi_square, "df x", sp.chdtr, chdtriv="P x"))
declare(searches(_f, "m n x", sp.fdtr, fdtridfd="m P x"))
declare(searches(_student, "df t", sp.stdtr, stdtridf="P t"))
declare(searches(_rate_gamma, "a b x", sp.gdtr, gdtria="P b x", gdtrib="a P x"))
declare(family(_normal, "mean sd x", nrdtrimn="P sd x", nrdtrisd="mean P x"))

# SciPy rounds the counts of these to integers, so they are constant in them.
declare(family(_poisson, "k mean", "pdtr", "pdtrc", pdtri="k P"))
declare(family(_binomial, "k n p", "bdtr", "bdtrc", bdtri="k n P"))
declare(family(_negative_binomial, "k n p", "nbdtr", "nbdtrc", nbdtri="k n P"))


# But where it solves for a count, the counts are real numbers.
def _gammaincc_of_count(k: Any, mean: Any) -> Any:
    return sp.gammaincc(k + 1, mean)


def _betainc_of_hits(k: Any, n: Any, p: Any) -> Any:
    return sp.betaincc(k + 1, n - k, p)


def _betainc_of_misses(k: Any, n: Any, p: Any) -> Any:
    return sp.betainc(n, k + 1, p)


_real_poisson = with_density(_poisson_cdf, lambda k, mean: -_gamma_pdf(k + 1, mean))
real_binomial = with_density(_binomial_cdf, _binomial_slope)
real_negative_binomial = with_density(
    _negative_binomial_cdf, lambda k, n, p: _beta_pdf(n, k + 1, p)
)
declare(searches(_real_poisson, "k mean", _gammaincc_of_count, pdtrik="P mean"))
declare(searches(real_binomial, "k n p", _betainc_of_hits, bdtrik="P n p", bdtrin="k P p"))
declare(
    searches(real_negative_binomial, "k n p", _betainc_of_misses, nbdtrik="P n p", nbdtrin="k P p")
)
