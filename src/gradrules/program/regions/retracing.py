"""Running a region's steps again on stand-ins, to make another region of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import GETITEM, assign
from gradrules.arrays.writes import overwritten_by_later, with_added, with_set
from gradrules.core import builtin
from gradrules.core.levels import Box, Trace, concrete
from gradrules.core.operands import as_array, is_inexact
from gradrules.core.operation import operation
from gradrules.core.values import Array, Index
from gradrules.program.copying import StepCopier
from gradrules.program.evaluate import run_step
from gradrules.program.ir import Step, Var, substituted
from gradrules.program.region import Compound, Ref, Region, Statement, Steps
from gradrules.program.regions.activity import Holder, useful
from gradrules.program.regions.tracer import RegionTracer, SealedCall, Uncapturable, fitted
from gradrules.tracked import box


class Retracer:
    """Copies each step, unless it is `active`: that runs on boxes of a `trace` above the tracer."""

    trace: Trace

    def __init__(self, region: Region, tracer: RegionTracer, active: set[Holder]) -> None:
        self.region, self.tracer, self.active = region, tracer, active
        self.copier, tracer.line = StepCopier(), str(region.origin.site)
        self.inputs = [self.copier.define(var) for var in region.inputs]
        self.nodes: dict[Var, object] = {}  # what `trace` knows of each active Var
        self._in_results = useful(region.body, region.outputs[: region.results])

    def below(self, ref: Ref) -> Any:
        """A value of the old region, as a box of the tracer."""
        return self.tracer.boxed(self.copier.ref(ref))

    def node(self, ref: Ref) -> Any:
        return self.nodes.get(ref) if type(ref) is Var else None

    def copy(self, step: Step) -> Any:
        self.tracer.add(new := self.copier.step(step))
        return new

    def run(self, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, Compound):
                self.compound(step)
            elif isinstance(step, Statement):
                self.transfer(step)
            elif self.active.isdisjoint(step.outputs) or not any(map(self.moves, step.inputs())):
                self.inactive(step)
            else:
                # A kink does no harm in what only decides, as a residual's size does.
                self.tracer.allows_ties = self._in_results.isdisjoint(step.outputs)
                self._call(step)
                self.tracer.allows_ties = False

    def moves(self, ref: Ref) -> bool:
        return self.node(ref) is not None

    def inactive(self, step: Step) -> None:
        self.copy(step)

    def compound(self, step: Compound) -> None:
        self.tracer.add(self.copier.step(step, self.inside))

    def inside(self, steps: Steps) -> Steps:
        with self.tracer.block() as block:
            self.run(steps)
        return block

    def transfer(self, step: Statement) -> None:
        """A load, a store, a push or a pop."""
        self.copy(step)

    def defined(self, var: Var, node: object) -> None:
        self.nodes[var] = node

    def _call(self, step: Step) -> None:
        inputs = step.inputs()
        values = {var: self.below(var) for var in inputs}
        if isinstance(step, SealedCall) and len(step.examples) == len(inputs):
            for var, example in zip(inputs, step.examples, strict=True):
                if isinstance(values[var], Box):
                    example = np.array(example) if var.is_array else np.asarray(example)[()]
                    example = example.item() if var.weak and not self.moves(var) else example
                    values[var] = box(example, self.tracer, values[var]._node)
        for var in filter(self.moves, set(inputs)):
            values[var] = box(self._lifted(values[var]), self.trace, self.nodes[var])
        if step.op is with_set or step.op is with_added:
            array, index, value = (substituted(arg, values) for arg in step.args)
            results: Sequence[Any] = [_WRITTEN.bind(array, index, value, add=step.op is with_added)]
        else:
            results = _outputs(step, run_step(step, values))
        for var, result in zip(step.outputs, results, strict=True):
            if self.trace.owns(result):
                self.defined(var, result._node)
            result = self.trace.open(result)
            if np.shape(concrete(result)) != var.shape:
                raise Uncapturable(f"the rule for {step.name} gives another shape than it does")
            self.copier.refs[var] = self.tracer.ref(fitted(result, var.shape, var.dtype))

    def _lifted(self, value: object) -> Any:
        return value if isinstance(value, Box) else self.tracer.lift(value)


def _outputs(step: Step, result: object) -> Sequence[Any]:
    if step.result is None:
        return [result]
    if (leaves := step.result.structure.leaves_of(result)) is None:
        raise Uncapturable(f"the rule for {step.name} gives another form of result than it does")
    return [x for x, ref in zip(leaves, step.result.leaves, strict=True) if type(ref) is Var]


def _written(array: Array, index: Index, value: object, *, add: bool) -> Any:
    """A write as an operation. A tape undoes a real one, and so could be swept only once."""
    return assign(np.copy(array, order="C"), index, value, add)


_WRITTEN = operation(_written)


@builtin.grad(_WRITTEN, linear=True, rearranges=True, selects=True, inlined=True)
def _written_rule(array: Array, index: Index, value: object, *, add: bool) -> tuple[Any, Any]:
    shape = np.shape(concrete(value)) if is_inexact(value) else None

    def pullback(g: Array) -> tuple[Any, ...]:
        part = as_array(GETITEM.bind(g, index))
        if not add and (lost := overwritten_by_later(g.shape, index)) is not None:
            part = np.where(lost, 0, part)
        if shape is not None and len(shape) > part.ndim:
            part = np.reshape(part, (1,) * (len(shape) - part.ndim) + part.shape)
        return g if add else _written(g, index, 0, add=False), None, part

    return _written(array, index, value, add=add), pullback
