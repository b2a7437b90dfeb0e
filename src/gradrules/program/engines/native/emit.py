"""A group of nodes as the body of a C function.

The body names no address and no constant: it takes its operands from a table, `p`. So groups
that differ only in their data have the same text, and share one compiled kernel.
"""

from __future__ import annotations

import itertools
import math
import re
from typing import Any, NamedTuple

from gradrules.core.values import Shape
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import Buffer, GraphNode, Group, IndexMap
from gradrules.program.engines.native.templates import C_TYPES, VARIABLE_TYPES

Operand = tuple[Buffer, int]  # and an offset in elements
_SUM_BLOCK = 1024  # a long sum is added up in blocks, which keeps its rounding error small
_MIN_VECTOR = 4
_START = {"sum": "0", "max": "-INFINITY", "min": "INFINITY", "any": "0", "all": "1"}
_COMBINE = {
    "sum": "{0} + {1}",
    "max": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "min": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "any": "{0} | {1}",
    "all": "{0} & {1}",
}
_CLAUSE = {"sum": "+", "max": "max", "min": "min", "any": "|", "all": "&"}


class Element(NamedTuple):
    pointer: str
    offset: int
    strides: Shape  # for each axis of the loop


class CLine(NamedTuple):
    """A line of C in which `@` stands for the element that `access` picks."""

    text: str
    access: Element | None = None
    is_load: bool = False


class Reduction(NamedTuple):
    name: str
    type: str
    value: str
    access: Element


class Dimension(NamedTuple):
    axis: int  # its variable is named after this, and moves each access by that axis's stride
    length: int
    header: str
    moves: bool = True  # False for the loop over blocks


def kernel_for(group: Group, texts: dict[Any, str]) -> Kernel:
    """A long scalar loop repeats a few blocks, so their text is looked up by their form."""
    form: list[Any] = []
    places: dict[GraphNode, int] = {}
    operands: list[Operand] = []
    for node in group.nodes:
        if not isinstance(node, g.MapNode) or node.shape:
            return Kernel(group)
        for source in node.inputs:
            if source not in places:
                if not source.stored:
                    return Kernel(group)
                places[source] = len(places)
                operands.append((source.buffer, 0))
                form.append(source.dtype.char)
            form.append(places[source])
        places[node] = len(places)
        form += node.template, node.dtype.char, node.in_memory
        if node.in_memory:
            operands.append((node.buffer, 0))
    key = tuple(form)
    if key not in texts:
        kernel = Kernel(group)
        if kernel.operands == operands:
            texts[key] = kernel.text
        return kernel
    kernel = Kernel.__new__(Kernel)
    kernel.group, kernel.text, kernel.operands = group, texts[key], operands
    return kernel


