"""Showing a pullback its arrays as they were when its rule returned.

Foreign code reuses its buffers, so a later call can overwrite an array that an earlier pullback
still refers to. The arrays that a pullback names are remembered, and put back while it runs.
"""

import functools
import types
from typing import Any

import numpy as np

from gradrules.snapshots import identical, snapshot

_MAX_DEPTH = 3
_MAX_ITEMS = 64
_IGNORED = {float, int, str, bool, np.float64, type(None), type, types.ModuleType, np.ufunc}


class Watch:
    __slots__ = ("_arrays", "_seen")

    def __init__(self, pullback: Any, safe: list[Any]) -> None:
        self._arrays: list[tuple[Any, Any]] = []
        self._seen = set(map(id, safe))
        self._visit(pullback, (), 0)
        self._seen.clear()

    def _visit(self, value: Any, names: tuple[str, ...], depth: int) -> None:
        kind = type(value)
        if kind in _IGNORED or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if kind is np.ndarray:
            if value.flags.writeable and not value.dtype.hasobject:
                self._arrays.append((value, snapshot(value)))
        elif depth < _MAX_DEPTH:
            if kind is types.FunctionType or kind is types.MethodType:
                names = _names_in(getattr(value, "__code__", None))
            for part in _parts(value, names, depth):
                self._visit(part, names, depth + 1)

    def rewind(self) -> list[tuple[Any, Any]]:
        """Put the old contents back. Returns the present ones, for `restore`."""
        present = []
        for array, old in self._arrays:
            if array.shape == old.shape and array.flags.writeable and not identical(array, old):
                present.append((array, array.copy()))
                array[...] = old
        return present

    @staticmethod
    def restore(present: list[tuple[Any, Any]]) -> None:
        for array, contents in reversed(present):
            array[...] = contents


def _parts(value: Any, names: tuple[str, ...], depth: int) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        parts = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            try:
                parts.append(cell.cell_contents)
            except ValueError:  # a variable that was never assigned
                continue
        if depth < 2:
            parts += [value.__globals__[name] for name in names if name in value.__globals__]
        return parts
    if kind is types.MethodType:
        return [value.__self__, value.__func__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MAX_ITEMS else []
    attributes = getattr(value, "__dict__", None)
    if type(attributes) is not dict:
        return []
    if depth == 0:  # the pullback is a callable object
        return list(attributes.values())
    return [attributes[name] for name in names if name in attributes]


@functools.lru_cache(maxsize=1024)
def _names_in(code: Any) -> tuple[str, ...]:
    """The globals and attributes that a function and its thunks mention."""
    if code is None:
        return ()
    inner = [_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return tuple({*code.co_names}.union(*inner))
