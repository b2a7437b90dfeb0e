"""What is differentiated in place of SciPy's source, where that would give a wrong slope or none.

The values are still SciPy's. Each formula is for location 0 and scale 1, inside the support.
"""

import functools
from typing import Any

import numpy as np
from scipy import integrate, stats
from scipy import special as sp

from gradrules.core import builtin
from gradrules.core.levels import decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.rules.scipy._followed import call_source
from gradrules.rules.scipy.stats.following import FAMILIES, call, call_hook, family_of
from gradrules.rules.scipy.stats.hooks import by_formula, declare, formulas
from gradrules.rules.special.formulas import series

_LOG_ROOT_2PI = np.log(2 * np.pi) / 2


def _replace(name: str, **given: Function) -> None:
    """`name` is a family's, and each keyword a hook's."""
    if (family := family_of(getattr(stats, name, None))) is None:
        return
    for method, formula in given.items():
        formulas[family, hook := "_" + method] = formula
        is_continuous = isinstance(FAMILIES[family], stats.rv_continuous)
        has_rule = is_continuous and method in ("cdf", "sf", "ppf", "isf")  # it reads `formulas`
        if not has_rule:
            declare(getattr(type(FAMILIES[family]), hook), hook, by_formula)


def _density(name: str, logpdf: Function, **others: Function) -> None:
    _replace(name, logpdf=logpdf, pdf=lambda *args: np.exp(logpdf(*args)), **others)


def _normal(x: Any) -> Any:
    return -0.5 * x * x - _LOG_ROOT_2PI


def _log1p_ratio(u: Any) -> Any:
    """log1p(u) / u, by its series where that has a removable pole."""
    near = np.abs(u) < 0.05
    small, large = np.where(near, u, 0), np.where(near, 1, u)
    return np.where(near, series(-small, [1 / k for k in range(1, 18)]), np.log1p(large) / large)


def _log_power(x: Any, c: Any) -> Any:
    """The log of (1 - c x) ** (1 / c)."""
    return -x * _log1p_ratio(-c * x)


def _extreme(x: Any, c: Any) -> Any:
    t = _log_power(x, c)
    return (1 - c) * t - np.exp(t)


def _kappa4_logcdf(x: Any, h: Any, k: Any) -> Any:
    return _log_power(np.exp(_log_power(x, k)), h)


# SciPy has special cases for a shape of zero, in which that plays no part.
_replace("genextreme", logpdf=_extreme, logcdf=lambda x, c: -np.exp(_log_power(x, c)))
_replace(
    "genpareto",
    logpdf=lambda x, c: (1 + c) * _log_power(x, -c),
    logsf=lambda x, c: _log_power(x, -c),
)
_replace(
    "kappa4",
    logpdf=lambda x, h, k: (1 - k) * _log_power(x, k) + (1 - h) * _kappa4_logcdf(x, h, k),
    logcdf=_kappa4_logcdf,
)
_density(
    "skewnorm",
    lambda x, a: np.log(2) + _normal(x) + sp.log_ndtr(a * x),
    cdf=lambda x, a: sp.ndtr(x) - 2 * sp.owens_t(x, a),
    sf=lambda x, a: sp.ndtr(-x) + 2 * sp.owens_t(x, a),
)


def _tukey_quantile(q: Any, lam: Any) -> Any:
    return sp.boxcox(q, lam) - sp.boxcox1p(-q, lam)


# SciPy's tail is that of the shape 0 for all below 1e-4, and so does not invert these.
_replace("tukeylambda", ppf=_tukey_quantile, isf=lambda q, lam: -_tukey_quantile(q, lam))


def _log_i0(x: Any) -> Any:
    """The scaled function alone has a kink at zero."""
    near = np.abs(x) < 1
    return np.where(near, np.log(sp.i0(np.where(near, x, 0))), np.log(sp.i0e(x)) + np.abs(x))


def _von_mises(x: Any, kappa: Any) -> Any:
    return kappa * np.cos(x) - _log_i0(kappa) - 2 * _LOG_ROOT_2PI


def _generalised_normal_cdf(x: Any, beta: Any) -> Any:
    tail = sp.gammaincc(1 / beta, np.abs(np.where(x == 0, 1, x)) ** beta) / 2
    return np.where(x == 0, 0.5, np.where(x < 0, tail, 1 - tail))


def _by_quadrature(name: str, start: float, value_there: float) -> None:
    """Tails whose source is compiled, as integrals of the density."""

    def density(x: Any, *shapes: Any) -> Any:
        return call_hook(FAMILIES[name], "_pdf", x, *shapes)

    def cdf(*arrays: Any) -> Any:
        x, *shapes = np.broadcast_arrays(*arrays)
        parts = [
            call(integrate.quad, density, start, x[i], tuple(shape[i] for shape in shapes))[0]
            for i in np.ndindex(x.shape)
        ]
        return value_there + np.reshape(as_array(parts), x.shape)

    _replace(name, cdf=cdf, sf=lambda *args: 1 - cdf(*args))


