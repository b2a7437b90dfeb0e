"""Whether a call has anything to do with tracked values, wherever its arguments keep them."""

import functools
import gc
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradrules.callstack import package_of
from gradrules.core.levels import Box
from gradrules.core.ownership import has_users_code
from gradrules.core.reachable import instance_dict, load, slots_of
from gradrules.errors import EscapeError
from gradrules.overdubbing.following import CONTAINERS, INERT, items_of
from gradrules.overdubbing.promotion import twin_of, twins
from gradrules.tracked import TrackedArray, TrackedScalar

_EMPTY = INERT - {np.ndarray, TrackedArray, TrackedScalar}
# Objects that compiled code made from the values of boxes: by id, each with those boxes.
opaque: dict[int, tuple[object, list[Any]]] = {}


def boxes_in(*values: object, first: bool = False) -> list[Any]:
    """The boxes in containers and attributes, and behind placeholders and opaque objects.

    With `first`, at most one; and a user's function counts, since its closure may hold some.
    """
    found: list[Any] = []
    waiting: list[Any] = list(values)
    visited: dict[int, object] = {}
    while waiting and not (first and found):
        kind = type(value := waiting.pop())
        if kind in _EMPTY or id(value) in visited or issubclass(kind, (type, ModuleType)):
            continue
        visited[id(value)] = value
        parts: list[Any] = []
        if issubclass(kind, (np.ndarray, TrackedArray)):
            value = twin_of(value)
        if issubclass(type(value), Box):
            found += [value] if value._trace.closed is None or not first else []
        elif kind is np.ndarray:
            parts = value.ravel().tolist() if value.dtype.kind == "O" else []
        elif kind is FunctionType:
            if first and has_users_code(value):
                return [value]
            parts = [load(cell, "") for cell in value.__closure__ or ()] if first else []
        elif kind is MethodType:
            parts = [value.__self__, value.__func__]
        elif kind is np.flatiter:
            parts = [value.base]
        else:
            parts = items_of(value) if issubclass(kind, CONTAINERS) else []
            parts += _attributes(value) + (opaque[id(value)][1] if id(value) in opaque else [])
        if not _EMPTY.issuperset(map(type, parts)):
            waiting += parts
    return found


def _attributes(value: object) -> list[object]:
    if type(value) in CONTAINERS:
        return []
    slots = [load(value, name) for name in slots_of(value)]
    return [*(instance_dict(value) or {}).values(), *slots]


def is_involved(*values: object) -> bool:
    return bool(boxes_in(*values, first=True))


def check_keeper(value: Any) -> None:
    """Refuse an object that reads a filled array through a pointer or a view of its own."""
    kind: Any = type(value)
    if not twins or not _keeps_unseen(kind):
        return
    if kind is memoryview or kind is np.nditer:
        kept = [value.obj] if kind is memoryview else value.operands
    elif package_of(kind) == "pandas":
        kept = [block.values for block in getattr(getattr(value, "_mgr", None), "blocks", ())]
    else:
        kept = gc.get_referents(value)
    if any(type(array) is np.ndarray and twin_of(array) is not array for array in kept):
        raise EscapeError(
            f"this {kind.__name__} shares its memory with an array that has since been filled with "
            "tracked values. Make it after the array is filled."
        )


@functools.lru_cache(maxsize=1024)
def _keeps_unseen(kind: Any) -> bool:
    if kind in (memoryview, np.nditer) or issubclass(kind, np.ndarray):
        return not issubclass(kind, np.ndarray)
    if package_of(kind) == "pandas":
        return kind.__name__ in ("Series", "DataFrame")
    return any(
        "__pyx_vtable__" in vars(base) or "__reduce_cython__" in vars(base) for base in kind.__mro__
    )
