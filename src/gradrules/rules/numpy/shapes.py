"""The core operations that move elements without changing them."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradrules.arrays.views import bind_view
from gradrules.arrays.writes import joined, stacked
from gradrules.core.builtin import composite, core, traits
from gradrules.core.levels import concrete, this_thread
from gradrules.core.linear_maps import rolled
from gradrules.core.operands import as_array, as_operand, dtype_of
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.decorators import grad

_moves = traits(linear=True, rearranges=True)
_moves_to_view = traits(linear=True, rearranges=True, view=True)
STACKED, JOINED = core(stacked), core(joined)
_RESHAPE = operation(np.reshape)
_NOTHING = np.dtype([])


@grad(of=np.reshape)
@_moves_to_view
def _reshape(a: Any, *, shape: tuple[int, ...]) -> Any:
    original = np.shape(a)
    return np.reshape(a, shape), lambda g: (np.reshape(g, original),)


def layout(a: Any) -> Any:
    """The plain array, for its strides and flags. `prepare` then holds the layout fixed."""
    for trace in this_thread.traces:
        trace.note_layout()
    return np.asarray(concrete(a))


def stand_in(shape: tuple[int, ...]) -> Any:
    """An array that takes no memory, on which NumPy can check arguments and work out shapes."""
    return np.empty(shape, _NOTHING)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The index that applies `index` to one axis, which is not negative."""
    return (*[slice(None)] * axis, index)


def _index_order(a: Any, order: Any) -> str:
    stand_in(()).ravel(order)
    letter = "C" if order is None else (order.decode() if type(order) is bytes else order).upper()
    return letter if letter != "A" else "F" if layout(a).flags.fnc else "C"


@composite(np.reshape)
def _reshape_form(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    a = as_array(a)
    shape = stand_in(a.shape).reshape(shape, order=order).shape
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


@composite(np.ravel)
def _ravel(a: Any, order: Any = "C") -> Any:
    a = as_array(a)
    if order != "C" and (order := _index_order(a, order)) != "C" and a.ndim > 1:
        a = np.transpose(a, None if order == "F" else _axes_in_memory_order(a))
    if not np.asarray(concrete(a)).flags.c_contiguous:
        a = np.copy(a, order="C")
    return bind_view(_RESHAPE, a, shape=(a.size,))


def _axes_in_memory_order(a: Any) -> list[int]:
    # An array that NumPy's iterator allocates lies in the order that the iterator takes.
    strides = np.nditer([layout(a), None], ["zerosize_ok"], order="K").operands[1].strides
    return sorted(range(a.ndim), key=lambda axis: -strides[axis])


@grad(of=np.transpose)
@_moves_to_view
def _transpose(a: Any, *, axes: tuple[int, ...]) -> Any:
    return np.transpose(a, axes), lambda g: (np.transpose(g, tuple(map(axes.index, sorted(axes)))),)


@composite(np.transpose)
def _transpose_form(a: Any, axes: Any = None) -> Any:
    a = as_array(a)
    axes = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return bind_view(operation(np.transpose), a, axes=axes)


@composite(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    a = as_array(a)
    axes = list(range(a.ndim))
    first, second = (normalize_axis_index(axis, len(axes)) for axis in (axis1, axis2))
    axes[first], axes[second] = second, first
    return np.transpose(a, axes)


@composite(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    a = as_array(a)
    return np.reshape(a, np.expand_dims(stand_in(a.shape), axis).shape)


@grad(of=np.broadcast_to)
@_moves_to_view
def _broadcast_to(array: Any, *, shape: tuple[int, ...]) -> Any:
    return np.broadcast_to(array, shape), lambda g: (g,)


@composite(np.broadcast_to)
def _broadcast_to_form(array: Any, shape: Any, subok: bool = False) -> Any:
    return bind_view(operation(np.broadcast_to), as_array(array), shape=np.broadcast_shapes(shape))


@grad(of=np.roll)
@_moves
def _roll(a: Any, *, shift: int, axis: int) -> Any:
    return rolled(a, shift, axis), lambda g: (rolled(g, -shift, axis),)


@composite(np.roll)
def _roll_form(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if type(shift) is int and axis is None and len(a.shape) == 1:
        return operation(np.roll).bind(a, shift=shift, axis=0)
    if axis is None and a.ndim != 1:
        return np.reshape(np.roll(np.ravel(a), shift, 0), a.shape)
    axis = 0 if axis is None else axis
    pairs: Any = [(shift, axis)] if type(shift) is type(axis) is int else np.broadcast(shift, axis)
    if getattr(pairs, "ndim", 1) > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    result = a
    for step, which in pairs:
        which = normalize_axis_index(which, a.ndim)
        result = operation(np.roll).bind(result, shift=int(step), axis=which)
    return np.copy(a) if result is a else result


def _in_one_dtype(arrays: list[Any], dtype: Any, casting: Any) -> list[Any]:
    if dtype is None and casting == "same_kind":
        return arrays
    samples = [np.empty(0, dtype_of(array)) for array in arrays]
    dtype = np.concatenate(samples, dtype=dtype, casting=casting).dtype
    return [array.astype(dtype, copy=False) for array in arrays]


@grad(of=STACKED)
@_moves
def _stacked(*arrays: Any) -> Any:
    return STACKED.bind(*arrays), lambda g: [Thunk(lambda i=i: g[i]) for i in range(len(g))]  # type: ignore[misc]


@composite(np.stack)
def _stack(
    arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    arrays = _in_one_dtype([as_array(array) for array in arrays], dtype, casting)
    if len({array.shape for array in arrays}) != 1:
        raise ValueError("all input arrays must have the same shape")
    result = STACKED.bind(*arrays)
    if (axis := normalize_axis_index(axis, result.ndim)) == 0:
        return result
    return np.copy(
        np.transpose(result, [*range(1, axis + 1), 0, *range(axis + 1, result.ndim)]), "C"
    )


@grad(of=JOINED)
@_moves
def _joined(*arrays: Any, axis: int) -> Any:
    ends = itertools.accumulate([array.shape[axis] for array in arrays], initial=0)
    parts = [along(axis, slice(*bounds)) for bounds in itertools.pairwise(ends)]
    return JOINED.bind(*arrays, axis=axis), lambda g: [Thunk(lambda i=i: g[i]) for i in parts]  # type: ignore[misc]


@composite(np.concatenate)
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
