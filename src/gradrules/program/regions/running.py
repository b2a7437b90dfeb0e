"""A region as one operation: how it runs while a function is traced, and its derivatives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.containers import flatten
from gradrules.core.levels import Box, Fence, concrete, is_tracked, recording_trace
from gradrules.core.linear_maps import Derivative, Pulled, Wanted
from gradrules.core.operands import is_inexact
from gradrules.core.operation import operation
from gradrules.core.refusals import forget_since, next_serial
from gradrules.core.snapshots import snapshot
from gradrules.core.values import Function
from gradrules.errors import CompileError
from gradrules.program.engines.python_regions import TooLong, compile_region
from gradrules.program.ir import Block, GuardMiss, Step
from gradrules.program.region import (
    BOOL,
    Region,
    Require,
    StackLimitError,
    Unmet,
    Unroll,
    as_step,
    unrolled_length,
    walk,
    work_of,
)
from gradrules.program.regions.forward import MOVING_OUTPUTS, with_tangents
from gradrules.program.regions.reverse import ForwardPass
from gradrules.program.regions.saving import as_one_region
from gradrules.program.regions.tracer import RegionTracer, Uncapturable, fitted
from gradrules.program.tracer import MAX_STEPS, Tracer
from gradrules.traces.batch import Batch

_DEAR = 20_000  # steps
_BRIEF = 100_000_000  # operations, for which it does not pay to optimise the C
_QUICK = 30_000  # steps, which Python runs in the time that C takes to compile


def run_region(*operands: Any, region: Region) -> tuple[Any, ...]:
    """While a function is traced. An engine makes its own code of the step."""
    values = [
        np.asarray(x) if var.is_array else var.dtype.type(x) for var, x in _pairs(region, operands)
    ]
    try:
        with Fence(run_region, None):  # or its calls of primitives would be recorded
            return _run(region, values)
    except Unmet as unmet:
        step = unmet.step
        if not isinstance(step, Require):
            raise Unroll(region.origin, f"a check at {step.line} fails") from None
        error = Unroll(region.origin, f"at {step.line} {step.reason}", step.error)
        is_endless = any(getattr(each, "until", None) for each in walk(region.body))
        error.is_dear = is_endless or unrolled_length(region.body) > _DEAR
        error.guard_kind = step.kind
        raise error from None
    except GuardMiss:
        raise Unroll(
            region.origin, "an index, or the form of a result, is not as it must be"
        ) from None
    except (StackLimitError, Warning):
        raise
    except Exception as raised:
        raise Unroll(region.origin, f"it raises {type(raised).__name__}") from None


def _pairs(region: Region, operands: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(region.inputs, operands, strict=True)


def _run(region: Region, values: list[Any]) -> tuple[Any, ...]:
    """As Python while that is quicker than compiling, and else as C."""
    if (run := region.derived.get(run_region)) is None:
        may_compile = region.origin.compiles and not any(
            s.sealed and not s.pointer for s in walk(region.body)
        )
        is_long = region.origin.runs.are_long or unrolled_length(region.body) > _QUICK
        if not (may_compile and is_long):
            with contextlib.suppress(TooLong):
                return _quick(region, _QUICK if may_compile else None)(*values)  # type: ignore[no-any-return]
            region.origin.runs.are_long = True
        run = region.derived[run_region] = _native(region)
    return run(*values)  # type: ignore[no-any-return]


def _quick(region: Region, limit: int | None) -> Function:
    if _quick not in region.derived:
        region.derived[_quick] = compile_region(region, limit)
    return region.derived[_quick]  # type: ignore[no-any-return]


def _native(region: Region) -> Function:
    from gradrules.program.engines.native.engine import compile_native

    step: Step = as_step(run_region, region, region.inputs)
    program = Block(region.inputs, [step], list(step.outputs), flatten(tuple(step.outputs))[1])
    is_counted = all(getattr(each, "most", 0) is not None for each in walk(region.body))
    is_brief = is_counted and work_of(region.body) < _BRIEF
    try:
        return compile_native(program, runs_once=is_brief)[0]
    except CompileError:  # the replay's own engine tells of that
        return compile_region(region)


RUN = operation(run_region)


@builtin.linearized(RUN, varies=True)
def _run_rule(*operands: Any, region: Region) -> tuple[object, Derivative]:
    operands = tuple(map(snapshot, operands))
    results = RUN.bind(*operands, region=region)
    return results, _RegionDerivative(region, operands, results)


@contextlib.contextmanager
def transforming(region: Region) -> Iterator[Callable[[bool], RegionTracer]]:
    """Whatever goes wrong here would in the unrolled code too, which can say where and why."""
    outer, serial = recording_trace(), next_serial()
    try:
        if not isinstance(outer, Tracer):
            raise Uncapturable("its derivative is taken out of reach of the trace")
        yield lambda is_differentiated: RegionTracer(outer, is_differentiated)
    except Uncapturable as error:
        raise Unroll(region.origin, f"in its derivative, {error.reason}") from None
    except Exception as error:
        forget_since(serial)
        raise Unroll(
            region.origin, f"its derivative raises {type(error).__name__}: {error}"
        ) from None


class _RegionDerivative(Derivative):
    def __init__(self, region: Region, operands: Sequence[Any], results: Sequence[Any]) -> None:
        self.region, self.operands = region, operands
        self._is_finite = not _holds(np.isnan, results) and not _holds(np.isinf, results)

    def describe(self) -> str:
        return repr(self.region)[1:-1]

    def _is_nested(self, seeds: Sequence[Any]) -> bool:
        return any(is_tracked(_members(value)) for value in (*self.operands, *seeds))

    def push(self, tangents: Sequence[Any]) -> Sequence[Any]:
        region, moving = self.region, tuple(t is not None for t in tangents)
        seeds = [fitted(t, v.shape, v.dtype) for v, t in _pairs(region, tangents) if t is not None]
        key = (with_tangents, moving, self._is_nested(seeds))
        if key not in region.derived:
            with transforming(region) as new_tracer:
                region.derived[key] = with_tangents(region, moving, new_tracer(key[-1]))
        derived = region.derived[key]
        found = iter(RUN.bind(*self.operands, *seeds, region=derived)[len(region.outputs) :])
        return [next(found) if moves else None for moves in derived.derived[MOVING_OUTPUTS]]

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        found = iter(self._swept(g, None, wanted))
        return [None if like is None else next(found) for like in wanted]

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> Pulled:
        found = iter(results := self._swept(g, live, wanted))
        if self._is_finite and _holds(np.isnan, results) and not _holds(np.isnan, g):
            # A straight program can take limits there, or else name the operation.
            is_real = not getattr(recording_trace(), "has_stand_ins", False)
            if is_real and unrolled_length(self.region.body) < MAX_STEPS / 8:
                raise Unroll(self.region.origin, "its derivative has a NaN")
        pairs = [(None, None) if like is None else (next(found), next(found)) for like in wanted]
        return [tangent for tangent, _ in pairs], [mask for _, mask in pairs]

    def _swept(self, g: Sequence[Any], live: Sequence[Any] | None, wanted: Wanted) -> Any:
        region, seeds = self.region, []
        for i, part in enumerate(g):
            if part is not None:
                seeds += [part] if live is None else [part, fitted(live[i], part.shape, BOOL)]
        sources, is_nested = tuple(like is not None for like in wanted), self._is_nested(seeds)
        seeded, is_masked = tuple(part is not None for part in g), live is not None
        pass_key = (ForwardPass, sources, is_nested)  # sweeps with other seeds share that pass
        key = (pass_key, seeded, is_masked)
        if key not in region.derived:
            with transforming(region) as new_tracer:
                if pass_key not in region.derived:
                    region.derived[pass_key] = ForwardPass(region, sources, new_tracer(is_nested))
                sweep = region.derived[pass_key].backward(seeded, is_masked)
                whole = region.derived[key] = as_one_region(sweep)
                whole.derived[ForwardPass] = sweep  # for `merging`
        return RUN.bind(*self.operands, *seeds, region=region.derived[key])


def _members(value: Any) -> Any:
    """Of a batch all of them, and otherwise the value."""
    inner = value
    while isinstance(inner, Box):
        if type(inner._trace) is Batch and not is_tracked(value):
            return _members(inner._node)
        inner = inner._value
    return value


def _holds(test: np.ufunc, values: Sequence[Any]) -> bool:
    return any(np.any(test(concrete(_members(x)))) for x in values if is_inexact(x))
