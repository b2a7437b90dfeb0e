"""Convolutions, with and without resampling, and the median of a window."""

from typing import Any

import numpy as np
from scipy import signal

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import decide
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.rules.scipy._formulas import (
    differentiated_as,
    doubles,
    largest,
    on_copies,
    with_checked_formula,
)
from gradrules.rules.scipy._windows import extended, ranked, slide

_BOUNDARIES = {"fill": "constant", "pad": "constant", "circular": "wrap", "symm": "symmetric"}


@operation
def _convolved(a: Any, b: Any, *, mode: str, method: str) -> Any:
    """The mode is "full", or "valid" with `a` the larger."""
    return signal.convolve(a, b, mode, method)


@builtin.grad(_convolved, multilinear=True)
def _convolve_rule(a: Any, b: Any, *, mode: str, method: str) -> Any:
    def part(first: Any, second: Any, mode: str) -> Any:
        return _convolved.bind(first, second, mode=mode, method=method)

    def pullback(g: Any) -> Any:
        if mode == "full":
            in_a = Thunk(lambda: part(g, _mirrored(b), "valid"))
            return in_a, Thunk(lambda: part(g, _mirrored(a), "valid"))
        in_a = Thunk(lambda: part(g, _mirrored(b), "full"))
        return in_a, Thunk(lambda: part(_mirrored(a), g, "valid"))

    return part(a, b, mode), pullback


def _mirrored(x: Any) -> Any:
    return conjugate(np.flip(as_array(x)))


@differentiated_as(signal.convolve)
def _convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    a, b = as_array(in1), as_array(in2)
    if a.ndim == 0:
        return a * b
    if mode == "valid" and a.size < b.size:
        a, b = b, a
    if mode != "same":
        return _convolved.bind(a, b, mode=mode, method=method)
    sizes = zip(a.shape, b.shape, strict=True)
    middle = tuple(slice((m - 1) // 2, (m - 1) // 2 + n) for n, m in sizes)
    return _convolved.bind(a, b, mode="full", method=method)[middle]


@differentiated_as(signal.correlate)
def _correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    return _convolve(in1, _mirrored(in2), mode, method)


def _in_plane(in1: Any, in2: Any, mode: str, boundary: str, fill: Any, late: bool) -> Any:
    """With `late`, the centre of a kernel of even size is the later of its middle elements."""
    a, b = as_array(in1), as_array(in2)
    if mode == "valid":
        a, b = (b, a) if a.size < b.size else (a, b)
    else:
        after = [m - 1 if mode == "full" else (m - 1 + late) // 2 for m in b.shape]
        before = [
            m - 1 if mode == "full" else m - 1 - k for m, k in zip(b.shape, after, strict=True)
        ]
        a = a.astype(np.result_type(a.dtype, b.dtype, 1.0), copy=False)
        a = extended(
            a, list(zip(before, after, strict=True)), _BOUNDARIES.get(boundary, boundary), fill
        )
    return slide(a, np.flip(b))


@differentiated_as(signal.convolve2d)
def _convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    return _in_plane(in1, in2, mode, boundary, fillvalue, False)


@differentiated_as(signal.correlate2d)
def _correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    result = _in_plane(in1, _mirrored(in2), mode, boundary, fillvalue, True)
    # Where SciPy swaps the inputs, it conjugates the other one.
    return conjugate(result) if mode == "valid" and np.size(in1) < np.size(in2) else result


@builtin.composite(signal.sepfir2d)
def _sepfir2d(image: Any, hrow: Any, hcol: Any, /) -> Any:
    x, row, col = map(as_array, (image, hrow, hcol))
    value = on_copies(signal.sepfir2d, x, row, col)
    wide = np.pad(x, [(len(col) // 2,) * 2, (len(row) // 2,) * 2], "symmetric")
    formula = slide(slide(wide, row[None, ::-1]), col[::-1, None])
    size = largest(x) * largest(row) * largest(col)
    return with_checked_formula(value, formula, "sepfir2d of so small an image", size)


def _continued(x: Any, width: int, mode: Any, cval: Any) -> Any:
    """A signal with `width` more samples at each end of its last axis, in a mode of upfirdn's."""
    n, widths = x.shape[-1], [(0, 0)] * (x.ndim - 1) + [(width, width)]
    if mode == "antireflect":
        return np.pad(x, widths, "reflect", reflect_type="odd")
    if mode == "antisymmetric":
        return np.pad(x, widths, "symmetric") * (1 - np.arange(-width, n + width) // n % 2 * 2)
    if mode not in ("smooth", "line"):
        return extended(x, widths, mode, cval)
    reach = min(1, n - 1) if mode == "smooth" else n - 1  # of the secant at each end
    first, last, steps = x[..., :1], x[..., -1:], np.arange(1, width + 1) / max(reach, 1)
    before = first + (first - x[..., reach, None]) * steps[::-1]
    return np.concatenate([before, x, last + (last - x[..., -1 - reach, None]) * steps], axis=-1)


@builtin.composite(signal.upfirdn)
def _upfirdn(
    h: Any,
    x: Any,
    up: Any = 1,
    down: Any = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: Any = 0,
) -> Any:
    h, x, up, down = as_array(h), as_array(x), int(up), int(down)
    value = on_copies(signal.upfirdn, h, x, up, down, axis, mode, cval)
    if not x.size:
        return value
    # Of the taps, an output meets only each `up`th: the others lie on the inserted zeros.
    count = -(-len(h) // up)
    phases = np.reshape(np.pad(h, (0, count * up - len(h))), (count, up))
    latest, phase = np.divmod(np.arange(value.shape[axis]) * down, up)
    wide = _continued(np.moveaxis(doubles(x), axis, -1), count, mode.lower(), cval)
    near = wide[..., latest + count - np.arange(count)[:, None]]
    formula = np.moveaxis(np.sum(near * phases[:, phase], axis=-2), -1, axis)
    what = f"upfirdn in the mode {mode!r} with so short a signal"
    return with_checked_formula(value, formula, what, largest(x) * largest(h))


@builtin.composite(signal.medfilt2d)
def _medfilt2d(input: Any, kernel_size: Any = 3) -> Any:
    x, sizes = as_array(input), map_leaves(decide, kernel_size)
    value = on_copies(signal.medfilt2d, x, sizes)
    footprint = np.ones(np.broadcast_to(3 if sizes is None else sizes, 2).astype(int), bool)
    widths = [(n // 2, n // 2) for n in footprint.shape]
    formula = ranked(x, footprint, footprint.size // 2, widths, "constant")
    return with_checked_formula(value, formula, "a median of a window that holds NaN")
