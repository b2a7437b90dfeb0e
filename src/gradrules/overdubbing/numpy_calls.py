"""Calls of NumPy's functions and array methods from overdubbed code."""

import functools
import sys
from collections.abc import Sequence
from enum import Enum
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.arrays.labelled import has_labels
from gradrules.arrays.protocols import call_function, position_of_out
from gradrules.callstack import PACKAGE, package_of
from gradrules.core.containers import map_leaves
from gradrules.core.forms import is_sparse, is_sparse_class
from gradrules.core.levels import Box, holds_tracked, is_object_array
from gradrules.core.operands import (
    as_array,
    as_operand,
    dtype_of,
    first_box,
    is_number,
    unbox_objects,
)
from gradrules.core.operation import NO_MATCH, operation, traits_of
from gradrules.core.values import Function
from gradrules.errors import name_of
from gradrules.overdubbing import subclasses
from gradrules.overdubbing.contents import check_keeper, is_involved
from gradrules.overdubbing.following import INERT, followed, meet, meet_class
from gradrules.overdubbing.promotion import (
    is_subclassed,
    twin_or_self,
    twins,
    twins_inside,
    writable,
)
from gradrules.overdubbing.syntax import in_runtime, runtime
from gradrules.overdubbing.text import check_parsed, shown, texts
from gradrules.program.doubts import doubt_array

DISPATCHER = type(np.sum)
_NUMBERS = {int, float, np.float64}
WRITERS = {np.copyto, np.put, np.putmask, np.place, np.fill_diagonal, np.put_along_axis}
# Their Python code only prepares a call of private code in C, so their rule is used instead.
_END_IN_C = {np.interp, np.convolve, np.correlate, np.einsum, np.pad}
_KEEP_THE_CLASS = {
    np.dot,
    np.inner,
    np.empty_like,
    np.linalg.inv,
    np.linalg.pinv,
    np.linalg.cholesky,
}
_PRODUCTS = {
    np.linalg.matmul,
    np.linalg.matrix_power,
    np.linalg.matrix_transpose,
    np.linalg.multi_dot,
}
# The argument whose class these give to their results, and which of several results get it.
_FACTORISING: dict[object, tuple[int, tuple[int, ...]]] = {
    **dict.fromkeys((np.linalg.eig, np.linalg.eigh), (0, (1,))),
    **{np.linalg.svd: (0, (0, 2)), np.linalg.qr: (0, (0, 1))},
    **{np.linalg.solve: (1, ()), np.linalg.lstsq: (1, (0, 1))},
}
_OPERATOR_OF = {"absolute": "__abs__", "negative": "__neg__"}
_CALL_BACK = {np.apply_along_axis, np.apply_over_axes, np.piecewise}
# For these a list is several arrays, and not one.
_TAKE_SEQUENCES = {
    np.linalg.multi_dot,
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block),
    *(np.select, np.choose, np.piecewise, np.lexsort, np.histogramdd, np.histogram2d),
}


def _as_one_array(value: object) -> Any:
    found = first_box(value) if type(value) in (list, tuple) else None
    if found is None or dtype_of(found).kind not in "fc":  # a traced shape is no array
        return value
    try:
        return as_array(value)
    except ValueError:  # it is ragged, as some options may be
        return value


def call_numpy(f: Function, /, *args: object, **kwargs: object) -> object:
    """NumPy's own dispatch would miss boxes in lists and options, and cannot fill a plain array."""
    if not twins and not kwargs and args and isinstance(args[0], Box):
        if len(args) == 1 or (_NUMBERS.issuperset(map(type, args[1:])) and f not in WRITERS):
            if type(f) is np.ufunc or operation(f).composite is not None:
                return f(*args)
    args, kwargs = twins_inside(args), twins_inside(kwargs)
    if type(f) is np.ufunc and len(args) == 1 and not kwargs and _is_tracked_matrix(args[0]):
        # To NumPy a sparse matrix is one object, whose own method it calls.
        return getattr(args[0], _OPERATOR_OF.get(f.__name__, f.__name__))()
    leaves = _leaves(args, kwargs)
    if f in _CALL_BACK:
        if first_box(leaves) is None and (body := _python_body(f)) is not None:
            return body(*args, **kwargs)
        args = tuple(map(_returning_twins, args))
        kwargs = {key: _returning_twins(value) for key, value in kwargs.items()}
    if not INERT.issuperset(map(type, leaves)):
        meet(leaves)
        if (result := _with_objects(f, args, kwargs, leaves)) is not NO_MATCH:
            return result
    return _with_arrays(f, args, kwargs)


