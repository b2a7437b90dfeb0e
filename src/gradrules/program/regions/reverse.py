"""The reverse derivative of a region.

Each block has its own entries on a tape, and its own sweep. Cotangents pass between blocks, and
back through cells, in *shadow* cells. The steps of a sweep read the Vars of the forward pass as if
those were still there: `saving.py` makes that so.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrules.core.values import Array, Mask
from gradrules.program.ir import Var
from gradrules.program.region import (
    BOOL,
    FLOAT,
    Access,
    Cell,
    Channel,
    Compound,
    If,
    Load,
    Loop,
    Pop,
    Push,
    Ref,
    Region,
    Stack,
    Statement,
    Steps,
    Store,
)
from gradrules.program.regions.activity import Holder, useful, varied
from gradrules.program.regions.budget import within_budget
from gradrules.program.regions.retracing import Retracer
from gradrules.program.regions.tracer import RegionTracer, Uncapturable, fitted, ones
from gradrules.traces.sweep import Entry, Node, Sweep, Write
from gradrules.traces.tape import Tape


@dataclass(eq=False)
class BackwardPass:
    """One sweep over a forward pass. It takes the inputs of that pass, and then its own."""

    forward: ForwardPass
    inputs: list[Var]
    body: Steps
    outputs: list[Ref]


class ForwardPass(Retracer):
    """A region, run on a tape."""

    trace: Tape

    def __init__(self, region: Region, wanted: Sequence[bool], tracer: RegionTracer) -> None:
        self._sources = [var for var, wants in zip(region.inputs, wanted, strict=True) if wants]
        body = within_budget(region.body)
        active = varied(body, self._sources) & useful(body, region.outputs)
        super().__init__(region, tracer, active)
        self._old_body = body
        self._gathered: set[Node] = set()
        with tracer.alone(), Tape() as self.trace:
            for var in self._sources:
                self.defined(var, _node_for(var))
            self.run(body)
        self.body, self.outputs = tracer.steps, list(map(self.copier.ref, region.outputs))

    def defined(self, var: Var, node: Any) -> None:
        super().defined(var, node)
        if node not in self._gathered:
            self._gathered.add(node)
            self.trace.entries.append(_Gather(node))

    def compound(self, step: Compound) -> None:
        tape, blocks = self.trace, []

        def inside(steps: Steps) -> Steps:
            outer, tape.entries = tape.entries, []
            blocks.append(tape.entries)
            block = self.inside(steps)
            tape.entries = outer
            return block

        new: Any = self.copier.step(step, inside)
        if type(new) is Loop and new.until is not None and not new.outputs:
            new.outputs = [self.tracer.stand_in(np.int64(1))._node]
        self.tracer.add(new)
        tape.entries.append(_Blocks(new, blocks))

    def transfer(self, step: Statement) -> None:
        new = self.copy(step)
        entry: Entry | None = None
        if type(step) is Store and step.cell in self.active:
            entry = _Stored(step.cell, new.access, step.add, self.node(step.args[0]))
        elif type(step) is Push and step.channel in self.active:
            entry = _Pushed(step.channel, _node_for(step.args[0]), self.node(step.args[0]))
        if entry is not None:
            self.trace.entries.append(entry)
        elif type(step) is Pop and step.channel in self.active:
            self.trace.entries.append(_Popped(step.channel, node := _node_for(step.outputs[0])))
            self.defined(step.outputs[0], node)
        elif type(step) is Load and step.outputs[0] in self.active:
            source = step.source if type(step.source) is Cell else self.node(step.source)
            if source is not None:
                node = _node_for(step.outputs[0])
                self.trace.entries.append(_Loaded(source, new.access, node))
                self.defined(step.outputs[0], node)

    def backward(self, seeded: Sequence[bool], masked: bool) -> BackwardPass:
        """It takes a cotangent for each output that is seeded, and gives one for each source.

        If it is masked, each of those is followed by its live elements.
        """
        tracer, inputs, outputs = self.tracer, [], []
        results = [ref for ref, has in zip(self.region.outputs, seeded, strict=True) if has]
        shadows = _Shadows(tracer, masked, useful(self._old_body, results))
        with tracer.alone(), tracer.block() as body:
            sweep = _BlockSweep(shadows)
            for ref in results:
                seeds = [tracer.stand_in(ones(np.shape(ref), ref.dtype))]
                seeds += [tracer.stand_in(ones(np.shape(ref), BOOL))] * masked
                inputs += [seed._node for seed in seeds]
                if self.moves(ref):
                    sweep.receive(self.node(ref), *seeds)
            sweep.run(self.trace.entries)
            for var in self._sources:
                found = sweep.take(self.node(var)) or [0, False][: 1 + masked]
                for value, dtype in zip(found, (var.dtype, BOOL), strict=False):
                    outputs.append(tracer.ref(fitted(value, var.shape, dtype)))
            for key in shadows.cells:
                if type(key) is Cell:
                    shadows.clear_at_start(key)
        return BackwardPass(self, inputs, body, outputs)


def _node_for(like: Ref) -> Node:
    node = Node(like)
    node.computed = True
    return node


class _Shadows:
    """For each cell, node and channel: one for its cotangent, and one to count what is live."""

    def __init__(self, tracer: RegionTracer, masked: bool, useful: set[Holder]) -> None:
        self.tracer, self.masked, self.useful = tracer, masked, useful
        self.cells: dict[Cell | Node, list[Cell]] = {}
        self._channels: dict[Channel, list[Channel]] = {}
        self._stacks: dict[Stack, Stack] = {}

    def of(self, key: Cell | Node) -> list[Cell]:
        if key not in self.cells:
            self.cells[key] = [Cell(key.shape, x) for x in (key.dtype, FLOAT)[: 1 + self.masked]]
        return self.cells[key]

    def add(self, key: Cell | Node, access: Access | None, values: Sequence[Any]) -> None:
        for cell, value in zip(self.of(key), values, strict=True):
            self.tracer.store(cell, value, access, add=True)

    def read(self, key: Cell | Node, access: Access | None = None) -> list[Any]:
        g, *counts = (self.tracer.read(cell, access) for cell in self.of(key))
        return [g, *[count != 0 for count in counts]]

    def clear_at_start(self, key: Cell | Node) -> None:
        """Of the present block."""
        with self.tracer.block() as clearing:
            for cell in self.of(key):
                self.tracer.store(cell, 0)
        self.tracer.steps[:0] = clearing

    def channels(self, channel: Channel) -> list[Channel]:
        stack = self._stacks.setdefault(channel.stack, Stack(channel.stack.line))
        return self._channels.setdefault(channel, [Channel(stack) for _ in range(1 + self.masked)])


class _BlockSweep(Sweep):
    def __init__(self, shadows: _Shadows) -> None:
        super().__init__([], shadows.masked, False, None)
        self.shadows, self.tracer = shadows, shadows.tracer

    def run(self, entries: Sequence[Entry]) -> None:
        if Write in map(type, entries):
            raise Uncapturable("the rule of one of its operations writes to an array")
        super().run(entries)

    def receive(self, node: Node, g: Array, live: Mask = True) -> None:
        self.cotangents.add(node, g)
        if self.live is not None:
            self.live.mark(node, live)

    def take(self, node: Node) -> list[Any] | None:
        """A node's cotangent, and in a masked sweep its live elements."""
        if (g := self.cotangents.pop(node, None)) is None:
            return None
        return [g] if self.live is None else [g, self.live.pop_mask(node)]


