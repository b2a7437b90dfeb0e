"""Sums, products and extremes along axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradrules.core import builtin
from gradrules.core.levels import Box
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Scatter, conjugate, spread
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step
from gradrules.rules.numpy.common import UNSET, cast, given
from gradrules.rules.numpy.cumulative import PRODUCTS_OF_OTHERS

Axes = tuple[int, ...]
_LONG = 2048  # elements, from which a pass over an array costs more than a few calls
_SHORT_ROW, _SUMMED_IN_TURN = 32, 7  # NumPy adds up a longer row in pairs


def axes_of(a: Any, axis: Any) -> Axes:
    if axis is None:
        return tuple(range(len(a.shape)))
    if not a.shape and axis in (0, -1):
        return ()
    if type(axis) is int:
        return (normalize_axis_index(axis, len(a.shape)),)
    return tuple(sorted(normalize_axis_tuple(axis, len(a.shape))))


def kept_shape(shape: tuple[int, ...], axis: Axes) -> tuple[int, ...]:
    return tuple([1 if i in axis else n for i, n in enumerate(shape)])


def with_axes(g: Any, shape: tuple[int, ...], axis: Axes) -> Any:
    """A reduction's result, ready to broadcast against its argument."""
    if not g.shape:
        return g
    kept = kept_shape(shape, axis)
    return g if g.shape == kept else g.reshape(kept)


def as_rows(a: Any, axis: Axes) -> Any:
    """`a` with the reduced axes merged into one, which comes last."""
    rest = [i for i in range(a.ndim) if i not in axis]
    shape = (*[a.shape[i] for i in rest], math.prod(a.shape[i] for i in axis))
    return a if axis == (a.ndim - 1,) else np.reshape(np.transpose(a, (*rest, *axis)), shape)


def keeps(keepdims: Any) -> bool:
    return keepdims is not UNSET and bool(keepdims)


def mask_for(where: Any, a: Any) -> Any:
    where = as_array(where)
    if where.dtype.kind != "b":
        raise TypeError(f"where= must be boolean, not {where.dtype}")
    return np.broadcast_to(where, a.shape)


def masked(a: Any, where: Any, fill: Any) -> Any:
    if where is True or where is UNSET:
        return a
    return np.where(mask_for(where, a), a, a.dtype.type(fill))


def _start(initial: Any, dtype: Any) -> Any:
    initial = as_array(initial)
    if initial.shape:
        raise ValueError("initial= must be a scalar")
    return cast(initial, dtype)


def _reduced(ufunc: np.ufunc, a: Any, axis: Axes, keepdims: bool) -> Any:
    """`ufunc.reduce`, which is slow over many short rows. Their transpose gives the same bits."""
    if a.size >= _LONG and axis == (a.ndim - 1,) and a.flags.c_contiguous and a.dtype == float:
        if a.shape[-1] <= (_SUMMED_IN_TURN if ufunc is np.add else _SHORT_ROW):
            value = ufunc.reduce(a.reshape(-1, a.shape[-1]).T.copy())
            if ufunc is np.add or value.all():  # the order decides between 0 and -0
                return value.reshape(a.shape[:-1] + (1,) * keepdims)
    return ufunc.reduce(a, axis, keepdims=keepdims)


def _lower_reduction(low: Lowering, step: Step, a: Any, *, axis: Axes, keepdims: bool) -> GraphNode:
    name, out = step.op.__name__, step.outputs[0]
    if name in ("max", "min") and out.dtype.kind != "f":
        raise Unsupported
    return low.reduce(name, low.operand(a, out.dtype), axis, out.shape)


@builtin.grad(np.sum, linear=True, rearranges=True, lower=_lower_reduction)
def _sum(a: Any, *, axis: Axes, keepdims: bool) -> Any:
    shape = a.shape
    if type(a) is np.ndarray:
        value = _reduced(np.add, a, axis, keepdims)
    else:
        value = np.sum(a, axis, keepdims=True) if keepdims else np.sum(a, axis)
    return value, lambda g: (spread(with_axes(g, shape, axis) if g.shape else g, shape),)


def _whole_slices(live: Any, a: Any, *, axis: Axes, keepdims: bool) -> tuple[Any, ...]:
    return (spread(with_axes(live, a.shape, axis), a.shape),)


@builtin.grad(np.prod, pull_mask=_whole_slices)
def _prod(a: Any, *, axis: Axes, keepdims: bool) -> Any:
    def pullback(g: Any) -> Any:
        others = PRODUCTS_OF_OTHERS.bind(as_rows(a, axis))
        if axis != (a.ndim - 1,):
            order = [*(i for i in range(a.ndim) if i not in axis), *axis]
            others = np.reshape(others, [a.shape[i] for i in order])
            others = np.transpose(others, [order.index(i) for i in range(a.ndim)])
        return (with_axes(g, a.shape, axis) * conjugate(others),)

    return np.prod(a, axis=axis, keepdims=keepdims), pullback