# SciPy's formulas have a kink at zero, where the functions have none.
_replace("cauchy", logpdf=lambda x: -np.log(np.pi) - np.log1p(x * x))
_replace("logistic", logpdf=lambda x: sp.log_expit(x) + sp.log_expit(-x))
_replace("genlogistic", logpdf=lambda x, c: np.log(c) + c * sp.log_expit(x) + sp.log_expit(-x))
_replace("rice", pdf=lambda x, b: x * np.exp(_log_i0(x * b) - (x * x + b * b) / 2))
_replace("gennorm", cdf=_generalised_normal_cdf, sf=lambda x, b: _generalised_normal_cdf(-x, b))
for _name in ("vonmises", "vonmises_line"):
    _density(_name, _von_mises)
    _by_quadrature(_name, 0.0, 0.5)


# SciPy takes the logarithm of the density, which underflows.
_replace("laplace", logpdf=lambda x: -np.abs(x) - np.log(2))


def _log_ndtr(x: Any) -> Any:
    """Constant at infinity, which is a usual end for a truncation."""
    end = np.isinf(x)
    return np.where(end, np.where(x > 0, 0, -np.inf), sp.log_ndtr(np.where(end, 0, x)))


def _log_mass(a: Any, b: Any) -> Any:
    """Of the normal distribution between two points, from the tail where nothing cancels."""
    low, high = _log_ndtr(np.where(a > 0, -b, a)), _log_ndtr(np.where(a > 0, -a, b))
    return high + np.log(-np.expm1(low - high))


def _log_share(part: Any, rest: Any) -> Any:
    """The log of one mass over the sum of two, from their logs."""
    return sp.log_expit(part - rest)


# SciPy sorts the cases by indexing, and computes them in complex numbers.
_replace(
    "truncnorm",
    logpdf=lambda x, a, b: _normal(x) - _log_mass(a, b),
    logcdf=lambda x, a, b: _log_share(_log_mass(a, x), _log_mass(x, b)),
    logsf=lambda x, a, b: _log_share(_log_mass(x, b), _log_mass(a, x)),
)


def _hyperbolic(x: Any, p: Any, a: Any, b: Any) -> Any:
    gamma, r = np.sqrt((a - b) * (a + b)), np.hypot(1, x)
    constant = p * np.log(gamma) - np.log(sp.kve(p, gamma)) + gamma - _LOG_ROOT_2PI
    return constant + (p - 0.5) * np.log(r / a) + np.log(sp.kve(p - 0.5, a * r)) + b * x - a * r


# Their source is compiled.
_density("genhyperbolic", _hyperbolic)
_by_quadrature("genhyperbolic", -np.inf, 0.0)
_replace(
    "geninvgauss",
    logpdf=lambda x, p, b: (p - 1) * np.log(x) - b * (x + 1 / x - 2) / 2 - np.log(2 * sp.kve(p, b)),
)
_by_quadrature("geninvgauss", 0.0, 0.0)


def _poisson(k: Any, mu: Any) -> Any:
    """At a rate of zero, only the form with a power has its derivatives."""
    end = mu == 0
    at_end, inside = np.where(end, mu, 1), np.where(end, 1, mu)
    logged = np.exp(sp.xlogy(k, inside) - inside - sp.gammaln(k + 1))
    return np.where(end, at_end**k * np.exp(-at_end) * sp.rgamma(k + 1), logged)


def _poisson_binomial(*arrays: Any, cumulative: bool) -> Any:
    k, *chances = np.broadcast_arrays(*arrays)
    masses, zero = np.ones((1, *k.shape)), np.zeros((1, *k.shape))
    for p in chances:
        masses = np.concatenate([masses * (1 - p), zero]) + np.concatenate([zero, masses * p])
    counts = np.arange(len(masses)).reshape(-1, *[1] * k.ndim)
    return np.sum(np.where(counts <= k if cumulative else counts == k, masses, 0), axis=0)


def _fisher(k: Any, total: Any, good: Any, draws: Any, odds: Any) -> Any:
    """The hypergeometric masses, each weighted by a power of the odds."""
    k, total, good, draws, odds = np.broadcast_arrays(k, total, good, draws, odds)
    counts = np.arange(decide(np.max(draws, initial=0)) + 1).reshape(-1, *[1] * k.ndim)
    logs = call(stats.hypergeom.logpmf, counts, total, good, draws) + counts * np.log(odds)
    masses = np.exp(logs - np.max(stop_gradient(logs), axis=0))
    return np.sum(np.where(counts == k, masses, 0), axis=0) / np.sum(masses, axis=0)


_replace("poisson", pmf=_poisson)
_replace("nchypergeom_fisher", pmf=_fisher)
_replace(
    "poisson_binom",
    pmf=functools.partial(_poisson_binomial, cumulative=False),
    cdf=functools.partial(_poisson_binomial, cumulative=True),
)


def _refuse_near_zero(name: str, hook: str, position: int, width: float) -> None:
    """Within `width` of zero, SciPy takes a limit in which the shape plays no part."""
    function = vars(type(FAMILIES[name]))[hook]

    @builtin.composite(function)
    def checked(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
        shape = [*args, *kwargs.values()][position]
        if is_tracked(shape) and np.any(np.abs(stop_gradient(shape)) < width):
            raise NoRuleError(
                f"scipy.stats.{name} has no derivative here in a shape within {width:g} of zero, "
                "where SciPy takes a limit that does not depend on it. Move the shape off zero."
            )
        return call_source(function, dist, *args, **kwargs)


_refuse_near_zero("pearson3", "_preprocess", 1, 1.6e-5)
_refuse_near_zero("genextreme", "_stats", 0, 3e-4)
