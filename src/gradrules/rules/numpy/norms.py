"""Norms of vectors and matrices, and condition numbers."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.levels import Box, decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import spread
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.ir import Step
from gradrules.rules.numpy.common import inexact
from gradrules.rules.numpy.matrices import nan_if_singular
from gradrules.rules.numpy.reductions import axes_of, kept_shape, with_axes


def _live_slices(live: Any, x: Any, *, ord: Any, axis: Any) -> tuple[Any, ...]:
    return (spread(with_axes(live, x.shape, axes_of(x, axis)), x.shape),)


def _lower_norm(low: Lowering, step: Step, x: Any, *, ord: Any, axis: Any) -> GraphNode:
    out = step.outputs[0]
    dtype, single = out.dtype, "f" * (out.dtype == np.float32)
    real, imag = low.complexes.parts(x, dtype)
    parts = (real, imag) if x.dtype.kind == "c" else (real,)
    if ord is None:
        terms = low.map(" + ".join(["{0} * {0}", "{1} * {1}"][: len(parts)]), dtype, *parts)
        return low.map("sqrt({0})", dtype, low.reduce("sum", terms, axes_of(x, axis), out.shape))
    sizes = low.map(f"hypot{single}({{0}}, {{1}})" if parts[1:] else "fabs({0})", dtype, *parts)
    power = f"pow{single}({{0}}, {{1}})"
    terms = low.map(power, dtype, sizes, low.operand(ord, dtype))
    total = low.reduce("sum", terms, axes_of(x, axis), out.shape)
    return low.map(power, dtype, total, low.operand(1 / ord, dtype))


@builtin.grad(np.linalg.norm, pull_mask=_live_slices, lower=_lower_norm)
def _norm(x: Any, *, ord: Any, axis: Any) -> Any:
    """The p-norms that are smooth away from zero. `ord` is None for the Euclidean one."""
    y = np.linalg.norm(x, ord, axis)

    def pullback(g: Any) -> Any:
        if not x.size:
            return (None,)
        axes = axes_of(x, axis)
        if ord is None and _is_moderate(y):
            slope = x / with_axes(y, x.shape, axes)
        else:
            slope = _slope(x, 2 if ord is None else ord, axes)
        return (with_axes(g, x.shape, axes) * slope,)

    return y, pullback


def _is_moderate(y: Any) -> bool:
    """Whether the squares are known to have neither overflowed nor underflowed."""
    if isinstance(y, Box):
        return False
    low, high = (y.min(), y.max()) if y.shape else (y, y)
    return bool(low > 1e-15 and high < np.inf)


def _slope(x: Any, p: float, axes: tuple[int, ...]) -> Any:
    """The gradient of a p-norm. It does not depend on the scale, so no power need overflow."""
    extreme = np.max if p > 0 else np.min
    scale = extreme(np.abs(stop_gradient(x)), axis=axes, keepdims=True)
    zero = scale == 0
    x = x / np.where(zero, 1, scale)
    size = np.abs(x)
    total = np.sum(size**p, axis=axes, keepdims=True)
    total = np.where(zero, 1, total)
    if p == 2:
        return x / np.sqrt(total) * ~zero  # as for abs, the slope at zero has no derivative
    slope = np.sign(x) * size ** (p - 1) * total ** (1 / p - 1)
    return slope if p > 1 else np.where(zero | (size == 0), 0, slope)


@operation
def scaled_norm(x: Any) -> Any:
    """Euclid's norm of a vector, with no square that overflows or underflows."""
    wide = x.astype(np.promote_types(x.dtype, float), copy=False)
    largest = np.max(np.abs(wide))
    scale = 2.0**600 if largest > 2.0**450 else 2.0**-600 if largest < 2.0**-450 else 1.0
    with np.errstate(over="ignore", under="ignore"):
        return (np.linalg.norm(wide / scale) * scale).astype(x.real.dtype)


def _lower_scaled_norm(low: Lowering, step: Step, x: Any) -> GraphNode:
    wide = low.operand(x, double := np.dtype(float))
    largest = low.reduce("max", low.map("fabs({0})", double, wide), (0,), ())
    scale = low.map("{0} > 0x1p450 ? 0x1p-600 : {0} < 0x1p-450 ? 0x1p600 : 1.0", double, largest)
    total = low.reduce("sum", low.map("({0} * {1}) * ({0} * {1})", double, wide, scale), (0,), ())
    return low.map("sqrt({0}) / {1}", step.outputs[0].dtype, total, scale)


