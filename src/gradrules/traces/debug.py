"""`debug_nans`: finding the operation at which a derivative stopped being finite.

Only an operator's result is judged, since selections drop many a NaN on the way. If it is not
finite, the reverse pass is repeated with all but one source of NaN mended, until one reaches it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Box, concrete
from gradrules.core.linear_maps import Derivative, Wanted
from gradrules.core.operands import is_inexact
from gradrules.core.operation import Operation
from gradrules.core.tangents import Scatter
from gradrules.errors import GradRulesError, describe, is_ours, name_of, user_line
from gradrules.traces.sweep import Node
from gradrules.traces.tape import Tape

debugging: list[int] = []  # a thread's id for each open `debug_nans`
_MAX_SUSPECTS = 50  # each costs a reverse pass


class NonFiniteError(GradRulesError, FloatingPointError):
    """A derivative that is NaN or infinite, inside `debug_nans`."""


@contextlib.contextmanager
def debug_nans() -> Iterator[None]:
    """Raise when a derivative is NaN or infinite, naming the operation and line that made it so.

    It applies to this thread. Prepared functions run eagerly inside it.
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


def _fault(parts: Any) -> str | None:
    """`NaN` or `infinite` if any part is, else None."""
    parts = parts if isinstance(parts, (list, tuple)) and type(parts) is not Scatter else [parts]
    plain = [concrete(_values(part)) for part in parts if is_inexact(_values(part))]
    if all(np.isfinite(part).all() for part in plain):
        return None
    return "NaN" if any(np.isnan(part).any() for part in plain) else "infinite"


def _mended(tangent: Any) -> Any:
    if _fault([tangent]) is None:
        return tangent
    values = np.where(np.isfinite(_values(tangent)), _values(tangent), 1)
    return Scatter(tangent.index, values) if type(tangent) is Scatter else values


class Origin(NamedTuple):
    name: str
    line: str

    @staticmethod
    def here(name: str) -> Origin:
        """The call as the user wrote it: `np.linalg.norm`, not the square root inside it."""
        line = user_line()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (is_ours(frame) or _is_numpys(frame)):
            owner = frame.f_locals.get("self") if frame.f_code in _TELLING else None
            if type(owner) is Watched:
                return Origin(f"the derivative of {owner.origin.name}", owner.origin.line)
            if type(owner) is Operation and not name.startswith("the rule"):
                name = name_of(owner.function)
            frame = frame.f_back
        return Origin(name, line)


def _is_numpys(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("numpy")


class Search:
    """What the derivatives of one tape share."""

    def __init__(self) -> None:
        self.active = False
        self.spared: Watched | None = None  # the one whose NaN is let through
        self.suspects: dict[Watched, str] = {}


class Watched(Derivative):
    """A derivative that knows its call, and the call that spoiled its arguments, if any did."""

    __slots__ = ("inner", "origin", "search", "spoiled_by")

    def __init__(
        self, inner: Derivative, origin: Origin, spoiled_by: Origin | None, search: Search
    ) -> None:
        self.inner, self.origin, self.spoiled_by, self.search = inner, origin, spoiled_by, search

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        return self.inner.pull(g, wanted)

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> tuple[Sequence[Any], Sequence[Any]]:
        tangents, masks = self.inner.pull_live(g, live, wanted)
        search = self.search
        if search.active and search.spared is not self and _fault(g) is None:
            if (fault := _fault(tangents)) is not None:
                search.suspects[self] = fault
                tangents = [_mended(tangent) for tangent in tangents]
        return tangents, masks


_TELLING = (Operation.__call__.__code__, Watched.pull.__code__, Watched.pull_live.__code__)


class WatchedTape(Tape):
    def __init__(self) -> None:
        super().__init__()
        self._name = ""
        self._search = Search()
        self._spoiled: dict[Node, Origin] = {}  # values that are not finite, and the first cause

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._name = name_of(op.function)
        return super().process(op, args, kwargs)

    def process_rule(self, call: Any) -> Any:
        self._name = f"the rule {describe(call.body.rule.function)}"
        return super().process_rule(call)

    def _record(self, value: Any, derivative: Derivative, parents: list[Any]) -> Any:
        origin = Origin.here(self._name)
        cause = next((self._spoiled[p] for p in parents if p in self._spoiled), None)
        result = super()._record(value, Watched(derivative, origin, cause, self._search), parents)
        for leaf in flatten(result)[0]:
            if isinstance(leaf, Box) and leaf._trace is self and _fault([leaf]):
                self._spoiled[leaf._node] = cause or origin
        return result

    def blame(self, masked_pass: Callable[[], Any], forward: bool = False) -> NonFiniteError:
        search = self._search
        with self._sweeping:
            search.active, search.spared, search.suspects = True, None, {}
            try:
                masked_pass()
                suspects = list(search.suspects.items())[:: -1 if forward else 1]
                for suspect, fault in suspects[:_MAX_SUSPECTS]:
                    search.spared = suspect
                    if _fault(masked_pass()):
                        return _error(suspect, fault)
            finally:
                search.active = False
        if len(suspects) > _MAX_SUSPECTS:
            return _error(*suspects[_MAX_SUSPECTS])
        return NonFiniteError(
            "the derivative is NaN or infinite, though that of each operation is finite. Either "
            "the tangent or cotangent that was given is not finite, or a sum overflowed."
        )


def _error(suspect: Watched, fault: str) -> NonFiniteError:
    name, line = suspect.origin
    advice = "Keep its argument away from this point, or drop these elements with np.where."
    if (cause := suspect.spoiled_by) is not None:
        advice = f"Its argument was not finite, starting with {cause.name} at {cause.line}."
    return NonFiniteError(f"the derivative first became {fault} in {name} at {line}. {advice}")


def check_pull(tape: Tape, found: list[Any], masked_pass: Callable[[], Any]) -> None:
    if isinstance(tape, WatchedTape) and is_debugging() and _fault(found):
        raise tape.blame(masked_pass)


def check_push(record: Callable[[], Any], tangents: list[Any], found: list[Any], size: Any) -> None:
    """Searches the paths from the inputs that move to the outputs whose tangents are not finite."""
    if not is_debugging() or _fault(found) is None:
        return

    def anywhere(mask: Any) -> Any:
        return mask if size is None else mask.any(axis=0)

    recording = record()
    if not isinstance(recording.tape, WatchedTape):  # it was made before `debug_nans` began
        return
    seeds = [None if t is None else anywhere(~np.isfinite(concrete(t))) * 1.0 for t in found]
    moving = [t is not None and anywhere(concrete(t) != 0) for t in tangents]

    def masked_pass() -> list[Any]:
        pairs = zip(recording.sweep(seeds, True, True), moving, strict=True)
        return [np.where(moves, concrete(g), 0) for g, moves in pairs if g is not None]

    raise recording.tape.blame(masked_pass, forward=True)
