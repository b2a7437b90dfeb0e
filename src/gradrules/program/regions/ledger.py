"""What one trace has captured and what not, and whether a region is worth having."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradrules.callstack import Site
from gradrules.core.levels import Box, Trace, this_thread
from gradrules.errors import GradRulesError
from gradrules.program.doubts import REASON, Doubts
from gradrules.program.engines.native.templates import is_native
from gradrules.program.region import (
    UNCAPTURED_ARM,
    Compound,
    Loop,
    Origin,
    Region,
    Require,
    Runs,
    Steps,
    Unroll,
    size_of,
    unrolled_length,
    walk,
    work_of,
)
from gradrules.program.regions.activity import has_varying_path
from gradrules.program.regions.budget import BUDGET, stored_bytes
from gradrules.program.tracer import Tracer
from gradrules.traces.debug import debugging, is_debugging
from gradrules.traces.dual import Dual
from gradrules.traces.kinks import Kinked
from gradrules.traces.merging import MergingTape
from gradrules.traces.tape import Tape

_SHORT = 2500  # steps. Up to these, a straight program is as quick to make, and folds more.
_SHORT_ON_ARRAYS = 10_000  # a loop copies the arrays that it carries, and a straight program not
_WIDE = 16  # elements in the average step, from which that counts
_LARGE = 4096  # elements, from which copying between the arms of a branch costs
_MOST_SMALL = 64  # regions of one site, each of which takes some milliseconds to trace
_SOUGHT = "one of its results may be an object that is looked for"
_MOST_SHORT = 4  # tries of a site that has turned out short


class Watched(NamedTuple):
    origin: Origin
    is_unchanged: Callable[[], bool]
    has_identity: bool  # `==` tells it from a copy


@dataclass
class Ledger:
    """Its fields outlast a restart of the trace. What `begin` sets is for one try."""

    refusal: str = ""  # why nothing is captured, if so
    compiles: bool = True
    has_parted: bool = False  # an earlier trace has taken another path, or there can be no other
    banned_for_good: dict[str, tuple[Origin, str]] = field(default_factory=dict)
    # Real arguments of primitives, by line and function, and the sites that wait for some.
    examples: dict[object, list[Any]] = field(default_factory=dict)
    wishes: dict[object, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.is_open = not self.refusal
        self.banned = dict(self.banned_for_good)
        self.copies: dict[int, Watched] = {}  # results that may be other objects, and those
        self.integer_twins: list[Origin] = []  # regions that have left arrays of integers traced
        self.spoiled: Unroll | None = None
        self.without_source: dict[str, str] = {}  # functions with loops, and why they have none
        self._origins: dict[str, Origin] = {}
        self._captured: Counter[str] = Counter()
        self._small: Counter[str] = Counter()
        self._short: Counter[str] = Counter()

    def origin(self, key: str, kind: str, site: Site) -> Origin:
        return self._origins.setdefault(key, Origin(key, kind, site, self.compiles, Runs()))

    def may_try(self, origin: Origin, tracer: Tracer) -> bool:
        if origin.key in self.banned or self._short[origin.key] >= _MOST_SHORT:
            return False
        traces = [trace for trace in this_thread.traces if trace.closed is None]
        if reason := _hindrance(traces, tracer):
            self.decline(origin, reason, any(trace.fingerprints for trace in traces))
        return not reason

    def objection(self, origin: Origin, region: Region, operands: Sequence[object]) -> str:
        """Why the code had better be unrolled, if it had."""
        steps = list(walk(region.body))
        traced = [var for var, x in zip(region.inputs, operands, strict=True) if isinstance(x, Box)]
        if not traced and any(step.sealed for step in steps):
            return "it calls users' code on constants"
        loops = [step for step in steps if type(step) is Loop]
        is_counted = all(loop.until is None and loop.most is not None for loop in loops)
        is_short = _is_short(region.body, _SHORT)
        if not any(isinstance(step, Compound) for step in steps):
            return "it has only one way that can be compiled"
        if is_counted and not has_varying_path(region.body, traced):
            is_wide = work_of(region.body) >= _WIDE * unrolled_length(region.body)
            if is_short or (is_wide and _is_short(region.body, _SHORT_ON_ARRAYS)):
                return _arm_left_out(steps) or "it is short, and takes the same way at every point"
        kinked = [t for t in this_thread.traces if isinstance(t, Kinked) and t.has_kinks]
        if any(not loops or trace.follows_any(_at_all_levels(operands)) for trace in kinked):
            return "a second derivative has met a kink before it"
        values = [var for step in steps for var in step.outputs]
        if is_short and is_counted and not self.has_parted:
            if not all(map(is_native, values)) or (
                not loops and max(map(size_of, values), default=0) > _LARGE
            ):
                return "a guard is quicker, as long as it has taken only one way"
        if is_short and self._small[origin.key] >= _MOST_SMALL and not loops:
            return "the code around it is unrolled, and reaches it too often"
        self._small[origin.key] += is_short
        return ""

    def note_capture(self, origin: Origin) -> None:
        self._captured[origin.key] += 1

    def pass_over(self, origin: Origin) -> None:
        self._short[origin.key] += 1

    def decline(self, origin: Origin, reason: str, is_compared: bool) -> None:
        """With `is_compared`, runs of a function must be alike, so none may have captured it."""
        self.banned[origin.key] = origin, reason
        if is_compared and self._captured[origin.key]:
            error = Unroll(origin, reason)
            error.restarts = True
            raise error

    def spoil(self, origin: Origin, reason: str) -> None:
        """The trace must begin again, at its end."""
        self.spoiled = self.spoiled or Unroll(origin, reason)

    def look_at(self, key: int) -> None:
        """By its id, at an object that may be written to next. So no write is undone unseen."""
        if (watched := self.copies.get(key)) is not None and not watched.is_unchanged():
            self.spoil(watched.origin, "one of its results may be another object, which is changed")

    def hear_of_search(self, values: Iterable[object]) -> None:
        for watched in filter(None, map(self.copies.get, map(id, values))):
            if watched.has_identity:
                self.spoil(watched.origin, _SOUGHT)

    def hear_of_error(self, error: Exception, doubts: Doubts) -> None:
        """It may come from what a region has left, where unrolled code would not."""
        for origin in self.integer_twins if isinstance(error, (GradRulesError, TypeError)) else ():
            self.spoil(origin, "it fills an array of integers that is used by code not followed")
        for doubt in doubts.known.values() if isinstance(error, (IndexError, TypeError)) else ():
            if doubt.narrow is not float:
                self.spoil(doubt.origin, REASON)
        for watched in self.copies.values() if isinstance(error, (KeyError, ValueError)) else ():
            if watched.has_identity:
                self.spoil(watched.origin, _SOUGHT)

    def hear_of_call(self, key: object, arguments: list[object]) -> None:
        """Unrolled code is about to call a primitive, whose arguments a capture may have lacked."""
        if key in self.wishes and key not in self.examples:
            self.examples[key] = arguments
            if (found := self.banned.pop(self.wishes[key], None)) is not None:
                raise Retry(found[0], "")

    def restart(self, error: Unroll) -> None:
        if type(error) is not Retry:
            self.banned_for_good[error.origin.key] = error.origin, error.reason

    def describe(self) -> list[str]:
        captured = [self._origins[key] for key, count in self._captured.items() if count]
        lines = [f"compiled: the {origin.kind} at {origin.site}" for origin in captured]
        for origin, reason in self.banned.values():
            way = {"loop": "unrolled", "branch": "guarded", "batch": "looped"}[origin.kind]
            lines.append(f"{way}: the {origin.kind} at {origin.site}, since {reason}")
        for name, reason in self.without_source.items():
            lines.append(f"unrolled: the loops of {name}, since {reason}")
        return [
            *dict.fromkeys(lines),
            *[f"unrolled: all, since {self.refusal}"] * bool(self.refusal),
        ]


class Retry(Unroll):
    """What has been unrolled can now be captured."""

    restarts = True


def _arm_left_out(steps: Steps) -> str:
    guards = (s for s in steps if type(s) is Require and s.kind == UNCAPTURED_ARM)
    return next((f"at {step.line} {step.reason}" for step in guards), "")


def _at_all_levels(values: Sequence[object]) -> list[object]:
    boxes = [x for x in values if isinstance(x, Box)]
    return [*boxes, *_at_all_levels([x._value for x in boxes])] if boxes else []


def _is_short(steps: Steps, limit: int) -> bool:
    """In steps and in memory. A straight program stores a few times what a region does."""
    is_checkpointed = any(type(step) is Loop and step.recomputes for step in walk(steps))
    room = 1 << 16 if is_checkpointed else BUDGET // 4
    return unrolled_length(steps) <= limit and stored_bytes(steps) <= room


def _hindrance(traces: Sequence[Trace], tracer: Tracer) -> str:
    if tracer.unrolls:
        return tracer.unrolls
    if debugging and is_debugging():
        return "debug_nans looks at each operation"
    if tracer.raises_float_errors():
        return "NumPy is set to raise floating-point errors"
    for trace in traces:
        if trace.has_members:
            return "it runs for all the members of a vmap together"
        if (
            trace.differentiates and type(trace) not in (Tape, MergingTape, Dual)
        ) or trace.verbatim:
            return f"it runs on a trace of the kind {type(trace).__name__}"
    return ""
