"""Calls of a function inside a cache or `np.vectorize`, neither of which can hold a box."""

from __future__ import annotations

from types import MethodType
from typing import Any

import numpy as np

from gradrules.core.levels import concrete
from gradrules.core.operands import first_box
from gradrules.overdubbing.contents import is_involved
from gradrules.overdubbing.following import meet
from gradrules.overdubbing.numpy_calls import construct
from gradrules.overdubbing.promotion import twins_inside
from gradrules.overdubbing.ruled_calls import for_rule
from gradrules.overdubbing.syntax import runtime


def call_cached(f: Any, /, *args: object, **kwargs: object) -> object:
    if first_box(twins_inside((args, kwargs))) is not None:  # a cache must not keep them
        return runtime.resolve(f.__wrapped__)(*args, **kwargs)
    meet((f.__wrapped__, args, kwargs))
    result = f(*args, **kwargs)
    if (found := first_box(twins_inside(result))) is not None:  # from a global or an attribute
        found._trace.at_end.append(f.cache_clear)
    return result


def call_vectorized(f: Any, /, *args: Any, **kwargs: object) -> Any:
    """NumPy would convert the results to floats in C."""
    args, kwargs = tuple(map(for_rule, args)), twins_inside(kwargs)
    if f.signature or not is_involved(f.pyfunc, args, kwargs) or not all(map(np.size, args)):
        return runtime.resolve(MethodType(type(f).__call__, f))(*args, **kwargs)
    given = {**dict(enumerate(args)), **kwargs}
    keys = [key for key in given if key not in f.excluded]
    arrays = np.broadcast_arrays(*[construct(np.asarray, given[key]) for key in keys])
    function, results = runtime.resolve(f.pyfunc), []
    shape = arrays[0].shape if arrays else ()
    for index in np.ndindex(shape):
        here = given | {key: array.item(index) for key, array in zip(keys, arrays, strict=True)}
        results.append(
            function(*[here[i] for i in range(len(args))], **{k: here[k] for k in kwargs})
        )
    columns = list(zip(*results, strict=True)) if type(results[0]) is tuple else [results]
    outputs = []
    for i, column in enumerate(columns):
        dtype = f.otypes[i] if f.otypes else np.result_type(np.asarray(concrete(column[0])))
        stacked: Any = construct(np.array, list(column), dtype)
        outputs.append(np.reshape(stacked, shape))
    return tuple(outputs) if type(results[0]) is tuple else outputs[0]
