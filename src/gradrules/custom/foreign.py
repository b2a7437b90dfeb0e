"""Calling code that gradrules may not be able to follow."""

import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradrules.arrays.loans import Loan, private_copy
from gradrules.arrays.overwritten import Writes, check_since, intercepted, pending, standing_for
from gradrules.arrays.plain_calls import call_with_tidy_arrays
from gradrules.callstack import is_deliberate, is_ours, place_of_error, raised_at, user_line
from gradrules.core.containers import flatten, flatten_data, map_leaves
from gradrules.core.levels import (
    Box,
    Fence,
    Trace,
    concrete,
    decide,
    holds_tracked,
    is_tracked,
    recording_trace,
    top_trace,
    unrecorded,
)
from gradrules.core.operands import dtype_of, is_number, unbox_objects
from gradrules.core.refusals import forget_since, next_serial
from gradrules.core.stopping import stopped
from gradrules.errors import GradRulesError

T = TypeVar("T")
FAILED: Any = object()


def call_plain(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    above: Trace | None = None,
) -> Any:
    """Call a primitive's body, out of reach of the traces `above` its arguments."""
    with Fence(function, above):
        return without_closed_boxes(function(*args, **kwargs))


def call_untracked(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`call_plain`, for arrays that are the caller's own."""
    with Fence(function, None):
        return without_closed_boxes(call_with_tidy_arrays(function, args, kwargs))


def call_guarded(
    call: Callable[[Sequence[Any], dict[str, Any]], T], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[T, Writes]:
    """Make a call that ends in users' code, with arrays that must stay as they are.

    Also returns what it tried to write to them.
    """
    leaves = flatten((tuple(args), kwargs))[0]
    top = top_trace(leaves) or recording_trace()
    if top is not None and top.lends:
        with intercepted(leaves) as writes:
            return call(args, kwargs), writes
    loan = Loan(args, kwargs)
    return call(loan.args, loan.kwargs), loan.writes()


def call_sealed(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Writes]:
    """Call users' code on plain values, or have `prepare` do so at each replay."""

    def call(args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        top = top_trace(flatten(args)[0]) or recording_trace()
        return function(*args) if top is None else top.process_primitive(function, args, kwargs)

    constants = [stopped(private_copy(arg)) if holds_tracked(arg) else arg for arg in args]
    result, writes = call_guarded(call, constants, {})
    return result, standing_for(writes, constants, args)


def without_closed_boxes(result: object) -> Any:
    """Inside a fence: a result with no box that came straight from a closure."""
    leaves, structure = flatten(result)
    leaves = [unbox_objects(leaf) if is_tracked(leaf) else leaf for leaf in leaves]
    if not any(map(_is_closed, leaves)):
        return result
    return structure.build(decide(leaf) if _is_closed(leaf) else leaf for leaf in leaves)


def _is_closed(leaf: object) -> bool:
    return isinstance(leaf, Box) and leaf._trace.closed is not None


def agrees_with_plain(result: object, function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Whether code that `prepare` followed gives the same on plain values.

    It does not if it has state or randomness, or tells boxes from arrays by `type(x)`.
    """
    with unrecorded():
        plain = function(*map_leaves(lambda leaf: private_copy(concrete(leaf)), tuple(args)))
    (found, structure), (expected, plain_structure) = map(flatten_data, (result, plain))
    return structure == plain_structure and all(map(close, map(concrete, found), expected))


def close(a: Any, b: Any, tolerance: float = 1e-9) -> bool:
    """Whether two plain leaves are the same but for rounding."""
    if not is_number(a) or not is_number(b):
        return a is b or (type(a) is type(b) is str and a == b)
    if np.shape(a) != np.shape(b):
        return False
    tolerance = tolerance if dtype_of(b) in (float, complex) else 1e-4
    scale = np.max(np.abs(b * 1.0), initial=0, where=np.isfinite(b))
    return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))


def attempt(
    action: Callable[[], T],
    allow_guards: bool = False,
    causes: list[Exception] | None = None,
    code: Sequence[object] = (),
) -> T:
    """Run users' code on boxes. FAILED if it raises, or makes `prepare` guard on a value.

    The caller then runs it on plain values, where an error of its own will come up again.
    `code` is the user's function and its arguments, from which `prepare` learns what was read.
    """
    recorder = recording_trace()
    mark = 0 if recorder is None else recorder.mark()
    start, serial = len(pending.survivors), next_serial()
    try:
        try:
            result = action()
        finally:
            check_since(start)  # on plain values, a rule may overwrite its own work arrays
    except Exception as error:
        result = FAILED
        if causes is not None:
            causes.append(error)
        if _is_our_fault(error):
            warnings.warn(
                f"gradrules failed in its own code while following the call at {user_line()}, and "
                "runs that call on plain values instead. If it works on those, this is a bug in "
                "gradrules: please report it.\n"
                + "".join(traceback.format_exception(error, limit=-1)),
                RuntimeWarning,
                stacklevel=2,
            )
        forget_since(serial)
        _drop_frames(error)
    if recorder is not None:
        if result is FAILED or (not allow_guards and recorder.guarded_since(mark)):
            recorder.discard_since(mark)
            return FAILED  # type: ignore[no-any-return]
        if code:
            recorder.note_code(code[0], code[1:])
    return result


def _drop_frames(error: BaseException) -> None:
    """They would keep the caller's temporaries alive, which then could not be overwritten."""
    if not isinstance(error, GradRulesError):
        error.add_note(f"gradrules: raised {place_of_error(error).strip()}")
    waiting, seen = [error], set()
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            each.__traceback__ = None
            waiting += filter(None, (each.__cause__, each.__context__))


def _is_our_fault(error: Exception) -> bool:
    """Whether our own code stumbled. A refusal, or NumPy's verdict on some values, is no bug."""
    if isinstance(error, (GradRulesError, ValueError, IndexError, ArithmeticError, Warning)):
        return False
    if isinstance(error, (MemoryError, RecursionError)):
        return False
    if (last := raised_at(error)) is None or not is_ours(last.tb_frame):
        return False
    return isinstance(error, AssertionError) or not is_deliberate(error)
