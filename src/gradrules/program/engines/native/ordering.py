"""The loops of a nest: which are merged or unrolled, and which runs innermost, on vectors.

Prices are in about a processor's cycles. Only their ratios matter.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from gradrules.program.engines.native import templates
from gradrules.program.engines.native.loops import (
    LOOK_UP,
    Action,
    Instruction,
    Nest,
    moved_by,
    unrolled,
)

LANES = 8  # doubles in the widest vector
TINY = 36  # elements, whose loops the compiler unrolls and keeps in registers
_SHORT = 16  # the longest axis that is written out
_MAX_BODY = 160  # statements, beyond which unrolling only costs the compiler time
_WORTH_UNROLLING = 1024  # elements
_PAGE = 512  # doubles
_PRICE_OF_FUNCTION, _PRICE_OF_CALL, _PRICE_OF_TOTAL, _PRICE_OF_LOOP = 12, 30, 12, 3
_PRICE_OF_LOOK_UP = 1
Body = tuple[Instruction, ...]


class Dimension(NamedTuple):
    axis: int
    length: int  # the most that it can be
    bound: str  # its length in C

    @property
    def is_fixed(self) -> bool:
        return self.bound.isdigit()


def dimensions_of(nest: Nest) -> list[Dimension]:
    """The axes that need a loop. Two that walk all memory as one would are merged."""
    found = [Dimension(axis, n, str(n)) for axis, n in enumerate(nest.lengths)]
    if nest.tile is not None:
        axis, longest = nest.tile
        found[axis] = Dimension(axis, min(longest, nest.lengths[axis]), "count")
    walks = {access.strides for _, access, _ in nest.accesses()}
    merged: list[Dimension] = []
    for inner in (each for each in found if each.length > 1):
        if merged and inner.is_fixed:
            outer = merged[-1]
            if all(walk[outer.axis] == walk[inner.axis] * inner.length for walk in walks):
                length = merged.pop().length * inner.length
                count = str(length) if outer.is_fixed else f"{outer.bound} * {inner.length}"
                inner = Dimension(inner.axis, length, count)
        merged.append(inner)
    return merged


def arranged(nest: Nest) -> tuple[Body, list[Dimension]]:
    """The body, and the loops around it from the outermost."""
    statements, loops = nest.statements, dimensions_of(nest)
    if not loops or nest.is_ordered:
        return statements, loops
    loops.remove(inner := _innermost(statements, loops))
    if nest.size >= _WORTH_UNROLLING and not any(map(_is_function, statements)):
        for loop in loops[::-1]:
            if (times := _times_to_unroll(statements, loop, inner)) > 1:
                statements, rest = unrolled(statements, loop.axis, times), loop.length // times
                loops[loops.index(loop)] = Dimension(loop.axis, rest, str(rest))
    return statements, [*[loop for loop in loops if loop.length > 1], inner]


def _is_function(statement: Instruction) -> bool:
    return statement.text in templates.BLOCK_FUNCTIONS


def _times_to_unroll(statements: Body, loop: Dimension, inner: Dimension) -> int:
    """Unrolling keeps a total in registers, or lets neighbours in memory be read together."""
    most = min(_MAX_BODY // len(statements), _SHORT) if loop.is_fixed else 1
    walks = [(s.action, access.strides) for s in statements for access in s.accesses]
    if any(a is Action.REDUCE and walk[inner.axis] and not walk[loop.axis] for a, walk in walks):
        return next((n for n in (loop.length, 5, 4, 3, 2) if n <= most and not loop.length % n), 1)
    interleaves = any(0 < abs(walk[loop.axis]) < abs(walk[inner.axis]) for _, walk in walks)
    return loop.length if interleaves and loop.length <= min(most, 4) else 1


def _innermost(statements: Body, loops: list[Dimension]) -> Dimension:
    return min(loops[::-1], key=functools.partial(_price_of_element, statements))


def _price_of_element(statements: Body, inner: Dimension) -> float:
    for_vector, for_element, for_loop = 0.0, 0.0, _PRICE_OF_LOOP
    moving = moved_by(statements, inner.axis)
    for statement in statements:
        if statement.text == LOOK_UP:
            for_element += _PRICE_OF_LOOK_UP * (statement.args[1] in moving)
        elif statement.action is Action.COMPUTE:
            if (cost := templates.cost(statement.text)) >= templates.EXPENSIVE:
                for_element += _PRICE_OF_FUNCTION / LANES
                for_loop += _PRICE_OF_CALL
            else:
                for_vector += cost / 2
        for access in statement.accesses:
            weight, stride = 1 + statement.writes, abs(access.strides[inner.axis])
            if stride > 1:
                for_element += (weight + statement.writes) * (
                    0.25 if stride <= 4 else 0.5 if stride < _PAGE else 1.5
                )
            elif stride or statement.action is Action.REDUCE:
                for_vector += weight / 2
                for_loop += 0 if stride else min(_PRICE_OF_TOTAL, inner.length)
    whole, rest = divmod(inner.length, LANES)
    turns = whole + (rest if rest < LANES // 2 else rest - LANES // 2 + 1)
    return for_element + (for_vector * turns + for_loop) / inner.length


def price(nest: Nest) -> float:
    """The price of a whole nest, with its loops in their best order."""
    loops, statements = dimensions_of(nest), nest.statements
    if not loops:
        return len(statements)
    if nest.is_product:
        # Its vectors run along an axis on which two of its three arrays are contiguous.
        a, b, c = (access.strides for access in statements[0].accesses)
        fits = [x.length for x in loops if (a[x.axis], b[x.axis], c[x.axis]).count(1) > 1]
        waste = min((math.ceil(n / LANES) * LANES / n + 8 / n for n in fits), default=4)
        return nest.size * waste / (2 * LANES)
    return nest.size * min(_price_of_element(statements, loop) for loop in loops)
