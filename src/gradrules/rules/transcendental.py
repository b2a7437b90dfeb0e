"""Exponentials, logarithms, and trigonometric and hyperbolic functions."""

from typing import Any

import numpy as np

from gradrules.decorators import scalar_rule
from gradrules.tangents import Thunk


@scalar_rule(of=np.exp)
def _exp(y: Any, x: Any) -> Any:
    return y


@scalar_rule(of=np.expm1)
def _expm1(y: Any, x: Any) -> Any:
    return np.exp(x)  # y + 1 cancels in the left tail


@scalar_rule(of=np.log)
def _log(y: Any, x: Any) -> Any:
    return 1 / x


@scalar_rule(of=np.log1p)
def _log1p(y: Any, x: Any) -> Any:
    return 1 / (1 + x)


@scalar_rule(of=np.logaddexp)
def _logaddexp(y: Any, a: Any, b: Any) -> Any:
    def weight(mine: Any, other: Any) -> Any:
        # Two equal infinities are a tie, and share it.
        gap = np.where((mine == other) & np.isinf(y), 0, other - mine)
        small = np.exp(np.where(gap > 0, -gap, gap))
        return np.where(gap > 0, small, 1) / (1 + small)

    return Thunk(lambda: weight(a, b)), Thunk(lambda: weight(b, a))


@scalar_rule(of=np.sin)
def _sin(y: Any, x: Any) -> Any:
    return np.cos(x)


@scalar_rule(of=np.cos)
def _cos(y: Any, x: Any) -> Any:
    return -np.sin(x)


@scalar_rule(of=np.tan)
def _tan(y: Any, x: Any) -> Any:
    return 1 + y * y


@scalar_rule(of=np.arctan)
def _arctan(y: Any, x: Any) -> Any:
    return 1 / (1 + x * x)


@scalar_rule(of=np.sinh)
def _sinh(y: Any, x: Any) -> Any:
    return np.cosh(x)


@scalar_rule(of=np.cosh)
def _cosh(y: Any, x: Any) -> Any:
    return np.sinh(x)


@scalar_rule(of=np.tanh)
def _tanh(y: Any, x: Any) -> Any:
    return (1 / np.cosh(x)) ** 2  # 1 - y * y cancels in the tails
