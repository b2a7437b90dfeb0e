"""`stop_gradient`."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from gradrules.callstack import is_ours, stack
from gradrules.core.containers import COMMON_LEAVES, Structure, flatten, holds_live
from gradrules.core.frameworks import bridge_among, bridge_of
from gradrules.core.levels import Box, is_tracked
from gradrules.core.operands import unbox_objects
from gradrules.core.reachable import stores
from gradrules.core.snapshots import own_copy
from gradrules.core.telling import tell

T = TypeVar("T")


class _Noting(threading.local):
    results: list[Any] | None = None


_thread = _Noting()


def stop_gradient(value: T, /) -> T:
    """`value` as a constant, at every level of nesting. It may be a container."""
    leaves, structure = flatten(value, _holds_derivatives)
    for leaf in leaves:
        if type(leaf) not in COMMON_LEAVES and not _must_stop(leaf) and stores(leaf, _must_stop):
            name = type(leaf).__name__
            tell(
                f"stop_gradient cannot take a {name} apart, so what it holds keeps its derivatives",
                f"Stop the arrays themselves, or call gr.register_container for {name}.",
            )
    result = _rebuilt(value, leaves, structure)
    # Rules call this same function, so only the frame tells whose wish it is.
    if _thread.results is not None and not is_ours(next(itertools.islice(stack(), 1, None))):
        _thread.results += flatten(result)[0]
    return result


@contextlib.contextmanager
def users_stops() -> Iterator[list[Any]]:
    """Collect the leaves that `stop_gradient` returns to code that is not a built-in rule."""
    outer, _thread.results = _thread.results, (results := list[Any]())
    try:
        yield results
    finally:
        _thread.results = outer


def stopped(value: T, /) -> T:
    """`stop_gradient`, for a caller that checks by itself what comes out of an object."""
    return _rebuilt(value, *flatten(value, _holds_derivatives))


def _rebuilt(value: T, leaves: list[Any], structure: Structure) -> T:
    if not any(map(_must_stop, leaves)):
        return value
    return structure.build(map(_constant, leaves))  # type: ignore[no-any-return]


def _holds_derivatives(value: object) -> bool:
    return holds_live(value) or bridge_among((value,)) is not None


def _must_stop(leaf: object) -> bool:
    if isinstance(leaf, Box):
        if leaf._trace.has_members:
            return _must_stop(leaf._trace.below(leaf))
        return is_tracked(leaf) or leaf._trace.verbatim
    return is_tracked(leaf) or bridge_of(leaf) is not None


def _constant(leaf: Any) -> Any:
    if not _must_stop(leaf):
        return leaf
    if (bridge := bridge_of(leaf)) is not None:
        return bridge.stop(leaf)
    leaf = unbox_objects(leaf)
    while isinstance(leaf, Box) and leaf._trace.differentiates:
        leaf = leaf._trace.release(leaf)
    if isinstance(leaf, Box) and leaf._trace.verbatim:
        return leaf._trace.process_primitive(stop_gradient, (leaf,), {})
    if isinstance(leaf, Box) and _must_stop(leaf):
        leaf = leaf._trace.stripped(leaf, _constant)
    return own_copy(leaf)
