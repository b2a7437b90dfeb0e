"""Traces, and the boxes that put a value on one.

Each running operator or `prepare` owns a trace, and a trace begun later has a higher level. A box
holds a value of a lower level, which may be a box again. An operation goes to the highest trace
among its arguments, which opens its own boxes and repeats the operation on what they hold. That is
all there is to nesting.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeGuard

import numpy as np

from gradrules.callstack import outside_frame, raised_at
from gradrules.core.containers import Boxed, flatten, map_leaves
from gradrules.core.values import Function, Shape
from gradrules.errors import (
    EscapeError,
    GradRulesError,
    NoRuleError,
    Notice,
    describe,
    overdub_advice,
)

if TYPE_CHECKING:
    from gradrules.core.linear_maps import UserCall
    from gradrules.core.operation import Operation
    from gradrules.core.refusals import Refusals
    from gradrules.traces.fingerprints import Fingerprint

Mode = Literal["reverse", "forward"]

_NAMES_A_BOX = re.compile(r"\bTracked(Array|Scalar)\b|__array__ method not producing")
_next_level = itertools.count(1).__next__

ENDED = (
    "a tracked value was used after the call that tracked it had ended, so its derivative would "
    "be lost. Return it from the function (has_aux=True), or keep gr.stop_gradient(value) instead."
)
_OBJECT_ARRAYS = (
    "gradrules: np.array and np.asarray make object arrays of tracked values, which some functions "
    "refuse, and np.asarray's is read-only. {} Or join tracked values with np.stack, and give a "
    "function that is not NumPy's a rule."
)
# The kinds of error that the class of a box may cause, and those that an object array may.
_OF_A_CLASS = (TypeError, ValueError, AttributeError)
_OF_OBJECT_ARRAYS = (*_OF_A_CLASS, ZeroDivisionError, OverflowError)


class _RefusedConversion(NamedTuple):
    error: EscapeError
    instruction: tuple[CodeType, int]  # the code and the offset that asked for it


class UnacceptedError(NoRuleError, AttributeError, ValueError):
    """In place of Python's or NumPy's own error about the class of a box."""


class Box(Boxed):
    """A value on a trace. `_node` is what that trace knows of it."""

    __slots__ = ("_origins", "_trace", "_value")
    _origins: dict[Fingerprint, int]  # set only while one is taken
    _trace: Trace
    _value: Any
    _node: Any
    shape: Shape
    _plain_class: ClassVar[type] = object  # what the class stands for in an annotation
    _is_python = False  # it stands for a Python float, though it holds a np.float64

    def _is_live(self) -> bool:
        return self._trace.closed is None

    def _as(self, python: bool) -> Any:
        """The same value, standing for Python's float or for NumPy's."""
        return self

    def _open(self) -> Any:
        """The value one level down."""
        return self._value

    def _snapshot(self) -> Any:
        """An equal box that later writes will not change."""
        return self


class _Thread(threading.local):
    def __init__(self) -> None:
        self.traces: list[Trace] = []


this_thread = _Thread()
# Every thread's traces. While it is empty, a primitive has nothing to look for.
live_traces: set[Trace] = set()
# Those among them that are told of each call before it goes to a rule.
call_watchers: set[Trace] = set()


class Trace:
    """An interpreter of the operations on its boxes."""

    differentiates: ClassVar[bool] = True
    records: ClassVar[bool] = False  # it makes a program
    has_members: ClassVar[bool] = False  # it is a `vmap`, and a box's value only its first member's
    verbatim = False  # it sees primitives and `stop_gradient` as they were called
    is_differentiated = False  # its program will be, so its floats count as tracked
    lends: ClassVar[bool] = True  # it gives a primitive copies, and tells of writes to them
    mode: ClassVar[Mode] = "reverse"  # the rules that it prefers
    listener: Callable[..., None] | None = None  # a checker, told of each call of a user's rule
    fingerprints: tuple[Fingerprint, ...] = ()  # those that are being taken of a run on it
    input_ids: Container[int] = ()  # of the boxes that stand for its caller's arguments
    refusals: Refusals | None = None  # those made while it ran, which may have been caught
    _refused: _RefusedConversion | None = None  # the latest
    # Extension point for `dispatch.unruled`, which may reword or replace the error that ends one.
    explainer: ClassVar[Callable[[Exception, bool], GradRulesError | None] | None] = None

    def __init__(self) -> None:
        self.level = _next_level()
        self.closed: object = None  # why its boxes may not be used now
        self.made_object_arrays = ""  # once it has made one, the `overdub_advice` for that place
        self.at_end: list[Callable[[], object]] = []
        self.transposes = False  # its boxes are cotangents, and what is done to them must be linear
        self.refreshed: list[Box] | None = None  # while it is a list, views add themselves to it

    def __enter__(self) -> Self:
        this_thread.traces.append(self)
        live_traces.add(self)
        if self.records or self.verbatim:
            call_watchers.add(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.closed = ENDED
        live_traces.discard(self)
        call_watchers.discard(self)
        this_thread.traces.remove(self)
        if self.at_end:
            self._finish()
        if self.refusals is not None:
            refusals, self.refusals = self.refusals, None
            refusals.end(self, has_failed=error is not None)
        refused, self._refused = self._refused, None
        if isinstance(error, Exception):
            self._explain(error, refused)

    def _explain(self, error: Exception, refused: _RefusedConversion | None) -> None:
        """Raise a clearer error in place of the one that ends this trace, or add a note to it."""
        is_foreign, conversion = not isinstance(error, GradRulesError), None
        if is_foreign and refused is not None and (last := raised_at(error)) is not None:
            if refused.instruction == (last.tb_frame.f_code, last.tb_lasti):
                conversion = refused.error
        clearer = None
        if self.differentiates and not self.transposes and Trace.explainer is not None:
            clearer = Trace.explainer(error, conversion is not None)
        if (clearer := clearer or conversion) is not None:
            if clearer is not error:  # else it was reworded in place
                raise clearer from error
        elif is_foreign and self.made_object_arrays:
            if isinstance(error, _OF_OBJECT_ARRAYS):
                error.add_note(_OBJECT_ARRAYS.format(self.made_object_arrays))
        elif is_foreign and isinstance(error, _OF_A_CLASS) and _NAMES_A_BOX.search(str(error)):
            raise UnacceptedError(
                f"a tracked value does not pass here, where a plain one may: {error}. "
                f"{overdub_advice(error)}"
            ).where_raised(error) from error

    def _finish(self) -> None:
        """Run all of `at_end`, whatever happens. One that is interrupted runs again."""
        try:
            while self.at_end:
                last = len(self.at_end) - 1
                try:
                    self.at_end[last]()
                except Exception:
                    del self.at_end[last]
                    raise
                del self.at_end[last]
        finally:
            if self.at_end:
                self._finish()

    def refuse(self, message: str) -> EscapeError:
        """The error for a conversion.

        C code, such as brentq's, may replace it with its own. So it is raised again if an error of
        the instruction that asked for the conversion ends the trace.
        """
        frame = outside_frame()
        self._refused = _RefusedConversion(EscapeError(message), (frame.f_code, frame.f_lasti))
        return self._refused.error

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a core operation whose highest argument is on this trace."""
        raise NotImplementedError

    def shortcut(self, op: Operation, args: Sequence[Any]) -> Any:
        """The result of a bare call, if this trace has a quicker way, else None."""
        return None

    def process_operator(self, op: Operation, python: Function, args: Sequence[Any]) -> Any:
        """`process`, for a call spelled with the operator `python` on boxes and numbers."""
        return self.process(op, args, {})

    def intercept(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Take a call as the user wrote it, or return NO_MATCH. Only verbatim traces are asked."""
        raise NotImplementedError

    def process_whole(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run any call, when no derivative passes through it."""
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        return op.run_whole(*map_leaves(self.open, (tuple(args), kwargs)))

    def owns(self, value: object) -> TypeGuard[Box]:
        """Whether a value is a box of this trace."""
        return isinstance(value, Box) and value._trace is self

    def open(self, value: object) -> Any:
        """What a value holds if it is a box of this trace; else the value."""
        return value._open() if isinstance(value, Box) and value._trace is self else value

    def process_rule(self, call: UserCall) -> Any:
        """Run a user's rule. Only traces that differentiate are asked to."""
        raise NotImplementedError

    def process_primitive(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Call users' code on plain values. Only traces that do not differentiate are asked to."""
        raise NotImplementedError

    def lift(self, value: Any) -> Any:
        """Box a lower value as a constant. An array shares its memory with the box."""
        raise NotImplementedError

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        """`root[index] = value`, or an unbuffered `+=`, where `root` is no view."""
        raise NotImplementedError

    def release(self, box: Box) -> Any:
        """Open a box whose value decides something, or is handed to code that cannot be traced."""
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        return box._open()

    def check(self, condition: Box) -> bool:
        """`release`, for a decision that no result depends on, but only whether to warn."""
        return bool(condition)

    def has_decided(self, box: Box) -> bool:
        """Whether a guard fixes a value."""
        return False

    def forbid(self, mask: Any) -> None:
        """With stand-ins or members: have each run check that no element of a mask is true."""
        raise NotImplementedError

    def below(self, box: Box) -> Any:
        """What leads from a box to the lower traces that it depends on."""
        return box._value

    def stripped(self, box: Box, strip: Function) -> Any:
        """A box of a batch, with `strip` applied to its stack. Any other is left as it is."""
        return box

    def note(self, op: Operation) -> None:
        """Hear that the result depends on the present rules of an operation."""

    def note_layout(self) -> None:
        """Hear that the result may depend on how the arguments lie in memory."""


class Recorder(Trace):
    """A trace that makes a program, as the layers below `program` need to know it."""

    differentiates = False
    records = True
    checks = False  # `prepare` replays its program, and traces again if a check has another result
    is_unsteady = False  # `prepare` has traced several paths already, so checks should be loose
    unrolls = ""  # why no loop or branch may be captured for now
    has_stand_ins = False  # its values are examples, and not those of any one run

    def retell(self, notice: Notice) -> None:
        """Have each replay of this trace give a warning."""
        raise NotImplementedError

    def note_code(self, function: object, arguments: Iterable[object]) -> None:
        """Hear that a function of a rule has been traced, so that what it read is now constant."""
        raise NotImplementedError

    def read_through(self, value: object) -> Any:
        """A value that is about to be taken apart, with what is older than the trace read anew."""
        raise NotImplementedError

    def raises_float_errors(self) -> bool:
        """Whether an overflow or the like would now be an exception, for which it must guard."""
        raise NotImplementedError

    def call_strictly(self, function: Function, args: Sequence[Any], formula: Function) -> Any:
        """`formula()`, in place of a call of Python's own. It raises what that call raises."""
        raise NotImplementedError

    def mark(self) -> int:
        """The present place in the program."""
        raise NotImplementedError

    def guarded_since(self, mark: int) -> bool:
        raise NotImplementedError

    def discard_since(self, mark: int) -> None:
        """Let the steps since `mark` be dead code, unless something later does use them."""
        raise NotImplementedError

    def set_apart(self, mark: int) -> None:
        """Keep the steps since `mark` from being merged with the earlier ones that they repeat."""
        raise NotImplementedError

    def as_python_number(self, new: Any) -> Any:
        """Let a scalar that was just recorded stand for a Python number."""
        raise NotImplementedError


def top_trace(values: Iterable[Any]) -> Trace | None:
    """The highest trace among values, and among the parts of an index."""
    top = None
    for value in values:
        if isinstance(value, Box):
            trace: Trace | None = value._trace
        elif type(value) is tuple or type(value) is list:
            trace = top_trace(value)
        else:
            continue
        if trace is not None and (top is None or trace.level > top.level):
            top = trace
    return top


def concrete(value: Any) -> Any:
    """The plain value, unknown to any trace. For shapes, dtypes and messages, never decisions."""
    while isinstance(value, Box):
        value = value._value
    return value


def decide(value: Any) -> Any:
    """The plain value, for a decision. `prepare` guards on it."""
    while isinstance(value, Box):
        value = value._trace.release(value)
    return value


def is_tracked(value: Any) -> bool:
    """Whether a leaf is being differentiated at any level."""
    while isinstance(value, Box):
        if value._trace.differentiates:
            return True
        if value._trace.is_differentiated:
            return np.asarray(value._value).dtype.kind in "fc"
        value = value._trace.below(value)
    return is_object_array(value) and any(is_tracked(item) for item in value.flat)


def is_object_array(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype.kind == "O"


def holds_tracked(value: object) -> bool:
    return any(is_tracked(leaf) for leaf in flatten(value)[0])


class Fence:
    """Closes the traces above a level while a primitive or a rule runs.

    What such code computes from a tracked value of its closure is invisible to its rule, so that
    derivative would be lost.
    """

    __slots__ = ("_above", "_closed", "_function")

    def __init__(self, function: Function, above: Trace | None) -> None:
        self._function, self._above = function, above

    def close(self, above: Trace | None) -> list[Trace]:
        """Quicker than `with`. The caller must open the traces that it returns."""
        closed = []
        for trace in this_thread.traces:
            if trace.closed is None and (above is None or trace.level > above.level):
                trace.closed = self
                closed.append(trace)
        return closed

    def __enter__(self) -> None:
        self._closed = self.close(self._above)

    def __exit__(self, *_: object) -> None:
        for trace in self._closed:
            trace.closed = None

    def __str__(self) -> str:
        return (
            f"{describe(getattr(self._function, '__wrapped__', self._function))} used a tracked "
            "value that did not arrive as a positional argument, so no rule can return its "
            "derivative. Pass it as one, or apply gr.stop_gradient to it outside. For those that a "
            "function holds, use gr.closure_convert."
        )


def is_differentiating() -> bool:
    """Whether this thread is inside an operator's function."""
    return any(trace.differentiates and trace.closed is None for trace in this_thread.traces)


def is_mapping() -> bool:
    """Whether this thread is inside a `vmap` that runs its members together."""
    return any(trace.has_members and trace.closed is None for trace in this_thread.traces)


def recording_trace() -> Recorder | None:
    """The innermost trace of this thread that makes a program, unless a fence has closed it."""
    for trace in reversed(this_thread.traces):
        if isinstance(trace, Recorder) and trace.closed is None:
            return trace
    return None


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep a check or a trial run out of the program that `prepare` is making."""
    recorder = recording_trace()
    mark = 0 if recorder is None else recorder.mark()
    yield
    if recorder is not None:
        recorder.discard_since(mark)


def note_layout() -> None:
    """Tell `prepare` that the result may depend on how the arguments lie in memory."""
    for trace in this_thread.traces:
        trace.note_layout()
