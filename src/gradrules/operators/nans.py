"""Noticing a NaN in a derivative, and naming the operation that it came from."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.callstack import site_of
from gradrules.core import builtin
from gradrules.core.levels import Box, concrete, is_mapping, recording_trace, unrecorded
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.telling import for_check, suspects, tell
from gradrules.core.values import Mask, Parts
from gradrules.operators.limits import MaskedSweep, each, excused, per_member
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.ir import Step
from gradrules.traces.batch import Batch, in_any_member
from gradrules.traces.debug import NanSearch, Search, fault_in, is_debugging
from gradrules.traces.singular import Limits
from gradrules.traces.sweep import Masking
from gradrules.traces.tape import Tape

_MANY_ROWS, _SHORT_ROW = 128, 2048
_TRUE, _FALSE = np.True_, np.False_
_FAULT = "the derivative of the result is NaN though its value is finite"
_FIX = (
    "Keep the argument away from that point, drop those elements with np.where, or give the "
    "function around it a rule. `with gr.debug_nans():` raises an error in place of this."
)


def any_nan(x: Any) -> Mask:
    """The quickest test: `argmax` stops at a NaN, raises no flags and starts no threads."""
    if x.ndim:
        x = x.item(x.argmax()) if x.size else 0
    return _TRUE if x != x else _FALSE


def _lower_any_nan(low: Lowering, step: Step, x: Any) -> GraphNode:
    """Squares cannot cancel, so their sum is NaN only if one of them is."""
    node = low.complexes.numbers(x, x.dtype)
    squares, shape = low.map("{0} * {0}", node.dtype, node), node.shape
    if len(shape) > 1 and shape[0] >= _MANY_ROWS and math.prod(shape[1:]) <= _SHORT_ROW:
        squares = low.reduce("sum", squares, (0,), shape[1:])  # no sum then waits for the last
    total = low.reduce("sum", squares, tuple(range(len(squares.shape))), ())
    return low.map("{0} != {0}", np.dtype(bool), total)


builtin.constant(
    _ANY_NAN := operation(any_nan),
    lower=_lower_any_nan,
    batch=lambda batch, x: np.any(np.isnan(x._node), axis=tuple(range(1, x.ndim + 1))),
)


def shows_nan(parts: Parts) -> bool:
    """Whether any has a NaN. A `Program` gets no guard of it, since it could not trace again."""
    for part in parts:
        if type(part) is np.ndarray or type(part) is np.float64:
            if any_nan(part):
                return True
        elif part is not None and suspects(_ANY_NAN.bind(_all_members(part))):
            return not is_mapping() or _each_shows_nan(parts)
    return False


def _each_shows_nan(parts: Parts) -> bool:
    """The members of a `vmap` that have one part from those that have none."""
    return any(suspects(_ANY_NAN.bind(_all_tangents(part))) for part in parts if part is not None)


def _all_members(value: Mask) -> Mask:
    """`for_check`, with the whole stack in place of a member of any batch."""
    value = for_check(value)
    while isinstance(value, Box) and isinstance(value._trace, Batch):
        value = for_check(value._node)
    return value


def _all_tangents(value: Mask) -> Mask:
    """The same for batches of tangents only, so that the members of a `vmap` stay apart."""
    value = for_check(value)
    while isinstance(value, Box) and type(value._trace) is Batch:
        value = for_check(value._node)
    return value


def needs_masks(parts: Parts) -> bool:
    """`shows_nan`, but every program gets a guard, which is made of NumPy's functions."""
    if (recorder := recording_trace()) is None or recorder.checks:
        if is_mapping():  # masks do no harm to the members that need none
            return any(suspects(_ANY_NAN.bind(_all_members(x))) for x in parts if x is not None)
        return shows_nan(parts)
    return any(in_any_member(np.isnan(np.sum(part))) for part in parts if part is not None)


def report_pull(tape: Tape, found: Parts, sweep: MaskedSweep, skipped: Mask, tells: bool) -> None:
    """Search from the outputs to the inputs whose tangents are spoiled."""
    if _debugs(tape):
        spoiled = each(lambda g: ~np.isfinite(concrete(g)), found)
    else:
        spoiled = each(lambda g: np.isnan(g) & ~per_member(skipped, g), stop_gradient(found))
    if (tells or _debugs(tape)) and _any_is_set(spoiled):
        _report(tape, lambda masking: _only(spoiled, sweep(masking)), forward=False)


def report_push(
    tape: Tape,
    found: Parts,
    pull: Callable[[Parts, Masking], Parts],
    tangents: Parts,
    values: Parts,
    size: int | None,
) -> None:
    """Search from the inputs that move to the outputs whose tangents are spoiled."""
    if _debugs(tape):
        spoiled = each(lambda t: ~np.isfinite(concrete(t)), found)
    else:
        skipped = excused(tangents, size)
        spoiled = each(
            lambda t, y: np.isnan(t) & np.isfinite(y) & ~per_member(skipped, t),
            *stop_gradient((found, values)),
        )

    def anywhere(mask: Mask) -> Mask:
        return mask if size is None else np.any(mask, 0)

    if _any_is_set(spoiled):
        seeds = each(lambda mask: np.where(anywhere(mask), 1.0, 0.0), spoiled)
        moving = each(lambda t: anywhere(stop_gradient(t) != 0), tangents)
        _report(tape, lambda masking: _only(moving, pull(seeds, masking)), forward=True)


def _debugs(tape: Tape) -> bool:
    """A tape from before `debug_nans` began has not noted its calls."""
    return isinstance(tape.observer, NanSearch) and is_debugging()


def _any_is_set(masks: Parts) -> bool:
    return any(suspects(np.any(_all_tangents(mask))) for mask in masks if mask is not None)


def _only(masks: Parts, parts: Parts) -> Parts:
    pairs = zip(masks, parts, strict=True)
    return [np.where(mask, g, 0) for mask, g in pairs if mask is not None and g is not None]


def _report(tape: Tape, sweep: MaskedSweep, forward: bool) -> None:
    """Name the operation that spoils a sweep: in an error inside `debug_nans`, else in a warning.

    The sweep gives only the elements that matter.
    """
    watching = tape.observer
    search = watching if isinstance(watching, Search) and _debugs(tape) else Search()
    faults = ("NaN", "infinite") if search is watching else ("NaN",)
    with unrecorded(), tape.sweeping:
        # Roots are to blame only if nothing else is.
        limits = Limits(flattens_roots=fault_in(sweep(Limits())) in faults)
        tape.observer = search
        try:
            culprit = search.culprit(lambda: fault_in(sweep(limits)) in faults, forward)
        finally:
            tape.observer = watching
    if isinstance(search, NanSearch):
        raise search.error(culprit)
    if culprit is not None and hasattr(culprit.entry, "place"):
        cause = f"{culprit.name} has no finite derivative at its argument, so {_FAULT}"
        tell(cause, _FIX, site_of(culprit.entry.place))
    else:
        cause = _FAULT if culprit is None else f"{_FAULT}, starting in {culprit.name}"
        tell(cause, "Call it inside `with gr.debug_nans():` to find the operation and its line.")
