"""The loop IR: what a kernel does at each index of a box, before the loops have an order."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gradrules.core.values import DType, Shape

LOOK_UP = "{0}[{1}]"
START = {"sum": "0", "max": "-INFINITY", "min": "INFINITY", "any": "0", "all": "1"}
COMBINE = {
    "sum": "{0} + {1}",
    "max": "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
    "min": "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
    "any": "{0} | {1}",
    "all": "{0} & {1}",
}


class Action(enum.IntEnum):
    PREFETCH = enum.auto()  # of the elements that lie `text` further on
    # These give a value.
    LOAD = enum.auto()
    ADDRESS = enum.auto()  # of memory that is used at any position
    COMPUTE = enum.auto()  # `text` is a template
    # These have an effect.
    STORE = enum.auto()
    REDUCE = enum.auto()  # `text` names it; it runs along the axes that do not move its access
    PRODUCT = enum.auto()  # the sum of the products of two accesses, into a third
    RUN = enum.auto()  # `text` is C in which @0, @1, ... are the arguments; turns keep their order


class Element(NamedTuple):
    """The element `origin + strides @ index` of a buffer."""

    buffer: Any  # a Buffer, or in a bound nest the number of a pointer
    origin: Any  # an int, or in a region an Affine
    strides: Shape
    drift: tuple[str, int] | None = None  # in a band: a variable that moves it too, and how far


class Instruction(NamedTuple):
    action: Action
    dtype: DType
    text: str = ""
    args: tuple[int, ...] = ()  # earlier statements
    accesses: tuple[Element, ...] = ()  # an effect writes the last
    updates: bool = False  # an effect adds to what is there; an address is written through

    @property
    def writes(self) -> bool:
        return self.action > Action.COMPUTE or self.updates


class Nest(NamedTuple):
    """Instructions that run at each index of a box. Only a RUN cares in which order."""

    starts: Shape
    lengths: Shape
    statements: tuple[Instruction, ...]
    tile: tuple[int, int] | None = None  # in a band: the axis that is cut, and the longest piece

    @property
    def size(self) -> int:
        return math.prod(self.lengths)

    @property
    def is_ordered(self) -> bool:
        return any(statement.action is Action.RUN for statement in self.statements)

    @property
    def is_product(self) -> bool:
        """A PRODUCT is alone in its nest."""
        return self.statements[0].action is Action.PRODUCT

    def accesses(self) -> Iterator[tuple[Instruction, Element, bool]]:
        """Each access, after its instruction and before whether it is written."""
        for statement in self.statements:
            for i, access in enumerate(statement.accesses, 1):
                yield statement, access, statement.writes and i == len(statement.accesses)

    def first(self, access: Element) -> Any:
        """The element that an access picks at the box's first index."""
        return access.origin + sum(map(int.__mul__, access.strides, self.starts))

    def with_accesses(self, change: Callable[[Element], Element]) -> Nest:
        statements = [
            s._replace(accesses=tuple(map(change, s.accesses))) if s.accesses else s
            for s in self.statements
        ]
        return Nest(self.starts, self.lengths, tuple(statements), self.tile)


def moved_by(statements: tuple[Instruction, ...], axis: int) -> set[int]:
    """The positions of the instructions whose values change along an axis."""
    found: set[int] = set()
    for i, statement in enumerate(statements):
        if found.intersection(statement.args) or any(x.strides[axis] for x in statement.accesses):
            found.add(i)
    return found


def unrolled(statements: tuple[Instruction, ...], axis: int, times: int) -> tuple[Instruction, ...]:
    """Instructions that do at one index of an axis what these did at `times` of them."""
    result: list[Instruction] = []
    copies: list[list[int]] = []  # of each statement: one if it does not depend on the axis

    def add(statement: Instruction) -> int:
        result.append(statement)
        return len(result) - 1

    def moved(access: Element, turn: int) -> Element:
        strides = list(access.strides)
        origin, strides[axis] = access.origin + turn * strides[axis], times * strides[axis]
        return Element(access.buffer, origin, tuple(strides), access.drift)

    def copy(statement: Instruction, turn: int) -> Instruction:
        args = tuple([copies[i][turn % len(copies[i])] for i in statement.args])
        accesses = tuple([moved(access, turn) for access in statement.accesses])
        return statement._replace(args=args, accesses=accesses)

    for statement in statements:
        moves = any(access.strides[axis] for access in statement.accesses)
        if statement.action is Action.REDUCE and not moves:
            total, *terms = (copy(statement, turn).args[0] for turn in range(times))
            for term in terms:
                combine = COMBINE[statement.text]
                total = add(Instruction(Action.COMPUTE, statement.dtype, combine, (total, term)))
            copies.append([add(statement._replace(args=(total,)))])
        else:
            moves = moves or any(len(copies[i]) > 1 for i in statement.args)
            copies.append([add(copy(statement, turn)) for turn in range(times if moves else 1)])
    return tuple(result)
