"""Nested containers, taken apart into leaves and rebuilt. `forms` has the classes that count.

Tuples, lists, dicts, dataclasses and registered classes are always opened. *Objects*, which are
namespaces, attrs classes, pydantic models and sparse matrices, are as often logs, caches and
constants, whose identity matters. So `flatten`, which is for what is passed along, opens one only
while a box is in it. `flatten_data` is for what is differentiated or returned, and opens them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.forms import (
    DATACLASSES,
    DICTS,
    SEQUENCES,
    Form,
    Keys,
    Opened,
    SparseForm,
    form_of,
)
from gradrules.errors import ArgumentError, TangentError

MAX_DEPTH = 100
PLAIN_LEAVES: set[type] = {np.float64, float, int, bool, str, slice, type(None)}
COMMON_LEAVES: set[type] = {np.ndarray, *PLAIN_LEAVES}
Test = Callable[[Any], bool]


class Boxed:
    """Extension point: the base of `Box`."""

    __slots__ = ()

    def _is_live(self) -> bool:
        """Whether its trace is open. A cache may hold one whose trace has ended."""
        raise NotImplementedError


class Blank:
    """Extension point: a leaf that marks where a value will go. Users' code never sees one."""

    __slots__ = ()


class Unbuilt:
    """A container with blanks in it, which its class may not accept. It flattens as that would."""

    def __init__(self, structure: Structure, parts: list[Any]) -> None:
        self.structure, self.parts = structure, parts

    def __repr__(self) -> str:
        return f"{self.structure.name}({', '.join(map(repr, self.parts))})"


class Structure(NamedTuple):
    """A container without its leaves. Hashable, and equal for containers of one form."""

    kind: type | None
    keys: Keys
    children: tuple[Structure, ...]
    static: Any = None
    form: Form = SEQUENCES

    @property
    def name(self) -> str:
        return "leaf" if self.kind is None else self.kind.__name__

    def described(self) -> str:
        if isinstance(self.form, SparseForm):
            return f"a sparse or dense matrix of shape {self.static.shape}"
        return f"a {self.name} with the parts {self.labels()}"

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> object:
        kind = self.kind
        if kind is None:
            return next(leaves)
        parts = [next(leaves) if c is LEAF else c._build(leaves) for c in self.children]
        if kind is tuple:
            return tuple(parts)
        if type(self.form) not in _TAKING_ANYTHING and holds(parts, _is_blank, into_objects=False):
            return Unbuilt(self, parts)
        return self.form.build(kind, self.keys, self.static, parts)

    def shell(self, leaves: Iterable[Any]) -> Any:
        """A tangent that only gradrules will read, made without running users' code."""
        remaining = iter(leaves)
        if self.kind is None:
            return next(remaining)
        return Unbuilt(self, [child.shell(remaining) for child in self.children])

    def size(self) -> int:
        """The number of leaves."""
        return 1 if self.kind is None else sum(child.size() for child in self.children)

    def labels(self) -> list[str]:
        """How each part is reached, as `[0]`, `['w']` or `.w`."""
        return list(map(self.form.label, self.keys or range(len(self.children))))

    def paths(self, prefix: str = "") -> list[str]:
        """How each leaf is reached, as `prefix['w'][0]`."""
        if self.kind is None:
            return [prefix]
        labelled = zip(self.labels(), self.children, strict=True)
        return [path for label, child in labelled for path in child.paths(prefix + label)]

    def nodes(self) -> Iterator[Structure]:
        """This and all the containers inside it."""
        if self.kind is not None:
            yield self
            for child in self.children:
                yield from child.nodes()

    def has_objects(self) -> bool:
        """Whether an object or a registered class is among them."""
        return any(type(node.form) not in _TAKING_ANYTHING for node in self.nodes())

    def parts_of(self, tangent: object, is_direction: bool = False) -> list[Any] | None:
        """The parts of a tangent of such a container. None if it has another form.

        A direction, unlike a gradient, may lose nothing in being fitted to the container.
        """
        if type(tangent) is Unbuilt:
            return tangent.parts
        parts = self.form.tangent_parts(self.kind, self.keys, self.static, tangent, is_direction)
        return parts if parts is not None and len(parts) == len(self.children) else None

    def leaves_like(self, value: object) -> list[Any]:
        """The leaves of a tangent, or of a value that is alike, in this order."""
        if self.kind is None:
            return [value]
        if value is None:
            return [None] * self.size()
        if (parts := self.parts_of(value)) is None:
            raise TangentError(f"a {value.__class__.__name__} is in place of {self.described()}.")
        pairs = zip(self.children, parts, strict=True)
        return [leaf for child, part in pairs for leaf in child.leaves_like(part)]

    def leaves_of(self, value: object) -> list[Any] | None:
        """The leaves of a value that has this very structure, else None."""
        if self.kind is None:
            return [value]
        if self.kind is tuple and type(value) is tuple and self.children.count(LEAF) == len(value):
            return list(value) if len(value) == len(self.children) else None
        opened = open_level(value, as_data=True)
        if opened is None or opened[0] != self._replace(children=()):
            return None
        if len(opened[1]) != len(self.children):
            return None
        leaves = []
        for child, part in zip(self.children, opened[1], strict=True):
            if (inside := child.leaves_of(part)) is None:
                return None
            leaves += inside
        return leaves


