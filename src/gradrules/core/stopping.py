"""`stop_gradient`."""

from typing import Any, TypeVar

from gradrules.core.containers import flatten
from gradrules.core.levels import Box, is_tracked
from gradrules.core.operands import unbox_objects
from gradrules.core.snapshots import own_copy

T = TypeVar("T")


def stop_gradient(value: T, /) -> T:
    """`value` as a constant, at every level of nesting. It may be a container."""
    leaves, structure = flatten(value)
    if not any(map(_must_stop, leaves)):
        return value
    return structure.build(map(_constant, leaves))  # type: ignore[no-any-return]


def _must_stop(leaf: object) -> bool:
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
