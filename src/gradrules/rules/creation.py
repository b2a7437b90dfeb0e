"""Copies, casts, and new arrays that tracked values can be written into."""

from typing import Any

import numpy as np

from gradrules.builtin import composite, traits
from gradrules.decorators import grad
from gradrules.levels import Box, concrete
from gradrules.operands import as_array, is_inexact
from gradrules.operation import operation


@grad(of=np.copy)
@traits(linear=True, rearranges=True)
def _copy(a: Any, *, order: Any = "K") -> Any:
    return np.copy(a, order=order), lambda g: (g,)


@composite(np.copy)
def _copy_form(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return operation(np.copy).bind(as_array(a), order=order)


@grad(of=np.astype)
@traits(linear=True, rearranges=True, view=False)
def _astype(x: Any, dtype: Any) -> Any:
    return np.astype(x, dtype), lambda g: (g, None)


@composite(np.astype)
def _astype_form(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    dtype = np.dtype(dtype)
    if not copy and dtype == x.dtype:
        return x
    if dtype.kind not in "biufc":
        return np.array(x, dtype)
    return operation(np.astype).bind(x, dtype)


def lifted(array: Any, like: Any) -> Any:
    """A new plain array, on every trace that `like` is on, so that such values can fill it."""
    if not isinstance(like, Box):
        return array
    below = lifted(array, like._value)
    return like._trace.lift(below) if is_inexact(array) or not like._trace.differentiates else below


@composite(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, *args: Any, **kwargs: Any) -> Any:
    return lifted(np.zeros_like(concrete(a), *args, **kwargs), a)


@composite(np.ones_like)
def _ones_like(a: Any, *args: Any, **kwargs: Any) -> Any:
    return lifted(np.ones_like(concrete(a), *args, **kwargs), a)
