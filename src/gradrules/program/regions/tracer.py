"""Writing down the steps of a region.

Its boxes are *stand-ins*: each holds one example, of a value that will differ from turn to turn.
So no decision is taken from them. What would be one is a guard, or else ends the capture.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.callstack import user_line
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, Fence, concrete
from gradrules.core.operands import dtype_of, shape_of
from gradrules.core.operation import NO_KEYWORDS, NO_MATCH, Operation, operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import DType, Function, Mask, Shape
from gradrules.errors import Notice, name_of
from gradrules.program.copying import StepCopier
from gradrules.program.doubts import REASON, Doubts
from gradrules.program.ir import Step, Var, guard, identity
from gradrules.program.region import (
    BOOL,
    FLOAT,
    INT,
    Access,
    Cell,
    If,
    Load,
    Ref,
    Region,
    Require,
    Steps,
    Store,
    copy_of,
)
from gradrules.program.regions.decisions import as_decision
from gradrules.program.regions.integers import LARGEST, Bounds, Integers
from gradrules.program.tracer import Tracer
from gradrules.tracked import TrackedScalar, box

_PYTHONS = (float, int, bool, complex)
_DIVISIONS = {operator.truediv, operator.floordiv, operator.mod}
_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs}
_NOT_FINITE = "a result is not finite, where Python may raise an error"


class Uncapturable(BaseException):
    """Some code cannot be a part of a region. It is no `Exception`, which rules would catch."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason, self.line = reason, user_line()


class NeedsConstant(Uncapturable):
    """It could be, if a value were the same in each turn."""


class SealedCall(Step):
    """A call of users' code, with arguments that it has really been given."""

    __slots__ = ("examples",)
    examples: list[object]  # for its `inputs()`


