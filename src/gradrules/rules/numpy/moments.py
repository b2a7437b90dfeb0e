"""Means, variances and standard deviations."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradrules.core import builtin
from gradrules.core.operands import as_array, as_operand
from gradrules.rules.numpy.common import UNSET, cast, given
from gradrules.rules.numpy.kinks import root
from gradrules.rules.numpy.reductions import axes_of, mask_for, masked


def _count(a: Any, axis: Any, keepdims: Any, where: Any) -> Any:
    """How many elements each slice contributes. A Python int, unless there is a mask."""
    if where is True or where is UNSET:
        return math.prod([a.shape[i] for i in axes_of(a, axis)])
    return np.sum(mask_for(where, a), axis, keepdims=keepdims)


@builtin.composite(np.mean)
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    a = as_array(a)
    working = dtype
    if dtype is None and a.dtype.kind not in "fc":
        working = np.float64
    elif dtype is None and a.dtype.char == "e":
        working, dtype = np.float32, np.float16
    count = _count(a, axis, keepdims, where)
    if type(count) is int and count == 0:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=2)
    total = np.sum(a, axis, working, None, keepdims, where=where)
    return cast(total / count, total.dtype if dtype is None else dtype)


@builtin.composite(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False
) -> Any:
    a = as_array(a)
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        scale = mean.dtype.type(a.size / mean.size)
    else:
        weights = aligned_weights(as_array(weights), a, axis)
        dtype = np.result_type(a.dtype, weights.dtype, *["f8"] * (a.dtype.kind in "biu"))
        scale = np.sum(weights, axis, dtype, keepdims=keepdims)
        if np.any(scale == 0):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        mean = np.sum(cast(a, dtype) * weights, axis, keepdims=keepdims) / scale
    if not returned:
        return mean
    return mean, scale if scale.shape == mean.shape else np.copy(np.broadcast_to(scale, mean.shape))


def aligned_weights(weights: Any, a: Any, axis: Any) -> Any:
    """Weights for all of `a` or for its reduced axes, ready to broadcast against it."""
    if weights.shape == a.shape:
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axis = normalize_axis_tuple(axis, a.ndim)
    if weights.shape != tuple(a.shape[i] for i in axis):
        raise ValueError(
            "Shape of weights must be consistent with shape of a along specified axis."
        )
    shape = [n if i in axis else 1 for i, n in enumerate(a.shape)]
    return np.reshape(np.transpose(weights, [axis.index(i) for i in sorted(axis)]), shape)


def _squares(
    a: Any, axis: Any, dtype: Any, ddof: Any, keepdims: Any, where: Any, mean: Any, correction: Any
) -> tuple[Any, Any]:
    """The sum of squared deviations, and its degrees of freedom."""
    if correction is not UNSET:
        if ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = correction
    if dtype is None and a.dtype.kind not in "fc":
        dtype = np.float64
    if not given(mean):
        mean = np.mean(a, axis, dtype, keepdims=True, where=where)
    d = masked(a - as_operand(mean), where, 0)
    d = np.real(d) ** 2 + np.imag(d) ** 2 if d.dtype.kind == "c" else d * d
    freedom = _count(a, axis, keepdims, where) - as_operand(ddof)
    return np.sum(d, axis, dtype, keepdims=keepdims), freedom


def variance(total: Any, freedom: Any) -> Any:
    """A sum of squares over its degrees of freedom, of which NumPy counts no fewer than 0."""
    if type(freedom) not in (int, float):
        freedom = np.maximum(freedom, 0)
    elif freedom <= 0:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=2)
        freedom = 0
    return cast(total / freedom, total.dtype)


def deviation(var: Any) -> Any:
    """The square root, with a derivative of 0 at zero."""
    return root.bind(var, 2)


def moment(function: Any, finish: Any, *, skip_nan: bool = False) -> None:
    """Declare one of the functions with the signature of `np.var`."""

    @builtin.composite(function)
    def form(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: Any = 0,
        keepdims: Any = False,
        *,
        where: Any = True,
        mean: Any = UNSET,
        correction: Any = UNSET,
    ) -> Any:
        a = as_array(a)
        if skipping := skip_nan and a.dtype.kind in "fc":
            where = not_nan(a, where)
        total, freedom = _squares(a, axis, dtype, ddof, keepdims, where, mean, correction)
        if skipping:
            freedom = np.where(freedom > 0, freedom, np.nan)
        return finish(variance(total, freedom))


def not_nan(a: Any, where: Any) -> Any:
    return a == a if where is True or where is UNSET else (a == a) & mask_for(where, a)


moment(np.var, lambda var: var)
moment(np.std, deviation)
