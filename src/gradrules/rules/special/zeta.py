"""Zeta functions and their partial sums, by the Euler-Maclaurin formula."""

import math
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import if_real, series
from gradrules.rules.special.gamma import BERNOULLI
from gradrules.rules.special.jets import piecewise, sin_pi_of, slopes
from gradrules.rules.special.summation import recurrence_length, summed_to

_START = 16  # terms are added one by one until the rest are this smooth
_EXPREL = [1 / math.factorial(k + 1) for k in range(20)]


def _end_correction(s: Any, q: Any) -> Any:
    """The sum of (q + k)**-s over k >= 0, less the integral."""
    total, rising = 0.5, s / q
    for k, b in enumerate(BERNOULLI, 1):
        total = total + b / math.factorial(2 * k) * rising
        rising = rising * (s + (2 * k - 1)) * (s + 2 * k) / (q * q)
    return total * q**-s


def _hurwitz(s: Any, q: Any) -> Any:
    count = _START + recurrence_length(-q)
    head = summed_to(count, lambda k, s, q: (q + k) ** -s, s, q)
    return head + (q + count) ** (1 - s) / (s - 1) + _end_correction(s, q + count)


def _riemann(s: Any) -> Any:
    def reflected(s: Any) -> Any:
        size = np.exp(s * math.log(2 * math.pi) + sp.gammaln(1 - s)) / math.pi
        return size * sin_pi_of(s / 2) * _hurwitz(1 - s, 1.0)

    return piecewise(s < -0.5, reflected, lambda s: _hurwitz(s, 1.0), s)


def power_sum(first: Any, last: Any, s: Any) -> Any:
    """The sum of k**-s from `first` to `last`, which has no pole at s = 1."""

    def rest(first: Any, stop: Any, s: Any) -> Any:
        span = np.log1p((stop - first) / first)
        u = (1 - s) * span
        exprel = np.where(np.abs(u) < 1, series(u, _EXPREL), np.expm1(u) / u)
        ends = _end_correction(s, first) - _end_correction(s, stop)
        return first ** (1 - s) * span * exprel + ends

    head = sum(np.where(first + k > last, 0, (first + k) ** -s) for k in range(_START))
    total = head + rest(first + _START, np.maximum(last + 1, first + _START), s)
    return total * np.where(last - first == np.floor(last - first), 1, np.nan)


@builtin.scalar_rule(sp._zeta, in_double=True)
def _zeta(y: Any, s: Any, q: Any) -> Any:
    return if_real(slopes(_hurwitz, s, q)[0], s, q), Thunk(lambda: -s * sp._zeta(s + 1, q))


builtin.scalar_rule(sp._riemann_zeta, sp.zetac, in_double=True)(
    lambda y, s: if_real(slopes(_riemann, s)[0], s)
)
