"""The design of band filters, in which two poles may meet although the filter stays smooth."""

from typing import Any

import numpy as np
from scipy import signal

from gradrules.core import builtin
from gradrules.core.stopping import stop_gradient
from gradrules.rules.numpy.matrices import UNDEFINED_AT
from gradrules.rules.numpy.tied_values import depth
from gradrules.rules.scipy._followed import call_source

_DOUBLE_ROOT = (
    "this band filter has a double pole or zero, or nearly so. SciPy builds it from its poles, "
    "whose slopes are infinite there, so rounding would spoil a derivative of this order. Move an "
    "edge of the band a little."
)
_ALLOWED_ERROR = 1e-5


def _refusing_pairs_that_meet(roots: Any, count: int) -> Any:
    """Each of `count` roots became two, at `i` and `count + i`, by adding and taking a square root.

    In a derivative of order n, terms of size `gap ** (1 - 2 n)` must cancel between the two.
    """
    if not count or (order := depth(roots)) < 2:
        return roots
    first, second = np.split(stop_gradient(roots[: 2 * count]), 2)
    least_gap = (np.finfo(float).eps / _ALLOWED_ERROR) ** (1 / (2 * order - 1))
    meet = np.abs(first - second) <= least_gap * np.abs(first)
    at = np.concatenate([meet, meet, np.zeros(len(roots) - 2 * count, bool)])
    return UNDEFINED_AT.bind(roots, at, why=_DOUBLE_ROOT)


def _declare(transform: Any) -> None:
    @builtin.composite(transform)
    def to_band(z: Any, p: Any, k: Any, wo: Any = 1.0, bw: Any = 1.0) -> Any:
        zeros, poles, gain = call_source(transform, z, p, k, wo, bw)
        zeros, poles = map(_refusing_pairs_that_meet, (zeros, poles), map(np.size, (z, p)))
        return zeros, poles, gain


_declare(signal.lp2bp_zpk)
_declare(signal.lp2bs_zpk)
