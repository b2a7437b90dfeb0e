"""Writing tracked values into arrays that are not tracked.

The array stays what it is, in every variable that holds it. It gets a tracked twin, which rewritten
code uses in its place, and in place of its views. When the trace ends, the twin's contents go back.
Until then the array is a placeholder: its dtype is one that no computation accepts, so that code
which was not rewritten fails if it reads it. A raw pointer finds NaN.
"""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

import numpy as np

from gradrules.arrays.views import bind_view, write
from gradrules.core import builtin
from gradrules.core.containers import flatten, holds
from gradrules.core.forms import form_of, is_sparse
from gradrules.core.levels import Box, Trace, concrete, top_trace
from gradrules.core.operands import dtype_of
from gradrules.core.operation import operation
from gradrules.core.reachable import Reachable
from gradrules.core.snapshots import own_copy
from gradrules.core.tangents import Scatter
from gradrules.core.values import SEAL, Array, DType, Plain
from gradrules.errors import EscapeError, GradRulesError
from gradrules.tracked import TrackedArray

_SIGNS_OF_A_SEAL = re.compile(f"{SEAL}|[Vv]oid|structured|the input types|not 'tuple'|a sequence")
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


@functools.cache
def _sealed(dtype: DType) -> DType:
    """With two fields, NumPy will not cast it to a number."""
    fields = {"names": [SEAL, dtype.str], "formats": ["V1", "V1"], "offsets": [0, 0]}
    return np.dtype({**fields, "itemsize": dtype.itemsize})  # type: ignore[call-overload,no-any-return]


# Since NumPy 2.5, the setters warn.
_set_shape = getattr(np.ndarray, "_set_shape", vars(np.ndarray)["shape"].__set__)
_set_dtype = getattr(np.ndarray, "_set_dtype", vars(np.ndarray)["dtype"].__set__)


def plain_view(array: Any) -> Plain:
    """Without any code of a subclass."""
    return np.ndarray.view(array, np.ndarray)


class Twin:
    """The tracked contents of an array of a lower level, and of its views."""

    def __init__(self, owner: Any, root: Any) -> None:
        self.owner, self.root = owner, root
        root._trace.at_end.append(self._end)  # first, so that no interrupt leaves a placeholder
        twins[id(owner)] = self

    def _end(self) -> None:
        below = self.root._value
        if isinstance(below, Box) and below._trace.level > self.owner._trace.level:
            self.root = own_copy(below)  # a trace in between is still to see these values
            below._trace.at_end.append(self._end)
        else:
            twins.pop(id(self.owner), None)
            write(self.owner, ..., below)

    def of(self, array: Any) -> Any:
        """The twin of the owner, or of a view of it."""
        view = array._view
        return self.root if view is None else view.replay(self.root, lambda parent: None)