class RegionTracer(Tracer):
    """No Var of a region is weak, but for the argument of a sealed call. Its box may be."""

    has_stand_ins = True
    allows_ties = False
    line = ""  # of the region that it is transforming, whose user's frames have ended

    def __init__(self, outer: Tracer, is_differentiated: bool) -> None:
        """With `is_differentiated`, the steps are to keep all that a derivative needs."""
        super().__init__(checks=True)
        self.outer: Tracer = outer.outer if isinstance(outer, RegionTracer) else outer
        self.verbatim = self.is_differentiated = is_differentiated
        self.consulted, self.outside = outer.consulted, outer.outside
        self.given_objects, self._pointer_calls = outer.given_objects, outer._pointer_calls
        self._first_frame = outer._first_frame
        self.integers, self.doubts = Integers(), Doubts(self._insisting)
        self._is_in_try: bool | None = None

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Record, again if need be, with every other trace out of reach."""
        self.closed = None
        with Fence(RegionTracer, None), self, np.errstate(all="ignore"):
            yield

    @contextlib.contextmanager
    def block(self, steps: Steps | None = None) -> Iterator[Steps]:
        """Record into a new list, or at the end of one."""
        outer = self.steps, self._guards
        self.steps, self._guards = [] if steps is None else steps, {}
        try:
            yield self.steps
        finally:
            self.steps, self._guards = outer

    @contextlib.contextmanager
    def when(self, condition: Mask) -> Iterator[Steps]:
        """Record the first arm of a branch. Gives the list for the second."""
        otherwise: Steps = []
        with self.block() as then:
            yield otherwise
        self.add(If(self.ref(condition), then, otherwise))

    def add(self, step: Step) -> None:
        self.steps.append(step)

    def ref(self, value: object) -> Ref:
        return self._reference(value)

    def stand_in(self, example: Any) -> Any:
        """A box of a new Var, which the caller defines."""
        example = np.asarray(example)[()] if type(example) in _PYTHONS else example
        var = Var.of(example)
        var.example = example
        return self.boxed(var)

    def boxed(self, ref: Ref) -> Any:
        """It is read-only, or a snapshot of it from one block might be used in another."""
        if type(ref) is not Var:
            return ref
        example = ref.example
        if type(example) is np.ndarray:
            (example := example.view()).setflags(write=False)
        return box(example, self, ref)

    def load(self, source: Cell | Ref, access: Access, example: Any) -> Any:
        result = self.stand_in(example)
        self.add(Load(source, access, result._node))
        return result

    def read(self, cell: Cell, access: Access | None = None) -> Any:
        """`load`, for a cell whose contents do not matter while it is traced."""
        access = access or Access.of(cell.shape)
        return self.load(cell, access, ones(access.shape, cell.dtype))

    def store(
        self, cell: Cell, value: Any, access: Access | None = None, add: bool = False
    ) -> None:
        access = access or Access.of(cell.shape)
        self.add(Store(cell, access, self.ref(fitted(value, access.shape, cell.dtype)), add))

    def require(
        self, condition: Mask, reason: str, error: Exception | None = None, kind: object = None
    ) -> None:
        """Add a guard, unless the condition is sure to hold. See `Require`."""
        if isinstance(condition, Box) or not condition:
            error = None if error is None or self._may_be_caught() else error
            ref = self.ref(condition) if isinstance(condition, Box) else np.False_
            self.add(Require(ref, reason, self.line or user_line(), error, kind))

    def _insisting(self, condition: Mask) -> bool:
        self.require(condition, REASON)
        return True

    def forbid(self, mask: Mask) -> None:
        if self.allows_ties:
            return
        found = np.any(mask) if shape_of(mask) else mask
        self.require(np.logical_not(found), "a value is on a kink, or in a tie")

    def bounds(self, value: object) -> Bounds:
        return self.integers.bounds(self.ref(value))

    def _add(self, step: Step) -> Step:
        if step.op is guard and type(step) is Step and not step.line:
            step.line = user_line()  # so that a rule with a check is not followed in vain
        return super()._add(step)

    def _reference(self, leaf: object) -> object:
        if isinstance(leaf, Box) and leaf._trace is not self:
            raise Uncapturable("a tracked value is read by code that is not followed")
        return super()._reference(leaf)

    def _may_be_caught(self) -> bool:
        """No `try` is interpreted, so the answer is the same for all steps."""
        if self._is_in_try is None:
            self._is_in_try = super()._may_be_caught()
            self.outer.catches_errors |= self._is_in_try
        return self._is_in_try

    def set_apart(self, mark: int) -> None:
        """A region chooses for itself what to store."""

    def note_layout(self) -> None:
        self.outer.note_layout()

    def retell(self, notice: Notice) -> None:
        raise Uncapturable("it gives a warning")

    def intercept(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.rules is None or op.traits.view:
            return NO_MATCH
        return self._call(op.function, args, kwargs, sealed=False)

    def shortcut(self, op: Operation, args: Sequence[Any]) -> None:
        return None

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.closed is not None:
            raise Uncapturable("a primitive or a rule reads a value that it is not given")
        if type(region := kwargs.get("region")) is Region:
            return self._inlined(region, args)
        if op.traits.varies:
            raise NeedsConstant(f"the shape that {name_of(op.function)} gives depends on values")
        result = self._noted(op, self._evaluated(op, self._as_numpys(op, args), kwargs), args)
        if self.doubts.known:
            self.doubts.follow(op.function, args, kwargs, result)
        return result

    def process_whole(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(op.function) is np.ufunc and not kwargs:
            return self.process(op, args, kwargs)
        return self._noted(op, super().process_whole(op, args, kwargs), args)

    def _noted(self, op: Operation, result: object, args: Sequence[Any]) -> Any:
        _keep_examples(result)
        step = self.steps[-1]
        if op.traits.compares is not None:
            self.steps[-1] = as_decision(step, op, args)
        elif len(step.outputs) == 1 and step.outputs[0].dtype == INT and not step.outputs[0].shape:
            self.integers.note(step)
        return result

    def _as_numpys(self, op: Operation, args: Sequence[Any]) -> Sequence[Any]:
        """Python's numbers, in the dtype that they take beside the other arguments."""
        if not any(map(is_weak, args)):
            return args
        given = [concrete(x) for x in args if isinstance(concrete(x), (np.ndarray, np.generic))]

        def converted(value: Any) -> Any:
            wide: Any = TrackedScalar(np.asarray(value._value)[()], self, value._node)
            others = [x.dtype for x in given if x.dtype.kind != "b"]
            dtype = np.result_type(*others, value._value)
            if dtype in (BOOL, INT, FLOAT, complex):
                return wide
            if dtype.kind in "iu" and type(value._value) is int:
                if op.traits.compares is not None:  # NumPy compares one of any size exactly
                    return wide
                low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, LARGEST)
                if not self.bounds(wide).are_within(low, high):
                    self.require((wide >= low) & (wide <= high), f"an integer is no {dtype}")
            return wide.astype(dtype)

        return [converted(arg) if is_weak(arg) else arg for arg in args]

    def _inlined(self, region: Region, args: Sequence[Any]) -> tuple[object, ...]:
        pairs = zip(region.inputs, args, strict=True)
        given = {v: self.ref(fitted(x, v.shape, v.dtype)) for v, x in pairs}
        copier = StepCopier(given)
        self.steps += copier.block(region.body)
        outputs = map(copier.ref, region.outputs)
        return tuple(np.copy(x) if shape_of(x) else x for x in map(self.boxed, outputs))

    def _call(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], sealed: bool
    ) -> Any:
        if function is stop_gradient:
            (leaf,) = args
            result = box(np.copy(leaf._value) if leaf.shape else leaf._value, self, None)
            result._node = self.stand_in(result._value)._node
            self.add(Step(stop_gradient, (leaf._node,), NO_KEYWORDS, (result._node,)))
            return result
        boxes = [leaf for leaf in flatten((tuple(args), kwargs))[0] if self.owns(leaf)]
        if any(map(is_weak, boxes)):
            args, kwargs = map_leaves(self._with_weak_var, (tuple(args), kwargs))
        result = super()._call(function, args, kwargs, sealed)
        step = self.steps[-1]
        if sealed:
            call: Any = copy_of(step, SealedCall)
            self.steps[-1] = call
            call.examples = [np.copy(x._value) if x.shape else x._value for x in boxes]
        for var in step.outputs:
            var.weak = False
        _keep_examples(result)
        return result

    def _with_weak_var(self, leaf: Any) -> object:
        if not is_weak(leaf):
            return leaf
        var = Var.of(leaf._value)
        var.example = leaf._node.example
        self.add(Step(identity, (leaf._node,), NO_KEYWORDS, (var,)))
        return TrackedScalar(leaf._value, self, var)

    def lift(self, value: Any) -> Any:
        _keep_examples(result := super().lift(value))
        return result

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        root._node.example = np.copy(root._value)  # as the write changes that in place
        super().write(root, index, value, add)
        root._node.example = root._value

    def release(self, box: Box) -> Any:
        if box.shape or dtype_of(box).kind != "b":
            raise NeedsConstant("it needs the value of a number that varies")
        return super().release(box)

    def as_python_number(self, new: Any) -> Any:
        return TrackedScalar(np.asarray(new._value).item(), self, new._node)

    def _raising(self) -> tuple[str, ...]:
        return ()

    def _expect(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], error: type | None
    ) -> None:
        """The error of an example says nothing of the values that a run will have."""

    def call_strictly(self, function: Function, args: Sequence[Any], formula: Function) -> Any:
        result = formula()
        is_fine = np.isfinite(stop_gradient(result))
        if not self._may_be_caught():  # then NaN for NaN is as good as an error
            for arg in args:
                is_fine = is_fine | ~np.isfinite(stop_gradient(arg) * 1.0)
        self.require(is_fine, _NOT_FINITE)
        return result

    def process_operator(self, op: Operation, python: Function, args: Sequence[Any]) -> Any:
        kinds = {type(concrete(arg)) for arg in args}
        if not kinds.issubset(_PYTHONS):
            return self.process(op, args, {})
        if python in _DIVISIONS:
            error = ZeroDivisionError(f"division by zero, at {user_line()}")
            self.require(_is_nonzero(args[1]), "it divides by zero", error)
        if kinds <= {int, bool} and python is not operator.truediv:
            return self.as_python_number(self._on_integers(op, python, args))
        if python is operator.pow:
            formula = lambda: self.process(op, args, {})  # noqa: E731
            return self.as_python_number(self.call_strictly(python, args, formula))
        return self.as_python_number(self.process(op, args, {}))

    def _on_integers(self, op: Operation, python: Function, args: Sequence[Any]) -> Any:
        if any(type(arg) is int and abs(arg) > LARGEST for arg in args):
            raise Uncapturable("it computes with an integer of more than 62 bits")
        if op.traits.compares is not None or python in (operator.and_, operator.or_, operator.xor):
            return self.process(op, args, {})
        args = [fitted(arg, (), INT) for arg in args]
        if python is operator.pow:
            self.require(np.greater_equal(args[1], 0), "an integer has a negative power")
            args[1] = np.maximum(args[1], 0)
        elif python not in _ARITHMETIC | _DIVISIONS:
            raise NeedsConstant(f"it applies {name_of(op.function)} to an integer that varies")
        result = self.process(op, args, {}) if any(map(self.owns, args)) else self.lift(args[0])
        if python in _ARITHMETIC | {operator.pow}:
            if not self.bounds(result).are_within(-LARGEST, LARGEST):
                exact = op.function(*[fitted(arg, (), FLOAT) for arg in args])
                is_small = operation(np.less).bind(np.abs(exact), float(LARGEST))
                self.require(is_small, "an integer outgrows 62 bits")
        return result


