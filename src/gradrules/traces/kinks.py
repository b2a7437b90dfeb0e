"""Kinks, and the sizes that have one at zero: `abs(u)`, norms, distances and roots.

The slope at a kink is a convention. That has two costs, which are dealt with here.

- It hides motion: `norm(w) == 0` flips as `w` moves, though the slope is 0. So does a square.
  When a trace asks whether a tie moves, `off_zero` gives it the slope from beside the zero.
- It has no derivative. Under two derivatives a size that is zero remembers its square, which is
  smooth, so `norm(w) ** 2` is right. Any other use of the kink that reaches the result is told.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.arrays.views import was_written
from gradrules.callstack import stack, user_site
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, is_tracked, recording_trace, top_trace
from gradrules.core.linear_maps import Derivative, ElementwiseRule
from gradrules.core.operands import shape_of
from gradrules.core.operation import Operation
from gradrules.core.snapshots import snapshot
from gradrules.core.stopping import stop_gradient
from gradrules.core.telling import for_check
from gradrules.core.values import Array, DType, Mask, Operand, Plain, Shape
from gradrules.traces.deciders import is_deriving, is_on_behalf
from gradrules.traces.sizes import Size, carried, smoothed, where
from gradrules.traces.ties import TOLERANCE, Tie, Topic, has_ties, is_batched, order_of
from gradrules.traces.watchful import Watchful


@functools.cache
def _table() -> Plain:
    rng = np.random.default_rng(0)
    return np.array(rng.uniform(1, 2, 4099) * rng.choice([-1, 1], 4099))


def irregular(shape: Shape, dtype: DType, start: int = 0) -> Plain:
    """Numbers of size 1 to 2 in which no sum cancels. They are the same in each call."""
    places = np.arange(start, start + math.prod(shape)).reshape(shape)
    numbers: Plain = _table()[places % 4099]
    if dtype.kind == "c":
        numbers = numbers + 1j * _table()[(places + 2000) % 4099]
    return np.asarray(numbers.astype(dtype))


def may_be_zero(value: Plain) -> bool:
    """Whether an element is zero, or all may be within a tolerance."""
    if type(value) is not np.ndarray:
        return bool(abs(value) <= TOLERANCE)
    if not value.size or abs(value.item(0)) <= TOLERANCE:
        return value.size > 0
    return bool(np.count_nonzero(value if value.size < 256 else value != 0) < value.size)


def off_zero(
    op: Operation, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Plain, Derivative] | None:
    """Where the result of an operation that `vanishes` does so, and its derivative beside that."""
    assert op.derivative is not None
    values, kwargs = [concrete(arg) for arg in args], map_leaves(concrete, kwargs)
    places = op.traits.vanishes
    if isinstance(op.derivative, ElementwiseRule):
        zero = functools.reduce(np.logical_and, [values[i] == 0 for i in places])
        zero = zero & (op.function(*values, **kwargs) == 0) if np.any(zero) else zero
    elif op.traits.multilinear and any(np.any(values[i]) for i in places):
        return None
    else:
        zero = op.derivative.linearize(op, values, kwargs)[0] == 0
    if not np.any(zero):
        return None
    for i in places:
        beside = irregular(shape_of(values[i]), np.result_type(values[i], 1.0))
        beside = beside if beside.dtype.kind == "c" else np.abs(beside)  # in a root's domain
        values[i] = np.where(values[i] == 0, beside, values[i])[()]
    return zero, op.derivative.linearize(op, values, kwargs)[1]


class Corner(NamedTuple):
    """A kink that was met under two derivatives."""

    result: Box
    tie: Tie  # shaped like the result; it moves if the arguments cross the kink
    # Unless the result is `always` at fault where it is used, it is so only if the function depends
    # on it: the softmax of `z - z.max()` does not. That is tested to second order: the slope in
    # it must be zero, and stay so as the inputs move, however the tie is `shared`.
    always: bool


class Kinked(Watchful):
    """A trace that looks for kinks too."""

    # The rest exists once this is set, which takes two derivatives. Each key has ids of values one
    # level down, which stay unique since the entry keeps them.
    has_kinks = False
    _weights_used = 0
    _sizes: dict[int, tuple[Box, Size]]
    _calls: dict[object, tuple[Box, Sequence[object]]]  # the results of those at a kink
    _signs: list[tuple[Topic, Array, Plain]]  # the arguments of `np.sign`, and their zeros

    def suspect_corner(self, corner: Corner) -> None:
        """Find whether the function's result uses a kink that moves, by the time of `moving`."""
        raise NotImplementedError

    def shared(self, tie: Tie, weights: Plain) -> None:
        """Also see whether ties move if `tie.a` gains these multiples of the slopes of `b - a`."""
        raise NotImplementedError

    def past_kinks(
        self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        """The result of a call that has a `kink`, or of any once the trace `has_kinks`."""
        if not is_tracked(getattr(result, "_value", None)) or is_batched(result):
            return result
        if self.has_kinks and any(sizes := [self._size(arg) for arg in args]):
            with np.errstate(all="ignore"):
                if (smooth := smoothed(op, args, sizes, result)) is not None:
                    return smooth
                self._remember(result, carried(op, args, kwargs, sizes, result))
        if self.has_kinks and op.function is np.multiply:
            return self._weighted(args, result)
        if op.traits.kink is not None and result.size:
            return self._meet(op, args, kwargs, result)
        return result

    def note_sign(self, x: Any) -> None:
        """Hear of `np.sign(x)`. Its result is a plain array, so it is known again by its zeros."""
        if self.inputs is not None and not is_batched(x) and not _is_in_a_rule():
            if has_ties(for_check(x) == 0):
                self._begin()
                self._signs.append((_here(), snapshot(x), np.asarray(concrete(x) == 0)))

    def follows_any(self, values: Sequence[object]) -> bool:
        """Whether it must see each operation on these, for a kink that they come from."""
        return self.has_kinks and bool(self._signs or any(map(self._size, values)))

    def _begin(self) -> None:
        if not self.has_kinks:
            self.has_kinks, self._sizes, self._calls, self._signs = True, {}, {}, []

    def _meet(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any], y: Any) -> object:
        kink = op.traits.kink
        assert kink is not None
        if op.function in (np.maximum, np.fmax):
            self._meet_floor(args, y)
        at = kink.at(*map(for_check, (y, *args)), **kwargs)
        recorder = None if at is None else recording_trace()
        if at is None or (recorder is None and not has_ties(at)) or is_deriving():
            return y
        is_met = has_ties(at)
        # A `Program` or exported C has no guard for this, so it must serve any point.
        if not is_met and (kink.square is None or recorder is None or recorder.checks):
            return y
        self._begin()
        if (same := self._as_before(op, args, kwargs, y)) is not None:
            return same
        with np.errstate(all="ignore"):
            if kink.square is not None and (square := kink.square(*args, **kwargs)) is not None:
                self._remember(y, Size(snapshot(square)))
            if is_met and not kink.is_steep:
                self.corner(y, at, None if kink.other is None else kink.other(y, *args, **kwargs))
        return y

    def corner(self, y: Any, at: Mask, other: Operand | None) -> None:
        """`y` is on a kink `at` these elements: a tie with `other`, or else a zero of a size."""
        if self.inputs is None:
            return
        self._begin()
        topic, at, always = _here(), concrete(at), other is None or order_of(y) > 2
        self._suspect_at(y, self.tie(topic, y, 0 if other is None else other, at), always)
        if not always and isinstance(below := y._value._trace, Kinked) and below.inputs:
            weights = np.where(at, self.fresh_weights(y).real, 0)
            below.shared(below.tie(topic, y._value, self.open(other), at), weights)

    def fresh_weights(self, y: Box) -> Plain:
        """Irregular numbers that do not cancel earlier ones, as those of max and min might."""
        start, self._weights_used = self._weights_used, self._weights_used + math.prod(y.shape)
        return irregular(y.shape, concrete(y).dtype, start)

    def _suspect_at(self, y: Box, tie: Tie, always: bool = True) -> None:
        self.take_up(tie.topic)
        self.suspect_corner(Corner(y, tie, always))

    def _meet_floor(self, args: Sequence[Any], y: Box) -> None:
        """`np.maximum(norm(x), 1e-12)` stands for the size itself, whose slopes it hides."""
        size, floor = args if self.owns(args[0]) else args[::-1]
        if is_tracked(floor) or shape_of(floor) or is_batched(floor) or self.inputs is None:
            return
        if 0 < concrete(floor) <= TOLERANCE and has_ties(for_check(size) == 0):
            if self.is_magnitude(size) and not is_deriving():
                self._begin()
                self._suspect_at(y, self.tie(_here(), size, 0, concrete(size) == 0))

    def _as_before(
        self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any], y: Box
    ) -> object:
        """A copy of the result of the same call, so that the uses of its kink are seen together.

        They may cancel, as in `m + log(sum(exp(x - m)))`, or make a square.
        """
        if not all(type(x) in (int, float) or (self.owns(x) and not was_written(x)) for x in args):
            return None
        values = list(map(self.open, args))
        options = [str(value) for name, value in kwargs.items() if name != "keepdims"]
        names = [id(x) if isinstance(x, Box) else str(x) for x in values]
        key = (op, self.fingerprints, *options, *names)  # a checkpoint's run shares with no other
        first = self._calls.setdefault(key, (y, values))[0]
        if first is y or was_written(first):
            return None
        same: Any = first
        same = np.copy(same if first.shape == y.shape else same.reshape(y.shape))
        if isinstance(y, np.ndarray):
            return same
        self._remember(same := same[()], self._size(first))
        return same

    def _weighted(self, args: Sequence[Any], y: Any) -> object:
        """A product with a constant. Its zeros drop the other factor, unless they are signs."""
        x, weight = args if self.owns(args[0]) else args[::-1]
        if is_tracked(weight) or is_deriving() or not has_ties(for_check(weight) == 0):
            return y
        is_zero = np.asarray(concrete(weight) == 0)
        signs = [s for s in self._signs if s[2].shape == is_zero.shape and np.all(is_zero[s[2]])]
        for topic, signed, at in signs:
            # A factor that stays zero, as a soft threshold does, hides the sign's jump.
            gap = np.where(x == 0, x, signed)
            self._suspect_at(y, self.tie(topic, gap, 0, np.broadcast_to(at, y.shape)))
        return y if signs else where(weight == 0, stop_gradient(y), y)

    def _remember(self, y: Box, size: Size | None) -> None:
        if size is not None:
            self._sizes[id(y._value)] = y._value, size

    def _size(self, arg: object) -> Size | None:
        if not self.owns(arg) or was_written(arg):
            return None
        return self._sizes.get(id(arg._value), (None, None))[1]


