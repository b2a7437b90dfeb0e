"""Making a program by running a function on real values and writing down each operation."""

from __future__ import annotations

import enum
import numbers
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, Protocol

import numpy as np

from gradrules.arrays.loans import Loan, order_of
from gradrules.arrays.overwritten import note_write
from gradrules.arrays.views import read_only, write_plain
from gradrules.arrays.writes import with_added, with_set
from gradrules.callstack import is_ours, outside_frame, protected, stack, user_line
from gradrules.core.containers import Structure, flatten, flatten_data, map_leaves
from gradrules.core.float_errors import Raising, raising
from gradrules.core.forms import is_sparse
from gradrules.core.levels import ENDED, Box, Recorder, concrete, decide
from gradrules.core.operands import is_inexact, unbox_objects
from gradrules.core.operation import NO_KEYWORDS, NO_MATCH, Operation
from gradrules.core.snapshots import identical, snapshot
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function, Plain
from gradrules.custom.foreign import call_plain
from gradrules.errors import ArgumentError, EscapeError, Notice, name_of
from gradrules.program import handlers
from gradrules.program.doubts import Doubts, has_fraction, needs_type
from gradrules.program.ir import (
    Block,
    Result,
    Step,
    Var,
    guard,
    identity,
    is_traceable,
    substituted,
    vars_in,
)
from gradrules.program.pointer_calls import PointerCalls
from gradrules.program.sealed import GivenObjects, Matrices, recorded_parts, writing_the_same
from gradrules.tracked import TrackedArray, TrackedScalar, box

MAX_STEPS = 2_000_000
_FLOAT = np.dtype(float)
_PYTHON_NUMBERS = {float, complex, int, bool}
_NUMBERS = {np.float64, *_PYTHON_NUMBERS}
_MAY_RAISE = {operator.truediv, operator.floordiv, operator.mod, operator.pow}
_RESULTS = (Box, np.ndarray, np.generic, numbers.Number, str, bytes, type(None), enum.Enum, type)


class Listener(Protocol):
    """Extension point for `outside`, which notes what the traced function reads."""

    def note_rule(self, function: object, arguments: Iterable[object]) -> None: ...
    def read_through(self, value: object) -> Any: ...
    def is_older(self, value: object) -> bool: ...
    def drawing_for_itself(self) -> AbstractContextManager[None]: ...