def varies(value: object) -> bool:
    """Whether it is a stand-in, or a box from outside, and so not the same in every run."""
    return isinstance(value, Box)


def is_weak(value: object) -> bool:
    """Whether it is a box that stands for one of Python's numbers."""
    return type(value) is TrackedScalar and type(value._value) in _PYTHONS


def ones(shape: Shape, dtype: DType) -> Any:
    return np.ones(shape, dtype) if shape else dtype.type(1)


def fitted(value: Any, shape: Shape, dtype: DType) -> Any:
    """A value as an assignment to such elements would leave them."""
    if not isinstance(value, Box):
        if not shape:
            return np.asarray(value).astype(dtype).reshape(())[()]
        value = np.asarray(value).astype(dtype, copy=False)
    elif is_weak(value):
        value = TrackedScalar(np.asarray(value._value)[()], value._trace, value._node)
    if dtype_of(value) != dtype:
        value = value.astype(dtype)
    if len(value.shape) > len(shape):
        value = np.reshape(value, value.shape[len(value.shape) - len(shape) :])
    return value if value.shape == shape else np.broadcast_to(value, shape)


def _is_nonzero(value: object) -> Mask:
    return operation(np.not_equal).bind(stop_gradient(value), 0)


def _keep_examples(result: object) -> None:
    for leaf in flatten(result)[0]:
        if isinstance(leaf, Box):
            value = leaf._value
            leaf._node.example = np.asarray(value)[()] if type(value) in _PYTHONS else value
