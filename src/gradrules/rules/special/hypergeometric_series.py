"""Hypergeometric functions and orthogonal polynomials as formulas, for their parameters."""

from typing import Any

import numpy as np

from gradrules.core.values import Function
from gradrules.rules.special import orders
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.gamma import reciprocal_gamma
from gradrules.rules.special.jets import piecewise, plain, undefined
from gradrules.rules.special.summation import by_ratios, integral, out_of_reach, recurrence_length


def _series(tops: list[Any], bottoms: list[Any], x: Any) -> Any:
    def ratio(k: int) -> Any:
        found = x / (k + 1)
        for a in tops:
            found = found * (a + k)
        for b in bottoms:
            found = found / (b + k)
        return found

    # Until a negative parameter is passed, terms that have become small may grow again.
    return by_ratios(ratio, 1 + sum(recurrence_length(-b) for b in bottoms))


def hyp0f1(b: Any, x: Any) -> Any:
    def by_bessel(b: Any, x: Any) -> Any:
        return (-x) ** ((1 - b) / 2) * orders.jv(b - 1, 2 * np.sqrt(-x)) / reciprocal_gamma(b)

    return piecewise(x < -4 * np.abs(b) - 4, by_bessel, lambda b, x: _series([], [b], x), b, x)


def hyp1f1(a: Any, b: Any, x: Any) -> Any:
    def kummer(a: Any, b: Any, x: Any) -> Any:  # so that the terms do not alternate
        return np.exp(x) * _series([b - a], [b], -x)

    def asymptotic(a: Any, b: Any, x: Any) -> Any:  # where those terms would overflow
        ratio = reciprocal_gamma(b - a) / reciprocal_gamma(b)
        return ratio * (-x) ** -a * _series([a, a - b + 1], [], -1 / x)

    def negative(a: Any, b: Any, x: Any) -> Any:
        return piecewise(x < -650, asymptotic, kummer, a, b, x)

    return piecewise(x < -1, negative, lambda a, b, x: _series([a], [b], x), a, b, x)


def _euler_integral(a: Any, b: Any, c: Any, x: Any) -> Any:
    """For c > b > 0, in the log odds of Euler's variable."""

    def integrand(u: Any, a: Any, b: Any, c: Any, x: Any) -> Any:
        log_t, log_rest = sp.log_expit(u), sp.log_expit(-u)
        log_base = np.log(np.exp(log_rest) + (1 - x) * np.exp(log_t))
        return np.exp(b * log_t + (c - b) * log_rest - a * log_base - log_beta)

    log_beta = sp.gammaln(b) + sp.gammaln(c - b) - sp.gammaln(c)
    step = 1.5 / np.sqrt(np.abs(plain(a)) + plain(c) + 4)
    return integral(integrand, np.log(plain(b / (c - b))), step, a, b, c, x)


def hyp2f1(a: Any, b: Any, c: Any, x: Any) -> Any:
    def pfaff(a: Any, b: Any, c: Any, x: Any) -> Any:
        return (1 - x) ** -a * _series([a, c - b], [c], x / (x - 1))

    def by_series(a: Any, b: Any, c: Any, x: Any) -> Any:
        return piecewise(x < -0.5, pfaff, lambda a, b, c, x: _series([a, b], [c], x), a, b, c, x)

    def inside(a: Any, b: Any, c: Any, x: Any) -> Any:
        is_slow = (x < -9) | (x > 0.9)
        return piecewise(is_slow & fits(b, c), _euler_integral, by_series, a, b, c, x)

    def fits(b: Any, c: Any) -> Any:
        return (b > 0.05) & (c > b + 0.05)

    def gauss(a: Any, b: Any, c: Any, x: Any) -> Any:
        top = reciprocal_gamma(c - a) * reciprocal_gamma(c - b)
        return top / (reciprocal_gamma(c) * reciprocal_gamma(c - a - b))

    def edge(a: Any, b: Any, c: Any, x: Any) -> Any:  # Gauss's sum knows no derivative in x
        return piecewise((x == 1) & (c > a + b) & (x is plain(x)), gauss, undefined, a, b, c, x)

    a, b = np.where(fits(b, c), a, b), np.where(fits(b, c), b, a)  # it is symmetric in these
    return piecewise(x < 1, inside, edge, a, b, c, x)


def hyperu(a: Any, b: Any, x: Any) -> Any:
    def integrand(u: Any, a: Any, b: Any, x: Any) -> Any:
        t = np.minimum(np.exp(u), 1e100)
        return np.exp(a * u - x * t + (b - a - 1) * np.log1p(t) - sp.gammaln(a))

    def by_integral(a: Any, b: Any) -> Any:
        gap = plain(b - 1 - x)  # the peak is a root of x t**2 - gap t - a
        root = np.sqrt(gap * gap + 4 * plain(a * x))
        peak = np.where(gap > 0, (gap + root) / (2 * plain(x)), 2 * plain(a) / (root - gap))
        step = 0.8 / np.sqrt(plain(a + np.abs(b)) + 4)
        return integral(integrand, np.log(peak), step, a, b, x)

    # The integral needs a > 0. From there the recurrence leads down, as U grows that way.
    x = x * np.where(x > 0, 1, np.nan)
    steps = np.maximum(-np.floor(a - 0.5), 0)
    top = a + steps
    low = by_integral(top, b)
    high = by_integral(top + 1, b) if np.any(steps > 0) else 0
    for k in range(recurrence_length(steps)):
        at = top - k
        lower = (2 * at - b + x) * low - at * (at - b + 1) * high
        low, high = np.where(k < steps, lower, low), np.where(k < steps, low, high)
    return low


def _polynomial(n: Any, first: Any, factors: Function) -> Any:
    """From p0 = 1 and p1, where `factors(k)` multiply p(k - 1) and p(k - 2) to give pk."""
    if np.any(n % 1 > 0):
        raise out_of_reach("the degree of a polynomial is not an integer")
    before, last, found = 1.0, first, np.where(n == 1, first, 0)
    for k in range(2, recurrence_length(n) + 1):
        near, far = factors(k)
        before, last = last, near * last + far * before
        found = np.where(n == k, last, found)
    return found + (n == 0)


def genlaguerre(n: Any, a: Any, x: Any) -> Any:
    return _polynomial(n, 1 + a - x, lambda k: ((2 * k - 1 + a - x) / k, (1 - k - a) / k))


def gegenbauer(n: Any, a: Any, x: Any) -> Any:
    return _polynomial(n, 2 * a * x, lambda k: (2 * (k - 1 + a) * x / k, (2 - k - 2 * a) / k))


def jacobi(n: Any, a: Any, b: Any, x: Any) -> Any:
    def factors(k: int) -> tuple[Any, Any]:
        s = 2 * k + a + b
        bottom = 2 * k * (s - k) * (s - 2)
        near = (s - 1) * (s * (s - 2) * x + (a - b) * (a + b))
        return near / bottom, -2 * (k - 1 + a) * (k - 1 + b) * s / bottom

    return _polynomial(n, (a - b + (a + b + 2) * x) / 2, factors)
