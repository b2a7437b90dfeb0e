"""The kernels under `RegularGridInterpolator`, `interpn` and `NdBSpline`."""

import itertools
from typing import Any

import numpy as np
from scipy import interpolate

from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.rules.scipy._formulas import doubles, fill, on_copies, rows_at, with_formula
from gradrules.rules.scipy.interpolate.basis import design, not_a_knot, tensor_design, with_ends
from gradrules.rules.scipy.interpolate.bsplines import compiled
from gradrules.rules.scipy.interpolate.fitting import on_grid

_MAKE: Any = builtin.optional("scipy.interpolate._ndbspline", "make_ndbspl")


def _of_grids(name: str) -> Any:
    return builtin.optional("scipy.interpolate._rgi", name)


@builtin.composite(_of_grids("_ndim_coords_from_arrays"))
def as_points(points: Any, ndim: int | None = None) -> Any:
    """Points along the last axis, from those or from a tuple of their coordinates."""
    if isinstance(points, tuple) and len(points) == 1:
        (points,) = points
    if isinstance(points, tuple):
        return np.stack(np.broadcast_arrays(*map(doubles, points)), axis=-1)
    points = as_array(points)
    return np.reshape(points, (-1, ndim or 1)) if points.ndim == 1 else points


@builtin.composite(_of_grids("find_indices"))
def _cells(grid: Any, points: Any) -> Any:
    """Each point's cell along each axis, and how far through it the point is."""
    cells, shares = [], []
    for x, q in zip(grid, points, strict=True):
        i = np.searchsorted(x[1:-1], q, "right") - (len(x) == 1)
        cells.append(i)
        if len(x) == 1:
            shares.append(np.where(np.isnan(q), np.nan, 0.0))
        else:
            shares.append((q - rows_at(x, i)) / rows_at(np.diff(x), i))
    return np.stack(cells), np.stack(shares)


@builtin.composite(_of_grids("evaluate_linear_2d"))
def _bilinear(values: Any, cells: Any, shares: Any, grid: Any, out: Any) -> Any:
    table, terms = np.ravel(values), []
    sides = [
        [(i, 1 - t), (i + 1, t)] if len(x) > 1 else [(0, 1 + 0 * t)]
        for x, i, t in zip(grid, cells, shares, strict=True)
    ]
    for (i, u), (j, v) in itertools.product(*sides):
        terms.append(rows_at(table, i * values.shape[1] + j) * u * v)
    return sum(terms[1:], terms[0])


@builtin.composite(compiled("evaluate_ndbspline"))
def _tensor_product(
    points: Any,
    knots: Any,
    counts: Any,
    degrees: Any,
    nu: Any,
    extrapolate: bool,
    c: Any,
    columns: int,
    strides: Any,
    corners: Any,
    out: Any = None,
) -> Any:
    bands, sizes, has_value = [], [], True
    for q, t, n, k, order in zip(points.T, knots, counts, map(int, degrees), nu, strict=True):
        sizes.append(size := int(n) - k - 1)
        bands.append(design(t[: int(n)], k, q, int(order)))
        has_value = has_value & (~np.isnan(q) if extrapolate else (q >= t[k]) & (q <= t[size]))
    values = tensor_design(bands, sizes).times(np.reshape(c, (-1, columns)))
    values = np.where(np.reshape(has_value, (-1, 1)), values, np.nan)
    return values if out is None else fill(out, values)


def _coefficients(*args: Any, **kwargs: Any) -> Any:
    return _MAKE(*args, **kwargs).c


@builtin.composite(_MAKE)  # the derivative is the exact spline's, whatever the solver's tolerance
def _through_grid(points: Any, values: Any, k: Any = 3, **solver: Any) -> Any:
    theirs = on_copies(_coefficients, points, values, k, **solver)
    grid, degrees = list(map(doubles, points)), np.broadcast_to(k, len(points)).tolist()
    knots = [
        with_ends(not_a_knot(x, k), x[0], x[-1], k) for x, k in zip(grid, degrees, strict=True)
    ]
    c = with_formula(theirs, on_grid(knots, degrees, grid, doubles(values)))
    return Overdubbed(interpolate.NdBSpline)(tuple(knots), c, tuple(degrees))
