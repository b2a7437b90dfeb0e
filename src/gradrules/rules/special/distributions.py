"""Incomplete gamma and beta functions, the distributions made of them, and their inverses."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import no_closed_form, series

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_ARCTANH_TAIL = [1 / (2 * k + 3) for k in range(9)]
_SHAPE = no_closed_form("a shape parameter")


def _stirling_error(n: Any) -> Any:
    """log(n!) less Stirling's formula."""
    direct = sp.gammaln(n + 1) - (n + 0.5) * np.log(n) + n - np.log(2 * np.pi) / 2
    return np.where(n > 15, series(1 / (n * n), _STIRLING) / n, direct)


def _deviance(k: Any, mean: Any) -> Any:
    """k log(k / mean) + mean - k, also where its terms cancel."""
    v = (k - mean) / (k + mean)
    near = (k - mean) * v + 2 * k * v**3 * series(v * v, _ARCTANH_TAIL)
    return np.where(np.abs(v) < 0.1, near, k * np.log(k / mean) + mean - k)


def _log_poisson(k: Any, mean: Any) -> Any:
    """The log of mean**k exp(-mean) / k!, in Loader's saddle-point form, for large arguments."""
    return -_stirling_error(k) - _deviance(k, mean) - np.log(2 * np.pi * k) / 2


def gamma_density(a: Any, x: Any) -> Any:
    large = (a > 20) & (x > 1) & (x < np.inf)  # where the logarithms would cancel
    x_power = sp.xlogy(a - 1, np.where(x == np.inf, 1, x))
    density = np.exp(x_power - x - sp.gammaln(a))
    if np.any(large):
        a, x = np.where(large, a, 1.0), np.where(large, x, 1.0)
        density = np.where(large, np.exp(_log_poisson(a, x)) * (a / x), density)
    return density[()]


def _gamma_partials(y: Any, a: Any, x: Any) -> Any:
    return _SHAPE, Thunk(lambda: y * ((a - 1) / x - 1))


def beta_density(a: Any, b: Any, x: Any) -> Any:
    large = (a + b > 40) & (np.minimum(a, b) > 0) & (x > 1e-100) & (x < 1)  # as for the gamma
    density = np.exp(sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b))
    if np.any(large):
        a, b, x = (np.where(large, value, 0.5) for value in (a, b, x))
        n = a + b
        binomial = _log_poisson(a, n * x) + _log_poisson(b, n * (1 - x)) - _log_poisson(n, n)
        density = np.where(large, np.exp(binomial + np.log(a / n * b / x / (1 - x))), density)
    return density[()]


def _beta_partials(y: Any, a: Any, b: Any, x: Any) -> Any:
    return _SHAPE, _SHAPE, Thunk(lambda: y * ((a - 1) / x - (b - 1) / (1 - x)))


_gamma_inside = operation(gamma_density).bind
builtin.scalar_rule(gamma_density, in_double=True)(_gamma_partials)
_beta_inside = operation(beta_density).bind
builtin.scalar_rule(beta_density, in_double=True)(_beta_partials)


# At the ends of the support only the form with powers has all its derivatives.
def _gamma(a: Any, x: Any) -> Any:
    end = x == 0
    at, shape = np.where(end, x, 1), np.where(end, a, 1)
    at_end = at ** (shape - 1) * np.exp(-at) * sp.rgamma(shape)
    return np.where(end, at_end, _gamma_inside(a, np.where(end, 1, x)))


def _beta(a: Any, b: Any, x: Any) -> Any:
    end = (x == 0) | (x == 1)
    at, p, q = np.where(end, x, 0.5), np.where(end, a, 1), np.where(end, b, 1)
    at_end = at ** (p - 1) * (1 - at) ** (q - 1) / np.maximum(sp.beta(p, q), 1e-300)
    return np.where(end, at_end, _beta_inside(a, b, np.where(end, 0.5, x)))


def _chi_square(df: Any, x: Any) -> Any:
    return _gamma(df / 2, x / 2) / 2


def _f(m: Any, n: Any, x: Any) -> Any:
    # Measured from the nearer end of the beta distribution, since 1 - w loses the tail.
    low, total = m * x < n, n + m * x
    a, b, w = np.where(low, m, n) / 2, np.where(low, n, m) / 2, np.where(low, m * x, n) / total
    return _beta(a, b, w) * (m / total) * (n / total)


def _student(df: Any, t: Any) -> Any:
    df = np.minimum(df, 1e30)  # as good as normal, which an infinite df stands for
    peak = np.where(df > 1e15, np.sqrt(df / 2), sp.poch(df / 2, 0.5)) / np.sqrt(np.pi * df)
    return peak * np.exp(-(df + 1) / 2 * np.log1p(t * t / df))


def _poisson(k: Any, mean: Any) -> Any:
    return _gamma(np.floor(k) + 1.0, mean)


def _binomial(k: Any, n: Any, p: Any) -> Any:
    k, n = np.floor(k), np.trunc(n)
    return np.where(k == n, 0, _beta(k + 1.0, np.where(k == n, 1.0, n - k), p))


def _negative_binomial(k: Any, n: Any, p: Any) -> Any:
    return _beta(np.trunc(n) * 1.0, np.trunc(k) + 1.0, p)


def _family(density: Callable[..., Any], in_parameters: Any, names: str) -> None:
    """Declare a cumulative function, its complement and their inverses. A dash is a missing one."""

    def partials(sign: int, inverse: bool) -> Callable[..., Any]:
        def of(y: Any, *args: Any) -> Any:
            *parameters, x = args
            if inverse:
                slope = Thunk(lambda: sign / density(*parameters, y))
            else:
                slope = Thunk(lambda: sign * density(*parameters, x))
            return (*[in_parameters] * len(parameters), slope)

        return of

    for i, name in enumerate(names.split()):
        if name != "-":
            builtin.scalar_rule(getattr(sp, name), in_double=True)(
                partials(-1 if i % 2 else 1, inverse=i > 1)
            )


_family(_gamma, _SHAPE, "gammainc gammaincc gammaincinv gammainccinv")
_family(_beta, _SHAPE, "betainc betaincc betaincinv betainccinv")
_family(_chi_square, _SHAPE, "chdtr chdtrc - chdtri")
_family(_f, _SHAPE, "fdtr fdtrc fdtri")
_family(_student, _SHAPE, "stdtr - stdtrit")
# SciPy rounds counts to integers, so these are constant in them.
_family(_poisson, None, "pdtrc pdtr - pdtri")
_family(_binomial, None, "bdtrc bdtr - bdtri")
_family(_negative_binomial, None, "nbdtr nbdtrc nbdtri")


def _gdtr(sign: int, rate: Any, shape: Any, x: Any) -> Any:
    density = sign * _gamma(shape, rate * x)
    return Thunk(lambda: x * _finite_at_zero(density, x)), _SHAPE, Thunk(lambda: rate * density)


def _finite_at_zero(density: Any, x: Any) -> Any:
    """At x = 0 the probability is 0 at every rate, even if the density is infinite."""
    return np.where((x == 0) & np.isinf(density), 0, density)


builtin.scalar_rule(sp.gdtr, in_double=True)(lambda y, *args: _gdtr(1, *args))
builtin.scalar_rule(sp.gdtrc, in_double=True)(lambda y, *args: _gdtr(-1, *args))


@builtin.scalar_rule(sp.gdtrix, in_double=True)
def _gdtrix(y: Any, rate: Any, shape: Any, p: Any) -> Any:
    return Thunk(lambda: -y / rate), _SHAPE, Thunk(lambda: 1 / (rate * _gamma(shape, rate * y)))
