"""An image at other coordinates: a weighted sum of its B-spline coefficients."""

import functools
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from gradrules.core import builtin
from gradrules.core.levels import concrete, holds_tracked, is_tracked
from gradrules.core.operation import operation
from gradrules.core.telling import for_check
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.rules.numpy.common import on_values
from gradrules.rules.scipy._formulas import doubles, fill, largest, rows_at, with_checked_formula
from gradrules.rules.scipy._windows import extended
from gradrules.rules.scipy.ndimage.kernels import (
    MODES,
    check_floats,
    compiled,
    formula_of,
    result_of,
    with_compiled_callback,
)
from gradrules.traces.kinks import note_jump
from gradrules.traces.ties import has_ties

_PREFILTER, _TRANSFORM = compiled("spline_filter1d"), compiled("geometric_transform")
_ZOOM_SHIFT = compiled("zoom_shift")
_ODD_EDGE = "this resampling by scipy.ndimage, at coordinates that are on an edge or not finite"
_SHORT = 64  # SciPy's start of the recursion is inexact, but beyond this only by rounding
_NUDGE = 1e-10  # in pixels
_JUMP = 1e-6  # of the largest element: a smaller one is not worth a warning


@operation
def _prefiltered(x: Any, *, order: int, axis: int, mode: int) -> Any:
    out = np.empty(x.shape)
    _PREFILTER(x, order, axis, out, mode)
    return out


@builtin.grad(_prefiltered, linear=True)
def _prefilter_rule(x: Any, *, order: int, axis: int, mode: int) -> Any:
    n = x.shape[axis]

    def pullback(g: Any) -> Any:
        g = np.moveaxis(g, axis, -1)
        if n <= _SHORT:
            back = g @ _prefiltered.bind(np.eye(n), order=order, axis=0, mode=mode)
        else:
            counts = np.ones(n)  # of each element in a period; scaled so, the filter is symmetric
            counts[1:-1] += MODES[mode] not in ("nearest", "reflect", "grid-wrap")
            back = counts * _prefiltered.bind(g / counts, order=order, axis=g.ndim - 1, mode=mode)
        return (np.moveaxis(back, -1, axis),)

    return _prefiltered.bind(x, order=order, axis=axis, mode=mode), pullback


@builtin.composite(_PREFILTER)
def _prefilter(x: Any, order: int, axis: int, out: Any, mode: int) -> None:
    if holds_tracked(x):
        check_floats(out)
    fill(out, _prefiltered.bind(doubles(x), order=int(order), axis=int(axis), mode=mode))


@functools.cache
def _pieces(order: int) -> Any:
    """The B-splines over one cell, as polynomials: a row for each power, from the highest."""
    u, pieces = Polynomial([0, 1.0]), [Polynomial([1.0])]
    for k in range(1, order + 1):
        lower = [0 * u, *pieces, 0 * u]
        pieces = [((u + k - j) * lower[j] + (j + 1 - u) * lower[j + 1]) / k for j in range(k + 1)]
    return np.array([piece.coef[::-1] for piece in pieces]).T


def _folded(index: Any, n: int, mode: str) -> Any:
    """The elements that indices beyond the ends stand for. The constant has the index n."""
    if mode == "grid-constant":
        return np.where((index < 0) | (index >= n), n, index)
    if mode == "nearest":
        return np.minimum(np.maximum(index, 0), n - 1)
    if mode == "grid-wrap":
        return index % n
    if mode == "reflect":
        return np.minimum(index % (2 * n), (-1 - index) % (2 * n))
    period = max(2 * n - 2, 1)
    return np.minimum(index % period, -index % period)


