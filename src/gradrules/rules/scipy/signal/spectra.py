"""The spectra of segments, under `spectrogram`, `stft` and the older `welch`."""

from typing import Any

import numpy as np
import scipy.fft

from gradrules.core import builtin
from gradrules.overdubbing.overdubbed import Overdubbed


# Its Python takes a window at each sample and then drops most, and so would the cotangent.
@builtin.composite(builtin.optional("scipy.signal._spectral_py", "_fft_helper"), hides_boxes=True)
def _of_segments(
    x: Any, window: Any, detrend: Any, length: int, overlap: int, nfft: int, sides: str
) -> Any:
    starts = np.arange(0, x.shape[-1] - length + 1, length - overlap)
    segments = window * Overdubbed(detrend)(np.take(x, starts[:, None] + np.arange(length), -1))
    if sides == "twosided":
        return Overdubbed(scipy.fft.fft)(segments, nfft)
    return Overdubbed(scipy.fft.rfft)(segments.real, nfft)
