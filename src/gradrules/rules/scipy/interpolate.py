"""`scipy.interpolate`. SciPy checks the arguments, and NumPy code does the interpolation."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import interpolate

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.containers import map_leaves
from gradrules.core.levels import concrete
from gradrules.core.operands import as_array
from gradrules.rules.scipy import _splines
from gradrules.rules.scipy._splines import (
    Interpolant,
    Piecewise,
    Spline,
    column,
    floats,
    interval,
    pick,
    placed,
)

_DEGREES: dict[Any, Any] = {"linear": 1, "cubic": 3, "quadratic": 2, "slinear": 1, "zero": 0}
_STEPS = ("nearest", "nearest-up", "previous", "next")


def _checked(original: Any, *args: Any) -> Any:
    return original(*map_leaves(concrete, args))


def _increasing(x: Any) -> Any:
    """Checked here too, so that a prepared function checks at each call."""
    if not np.all(x[1:] > x[:-1]):
        raise ValueError("`x` must be a strictly increasing sequence.")
    return x


@builtin.composite(interpolate.CubicSpline)
def _cubic_spline(
    x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> Any:
    x, y = floats(x), floats(y)
    plain = _checked(interpolate.CubicSpline, x, y, axis, bc_type, extrapolate)
    y = np.moveaxis(y, axis, 0)
    conditions = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
    c = _splines.cubic_coefficients(x, y, _splines.cubic_slopes(_increasing(x), y, conditions))
    return Piecewise(c, x, plain.extrapolate, plain.axis)


def _piecewise(p: Any) -> Piecewise:
    if not isinstance(p, interpolate.PPoly):
        raise unsupported(type(p), "a tracked query")
    return Piecewise(p.c, p.x, p.extrapolate, p.axis)


builtin.composite(interpolate.PPoly.__call__)(
    lambda self, x, nu=0, extrapolate=None: _piecewise(self)(x, nu, extrapolate)
)
builtin.composite(interpolate.PPoly.integrate)(
    lambda self, a, b, extrapolate=None: _piecewise(self).integrate(a, b, extrapolate)
)


@builtin.composite(interpolate.BSpline)
def _bspline(t: Any, c: Any, k: int, extrapolate: Any = True, axis: int = 0) -> Any:
    t, c = floats(t), floats(c)
    plain = _checked(interpolate.BSpline, t, c, k, extrapolate, axis)
    return Spline(t, np.moveaxis(c, axis, 0), plain.k, plain.extrapolate, plain.axis)


@builtin.composite(interpolate.BSpline.__call__)
def _call_bspline(self: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
    return Spline(self.t, self.c, self.k, self.extrapolate, self.axis)(x, nu, extrapolate)


@dataclass(eq=False)
class _Interp1d(Interpolant):
    x: Any
    y: Any
    kind: Any  # a degree, or one of _STEPS
    axis: int
    bounds_error: bool
    fill_value: Any

    def __call__(self, x: Any) -> Any:
        x, knots, y = as_array(x), self.x, np.moveaxis(self.y, self.axis, 0)
        q = np.ravel(x)
        below, above = q < knots[0], q > knots[-1]
        if self.bounds_error and np.any(below | above):
            raise ValueError("A value in x_new is outside the interpolation range.")
        values, fill = self._inside(y, q), self.fill_value
        if isinstance(fill, str):
            if self.kind in ("previous", "next"):
                undefined = below if self.kind == "previous" else above
                values = np.where(column(undefined, y), np.nan, values)
        elif not self.bounds_error:
            fills = fill if isinstance(fill, tuple) and len(fill) == 2 else (fill, fill)
            for outside, value in zip((below, above), fills, strict=True):
                values = np.where(column(outside, y), as_array(value).astype(values.dtype), values)
        return placed(values, x.shape, self.axis)

    def _inside(self, y: Any, q: Any) -> Any:
        x, kind = self.x, self.kind
        if kind in ("nearest", "nearest-up"):
            side: Any = "left" if kind == "nearest" else "right"
            return pick(y, np.searchsorted(x[1:] / 2 + x[:-1] / 2, q, side))
        if kind in ("previous", 0):
            return pick(y, np.searchsorted(x[1:], q, "right"))
        if kind == "next":
            return pick(y, np.searchsorted(x[:-1], q, "left"))
        if kind > 1:
            return _splines.spline_through(floats(x), floats(y), kind)(q)
        i = interval(x, q)
        start, low = pick(x, i), pick(y, i)
        return low + (pick(y, i + 1) - low) * column((q - start) / (pick(x, i + 1) - start), y)


@builtin.composite(interpolate.interp1d)
def _interp1d(
    x: Any,
    y: Any,
    kind: Any = "linear",
    axis: int = -1,
    copy: bool = True,
    bounds_error: Any = None,
    fill_value: Any = np.nan,
    assume_sorted: bool = False,
) -> Any:
    x, y = as_array(x), as_array(y)
    plain = _checked(
        interpolate.interp1d, x, y, kind, axis, True, bounds_error, fill_value, assume_sorted
    )
    y = y if y.dtype.kind in "fc" else floats(y)
    if not assume_sorted:
        order = np.argsort(x, kind="stable")
        x, y = pick(x, order), np.moveaxis(pick(np.moveaxis(y, axis, 0), order), 0, axis)
    elif copy:
        x, y = np.copy(x), np.copy(y)
    return _Interp1d(x, y, _DEGREES.get(kind, kind), plain.axis, plain.bounds_error, fill_value)


@builtin.composite(interpolate.interp1d.__call__)
def _call_interp1d(self: Any, x: Any) -> Any:
    if not isinstance(self, interpolate.interp1d):
        raise unsupported(type(self), "a tracked query")
    # The kind is not public, so find one that agrees at the knots and at 3 points between each two.
    knots, fill = self.x, self.fill_value
    probes = np.append(knots, knots[:-1] + np.diff(knots) * np.array([[0.25], [0.5], [0.75]]))
    if isinstance(fill, str):
        probes = np.append(probes, [knots[0] - 1, knots[-1] + 1])
    expected = self(probes)
    for kind in (*_DEGREES, *_STEPS, 4, 5):
        options = (self.axis, self.bounds_error, fill)
        try:
            twin = interpolate.interp1d(knots, self.y, kind, self.axis, False, *options[1:], True)
        except ValueError:  # too few knots, or repeated ones
            continue
        if np.array_equal(twin(probes), expected, equal_nan=True):
            return _Interp1d(knots, self.y, _DEGREES.get(kind, kind), *options)(x)
    raise unsupported(interpolate.interp1d, "a tracked query with this kind")


@dataclass(eq=False)
class _Grid(Interpolant):
    grid: tuple[Any, ...]
    values: Any
    method: str
    bounds_error: bool
    fill_value: Any

    def __call__(self, xi: Any, method: Any = None, *, nu: Any = None) -> Any:
        method, ndim = method or self.method, len(self.grid)
        if method not in ("linear", "nearest") or nu is not None:
            what = f"method={method!r}" if nu is None else "the argument nu"
            raise unsupported(interpolate.RegularGridInterpolator, what)
        if isinstance(xi, tuple) and len(xi) == 1:
            xi = xi[0]
        if isinstance(xi, tuple):
            xi = np.stack(np.broadcast_arrays(*map(floats, xi)), axis=-1)
        elif (xi := floats(xi)).ndim <= 1:
            xi = np.reshape(xi, (-1, ndim) if xi.ndim else (1,))
        if xi.shape[-1] != ndim:
            raise ValueError(f"The sample points have dimension {xi.shape[-1]}, not {ndim}.")
        outside: Any = False
        choices = []
        for knots, q in zip(self.grid, np.reshape(xi, (-1, ndim)).T, strict=True):
            outside = outside | (q < knots[0]) | (q > knots[-1])
            i = interval(knots, q)
            if len(knots) == 1:
                choices.append([(i, 1.0)])
                continue
            t = (q - pick(knots, i)) / pick(np.diff(knots), i)
            nearest = method == "nearest"
            choices.append([(i + (t > 0.5), 1.0)] if nearest else [(i, 1 - t), (i + 1, t)])
        if self.bounds_error and np.any(outside | np.any(np.isnan(xi))):
            raise ValueError("One of the requested xi is out of bounds.")
        table = np.reshape(self.values, (-1, *self.values.shape[ndim:]))
        total: Any = 0.0
        for corner in itertools.product(*choices):
            index, weight = 0, 1.0
            for knots, (i, share) in zip(self.grid, corner, strict=True):
                index, weight = index * len(knots) + i, weight * share
            total = total + pick(table, index) * (
                weight if method == "nearest" else column(weight, table)
            )
        if not self.bounds_error and self.fill_value is not None:
            total = np.where(column(outside, table), self.fill_value, total)
        total = np.where(column(np.any(np.isnan(xi), axis=-1), table), np.nan, total)
        return np.reshape(total, (*xi.shape[:-1], *table.shape[1:]))


@builtin.composite(interpolate.RegularGridInterpolator)
def _regular_grid(
    points: Any,
    values: Any,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: Any = np.nan,
) -> Any:
    grid, values = [floats(p) for p in points], as_array(values)
    _checked(interpolate.RegularGridInterpolator, grid, values, method, bounds_error, fill_value)
    for axis, knots in enumerate(grid):
        if knots[0] > knots[-1]:
            grid[axis], values = knots[::-1], np.flip(values, axis)
    return _Grid(tuple(map(_increasing, grid)), values, method, bounds_error, fill_value)


@builtin.composite(interpolate.RegularGridInterpolator.__call__)
def _call_grid(self: Any, xi: Any, method: Any = None, *, nu: Any = None) -> Any:
    grid = _Grid(self.grid, self.values, self.method, self.bounds_error, self.fill_value)
    return grid(xi, method, nu=nu)


@builtin.composite(interpolate.interpn)
def _interpn(
    points: Any,
    values: Any,
    xi: Any,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: Any = np.nan,
) -> Any:
    return _regular_grid(points, values, method, bounds_error, fill_value)(xi)