LEAF = Structure(None, None, ())
# Building these runs none of the user's code, so any leaf may go into them.
_TAKING_ANYTHING = set(map(type, (SEQUENCES, DICTS, DATACLASSES)))


def _is_blank(leaf: object) -> bool:
    return issubclass(type(leaf), (Blank, Unbuilt))


def _is_data(leaf: object) -> bool:
    return type(leaf) is np.ndarray or is_live(leaf) or _is_blank(leaf)


def is_live(leaf: Any) -> bool:
    """Whether it is a box of an open trace, or an object array with one."""
    if type(leaf) is np.ndarray:
        return leaf.dtype.kind == "O" and any(map(is_live, leaf.flat))
    return issubclass(type(leaf), Boxed) and leaf._is_live()


def holds(value: object, test: Test, into_objects: bool = True) -> bool:
    """Whether any leaf passes a test. There is no limit of depth, and there may be cycles."""
    waiting, seen = [value], {}
    while waiting:
        kind = type(item := waiting.pop())
        form = None if kind in COMMON_LEAVES else form_of(kind)
        if form is None or (form.is_object and not into_objects):
            if test(item):
                return True
        elif id(item) not in seen:
            seen[id(item)] = item
            parts = list(form.contents(item))
            # For the commonest question, a long list of numbers is passed over in one step.
            if test is not is_live or not PLAIN_LEAVES.issuperset(map(type, parts)):
                waiting += parts
    return False


def holds_live(value: object) -> bool:
    return holds(value, is_live)


def open_container(value: Any) -> tuple[Keys, Iterable[Any]] | None:
    """A container's keys (None for a sequence) and parts. None for a leaf, or for an object."""
    form = None if type(value) in COMMON_LEAVES else form_of(type(value))
    if form is None or form.is_object or isinstance(form, SparseForm):
        return None
    return None if (opened := form.open(value)) is None else opened[:2]


def open_level(value: object, as_data: bool = False) -> tuple[Structure, list[Any]] | None:
    """Any container's or object's structure, without its children, and its parts."""
    if type(value) is Unbuilt:
        return value.structure._replace(children=()), value.parts
    if (form := form_of(type(value))) is None:
        return None
    opened: Opened | None = form.open_as_data(value) if as_data else form.open(value)
    if opened is None:
        return None
    kind = value.__class__ if isinstance(form, SparseForm) else type(value)
    return Structure(kind, opened.keys, (), opened.static, form), list(opened.parts)


def flatten(value: Any, opens: Test = holds_live) -> tuple[list[Any], Structure]:
    """The leaves of something that is passed along. `opens` chooses the objects to look into."""
    if type(value) in COMMON_LEAVES:
        return [value], LEAF
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, 0, (opens, False, ()))


def flatten_data(value: Any, opens: Test | None = None) -> tuple[list[Any], Structure]:
    """The leaves of something that has tangents. By default every object is opened."""
    if type(value) in COMMON_LEAVES:
        return [value], LEAF
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, 0, (opens, True, ()))


# Which objects to open, whether as data, and those that are being opened.
_Way = tuple[Test | None, bool, tuple[object, ...]]


class _Endless(Exception):
    """Its argument is an object that contains itself or is too deep, and so stays a leaf."""


def _flatten(value: Any, leaves: list[Any], depth: int, way: _Way) -> Structure:
    kind = type(value)
    if kind in COMMON_LEAVES:
        leaves.append(value)
        return LEAF
    opens, as_data, around = way
    if depth > MAX_DEPTH:
        if around:
            raise _Endless(around[0])
        raise ArgumentError(
            f"a {kind.__name__} is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Pass a flatter container with no cycle."
        )
    if around and opens is holds_live and not holds(value, _is_data):
        leaves.append(value)  # it may be the log of an object that also holds boxes
        return LEAF
    if kind is tuple or kind is list:
        return Structure(kind, None, tuple([_flatten(x, leaves, depth + 1, way) for x in value]))
    if kind is dict:
        children = tuple([_flatten(x, leaves, depth + 1, way) for x in value.values()])
        return Structure(kind, tuple(value), children, None, DICTS)
    form = form_of(kind)
    if form is not None and form.is_object and opens is not None and not opens(value):
        opened = None
    elif any(value is outer for outer in around):
        raise _Endless(value)
    else:
        opened = open_level(value, as_data)
    if opened is not None:
        start, (structure, parts) = len(leaves), opened
        way = (opens, as_data, (*around, value)) if structure.form.is_object else way
        try:
            children = tuple([_flatten(part, leaves, depth + 1, way) for part in parts])
            return structure._replace(children=children)
        except _Endless as endless:
            if endless.args[0] is not value:
                raise
            del leaves[start:]
    leaves.append(value)
    return LEAF


def map_leaves(function: Callable[[Any], Any], value: object) -> Any:
    leaves, structure = flatten(value)
    return structure.build(map(function, leaves))


def map_data(function: Callable[[Any], Any], value: object) -> Any:
    leaves, structure = flatten_data(value)
    return structure.build(map(function, leaves))
