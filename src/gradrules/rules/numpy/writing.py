"""NumPy's functions that write in place, each as one indexed write."""

import math
from typing import Any

import numpy as np

from gradrules.arrays.protocols import into_plain
from gradrules.arrays.views import write
from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, decide, is_object_array, is_tracked
from gradrules.core.operands import as_array, as_operand
from gradrules.rules.numpy.indexing import index_along_axis, positions


def _for_plain(target: Any, values: Any) -> Any:
    """Values in the form in which NumPy may write them into an array that is not boxed."""
    if not isinstance(target, np.ndarray):
        raise TypeError(f"the array to write to must be an ndarray, not {type(target).__name__}")
    if is_object_array(target):
        return np.asarray(values, dtype=object)
    if target.dtype.kind not in "biu" and is_tracked(as_operand(values)):
        raise into_plain()
    return _decided(values)


def _decided(value: Any) -> Any:
    return map_leaves(decide, value)


def _is_boxed_array(target: Any) -> bool:
    return isinstance(target, Box) and isinstance(concrete(target), np.ndarray)


def _cast(values: Any, target: Any) -> Any:
    return as_array(values).astype(target.dtype, copy=False)


def _mask(mask: Any, target: Any) -> Any:
    mask = as_array(mask)
    if mask.size != target.size:
        raise ValueError("mask and data must be the same size")
    return np.reshape(mask if mask.dtype.kind == "b" else mask != 0, target.shape)


def _write_flat(target: Any, indices: Any, values: Any) -> None:
    """`target.flat[indices] = values`, which repeats the values if they are too few."""
    if not values.size or not indices.size:
        return
    values = np.reshape(values, ()) if values.size == 1 else np.resize(values, indices.shape)
    target = target if target.ndim else np.reshape(target, 1)
    if not target.size:
        raise IndexError("cannot replace elements of an empty array")
    index = []
    for size in target.shape[:0:-1]:
        index.append(indices % size)
        indices = indices // size
    write(target, (indices, *index[::-1]), values)  # the first axis checks the bounds


@builtin.composite(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not _is_boxed_array(dst):
        return np.copyto(dst, _for_plain(concrete(dst), src), casting, _decided(where))
    src = as_operand(src)
    sample = np.empty(0, src.dtype) if hasattr(src, "shape") else src
    np.copyto(np.empty(0, dst.dtype), sample, casting)
    src = _cast(src, dst)
    if where is not True:
        mask = as_array(where)
        if mask.dtype.kind != "b" and isinstance(where, np.ndarray):
            raise TypeError(f"where= must be boolean, not {mask.dtype}")
        src = np.where(np.broadcast_to(mask, dst.shape), src, dst)
    return write(dst, ..., src)


@builtin.composite(np.put)
def _put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    if not _is_boxed_array(a):
        return np.put(a, _decided(ind), _for_plain(concrete(a), v), mode)
    return _write_flat(a, np.ravel(positions(ind, a.size, mode)), _cast(v, a))


@builtin.composite(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if not _is_boxed_array(arr):
        return np.put_along_axis(arr, _decided(indices), _for_plain(concrete(arr), values), axis)
    indices, values = as_array(indices), _cast(values, arr)
    if axis is not None:
        return write(arr, index_along_axis(arr.shape, indices, axis), values)
    index_along_axis((arr.size,), indices, 0)
    return _write_flat(arr, indices, np.broadcast_to(values, indices.shape))


def _cast_safely(values: Any, target: Any) -> Any:
    if isinstance(values, np.ndarray) and not np.can_cast(values.dtype, target.dtype):
        raise TypeError(f"Cannot cast array data from {values.dtype!r} to {target.dtype!r} safely")
    return _cast(values, target)


@builtin.composite(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    if not _is_boxed_array(a):
        return np.putmask(a, _decided(mask), _for_plain(concrete(a), values))
    mask, values = _mask(mask, a), _cast_safely(values, a)
    if values.size:
        write(a, ..., np.where(mask, np.resize(values, a.shape) if values.ndim else values, a))
    return None


@builtin.composite(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    if not _is_boxed_array(arr):
        return np.place(arr, _decided(mask), _for_plain(concrete(arr), vals))
    (indices,), vals = np.nonzero(np.ravel(_mask(mask, arr))), _cast_safely(vals, arr)
    if indices.size and not vals.size:
        raise ValueError("Cannot insert from an empty array!")
    return _write_flat(arr, indices, vals)


@builtin.composite(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2:
        raise ValueError("array must be at least 2-d")
    if a.ndim > 2 and len(set(a.shape)) > 1:
        raise ValueError("All dimensions of input must be of equal length")
    step = sum(math.prod(a.shape[axis + 1 :]) for axis in range(a.ndim))
    end = a.size if wrap or a.ndim > 2 else min(a.size, a.shape[1] ** 2)
    _write_flat(a, np.arange(0, end, step), _cast(val, a))
