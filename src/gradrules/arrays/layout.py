"""The order of an array's axes in memory, which `ravel("K")`, `order="A"` and reshapes can see."""

import numpy as np

from gradrules.core.levels import concrete, note_layout
from gradrules.core.values import Array, Plain


def laid_out_as(model: Array, array: Array) -> Array:
    """`array`, or a copy of it, with its axes in memory as in a copy of `model`."""
    if np.ndim(array) < 2:
        return array
    note_layout()
    order = _slowest_first(concrete(model))
    if order == _slowest_first(concrete(array)):
        return array
    moved = np.copy(np.transpose(array, order), "C")
    return np.transpose(moved, np.argsort(order).tolist())


def _slowest_first(array: Plain) -> list[int]:
    if array.flags.c_contiguous:
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
