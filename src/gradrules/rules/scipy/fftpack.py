"""The older transforms of `scipy.fftpack`, as those of `scipy.fft`."""

from typing import Any

import numpy as np
from scipy import fftpack

from gradrules.core.operands import as_array
from gradrules.rules.scipy._formulas import differentiated_as
from gradrules.rules.scipy.fft import formula_for

for _name in "fft ifft fft2 ifft2 fftn ifftn dct idct dctn idctn dst idst dstn idstn".split():
    _function = getattr(fftpack, _name)
    differentiated_as(_function)(formula_for(_function, scales_inverse=False))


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
