"""Calling a program step by step, on plain or tracked values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays import views
from gradrules.arrays.scratch import Scratch
from gradrules.arrays.writes import with_added, with_set
from gradrules.core.containers import flatten
from gradrules.core.levels import concrete, decide, holds_tracked, is_tracked, top_trace
from gradrules.core.operands import dtype_of, is_inexact, is_number, shape_of, unbox_objects
from gradrules.core.operation import is_internal, operation, traits_of
from gradrules.core.snapshots import own_copy
from gradrules.core.stopping import stop_gradient
from gradrules.core.telling import tell
from gradrules.custom.foreign import call_guarded
from gradrules.errors import ArgumentError, NoRuleError
from gradrules.program.ir import (
    Block,
    GuardMiss,
    Step,
    Var,
    axis_order,
    guard,
    identity,
    substituted,
)
from gradrules.program.sealed import call_lending


def evaluate(program: Block, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    values = _bind(program, args, kwargs)
    last = program._last_uses()
    for position, step in enumerate(program):
        try:
            results = outputs_of(step, run_step(step, values))
        except GuardMiss:
            raise ArgumentError(
                f"a guard of this program failed: at {step.line or step.name}, these arguments "
                "give another decision or shape than the traced ones did. Trace it again with "
                "them, use np.where for a branch, or use gr.prepare, which traces again by itself."
            ) from None
        for var, value in zip(step.outputs, results, strict=True):
            values[var] = value.item() if var.weak and top_trace((value,)) is None else value
        for var in step.inputs():
            if last[var] == position:
                values.pop(var, None)
    return program.structure.build(own_copy(substituted(ref, values)) for ref in program.outputs)


def _bind(program: Block, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Var, Any]:
    expected, structure, orders = program.parameters
    leaves, given = flatten((args, dict(sorted(kwargs.items()))))
    paths = [f"{'args' if path[1] == '0' else 'kwargs'}{path[3:]}" for path in structure.paths()]
    if given != structure:
        raise ArgumentError(
            f"this program takes arguments with the parts {paths}, in the containers that it was "
            "traced with. Pass those, or trace it again."
        )
    values = {}
    for leaf, ref, path in zip(leaves, expected, paths, strict=True):
        leaf = unbox_objects(leaf.buffer if type(leaf) is Scratch else leaf)
        if type(ref) is not Var:
            if leaf is ref or (type(leaf) is type(ref) and leaf == ref):
                continue
            wanted, found = f"the constant {ref!r}", repr(leaf)
        elif not is_number(leaf):
            wanted, found = repr(ref), f"a {type(leaf).__name__}"
        elif (shape_of(leaf), dtype_of(leaf)) != (ref.shape, ref.dtype):
            wanted = f"{ref.dtype} of shape {ref.shape}"
            found = f"{dtype_of(leaf)} of shape {shape_of(leaf)}"
        elif ref in orders and orders[ref] != axis_order(concrete(leaf)):
            wanted, found = "an array whose memory order matters", "in another order"
        else:
            values[ref] = leaf
            continue
        raise ArgumentError(
            f"this program was traced with {path} as {wanted}, but now it is {found}. Trace it "
            "again, or use gr.prepare, which does so by itself."
        )
    return values


def run_step(step: Step, values: dict[Var, Any]) -> Any:
    op = step.op
    args = [substituted(arg, values) for arg in step.args]
    kwargs = {name: substituted(value, values) for name, value in step.kwargs.items()}
    if op is guard:
        if is_tracked(args[0]) and is_inexact(args[0]):
            tell(
                f"this program holds only for the very value that {step.line or 'its function'} "
                "took as a plain number, and has no derivative through that",
                "Differentiate the function first and trace the result, or remove the conversion.",
            )
        return guard(decide(args[0]), args[1])
    if op is identity:
        return args[0]
    if op is with_set or op is with_added:
        return views.assign(np.copy(args[0], order="C"), args[1], args[2], op is with_added)
    if op is operator.getitem:
        return views.getitem(*args)
    if op is stop_gradient or not is_internal(op):
        return call_lending(step, *args, **kwargs) if step.lent else op(*args, **kwargs)
    if not step.sealed and (operation(op).derivative is not None or traits_of(op).constant):
        return operation(op).bind(*args, **kwargs)
    if step.sealed and holds_tracked((args, kwargs)):
        raise NoRuleError(
            f"this program calls {step.name}, which cannot be differentiated again as a step. "
            "Differentiate the function first, and trace the result."
        )
    if step.lent:
        if (top := top_trace(flatten(args)[0])) is None:
            return call_lending(step, *args, **kwargs)
        return call_guarded(functools.partial(top.process_primitive, op), args, kwargs)[0]
    return operation(op).run_whole(args, kwargs)


def outputs_of(step: Step, result: object) -> list[Any]:
    if step.result is None:
        if step.outputs and type(result) in (float, complex, int, bool):
            result = step.outputs[0].dtype.type(result)
        return [result] if step.outputs else []
    if (leaves := step.result.structure.leaves_of(result)) is None:
        raise GuardMiss
    plain = step.result(step.result.structure.shell(map(concrete, leaves)))
    found = [x for x, ref in zip(leaves, step.result.leaves, strict=True) if type(ref) is Var]
    return [y if x is concrete(x) else x for x, y in zip(found, plain, strict=True)]
