"""Choosing how the arrays of a band lie in memory.

An array that is laid out *across* has the band's axis innermost, so that vectors run along that.
One that only the band uses can be *local*: it holds one tile, and each thread has its own.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from gradrules.core.values import Shape
from gradrules.program.engines.native.bands import Band, Task
from gradrules.program.engines.native.graph import Buffer, contiguous_strides
from gradrules.program.engines.native.loops import Action, Element, Instruction, Nest
from gradrules.program.engines.native.ordering import price
from gradrules.program.engines.native.slices import Slicing, layout

_MIN_REUSE = 3  # reads of each element, from which it pays to copy an array into another layout
_INT = np.dtype(np.int64)


class OpenLayouts:
    """The arrays that only kernels use, and whose layout no band has yet chosen or relied on."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.users: dict[Buffer, list[Task]] = defaultdict(list)
        for task in tasks:
            for buffer in task.touches:
                if isinstance(buffer, Buffer) and buffer.is_private:
                    self.users[buffer].append(task)
        self.constant_across = functools.cache(_constant_across)  # one copy serves all bands
        # Each step of a long trace may read the same array, and so ask the same question.
        self._fits: dict[tuple[Buffer, Slicing], bool] = {}

    def can_move(self, buffer: Buffer, slicing: Slicing) -> bool:
        """Whether it is open, and every access to it can be told in the slicing's indices."""
        if buffer not in self.users:
            return False
        if (buffer, slicing) not in self._fits:
            self._fits[buffer, slicing] = all(
                statement.action is not Action.ADDRESS and slicing.split(nest, access)
                for task in self.users[buffer]
                for nest in task.nests
                for statement, access, _ in nest.accesses()
                if access.buffer is buffer
            )
        return self._fits[buffer, slicing]


class BandLayout:
    """The arrays that one band could lay out anew. It can price that first, and then do it."""

    def __init__(self, band: Band, open_layouts: OpenLayouts) -> None:
        self._band, self._open = band, open_layouts
        self._slicings: dict[Buffer, Slicing] = {}  # of arrays whose slice i is used at index i
        for buffer, (use, *others) in band.uses.items():
            if not others and type(use[0]) is Slicing and use[1] == 0:
                self._slicings[buffer] = use[0]
        # These can change for all their kernels. The others would be copied for this band alone.
        self._movable = [x for x, s in self._slicings.items() if open_layouts.can_move(x, s)]
        self._copied = [x for x in self._worth_a_copy() if x not in self._movable]
        self.can_lie_across = bool(self._movable or self._copied)

    def _worth_a_copy(self) -> Iterator[Buffer]:
        reads: Counter[Buffer] = Counter()
        for nest, _ in self._band.nests():
            for _, access, _ in nest.accesses():
                reads[access.buffer] += nest.size
        for x, slicing in self._slicings.items():
            if x not in self._band.writes and slicing.inner > 1:
                if x.constant is not None or reads[x] >= _MIN_REUSE * math.prod(x.shape):
                    yield x

    def price(self, tile: int, across: bool) -> float:
        """Of running the band in such tiles."""
        layouts = {
            x: (self._slicings[x], x, layout(self._slicings[x], tile, True)[0])
            for x in ([*self._movable, *self._copied] if across else ())
        }
        return sum(
            price(_relaid(nest._replace(tile=(axis, tile)), layouts))
            for nest, axis in self._band.nests()
        )

    def apply(self, tile: int, across: bool) -> list[Nest]:
        """Change the kernels' accesses. Returns the copies to make first, tiled along axis 1."""
        band, users = self._band, self._open.users
        inside, has_tiles = set(band.tasks), tile < band.length
        for buffer in self._movable:
            is_local = has_tiles and inside.issuperset(users[buffer])
            if across or is_local:
                self._move(buffer, users.pop(buffer), tile if is_local else None, across)
        copies = []
        for buffer in self._copied if across else ():
            users.pop(buffer, None)
            slicing = self._slicings[buffer]
            if buffer.constant is None:
                new, units = self._move(buffer, band.tasks, tile if has_tiles else None, across)
                copies.append(_copying(buffer, slicing, new, units))
            else:
                new = self._open.constant_across(buffer, slicing)
                units = layout(slicing, slicing.length, True)[0]
                _redirect(band.tasks, buffer, (slicing, new, units))
        return copies

    def _move(
        self, buffer: Buffer, tasks: list[Task], tile: int | None, across: bool
    ) -> tuple[Buffer, Shape]:
        """Give these kernels new memory for an array, which with a `tile` is local."""
        slicing, is_local = self._slicings[buffer], tile is not None
        units, size = layout(slicing, slicing.length if tile is None else tile, across)
        # Bytes among doubles would make the compiler's vectors eight times as long.
        new = Buffer((size,), _INT if is_local and buffer.dtype == bool else buffer.dtype)
        new.is_local = is_local
        _redirect(tasks, buffer, (slicing, new, units))
        return new, units


# An array's slicing, its new memory, and the strides there of the slicing's three indices.
Placement = tuple[Slicing, Buffer, Shape]


def _relaid(nest: Nest, placements: dict[Buffer, Placement]) -> Nest:
    def moved(access: Element) -> Element:
        found = placements.get(access.buffer)
        return access if found is None else found[0].relaid(nest, access, *found[1:])

    return nest.with_accesses(moved)


def _redirect(tasks: list[Task], old: Buffer, placement: Placement) -> None:
    for task in tasks:
        if old in task.touches:
            task.nests = [_relaid(nest, {old: placement}) for nest in task.nests]


def _copying(old: Buffer, slicing: Slicing, new: Buffer, units: Shape) -> Nest:
    source = Element(old, 0, contiguous_strides(slicing))
    load = Instruction(Action.LOAD, old.dtype, "", (), (source,))
    store = Instruction(Action.STORE, new.dtype, "", (0,), (Element(new, 0, units),))
    return Nest((0, 0, 0), tuple(slicing), (load, store))


def _constant_across(old: Buffer, slicing: Slicing) -> Buffer:
    assert old.constant is not None
    units, size = layout(slicing, slicing.length, True)
    new = Buffer((size,), old.dtype)
    new.constant, strides = np.zeros(size, old.dtype), [n * old.dtype.itemsize for n in units]
    np.ndarray(slicing, old.dtype, new.constant, 0, strides)[...] = old.constant.reshape(slicing)
    return new
