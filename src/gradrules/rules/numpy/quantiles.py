"""Medians and quantiles, with and without NaN, as picks from sorted rows."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.levels import concrete, is_tracked
from gradrules.core.operands import as_array, as_operand
from gradrules.rules.numpy.common import cast, inexact
from gradrules.rules.numpy.moments import aligned_weights
from gradrules.rules.numpy.reductions import as_rows, axes_of, keeps, kept_shape
from gradrules.rules.numpy.sorting import pick
from gradrules.traces.kinks import note_tie

# Hyndman and Fan's plotting positions (1996), as alpha and beta.
_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# A tie goes to the even observation. NumPy 2.0.0 counts them from 0, and later versions from 1.
_TIES_FROM_ONE = np.quantile([0, 1, 2, 3], 0.375, method="closest_observation") == 1
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


class _Sample:
    """The sorted slices of an array. Only the first `n` of each row count, since NaN sorts last."""

    def __init__(self, a: Any, axis: Any, skip_nan: bool) -> None:
        self.shape, self.axes = a.shape, axes_of(a, axis)
        self.unsorted = as_rows(a, self.axes)
        self.rows = np.sort(self.unsorted)
        self.n = self.rows.shape[-1]
        self.has_nan = None  # for each row, unless NaN is skipped or cannot occur
        if a.dtype.kind in "fc" and skip_nan:
            self.n = np.sum(self.rows == self.rows, -1, keepdims=True)
        elif a.dtype.kind in "fc":
            self.has_nan = np.isnan(self.rows[..., -1:])

    def at(self, position: Any) -> Any:
        index = np.maximum(np.minimum(position, self.n - 1), 0)
        return pick(self.rows, np.reshape(index, np.shape(index) or 1).astype(np.intp))

    def between(self, below: Any, fraction: Any) -> Any:
        low, high = self.at(below), self.at(below + 1)
        step = high - low
        return np.where(fraction < 0.5, low + step * fraction, high - step * (1 - fraction))

    def result(self, y: Any, leading: tuple[int, ...], keepdims: Any) -> Any:
        """From one row of answers for each slice."""
        if self.has_nan is not None:
            y = y * np.where(self.has_nan, np.nan, 1).astype(y.dtype)
        shape = kept_shape(self.shape, self.axes) if keeps(keepdims) else y.shape[:-1]
        y = np.reshape(np.transpose(y, (-1, *range(y.ndim - 1))), (*leading, *shape))
        return y if y.shape else y[()]


def _median(function: Any, skip_nan: bool) -> None:
    @builtin.composite(function)
    def form(
        a: Any,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        keepdims: Any = False,
    ) -> Any:
        a = as_array(a)
        if not a.size:
            return np.mean(a, axis, keepdims=keepdims)
        sample = _Sample(inexact(a), axis, skip_nan)
        low, high = sample.at((sample.n - 1) // 2), sample.at(sample.n // 2)
        return sample.result(np.where(sample.n % 2 == 1, low, (low + high) / 2), (), keepdims)


def _interpolated(sample: _Sample, position: Any) -> Any:
    if not is_tracked(position):
        return sample.between(np.floor(position), position - np.floor(position))
    # On an element there is a kink, so the slopes on its two sides are averaged.
    sides = [np.floor(position), np.ceil(position) - 1]
    inside = (position >= 0) & (position <= sample.n - 1)
    sides = [np.where(inside, np.maximum(np.minimum(k, sample.n - 2), 0), k) for k in sides]
    right, left = (sample.between(k, position - k) for k in sides)
    mean = right + (left - right) / 2
    note_tie(mean, lambda: (right, sides[0] != sides[1]))
    return mean


def _unweighted(sample: _Sample, q: Any, method: str) -> Any:
    n = sample.n if type(sample.n) is int or q.dtype.kind != "f" else cast(sample.n, q.dtype)
    if method == "linear":
        return _interpolated(sample, (n - 1) * q)
    if method in _POSITIONS:
        alpha, beta = _POSITIONS[method]
        return _interpolated(sample, n * q + (alpha + q * (1 - alpha - beta)) - 1)
    if method in _ROUNDINGS:
        return sample.at(_ROUNDINGS[method]((n - 1) * q))
    if method == "inverted_cdf":
        return sample.at(np.ceil(n * q - 1))
    if method == "closest_observation":
        return sample.at(np.rint(n * q) - 1 if _TIES_FROM_ONE else np.rint(n * q - 1))
    position = (n - 1) * q if method == "midpoint" else n * q - 1
    below = np.floor(position)
    on_element, otherwise = (0, 0.5) if method == "midpoint" else (0.5, 1)
    return sample.between(below, np.where(position == below, on_element, otherwise))


def _weighted(sample: _Sample, q: Any, weights: Any, skip_nan: bool) -> Any:
    if np.any(weights < 0):
        raise ValueError("Weights must be non-negative.")
    weights = as_rows(np.broadcast_to(weights, sample.shape), sample.axes)
    weights = pick(weights, np.argsort(sample.unsorted))
    if skip_nan:
        weights = np.where(np.isnan(sample.rows), 0, weights)
    cdf = np.cumsum(weights, -1, float)
    total = np.where(sample.n == 0, 1, cdf[..., -1:])
    if not np.all(np.isfinite(total) & (total > 0)):
        raise ValueError("Weights included NaN, inf or were all zero.")
    cdf = cast(cdf / total, q.dtype if q.dtype.kind == "f" else None)[..., None]
    return sample.at(np.sum((cdf < q) | (cdf == 0), -2))


def _quantile(function: Any, whole: int, skip_nan: bool) -> None:
    @builtin.composite(function)
    def form(
        a: Any,
        q: Any,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: Any = False,
        *,
        weights: Any = None,
    ) -> Any:
        a, q = as_array(a), as_operand(q)
        # A call on a stand-in gives NumPy's dtype, and its errors about the other arguments.
        blank = concrete(q)
        blank = np.zeros_like(blank) if type(blank) is np.ndarray else type(blank)(0)
        ones = None if weights is None else np.ones(1)
        dtype = function(np.zeros(1, a.dtype), blank, method=method, weights=ones).dtype
        q = as_array(q) if whole == 1 else as_array(q) / whole
        if not np.all((q >= 0) & (q <= 1)):
            kind = "Quantiles" if whole == 1 else "Percentiles"
            raise ValueError(f"{kind} must be in the range [0, {whole}]")
        if skip_nan and not a.size:
            return np.mean(a, axis, keepdims=keepdims)
        sample = _Sample(a, axis, skip_nan)
        if weights is None:
            y = _unweighted(sample, np.ravel(q), method)
        else:
            weights = aligned_weights(as_array(weights), a, axis)
            y = _weighted(sample, np.ravel(q), weights, skip_nan)
        return sample.result(cast(y, dtype), q.shape, keepdims)


_median(np.median, skip_nan=False)
_median(np.nanmedian, skip_nan=True)
_quantile(np.quantile, 1, skip_nan=False)
_quantile(np.nanquantile, 1, skip_nan=True)
_quantile(np.percentile, 100, skip_nan=False)
_quantile(np.nanpercentile, 100, skip_nan=True)
