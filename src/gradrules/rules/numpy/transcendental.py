"""Exponentials, logarithms, and trigonometric and hyperbolic functions."""

import math
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step
from gradrules.rules.numpy import slopes

_LOG_2, _LOG_10 = math.log(2), math.log(10)


@builtin.scalar_rule(np.exp, overflows=True, c="exp#({0})")
def _exp(y: Any, x: Any) -> Any:
    return y


@builtin.scalar_rule(np.exp2, overflows=True, c="exp2#({0})")
def _exp2(y: Any, x: Any) -> Any:
    return _LOG_2 * y


@builtin.scalar_rule(np.expm1, overflows=True, c="expm1#({0})")
def _expm1(y: Any, x: Any) -> Any:
    return np.exp(x)  # y + 1 cancels in the left tail


@builtin.scalar_rule(np.log, c="log#({0})")
def _log(y: Any, x: Any) -> Any:
    return 1 / x


@builtin.scalar_rule(np.log1p, c="log1p#({0})")
def _log1p(y: Any, x: Any) -> Any:
    return 1 / (1 + x)


@builtin.scalar_rule(np.log2, c="log2#({0})")
def _log2(y: Any, x: Any) -> Any:
    return (1 / _LOG_2) / x


@builtin.scalar_rule(np.log10, c="log10#({0})")
def _log10(y: Any, x: Any) -> Any:
    return (1 / _LOG_10) / x


def _gap(y: Any, a: Any, b: Any) -> Any:
    """`a - b`, where two equal infinities are a tie."""
    if type(y) is np.ndarray and np.isfinite(y).all():
        return a - b
    return np.where((a == b) & np.isinf(y), 0, a - b)


def _weights(gap: Any) -> Any:
    return Thunk(lambda: slopes.logistic.bind(gap)), Thunk(lambda: slopes.logistic.bind(-gap))


def _lower_logaddexp(low: Lowering, step: Step, *args: Any, **kwargs: Any) -> GraphNode:
    dtype, shape = step.outputs[0].dtype, step.outputs[0].shape
    if kwargs:
        raise Unsupported
    a, b = (low.operand(arg, dtype) for arg in args)
    gap = low.map("{0} == {1} ? 0 : -fabs({0} - {1})", dtype, a, b, shape=shape)
    rest = low.map("log1p({0})", dtype, low.map("exp({0})", dtype, gap))
    return low.map("({0} > {1} ? {0} : {1}) + {2}", dtype, a, b, rest, shape=shape)


@builtin.scalar_rule(np.logaddexp, lower=_lower_logaddexp)
def _logaddexp(y: Any, a: Any, b: Any) -> Any:
    return _weights(_gap(y, a, b))


@builtin.scalar_rule(np.logaddexp2)
def _logaddexp2(y: Any, a: Any, b: Any) -> Any:
    return _weights(_LOG_2 * _gap(y, a, b))


@builtin.scalar_rule(np.sin, c="sin#({0})")
def _sin(y: Any, x: Any) -> Any:
    return np.cos(x)


@builtin.scalar_rule(np.cos, c="cos#({0})")
def _cos(y: Any, x: Any) -> Any:
    return -np.sin(x)


@builtin.scalar_rule(np.tan, c="tan#({0})")
def _tan(y: Any, x: Any) -> Any:
    return slopes.sech_squared.bind(1j * x) if x.dtype.kind == "c" else 1 + y * y


@builtin.scalar_rule(np.arctan, c="atan#({0})")
def _arctan(y: Any, x: Any) -> Any:
    return slopes.of_arctan.bind(x)


@builtin.scalar_rule(np.arcsin, steep=True, c="asin#({0})")
def _arcsin(y: Any, x: Any) -> Any:
    return slopes.of_arcsin.bind(x)


@builtin.scalar_rule(np.arccos, steep=True, c="acos#({0})")
def _arccos(y: Any, x: Any) -> Any:
    return -slopes.of_arcsin.bind(x)


@builtin.scalar_rule(np.arctan2, steep=True, c="atan2#({0}, {1})")
def _arctan2(y: Any, a: Any, b: Any) -> Any:
    length = np.hypot(a, b)  # its square may overflow
    return Thunk(lambda: b / length / length), Thunk(lambda: -(a / length) / length)


@builtin.scalar_rule(np.sinh, overflows=True, c="sinh#({0})")
def _sinh(y: Any, x: Any) -> Any:
    return np.cosh(x)


@builtin.scalar_rule(np.cosh, overflows=True, c="cosh#({0})")
def _cosh(y: Any, x: Any) -> Any:
    return np.sinh(x)


@builtin.scalar_rule(np.tanh, c="tanh#({0})")
def _tanh(y: Any, x: Any) -> Any:
    if type(y) is not np.ndarray or y.dtype != float:
        return slopes.sech_squared.bind(x)
    slope = np.multiply(y, y, out=np.empty_like(y))
    np.subtract(1.0, slope, out=slope)
    tails = slope < 0.01  # only there does it cancel, and cosh is slow
    if np.count_nonzero(tails):
        slope[tails] = slopes.sech_squared.bind(x[tails])
    return slope


@builtin.scalar_rule(np.arcsinh, c="asinh#({0})")
def _arcsinh(y: Any, x: Any) -> Any:
    return slopes.of_arcsinh.bind(x)


@builtin.scalar_rule(np.arccosh, c="acosh#({0})")
def _arccosh(y: Any, x: Any) -> Any:
    return slopes.of_arccosh.bind(x)


@builtin.scalar_rule(np.arctanh, c="atanh#({0})")
def _arctanh(y: Any, x: Any) -> Any:
    return slopes.of_arctanh.bind(x)


builtin.scalar_rule(np.deg2rad, np.radians, linear=True)(lambda y, x: math.pi / 180)
builtin.scalar_rule(np.rad2deg, np.degrees, linear=True)(lambda y, x: 180 / math.pi)
