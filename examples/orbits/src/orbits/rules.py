"""The package's derivative rules. They need only NumPy."""

import numpy as np

from orbits import kepler


def kepler_rule(f, M, e):
    E = f(M, e)  # through f, so that higher derivatives use this rule too

    def pullback(g):
        dM = g / (1 - e * np.cos(E))
        return None, _sum_to(dM, M), _sum_to(dM * np.sin(E), e)

    return E, pullback


def _sum_to(g, like):
    """Undo broadcasting."""
    g = np.sum(g, axis=tuple(range(np.ndim(g) - np.ndim(like))))
    stretched = tuple(axis for axis, size in enumerate(np.shape(like)) if size == 1)
    return np.sum(g, axis=stretched, keepdims=True)


# For `python -m gradrules check orbits`: numbers, arrays that broadcast, and a call by keyword.
kepler_rule.examples = [
    (1.0, 0.3),
    (np.array([[-2.0], [0.5], [4.0]]), np.array([0.1, 0.8])),
    lambda f: f(np.linspace(-7, 7, 100), e=0.6),
]

RULES = {kepler: kepler_rule}
