"""One member's way through a flat function, as a program that is replayed on many members.

A value is either a *stack*, with the members along its first axis, or the same for them all.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradrules.bridges._common import ArrayFunction
from gradrules.core.containers import flatten
from gradrules.core.levels import Fence
from gradrules.core.operands import unbox_objects
from gradrules.core.snapshots import own_copy
from gradrules.core.telling import gathering
from gradrules.core.values import Parts, Plain
from gradrules.custom.foreign import close
from gradrules.dispatch.wrappers import Primitive, is_elementwise
from gradrules.operators.dense import chunk_for
from gradrules.operators.nans import any_nan
from gradrules.program.evaluate import outputs_of, run_step
from gradrules.program.ir import GuardMiss, Step, Var, guard
from gradrules.program.passes.dead_code import remove_dead_code
from gradrules.program.passes.pipeline import optimise, run_passes
from gradrules.program.program import Program
from gradrules.program.tracer import Tracer
from gradrules.traces.batch import Batch
from gradrules.traces.members import telling_members

Replayed = tuple[Plain, Parts]  # the positions of some members, and the stacks of their outputs
_NO_HITS: Replayed = np.empty(0, int), []


class _NotingTracer(Tracer):
    """Notes the rules that it followed, since what they read is now constant."""

    def __init__(self) -> None:
        super().__init__(checks=True)
        self.roots: list[object] = []

    def note_code(self, function: object, arguments: Iterable[object]) -> None:
        self.roots.append(function)


class Path:
    def __init__(self, program: Program, tracer: _NotingTracer) -> None:
        self._program, self.roots, self._versions = program, tracer.roots, tracer.consulted
        self._takes_only_members: set[Step] = set()
        last = program._last_uses()
        self._steps = [
            (step, step.inputs(), [var for var in step.inputs() if last[var] == position])
            for position, step in enumerate(program)
        ]
        self._varying: dict[Sequence[bool], tuple[set[Var], int]] = {}

    @staticmethod
    def traced(flat: ArrayFunction, member: Parts) -> Path | None:
        """None if the function cannot be followed, or calls code that may have state."""
        try:
            # The member has run already, so it has given its warnings, and raised its own errors.
            with Fence(flat, None), gathering(), np.errstate(all="ignore"):
                with _NotingTracer() as tracer:
                    outputs = flat(*[tracer.input(own_copy(x)) for x in member])
                    block = tracer.finish([unbox_objects(y) for y in outputs])
                program = Program(block.inputs, block.steps, block.outputs, block.structure)
                program = _without_final_checks(optimise(run_passes(program, ())))
        except Exception:
            return None
        if any(step.sealed and not _is_elementwise(step.op) for step in program):
            return None
        return Path(program, tracer)

    def is_current(self) -> bool:
        return all(op.version == version for op, version in self._versions.items())

    def replay(self, values: Parts, stacked: Sequence[bool], size: int) -> Replayed:
        """The members that take this path and get finite results, and the stacks of those.

        The others, run alone, will warn or raise as they should.
        """
        varying, chunk = self._varying_with(stacked)
        pieces = []
        try:
            with np.errstate(all="ignore"):
                for start in range(0, size, chunk):
                    part = slice(start, start + chunk)
                    given = [x[part] if s else x for x, s in zip(values, stacked, strict=True)]
                    pieces.append(self._run(given, varying, np.arange(size)[part]))
        except Exception:
            return _NO_HITS
        if len(pieces := [piece for piece in pieces if len(piece[0])]) < 2:
            return pieces[0] if pieces else _NO_HITS
        hits, outputs = zip(*pieces, strict=True)
        return np.concatenate(hits), [np.concatenate(ys) for ys in zip(*outputs, strict=True)]

    def _varying_with(self, stacked: Sequence[bool]) -> tuple[set[Var], int]:
        """The Vars that are stacks, and how many members fit in memory at once."""
        if stacked not in self._varying:
            varying = {var for var, s in zip(self._program.inputs, stacked, strict=True) if s}
            for step, inputs, _ in self._steps:
                if not varying.isdisjoint(inputs):
                    varying.update(step.outputs)
            elements = sum(math.prod(var.shape) for var in varying)
            self._varying[stacked] = varying, chunk_for(elements // 4)
        return self._varying[stacked]

    def _run(self, given: Parts, varying: set[Var], hits: Plain) -> Replayed:
        values = dict(zip(self._program.inputs, given, strict=True))
        for step, inputs, spent in self._steps:
            if varying.isdisjoint(inputs):
                found = outputs_of(step, run_step(step, values))
                pairs = zip(step.outputs, found, strict=True)
                values.update((var, y.item() if var.weak else y) for var, y in pairs)
            elif step.op is guard:
                # Those that miss go at once: a later step may be unsafe on their values.
                if not (holds := _in_each(values[step.args[0]] == step.args[1])).all():
                    values = {v: x[holds] if v in varying else x for v, x in values.items()}
                    if not len(hits := hits[holds]):
                        return _NO_HITS
            else:
                found = self._on_stacks(step, values, varying, len(hits))
                for var, y in zip(step.outputs, found, strict=True):
                    if y.shape != (len(hits), *var.shape) or y.dtype != var.dtype:
                        raise GuardMiss
                    values[var] = y
            for var in spent:
                values.pop(var, None)
        outputs = [
            values[ref] if _is_in(ref, varying) else _repeated(_value(ref, values), len(hits))
            for ref in self._program.outputs
        ]
        finite = np.logical_and.reduce([_in_each(np.isfinite(y)) for y in outputs])
        return (hits, outputs) if finite.all() else (hits[finite], [y[finite] for y in outputs])

    def _on_stacks(self, step: Step, values: dict[Var, Any], varying: set[Var], size: int) -> Parts:
        op = step.op
        if step.sealed:
            return self._elementwise(step, values, varying, size)
        if type(op) is np.ufunc and op.signature is None and op.nout == 1 and not step.kwargs:
            if all(type(arg) not in (list, tuple) for arg in step.args):
                var, args = step.outputs[0], []
                for arg in step.args:
                    args.append(_aligned(arg, values, varying, len(var.shape)))
                    if _is_in(arg, varying) and arg.weak and var.dtype.kind in "fc":
                        args[-1] = args[-1].astype(var.dtype)  # as Python's numbers would be
                return [op(*args)]
        with Batch(size) as batch:
            boxes = {
                var: batch.member(values[var], var.is_array) if var in varying else values[var]
                for var in step.inputs()
            }
            return [batch.stack(y) for y in outputs_of(step, run_step(step, boxes))]

    def _elementwise(self, step: Step, values: dict[Var, Any], varying: set[Var], n: int) -> Parts:
        """Users' code that is declared elementwise gets whole stacks, if it can take them."""
        stacks = [var for var in step.inputs() if var in varying]

        def member(i: int) -> Parts:
            given = {var: values[var][i] if var in varying else values[var] for var in inputs}
            return outputs_of(step, run_step(step, given))

        def agrees(found: Parts, i: int) -> bool:
            return all(map(same_result, [y[i] for y in found], member(i)))

        inputs, ndim = step.inputs(), max(len(var.shape) for var in step.outputs)
        if step not in self._takes_only_members and all(len(v.shape) <= ndim for v in stacks):
            try:
                given = {var: own_copy(_aligned(var, values, varying, ndim)) for var in inputs}
                found = _output_stacks(step, run_step(step, given), n, ndim)
                if all(agrees(found, i) for i in telling_members([values[v] for v in stacks], n)):
                    return found
            except Exception:  # it takes only scalars; an error of its own will come up again
                pass
            self._takes_only_members.add(step)
        if step.kwargs or len(step.outputs) > 1 or step.outputs[0].shape:
            return [np.array(column) for column in zip(*map(member, range(n)), strict=True)]
        return [_by_rows(step, values, varying, n)]


