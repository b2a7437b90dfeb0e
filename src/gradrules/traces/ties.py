"""Noticing comparisons that the least move of the inputs would flip.

A *tie* is a comparison whose two sides are equal, or nearly so. It is on a knife's edge if the gap
between them *moves*: if its derivative is large enough to close it, when each input moves by its
own size, or by 1 where it is 0. `x == x.max()` is a tie that does not move.

Here ties are found from values alone, which is cheap. Each trace then finds in its own way whether
they move. A replay never does: it guards on meeting the same ties, and repeats the warnings.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradrules.arrays import callers, objects
from gradrules.core.levels import Box, Recorder, Trace, concrete, this_thread
from gradrules.core.operands import as_operand, dtype_of
from gradrules.core.operation import Operation, operation
from gradrules.core.telling import for_check, suspects, tell
from gradrules.core.values import Array, Mask, Operand, Plain
from gradrules.errors import Site, frame_package, user_site
from gradrules.traces.batch import Batch
from gradrules.traces.deciders import decider, only_checks, picks_a_series
from gradrules.tracked import TrackedScalar

Bound: TypeAlias = Plain | float

EDGE = 1e-11  # an ordering is on the edge if such a move of the inputs flips it
SEARCH = 1e-4  # a search, which stops at a tolerance, if such a move flips six steps in a row
NARROW = 1e-4  # and a test of closeness, if such a move leaves its band
TOLERANCE = 1e-6  # the widest that makes `abs(u) < tolerance` a test of closeness
_NEAR = 1e-8  # of the largest value so far: a wider gap is not looked into
_DOUBLES = {np.float64, float, int}

_FLIPS = "would flip if the inputs moved by the least amount, so the derivative is only that of"
_AS_MEANT = "If that is what you mean, compare gr.stop_gradient(x)."
_WORDS = {
    "special": (
        f"a test of equality {_FLIPS} the branch for this very point",
        "If this is a special case, use a formula that also holds nearby (a series, np.expm1, "
        "scipy.special.exprel), or give the function a rule with @gr.grad. If it skips work, as a "
        f"shortcut or a cache does, remove it. {_AS_MEANT}",
    ),
    "memo": (
        f"a comparison with a stored value {_FLIPS} the branch for this very point",
        "If this is a memo, the cached result has no derivative: differentiate the function "
        "without its cache, and cache gr.value_and_gradient(f) instead. If it is a special case, "
        f"use a formula that also holds nearby. {_AS_MEANT}",
    ),
    "branch": (
        f"an ordering {_FLIPS} one side",
        "If this is a kink, write it with np.maximum, np.minimum or abs, which take the mean of "
        "the slopes. If it ends a search, give the solution its derivative with gr.implicit_rule. "
        f"{_AS_MEANT}",
    ),
    "objects": (
        f"NumPy orders an object array of tracked values, where a tie {_FLIPS} one side",
        objects.FIX,
    ),
    "search": (
        f"the comparisons of a search {_FLIPS} its steps, and not that of the solution",
        "Give the solution its derivative with gr.implicit_rule, or use scipy.optimize.brentq "
        f"under gr.overdub. {_AS_MEANT}",
    ),
    "tolerance": (
        f"a test against a tolerance {_FLIPS} the branch for this very point",
        "If this ends a search that began at its solution, give that its derivative with "
        "gr.implicit_rule. If it is a special case, use a series there. If it is a memo, "
        f"differentiate the function without its cache. {_AS_MEANT}",
    ),
    "kink": (
        "a second or higher derivative is taken exactly at a kink (a zero of abs, a norm or a "
        "distance, or a tie in maximum, clip or sort), where it has only a conventional slope",
        "If the function is smooth here, write it without the kink: with squares, a series or "
        "np.logaddexp. Otherwise move the point off the kink.",
    ),
}


class Topic(NamedTuple):
    """What a warning would be about."""

    site: Site
    kind: str  # a key of _WORDS
    inside: str = ""  # the package and the line that decided, if they are not the user's

    @staticmethod
    def of(frame: FrameType, kind: str) -> Topic:
        site, path = user_site(), frame.f_code.co_filename
        if site[:2] == (path, frame.f_lineno):
            return Topic(site, kind)
        line = f"{os.path.basename(path)}:{frame.f_lineno}"
        return Topic(site, kind, f"in {frame_package(frame)} ({line}), ")


@dataclass(frozen=True, slots=True)
class Tie:
    """The gap `a - b` moves if its derivative exceeds both bounds in some element."""

    topic: Topic
    a: Operand
    b: Operand
    needed: Plain  # to flip the decision; infinite in the elements that are not tied
    noise: Bound  # what rounding may leave of a derivative that is zero


class _Ordering(NamedTuple):
    """An ordering of traced scalars, for the guard that it gets once its verdict is known."""

    a: Any
    b: Any
    result: Box
    near: float  # the widest gap that would have been a tie
    topic: Topic | None  # None if it is no tie


class Narrowing:
    """Recognises orderings that close in on a tie from both sides, as bisection's do.

    Chance brings one gap as close, but in a look-up or a sort the next ones are wide again.
    """

    def __init__(self) -> None:
        self._gaps: deque[float] = deque(maxlen=12)  # of orderings in a row, with their signs
        self._time = 0  # of the last of them

    def width(self, time: int, gap: float) -> float | None:
        """The widest of the last six gaps, if they end a search."""
        if time - self._time > 4:
            self._gaps.clear()
        self._time = time
        self._gaps.append(gap)
        if len(self._gaps) < 12 or 30 * abs(gap) > abs(self._gaps[0]):
            return None
        gaps = list(self._gaps)
        widths = [max(map(abs, gaps[i : i + 3])) for i in range(0, 12, 3)]
        shrinks = all(2 * later < earlier for earlier, later in itertools.pairwise(widths))
        crossings = sum((a > 0) != (b > 0) for a, b in itertools.pairwise(gaps))
        return widths[2] if shrinks and 30 * widths[3] < widths[0] and crossings > 1 else None


class Watchful(Trace):
    """A trace that looks for ties. The methods that take `op` are the `Traits.compares`."""

    # Defaults, so that a call with no comparison pays for none of this.
    inputs: Sequence[Array] | None = None
    topics: dict[Topic, None] | None = None  # a set, in order
    _searches: dict[tuple[Operation, bool], Narrowing] | None = None
    _compared = 0  # orderings so far
    _orderings: list[_Ordering] | None = None
    _largest = 0.0  # of the scalars that were compared
    _scale = 0.0  # of the inputs, once it is needed
    _told: frozenset[Site] = frozenset()
    _is_settled = False

    def watch(self, inputs: Sequence[Array], nodes: Sequence[Any]) -> None:
        """Look for ties from now on, as these inputs move."""
        self.inputs, self.input_nodes = inputs, nodes

    def process_whole(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        answer = super().process_whole(op, args, kwargs)
        if op.traits.compares is not None and self.inputs is not None:
            op.traits.compares(self, op, answer, *args, **kwargs)
        return answer

    def suspect(self, tie: Tie) -> None:
        """Find whether a tie moves, now or by the time of `moving`."""
        raise NotImplementedError

    def moving(self, outputs: Sequence[Any]) -> list[Topic]:
        """The topics of the ties that move."""
        raise NotImplementedError

    def is_magnitude(self, box: Box) -> bool:
        """Whether a small value is a size, such as `abs(u)`, and so cannot pass through zero."""
        return True

    def settle(self, outputs: Sequence[Any]) -> None:
        """Tell of the ties that move, once the function has returned."""
        if self.topics is None and self._orderings is None:
            return
        self._is_settled = True  # a checkpoint makes its comparisons again
        found = self.moving(outputs) if self.topics else []
        self._guard_orderings(found)
        for topic in sorted(found, key=lambda topic: topic.kind != "search"):  # it says the most
            if topic.site in self._told:
                continue
            for trace in (self, *this_thread.traces):  # each level meets the same comparison
                if isinstance(trace, Watchful):
                    trace._told |= {topic.site}
            cause, fix = _WORDS[topic.kind]
            tell(topic.inside + cause, fix, topic.site)

    def take_up(self, topic: Topic) -> None:
        self.topics = self.topics or {}
        self.topics[topic] = None

    @functools.cached_property
    def sizes(self) -> list[Plain]:
        """How far each input moves."""
        values = [np.abs(concrete(x)) for x in self.inputs or ()]
        return [np.where((x > 0) & (x < np.inf), x, 1) for x in values]

    @functools.cached_property
    def _reach(self) -> float:
        return max([float(size.max(initial=0)) for size in self.sizes], default=1.0)

    def _first_scale(self) -> float:
        """About the size of the inputs. Reading a few elements keeps a short call short."""
        scale = 1.0
        for x in self.inputs or ():
            if (x := concrete(x)).size:
                scale += abs(x.item(0)) + abs(x.item(-1))
        return scale if scale < math.inf else 1.0

    def tie(self, topic: Topic, a: Operand, b: Operand, tied: Mask, needed: Bound = 0.0) -> Tie:
        """A tie in the elements that are `tied`."""
        precision = _precision(a, b)
        size = np.maximum(np.abs(concrete(a)), np.abs(concrete(b)), dtype=float)
        # A zero does not show how large the terms were that cancelled in it.
        at_zero = min(precision**0.77 * max(self._largest, self._reach), 1e-3)
        noise = np.where(size > 0, precision**0.57 * size, at_zero)
        return Tie(topic, a, b, np.where(tied & (size < np.inf), needed, np.inf), noise)

    def ordering(self, op: Operation, result: Any, a: Operand, b: Operand = 0) -> None:
        """`a < b` and the like, or `np.sign(a)`."""
        if type(result) is np.ndarray and result.size != 1:
            return  # a mask, which follows the convention at kinks
        x, y = concrete(a), concrete(b)
        if type(x) in _DOUBLES and type(y) in _DOUBLES:
            nearness, is_branch = _NEAR, op.function is not np.sign
        elif result.size != 1 or "c" in (dtype_of(x).kind, dtype_of(y).kind):
            return
        else:
            nearness = max(_NEAR, 100 * _precision(a, b))
            is_branch = op.function is not np.sign and not result.shape
            x, y = np.asarray(x).item(), np.asarray(y).item()
        x, y = float(x), float(y)
        gap, size = abs(x - y), abs(x) if abs(x) > abs(y) else abs(y)
        if size > self._largest and size != math.inf:
            self._largest = size
        self._scale = self._scale or self._first_scale()
        self._compared += 1
        scale = self._largest + self._scale
        if gap < 0.01 * scale:
            self._searches = self._searches or defaultdict(Narrowing)
            width = self._searches[op, y == 0].width(self._compared, x - y)
            if width is not None and (frame := self._decider(op, a, b)):
                self._suspect(self.tie(Topic.of(frame, "search"), a, b, np.True_, width / SEARCH))
                return
        if is_branch and (gap <= nearness * scale or size <= TOLERANCE or isinstance(result, Box)):
            self._branch(op, result, a, b, nearness * scale)

    def _branch(self, op: Operation, result: object, a: Operand, b: Operand, near: float) -> None:
        """An ordering of scalars that may be a tie, now or in a replay."""
        if a is b or (frame := self._decider(op, a, b)) is None:
            return
        if self.made_object_arrays and callers.compares_an_array(frame):
            return
        x, y = float(concrete(a)), float(concrete(b))
        topic, needed = None, abs(x - y) / max(EDGE, 2 * _precision(a, b))
        if max(x, y) <= TOLERANCE and self._in_band(a, b, x, y):
            if picks_a_series(frame):
                return
            topic = Topic.of(frame, "tolerance")
            needed = min(needed, float(self._leaving(max(x, y), 0)))
        elif abs(x - y) <= near:
            in_objects = self.made_object_arrays and objects.is_ordered_by_numpy()
            topic = Topic.of(frame, "objects" if in_objects else "branch")
        if topic is not None:
            self._suspect(self.tie(topic, a, b, np.True_, needed))
        result = for_check(result)
        if isinstance(result, Box) and result._trace.records and not self._is_settled:
            self._orderings = self._orderings or []
            # An array without axes may yet be written to.
            self._orderings.append(_Ordering(_scalar(a), _scalar(b), result, near, topic))

    def _in_band(self, a: Operand, b: Operand, x: float, y: float) -> bool:
        """Whether this is `abs(u) < tolerance`, and holds."""
        smaller = a if x < y else b
        return x != y and min(x, y) >= 0 and self.owns(smaller) and self.is_magnitude(smaller)

    def _leaving(self, band: Bound, centre: Bound) -> Plain:
        """The derivative that makes a band narrow. A search's last steps have far less."""
        return np.maximum(band / NARROW, NARROW * np.where(centre, centre, min(self._reach, 1.0)))

    def equality(self, op: Operation, result: Any, a: Operand, b: Operand) -> None:
        if type(result) is np.bool_ and result == (op.function is np.not_equal):
            if type(x := concrete(a)) is np.float64 and self._largest < abs(x) < math.inf:
                self._largest = float(abs(x))
        elif a is not b and (frame := self._with_ties(op, a, b, result, op.function is np.equal)):
            self._equal(frame, a, b, concrete(result) == (op.function is np.equal))

    def truth(self, op: Operation, result: Any, a: Operand, *_: object, **__: object) -> None:
        """`np.any(x)` and the like, which compare each element with zero."""
        if op.function is np.any and not self._with_ties(op, a, 0, result, False):
            return  # the zeros among other elements decide nothing
        if frame := self._with_ties(op, a, 0, for_check(a) == 0):
            self._equal(frame, a, 0, concrete(a) == 0)

    def whole_equality(
        self, op: Operation, result: Any, a1: Operand, a2: Operand, equal_nan: bool = False
    ) -> None:
        if a1 is not a2 and (frame := self._with_ties(op, a1, a2, result)):
            self._equal(frame, as_operand(a1), as_operand(a2), np.True_)

    def closeness(
        self,
        op: Operation,
        result: Any,
        a: Operand,
        b: Operand,
        rtol: Operand = 1e-5,
        atol: Operand = 1e-8,
        equal_nan: bool = False,
    ) -> None:
        if a is not b and (frame := self._with_ties(op, a, b, result)):
            a, b, rtol, atol = map(as_operand, (a, b, rtol, atol))
            centre = np.abs(concrete(b))
            with np.errstate(all="ignore"):
                needed = self._leaving(concrete(atol) + concrete(rtol) * centre, centre)
            self._equal(frame, a, b, concrete(result), needed)

    def _equal(
        self, frame: FrameType, a: Operand, b: Operand, tied: Mask, needed: Bound = 0.0
    ) -> None:
        is_stored = any(
            isinstance(x, (np.ndarray, np.generic)) and not self.owns(x) for x in (a, b)
        )
        topic = Topic.of(frame, "memo" if is_stored else "special")
        self._suspect(self.tie(topic, a, b, tied, needed))

    def _suspect(self, tie: Tie) -> None:
        self.take_up(tie.topic)
        self.suspect(tie)

    def _with_ties(
        self, op: Operation, a: object, b: object, mask: object, tied: bool = True
    ) -> FrameType | None:
        """The decider, if there are ties. Counting is quicker, but guards only a user's."""
        if not isinstance(mask, Box):
            return self._decider(op, a, b) if has_ties(mask, tied) else None
        frame = self._decider(op, a, b)
        return frame if frame and has_ties(mask, tied) else None

    def _decider(self, op: Operation, a: object, b: object) -> FrameType | None:
        frame = decider(op, not getattr(a, "shape", ()) and not getattr(b, "shape", ()))
        if frame is None or only_checks(frame) or is_batched(a) or is_batched(b):
            return None
        return frame

    def _guard_orderings(self, moving: list[Topic]) -> None:
        """Have a replay trace again where its verdict may differ, and seldom where it does not."""
        closest: dict[Topic, tuple[float, _Ordering]] = {}
        for each in self._orderings or ():
            a, b, result, near, topic = each
            x, y = float(concrete(a)), float(concrete(b))
            if topic in moving:
                if topic not in closest or abs(x - y) < closest[topic][0]:
                    closest[topic] = abs(x - y), each
            elif topic is None:
                # Well within `near`, so that the next trace does find a tie.
                _guard_apart(a, b, x < y, result, near / 100)
            elif x != y and topic.kind != "tolerance":
                suspects(a == b)
        for gap, (a, b, _, _, topic) in closest.values():
            suspects(abs(a - b) <= (2 if topic and topic.kind == "tolerance" else 1e3) * gap)
        self._orderings = None


