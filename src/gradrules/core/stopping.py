"""`stop_gradient`."""

from typing import Any, TypeVar

from gradrules.core.containers import flatten, holds_live
from gradrules.core.frameworks import bridge_among, bridge_of
from gradrules.core.levels import Box, is_tracked
from gradrules.core.operands import unbox_objects
from gradrules.core.snapshots import own_copy

T = TypeVar("T")


def stop_gradient(value: T, /) -> T:
    """`value` as a constant, at every level of nesting. It may be a container."""
    leaves, structure = flatten(value, _holds_derivatives)
    if not any(map(_must_stop, leaves)):
        return value
    return structure.build(map(_constant, leaves))  # type: ignore[no-any-return]


def _holds_derivatives(value: object) -> bool:
    return holds_live(value) or bridge_among((value,)) is not None


def _must_stop(leaf: object) -> bool:
    if isinstance(leaf, Box):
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
    return own_copy(leaf)
