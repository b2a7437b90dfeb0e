"""Buffers that a function may write tracked values into."""

from typing import Any

import numpy as np

from gradrules.errors import ArgumentError
from gradrules.levels import Trace
from gradrules.operands import is_inexact
from gradrules.tracked import TrackedArray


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
    return type(value) is Scratch or (type(value) is TrackedArray and value._scratch)


def scratch_copy(value: Any, trace: Trace) -> Any:
    copy: Any = np.copy(value.buffer if type(value) is Scratch else value)
    if is_inexact(copy):
        copy = trace.lift(copy)
    if type(copy) is TrackedArray:
        copy._scratch = True
    return copy
