"""The mathematics of B-splines, whose knots, coefficients and queries may all be tracked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.levels import Box
from gradrules.rules.scipy._formulas import column, rows_at


class BasisRows(NamedTuple):
    """A sparse matrix. Each of its rows is a column of these arrays; repeated entries add up."""

    columns: Any
    entries: Any

    def times(self, c: Any) -> Any:
        entries = np.reshape(self.entries, (*self.entries.shape, *[1] * (c.ndim - 1)))
        return np.sum(entries * rows_at(c, self.columns), axis=0)


def design(t: Any, k: int, q: Any, nu: int = 0) -> BasisRows:
    """For each query, the k + 1 B-splines that are not zero there, or their derivatives."""
    first = np.searchsorted(t[k + 1 : len(t) - k - 1], q, "right")
    columns = first + np.arange(k + 1)[:, None]
    near = rows_at(t, first + np.arange(2 * k + 1)[:, None])
    values: Any = np.full((1, len(q)), float(nu <= k))
    zero = np.zeros((1, len(q)))
    for degree in range(1, k + 1):
        low, high = near[k + 1 - degree : k + 1], near[k + 1 : k + 1 + degree]
        down, up = (-degree, degree) if degree > k - nu else (high - q, q - low)
        is_empty = high == low
        share = np.where(is_empty, 0, values / np.where(is_empty, 1, high - low))
        values = np.concatenate([down * share, zero]) + np.concatenate([zero, up * share])
    return BasisRows(columns, values)


def tensor_design(bands: Sequence[BasisRows], sizes: Sequence[int]) -> BasisRows:
    """The products of one basis function for each axis, for coefficients that are flattened."""
    columns, entries = bands[0]
    for band, size in zip(bands[1:], sizes[1:], strict=True):
        shape = (len(entries) * len(band.entries), entries.shape[1])
        columns = np.reshape(columns[:, None] * size + band.columns, shape)
        entries = np.reshape(entries[:, None] * band.entries, shape)
    return BasisRows(columns, entries)


def clamped(q: Any, t: Any, k: int) -> Any:
    """Queries moved into the base interval. One at its end keeps the slope from inside."""
    low, high = t[k], t[len(t) - k - 1]
    return np.where(q < low, low, np.where(q > high, high, q))


def blanked(values: Any, q: Any, low: Any, high: Any, filling: float = np.nan) -> Any:
    return np.where(column((q < low) | (q > high), values), filling, values)


def integral(t: Any, c: Any, k: int, a: Any, b: Any) -> Any:
    """From a to b, of a spline that is zero beyond its base interval."""
    n = len(t) - k - 1
    areas = np.cumsum(c[:n] * column(t[k + 1 :] - t[:n], c), axis=0) / (k + 1)
    areas = np.concatenate([np.zeros((1, *c.shape[1:])), areas])
    wider = np.concatenate([t[:1], t, t[-1:]])
    ends = design(wider, k + 1, clamped(np.stack([a, b]), t, k)).times(areas)
    return ends[1] - ends[0]


def with_ends(inner: Any, low: Any, high: Any, k: int) -> Any:
    """Knots with each end repeated."""
    return np.concatenate([low * np.ones(k + 1), inner, high * np.ones(k + 1)])


def not_a_knot(x: Any, k: int) -> Any:
    """The inner knots of the spline with as many coefficients as sites."""
    sites, cut = x if k % 2 else (x[1:] + x[:-1]) / 2, (k + 1) // 2
    return sites[cut : len(sites) - cut]


def periodic_knots(x: Any, k: int, inner: Any = None) -> Any:
    if inner is None:
        inner = x[1:-1] if k % 2 else (x[:-2] + x[1:-1]) / 2
    period = np.concatenate([x[:1], inner])
    turns, index = np.divmod(np.arange(-k, len(period) + k + 1), len(period))
    return period[index] + turns * (x[-1] - x[0])


def polished(roots: Any, residual: Callable[[Any, int], Any]) -> Any:
    """Constant roots, made functions of what `residual(x, order of derivative)` depends on.

    Each step of Newton's method doubles the number of derivatives that are right, and there is one
    for each level of nesting.
    """
    level = first = residual(roots, 0)
    roots = roots - first / residual(roots, 1)
    while isinstance(level, Box):
        level, roots = level._value, roots - residual(roots, 0) / residual(roots, 1)
    return roots
