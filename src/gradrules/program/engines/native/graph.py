"""The graph between a program and its C: a few kinds of node, each an array or a scalar.

A node is *stored* if a kernel computes it, and otherwise *lazy*: an expression that is repeated
inside each kernel that reads it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from gradrules.core.pointers.pointer import Pointer
from gradrules.core.values import DType, Plain, Shape
from gradrules.program.ir import Step, Var

# For each axis of an array: (axis of the reader or -1, step, start).
IndexMap = tuple[tuple[int, int, int], ...]
Window = tuple[int, Shape]  # an offset and strides, in elements


class Buffer:
    """Memory: a constant's, a Python array's (`var`), or else part of the arena."""

    __slots__ = ("constant", "dtype", "exported", "is_local", "offset", "shape", "var")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self.constant: Plain | None = None
        self.var: Var | None = None
        self.exported = False  # kernels fill it, and Python reads it
        self.is_local = False  # it holds one tile of a band, and each thread has its own
        self.offset = -1

    @property
    def is_private(self) -> bool:
        """Whether only kernels use it."""
        return self.constant is None and self.var is None and not self.exported

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class GraphNode:
    __slots__ = (
        *("buffer", "cost", "cuts", "dtype", "expires", "group", "in_memory", "inputs"),
        *("last_use", "overwritten", "position", "reads", "shape", "stored", "uses"),
    )
    may_be_lazy: ClassVar[bool] = False
    buffer: Buffer  # only once it has memory

    def __init__(self, shape: Shape, dtype: DType, inputs: Sequence[GraphNode] = ()) -> None:
        self.shape, self.dtype, self.inputs = shape, dtype, inputs
        self.position = -1  # among the nodes of the graph
        self.stored = not self.may_be_lazy
        # Filled in by `schedule`:
        self.uses = 0
        self.last_use = -1
        self.overwritten: float = math.inf  # the position of the update that reuses its memory
        self.expires: float = math.inf  # the first such position among what it reads
        self.cost = 0
        self.reads = _NOTHING  # stored nodes, and whether only at its own index
        self.cuts = _NO_CUTS  # (axis, index) where its formula changes
        self.group: Group | None = None
        self.in_memory = False  # else it lives only in a variable of its kernel

    @property
    def loop_shape(self) -> Shape:
        """The indices that its kernel runs over."""
        return self.shape


_NOTHING: dict[GraphNode, bool] = {}
_NO_CUTS: frozenset[tuple[int, int]] = frozenset()


class SourceNode(GraphNode):
    """Already in memory: an input, a constant, or the result of a Python call."""

    __slots__ = ()

    def __init__(self, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.buffer = Buffer(shape, dtype)


class MapNode(GraphNode):
    """A C template over the inputs, which have this node's shape or none."""

    __slots__ = ("template",)
    may_be_lazy = True

    def __init__(
        self, shape: Shape, dtype: DType, inputs: Sequence[GraphNode], template: str
    ) -> None:
        GraphNode.__init__(self, shape, dtype, inputs)
        self.template = template


class ViewNode(GraphNode):
    """The input, read at another index."""

    __slots__ = ("index",)
    may_be_lazy = True

    def __init__(self, shape: Shape, source: GraphNode, index: IndexMap) -> None:
        super().__init__(shape, source.dtype, (source,))
        self.index = index


class WindowNode(GraphNode):
    """Strided elements of the input's memory."""

    __slots__ = ("window",)
    may_be_lazy = True

    def __init__(self, shape: Shape, stored: GraphNode, window: Window) -> None:
        super().__init__(shape, stored.dtype, (stored,))
        self.window = window


class PositionsNode(ViewNode):
    """Flat positions for a gather or a scatter: the input, broadcast, plus `strides @ index`.

    Where an index picks whole rows, only their starts are looked up.
    """

    __slots__ = ("strides",)

    def __init__(self, shape: Shape, starts: GraphNode, strides: Shape) -> None:
        index = tuple((i, 1, 0) if n > 1 else (-1, 0, 0) for i, n in enumerate(starts.shape))
        super().__init__(shape, starts, index)
        self.strides = strides


class GatherNode(GraphNode):
    """Elements of memory, from an offset. `positions` are flat ones, then any guard on them."""

    __slots__ = ("offset",)
    may_be_lazy = True

    def __init__(
        self, shape: Shape, stored: GraphNode, positions: Sequence[GraphNode], offset: int
    ) -> None:
        super().__init__(shape, stored.dtype, (stored, *positions))
        self.offset = offset


class PatchNode(GraphNode):
    """`base`, but for a box in which `value` replaces it or is added."""

    __slots__ = ("add", "starts", "stops")
    may_be_lazy = True

    def __init__(self, base: GraphNode, value: GraphNode, starts: Shape, add: bool) -> None:
        super().__init__(base.shape, base.dtype, (base, value))
        self.starts, self.add = starts, add
        self.stops = tuple(start + n for start, n in zip(starts, value.shape, strict=True))


