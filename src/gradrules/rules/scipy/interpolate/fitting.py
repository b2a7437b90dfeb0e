"""The coefficients of a spline through data, or nearest to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.errors import NoRuleError
from gradrules.rules.scipy._formulas import column, rows_at
from gradrules.rules.scipy.interpolate.basis import BasisRows, design

UNDETERMINED = "a spline whose data do not determine all its coefficients"


@operation
def _solved(entries: Any, rows: Any, columns: Any, b: Any) -> Any:
    """Solve a sparse real system, whose repeated entries add up."""
    dtype = np.result_type(entries, b)
    matrix = scipy.sparse.csc_array((entries, (rows, columns)), (len(b), len(b)), dtype)
    try:
        factors = scipy.sparse.linalg.splu(matrix)
    except RuntimeError:
        raise NoRuleError(f"no derivative exists for {UNDETERMINED}. Use fewer knots.") from None
    return factors.solve(b.reshape(len(b), -1).astype(dtype)).reshape(b.shape)


@builtin.grad(_solved, linear_in=(3,))
def _solve_rule(entries: Any, rows: Any, columns: Any, b: Any) -> Any:
    x = _solved.bind(entries, rows, columns, b)

    def pullback(g: Any) -> Any:
        u, rest = _solved.bind(entries, columns, rows, g), tuple(range(1, b.ndim))
        in_entries = Thunk(lambda: -np.sum(rows_at(u, rows) * conjugate(rows_at(x, columns)), rest))
        return in_entries, None, None, u

    return x, pullback


def _triples(bands: Sequence[BasisRows]) -> list[Any]:
    """The entries, rows and columns of bands that lie one below the other."""
    parts, start = [], 0
    for columns, entries in bands:
        rows = np.broadcast_to(start + np.arange(entries.shape[1]), entries.shape)
        parts.append([np.ravel(part) for part in (entries, rows, columns)])
        start += entries.shape[1]
    return [np.concatenate(part) for part in zip(*parts, strict=True)]


def solution(bands: Sequence[BasisRows], y: Any) -> Any:
    return _solved.bind(*_triples(bands), y)


def least_squares(band: BasisRows, y: Any, size: int, w: Any = None) -> Any:
    """The coefficients that minimise the norm of `w * (band @ c - y)`."""
    m = len(y)
    if m == size:
        return solution([band], y)
    if w is not None:
        band, y = BasisRows(band.columns, band.entries * w), y * column(w, y)
    # The residuals are unknowns too, which spares the normal equations' squared condition number.
    entries, rows, columns = _triples([band])
    return _solved.bind(
        np.concatenate([np.ones(m), entries, entries]),
        np.concatenate([np.arange(m), rows, m + columns]),
        np.concatenate([np.arange(m), m + columns, rows]),
        np.concatenate([y, np.zeros((size, *y.shape[1:]))]),
    )[m:]


def curve(t: Any, k: int, x: Any, y: Any, w: Any = None, is_periodic: bool = False) -> Any:
    """The coefficients of the nearest spline on these knots."""
    size = len(t) - k - 1
    if not is_periodic:
        return least_squares(design(t, k, x), y, size, w)
    # The last point is the first again, and so are the last k coefficients.
    columns, entries = design(t, k, x[:-1])
    band, w = BasisRows(columns % (size - k), entries), None if w is None else w[:-1]
    return least_squares(band, y[:-1], size - k, w)[np.arange(size) % (size - k)]


def on_grid(knots: Sequence[Any], degrees: Sequence[int], grid: Sequence[Any], z: Any) -> Any:
    """The coefficients of the nearest tensor product, which are found one axis at a time."""
    for axis, (t, k, x) in enumerate(zip(knots, degrees, grid, strict=True)):
        z = np.moveaxis(curve(t, k, x, np.moveaxis(z, axis, 0)), 0, axis)
    return z
