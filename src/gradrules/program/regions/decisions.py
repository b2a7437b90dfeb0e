"""The comparisons in a region that the user's code made, and whose ties so matter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradrules.core.operands import is_inexact, shape_of
from gradrules.core.operation import Operation
from gradrules.program.ir import Step
from gradrules.program.region import copy_of
from gradrules.traces.deciders import decider, picks_no_result, steers
from gradrules.traces.purposes import Purpose, purpose
from gradrules.traces.ties import Topic


class Decision(Step):
    __slots__ = ("purpose", "topic")
    purpose: Purpose
    topic: Topic  # but for its kind


def as_decision(step: Step, op: Operation, args: Sequence[object]) -> Step:
    """The step that is being recorded, marked if it is one."""
    if not any(map(is_inexact, args[:2])):
        return step
    frame = decider(op, not any(map(shape_of, args[:2])))
    if frame is None or picks_no_result(frame):
        return step
    decision: Any = copy_of(step, Decision)
    decision.purpose = purpose(frame)._replace(steers=steers(frame))
    decision.topic = Topic.of(frame, "")
    return decision  # type: ignore[no-any-return]
