"""Exponential and trigonometric integrals, the dilogarithm and Lambert's function."""

import math
from typing import Any

import numpy as np
from scipy.special import _ufuncs as sp

from gradrules.core.tangents import Thunk
from gradrules.rules.special.declare import either, rule, series, several_outputs

_SINHC = [1 / math.factorial(2 * k + 1) for k in range(11)]
_LOG_RATIO = [-1 / (k + 1) for k in range(22)]

rule("expi")(lambda y, x: np.exp(x) / x)
rule("exp1")(lambda y, x: -np.exp(-x) / x)
rule("wrightomega")(lambda y, x: y / (1 + y))
rule("_lambertw")(lambda y, z, k, tol: (np.exp(-y) / (1 + y), None, None))


@rule("expn")
def _expn(y: Any, n: Any, x: Any) -> Any:
    lowest = n < 1  # SciPy truncates the order, and has no negative ones
    below = sp.expn(np.where(lowest, 1, n) - 1, x)
    return None, -np.where(lowest, y + y / np.where(lowest, x, 1), below)


def _over_x(sine: Any, sign: int, x: Any) -> Any:
    near = (lambda x: series(sign * x * x, _SINHC), 0)
    return either(np.abs(x) < 1, x, near, (lambda x: sine(x) / x, 1))


@several_outputs("sici")
def _sici(x: Any) -> Any:
    return Thunk(lambda: _over_x(np.sin, -1, x)), Thunk(lambda: np.cos(x) / x)


@several_outputs("shichi")
def _shichi(x: Any) -> Any:
    return Thunk(lambda: _over_x(np.sinh, 1, x)), Thunk(lambda: np.cosh(x) / x)


@several_outputs("fresnel")
def _fresnel(x: Any) -> Any:
    return Thunk(lambda: sp._sinpi(x * x / 2)), Thunk(lambda: sp._cospi(x * x / 2))


@rule("spence")
def _spence(y: Any, x: Any) -> Any:
    near = (lambda x: series(1 - x, _LOG_RATIO), 1)
    return either(np.abs(1 - x) < 0.125, x, near, (lambda x: np.log(x) / (1 - x), 2))
