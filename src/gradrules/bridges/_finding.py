"""Recognising each framework's values. A bridge is imported only when one of them turns up."""

import functools
import sys
from typing import Any

from gradrules.callstack import package_of
from gradrules.core.frameworks import Bridge, finders


@functools.lru_cache(maxsize=256)
def _ancestors(kind: type) -> frozenset[tuple[str, str]]:
    """By name, since a framework may be half-way through its own import."""
    return frozenset((package_of(base), base.__name__) for base in kind.__mro__)


def _holds_tracer(leaf: object) -> bool:
    """Whether a leaf is one of JAX's tracers, or a container that only JAX knows with one in it."""
    leaves_of = getattr(sys.modules.get("jax.tree_util"), "tree_leaves", None)
    try:
        parts: list[Any] = [] if leaves_of is None else leaves_of(leaf)
    except (TypeError, ValueError, RecursionError):  # JAX cannot take it apart either
        return False
    for part in parts:
        if ("jax", "Tracer") in _ancestors(type(part)):  # type: ignore[arg-type]
            return True
    return False


def _jax(leaf: object) -> Bridge | None:
    if not _holds_tracer(leaf):
        return None
    from gradrules.bridges._jax_export import BRIDGE

    return BRIDGE


def _torch(leaf: object) -> Bridge | None:
    if _ancestors(type(leaf)).isdisjoint([("torch", "Tensor"), ("torch", "Proxy")]):  # type: ignore[arg-type]
        return None
    from gradrules.bridges._torch_export import BRIDGE, is_followed

    return BRIDGE if is_followed(leaf) else None


def _autograd(leaf: object) -> Bridge | None:
    if ("autograd", "Box") not in _ancestors(type(leaf)):  # type: ignore[arg-type]
        return None
    from gradrules.bridges.autograd import _BRIDGE

    return _BRIDGE


finders.update(jax=_jax, torch=_torch, autograd=_autograd)
