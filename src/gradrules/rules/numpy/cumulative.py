"""Running sums and products. No derivative of a product divides by a factor that may be zero."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradrules.core import builtin
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import conjugate
from gradrules.program.engines.native.sequences import lower_scan
from gradrules.rules.numpy.common import along
from gradrules.traces.dependence import Dependence


def _flip(a: Any, axis: int = -1) -> Any:
    return a[along(axis % a.ndim, slice(None, None, -1))]


def _prepend(first: int, a: Any, axis: int) -> Any:
    shape = list(a.shape)
    shape[axis] = 1
    return np.concatenate([np.full(shape, first, a.dtype), a], axis)


def _delayed(a: Any, first: int) -> Any:
    """Each row moved one place on."""
    return _prepend(first, a, -1)[..., :-1]


def _products_before(a: Any) -> Any:
    return np.cumprod(_delayed(a, 1), -1)


def _recurrence(a: Any, b: Any) -> Any:
    """`y[i] = a[i] * y[i - 1] + b[i]` in each row, in steps that double."""
    step, a = 1, a[..., 1:]
    while step < b.shape[-1]:
        b = np.concatenate([b[..., :step], b[..., step:] + a * b[..., :-step]], -1)
        a = a[..., step:] * a[..., :-step]
        step *= 2
    return b


@builtin.grad(
    np.cumsum, lower=lower_scan, linear=True, rearranges=True, sparsity=Dependence.running
)
def _cumsum(a: Any, *, axis: int) -> Any:
    return np.cumsum(a, axis), lambda g: (_flip(np.cumsum(_flip(g, axis), axis), axis),)


def _up_to_last_live(live: Any, a: Any, *, axis: int) -> tuple[Any, ...]:
    return (_flip(np.cumsum(_flip(live, axis), axis), axis) != 0,)


@builtin.grad(np.cumprod, lower=lower_scan, pull_mask=_up_to_last_live, sparsity=Dependence.running)
def _cumprod(a: Any, *, axis: int) -> Any:
    value = np.cumprod(a, axis)

    def pullback(g: Any) -> Any:
        x, y, g = (np.swapaxes(v, axis, -1) for v in (conjugate(a), conjugate(value), g))
        later = _flip(_recurrence(_delayed(_flip(x), 1), _flip(g)))
        return (np.swapaxes(_delayed(y, 1) * later, axis, -1),)

    return value, pullback


def products_of_others(a: Any) -> Any:
    """For each element, the product of the rest of its row."""
    try:
        with np.errstate(all="raise"):
            total = np.prod(a, -1, keepdims=True)
            if np.isfinite(total).all():
                return total / a
    except FloatingPointError:
        pass
    # Powers of two are set aside, so that the running products stay near 1.
    with np.errstate(all="ignore"):
        bits = np.nan_to_num(np.log2(np.abs(a), dtype=float), nan=0, posinf=0, neginf=0)
        powers = np.diff(np.rint(np.cumsum(bits, -1)).astype(np.int64), prepend=0)
        a = _scaled(a, -powers)
        others = _products_before(a) * _flip(_products_before(_flip(a)))
        return _scaled(others, np.sum(powers, -1, keepdims=True) - powers)


def _scaled(a: Any, powers: Any) -> Any:
    """`np.ldexp`, which takes no complex numbers."""
    result = np.ldexp(a.real, powers).astype(a.dtype)
    if a.dtype.kind == "c":
        result.imag = np.ldexp(a.imag, powers)
    return result


PRODUCTS_OF_OTHERS = operation(products_of_others)


def _whole_rows(live: Any, a: Any) -> tuple[Any, ...]:
    return (np.broadcast_to(np.any(live, -1, keepdims=True), a.shape),)


@builtin.grad(PRODUCTS_OF_OTHERS, pull_mask=_whole_rows)
def _others(a: Any) -> Any:
    def pullback(g: Any) -> Any:
        x = conjugate(a)
        before, after = _products_before(x), _products_before(_flip(x))
        from_before = _delayed(_recurrence(x, before * g), 0) * _flip(after)
        from_after = _flip(_delayed(_recurrence(_flip(x), after * _flip(g)), 0)) * before
        return (from_before + from_after,)

    return PRODUCTS_OF_OTHERS.bind(a), pullback


def _scan(function: Any, standard: Any, identity: int) -> None:
    @builtin.composite(function)
    def form(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        a = as_array(a)
        if a.ndim == 0 or (axis is None and a.ndim > 1):
            a = np.ravel(a)
        a = a if dtype is None else a.astype(dtype)
        axis = normalize_axis_index(axis or 0, a.ndim)
        y = operation(function).bind(a, axis=axis)
        if function is np.cumprod and is_tracked(a):
            # Kept apart, so that dropping a tail of NaN or inf leaves the head's gradient clean.
            head = np.isfinite(y)
            y = np.where(head, operation(function).bind(np.where(head, a, 1), axis=axis), y)
        return y if dtype is None or y.dtype == dtype else y.astype(dtype)

    @builtin.composite(standard)
    def standard_form(
        x: Any,
        /,
        *,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        include_initial: bool = False,
    ) -> Any:
        x = as_array(x)
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension, axis is required.")
        y = function(x, axis, dtype)
        return _prepend(identity, y, axis or 0) if include_initial else y


_scan(np.cumsum, getattr(np, "cumulative_sum", None), 0)
_scan(np.cumprod, getattr(np, "cumulative_prod", None), 1)