@dataclass(slots=True, eq=False)
class _Gather(Entry):
    """Follows the definition of a Var, and collects what its shadow has been given."""

    node: Node

    def backward(self, sweep: Any) -> None:
        if self.node in sweep.shadows.cells:
            sweep.receive(self.node, *sweep.shadows.read(self.node))
            sweep.shadows.clear_at_start(self.node)


@dataclass(slots=True, eq=False)
class _Loaded(Entry):
    source: Cell | Node
    access: Access
    node: Node

    def backward(self, sweep: Any) -> None:
        if (found := sweep.take(self.node)) is not None:
            sweep.shadows.add(self.source, self.access, found)


@dataclass(slots=True, eq=False)
class _Stored(Entry):
    cell: Cell
    access: Access
    add: bool
    node: Node | None

    def backward(self, sweep: Any) -> None:
        shadows = sweep.shadows
        if self.cell in shadows.useful:
            if self.node is not None:
                sweep.receive(self.node, *shadows.read(self.cell, self.access))
            for cell in () if self.add else shadows.of(self.cell):
                sweep.tracer.store(cell, 0, self.access)


@dataclass(slots=True, eq=False)
class _Pushed(Entry):
    channel: Channel
    like: Node
    node: Node | None

    def backward(self, sweep: Any) -> None:
        if self.channel in sweep.shadows.useful:
            rows = zip(sweep.shadows.channels(self.channel), (self.like.dtype, BOOL), strict=False)
            found: list[Any] = []
            for channel, dtype in reversed(list(rows)):
                found.insert(0, sweep.tracer.stand_in(ones(self.like.shape, dtype)))
                sweep.tracer.add(Pop(channel, found[0]._node))
            if self.node is not None:
                sweep.receive(self.node, *found)


@dataclass(slots=True, eq=False)
class _Popped(Entry):
    channel: Channel
    node: Node

    def backward(self, sweep: Any) -> None:
        if self.channel in sweep.shadows.useful:
            found, node = sweep.take(self.node) or [0, False], self.node
            channels = sweep.shadows.channels(self.channel)
            for channel, value, dtype in zip(channels, found, (node.dtype, BOOL), strict=False):
                sweep.tracer.add(Push(channel, sweep.tracer.ref(fitted(value, node.shape, dtype))))


@dataclass(slots=True, eq=False)
class _Blocks(Entry):
    step: Compound
    blocks: list[list[Entry]]

    def backward(self, sweep: Any) -> None:
        step, blocks = self.step, []
        for entries in self.blocks:
            inner = _BlockSweep(sweep.shadows)
            with sweep.tracer.block() as block:
                inner.run(entries)
                for node in list(inner.cotangents):  # of the blocks around this one
                    inner.shadows.add(node, None, inner.take(node) or ())
            blocks.append(block)
        if type(step) is Loop:
            trips = step.outputs[0] if step.outputs else step.count
            mirror: Compound = Loop(trips, step.index, blocks[0], step.most)
            mirror.backwards = not step.backwards  # type: ignore[attr-defined]
        else:
            mirror = If(step.args[0], *blocks)
        mirror.token = step.token
        sweep.tracer.add(mirror)
