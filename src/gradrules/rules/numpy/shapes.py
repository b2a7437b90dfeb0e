"""The core operations that move elements without changing them."""

import functools
import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradrules.arrays.views import bind_view
from gradrules.core import builtin
from gradrules.core.layout import memory_order
from gradrules.core.levels import concrete
from gradrules.core.operands import as_array, as_operand, dtype_of
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.core.values import Shape
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering, basic_index
from gradrules.program.ir import Step
from gradrules.program.passes.simplifying import first_argument
from gradrules.rules.numpy.common import IS_NUMPY_2_0, along, layout, shape_only
from gradrules.traces.dependence import Dependence

_ROLL = operation(np.roll)
_SHORT = 256  # elements, up to which one gather rolls a vector quicker than two slices do


def reshape(a: Any, *, shape: Shape) -> Any:
    """For NumPy 2.0, whose own has another name for `shape`."""
    return np.reshape(a, shape)


_RESHAPE = operation(reshape if IS_NUMPY_2_0 else np.reshape)


@builtin.grad(
    _RESHAPE,
    linear=True,
    rearranges=True,
    view=True,
    batch=lambda batch, a, shape: np.reshape(a._node, (batch.size, *shape)),
    simplify=first_argument,
    lower=lambda low, step, a, shape: low.reshape(low.operand(a), shape),
)
def _reshape(a: Any, *, shape: tuple[int, ...]) -> Any:
    original = a.shape
    return a.reshape(shape), lambda g: (g.reshape(original),)


def _index_order(a: Any, order: Any) -> str:
    shape_only(()).ravel(order)
    letter = "C" if order is None else (order.decode() if type(order) is bytes else order).upper()
    return letter if letter != "A" else "F" if layout(a).flags.fnc else "C"


@builtin.composite(np.reshape)
def _reshape_form(
    a: Any, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: bool | None = None
) -> Any:
    a, shape = as_array(a), shape if newshape is None else newshape
    shape = shape_only(a.shape).reshape(shape, order=order).shape
    if copy is None and order == "C":
        return bind_view(_RESHAPE, a, shape=shape)
    order = _index_order(a, order)
    if copy:
        a = np.copy(a, order=order)
    elif copy is not None:
        layout(a).reshape(shape, order=order, copy=False)
    if order == "C":
        return np.reshape(a, shape)
    return np.transpose(np.reshape(np.transpose(a), shape[::-1]))


@builtin.composite(np.ravel)
def _ravel(a: Any, order: Any = "C") -> Any:
    a = as_array(a)
    if order != "C" and (order := _index_order(a, order)) != "C" and a.ndim > 1:
        a = np.transpose(a, None if order == "F" else memory_order(layout(a)))
    if not np.asarray(concrete(a)).flags.c_contiguous:
        a = np.copy(a, order="C")
    return bind_view(_RESHAPE, a, shape=(a.size,))


def _lower_transpose(low: Lowering, step: Step, a: Any, *, axes: Shape) -> GraphNode:
    index = tuple((axes.index(axis), 1, 0) for axis in range(len(axes)))
    return low.view(low.operand(a), step.outputs[0].shape, index)


@builtin.grad(
    np.transpose,
    linear=True,
    rearranges=True,
    view=True,
    batch=lambda batch, a, axes: np.transpose(a._node, (0, *[axis + 1 for axis in axes])),
    lower=_lower_transpose,
)
def _transpose(a: Any, *, axes: tuple[int, ...]) -> Any:
    return np.transpose(a, axes), lambda g: (np.transpose(g, tuple(map(axes.index, sorted(axes)))),)


@builtin.composite(np.transpose)
def _transpose_form(a: Any, axes: Any = None) -> Any:
    a = as_array(a)
    axes = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return bind_view(operation(np.transpose), a, axes=axes)