class Placeholder(Twin):
    """The twin of a plain array."""

    def __init__(self, owner: Plain, memory: Plain, root: Any) -> None:
        """`memory` has the owner's elements in the order in which they lie, as `root` has."""
        self._memory = memory
        self._known: dict[int, tuple[Plain, DType]] = {}  # the sealed views, with their dtypes
        self._views: dict[int, Any] = {}
        super().__init__(owner, root)
        self.seal(owner)

    def seal(self, array: Plain) -> None:
        view, dtype = plain_view(array), self._memory.dtype
        if view.itemsize < dtype.itemsize and not any(s % dtype.itemsize for s in view.strides):
            dtype = self._memory.real.dtype  # it may be the real or the imaginary part
        if view.dtype not in (dtype, _sealed(dtype)):
            raise EscapeError(
                f"a {view.dtype} view of a {self._memory.dtype} array was made before tracked "
                "values were written into it. Take the view afterwards."
            )
        self._known[id(array)] = array, dtype
        _set_dtype(array, _sealed(dtype))

    def _end(self) -> None:
        if self.root._trace.closed is not None and isinstance(below := self.root._value, Box):
            # An outer trace is still to see these values, and a sweep will undo the writes to them.
            self.root, self._views = own_copy(below), {}
            below._trace.at_end.append(self._end)
        elif self.root._trace.closed is not None:
            self._memory[...] = below
            for array, dtype in self._known.values():
                _set_dtype(array, dtype)
            twins.pop(id(self.owner), None)
            _blame_placeholder(sys.exception())

    def of(self, array: Plain) -> Any:
        if (found := self._views.get(id(array))) is None:
            self.seal(array)
            view, memory = plain_view(array), self._memory
            offset, is_imaginary = divmod(view.ctypes.data - memory.ctypes.data, memory.itemsize)
            if (view.shape, view.strides, offset) == (memory.shape, memory.strides, 0):
                found = self.root
            elif not view.size:
                found = np.reshape(np.ravel(self.root)[:0], view.shape)
            else:
                strides = tuple(stride // memory.itemsize for stride in view.strides)
                found = bind_view(
                    WINDOW, self.root, shape=view.shape, offset=offset, strides=strides
                )
            if view.itemsize < memory.itemsize:
                found = found.imag if is_imaginary else found.real
            self._views[id(array)] = found
        return found


def _blame_placeholder(error: BaseException | None) -> None:
    if isinstance(error, (TypeError, ValueError)) and not isinstance(error, GradRulesError):
        if _SIGNS_OF_A_SEAL.search(str(error)):
            raise EscapeError(
                "an array that was filled with tracked values was read by code that overdub does "
                "not follow: a rule, a caller of the overdubbed function, or code that has no "
                "source. Pass that code the array as an argument, or have it returned."
            ).where_raised(error) from error


def _promote(owner: Any, trace: Trace) -> None:
    if type(owner) is TrackedArray:
        Twin(owner, trace.lift(np.copy(owner)))
        return
    view = plain_view(owner)
    memory = np.atleast_1d(view) if view.flags.c_contiguous else view.ravel("K")
    if not np.may_share_memory(memory, view):
        raise EscapeError(
            "a tracked value was written into an array whose memory has gaps. Copy it first."
        )
    Placeholder(owner, memory, trace.lift(memory.copy()))
    memory[...] = np.nan if memory.dtype.kind in "fc" else 0


def placeholder_for(array: Any) -> Plain:
    """A real array whose twin is this box, for where NumPy itself must be given one."""
    owner = np.empty(array.shape, array.dtype)
    Placeholder(owner, owner.view(), array)
    return owner


_base = vars(np.ndarray)["base"].__get__


def _owner(array: Any) -> Any:
    if type(array) is TrackedArray:
        return array if array._view is None else array._view.root
    # `as_strided` puts an object of its own between a view and its base.
    while (base := _base(array)) is not None:
        if not issubclass(type(base), np.ndarray):
            if not issubclass(type(base := getattr(base, "base", None)), np.ndarray):
                break
        array = base
    return array


def twin_of(array: Any) -> Any:
    """The box that stands for an array now, or else the array, which may be of a subclass."""
    while twins and (twin := twins.get(id(_owner(array)))) is not None:
        array = twin.of(array)
    return array


def reshape_in_place(array: Plain, shape: Any) -> None:
    """`array.shape = shape`, for a placeholder."""
    reshaped = np.reshape(twin_of(array), shape)
    _set_shape(array, reshaped.shape)
    twin: Any = twins[id(_owner(array))]
    twin._views[id(array)] = reshaped


def seal_views(*roots: object) -> None:
    """Before code runs that is not followed: the views that it can reach were never seen."""
    if twins:
        for array in Reachable(*roots).arrays:
            twin_of(array)


def is_subclassed(value: object) -> bool:
    return type(value) is not np.ndarray and issubclass(type(value), np.ndarray)


def twin_or_self(value: Any) -> Any:
    """What stands for a value now: itself, unless it is an array that has a twin.

    An instance of a subclass stays, since its class and attributes matter. See `subclasses.py`.
    """
    if not twins:
        return value
    if type(value) is np.ndarray or type(value) is TrackedArray:
        return twin_of(value)
    if is_sparse(value) and type(data := twin_or_self(vars(value).get("data"))) is TrackedArray:
        return _tracked_matrix(value, data._trace)
    return value


def _tracked_matrix(matrix: object, trace: Trace) -> Any:
    form_of(type(matrix))  # loads its rules
    return track_in_place(matrix, trace)


@functools.singledispatch
def track_in_place(value: object, trace: Trace) -> Any:
    """Extension point for `rules`: make a sparse matrix a tracked one until a trace ends."""
    raise EscapeError(
        f"a tracked value was written into a {type(value).__name__}. Build a new one."
    )


def holds_twin(value: object) -> bool:
    return not is_sparse(value) and holds(value, lambda leaf: twin_or_self(leaf) is not leaf)


def twins_inside(value: object, in_objects: bool = False) -> Any:
    """`twin_or_self` for each leaf. A container in which nothing changes keeps its identity."""
    if not twins:
        return value
    try:
        leaves, structure = flatten(value, holds_twin if in_objects else lambda _: False)
    except ValueError:  # it contains itself
        return value
    seen = [twin_or_self(leaf) for leaf in leaves]
    return (
        value if all(a is b for a, b in zip(seen, leaves, strict=True)) else structure.build(seen)
    )


def writable(array: object, *incoming: object, kinds: str = "fc") -> Any:
    """What to write into, so that the boxes among `incoming` are kept, for some kinds of dtype."""
    array = twin_or_self(array)
    if type(array) is not np.ndarray and type(array) is not TrackedArray:
        if is_sparse(array) and (top := top_trace(incoming)) is not None and top.closed is None:
            return _tracked_matrix(array, top)
        return array
    top = top_trace(incoming)
    if top is None or top.closed is not None or dtype_of(array).kind not in kinds:
        return array
    if isinstance(array, Box) and array._trace.level >= top.level:
        return array
    if not array.size:  # nothing is written, but the write must be accepted
        return top.lift(np.copy(array))
    if concrete(array).flags.writeable:
        _promote(_owner(array), top)
    return twin_or_self(array)
