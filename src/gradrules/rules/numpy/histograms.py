"""Counting into bins. Counts are steps in the data; they vary smoothly with weights and edges."""

import math
from typing import Any

import numpy as np

from gradrules.arrays.views import assign
from gradrules.core import builtin
from gradrules.core.levels import holds_tracked, is_tracked
from gradrules.core.operands import as_array
from gradrules.rules.numpy.common import cast, on_values


def _optional(value: Any) -> Any:
    return None if value is None else as_array(value)


@builtin.composite(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    x, weights = as_array(x), _optional(weights)
    totals = on_values(np.bincount, x, weights, minlength)
    if not is_tracked(weights):
        return totals
    return assign(np.zeros(totals.shape), cast(x, np.intp), cast(weights, float), add=True)


def _edges(found: Any, data: Any, bins: Any, limits: Any) -> Any:
    """The edges that NumPy `found`, as a function of what they were made from."""
    if not isinstance(bins, str) and np.ndim(bins):
        return np.copy(as_array(bins)) if holds_tracked(bins) else found
    if limits is None and data.size and is_tracked(data):
        low, high = np.min(data), np.max(data)
    elif holds_tracked(limits):
        low, high = limits
    else:
        return found
    margin = cast(as_array(low == high), found.dtype) / 2
    return cast(np.linspace(low - margin, high + margin, len(found)), found.dtype)


def _weighed(counts: Any, columns: Any, edges: Any, weights: Any) -> Any:
    """The total weight in each bin, with one more bin on each side for what falls outside."""
    if not is_tracked(weights):
        return counts
    index = tuple(
        np.searchsorted(e, column, "right") - (column == e[-1]).astype(np.intp)
        for column, e in zip(columns, edges, strict=True)
    )
    totals = np.zeros([n + 2 for n in counts.shape], counts.dtype)
    totals = assign(totals, index, cast(weights, counts.dtype), add=True)
    return np.copy(totals[(slice(1, -1),) * len(index)])


def _density(counts: Any, edges: Any) -> Any:
    widths = [
        np.reshape(cast(e[1:] - e[:-1], float), (-1, *[1] * (len(edges) - 1 - i)))
        for i, e in enumerate(edges)
    ]
    return counts / math.prod(widths) / np.sum(counts)


@builtin.composite(np.histogram_bin_edges)
def _histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    a = as_array(a)
    return _edges(on_values(np.histogram_bin_edges, a, bins, range, weights), a, bins, range)


@builtin.composite(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    a, weights = as_array(a), _optional(weights)
    counts, found = on_values(np.histogram, a, bins, range, None, weights)
    counts = _weighed(counts, [np.ravel(a)], [found], None if weights is None else weights.ravel())
    edges = _edges(found, a, bins, range)
    return _density(counts, [edges]) if density else counts, edges


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or np.ndim(value) > 0


@builtin.composite(np.histogramdd)
def _histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    is_table = len(getattr(sample, "shape", ())) == 2
    sample, weights = as_array(sample), _optional(weights)
    columns = np.transpose(sample) if is_table else sample if sample.ndim > 1 else sample[None]
    counts, found = on_values(np.histogramdd, np.transpose(columns), bins, range, None, weights)
    counts = _weighed(counts, columns, found, weights)
    edges = [
        _edges(
            e,
            columns[i],
            bins[i] if _is_sequence(bins) else bins,
            None if range is None else range[i],
        )
        for i, e in enumerate(found)
    ]
    return _density(counts, edges) if density else counts, edges


@builtin.composite(np.histogram2d)
def _histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if len(x) != len(y):
        raise ValueError("x and y must have the same length.")
    if _is_sequence(bins) and len(bins) not in (1, 2):
        bins = [bins, bins]
    counts, edges = _histogramdd([x, y], bins, range, density, weights)
    return counts, *edges
