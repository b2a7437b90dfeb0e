"""The distributions of Kolmogorov, Smirnov, Tukey and Voigt."""

import math
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.elementary import boxcox_in_lambda
from gradrules.rules.special.families import declare, family
from gradrules.rules.special.incomplete import binomial_mass
from gradrules.rules.special.jets import flat, mapped, piecewise, plain, rule_from, slopes
from gradrules.rules.special.summation import by_ratios, summed_to


def _kolmogorov_sf(x: Any) -> Any:
    """Jacobi's two series. Each has converged in five terms, on its side of 1."""

    def small(x: Any) -> Any:
        terms = [np.exp(-((k * math.pi) ** 2) / (8 * x * x)) for k in range(1, 10, 2)]
        return -math.sqrt(2 * math.pi) / x * sum(terms)

    def large(x: Any) -> Any:
        return -2 * sum((-1) ** k * np.exp(-2 * k * k * x * x) for k in range(1, 6))

    underflows = (x < 0.04) | (x > 20)
    return piecewise(underflows, flat, lambda x: piecewise(x < 1, small, large, x), x)


def _smirnov_sf(n: Any, d: Any) -> Any:
    """The finite sum of Birnbaum and Tingey."""

    def term(j: Any, n: Any, d: Any) -> Any:
        p, q = d + j / n, (n - j) / n - d
        return np.where(q > 0, d / p * binomial_mass(j, n - j, p, q), 0)

    def inside(n: Any, d: Any) -> Any:
        return (1 - d) ** n + summed_to(np.max(n), lambda j, *args: term(j + 1, *args), n, d)

    return piecewise((d < 0) | (d > 1) | ~np.isfinite(n), flat, inside, np.floor(n), d)


def _kolmogorov(x: Any) -> Any:
    return slopes(_kolmogorov_sf, x)


def _smirnov(n: Any, d: Any) -> Any:
    return None, slopes(_smirnov_sf, n, d)[1]


# These two are given by their upper tails, so here P is the upper tail and Q the lower.
declare(family(_kolmogorov, "x", "kolmogorov", "_kolmogc", kolmogi="P", _kolmogci="Q"))
declare(family(_smirnov, "n d", "smirnov", "_smirnovc", smirnovi="n P", _smirnovci="n Q"))
builtin.scalar_rule(sp._kolmogp, in_double=True)(lambda y, x: slopes(_kolmogorov_sf, x, by=(0,)))
builtin.scalar_rule(sp._smirnovp, in_double=True)(
    lambda y, n, d: (None, slopes(_smirnov_sf, n, d, by=(1,))[1])
)


@builtin.scalar_rule(sp.tklmbda, in_double=True)
def _tklmbda(y: Any, x: Any, lmbda: Any) -> Any:
    """It inverts boxcox(p, lmbda) - boxcox(1 - p, lmbda), which is odd about p = 1 / 2."""
    side = np.where(x > 0, -1, 1)
    tail = sp.tklmbda(side * x, lmbda)
    p = np.where(tail == 0, 0.5, tail)
    density = np.where(tail == 0, 0, 1 / (p ** (lmbda - 1) + (1 - p) ** (lmbda - 1)))

    def in_lambda() -> Any:
        moved = boxcox_in_lambda(np.log(p), lmbda) - boxcox_in_lambda(np.log1p(-p), lmbda)
        return -side * density * moved

    return density, Thunk(in_lambda)


def _voigt(x: Any, sigma: Any, gamma: Any) -> Any:
    def near(u: Any, sigma: Any) -> Any:
        return sp.wofz(u / (math.sqrt(2) * sigma)) / (math.sqrt(2 * math.pi) * sigma)

    def gaussian(u: Any, sigma: Any) -> Any:
        return np.exp(-u * u / (2 * sigma * sigma)) / (math.sqrt(2 * math.pi) * sigma)

    def far(u: Any, sigma: Any) -> Any:  # a series in sigma**2, which has no hole at 0
        square = sigma * sigma / (u * u)
        lorentzian = 1j / (math.pi * u) * by_ratios(lambda k: (2 * k + 1) * square)
        return lorentzian + piecewise(mapped(np.imag, u) < sigma / 1000, gaussian, flat, u, sigma)

    def finite(u: Any, sigma: Any) -> Any:
        is_far = (np.abs(plain(u)) > 14 * sigma) & (sigma >= 0) & (mapped(np.imag, u) >= 0)
        return mapped(np.real, piecewise(is_far, far, near, u, sigma))

    return piecewise(np.abs(x) == np.inf, flat, finite, x + 1j * gamma, sigma)


builtin.scalar_rule(sp.voigt_profile, in_double=True)(rule_from(_voigt))
