"""Calling users' code in a replay, with copies of its arrays as it had when it was traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.loans import Loan, is_array, lend, was_overwritten
from gradrules.core.containers import LEAF, Structure, flatten
from gradrules.core.levels import Box
from gradrules.core.values import Function
from gradrules.program.ir import GuardMiss, Step, Var


def recorded_parts(value: object) -> tuple[list[Any], Structure]:
    """The leaves of a call's argument. A container with no arrays or boxes keeps its identity."""
    leaves, structure = flatten(value)
    if not any(isinstance(leaf, (Box, np.ndarray, float)) for leaf in leaves):
        return [value], LEAF
    return leaves, structure


def _array_parts(value: object) -> tuple[list[Any], Structure]:
    leaves, structure = flatten(value)
    return (leaves, structure) if any(map(is_array, leaves)) else ([value], LEAF)


def call_lending(step: Step, /, *args: object, **kwargs: object) -> object:
    """A write that tracing did not see is a miss, as only tracing can tell if it matters."""
    loan = Loan(args, kwargs, take_apart=_array_parts, orders=[order for order, _ in step.lent])
    result = step.op(*loan.args, **loan.kwargs)
    for (_, is_spare), is_written in zip(step.lent, loan.written(), strict=False):
        if is_written and not is_spare:
            raise GuardMiss
    return result


def lending(step: Step) -> Function | None:
    """The same as a function of the step's arguments, if it has no arrays in containers."""
    function, positions = step.op, [i for i, arg in enumerate(step.args) if _is_array(arg)]
    if len(positions) != len(step.lent):
        return None
    if not positions:
        return function
    orders = [(i, order) for i, (order, _) in zip(positions, step.lent, strict=True)]
    watched = [i for i, (_, is_spare) in zip(positions, step.lent, strict=True) if not is_spare]

    def call(*args: object, **kwargs: object) -> object:
        lent: Sequence[object] = [*args]
        for i, order in orders:
            lent[i] = lend(args[i], order)  # type: ignore[index]
        result = function(*lent, **kwargs) if kwargs else function(*lent)
        for i in watched:
            if was_overwritten(lent[i], args[i]):
                raise GuardMiss
        return result

    return call


def _is_array(arg: object) -> bool:
    return arg.is_array if type(arg) is Var else type(arg) is np.ndarray
