"""`reduce`, `accumulate`, `reduceat`, `outer` and `at`, spelled in calls of their ufunc.

They are declared on first need, so any ufunc has them once it has a rule.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.arrays.protocols import into_plain
from gradrules.arrays.views import assign, getitem, write
from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, decide, is_object_array, is_tracked
from gradrules.core.operands import as_array, is_inexact
from gradrules.core.operation import Kink, operation
from gradrules.rules.numpy.common import unwrapped
from gradrules.rules.numpy.reductions import axes_of
from gradrules.traces.kinks import irregular

_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
}
_SCANS: dict[Any, Any] = {np.add: np.cumsum, np.multiply: np.cumprod}
_EXTREMES: tuple[Any, ...] = (np.maximum, np.minimum, np.fmax, np.fmin)
# These may be regrouped, which takes log(n) calls in place of n.
_ASSOCIATIVE = (np.logaddexp, np.logaddexp2, np.hypot)


def _on_ones(method: Any, a: Any, *args: Any, **options: Any) -> Any:
    """The call on ones, for NumPy's errors and the result's shape and dtype."""
    if options.get("initial") is not None:
        options["initial"] = 1
    with np.errstate(all="ignore"):
        ones = np.broadcast_to(np.ones((), a.dtype), a.shape)
        return method(ones, *args, **map_leaves(concrete, options))


def _to_front(a: Any, axes: tuple[int, ...]) -> Any:
    """`a` with those axes merged into the first."""
    rest = [i for i in range(a.ndim) if i not in axes]
    shape = math.prod(a.shape[i] for i in axes), *[a.shape[i] for i in rest]
    return np.reshape(np.transpose(a, [*axes, *rest]), shape)


def _from_front(a: Any, axis: int) -> Any:
    return np.copy(np.transpose(a, [*range(1, axis + 1), 0, *range(axis + 1, a.ndim)]), "C")


def _reduce(ufunc: Any, array: Any, axis: Any = 0, **options: Any) -> Any:
    a = as_array(array)
    axis = None if not a.ndim and axis in (0, -1) else axis
    if options.get("dtype") is None:
        options.pop("dtype", None)
    if ufunc in _REDUCTIONS and "dtype" not in options:
        return _REDUCTIONS[ufunc](a, axis, **options)
    form = _on_ones(ufunc.reduce, a, axis, **options)
    if not is_inexact(form):
        return operation(ufunc.reduce).run_whole((a, axis), options)
    a = a.astype(options.pop("dtype", form.dtype), copy=False)
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](a, axis, **options)
    axes = axes_of(a, axis)
    rows, mask = _to_front(a, axes), options.get("where", True)
    if mask is not True:
        mask = _to_front(np.broadcast_to(as_array(mask), a.shape), axes)
    if (start := options.get("initial", ufunc.identity)) is not None:
        start = np.broadcast_to(as_array(start).astype(form.dtype), (1, *rows.shape[1:]))
        rows = np.concatenate([start, rows])
        if mask is not True:
            mask = np.concatenate([np.ones(start.shape, bool), mask])
    return unwrapped(np.copy(np.reshape(_fold(ufunc, rows, mask), form.shape)))


def _fold(ufunc: Any, rows: Any, mask: Any) -> Any:
    """Combine the rows where `mask` holds, as it does throughout the first."""
    if ufunc in (np.fmax, np.fmin):
        valid = (rows == rows) & mask
        extreme, worst = (np.max, -np.inf) if ufunc is np.fmax else (np.min, np.inf)
        return np.where(np.any(valid, 0), extreme(np.where(valid, rows, worst), 0), rows[0])
    if ufunc in _ASSOCIATIVE:
        rows = rows if mask is True else np.where(mask, rows, ufunc.identity)
        while half := len(rows) // 2:
            pairs = ufunc(rows[:half], rows[half : 2 * half])
            rows = np.concatenate([pairs, rows[-1:]]) if len(rows) % 2 else pairs
        return rows[0]
    total = rows[0]
    for i in range(1, len(rows)):
        step = ufunc(total, rows[i])
        total = step if mask is True else np.where(mask[i], step, total)
    return total


def _accumulate(ufunc: Any, array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    a = as_array(array)
    if ufunc in _SCANS and a.ndim and type(axis) is int:
        return _SCANS[ufunc](a, axis, dtype)
    form = _on_ones(ufunc.accumulate, a, axis, dtype)
    if not is_inexact(form) or not form.size:
        return operation(ufunc.accumulate).run_whole((a, axis, dtype), {})
    (axis,) = axes_of(a, axis)
    rows = _to_front(a.astype(form.dtype, copy=False), (axis,))
    if ufunc in _SCANS:
        rows = _SCANS[ufunc](rows, 0)
    elif ufunc in _EXTREMES:
        rows = operation(ufunc.accumulate).bind(rows)
    elif ufunc in _ASSOCIATIVE:
        for step in _doublings(len(rows)):
            rows = np.concatenate([rows[:step], ufunc(rows[:-step], rows[step:])])
    else:
        totals = [rows[0]]
        for i in range(1, len(rows)):
            totals.append(ufunc(totals[-1], rows[i]))
        rows = np.stack(totals)
    return _from_front(rows, axis)


def _doublings(n: int) -> list[int]:
    return [2**k for k in range((n - 1).bit_length())]


def _sums_within_runs(values: Any, y: Any) -> Any:
    """Running sums along the first axis, which start again wherever the monotonic `y` changes."""
    for step in _doublings(len(y)):
        earlier = np.where(y[step:] == y[:-step], values[:-step], 0)
        values = np.concatenate([values[:step], values[step:] + earlier])
    return values


def _running_extreme(method: Any) -> None:
    def to_the_end_of_the_run(values: Any, y: Any) -> Any:
        return _sums_within_runs(values[::-1], y[::-1])[::-1]

    def chosen(live: Any, a: Any) -> tuple[Any, ...]:
        y = method(a)
        return (((a == y) | (y != y)) & (to_the_end_of_the_run(live.astype(float), y) != 0),)

    def is_shared(y: Any, a: Any) -> Any:
        return _sums_within_runs((a == y).astype(int), y) > 1

    def shared_unevenly(y: Any, a: Any) -> Any:
        return y + _sums_within_runs(np.where(a == y, (a - y) * irregular(a.shape, a.dtype), 0), y)

    @builtin.grad(
        method, selects=True, pull_mask=chosen, kink=Kink(is_shared, other=shared_unevenly)
    )
    def rule(a: Any) -> Any:
        y = method(a)

        def pullback(g: Any) -> Any:
            ties = _sums_within_runs((a == y).astype(g.dtype), y)
            shares = to_the_end_of_the_run(g / ties, y)
            return (np.where(a == y, shares, np.where(y != y, y, 0)),)

        return y, pullback


def _reduceat(ufunc: Any, array: Any, indices: Any, axis: Any = 0, dtype: Any = None) -> Any:
    a, indices = as_array(array), map_leaves(decide, indices)
    form = _on_ones(ufunc.reduceat, a, indices, axis, dtype)
    if not is_inexact(form) or not form.size:
        return operation(ufunc.reduceat).run_whole((a, indices, axis, dtype), {})
    (axis,) = axes_of(a, axis)
    rows = _to_front(a.astype(form.dtype, copy=False), (axis,))
    starts = np.asarray(indices, np.intp)
    lengths = np.maximum(np.diff(starts, append=len(rows)), 1)
    if ufunc is np.add:
        segment = np.repeat(np.arange(len(starts)), lengths)
        source = np.arange(len(segment)) + (starts + lengths - np.cumsum(lengths))[segment]
        totals = np.zeros((len(starts), *rows.shape[1:]), form.dtype)
        return _from_front(assign(totals, segment, rows[source], add=True), axis)
    pairs = zip(starts, lengths, strict=True)
    parts = [ufunc.reduce(rows[i : i + n]) if n > 1 else rows[i] for i, n in pairs]
    return _from_front(np.stack(parts), axis)


def _outer(ufunc: Any, a: Any, b: Any, **options: Any) -> Any:
    if options.get("where", True) is not True:
        raise unsupported(ufunc.outer, "where=")
    a, b = as_array(a), as_array(b)
    return ufunc(np.reshape(a, a.shape + (1,) * b.ndim), b, **options)


def _at(ufunc: Any, target: Any, index: Any, *operands: Any) -> None:
    operands = tuple(map(as_array, operands))
    if not isinstance(target, np.ndarray):
        raise TypeError("first operand must be array")
    if not isinstance(target, Box):
        if is_object_array(target):
            operands = tuple(np.asarray(b, dtype=object) for b in operands)
        elif any(map(is_tracked, operands)):
            raise into_plain()
        ufunc.at(target, *map_leaves(decide, (index, *operands)))
    elif ufunc in (np.add, np.subtract) and np.can_cast(operands[0].dtype, target.dtype):
        b = operands[0].astype(target.dtype, copy=False)
        write(target, index, b if ufunc is np.add else -b, add=True)
    else:
        _at_in_rounds(ufunc, target, index, operands)


def _at_in_rounds(ufunc: Any, target: Any, index: Any, operands: tuple[Any, ...]) -> None:
    positions = as_array(getitem(np.arange(target.size).reshape(target.shape), index))
    # Copies, since an operand may overlap the target.
    flat = [np.copy(np.reshape(np.broadcast_to(b, positions.shape), -1)) for b in operands]
    target = target if target.ndim else target[None]
    for which, place in operation(rounds).run_whole((positions, target.shape), {}):
        result = ufunc(getitem(target, place), *[getitem(b, which) for b in flat])
        write(target, place, result.astype(target.dtype, copy=False))


def rounds(positions: Any, shape: tuple[int, ...]) -> list[Any]:
    """Flat positions in groups with no repeats: each one's members, and their index in `shape`."""
    positions = np.ravel(positions)
    order = np.argsort(positions, kind="stable")
    repeats = np.arange(order.size) - np.searchsorted(positions[order], positions[order])
    groups = np.split(order[np.argsort(repeats)], np.cumsum(np.bincount(repeats))[:-1])
    return [(group, np.unravel_index(positions[group], shape)) for group in groups if group.size]


_METHODS: dict[str, Callable[..., Any]] = {
    "reduce": _reduce,
    "accumulate": _accumulate,
    "reduceat": _reduceat,
    "outer": _outer,
    "at": _at,
}


def declare(ufunc: np.ufunc, name: str) -> None:
    if name in _METHODS:
        definition = functools.partial(_METHODS[name], ufunc)
        is_constant = operation(ufunc).traits.constant
        is_spelled = name != "at" and (name == "reduceat" or ufunc not in (np.add, np.multiply))
        traits = {"constant": is_constant, "asks_layout": is_spelled and not is_constant}
        builtin.composite(getattr(ufunc, name), **traits)(definition)


for _ufunc in _EXTREMES:
    _running_extreme(_ufunc.accumulate)
