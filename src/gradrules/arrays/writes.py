"""Indexed writes as pure functions, which is how programs see them."""

from typing import Any

import numpy as np

from gradrules.arrays.views import is_basic, write_plain
from gradrules.core.levels import top_trace
from gradrules.core.operation import operation
from gradrules.core.values import Array, Index, Plain


def with_set(array: Plain, index: Index, value: object) -> Plain:
    """A copy of `array` after `copy[index] = value`."""
    result = np.array(array, order="C")
    write_plain(result, index, value, add=False)
    return result


def with_added(array: Plain, index: Index, value: Array) -> Plain:
    """A copy of `array` after `np.add.at(copy, index, value)`."""
    result = np.array(array, order="C")
    write_plain(result, index, value, add=True)
    return result


def overwritten_by_later(shape: tuple[int, ...], index: Index) -> Any:
    """Which values of `array[index] = values` lose to a repeat of their index; None if none can."""
    if is_basic(index):
        return None
    if top_trace((index,)) is not None:
        return operation(_repeats).run_whole((shape, index), {})
    lost = _repeats(shape, index)
    return lost if lost.any() else None


def _repeats(shape: tuple[int, ...], index: Any) -> Any:
    winners = np.empty(shape, np.intp)  # only the indexed elements are touched
    picked = winners[index]
    order = np.arange(picked.size).reshape(picked.shape)
    winners[index] = order
    return winners[index] != order