@builtin.composite(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    a = as_array(a)
    axes = list(range(a.ndim))
    first, second = (normalize_axis_index(axis, len(axes)) for axis in (axis1, axis2))
    axes[first], axes[second] = second, first
    return np.transpose(a, axes)


@builtin.composite(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    a = as_array(a)
    return np.reshape(a, np.expand_dims(shape_only(a.shape), axis).shape)


@builtin.grad(
    np.broadcast_to,
    linear=True,
    rearranges=True,
    view=True,
    batch=lambda batch, a, shape: np.broadcast_to(
        batch.aligned(a, len(shape)), (batch.size, *shape)
    ),
    simplify=first_argument,
    lower=Lowering.convert,
)
def _broadcast_to(array: Any, *, shape: tuple[int, ...]) -> Any:
    return np.broadcast_to(array, shape), lambda g: (g,)


@builtin.composite(np.broadcast_to)
def _broadcast_to_form(array: Any, shape: Any, subok: bool = False) -> Any:
    return bind_view(operation(np.broadcast_to), as_array(array), shape=np.broadcast_shapes(shape))


def _rolled(a: Any, shift: int, axis: int) -> Any:
    """np.roll takes several times as long over a vector."""
    if type(a) is not np.ndarray or a.ndim != 1 or not a.size:
        return np.roll(a, shift, axis)
    if a.size <= _SHORT:
        return a[_rolled_positions(a.size, shift)]
    cut = -shift % a.size
    return np.concatenate((a[cut:], a[:cut]))


@functools.lru_cache(maxsize=64)
def _rolled_positions(size: int, shift: int) -> Any:
    return np.roll(np.arange(size), shift)


def _lower_roll(low: Lowering, step: Step, a: Any, *, shift: int, axis: int) -> GraphNode:
    node = low.operand(a)
    n = node.shape[axis]
    if not (shift := shift % n):
        return node
    parts = [slice(n - shift, None), slice(n - shift)]
    views = [low.view(node, *basic_index(node.shape, along(axis, part))) for part in parts]
    return low.join(step.outputs[0], views, axis)


@builtin.grad(np.roll, linear=True, rearranges=True, sparsity=Dependence.moved, lower=_lower_roll)
def _roll(a: Any, *, shift: int, axis: int) -> Any:
    return _rolled(a, shift, axis), lambda g: (_rolled(g, -shift, axis),)


@builtin.composite(np.roll)
def _roll_form(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if type(shift) is int and axis is None and len(a.shape) == 1:
        return _ROLL.bind(a, shift=shift, axis=0)
    if axis is None and a.ndim != 1:
        return np.reshape(np.roll(np.ravel(a), shift, 0), a.shape)
    axis = 0 if axis is None else axis
    pairs: Any = [(shift, axis)] if type(shift) is type(axis) is int else np.broadcast(shift, axis)
    if getattr(pairs, "ndim", 1) > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    result = a
    for step, which in pairs:
        which = normalize_axis_index(which, a.ndim)
        result = _ROLL.bind(result, shift=int(step), axis=which)
    return np.copy(a) if result is a else result


def _in_one_dtype(arrays: list[Any], dtype: Any, casting: Any) -> list[Any]:
    if dtype is None and casting == "same_kind":
        return arrays
    samples = [np.empty(0, dtype_of(array)) for array in arrays]
    dtype = np.concatenate(samples, dtype=dtype, casting=casting).dtype
    return [array.astype(dtype, copy=False) for array in arrays]


def stacked(*arrays: Any) -> Any:
    """`np.stack(arrays)`, with each array an argument of its own."""
    return np.array(arrays)


def joined(*arrays: Any, axis: int) -> Any:
    """`np.concatenate(arrays, axis)`, with each array an argument of its own."""
    return np.concatenate(arrays, axis)


STACKED, JOINED = operation(stacked), operation(joined)


def _lower_stacked(low: Lowering, step: Step, *arrays: Any) -> GraphNode:
    out = step.outputs[0]
    parts = [low.reshape(low.operand(a, out.dtype), (1, *out.shape[1:])) for a in arrays]
    return low.join(out, parts, 0)


@builtin.grad(
    STACKED,
    linear=True,
    rearranges=True,
    batch=lambda batch, *arrays: np.stack(list(map(batch.stack, arrays)), axis=1),
    sparsity=Dependence.moved,
    lower=_lower_stacked,
)
def _stacked(*arrays: Any) -> Any:
    return STACKED.bind(*arrays), lambda g: [Thunk(lambda i=i: g[i]) for i in range(len(g))]  # type: ignore[misc]


@builtin.composite(np.stack)
def _stack(
    arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    arrays = _in_one_dtype([as_array(array) for array in arrays], dtype, casting)
    if len({array.shape for array in arrays}) != 1:
        raise ValueError("all input arrays must have the same shape")
    if arrays[0].ndim > 1 and not all(concrete(array).flags.c_contiguous for array in arrays):
        return np.concatenate([np.expand_dims(a, axis) for a in arrays], axis)  # in their layout
    result = STACKED.bind(*arrays)
    if (axis := normalize_axis_index(axis, result.ndim)) == 0:
        return result
    return np.copy(
        np.transpose(result, [*range(1, axis + 1), 0, *range(axis + 1, result.ndim)]), "C"
    )


def _lower_joined(low: Lowering, step: Step, *arrays: Any, axis: int) -> GraphNode:
    out = step.outputs[0]
    return low.join(out, [low.operand(a, out.dtype) for a in arrays if 0 not in a.shape], axis)


@builtin.grad(
    JOINED,
    linear=True,
    rearranges=True,
    batch=lambda batch, *arrays, axis: np.concatenate(list(map(batch.stack, arrays)), axis + 1),
    sparsity=Dependence.moved,
    lower=_lower_joined,
)
def _joined(*arrays: Any, axis: int) -> Any:
    ends = itertools.accumulate([array.shape[axis] for array in arrays], initial=0)
    parts = [along(axis, slice(*bounds)) for bounds in itertools.pairwise(ends)]
    return JOINED.bind(*arrays, axis=axis), lambda g: [Thunk(lambda i=i: g[i]) for i in parts]  # type: ignore[misc]


@builtin.composite(np.concatenate)
def _concatenate(
    arrays: Any,
    /,
    axis: int | None = 0,
    out: None = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    if axis is None:
        arrays = [as_operand(array) for array in arrays]
        common = np.result_type(*map(concrete, arrays))  # to which Python's numbers give way
        arrays = [np.ravel(a if hasattr(a, "shape") else common.type(a)) for a in arrays]
    arrays = _in_one_dtype([as_array(array) for array in arrays], dtype, casting)
    if not all(array.ndim for array in arrays):
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    return JOINED.bind(*arrays, axis=normalize_axis_index(axis or 0, arrays[0].ndim))