class Kernel:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.operands: list[Operand] = []
        self._pointers: dict[Any, tuple[str, int]] = {}
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._own_index = g.identity_map(len(group.shape))
        for node in group.nodes:
            if isinstance(node, g.ReduceNode):
                self._clear(node)
        edges = [
            sorted({0, n, *[at for cut_axis, at in group.cuts if cut_axis == axis]})
            for axis, n in enumerate(group.shape)
        ]
        for region in itertools.product(*map(itertools.pairwise, edges)):
            self._region(region)
        self.text = self._whole_text()

    def private_buffers(self) -> list[Buffer]:
        """Those of its operands that only kernels use."""
        buffers = [buffer for buffer, _ in self.operands]
        return [b for b in buffers if b.constant is None and b.var is None and not b.exported]

    def _whole_text(self) -> str:
        return "\n".join([*self._declarations, *self._lines, f"return p + {len(self.operands)};"])

    def _declaration(self, name: str, buffer: Buffer, offset: int) -> str:
        return f"{C_TYPES[buffer.dtype]} *{name} = p[{len(self.operands)}];"

    def _pointer(self, buffer: Buffer, key: object, offset: int) -> tuple[str, int]:
        """The name of a pointer into a buffer, and the offset that it points at."""
        found = self._pointers.get((buffer, key))
        if found is None:
            found = self._pointers[buffer, key] = f"a{len(self.operands)}", offset
            self._declarations.append(self._declaration(found[0], buffer, offset))
            self.operands.append((buffer, offset))
        return found

    def _access(self, buffer: Buffer, offset: int, strides: Shape) -> Element:
        """An access whose loop variables start at 0 in this region."""
        first = offset
        for stride, start in zip(strides, self._starts, strict=True):
            first += stride * start
        name, base = self._pointer(buffer, (offset, strides), first)
        return Element(name, first - base, strides)

    def _at(self, node: GraphNode, index: IndexMap, window: g.Window | None = None) -> Element:
        if not index and window is None:  # a scalar
            name = self._pointer(node.buffer, None, 0)[0]
            return Element(name, 0, (0,) * len(self._starts))
        offset, strides = window or (0, g.contiguous_strides(node.shape))
        return self._access(node.buffer, *g.address(index, offset, strides, len(self._starts)))

    def _clear(self, node: g.ReduceNode) -> None:
        name, start = self._pointer(node.buffer, "whole", 0)[0], _START[node.name]
        self._lines.append(
            f"for (int64_t i = 0; i < {math.prod(node.shape)}; i++) {name}[i] = {start};"
        )

    def _region(self, region: tuple[tuple[int, int], ...]) -> None:
        """The loops over a box in which no formula changes."""
        self._starts = [start for start, _ in region]
        self._values: dict[Any, str] = {}
        self._statements: list[CLine] = []
        self._reductions: list[Reduction] = []
        self._serial = False
        for node in self.group.nodes:
            self._store(node)
        extents = {
            axis: stop - start for axis, (start, stop) in enumerate(region) if stop > start + 1
        }
        self._lines += ["{", *self._nest(self._loops(extents), 0), "}"]

    def _store(self, node: GraphNode) -> None:
        index = self._own_index
        if isinstance(node, g.GuardNode):
            test = node.template.format(*[self._value(source, ()) for source in node.inputs])
            self._statements.append(CLine(f"if ({test}) return 0;"))
        elif isinstance(node, g.CallNode):
            self._statements.append(CLine(self._call(node)))
        elif isinstance(node, g.ReduceNode):
            name, axes = node.name, node.axes
            kept = tuple(1 if axis in axes else n for axis, n in enumerate(self.group.shape))
            strides = [
                0 if n == 1 else s for n, s in zip(kept, g.contiguous_strides(kept), strict=True)
            ]
            total = "double" if node.dtype.kind == "f" else "int64_t"
            value = self._value(node.inputs[0], index)
            access = self._access(node.buffer, 0, tuple(strides))
            self._reductions.append(Reduction(name, total, value, access))
        elif isinstance(node, g.UpdateNode):
            text = f"@ {'+=' if node.add else '='} {self._value(node.inputs[1], index)};"
            self._statements.append(CLine(text, self._access(node.buffer, *node.window)))
        elif isinstance(node, g.ScatterNode):
            value, position = (self._value(source, index) for source in node.inputs[1:3])
            target = f"{self._pointer(node.buffer, 'whole', 0)[0]}[{position}]"
            self._statements.append(CLine(f"{target} {'+=' if node.add else '='} {value};"))
            self._serial = True  # positions may repeat
        else:
            value = self._values[node, index] = self._compute(node, index)
            if node.in_memory:
                self._statements.append(CLine(f"@ = {value};", self._at(node, index)))

    def _call(self, node: g.CallNode) -> str:
        names = [
            self._value(x, ()) if at is None else self._pointer(x.buffer, ("from", at), at)[0]
            for x, at in zip(node.inputs, node.offsets, strict=True)
        ]
        names += [self._pointer(result.buffer, None, 0)[0] for result in node.results]
        return re.sub(r"@(\d+)", lambda place: names[int(place[1])], node.template)

    def _value(self, node: GraphNode, index: IndexMap) -> str:
        """The variable that holds an element of a node."""
        name = self._values.get((node, index))
        if name is None:
            name = (
                self._load(self._at(node, index), node)
                if node.stored
                else self._compute(node, index)
            )
            self._values[node, index] = name
        return name

    def _define(self, node: GraphNode, expression: str, access: Element | None = None) -> str:
        name = f"t{len(self._statements)}"
        text = f"{VARIABLE_TYPES[node.dtype]} {name} = {expression};"
        self._statements.append(CLine(text, access, access is not None))
        return name

    def _load(self, access: Element, node: GraphNode) -> str:
        return self._define(node, "@ != 0" if node.dtype.kind == "b" else "@", access)

    def _compute(self, node: GraphNode, index: IndexMap) -> str:
        inputs = node.inputs
        if isinstance(node, g.MapNode):
            values = [self._value(source, index if source.shape else ()) for source in inputs]
            return self._define(node, node.template.format(*values))
        if isinstance(node, g.ViewNode):
            return self._value(inputs[0], g.compose(node.index, index))
        if isinstance(node, g.WindowNode):
            return self._load(self._at(inputs[0], index, node.window), node)
        if isinstance(node, g.GatherNode):
            pointer = self._pointer(inputs[0].buffer, ("from", node.offset), node.offset)[0]
            return self._define(node, f"{pointer}[{self._value(inputs[1], index)}]")
        assert isinstance(node, g.PatchNode)
        starts, stops, add = node.starts, node.stops, node.add
        first = [
            start + (step * self._starts[axis] if axis >= 0 else 0) for axis, step, start in index
        ]
        if not all(a <= i < b for a, i, b in zip(starts, first, stops, strict=True)):
            return self._value(inputs[0], index)
        moved = tuple(
            [(axis, step, at - a) for (axis, step, at), a in zip(index, starts, strict=True)]
        )
        value = self._value(inputs[1], moved)
        return self._define(node, f"{self._value(inputs[0], index)} + {value}") if add else value

    def _loops(self, extents: dict[int, int]) -> list[Dimension]:
        """The loops, outermost first. The innermost is the one that walks memory best."""
        if not extents:
            return []
        accesses = [s.access for s in self._statements] + [r.access for r in self._reductions]
        walks = {access.strides for access in accesses if access is not None}

        def penalty(axis: int) -> tuple[int, int]:
            jumps = sum(abs(strides[axis]) > 1 for strides in walks)
            return jumps + len(walks) * (extents[axis] < _MIN_VECTOR), -axis

        order = list(extents)
        for outer, inner in itertools.pairwise(list(order)):
            if all(strides[outer] == strides[inner] * extents[inner] for strides in walks):
                extents[inner] *= extents[outer]
                order.remove(outer)
        if not self._serial:
            order.append(order.pop(order.index(min(order, key=penalty))))
        loops = [
            Dimension(a, extents[a], f"for (int64_t i{a} = 0; i{a} < {extents[a]}; i{a}++)")
            for a in order
        ]
        axis, n = order[-1], extents[order[-1]]
        if n > 2 * _SUM_BLOCK and any(not r.access.strides[axis] for r in self._reductions):
            further = f"e = e + {_SUM_BLOCK} < {n} ? e + {_SUM_BLOCK} : {n}"
            blocks = f"for (int64_t b = 0, e = {_SUM_BLOCK}; b < {n}; b = e, {further})"
            within = f"for (int64_t i{axis} = b; i{axis} < e; i{axis}++)"
            loops[-1:] = [
                Dimension(axis, n, blocks, moves=False),
                Dimension(axis, _SUM_BLOCK, within),
            ]
        return loops

    def _pragmas(self, loops: list[Dimension], depth: int, clauses: str) -> list[str]:
        if depth < len(loops) - 1 or self._serial:
            return []
        # Several vectors of running totals hide the latency of adding to one.
        lanes = " simdlen(16)" if clauses and loops[depth].length >= 128 else ""
        return [f"#pragma omp simd{lanes}{clauses}"]

    def _nest(self, loops: list[Dimension], depth: int) -> list[str]:
        """The statements inside the first `depth` loops."""

        def element(access: Element) -> str:
            terms = [
                f"{access.strides[x.axis]} * i{x.axis}"
                for x in loops
                if x.moves and access.strides[x.axis]
            ]
            return f"{access.pointer}[{' + '.join([str(access.offset), *terms])}]"

        def moved_by(access: Element) -> int:
            """How many loops it must be inside of."""
            return max((i + 1 for i, x in enumerate(loops) if access.strides[x.axis]), default=0)

        innermost = depth == len(loops)
        lines = [
            text if access is None else text.replace("@", element(access))
            for text, access, is_load in self._statements
            if (
                moved_by(access) == depth if access is not None and is_load and loops else innermost
            )
        ]
        # A reduction has a running total for each loop that does not move its result.
        totals = [(k, r) for k, r in enumerate(self._reductions) if moved_by(r.access) <= depth]
        if not innermost:
            clauses = ""
            for k, r in totals:
                lines.append(f"{r.type} r{k}_{depth} = {_START[r.name]};")
                clauses += f" reduction({_CLAUSE[r.name]}: r{k}_{depth})"
                if r.name in ("max", "min") and depth == len(loops) - 1:
                    lines.append(f"double nan{k} = 0;")
                    clauses += f" reduction(+: nan{k})"
            lines += self._pragmas(loops, depth, clauses)
            lines += [loops[depth].header + " {", *self._nest(loops, depth + 1), "}"]
        for k, r in totals:
            value = r.value if innermost else f"r{k}_{depth}"
            is_extreme = r.name in ("max", "min")
            if is_extreme and depth == len(loops) - 1:
                lines.append(f"if (nan{k} != 0) {value} = nan{k};")
            total = element(r.access) if moved_by(r.access) == depth else f"r{k}_{depth - 1}"
            if is_extreme and innermost and moved_by(r.access) < depth:
                # OpenMP's max may lose a NaN, so they are gathered apart.
                lines.append(f"nan{k} += {value} != {value} ? {value} : 0;")
                beats = ">" if r.name == "max" else "<"
                lines.append(f"{total} = {value} {beats} {total} ? {value} : {total};")
            else:
                lines.append(f"{total} = {_COMBINE[r.name].format(total, value)};")
        return lines
