"""The straight runs of a region, which are lowered, fused and written as other steps are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradrules.core.containers import LEAF
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Shape
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.emit import Dimension, Element, Kernel
from gradrules.program.engines.native.graph import Buffer, GraphNode, Group
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import C_TYPES, EXPENSIVE
from gradrules.program.ir import Block, Step, Var
from gradrules.program.region import Affine, Cell, Load, Push, Store

_UNROLLED = 36  # elements, which the compiler then keeps in registers
_SHORTEST_VECTOR = 4  # for the C library's functions


class RunLowering(Lowering):
    """A cell is a source, whose windows start at an `Affine` in place of a number."""

    def __init__(
        self, outer: Lowering, steps: list[Step], inputs: Sequence[Var], outputs: Sequence[Var]
    ) -> None:
        self.homes: dict[Buffer, Cell | Push] = {}
        self._contents: dict[Cell | Push, GraphNode] = {}  # the latest
        super().__init__(Block(list(inputs), steps, list(outputs), LEAF), outer.symbols, outer)
        self.results += [x for x in self._contents.values() if isinstance(x, g.WriteNode)]

    def _memory(self, home: Cell | Push, like: Cell | Var) -> GraphNode:
        if home not in self._contents:
            node = self._contents[home] = self.add(g.SourceNode(like.shape, like.dtype))
            self.homes[node.buffer] = home
        return self._contents[home]

    def _lower(self, step: Step) -> None:
        if type(step) is Load:
            self.node_of[step.outputs[0]] = self._load(step)
        elif type(step) is Store:
            start, shape, strides = step.access
            value = self.broadcast(self.operand(step.args[0], step.cell.dtype), shape)
            self._write(step.cell, step.cell, value, (start, strides), step.add)
        elif type(step) is Push:
            value = self.operand(step.args[0])
            self._write(step, step.args[0], value, (0, g.contiguous_strides(value.shape)), False)
        elif step.op is stop_gradient:
            self.node_of[step.outputs[0]] = self.convert(step, *step.args)
            self._sole_name.difference_update(step.inputs())
        else:
            super()._lower(step)

    def _load(self, step: Load) -> GraphNode:
        start, shape, strides = step.access
        if type(step.source) is Cell:
            memory, offset = self._memory(step.source, step.source), 0
        else:
            self._sole_name.discard(step.source if type(step.source) is Var else None)
            memory, offset = self.in_memory(self.operand(step.source))
        return self.add(g.WindowNode(shape, memory, (start + offset, strides)))  # type: ignore[arg-type]

    def _write(
        self, home: Cell | Push, like: Cell | Var, value: GraphNode, window: Any, add: bool
    ) -> None:
        node = g.UpdateNode(self._memory(home, like), value, window, add)
        self._contents[home] = self.update(node)


class RunKernel(Kernel):
    """Its operands are variables of the region's function, and not entries of a table."""

    def __init__(self, group: Group, address: Callable[[Buffer, Affine], str]) -> None:
        self._address = address
        super().__init__(group)

    def _declaration(self, name: str, buffer: Buffer, offset: Any) -> str:
        return f"{C_TYPES[buffer.dtype]} *{name} = {self._address(buffer, Affine() + offset)};"

    def _access(self, buffer: Buffer, offset: Any, strides: Shape) -> Element:
        start = Affine() + offset
        moved = sum(stride * at for stride, at in zip(strides, self._starts, strict=True))
        name = self._pointer(buffer, (start, strides), start)[0]
        return Element(name, moved, strides)

    def _whole_text(self) -> str:
        return "\n".join(["{", *self._declarations, *self._lines, "}"])

    def _pragmas(self, loops: list[Dimension], depth: int, clauses: str) -> list[str]:
        is_dear = any(node.cost >= EXPENSIVE for node in self.group.nodes)
        is_vector = loops[-1].length >= (_SHORTEST_VECTOR if is_dear else 2 * _SHORTEST_VECTOR)
        if is_vector or math.prod(loop.length for loop in loops[depth:]) > _UNROLLED:
            return super()._pragmas(loops, depth, clauses)
        return [f"#pragma GCC unroll {_UNROLLED}"]
