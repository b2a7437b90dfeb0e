"""The compiled parts of `scipy.interpolate`. Its classes are followed, and hold tracked arrays."""

from scipy import interpolate

from gradrules.rules.scipy._followed import follow
from gradrules.rules.scipy.interpolate import (  # noqa: F401
    bsplines,
    fitpack_curves,
    fitpack_surfaces,
    grids,
    local_slopes,
    polynomials,
    scattered,
)

follow(interpolate, "BSpline CubicSpline RegularGridInterpolator interp1d interpn")
