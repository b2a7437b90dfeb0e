"""Integers in a region: what is known of each, and the operations that indices need."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.values import Function
from gradrules.program.ir import Step, Var
from gradrules.program.region import INT, Affine, Ref

LARGEST = 2**62  # of Python's integers in a region, so that no sum of two overflows


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    def are_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high

    def joined(self, other: Bounds) -> Bounds:
        return Bounds(min(self.low, other.low), max(self.high, other.high))


@operation
def clamped(i: Any, *, most: int) -> Any:
    """`i` if it is from 0 to `most`, and else 0. So no access depends on a guard before it."""
    return i if 0 <= i <= most else np.int64(0)


builtin.constant(
    clamped,
    lower=lambda low, step, i, *, most: low.map(
        f"(uint64_t){{0}} <= {most} ? {{0}} : 0", INT, low.operand(i, INT)
    ),
)


@operation
def truncated(x: Any) -> Any:
    """`int(x)`, or 0 if that is out of range."""
    return np.int64(x) if abs(x) < LARGEST else np.int64(0)


builtin.constant(
    truncated,
    lower=lambda low, step, x: low.map(
        f"fabs({{0}}) < {float(LARGEST)} ? (int64_t){{0}} : 0", INT, low.operand(x)
    ),
)


class Integers:
    """Each integer scalar as a sum of others, with bounds that hold wherever it is defined."""

    def __init__(self) -> None:
        self._sums: dict[Var, Affine] = {}
        self._bounds: dict[Var, Bounds] = {}

    def affine(self, ref: Ref) -> Affine:
        return self._sums.get(ref, Affine(0, [(ref, 1)])) if type(ref) is Var else Affine(int(ref))

    def bounds(self, ref: Ref) -> Bounds:
        if type(ref) is not Var:
            return Bounds(int(ref), int(ref))
        return self._bounds.get(ref, Bounds(0, 1) if ref.dtype.kind == "b" else Bounds())

    def bound(self, var: Ref, bounds: Bounds) -> None:
        if type(var) is Var:
            known = self.bounds(var)
            self._bounds[var] = Bounds(max(known.low, bounds.low), min(known.high, bounds.high))

    def note(self, step: Step) -> None:
        """Hear of a step whose one output is an int64 scalar."""
        (var,), args = step.outputs, step.args
        if step.op is clamped.function:
            self._bounds[var] = Bounds(0, step.kwargs["most"])
        if step.kwargs or type(step.op) is not np.ufunc or not all(map(_is_integer, args)):
            return
        found = self._result_bounds(step.op, [self.bounds(arg) for arg in args])
        if found.are_within(-LARGEST, LARGEST):  # else it may have wrapped around
            self._bounds[var] = found
        sums = [self.affine(arg) for arg in args]
        if step.op in (np.add, np.subtract):
            self._sums[var] = sums[0] + sums[1] * (1 if step.op is np.add else -1)
        elif step.op is np.negative:
            self._sums[var] = sums[0] * -1
        elif step.op is np.multiply and not (sums[0].terms and sums[1].terms):
            varying, fixed = sums if sums[0].terms else sums[::-1]
            self._sums[var] = varying * fixed.constant

    def _result_bounds(self, ufunc: np.ufunc, given: list[Bounds]) -> Bounds:
        if ufunc is np.remainder and given[1].low > 0:
            return Bounds(0, given[1].high - 1)
        if ufunc is np.floor_divide and given[1].low <= 0:
            return Bounds()
        if ufunc not in _MONOTONE or not all(b.are_within(-LARGEST, LARGEST) for b in given):
            return Bounds()
        corners = list(itertools.starmap(_MONOTONE[ufunc], itertools.product(*given)))
        return Bounds(min(corners), max(corners))


# Their extremes are at the corners of their arguments' bounds.
_MONOTONE: dict[object, Function] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.floor_divide: operator.floordiv,
    np.maximum: max,
    np.minimum: min,
}


def _is_integer(ref: Ref) -> bool:
    return type(ref) is int or (getattr(ref, "dtype", None) == INT and not ref.shape)
