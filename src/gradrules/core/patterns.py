"""Annotations as sets of values: whether one accepts a value, and whether it lies within another.

Arrays, numbers, containers and TypeVars are matched here, because typeguard ignores dtypes, rejects
NumPy's numbers and never binds a TypeVar. It is asked about everything else.
"""

from __future__ import annotations

import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, is_tracked
from gradrules.core.values import Function

_INTEGERS = (int, np.integer, np.bool_)
_REALS = (float, np.floating, *_INTEGERS)
_NUMBER_TOWER: dict[type, tuple[type, ...]] = {
    bool: (bool, np.bool_),
    int: _INTEGERS,
    float: _REALS,
    complex: (complex, np.complexfloating, *_REALS),
}
_SAME_TYPE = {np.float64: float, np.complex128: complex, np.int64: int, np.bool_: bool}
_MAX_ALIAS_DEPTH = 8

Bindings = dict[Any, Any]  # from TypeVars to what they stand for in this call


@dataclass(frozen=True)
class Instance:
    """Instances of `cls`. `parts` describe an array's or scalar's dtype, or a container's items."""

    cls: type
    tracked: bool = False
    parts: tuple[Pattern, ...] = ()
    fixed_length: bool = False

    def accepts(self, value: Any, bindings: Bindings) -> bool:
        plain = concrete(value)
        if not isinstance(plain, self.cls) or (self.tracked and not is_tracked(value)):
            return False
        if not self.parts:
            return True
        if isinstance(plain, (np.ndarray, np.generic)) and not _is_abstract(self.cls):
            return accepts(self.parts[0], np.zeros((), plain.dtype)[()], bindings)
        if self.fixed_length:
            return len(value) == len(self.parts) and all(
                accepts(part, item, bindings) for part, item in zip(self.parts, value, strict=True)
            )
        if not isinstance(plain, Collection):
            return True  # looking into an iterator would use it up
        groups: Any = (plain.keys(), plain.values()) if isinstance(plain, Mapping) else (plain,)
        return all(
            accepts(part, item, bindings)
            for part, items in zip(self.parts, groups, strict=False)
            for item in items
        )


@dataclass(frozen=True)
class TypeVariable:
    """A TypeVar: one type across the call, out of `options`."""

    number: int  # in order of appearance, so that renaming it changes no signature
    options: tuple[Pattern, ...]
    constrained: bool

    def accepts(self, value: Any, bindings: Bindings) -> bool:
        kind: Any = type(concrete(value))
        fitting = [option for option in self.options if accepts(option, value, bindings)]
        if not fitting:
            return False
        if self.constrained:
            kind = next((a for a in fitting if all(within(a, b) for b in fitting)), fitting[0])
        kind = _SAME_TYPE.get(kind, kind)
        return bool(bindings.setdefault(self.number, kind) == kind)


@dataclass(frozen=True)
class Delegated:
    """An annotation that typeguard checks."""

    annotation: Any
    by_type: bool  # whether a value's type settles the answer, which is then cached
    _answers: dict[type, bool] = field(default_factory=dict, compare=False)

    def accepts(self, value: Any, bindings: Bindings) -> bool:
        kind = type(concrete(value))
        if not self.by_type or kind not in self._answers:
            self._answers[kind] = answer = _typeguard(map_leaves(concrete, value), self.annotation)
            return answer
        return self._answers[kind]


Pattern = tuple[Instance | TypeVariable | Delegated, ...]  # a union
ANYTHING: Pattern = (Instance(object),)


def _is_abstract(cls: type) -> bool:
    return cls.__module__ == "collections.abc"


def _typeguard(value: object, annotation: Function) -> bool:
    import typeguard

    every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
    config = typeguard.TypeCheckConfiguration(collection_check_strategy=every_item)
    try:
        # Unlike check_type, this is not turned off by a user's suppress_type_checks().
        memo = typeguard.TypeCheckMemo({}, {}, config=config)
        typeguard.check_type_internal(value, annotation, memo)
    except typeguard.TypeCheckError:
        return False
    return True


def accepts(pattern: Pattern, value: object, bindings: Bindings) -> bool:
    if len(pattern) == 1:
        return pattern[0].accepts(value, bindings)
    for option in pattern:
        trial = dict(bindings)
        if option.accepts(value, trial):
            bindings.update(trial)
            return True
    return False


def within(a: Pattern, b: Pattern) -> bool:
    """Whether `b` accepts every value that `a` does. TypeVars count as their bounds."""
    return all(any(_option_within(x, y) for y in _bounds(b)) for x in _bounds(a))


def _bounds(pattern: Pattern) -> list[Instance | Delegated]:
    return [
        bound
        for x in pattern
        for bound in (
            [b for o in x.options for b in _bounds(o)] if isinstance(x, TypeVariable) else [x]
        )
    ]


