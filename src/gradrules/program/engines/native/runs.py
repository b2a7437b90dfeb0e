"""The straight runs of a region, which are lowered, fused and written as other steps are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradrules.core.containers import LEAF
from gradrules.core.stopping import stop_gradient
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.emit import Kernel
from gradrules.program.engines.native.graph import Buffer, GraphNode, Group
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.nests import nests_of
from gradrules.program.engines.native.templates import C_TYPES
from gradrules.program.ir import Block, Step, Var
from gradrules.program.region import Affine, Cell, Load, Push, Store

Address = Callable[[Buffer, Affine], str]  # gives the C for an element's address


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


def run_text(group: Group, address: Address, is_portable: bool) -> str:
    """A kernel whose operands are variables of the region's function, not entries of a table."""
    kernel = Kernel(nests_of(group), is_portable)
    pointers = [
        f"{C_TYPES[buffer.dtype]} *a{i} = {address(buffer, Affine() + offset)};"
        for i, (buffer, offset) in enumerate(kernel.operands)
    ]
    return "\n".join(["{", *pointers, kernel.body, "}"])
