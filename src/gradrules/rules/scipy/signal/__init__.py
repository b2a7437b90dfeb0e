"""The compiled parts of `scipy.signal`. The Python around them is followed."""

from scipy import signal

from gradrules.rules.scipy._followed import follow
from gradrules.rules.scipy.signal import convolutions, design, filters, peaks, spectra  # noqa: F401

follow(signal, "fftconvolve oaconvolve filtfilt")