def note_tie(y: Array, find: Callable[[], tuple[Array, Mask]]) -> None:
    """For a composite whose `y` has the mean of two slopes.

    `find` gives the same value with one of them, and the elements in which they differ.
    """
    if isinstance(y, Box) and isinstance(y._trace, Kinked) and is_tracked(y._value):
        other, at = find()
        if not is_batched(y) and not _is_in_a_rule() and has_ties(at):
            y._trace.corner(y, np.broadcast_to(concrete(at), y.shape), other)


def note_jump(
    y: Array, place: Any, at: Mask, kind: str, needed: Any = 0.0, always: bool = True
) -> None:
    """For a composite whose `y` jumps `at` these elements, if their `place` moves.

    `needed` is the least speed that counts, as in a `Tie`, and `always` is as in a `Corner`.
    """
    if is_batched(y) or _is_in_a_rule() or not has_ties(at):
        return
    place, at = np.broadcast_to(place, y.shape), np.broadcast_to(concrete(at), y.shape)
    while isinstance(y, Box):
        trace = y._trace
        if isinstance(trace, Kinked) and trace.inputs and top_trace([place]) is trace:
            trace._begin()
            trace._suspect_at(y, trace.tie(Topic(user_site(), kind), place, 0, at, needed), always)
        y, place = y._value, trace.open(place)


def _is_in_a_rule() -> bool:
    frames = itertools.takewhile(is_on_behalf, stack())
    return any(frame.f_code.co_name in ("push", "pull", "backward") for frame in frames)


def _here() -> Topic:
    return Topic(user_site(), "kink")


def hand_down(topic: Topic, slope: Array, at: Mask, noise: float) -> None:
    """Have the next derivative tell of a kink, if it finds that a slope of zero moves."""
    if isinstance(slope, Box) and isinstance(trace := slope._trace, Watchful):
        if trace.inputs is not None and trace.closed is None and np.any(at):
            trace.take_up(topic)
            trace.suspect(Tie(topic, slope, 0, np.where(at, 0.0, np.inf), noise))
