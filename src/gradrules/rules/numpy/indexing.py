"""Reading elements. Writes are not operations: see views.py."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradrules.arrays.views import GETITEM, READ_ONLY, bind_view, getitem, is_basic
from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import concrete, decide
from gradrules.core.operands import as_array, dtype_of, is_inexact
from gradrules.core.tangents import Scatter
from gradrules.program.engines.native.graph import GatherNode, GraphNode
from gradrules.program.engines.native.lower import Lowering, basic_index
from gradrules.program.ir import Step
from gradrules.program.passes.simplifying import first_argument
from gradrules.rules.numpy.common import along
from gradrules.traces.batch import Batch


def _lower_getitem(low: Lowering, step: Step, a: Any, index: Any) -> GraphNode:
    node = low.operand(a)
    if is_basic(index):
        return low.view(node, *basic_index(node.shape, index))
    positions = low.positions(node.shape, index)
    base, offset = low.in_memory(node)
    return low.add(GatherNode(step.outputs[0].shape, base, positions, offset))


@builtin.grad(
    GETITEM,
    linear=True,
    rearranges=True,
    selects=True,
    view=True,
    batch=Batch.picked,
    lower=_lower_getitem,
)
def _getitem(x: Any, index: Any) -> Any:
    is_plain = type(x) is np.ndarray and is_basic(index)
    return x[index] if is_plain else getitem(x, index), lambda g: (Scatter(index, g), None)


@builtin.grad(
    READ_ONLY,
    linear=True,
    rearranges=True,
    view=True,
    batch=lambda batch, x: x._node,
    simplify=first_argument,
    lower=Lowering.convert,
)
def _read_only(x: Any) -> Any:
    return bind_view(READ_ONLY, x), lambda g: (g,)


def positions(indices: Any, size: int, mode: Any) -> Any:
    """Indices as np.take and np.put read them."""
    if isinstance(indices, np.ndarray) and is_inexact(indices):  # a list of floats is truncated
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    indices = as_array(indices).astype(np.intp, copy=False)
    if mode in ("raise", None):
        return indices
    if mode not in ("wrap", "clip"):
        raise ValueError(f"mode must be one of 'clip', 'raise' or 'wrap', not {mode!r}")
    if not size:
        return indices
    return indices % size if mode == "wrap" else np.minimum(np.maximum(indices, 0), size - 1)


@builtin.composite(np.take)
def _take(
    a: Any, indices: Any, axis: int | None = None, out: None = None, mode: Any = "raise"
) -> Any:
    a = as_array(a)
    if axis is None or not a.ndim:
        a, axis = a if a.ndim == 1 else np.ravel(a), axis or 0
    axis = normalize_axis_index(axis, a.ndim)
    indices = positions(indices, a.shape[axis], mode)
    taken = getitem(a, along(axis, indices))
    return np.copy(taken, order="C") if taken.ndim and not indices.ndim else taken


def index_along_axis(shape: tuple[int, ...], indices: Any, axis: int) -> tuple[Any, ...]:
    """The index that pairs `indices` on one axis with every position on the others."""
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != len(shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    axis = normalize_axis_index(axis, len(shape))
    return tuple(
        indices if i == axis else np.arange(size).reshape(-1, *[1] * (len(shape) - i - 1))
        for i, size in enumerate(shape)
    )


@builtin.composite(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr = as_array(arr)
    if axis is None:
        arr, axis = np.ravel(arr), 0
    return getitem(arr, index_along_axis(arr.shape, as_array(indices), axis))


@builtin.composite(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None, out: None = None) -> Any:
    condition = as_array(condition)
    if condition.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return _take(a, np.nonzero(condition)[0], axis)


@builtin.composite(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return _compress(np.ravel(as_array(condition)), arr)


@builtin.composite(np.apply_along_axis)
def _apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    axis = normalize_axis_index(axis, arr.ndim)
    lines = np.moveaxis(arr, axis, -1)
    outer = lines.shape[:-1]
    if 0 in outer:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    results: list[Any] = []
    for index in np.ndindex(outer):
        result = as_array(func1d(lines[(*index, ...)], *args, **kwargs))
        # The first result sets the dtype and shape. Each is copied, as `func1d` may reuse a buffer.
        first = results[0] if results else result
        result = result.astype(dtype_of(first))
        same = result.shape == first.shape
        results.append(result if same else np.broadcast_to(result, first.shape))
    inner = results[0].shape
    whole = np.reshape(np.stack(results), outer + inner)
    return np.moveaxis(whole, range(len(outer), whole.ndim), range(axis, axis + len(inner)))


@builtin.composite(np.apply_over_axes)
def _apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    a = as_array(a)
    for axis in np.ravel(map_leaves(decide, axes)).tolist():
        axis = axis + a.ndim if axis < 0 else axis
        result = func(a, axis)
        result = result if result.ndim == a.ndim else np.expand_dims(result, axis)
        if result.ndim != a.ndim:
            raise ValueError("function is not returning an array of the correct shape")
        a = result
    return a


builtin.constant(np.ravel_multi_index, np.argwhere, np.flatnonzero)


@builtin.composite(np.ix_)
def _ix(*args: Any) -> Any:
    lines = []
    for axis, arg in enumerate(args):
        line = as_array(arg)
        if line.ndim != 1:
            raise ValueError("Cross index must be 1 dimensional")
        if line.dtype.kind == "b":
            (line,) = np.nonzero(line)
        elif not line.size and not isinstance(arg, np.ndarray):
            line = line.astype(np.intp)
        lines.append(np.reshape(line, [line.size if i == axis else 1 for i in range(len(args))]))
    return tuple(lines)


def _from_the_shape(function: Any) -> None:
    @builtin.composite(function, constant=True)
    def form(arr: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(decide, (args, kwargs))
        return function(concrete(arr), *args, **kwargs)


for _function in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    _from_the_shape(_function)
