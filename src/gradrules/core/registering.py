"""`register_container`: users' own ways to take a class apart."""

from __future__ import annotations

import copy
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from gradrules.core.containers import COMMON_LEAVES, LEAF, flatten_data, is_live
from gradrules.core.forms import DICTS, Form, Keys, Opened, declare_form, form_of, is_sparse_class
from gradrules.core.levels import Box, live_traces
from gradrules.core.operands import is_number
from gradrules.core.reachable import ATOMS, attributes_of, stores
from gradrules.errors import ArgumentError, EscapeError, SignatureError, TangentError, describe

T = TypeVar("T")
_BY_VALUE = (set, bytearray)


def register_container(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, list[Any]], T],
    /,
) -> None:
    """Let instances of a class be arguments, results and tangents, as dataclasses are.

    `flatten(obj)` gives `(children, static)`, and `unflatten(static, children)` the object. The
    children may be tracked, tangents or None. Registering a class again replaces its functions.
    """
    if not isinstance(cls, type) or not callable(flatten) or not callable(unflatten):
        raise SignatureError(
            "register_container takes a class and two functions, flatten(obj) and "
            f"unflatten(static, children), not {cls!r}, {flatten!r} and {unflatten!r}."
        )
    is_leaf = cls in COMMON_LEAVES or cls in ATOMS or issubclass(cls, (np.generic, Box))
    if is_leaf or cls in (tuple, list) or form_of(cls) is DICTS or is_sparse_class(cls):
        raise SignatureError(
            f"gradrules knows {cls.__name__} already, so it cannot be registered. Register a class "
            "of your own that holds one."
        )
    declare_form(cls, Registered(flatten, unflatten))


class Registered(Form):
    def __init__(self, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
        self._flatten, self._unflatten = flatten, unflatten

    __eq__, __hash__ = object.__eq__, object.__hash__  # a class may be registered again

    def _call_flatten(self, value: object) -> tuple[list[Any], object]:
        result = self._flatten(value)
        children = result[0] if isinstance(result, (tuple, list)) and len(result) == 2 else None
        if not isinstance(children, Iterable) or isinstance(children, (np.ndarray, Box, str, dict)):
            raise ArgumentError(
                f"{describe(self._flatten)}, which takes a {type(value).__name__} apart, must "
                "return (children, static), with the children in a list: ([obj.weights], obj.name)."
            )
        return list(children), result[1]

    def open(self, value: object) -> Opened:
        children, static = self._call_flatten(value)
        if live_traces and type(static) not in ATOMS and stores(static, is_live):
            raise EscapeError(
                f"{describe(self._flatten)} put a tracked value into the static part of a "
                f"{type(value).__name__}, where its derivative would be lost. Return it among the "
                "children, or store gr.stop_gradient of it."
            )
        if live_traces and (lost := self._lost_attribute(value, children, static)):
            raise EscapeError(
                f"the attribute {lost} of this {type(value).__name__} is tracked, but "
                f"{describe(self._flatten)} leaves it out, so its derivative would be lost. Return "
                "it among the children."
            )
        return Opened(None, children, Static(static))

    def _lost_attribute(self, value: object, children: list[Any], static: object) -> str | None:
        """One that `unflatten` makes a constant. It may derive one again, or drop it as a cache."""
        tracked = {name: x for name, x in attributes_of(value).items() if is_live(x)}
        if Counter(map(id, tracked.values())) <= Counter(map(id, children)):
            return None
        again = attributes_of(self._unflatten(static, list(children)))
        return next((n for n in tracked if is_number(again.get(n)) and not is_live(again[n])), None)

    def build(self, kind: Any, keys: Keys, static: Static, parts: list[Any]) -> object:
        try:
            return self._unflatten(static.value(), parts)
        except Exception as error:
            error.add_note(
                f"gradrules: in {describe(self._unflatten)}, which rebuilds a {kind.__name__}. "
                "Its children may be tracked values, tangents or None, so it should only store "
                f"them. To skip a checking constructor, use object.__new__({kind.__name__})."
            )
            raise

    def tangent_parts(
        self, kind: Any, keys: Keys, static: Any, tangent: Any, is_direction: bool
    ) -> list[Any] | None:
        if type(tangent) is not kind:
            return None
        children, theirs = self._call_flatten(tangent)
        if not self._has_same_meaning(static, theirs, children):
            raise TangentError(
                f"a tangent of a {kind.__name__} has the static part {reprlib.repr(theirs)}, but "
                f"its value has {reprlib.repr(static.value())}, so their children may not "
                f"correspond. Build the tangent so that {describe(self._flatten)} gives the same "
                "static part for both."
            )
        return children

    def _has_same_meaning(self, static: Static, theirs: object, children: list[Any]) -> bool:
        """A static part may say which child is which, as the keys of a mapping do."""
        if static.matches(theirs):
            return True
        # One that `flatten` makes anew each time, such as a lambda, cannot be compared at all.
        rebuilt = self._unflatten(static.value(), list(children))
        return not static.matches(self._call_flatten(rebuilt)[1])

    def label(self, key: object) -> str:
        return f".children[{key}]"


class Static:
    """A static part as it is now. Arrays and containers are compared by their contents."""

    def __init__(self, value: object) -> None:
        self._value = value
        try:
            leaves, self._structure = flatten_data(value, opens=lambda _: False)
        except ArgumentError:  # it contains itself
            leaves, self._structure = [value], LEAF
        self._leaves = [copy.copy(x) if _has_contents(x) else x for x in leaves]
        self._key = self._structure, *map(_key, self._leaves)
        self._can_change = any(map(_has_contents, leaves)) or any(
            node.kind is not tuple for node in self._structure.nodes()
        )

    def value(self) -> object:
        """The user's own object, unless that has changed since."""
        if not self._can_change or Static(self._value) == self:
            return self._value
        return self._structure.build(copy.copy(x) if _has_contents(x) else x for x in self._leaves)

    def matches(self, value: object) -> bool:
        """Whether a value equals the user's own object, as that was or as it is now."""
        return value is self._value or Static(value) in (self, Static(self._value))

    def objects(self) -> list[object]:
        """Those whose attributes may change unseen by a comparison."""
        return [x for x in self._leaves if type(x) not in ATOMS and not _has_contents(x)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _has_contents(leaf: object) -> bool:
    return type(leaf) is np.ndarray or type(leaf) in _BY_VALUE


def _key(leaf: Any) -> tuple[object, ...]:
    kind = type(leaf)
    if kind is np.ndarray:
        return leaf.dtype, leaf.shape, leaf.tobytes()
    if kind in _BY_VALUE:
        return kind, frozenset(leaf) if kind is set else bytes(leaf)
    if kind in (float, np.float64, complex):
        return kind, repr(leaf)  # NaN is itself, and 0 is not -0
    try:
        hash(leaf)
    except TypeError:
        return (kind, leaf.start, leaf.stop, leaf.step) if kind is slice else (kind, id(leaf))
    return kind, leaf
