"""The earlier items of a list, dict, deque, set or object array, to show to a pullback.

A pullback may itself write there, as to a counter, a log or a cache. Those writes are noted, and
are not undone for the pullbacks that run after it.
"""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from operator import is_
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from gradrules.core.levels import Trace
from gradrules.core.reachable import MISSING, MUTABLE, Mutable

Items = dict[Any, object]  # by key, or by position; a set's members are keys


class _Shared:
    """What all the records of one container know."""

    __slots__ = ("__weakref__", "threads")
    known: ClassVar[WeakValueDictionary[int, _Shared]] = WeakValueDictionary()

    def __init__(self) -> None:
        # For each thread whose rules reach it: by key, the item before and after its pullbacks.
        self.threads: dict[int, dict[object, tuple[object, object]]] = {}

    @property
    def written(self) -> dict[object, tuple[object, object]]:
        """Of this thread alone, since what it notes may be another's forward pass."""
        return self.threads.setdefault(threading.get_ident(), {})


class Contents:
    """What a container held at one time. Calls that find the same items share the record."""

    __slots__ = ("__weakref__", "_flat", "_level", "container", "final", "shared")
    _latest: ClassVar[WeakValueDictionary[int, Contents]] = WeakValueDictionary()

    def __init__(self, container: Mutable) -> None:
        self.container, self._flat = container, _flat(container)
        self.shared = _Shared.known.setdefault(id(container), _Shared())
        self.final: list[object] | None = None  # the contents at the end of the forward pass
        self._level = 0  # of the trace that will note those

    @classmethod
    def of(cls, container: Mutable) -> Contents:
        record = cls._latest.get(id(container))
        if record is None or record.has_changed():
            record = cls._latest[id(container)] = cls(container)
        record.shared.threads.setdefault(threading.get_ident(), {})
        return record

    def has_changed(self) -> bool:
        now = _flat(self.container)
        return len(now) != len(self._flat) or not all(map(is_, now, self._flat))

    def items(self, final: bool = False) -> Items:
        flat, base = (self.final or []) if final else self._flat, _base(self.container)
        if base in (list, deque, np.ndarray):
            return dict(enumerate(flat))
        if base is set:
            return dict.fromkeys(flat)
        half = len(flat) // 2
        return dict(zip(flat[:half], flat[half:], strict=True))

    def note_at_end(self, trace: Trace) -> None:
        if self._level != trace.level:
            self._level = trace.level
            trace.at_end.append(self._note_final)

    def _note_final(self) -> None:
        self.final = Contents.of(self.container)._flat

    @property
    def is_shared_by_threads(self) -> bool:
        """Whether a rule has reached the container in another thread that still runs."""
        others = set(self.shared.threads) - {threading.get_ident()}
        return any(thread.ident in others for thread in threading.enumerate())

    def put_back(self) -> None:
        if self.has_changed() and not self.is_shared_by_threads:
            _fill(self.container, self.items())

    def note_writes(self) -> None:
        """Put down to a pullback all that has changed since this record."""
        if self.has_changed():
            written = self.shared.written
            for key, old, new in differences(self.items(), Contents(self.container).items()):
                before, after = written.get(key, (old, old))
                written[key] = (before if after is old else old), new


class Showing:
    """A container with its earlier items, for one call of a pullback.

    The changes under the keys in `switches` are shown, and new items unless it `hides` them.
    """

    def __init__(self, past: Contents, switches: Container[object], hides: bool) -> None:
        self.container = self.target = past.container
        self.present, self.shown = Contents(past.container).items(), past.items()
        for key, old, new in list(differences(self.shown, self.present)):
            before, after = past.shared.written.get(key, (new, old))
            if (
                (before is old and after is new)
                or key in switches
                or (old is MISSING and not hides)
            ):
                _assign(self.shown, key, new)
        earlier = [old for _, old, _ in differences(self.shown, self.present)]
        self.differs, self.replaces = bool(earlier), any(old is not MISSING for old in earlier)

    def begin(self, target: Mutable) -> None:
        """`target` is the container, or a copy that the pullback will use in its place."""
        self.target = target
        _fill(target, self.shown)

    def end(self, keep_writes: bool) -> None:
        """Give the container its present items again, and perhaps what the pullback wrote."""
        now = Contents(self.target).items()
        is_copy = self.target is not self.container
        if is_copy and type(self.container) is dict:
            items = self.container  # only what was written, as another thread may be using it
        else:
            items = Contents(self.container).items() if is_copy else dict(self.present)
        if _base(self.target) in (list, deque):  # hidden items have left gaps in the positions
            positions = itertools.chain(self.shown, itertools.count(len(items)))
            now = dict(zip(positions, now.values(), strict=False))
        writes = list(differences(self.shown, now)) if keep_writes else []
        for key, old, new in writes:
            if type(old) is type(new) is int and type(count := items.get(key)) is int:
                new = count + new - old  # a counter goes on from its present value
            _assign(items, key, new)
        if items is not self.container and (writes or not is_copy):
            _fill(self.container, items)


def differences(old: Items, new: Items) -> Iterator[tuple[object, object, object]]:
    for key in old | new:
        if (before := old.get(key, MISSING)) is not (after := new.get(key, MISSING)):
            yield key, before, after


def _assign(items: Items, key: object, value: object) -> None:
    if value is MISSING:
        items.pop(key, None)
    else:
        items[key] = value


def _base(container: Mutable) -> Any:
    """The built-in class, whose methods run none of the user's code."""
    kind = type(container)
    if kind in MUTABLE:
        return kind
    return next(base for base in (OrderedDict, np.ndarray, *MUTABLE) if base in kind.__mro__)


def _flat(container: Any) -> list[object]:
    """A dict's keys, and the items. Copied in one step, since another thread may add some."""
    kind = type(container)
    if kind is dict:
        copy = container.copy()
        return [*copy, *copy.values()]
    if kind is list:
        return [*container]
    base = _base(container)
    if base in (dict, OrderedDict):
        return _flat(dict(base.items(container)))
    return list(np.asarray(container).flat if base is np.ndarray else base.__iter__(container))


def _fill(container: Mutable, items: Items) -> None:
    base = _base(container)
    if base in (list, deque):
        base.clear(container)
        base.extend(container, items.values())
    elif isinstance(container, np.ndarray):
        for position, item in items.items():
            np.asarray(container)[np.unravel_index(position, container.shape)] = item
    elif isinstance(container, set):
        set.__init__(container, items)
    else:
        keys = list(base.__iter__(container))
        kept = [key for key in keys if key in items]
        is_in_order = kept == list(items)[: len(kept)]
        for key in keys:
            if key not in items or not is_in_order:
                base.__delitem__(container, key)
        for key, item in items.items():
            base.__setitem__(container, key, item)
