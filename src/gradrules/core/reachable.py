"""The one walk of what a function can reach: its closure, its globals, and what those hold.

It has no limit of depth or size, and runs none of the user's code. It goes into containers, and
into the attributes and methods that some code on the way mentions. Library code is not read, so
every attribute of an object of NumPy's or SciPy's counts.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import repeat
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Literal, NamedTuple

import numpy as np
import wrapt

from gradrules.callstack import PACKAGE, package_of
from gradrules.core.forms import form_of
from gradrules.core.levels import Box
from gradrules.core.mentions import mentions
from gradrules.core.ownership import has_users_code, is_users, is_users_module
from gradrules.core.transformed import HoldsUsersValues
from gradrules.core.values import Plain

MISSING = object()
ATOMS = {float, int, complex, str, bytes, bool, type(None), np.float64, np.ufunc, type(np.sum)}
_CONTAINERS = (tuple, list, dict, set, frozenset, deque)
MUTABLE = (list, dict, set, deque)
_BUFFERS = (array.array, bytearray, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
# The parts of these are fixed when they are made.
_FIXED_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    wrapt.CallableObjectProxy: ("__wrapped__",),
    memoryview: ("obj",),
}
_MANY = 16
_WRITEABLE = 0x400  # reading `flags.writeable` warns, for a result of np.broadcast_arrays
_HOLDING_DATA = {"__wrapped__", "__pydantic_extra__", "__pydantic_private__"}
_NEVER_CALLED = {"__repr__", "__str__", "__del__", "__annotate_func__"}

# (holder, place, key, value). The place is a cell, a dict of globals or attributes, or an object
# with slots; `load(place, key)` gives the value. It is None for an item or a fixed part.
Reference = tuple[Any, Any, Any, Any]
Mutable = list[Any] | dict[Any, Any] | set[Any] | deque[Any] | Plain  # of objects


class Reachable:
    """All that some roots lead to.

    With `watching`, not the lists that are only appended to; and the arrays of a long container
    are in `collections` alone. The attributes that `readers` mention count too.
    """

    def __init__(
        self,
        *roots: object,
        known: Iterable[object] = (),
        watching: bool = False,
        readers: Sequence[FunctionType] = (),
    ) -> None:
        self.references: list[Reference] = []
        self.arrays: list[Plain] = []
        self.collections: list[list[Plain]] = []
        self.containers: list[Mutable] = []
        self.buffers: list[Any] = []  # other memory that foreign code may fill
        self.functions: list[FunctionType] = []  # those whose code was read
        self.unread: list[dict[str, Any]] = []  # the attributes of SciPy's objects
        self._watching, self.readers = watching, readers
        self._seen = set(map(id, known))
        self._waiting = list(roots)
        self._root = roots[0]
        self.objects: list[object] = []  # those whose attributes were read
        self._visit_waiting()
        if self.objects:
            self._visit_objects()

    def _visit_waiting(self) -> None:
        waiting, seen = self._waiting, self._seen
        while waiting:
            value: Any = waiting.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            kind: Any = type(value)
            if kind is FunctionType:
                self._visit_function(value)
            elif issubclass(kind, np.ndarray):
                self.arrays.append(value)
                if value.base is not None and not value.flags.num & _WRITEABLE:
                    waiting.append(value.base)
                elif self._watching and value.dtype.kind == "O" and value.flags.writeable:
                    self.containers.append(value)
            elif not issubclass(kind, Box):
                self._visit_other(value)

    def _add(self, holder: object, place: object, key: object, value: object) -> None:
        self.references.append((holder, place, key, value))
        if type(value) not in ATOMS:
            self._waiting.append(value)

    def _visit_function(self, f: FunctionType) -> None:
        code = f.__code__
        names = mentions(code)
        wanted = names.used if self._watching else names.loaded
        if f.__closure__ is not None:
            for name, cell in zip(code.co_freevars, f.__closure__, strict=True):
                if name in wanted and (value := load(cell, name)) is not MISSING:
                    self._add(f, cell, name, value)
        if f.__defaults__ or f.__kwdefaults__:
            self._add(f, f, "__defaults__", f.__defaults__)
            self._add(f, f, "__kwdefaults__", f.__kwdefaults__)
        if f.__dict__:
            self.objects.append(f)
        self.functions.append(f)
        if f is self._root or has_users_code(f):
            scope = f.__globals__
            for name in names.globals:
                # A built-in name is not there, and nothing changes NumPy: one test skips both.
                if (value := scope.get(name, np)) is not np and name in wanted:
                    self._add(f, scope, name, value)
            if names.imports:
                self._waiting += map(sys.modules.get, names.imports)

    def _visit_other(self, value: Any) -> None:
        kind: Any = type(value)
        if kind is BuiltinFunctionType:
            if not isinstance(value.__self__, ModuleType):  # as `work.dot`
                self._waiting.append(value.__self__)
            return
        if kind is ModuleType and not is_users_module(value.__name__):
            return
        if issubclass(kind, _CONTAINERS):
            self._visit_items(value)
            if issubclass(kind, MUTABLE):
                self.containers.append(value)
        elif issubclass(kind, _BUFFERS):
            self.buffers.append(value)
        elif self._watching and package_of(kind) in ("pandas", "torch"):
            self._waiting += _arrays_inside(value)
        for name in _storage(kind).fixed_parts:
            self._add(value, None, name, getattr(value, name))
        if _storage(kind).attributes != "none" and kind not in _CONTAINERS:
            self.objects.append(value)
            if package_of(kind) == "scipy" and (attributes := instance_dict(value)):
                self.unread.append(attributes)

    def _visit_items(self, container: Any) -> None:
        items = _items_of(container)
        kinds = set(map(type, items)) - ATOMS
        if self._watching and kinds == {np.ndarray} and len(items) > _MANY:
            arrays = [item for item in items if type(item) is np.ndarray]
            self.collections.append(arrays)
        elif kinds:
            is_dict = issubclass(type(container), dict)
            keys = list(dict.keys(container)) if is_dict else range(len(items))
            found = zip(repeat(container), repeat(None), keys, items, strict=False)
            self.references += [each for each in found if type(each[3]) not in ATOMS]
            self._waiting += [item for item in items if type(item) not in ATOMS]

    def _visit_objects(self) -> None:
        wanted: set[str] = set()
        followed: set[tuple[int, str]] = set()
        reflects, read, done = False, 0, 0
        while read < len(self.functions) or done < len(self.objects):
            before = len(wanted), reflects
            for f in (*self.functions[read:], *(() if done else self.readers)):
                names = mentions(f.__code__)
                wanted |= names.used if self._watching else names.loaded
                reflects |= names.reflects and has_users_code(f)
            if (len(wanted), reflects) != before:
                done = 0  # a method mentions more attributes, of any object met so far
            for owner in self.objects[done:]:
                self._follow_attributes(owner, wanted, reflects, followed)
            read, done = len(self.functions), len(self.objects)
            self._visit_waiting()

    def _follow_attributes(
        self, owner: object, wanted: set[str], reflects: bool, followed: set[tuple[int, str]]
    ) -> None:
        kind: Any = type(owner)
        is_whole = _storage(kind).attributes == "all" or (reflects and kind is not ModuleType)
        for place, stored in _places(owner):
            is_class = issubclass(type(place), type)
            for name in stored:
                if name[:2] == "__" == name[-2:]:  # called without being mentioned
                    is_wanted = name in _HOLDING_DATA or (
                        is_class and _is_called(owner, place, name)
                    )
                else:
                    is_wanted = is_whole or f".{name}" in wanted
                if is_wanted and (id(place), name) not in followed:
                    followed.add((id(place), name))
                    if (value := load(place, name)) is not MISSING:
                        self._add(place if is_class else owner, place, name, value)

    def holders(self, values: Iterable[object]) -> dict[int, object]:
        """These values and whatever leads to them, by id. A class counts as its own root."""
        parents: dict[int, list[object]] = {}
        for holder, _, _, value in self.references:
            parents.setdefault(id(value), []).append(holder)
        found: dict[int, object] = {}
        waiting = list(values)
        while waiting:
            if id(value := waiting.pop()) not in found:
                found[id(value)] = value
                waiting += parents.get(id(value), ())
        return found


def _items_of(container: Any) -> list[Any]:
    """Read through the built-in class, and in one step, since another thread may be adding some."""
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    return list(dict.values(container) if base is dict else base.__iter__(container))


def stores(value: object, test: Callable[[Any], bool]) -> bool:
    """Whether a value, or any of its items and attributes at any depth, passes a test.

    Unlike `containers.holds`, it opens any class. Unlike `Reachable`, it reads no code.
    """
    waiting, seen = [value], {}
    while waiting:
        kind: type = type(value := waiting.pop())
        if kind in ATOMS or id(value) in seen or issubclass(kind, (type, ModuleType)):
            continue
        if test(value):
            return True
        seen[id(value)] = value
        if package_of(kind) != PACKAGE:
            waiting += _items_of(value) if issubclass(kind, _CONTAINERS) else ()
            waiting += attributes_of(value).values()
        elif (form := form_of(kind)) is not None:  # our other objects may lead to whole tapes
            waiting += form.contents(value)
    return False


def _arrays_inside(value: Any) -> list[object]:
    """The memory of a Series, a DataFrame or a tensor."""
    with contextlib.suppress(AttributeError, TypeError, RuntimeError):
        if package_of(type(value)) == "torch":
            return [value.detach().numpy()]
        return [block.values for block in value._mgr.blocks if block.values.dtype.kind in "biufc"]
    return []


class _Storage(NamedTuple):
    """Where the instances of a class keep things."""

    fixed_parts: tuple[str, ...]
    attributes: Literal["none", "mentioned", "all"]
    slots: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _storage(kind: type) -> _Storage:
    bases: tuple[type, ...] = kind.__mro__
    fixed = next((parts for base, parts in _FIXED_PARTS.items() if base in bases), ())
    slots = frozenset(
        name
        for base in bases
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    )
    if package_of(kind) == PACKAGE:
        is_open = HoldsUsersValues in bases or hasattr(kind, "__dataclass_fields__")
        return _Storage(fixed, "all" if is_open else "none", slots)
    if fixed or kind in ATOMS:
        return _Storage(fixed, "none", slots)
    is_unread = any(package_of(base) in ("numpy", "scipy", "functools") for base in bases)
    is_unread = is_unread or issubclass(kind, (UserDict, UserList, ChainMap))
    return _Storage(fixed, "all" if is_unread else "mentioned", slots)


def _places(owner: object) -> list[tuple[Any, Collection[str]]]:
    """Where an attribute of an object may be stored, each with the names that are there."""
    kind: Any = type(owner)
    is_class = issubclass(kind, type)
    bases: tuple[type, ...] = owner.__mro__ if is_class else kind.__mro__  # type: ignore[attr-defined]
    places: list[tuple[Any, Collection[str]]] = [(b, list(vars(b))) for b in bases if _is_read(b)]
    if not is_class and (attributes := instance_dict(owner)) is not None:
        places.append((attributes, [name for name in list(attributes) if type(name) is str]))
    if slots := _storage(kind).slots:
        places.append((owner, slots))
    return places


def _is_read(cls: type) -> bool:
    """A class that `exec` made says that it is built in, but unlike those it has a `__module__`."""
    return is_users(cls) or vars(cls).get("__module__") == "builtins"


def _is_called(owner: object, base: type, special: str) -> bool:
    """Whether using an object, or calling a class, may run this special method of a base."""
    if special in ("__init__", "__post_init__") and not issubclass(type(owner), type):
        return False
    return special not in _NEVER_CALLED and type(vars(base).get(special)) is FunctionType


def instance_dict(owner: object) -> dict[str, Any] | None:
    try:
        base: Any = threading.local if issubclass(type(owner), threading.local) else object
        attributes = base.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    return attributes if type(attributes) is dict else None


def slots_of(owner: object) -> frozenset[str]:
    kind: Any = type(owner)
    return _storage(kind).slots


def attributes_of(value: object) -> dict[str, object]:
    """Those that an object holds itself."""
    slots = {name: found for name in slots_of(value) if (found := load(value, name)) is not MISSING}
    return slots | (instance_dict(value) or {})


def load(place: Any, key: str) -> object:
    """What a variable holds now, or MISSING."""
    kind = type(place)
    try:
        if kind is CellType:
            return place.cell_contents
        if kind is dict:
            return place[key]
        return vars(place)[key] if issubclass(kind, type) else object.__getattribute__(place, key)
    except (ValueError, KeyError, AttributeError):
        return MISSING


def store(place: Any, key: str, value: object) -> None:
    kind = type(place)
    if kind is CellType:
        place.cell_contents = value
    elif kind is dict:
        place[key] = value
    else:
        (type if issubclass(kind, type) else object).__setattr__(place, key, value)
