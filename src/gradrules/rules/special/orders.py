"""Bessel and Struve functions of a real argument as formulas, for derivatives in the order."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradrules.core.values import Function
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.gamma import reciprocal_gamma
from gradrules.rules.special.incomplete import poisson_mass
from gradrules.rules.special.jets import (
    cos_pi_of,
    flat,
    mapped,
    piecewise,
    plain,
    sin_pi_of,
    undefined,
)
from gradrules.rules.special.summation import (
    COUNTS,
    by_ratios,
    continued_fraction,
    from_peak,
    integral,
    recurrence_length,
    summed,
)


def _on_half_line(formula: Function) -> Function:
    """Left of zero, only integer orders have real values."""

    def finite(v: Any, x: Any) -> Any:
        return piecewise((x >= 0) & np.isfinite(v), formula, undefined, v, x)

    return lambda v, x: piecewise(x == np.inf, flat, finite, v, x)


def _k(v: Any, x: Any, log_scale: Any) -> Any:
    """K times exp(x + log_scale). K is half the integral of exp(v t - x cosh t)."""

    def integrand(t: Any, v: Any, x: Any, log_scale: Any) -> Any:
        rise = np.minimum(2 * np.sinh(t / 2) ** 2, 1e100 / plain(x))  # cosh t - 1, kept finite
        return np.exp(v * t - x * rise + log_scale) / 2

    def positive(v: Any, x: Any, log_scale: Any) -> Any:
        step = 1 / np.sqrt(1.5 * np.hypot(plain(v), plain(x)) + 6)
        return integral(integrand, np.arcsinh(plain(v) / plain(x)), step, v, x, log_scale)

    return piecewise(x > 0, positive, undefined, v, x, log_scale)


@_on_half_line
def kve(v: Any, x: Any) -> Any:
    return _k(v, x, 0.0)


@_on_half_line
def kv(v: Any, x: Any) -> Any:
    return _k(v, x, -x)


@_on_half_line
def ive(v: Any, x: Any) -> Any:
    def series(v: Any, x: Any) -> Any:  # each term of I's own is a product of two masses
        def term(k: Any, v: Any, x: Any) -> Any:
            return poisson_mass(k, x / 2) * poisson_mass(k + v, x / 2)

        return from_peak(term, (np.hypot(plain(v), plain(x)) - plain(v)) / 2, v, x)

    def reflected(v: Any, x: Any) -> Any:
        return series(-v, x) - 2 / math.pi * sin_pi_of(v) * _k(v, x, -2 * x)

    return piecewise(v < -0.5, reflected, series, v, x)


def iv(v: Any, x: Any) -> Any:
    return ive(v, x) * np.exp(x)


def _hankel_integral(v: Any, x: Any) -> Any:
    """H1 = J + iY, for an order that is small enough that the integrand does not oscillate."""

    def integrand(log_t: Any, v: Any, x: Any) -> Any:
        t = np.exp(np.minimum(log_t, 10))
        return np.exp((v + 0.5) * log_t - t + (v - 0.5) * np.log(1 + 0.5j * t / x))

    phase = np.exp(1j * x) * np.exp(-0.5j * math.pi * (v + 0.5) - sp.gammaln(v + 0.5))
    return np.sqrt(2 / (math.pi * x)) * phase * integral(integrand, 0.0, 0.35, v, x)


def _hankels(v: Any, x: Any) -> tuple[Any, Any]:
    """H1 of the orders v >= 0 and v + 1. It grows with the order, so the recurrence is stable."""
    steps = np.floor(v)
    first = v - steps
    low, high = _hankel_integral(first, x), _hankel_integral(first + 1, x)
    for k in range(recurrence_length(steps)):
        higher = 2 * (first + (k + 1)) / x * high - low
        low, high = np.where(k < steps, high, low), np.where(k < steps, higher, high)
    return low, high


def _y(v: Any, x: Any) -> Any:
    return piecewise(x > 0, lambda v, x: mapped(np.imag, _hankels(v, x)[0]), undefined, v, x)


def _j(v: Any, x: Any) -> Any:
    def series(v: Any, x: Any) -> Any:
        first = poisson_mass(v, x / 2) * np.exp(x / 2)
        return first * by_ratios(lambda k: -x * x / (4 * (k + 1) * (v + (k + 1))))

    def by_wronskian(v: Any, x: Any) -> Any:  # where J would be lost beside Y
        ratio = -continued_fraction(lambda k: (-1.0, 2 * (v + k) / x))
        low, high = (mapped(np.imag, h) for h in _hankels(v, x))
        return 2 / (math.pi * x) / (ratio * low - high)

    def far(v: Any, x: Any) -> Any:
        return piecewise(x < v, by_wronskian, lambda v, x: mapped(np.real, _hankels(v, x)[0]), v, x)

    return piecewise(x * x < 8 * (v + 1), series, far, v, x)


@_on_half_line
def jv(v: Any, x: Any) -> Any:
    return piecewise(
        v < 0, lambda v, x: cos_pi_of(v) * _j(-v, x) + sin_pi_of(v) * _y(-v, x), _j, v, x
    )


@_on_half_line
def yv(v: Any, x: Any) -> Any:
    return piecewise(
        v < 0, lambda v, x: cos_pi_of(v) * _y(-v, x) - sin_pi_of(v) * _j(-v, x), _y, v, x
    )


def _struve_series(sign: int, v: Any, x: Any) -> Any:
    """Struve's H, with the sign -1, or his L."""

    def terms() -> Iterator[Any]:
        # Terms of a negative order may start at poles of gamma, so its reciprocal is not updated.
        power = (x / 2) ** (v + 1) / math.gamma(1.5)
        for k in COUNTS:
            yield power * reciprocal_gamma(v + (k + 0.5))
            power = power * (sign * x * x / (4 * k + 2))

    return summed(terms(), 2 + recurrence_length(-v))


def struve(v: Any, x: Any) -> Any:
    def integrand(log_t: Any, v: Any, x: Any) -> Any:
        t = np.exp(np.minimum(log_t, 50))
        return np.exp(log_t - t + (v - 0.5) * np.log1p(t * t / (x * x)))

    def far(v: Any, x: Any) -> Any:  # where the series would cancel
        factor = (x / 2) ** (v - 1) * reciprocal_gamma(v + 0.5) / math.sqrt(math.pi)
        return yv(v, x) + factor * integral(integrand, 0.0, 0.3, v, x)

    return piecewise((x > 8) & (x > v), far, functools.partial(_struve_series, -1), v, x)


def modstruve(v: Any, x: Any) -> Any:
    return _struve_series(1, v, x)
