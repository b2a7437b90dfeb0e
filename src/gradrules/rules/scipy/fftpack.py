"""The older transforms of `scipy.fftpack`, as those of `scipy.fft`."""

from typing import Any

import numpy as np
from scipy import fftpack

from gradrules.core.operands import as_array
from gradrules.rules.scipy._formulas import differentiated_as
from gradrules.rules.scipy.fft import transform


def _fourier(name: str) -> None:
    @differentiated_as(getattr(fftpack, name))
    def one(x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Any:
        return transform(name + "n", x, n, axis, norm=None)

    for suffix, default in (("n", None), ("2", (-2, -1))):

        @differentiated_as(getattr(fftpack, name + suffix))
        def many(x: Any, shape: Any = None, axes: Any = default, overwrite_x: bool = False) -> Any:
            return transform(name + "n", x, shape, axes, norm=None)


def _trigonometric(name: str) -> None:
    @differentiated_as(getattr(fftpack, name + "n"))
    def many(
        x: Any,
        type: int = 2,
        shape: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: bool = False,
    ) -> Any:
        norm = "forward" if norm is None and name[0] == "i" else norm  # no inverse is scaled
        return transform(
            name + "n", x, shape, axes, type=type, norm=norm, orthogonalize=norm == "ortho"
        )

    @differentiated_as(getattr(fftpack, name))
    def one(
        x: Any,
        type: int = 2,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
    ) -> Any:
        return many(x, type, n, axis, norm)


for _name in ("fft", "ifft"):
    _fourier(_name)
for _name in ("dct", "idct", "dst", "idst"):
    _trigonometric(_name)


# Half a spectrum is packed as its real and imaginary parts in turn, without those that are zero.
@differentiated_as(fftpack.rfft)
def _rfft(x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Any:
    x = np.moveaxis(as_array(x), axis, -1)
    half = np.fft.rfft(x, n)
    parts = np.reshape(np.stack([half.real, half.imag], axis=-1), (*x.shape[:-1], -1))
    return np.moveaxis(parts[..., np.r_[0, 2 : (n or x.shape[-1]) + 1]], -1, axis)


@differentiated_as(fftpack.irfft)
def _irfft(x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Any:
    x = np.moveaxis(as_array(x), axis, -1)[..., :n]
    parts = np.insert(x, [1, x.shape[-1]][: 2 - x.shape[-1] % 2], 0, axis=-1)
    return np.moveaxis(
        np.fft.irfft(parts[..., ::2] + 1j * parts[..., 1::2], n or x.shape[-1]), -1, axis
    )
