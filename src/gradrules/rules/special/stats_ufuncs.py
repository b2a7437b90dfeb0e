"""The private ufuncs through which the distributions of `scipy.stats` are followed.

Versions of SciPy keep different ones of them, in different modules.
"""

import functools
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.core.values import Function
from gradrules.rules.special import distributions, noncentral
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.families import Rules, declare, family
from gradrules.rules.special.formulas import no_closed_form, normal_density
from gradrules.rules.special.incomplete import beta_mass, binomial_mass, log_poisson_mass
from gradrules.rules.special.jets import evaluated, flat, piecewise, plain, rule_from, slopes
from gradrules.rules.special.summation import integral
from gradrules.rules.special.zeta import power_sum

# Their results are counts, or their arguments are rounded to counts.
_STEPS = (
    "_binom_ppf _binom_isf _nbinom_ppf _nbinom_isf _hypergeom_pmf _hypergeom_pdf _hypergeom_cdf "
    "_hypergeom_sf _hypergeom_mean _hypergeom_variance _hypergeom_skewness"
).split()


def _law(name: str, partials: Function, parameters: str) -> Rules:
    """The rules of a continuous distribution whose ufuncs take the variable first."""
    inverses = {f"_{name}_ppf": f"P {parameters}", f"_{name}_isf": f"Q {parameters}"}
    return family(partials, f"x {parameters}", f"_{name}_cdf", f"_{name}_sf", **inverses)


def _variable_first(partials: Function) -> Function:
    def reordered(x: Any, *parameters: Any) -> Any:
        *in_parameters, in_x = partials(*parameters, x)
        return in_x, *in_parameters

    return reordered


def _moments(name: str, cumulants: Function) -> Rules:
    """`cumulants` gives the first four."""

    def moment(order: int, *parameters: Any) -> Any:
        found = cumulants(*parameters)
        return found[order - 1] / found[1] ** (order / 2) if order > 2 else found[order - 1]

    return {
        f"_{name}_{kind}": rule_from(functools.partial(moment, order))
        for order, kind in enumerate(("mean", "variance", "skewness", "kurtosis_excess"), 1)
    }


def _from_raw(m1: Any, m2: Any, m3: Any, m4: Any) -> Any:
    """The first four cumulants, from the moments about zero."""
    variance = m2 - m1 * m1
    third = m3 - m1 * (3 * variance + m1 * m1)
    fourth = m4 - m1 * (4 * third + m1 * (6 * variance + m1 * m1))
    return m1, variance, third, fourth - 3 * variance * variance


def _beta_cumulants(a: Any, b: Any) -> Any:
    n = a + b
    variance = a * b / (n * n * (n + 1))
    fourth = 6 * variance * ((a - b) ** 2 * (n + 1) - a * b * (n + 2)) / (n * n * (n + 1))
    return a / n, variance, 2 * variance * (b - a) / (n * (n + 2)), fourth / ((n + 2) * (n + 3))


def _binomial_cumulants(n: Any, p: Any) -> Any:
    variance = n * p * (1 - p)
    return n * p, variance, variance * (1 - 2 * p), variance * (1 - 6 * p * (1 - p))


def _chi_square_cumulants(df: Any, nc: Any) -> Any:
    return df + nc, 2 * (df + 2 * nc), 8 * (df + 3 * nc), 48 * (df + 4 * nc)


def _f_cumulants(m: Any, n: Any, nc: Any) -> Any:
    k1, k2, k3, k4 = _chi_square_cumulants(m, nc)
    fourth = k4 + 4 * k3 * k1 + 3 * k2 * k2 + 6 * k2 * k1 * k1 + k1**4
    raw, factor = [], 1.0
    for order, moment in enumerate((k1, k2 + k1 * k1, k3 + 3 * k2 * k1 + k1**3, fourth), 1):
        factor = factor * n / (m * (n - 2 * order))
        raw.append(factor * moment)
    return _from_raw(*raw)


def _student_cumulants(df: Any, nc: Any) -> Any:
    a = df / 2
    odd = np.exp(log_poisson_mass(a - 1, a) - log_poisson_mass(a - 1.5, a))
    even, square = df / (df - 2), nc * nc
    third = odd * df / (df - 3) * nc * (square + 3)
    fourth = even * df / (df - 4) * (square * (square + 6) + 3)
    return _from_raw(odd * nc, even * (square + 1), third, fourth)


def _located(density: Any, z: Any) -> tuple[Any, Any, Any]:
    """The partials of a cumulative function in its variable, location and scale."""
    return density, -density, Thunk(lambda: -z * density)


def _cauchy(x: Any, loc: Any, scale: Any) -> Any:
    z = (x - loc) / scale
    return _located(1 / (np.pi * scale * (1 + z * z)), z)


def _skew_normal(x: Any, loc: Any, scale: Any, a: Any) -> Any:
    z = (x - loc) / scale
    density = 2 * normal_density(z) * sp.ndtr(a * z) / scale
    spread = 1 + a * a
    return *_located(density, z), Thunk(lambda: -np.exp(-spread * z * z / 2) / (np.pi * spread))


def _inverse_gaussian(x: Any, mean: Any, shape: Any) -> Any:
    root = np.sqrt(shape / x)
    bell = np.exp(-((root * (x / mean - 1)) ** 2) / 2)
    density = root / x * bell / np.sqrt(2 * np.pi)
    in_mean = -shape / (mean * mean) * bell * sp.erfcx(root * (x / mean + 1) / np.sqrt(2))
    return density, in_mean, Thunk(lambda: -(x * density + mean * in_mean) / shape)


