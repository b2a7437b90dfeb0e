"""Calling a primitive with nothing to track.

Only the arrays that compiled code would misread or refuse are copied, and the caller cannot tell.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradrules.arrays.loans import holds_misread, is_misread, overlaps, was_overwritten
from gradrules.core.containers import flatten_data
from gradrules.core.rebuilt import RebuiltArguments
from gradrules.core.values import Function, Plain
from gradrules.errors import ArgumentError, name_of


def call_with_tidy_arrays(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = [*args, *kwargs.values()]
    copies: dict[int, tuple[Plain, Plain]] = {}
    leaves: list[object] = []

    def copied(array: Plain) -> Plain:
        if id(array) not in copies:
            copies[id(array)] = array, array.copy("A")
        return copies[id(array)][1]

    def tidy(value: Any) -> object:
        if type(value) is np.ndarray or not holds_misread(value):
            leaves.append(value)
            is_refused = type(value) is np.ndarray and not value.flags.writeable
            return copied(value) if is_refused or is_misread(value) else value
        inside, structure = flatten_data(value, opens=holds_misread)
        leaves.extend(inside)
        return structure.build(copied(leaf) if is_misread(leaf) else leaf for leaf in inside)

    values = list(map(tidy, given))
    if not copies:
        return function(*args, **kwargs)
    rebuilt = RebuiltArguments(given, values)
    result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    rebuilt.pass_back(name_of(function))
    for original, copy in copies.values():
        if was_overwritten(copy, original):
            others = [leaf for leaf in leaves if leaf is not original]
            if not original.flags.writeable or overlaps(original, others):
                raise ArgumentError(
                    f"{name_of(function)} wrote to an array that is read-only, or that has gaps "
                    "and shares its memory with another argument. Pass it a copy."
                )
            original[...] = copy

    def callers(part: object) -> object:
        for original, copy in copies.values():
            if type(part) is np.ndarray and part is not copy and part.base is copy:
                return _same_view(part, copy, original)
        return rebuilt.original(part)

    return tuple(map(callers, result)) if type(result) is tuple else callers(result)


def _same_view(view: Plain, copy: Plain, original: Plain) -> Plain:
    """The elements of `original` that a view shows of its copy: in a view, where one can be."""
    if view.dtype != copy.dtype or not view.size:
        return view
    step = copy.itemsize
    addresses = np.empty_like(copy, np.intp, subok=False)
    grids: Sequence[Plain] = np.indices(copy.shape, sparse=True)
    addresses[...] = sum(grid * n for grid, n in zip(grids, original.strides, strict=True))
    start = (view.ctypes.data - copy.ctypes.data) // step
    strides = [n // step * addresses.itemsize for n in view.strides]
    wanted = as_strided(addresses.ravel("K")[start:], view.shape, strides)
    differences = [np.diff(wanted, axis=axis) for axis in range(view.ndim)]
    if any(np.any(each != each.flat[0]) for each in differences if each.size):
        return view
    first = np.unravel_index(start, copy.shape, "F" if copy.flags.fnc else "C")
    from_first: Any = (*[slice(i, None) for i in first], ...)
    corner = original[from_first]
    strides = [each.flat[0] if each.size else step for each in differences]
    return as_strided(corner, view.shape, strides)
