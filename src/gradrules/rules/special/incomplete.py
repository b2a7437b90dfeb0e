"""The incomplete gamma and beta functions as formulas, and the masses that lead them.

Each computes the smaller tail by a continued fraction, so its derivatives are accurate in both.
"""

from typing import Any

import numpy as np

from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import series
from gradrules.rules.special.jets import flat, piecewise, undefined
from gradrules.rules.special.summation import continued_fraction

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_ARCTANH_TAIL = [1 / (2 * k + 3) for k in range(9)]


def _deviance(k: Any, mean: Any) -> Any:
    """k log(k / mean) + mean - k, also where its terms cancel."""
    v = (k - mean) / (k + mean)
    near = (k - mean) * v + 2 * k * v * v * v * series(v * v, _ARCTANH_TAIL)
    return np.where(np.abs(v) < 0.1, near, k * np.log(k / mean) + mean - k)


def log_poisson_mass(k: Any, mean: Any) -> Any:
    """The log of mean**k exp(-mean) / k!. A large k needs Loader's saddle-point form."""

    def saddle_point(k: Any, mean: Any) -> Any:
        stirling_error = series(1 / (k * k), _STIRLING) / k
        return -stirling_error - _deviance(k, mean) - np.log(2 * np.pi * k) / 2

    def direct(k: Any, mean: Any) -> Any:
        return k * np.log(mean) - mean - sp.gammaln(k + 1)

    return piecewise((k > 15) & (mean > 1), saddle_point, direct, k, mean)


def poisson_mass(k: Any, mean: Any) -> Any:
    def near_zero(k: Any, mean: Any) -> Any:  # only a power has all its derivatives there
        return mean**k * np.exp(-mean - sp.gammaln(k + 1))

    return piecewise(mean < 1, near_zero, lambda *args: np.exp(log_poisson_mass(*args)), k, mean)


def binomial_mass(hits: Any, misses: Any, p: Any, q: Any) -> Any:
    """`q` is 1 - p, which a caller may know more accurately."""
    n = hits + misses
    return poisson_mass(hits, n * p) * poisson_mass(misses, n * q) / poisson_mass(n, n)


def beta_mass(a: Any, b: Any, x: Any, y: Any) -> Any:
    """The density of the beta distribution, with y = 1 - x."""

    def by_powers(a: Any, b: Any, x: Any, y: Any) -> Any:
        log_beta = sp.gammaln(a) + sp.gammaln(b) - sp.gammaln(a + b)
        return x ** (a - 1) * y ** (b - 1) * np.exp(-log_beta)

    def by_masses(a: Any, b: Any, x: Any, y: Any) -> Any:
        return binomial_mass(a, b, x, y) * (a / (a + b) * b / x / y)

    return piecewise((a + b < 40) | (x * y < 1e-100), by_powers, by_masses, a, b, x, y)


def _lower_gamma(a: Any, x: Any) -> Any:
    """The limit of `_lower_beta` for a large b."""

    def level(k: int) -> tuple[Any, Any]:
        ratio = x / (a + (2 * k - 1))
        rest = (a + k) * (gap + 2 * k) / (a + (2 * k + 1))
        return (a + (k - 1) if k > 1 else 1) * k * ratio * ratio, k + k * ratio + rest

    gap = a - x + 1
    return poisson_mass(a, x) / (gap / (a + 1) + continued_fraction(level))


def _upper_gamma(a: Any, x: Any) -> Any:
    """Legendre's fraction."""
    gap = x - a + 1
    return a * poisson_mass(a, x) / (gap + continued_fraction(lambda k: (k * (a - k), gap + 2 * k)))


def gamma_tail(a: Any, x: Any, upper: Any = False) -> Any:
    """gammainc, or where `upper` gammaincc."""

    def below(a: Any, x: Any, upper: Any) -> Any:
        return _complement(upper, _lower_gamma(a, x))

    def above(a: Any, x: Any, upper: Any) -> Any:
        return _complement(~upper, piecewise(x == np.inf, flat, _upper_gamma, a, x))

    def inside(a: Any, x: Any, upper: Any) -> Any:
        return piecewise((x < a) | (x < 3), below, above, a, x, upper)

    def finite(a: Any, x: Any, upper: Any) -> Any:
        return piecewise((a >= 0) & (x >= 0), inside, undefined, a, x, upper)

    return piecewise(a == np.inf, flat, finite, a, x, np.asarray(upper))


def _complement(wanted: Any, p: Any) -> Any:
    return np.where(wanted, 1 - p, p)


def _lower_beta(a: Any, b: Any, x: Any, y: Any) -> Any:
    """The fraction of DiDonato and Morris, with the factor a taken out of its first level."""

    def level(k: int) -> tuple[Any, Any]:
        ratio = x / (a + (2 * k - 1))
        shared = k * (b - k) * ratio
        rest = (a + k) * (gap + k * (1 + y)) / (a + (2 * k + 1))
        return (a + (k - 1) if k > 1 else 1) * (n + (k - 1)) * ratio * shared, k + shared + rest

    n, gap = a + b, a * y - b * x + 1
    return b / n * binomial_mass(a, b, x, y) / (gap / (a + 1) + continued_fraction(level))


def beta_tail(a: Any, b: Any, x: Any, y: Any) -> Any:
    """betainc, with y = 1 - x. Its complement is `beta_tail(b, a, y, x)`."""

    def inside(a: Any, b: Any, x: Any, y: Any) -> Any:
        is_low = x * (b + 1) < y * (a + 1)
        ordered = [np.where(is_low, *pair) for pair in ((a, b), (b, a), (x, y), (y, x))]
        return _complement(~is_low, _lower_beta(*ordered))

    def finite(a: Any, b: Any, x: Any, y: Any) -> Any:
        return piecewise((a >= 0) & (b >= 0) & (x >= 0) & (y >= 0), inside, undefined, a, b, x, y)

    return piecewise(a + b == np.inf, flat, finite, a, b, x, y)
