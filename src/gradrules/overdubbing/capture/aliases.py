"""A result of a region is a copy, where the user's code may have had another object itself.

Only a later write could tell the two apart. So both are watched until the trace ends, and if either
changes, the trace begins again with that construct unrolled.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.levels import this_thread
from gradrules.core.reachable import attributes_of
from gradrules.core.snapshots import identical, snapshot
from gradrules.overdubbing.capture.memory import (
    Memory,
)
from gradrules.overdubbing.capture.state import (
    Capture,
)
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.overdubbing.ruled_calls import class_member
from gradrules.program.regions.ledger import Watched
from gradrules.tracked import TrackedArray


def watch_aliases(
    capture: Capture, arrays: Sequence[tuple[object, frozenset[object]]], copied: Sequence[object]
) -> None:
    """`arrays` are results with their sources. `copied` are containers that may be each other."""
    watched = {id(x): x for x in copied}
    for i, (result, sources) in enumerate(arrays):
        older = [x.original for x in sources if isinstance(x, Memory) and x.original is not None]
        is_shared = any(k != i and not sources.isdisjoint(s) for k, (_, s) in enumerate(arrays))
        if older or is_shared:
            watched.update({id(x): x for x in (result, *older)})
    ledger = capture.outside.ledger
    for key, value in watched.items():
        check = functools.partial(_is_unchanged, value, _state(value))
        has_identity = class_member(type(value), "__eq__") is vars(object)["__eq__"]
        ledger.copies.setdefault(key, Watched(capture.origin, check, has_identity))
    if watched:
        this_thread.traces[-1].at_end.append(lambda: list(map(ledger.look_at, watched)))


def _state(value: Any) -> object:
    if type(array := twin_or_self(value)) is TrackedArray:
        return array._root, array._root._version
    if type(array) is np.ndarray:
        return snapshot(array)
    if type(value) is list:
        return dict(enumerate(value))
    return dict(value if type(value) is dict else attributes_of(value))


def _is_unchanged(value: object, old: Any) -> bool:
    if type(old) is tuple:
        root, version = old
        return bool(root._version == version) and twin_or_self(root) is root
    new: Any = _state(value)
    if type(old) is dict:
        return old.keys() == new.keys() and all(old[key] is new[key] for key in old)
    return type(new) is np.ndarray and identical(old, new)
