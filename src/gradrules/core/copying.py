"""Copying what a function reaches, with some of it exchanged. The original is never touched."""

from __future__ import annotations

import copy
import functools
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from gradrules.core.ownership import is_users
from gradrules.core.reachable import (
    MISSING,
    Reachable,
    Reference,
    instance_dict,
    load,
    slots_of,
    store,
)
from gradrules.core.transformed import HoldsUsersValues

Variable = tuple[int, str]  # the id of its place, and its key there
CACHED: type = type(functools.cache(len))  # a copy of one starts empty


class Copier:
    """A deep copy along the references of a walk. What cannot be copied is shared.

    `exchange(value)` gives what to use in a value's place, or MISSING to have it copied. With
    `only`, every value whose id is not in it is shared. `rebound` gives variables other values.
    """

    def __init__(
        self,
        reachable: Reachable,
        exchange: Callable[[Any], Any] = lambda value: MISSING,
        only: Container[int] | None = None,
        rebound: Mapping[Variable, object] | None = None,
    ) -> None:
        self._exchange, self._only, self._rebound = exchange, only, rebound or {}
        self._references: dict[int, list[Reference]] = defaultdict(list)
        self._changing: set[int] = set()  # the places that cannot be shared
        for reference in reachable.references:
            holder, place, key, value = reference
            if only is None or id(value) in only or (id(place), key) in self._rebound:
                self._references[id(holder)].append(reference)
                self._changing.add(id(place))
        self._copies: dict[int, Any] = {}  # of values and of places
        self.made: list[object] = []  # the new functions, containers and objects
        self._unfilled: list[object] = []  # a loop fills them, so that depth is no limit

    def copy(self, root: object) -> Any:
        result = self._copy(root)
        while self._unfilled:
            holder = self._unfilled.pop()
            for _, place, key, value in self._references[id(holder)]:
                if place is None:
                    self._copies[id(holder)][key] = self._copy(value)
                else:
                    new = self._copy(self._rebound.get((id(place), key), value))
                    store(self._copies[id(place)], key, new)
        return result

    def copy_of(self, value: object) -> Any:
        """Of a value or a place. It is itself if it is shared."""
        return self._copies.get(id(value), value)

    def _copy(self, value: object) -> Any:
        if self._only is not None and id(value) not in self._only:
            return value
        if id(value) not in self._copies:
            new = self._exchange(value)
            self._copies[id(value)] = self._new(value) if new is MISSING else new
        return self._copies[id(value)]

    def _new(self, value: Any) -> object:
        kind: Any = type(value)
        if kind is MethodType:
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if issubclass(kind, functools.partial):
            keywords = {name: self._copy(part) for name, part in value.keywords.items()}
            bound = kind(self._copy(value.func), *map(self._copy, value.args), **keywords)
            self._copies[id(value.keywords)] = bound.keywords
            self._copies.setdefault(id(value.args), bound.args)
            return bound
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            return tuple.__new__(kind, map(self._copy, value))
        if kind is CACHED:
            return functools.lru_cache(**value.cache_parameters())(self._copy(value.__wrapped__))
        if kind is FunctionType:
            new: Any = self._function(value)
        elif kind in (list, dict, OrderedDict, defaultdict, deque):
            new = copy.copy(value)
        elif kind is np.vectorize:
            new = object.__new__(kind)
            self._copy_attributes(value, new)
            new._ufunc = self._copies[id(value._ufunc)] = {}  # this cache calls the old function
        elif _is_record(kind):
            if instance_dict(value) == {} and not slots_of(value):
                return value  # a sentinel, which is nothing but its identity
            new = (kind if kind is SimpleNamespace else object).__new__(kind)
            self._copy_attributes(value, new)
        else:
            return value
        self._unfilled.append(value)
        self.made.append(new)
        return new

    def _function(self, f: FunctionType) -> FunctionType:
        def own(place: Any) -> Any:
            if id(place) in self._changing and id(place) not in self._copies:
                is_cell = type(place) is CellType
                self._copies[id(place)] = CellType(place.cell_contents) if is_cell else dict(place)
            return self._copies.get(id(place), place)

        cells = tuple(map(own, f.__closure__ or ()))
        new = FunctionType(f.__code__, own(f.__globals__), f.__name__, f.__defaults__, cells)
        new.__kwdefaults__, new.__qualname__ = f.__kwdefaults__, f.__qualname__
        self._copy_attributes(f, new)
        return new

    def _copy_attributes(self, old: object, new: object) -> None:
        if (attributes := instance_dict(old)) is not None:
            self._copies[id(attributes)] = vars(new)
            vars(new).update(attributes)
        for name in slots_of(old):
            if (value := load(old, name)) is not MISSING:
                store(new, name, value)


def is_linear_operator(value: object) -> bool:
    """Whether it is one of SciPy's, which is not imported for this."""
    return _is_operator_class(type(value))


def _is_operator_class(kind: type) -> bool:
    base = getattr(sys.modules.get("scipy.sparse.linalg"), "LinearOperator", None)
    return base is not None and issubclass(kind, base)


def _is_record(kind: Any) -> bool:
    """Whether its attributes are all there is to an instance."""
    if kind is SimpleNamespace:
        return True
    if hasattr(kind, "__del__"):
        return False
    if kind.__new__ is not object.__new__:
        return _is_operator_class(kind)
    return (
        issubclass(kind, HoldsUsersValues)
        or hasattr(kind, "__dataclass_fields__")
        or is_users(kind)
        or kind.__module__ == "scipy.optimize._constraints"
    )
