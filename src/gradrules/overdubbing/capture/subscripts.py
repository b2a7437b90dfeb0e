"""Indexing an array, with integers and slices that may vary."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from gradrules.callstack import user_line
from gradrules.core.levels import Box
from gradrules.core.operands import dtype_of
from gradrules.overdubbing.capture.memory import ArrayRef, entered, loaded
from gradrules.overdubbing.capture.state import Capture, Stretch
from gradrules.program.region import INT, Access, Affine
from gradrules.program.regions.integers import Bounds, clamped
from gradrules.program.regions.tracer import NeedsConstant, fitted

_FEW = 16  # indices in an array, up to which each is taken alone


class Ragged(NeedsConstant):
    """A slice has no one length."""


def is_integer(value: object) -> bool:
    """Whether it is an integer that varies."""
    return isinstance(value, Box) and not value.shape and dtype_of(value).kind in "iu"


def position(capture: Capture, index: Any, length: Any, room: int) -> Affine:
    """Where an index points, among `length` items that have room for more."""
    tracer = capture.tracer
    error = IndexError(f"an index is out of range, at {user_line()}")
    if not isinstance(index, Box) and not isinstance(length, Box):
        return Affine(range(length)[index])
    if type(length) is int:
        error = IndexError(f"an index is out of bounds for size {length}, at {user_line()}")
    index, length = fitted(index, (), INT), fitted(length, (), INT)
    low, high = bounds = tracer.bounds(index)
    if high < 0:
        index = index + length
    elif low < 0:
        index = index + length * (index < 0)
        if not isinstance(length, Box) and bounds.are_within(-length, length - 1):
            tracer.integers.bound(index._node, Bounds(0, int(length) - 1))
    if isinstance(length, Box) or not tracer.bounds(index).are_within(0, length - 1):
        tracer.require((index >= 0) & (index < length), "an index is out of bounds", error)
        if not room:
            raise IndexError("index into an empty array")
        index = clamped.bind(index, most=room - 1)
    return tracer.integers.affine(tracer.ref(index))


def _sliced(capture: Capture, part: slice, n: int) -> tuple[Affine, int, int]:
    """The start, the length and the step."""
    start, stop, step = (entered(capture, x) for x in (part.start, part.stop, part.step))
    if not any(map(is_integer, (start, stop, step))):
        picked = range(n)[start:stop:step]
        return Affine(picked.start if picked else 0), len(picked), picked.step
    tracer = capture.tracer
    if is_integer(start) and is_integer(stop) and not is_integer(step):
        step = 1 if step is None else operator.index(step)
        start, stop = fitted(start, (), INT), fitted(stop, (), INT)
        span = tracer.integers.affine(stop._node) - tracer.integers.affine(start._node)
        if not span.terms and (length := len(range(0, span.constant, step))):
            reach = abs(step) * (length - 1)
            first = start if step > 0 else start - reach
            least = int(step < 0 and span.constant + reach < 0)  # a stop of -1 means the end
            if not tracer.bounds(first).are_within(least * -(span.constant + reach), n - 1 - reach):
                fits = (first >= 0) & (first < n - reach) & (stop >= 0)
                tracer.require(fits, "a slice passes an end of its array")
                if reach >= n:
                    raise NeedsConstant("a slice is longer than its array")
                first = clamped.bind(first, most=n - 1 - reach)
            return tracer.integers.affine(first._node) + reach * (step < 0), length, step
    raise Ragged(Stretch.reason)


def parts_of(capture: Capture, key: object) -> list[Any]:
    key = capture.present(key)
    return [entered(capture, part) for part in (key if type(key) is tuple else (key,))]


def is_basic(parts: list[Any]) -> bool:
    return all(
        part is None or part is Ellipsis or type(part) in (int, slice) or _is_number(part)
        for part in parts
    )


def _is_number(part: object) -> bool:
    return is_integer(part) or issubclass(type(part), np.integer)


def view(capture: Capture, ref: ArrayRef, parts: list[Any]) -> ArrayRef:
    """For a basic index."""
    start, shape, strides = ref.access.start, [], []
    missing = len(ref.shape) - sum(part is not None and part is not Ellipsis for part in parts)
    ellipses = [i for i, part in enumerate(parts) if part is Ellipsis]
    if missing < 0 or len(ellipses) > 1:
        raise IndexError("too many indices for array")
    at = ellipses[0] if ellipses else len(parts)
    axes = iter(zip(ref.shape, ref.access.strides, strict=True))
    for part in (*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]):
        n, stride = (1, 0) if part is None else next(axes)
        if part is None or type(part) is slice:
            first, length, step = _sliced(capture, part or slice(None), n)
            shape.append(length)
            strides.append(stride * step)
        else:
            first = position(capture, part, n, n)
        start += first * stride
    return ArrayRef(ref.memory, Access(start, tuple(shape), tuple(strides)))


def element_or_view(capture: Capture, ref: ArrayRef, parts: list[Any]) -> Any:
    found = view(capture, ref, parts)
    is_element = not found.shape and not any(part is Ellipsis for part in parts)
    return loaded(capture, found, as_scalar=True) if is_element else found


def few_views(capture: Capture, ref: ArrayRef, parts: list[Any]) -> list[ArrayRef] | None:
    """What each of a few indices picks of a large array. Its derivative then costs no more."""
    first, rest = parts[0] if parts else None, parts[1:]
    if type(first) is not ArrayRef or first.dtype.kind not in "iu" or len(first.shape) != 1:
        return None
    if not 0 < first.shape[0] <= _FEW < math.prod(ref.shape) / 4:
        return None
    if not all(type(part) is slice for part in rest):
        return None
    indices = [element_or_view(capture, first, [i]) for i in range(first.shape[0])]
    return [view(capture, ref, [index, *rest]) for index in indices]
