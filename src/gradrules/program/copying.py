"""Copying the steps of a region, so that they read or define other values."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradrules.program.ir import Step, Var, map_vars
from gradrules.program.region import (
    Cell,
    Channel,
    Compound,
    Load,
    Loop,
    Pop,
    Push,
    Ref,
    Renaming,
    Stack,
    Steps,
    Store,
    Transfer,
    copy_of,
)


def renamed(step: Step, new: Renaming) -> Step:
    """A copy of a step that reads other values. Its outputs and its blocks are the same."""
    step = copy_of(step)
    step.args = [map_vars(new, arg) for arg in step.args]
    if step.kwargs:
        step.kwargs = {name: map_vars(new, value) for name, value in step.kwargs.items()}
    if isinstance(step, Transfer):
        step.access = step.access.renamed(new)
    return step


class StepCopier:
    """Copies steps, with new Vars, cells and stacks. The latest definition of a Var counts."""

    def __init__(self, given: dict[Var, Ref] | None = None) -> None:
        self.refs: dict[Var, Ref] = given or {}
        self.stacks: dict[Stack, Stack] | None = {}  # None keeps the stacks as they are
        self._cells: dict[Cell, Cell] = {}
        self._channels: dict[Channel, Channel] = {}

    def ref(self, ref: Ref) -> Ref:
        return self.refs.get(ref, ref) if type(ref) is Var else ref

    def define(self, var: Var) -> Var:
        self.refs[var] = new = Var(var.shape, var.dtype, var.is_array, var.weak)
        new.example = getattr(var, "example", None)
        return new

    def cell(self, cell: Cell) -> Cell:
        if cell not in self._cells:
            self._cells[cell] = Cell(cell.shape, cell.dtype)
        return self._cells[cell]

    def channel(self, channel: Channel) -> Channel:
        if self.stacks is None:
            return channel
        if channel not in self._channels:
            stack = self.stacks.setdefault(channel.stack, Stack(channel.stack.line))
            self._channels[channel] = Channel(stack)
        return self._channels[channel]

    def block(self, steps: Iterable[Step]) -> Steps:
        return [self.step(step) for step in steps]

    def step(self, old: Step, inside: Callable[[Steps], Steps] | None = None) -> Step:
        """`inside` stands in for `block`."""
        step = renamed(old, self.ref)
        if isinstance(step, Compound):
            step.token = object()
            if type(step) is Loop:
                step.index = self.define(step.index)
                step.until = step.until and self.cell(step.until)
            step.blocks = [(inside or self.block)(block) for block in step.blocks]
        elif type(step) is Store:
            step.cell = self.cell(step.cell)
        elif type(step) is Load and type(step.source) is Cell:
            step.args = (self.cell(step.source),)
        elif isinstance(step, (Push, Pop)):
            step.channel = self.channel(step.channel)
        step.outputs = [self.define(var) for var in step.outputs]
        return step
