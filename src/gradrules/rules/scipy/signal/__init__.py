"""The compiled parts of `scipy.signal`. Spectra, filter design and the rest are followed."""

from gradrules.rules.scipy.signal import convolutions, filters, peaks  # noqa: F401
