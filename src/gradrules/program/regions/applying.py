"""Putting a region that has just been captured onto the traces of its operands."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.core.levels import Box, concrete, is_tracked
from gradrules.core.snapshots import own_copy
from gradrules.core.stopping import stop_gradient
from gradrules.program.ir import Var
from gradrules.program.region import Region, Unroll, has_loop
from gradrules.program.regions.activity import dependent, varied
from gradrules.program.regions.running import RUN, transforming
from gradrules.program.regions.screening import screened
from gradrules.traces.tape import Tape
from gradrules.traces.ties import Tie, Topic, has_ties
from gradrules.traces.watchful import Watchful


def apply_region(region: Region, operands: Sequence[Any]) -> list[Any]:
    """Its results. Each is tracked, or traced, only if it would be in the unrolled code."""
    count, topics = len(region.outputs), list[Topic]()
    tracked = list(map(is_tracked, operands))
    moving = varied(region.body, itertools.compress(region.inputs, tracked))
    traced = dependent(
        region.body, [v for v, x in zip(region.inputs, operands, strict=True) if isinstance(x, Box)]
    )
    whole = region
    if watchers := list({trace: None for x in operands for trace, _ in _watching(x)}):
        with transforming(region) as new_tracer:
            whole, topics = screened(region, moving, watchers, new_tracer(True))
    results = RUN.bind(*operands, region=whole)
    for x in operands:
        while isinstance(x, Box):
            if isinstance(x._trace, Tape):
                x._trace.drops_elements = True  # an arm that is not taken passes on a zero
            x = x._value
    for topic, ties, total in zip(topics, results[count::2], results[count + 1 :: 2], strict=True):
        # A loop that is ready for ties also serves a point that has none, so it needs no guard.
        if (has_loop(region.body) and concrete(ties)) or has_ties(np.not_equal(ties, 0)):
            if not has_loop(region.body):  # the trace itself tells of it more exactly
                raise Unroll(region.origin, f"at {topic.site} a comparison is at a tie")
            _suspect(region, topic, total)

    def lowered(ref: object, value: Any) -> Any:
        """Without the boxes that it has only because another result needs them."""
        if type(ref) is not Var or ref not in traced:
            return own_copy(concrete(value))
        return value if ref in moving else stop_gradient(value)

    return list(map(lowered, region.outputs, results))


def _watching(value: Any) -> Iterator[tuple[Watchful, Any]]:
    while isinstance(value, Box):
        if isinstance(value._trace, Watchful) and value._trace.inputs is not None:
            yield value._trace, value
        value = value._value


def _suspect(region: Region, topic: Topic, total: Any) -> None:
    for trace, gap in _watching(total):
        if topic.kind != "nan":
            trace.take_up(topic)
            trace.suspect(Tie(topic, gap, 0, 1.0, 0.0))
        elif any(np.any((concrete(a) == 0) & (concrete(b) == 0)) for a, b in trace.divisions()):
            error = Unroll(region.origin, f"at {topic.site} a test for NaN may meet a 0 / 0")
            error.restarts = True  # the trace has now forgotten those divisions
            raise error
