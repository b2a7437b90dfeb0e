"""Showing a pullback what it reads as it was when its rule returned.

Foreign code reuses its buffers, so a later call can overwrite an array, or rebind a name, that an
earlier pullback still refers to. Arrays are put back in their own memory, where C may point.
"""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_
from types import CellType
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from gradrules.core.reachable import ATOMS, MISSING, Reachable, instance_dict, load, store
from gradrules.core.rebinding import Rebinding, Setting, Usage, present_values
from gradrules.core.snapshots import SMALL_BYTES, identical, snapshot
from gradrules.core.values import Function, Plain, is_placeholder

R = TypeVar("R")
_FLAGS = (bool, str, type(None))  # switches, which a caller may set for the reverse pass


class _Collection:
    """The contents of many small arrays, such as a data set, read without a loop in Python."""

    __slots__ = ("__weakref__", "_arrays", "_contents")
    _latest: ClassVar[WeakValueDictionary[int, _Collection]] = WeakValueDictionary()

    def __init__(self, arrays: list[Plain], contents: list[bytes]) -> None:
        self._arrays, self._contents = arrays, contents

    @classmethod
    def of(cls, arrays: list[Plain]) -> _Collection | None:
        """Calls that find the same contents share them."""
        if max(map(attrgetter("nbytes"), arrays)) > SMALL_BYTES:
            return None
        contents = list(map(np.ndarray.tobytes, arrays))
        known = cls._latest.get(id(arrays[0]))
        if known and known._contents == contents and all(map(is_, known._arrays, arrays)):
            return known
        if any(array.dtype.hasobject or not array.flags.writeable for array in arrays):
            return None
        new = cls._latest[id(arrays[0])] = cls(arrays, contents)
        return new

    def changed(self) -> list[tuple[Plain, Plain]]:
        if list(map(np.ndarray.tobytes, self._arrays)) == self._contents:
            return []
        return [
            (array, np.frombuffer(old, array.dtype).reshape(array.shape))
            for array, old in zip(self._arrays, self._contents, strict=True)
            if len(old) == array.nbytes
        ]


class Watch:
    __slots__ = ("_again", "_arrays", "_collections", "_libraries", "_reachable", "function")

    def __init__(
        self, function: Function, arguments: Sequence[object], again: bool = False
    ) -> None:
        """`again` is for a function that runs a second time: from the same state, leaving none."""
        self.function, self._again = function, again
        unchanging, roots = [], []
        for leaf in arguments:
            if type(leaf) is np.ndarray:  # a snapshot, or the tape's own
                unchanging.append(leaf)
            elif type(leaf) not in ATOMS:  # a ready-made rule reads it in code that is not walked
                roots += [v for v in (instance_dict(leaf) or {}).values() if type(v) is np.ndarray]
        self._reachable = Reachable(function, *roots, known=unchanging, watching=True)
        # Their attributes depend on each other, as a sparse matrix's flags do on its indices.
        self._libraries = [(place, dict(place)) for place in self._reachable.unread]
        self._arrays: list[tuple[Plain, Plain]] = []
        self._collections: list[_Collection] = []
        arrays = self._reachable.arrays
        for items in self._reachable.collections:
            if (collection := _Collection.of(items)) is not None:
                self._collections.append(collection)
            else:
                arrays = arrays + Reachable(*items).arrays
        for array in arrays:
            if array.flags.writeable and not array.dtype.hasobject:
                memory = np.asarray(array)
                self._arrays.append((memory, snapshot(memory)))

    def show(self, action: Callable[[Function, Any], R], argument: object) -> R:
        """`action(function, argument)`, with the function as it was."""
        if not self._again:
            return self._show(action, argument)
        assigned = present_values(self._reachable)
        items = list(self._replaced_items())
        try:
            for container, key, old, _ in items:
                container[key] = old
            return self._show(action, argument)
        finally:
            for container, key, _, present in items:
                container[key] = present
            for setting in assigned:
                store(*setting)

    @property
    def reaches_placeholder(self) -> bool:
        """Whether `overdub` has filled one of the arrays, whose past is then not in its memory."""
        return any(is_placeholder(array) for array in self._reachable.arrays)

    def _replaced_items(self) -> Iterator[tuple[Any, object, object, object]]:
        for holder, place, key, old in self._reachable.references:
            kind = type(holder) if place is None else object
            is_list = issubclass(kind, (list, deque)) and key < len(holder)
            if (is_list or (issubclass(kind, dict) and key in holder)) and holder[key] is not old:
                yield holder, key, old, holder[key]

    def _show(self, action: Callable[[Function, Any], R], argument: object) -> R:
        rebound = []
        for _, place, key, old in self._reachable.references:
            if place is not None and (now := load(place, key)) is not old and now is not MISSING:
                rebound.append(Setting(place, key, old))
        overwritten = [
            (array, old, array.copy())
            for array, old in chain(self._arrays, *[c.changed() for c in self._collections])
            if not identical(array, old)
            and (array.shape, array.dtype, array.flags.writeable) == (old.shape, old.dtype, True)
        ]
        if not rebound and not overwritten:
            return action(self.function, argument)
        usage = Usage(self._reachable)
        rebound = [setting for setting in rebound if self._is_restored(setting, usage)]
        libraries = [(place, old, dict(place)) for place, old in self._libraries]
        try:
            for array, old, _ in overwritten:
                array[...] = old
            for place, attributes, _ in libraries:
                _refill(place, attributes)
            with Rebinding(self.function, self._reachable, usage, rebound, self._again) as function:
                return action(function, argument)
        finally:
            for place, _, attributes in libraries:
                _refill(place, attributes)
            # What a pullback or another thread has written since stays.
            untouched = [self._again or _same_elements(a, old) for a, old, _ in overwritten]
            for (array, _, present), where in zip(overwritten, untouched, strict=True):
                np.copyto(array, present, where=where)

    def _is_restored(self, setting: Setting, usage: Usage) -> bool:
        if any(setting.place is place for place, _ in self._libraries):
            return False  # it is restored whole
        if self._again and type(setting.place) is CellType:
            return True
        old = setting.value
        is_output = issubclass(type(old), io.IOBase) or (type(old) in (list, dict) and not old)
        return type(old) not in _FLAGS and not is_output and not usage.owns(setting)


def _refill(place: dict[str, Any], attributes: dict[str, Any]) -> None:
    place.update(attributes)
    for name in place.keys() - attributes.keys():
        del place[name]


def _same_elements(a: Plain, b: Plain) -> Plain:
    """By their bits, so that NaN equals NaN."""
    raw = np.dtype((np.void, a.itemsize))
    return np.asarray(a.view(raw) == b.view(raw))
