"""Copies, casts, and new arrays that tracked values can be written into."""

from typing import Any

import numpy as np

from gradrules.arrays.loans import PRIVATE_COPY
from gradrules.arrays.views import assign
from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, decide, is_tracked
from gradrules.core.operands import as_array, as_operand, is_inexact, is_number
from gradrules.core.operation import operation
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.passes.simplifying import first_argument
from gradrules.rules.numpy.common import IS_NUMPY_2_0
from gradrules.traces.batch import Batch
from gradrules.traces.deciders import compares_for_its_caller
from gradrules.traces.dependence import Dependence


def _copy_members(batch: Batch, a: Box, order: object) -> object:
    if order != "F":
        return batch.member(np.copy(a._node, "C" if order == "C" else "K"), is_array=True)
    stack = np.copy(np.moveaxis(a._node, 0, -1), "F")
    return batch.member(np.moveaxis(stack, -1, 0), is_array=True)


@builtin.grad(
    np.copy,
    PRIVATE_COPY,
    linear=True,
    rearranges=True,
    batch=_copy_members,
    sparsity=Dependence.moved,
    simplify=first_argument,
    lower=Lowering.convert,
)
def _copy(a: Any, *, order: Any = "K") -> Any:
    return np.copy(a, order=order), lambda g: (g,)


@builtin.composite(np.copy)
def _copy_form(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return operation(np.copy).bind(as_array(a), order=order)


def astype(x: Any, dtype: Any) -> Any:
    """For NumPy 2.0, whose own refuses scalars."""
    return x.astype(dtype)


_ASTYPE = operation(astype if IS_NUMPY_2_0 else np.astype)


@builtin.grad(
    _ASTYPE,
    linear=True,
    rearranges=True,
    batch=lambda batch, x, dtype: x._node.astype(dtype),
    sparsity=Dependence.elementwise,
    simplify=first_argument,
    lower=Lowering.convert,
)
def _astype(x: Any, dtype: Any) -> Any:
    return x.astype(dtype), lambda g: (g, None)


@builtin.composite(np.astype)
@compares_for_its_caller
def _astype_form(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    dtype = np.empty(0, dtype, device=device).dtype if device else np.dtype(dtype)
    if not copy and dtype == x.dtype:
        return x
    if dtype.kind not in "biufc":
        return np.array(x, dtype)
    if dtype.kind == "b" and is_tracked(x):
        np.not_equal(x, 0)  # for the trace to see
    return _ASTYPE.bind(x, dtype)


def lifted(array: Any, like: Any) -> Any:
    """A new plain array, on every trace that `like` is on, so that such values can fill it."""
    if not isinstance(like, Box) or not is_number(array):
        return array
    below = lifted(array, like._value)
    return like._trace.lift(below) if is_inexact(array) or not like._trace.differentiates else below


def _like_an_array(function: Any, make: Any) -> None:
    @builtin.composite(function, constant=True)
    def form(a: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(decide, (args, kwargs))
        return lifted(make(concrete(a), *args, **kwargs), a)


_like_an_array(np.zeros_like, np.zeros_like)
_like_an_array(np.empty_like, np.zeros_like)
_like_an_array(np.ones_like, np.ones_like)


def filled(array: Any, fill_value: Any, like: Any) -> Any:
    """A new plain array, set to a value that may be tracked, and lifted to the traces of `like`."""
    value = as_operand(fill_value)
    if not isinstance(value, Box):
        np.copyto(array, value, casting="unsafe")
        return lifted(array, like)
    return assign(lifted(array, like), ..., as_array(value).astype(array.dtype, copy=False))


@builtin.composite(np.full_like)
def _full_like(a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_leaves(decide, (args, kwargs))
    return filled(np.zeros_like(concrete(a), *args, **kwargs), fill_value, a)
