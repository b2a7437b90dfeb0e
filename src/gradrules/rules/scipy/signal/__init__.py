"""The compiled parts of `scipy.signal`. The Python around them is followed."""

from gradrules.rules.scipy.signal import convolutions, filters, peaks, spectra  # noqa: F401
