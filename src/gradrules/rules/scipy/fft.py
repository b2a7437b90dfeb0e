"""`scipy.fft`. The Fourier transforms are NumPy's; cosine and sine transforms have one rule."""

from typing import Any

import numpy as np
import scipy.fft

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.tangents import conjugate
from gradrules.decorators import grad, primitive
from gradrules.rules.numpy.fft import _swapped

_TRANSPOSED = {1: 1, 2: 3, 3: 2, 4: 4}
# The ends of the input that count once in the sum, where the other terms count twice.
_SINGLE = {("dct", 1): [0, -1], ("dct", 3): [0], ("dst", 3): [-1]}


def _lengths(x: Any, s: Any, axes: Any) -> tuple[Any, list[int]]:
    s, axes = (v if v is None or np.iterable(v) else [v] for v in (s, axes))
    axes = list(range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes)
    if len({axis % x.ndim for axis in axes}) < len(axes):
        raise ValueError("all axes must be unique")
    if s is not None and len(s) != len(axes):
        raise ValueError("when given, axes and shape arguments have to be of the same length")
    return s, axes


def _fourier(name: str, along_many: Any) -> None:
    # `overwrite_x` and `workers` change no result.
    def declare(suffix: str, default: Any) -> Any:
        original = getattr(scipy.fft, name + suffix)

        @builtin.composite(original)
        def many(
            x: Any,
            s: Any = None,
            axes: Any = default,
            norm: Any = None,
            overwrite_x: Any = False,
            workers: Any = None,
            *,
            plan: Any = None,
        ) -> Any:
            if plan is not None:
                raise unsupported(original, "the argument plan")
            x = as_array(x)
            return along_many(x, *_lengths(x, s, axes), norm)

    declare("n", None)
    declare("2", (-2, -1))

    @builtin.composite(getattr(scipy.fft, name))
    def one(
        x: Any,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Any:
        if plan is not None:
            raise unsupported(getattr(scipy.fft, name), "the argument plan")
        return getattr(np.fft, name)(as_array(x), n, axis, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _fourier(_name, getattr(np.fft, _name + "n"))
_fourier("hfft", lambda x, s, axes, norm: np.fft.irfftn(conjugate(x), s, axes, _swapped(norm)))
_fourier("ihfft", lambda x, s, axes, norm: np.conj(np.fft.rfftn(x, s, axes, _swapped(norm))))
builtin.composite(scipy.fft.fftshift)(lambda x, axes=None: np.fft.fftshift(as_array(x), axes))
builtin.composite(scipy.fft.ifftshift)(lambda x, axes=None: np.fft.ifftshift(as_array(x), axes))


def _counts(name: str, type: int, like: Any) -> Any:
    counts = np.full(like.shape[-1], 2, np.finfo(like.dtype).dtype)
    counts[_SINGLE.get((name, type), [])] = 1
    return counts


@primitive
def _transform(x: Any, *, name: str, type: int, norm: Any, orthogonalize: bool) -> Any:
    return getattr(scipy.fft, name)(x, type, norm=norm, orthogonalize=orthogonalize)


@grad(of=_transform)
def _transform_rule(x: Any, *, name: str, type: int, norm: Any, orthogonalize: bool) -> Any:
    options = {"norm": norm, "orthogonalize": orthogonalize}

    def pullback(g: Any) -> Any:
        other = _TRANSPOSED[type]
        g = g if orthogonalize else g / _counts(name, other, g)
        back = _transform(g, name=name, type=other, **options)
        return (back if orthogonalize else back * _counts(name, type, g),)

    return _transform(x, name=name, type=type, **options), pullback


def _trigonometric(name: str, prefix: str) -> None:
    @builtin.composite(getattr(scipy.fft, prefix + name))
    def one(
        x: Any,
        type: int = 2,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Any:
        if type not in _TRANSPOSED:
            raise ValueError(f"invalid {name.upper()} type")
        x = np.moveaxis(as_array(x), axis, -1)
        if n is not None:
            if n < 1:
                raise ValueError(f"invalid number of data points ({n}) specified")
            missing = [(0, 0)] * (x.ndim - 1) + [(0, n - x.shape[-1])]
            x = np.pad(x, missing) if n > x.shape[-1] else x[..., :n]
        if prefix:
            type, norm = _TRANSPOSED[type], _swapped(norm)
        orthogonalize = norm == "ortho" if orthogonalize is None else bool(orthogonalize)
        y = _transform(x, name=name, type=type, norm=norm, orthogonalize=orthogonalize)
        return np.moveaxis(y, -1, axis)

    @builtin.composite(getattr(scipy.fft, f"{prefix}{name}n"))
    def many(
        x: Any,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Any:
        x = as_array(x)
        s, axes = _lengths(x, s, axes)
        for n, axis in zip([-1] * len(axes) if s is None else s, axes, strict=True):
            x = one(x, type, None if n == -1 else n, axis, norm, orthogonalize=orthogonalize)
        return x


for _name in ("dct", "dst"):
    _trigonometric(_name, "")
    _trigonometric(_name, "i")
