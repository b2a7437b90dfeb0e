"""Showing twins to Python code that is not rewritten, in the containers and objects it is given."""

import collections
import functools
import types
from typing import Any

import numpy as np

from gradrules.callstack import package_of
from gradrules.core.containers import flatten
from gradrules.core.forms import is_sparse_class
from gradrules.core.levels import Box, top_trace
from gradrules.core.ownership import is_users
from gradrules.overdubbing.promotion import twin_or_self, twins, twins_inside
from gradrules.tracked import TrackedArray

_ATOMS = (float, int, str, Box, np.ndarray, np.generic, type, types.ModuleType, types.FunctionType)


def exposed(value: Any) -> Any:
    """`twin_or_self(value)`, with twins put inside it until their trace ends."""
    if twins:
        _expose(value, set())
    return twin_or_self(value)


def _slots(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _expose(holder: Any, visited: set[int]) -> None:
    if id(holder) in visited or isinstance(holder, _ATOMS):
        return
    visited.add(id(holder))
    kind = type(holder)
    if is_sparse_class(holder.__class__):  # `twin_or_self` converts these whole
        return
    if isinstance(holder, (list, tuple, dict, collections.deque)):
        for key, item in _slots(holder):
            if type(item) is not np.ndarray and type(item) is not TrackedArray:
                _expose(item, visited)
            if isinstance(holder, tuple) or not isinstance(item, (np.ndarray, Box, tuple)):
                continue
            if (twin := twins_inside(item)) is not item and (trace := top_trace(flatten(twin)[0])):
                holder[key] = twin
                trace.at_end.append(functools.partial(_put_back, holder, twin, item))
    elif is_users(kind) or kind is types.SimpleNamespace or package_of(kind) == "scipy":
        _expose(getattr(holder, "__dict__", None), visited)


def _put_back(holder: Any, twin: Any, array: Any) -> None:
    for key, item in _slots(holder):  # it may have been moved
        if item is twin:
            holder[key] = array
