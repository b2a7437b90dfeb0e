"""Choosing how a loop is interpreted: turn by turn, or once for all turns."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from gradrules.core.levels import Box
from gradrules.overdubbing.capture import flow, walks
from gradrules.overdubbing.capture.rows import TooNarrow
from gradrules.overdubbing.capture.state import Capture, Unsettled
from gradrules.overdubbing.capture.walks import Walk
from gradrules.program.region import walk as steps_in
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable

Visit: TypeAlias = Callable[[Any], Any]
SHORT = 8  # turns
_MOST_UNROLLED = 1500  # steps of a short loop
_MOST_FORCED = 12_000  # steps of one that cannot be captured as a loop
_MOST_PEELED = 2


class Short(BaseException):
    """What was to be captured has so few turns that it is not worth it."""


class _TooManySteps(NeedsConstant):
    pass


def repeat_over(capture: Capture, walk: Walk, visit: Visit, stops: bool) -> None:
    """With `stops`, a visit returns whether it is the last."""
    if capture.is_at_start and type(walk.count) is int and walk.count <= SHORT and not stops:
        raise Short
    capture.is_at_start = False
    lengths = [walks.length_of(capture, each) for each in walk.watched]

    def turn(index: Any) -> Any:
        stop = visit(walk.item(index))
        now = [walks.length_of(capture, each) for each in walk.watched]
        if any(
            a is not b and (isinstance(a, Box) or isinstance(b, Box) or a != b)
            for a, b in zip(lengths, now, strict=True)
        ):
            raise Uncapturable("it changes the length of the list that it runs over")
        return stop if stops else False

    repeat(capture, walk.count, turn, stops)


def repeat(capture: Capture, count: Any, turn: Visit, stops: bool) -> None:
    """`count` turns, or with None until one says that it is the last.

    It tries, in order: unrolling a short loop; a real loop, with ever more first turns taken apart;
    one that carries vectors of varying length; and, inside another loop, unrolling a long one.
    """
    is_known = not isinstance(count, Box)
    if count is None or (is_known and count <= SHORT):
        with contextlib.suppress(_TooManySteps, TooNarrow), capture.tentatively():
            return _unrolled(capture, count, turn, _MOST_UNROLLED)
    for peeled in range(_MOST_PEELED + 1):
        try:
            with capture.tentatively():
                return _as_loop(capture, count, turn, stops, peeled)
        except NeedsConstant as error:
            failure = error
            if not isinstance(error, Unsettled):
                break
    if capture.has_met_lengths and not capture.carries_lengths:
        capture.carries_lengths = True
        try:
            with contextlib.suppress(NeedsConstant), capture.tentatively():
                return _as_loop(capture, count, turn, stops, 0)
        finally:
            capture.carries_lengths = False
    if is_known and count is not None and count <= _MOST_FORCED and capture.depth:
        with contextlib.suppress(_TooManySteps), capture.tentatively():
            return _unrolled(capture, count, turn, _MOST_FORCED)
    raise failure


def _unrolled(capture: Capture, count: int | None, turn: Visit, most: int) -> None:
    steps, stop = capture.tracer.steps, False
    start = len(steps)
    for i in range(SHORT + 1 if count is None else count):
        stop = _unless(capture, stop, turn, i)
        if stop is True:
            return
        so_far = sum(1 for _ in steps_in(steps[start:]))
        is_open = count is None and isinstance(stop, Box)
        if is_open or (count != 1 and so_far * (count or i + 1) / (i + 1) > most):
            raise _TooManySteps("")
    if count is None:
        raise _TooManySteps("")


def _unless(capture: Capture, stop: Any, turn: Visit, index: Any) -> Any:
    return flow.branch(capture, stop, lambda: True, lambda: _nested(capture, turn, index))


def _nested(capture: Capture, turn: Visit, index: Any) -> Any:
    capture.depth += 1
    try:
        return turn(index)
    finally:
        capture.depth -= 1


def _as_loop(capture: Capture, count: Any, turn: Visit, stops: bool, peeled: int) -> None:
    """The first turns may be taken apart from the rest, as they often differ."""
    stop: Any = False
    for i in range(peeled):
        is_over = False if count is None else count <= i
        later = functools.partial(_unless, capture, stop, turn, i)
        stop = flow.branch(capture, is_over, lambda: True, later)

    def rest() -> None:
        turns = flow.Turns(count - peeled if peeled and count is not None else count, stops)
        flow.loop(capture, turns, lambda i: _nested(capture, turn, i + peeled if peeled else i))

    flow.branch(capture, stop, lambda: None, rest)
