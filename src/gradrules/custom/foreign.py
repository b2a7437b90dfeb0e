"""Calling code that gradrules may not be able to follow."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradrules.arrays.views import read_only
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, Fence, Trace, concrete, decide, is_tracked, recording_trace
from gradrules.core.operands import dtype_of, is_number, unbox_objects

T = TypeVar("T")
FAILED: Any = object()


def stop_gradient(value: T, /) -> T:
    """`value` as a constant, at every level of nesting. It may be a container."""
    leaves, structure = flatten(value)
    if not any(map(_must_stop, leaves)):
        return value
    return structure.build(map(_constant, leaves))  # type: ignore[no-any-return]


def _must_stop(leaf: Any) -> bool:
    return is_tracked(leaf) or (isinstance(leaf, Box) and leaf._trace.verbatim)


def _constant(leaf: Any) -> Any:
    if not _must_stop(leaf):
        return leaf
    leaf = unbox_objects(leaf)
    while isinstance(leaf, Box) and leaf._trace.differentiates:
        leaf = leaf._trace.release(leaf)
    if isinstance(leaf, Box) and leaf._trace.verbatim:
        return leaf._trace.process_primitive(stop_gradient, (leaf,), {})
    return own_copy(leaf)


def own_copy(leaf: Any) -> Any:
    """A copy of an array, boxed or not; anything else as it is."""
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf


def call_plain(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    above: Trace | None = None,
) -> Any:
    """Call a primitive's body, out of reach of the traces `above` its arguments."""
    with Fence(function, above):
        return settled(function(*args, **kwargs))


def settled(result: Any) -> Any:
    """Inside a fence: a result with no box that came straight from a closure."""
    leaves, structure = flatten(result)
    leaves = [unbox_objects(leaf) if is_tracked(leaf) else leaf for leaf in leaves]
    if not any(map(_is_closed, leaves)):
        return result
    return structure.build(decide(leaf) if _is_closed(leaf) else leaf for leaf in leaves)


def _is_closed(leaf: Any) -> bool:
    return isinstance(leaf, Box) and leaf._trace.closed is not None


def agrees_with_plain(result: Any, function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Whether code that `prepare` followed gives the same on plain values.

    It does not if it has state or randomness, or tells boxes from arrays by `type(x)`.
    """
    recorder = recording_trace()
    mark = recorder.mark()
    plain = function(*map_leaves(lambda leaf: read_only(concrete(leaf)), tuple(args)))
    recorder.discard_since(mark)
    (found, structure), (expected, plain_structure) = flatten(result), flatten(plain)
    return structure == plain_structure and all(map(close, map(concrete, found), expected))


def close(a: Any, b: Any) -> bool:
    """Whether two plain leaves are the same but for rounding."""
    if not is_number(a) or not is_number(b):
        return a is b or (type(a) is type(b) is str and a == b)
    if np.shape(a) != np.shape(b):
        return False
    tolerance = 1e-9 if dtype_of(b) in (float, complex) else 1e-4
    scale = np.max(np.abs(b * 1.0), initial=0, where=np.isfinite(b))
    return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))


def attempt(
    action: Callable[[], T], allow_guards: bool = False, causes: list[Exception] | None = None
) -> T:
    """Run users' code on boxes. FAILED if it raises, or makes `prepare` guard on a value.

    The caller then runs it on plain values, where an error of its own will come up again.
    """
    recorder = recording_trace()
    mark = None if recorder is None else recorder.mark()
    try:
        result = action()
    except Exception as error:
        result = FAILED
        if causes is not None:
            causes.append(error)
    if recorder is not None:
        if result is FAILED or (not allow_guards and recorder.guarded_since(mark)):
            recorder.discard_since(mark)
            return FAILED  # type: ignore[no-any-return]
    return result
