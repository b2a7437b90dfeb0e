"""What rewritten code calls where Python uses a value unasked: truth, `is`, `in` and iteration."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any, cast

import numpy as np

from gradrules.arrays.labelled import has_labels
from gradrules.callstack import package_of
from gradrules.core.levels import concrete, decide, is_tracked, live_traces
from gradrules.overdubbing import reading, subclasses
from gradrules.overdubbing.calls import resolve
from gradrules.overdubbing.contents import check_keeper
from gradrules.overdubbing.following import INERT, meet, meet_class, met
from gradrules.overdubbing.libraries import is_followed_library
from gradrules.overdubbing.operators import ARRAYS
from gradrules.overdubbing.promotion import (
    is_subclassed,
    twin_or_self,
    twins,
    twins_inside,
)
from gradrules.overdubbing.reading import readers
from gradrules.overdubbing.syntax import in_runtime
from gradrules.program.doubts import needs_type
from gradrules.tracked import TrackedScalar

PLAIN = frozenset(INERT - ARRAYS | {list, dict, tuple})


@in_runtime
def used(value: Any) -> Any:
    """What to use for a value, any special method of which Python may now call."""
    kind = type(value)
    if kind in PLAIN or not live_traces:
        return value
    if kind not in ARRAYS:
        if id(kind) not in met or (issubclass(kind, type) and id(value) not in met):
            meet_class(value if issubclass(kind, type) else kind)
            meet_class(kind)
        if twins:
            check_keeper(value)
        if kind is defaultdict:
            meet((value.default_factory,))
        if twins and subclasses.has_twin(value):
            meet_class(kind, library=True)
    return twin_or_self(value) if twins else value


@in_runtime
def tested(value: Any) -> Any:
    """A value whose truth is asked for."""
    if type(value) is bool:
        return value
    if readers:
        reading.measured(value)
    return used(value)


@in_runtime
def is_same(a: object, b: object) -> bool:
    """An array and its twin are one object to `is`."""
    if readers:
        a, b = reading.compared(a, b)
        a = _as_truth(a) if type(b) is bool else a
    return used(a) is used(b)


def _as_truth(value: Any) -> object:
    """`True` or `False` itself, for a box that stands for one."""
    if type(value) is not TrackedScalar or np.asarray(concrete(value)).dtype.kind != "b":
        return value
    needs_type(value)
    return decide(value) if type(value._value) is bool else value


@in_runtime
def matched(subject: object) -> object:
    """That of a `match`, whose patterns compare with `True` by identity."""
    if readers:
        subject = tuple(map(_as_truth, subject)) if type(subject) is tuple else _as_truth(subject)
    return reading.handed(subject, True)


@in_runtime
def searched(container: Any) -> Any:
    """The right side of `in`. A search of a sequence compares with each item."""
    if live_traces and (keys := _hashed_keys(container)) is not None:
        return _HashTable(container, keys)
    return searched_itself(container)


def _hashed_keys(container: Any) -> Iterable[object] | None:
    """What `in` looks among, if it does so by a hash and then by equality."""
    kind = type(container)
    if kind is dict or kind is set or kind is frozenset:
        return cast(Iterable[object], container)
    if kind in PLAIN or package_of(kind) != "pandas":
        return None
    labels = container.keys() if has_labels(container) else container
    return labels if type(labels).__name__ in ("Index", "RangeIndex") else None


class _HashTable:
    """The right side of `in`. A tracked number has no hash, so it is compared with each key."""

    __slots__ = ("container", "keys")

    def __init__(self, container: object, keys: Iterable[object]) -> None:
        self.container, self.keys = container, keys

    def __contains__(self, value: object) -> bool:
        if type(value) is not TrackedScalar or not is_tracked(value):
            return value in searched_itself(self.container)
        reading.handed(self.container)
        return any(value == key for key in self.keys if isinstance(key, Number))


@in_runtime
def searched_itself(container: Any) -> Any:
    """The same with no wrapper, as it must be if a chain goes on to compare it."""
    if readers:
        container = reading.searched(container)
    if live_traces and type(container) in (list, tuple, deque):
        if not PLAIN.issuperset(kinds := set(map(type, container))) or kinds & {list, tuple}:
            meet(container)
            return twins_inside(container)
    return used(container)


@in_runtime
def iterable(value: Any) -> Any:
    if readers:
        value = reading.items_of(value)
    kind = type(value)
    if kind in PLAIN or not live_traces:
        return value
    if kind in ARRAYS and value.shape:  # it may get its twin while it is being iterated over
        if twin_or_self(value).dtype.kind in "fc":
            return (twin_or_self(value)[i] for i in range(len(value)))
    elif kind is np.flatiter:
        return _flat_items(value)
    elif is_subclassed(value) and subclasses.has_twin(value):
        return resolve(used(value).__iter__)()
    elif is_followed_library(kind):
        meet_class(kind, library=True)
    return used(value)


def _flat_items(flat: Any) -> Iterator[object]:
    for _ in range(flat.index, len(flat)):
        yield resolve(next)(flat)


@in_runtime
def unpacked(value: object, pattern: tuple[Any, ...]) -> Any:
    """What to unpack. The pattern has a tuple for each nested target, and "*" for a starred one."""
    if not live_traces:
        return value
    if type(value) not in (tuple, list) or tuple not in map(type, pattern):
        return iterable(value)
    items: Any = list(iterable(value)) if readers else value
    parts = list(pattern)
    if "*" in parts:
        star = parts.index("*")
        parts[star : star + 1] = [None] * (len(items) - len(parts) + 1)
    if len(parts) != len(items):
        return items
    return [unpacked(v, part) if part else v for v, part in zip(items, parts, strict=True)]


@in_runtime
def each_unpacked(values: Any, pattern: tuple[Any, ...]) -> Any:
    return (unpacked(value, pattern) for value in values) if live_traces else values
