"""Calling users' code in a replay, with copies of its arrays as it had when it was traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.loans import Loan, is_array, lend, was_overwritten
from gradrules.callstack import PACKAGE, package_of
from gradrules.core.containers import COMMON_LEAVES, LEAF, Structure, flatten, flatten_data
from gradrules.core.forms import is_sparse
from gradrules.core.levels import Box
from gradrules.core.snapshots import identical
from gradrules.core.values import Function, Plain
from gradrules.custom.watch import Watch
from gradrules.errors import name_of
from gradrules.program.ir import GuardMiss, Step, Var


def recorded_parts(value: object) -> tuple[list[Any], Structure]:
    """The leaves of a call's argument. A container with no arrays or boxes keeps its identity."""
    leaves, structure = flatten(value)
    if not any(isinstance(leaf, (Box, np.ndarray, float)) for leaf in leaves):
        return [value], LEAF
    return leaves, structure


class Matrices:
    """Constant sparse matrices as they were at each call. Calls share one that is unchanged."""

    def __init__(self) -> None:
        self._latest: dict[int, Any] = {}

    def snapshot(self, matrix: Any) -> object:
        earlier = self._latest.get(id(matrix))
        if earlier is not None and type(earlier) is type(matrix):
            (old, form), (new, present_form) = flatten_data(earlier), flatten_data(matrix)
            if form == present_form and all(map(identical, old, new)):
                return earlier
        self._latest[id(matrix)] = matrix.copy()
        return self._latest[id(matrix)]


class GivenObjects:
    """A replay gives a call its objects as they are last, so the traced code must leave them be."""

    def __init__(self) -> None:
        self._watches: dict[int, tuple[Watch, Step]] = {}
        self._conflict = ""

    def before(self, step: Step) -> None:
        for each in _objects_of(step):
            if id(each) in self._watches:
                watch, earlier = self._watches.pop(id(each))
                names = watch.assigned_by_others()
                self._note(names or ["an argument"] * watch.has_other_contents(), earlier)

    def after(self, step: Step) -> None:
        for each in _objects_of(step):
            rule = getattr(getattr(step.op, "__self__", None), "rule", None)
            roots = each, getattr(rule, "function", step.op)
            self._watches[id(each)] = Watch(lambda roots=roots: roots, ()), step

    def conflict(self) -> str:
        """At the end of the trace: what no replay could do, if anything."""
        for watch, step in self._watches.values():
            self._note(watch.assigned_by_others(), step)
        self._watches.clear()
        return self._conflict

    def _note(self, names: list[str], step: Step) -> None:
        if names and step.keep and not self._conflict:
            self._conflict = f"it changes {names[0]} after the call at {step.line} has read it"


def _objects_of(step: Step) -> list[object]:
    return [
        leaf
        for leaf in flatten((tuple(step.args), step.kwargs))[0]
        if type(leaf) not in COMMON_LEAVES and package_of(type(leaf)) != PACKAGE
        if not is_sparse(leaf)
    ]


def writing_the_same(function: Function, contents: list[Plain]) -> Function:
    """For a call whose arrays were left with these contents, which became constants."""
    expected = [np.array(array) for array in contents]

    def call(*args: object, **kwargs: object) -> object:
        arrays = list(filter(is_array, flatten((args, kwargs))[0]))
        result = function(*args, **kwargs)
        if not all(map(identical, arrays, expected)):
            raise GuardMiss
        return result

    call.__name__ = name_of(function)
    return call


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
