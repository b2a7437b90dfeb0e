"""Joining arrays and cutting them apart, in terms of concatenation and slices."""

import itertools
import operator
from typing import Any

import numpy as np

from gradrules.arrays.views import getitem
from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import decide
from gradrules.core.operands import as_array
from gradrules.rules.numpy.common import along, flat_or_along, shape_only, with_leading_axes


@builtin.composite(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    arrays = [with_leading_axes(as_array(a), 1) for a in tup]
    return np.concatenate(arrays, 0 if arrays[0].ndim == 1 else 1, dtype=dtype, casting=casting)


@builtin.composite(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    arrays = [with_leading_axes(as_array(a), 2) for a in tup]
    return np.concatenate(arrays, 0, dtype=dtype, casting=casting)


@builtin.composite(np.dstack)
def _dstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_3d(as_array(a)) for a in tup], 2)


@builtin.composite(np.column_stack)
def _column_stack(tup: Any) -> Any:
    arrays = [as_array(a) for a in tup]
    return np.concatenate([a if a.ndim > 1 else np.reshape(a, (a.size, 1)) for a in arrays], 1)


@builtin.composite(np.block)
def _block(arrays: Any) -> Any:
    def converted(item: Any, convert: Any) -> Any:
        if isinstance(item, list):
            return [converted(part, convert) for part in item]
        return item if isinstance(item, tuple) else convert(item)

    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def joined(item: Any) -> Any:
        if not isinstance(item, list):
            return with_leading_axes(item, ndim)
        return np.concatenate([joined(part) for part in item], -depth(item))

    arrays = converted(arrays, as_array)
    ndim = np.block(converted(arrays, lambda a: shape_only(a.shape))).ndim
    return joined(arrays) if isinstance(arrays, list) else np.copy(arrays, order="C")


@builtin.composite(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate((as_array(arr), as_array(values)), axis)


@builtin.composite(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    arr, axis = flat_or_along(arr, axis)
    size, obj = arr.shape[axis], map_leaves(decide, obj)
    values = with_leading_axes(as_array(values).astype(arr.dtype, copy=False), arr.ndim)
    is_old = np.insert(np.ones(size, bool), obj, False)
    count = len(is_old) - size
    single = count == 1
    if single:  # one position takes any number of values
        if not isinstance(obj, slice) and np.ndim(obj) == 0:
            values = np.moveaxis(values, 0, axis)
        count = values.shape[axis]
    shape = (*arr.shape[:axis], count, *arr.shape[axis + 1 :])
    if (extra := values.ndim - arr.ndim) > 0:
        values = np.squeeze(values, tuple(range(extra)))
    values = np.broadcast_to(values, shape)
    if single:
        before, after = np.split(arr, [int(np.argmin(is_old))], axis)
        return np.concatenate((before, values, after), axis)
    sources = np.insert(np.arange(size), obj, np.arange(size, size + count))
    return getitem(np.concatenate((arr, values), axis), along(axis, sources))


@builtin.composite(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    arr, axis = flat_or_along(arr, axis)
    size = arr.shape[axis]
    if type(obj) is int and -size <= obj < size:
        parts = slice(obj % size), slice(obj % size + 1, None)
        return np.concatenate([arr[along(axis, part)] for part in parts], axis)
    return getitem(arr, along(axis, np.delete(np.arange(size), map_leaves(decide, obj))))


@builtin.composite(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    ary, cuts = as_array(ary), map_leaves(decide, indices_or_sections)
    size = ary.shape[axis]
    if np.ndim(cuts):
        ends: Any = [0, *map(operator.index, cuts), size]
    elif (count := int(cuts)) <= 0:
        raise ValueError("number sections must be larger than 0.")
    else:
        ends = [i * (size // count) + min(i, size % count) for i in range(count + 1)]
    return [ary[along(axis % ary.ndim, slice(*part))] for part in itertools.pairwise(ends)]


@builtin.composite(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    ary, cuts = as_array(ary), map_leaves(decide, indices_or_sections)
    if not np.ndim(cuts) and ary.shape[axis] % cuts:
        raise ValueError("array split does not result in an equal division")
    return _array_split(ary, cuts, axis)


def _split_along(function: Any, ndim: int, axis: int) -> None:
    @builtin.composite(function)
    def form(ary: Any, indices_or_sections: Any) -> Any:
        ary = as_array(ary)
        if ary.ndim < ndim:
            raise ValueError(
                f"{function.__name__} only works on arrays of {ndim} or more dimensions"
            )
        return _split(ary, indices_or_sections, min(axis, ary.ndim - 1))


_split_along(np.hsplit, ndim=1, axis=1)
_split_along(np.vsplit, ndim=2, axis=0)
_split_along(np.dsplit, ndim=3, axis=2)


@builtin.composite(getattr(np, "unstack", None))
def _unstack(x: Any, /, *, axis: int = 0) -> Any:
    if not x.ndim:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(x if axis == 0 else np.moveaxis(x, axis, 0))
