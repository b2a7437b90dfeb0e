"""Kinks, and the sizes that have one at zero: `abs(u)`, norms, distances and roots.

The slope at a kink is a convention. That has two costs, which are dealt with here.

- It hides motion: `norm(w) == 0` flips as `w` moves, though the slope is 0. So does a square.
  When a trace asks whether a tie moves, `off_zero` gives it the slope from beside the zero.
- It has no derivative. Under two derivatives a size that is zero remembers its square, which is
  smooth, so `norm(w) ** 2` is right. Any other use of the kink that reaches the result is told.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.arrays.views import was_written
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, is_tracked, recording_trace
from gradrules.core.linear_maps import Derivative, ElementwiseRule
from gradrules.core.operands import dtype_of, is_inexact, shape_of
from gradrules.core.operation import Operation
from gradrules.core.snapshots import snapshot
from gradrules.core.telling import for_check
from gradrules.core.values import Array, DType, Mask, Operand, Plain, Shape
from gradrules.errors import user_site
from gradrules.traces.deciders import is_deriving
from gradrules.traces.ties import TOLERANCE, Tie, Topic, has_ties, is_batched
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
    # on it: the softmax of `z - z.max()` does not. That is tested to second order.
    always: bool


class _Size(NamedTuple):
    """A value that is `factor * sqrt(square)`, but for a sign."""

    value: Box  # one level down. Keeping it keeps its id unique.
    square: Array
    factor: Operand = 1


class Kinked(Watchful):
    """A trace that looks for kinks too."""

    sizes_at_zero: dict[int, _Size] | None = None

    def suspect_corner(self, corner: Corner) -> None:
        """Find whether the function's result uses a kink that moves, by the time of `moving`."""
        raise NotImplementedError

    def past_kinks(
        self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        """The result of a call that has a `kink`, or of any once there are `sizes_at_zero`."""
        if not is_tracked(getattr(result, "_value", None)) or is_batched(result):
            return result
        if self.sizes_at_zero and any(sizes := [self._size(arg) for arg in args]):
            if (square := self._square(op, args, sizes)) is not None:
                smooth = np.where(args[0] == 0, square.astype(result.dtype), result)
                return smooth if smooth.shape else smooth[()]
            if (size := self._carried(op, args, kwargs, sizes)) is not None:
                self.sizes_at_zero[id(result._value)] = _Size(result._value, *size)
        if op.traits.kink is not None and result.size:
            self._meet(op, args, kwargs, result)
        return result

    def _meet(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any], y: Any) -> None:
        kink = op.traits.kink
        assert kink is not None
        at = kink.at(*map(for_check, (y, *args)), **kwargs)
        recorder = None if at is None else recording_trace()
        if at is None or (recorder is None and not has_ties(at)) or is_deriving():
            return
        is_met = has_ties(at)
        # A `Program` or exported C has no guard for this, so it must serve any point.
        is_unguarded = recorder is not None and not recorder.checks
        if kink.square is not None and (is_met or is_unguarded):
            with np.errstate(all="ignore"):
                square = kink.square(*args, **kwargs)
            if square is not None:
                self.sizes_at_zero = self.sizes_at_zero or {}
                self.sizes_at_zero[id(y._value)] = _Size(y._value, snapshot(square))
        if is_met and self.inputs is not None and not kink.is_steep:
            with np.errstate(all="ignore"):
                other = 0 if kink.other is None else kink.other(y, *args, **kwargs)
            self.take_up(topic := Topic(user_site(), "kink"))
            always = kink.other is None or _depth(y) > 2
            self.suspect_corner(Corner(y, self.tie(topic, y, other, concrete(at)), always))

    def _size(self, arg: object) -> _Size | None:
        assert self.sizes_at_zero is not None
        is_intact = self.owns(arg) and not was_written(arg)
        return self.sizes_at_zero.get(id(arg._value)) if is_intact else None  # type: ignore[attr-defined]

    def _square(self, op: Operation, args: Sequence[Any], sizes: list[_Size | None]) -> Any:
        """The smooth form of a square or an even power of a size, else None."""
        first, last = sizes[0], sizes[-1]
        if first is None:
            return None
        if op.function is np.multiply and last is not None and last.square is first.square:
            return first.square * first.factor * last.factor
        power = 2 if op.function is np.square else 0
        if op.function in (np.power, np.float_power) and not isinstance(args[1], Box):
            power = 0 if shape_of(args[1]) or dtype_of(args[1]).kind == "c" else args[1]
        if power <= 0 or power % 2:
            return None
        square = first.square * first.factor * first.factor
        return square if power == 2 else np.power(square, power // 2)

    def _carried(
        self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any], sizes: list[_Size | None]
    ) -> tuple[Array, Operand] | None:
        """The square and the factor of a size that is scaled, or whose elements are moved."""
        first, last = sizes[0], sizes[-1]
        if op.function in (np.multiply, np.divide) and first is not None and last is None:
            return first.square, op.function(first.factor * dtype_of(args[0]).type(1), args[1])
        if op.function is np.multiply and first is None and last is not None:
            return last.square, last.factor * snapshot(args[0])
        if first is None or any(map(is_inexact, args[1:])):
            return None
        if op.function is np.negative:
            return first.square, -first.factor
        if op.function is np.copy:
            return first.square, first.factor
        if op.traits.view and op.traits.rearranges and dtype_of(args[0]).kind == "f":
            square = first.square * first.factor * first.factor
            return op.bind(np.broadcast_to(square, args[0].shape), *args[1:], **kwargs), 1
        return None


def hand_down(topic: Topic, slope: Array, at: Mask, noise: float) -> None:
    """Have the next derivative tell of a kink, if it finds that a slope of zero moves."""
    if isinstance(slope, Box) and isinstance(trace := slope._trace, Watchful):
        if trace.inputs is not None and trace.closed is None and np.any(at):
            trace.take_up(topic)
            trace.suspect(Tie(topic, slope, 0, np.where(at, 0.0, np.inf), noise))


def _depth(value: object) -> int:
    """Under how many derivatives a value is."""
    return value._trace.differentiates + _depth(value._value) if isinstance(value, Box) else 0
