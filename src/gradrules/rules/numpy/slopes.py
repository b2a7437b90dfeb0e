"""Derivatives that need rules of their own: differentiating their formulas cancels or overflows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.builtin import core
from gradrules.core.levels import top_trace
from gradrules.core.tangents import Thunk
from gradrules.decorators import scalar_rule


def slope(partials: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a formula a `scalar_rule`. `prepare` still sees the formula, and so can compile it."""

    def decorate(formula: Callable[..., Any]) -> Callable[..., Any]:
        op = core(formula)

        @functools.wraps(formula)
        def call(*args: Any) -> Any:
            trace = top_trace(args)
            if trace is None or not trace.differentiates:
                return formula(*args)
            return trace.process(op, args, {})

        scalar_rule(of=op)(partials)
        op.evaluate = call
        return call

    return decorate


def _in_right_half(z: Any) -> Any:
    return np.where(np.signbit(z.real), -z, z)


@slope(lambda y, x: -2 * y * np.tanh(x))
def sech_squared(x: Any) -> Any:
    if x.dtype.kind != "c":
        return np.square(1 / np.cosh(x))
    small = np.exp(-2 * _in_right_half(x))  # 1 / (inf + inf j) is NaN
    return 4 * small / np.square(1 + small)


@slope(lambda y, x: 0.25 * sech_squared(0.5 * x))
def logistic(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


@slope(lambda y, x: -2 * (x * y) * y)
def of_arctan(x: Any) -> Any:
    return 1 / (x + 1j) / (x - 1j) if x.dtype.kind == "c" else 1 / (1 + x * x)


@slope(lambda y, x: 2 * (x * y) * y)
def of_arctanh(x: Any) -> Any:
    return 1 / (1 - x) / (1 + x)


# Subtracting a real number keeps the sign of a zero imaginary part, which picks the side of a cut.
@slope(lambda y, x: x * y * y * y)
def of_arcsin(x: Any) -> Any:
    if x.dtype.kind != "c":
        return 1 / np.sqrt((1 - x) * (1 + x))
    return 1 / np.sqrt(-(x - 1)) / np.sqrt(x - -1)


@slope(lambda y, x: -x * y * y * y)
def of_arccosh(x: Any) -> Any:
    return 1 / (np.sqrt(x - 1) * np.sqrt(x - -1))


@slope(lambda y, x: -x * y * y * y)
def of_arcsinh(x: Any) -> Any:
    return of_arcsin(1j * _in_right_half(x)) if x.dtype.kind == "c" else 1 / np.hypot(1, x)


def _length(a: Any, b: Any) -> Any:
    """A divisor that gives 0 at the origin."""
    length = np.hypot(a, b)
    return np.where(length == 0, 1, length)


def _cosine_partials(y: Any, a: Any, b: Any) -> Any:
    sine, length = cosine(b, a), _length(a, b)
    return Thunk(lambda: sine / length * sine), Thunk(lambda: -y / length * sine)


@slope(_cosine_partials)
def cosine(a: Any, b: Any) -> Any:
    """`a / hypot(a, b)`."""
    return np.where(np.isinf(a) & np.isfinite(b), np.sign(a), a / _length(a, b))
