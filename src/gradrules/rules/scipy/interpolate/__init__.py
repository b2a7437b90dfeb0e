"""The compiled parts of `scipy.interpolate`. Its classes are followed, and hold tracked arrays."""

from gradrules.rules.scipy.interpolate import (  # noqa: F401
    bsplines,
    fitpack_curves,
    fitpack_surfaces,
    grids,
    polynomials,
    scattered,
)
