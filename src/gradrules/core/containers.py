"""Nested tuples, lists, dicts, named tuples and dataclasses, taken apart and rebuilt."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradrules.errors import ArgumentError

MAX_DEPTH = 100


class Provisional:
    """Extension point: a dataclass in place of another package's object, which can hold no box."""

    __slots__ = ()

    def _when_rebuilt(self) -> Any:
        """The real object if no leaf is boxed any more, else this one."""
        raise NotImplementedError


class Structure(NamedTuple):
    """A container without its leaves. Hashable, and equal for containers of one form."""

    kind: type | None
    keys: tuple[Any, ...] | None
    children: tuple[Structure, ...]
    factory: Any = None  # a defaultdict's

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> object:
        kind = self.kind
        if kind is None:
            return next(leaves)
        parts = [next(leaves) if c is LEAF else c._build(leaves) for c in self.children]
        if kind is tuple:
            return tuple(parts)
        if kind is list:
            return parts
        if self.keys is None:
            return tuple.__new__(kind, parts)
        named = zip(self.keys, parts, strict=True)
        if kind is defaultdict:
            return defaultdict(self.factory, named)
        if issubclass(kind, dict):
            return kind(named)
        # No __init__: it may validate or transform, and a tangent is no valid instance.
        instance: Any = object.__new__(kind)
        for name, part in named:
            object.__setattr__(instance, name, part)
        return instance._when_rebuilt() if issubclass(kind, Provisional) else instance

    def size(self) -> int:
        """The number of leaves."""
        return 1 if self.kind is None else sum(child.size() for child in self.children)

    def labels(self) -> list[str]:
        """How each part is reached, as `[0]`, `['w']` or `.w`."""
        if self.keys is not None and self.kind is not None and not issubclass(self.kind, dict):
            return [f".{key}" for key in self.keys]
        return [f"[{key!r}]" for key in self.keys or range(len(self.children))]

    def paths(self, prefix: str = "") -> list[str]:
        """How each leaf is reached, as `prefix['w'][0]`."""
        if self.kind is None:
            return [prefix]
        labelled = zip(self.labels(), self.children, strict=True)
        return [path for label, child in labelled for path in child.paths(prefix + label)]

    def parts_of(self, value: object) -> list[Any] | None:
        """The parts of a container of this kind, in this order. None if it is another."""
        is_dict = self.kind is not None and issubclass(self.kind, dict)
        if type(value) is not self.kind and not (is_dict and isinstance(value, dict)):
            return None
        keys, parts = open_container(value) or (None, ())
        if keys is None or self.keys is None:
            return list(parts) if len(list(parts)) == len(self.children) else None
        found = dict(zip(keys, parts, strict=True))
        return [found[key] for key in self.keys] if set(found) == set(self.keys) else None


LEAF = Structure(None, None, ())
COMMON_LEAVES: set[type] = {np.ndarray, np.float64, float, int, bool, str, slice, type(None)}


def open_container(value: Any) -> tuple[tuple[Any, ...] | None, Iterable[Any]] | None:
    """A container's keys (None for a sequence) and parts, or None for a leaf."""
    kind = type(value)
    if kind in COMMON_LEAVES:
        return None
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return None, value
    if kind in (dict, OrderedDict, defaultdict):
        return tuple(value), value.values()
    if hasattr(kind, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        # What __post_init__ derived is state too; dropping it would break the rebuilt object.
        names += [name for name in getattr(value, "__dict__", ()) if name not in names]
        return tuple(names), [getattr(value, name) for name in names]
    return None


def flatten(value: Any) -> tuple[list[Any], Structure]:
    if type(value) in COMMON_LEAVES:
        return [value], LEAF
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, 0)


def _flatten(value: Any, leaves: list[Any], depth: int) -> Structure:
    opened = open_container(value)
    if opened is None:
        leaves.append(value)
        return LEAF
    if depth > MAX_DEPTH:
        raise ArgumentError(
            f"a {type(value).__name__} is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Pass a flatter container with no cycle."
        )
    keys, parts = opened
    children = tuple([_flatten(part, leaves, depth + 1) for part in parts])
    kind = type(value)
    return Structure(kind, keys, children, value.default_factory if kind is defaultdict else None)


def map_leaves(function: Callable[[Any], Any], value: object) -> Any:
    leaves, structure = flatten(value)
    return structure.build(map(function, leaves))