@builtin.grad(
    scaled_norm, lower=_lower_scaled_norm, pull_mask=lambda live, x: (spread(live, x.shape),)
)
def _scaled_norm(x: Any) -> Any:
    y = scaled_norm.bind(x)
    return y, lambda g: (g * (x / y if _is_moderate(y) else _slope(x, 2, (0,))),)


def _largest(sizes: Any, axis: int) -> Any:
    """NumPy's norms of nothing are 0."""
    return np.max(sizes, axis) if sizes.shape[axis] else np.sum(sizes, axis)


def _of_vectors(x: Any, ord: Any, axis: int) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    if ord == np.inf:
        return _largest(np.abs(x), axis)
    if ord == -np.inf:
        return np.min(np.abs(x), axis)
    if ord == 0:
        return np.sum((x != 0).astype(np.finfo(x.dtype).dtype), axis)
    if ord == 1:
        return np.sum(np.abs(x), axis)
    return operation(np.linalg.norm).bind(x, ord=None if ord == 2 else float(ord), axis=axis)


def _of_matrices(x: Any, ord: Any, rows: int, columns: int) -> Any:
    if ord in (None, "fro", "f"):
        return operation(np.linalg.norm).bind(x, ord=None, axis=(rows, columns))
    x = np.transpose(x, [*(i for i in range(x.ndim) if i not in (rows, columns)), rows, columns])
    if ord in (2, -2, "nuc"):
        sizes = np.linalg.svdvals(x)
    elif ord in (1, -1, np.inf, -np.inf):
        sizes = np.sum(np.abs(x), -2 if ord in (1, -1) else -1)
    else:
        raise ValueError("Invalid norm order for matrices.")
    if ord == "nuc":
        return np.sum(sizes, -1)
    return _largest(sizes, -1) if ord > 0 else np.min(sizes, -1)


def _with_moving_order(x: Any, p: Any, axis: Any, keepdims: bool) -> Any:
    if len(axes_of(x, axis)) != 1 or stop_gradient(p) == 0:
        raise unsupported(np.linalg.norm, "a tracked ord that is 0 or is that of a matrix norm")
    size = np.abs(x)
    return (np.sum(size**p, axis, keepdims=keepdims) ** (1 / p)).astype(size.dtype)


@builtin.composite(np.linalg.norm)
def _norm_form(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = inexact(x)
    if is_tracked(ord) and np.isfinite(stop_gradient(ord)):
        return _with_moving_order(x, ord, axis, keepdims)
    ord = decide(stop_gradient(ord))
    if axis is None:
        axes = tuple(range(x.ndim))
    else:
        axes = normalize_axis_tuple(axis if isinstance(axis, tuple) else int(axis), x.ndim)
    if axis is None and (ord is None or (ord == 2 and x.ndim == 1)):
        y = operation(np.linalg.norm).bind(x, ord=None, axis=None)
    elif len(axes) == 1:
        y = _of_vectors(x, 2 if ord is None else ord, *axes)
    elif len(axes) == 2:
        y = _of_matrices(x, ord, *axes)
    else:
        raise ValueError("Improper number of dimensions to norm.")
    return np.reshape(y, kept_shape(x.shape, axes)) if keepdims else y


@builtin.composite(np.linalg.vector_norm)
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = as_array(x)
    axes = axes_of(x, axis)
    if len(axes) == 1:
        return np.linalg.norm(x, ord, axes, keepdims)
    rest = [i for i in range(x.ndim) if i not in axes]
    shape = (math.prod(x.shape[i] for i in axes), *(x.shape[i] for i in rest))
    y = np.linalg.norm(np.reshape(np.transpose(x, (*axes, *rest)), shape), ord, 0)
    return np.reshape(y, kept_shape(x.shape, axes)) if keepdims else y


@builtin.composite(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return np.linalg.norm(x, ord, (-2, -1), keepdims)


@builtin.composite(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    x, p = inexact(x), p if is_tracked(p) else decide(p)
    if 0 in x.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    with np.errstate(all="ignore"):
        if not is_tracked(p) and p in (None, 2, -2):
            s = np.linalg.svdvals(x)
            ratio = np.min(s, -1) / np.max(s, -1) if p == -2 else np.max(s, -1) / np.min(s, -1)
        else:
            inverse = np.linalg.inv(nan_if_singular(x, np.linalg.slogdet(stop_gradient(x)).sign))
            ratio = np.linalg.matrix_norm(x, ord=p) * np.linalg.matrix_norm(inverse, ord=p)
        singular = np.isnan(ratio) & ~np.any(np.isnan(x), axis=(-2, -1))
        return np.where(singular, np.inf, ratio)[()]
