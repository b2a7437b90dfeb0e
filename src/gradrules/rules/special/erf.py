"""The error function, the normal distribution and their relatives."""

import math
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import either, normal_density, series
from gradrules.rules.special.kernels import as_maps

_PEAK = 2 / math.sqrt(math.pi)  # the slope of erf at 0
_ROOT_2 = math.sqrt(2)
_DOUBLE_FACTORIALS = [float(math.prod(range(1, 2 * k, 2))) for k in range(1, 19)]


@builtin.scalar_rule(sp.erf, in_double=True, lower=as_maps("erf({0})"))
def _erf(y: Any, x: Any) -> Any:
    return _PEAK * np.exp(-x * x)


@builtin.scalar_rule(sp.erfc, in_double=True, lower=as_maps("erfc({0})"))
def _erfc(y: Any, x: Any) -> Any:
    return -_PEAK * np.exp(-x * x)


@builtin.scalar_rule(sp.erfi, in_double=True)
def _erfi(y: Any, x: Any) -> Any:
    return _PEAK * np.exp(x * x)


@builtin.scalar_rule(sp.erfinv, in_double=True)
def _erfinv(y: Any, x: Any) -> Any:
    return np.exp(y * y) / _PEAK


@builtin.scalar_rule(sp.erfcinv, in_double=True)
def _erfcinv(y: Any, x: Any) -> Any:
    return -np.exp(y * y) / _PEAK


def _tail(x: Any, sign: int) -> Any:
    """The asymptotic series that is left once the two terms of a slope have cancelled."""
    u = sign * 0.5 / x / x
    return u * series(u, _DOUBLE_FACTORIALS)


def _erfcx_slope(x: Any) -> Any:
    def far(x: Any) -> Any:
        if x.dtype.kind != "c":
            return _PEAK * _tail(x, -1)
        # On the imaginary axis this tiny term is the whole imaginary part.
        on_axis = np.where(np.real(x) == 0, x, 0)
        return _PEAK * _tail(x, -1) + 2 * on_axis * np.exp(on_axis * on_axis)

    is_far = (np.abs(x) > 8) & (np.real(x) >= 0)
    return either(is_far, x, (far, 9), (lambda x: 2 * x * sp.erfcx(x) - _PEAK, 0))


@builtin.scalar_rule(sp.erfcx, in_double=True)
def _erfcx(y: Any, x: Any) -> Any:
    return _erfcx_slope(x)


@builtin.scalar_rule(sp.wofz, in_double=True)
def _wofz(y: Any, z: Any) -> Any:
    return -1j * _erfcx_slope(-1j * z)


@builtin.scalar_rule(sp.dawsn, in_double=True)
def _dawsn(y: Any, x: Any) -> Any:
    is_far = np.abs(np.real(x)) > np.hypot(8, np.imag(x))
    return either(is_far, x, (lambda x: -_tail(x, 1), 9), (lambda x: 1 - 2 * x * sp.dawsn(x), 0))


_lower_ndtr = as_maps(f"{{0}} * {-math.sqrt(0.5)!r}", "erfc({0})", "0.5 * {0}")


@builtin.scalar_rule(sp.ndtr, in_double=True, lower=_lower_ndtr)
def _ndtr(y: Any, x: Any) -> Any:
    return normal_density(x)


@builtin.scalar_rule(sp.ndtri, in_double=True)
def _ndtri(y: Any, p: Any) -> Any:
    return 1 / normal_density(y)


def _log_ndtr_slope(x: Any) -> Any:
    return either(
        np.real(x) > 0,
        x,
        (lambda x: normal_density(x) / sp.ndtr(x), 0),
        (lambda x: _PEAK / _ROOT_2 / sp.erfcx(-x / _ROOT_2), 0),
    )


@builtin.scalar_rule(sp.log_ndtr, in_double=True)
def _log_ndtr(y: Any, x: Any) -> Any:
    return _log_ndtr_slope(x)


@builtin.scalar_rule(sp.ndtri_exp, in_double=True)
def _ndtri_exp(y: Any, x: Any) -> Any:
    return 1 / _log_ndtr_slope(y)


@builtin.scalar_rule(sp.owens_t, in_double=True)
def _owens_t(y: Any, h: Any, a: Any) -> Any:
    return (
        Thunk(lambda: -0.5 * normal_density(h) * sp.erf(a * h / _ROOT_2)),
        Thunk(lambda: normal_density(h) * normal_density(a * h) / (1 + a * a)),
    )