class ReduceNode(GraphNode):
    __slots__ = ("axes", "name")

    def __init__(self, shape: Shape, source: GraphNode, name: str, axes: Shape) -> None:
        super().__init__(shape, source.dtype, (source,))
        self.name, self.axes = name, axes

    @property
    def loop_shape(self) -> Shape:
        return self.inputs[0].shape


class ProductNode(ReduceNode):
    """The sum along one axis of the product of two views of memory, as in a matrix product."""

    __slots__ = ()


class WriteNode(GraphNode):
    """`base` after `value` was written or added into it, in the same memory."""

    __slots__ = ("add",)

    def __init__(self, base: GraphNode, value: GraphNode, *more: GraphNode, add: bool) -> None:
        super().__init__(base.shape, base.dtype, (base, value, *more))
        self.add = add

    @property
    def loop_shape(self) -> Shape:
        return self.inputs[1].shape


class UpdateNode(WriteNode):
    """A write to strided elements."""

    __slots__ = ("window",)

    def __init__(self, base: GraphNode, value: GraphNode, window: Window, add: bool) -> None:
        super().__init__(base, value, add=add)
        self.window = window


class ScatterNode(WriteNode):
    """A write at flat positions, which are its third input. Any fourth is their guard."""

    __slots__ = ()


class EmptyNode(GraphNode):
    """Memory that updates will fill."""

    __slots__ = ()


class GuardNode(GraphNode):
    """A C template over scalars, which is true on a miss."""

    __slots__ = ("template",)

    def __init__(self, inputs: Sequence[GraphNode], template: str) -> None:
        super().__init__((), np.dtype(bool), inputs)
        self.template = template


class CallNode(GraphNode):
    """Statements that call compiled code, with a loop of their own if it is given arrays.

    Calls run in the program's order. An input that has an offset is read from memory.
    """

    __slots__ = ("has_effects", "holds_gil", "offsets", "pointer", "results", "template", "work")

    def __init__(
        self,
        inputs: Sequence[GraphNode],
        offsets: Sequence[int | None],
        template: str,
        pointer: Pointer | None,
        has_effects: bool,
    ) -> None:
        super().__init__((), np.dtype(object), inputs)
        self.offsets, self.template, self.pointer = offsets, template, pointer
        self.has_effects = has_effects  # so it runs even if no one uses its results
        self.results: list[ResultNode] = []
        self.holds_gil = pointer is not None and pointer.needs_gil
        self.work = 0  # the operations of its own loops, if it is a region


class ResultNode(GraphNode):
    """Memory that a call fills. It may be that of `over`, an input which the call can overwrite."""

    __slots__ = ("over",)

    def __init__(
        self, shape: Shape, dtype: DType, call: CallNode, over: GraphNode | None = None
    ) -> None:
        super().__init__(shape, dtype, (call,))
        self.buffer, self.over = Buffer(shape, dtype), over
        call.results.append(self)

    def reuse_memory(self) -> None:
        """Once uses are counted. Less memory is touched, so more of it stays in the cache."""
        over = self.over
        if isinstance(over, (MapNode, PatchNode, ResultNode)) and over.uses == 1:
            if (over.shape, over.dtype) == (self.shape, self.dtype):
                self.buffer = over.buffer


class PythonNode(GraphNode):
    """A step that stays a Python call. Its array arguments are the inputs."""

    __slots__ = ("step",)

    def __init__(self, inputs: Sequence[GraphNode], step: Step) -> None:
        super().__init__((), np.dtype(object), inputs)
        self.step = step


class Group:
    """Stored nodes that one kernel computes, in one loop over `shape`."""

    __slots__ = ("cost", "cuts", "index", "nodes", "open", "shape")

    def __init__(self, shape: Shape, index: int) -> None:
        self.shape, self.index = shape, index
        self.nodes: list[GraphNode] = []
        self.cuts: frozenset[tuple[int, int]] = frozenset()
        self.cost = 0
        self.open = True  # more nodes may join it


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


def address(index: IndexMap, offset: int, strides: Shape, ndim: int) -> Window:
    """A strided array read at `index`, as an offset and a stride for each of the reader's axes."""
    result = [0] * ndim
    for (axis, step, start), stride in zip(index, strides, strict=True):
        offset += start * stride
        if axis >= 0:
            result[axis] += step * stride
    return offset, tuple(result)


def as_window(node: GraphNode) -> tuple[GraphNode, int, Shape]:
    """A chain of views as (what it views, offset, strides)."""
    index, ndim = identity_map(len(node.shape)), len(node.shape)
    while isinstance(node, ViewNode) and not node.stored:
        index, node = compose(node.index, index), node.inputs[0]
    if isinstance(node, WindowNode) and not node.stored:
        return node.inputs[0], *address(index, *node.window, ndim)
    return node, *address(index, 0, contiguous_strides(node.shape), ndim)
