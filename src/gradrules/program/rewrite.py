"""Building a changed program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Fence
from gradrules.core.operands import dtype_of, is_number, shape_of
from gradrules.core.values import Function
from gradrules.errors import ArgumentError, count, describe
from gradrules.program.ir import B, Block, Step, Var, guard, identity, substituted, vars_in
from gradrules.program.tracer import VerbatimTracer
from gradrules.tracked import box


def rewrite(program: B, change: Callable[[Step], Any]) -> B:
    renamed: dict[Var, Any] = {}
    steps: list[Step] = []
    for step in program:
        new = change(step)
        if new is None or new is step:
            added = [step]
        else:
            is_call = type(new) is tuple and new and callable(new[0])
            added, results = _traced(*new) if is_call else ([], flatten(new)[0])
            _check_forms(change, step, results)
            for var, result in zip(step.outputs, results, strict=True):
                if type(result) is not Var:
                    result = np.array(result) if var.is_array else var.dtype.type(result)
                elif (result.is_array, result.weak) == (var.is_array, var.weak):
                    renamed[var] = renamed.get(result, result)
                    continue
                added.append(Step(identity, (result,), {}, (var,)))
        for each in added:
            args = [substituted(arg, renamed) for arg in each.args]
            steps.append(each.replaced(args, substituted(each.kwargs, renamed)))
    outputs = [substituted(ref, renamed) for ref in program.outputs]
    changed = replace(program, steps=steps, outputs=outputs)
    check_made(changed, describe(change))
    return changed


def _traced(function: Function, *args: object) -> tuple[list[Step], list[Any]]:
    """The steps and results of a call, in the forms that engines expect. Values are made up."""
    random = np.random.default_rng(0)
    with Fence(function, None), VerbatimTracer() as tracer, np.errstate(all="ignore"):
        boxes = {}
        for var in vars_in(args):
            value = np.asarray(random.uniform(0.25, 0.75, var.shape)).astype(var.dtype)
            value.setflags(write=False)
            made_up = value if var.is_array else value.item() if var.weak else value[()]
            boxes[var] = box(made_up, tracer, var)
        part = tracer.finish(function(*substituted(args, boxes)))
    if any(step.op is guard for step in part):
        raise ArgumentError(
            f"{describe(function)} decides something from its arguments' values, which a rewrite "
            "does not know. Use np.where for a branch, and NumPy's functions in place of math's."
        )
    return part.steps, part.outputs


def _check_forms(change: Function, step: Step, results: list[Any]) -> None:
    if list(map(form_text, results)) != list(map(form_text, step.outputs)):
        raise ArgumentError(
            f"{describe(change)} replaced {step.name}, which gives "
            f"{list(map(form_text, step.outputs))}, with {list(map(form_text, results))}. Return "
            f"None, or {count(len(step.outputs), 'value')} of the same shape and dtype, or "
            "(f, *args)."
        )


def form_text(value: object) -> str:
    if type(value) is not Var and not is_number(value):
        return type(value).__name__
    return f"{dtype_of(value)} of shape {shape_of(value)}"


def check_made(program: Block, maker: str) -> None:
    try:
        program.check()
    except ValueError as error:
        raise ArgumentError(f"{maker} made a broken program: {error.args[0]}.") from None
