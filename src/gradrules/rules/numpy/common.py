"""What many rules do with their arguments and results. It declares no rule."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradrules.core.containers import map_leaves
from gradrules.core.levels import concrete, note_layout
from gradrules.core.operands import as_array, unbox_objects
from gradrules.core.operation import operation

IS_NUMPY_2_0 = np.__version__.startswith("2.0.")
UNSET: Any = getattr(np, "_NoValue", object())  # NumPy's own default, which wrappers pass on
_NOTHING = np.dtype([])


def cast(a: Any, dtype: Any) -> Any:
    """`a` itself if it has the dtype already, or if that is None."""
    return a if dtype is None or a.dtype == dtype else a.astype(dtype)


def on_values(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy's own result, through which no derivative passes."""
    return operation(function).run_whole(*map_leaves(unbox_objects, (args, kwargs)))


def given(value: Any) -> bool:
    """Whether the caller passed an optional argument."""
    return value is not UNSET and value is not None


def inexact(x: Any) -> Any:
    """An array of floats or complex numbers. Other kinds become doubles."""
    x = as_array(x)
    return x if x.dtype.kind in "fc" else x.astype(float)


def unwrapped(result: Any) -> Any:
    """A 0-d array as the scalar that most functions return in its place."""
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result


def with_leading_axes(a: Any, ndim: int) -> Any:
    """`a` with at least `ndim` axes, as `ndmin=` makes it."""
    return a if a.ndim >= ndim else np.reshape(a, (1,) * (ndim - a.ndim) + a.shape)


def flat_or_along(a: Any, axis: int | None) -> tuple[Any, int]:
    """The array and its axis, for a function that flattens it when `axis` is None."""
    a = as_array(a)
    if axis is None:
        return a if a.ndim == 1 else np.ravel(a), 0
    return a, normalize_axis_index(axis, a.ndim)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The index that applies `index` to one axis, which is not negative."""
    return (*[slice(None)] * axis, index)


def layout(a: Any) -> Any:
    """The plain array, for its strides and flags. `prepare` then holds the layout fixed."""
    note_layout()
    return np.asarray(concrete(a))


def shape_only(shape: tuple[int, ...]) -> Any:
    """An array that takes no memory, on which NumPy can check arguments and work out shapes."""
    return np.empty(shape, _NOTHING)
