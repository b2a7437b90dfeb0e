"""np.pad, as one concatenation for each axis."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.levels import concrete, decide
from gradrules.core.operands import as_array
from gradrules.rules.numpy.common import along

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}


@builtin.composite(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    array = as_array(array)
    if callable(mode):
        raise unsupported(np.pad, "a function as mode")
    if kwargs or mode != "constant":
        np.pad(np.ones(1), 0, mode, **dict.fromkeys(kwargs, 1))  # NumPy checks the names
    if array.dtype.kind not in "fc" and mode not in ("constant", "edge", "wrap"):
        raise unsupported(np.pad, "integers in this mode")
    widths = _widths(pad_width, array.ndim)
    result = array
    for axis, width in enumerate(widths):
        if not any(width):
            continue
        if not array.shape[axis] and mode not in ("constant", "empty"):
            raise ValueError(
                f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'"
            )
        before, after = _sides(result, axis, width, mode, kwargs)
        parts = [_fitted(before, result, axis, width[0]), result]
        parts.append(_fitted(after, result, axis, width[1]))
        result = np.concatenate([part for part in parts if part.shape[axis]], axis)
    return np.copy(array) if result is array else result


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        given, pad_width = pad_width, [(0, 0)] * ndim
        for axis, width in given.items():
            pad_width[axis] = np.broadcast_to(decide(width), 2)
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    return np.broadcast_to(widths, (ndim, 2)).tolist()  # type: ignore[no-any-return]


def _pair(option: Any, ndim: int, axis: int) -> tuple[Any, Any]:
    """An option's values before and after an axis."""
    option = as_array(option)
    if not option.ndim:
        return option, option
    pairs = np.broadcast_to(option, (ndim, 2))
    return pairs[axis, 0], pairs[axis, 1]


def _fitted(side: Any, a: Any, axis: int, width: int) -> Any:
    shape = (*a.shape[:axis], width, *a.shape[axis + 1 :])
    side = side.astype(a.dtype, copy=False)
    return side if side.shape == shape else np.broadcast_to(side, shape)


def _sides(a: Any, axis: int, width: list[int], mode: str, options: dict[str, Any]) -> Any:
    """What goes before and after `a`, up to broadcasting."""
    if mode in ("constant", "empty"):
        return _pair(options.get("constant_values", 0), a.ndim, axis)
    if mode in _STATISTICS:
        return _statistics(a, axis, _STATISTICS[mode], options.get("stat_length"))
    if mode == "edge":
        return _edges(a, axis)
    if mode == "linear_ramp":
        ends = _pair(options.get("end_values", 0), a.ndim, axis)
        before, after = (
            np.linspace(end, np.squeeze(edge, axis), count, False, dtype=a.dtype, axis=axis)
            for end, edge, count in zip(ends, _edges(a, axis), width, strict=True)
        )
        return before, np.flip(after, axis)
    size = a.shape[axis]
    if options.get("reflect_type") == "odd" and size > 1:
        return _odd_reflections(a, axis, width, mode)
    sources = np.pad(np.arange(size), width, mode)  # type: ignore[call-overload]
    return _picked(a, axis, sources[: width[0]]), _picked(a, axis, sources[width[0] + size :])


def _edges(a: Any, axis: int) -> tuple[Any, Any]:
    return a[along(axis, slice(1))], a[along(axis, slice(-1, None))]


def _picked(a: Any, axis: int, indices: Any) -> Any:
    """`np.take`, by a slice if the indices are consecutive."""
    steps = set(np.diff(indices).tolist())
    if len(indices) and (steps <= {1} or steps == {-1}):
        step = steps.pop() if steps else 1
        stop = int(indices[-1]) + step
        indices = slice(int(indices[0]), None if stop < 0 else stop, step)
    return a[along(axis, indices)]


def _statistics(a: Any, axis: int, statistic: Any, stat_length: Any) -> tuple[Any, Any]:
    size = a.shape[axis]
    lengths = [size, size]
    if stat_length is not None:
        rounded = np.round(np.asarray(decide(stat_length))).astype(np.intp)
        if (rounded < 0).any():
            raise ValueError("index can't contain negative values")
        lengths = [min(int(length), size) for length in _pair(rounded, a.ndim, axis)]
    parts = a[along(axis, slice(lengths[0]))], a[along(axis, slice(size - lengths[1], None))]
    return statistic(parts[0], axis, keepdims=True), statistic(parts[1], axis, keepdims=True)


def _odd_reflections(a: Any, axis: int, width: list[int], mode: Any) -> tuple[Any, Any]:
    # Each element is an even reflection, or its negative, plus whole multiples of the two edges.
    size = a.shape[axis]
    sources = np.pad(np.arange(size), width, mode)
    period = size - 1 if mode == "reflect" else size
    first, last = _edges(a, axis)
    real = np.finfo(concrete(a).dtype).dtype
    column = (-1, *[1] * (a.ndim - axis - 1))

    def side(near: Any, far: Any, indices: Any, distances: Any) -> Any:
        mirrored = _picked(a, axis, indices)
        if len(indices) <= period:
            return 2 * near - mirrored
        turns = (distances // period + 1).reshape(column)
        drift = (turns // 2 * 2).astype(real) * (near - far)
        return np.where(turns % 2 == 1, 2 * near - mirrored, mirrored) + drift

    return (
        side(first, last, sources[: width[0]], np.arange(width[0])[::-1]),
        side(last, first, sources[width[0] + size :], np.arange(width[1])),
    )
