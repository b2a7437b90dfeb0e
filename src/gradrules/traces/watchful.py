"""Finding ties from values alone, which is cheap.

Each trace then finds in its own way whether they move. A replay guards on meeting the same ties
and on the same verdicts, and repeats the warnings.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradrules.arrays import callers, objects
from gradrules.callstack import Site, frame_package
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, Trace, concrete, this_thread
from gradrules.core.operands import as_operand, dtype_of
from gradrules.core.operation import Operation
from gradrules.core.telling import for_check, suspects
from gradrules.core.values import Array, Mask, Operand, Plain
from gradrules.traces.deciders import decider, picks_no_result
from gradrules.traces.purposes import purpose
from gradrules.traces.searches import Searches
from gradrules.traces.ties import (
    COARSE,
    DOUBLES,
    EDGE,
    FINE,
    NARROW,
    SEARCH,
    SIGNS,
    TOLERANCE,
    Tie,
    Topic,
    has_count,
    has_ties,
    is_batched,
    order_of,
    precision_of,
)
from gradrules.tracked import TrackedScalar

Bound: TypeAlias = Array | float

_NEAR = 1e-8  # of the largest value so far: a wider gap is not looked into
_LESSER = (np.less, np.less_equal)


class _Ordering(NamedTuple):
    """An ordering of traced scalars that is no tie, for the guard that it gets in the end."""

    a: Any
    b: Any
    result: Box
    near: float  # the widest gap that would have been a tie


class Watchful(Trace):
    """A trace that looks for ties. The methods that take `op` are the `Traits.compares`."""

    # Defaults, so that a call with no comparison pays for none of this.
    inputs: Sequence[Array] | None = None
    topics: dict[Topic, None] | None = None  # a set, in order
    _compared = 0  # orderings of scalars so far
    _masks = 0  # and of arrays
    _bounded: tuple[object, float] = (None, 0.0)  # the last value near a bound, and the bound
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

    def is_extreme(self, value: object, array: object) -> bool:
        """Whether a value is known to be the maxima or minima of an array, and lined up with it."""
        return False

    def divisions(self) -> Iterable[tuple[Operand, Operand]]:
        """The operands of the divisions since the last call. Only those by zero matter."""
        return [(0.0, 0.0)]  # a trace that keeps none must suspect one

    def settle(self, outputs: Sequence[Any]) -> None:
        """Tell of the ties that move, once the function has returned."""
        if self.topics is None and self._orderings is None:
            return
        self._is_settled = True  # a checkpoint makes its comparisons again
        found = self.moving(outputs) if self.topics else []
        for ordering in self._orderings or ():
            _guard_apart(*ordering)
        self._orderings = None
        for topic in sorted(found, key=lambda topic: topic.kind != "search"):  # it says the most
            if topic.site in self._told:
                continue
            for trace in (self, *this_thread.traces):  # each level meets the same comparison
                if isinstance(trace, Watchful):
                    trace._told |= {topic.site}
            topic.tell()

    def take_up(self, topic: Topic) -> None:
        self.topics = self.topics or {}
        self.topics[topic] = None

    @functools.cached_property
    def sizes(self) -> list[Array]:
        """How far each input moves."""
        values = [np.abs(for_check(x)) for x in self.inputs or ()]
        return [np.where((x > 0) & (x < np.inf), x, 1) for x in values]

    @functools.cached_property
    def _reach(self) -> float:
        return max([float(concrete(size).max(initial=0)) for size in self.sizes], default=1.0)

    @functools.cached_property
    def _small_inputs(self) -> set[float]:
        return {x for size in map(concrete, self.sizes) for x in size[size < FINE].tolist()}

    def scale_of_inputs(self) -> float:
        """About the size of the inputs. Reading a few elements keeps a short call short."""
        scale = 1.0
        for x in self.inputs or ():
            if (x := concrete(x)).size:
                scale += abs(x.item(0)) + abs(x.item(-1))
        return scale if scale < math.inf else 1.0

    def _noise_at_zero(self, precision: float) -> float:
        """A zero does not show how large the terms were that cancelled in it."""
        return float(min(precision**0.77 * max(self._largest, self._reach), 1e-3))

    def tie(self, topic: Topic, a: Operand, b: Operand, tied: Mask, needed: Bound = 0.0) -> Tie:
        """A tie in the elements that are `tied`."""
        precision, x, y = precision_of(a, b), for_check(a), for_check(b)
        at_zero = self._noise_at_zero(precision)
        if tied is np.True_ and type(x) in DOUBLES and type(y) in DOUBLES:  # the same, quickly
            size = max(abs(x), abs(y))
            noise = precision**0.57 * size if size else at_zero
            return Tie(topic, a, b, needed if size < math.inf else math.inf, noise)
        size = np.maximum(np.abs(x), np.abs(y)).astype(float, copy=False)
        noise = np.where(size > 0, precision**0.57 * size, at_zero)
        return Tie(topic, a, b, np.where(tied & (size < np.inf), needed, np.inf), noise)

    def sign(self, op: Operation, result: Any, a: Operand) -> None:
        self.ordering(op, result, a)
        if frame := self._with_ties(op, a, 0, for_check(result), False, equated=True):
            self._equal(frame, a, 0, for_check(a) == 0)

    def direction(self, op: Operation, result: Any, *args: Operand) -> None:
        """`np.copysign(step, u)` and the like, by which the sign of `u` may steer a search."""
        if self._has(u := args[SIGNS[op.function]]):
            self.ordering(op, u, u)

    def rounding(
        self, op: Operation, result: Any, a: Operand, decimals: int = 0, out: None = None
    ) -> None:
        """`round(a, 8) == 0` is a test of closeness. What it is compared with is out of sight."""
        if type(decimals) is int and decimals > 3 and (frame := self._decider(op, a, 0, True)):
            rounded = for_check(result)
            name = op.function.__name__.removeprefix("python_")
            is_memo = purpose(frame).equated.count(name) > 1
            tied = np.True_ if is_memo else rounded == np.rint(rounded)
            if has_ties(tied):
                needed = self._or_an_input(a, self._leaving(10.0**-decimals, 0))
                self._suspect(self.tie(Topic.of(frame, "tolerance"), a, 0, tied, needed))

    def ordering(self, op: Operation, result: Any, a: Operand, b: Operand = 0) -> None:
        """`a < b` and the like, or `np.sign(a)`."""
        x, y = concrete(a), concrete(b)
        if type(x) in DOUBLES and type(y) in DOUBLES:
            nearness, is_branch = _NEAR, op.function not in SIGNS
        elif result.size != 1:
            return self._mask(op, result, a, b, np.asarray(x), np.asarray(y))
        elif "c" in (dtype_of(x).kind, dtype_of(y).kind):
            return
        else:
            if result.shape:
                self._mask(op, result, a, b, np.asarray(x), np.asarray(y))
            nearness = max(_NEAR, 100 * precision_of(a, b))
            is_branch = op.function not in SIGNS and not result.shape
            x, y = np.asarray(x).item(), np.asarray(y).item()
        x, y = float(x), float(y)
        gap, size = abs(x - y), abs(x) if abs(x) > abs(y) else abs(y)
        if size > self._largest and size != math.inf:
            self._largest = size
        self._scale = self._scale or self.scale_of_inputs()
        self._compared += 1
        scale = self._largest + self._scale
        if gap < 0.01 * scale:
            if self._ends_search((op, y == 0), self._compared, x - y, op, a, b):
                return
            if is_branch and gap < 2 * TOLERANCE and self._is_between(op, result, a, b, x, y):
                return
        if is_branch and (gap <= nearness * scale or size <= TOLERANCE or isinstance(result, Box)):
            self._branch(op, result, a, b, nearness, scale)

    def _ends_search(
        self, key: Hashable, time: int, gap: float, op: Operation, a: Operand, b: Operand
    ) -> bool:
        """Look for a search in an ordering that is close. Whether its values show one."""
        width, is_steering = self._searches.hear(key, time, gap)
        if (width is None and not is_steering) or (frame := self._decider(op, a, b)) is None:
            return False
        topic = Topic.of(frame, "search")
        if width is None or is_steering:
            gaps = np.abs(for_check(a) - for_check(b))
            self._suspect(self.tie(topic, a, b, np.True_, gaps / COARSE))
        else:
            tied = np.abs(concrete(a) - concrete(b)) <= width
            self._suspect(self.tie(topic, a, b, tied, width / SEARCH))
        return width is not None

    @functools.cached_property
    def _searches(self) -> Searches:
        return Searches()

    def _mask(self, op: Operation, result: Any, a: Operand, b: Operand, x: Plain, y: Plain) -> None:
        """An ordering of arrays follows the convention at kinks, but for a search or a band."""
        if not result.size or x.dtype.kind == "c" or y.dtype.kind == "c":
            return
        self._masks += 1
        for end in (0, -1) if x.ndim and y.ndim else (0,):  # a search goes on in every element
            u, v = x.item(end), y.item(end)
            if abs(u - v) < 0.01 * (1 + abs(u)):
                self._ends_search((op, end, result.shape), self._masks, u - v, op, a, b)
        if not (0 < u <= FINE or 0 < v <= FINE):
            return
        for size, values, bound in ((a, x, y), (b, y, x)):
            if not (0 < bound.max() <= FINE and self._has(size)):
                continue
            if values.min() < 0 or (frame := self._decider(op, a, b)) is None:
                continue
            within = for_check(result)
            within = within if (op.function in _LESSER) == (size is a) else ~within
            if (found := purpose(frame)).needs_all:
                within = np.all(within)
            elif bound.ndim or not found.is_of_length:
                continue  # a plain mask
            if has_ties(within) and (found.is_of_length or self._is_size(size)):
                self._band(frame, size, b if size is a else a, within)

    def _has(self, value: Operand) -> bool:
        return self.owns(value)

    def _is_size(self, value: Operand) -> bool:
        return self.owns(value) and self.is_magnitude(value)

    def _is_between(
        self, op: Operation, result: object, a: Operand, b: Operand, x: float, y: float
    ) -> bool:
        """Whether this completes `-tolerance < u < tolerance`, around any whole number."""
        u, value, bound = (a, x, y) if self._has(a) else (b, y, x)
        (last, other), self._bounded = self._bounded, (concrete(u), bound)
        if last is not concrete(u) or not min(bound, other) < value < max(bound, other):
            return False
        band, centre = abs(bound - other) / 2, round(value)
        if abs(bound + other - 2 * centre) > band / 1000 or not (frame := self._decider(op, a, b)):
            return False
        suspects(for_check(result))
        self._band(frame, u, band, np.True_)
        return True

    def _branch(
        self, op: Operation, result: object, a: Operand, b: Operand, nearness: float, scale: float
    ) -> None:
        """An ordering of scalars that may be a tie, now or in a replay."""
        if a is b or (frame := self._decider(op, a, b)) is None:
            return
        if self.made_object_arrays and callers.compares_an_array(frame):
            return
        x, y, result = float(concrete(a)), float(concrete(b)), for_check(result)
        smaller, bound = (a, b) if x < y else (b, a)
        widest = FINE if self._has(bound) else TOLERANCE
        if 0 <= min(x, y) < max(x, y) <= widest and self._is_size(smaller):
            suspects(result)
            self._band(frame, smaller, bound, np.True_)
        elif abs(x - y) <= nearness * scale:
            u, v = for_check(a), for_check(b)
            gap, size = abs(u - v), abs(u) + abs(v)
            # Two small numbers that are alike but well apart are in small units.
            tied = np.logical_or(gap <= nearness * size, gap > 0.9 * size)
            if isinstance(tied, Box) or tied:
                in_objects = self.made_object_arrays and objects.is_ordered_by_numpy()
                topic = Topic.of(frame, "objects" if in_objects else "branch")
                self._suspect(self.tie(topic, a, b, tied, gap / max(EDGE, 2 * precision_of(a, b))))
        elif isinstance(result, Box) and not self._is_settled:
            if not (result._trace.records or result._trace.has_members):
                return
            self._orderings = self._orderings or []
            # An array without axes may yet be written to.
            self._orderings.append(_Ordering(_scalar(a), _scalar(b), result, nearness * scale))

    def _band(self, frame: FrameType, u: Operand, bound: Operand, within: Mask) -> None:
        """`u` is within a tolerance. That is harmless if a long enough series is used there."""
        if purpose(frame).degree < order_of(u):
            widths = concrete(bound)
            band = float(widths.max() if type(widths) is np.ndarray else widths)
            noise = self._noise_at_zero(precision_of(u, 0))  # the band may be that of rounding
            needed = max(min(band / EDGE, self._leaving(band, 0)), noise)
            needed = needed if self._has(bound) else self._or_an_input(u, needed)
            self._suspect(self.tie(Topic.of(frame, "tolerance"), u, 0, within, needed))

    def _leaving(self, band: Any, centre: Any) -> Any:
        """The derivative that makes a band narrow. A search's last steps have far less."""
        if type(band) is float and type(centre) is int:
            return max(band / NARROW, NARROW * min(self._reach, 1.0))
        typical = np.where(centre != 0, centre, min(self._reach, 1.0))
        return np.maximum(band / NARROW, NARROW * typical)

    def _or_an_input(self, u: Operand, needed: Bound) -> Bound:
        """An input that is itself within a band around zero stands for zero, however it moves."""
        if self._small_inputs:
            sizes = np.abs(concrete(u))
            if not self._small_inputs.isdisjoint(sizes[sizes < FINE].tolist()):
                needed = np.minimum(needed, NARROW * np.abs(for_check(u)))
        return needed

    def equality(self, op: Operation, result: Any, a: Operand, b: Operand) -> None:
        if type(result) is np.bool_ and result == (op.function is np.not_equal):
            if type(x := concrete(a)) is np.float64 and self._largest < abs(x) < math.inf:
                self._largest = float(abs(x))
        elif a is b:
            self.nan(op, result, a)
        elif (type(b) is float and math.isinf(b)) or self._finds_extremes(op, result, a, b):
            return
        elif frame := self._with_ties(op, a, b, result, op.function is np.equal):
            self._equal(frame, a, b, for_check(result) == (op.function is np.equal))

    def _finds_extremes(self, op: Operation, result: Mask, a: Operand, b: Operand) -> bool:
        """Whether this is `x == x.max()` with no shared maximum, which moves at no point."""
        if op.function is not np.equal or not self.is_extreme(b, a):
            return False
        count = concrete(b).size
        return suspects(has_count.bind(for_check(result), least=count, most=count))

    def truth(self, op: Operation, result: Any, a: Operand, *_: object, **__: object) -> None:
        """`np.any(x)` and the like, which compare each element with zero."""
        if op.function is np.any and not self._with_ties(op, a, 0, result, False):
            return  # the zeros among other elements decide nothing
        if frame := self._with_ties(op, a, 0, zero := for_check(a) == 0):
            self._equal(frame, a, 0, zero)

    def truths(self, op: Operation, result: Any, a: Operand, b: Operand) -> None:
        for operand in filter(self._has, (a, b)):
            self.truth(op, result, operand)

    def membership(
        self, op: Operation, result: Any, element: Any, test_elements: Any, *_: object, **__: object
    ) -> None:
        """`np.isin`, where one side is constant."""
        for a, b in ((element, test_elements), (test_elements, element)):
            if self._has(a) and not any(map(self.owns, flatten(b)[0])):
                found = np.isin(for_check(a), map_leaves(for_check, b))
                if frame := self._with_ties(op, a, b, found):
                    self._suspect(self.tie(Topic.of(frame, "special"), a, 0, found))

    def nan(self, op: Operation, result: Any, a: Operand) -> None:
        """A test that finds a NaN is one for zero, if that came from dividing by zero."""
        if frame := self._with_ties(op, a, 0, result, op.function in (np.isnan, np.not_equal)):
            for top, bottom in self.divisions():
                tied = (for_check(top) == 0) & (for_check(bottom) == 0)
                if np.any(concrete(tied)):
                    self._suspect(self.tie(Topic.of(frame, "nan"), bottom, 0, tied))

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
            centre = np.abs(for_check(b))
            with np.errstate(all="ignore"):
                needed = self._leaving(for_check(atol) + for_check(rtol) * centre, centre)
            needed = needed if np.any(concrete(b)) else self._or_an_input(a, needed)
            self._equal(frame, a, b, for_check(result), needed)

    def _equal(
        self, frame: FrameType, a: Operand, b: Operand, tied: Mask, needed: Bound = 0.0
    ) -> None:
        is_stored = any(
            isinstance(x, (np.ndarray, np.generic)) and not self.owns(x) for x in (a, b)
        )
        kind = "trimmed" if frame_package(frame) == "numpy" else "memo" if is_stored else "special"
        topic = Topic.of(frame, kind)
        if self._has(a) and self._has(b) and _is_residue(concrete(a)):
            needed = np.maximum(needed, self._noise_at_zero(precision_of(a, b)))
        self._suspect(self.tie(topic, a, b, tied, needed))

    def _suspect(self, tie: Tie) -> None:
        self.take_up(tie.topic)
        self.suspect(tie)

    def _with_ties(
        self,
        op: Operation,
        a: object,
        b: object,
        mask: object,
        tied: bool = True,
        equated: bool = False,
    ) -> FrameType | None:
        """The decider, if there are ties. Counting is quicker, but guards only a user's."""
        if not isinstance(mask, Box):
            return self._decider(op, a, b, equated) if has_ties(mask, tied) else None
        frame = self._decider(op, a, b, equated)
        return frame if frame and has_ties(mask, tied) else None

    def _decider(
        self, op: Operation, a: object, b: object, equated: bool = False
    ) -> FrameType | None:
        """With `equated`, only a line counts that tests this function's result for equality."""
        frame = decider(op, not getattr(a, "shape", ()) and not getattr(b, "shape", ()))
        if frame is None or picks_no_result(frame) or is_batched(a) or is_batched(b):
            return None
        return None if equated and op.function.__name__ not in purpose(frame).equated else frame


def _guard_apart(a: Any, b: Any, result: Box, near: float) -> None:
    """Have a replay trace again at a tie. One comparison will do if a guard has fixed the side."""
    low, high = (a, b) if concrete(a) < concrete(b) else (b, a)
    margin = near / 100  # well within, so that the next trace does find a tie
    if not result._trace.has_decided(result):
        suspects(abs(a - b) <= margin)
        if 0 < concrete(low) <= TOLERANCE:  # the other may come within this tolerance
            suspects(result)
    elif type(high) is not TrackedScalar:
        suspects(low >= high - margin)
    elif type(low) is not TrackedScalar:
        suspects(high <= low + margin)
    else:
        suspects(high - low <= margin)


def unwatched(value: Array) -> Array:
    """An input, whose trace is to look for no ties since they are found in another way."""
    if isinstance(value, Box) and isinstance(value._trace, Watchful):
        value._trace.inputs = None
    return value


def _is_residue(x: object) -> bool:
    """Whether a number has only a few bits, as what is left when terms cancel does."""
    return isinstance(x, np.floating) and (256 * math.frexp(x)[0]).is_integer()


def _scalar(value: Operand) -> Operand:
    value = for_check(value)
    return np.copy(value)[()] if isinstance(value, np.ndarray) else value
