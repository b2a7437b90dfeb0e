"""A pass that spells complex steps in real ones, which the graph can fuse and vectorise.

Every complex Var gets a Var for each part. A step that needs it whole is kept, after a `complex_of`
and before an `np.real` and an `np.imag`. The program's inputs and outputs stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradrules.arrays.writes import with_added, with_set
from gradrules.core.operation import traits_of
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import DType, Shape
from gradrules.program import region as r
from gradrules.program.engines.native.complex_formulas import FORMULAS
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.pairs import PART_TYPES, complex_of, formula, has_parts
from gradrules.program.engines.native.templates import is_native, promoted_as
from gradrules.program.ir import Block, Step, Var, identity
from gradrules.program.passes.simplifying import key_of
from gradrules.program.region import Ref, Steps

_LARGE = 4096  # elements
_MOVED: dict[object, Sequence[int]] = {np.where: (1, 2), with_set: (0, 2), with_added: (0, 2)}


def split_complex(program: Block, compiled: set[Step]) -> Block:
    """`compiled` has the steps whose regions are to be C. What replaces one is added to it."""
    inner = [each for step in compiled for each in r.walk(step.kwargs["region"].body)]
    made = (var for step in (*program.steps, *inner) for var in step.outputs)
    if not any(map(has_parts, program.inputs)) and not any(map(has_parts, made)):
        return program
    splitter = _Splitter(compiled)
    splitter.take_apart(program.inputs)
    for step in program.steps:
        splitter.add(step)
    splitter.make_whole(ref for ref in program.outputs if type(ref) is Var)
    return replace(program, steps=splitter.steps)


def _is_complex(ref: Any) -> bool:
    return type(ref) is complex or (_has_form(ref) and ref.dtype.kind == "c")


def _has_form(ref: Any) -> bool:
    return isinstance(ref, (Var, np.ndarray, np.generic, r.Cell))


def _is_held(ref: Any) -> bool:
    if type(ref) is Var:
        return is_native(ref) or has_parts(ref)
    if _has_form(ref):
        return ref.dtype.kind in "biufc" and ref.size > 0
    return type(ref) in (float, complex, bool) or (type(ref) is int and abs(ref) < 2**63)


def _shape(ref: Ref) -> Shape:
    return getattr(ref, "shape", ())


def _part_like(var: Var) -> Var:
    return Var(var.shape, PART_TYPES[var.dtype], var.is_array)


@dataclass
class _Formulas:
    """The `Arithmetic` of one step."""

    apply: Callable[[str, Sequence[Ref], DType, DType], Var]
    dtype: DType
    is_scalar: bool

    def __call__(self, template: str, *operands: Ref, is_test: bool = False) -> Var:
        text = template.replace("#", "f" if self.dtype == np.float32 else "")
        return self.apply(text, operands, self.dtype, r.BOOL if is_test else self.dtype)


class _Splitter:
    def __init__(self, compiled: set[Step]) -> None:
        self.steps: Steps = []
        self._compiled = compiled
        self._parts: dict[object, Sequence[Ref]] = {}  # of Vars and cells, and by id of constants
        self._large: dict[object, Any] = {}  # constants
        # What the steps so far define, in this block and those around it:
        self._whole: set[Var] = set()
        self._formulas: dict[object, Var] = {}

    def take_apart(self, values: Iterable[Var]) -> None:
        for var in filter(has_parts, values):
            self._whole.add(var)
            for op, part in zip((np.real, np.imag), self._new_parts(var), strict=True):
                self.steps.append(Step(op, (var,), {}, (part,)))

    def make_whole(self, values: Iterable[Var]) -> None:
        for var in values:
            if var in self._parts and var not in self._whole:
                self._whole.add(var)
                self.steps.append(Step(complex_of, self._parts[var], {}, (var,)))

    def add(self, step: Step) -> None:
        if step in self._compiled:
            self._region(step)
        elif isinstance(step, r.Statement):
            self._statement(step)
        elif not any(map(_is_complex, (*step.outputs, *step.inputs()))):
            self.steps.append(step)
        elif step.sealed or step.pointer or step.result or not self._in_parts(step):
            self.make_whole(step.inputs())
            self.steps.append(step)
            self.take_apart(step.outputs)

    def _new_parts(self, var: Var) -> Sequence[Var]:
        parts = self._parts[var] = _part_like(var), _part_like(var)
        return parts

    def _parts_of(self, ref: Ref) -> Sequence[Ref]:
        """Of a real value too."""
        if not _is_complex(ref):
            return ref, 0.0
        if type(ref) is r.Cell and ref not in self._parts:
            self._parts[ref] = [r.Cell(ref.shape, PART_TYPES[ref.dtype]) for _ in range(2)]
        if type(ref) in (Var, r.Cell):
            return self._parts[ref]
        real, imag = self._parts.setdefault(id(ref), (np.real(ref), np.imag(ref)))
        if np.size(ref) >= _LARGE and ref.dtype in PART_TYPES:
            # A pullback has the conjugate of a constant, which need not be fetched from memory too.
            alike = self._large.setdefault((ref.shape, ref.dtype, ref.flat[0].real), ref)
            first = self._parts[id(alike)]
            if alike is not ref and np.conjugate(alike).tobytes() == ref.tobytes():
                return first[0], self._formula("-{0}", first[1:], imag.dtype, imag.dtype)
        return real, imag

    def _fitted(self, ref: Ref, shape: Shape, dtype: DType) -> Var:
        if type(ref) is Var and (ref.shape, ref.dtype, ref.weak) == (shape, dtype, False):
            return ref
        self.steps.append(Step(identity, (ref,), {}, (var := Var(shape, dtype, bool(shape)),)))
        return var

    def _define(self, out: Var, found: Any) -> bool:
        if has_parts(out):
            self._parts[out] = [self._fitted(x, out.shape, PART_TYPES[out.dtype]) for x in found]
        else:
            self.steps.append(Step(identity, (found,), {}, (out,)))
        return True

    def _formula(self, template: str, operands: Sequence[Ref], dtype: DType, result: DType) -> Var:
        if (key := (template, dtype, *map(key_of, operands))) not in self._formulas:
            shape = np.broadcast_shapes(*map(_shape, operands))
            var = self._formulas[key] = Var(shape, result, bool(shape))
            self.steps.append(
                Step(formula, operands, {"template": template, "dtype": dtype}, (var,))
            )
        return self._formulas[key]

    def _in_parts(self, step: Step) -> bool:
        """Whether the step could be spelled in real ones."""
        op, args, traits = step.op, step.args, traits_of(step.op)
        if len(step.outputs) != 1 or not _is_held(out := step.outputs[0]) or not args:
            return False
        if type(op) is np.ufunc:
            if op not in FORMULAS or step.kwargs or not all(map(_is_held, args)):
                return False
            dtype = PART_TYPES.get(op.resolve_dtypes((*map(promoted_as, args), None))[0])
            parts = [part for arg in args for part in self._parts_of(arg)]
            return dtype is not None and self._define(
                out, FORMULAS[op](_Formulas(self._formula, dtype, not out.shape), *parts)
            )
        if op in (np.real, np.imag):
            return _is_held(args[0]) and self._define(out, self._parts_of(args[0])[op is np.imag])
        if not has_parts(out):
            return False
        if op in (identity, stop_gradient) or traits.lower is Lowering.convert:
            return _is_held(args[0]) and self._define(out, self._parts_of(args[0]))
        if op in _MOVED:
            return self._moved(step, _MOVED[op])
        if traits.rearranges and traits.lower:  # what follows an array may be an index or a shape
            only_first = traits.selects or type(args[-1]) is tuple
            return self._moved(step, [0] if only_first else range(len(args)))
        return False

    def _moved(self, step: Step, places: Sequence[int]) -> bool:
        """A step that moves or adds the elements of these arguments does so to each part."""
        out, args = step.outputs[0], step.args
        if not all(_is_held(x) if i in places else not _is_complex(x) for i, x in enumerate(args)):
            return False
        for k, part in enumerate(self._new_parts(out)):
            new = [
                self._fitted(self._parts_of(x)[k], _shape(x), part.dtype) if i in places else x
                for i, x in enumerate(args)
            ]
            self.steps.append(half := step.replaced(new, step.kwargs))
            half.outputs = (part,)
        return True

    def _spread(self, refs: Iterable[Ref]) -> list[Ref]:
        return [x for ref in refs for x in (self._parts_of(ref) if _is_complex(ref) else [ref])]

    def _defined(self, values: Iterable[Var]) -> list[Var]:
        return [x for var in values for x in (self._new_parts(var) if has_parts(var) else [var])]

    def _block(self, steps: Steps) -> Steps:
        around = self.steps, self._whole, self._formulas
        self.steps, self._whole, self._formulas = [], set(self._whole), dict(self._formulas)
        for step in steps:
            self.add(step)
        steps, (self.steps, self._whole, self._formulas) = self.steps, around
        return steps

    def _region(self, step: Step) -> None:
        old: r.Region = step.kwargs["region"]
        args: list[Ref] = []
        for var, ref in zip(old.inputs, step.args, strict=True):
            args += self._stored(ref, var) if has_parts(var) else [ref]
        inner = _Splitter(self._compiled)  # other regions may have the same Vars
        inputs, body = inner._defined(old.inputs), inner._block(old.body)
        region = r.Region(inputs, body, inner._spread(old.outputs), old.origin)
        self.steps.append(new := r.as_step(step.op, region, args, self._defined(step.outputs)))
        new.keep, new.line = step.keep, step.line
        self._compiled.add(new)

    def _stored(self, ref: Ref, like: Var | r.Cell) -> list[Var]:
        return [self._fitted(x, _shape(ref), PART_TYPES[like.dtype]) for x in self._parts_of(ref)]

    def _statement(self, step: Step) -> None:
        if isinstance(step, r.Compound):
            self.steps.append(step.with_blocks([self._block(block) for block in step.blocks]))
        elif type(step) is r.Load and has_parts(step.outputs[0]):
            for source, part in zip(
                self._parts_of(step.source), self._defined(step.outputs), strict=True
            ):
                self.steps.append(r.Load(source, step.access, part))
        elif type(step) is r.Store and has_parts(step.cell):
            values = self._stored(step.args[0], step.cell)
            for cell, value in zip(self._parts_of(step.cell), values, strict=True):
                self.steps.append(r.Store(cell, step.access, value, step.add))
        elif type(step) is r.Push:
            self.steps += [r.Push(step.channel, part) for part in self._spread(step.args)]
        elif type(step) is r.Pop:
            self.steps += [r.Pop(step.channel, part) for part in self._defined(step.outputs)[::-1]]
        else:
            self.steps.append(step)
