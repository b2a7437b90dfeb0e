"""Differences, integrals and interpolation of sampled functions."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradrules.arrays.views import getitem
from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.levels import Box, is_tracked
from gradrules.core.operands import as_array, as_operand, shape_of
from gradrules.rules.numpy.common import UNSET, along, inexact
from gradrules.traces.kinks import note_tie


def _part(a: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return a[along(axis, slice(start, stop))]


def _laid_along(vector: Any, axis: int, ndim: int) -> Any:
    """A vector that broadcasts along one of `ndim` axes."""
    return np.reshape(vector, [vector.size if i == axis else 1 for i in range(ndim)])


@builtin.composite(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = UNSET, append: Any = UNSET) -> Any:
    a = as_array(a)
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    axis = normalize_axis_index(axis, a.ndim)
    parts = [as_array(part) for part in (prepend, a, append) if part is not UNSET]
    if len(parts) > 1:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    difference = np.not_equal if a.dtype.kind == "b" else np.subtract
    for _ in range(n):
        a = difference(_part(a, axis, 1, None), _part(a, axis, None, -1))
    return a


@builtin.composite(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    flat = np.reshape(as_array(ary), -1)
    given = (to_begin, flat[1:] - flat[:-1], to_end)
    parts = [np.reshape(as_array(part), -1) for part in given if part is not None]
    if not all(np.can_cast(part.dtype, flat.dtype, "same_kind") for part in parts):
        raise TypeError("`to_begin` and `to_end` must fit the dtype of `ary` by `same_kind`.")
    return np.concatenate([part.astype(flat.dtype, copy=False) for part in parts])


def _steps(spacing: Any, axis: int, shape: tuple[int, ...]) -> Any:
    """A number if the samples are known to be evenly spaced, else the array of their distances."""
    if not shape_of(spacing):
        return spacing
    if spacing.shape != (shape[axis],):
        raise ValueError("distances must be scalars, or 1d with the length of their dimension")
    steps = np.diff(inexact(spacing))
    if not isinstance(steps, Box) and np.all(steps == steps[0]):
        return steps[0]
    return _laid_along(steps, axis, len(shape))


def _slopes(f: Any, h: Any, axis: int, edge_order: int) -> Any:
    """The slopes of the parabolas through each three neighbours."""

    def at(a: Any, start: int | None, stop: int | None) -> Any:
        return _part(a, axis, start, stop) if shape_of(a) else a

    def edge(near: tuple[Any, Any], far: tuple[Any, Any]) -> Any:
        later, earlier = at(f, 1, None), at(f, None, -1)
        chord = (at(later, *near) - at(earlier, *near)) / at(h, *near)
        if edge_order == 1:
            return chord
        beyond = (at(later, *far) - at(earlier, *far)) / at(h, *far)
        return chord + (chord - beyond) * (at(h, *near) / (at(h, *near) + at(h, *far)))

    if shape_of(h):
        chords, before, after = np.diff(f, axis=axis) / h, at(h, None, -1), at(h, 1, None)
        inside = (after * at(chords, None, -1) + before * at(chords, 1, None)) / (before + after)
    else:
        inside = (at(f, 2, None) - at(f, None, -2)) / (2.0 * h)
    slopes = np.concatenate([edge((0, 1), (1, 2)), inside, edge((-1, None), (-2, -1))], axis)
    return slopes.astype(f.dtype, copy=False)


@builtin.composite(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_array(f)
    f = f.astype(float) if f.dtype.kind in "iu" else f
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    spacings = [as_operand(spacing) for spacing in varargs or (1.0,)]
    if len(spacings) == 1 and not shape_of(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    if any(f.shape[i] <= edge_order for i in axes):
        raise ValueError("a numerical gradient needs at least (edge_order + 1) elements")
    results = [
        _slopes(f, _steps(spacing, i, f.shape), i, edge_order)
        for i, spacing in zip(axes, spacings, strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


@builtin.composite(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_array(y)
    which = normalize_axis_index(axis, y.ndim)
    if x is None:
        widths = as_operand(dx)
    elif (x := as_array(x)).ndim == 1:
        widths = _laid_along(np.diff(x), which, y.ndim)
    else:
        widths = np.diff(x, axis=axis)
    return np.sum(widths * (_part(y, which, 1, None) + _part(y, which, None, -1)) / 2.0, axis)


def _double(value: Any, dtype: type = np.float64) -> Any:
    value = as_array(value)
    if value.dtype.kind == "c" and dtype is np.float64:
        raise TypeError("interp cannot cast complex values to float64")
    return value.astype(dtype, copy=False)


def _piecewise_linear(x: Any, xp: Any, fp: Any) -> Any:
    """Constant beyond the ends. At a knot it has the mean of the slopes on the two sides."""

    def segment(side: Any) -> tuple[Any, Any, Any, Any]:
        end = np.searchsorted(xp, x, side)
        low, high = np.maximum(end - 1, 0), np.minimum(end, len(xp) - 1)
        x0, f0, f1 = getitem(xp, low), getitem(fp, low), getitem(fp, high)
        return x0, f0, f1, (f1 - f0) / np.where(low == high, 1, getitem(xp, high) - x0)

    x0, f0, f1, slope = segment("right")
    offset = np.where((x < xp[0]) | (x > xp[-1]), 0, x - x0)
    left = segment("left")[-1]
    y = f0 + (0.5 * slope + 0.5 * left) * offset
    if is_tracked(offset):
        note_tie(y, lambda: (f0 + slope * offset, (x == x0) & (slope != left)))
    # Beside a sample that is not finite, the formula has NaN where the line does not.
    return np.where(np.isnan(y) & ~np.isnan(x), np.where(offset == 0, f0, f0 + f1), y)


def _is_among_unsorted(x: Any, xp: Any) -> bool:
    """Elsewhere every search finds the same segment, so a flaw in a measured table is harmless."""
    highest, lowest = np.maximum.accumulate(xp), np.minimum.accumulate(xp[::-1])[::-1]
    return any(
        np.any(np.searchsorted(highest, x, side) != np.searchsorted(lowest, x, side))
        for side in ("left", "right")
    )


@builtin.composite(np.interp)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, xp, fp = _double(x), _double(xp), as_array(fp)
    dtype = np.complex128 if fp.dtype.kind == "c" else np.float64
    fp = _double(fp, dtype)
    if xp.ndim != 1 or fp.shape != xp.shape or not xp.size:
        raise ValueError("xp and fp must be 1-D, not empty, and of the same length")
    if period is not None:
        period, left, right = abs(as_operand(period)), None, None
        if period == 0:
            raise ValueError("period must be a non-zero value")
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = getitem(xp, order), getitem(fp, order)
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    elif np.any(xp[1:] < xp[:-1]) and _is_among_unsorted(x, xp):
        raise unsupported(np.interp, "a decreasing xp (sort xp and fp, as NumPy too requires)")
    with np.errstate(invalid="ignore"):
        y = _piecewise_linear(x, xp, fp)
    if left is not None:
        y = np.where(x < xp[0], _double(left, dtype), y)
    if right is not None:
        y = np.where(x > xp[-1], _double(right, dtype), y)
    return y if y.ndim else y[()]


@builtin.composite(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    p, period = as_array(p), as_operand(period)
    axis = normalize_axis_index(axis, p.ndim)
    jumps, dtype = np.diff(p, axis=axis), np.result_type(p, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    wrapped = (jumps + half) % period - half
    # Counting whole turns keeps the slope in p at exactly 1, also at a jump of half a period.
    turns = np.rint((wrapped - jumps) / period)
    turns = turns + ((wrapped == -half) & (jumps > 0) & (2 * half == period))
    turns = np.where(
        abs(jumps) < (period / 2 if discont is None else as_operand(discont)), 0, turns
    )
    rest = _part(p, axis, 1, None) + np.cumsum(turns, axis).astype(dtype) * period
    return np.concatenate([_part(p, axis, 0, 1), rest], axis).astype(dtype, copy=False)
