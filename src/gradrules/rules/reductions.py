"""Sums and extremes along axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradrules.builtin import composite, traits
from gradrules.decorators import grad
from gradrules.derivative import NoDerivative
from gradrules.operands import as_array
from gradrules.operation import operation
from gradrules.tangents import spread

Axes = tuple[int, ...]


def axes_of(a: Any, axis: Any) -> Axes:
    return (
        tuple(range(a.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, a.ndim)))
    )


def with_axes(g: Any, shape: tuple[int, ...], axis: Axes) -> Any:
    """A reduction's result, ready to broadcast against its argument."""
    kept = tuple(1 if i in axis else n for i, n in enumerate(shape))
    return g if g.shape in ((), kept) else np.reshape(g, kept)


@grad(of=np.sum)
@traits(linear=True, rearranges=True)
def _sum(a: Any, *, axis: Axes, keepdims: bool) -> Any:
    shape = a.shape
    value = a.sum(axis=axis, keepdims=keepdims)
    return value, lambda g: (spread(with_axes(g, shape, axis), shape),)


def _extreme(function: Any) -> None:
    def chosen(live: Any, a: Any, *, axis: Axes, keepdims: bool) -> tuple[Any, ...]:
        y = function(a, axis=axis, keepdims=True)
        return (with_axes(live, a.shape, axis) & ((a == y) | (y != y)),)

    @grad(of=function)
    @traits(selects=True, reach=chosen)
    def rule(a: Any, *, axis: Axes, keepdims: bool) -> Any:
        value = function(a, axis=axis, keepdims=keepdims)

        def pullback(g: Any) -> Any:
            y = with_axes(value, a.shape, axis)
            ties = np.sum((a == y).astype(g.dtype), axis=axis, keepdims=True)
            # Nothing equals a NaN result, so all its candidates get NaN.
            each = with_axes(g, a.shape, axis) / ties
            return (np.where(a == y, each, np.where(ties == 0, y, 0)),)

        return value, pullback


def _reduction(function: Any, *aliases: Any) -> None:
    @composite(function, *aliases)
    def form(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        a = as_array(a)
        return operation(function).bind(a, axis=axes_of(a, axis), keepdims=bool(keepdims))


_extreme(np.max)
_extreme(np.min)
operation(np.any).builtin = operation(np.all).builtin = NoDerivative
_reduction(np.sum)
_reduction(np.max, np.amax)
_reduction(np.min, np.amin)
_reduction(np.any)
_reduction(np.all)


@composite(np.mean)
def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    a = a if a.dtype.kind in "fc" else a.astype(float)
    return np.sum(a, axis, keepdims=keepdims) / math.prod(a.shape[i] for i in axes_of(a, axis))
