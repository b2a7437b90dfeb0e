"""Writing tracked values into arrays that are not tracked.

The array stays what it is, in every variable that holds it. It gets a tracked twin, which rewritten
code uses in its place, and in place of its views. When the trace ends, the twin's contents go back.
Until then a plain array holds NaN, so that code which was not rewritten cannot miss the difference.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gradrules.arrays.views import bind_view, write
from gradrules.core import builtin
from gradrules.core.containers import flatten
from gradrules.core.levels import Box, Trace, concrete, top_trace
from gradrules.core.operands import dtype_of
from gradrules.core.operation import find_operation, operation
from gradrules.core.tangents import Scatter
from gradrules.core.values import Array, Plain
from gradrules.errors import EscapeError
from gradrules.overdubbing.syntax import in_runtime
from gradrules.tracked import TrackedArray

twins: dict[int, Twin] = {}  # by the id of the array that owns the memory, which the twin keeps


def window(array: Any, *, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]) -> Plain:
    """A view by its place among the elements in C order."""
    size = array.itemsize
    layout = offset * size, [stride * size for stride in strides]
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array), *layout)


WINDOW = operation(window)


@builtin.grad(WINDOW, linear=True, rearranges=True, selects=True, view=True)
def _window_rule(array: Array, **layout: Any) -> tuple[Any, ...]:
    whole = array.shape

    def pullback(g: Any) -> Any:
        steps = zip(np.indices(layout["shape"], sparse=True), layout["strides"], strict=True)
        flat = np.broadcast_to(sum((i * stride for i, stride in steps), layout["offset"]), g.shape)
        return (Scatter(np.unravel_index(flat, whole), g),)

    return bind_view(WINDOW, array, **layout), pullback


class Twin:
    def __init__(self, owner: Any, trace: Trace) -> None:
        self.owner = owner
        self._views: dict[Any, Any] = {}
        if isinstance(owner, Box):
            self.root = trace.lift(np.copy(self.owner))
        else:
            if not (owner.flags.c_contiguous or owner.ravel("K").base is not None):
                raise EscapeError(
                    "a tracked value was written into an array whose memory has gaps. Copy it "
                    "first."
                )
            # Its elements in the order of memory, in which its views are located.
            self._in_order = np.atleast_1d(owner) if owner.flags.c_contiguous else owner.ravel("K")
            self.root = trace.lift(self._in_order.copy())
            owner[...] = np.nan
        twins[id(owner)] = self
        trace.at_end.append(self._give_back)

    def _give_back(self) -> None:
        del twins[id(self.owner)]
        if isinstance(self.owner, Box):
            write(self.owner, ..., self.root._value)
        else:
            self._in_order[...] = concrete(self.root)

    def of(self, array: Any) -> Any:
        """The twin of the owner, or of a view of it."""
        if isinstance(array, Box):
            view = array._view  # type: ignore[attr-defined]
            return self.root if view is None else view.replay(self.root, lambda parent: None)
        if array is self._in_order:
            return self.root
        if array.dtype != self.owner.dtype:
            raise EscapeError(
                f"a {array.dtype} view of a {self.owner.dtype} array was made before tracked "
                "values were written into it. Take the view afterwards."
            )
        size = array.itemsize
        offset = (array.ctypes.data - self._in_order.ctypes.data) // size
        key = (array.shape, offset, tuple(stride // size for stride in array.strides))
        if key not in self._views:
            self._views[key] = bind_view(
                WINDOW, self.root, shape=key[0], offset=offset, strides=key[2]
            )
        return self._views[key]


def _owner(array: Any) -> Any:
    if type(array) is TrackedArray:
        return array if array._view is None else array._view.root
    # `as_strided` puts an object of its own between a view and its base.
    while isinstance(base := array.base, np.ndarray) or isinstance(
        base := getattr(base, "base", None), np.ndarray
    ):
        array = base
    return array


@in_runtime
def twin_or_self(value: Any) -> Any:
    """What stands for a value now: itself, unless it is an array that has a twin."""
    while twins and (type(value) is np.ndarray or type(value) is TrackedArray):
        twin = twins.get(id(_owner(value)))
        if twin is None or not value.size:
            break
        value = twin.of(value)
    if twins and str(type(value).__module__).startswith("scipy.sparse"):
        if isinstance(
            twin_or_self(getattr(value, "data", None)), Box
        ):  # its entries were written to
            find_operation(type(value))  # loads its rules
            return with_twin_inside(value)
    return value


@functools.singledispatch
def with_twin_inside(value: object) -> Any:
    """Extension point for `rules`: the tracked form of an object whose array has a twin."""
    raise EscapeError(
        f"a tracked value was written into a {type(value).__name__}. Build a new one."
    )


def twins_inside(value: object) -> Any:
    """`twin_or_self` for each leaf. A container in which nothing changes keeps its identity."""
    if not twins:
        return value
    try:
        leaves, structure = flatten(value)
    except ValueError:  # it contains itself
        return value
    seen = [twin_or_self(leaf) for leaf in leaves]
    return (
        value if all(a is b for a, b in zip(seen, leaves, strict=True)) else structure.build(seen)
    )


def writable(array: object, *incoming: object) -> Any:
    """What to write into, so that the boxes among `incoming` are kept."""
    array = twin_or_self(array)
    if type(array) is not np.ndarray and type(array) is not TrackedArray:
        return array
    top = top_trace(incoming)
    if top is None or top.closed is not None or dtype_of(array).kind not in "fc":
        return array
    if isinstance(array, Box) and array._trace.level >= top.level:
        return array
    if concrete(array).flags.writeable and array.size:
        Twin(_owner(array), top)
    return twin_or_self(array)