def _taps(c: Any, n: int, order: int, mode: str, place: Function) -> tuple[Any, Any]:
    """The indices and weights along one axis for coordinates `c`, each with a new first axis.

    At a jump, rounding picks the side. So SciPy is asked: `place(order)` is what it makes of an
    image that holds this axis's indices, with the constant n.
    """
    if not order:
        return place(0).astype(np.intp)[None], np.ones((1,) * (c.ndim + 1))
    outside = place(0) == n if mode == "constant" else np.isnan(c)
    c = np.where(outside, 0.0, c)
    if mode == "wrap" and n > 1:
        c = c - (n - 1) * np.rint((c - place(1)) / (n - 1))
    c = c if order % 2 else c + 0.5
    cell = on_values(np.floor, c)
    if order == 1 and mode in ("constant", "wrap", "nearest"):  # the last element's slope is inside
        cell = np.where(c == n - 1, n - 2.0, cell)
    across = (-1, *[1] * c.ndim)
    index = _folded(
        cell.astype(np.intp) + (np.arange(order + 1) - order // 2).reshape(across), n, mode
    )
    weights, *others = (row.reshape(across) for row in _pieces(order))
    fraction = c - cell
    for row in others:
        weights = weights * fraction + row
    return np.where(outside, n, index), weights


def _note_edge(y: Any, c: Any, x: Any, axis: int, order: int, mode: int, nudged: Function) -> None:
    """Two modes jump at the edges, where the identity samples. `nudged(d)` is `y` at `c + d`."""
    if not order or MODES[mode] not in ("constant", "wrap") or not is_tracked(c):
        return
    span = max(x.shape[axis] - 1, 1)
    with np.errstate(invalid="ignore"):
        if has_ties(np.abs(for_check(c) - span * np.rint(for_check(c) / span)) < _NUDGE):
            below, above = (np.reshape(for_check(nudged(d)), y.shape) for d in (-_NUDGE, _NUDGE))
            is_gap = np.abs(above - below) > _JUMP * largest(x)
            note_jump(y, c, is_gap | (np.isnan(below) != np.isnan(above)), "edge")


def _with_constant(x: Any, cval: Any) -> Any:
    return extended(doubles(x), [(0, 1)] * x.ndim, "constant", cval)


@formula_of(_ZOOM_SHIFT, _ODD_EDGE)
def _zoom_shift(
    x: Any, zooms: Any, shifts: Any, out: Any, order: int, mode: int, cval: Any, *options: Any
) -> Any:
    _check_apart(x, out)
    margin, has_cells = options
    image, order, lines = _with_constant(x, cval), int(order), []
    for axis, (n, count) in enumerate(zip(x.shape, out.shape, strict=True)):
        zoom, shift = (None if v is None else v[axis : axis + 1] for v in (zooms, shifts))

        def place(order: int, n: int = n, count: int = count, line: Any = (zoom, shift)) -> Any:
            before, after = (np.arange(n + 0.0), *line), (order, mode, n, *options)
            return result_of(_ZOOM_SHIFT, before, (count,), float, after)

        c = np.arange(count + 0.0) + (0 if shift is None else shift)
        if zoom is not None:
            c = (c + 0.5) * zoom - 0.5 if has_cells else c * zoom
        index, weights = _taps(c + margin, n, order, MODES[mode], place)
        near = rows_at(np.moveaxis(image, axis, 0), index)
        weights = np.reshape(weights, (*weights.shape, *[1] * (x.ndim - 1)))
        image = np.moveaxis(np.sum(near * weights, axis=0), 0, axis)
        lines.append(np.reshape(c, (count, *[1] * (x.ndim - 1 - axis))))
    for axis, c in enumerate(lines if shifts is not None else ()):

        def nudged(d: float, axis: int = axis) -> Any:
            unit = np.arange(x.ndim) == axis
            before, after = (x, zooms, shifts + d * unit), (order, mode, cval, *options)
            return result_of(_ZOOM_SHIFT, before, out.shape, float, after)

        _note_edge(image, c, x, axis, order, mode, nudged)
    return image


def _check_apart(x: Any, out: Any) -> None:
    if np.shares_memory(concrete(x), concrete(out)):
        raise NoRuleError(
            "scipy.ndimage would overwrite the image while it still reads it. Leave out output=."
        )


@builtin.composite(_TRANSFORM, hides_boxes=True)
def _transform(
    x: Any, mapping: Any, c: Any, matrix: Any, offset: Any, out: Any, *options: Any
) -> None:
    order, mode, cval, margin, extra, named = options
    if not out.size:
        return None
    if mapping is not None:
        if not callable(mapping):
            return with_compiled_callback(_TRANSFORM, (x, mapping, c, matrix, offset), out, options)
        images = [Overdubbed(mapping)(i, *extra, **named) for i in np.ndindex(out.shape)]
        c = np.reshape(doubles(images).T, (x.ndim, *out.shape))

    def sampled(image: Any, dtype: Any, order: int, cval: Any) -> Any:
        before, after = (image, None, c, matrix, offset), (order, mode, cval, margin, None, None)
        return result_of(_TRANSFORM, before, out.shape, dtype, after)

    value = sampled(x, out.dtype, order, cval)
    if holds_tracked((x, c, matrix, offset, cval)):
        check_floats(out)
        _check_apart(x, out)
        if c is None:
            points = matrix @ np.indices(out.shape, float).reshape(out.ndim, -1) + offset[:, None]
        else:
            points = np.reshape(doubles(c), (x.ndim, -1))
        flat = np.zeros(1, np.intp)
        factors: list[Any] = []
        for axis, (n, ramp) in enumerate(zip(x.shape, np.indices(x.shape, float), strict=True)):

            def place(order: int, ramp: Any = ramp, n: int = n) -> Any:
                return np.ravel(sampled(ramp, float, order, n))

            index, weights = _taps(points[axis] + margin, n, int(order), MODES[mode], place)
            flat, factors = np.expand_dims(flat, -2) * (n + 1) + index, [weights, *factors]
        near = rows_at(np.ravel(_with_constant(x, cval)), flat)
        for weights in factors:
            near = np.sum(near * weights, axis=-2)
        for axis, unit in enumerate(np.eye(x.ndim)[..., None]):

            def nudged(d: float, unit: Any = unit) -> Any:
                before = x, None, points + d * unit, None, None
                after = order, mode, cval, margin, None, None
                return result_of(_TRANSFORM, before, (out.size,), float, after)

            _note_edge(near, points[axis], x, axis, order, mode, nudged)
        value = with_checked_formula(value, near, _ODD_EDGE, largest(x))
    return fill(out, value)
