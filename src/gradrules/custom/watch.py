"""Showing a pullback what it reads as it was when its rule returned.

Foreign code reuses its buffers, so a later call can overwrite an array, or rebind a name, that an
earlier pullback still refers to. Arrays are put back in their own memory, where C may point.
"""

from collections.abc import Callable, Sequence
from types import CellType
from typing import Any, TypeVar

import numpy as np

from gradrules.core.reachable import ATOMS, MISSING, Reachable, instance_dict, load
from gradrules.core.rebinding import Rebinding, Setting, Usage
from gradrules.core.snapshots import identical, snapshot
from gradrules.core.values import Function, Plain

R = TypeVar("R")
_FLAGS = (bool, str, type(None))  # switches, which a caller may set for the reverse pass


class Watch:
    __slots__ = ("_arrays", "_every_cell", "_reachable", "function")

    def __init__(
        self, function: Function, arguments: Sequence[object], every_cell: bool = False
    ) -> None:
        """`every_cell` is for a function that runs again, and so must start from the same state."""
        self.function, self._every_cell = function, every_cell
        unchanging, roots = [], []
        for leaf in arguments:
            if type(leaf) is np.ndarray:  # a snapshot, or the tape's own
                unchanging.append(leaf)
            elif type(leaf) not in ATOMS:  # a ready-made rule reads it in code that is not walked
                roots += [v for v in (instance_dict(leaf) or {}).values() if type(v) is np.ndarray]
        self._reachable = Reachable(function, *roots, known=unchanging, skip_logs=True)
        self._arrays: list[tuple[Plain, Plain]] = []
        for array in self._reachable.arrays:
            if array.flags.writeable and not array.dtype.hasobject:
                memory = np.asarray(array)
                self._arrays.append((memory, snapshot(memory)))

    def show(self, action: Callable[[Function, Any], R], argument: object) -> R:
        """`action(function, argument)`, with the function as it was."""
        rebound = []
        for _, place, key, old in self._reachable.references:
            if place is not None and (now := load(place, key)) is not old and now is not MISSING:
                rebound.append(Setting(place, key, old))
        overwritten = [
            (array, old, array.copy())
            for array, old in self._arrays
            if array.shape == old.shape and array.flags.writeable and not identical(array, old)
        ]
        if not rebound and not overwritten:
            return action(self.function, argument)
        usage = Usage(self._reachable)
        rebound = [setting for setting in rebound if self._is_restored(setting, usage)]
        try:
            for array, old, _ in overwritten:
                array[...] = old
            with Rebinding(self.function, self._reachable, usage, rebound) as function:
                return action(function, argument)
        finally:
            # What has been written since, here or in another thread, stays.
            untouched = [_same_elements(array, old) for array, old, _ in overwritten]
            for (array, _, present), where in zip(overwritten, untouched, strict=True):
                np.copyto(array, present, where=where)

    def _is_restored(self, setting: Setting, usage: Usage) -> bool:
        if self._every_cell and type(setting.place) is CellType:
            return True
        return type(setting.value) not in _FLAGS and not usage.updates(setting)


def _same_elements(a: Plain, b: Plain) -> Plain:
    """By their bits, so that NaN equals NaN."""
    raw = np.dtype((np.void, a.itemsize))
    return np.asarray(a.view(raw) == b.view(raw))