def _is_tracked_matrix(value: object) -> bool:
    return is_sparse_class(value.__class__) and not is_sparse(value)


def _returning_twins(value: Any) -> object:
    """A callback for a rule, which would not look up the twin of its result."""
    if type(value) is list and any(map(callable, value)):
        return list(map(_returning_twins, value))
    if not callable(value):
        return value
    return lambda *args, **kwargs: twins_inside(runtime.resolve(value)(*args, **kwargs))


def _leaves(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Only through lists and tuples, since any other object may have a meaning of its own."""
    leaves, waiting, visited = [], [*kwargs.values(), *args[::-1]], set()
    while waiting:
        if type(value := waiting.pop()) not in (list, tuple):
            leaves.append(value)
        elif id(value) not in visited and not _NUMBERS.issuperset(map(type, value)):
            visited.add(id(value))
            waiting += value[::-1]
    return leaves


def _is_foreign(value: object) -> bool:
    """Whether a value is an object that NumPy would ask for its numbers, or for its own result."""
    kind = type(value)
    if kind in INERT or issubclass(kind, (type, np.generic, np.dtype, dict, str, Enum)):
        return False
    return package_of(kind) not in (PACKAGE, "pandas", "builtins") and not is_sparse(value)


def _with_objects(f: Any, args: Sequence[Any], kwargs: dict[str, Any], leaves: list[Any]) -> object:
    for leaf in leaves:
        check_keeper(leaf)
    objects = list(filter(_is_foreign, leaves))
    is_dispatcher = type(f) is DISPATCHER
    protocol = "__array_function__" if is_dispatcher else "__array_ufunc__"
    overriding = [value for value in objects if subclasses.overrides(value, protocol)]
    if overriding and not any(map(is_subclassed, objects)) and first_box(leaves) is None:
        return f(*args, **kwargs)
    objects = [
        x
        for x in objects
        if any(hasattr(type(x), n) for n in (protocol, "__array__", "__len__")) or is_involved(x)
    ]
    if not objects or not is_involved(*leaves) or traits_of(f).refused:
        return NO_MATCH
    for value in objects:
        meet_class(type(value), library=True)
    if overriding and not is_dispatcher:
        return f(*args, **kwargs)  # a box gives way to them
    kinds = tuple(dict.fromkeys(x.__class__ for x in leaves if hasattr(type(x), protocol)))
    for value in sorted(overriding, key=lambda value: -len(type(value).__mro__)):
        if (
            result := value.__array_function__(f, kinds, tuple(args), kwargs)
        ) is not NotImplemented:
            return result
    if overriding:
        raise TypeError(f"no implementation of {name_of(f)} was found for the types {kinds}")
    if is_dispatcher:
        return call_implementation(f, args, kwargs)
    args = [converted(arg) for arg in args]
    if any(map(is_subclassed, (*args, *objects))):
        return subclasses.call_ufunc(f, args, kwargs)
    return _with_arrays(f, args, kwargs)


@in_runtime
def call_implementation(f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """What a NumPy function does when no argument overrides it."""
    is_in_c = f in _END_IN_C or (
        f.__module__ in ("numpy.linalg", "numpy.fft") and f not in _PRODUCTS
    )
    if not is_in_c and (body := _python_body(f)) is not None:
        return body(*args, **kwargs)
    source = subclasses.wrapper_among(_leaves(args, {}))
    args = [converted(arg) for arg in args]
    source = subclasses.wrapper_among(_leaves(args, {})) if source is None else source
    out = kwargs.get("out")
    result = _with_arrays(f, *map_leaves(subclasses.bare, (tuple(args), kwargs)))
    if f in _FACTORISING:
        return _factors_like(f, args, result)
    keeps_class = f in _KEEP_THE_CLASS and kwargs.get("subok", True)
    if f is np.concatenate and source is not None and source.__array_priority__ > 0:
        return subclasses.viewed(result, type(source)) if out is None else out
    if source is not None and keeps_class and isinstance(result, np.ndarray):
        return subclasses.like(source, result) if out is None else out
    return result if out is None else out


def _factors_like(f: Function, args: Sequence[Any], result: Any) -> object:
    position, wrapped = _FACTORISING[f]
    if len(args) <= position or not is_subclassed(source := args[position]):
        return result
    if not isinstance(result, tuple):
        return result if f is np.linalg.svd else subclasses.like(source, result)
    parts = (subclasses.like(source, x) if i in wrapped else x for i, x in enumerate(result))
    return tuple.__new__(type(result), parts)


def _python_body(f: Function) -> Function | None:
    body = getattr(f, "_implementation", None)
    found = followed(body) if type(body) is FunctionType else None
    return found if callable(found) else None


def converted(value: Any, to_float: bool = False) -> Any:
    """An argument, with the objects in it that hold tracked values made arrays as NumPy would."""
    kind = type(value)
    if kind in (list, tuple):
        if _NUMBERS.issuperset(map(type, value)):
            return value
        return kind([subclasses.bare(converted(item, to_float)) for item in value])
    if kind is np.flatiter:
        return value if (twin := twin_or_self(value.base)) is value.base else np.ravel(twin)
    if is_subclassed(value) or not _is_foreign(value) or not is_involved(value):
        return value
    meet_class(kind, library=True)
    if hasattr(kind, "__array__"):
        return twin_or_self(value.__array__())
    if hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
        return converted(list(value), to_float)
    return value.__float__() if to_float and hasattr(kind, "__float__") else value


def construct(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`np.array` and its kind, which NumPy does not send to a box."""
    if f is np.fromiter and args:
        count = kwargs.get("count", args[2] if args[2:] else -1)
        args = (list(islice(runtime.iterable(args[0]), count if count >= 0 else None)), *args[1:])
    given, source = (args, kwargs), None
    args, kwargs = twins_inside(args), twins_inside(kwargs)
    dtype = kwargs.get("dtype", args[1] if args[1:] and f not in (np.full, np.arange) else None)
    if not INERT.issuperset(map(type, leaves := _leaves(args, {}))):
        meet(leaves)
        keeps = f is np.asanyarray or kwargs.get("subok") or f is np.require
        source = args[0] if keeps and subclasses.has_twin(args[0]) else None
        if f is np.full:
            args = (args[0], *[subclasses.bare(converted(arg)) for arg in args[1:]])
        elif dtype is None or np.dtype(dtype).kind != "O" or subclasses.has_twin(args[0]):
            first = converted(for_asarray(args[0]), to_float=dtype is not None)
            args = (subclasses.bare(first) if subclasses.has_twin(first) else first, *args[1:])
    arrays = [leaf for leaf in _leaves(args, kwargs) if not _is_foreign(leaf)]
    if (found := first_box(arrays)) is None:
        return f(*args, **kwargs)
    if not all(is_number(leaf) or type(leaf) is np.ndarray for leaf in _leaves(args[:1], {})):
        if f in (np.array, np.asarray) and not any(map(has_labels, _leaves(args[:1], {}))):
            if (dtype is None or np.dtype(dtype).kind == "O") and type(args[0]) in (list, tuple):
                return f(*given[0], **given[1])  # of mixed objects
    result = call_function(f, found, args, {k: v for k, v in kwargs.items() if k != "like"})
    if dtype is None and f in (np.full, np.array) and len(args) == 1 + (f is np.full):
        doubt_array(result, _leaves(args[-1:], {}))
    if source is None:
        return result
    return source if result is args[0] else subclasses.like(source, result)


@functools.singledispatch
def for_asarray(value: object) -> object:
    """Extension point for `rules`: the array in an object that only `np.asarray` may take apart."""
    return value


def _with_arrays(f: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    found = first_box((tuple(args), kwargs))
    if found is None:
        return f(*args, **kwargs)
    if type(f) is DISPATCHER and (op := operation(f)).composite is None and op.rules is None:
        if (body := _python_body(f)) is not None and holds_tracked((args, kwargs)):
            return body(*args, **kwargs)
    incoming = map_leaves(unbox_objects, [args, list(kwargs.values())])
    if "out" in kwargs:
        kwargs["out"] = map_leaves(lambda out: writable(out, incoming), kwargs["out"])
    is_method = type(f) is not np.ufunc and type(f) is not DISPATCHER
    first_out = f.nin if type(f) is np.ufunc else sys.maxsize if is_method else position_of_out(f)
    last_out = len(args) if type(f) is np.ufunc else first_out
    writes_first = f.__name__ == "at" if is_method else f in WRITERS
    args = tuple(
        writable(arg, incoming) if first_out <= i <= last_out or (writes_first and not i) else arg
        for i, arg in enumerate(args)
    )
    args, kwargs = twins_inside(args), twins_inside(kwargs)  # an input may be the output too
    if type(f) is DISPATCHER:
        if f not in _TAKE_SEQUENCES:
            args = tuple(map(_as_one_array, args))
            kwargs = {k: v if k == "out" else _as_one_array(v) for k, v in kwargs.items()}
        return call_function(f, found, args, kwargs)
    return f(
        *[
            as_operand(a) if type(a) in (list, np.ndarray) and first_box(a) is not None else a
            for a in args
        ],
        **kwargs,
    )


def call_array_method(array: object, name: str, /, *args: Any, **kwargs: object) -> object:
    """One of the methods of ndarray, or of NumPy's scalars."""
    if is_subclassed(array):
        if not is_involved(subclasses.bare(array), args, kwargs):
            meet((array, args))
            return getattr(np.ndarray, name)(array, *args, **kwargs)
        return subclasses.call_method(array, name, args, kwargs)
    if name in ("__float__", "__complex__") and isinstance(twin := twin_or_self(array), Box):
        return runtime.resolve(float if name == "__float__" else complex)(twin)
    args, kwargs = twins_inside(args), twins_inside(kwargs)
    if name == "astype" and args and isinstance(array, Box) and np.dtype(args[0]).kind in "SU":
        return shown(array).astype(*args, **kwargs)
    if name == "astype" and texts and type(array) is np.ndarray and array.dtype.kind == "U":
        check_parsed(" ".join(array.flat))
    if (name == "astype" or kwargs.get("dtype") is not None) and is_object_array(array):
        array = unbox_objects(array)  # NumPy would convert each element in C
    if not INERT.issuperset(map(type, _leaves(args, kwargs))):
        if name == "view" and isinstance(twin_or_self(array), Box):
            return subclasses.viewed(array, *args, **kwargs)
        if name in ("__array_function__", "__array_ufunc__") or (
            name.startswith("__") and name != "__setitem__" and any(map(is_subclassed, args))
        ):
            return subclasses.call_method(array, name, args, kwargs)
        meet((args, kwargs))
        if name == "dot":
            return call_numpy(np.dot, array, *args, **kwargs)
        args = tuple(subclasses.bare(converted(a)) if is_involved(a) else a for a in args)
    if name == "__array_wrap__" and first_box((array, args)) is not None:
        return subclasses.bare(args[0])[()] if args[2:] and args[2] else subclasses.bare(args[0])
    array = (
        writable(array, map_leaves(unbox_objects, args))
        if name in ("fill", "put", "__setitem__")
        else twin_or_self(array)
    )
    if not isinstance(array, Box) and first_box((args, kwargs)) is not None and hasattr(np, name):
        if name not in ("reshape", "transpose", "compress", "resize"):  # their arguments differ
            return call_numpy(getattr(np, name), array, *args, **kwargs)
    return getattr(array, name)(*args, **kwargs)
