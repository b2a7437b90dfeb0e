"""The kinds of values that a prepared function finds, and how to tell whether one has changed."""

from __future__ import annotations

import array
import copy
import enum
import functools
import io
import linecache
import os
import random
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator, Mapping
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, TypeGuard

import numpy as np

from gradrules.arrays.labelled import Labelled, Labels, has_labels
from gradrules.core.containers import flatten
from gradrules.core.forms import is_sparse
from gradrules.core.ownership import is_users, is_users_module
from gradrules.core.reachable import ATOMS
from gradrules.core.snapshots import SMALL_BYTES, identical, snapshot
from gradrules.core.values import Array, Plain
from gradrules.errors import package_of

FLOATS = frozenset((float, complex, np.float16, np.float32, np.float64, np.complex128))
MANY = 64  # items, from which a container counts as large
_PLAIN = (list, tuple, dict)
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
        return dict(dict.items(container))
    if isinstance(container, Mapping):
        return dict(container)
    return list.copy(container) if isinstance(container, list) else tuple(tuple.__iter__(container))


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
            if not linecache.getlines(method.__code__.co_filename, method.__globals__):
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


def plain_data(container: Any) -> object:
    """A copy of lists, dicts and tuples with nothing else but atoms in them. None for any other."""
    parts = container.values() if type(container) is dict else container
    if ATOMS.issuperset(map(type, parts)) or all(map(is_atom, parts)):
        return copy.copy(container)
    copies = [x if is_atom(x) else plain_data(x) if type(x) in _PLAIN else None for x in parts]
    if any(new is None and old is not None for new, old in zip(copies, parts, strict=True)):
        return None
    return (
        dict(zip(container, copies, strict=True))
        if parts is not container
        else type(container)(copies)
    )


def is_large(value: Any) -> bool:
    """Whether comparing it would slow a quick replay down."""
    if type(value) is np.ndarray:
        return value.nbytes > SMALL_BYTES
    return len(value) > MANY if type(value) in (list, tuple, dict, *_BAGS) else True


def keep(value: Any) -> object:
    """A copy, for `same` to compare with."""
    if type(value) is np.ndarray:
        return snapshot(value)
    is_view = is_sparse(value) or has_labels(value) or type(value) is np.void
    return value.copy() if is_view else copy.copy(value)


def same(value: Any, kept: Any) -> bool:
    """Whether a function could not tell a value from one that it was given before."""
    kind: Any = type(value)
    if value is kept or kind is not type(kept):
        return value is kept
    if kind in FLOATS or issubclass(kind, (np.ndarray, np.generic)):
        masks = [getattr(x, "_mask", False) for x in (value, kept)]
        return identical(np.asarray(value), np.asarray(kept)) and np.array_equal(*masks)
    if has_labels(value):
        return (
            bool(value.equals(kept))
            and _same_labels(value, kept)
            and same_items(value.attrs, kept.attrs)
        )
    if is_sparse(value):
        (entries, places), (old, old_places) = _stored(value), _stored(kept)
        return same(entries, old) and all(map(same, places, old_places))
    if kind in (MethodType, BuiltinFunctionType) or _is_hashed_by_value(kind):
        return (value == kept) is True
    return False


def _is_hashed_by_value(kind: Any) -> bool:
    return kind.__hash__ is not None and kind.__hash__ is not object.__hash__


def same_items(container: Any, kept: Any) -> bool:
    """`same`, for a container that held only atoms."""
    if type(container) is not type(kept) and is_container(container):
        container = items_of(container)  # a subclass's `==` may mean anything
    try:
        return (container == kept) is True
    except ValueError:  # it holds an array now
        return False


def comparison(value: object) -> Any:
    return same_items if is_container(value) or is_bag(value) else same


def _stored(matrix: Any) -> tuple[Any, list[object]]:
    """A sparse matrix's entries, and what says where they are. Each replay may compare these."""
    if matrix.format in ("csr", "csc"):
        return matrix.data, [matrix.shape, matrix.indices, matrix.indptr]
    if matrix.format == "coo" or matrix.ndim != 2:
        matrix = matrix.tocoo()
        return matrix.data, [matrix.shape, *matrix.coords]
    (entries,), structure = flatten(matrix, opens=is_sparse)
    return entries, [structure]


def _same_labels(value: Any, kept: Any) -> bool:
    mine, theirs = Labels.of(value), Labels.of(kept)
    return mine.equals(theirs) and bool(mine.name == theirs.name)


def numbers_of(value: Any) -> Any:
    """The part of a value that can be an input of a program. None if there is none."""
    kind = type(value)
    if kind in FLOATS:
        return value
    if is_sparse(value):
        value = _stored(value)[0] if value.ndim == 2 else None
    elif has_labels(value) and value.ndim == 1 and isinstance(value.dtype, np.dtype):
        value = value.to_numpy() if value.dtype.kind == "f" else None
    is_fit = type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative
    return value if is_fit else None


def numbers_like(value: Any, kept: Any) -> Plain | None:
    """Those of a column or a sparse matrix, if all else about it is as it was."""
    if type(value) is not type(kept) or (found := numbers_of(value)) is None:
        return None
    if (value.shape, found.dtype) != (kept.shape, kept.dtype):
        return None
    if is_sparse(value):
        return found if all(map(same, _stored(value)[1], _stored(kept)[1])) else None
    return found if _same_labels(value, kept) else None


def with_numbers(value: object, numbers: Array) -> object:
    """What stands for a value while its numbers are traced."""
    if has_labels(value):
        return Labelled(numbers, Labels.of(value))
    if is_sparse(value):
        return flatten(value, opens=is_sparse)[1].build([numbers])
    return numbers
