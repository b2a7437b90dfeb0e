"""Filters over a window, and those that multiply a spectrum."""

from typing import Any

import numpy as np
from scipy import ndimage

from gradrules.core import builtin
from gradrules.core.levels import decide, holds_tracked, is_tracked
from gradrules.core.operands import as_array
from gradrules.errors import NoRuleError
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.rules.scipy._formulas import doubles, fill, on_copies
from gradrules.rules.scipy._windows import extended, ranked, slide, windows
from gradrules.rules.scipy.ndimage.kernels import (
    check_floats,
    compiled,
    formula_of,
    result_of,
    with_compiled_callback,
)

_PADDINGS = ("edge", "wrap", "symmetric", "reflect", "constant", "wrap", "constant")
_UNORDERED = "a minimum, maximum or rank filter of scipy.ndimage whose windows hold NaN"


def _margins(shape: Any, origins: Any) -> list[tuple[int, int]]:
    """How far a window of this shape reaches before and after its element."""
    before = [n // 2 + int(origin) for n, origin in zip(shape, origins, strict=True)]
    return [(k, n - 1 - k) for n, k in zip(shape, before, strict=True)]


def _with_margins(x: Any, shape: Any, mode: int, cval: Any, origins: Any) -> Any:
    return extended(doubles(x), _margins(shape, origins), _PADDINGS[mode], cval)


def _on_axis(x: Any, axis: int, size: Any, origin: Any) -> tuple[list[int], list[int]]:
    """The shape and the origins of a window that lies along one axis."""
    shape, origins = [1] * x.ndim, [0] * x.ndim
    shape[axis], origins[axis] = int(size), int(origin)
    return shape, origins


@formula_of(compiled("correlate"))
def _correlate(x: Any, weights: Any, out: Any, mode: int, cval: Any, origins: Any) -> Any:
    return slide(_with_margins(x, weights.shape, mode, cval, origins), weights)


@formula_of(compiled("correlate1d"))
def _correlate1d(
    x: Any, weights: Any, axis: int, out: Any, mode: int, cval: Any, origin: int
) -> Any:
    shape, origins = _on_axis(x, axis, len(weights), origin)
    return _correlate(x, np.reshape(weights, shape), out, mode, cval, origins)


@formula_of(compiled("uniform_filter1d"))
def _mean1d(x: Any, size: int, axis: int, out: Any, mode: int, cval: Any, origin: int) -> Any:
    return _correlate1d(x, np.full(int(size), 1 / int(size)), axis, out, mode, cval, origin)


def _neighbours(x: Any, footprint: Any, mode: int, cval: Any, origins: Any) -> Any:
    return windows(_with_margins(x, footprint.shape, mode, cval, origins), decide(footprint))


@formula_of(compiled("min_or_max_filter"), _UNORDERED)
def _extreme(
    x: Any, footprint: Any, heights: Any, out: Any, mode: int, cval: Any, origins: Any, least: int
) -> Any:
    near = _neighbours(x, footprint, mode, cval, origins)
    if heights is not None:
        heights = np.reshape(heights[decide(footprint)], (-1, *[1] * x.ndim))
        near = near - heights if least else near + heights
    return np.min(near, axis=0) if least else np.max(near, axis=0)


@formula_of(compiled("min_or_max_filter1d"), _UNORDERED)
def _extreme1d(
    x: Any, size: int, axis: int, out: Any, mode: int, cval: Any, origin: int, least: int
) -> Any:
    shape, origins = _on_axis(x, axis, size, origin)
    return _extreme(x, np.ones(shape, bool), None, out, mode, cval, origins, least)


@formula_of(compiled("rank_filter"), _UNORDERED)
def _rank(x: Any, rank: int, footprint: Any, out: Any, mode: int, cval: Any, origins: Any) -> Any:
    margins = _margins(footprint.shape, origins)
    return ranked(doubles(x), footprint, rank, margins, _PADDINGS[mode], cval)


@formula_of(compiled("rank_filter", "_rank_filter_1d"), _UNORDERED)
def _rank1d(x: Any, rank: int, size: int, out: Any, mode: int, cval: Any, origin: Any) -> Any:
    return _rank(x, rank, np.ones(size, bool), out, mode, cval, np.ravel(origin))


@builtin.composite(compiled("generic_filter"), hides_boxes=True)
def _generic(
    x: Any, function: Any, footprint: Any, out: Any, mode: int, cval: Any, origins: Any, *extra: Any
) -> None:
    if not callable(function):
        before, after = (x, function, footprint), (mode, cval, origins, *extra)
        return with_compiled_callback(compiled("generic_filter"), before, out, after)
    if out.size:
        near, call = _neighbours(x, footprint, mode, cval, origins), Overdubbed(function)
        lines = np.reshape(near, (len(near), -1)).T
        values = [np.copy(as_array(call(np.copy(line), *extra[0], **extra[1]))) for line in lines]
        if holds_tracked(values):
            check_floats(out)
        fill(out, np.reshape(np.stack(values), out.shape))
    return None


@builtin.composite(ndimage.label)
def _label(input: Any, structure: Any = None, output: Any = None) -> Any:
    is_array = isinstance(output, np.ndarray)
    labels, count = on_copies(ndimage.label, input, structure, output.dtype if is_array else output)
    if is_array:
        fill(output, labels)
    return int(count) if is_array else (labels, int(count))


def _frequencies(x: Any, n: int, axis: int) -> list[Any]:
    """Along each axis. Unless `n` is negative, `axis` holds half the spectrum of `n` reals."""
    lines = [
        np.arange(size) / n if i == axis and n >= 0 else np.fft.fftfreq(size)
        for i, size in enumerate(x.shape)
    ]
    return list(np.meshgrid(*lines, indexing="ij", sparse=True))


@formula_of(compiled("fourier_shift"), "scipy.ndimage.fourier_shift of this shape")
def _fourier_shift(x: Any, shifts: Any, n: int, axis: int, out: Any) -> Any:
    turns = sum(shifts[i] * f for i, f in enumerate(_frequencies(x, n, axis)))
    return x * np.exp(-2j * np.pi * turns)


@formula_of(compiled("fourier_filter"), "a Fourier filter of scipy.ndimage with these sizes")
def _fourier_filter(x: Any, sizes: Any, n: int, axis: int, out: Any, kind: int) -> Any:
    if not is_tracked(sizes):
        before = (np.ones(x.shape), sizes, n, axis)
        return x * result_of(compiled("fourier_filter"), before, x.shape, float, (kind,))
    if kind > 1:
        raise NoRuleError(
            "scipy.ndimage.fourier_ellipsoid has no derivative in its size. Keep that constant, "
            "or use fourier_gaussian or fourier_uniform."
        )
    for i, f in enumerate(_frequencies(x, n, axis)):
        x = x * (np.sinc(sizes[i] * f) if kind else np.exp(-2 * (np.pi * sizes[i] * f) ** 2))
    return x