def _standard_landau_pdf(x: Any) -> Any:
    """Zolotarev's integral, in the tangent of half his angle. Its peaks are near -x and x."""

    def integrand(w: Any, x: Any) -> Any:
        ratio = np.where(w == 0, 1, np.arctan(w) / w)
        log_size = np.log(2 / np.pi * ratio * (1 + w * w)) + ratio * (w * w - 1) - np.pi / 2 * x
        log_size = np.where(log_size > 10, 10.0, log_size)  # beyond, the integrand is 0
        return np.exp(log_size - np.exp(log_size)) / (1 + w * w)

    def both_peaks(x: Any) -> Any:
        return integral(integrand, 0.0, 0.25 * np.exp(np.minimum(plain(x), 0) * np.pi / 4), x) / 2

    def one_peak(x: Any) -> Any:
        centre = plain(x) - 2 / np.pi * np.log(plain(x))
        return integral(lambda w, x: integrand(np.maximum(w, 0), x), centre, 0.25, x)

    underflows = (x < -6) | (x == np.inf)
    return piecewise(underflows, flat, lambda x: piecewise(x > 50, one_peak, both_peaks, x), x)


def _landau_pdf(x: Any, loc: Any, scale: Any) -> Any:
    return _standard_landau_pdf((x - loc) / scale - 2 / np.pi * np.log(scale)) / scale


def _landau(x: Any, loc: Any, scale: Any) -> Any:
    return _located(evaluated(_landau_pdf, x, loc, scale), (x - loc) / scale + 2 / np.pi)


def _bivariate_normal(y: Any, h: Any, k: Any, r: Any) -> Any:
    """Despite its name, the ufunc gives the upper orthant."""
    h, k = (np.where(np.isinf(x), 1e3 * np.sign(x), x) for x in (h, k))
    spread = np.sqrt((1 - r) * (1 + r))

    def in_limit(mine: Any, other: Any) -> Any:
        return -normal_density(mine) * sp.ndtr((r * mine - other) / spread)

    density = np.exp(-(h * h + ((k - r * h) / spread) ** 2) / 2) / (2 * np.pi * spread)
    return Thunk(lambda: in_limit(h, k)), Thunk(lambda: in_limit(k, h)), density


def _cosine(x: Any) -> Any:
    return (np.where(np.abs(x) > np.pi, 0, np.cos(x / 2) ** 2 / np.pi),)


def _harmonic(n: Any, s: Any) -> Any:
    return power_sum(1.0, n, s)


def _harmonic_share(first: Any, last: Any, n: Any, s: Any) -> Any:
    return power_sum(first, last, s) / power_sum(1.0, n, s)


def _in_exponent(formula: Function) -> Function:
    return lambda y, *args: (
        *[no_closed_form("a count")] * (len(args) - 1),
        slopes(formula, *args)[-1],
    )


_binomial_mass = rule_from(lambda k, n, p: binomial_mass(k, n - k, p, 1 - p))
_negative_binomial_mass = rule_from(lambda k, n, p: n / (n + k) * binomial_mass(n, k, p, 1 - p))
_RULES: Rules = {
    **_law("beta", _variable_first(distributions.beta), "a b"),
    **_law("ncx2", noncentral.chi_square, "df nc"),
    **_law("ncf", _variable_first(noncentral.f), "m n nc"),
    **_law("nct", _variable_first(noncentral.student), "df nc"),
    **_law("cauchy", _cauchy, "loc scale"),
    **_law("landau", _landau, "loc scale"),
    **_law("skewnorm", _skew_normal, "loc scale a"),
    **_law("invgauss", _inverse_gaussian, "mean shape"),
    **family(_cosine, "x", "_cosine_cdf", _cosine_invcdf="P"),
    **family(distributions.real_binomial, "k n p", "_binom_cdf", "_binom_sf"),
    **family(distributions.real_negative_binomial, "k n p", "_nbinom_cdf", "_nbinom_sf"),
    **dict.fromkeys(("_binom_pmf", "_binom_pdf"), _binomial_mass),
    **dict.fromkeys(("_nbinom_pmf", "_nbinom_pdf"), _negative_binomial_mass),
    "_beta_pdf": rule_from(lambda x, a, b: beta_mass(a, b, x, 1 - x)),
    "_ncx2_pdf": rule_from(lambda x, *parameters: noncentral.chi_square_pdf(*parameters, x)),
    "_ncf_pdf": rule_from(lambda x, *parameters: noncentral.f_pdf(*parameters, x)),
    "_nct_pdf": rule_from(lambda x, *parameters: noncentral.student_pdf(*parameters, x)),
    "_landau_pdf": rule_from(_landau_pdf),
    **_moments("beta", _beta_cumulants),
    **_moments("binom", _binomial_cumulants),
    **_moments("nbinom", lambda n, p: _binomial_cumulants(-n, 1 - 1 / p)),
    **_moments("ncx2", _chi_square_cumulants),
    **_moments("ncf", _f_cumulants),
    **_moments("nct", _student_cumulants),
    "_bivariate_normal_cdf": _bivariate_normal,
    "_gen_harmonic": _in_exponent(_harmonic),
    "_normalized_gen_harmonic": _in_exponent(_harmonic_share),
}


@functools.cache
def declare_in(module: str) -> None:
    declare(_RULES, module)
    builtin.constant(*[builtin.optional(module, name) for name in _STEPS])