def _option_within(a: Instance | Delegated, b: Instance | Delegated) -> bool:
    if a == b or b == ANYTHING[0]:
        return True
    if isinstance(a, Delegated):
        if get_origin(a.annotation) is type:
            return b == Instance(type)
        is_literal = get_origin(a.annotation) is typing.Literal
        return is_literal and all(b.accepts(value, {}) for value in get_args(a.annotation))
    if isinstance(b, Delegated):
        return b.by_type and a.cls is not object and _has_members(a.cls, b.annotation)
    if b.tracked and not a.tracked:
        return False
    if a.cls is np.inexact and a.tracked and b.cls is not np.inexact and b.cls is not object:
        # A tracked scalar is an instance of its dtype; with none given, it is taken for a float.
        dtype = a.parts[0] if a.parts and a.parts[0] != ANYTHING else (Instance(np.floating),)
        return any(_option_within(x, replace(b, tracked=False)) for x in _bounds(dtype))
    if not issubclass(a.cls, b.cls) or (b.fixed_length and len(a.parts) != len(b.parts)):
        return False
    if b.fixed_length and not a.fixed_length:
        return False
    mine = a.parts or (ANYTHING,) * len(b.parts)
    theirs = b.parts * len(mine) if a.fixed_length and not b.fixed_length else b.parts
    return all(within(x, y) for x, y in zip(mine, theirs, strict=False))


def _protocol_members(protocol: type) -> set[str]:
    bases = [base for base in protocol.__mro__ if base.__module__ not in ("builtins", "typing")]
    names = {name for base in bases for name in getattr(base, "__annotations__", ())}
    return names | {
        name
        for base in bases or [protocol]
        for name, member in vars(base).items()
        if isinstance(member, (types.FunctionType, property))
        and name not in ("__init__", "__subclasshook__")
    }


def _has_members(cls: type, protocol: Any) -> bool:
    return all(hasattr(cls, name) for name in _protocol_members(get_origin(protocol) or protocol))


def variables(pattern: Pattern) -> set[int]:
    found: set[int] = set()
    for option in pattern:
        if isinstance(option, TypeVariable):
            found.add(option.number)
        elif isinstance(option, Instance):
            found.update(*map(variables, option.parts))
    return found


class Parser:
    """Reads the annotations of one signature, whose TypeVars it numbers."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def parse(
        self, hint: Any, aliased: dict[Any, Pattern] | None = None, depth: int = 0
    ) -> Pattern:
        """`aliased` holds the arguments of the `type` alias that is being expanded."""

        def inner(part: Any) -> Pattern:
            return self.parse(part, aliased, depth)

        origin, args = get_origin(hint) or hint, get_args(hint)
        if hint is Any or hint is object or depth > _MAX_ALIAS_DEPTH:
            return ANYTHING
        if isinstance(hint, TypeVar):
            if aliased is not None:
                return aliased.get(hint, ANYTHING)
            options = hint.__constraints__ or (hint.__bound__ or object,)
            number = self._numbers.setdefault(hint, len(self._numbers))
            return (TypeVariable(number, tuple(map(inner, options)), bool(hint.__constraints__)),)
        if type(origin).__name__ == "TypeAliasType":
            given = dict(zip(origin.__type_params__, map(inner, args), strict=False))
            return self.parse(origin.__value__, given, depth + 1)
        if origin is typing.Union or origin is types.UnionType:
            return tuple(option for arg in args for option in inner(arg))
        if origin is typing.Annotated or origin is np.dtype:
            return inner(args[0]) if args else ANYTHING
        if isinstance(hint, np.dtype):
            return inner(hint.type)
        if isinstance(hint, typing.NewType):
            return inner(hint.__supertype__)
        if hint is None:
            return (Instance(type(None)),)
        if isinstance(hint, (str, typing.ForwardRef)):
            return ANYTHING  # inside a bound or an alias, where its scope is not known
        if not isinstance(origin, type) or typing.is_typeddict(origin) or (origin is type and args):
            return (Delegated(hint, by_type=False),)
        if getattr(origin, "_is_protocol", False):
            members = [getattr(origin, name, None) for name in _protocol_members(origin)]
            return (Delegated(hint, by_type=all(map(callable, members))),)
        return self._parse_class(origin, args, inner)

    def _parse_class(self, cls: type, args: tuple[Any, ...], inner: Function) -> Pattern:
        if cls in _NUMBER_TOWER:
            return tuple(Instance(member) for member in _NUMBER_TOWER[cls])
        if issubclass(cls, Box):
            return (Instance(cls._plain_class, True, _unless_anything(map(inner, args))),)
        if cls is np.ndarray:
            return (Instance(cls, False, _unless_anything(map(inner, args[1:]))),)
        if cls is tuple and args and args[-1] is not Ellipsis:
            return (Instance(cls, False, tuple(map(inner, args)), fixed_length=True),)
        is_container = cls.__module__ in ("builtins", "collections", "collections.abc")
        if is_container and hasattr(cls, "__iter__"):
            items = [arg for arg in args if arg is not Ellipsis]
            return (Instance(cls, False, _unless_anything(map(inner, items))),)
        return (Instance(cls),)


def _unless_anything(patterns: Any) -> tuple[Pattern, ...]:
    parts = tuple(patterns)
    return () if all(part == ANYTHING for part in parts) else parts
