"""`debug_nans`: finding the operation at which a derivative stopped being finite.

The code runs as it does without it, while an observer notes where each entry of a tape came from.
Only an operator's result is judged, since selections drop many a NaN on the way. If it is not
finite, the reverse pass is repeated with some sources of NaN mended, to find the first that counts.
"""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.callstack import PACKAGE, frame_package, stack, user_line
from gradrules.core.containers import flatten
from gradrules.core.levels import Box
from gradrules.core.linear_maps import Derivative
from gradrules.core.operands import is_inexact
from gradrules.core.operation import Operation
from gradrules.core.tangents import Scatter
from gradrules.errors import GradRulesError, name_of
from gradrules.traces.batch import Batch
from gradrules.traces.sweep import Entry, Node, Parents

debugging: list[int] = []  # a thread's id for each open `debug_nans`


class NonFiniteError(GradRulesError, FloatingPointError):
    """A derivative that is NaN or infinite, inside `debug_nans`."""


@contextlib.contextmanager
def debug_nans() -> Iterator[None]:
    """Raise when a derivative is NaN or infinite, naming the operation and line that made it so.

    It applies to this thread.
    """
    thread = threading.get_ident()
    debugging.append(thread)
    try:
        yield
    finally:
        debugging.remove(thread)


def is_debugging() -> bool:
    return threading.get_ident() in debugging


def _values(tangent: Any) -> Any:
    return tangent.values if type(tangent) is Scatter else tangent


def plain_values(value: object) -> Any:
    """`concrete`, and of a batch all members."""
    while isinstance(value, Box):
        value = value._node if type(value._trace) is Batch else value._value
    return value


def fault_in(parts: Any) -> str | None:
    """`NaN` or `infinite` if any part is, else None."""
    parts = parts if isinstance(parts, (list, tuple)) and type(parts) is not Scatter else [parts]
    plain = [plain_values(_values(part)) for part in parts if is_inexact(_values(part))]
    if all(np.isfinite(part).all() for part in plain):
        return None
    return "NaN" if any(np.isnan(part).any() for part in plain) else "infinite"


def _mended(tangent: Any) -> Any:
    if fault_in([tangent]) is None:
        return tangent
    values = np.where(np.isfinite(_values(tangent)), _values(tangent), 1)
    return Scatter(tangent.index, values) if type(tangent) is Scatter else values


class Cause(NamedTuple):
    name: str
    line: str


class _Passing(threading.local):
    """The origin of the entry that this thread's sweep is passing."""

    origin: Cause | None = None


_passing = _Passing()


def _origin_here(name: str) -> Cause:
    """The call as the user wrote it: `np.linalg.norm`, not the square root inside it."""
    if _passing.origin is not None:
        return Cause(f"the derivative of {_passing.origin.name}", _passing.origin.line)
    if not name.startswith("the rule"):
        for frame in stack():  # on the way out to the user's line
            if frame_package(frame) not in (PACKAGE, "numpy"):
                break
            if frame.f_code is Operation.call.__code__:
                name = name_of(frame.f_locals["self"].function)
    return Cause(name, user_line())


class Suspect(NamedTuple):
    """An entry that made tangents which are not finite out of a cotangent that is."""

    entry: Entry
    name: str
    fault: str


class Search:
    """The observer of a masked sweep that is repeated to find what spoils it."""

    def __init__(self) -> None:
        self._entry: Entry | None = None  # that the sweep is passing
        # Entries that a search has come to, by their number, since a checkpoint makes new ones.
        self._count = 0
        self._suspects: dict[int, Suspect] = {}
        self._spared: set[int] | None = None  # those whose NaN is let through, while searching

    def recorded(
        self, entry: Entry, derivative: Derivative, parents: Parents, result: object
    ) -> None:
        pass

    @contextlib.contextmanager
    def passing(self, entry: Entry) -> Iterator[None]:
        self._entry = entry
        yield

    def screened(self, derivative: Derivative, g: object, tangents: Sequence[Any]) -> Sequence[Any]:
        self._count += 1
        if self._spared is None or self._count in self._spared or self._entry is None:
            return tangents
        if fault_in(g) is not None or (fault := fault_in(tangents)) is None:
            return tangents
        self._suspects[self._count] = Suspect(self._entry, derivative.describe(), fault)
        return [_mended(tangent) for tangent in tangents]

    def culprit(self, is_spoiled: Callable[[], bool], forward: bool) -> Suspect | None:
        """The first entry that counts, given a sweep that says whether its result has a fault."""

        def spoils(spared: Sequence[int]) -> bool:
            self._count, self._spared = 0, set(spared)
            try:
                return is_spoiled()
            finally:
                self._spared = None

        self._suspects = {}
        if spoils(()):
            return None
        suspects = list(self._suspects)[:: -1 if forward else 1]
        # Sparing more of them never mends the result, so the first that counts can be bisected.
        first = bisect.bisect(range(len(suspects)), False, key=lambda i: spoils(suspects[: i + 1]))
        return self._suspects[suspects[first]] if first < len(suspects) else None


class NanSearch(Search):
    """The observer of a tape that is made inside `debug_nans`."""

    def __init__(self) -> None:
        super().__init__()
        # Of each entry: its call, and the one that had spoiled its arguments, if any had.
        self._origins: dict[Entry, tuple[Cause, Cause | None]] = {}
        self._spoiled: dict[Node | None, Cause] = {}  # values that are not finite, and the cause

    def recorded(
        self, entry: Entry, derivative: Derivative, parents: Parents, result: object
    ) -> None:
        origin = _origin_here(derivative.describe())
        cause = next((self._spoiled[p] for p in parents if p in self._spoiled), None)
        self._origins[entry] = origin, cause
        for leaf in flatten(result)[0]:
            if isinstance(leaf, Box) and fault_in([leaf]):
                self._spoiled[leaf._node] = cause or origin

    @contextlib.contextmanager
    def passing(self, entry: Entry) -> Iterator[None]:
        outer, self._entry = _passing.origin, entry if entry in self._origins else None
        _passing.origin = self._origins[entry][0] if entry in self._origins else outer
        try:
            yield
        finally:
            _passing.origin = outer

    def error(self, culprit: Suspect | None) -> NonFiniteError:
        if culprit is None:
            return NonFiniteError(
                "the derivative is NaN or infinite, though that of each operation is finite. "
                "Either the tangent or cotangent that was given is not finite, or a sum overflowed."
            )
        (name, line), cause = self._origins[culprit.entry]
        advice = "Keep its argument away from this point, or drop these elements with np.where."
        if cause is not None:
            advice = f"Its argument was not finite, starting with {cause.name} at {cause.line}."
        return NonFiniteError(
            f"the derivative first became {culprit.fault} in {name} at {line}. {advice}"
        )
