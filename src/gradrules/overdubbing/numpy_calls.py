"""Calls of NumPy's functions and array methods from overdubbed code."""

import sys
from typing import Any

import numpy as np

from gradrules.arrays.protocols import call_function, position_of_out
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box
from gradrules.core.operands import as_array, as_operand, dtype_of, first_box, unbox_objects
from gradrules.core.values import Function
from gradrules.overdubbing.promotion import twin_or_self, twins, twins_inside, writable

DISPATCHER = type(np.sum)
_NUMBERS = {int, float, np.float64}
_WRITERS = {np.copyto, np.put, np.putmask, np.place, np.fill_diagonal, np.put_along_axis}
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
        if len(args) == 1 or (_NUMBERS.issuperset(map(type, args[1:])) and f not in _WRITERS):
            return f(*args)
    args, kwargs = twins_inside(args), twins_inside(kwargs)
    found = first_box((args, kwargs))
    if found is None:
        return f(*args, **kwargs)
    incoming = map_leaves(unbox_objects, [args, list(kwargs.values())])
    if "out" in kwargs:
        kwargs["out"] = map_leaves(lambda out: writable(out, incoming), kwargs["out"])
    is_method = type(f) is not np.ufunc and type(f) is not DISPATCHER
    first_out = f.nin if type(f) is np.ufunc else sys.maxsize if is_method else position_of_out(f)
    last_out = len(args) if type(f) is np.ufunc else first_out
    writes_first = f.__name__ == "at" if is_method else f in _WRITERS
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
    args, kwargs = twins_inside(args), twins_inside(kwargs)
    array = (
        writable(array, map_leaves(unbox_objects, args))
        if name in ("fill", "put", "__setitem__")
        else twin_or_self(array)
    )
    if not isinstance(array, Box) and first_box((args, kwargs)) is not None and hasattr(np, name):
        if name not in ("reshape", "transpose", "compress", "resize"):  # their arguments differ
            return call_numpy(getattr(np, name), array, *args, **kwargs)
    return getattr(array, name)(*args, **kwargs)
