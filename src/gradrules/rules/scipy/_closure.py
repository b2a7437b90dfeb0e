"""A solver's callback as a function of the boxes that it can reach.

It is copied, with its closure, globals and objects, so that a derivative taken later sees them as
they were at the call. A box that is missed here meets the fence of the solver's primitive.
"""

from __future__ import annotations

import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.core.containers import LEAF, Structure, open_container
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import unbox_objects
from gradrules.custom.foreign import own_copy
from gradrules.overdubbing.calls import Overdubbed, _has_rules
from gradrules.overdubbing.ownership import has_users_code, is_users
from gradrules.overdubbing.promotion import see


class _Slot:
    def __init__(self, index: int) -> None:
        self.index = index


class Closure:
    """Any value without its boxes, which `close` returns beside it."""

    def __init__(self, template: Any, original: Any) -> None:
        self._template, self._original = template, [original]

    def __call__(self, values: Sequence[Any]) -> Any:
        def fill(leaf: Any) -> Any:
            return own_copy(values[leaf.index] if type(leaf) is _Slot else leaf)

        return _Copier(fill).copy(self._template)

    def for_solving(self, values: Sequence[Any]) -> Any:
        """The first solve shares all that holds no box, so that the caller's logs get filled."""
        return self._original.pop() if self._original else self(values)


def close(value: Any) -> tuple[Closure, list[Any]]:
    boxes: list[Any] = []
    plain: dict[int, Any] = {}

    def take(leaf: Any) -> Any:
        seen = see(leaf)
        if type(seen) is np.ndarray and seen.dtype.kind == "O":
            seen = unbox_objects(seen) if any(isinstance(x, Box) for x in seen.flat) else seen
        if not isinstance(seen, Box):
            return own_copy(leaf)
        boxes.append(own_copy(seen))
        plain[id(leaf)] = own_copy(concrete(seen))
        return _Slot(len(boxes) - 1)

    copier = _Copier(take)
    template = copier.copy(value)
    holders, waiting = set(), list(plain)
    while waiting:
        if (found := waiting.pop()) not in holders:
            holders.add(found)
            waiting += copier.parents[found]
    original = _Copier(lambda leaf: plain.get(id(leaf), leaf), holders).copy(value)
    return Closure(template, original), boxes


class _Copier:
    """A deep copy that goes into functions, and maps the leaves."""

    def __init__(self, leaf: Callable[[Any], Any], only: set[int] | None = None) -> None:
        self.leaf, self.only = leaf, only
        self.copies: dict[int, Any] = {}
        self.parents: dict[int, list[int]] = defaultdict(list)
        self._alive: list[Any] = []  # so that no id is reused

    def copy(self, value: Any, parent: Any = None) -> Any:
        if type(value) in (float, int, str, bool, type(None)):
            return value
        if self.only is not None and id(value) not in self.only:
            return value
        self.parents[id(value)].append(id(parent))
        if id(value) not in self.copies:
            self._alive.append(value)
            self.copies[id(value)] = self._new(value, functools.partial(self.copy, parent=value))
        return self.copies[id(value)]

    def _new(self, value: Any, copy: Callable[[Any], Any]) -> Any:
        kind: Any = type(value)
        new: Any
        if isinstance(value, (Box, np.ndarray, type, _Slot)):
            return self.leaf(value)
        if kind is types.FunctionType:
            return self._function(value, copy)
        if kind is types.CellType:
            new = self.copies[id(value)] = types.CellType()
            if value != new:  # it is not empty
                new.cell_contents = copy(value.cell_contents)
            return new
        if kind is types.MethodType:
            return types.MethodType(copy(value.__func__), copy(value.__self__))
        if kind is functools.partial:
            return functools.partial(copy(value.func), *copy(value.args), **copy(value.keywords))
        if kind is Overdubbed:
            return Overdubbed(copy(value._function))
        if kind is list:
            new = self.copies[id(value)] = []
            new.extend(map(copy, value))
            return new
        if isinstance(value, (dict, tuple)) and (opened := open_container(value)) is not None:
            if isinstance(value, tuple):
                return Structure(kind, None, (LEAF,) * len(value)).build(map(copy, value))
            new = self.copies[id(value)] = value.copy()
            new.clear()
            new.update((copy(k), copy(v)) for k, v in zip(value, opened[1], strict=True))
            return new
        if _is_record(value) and (fields := _fields(value)):
            new = self.copies[id(value)] = kind.__new__(kind)
            for name, part in fields.items():
                object.__setattr__(new, name, copy(part))
            return new
        return value

    def _function(self, f: Any, copy: Callable[[Any], Any]) -> Any:
        users = has_users_code(f)
        if not (users or _is_operators(f)) or _has_rules(f):
            return f
        names = [name for name in _names(f.__code__) if name in f.__globals__] if users else []
        scope = dict(f.__globals__) if names else f.__globals__
        cells = tuple(map(copy, f.__closure__ or ()))
        if id(f) in self.copies:  # it is in its own closure
            return self.copies[id(f)]
        new = self.copies[id(f)] = types.FunctionType(f.__code__, scope, f.__name__, None, cells)
        new.__defaults__, new.__kwdefaults__ = copy(f.__defaults__), copy(f.__kwdefaults__)
        new.__qualname__, new.__dict__ = f.__qualname__, copy(f.__dict__)
        scope.update({name: copy(f.__globals__[name]) for name in names})
        return new


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_operators(value: Any) -> bool:
    module = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
    return str(module).startswith("gradrules.operators")


def _is_record(value: Any) -> bool:
    """Whether its attributes are all there is to it."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__"):
        return False
    known = kind.__module__.startswith("gradrules.operators")
    return known or hasattr(kind, "__dataclass_fields__") or is_users(kind)


def _fields(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}