def _without_final_checks(program: Program) -> Program:
    """A replay tests its outputs for NaN anyway."""
    outputs = {ref for ref in program.outputs if type(ref) is Var}

    def is_final_check(step: Step) -> bool:
        test = program.producer(step.args[0]) if step.op is guard else None
        return bool(
            test and test.op is any_nan and _is_in(test.args[0], outputs) and not step.args[1]
        )

    steps = [step for step in program if not is_final_check(step)]
    return remove_dead_code(dataclasses.replace(program, steps=steps))


def same_result(a: Plain, b: Plain) -> bool:
    """Whether they differ by no more than NumPy's loops for scalars and for arrays do."""
    return a.shape == b.shape and (a.tobytes() == b.tobytes() or close(a, b))


def _by_rows(step: Step, values: dict[Var, Any], varying: set[Var], n: int) -> Plain:
    """A function with one scalar result, on each member, at little more than its own cost."""
    if len(step.inputs()) > sum(type(arg) is Var for arg in step.args):
        raise GuardMiss
    columns = [values[a] if _is_in(a, varying) else [_value(a, values)] * n for a in step.args]
    return np.array(list(map(step.op, *columns))).reshape(n)


def _output_stacks(step: Step, result: object, size: int, ndim: int) -> Parts:
    leaves = flatten(result)[0]
    refs = step.outputs if step.result is None else step.result.leaves
    stacks = []
    for leaf, ref in zip(leaves, refs, strict=True):
        if type(ref) is Var:
            shape = (size, *(1,) * (ndim - len(ref.shape)), *ref.shape)
            if not isinstance(step.op, Primitive):  # a partial derivative may be constant
                leaf = np.broadcast_to(leaf, shape)
            if np.shape(leaf) != shape:
                raise GuardMiss
            stacks.append(np.array(leaf, ref.dtype).reshape(size, *ref.shape))
    return stacks


def _is_elementwise(function: object) -> bool:
    """Whether it is a ufunc, has a `scalar_rule` or is one, and is not said to have state."""
    if not isinstance(function, Primitive):
        rule = getattr(getattr(function, "__self__", None), "rule", None)
        return rule is not None and rule.kind == "scalar" and not rule.opaque
    return is_elementwise(function)


def _is_in(ref: object, varying: set[Var]) -> bool:
    return type(ref) is Var and ref in varying


def _value(ref: object, values: dict[Var, Any]) -> Any:
    return values[ref] if type(ref) is Var else ref


def _aligned(ref: Any, values: dict[Var, Any], varying: set[Var], ndim: int) -> Any:
    """A value that broadcasts against stacks whose members have `ndim` axes."""
    value = _value(ref, values)
    if _is_in(ref, varying) and len(ref.shape) < ndim:
        return value.reshape(len(value), *(1,) * (ndim - len(ref.shape)), *ref.shape)
    return value


def _repeated(value: object, size: int) -> Plain:
    return np.broadcast_to(value, (size, *np.shape(value)))  # type: ignore[call-overload,no-any-return]


def _in_each(condition: Plain) -> Any:
    """For each member, whether all its elements are true."""
    return condition if condition.ndim == 1 else condition.all(tuple(range(1, condition.ndim)))
