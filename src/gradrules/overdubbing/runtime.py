"""What rewritten code calls for attributes and items, and `overdub` itself."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gradrules.arrays import views
from gradrules.arrays.labelled import has_labels
from gradrules.callstack import package_of
from gradrules.core.containers import map_leaves
from gradrules.core.forms import is_sparse
from gradrules.core.levels import concrete, live_traces, top_trace
from gradrules.core.operands import first_box, unbox_objects
from gradrules.core.reachable import MISSING
from gradrules.errors import ArgumentError
from gradrules.overdubbing import frames, reading, subclasses
from gradrules.overdubbing.calls import resolve
from gradrules.overdubbing.compiled import read_opaque
from gradrules.overdubbing.contents import is_involved, opaque
from gradrules.overdubbing.following import INERT, meet, meet_class
from gradrules.overdubbing.leftovers import storing_in, storing_on
from gradrules.overdubbing.libraries import is_followed_library
from gradrules.overdubbing.numpy_calls import converted
from gradrules.overdubbing.operators import ARRAYS, Augmented
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.overdubbing.promotion import (
    is_subclassed,
    reshape_in_place,
    twin_or_self,
    twins,
    twins_inside,
    writable,
)
from gradrules.overdubbing.python_calls import check_scalar_index
from gradrules.overdubbing.reading import readers
from gradrules.overdubbing.ruled_calls import for_rule
from gradrules.overdubbing.syntax import in_runtime, runtime
from gradrules.overdubbing.text import check_key, note_stored, texts
from gradrules.overdubbing.uses import PLAIN, iterable, used
from gradrules.program.doubts import DTYPE_READERS, doubt_about, needs_dtype
from gradrules.tracked import TrackedArray, TrackedScalar

P = ParamSpec("P")
R = TypeVar("R")

_UNTRACKED = frozenset((float, int, bool, str, np.float64))


def overdub(f: Callable[P, R], /) -> Callable[P, R]:
    """`f`, rewritten as it runs, with every Python function that it leads to.

    Then filling `np.zeros`, `math.sin(x)`, `float(x)`, `np.asarray(x, dtype=float)`, SciPy, and any
    function that has a rule, all keep the derivative.
    """
    if not callable(f):
        raise ArgumentError(f"overdub takes a function, not {f!r}.")
    return f if type(f) is Overdubbed else Overdubbed(f)


class _Subscript:
    def __getitem__(self, index: Any) -> object:
        return index


in_runtime(_Subscript(), "index")


def _key(key: Any) -> Any:
    if type(key) is tuple:
        return key if INERT.issuperset(map(type, key)) and not twins else _keys(key)
    return used(key)


def _keys(key: tuple[object, ...]) -> tuple[object, ...]:
    parts = tuple(map(used, key))
    return key if all(a is b for a, b in zip(parts, key, strict=True)) else parts


@in_runtime
def item(container: Any, key: Any) -> Any:
    if texts and issubclass(type(container), dict):
        check_key(container, key)
    if readers and (found := reading.item_of(container, key)) is not MISSING:
        return found
    kind = type(container)
    if type(key) is not int and live_traces:
        key = _key(key)
    if kind is list or kind is dict or kind is tuple or not live_traces:
        return container[key]
    if kind in ARRAYS:
        container = twin_or_self(container)
        if type(key) is not int and container.dtype.kind in "biufc":
            key = _bare_index(key)
            if top_trace((key,)) is not None:  # a plain array would ask it for its value
                return views.getitem(container, key)
        return container[key]
    if kind is TrackedScalar:
        check_scalar_index(container, map_leaves(concrete, key))
        return container if type(key) is tuple and not key else np.copy(container)[key]
    if kind is np.flatiter:
        return (
            item(twin_or_self(container.base).flat, key)
            if is_involved(container)
            else container[key]
        )
    if (is_subclassed(container) or is_followed_library(kind)) and is_involved(container, key):
        return resolve(container.__getitem__)(key)
    if id(container) in frames.holding:
        return frames.call_pandas(operator.getitem, "this index", container, key)
    return used(container)[key]


def _bare_index(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_bare_index, key)) if twins else key
    return subclasses.bare(key) if twins and is_subclassed(key) else key


@in_runtime
def set_item(container: Any, key: Any, value: Any) -> None:
    if readers:
        reading.storing(container, reading.handed(key), is_attribute=False)
        reading.handed(value if isinstance(container, np.ndarray) else None)
    kind, key = type(container), key if type(key) is int else _key(key)
    if texts and issubclass(kind, dict):
        note_stored(container, key)
    if (kind is list or kind is dict) and type(value) in _UNTRACKED:
        container[key] = value
        return
    if kind in ARRAYS and twin_or_self(container).dtype.kind == "O":
        storing_in(container)
        container[key] = twins_inside(value)
    elif kind in ARRAYS or kind is np.flatiter:
        if type(value) not in INERT:
            meet((value,))
            value = subclasses.bare(converted(twins_inside(value), to_float=True))
        value, key = unbox_objects(twin_or_self(value)), _bare_index(key)
        array = writable(container.base if kind is np.flatiter else container, value, key)
        (array.flat if kind is np.flatiter else array)[key] = twin_or_self(value)
    elif is_sparse(container):
        writable(container, first_box(for_rule(value)))[key] = value
    elif package_of(kind) == "pandas" and kind.__name__ == "Series" and frames.involves(value):
        frames.set_through(container, None, key, value)
    elif package_of(kind) == "pandas" and not has_labels(container) and frames.involves(value):
        frames.set_through(container.obj, container.name, key, value)
    elif kind is list and type(key) is slice:
        storing_in(container)
        container[key] = iterable(value)
    elif has_labels(container) and frames.involves(container, value):
        frames.call_pandas(operator.setitem, "this assignment", container, key, value)
    elif is_subclassed(container) or is_followed_library(kind):
        resolve(container.__setitem__)(key, value)
    else:
        storing_in(container)
        used(container)[key] = value


class _ItemTarget:
    __slots__ = ("container",)

    def __init__(self, container: object) -> None:
        self.container = container

    def __setitem__(self, key: object, value: object) -> None:
        set_item(self.container, key, value)


@in_runtime
def target(container: Any) -> Any:
    return _ItemTarget(container) if live_traces else container


class _Proxy:
    """Stands for a value while one attribute of it is read or set, whatever its name."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        object.__setattr__(self, "value", value)


