"""Exponentials, logarithms, and trigonometric and hyperbolic functions."""

import math
from typing import Any

import numpy as np

from gradrules.core.builtin import traits
from gradrules.core.tangents import Thunk
from gradrules.decorators import scalar_rule
from gradrules.rules.numpy import slopes

_LOG_2, _LOG_10 = math.log(2), math.log(10)


@scalar_rule(of=np.exp)
def _exp(y: Any, x: Any) -> Any:
    return y


@scalar_rule(of=np.exp2)
def _exp2(y: Any, x: Any) -> Any:
    return _LOG_2 * y


@scalar_rule(of=np.expm1)
def _expm1(y: Any, x: Any) -> Any:
    return np.exp(x)  # y + 1 cancels in the left tail


@scalar_rule(of=np.log)
def _log(y: Any, x: Any) -> Any:
    return 1 / x


@scalar_rule(of=np.log1p)
def _log1p(y: Any, x: Any) -> Any:
    return 1 / (1 + x)


@scalar_rule(of=np.log2)
def _log2(y: Any, x: Any) -> Any:
    return (1 / _LOG_2) / x


@scalar_rule(of=np.log10)
def _log10(y: Any, x: Any) -> Any:
    return (1 / _LOG_10) / x


def _gap(y: Any, a: Any, b: Any) -> Any:
    """`a - b`, where two equal infinities are a tie."""
    if type(y) is np.ndarray and np.isfinite(y).all():
        return a - b
    return np.where((a == b) & np.isinf(y), 0, a - b)


def _weights(gap: Any) -> Any:
    return Thunk(lambda: slopes.logistic(gap)), Thunk(lambda: slopes.logistic(-gap))


@scalar_rule(of=np.logaddexp)
def _logaddexp(y: Any, a: Any, b: Any) -> Any:
    return _weights(_gap(y, a, b))


@scalar_rule(of=np.logaddexp2)
def _logaddexp2(y: Any, a: Any, b: Any) -> Any:
    return _weights(_LOG_2 * _gap(y, a, b))


@scalar_rule(of=np.sin)
def _sin(y: Any, x: Any) -> Any:
    return np.cos(x)


@scalar_rule(of=np.cos)
def _cos(y: Any, x: Any) -> Any:
    return -np.sin(x)


@scalar_rule(of=np.tan)
def _tan(y: Any, x: Any) -> Any:
    return slopes.sech_squared(1j * x) if x.dtype.kind == "c" else 1 + y * y


@scalar_rule(of=np.arctan)
def _arctan(y: Any, x: Any) -> Any:
    return slopes.of_arctan(x)


@scalar_rule(of=np.arcsin)
def _arcsin(y: Any, x: Any) -> Any:
    return slopes.of_arcsin(x)


@scalar_rule(of=np.arccos)
def _arccos(y: Any, x: Any) -> Any:
    return -slopes.of_arcsin(x)


@scalar_rule(of=np.arctan2)
def _arctan2(y: Any, a: Any, b: Any) -> Any:
    length = np.hypot(a, b)  # its square may overflow
    return Thunk(lambda: b / length / length), Thunk(lambda: -(a / length) / length)


@scalar_rule(of=np.sinh)
def _sinh(y: Any, x: Any) -> Any:
    return np.cosh(x)


@scalar_rule(of=np.cosh)
def _cosh(y: Any, x: Any) -> Any:
    return np.sinh(x)


@scalar_rule(of=np.tanh)
def _tanh(y: Any, x: Any) -> Any:
    if type(y) is not np.ndarray or y.dtype != float:
        return slopes.sech_squared(x)
    slope = 1 - y * y
    tails = slope < 0.01  # only there does it cancel, and cosh is slow
    slope[tails] = slopes.sech_squared(x[tails])
    return slope


@scalar_rule(of=np.arcsinh)
def _arcsinh(y: Any, x: Any) -> Any:
    return slopes.of_arcsinh(x)


@scalar_rule(of=np.arccosh)
def _arccosh(y: Any, x: Any) -> Any:
    return slopes.of_arccosh(x)


@scalar_rule(of=np.arctanh)
def _arctanh(y: Any, x: Any) -> Any:
    return slopes.of_arctanh(x)


def _scaling(factor: float, *functions: Any) -> None:
    for function in functions:
        scalar_rule(of=function)(traits(linear=True)(lambda y, x: factor))


_scaling(math.pi / 180, np.deg2rad, np.radians)
_scaling(180 / math.pi, np.rad2deg, np.degrees)
