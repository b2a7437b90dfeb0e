"""Sorting, and sets of values. Equal elements share their cotangents evenly."""

from typing import Any

import numpy as np

from gradrules.arrays.views import getitem
from gradrules.core import builtin
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.program.engines.native.sequences import lower_means_of_runs, lower_sort
from gradrules.rules.numpy.common import UNSET, cast, flat_or_along, on_values

builtin.constant(np.argpartition, np.lexsort, np.digitize, np.isin)
builtin.constant(vars(np).get("in1d"))
builtin.refuse(
    "a common value belongs to both arrays, so its derivative is ambiguous. Write "
    "np.unique(a[np.isin(a, b)]) to take it from a.",
    np.intersect1d,
)


def pick(rows: Any, index: Any) -> Any:
    """The elements of each row at that row of `index`."""
    grids = np.indices((*rows.shape[:-1], 1), sparse=True)[:-1]
    return getitem(rows, (*grids, index))


def means_of_runs(a: Any, ordered: Any) -> Any:
    """Each row of `a`, averaged over the runs in which `ordered` repeats a value."""
    first = np.ones(a.shape, bool)
    first[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    if first.all():
        return a.copy()
    starts = np.flatnonzero(first)
    counts = np.diff(starts, append=a.size)
    means = (np.add.reduceat(a.ravel(), starts) / counts).astype(a.dtype)
    return np.repeat(means, counts).reshape(a.shape)


MEANS_OF_RUNS = operation(means_of_runs)


def _whole_runs(live: Any, a: Any, ordered: Any) -> tuple[Any, ...]:
    return MEANS_OF_RUNS.bind(live.astype(float), ordered) != 0, None


@builtin.grad(MEANS_OF_RUNS, linear_in=(0,), pull_mask=_whole_runs, lower=lower_means_of_runs)
def _means_of_runs(a: Any, ordered: Any) -> Any:
    return MEANS_OF_RUNS.bind(a, ordered), lambda g: (MEANS_OF_RUNS.bind(g, ordered), None)


def _reordering(function: Any) -> None:
    def undo(g: Any, a: Any, y: Any, axis: int) -> Any:
        """Take `g` from the order of `y` to that of `a`, by way of the sorted order."""
        g, a, y = (np.swapaxes(v, axis, -1) for v in (g, a, y))
        if function is not np.sort:
            order = np.argsort(y)
            g, y = pick(g, order), pick(y, order)
        ranks = np.argsort(np.argsort(a))
        return np.swapaxes(pick(MEANS_OF_RUNS.bind(g, y), ranks), axis, -1)

    def sources(live: Any, a: Any, *, axis: int, **options: Any) -> tuple[Any, ...]:
        return (undo(live.astype(float), a, function(a, axis=axis, **options), axis) != 0,)

    @builtin.grad(function, pull_mask=sources)
    def rule(a: Any, *, axis: int, **options: Any) -> Any:
        value = function(a, axis=axis, **options)
        return value, lambda g: (undo(g, a, value, axis),)


_reordering(np.sort)
_reordering(np.partition)
builtin.describe(np.sort, np.argsort, lower=lower_sort)


@builtin.composite(np.sort)
def _sort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: Any = UNSET,
) -> Any:
    a, axis = flat_or_along(a, axis)
    newer = {} if descending is UNSET else {"descending": descending}
    np.sort(np.zeros(0), kind=kind, order=order, stable=stable, **newer)  # for NumPy's errors
    if newer and descending:
        reverse = np.negative if a.dtype.kind in "fc" else np.invert  # NaN stays last
        return reverse(np.sort(reverse(a), axis, kind, stable=stable))
    return operation(np.sort).bind(a, axis=axis, kind=kind, stable=stable)


@builtin.composite(np.partition)
def _partition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> Any:
    a, axis = flat_or_along(a, axis)
    return operation(np.partition).bind(a, kth=as_array(kth), axis=axis, kind=kind, order=order)


@builtin.composite(np.sort_complex)
def _sort_complex(a: Any) -> Any:
    a = as_array(a)
    return cast(np.sort(a), np.sort_complex(np.zeros(0, a.dtype)).dtype)


def representatives(a: Any, index: Any, inverse: Any, counts: Any) -> Any:
    """One of each group of equal entries along the first axis."""
    return a[index]


REPRESENTATIVES = operation(representatives)


def _whole_groups(live: Any, a: Any, index: Any, inverse: Any, counts: Any) -> tuple[Any, ...]:
    return getitem(live, inverse), None, None, None


@builtin.grad(REPRESENTATIVES, pull_mask=_whole_groups)
def _representatives(a: Any, index: Any, inverse: Any, counts: Any) -> Any:
    def pullback(g: Any) -> Any:
        shares = g / np.reshape(counts, (len(counts), *[1] * (a.ndim - 1))).astype(g.dtype)
        return getitem(shares, inverse), None, None, None

    return REPRESENTATIVES.bind(a, index, inverse, counts), pullback


@builtin.composite(np.unique)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    **options: Any,
) -> Any:
    wanted = (return_index, return_inverse, return_counts)
    if not is_tracked(ar := as_array(ar)):
        return on_values(np.unique, ar, *wanted, axis, **options)
    _, index, inverse, counts = on_values(np.unique, ar, True, True, True, axis, **options)
    entries = np.ravel(ar) if axis is None else np.swapaxes(ar, axis, 0)
    values = REPRESENTATIVES.bind(entries, index, np.ravel(inverse), counts)
    values = values if axis is None else np.swapaxes(values, axis, 0)
    extras = [x for x, wish in zip((index, inverse, counts), wanted, strict=True) if wish]
    return (values, *extras) if extras else values


def _unique_with(function: Any, *wanted: Any) -> None:
    result = type(function(np.zeros(1)))

    @builtin.composite(function)
    def form(x: Any) -> Any:
        found = np.unique(as_array(x), *wanted, equal_nan=False)
        return result(*found) if wanted else found


_unique_with(np.unique_all, True, True, True)
_unique_with(np.unique_counts, False, False, True)
_unique_with(np.unique_inverse, False, True)
_unique_with(np.unique_values)


@builtin.composite(np.union1d)
def _union1d(ar1: Any, ar2: Any) -> Any:
    return np.unique(np.concatenate((as_array(ar1), as_array(ar2)), axis=None))


@builtin.composite(np.setdiff1d)
def _setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    ar1 = np.ravel(as_array(ar1)) if assume_unique else np.unique(as_array(ar1))
    return getitem(ar1, np.isin(ar1, as_array(ar2), invert=True))


@builtin.composite(np.setxor1d)
def _setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    sets = [as_array(ar) if assume_unique else np.unique(as_array(ar)) for ar in (ar1, ar2)]
    found = np.unique_counts(np.concatenate(sets, axis=None))
    return getitem(found.values, found.counts == 1)
