"""Evenly spaced values between bounds that may be tracked."""

import operator
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.levels import concrete
from gradrules.core.operands import as_array, as_operand
from gradrules.rules.numpy.common import cast, with_leading_axes


def _with_row(rows: Any, position: int, row: Any) -> Any:
    """A bound, put in exactly."""
    chosen = np.arange(len(rows)) == position
    return np.where(chosen.reshape(-1, *[1] * (rows.ndim - 1)), row, rows)


def _delivered(rows: Any, axis: int, dtype: Any) -> Any:
    result = rows if axis == 0 else np.moveaxis(rows, 0, axis)
    return cast(result, dtype)


@builtin.composite(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    np.empty(0, device=device)
    if (num := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    start, stop = as_operand(start), as_operand(stop)
    common = np.result_type(concrete(start), concrete(stop), 1.0)
    start, stop = (as_array(bound).astype(common, copy=False) for bound in (start, stop))
    span, intervals = stop - start, num - 1 if endpoint else num
    step = span / intervals if intervals > 0 else np.nan
    counts = np.arange(num, dtype=common).reshape(-1, *[1] * span.ndim)
    rows = counts * (step if intervals > 0 else span) + start
    if endpoint and num > 1:
        rows = _with_row(rows, num - 1, stop)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        rows = np.floor(rows)
    result = _delivered(rows, axis, dtype)
    return (result, step) if retstep else result


@builtin.composite(np.logspace)
def _logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop, base = map(as_operand, (start, stop, base))
    if ndim := np.ndim(base):
        ndim = max(ndim, np.ndim(start), np.ndim(stop))
        start, stop, base = (with_leading_axes(as_array(a), ndim) for a in (start, stop, base))
    elif not isinstance(concrete(base), (float, int)):
        start, stop = as_array(start), as_array(stop)  # NumPy makes arrays of all three
    return _delivered(np.power(base, np.linspace(start, stop, num, endpoint)), axis, dtype)


@builtin.composite(np.geomspace)
def _geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop = as_array(start), as_array(stop)
    if np.any(start == 0) or np.any(stop == 0):
        raise ValueError("Geometric sequence cannot include zero")
    common = np.result_type(concrete(start), concrete(stop), 1.0, np.zeros((), dtype))
    start, stop = start.astype(common), stop.astype(common)
    # Turned onto the positive axis, the logarithms keep clear of their branch cut.
    turn = start / np.abs(start) if common.kind == "c" else np.sign(start)
    start, stop = start / turn, stop / turn
    rows = _with_row(np.logspace(np.log10(start), np.log10(stop), num, endpoint), 0, start)
    if endpoint and num > 1:
        rows = _with_row(rows, num - 1, stop)
    return _delivered(rows * turn, axis, dtype)
