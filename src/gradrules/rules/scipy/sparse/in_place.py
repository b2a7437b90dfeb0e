"""Writing tracked values into one of SciPy's own sparse matrices.

The object changes its class, and so is a tracked matrix in every variable that holds it. When the
trace ends it gets its own class back, with the final values.
"""

from __future__ import annotations

import abc
import functools
from typing import Any

from gradrules.core.levels import Box, Trace
from gradrules.core.snapshots import own_copy
from gradrules.overdubbing.promotion import track_in_place, twin_or_self
from gradrules.program.outside import tracing
from gradrules.rules.scipy.sparse.entries import FORMATS, class_of, refusal
from gradrules.rules.scipy.sparse.matrix import TrackedSparse

_set_class = vars(object)["__class__"].__set__


class _Abstract(abc.ABC):  # noqa: B024
    pass


class _TrackedAbstract(_Abstract, TrackedSparse):
    pass


class _TrackedDict(TrackedSparse, dict[Any, Any]):
    def __getattribute__(self, name: str) -> Any:
        if name in ("keys", "values", "items", "get", "pop", "update", "setdefault", "clear"):
            raise refusal(f".{name} of a tracked matrix")
        return super().__getattribute__(name)

    def __len__(self) -> int:
        raise refusal("len of a tracked matrix")

    def __contains__(self, key: object) -> bool:
        raise refusal("`in` with a tracked matrix")


# An object can only take a class that adds its attributes to the same base as its own class does.
TRACKED_CLASSES = {object: TrackedSparse, abc.ABC: _TrackedAbstract, dict: _TrackedDict}


def _tracked_class(kind: Any) -> type:
    base = kind
    while base.__dictoffset__:
        base = base.__base__
    if base not in TRACKED_CLASSES:
        raise refusal(f"writing into a plain {kind.__name__}")
    return TRACKED_CLASSES[base]


def _assume(matrix: Any, kind: type, attributes: dict[str, Any]) -> None:
    _set_class(matrix, kind)
    vars(matrix).clear()
    vars(matrix).update(attributes)


def _track(matrix: Any, trace: Trace) -> Any:
    if matrix.ndim != 2:
        raise refusal("writing into a sparse array that is not two-dimensional")
    if (outside := tracing.current()) is not None and id(matrix) in outside.known:
        outside.obstruct(f"it writes into {outside.known[id(matrix)].name}, a sparse matrix")
    tracked, kind = TrackedSparse._of(matrix), _tracked_class(type(matrix))
    before = type(matrix), dict(vars(matrix)), tracked
    trace.at_end.append(functools.partial(_end, matrix, trace, *before))
    _assume(matrix, kind, vars(tracked))
    return matrix


def _end(matrix: Any, trace: Trace, kind: type, attributes: dict[str, Any], first: Any) -> None:
    if type(matrix) is kind:
        return
    shares_data = matrix._data is first._data and matrix._data is attributes.get("data")
    if shares_data and matrix._zeros is first._zeros:  # its twin brings the values
        _assume(matrix, kind, attributes)
        return
    matrix._data = own_copy(trace.open(twin_or_self(matrix._data)))
    if isinstance(matrix._data, Box):  # an outer trace is still to see these values
        outer = matrix._data._trace
        outer.at_end.append(functools.partial(_end, matrix, outer, kind, attributes, first))
    else:
        _assume(matrix, kind, vars(matrix._as_scipys()))


for _format in FORMATS:
    for _is_array in (True, False):
        track_in_place.register(class_of(_format, _is_array), _track)