class _OpaqueProxy(_Proxy):
    """For reading from what compiled code has made of tracked values."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> object:
        return read_opaque(object.__getattribute__(self, "value"), name)


class _DoubtedProxy(_Proxy):
    """For reading from numbers whose type depends on the path."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> object:
        value = object.__getattribute__(self, "value")
        if name in DTYPE_READERS:
            needs_dtype(value)
        return getattr(owner(value, True), name)


class _SparseProxy(_Proxy):
    """For setting an attribute of a sparse matrix, which may make it a tracked one."""

    __slots__ = ()

    def __setattr__(self, name: str, new: object) -> None:
        value = writable(object.__getattribute__(self, "value"), first_box(for_rule(new)))
        setattr(value, name, new)


class _ReportingProxy(_Proxy):
    """For an object from outside a prepared function."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> object:
        value = object.__getattribute__(self, "value")
        usual, found = owner(value, True), reading.attribute_of(value, name)
        return getattr(usual, name) if found is MISSING else found

    def __setattr__(self, name: str, new: object) -> None:
        reading.storing(value := object.__getattribute__(self, "value"), name, is_attribute=True)
        setattr(changed_owner(value, True), name, new)


@in_runtime
def owner(value: Any, is_reported: bool = False) -> Any:
    """What to take an attribute from."""
    kind = type(value)
    if readers and not is_reported:
        if reading.is_outside(value):
            return _ReportingProxy(value)
        if (kind is TrackedArray or kind is TrackedScalar) and doubt_about(value):
            return _DoubtedProxy(value)
    if readers:
        reading.touching(value)  # the attribute may be a method that writes
    if kind in PLAIN or not live_traces:
        return value
    if twins and subclasses.has_twin(value.__self__ if kind is super else value):
        return subclasses.TwinAttributes(used(value))
    if frames.is_frame(value):
        return frames.FrameAttributes(value)
    return _OpaqueProxy(value) if id(value) in opaque else used(value)


@in_runtime
def changed_owner(value: Any, is_reported: bool = False) -> Any:
    """What to set an attribute of."""
    if readers and not is_reported and reading.is_outside(value):
        return _ReportingProxy(value)
    if not live_traces:
        return value
    if type(value) is np.ndarray:
        return _ArrayProxy(value)
    if is_sparse(value := twin_or_self(value)):
        return _SparseProxy(value)
    meet_class(type(value), library=True)
    storing_on(value)
    return subclasses.TwinAttributes(value) if subclasses.has_twin(value) else used(value)


@in_runtime
def to_reshape(variable: FunctionType) -> object:
    """What to set `.shape` of, given a closure over the local variable that holds it.

    A tracked array cannot change its shape. But if nothing else refers to it, not even a view,
    giving the variable a reshaped view of it does the same.
    """
    (cell,) = variable.__closure__ or ()
    if type(variable()[0]) is TrackedArray and sys.getrefcount(cell.cell_contents) == 2:
        return _OnlyReference(cell)  # the other reference is getrefcount's own
    return changed_owner(variable()[0])


class _OnlyReference(_Proxy):
    __slots__ = ()

    def __setattr__(self, name: str, shape: Any) -> None:
        array = (cell := object.__getattribute__(self, "value")).cell_contents
        reshaped = np.reshape(array, shape)
        if array.size and not views.is_view_of(reshaped, array):
            raise AttributeError("Incompatible shape for in-place modification.")
        cell.cell_contents = reshaped


class _ArrayProxy(_Proxy):
    """For `a.real = t`, which is a write to a plain array."""

    __slots__ = ()

    def __setattr__(self, name: str, new: object) -> None:
        array, new = object.__getattribute__(self, "value"), twins_inside(new)
        if name == "shape" and twin_or_self(array) is not array:
            reshape_in_place(array, new)
        else:
            setattr(writable(array, new), name, new)


@in_runtime
class Augmenting:
    """The container on the left of an augmented assignment. `counts` if that is `+= 1`."""

    __slots__ = ("counts", "value")

    def __init__(self, value: object, counts: bool) -> None:
        object.__setattr__(self, "value", value)
        if readers:
            object.__setattr__(self, "counts", counts)

    def __getattribute__(self, name: str) -> Any:
        if readers:
            _report_update(self, name, is_attribute=True)
        return Augmented(getattr(owner(object.__getattribute__(self, "value")), name))

    def __setattr__(self, name: str, new: object) -> None:
        setattr(changed_owner(object.__getattribute__(self, "value")), name, new)

    def __getitem__(self, key: object) -> Any:
        if readers:
            _report_update(self, key, is_attribute=False)
        return Augmented(item(object.__getattribute__(self, "value"), key))

    def __setitem__(self, key: object, new: object) -> None:
        container = object.__getattribute__(self, "value")
        (set_item if live_traces else operator.setitem)(container, key, new)


def _report_update(left: Augmenting, key: object, is_attribute: bool) -> None:
    with contextlib.suppress(AttributeError):  # another thread's `prepare` has only just begun
        value, counts = (object.__getattribute__(left, name) for name in ("value", "counts"))
        reading.updating(value, key, is_attribute, counts)


def _from_capture(name: str) -> object:
    """The hooks for loops and branches join at their first use, which keeps importing quick."""
    if name.startswith("_"):
        raise AttributeError(name)
    from gradrules.overdubbing.capture import hooks  # noqa: F401

    vars(runtime).pop("__getattr__", None)  # it would slow every lookup
    return getattr(runtime, name)


in_runtime(_from_capture, "__getattr__")