def _guard_apart(a: Any, b: Any, is_less: bool, result: Box, margin: float) -> None:
    """One comparison will do where a guard on the result has fixed the side."""
    assert isinstance(result._trace, Recorder)
    low, high = (a, b) if is_less else (b, a)
    if not result._trace.has_decided(result):
        suspects(abs(a - b) <= margin)
    elif type(high) is not TrackedScalar:
        suspects(low >= high - margin)
    elif type(low) is not TrackedScalar:
        suspects(high <= low + margin)
    else:
        suspects(high - low <= margin)


@operation
def has_count(mask: Plain, *, least: int, most: int) -> np.bool_:
    """One step for a guard, since a replay on NumPy pays for each call."""
    return np.True_ if least <= np.count_nonzero(mask) <= most else np.False_


def has_ties(mask: Mask, tied: bool = True) -> bool:
    """Whether any element of a mask is `tied`. A replay that has more or fewer traces again."""
    mask = for_check(mask)
    plain = np.asarray(concrete(mask))
    least = most = int(np.count_nonzero(plain))
    count = most if tied else plain.size - most
    if isinstance(mask, Box) and isinstance(mask._trace, Recorder) and plain.size:
        if 1 < count < plain.size and mask._trace.is_unsteady:
            # Their number may depend on the data, as that of a rectifier's zeros does.
            least, most = (2, plain.size) if tied else (0, plain.size - 2)
        suspects(has_count.bind(mask, least=least, most=most) if plain.shape else mask)
    return count > 0


def unwatched(value: Array) -> Array:
    """An input, whose trace is to look for no ties since they are found in another way."""
    if isinstance(value, Box) and isinstance(value._trace, Watchful):
        value._trace.inputs = None
    return value


def is_batched(value: object) -> bool:
    """Whether a value is computed from a batch of tangents, and so has no one value."""
    while isinstance(value, Box) and type(value._trace) is not Batch:
        value = value._value
    return isinstance(value, Box)


def _scalar(value: Operand) -> Operand:
    value = for_check(value)
    return np.copy(value)[()] if isinstance(value, np.ndarray) else value


def _precision(a: Operand, b: Operand) -> float:
    if type(a := concrete(a)) in _DOUBLES and type(b := concrete(b)) in _DOUBLES:
        return 2.0**-52
    floats = [dtype for dtype in map(dtype_of, (a, b)) if dtype.kind in "fc"]
    return max(2.0**-52, *[float(np.finfo(dtype).eps) for dtype in floats])
