"""Exponential and trigonometric integrals, the dilogarithm and Lambert's function."""

import math
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import cos_pi, each_output, either, series, sin_pi

_SINHC = [1 / math.factorial(2 * k + 1) for k in range(11)]
_LOG_RATIO = [-1 / (k + 1) for k in range(22)]

builtin.scalar_rule(sp.expi, in_double=True)(lambda y, x: np.exp(x) / x)
builtin.scalar_rule(sp.exp1, in_double=True)(lambda y, x: -np.exp(-x) / x)
builtin.scalar_rule(sp.wrightomega, in_double=True)(lambda y, x: y / (1 + y))
builtin.scalar_rule(sp._lambertw, in_double=True)(
    lambda y, z, k, tol: (np.exp(-y) / (1 + y), None, None)
)


@builtin.scalar_rule(sp.expn, in_double=True)
def _expn(y: Any, n: Any, x: Any) -> Any:
    lowest = n < 1  # SciPy truncates the order, and has no negative ones
    below = sp.expn(np.where(lowest, 1, n) - 1, x)
    return None, -np.where(lowest, y + y / np.where(lowest, x, 1), below)


def _over_x(sine: Any, sign: int, x: Any) -> Any:
    near = (lambda x: series(sign * x * x, _SINHC), 0)
    return either(np.abs(x) < 1, x, near, (lambda x: sine(x) / x, 1))


@each_output(sp.sici)
def _sici(x: Any) -> Any:
    return Thunk(lambda: _over_x(np.sin, -1, x)), Thunk(lambda: np.cos(x) / x)


@each_output(sp.shichi)
def _shichi(x: Any) -> Any:
    return Thunk(lambda: _over_x(np.sinh, 1, x)), Thunk(lambda: np.cosh(x) / x)


@each_output(sp.fresnel)
def _fresnel(x: Any) -> Any:
    return Thunk(lambda: sin_pi.bind(x * x / 2)), Thunk(lambda: cos_pi.bind(x * x / 2))


@builtin.scalar_rule(sp.spence, in_double=True)
def _spence(y: Any, x: Any) -> Any:
    near = (lambda x: series(1 - x, _LOG_RATIO), 1)
    return either(np.abs(1 - x) < 0.125, x, near, (lambda x: np.log(x) / (1 - x), 2))


@builtin.scalar_rule(sp._scaled_exp1, in_double=True)
def _scaled_exp1(y: Any, x: Any) -> Any:
    """x exp(x) E1(x), which some entropies use. Its slope's closed form cancels for a large x."""
    asymptotic = [(-1) ** k * (k + 1) * math.factorial(k + 1) for k in range(16)]
    return np.where(x > 100, series(1 / x, asymptotic) / x**2, y + y / x - 1)
