"""What follows when a primitive writes to an argument without `mutates=`.

No derivative is known for the new contents, so it is an error unless nothing can see them. A boxed
array refuses its next use. A plain one cannot, and so must be a temporary that dies with the call.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from gradrules.callstack import outside_frame, user_line
from gradrules.core.levels import Box, Trace, concrete, this_thread
from gradrules.core.values import Plain
from gradrules.errors import ArgumentError, EscapeError

Writes = Sequence[tuple[Any, Any]]  # the caller's arrays, each with the copy that was written to


class _Refusing(Trace):
    """The trace of a box whose contents are lost."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.level, self.closed = sys.maxsize, reason

    def _refuse(self, *_: object) -> NoReturn:
        raise EscapeError(str(self.closed))

    process = process_rule = process_primitive = write = lift = _refuse  # type: ignore[assignment]


class _Survivor:
    """A plain array that was overwritten, and may outlive the call that it was passed to."""

    def __init__(self, array: Plain, error: ArgumentError) -> None:
        self.error: ArgumentError | None = error
        # Only the frame can tell whether the caller's code has gone on when the array dies.
        self._frame = outside_frame()
        self._instruction = self._frame.f_lasti
        while isinstance(array.base, np.ndarray):
            array = array.base
        # Memory that is not NumPy's own lives on in its owner.
        self._reference = weakref.ref(array, self._died) if array.base is None else None

    def _died(self, _: object) -> None:
        if self._frame.f_lasti == self._instruction:
            self.error = None
        del self._frame, self._reference


class _Pending(threading.local):
    def __init__(self) -> None:
        self.survivors: list[_Survivor] = []
        self.intercepts: list[tuple[Sequence[object], list[tuple[Any, Any]]]] = []


pending = _Pending()


@contextlib.contextmanager
def intercepted(leaves: Sequence[object]) -> Iterator[Writes]:
    """Gathers the writes to these leaves, since they stand for another caller's."""
    writes: list[tuple[Any, Any]] = []
    pending.intercepts.append((leaves, writes))
    try:
        yield writes
    finally:
        pending.intercepts.pop()


def standing_for(writes: Writes, given: Sequence[object], originals: Sequence[object]) -> Writes:
    """Writes to some of `given`, as writes to the originals that those stood for."""
    origins = dict(zip(map(id, given), originals, strict=True))
    return [(origins.get(id(leaf), leaf), contents) for leaf, contents in writes]


def parameter_of(path: str) -> str:
    """`state`, for `state.u[0]`."""
    return re.split(r"[.\[]", path)[0]


def note_write(array: Any, contents: object, culprit: str, name: str | None) -> None:
    """`culprit` has written `contents` to its copy of the caller's `array`, its argument `name`."""
    for leaves, writes in pending.intercepts[-1:]:
        if any(leaf is array for leaf in leaves):
            writes.append((array, contents))
            return
    what = f"{culprit}, called at {user_line()}, wrote to {f'`{name}`' if name else 'an argument'}"
    setting = f'mutates="{parameter_of(name)}"' if name else "mutates= with that parameter's name"
    fix = (
        "A function must treat its arguments as read-only unless it declares otherwise: give its "
        f"decorator {setting}, or pass it a copy."
    )
    if not isinstance(array, Box):
        _note_plain(
            array, concrete(contents), ArgumentError(f"{what}, which outlives the call. {fix}")
        )
        return
    root: Any = array._root  # type: ignore[attr-defined]
    is_input = id(root) in root._trace.input_ids or not concrete(array).flags.writeable
    if is_input or any(reference() is not None for reference, _, _ in root._exposed or ()):
        raise ArgumentError(f"{what}, which outlives the call. {fix}")
    root._trace = _Refusing(f"{what}, and that array is used again. {fix}")
    root._version += 1  # so its views come to it again


def _note_plain(array: Plain, contents: Plain, error: ArgumentError) -> None:
    if array.flags.writeable:
        array[...] = contents
    if not this_thread.traces:
        raise error
    this_thread.traces[-1].at_end.append(functools.partial(check_since, len(pending.survivors)))
    pending.survivors.append(_Survivor(array, error))


def check_since(start: int) -> None:
    """Raise unless the arrays in `pending` from this position on were temporaries."""
    survivors = pending.survivors[start:]
    del pending.survivors[start:]
    for survivor in survivors:
        if survivor.error is not None:
            raise survivor.error
