"""Kepler's equation, solved in C."""

import numpy as np

from orbits import _kepler


def kepler(M, e):
    """The eccentric anomaly E, for which E - e sin E = M. The arguments broadcast."""
    M, e = (np.asarray(a, dtype=float, order="C") for a in np.broadcast_arrays(M, e))
    if np.any((e < 0) | (e >= 1)):
        raise ValueError("the eccentricity must be at least 0 and less than 1")
    E = np.empty(M.shape)
    _kepler.solve(M, e, E)
    return E[()]
