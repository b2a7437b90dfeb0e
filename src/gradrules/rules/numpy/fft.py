"""Fourier transforms. Four along one axis are core operations, and the rest are made of them."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import conjugate, spread
from gradrules.program.engines.native.fourier import lower_transform
from gradrules.rules.numpy.common import along

_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def opposite_norm(norm: Any) -> Any:
    """The `norm` that gives the opposite transform the same factor."""
    if norm not in _OPPOSITE:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return _OPPOSITE[norm]


def _cut(a: Any, length: int, axis: int) -> Any:
    return a if a.shape[axis] <= length else a[along(axis, slice(length))]


def occurrences(like: Any, n: int, axis: int) -> Any:
    """How often each term of a half spectrum occurs in the whole."""
    k = np.arange(n // 2 + 1).reshape(-1, *[1] * (like.ndim - axis - 1))
    return np.where((k == 0) | (2 * k == n), 1, 2).astype(np.finfo(like.dtype).dtype)


def _whole_lines(live: Any, a: Any, *, n: int, axis: int, norm: Any) -> tuple[Any, ...]:
    return (spread(np.any(live, axis=axis, keepdims=True), a.shape),)


def _along_one_axis(transform: Any, opposite: Any) -> None:
    @builtin.grad(transform, linear=True, pull_mask=_whole_lines, lower=lower_transform)
    def rule(a: Any, *, n: int, axis: int, norm: Any) -> Any:
        length = a.shape[axis]

        def pullback(g: Any) -> Any:
            if transform is np.fft.rfft:
                g = g / occurrences(g, n, axis)
            back = opposite(g, n, axis, opposite_norm(norm))
            if transform is np.fft.irfft:
                back = back * occurrences(back, n, axis)
            return (_cut(back, length, axis),)

        return transform(a, n, axis, norm), pullback

    @builtin.composite(transform)
    def form(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: None = None) -> Any:
        a, from_half = as_array(a), transform is np.fft.irfft
        axis = normalize_axis_index(axis, a.ndim)
        if n is None:
            n = 2 * (a.shape[axis] - 1) if from_half else a.shape[axis]
        if (n := operator.index(n)) < 1:
            raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
        a = _cut(a, n // 2 + 1 if from_half else n, axis)
        return operation(transform).bind(a, n=n, axis=axis, norm=norm)


_along_one_axis(np.fft.fft, np.fft.ifft)
_along_one_axis(np.fft.ifft, np.fft.fft)
_along_one_axis(np.fft.rfft, np.fft.irfft)
_along_one_axis(np.fft.irfft, np.fft.rfft)


@builtin.composite(np.fft.hfft)
def _hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: None = None) -> Any:
    return np.fft.irfft(conjugate(as_array(a)), n, axis, opposite_norm(norm))


@builtin.composite(np.fft.ihfft)
def _ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: None = None) -> Any:
    return np.conjugate(np.fft.rfft(as_array(a), n, axis, opposite_norm(norm)))


def _along_many_axes(many: Any, two: Any, last: Any, others: Any) -> None:
    """`last` transforms the last of the axes, and `others` the rest."""

    @builtin.composite(many)
    def form(a: Any, s: Any = None, axes: Any = None, norm: Any = None, out: None = None) -> Any:
        a = as_array(a)
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        s = [None] * len(axes) if s is None else s
        if len(s) != len(axes):
            raise ValueError("Shape and axes have different lengths.")
        if last is not others and not len(axes):
            raise IndexError("a real transform needs at least one axis")
        steps = [
            (last if i == len(axes) - 1 else others, a.shape[axis] if n == -1 else n, axis)
            for i, (n, axis) in enumerate(zip(s, axes, strict=True))
        ]
        if len({axis % a.ndim for axis in axes}) < len(axes) and last is not others:
            raise unsupported(many, "an axis that is given twice")
        for transform, n, axis in steps if last is np.fft.irfft else reversed(steps):
            a = transform(a, n, axis, norm)
        return a

    @builtin.composite(two)
    def form2(
        a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: None = None
    ) -> Any:
        return form(a, s, axes, norm)


_along_many_axes(np.fft.fftn, np.fft.fft2, np.fft.fft, np.fft.fft)
_along_many_axes(np.fft.ifftn, np.fft.ifft2, np.fft.ifft, np.fft.ifft)
_along_many_axes(np.fft.rfftn, np.fft.rfft2, np.fft.rfft, np.fft.fft)
_along_many_axes(np.fft.irfftn, np.fft.irfft2, np.fft.irfft, np.fft.ifft)


def _shift(function: Any, direction: int) -> None:
    @builtin.composite(function)
    def form(x: Any, axes: Any = None) -> Any:
        x = as_array(x)
        axes = tuple(range(x.ndim) if axes is None else axes if np.iterable(axes) else [axes])
        return np.roll(x, tuple(direction * (x.shape[axis] // 2) for axis in axes), axes)


_shift(np.fft.fftshift, 1)
_shift(np.fft.ifftshift, -1)
