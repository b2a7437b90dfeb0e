"""Dropping steps that change nothing or repeat another.

An operation's `Traits.simplify` is given each of its steps. It returns the argument that the step
would only hand on, or None, and may instead make the step a cheaper one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gradrules.arrays.writes import with_set
from gradrules.core.containers import COMMON_LEAVES
from gradrules.core.operation import traits_of
from gradrules.program.ir import B, Step, Var, identity, substituted


def simplify(program: B) -> B:
    """Drop steps that change nothing, and merge those that repeat an earlier one."""
    renamed: dict[Var, Any] = {}
    seen: dict[Any, Step] = {}
    steps = []

    def rename(value: object) -> object:
        if type(value) is Var:
            return renamed.get(value, value)
        return value if type(value) in COMMON_LEAVES else substituted(value, renamed)

    for step in program.steps:
        if type(step.op) is np.ufunc and not step.kwargs and step.result is None:
            for arg in step.args:
                if type(arg) is not Var or arg in renamed:
                    break
            else:  # the usual step, which needs no more than a look-up
                if (earlier := seen.setdefault((step.op, step.keep, *step.args), step)) is step:
                    steps.append(step)
                    continue
        kwargs = {k: rename(v) for k, v in step.kwargs.items()} if step.kwargs else step.kwargs
        step = step.replaced([rename(arg) for arg in step.args], kwargs)
        is_apart = step.op is identity and step.keep  # for a checkpoint's second run
        if not (step.sealed or is_apart) and step.pointer is None:  # compiled code may have state
            if step.result is None and step.outputs:
                if (same := reduce_strength(step)) is not None:
                    renamed[step.outputs[0]] = same
                    continue
            key = (step.op, step.keep, *map(key_of, step.args), *map(key_of, kwargs.items()))
            earlier = seen.setdefault(key, step)
            if earlier is not step and all(map(alike, step.outputs, earlier.outputs)):
                renamed.update(zip(step.outputs, earlier.outputs, strict=True))
                continue
        steps.append(step)
    return replace(program, steps=steps, outputs=[rename(ref) for ref in program.outputs])


def reduce_strength(step: Step) -> Var | None:
    """The argument that a step only returns, if any."""
    if step.op is identity:
        source = step.args[0]
    elif step.op is with_set:
        source = step.args[2] if step.args[1] is Ellipsis else None
    else:
        rule = traits_of(step.op).simplify
        source = None if rule is None else rule(step)
    return source if type(source) is Var and alike(source, step.outputs[0]) else None


def first_argument(step: Step) -> object:
    """The `simplify` of an operation that changes nothing unless it changes shape or dtype."""
    return step.args[0]


def alike(a: Var, b: Var) -> bool:
    return type(a) is Var and (
        (a.shape, a.dtype, a.is_array, a.weak) == (b.shape, b.dtype, b.is_array, b.weak)
    )


def uniform(value: Any) -> Any:
    """The one number that a constant holds throughout, else None."""
    if type(value) is np.ndarray:
        return value.flat[0] if value.size == 1 or (value.size and not any(value.strides)) else None
    return value if isinstance(value, (int, float, np.number, np.bool_)) else None


def key_of(value: Any) -> Any:
    """Equal for arguments that are the same. It tells 1 from 1.0, and 0.0 from -0.0."""
    kind = type(value)
    if kind is Var:
        return value
    if kind is float or kind is np.float64:
        return kind, value or repr(value)
    if kind is tuple or kind is list:
        return kind, *map(key_of, value)
    if kind is slice:
        return kind, value.start, value.stop, value.step
    if kind is np.ndarray and value.nbytes <= 2048:
        return value.shape, value.dtype, value.tobytes()
    if kind is np.ndarray and not any(value.strides):
        return value.shape, value.dtype, value.flat[0].tobytes()
    if kind in (int, bool, str, complex) or isinstance(value, (np.generic, np.dtype)):
        return kind, repr(value)
    return id(value)
