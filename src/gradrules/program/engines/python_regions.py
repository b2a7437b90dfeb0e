"""A region as generated Python, with its loops and branches as Python's own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradrules.core.float_errors import silenced
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function, Plain, Shape
from gradrules.program.engines.expressions import StepWriter
from gradrules.program.ir import Step, Var, guard, guards_a_truth, identity, is_as_expected
from gradrules.program.region import (
    STACK_LIMIT,
    Access,
    Cell,
    Compound,
    If,
    Load,
    Loop,
    Pop,
    Push,
    Ref,
    Region,
    Stack,
    StackLimitError,
    Steps,
    Store,
    Unmet,
    size_of,
    walk,
)

_OBJECT_BYTES = 40  # of a NumPy scalar in a list; an array takes three times that


class TooLong(Exception):
    """A run has made more steps than it was given."""


def compile_region(region: Region, limit: int | None = None) -> Function:
    """A function from its inputs to a tuple of its outputs, each of which is new."""
    writer = _RegionWriter(region, limit)
    exec(compile("\n".join(writer.lines), "<gradrules replay>", "exec"), writer.namespace)
    return silenced(writer.namespace["replay"])


class _RegionWriter(StepWriter):
    """No step changes an array but a cell's, and a load copies, so values may share memory."""

    def __init__(self, region: Region, limit: int | None) -> None:
        super().__init__()
        self._limit, self._origin = limit, region.origin
        self._places: dict[object, str] = {}  # the names of cells, stacks and flat arrays
        self.lines = [f"def replay({', '.join(map(self._define, region.inputs))}):"]
        start = [f"steps, stored = {limit}, 0"]
        for step in walk(region.body):
            if type(step) is Store and step.cell not in self._places:
                cell, name = step.cell, self._place(step.cell)
                zeros = f"{self.constant(np.zeros)}({size_of(cell)}, {self.constant(cell.dtype)})"
                start.append(f"{name} = {zeros}")
            elif isinstance(step, (Push, Pop)) and step.channel.stack not in self._places:
                start.append(self._new_stack(step.channel.stack))
        for ref in region.outputs:
            if type(ref) is Var and ref.dtype.hasobject and ref not in self._names:
                start.append(f"{self._define(ref)} = []")  # a stack that nothing goes onto
        body = self._block(region.body, is_whole=True)
        results = "".join(f"{self._result(ref)}, " for ref in region.outputs)
        self.lines += [f" {line}" for line in (*start, *body, f"return ({results})")]

    def _define(self, var: Var) -> str:
        return self._names.setdefault(var, f"v{len(self._names)}")

    def _place(self, key: object) -> str:
        return self._places.setdefault(key, f"m{len(self._places)}")

    def _new_stack(self, stack: Stack) -> str:
        name, outside = self._place(stack), stack.outside
        if outside in self._names:  # another sweep may follow, so it stays as it is
            return f"{name} = {self._names[outside]}.copy()"
        return f"{name} = []" if outside is None else f"{name} = {self._define(outside)} = []"

    def _result(self, ref: Any) -> str:
        if ref.dtype.hasobject:
            return self.text(ref)
        copy = f"{self.constant(np.array)}({self.text(ref)}, order='C')"
        return copy if ref.shape else f"{copy}[()]"

    def _block(self, steps: Steps, is_whole: bool = False) -> list[str]:
        lines: list[str] = []
        for step in steps:
            lines += self._step(step)
            if is_whole and isinstance(step, Compound):
                lines.append(f"{self.constant(self._origin.note_stack)}(stored)")
        if pushes := [step for step in steps if type(step) is Push]:
            size = sum(_bytes_on_stack(push.args[0]) for push in pushes)
            error = self.constant(StackLimitError), self.constant(pushes[0].channel.stack)
            lines.append(
                f"if (stored := stored + {size}) > {STACK_LIMIT}: raise {error[0]}({error[1]})"
            )
        if size := sum(_bytes_on_stack(step.outputs[0]) for step in steps if type(step) is Pop):
            lines.append(f"stored -= {size}")
        return lines

    def _inside(self, steps: Steps) -> list[str]:
        return [f" {line}" for line in self._block(steps) or ["pass"]]

    def _step(self, step: Step) -> Iterator[str]:
        if type(step) is Loop:
            yield from self._loop(step)
        elif type(step) is If:
            yield from (f"if {self.text(step.args[0])}:", *self._inside(step.blocks[0]))
            yield from ("else:", *self._inside(step.blocks[1])) if step.blocks[1] else ()
        elif type(step) is Load:
            yield f"{self._define(step.outputs[0])} = {self._load(step)}"
        elif type(step) is Store:
            target = self._elements(self._place(step.cell), step.access)
            yield f"{target} {'+=' if step.add else '='} {self.text(step.args[0])}"
        elif type(step) is Push:
            yield f"{self._place(step.channel.stack)}.append({self.text(step.args[0])})"
        elif type(step) is Pop:
            yield f"{self._define(step.outputs[0])} = {self._place(step.channel.stack)}.pop()"
        elif step.op is guard:
            value, expected = step.args
            holds = (
                f"{self.constant(is_as_expected)}({self.text(value)}, {self.constant(expected)})"
            )
            if guards_a_truth(step):
                holds = f"({'' if expected else 'not '}{self.text(value)})"
            yield f"if not {holds}: raise {self.constant(Unmet)}({self.constant(step)})"
        else:
            yield self._call(step)

    def _call(self, step: Step) -> str:
        text = self.expression(step)
        targets = ", ".join(map(self._define, step.outputs))
        if step.result is not None:
            return f"[{targets}] = {self.constant(step.result)}({text})"
        if step.op is stop_gradient:
            text = self.text(step.args[0])
        elif step.op is identity or not step.inputs():
            text = (
                f"{self.constant(np.asarray)}({text}, {self.constant(step.outputs[0].dtype)})[()]"
            )
        return f"{targets} = {text}" if step.outputs else text

    def _loop(self, loop: Loop) -> Iterator[str]:
        index, turns = self._define(loop.index), self._place(loop)
        count = self.constant(math.inf) if loop.count is None else self.text(loop.count)
        yield f"{turns} = 0"
        until = "" if loop.until is None else f" and not {self._place(loop.until)}[0]"
        yield f"while {turns} < {count}{until}:"
        position = f"{count} - 1 - {turns}" if loop.backwards else turns
        yield f" {index} = {self.constant(np.int64)}({position})"
        yield f" {turns} += 1"
        if self._limit is not None:
            yield f" steps -= {len(loop.blocks[0])}"
            yield f" if steps < 0: raise {self.constant(TooLong)}"
        yield from self._inside(loop.blocks[0])
        for var in loop.outputs:
            yield f"{self._define(var)} = {self.constant(np.int64)}({turns})"

    def _load(self, step: Load) -> str:
        source = step.source
        if type(source) is Cell:
            copy = ".copy()" if step.access.shape else ""
            return self._elements(self._place(source), step.access) + copy
        if type(source) is Var:
            flat = self.text(source) + ("" if len(source.shape) == 1 else ".ravel()")
        else:
            flat = self.constant(self._flat(source))
        return self._elements(flat, step.access)

    def _flat(self, array: Ref) -> Plain:
        return self.namespace.setdefault(f"flat{id(array)}", np.ravel(array))  # type: ignore[no-any-return]

    def _elements(self, flat: str, access: Access) -> str:
        start = access.start.text(self.text)
        if not access.shape:
            return f"{flat}[{start}]"
        if access.strides == (1,):
            return f"{flat}[{start}:{start} + {access.shape[0]}]"
        layout = self.constant(access.shape), self.constant(access.strides)
        return f"{self.constant(_window)}({flat}, {start}, {', '.join(layout)})[...]"


def _window(flat: Plain, start: int, shape: Shape, strides: Shape) -> Plain:
    size = flat.itemsize
    flat = np.ascontiguousarray(flat)
    return np.ndarray(shape, flat.dtype, flat, start * size, [stride * size for stride in strides])


def _bytes_on_stack(value: Ref) -> int:
    return 8 * size_of(value) + _OBJECT_BYTES * (3 if value.shape else 1)
