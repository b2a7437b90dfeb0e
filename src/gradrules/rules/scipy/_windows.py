"""Sliding a window over an array, which is what the filters of `ndimage` and `signal` do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.rules.numpy.common import on_values
from gradrules.rules.scipy._formulas import rows_at
from gradrules.traces.kinks import note_tie


def extended(x: Any, widths: Sequence[tuple[int, int]], mode: Any, constant: Any = 0) -> Any:
    """`np.pad`, also of a plain array with a tracked constant."""
    if mode != "constant":
        return np.pad(x, widths, mode)
    inside = np.pad(np.ones(x.shape, bool), widths)
    return np.where(inside, np.pad(x, widths), as_array(constant).astype(x.dtype))


def windows(x: Any, footprint: Any) -> Any:
    """What lies under each element of a footprint, at each place where the footprint fits."""
    counts = np.subtract(x.shape, footprint.shape) + 1
    corners = np.argwhere(footprint)
    return np.stack([x[tuple(map(slice, c.tolist(), (c + counts).tolist()))] for c in corners])


def _holders(values: Any, sources: Any, footprint: Any, rank: int) -> tuple[Any, Any]:
    """Which source has the rank in each window, if ties go by their numbers, or against them."""
    near = windows(sources, footprint)
    orders = (np.lexsort((keys, values[near]), axis=0)[rank, None] for keys in (near, -near))
    first, second = (np.take_along_axis(near, order, axis=0)[0] for order in orders)
    return first, second


def ranked(x: Any, footprint: Any, rank: int, widths: Any, mode: str, constant: Any = 0) -> Any:
    """The element of this rank in each window of the extended array.

    A window may hold the constant, or one element, many times. A tie with another is then no kink
    if the rank falls on those copies in any order, so the slope is not shared as in a sort.
    """
    values = np.append(np.ravel(x), as_array(constant).astype(x.dtype))
    sources = extended(np.arange(x.size).reshape(x.shape), widths, mode, x.size)
    first, second = on_values(_holders, values, sources, footprint, rank)
    one = rows_at(values, first)
    mean = 0.5 * one + 0.5 * rows_at(values, second)
    note_tie(mean, lambda: (one, first != second))
    return mean


@operation
def _slid(x: Any, weights: Any) -> Any:
    places, taps = list(range(x.ndim)), list(range(x.ndim, 2 * x.ndim))
    return np.einsum(sliding_window_view(x, weights.shape), places + taps, weights, taps, places)


def slide(x: Any, weights: Any) -> Any:
    """The weighted sum of `x` at each place where the weights fit."""
    return _slid.bind(x, weights)


@builtin.grad(_slid, multilinear=True)
def _slide_rule(x: Any, weights: Any) -> Any:
    def pullback(g: Any) -> Any:
        widths = [(n - 1, n - 1) for n in weights.shape]
        return (
            Thunk(lambda: slide(np.pad(g, widths), conjugate(np.flip(weights)))),
            Thunk(lambda: slide(conjugate(x), g)),
        )

    return slide(x, weights), pullback
