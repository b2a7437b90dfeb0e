"""The compiled kernels of `scipy.ndimage`. The Python around them is followed."""

from gradrules.rules.scipy.ndimage import filters, resampling  # noqa: F401
