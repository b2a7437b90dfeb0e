"""Buffers that a function may write tracked values into."""

from typing import Any

import numpy as np

from gradrules.arrays.views import ArrayBox
from gradrules.core.levels import this_thread
from gradrules.core.operands import is_inexact
from gradrules.core.values import Array
from gradrules.errors import ArgumentError


class Scratch:
    """Marks a constant argument as a work array. The function gets a copy that it may write to."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Any) -> None:
        if not isinstance(buffer, np.ndarray):
            raise ArgumentError(
                f"Scratch takes a NumPy array, not a {type(buffer).__name__}. Wrap each array of a "
                "container by itself."
            )
        self.buffer = buffer

    def __repr__(self) -> str:
        return f"Scratch({self.buffer!r})"


def is_scratch(value: Any) -> bool:
    """Also true of the copy that an outer operator made, so that an inner one makes its own."""
    return type(value) is Scratch or (issubclass(type(value), ArrayBox) and value._scratch)


def tracked_buffer(array: Array) -> Array:
    """A new array on the innermost trace, so that any value of the running function can fill it."""
    traces = [trace for trace in this_thread.traces if trace.closed is None]
    return traces[-1].lift(array) if traces and is_inexact(array) else array


def scratch_copy(value: Any, as_complex: bool = False) -> Any:
    copy: Any = np.copy(value.buffer if type(value) is Scratch else value)
    if as_complex and is_inexact(copy):
        copy = copy.astype(np.result_type(copy, 1j))
    copy = tracked_buffer(copy)
    if isinstance(copy, ArrayBox):
        copy._scratch = True
    return copy
