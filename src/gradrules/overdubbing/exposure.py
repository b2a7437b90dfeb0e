"""Tracked values in places that code which is not rewritten reads, during a trace and after it."""

import collections
import functools
import sys
import types
from typing import Any

import numpy as np

from gradrules.containers import map_leaves
from gradrules.levels import Box, Trace, live_traces
from gradrules.overdubbing.ownership import is_users, package_of
from gradrules.overdubbing.promotion import see, twins
from gradrules.standins import first_box
from gradrules.tracked import TrackedArray

_ATOMS = (float, int, str, Box, np.ndarray, np.generic, type, types.ModuleType, types.FunctionType)


def exposed(value: Any) -> Any:
    """`see(value)`, with twins put into its lists, dicts and attributes until their trace ends."""
    if twins:
        _expose(value, set())
    return see(value)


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
            elif (twin := see(item)) is not item and not isinstance(holder, tuple):
                holder[key] = twin
                twin._trace.at_end.append(functools.partial(_put_back, holder, twin, item))
    elif is_users(kind) or kind is types.SimpleNamespace or package_of(kind) == "scipy":
        if not str(kind.__module__).startswith("scipy.sparse"):  # `see` converts these whole
            _expose(getattr(holder, "__dict__", None), visited)


def _put_back(holder: Any, twin: Any, array: Any) -> None:
    for key, item in _slots(holder):  # it may have been moved
        if item is twin:
            holder[key] = array


def assigning_globals(*names: str) -> None:
    """Have these globals of the caller left with plain values."""
    for trace in tuple(live_traces):
        trace.at_end.append(functools.partial(_release, trace, sys._getframe(1).f_globals, names))


def _release(trace: Trace, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
    def lowered(leaf: Any) -> Any:
        return leaf._value if isinstance(leaf, Box) and leaf._trace is trace else leaf

    for name in names:
        if first_box(namespace.get(name)) is not None:
            namespace[name] = map_leaves(lowered, namespace[name])
