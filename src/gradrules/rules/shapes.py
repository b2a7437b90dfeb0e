"""The core operations that move elements without changing them."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradrules.builtin import composite, core, traits, unsupported
from gradrules.decorators import grad
from gradrules.levels import concrete
from gradrules.operands import as_array
from gradrules.operation import operation
from gradrules.tangents import Thunk
from gradrules.views import bind_view
from gradrules.writes import joined, stacked

_moves = traits(linear=True, rearranges=True)
_moves_to_view = traits(linear=True, rearranges=True, view=True)
STACKED, JOINED = core(stacked), core(joined)


@grad(of=np.reshape)
@_moves_to_view
def _reshape(a: Any, *, shape: tuple[int, ...]) -> Any:
    original = np.shape(a)
    return np.reshape(a, shape), lambda g: (np.reshape(g, original),)


@composite(np.reshape)
def _reshape_form(a: Any, /, shape: Any, order: Any = "C") -> Any:
    if order != "C":
        raise unsupported(np.reshape, f"order={order!r}")
    a = as_array(a)
    shape = np.broadcast_to(0, a.shape).reshape(shape).shape
    return bind_view(operation(np.reshape), a, shape=shape)


@composite(np.ravel)
def _ravel(a: Any, order: Any = "C") -> Any:
    flat = np.reshape(a, -1, order=order)
    return flat if np.asarray(concrete(a)).flags.c_contiguous else np.copy(flat)


@grad(of=np.transpose)
@_moves_to_view
def _transpose(a: Any, *, axes: tuple[int, ...]) -> Any:
    return np.transpose(a, axes), lambda g: (np.transpose(g, tuple(map(axes.index, sorted(axes)))),)


@composite(np.transpose)
def _transpose_form(a: Any, axes: Any = None) -> Any:
    a = as_array(a)
    axes = range(a.ndim)[::-1] if axes is None else axes
    return bind_view(operation(np.transpose), a, axes=normalize_axis_tuple(axes, a.ndim))


@composite(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    axes = list(range(np.ndim(a)))
    first, second = (normalize_axis_index(axis, len(axes)) for axis in (axis1, axis2))
    axes[first], axes[second] = second, first
    return np.transpose(a, axes)


@composite(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    return np.reshape(a, np.expand_dims(np.broadcast_to(0, np.shape(a)), axis).shape)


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
    return np.roll(a, shift, axis), lambda g: (np.roll(g, -shift, axis),)


@composite(np.roll)
def _roll_form(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None and a.ndim != 1:
        return np.reshape(np.roll(np.ravel(a), shift, 0), a.shape)
    axis = 0 if axis is None else axis
    pairs: Any = [(shift, axis)] if type(shift) is type(axis) is int else np.broadcast(shift, axis)
    for step, along in pairs:
        a = operation(np.roll).bind(a, shift=int(step), axis=normalize_axis_index(along, a.ndim))
    return a


@grad(of=STACKED)
@_moves
def _stacked(*arrays: Any) -> Any:
    return STACKED.bind(*arrays), lambda g: [Thunk(lambda i=i: g[i]) for i in range(len(g))]  # type: ignore[misc]


@composite(np.stack)
def _stack(arrays: Any, axis: int = 0) -> Any:
    arrays = [as_array(array) for array in arrays]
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
    ends = np.cumsum([0, *[array.shape[axis] for array in arrays]]).tolist()
    parts = [(*[slice(None)] * axis, slice(*bounds)) for bounds in itertools.pairwise(ends)]
    return JOINED.bind(*arrays, axis=axis), lambda g: [Thunk(lambda i=i: g[i]) for i in parts]  # type: ignore[misc]


@composite(np.concatenate)
def _concatenate(arrays: Any, /, axis: int | None = 0) -> Any:
    arrays = [as_array(array) if axis is not None else np.ravel(array) for array in arrays]
    if not all(array.ndim for array in arrays):
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    return JOINED.bind(*arrays, axis=normalize_axis_index(axis or 0, arrays[0].ndim))
