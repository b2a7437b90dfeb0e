"""From a group of nodes to the loop IR. A nest ends where a formula changes."""

from __future__ import annotations

import itertools

from gradrules.core.values import Shape
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import Buffer, GraphNode, Group, IndexMap
from gradrules.program.engines.native.loops import LOOK_UP, Action, Element, Instruction, Nest


def nests_of(group: Group) -> list[Nest]:
    edges = [
        sorted({0, n, *[at for cut_axis, at in group.cuts if cut_axis == axis]})
        for axis, n in enumerate(group.shape)
    ]
    nests = []
    for box in itertools.product(*map(itertools.pairwise, edges)):
        builder = _NestBuilder(group.shape, tuple([start for start, _ in box]))
        for node in group.nodes:
            builder.store(node)
        lengths = tuple([stop - start for start, stop in box])
        nests.append(Nest(builder.starts, lengths, tuple(builder.statements)))
    return nests


class _NestBuilder:
    def __init__(self, shape: Shape, starts: Shape) -> None:
        self.starts = starts
        self.statements: list[Instruction] = []
        self._shape, self._index, self._still = shape, g.identity_map(len(shape)), (0,) * len(shape)
        self._values: dict[tuple[GraphNode, IndexMap], int] = {}

    def _add(self, statement: Instruction) -> int:
        self.statements.append(statement)
        return len(self.statements) - 1

    def store(self, node: GraphNode) -> None:
        index, dtype = self._index, node.dtype
        if isinstance(node, g.GuardNode):
            test = node.template.format(*[f"@{i}" for i in range(len(node.inputs))])
            self._run(node, f"if ({test}) return 0;", [self._value(x, ()) for x in node.inputs])
        elif isinstance(node, g.CallNode):
            args = [
                self._value(x, ()) if at is None else self._address(x.buffer, at)
                for x, at in zip(node.inputs, node.offsets, strict=True)
            ]
            args += [self._address(result.buffer, 0, True) for result in node.results]
            self._run(node, node.template, args)
        elif isinstance(node, g.ReduceNode):
            self._reduce(node)
        elif isinstance(node, g.UpdateNode):
            value, target = self._value(node.inputs[1], index), Element(node.buffer, *node.window)
            self._add(Instruction(Action.STORE, dtype, "", (value,), (target,), node.add))
        elif isinstance(node, g.ScatterNode):
            args = [self._value(source, index) for source in node.inputs[1:3]]
            text = "@2[@1] += @0;" if node.add else "@2[@1] = @0;"
            self._run(node, text, [*args, self._rows(node.buffer, 0, node.inputs[2], index, True)])
        else:
            value = self._values[node, index] = self._compute(node, index)
            if node.in_memory:
                self._add(Instruction(Action.STORE, dtype, "", (value,), (self._at(node, index),)))

    def _run(self, node: GraphNode, text: str, args: list[int]) -> None:
        self._add(Instruction(Action.RUN, node.dtype, text, tuple(args)))

    def _reduce(self, node: g.ReduceNode) -> None:
        kept = tuple([1 if axis in node.axes else n for axis, n in enumerate(self._shape)])
        strides = [s * (n > 1) for n, s in zip(kept, g.contiguous_strides(kept), strict=True)]
        total = Element(node.buffer, 0, tuple(strides))
        value = self._value(node.inputs[0], self._index)
        if isinstance(node, g.ProductNode) and not node.inputs[0].stored:  # alone in its group
            factors = [self.statements[i].accesses[0] for i in self.statements[value].args]
            self.statements = [
                Instruction(Action.PRODUCT, node.dtype, "sum", (), (*factors, total))
            ]
        else:
            goes_on = any(self.starts[axis] for axis in node.axes)
            self._add(
                Instruction(Action.REDUCE, node.dtype, node.name, (value,), (total,), goes_on)
            )

    def _address(self, buffer: Buffer, offset: int, is_written: bool = False) -> int:
        place = (Element(buffer, offset, self._still),)
        return self._add(Instruction(Action.ADDRESS, buffer.dtype, "", (), place, is_written))

    def _rows(
        self, buffer: Buffer, offset: int, at: GraphNode, index: IndexMap, is_written: bool = False
    ) -> int:
        """The address to which the value of some positions is added."""
        strides = at.strides if isinstance(at, g.PositionsNode) else (0,) * len(index)
        place = (Element(buffer, *g.address(index, offset, strides, len(self._shape))),)
        return self._add(Instruction(Action.ADDRESS, buffer.dtype, "", (), place, is_written))

    def _at(self, node: GraphNode, index: IndexMap, window: g.Window | None = None) -> Element:
        if not index and window is None:
            return Element(node.buffer, 0, self._still)
        offset, strides = window or (0, g.contiguous_strides(node.shape))
        return Element(node.buffer, *g.address(index, offset, strides, len(self._shape)))

    def _load(self, access: Element) -> int:
        return self._add(Instruction(Action.LOAD, access.buffer.dtype, "", (), (access,)))

    def _value(self, node: GraphNode, index: IndexMap) -> int:
        """The statement that gives an element of a node."""
        found = self._values.get((node, index))
        if found is None:
            found = self._load(self._at(node, index)) if node.stored else self._compute(node, index)
            self._values[node, index] = found
        return found

    def _compute(self, node: GraphNode, index: IndexMap) -> int:
        inputs = node.inputs
        if isinstance(node, g.MapNode):
            args = tuple([self._value(source, index if source.shape else ()) for source in inputs])
            return self._add(Instruction(Action.COMPUTE, node.dtype, node.template, args))
        if isinstance(node, g.ViewNode):
            return self._value(inputs[0], g.compose(node.index, index))
        if isinstance(node, g.WindowNode):
            return self._load(self._at(inputs[0], index, node.window))
        if isinstance(node, g.GatherNode):
            rows = self._rows(inputs[0].buffer, node.offset, inputs[1], index)
            args = rows, self._value(inputs[1], index)
            return self._add(Instruction(Action.COMPUTE, node.dtype, LOOK_UP, args))
        assert isinstance(node, g.PatchNode)
        first = [at + (step * self.starts[axis] if axis >= 0 else 0) for axis, step, at in index]
        if not all(a <= i < b for a, i, b in zip(node.starts, first, node.stops, strict=True)):
            return self._value(inputs[0], index)
        moved = [
            (axis, step, at - a) for (axis, step, at), a in zip(index, node.starts, strict=True)
        ]
        value = self._value(inputs[1], tuple(moved))
        if not node.add:
            return value
        args = self._value(inputs[0], index), value
        return self._add(Instruction(Action.COMPUTE, node.dtype, "{0} + {1}", args))
