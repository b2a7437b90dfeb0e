"""A buffer as slices along one axis, and other ways to lay them out in memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from gradrules.core.values import Shape
from gradrules.program.engines.native.arena import rounded_up
from gradrules.program.engines.native.graph import contiguous_strides
from gradrules.program.engines.native.loops import Element, Nest

_OUTER, _SLICE, _INNER = range(3)


class Slicing(NamedTuple):
    """A buffer seen in the shape (outer, length, inner), whose middle index picks a slice."""

    outer: int
    length: int
    inner: int

    def split(self, nest: Nest, access: Element) -> tuple[Shape, list[tuple[int, int]]] | None:
        """The three indices of an access at the nest's start, and which one each axis moves by how
        much. None if an axis moves more than one of them.
        """
        units = contiguous_strides(self)
        first = nest.first(access)
        start = first // units[_OUTER], first % units[_OUTER] // self.inner, first % self.inner
        low, high, moves = list(start), list(start), []
        for stride, n in zip(access.strides, nest.lengths, strict=True):
            which = next(i for i, unit in enumerate(units) if not stride % unit)
            moves.append((which, step := stride // units[which]))
            (high if step > 0 else low)[which] += step * (n - 1)
        fits = min(low) >= 0 and all(map(int.__lt__, high, self))
        return (start, moves) if fits else None

    def relaid(self, nest: Nest, access: Element, buffer: object, units: Shape) -> Element:
        """The same elements in another buffer, where the three indices have these strides."""
        start, moves = self.split(nest, access)  # type: ignore[misc]
        strides = tuple([units[which] * step for which, step in moves])
        first = sum(map(int.__mul__, start, units))
        return Element(buffer, first - sum(map(int.__mul__, strides, nest.starts)), strides)


def sliced_by(nest: Nest, access: Element, axis: int, length: int) -> tuple[Slicing, int] | None:
    """A slicing in which index i of an axis touches only the slice i + shift, and that shift."""
    inner, size = access.strides[axis], math.prod(access.buffer.shape)
    if inner <= 0:
        return None
    periods = (inner * length, *contiguous_strides(access.buffer.shape)[::-1], size)
    for period in periods:
        if period >= inner * length and not size % period and not period % inner:
            slicing = Slicing(size // period, period // inner, inner)
            if found := slicing.split(nest, access):
                others = [
                    move for i, move in enumerate(found[1]) if i != axis and nest.lengths[i] > 1
                ]
                if all(which != _SLICE for which, _ in others) and slicing.length > 1:
                    return slicing, found[0][_SLICE] - nest.starts[axis]
    return None


def layout(slicing: Slicing, count: int, across: bool) -> tuple[Shape, int]:
    """The strides of the three indices in room for `count` slices, and the size of that room.

    `across` puts the same element of all slices together, so that vectors can run across them.
    """
    outer, _, inner = slicing
    if not across:
        return (count * inner, inner, 1), outer * count * inner
    row = rounded_up(count, 8)
    row += 8 * (row % 64 == 0)  # or all rows would compete for a few sets of the cache
    return (inner * row, 1, row), outer * inner * row