def _total(function: Any, ufunc: np.ufunc) -> None:
    op = operation(function)

    @builtin.composite(function)
    def form(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: Any = False,
        initial: Any = UNSET,
        where: Any = True,
    ) -> Any:
        a = as_array(a)
        if where is not True or dtype is not None:
            a = cast(masked(a, where, ufunc.identity), dtype)
        total = op.bind(a, axis=axes_of(a, axis), keepdims=keeps(keepdims))
        if initial is not UNSET and initial is not None:
            total = ufunc(total, _start(initial, total.dtype))
        return total if dtype is None else cast(total, dtype)


def farthest(dtype: Any, sign: int) -> Any:
    """The value of a dtype that lies farthest in the direction of `sign`."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min
    end = sign * math.inf
    return {"b": sign > 0, "f": end, "c": complex(end, end)}[dtype.kind]


def _to_chosen(g: Any, hit: Any) -> Any:
    """The cotangent of an array, of which one element in each slice was chosen."""
    if isinstance(g, Box) or g.size > 1 or hit.size < _LONG:
        return np.where(hit, g, 0)
    return Scatter(tuple(map(int, np.unravel_index(hit.argmax(), hit.shape))), g.flat[0])


def _extreme(function: Any, alias: Any, sign: int) -> None:
    op, ufunc = operation(function), np.maximum if sign > 0 else np.minimum

    def chosen(live: Any, a: Any, *, axis: Axes, keepdims: bool) -> tuple[Any, ...]:
        y = function(a, axis=axis, keepdims=True)
        return (with_axes(live, a.shape, axis) & ((a == y) | (y != y)),)

    @builtin.grad(function, selects=True, pull_mask=chosen, lower=_lower_reduction)
    def rule(a: Any, *, axis: Axes, keepdims: bool) -> Any:
        if type(a) is np.ndarray:
            value = _reduced(ufunc, a, axis, keepdims)
        else:
            value = function(a, axis=axis, keepdims=keepdims)

        def pullback(g: Any) -> Any:
            y = with_axes(value, a.shape, axis)
            hit = a == y
            if (
                type(hit) is np.ndarray
                and np.count_nonzero(hit) == y.size
                and not np.count_nonzero(y != y)
            ):
                return (_to_chosen(with_axes(g, a.shape, axis), hit),)  # there is no tie
            ties = np.sum(hit.astype(g.dtype), axis=axis, keepdims=True)
            # Nothing equals a NaN result, so all its candidates get NaN.
            each = with_axes(g, a.shape, axis) / np.where(ties == 0, np.nan, ties)
            return (np.where(hit | (ties == 0), each, 0),)

        return value, pullback

    @builtin.composite(function, alias)
    def form(
        a: Any,
        axis: Any = None,
        out: None = None,
        keepdims: Any = False,
        initial: Any = UNSET,
        where: Any = True,
    ) -> Any:
        a = as_array(a)
        axis = axes_of(a, axis)
        if not given(initial):
            if where is not True and where is not UNSET:
                raise ValueError("to use a where mask with an extreme, specify 'initial'")
            return op.bind(a, axis=axis, keepdims=keeps(keepdims))
        rows = as_rows(masked(a, where, farthest(a.dtype, -sign)), axis)
        start = np.broadcast_to(_start(initial, a.dtype), (*rows.shape[:-1], 1))
        y = function(np.concatenate([start, rows], axis=-1), axis=-1)
        return np.reshape(y, kept_shape(a.shape, axis)) if keeps(keepdims) else y


def _logical(function: Any, identity: bool) -> None:
    op = operation(function)

    @builtin.composite(function, constant=True, lower=_lower_reduction)
    def form(
        a: Any, axis: Any = None, out: None = None, keepdims: Any = False, *, where: Any = True
    ) -> Any:
        a = masked(as_array(a), where, identity)
        return op.bind(a, axis=axes_of(a, axis), keepdims=keeps(keepdims))


_total(np.sum, np.add)
_total(np.prod, np.multiply)
_extreme(np.max, np.amax, 1)
_extreme(np.min, np.amin, -1)
_logical(np.any, False)
_logical(np.all, True)


@builtin.composite(np.ptp)
def _ptp(a: Any, axis: Any = None, out: None = None, keepdims: Any = False) -> Any:
    a = as_array(a)
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)
