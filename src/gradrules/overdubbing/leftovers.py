"""Leaving plain values wherever rewritten code stored tracked ones, once their trace has ended."""

from __future__ import annotations

import functools
import sys
from collections import deque
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from gradrules.arrays.views import was_written
from gradrules.core.levels import Box, Trace, live_traces, this_thread
from gradrules.core.reachable import ATOMS, instance_dict, load, slots_of, store
from gradrules.overdubbing.syntax import in_runtime

_FIRST_PRUNING = 256
_stores: dict[Trace, _Stores] = {}


def _still_held(values: dict[int, Any]) -> dict[int, Any]:
    """Those that something besides this dict refers to."""
    values[0] = object()  # its count is that of a value which only the dict holds
    counts = {key: sys.getrefcount(value) for key, value in list(values.items())}
    return {key: values[key] for key, count in counts.items() if count > counts[0]}


class _Stores:
    """The places that were stored to during a trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.limit = trace, _FIRST_PRUNING
        self.holders: dict[int, object] = {}
        self.variables: dict[tuple[int, str], tuple[object, str]] = {}
        self._done: dict[int, tuple[object, object]] = {}
        trace.at_end.append(self._release)

    def _release(self) -> None:
        _stores.pop(self.trace, None)
        waiting = list(_still_held(self.holders).values())
        for place, key in self.variables.values():
            if (new := self._plain(old := load(place, key), waiting)) is not old:
                store(place, key, new)
        while waiting:
            self._release_in(waiting.pop(), waiting)
        self._done.clear()

    def _release_in(self, holder: Any, waiting: list[object]) -> None:
        kind = type(holder)
        base: Any = next((b for b in (dict, list, deque) if issubclass(kind, b)), None)
        if base is not None:
            values = list(dict.values(holder) if base is dict else base.__iter__(holder))
            if not ATOMS.issuperset(map(type, values)):
                keys = list(dict.keys(holder)) if base is dict else range(len(values))
                for key, old in zip(keys, values, strict=False):
                    if (new := self._plain(old, waiting)) is not old:
                        base.__setitem__(holder, key, new)
        elif kind is np.ndarray:
            for index, old in np.ndenumerate(holder):
                holder[index] = self._plain(old, waiting)
        else:
            names = vars(holder) if issubclass(kind, type) else slots_of(holder)
            for name in list(names):
                if (new := self._plain(old := load(holder, name), waiting)) is not old:
                    store(holder, name, new)
            waiting += filter(None, [instance_dict(holder)])

    def _plain(self, value: Any, waiting: list[object]) -> object:
        """What to store in a value's place. One that can be changed is put off instead."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self._done:
            return self._done[id(value)][1]
        new = value
        self._done[id(value)] = value, value  # it may lead back to itself
        if issubclass(kind, Box):
            new = self._opened(value) if value._trace is self.trace else value
        elif issubclass(kind, tuple):
            parts = [self._plain(part, waiting) for part in tuple.__iter__(value)]
            if any(a is not b for a, b in zip(parts, tuple.__iter__(value), strict=True)):
                new = tuple.__new__(kind, parts)
        elif kind is FunctionType:  # a closure that was kept
            for cell in value.__closure__ or ():
                if issubclass(type(old := load(cell, "")), Box):
                    store(cell, "", self._plain(old, waiting))
            if (defaults := self._plain(value.__defaults__, waiting)) is not value.__defaults__:
                value.__defaults__ = defaults
            self._plain(value.__kwdefaults__, waiting)
        elif kind is functools.partial:
            args = self._plain(value.args, waiting)
            value.__setstate__((value.func, args, value.keywords, value.__dict__))
            self._plain((value.func, value.keywords), waiting)
        elif issubclass(kind, (dict, list, deque)) or _is_filled_unseen(value):
            waiting.append(value)
        self._done[id(value)] = value, new
        return new

    def _opened(self, box: Any) -> object:
        value = box._value
        # A tape may share it, and its sweep undoes the writes.
        is_shared = type(value) is np.ndarray or (self.trace.differentiates and was_written(box))
        return value.copy("K") if is_shared else value


def _is_filled_unseen(value: Any) -> bool:
    """Whether code that is not rewritten stores to its attributes or elements."""
    kind = type(value)
    if kind is np.ndarray:
        return bool(value.dtype.kind == "O" and value.flags.writeable)
    is_generated = any("__dataclass_fields__" in vars(base) for base in kind.__mro__)
    return kind is SimpleNamespace or is_generated or hasattr(kind, "__attrs_attrs__")


def _current() -> list[_Stores]:
    traces = this_thread.traces or tuple(live_traces)  # a worker has none of its own
    return [_stores.get(t) or _stores.setdefault(t, _Stores(t)) for t in traces]


def storing_in(holder: object) -> None:
    """Hear that a container's items are about to be set."""
    for trace in this_thread.traces or tuple(live_traces):
        stores = _stores.get(trace) or _stores.setdefault(trace, _Stores(trace))
        stores.holders[id(holder)] = holder
        if len(stores.holders) > stores.limit:
            stores.holders = _still_held(stores.holders)
            stores.limit = 2 * len(stores.holders) + _FIRST_PRUNING


def storing_on(owner: object) -> None:
    """The same for attributes. Keeping just their dict lets the object die when it would."""
    attributes = instance_dict(owner)
    storing_in(owner if attributes is None or slots_of(owner) else attributes)


@in_runtime
def assigning_globals(scope: dict[str, Any], *names: str) -> None:
    for stores in _current():
        stores.variables.update({(id(scope), name): (scope, name) for name in names})


@in_runtime
def assigning_cells(closure: FunctionType) -> None:
    for stores in _current():
        stores.variables.update({(id(cell), ""): (cell, "") for cell in closure.__closure__ or ()})
