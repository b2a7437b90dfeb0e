"""The forward derivative of a region: each cell and each stack gets a twin for its tangents."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradrules.program.ir import Var
from gradrules.program.region import (
    Cell,
    Channel,
    Load,
    Pop,
    Push,
    Ref,
    Region,
    Stack,
    Statement,
    Store,
)
from gradrules.program.regions.activity import Holder, useful, varied
from gradrules.program.regions.retracing import Retracer
from gradrules.program.regions.tidying import tidied
from gradrules.program.regions.tracer import RegionTracer, fitted, ones
from gradrules.traces.dual import Dual, Undefined

MOVING_OUTPUTS = "moving outputs"


def with_tangents(region: Region, moving: Sequence[bool], tracer: RegionTracer) -> Region:
    """It also takes a tangent for each input that is moving, and gives those of the outputs.

    Its `derived[MOVING_OUTPUTS]` says which outputs have one.
    """
    sources = [var for var, moves in zip(region.inputs, moving, strict=True) if moves]
    active = varied(region.body, sources) & useful(region.body, region.outputs)
    with tracer.alone(), Dual() as dual:
        pusher = _Pusher(region, tracer, active, dual)
        seeds = [tracer.stand_in(ones(var.shape, var.dtype)) for var in sources]
        pusher.nodes.update(zip(sources, seeds, strict=True))
        pusher.run(region.body)
        moves = list(map(pusher.moves, region.outputs))
        tangents = [pusher.tangent(ref) for ref in region.outputs if pusher.moves(ref)]
        outputs = [*map(pusher.copier.ref, region.outputs), *tangents]
    inputs = [*pusher.inputs, *[seed._node for seed in seeds]]
    result = tidied(Region(inputs, tracer.steps, outputs, region.origin))
    result.extends, result.derived[MOVING_OUTPUTS] = region, moves
    return result


class _Pusher(Retracer):
    def __init__(
        self, region: Region, tracer: RegionTracer, active: set[Holder], dual: Dual
    ) -> None:
        super().__init__(region, tracer, active)
        self.trace = dual
        self._cells: dict[Cell, Cell] = {}
        self._channels: dict[Channel, Channel] = {}
        self._stacks: dict[Stack, Stack] = {}

    def tangent(self, ref: Ref) -> Ref:
        node = self.node(ref)
        if type(node) is Undefined:
            raise node.error
        return self.tracer.ref(fitted(0 if node is None else node, np.shape(ref), ref.dtype))

    def defined(self, var: Var, node: object) -> None:
        if hasattr(node, "_node"):
            node = self.tracer.boxed(node._node)  # read-only, as it may be used in other blocks
        super().defined(var, node)

    def transfer(self, step: Statement) -> None:
        new, tracer = self.copy(step), self.tracer
        if type(step) is Store and step.cell in self.active:
            if self.moves(step.args[0]) or not step.add:
                tangent = self.tangent(step.args[0])
                tracer.add(Store(self._cell(step.cell), new.access, tangent, step.add))
        elif type(step) is Push and step.channel in self.active:
            tracer.add(Push(self._channel(step.channel), self.tangent(step.args[0])))
        elif type(step) is Pop and step.channel in self.active:
            (var,) = step.outputs
            self.nodes[var] = tangent = tracer.stand_in(ones(var.shape, var.dtype))
            tracer.add(Pop(self._channel(step.channel), tangent._node))
        elif type(step) is Load and (var := step.outputs[0]) in self.active:
            if type(step.source) is Cell or self.moves(step.source):
                is_cell = type(step.source) is Cell
                source = self._cell(step.source) if is_cell else self.tangent(step.source)
                self.nodes[var] = tracer.load(source, new.access, ones(var.shape, var.dtype))

    def _cell(self, cell: Cell) -> Cell:
        return self._cells.setdefault(cell, Cell(cell.shape, cell.dtype))

    def _channel(self, channel: Channel) -> Channel:
        stack = self._stacks.setdefault(channel.stack, Stack(channel.stack.line))
        return self._channels.setdefault(channel, Channel(stack))
