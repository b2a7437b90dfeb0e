"""The members of a `vmap` that cannot be batched, as one loop that `prepare` compiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core.containers import flatten_data
from gradrules.core.levels import recording_trace
from gradrules.core.operands import dtype_of, is_number, shape_of
from gradrules.core.transformed import Transformed
from gradrules.core.values import Function
from gradrules.operators.axes import Stack
from gradrules.operators.vmap import Member, Stacks, loop_compilers
from gradrules.overdubbing.following import followed
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.overdubbing.reading import readers
from gradrules.program.regions.tracer import Uncapturable


class _NotCaptured(BaseException):
    """The loop has begun to run as it is."""


class _Turn(Transformed):
    """One member's call, from arrays to arrays, which is all that the loop has to see of it."""

    def __init__(self, f: Function | None, member: Member, first: Stacks) -> None:
        """`f` is None until a capture asks for its own form of the function."""
        self._f, self._member, self._first = f, member, first

    def _around(self, change: Callable[[Function], Function]) -> Function:
        return _Turn(change(self._member.f), self._member, self._first)

    def __call__(self, *mapped: Any) -> list[Any]:
        recorder = recording_trace()
        if self._f is None or recorder is None or not recorder.has_stand_ins:
            raise _NotCaptured
        args, kwargs = self._member.arguments(mapped)
        leaves, structure = flatten_data(self._f(*args, **kwargs))
        if structure != self._first.structure or not all(map(_fits, leaves, self._first.leaves)):
            raise Uncapturable("its members have results of different forms")
        return leaves


def _fits(leaf: object, stack: Stack) -> bool:
    return is_number(leaf) and (shape_of(leaf), dtype_of(leaf)) == (stack.shape[1:], stack.dtype)


def _loop(turn: _Turn, stacks: Sequence[Stack], results: list[Stack], size: int) -> None:
    for i in range(1, size):
        leaves = turn(*[stack[i] for stack in stacks])
        for k in range(len(results)):
            results[k][i - 1] = leaves[k]


def _compiled(member: Member, stacks: Sequence[Stack], first: Stacks) -> Stacks | None:
    if not readers or recording_trace() is None or not all(map(is_number, first.leaves)):
        return None
    if isinstance(loop := followed(_loop), str):  # type: ignore[arg-type]
        return None
    size = len(stacks[0])
    results = [np.zeros((size - 1, *x.shape[1:]), x.dtype) for x in first.leaves]
    try:
        loop(_Turn(None, member, first), stacks, results, size)
    except _NotCaptured:
        return None
    return Stacks(list(map(twin_or_self, results)), first.structure)


loop_compilers.append(_compiled)