class Tracer(Recorder):
    def __init__(self, checks: bool = False) -> None:
        super().__init__()
        self.checks = checks  # the program is for `prepare`, and guards against errors too
        self.notices: dict[tuple[str, str], Notice] = {}
        self.inputs: list[Var] = []
        self.steps: list[Step] = []
        self.consulted: dict[Operation, int] = {}  # with the version that was first seen
        self.layout_matters = False
        self.catches_errors = False
        self.keeps_objects = False  # in the results of calls, for code that cannot take boxes there
        self._first_frame: FrameType | None = outside_frame()  # the search for a `try` ends here
        self._guards: dict[Var, Step] = {}
        self._pointer_calls, self._matrices = PointerCalls(), Matrices()
        self.given_objects, self.doubts = GivenObjects(), Doubts(self.check)
        self.plain_error: Exception | None = None  # the last that plain values gave
        self.outside: Listener | None = None
        self._filters = warnings.filters  # `catch_warnings` puts a copy in their place

    def input(self, value: Any) -> Any:
        self.inputs.append(Var.of(value))
        return box(value, self, self.inputs[-1])

    def check_result(self, result: object) -> None:
        leaves, structure = flatten_data(result)
        for leaf, path in zip(leaves, structure.paths("the result"), strict=True):
            if not isinstance(leaf, _RESULTS):
                raise ArgumentError(
                    f"{path} of a prepared function is a {type(leaf).__name__}, which a replay "
                    "cannot build anew. Return numbers, arrays and strings, in tuples, lists, "
                    "dicts or dataclasses, or call gr.register_container for its class."
                )

    def finish(self, result: object) -> Block:
        self.check_result(result)
        leaves, structure = flatten_data(result)
        outputs = [self._reference(unbox_objects(leaf)) for leaf in leaves]
        self._first_frame = None
        steps = [step for step in self.steps if step.op is not guard or step.keep]
        return Block(self.inputs, steps, outputs, structure)

    def note(self, op: Operation) -> None:
        self.consulted.setdefault(op, op.version)

    def note_layout(self) -> None:
        self.layout_matters = True

    def read_through(self, value: object) -> Any:
        return value if self.outside is None else self.outside.read_through(value)

    def note_code(self, function: object, arguments: Iterable[object]) -> None:
        if self.outside is not None:
            self.outside.note_rule(function, arguments)

    def _reference(self, leaf: object) -> object:
        """A leaf as a step's argument."""
        if isinstance(leaf, Box):
            if leaf._trace is self:
                return leaf._node
            leaf = decide(leaf)
        return _constant(leaf) if type(leaf) is np.ndarray else leaf

    def _add(self, step: Step) -> Step:
        self.steps.append(step)
        if len(self.steps) > MAX_STEPS:
            raise ArgumentError(
                f"the trace is longer than {MAX_STEPS:,} operations. Work on arrays in place of "
                "their elements, or prepare the body of the loop."
            )
        return step

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.closed is not None:
            return op.function(*map_leaves(decide, tuple(args)), **map_leaves(decide, kwargs))
        result = self._evaluated(op, args, kwargs)
        if self.doubts.known:
            self.doubts.follow(op.function, args, kwargs, result)
        return result

    def _evaluated(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.consulted.setdefault(op, op.version)
        values, references = [], []
        evaluate = op.function  # Python's operators are only used on NumPy's values
        for arg in args:
            kind = type(arg)
            if (kind is TrackedScalar or kind is TrackedArray) and arg._trace is self:
                references.append(arg._node)
                values.append(arg._value)
                if not references[-1].weak:
                    evaluate = op.evaluate
            elif kind in _NUMBERS:
                references.append(arg)
                values.append(arg)
            else:
                references.append(map_leaves(self._reference, arg))
                values.append(map_leaves(concrete, arg))
        if type(values[0]) is complex:  # Python would take np.float64 for its own float
            evaluate = op.function
        step = Step(op.function, references, kwargs, ())
        step.view, checked = op.traits.view, op.traits.varies
        if kwargs:
            step.kwargs, kwargs = map_leaves(self._reference, kwargs), map_leaves(concrete, kwargs)
            checked = checked or bool(vars_in(step.kwargs))
        try:
            if "scipy" in str(getattr(evaluate, "__module__", "")):  # some estimate norms at random
                with self._excusing_draws():
                    result = evaluate(*values, **kwargs)
            else:
                result = evaluate(*values, **kwargs)
        except Exception as error:
            self._expect(op.function, args, step.kwargs, type(error))
            raise
        if type(op.function) is not np.ufunc and not op.traits.linear:
            step.keep = self._may_be_caught()
        result = self._record(step, result, checked)
        if (kinds := self._raising()) and not (op.traits.constant or op.traits.rearranges):
            may_underflow = "under" in kinds and not (op.traits.linear or op.traits.selects)
            self._guard_errors(op.function, args, step.kwargs, result, may_underflow)
        return result

    def shortcut(self, op: Operation, args: Sequence[Any]) -> Any:
        """Arithmetic on float64 scalars, of which a Python loop records very many."""
        if self.closed is not None or self._raising():
            return None
        values, references = [], []
        for arg in args:
            kind = type(arg)
            if kind is TrackedScalar and arg._trace is self and type(arg._value) is np.float64:
                if arg._node in self.doubts.known:
                    return None
                references.append(arg._node)
                values.append(arg._value)
            elif (kind is np.float64 or kind is float or kind is int) and arg == arg:
                references.append(arg)
                values.append(arg)
            else:
                return None
        self.consulted.setdefault(op, op.version)
        if op.traits.multilinear and type(references[0]) is not Var and references[0] == 1:
            return args[1]  # a product with 1, as each term of a sum gives in the reverse pass
        result = op.evaluate(*values)
        var = Var((), _FLOAT, False)
        self._add(Step(op.function, references, NO_KEYWORDS, (var,)))
        return TrackedScalar(result, self, var)

    def _excusing_draws(self) -> AbstractContextManager[None]:
        return nullcontext() if self.outside is None else self.outside.drawing_for_itself()

    def raises_float_errors(self) -> bool:
        return bool(self._raising())

    def _raising(self) -> Raising:
        if not self.checks:
            return ()
        if warnings.filters is self._filters:
            return raising()
        return raising() + handlers.raising_by_warnings()

    def call_strictly(self, function: Function, args: Sequence[Any], formula: Function) -> Any:
        args = [stop_gradient(arg) for arg in args]
        try:
            function(*map(concrete, args))
        except Exception as error:
            self._expect(function, args, {}, type(error))
            self.plain_error = error
            raise
        with np.errstate(all="ignore"):
            result = formula()
        self._guard_errors(function, args, {}, stop_gradient(result), False)
        return result

    def _guard_errors(
        self,
        function: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: object,
        may_underflow: bool,
    ) -> None:
        """The call has raised nothing, and the same must hold in a replay."""
        if self.checks and self.owns(result) and is_inexact(result):
            operands = args if type(function) is np.ufunc and not function.signature else [result]
            with np.errstate(all="ignore"):
                is_ordinary = self.check(handlers.is_ordinary(result, operands, may_underflow))  # type: ignore[arg-type]
            if not is_ordinary:
                self._expect(function, args, kwargs, None)

    def _expect(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], error: type | None
    ) -> None:
        """The function may catch the error that these arguments gave, and go another way."""
        if not self.checks:
            map_leaves(decide, tuple(args))
            return
        operands = map_leaves(self._reference, tuple(args))
        step = Step(handlers.has_outcome, (function, self._raising(), error, *operands), kwargs, ())
        step.sealed = step.keep = True  # so it gets Python's numbers where the function did
        step.line = user_line()
        self._add(step)

    def _may_be_caught(self) -> bool:
        """Whether users' code has a `try` around this step, so that its success is a decision.

        Only the frames can tell, since entering a `try` runs no code.
        """
        for frame in stack():
            if frame is self._first_frame:
                break
            if frame.f_lasti in protected(frame.f_code) and not is_ours(frame):
                self.catches_errors = True
                return True
        return False

    def process_operator(self, op: Operation, python: Function, args: Sequence[Any]) -> Any:
        for arg in args:
            if type(getattr(arg, "_value", arg)) not in _PYTHON_NUMBERS:
                return self.process(op, args, {})
        # Python's numbers give Python's numbers, whose bools and ints are not NumPy's.
        if self.closed is not None or all(isinstance(concrete(arg), int) for arg in args):
            return python(*map(decide, args))
        if python not in _MAY_RAISE or not self.checks or _is_safe(python, args[1]):
            return self.as_python_number(self.process(op, args, {}))
        result = self.call_strictly(python, args, lambda: self.process(op, args, {}))
        if type(python(*map(concrete, args))) is complex and result.dtype.kind != "c":
            return python(*map(decide, args))  # a root of a negative number
        return self.as_python_number(result)

    def as_python_number(self, new: Any) -> Any:
        if not isinstance(new, Box):  # the trace is closed
            return new.item()
        new._value, new._node.weak = new._value.item(), True
        return new

    def process_whole(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.closed is not None:
            args, kwargs = map_leaves(decide, (tuple(args), kwargs))
            return op.function(*args, **kwargs)
        if type(op.function) is np.ufunc and not kwargs:
            return self.process(op, args, kwargs)  # its result's form needs no check
        return self._call(op.function, args, kwargs, sealed=False)

    def process_primitive(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if self.closed is not None:
            return call_plain(function, *map_leaves(decide, (tuple(args), kwargs)))
        return self._call(function, args, kwargs, sealed=True)

    def _call(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], sealed: bool
    ) -> Any:
        """Record any function. Users' code gets copies of its arrays, and NumPy's gets views."""
        everything, n = [*args, *kwargs.values()], len(args)
        references = [_map_data(self._kept, value) for value in everything]
        step = Step(function, references[:n], dict(zip(kwargs, references[n:], strict=True)), ())
        step.sealed = step.keep = sealed
        step.line = user_line()
        if sealed:
            self.given_objects.before(step)
            loan = Loan(args, kwargs, concrete, recorded_parts)
            args, kwargs = loan.args, loan.kwargs
        else:
            values = [_map_data(lambda x: read_only(concrete(x)), value) for value in everything]
            args, kwargs = values[:n], dict(zip(kwargs, values[n:], strict=True))
        try:
            with self._excusing_draws():
                result = call_plain(function, args, kwargs)
        except Exception:
            map_leaves(decide, tuple(everything))  # the function may catch it, and go another way
            raise
        if sealed:
            self.given_objects.after(step)
            self._note_loan(step, loan)
        self._pointer_calls.mark(step, args, kwargs, result)
        step.keep |= self._may_be_caught()
        leaves, structure = flatten_data(result, lambda value: self._is_new(value, everything))
        return self._record_leaves(step, list(map(_copied, leaves)), structure, checked=True)

    def _kept(self, leaf: object) -> object:
        return self._matrices.snapshot(leaf) if is_sparse(leaf) else self._reference(leaf)

    def _note_loan(self, step: Step, loan: Loan) -> None:
        """A replay lends arrays in the same layout, and may see the same ones overwritten."""
        orders = [order_of(source) for _, source, _ in loan.arrays]
        step.lent = list(zip(orders, loan.written(), strict=True))
        self.layout_matters |= any(source.ndim > 1 for _, source, _ in loan.arrays)
        writes = loan.writes()
        if writes and not step.inputs():  # it fills a buffer with constants
            step.op = writing_the_same(step.op, [copy for _, _, copy in loan.arrays])
            for leaf, contents in writes:
                leaf[...] = contents
            return
        for leaf, contents in writes:
            note_write(leaf, contents, name_of(step.op), None)

    def _is_new(self, value: object, arguments: Sequence[object]) -> bool:
        """Whether an object in a result is data. A cache or a solver must stay the one it is."""
        if self.keeps_objects or any(value is leaf for leaf in flatten(arguments)[0]):
            return False
        if self.outside is not None and self.outside.is_older(value):
            return False
        return all(isinstance(leaf, _RESULTS) for leaf in flatten_data(value)[0])

    def _record(self, step: Step, result: Any, checked: bool) -> object:
        kind = type(result)
        if not checked and (kind is np.ndarray or isinstance(result, np.generic)):
            var = Var(result.shape, result.dtype, kind is np.ndarray)
            step.outputs = (var,)
            self._add(step)
            return (TrackedArray if kind is np.ndarray else TrackedScalar)(result, self, var)
        return self._record_leaves(step, *flatten(result), checked)

    def _record_leaves(
        self, step: Step, leaves: list[Any], structure: Structure, checked: bool
    ) -> object:
        refs = tuple(Var.of(leaf) if is_traceable(leaf) else leaf for leaf in leaves)
        step.outputs = [ref for ref in refs if type(ref) is Var]
        step.result = Result(structure, refs, checked)
        # Whoever reads only the result's shape, or a part that is not traced, relies on the check.
        step.keep |= checked
        self._add(step)
        pairs = zip(leaves, refs, strict=True)
        return structure.build(box(x, self, ref) if type(ref) is Var else x for x, ref in pairs)

    def lift(self, value: Any) -> Any:
        return self._record(Step(identity, (self._reference(value),), {}, ()), value, False)

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        if root._node in self.doubts.known and not self.check(has_fraction(root)):
            needs_type(root)
        args = (root._node, map_leaves(self._reference, index), self._reference(value))
        write_plain(root._value, map_leaves(concrete, index), concrete(value), add)
        root._node = Var.of(root._value)
        self._add(Step(with_added if add else with_set, args, {}, (root._node,)))

    def release(self, box: Box) -> Any:
        var = box._node
        if var not in self._guards:
            if self.closed is ENDED:
                raise EscapeError(
                    "a value was kept from the call in which `prepare` traced it, and is out of "
                    "date. Return it from the function, or pass it as an argument."
                )
            step = self._guards[var] = Step(guard, (var, snapshot(box._value)), {}, ())
            step.keep, step.line = True, user_line()
            self._add(step)
        return box._value

    def has_decided(self, box: Box) -> bool:
        return box._node in self._guards

    def retell(self, notice: Notice) -> None:
        self.notices[notice.message, notice.site.path] = notice

    def check(self, condition: Box) -> bool:
        if condition._node not in self._guards:  # it has no line, as it is not the user's decision
            self._add(Step(guard, (condition._node, condition._value), {}, ())).keep = True
        return bool(condition._value)

    def mark(self) -> int:
        return len(self.steps)

    def guarded_since(self, mark: int) -> bool:
        steps = self.steps[mark:]
        return any(s.op in (guard, handlers.has_outcome) and s.keep and s.line for s in steps)

    def discard_since(self, mark: int) -> None:
        for step in self.steps[mark:]:
            if step.op is guard and step.keep and step.line:
                self._guards.pop(step.args[0], None)
            step.keep = False

    def set_apart(self, mark: int) -> None:
        """The steps since a mark read their arrays under new names, so that no pass merges them."""
        steps = self.steps[mark:] if self.checks else []
        made = {var for step in steps for var in step.outputs}
        given = [var for step in steps for var in step.inputs() if var.shape and var not in made]
        names = {var: Var(var.shape, var.dtype, var.is_array) for var in given}
        for step in steps:
            if step.op is not guard:
                step.args = [substituted(arg, names) for arg in step.args]
        for var, name in names.items():
            self.steps.insert(mark, step := Step(identity, (var,), NO_KEYWORDS, (name,)))
            step.keep = True


class VerbatimTracer(Tracer):
    """Keeps each call that has a user's rule as one step, so the program has its derivatives."""

    verbatim = True

    def intercept(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.rules is None or op.traits.view:
            return NO_MATCH
        return self.process_whole(op, args, kwargs)


def _is_safe(python: Function, second: object) -> bool:
    """Whether Python's operator raises for no first operand."""
    return python is not operator.pow and not isinstance(second, Box) and second != 0


def _map_data(function: Callable[[Any], Any], value: object) -> object:
    leaves, structure = recorded_parts(value)
    return structure.build(map(function, leaves))


def _copied(leaf: object) -> object:
    return leaf.copy("K") if type(leaf) is np.ndarray else leaf


def _constant(array: Plain) -> Any:
    """An array as it is now. One that repeats a single value takes no memory."""
    if array.size > 1 and array.dtype.kind in "biufc" and array.flat[0] == array.flat[-1]:
        uniform = np.broadcast_to(array.flat[0], array.shape)
        if not any(array.strides) or identical(uniform, array):
            return uniform
    return snapshot(array)
