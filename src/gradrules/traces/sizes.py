"""Sizes that remember their square, which is smooth at zero where they are not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.levels import Box, is_tracked
from gradrules.core.operands import dtype_of, is_inexact, shape_of
from gradrules.core.operation import Operation
from gradrules.core.snapshots import snapshot
from gradrules.core.telling import for_check
from gradrules.core.values import Array, Operand
from gradrules.traces.ties import has_ties

_SUMS = (np.sum, np.cumsum)  # of what `rearranges`, these add elements up


class Size(NamedTuple):
    """A value that is `factor * sqrt(square)`, but for a sign."""

    square: Array
    factor: Operand = 1

    def squared(self) -> Array:
        return self.square * self.factor * self.factor


Sizes = Sequence[Size | None]  # of the arguments of a call


def smoothed(op: Operation, args: Sequence[Any], sizes: Sizes, result: Array) -> Array | None:
    """The result without its kink, if it is a square or an even power of a size."""
    first, last, size = sizes[0], sizes[-1], args[0]
    if first is None:
        return None
    is_twice = len(sizes) == 2 and last is not None and last.square is first.square
    if is_twice and last is not None and op.function is np.multiply:
        square = first.square * first.factor * last.factor
    elif is_twice and last is not None and op.function is np.matmul and size.ndim == 1:
        at_zero = np.where(size == 0, first.square * first.factor * last.factor, 0)
        a, b = (np.where(size == 0, 0, arg) for arg in args)
        total: Array = a @ b + np.sum(at_zero).astype(result.dtype)
        return total
    else:
        power = 2 if op.function is np.square else 0
        if op.function in (np.power, np.float_power) and not isinstance(args[1], Box):
            power = 0 if shape_of(args[1]) or dtype_of(args[1]).kind == "c" else args[1]
        if power <= 0 or power % 2:
            return None
        square = first.squared() if power == 2 else np.power(first.squared(), power // 2)
    return where(size == 0, square.astype(result.dtype), result)


def where(condition: Operand, a: Operand, b: Operand) -> Array:
    """`np.where`, with a scalar for an array without axes."""
    chosen = np.where(condition, a, b)
    return chosen if chosen.shape else chosen[()]


def carried(
    op: Operation, args: Sequence[Any], kwargs: dict[str, Any], sizes: Sizes, result: Array
) -> Size | None:
    """The result as a size, if it is one that is scaled, or whose elements are moved."""
    first, last, function = sizes[0], sizes[-1], op.function
    if function in (np.multiply, np.divide) and first is not None and last is None:
        return Size(first.square, function(first.factor * dtype_of(args[0]).type(1), args[1]))
    if function is np.multiply and first is None and last is not None:
        return Size(last.square, last.factor * snapshot(args[0]))
    if first is not None and function in (np.negative, np.copy):
        return Size(first.square, first.factor if function is np.copy else -first.factor)
    if any(is_inexact(x) and dtype_of(x).kind == "c" for x in (result, *args)):
        return None
    if function in (np.add, np.subtract):
        size, shift = first or last, args[last is None]
        if size is None or is_tracked(shift) or not has_ties(for_check(shift) == 0):
            return None
        return Size(where(shift == 0, size.squared(), result * result))
    if function is np.where:
        return Size(np.where(args[0], *map(_square, args[1:], sizes[1:])))
    if op.traits.rearranges and function not in _SUMS:
        pairs = zip(args, sizes, strict=True)
        return Size(op.bind(*[_square(x, s) if is_inexact(x) else x for x, s in pairs], **kwargs))
    return None


def _square(value: Array, size: Size | None) -> Array:
    return value * value if size is None else size.squared()
