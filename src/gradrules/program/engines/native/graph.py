"""The graph between a program and its C: a few kinds of node, each an array or a scalar.

A node is *stored* if a kernel computes it, and otherwise *lazy*: an expression that is repeated
inside each kernel that reads it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

Shape = tuple[int, ...]
# For each axis of an array: (axis of the reader or -1, step, start).
IndexMap = tuple[tuple[int, int, int], ...]


class Kind(Enum):
    SOURCE = auto()  # already in memory: an input, a constant, or the result of a Python call
    MAP = auto()  # detail: a C template over the inputs, which have this node's shape or none
    VIEW = auto()  # detail: an IndexMap
    WINDOW = auto()  # detail: (offset, strides) into the stored input
    GATHER = auto()  # inputs: (stored array, flat positions[, the guard that checked them])
    PATCH = auto()  # inputs: (base, value); detail: (starts, stops, add) of the box that differs
    REDUCE = auto()  # detail: (name, axes)
    UPDATE = auto()  # inputs: (base, value); detail: (offset, strides, add). In base's memory.
    SCATTER = auto()  # inputs: (base, value, flat positions[, guard]); detail: add. Likewise.
    EMPTY = auto()  # memory that updates will fill
    GUARD = auto()  # detail: a C template that is true on a miss
    PYTHON = auto()  # detail: a Step, whose array arguments are the inputs


SOURCE, MAP, VIEW, WINDOW, GATHER, PATCH, REDUCE, UPDATE, SCATTER, EMPTY, GUARD, PYTHON = Kind
IN_PLACE = (UPDATE, SCATTER)


class Buffer:
    """Memory: a constant's, a Python array's (`var`), or else part of the arena."""

    __slots__ = ("constant", "dtype", "exported", "offset", "shape", "var")

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self.constant: Any = None
        self.var: Any = None
        self.exported = False  # kernels fill it, and Python reads it
        self.offset = -1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Node:
    __slots__ = (
        *("buffer", "cost", "cuts", "detail", "dtype", "expires", "group", "in_memory", "inputs"),
        *("kind", "last_use", "overwritten", "position", "reads", "shape", "stored", "uses"),
    )

    def __init__(
        self,
        kind: Kind,
        shape: Shape,
        dtype: Any,
        inputs: Sequence[Node],
        detail: Any,
        position: int,
    ) -> None:
        self.kind, self.shape, self.dtype = kind, shape, dtype
        self.inputs, self.detail, self.position = inputs, detail, position
        self.stored = kind not in (MAP, VIEW, WINDOW, GATHER, PATCH)
        self.buffer: Any = None
        # Filled in by `schedule`:
        self.uses = 0
        self.last_use = position
        self.overwritten: float = math.inf  # the position of the update that reuses its memory
        self.expires: float = math.inf  # the first such position among what it reads
        self.cost = 0
        self.reads: dict[Node, bool] = _NOTHING  # stored nodes, and whether only at its own index
        self.cuts: frozenset[tuple[int, int]] = _NO_CUTS  # (axis, index) where its formula changes
        self.group: Any = None
        self.in_memory = False  # else it lives only in a variable of its kernel

    @property
    def loop_shape(self) -> Shape:
        """The indices that its kernel runs over."""
        if self.kind is REDUCE:
            return self.inputs[0].shape
        return self.inputs[1].shape if self.kind in IN_PLACE else self.shape


_NOTHING: dict[Node, bool] = {}
_NO_CUTS: frozenset[tuple[int, int]] = frozenset()


def contiguous_strides(shape: Shape) -> Shape:
    """In elements."""
    strides, step = [], 1
    for n in reversed(shape):
        strides.append(step)
        step *= n
    return tuple(reversed(strides))


def identity_map(ndim: int) -> IndexMap:
    return tuple((axis, 1, 0) for axis in range(ndim))


def compose(inner: IndexMap, outer: IndexMap) -> IndexMap:
    """The index into a view's source, where the view is read at `outer`."""
    return tuple(
        [
            (-1, 0, start)
            if axis < 0
            else (outer[axis][0], step * outer[axis][1], start + step * outer[axis][2])
            for axis, step, start in inner
        ]
    )


def address(index: IndexMap, offset: int, strides: Shape, ndim: int) -> tuple[int, Shape]:
    """A strided array read at `index`, as an offset and a stride for each of the reader's axes."""
    result = [0] * ndim
    for (axis, step, start), stride in zip(index, strides, strict=True):
        offset += start * stride
        if axis >= 0:
            result[axis] += step * stride
    return offset, tuple(result)


def as_window(node: Node) -> tuple[Node, int, Shape]:
    """A chain of views as (what it views, offset, strides)."""
    index, ndim = identity_map(len(node.shape)), len(node.shape)
    while node.kind is VIEW and not node.stored:
        index, node = compose(node.detail, index), node.inputs[0]
    if node.kind is WINDOW and not node.stored:
        return node.inputs[0], *address(index, node.detail[0], node.detail[1], ndim)
    return node, *address(index, 0, contiguous_strides(node.shape), ndim)
