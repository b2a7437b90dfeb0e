"""Filters over a window, and those that multiply a spectrum."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.levels import decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.errors import NoRuleError
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.rules.scipy._formulas import doubles, fill
from gradrules.rules.scipy._windows import extended, slide, windows
from gradrules.rules.scipy.ndimage.kernels import check_floats, compiled, formula_of, result_of

_PADDINGS = ("edge", "wrap", "symmetric", "reflect", "constant", "wrap", "constant")
_UNORDERED = "a minimum, maximum or rank filter of scipy.ndimage whose windows hold NaN"


def _with_margins(x: Any, shape: Any, mode: int, cval: Any, origins: Any) -> Any:
    """The image, extended so that a window of this shape fits at each of its elements."""
    before = [n // 2 + int(origin) for n, origin in zip(shape, origins, strict=True)]
    widths = [(k, n - 1 - k) for n, k in zip(shape, before, strict=True)]
    return extended(doubles(x), widths, _PADDINGS[mode], cval)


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
def ranked(x: Any, rank: int, footprint: Any, out: Any, mode: int, cval: Any, origins: Any) -> Any:
    return np.sort(_neighbours(x, footprint, mode, cval, origins), axis=0)[int(rank)]


@formula_of(compiled("rank_filter", "_rank_filter_1d"), _UNORDERED)
def _ranked1d(x: Any, rank: int, size: int, out: Any, mode: int, cval: Any, origin: Any) -> Any:
    return ranked(x, rank, np.ones(size, bool), out, mode, cval, np.ravel(origin))


def _filled_by_callback(out: Any, values: Any) -> None:
    if is_tracked(values):
        check_floats(out)
    fill(out, values)


def _python(function: Any) -> Any:
    if not callable(function):
        raise NoRuleError(
            "scipy.ndimage cannot differentiate a LowLevelCallable. Pass a Python function."
        )
    return Overdubbed(function)


@builtin.composite(compiled("generic_filter"), hides_boxes=True)
def _generic(
    x: Any, function: Any, footprint: Any, out: Any, mode: int, cval: Any, origins: Any, *extra: Any
) -> None:
    if out.size:
        near, call = _neighbours(x, footprint, mode, cval, origins), _python(function)
        lines = np.reshape(near, (len(near), -1)).T
        values = [np.copy(as_array(call(np.copy(line), *extra[0], **extra[1]))) for line in lines]
        _filled_by_callback(out, np.reshape(np.stack(values), out.shape))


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
