"""Rearranging one array: its axes, its diagonals and its repeats."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from gradrules.arrays.views import assign, bind_view, getitem, read_only
from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Scatter
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.ir import Step
from gradrules.rules.numpy.common import along, shape_only
from gradrules.traces.deciders import compares_for_its_caller

_BACKWARDS = slice(None, None, -1)


@builtin.composite(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    a = as_array(a)
    source = normalize_axis_tuple(source, a.ndim, "source")
    destination = normalize_axis_tuple(destination, a.ndim, "destination")
    if len(source) != len(destination):
        raise ValueError(
            "`source` and `destination` arguments must have the same number of elements"
        )
    moved = dict(zip(destination, source, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in source)
    return np.transpose(a, [moved[i] if i in moved else next(others) for i in range(a.ndim)])


@builtin.composite(np.rollaxis)
def _rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    return np.transpose(a, np.rollaxis(shape_only(tuple(range(a.ndim))), axis, start).shape)


@builtin.composite(np.matrix_transpose, np.linalg.matrix_transpose)
def _matrix_transpose(x: Any, /) -> Any:
    if x.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {x.ndim}")
    return np.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@builtin.composite(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    return np.reshape(a, shape_only(a.shape).squeeze(axis).shape)


def _at_least(function: Any, ndim: int) -> None:
    def widened(a: Any) -> Any:
        return a if a.ndim >= ndim else np.reshape(a, function(shape_only(a.shape)).shape)

    @builtin.composite(function)
    def form(*arys: Any) -> Any:
        results = tuple([widened(as_array(a)) for a in arys])
        return results[0] if len(results) == 1 else results


for _ndim, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    _at_least(_function, _ndim)


@builtin.composite(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = [as_array(a) for a in args]
    shape = np.broadcast_shapes(*[a.shape for a in arrays])
    return tuple(
        a if a.shape == shape and isinstance(a, np.ndarray) else np.broadcast_to(a, shape)
        for a in arrays
    )


@builtin.composite(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    arrays = [as_array(x) for x in xi]
    lines: Any = np.meshgrid(*[shape_only(a.shape) for a in arrays], sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids: Any = [np.reshape(a, line.shape) for a, line in zip(arrays, lines, strict=True)]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    if copy:
        return tuple(np.copy(grid, order="C") for grid in grids)
    container: Any = type(np.meshgrid(0, copy=False, sparse=sparse))  # a list in some versions
    return container(grids)


@builtin.composite(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    if not isinstance(m, np.ndarray):
        return m
    return m[tuple([_BACKWARDS if i in axes else slice(None) for i in range(m.ndim)])]


@builtin.composite(np.fliplr)
def _fliplr(m: Any) -> Any:
    if m.ndim < 2:
        raise ValueError("Input must be >= 2-d.")
    return m[:, ::-1]


@builtin.composite(np.flipud)
def _flipud(m: Any) -> Any:
    if m.ndim < 1:
        raise ValueError("Input must be >= 1-d.")
    return m[::-1]


@builtin.composite(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    np.rot90(shape_only(m.shape), 0, axes)
    first, second = axes
    if k % 2 == 0:
        return np.flip(m, (first, second) if k % 4 else ())
    return np.swapaxes(np.flip(m, second if k % 4 == 1 else first), first, second)


def _on_diagonal(rows: int, columns: int, offset: int) -> tuple[Any, Any]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(rows - row, columns - column))
    return row + steps, column + steps


def _lower_diagonal(
    low: Lowering, step: Step, a: Any, *, offset: int, axis1: int, axis2: int
) -> GraphNode:
    node, shape = low.operand(a), step.outputs[0].shape
    ndim = len(node.shape)
    starts = {axis1 % ndim: max(-offset, 0), axis2 % ndim: max(offset, 0)}
    others = iter(range(ndim))
    index = tuple(
        (ndim - 2, 1, starts[i]) if i in starts else (next(others), 1, 0) for i in range(ndim)
    )
    return low.view(node, shape, index)


@builtin.grad(
    np.diagonal, linear=True, rearranges=True, selects=True, view=True, lower=_lower_diagonal
)
def _diagonal(a: Any, *, offset: int, axis1: int, axis2: int) -> Any:
    rows, columns = a.shape[-2:]  # the two axes are always the last
    value = np.diagonal(a, offset, axis1, axis2)
    return value, lambda g: (Scatter((..., *_on_diagonal(rows, columns, offset)), g),)


@builtin.composite(np.diagonal)
def _diagonal_form(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    shape_only(a.shape).diagonal(offset, axis1, axis2)
    if (axis1 % a.ndim, axis2 % a.ndim) != (a.ndim - 2, a.ndim - 1):
        a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    return bind_view(operation(np.diagonal), a, offset=operator.index(offset), axis1=-2, axis2=-1)


@builtin.composite(np.linalg.diagonal)
def _stacked_diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return np.diagonal(x, offset, -2, -1)


@builtin.composite(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return np.diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    k = operator.index(k)
    size = len(v) + abs(k)
    start = k if k >= 0 else -k * size
    places = slice(start, start + len(v) * (size + 1), size + 1)
    return np.reshape(assign(np.zeros(size * size, v.dtype), places, v), (size, size))


@builtin.composite(np.diagflat)
def _diagflat(v: Any, k: int = 0) -> Any:
    return np.diag(np.ravel(v), k)


def _lower(m: Any, k: int) -> Any:
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    return np.tri(rows, columns, decide(k), bool)


@builtin.composite(np.tril)
def _tril(m: Any, k: int = 0) -> Any:
    return np.where(_lower(m, k), m, m.dtype.type(0))


@builtin.composite(np.triu)
def _triu(m: Any, k: int = 0) -> Any:
    return np.where(_lower(m, k - 1), m.dtype.type(0), m)


@builtin.grad(sliding_window_view, linear=True, rearranges=True, selects=True, view=True)
def _windows(x: Any, *, window_shape: int, axis: int) -> Any:
    value = sliding_window_view(x, window_shape, axis)  # the axis is always the last
    count = value.shape[-2]
    return value, lambda g: (
        Scatter((..., np.arange(count)[:, None] + np.arange(window_shape)), g),
    )


@builtin.composite(sliding_window_view)
def _windows_form(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    # The view is read-only whatever `writeable` says, so it is the write that is refused.
    window_shape = map_leaves(decide, window_shape)
    sliding_window_view(np.broadcast_to(0, x.shape), window_shape, axis)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    for size, which in zip(np.ravel(window_shape).tolist(), axes, strict=True):
        x = np.moveaxis(x, which, -1)
        x = bind_view(operation(sliding_window_view), x, window_shape=size, axis=-1)
        x = np.moveaxis(x, -2, which)
    return read_only(x)


def _repeated(a: Any, narrow: Any, wide: Any, shape: Any) -> Any:
    """A new array, made by broadcasting along added axes and merging them with their neighbours."""
    return np.reshape(np.copy(np.broadcast_to(np.reshape(a, narrow), wide), order="C"), shape)


@builtin.composite(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    a = as_array(A)
    reps = [operator.index(count) for count in (reps if np.iterable(reps) else [reps])]
    shape = (1,) * (len(reps) - a.ndim) + a.shape
    pairs = list(zip([1] * (a.ndim - len(reps)) + reps, shape, strict=True))
    narrow = [size for pair in pairs for size in (1, pair[1])]
    wide = [size for pair in pairs for size in pair]
    return _repeated(a, narrow, wide, [count * size for count, size in pairs])


@builtin.composite(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if axis is None or not a.ndim:
        a, axis = np.ravel(a), axis or 0
    axis = normalize_axis_index(axis, a.ndim)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if type(repeats) is not int or repeats < 0:
        return getitem(a, along(axis, np.repeat(np.arange(size), map_leaves(decide, repeats))))
    narrow, wide = (*before, size, 1, *after), (*before, size, repeats, *after)
    return _repeated(a, narrow, wide, (*before, size * repeats, *after))


@builtin.composite(np.resize)
def _resize(a: Any, new_shape: Any) -> Any:
    shape = shape_only(new_shape).shape
    size = math.prod(shape)
    if not a.size or not size:
        return np.zeros_like(a, shape=shape)
    return np.reshape(np.tile(np.ravel(a), -(-size // a.size))[:size], shape)


@builtin.composite(np.trim_zeros)
@compares_for_its_caller
def _trim_zeros(filt: Any, trim: Any = "fb", axis: Any = None) -> Any:
    if not filt.ndim:
        return filt
    nonzero = decide(stop_gradient(filt) != 0)
    # The same trimming of a view of the mask shows where it starts.
    nonzero = np.ascontiguousarray(nonzero)
    kept: Any = np.trim_zeros(nonzero, trim, *[] if axis is None else [axis])
    offset = kept.ctypes.data - nonzero.ctypes.data
    starts = np.unravel_index(offset, filt.shape) if kept.size else [0] * filt.ndim
    window = tuple(slice(i, i + n) for i, n in zip(starts, kept.shape, strict=True))
    if kept.size < filt.size and is_tracked(filt):
        dropped = np.ones(filt.shape, bool)
        dropped[window] = False
        np.equal(filt[dropped], 0)  # for the trace to see: only these zeros decide anything
    return filt[window]
