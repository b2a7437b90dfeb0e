"""NumPy's constructors when given `like=`. What they make can be filled with tracked values."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.builtin import F, unsupported
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, decide, holds_tracked, top_trace
from gradrules.core.operands import as_array, as_operand, dtype_of
from gradrules.rules.numpy.common import layout, with_leading_axes
from gradrules.rules.numpy.creation import filled, lifted


def _constructor(function: Any, differentiable: bool = True) -> Callable[[F], F]:
    def decorate(definition: F) -> F:
        builtin.composite(function, needs_like=True, constant=not differentiable)(definition)
        # NumPy keeps a private dispatcher for a constructor in Python. No call ever names it.
        dispatcher = getattr(function, "__globals__", {}).get(f"_{function.__name__}_with_like")
        builtin.composite(dispatcher, needs_like=True, constant=True)(definition)
        return definition

    return decorate


def _constant(function: Any, make: Any = None) -> None:
    @_constructor(function, differentiable=False)
    def form(*args: Any, like: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(decide, (args, kwargs))
        array = (make or function)(*args, **kwargs)
        # A buffer's owner would not see a tracked write as one, so its array stays plain.
        return array if function is np.frombuffer else lifted(array, like)


_constant(np.empty, np.zeros)
for _function in (np.zeros, np.ones, np.eye, np.identity, np.tri):
    _constant(_function)
for _reader in (np.frombuffer, np.fromfile, np.fromstring, np.loadtxt, np.genfromtxt):
    _constant(_reader)


@_constructor(np.full)
def _full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any,
) -> Any:
    dtype = dtype_of(as_array(fill_value)) if dtype is None else dtype
    array = np.zeros(map_leaves(decide, shape), dtype, order, device=device)
    return filled(array, fill_value, like)


@_constructor(np.array)
def _array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any,
) -> Any:
    a = as_operand(object)
    if isinstance(copy, Enum):  # np._CopyMode
        copy = {"ALWAYS": True, "NEVER": False}.get(copy.name)
    if top_trace((a,)) is None:
        array = np.array(object, dtype, copy=copy, order=order, subok=subok, ndmin=ndmin)
        # Memory that is shared with a plain array must not receive tracked values.
        return array if np.may_share_memory(array, a) else lifted(array, like)
    if dtype is not None and np.dtype(dtype).kind not in "biufc":
        return np.array(object, dtype, copy=copy, order=order, ndmin=ndmin)
    fits = a is object and isinstance(a, np.ndarray) and (dtype is None or dtype == a.dtype)
    order = (order or "K").upper()
    if fits and order in "CF":
        fits = layout(a).flags[order]
    if copy is False and not fits:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if copy or not fits:
        a = np.copy(a if dtype is None else a.astype(dtype, copy=False), order=order)
        if not isinstance(a, Box) or a._trace.level < like._trace.level:
            a = filled(np.zeros_like(concrete(a)), a, like)
    return with_leading_axes(a, ndmin)


def _as_an_array(function: Any) -> None:
    @_constructor(function)
    def form(
        a: Any,
        dtype: Any = None,
        order: Any = None,
        *,
        device: Any = None,
        copy: Any = None,
        like: Any,
    ) -> Any:
        np.empty(0, device=device)
        return _array(a, dtype, copy=copy, order=order, subok=function is np.asanyarray, like=like)


_as_an_array(np.asarray)
_as_an_array(np.asanyarray)


@_constructor(np.ascontiguousarray)
def _ascontiguousarray(a: Any, dtype: Any = None, *, like: Any) -> Any:
    return _array(a, dtype, copy=None, order="C", ndmin=1, like=like)


@_constructor(np.asfortranarray)
def _asfortranarray(a: Any, dtype: Any = None, *, like: Any) -> Any:
    return _array(a, dtype, copy=None, order="F", ndmin=1, like=like)


@_constructor(np.require)
def _require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any) -> Any:
    np.require(0, None, requirements)
    letters = {name[0].upper() for name in requirements or ()}
    order = "F" if "F" in letters else "C" if "C" in letters else "A"
    result = _array(a, dtype, copy=None, order=order, like=like)
    if all(layout(result).flags[letter] for letter in letters & {"A", "W", "O"}):
        return result
    return _array(result, order=order, like=like)


@_constructor(np.fromiter)
def _fromiter(iter: Any, dtype: Any, count: int = -1, *, like: Any) -> Any:
    items = list(iter) if count < 0 else [x for _, x in zip(range(count), iter, strict=False)]
    checked = np.fromiter(map_leaves(concrete, items), dtype, count)
    return _array(items or checked, checked.dtype, like=like)


@_constructor(np.fromfunction)
def _fromfunction(
    function: Any, shape: Any, *, dtype: Any = float, like: Any, **kwargs: Any
) -> Any:
    result = function(*np.indices(map_leaves(decide, shape), dtype), **kwargs)
    return _array(result, like=like) if type(result) is np.ndarray else result


@_constructor(np.arange)
def _arange(*args: Any, like: Any, **kwargs: Any) -> Any:
    if not holds_tracked((args, kwargs)):
        args, kwargs = map_leaves(decide, (args, kwargs))
        return lifted(np.arange(*args, **kwargs), like)
    given = dict(zip(("start", "stop", "step", "dtype"), args, strict=False)) | kwargs
    if given.get("stop") is None:
        given["start"], given["stop"] = 0, given["start"]
    start, stop, step = given.get("start", 0), given["stop"], given.get("step")
    step = 1 if step is None else step
    plain_args, plain_kwargs = map_leaves(concrete, (args, kwargs))
    dtype = np.arange(*plain_args, **plain_kwargs).dtype
    if dtype.kind != "f":
        raise unsupported(np.arange, f"tracked bounds and dtype={dtype}")
    count = max(int(np.ceil((stop - start) / step)), 0)
    return _array(start + np.arange(count) * ((start + step) - start), dtype, like=like)
