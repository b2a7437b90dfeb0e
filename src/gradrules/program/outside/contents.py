"""The kinds of values that a prepared function finds outside of itself, and what they hold."""

from __future__ import annotations

import array
import enum
import functools
import io
import os
import random
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Iterator, Mapping
from types import (
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, TypeGuard

import numpy as np

from gradrules.arrays.labelled import has_labels
from gradrules.callstack import package_of
from gradrules.core.forms import is_sparse
from gradrules.core.ownership import is_users, is_users_module
from gradrules.core.reachable import ATOMS
from gradrules.core.source_text import source_lines

FLOATS = frozenset((float, complex, np.float16, np.float32, np.float64, np.complex128))
MANY = 64  # items, from which a container counts as large
_BAGS = (set, deque, bytearray, array.array)
_COMPILED = (WrapperDescriptorType, MethodDescriptorType, GetSetDescriptorType)
_OF_EVERY_CLASS = ("__dict__", "__weakref__", "__getattr__", "__setattr__", "__delattr__")
_GENERATED = ("__init__", "__new__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__")


def is_atom(value: object) -> bool:
    """Whether nothing in a value can change."""
    kind = type(value)
    return kind in ATOMS or (issubclass(kind, (np.generic, enum.Enum)) and kind is not np.void)


def is_container(value: object) -> bool:
    """Whether its items can be read one by one."""
    kinds = list, tuple, dict, MappingProxyType, type(os.environ)
    return issubclass(type(value), kinds) and not is_sparse(value)  # the format dok is a dict


def items_of(container: Any) -> list[object] | tuple[object, ...] | dict[object, object]:
    """A shallow copy, made without the methods of a subclass."""
    if isinstance(container, dict):
        return dict(dict_class(container).items(container))
    if isinstance(container, Mapping):
        return dict(container)
    return list.copy(container) if isinstance(container, list) else tuple(tuple.__iter__(container))


def dict_class(container: object) -> Any:
    """The base that knows a dict's order. `dict` does not hear of `OrderedDict.move_to_end`."""
    return OrderedDict if isinstance(container, OrderedDict) else dict


def count(container: object) -> int:
    base: Any = next((base for base in (list, tuple, dict) if isinstance(container, base)), None)
    return 0 if base is None else int(base.__len__(container))


def is_namespace(value: object) -> bool:
    """Whether it is a class or a module of the user's, which any function may name."""
    if type(value) is ModuleType:
        return is_users_module(value.__name__)
    return issubclass(type(value), type) and is_users(value) and not issubclass(value, enum.Enum)  # type: ignore[arg-type]


def is_record(value: object) -> bool:
    """Whether only code that can be followed gives its attributes a meaning."""
    kind: Any = type(value)
    if kind in (SimpleNamespace, UserDict, UserList, ChainMap):
        return True
    return package_of(kind) in ("argparse", "configparser") or _is_in_python(kind)


@functools.lru_cache(maxsize=1024)
def _is_in_python(kind: type) -> bool:
    is_own = is_users(kind) or vars(kind).get("__module__") in ("builtins", "types", "abc")
    if not is_own or issubclass(kind, (type, int, float, str, enum.Enum, np.ndarray, set)):
        return False
    members = [item for base in kind.__mro__ if is_users(base) for item in vars(base).items()]
    return not any(type(m) in _COMPILED and name not in _OF_EVERY_CLASS for name, m in members)


@functools.lru_cache(maxsize=1024)
def unread_methods(kind: type) -> list[FunctionType]:
    """Those that Python calls by itself, and that have no source to report from."""
    found = []
    for name, member in [item for b in kind.__mro__ if is_users(b) for item in vars(b).items()]:
        method = getattr(member, "fget", member) if type(member) is property else member
        is_implicit = method is not member or (name[:2] == "__" and name not in _GENERATED)
        if is_implicit and type(method) is FunctionType:
            if not source_lines(method.__code__, method.__globals__):
                found.append(method)
    return found


def is_followed_argument(value: object) -> bool:
    """Whether another of its class may do as well, if what was read of it is alike."""
    return is_record(value) or is_generator(value) or is_sparse(value) or has_labels(value)


def is_generator(value: object) -> bool:
    """Also what one is made from: a bit generator, or a sequence of seeds."""
    kind = type(value)
    is_numpys = str(kind.__module__).startswith("numpy.random")
    return issubclass(kind, random.Random) or (is_numpys and not callable(value))


def is_iterator(value: object) -> bool:
    """A file is more often written to."""
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


def is_table(value: object) -> TypeGuard[Any]:
    return has_labels(value) and type(value).__name__ == "DataFrame"


def is_data(value: object) -> bool:
    """Whether it holds numbers that can change in place. A file that is only read cannot."""
    if type(value) is np.memmap and value.mode == "r":
        return False
    return (
        issubclass(type(value), (np.ndarray, np.void, *_BAGS))
        or is_sparse(value)
        or has_labels(value)
    )


def is_bag(value: object) -> bool:
    """A container that is only ever read as a whole."""
    return issubclass(type(value), _BAGS)


def members(value: Any) -> list[object]:
    """The objects in a bag or an object array, and those that are a dict's keys."""
    if type(value) is np.ndarray:
        value = value.flat if value.dtype.kind == "O" else ()
    elif not isinstance(value, (set, frozenset, deque, dict)) or is_sparse(value):  # DOK is a dict
        value = ()
    return [each for each in value if not is_atom(each)]
