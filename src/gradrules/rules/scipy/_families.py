"""The formulas of distributions at location 0 and scale 1, for points inside the support."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special as sp
from scipy import stats

Density = Callable[..., Any]
_LOG_2, _LOG_PI, _LOG_ROOT_2PI = math.log(2), math.log(math.pi), math.log(2 * math.pi) / 2
_ROOT_2 = math.sqrt(2)
_families: dict[Any, dict[str, Density]] = {}


def _key(dist: Any) -> Any:
    """Freezing copies a distribution, and one class may serve several supports."""
    return type(dist), float(dist.a), float(dist.b)


def formulas_of(dist: Any) -> dict[str, Density]:
    return _families.get(_key(dist), {})


def _positive(*shapes: Any) -> Any:
    valid: Any = True
    for shape in shapes:
        valid = valid & (shape > 0)
    return valid


def _family(name: str, inside: float = 0.5, **given: Density) -> None:
    """`valid`, `support` and `point` (one inside the support) take the shape parameters."""
    dist = getattr(stats, name)
    f = _families[_key(dist)] = {
        "valid": _positive,
        "support": lambda *shapes: (dist.a, dist.b),
        "point": lambda *shapes: inside,
        **given,
    }

    def log_of(mine: Density, other: Density) -> Density:
        def log(*args: Any) -> Any:
            p = mine(*args)
            large = p > 0.5
            return np.where(large, np.log1p(-np.where(large, other(*args), 0)), np.log(p))

        return log

    if "cdf" in f:
        f.setdefault("logcdf", log_of(f["cdf"], f["sf"]))
        f.setdefault("logsf", log_of(f["sf"], f["cdf"]))


def _symmetric(name: str, **given: Any) -> None:
    if "logcdf" in given:
        given["logsf"] = lambda x, *s: given["logcdf"](-x, *s)
    _family(
        name,
        sf=lambda x, *s: given["cdf"](-x, *s),
        isf=lambda q, *s: -given["ppf"](q, *s),
        **given,
    )


def _by_hazard(
    name: str, hazard: Density, inverse: Density, *, left: bool = False, **given: Any
) -> None:
    """One whose sf, or with `left` whose cdf, is `exp(-hazard(x))`."""
    tail, rest, of_tail, of_rest = (
        ("cdf", "sf", "ppf", "isf") if left else ("sf", "cdf", "isf", "ppf")
    )
    given[tail] = lambda x, *s: np.exp(-hazard(x, *s))
    given["log" + tail] = lambda x, *s: -hazard(x, *s)
    given[rest] = lambda x, *s: -np.expm1(-hazard(x, *s))
    given[of_tail] = lambda q, *s: inverse(-np.log(q), *s)
    given[of_rest] = lambda q, *s: inverse(-np.log1p(-q), *s)
    _family(name, **given)


def _normal(x: Any) -> Any:
    return -0.5 * x * x - _LOG_ROOT_2PI


def _gamma(x: Any, a: Any) -> Any:
    return sp.xlogy(a - 1, x) - x - sp.gammaln(a)


def _student(x: Any, df: Any) -> Any:
    normal = np.isinf(df)
    df = np.where(normal, 1, df)
    constant = np.log(sp.poch(df / 2, 0.5)) - (np.log(df) + _LOG_PI) / 2
    return np.where(normal, _normal(x), constant - (df + 1) / 2 * np.log1p(x * x / df))


def _laplace_cdf(x: Any) -> Any:
    half = np.exp(np.where(x > 0, -x, x)) / 2  # `abs` would lose the slope at 0
    return np.where(x > 0, 1 - half, half)


def _cauchy_ppf(q: Any) -> Any:
    middle = np.abs(q - 0.5) < 0.25
    tail = np.where(q > 0.5, 1, -1) / np.tan(np.pi * np.where(q > 0.5, 1 - q, q))
    return np.where(middle, np.tan(np.pi * (q - 0.5)), tail)


def _log_ndtr(x: Any) -> Any:
    """Constant at infinity, which is a usual end for a truncation."""
    end = np.isinf(x)
    return np.where(end, np.where(x > 0, 0, -np.inf), sp.log_ndtr(np.where(end, 0, x)))


def _log_mass(a: Any, b: Any) -> Any:
    """Of the normal distribution between two points, from the tail where nothing cancels."""
    low, high = _log_ndtr(np.where(a > 0, -b, a)), _log_ndtr(np.where(a > 0, -a, b))
    return high + np.log(-np.expm1(low - high))


def _truncated_ppf(q: Any, a: Any, b: Any) -> Any:
    right = a > 0
    share = np.log(np.where(right, 1 - q, q)) + _log_mass(a, b)
    x = sp.ndtri_exp(np.logaddexp(_log_ndtr(np.where(right, -b, a)), share))
    return np.where(right, -x, x)


def _gev_log_hazard(x: Any, c: Any) -> Any:
    """log1p(-c * x) / c, by its series where that has a removable pole in `c`."""
    near = np.abs(c * x) < 0.05
    u = np.where(near, c * x, 0)
    series: Any = 0.0
    for k in range(15, 0, -1):
        series = series * u + 1 / k
    return np.where(near, -x * series, np.log1p(-c * x) / np.where(near, 1, c))


def _gev(x: Any, c: Any) -> Any:
    t = _gev_log_hazard(x, c)
    return np.where((c == 1) & (x == 1), 0, (1 - c) * t - np.exp(t))


def _gev_support(c: Any) -> Any:
    end = 1 / np.where(c == 0, 1, c)
    return np.where(c < 0, end, -np.inf), np.where(c > 0, end, np.inf)


def _f(x: Any, m: Any, n: Any) -> Any:
    top = m / 2 * np.log(m / n) + sp.xlogy(m / 2 - 1, x)
    return top - (m + n) / 2 * np.log1p(m * x / n) - sp.betaln(m / 2, n / 2)


_symmetric("norm", logpdf=_normal, cdf=sp.ndtr, logcdf=sp.log_ndtr, ppf=sp.ndtri)
_symmetric(
    "t", logpdf=_student, cdf=lambda x, df: sp.stdtr(df, x), ppf=lambda q, df: sp.stdtrit(df, q)
)
_symmetric(
    "cauchy",
    logpdf=lambda x: -_LOG_PI - np.log1p(x * x),
    cdf=lambda x: np.arctan2(1, -x) / np.pi,
    ppf=_cauchy_ppf,
)
_symmetric(
    "laplace",
    logpdf=lambda x: -np.abs(x) - _LOG_2,
    cdf=_laplace_cdf,
    ppf=lambda q: np.where(q > 0.5, -1, 1) * np.log(2 * np.where(q > 0.5, 1 - q, q)),
)
_symmetric(
    "logistic",
    logpdf=lambda x: sp.log_expit(x) + sp.log_expit(-x),
    cdf=sp.expit,
    logcdf=sp.log_expit,
    ppf=sp.logit,
)
_family(
    "uniform",
    logpdf=lambda x: 0 * x,
    cdf=lambda x: x,
    sf=lambda x: 1 - x,
    ppf=lambda q: q,
    isf=lambda q: 1 - q,
)
_family(
    "lognorm",
    logpdf=lambda x, s: np.where(x == 0, -np.inf, _normal(np.log(x) / s) - np.log(s * x)),
    cdf=lambda x, s: sp.ndtr(np.log(x) / s),
    sf=lambda x, s: sp.ndtr(-np.log(x) / s),
    logcdf=lambda x, s: sp.log_ndtr(np.log(x) / s),
    logsf=lambda x, s: sp.log_ndtr(-np.log(x) / s),
    ppf=lambda q, s: np.exp(s * sp.ndtri(q)),
    isf=lambda q, s: np.exp(-s * sp.ndtri(q)),
)
_family(
    "gamma",
    logpdf=_gamma,
    cdf=lambda x, a: sp.gammainc(a, x),
    sf=lambda x, a: sp.gammaincc(a, x),
    ppf=lambda q, a: sp.gammaincinv(a, q),
    isf=lambda q, a: sp.gammainccinv(a, q),
)
_family(
    "chi2",
    logpdf=lambda x, df: _gamma(x / 2, df / 2) - _LOG_2,
    cdf=lambda x, df: sp.chdtr(df, x),
    sf=lambda x, df: sp.chdtrc(df, x),
    ppf=lambda q, df: 2 * sp.gammaincinv(df / 2, q),
    isf=lambda q, df: sp.chdtri(df, q),
)
_family(
    "invgamma",
    logpdf=lambda x, a: np.where(x == 0, -np.inf, -(a + 1) * np.log(x) - 1 / x - sp.gammaln(a)),
    cdf=lambda x, a: sp.gammaincc(a, 1 / x),
    sf=lambda x, a: sp.gammainc(a, 1 / x),
    ppf=lambda q, a: 1 / sp.gammainccinv(a, q),
    isf=lambda q, a: 1 / sp.gammaincinv(a, q),
)
_family(
    "beta",
    logpdf=lambda x, a, b: sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b),
    cdf=lambda x, a, b: sp.betainc(a, b, x),
    sf=lambda x, a, b: sp.betaincc(a, b, x),
    ppf=lambda q, a, b: sp.betaincinv(a, b, q),
    isf=lambda q, a, b: sp.betainccinv(a, b, q),
)
_family(
    "f",
    logpdf=_f,
    cdf=lambda x, m, n: sp.fdtr(m, n, x),
    sf=lambda x, m, n: sp.fdtrc(m, n, x),
    ppf=lambda q, m, n: sp.fdtri(m, n, q),
    isf=lambda q, m, n: 1 / sp.fdtri(n, m, q),
)
_family(
    "halfnorm",
    logpdf=lambda x: _normal(x) + _LOG_2,
    cdf=lambda x: sp.erf(x / _ROOT_2),
    sf=lambda x: sp.erfc(x / _ROOT_2),
    ppf=lambda q: _ROOT_2 * sp.erfinv(q),
    isf=lambda q: -sp.ndtri(q / 2),
)
_family(
    "halfcauchy",
    logpdf=lambda x: _LOG_2 - _LOG_PI - np.log1p(x * x),
    cdf=lambda x: 2 / np.pi * np.arctan(x),
    sf=lambda x: 2 / np.pi * np.arctan2(1, x),
    ppf=lambda q: np.tan(np.pi / 2 * q),
    isf=lambda q: 1 / np.tan(np.pi / 2 * q),
)
_family(
    "truncnorm",
    valid=lambda a, b: a < b,
    support=lambda a, b: (a, b),
    point=lambda a, b: (
        (np.clip(-1, a, b - np.minimum(b - a, 1) / 2) + np.clip(1, a + np.minimum(b - a, 1) / 2, b))
        / 2
    ),
    logpdf=lambda x, a, b: _normal(x) - _log_mass(a, b),
    cdf=lambda x, a, b: np.exp(_log_mass(a, x) - _log_mass(a, b)),
    sf=lambda x, a, b: np.exp(_log_mass(x, b) - _log_mass(a, b)),
    logcdf=lambda x, a, b: _log_mass(a, x) - _log_mass(a, b),
    logsf=lambda x, a, b: _log_mass(x, b) - _log_mass(a, b),
    ppf=_truncated_ppf,
    isf=lambda q, a, b: -_truncated_ppf(q, -b, -a),
)
# The cdf by Owen's T cancels in the short tail, so it is left out.
_family("skewnorm", valid=np.isfinite, logpdf=lambda x, a: _LOG_2 + _normal(x) + sp.log_ndtr(a * x))
for _name in ("vonmises", "vonmises_line"):
    _family(
        _name,
        valid=lambda k: k >= 0,
        logpdf=lambda x, k: k * sp.cosm1(x) - np.log(2 * np.pi * sp.i0e(k)),
    )
_by_hazard("expon", lambda x: x, lambda h: h, logpdf=lambda x: -x)
_by_hazard(
    "rayleigh",
    lambda x: x * x / 2,
    lambda h: np.sqrt(2 * h),
    logpdf=lambda x: np.log(x) - x * x / 2,
)
_by_hazard(
    "weibull_min",
    lambda x, c: x**c,
    lambda h, c: h ** (1 / c),
    logpdf=lambda x, c: np.log(c) + sp.xlogy(c - 1, x) - x**c,
)
_by_hazard(
    "pareto",
    lambda x, b: b * np.log(x),
    lambda h, b: np.exp(h / b),
    inside=2.0,
    logpdf=lambda x, b: np.log(b) - (b + 1) * np.log(x),
)
_by_hazard("gumbel_l", np.exp, np.log, logpdf=lambda x: x - np.exp(x))
_by_hazard(
    "gumbel_r",
    lambda x: np.exp(-x),
    lambda h: -np.log(h),
    left=True,
    logpdf=lambda x: -x - np.exp(-x),
)
_by_hazard(
    "genextreme",
    lambda x, c: np.exp(_gev_log_hazard(x, c)),
    lambda h, c: -sp.boxcox(h, c),
    left=True,
    inside=0.0,
    valid=np.isfinite,
    support=_gev_support,
    logpdf=_gev,
)


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


def _is_count(n: Any) -> Any:
    return (n >= 0) & (n == np.floor(n))


def _log_choose(n: Any, k: Any) -> Any:
    return -np.log1p(n) - sp.betaln(n - k + 1, k + 1)


_family(
    "poisson",
    0,
    valid=lambda mu: mu >= 0,
    logpmf=lambda k, mu: sp.xlogy(k, mu) - sp.gammaln(k + 1) - mu,
    cdf=sp.pdtr,
    sf=sp.pdtrc,
)
_family(
    "bernoulli",
    0,
    valid=_is_probability,
    support=lambda p: (0, 1),
    logpmf=lambda k, p: sp.xlogy(k, p) + sp.xlog1py(1 - k, -p),
    pmf=lambda k, p: np.where(k == 1, p, 1 - p),
    cdf=lambda k, p: 1 - p,
    sf=lambda k, p: p,
)
_family(
    "binom",
    0,
    valid=lambda n, p: _is_count(n) & _is_probability(p),
    support=lambda n, p: (0, n),
    logpmf=lambda k, n, p: _log_choose(n, k) + sp.xlogy(k, p) + sp.xlog1py(n - k, -p),
    cdf=lambda k, n, p: sp.betaincc(k + 1, n - k, p),
    sf=lambda k, n, p: sp.betainc(k + 1, n - k, p),
)
_family(
    "nbinom",
    0,
    valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    logpmf=lambda k, n, p: n * np.log(p) + sp.xlog1py(k, -p) - np.log(n + k) - sp.betaln(n, k + 1),
    cdf=lambda k, n, p: sp.betainc(n, k + 1, p),
    sf=lambda k, n, p: sp.betaincc(n, k + 1, p),
)
_family(
    "geom",
    1,
    valid=lambda p: (p > 0) & (p <= 1),
    logpmf=lambda k, p: sp.xlog1py(k - 1, -p) + np.log(p),
    pmf=lambda k, p: (1 - p) ** (k - 1) * p,
    cdf=lambda k, p: -np.expm1(k * np.log1p(-p)),
    sf=lambda k, p: np.exp(k * np.log1p(-p)),
    logsf=lambda k, p: k * np.log1p(-p),
)
_family(
    "betabinom",
    0,
    valid=lambda n, a, b: _is_count(n) & _positive(a, b),
    support=lambda n, a, b: (0, n),
    logpmf=lambda k, n, a, b: _log_choose(n, k) + sp.betaln(k + a, n - k + b) - sp.betaln(a, b),
)
