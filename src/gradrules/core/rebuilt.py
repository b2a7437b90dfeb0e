"""What becomes of assignments to a container that users' code was given in place of the caller's.

Floats that were computed from tracked values on plain ones would count as constants there. So
where that may be, only counters go back, and a caller that goes on to read the rest is told.
"""

from __future__ import annotations

import dis
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradrules.callstack import PACKAGE, is_ours, package_of, stack
from gradrules.core.containers import Boxed, holds
from gradrules.core.forms import is_sparse
from gradrules.core.reachable import MISSING, attributes_of, store
from gradrules.core.telling import tell
from gradrules.errors import ArgumentError

Parts = dict[Any, Any]  # by index, key or name
_LOADS = {"LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"}


def parts_of(value: Any) -> Parts:
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, dict) else attributes_of(value)


def changed_keys(before: Parts, now: Parts) -> list[Any]:
    return [k for k in before | now if before.get(k, MISSING) is not now.get(k, MISSING)]


def is_count(before: object, now: object) -> bool:
    return type(now) is int and (type(before) is int or before is MISSING)


def assign(container: Any, key: Any, value: object) -> None:
    if not isinstance(container, (list, deque, dict)):
        if value is MISSING:
            object.__delattr__(container, key)
        else:
            store(container, key, value)
    elif isinstance(container, dict):
        if value is MISSING:
            container.pop(key, None)
        else:
            container[key] = value
    elif value is MISSING:  # those are the last items
        container.pop()
    elif key < len(container):
        container[key] = value
    else:
        container.append(value)


class RebuiltArguments:
    """Some arguments, and those that were rebuilt from them for a call that is about to be made."""

    def __init__(self, originals: Iterable[object], rebuilt: Iterable[object]) -> None:
        self._pairs: dict[int, tuple[Any, Any, Parts | None]] = {}
        self._matrices: list[tuple[Any, Any]] = []  # sparse ones, each with its earlier self
        waiting: list[tuple[Any, Any]] = list(zip(originals, rebuilt, strict=True))
        while waiting:
            original, copy = waiting.pop()
            if copy is not original and id(copy) not in self._pairs:
                is_container = type(copy) is type(original) and not _is_leaf(copy)
                before = parts_of(copy) if is_container else None
                self._pairs[id(copy)] = original, copy, before
                if package_of(type(copy)) == "scipy" and is_sparse(copy):
                    self._matrices.append((copy, copy.copy()))
                if before:
                    theirs = parts_of(original)
                    waiting += [(theirs[key], before[key]) for key in before if key in theirs]

    def pass_back(self, culprit: str) -> None:
        """After the call: make the assignments to the originals, or tell why that cannot be."""
        if any(_differ(now, before) for now, before in self._matrices):
            raise ArgumentError(
                f"{culprit} wrote to the entries of a sparse matrix that it was given, and no "
                "derivative is known for that. Work on a copy of it."
            )
        for original, copy, before in self._pairs.values():
            if before is None or not (keys := changed_keys(before, now := parts_of(copy))):
                continue
            values = {key: now.get(key, MISSING) for key in keys}
            if holds((original, values), _is_box):
                theirs = parts_of(original)
                if any(holds(theirs.get(key), _is_box) for key in keys if key in now):
                    raise ArgumentError(
                        f"{culprit} replaced a tracked part of a {type(original).__name__} that it "
                        "was given, and no derivative is known for that. Return the new value."
                    )
                counts = {k: v for k, v in values.items() if is_count(before.get(k, MISSING), v)}
                is_keyed = not isinstance(original, (list, deque))
                tell_if_read(values.keys() - counts.keys(), culprit)
                values = {k: v for k, v in counts.items() if is_keyed or k in before}
            for key, value in values.items():
                assign(original, key, self.original(value))

    def original(self, value: object) -> object:
        return self._pairs.get(id(value), (value,))[0]


def _differ(a: Any, b: Any) -> bool:
    """Sorting a sparse matrix's entries in place does not change it."""
    a, b = a.tocsr(), b.tocsr()
    return not np.array_equal(a.data, b.data, equal_nan=True) and (a != b).nnz > 0


def _is_box(value: object) -> bool:
    return issubclass(type(value), Boxed)


def _is_leaf(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or _is_box(value) or is_sparse(value)


def tell_if_read(names: Iterable[object], culprit: str) -> None:
    """`culprit` assigned these variables, attributes or keys, and that has been thrown away."""
    if not (lost := {name for name in names if type(name) is str}):
        return
    # Only the frames can tell what the differentiated function is yet to do.
    for frame in stack():
        if str(frame.f_globals.get("__name__")).startswith(f"{PACKAGE}.operators"):
            return
        for each in () if is_ours(frame) else dis.get_instructions(frame.f_code):
            is_load = each.offset > frame.f_lasti and each.opname in _LOADS
            if is_load and type(each.argval) is str and each.argval in lost:
                tell(
                    f"{culprit} works on a copy of `{each.argval}`, so the code that reads it "
                    "afterwards does not see what was written there",
                    "Compute that from the result of the call.",
                )
                return
