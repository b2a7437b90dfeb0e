"""Tracked values in places that code which is not rewritten reads, during a trace and after it."""

import collections
import functools
import types
from typing import Any

import numpy as np

from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, Trace, live_traces, top_trace
from gradrules.core.operands import first_box
from gradrules.core.ownership import is_users
from gradrules.errors import package_of
from gradrules.overdubbing.promotion import twin_or_self, twins, twins_inside
from gradrules.overdubbing.syntax import in_runtime
from gradrules.tracked import TrackedArray

_ATOMS = (float, int, str, Box, np.ndarray, np.generic, type, types.ModuleType, types.FunctionType)


@in_runtime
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
        if not str(kind.__module__).startswith(
            "scipy.sparse"
        ):  # `twin_or_self` converts these whole
            _expose(getattr(holder, "__dict__", None), visited)


def _put_back(holder: Any, twin: Any, array: Any) -> None:
    for key, item in _slots(holder):  # it may have been moved
        if item is twin:
            holder[key] = array


@in_runtime
def assigning_globals(scope: dict[str, Any], *names: str) -> None:
    """Have these globals of the caller left with plain values."""
    for trace in tuple(live_traces):
        trace.at_end.append(functools.partial(_release, trace, scope, names))


@in_runtime
def appended_to(value: Any, scope: dict[str, Any], name: str) -> Any:
    """If this is a global list of the caller, have what is added to it left plain."""
    if type(value) is list and id(scope.get(name)) == id(value):
        for trace in tuple(live_traces):
            trace.at_end.append(functools.partial(_release, trace, value, (len(value),)))
    return value


def _release(trace: Trace, holder: Any, keys: tuple[Any, ...]) -> None:
    def lowered(leaf: Any) -> Any:
        return leaf._value if isinstance(leaf, Box) and leaf._trace is trace else leaf

    for key in keys:
        present = key in holder if isinstance(holder, dict) else key < len(holder)
        if present and first_box(holder[key]) is not None:
            holder[key] = map_leaves(lowered, holder[key])
