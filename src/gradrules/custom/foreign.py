"""Calling code that gradrules may not be able to follow."""

import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradrules.arrays.views import read_only
from gradrules.core.containers import flatten, flatten_data, map_leaves
from gradrules.core.levels import (
    Box,
    Fence,
    Trace,
    concrete,
    decide,
    is_tracked,
    recording_trace,
    unrecorded,
)
from gradrules.core.operands import dtype_of, is_number, unbox_objects
from gradrules.errors import GradRulesError, is_deliberate, is_ours, user_line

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
        plain = function(*map_leaves(lambda leaf: read_only(concrete(leaf)), tuple(args)))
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
    try:
        result = action()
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
    if recorder is not None:
        if result is FAILED or (not allow_guards and recorder.guarded_since(mark)):
            recorder.discard_since(mark)
            return FAILED  # type: ignore[no-any-return]
        if code:
            recorder.note_code(code[0], code[1:])
    return result


def _is_our_fault(error: Exception) -> bool:
    """Whether our own code stumbled. A refusal, or NumPy's verdict on some values, is no bug."""
    if isinstance(error, (GradRulesError, ValueError, IndexError, ArithmeticError, Warning)):
        return False
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if (
        last is None
        or not is_ours(last.tb_frame)
        or isinstance(error, (MemoryError, RecursionError))
    ):
        return False
    return isinstance(error, AssertionError) or not is_deliberate(error)
