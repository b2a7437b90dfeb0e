"""Declaring the rules of NumPy and `math` at once, and the others when they are first needed."""

# ruff: noqa: F401 (importing a module declares its rules)

import functools
from types import MethodDescriptorType, WrapperDescriptorType

import numpy as np

from gradrules.core.builtin import describe, optional
from gradrules.core.forms import sparse_loaders
from gradrules.core.operation import registered, set_rule_loader
from gradrules.dispatch.unwrapping import underlying
from gradrules.rules import math
from gradrules.rules.numpy import (
    arithmetic,
    batches,
    calculus,
    constant,
    creation,
    cumulative,
    decompositions,
    determinants,
    einsum,
    elementwise,
    fft,
    histograms,
    indexing,
    joining,
    kinks,
    layouts,
    like,
    linalg,
    manipulation,
    moments,
    nan_reductions,
    norms,
    padding,
    polynomials,
    products,
    quantiles,
    ranges,
    reductions,
    refused,
    searches,
    selection,
    shapes,
    sorting,
    spectra,
    statistics,
    transcendental,
    ufunc_methods,
    writing,
)


def load_special_ufuncs() -> None:
    from gradrules.rules.special import (
        bessel,
        bessel_relatives,
        distributions,
        elementary,
        elliptic,
        erf,
        gamma,
        hypergeometric,
        integrals,
        laws,
        noncentral,
        stats_ufuncs,
        zeta,
    )

    stats_ufuncs.declare_in("scipy.special._ufuncs")


def _load_for(function: object) -> None:
    """Declare the rules of the family that a function belongs to, if it belongs to one."""
    home = function.__objclass__ if type(function) is MethodDescriptorType else function
    if type(function) is np.ufunc:
        places = ("scipy.special._ufuncs", "scipy.special")  # a ufunc may not say where it is from
        if any(underlying(optional(place, function.__name__)) is function for place in places):
            load_special_ufuncs()
        elif optional("scipy.stats._boost", function.__name__) is function:  # before SciPy 1.14
            from gradrules.rules.special import stats_ufuncs

            stats_ufuncs.declare_in("scipy.stats._boost")
    elif str(getattr(home, "__module__", None)).startswith("numpy.random"):
        from gradrules.rules.numpy import random
    elif getattr(function, "__module__", None) == "statistics":
        from gradrules.rules import statistics as exact_statistics
    elif type(function) is WrapperDescriptorType:  # an operator, in C before SciPy 1.17
        if function.__objclass__ is optional("scipy.spatial.transform", "Rotation"):
            _load_scipy("spatial")
    elif type(function) is MethodDescriptorType:  # a compiled method does not name its module
        if function.__objclass__ is optional("scipy.sparse.linalg", "SuperLU"):
            _load_scipy("sparse")
    elif isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        ufunc_methods.declare(ufunc, getattr(function, "__name__", ""))
    elif (module := str(getattr(function, "__module__", None))).startswith("scipy."):
        _load_scipy(module.split(".")[1])


def _load_scipy(subpackage: str) -> None:
    match subpackage:
        case "fft":
            from gradrules.rules.scipy import fft

            _ask_layouts(subpackage)
        case "fftpack":
            from gradrules.rules.scipy import fftpack
        case "integrate":
            from gradrules.rules.scipy.integrate import boundary_value, initial_value, quadrature
        case "interpolate":
            from gradrules.rules.scipy import interpolate
        case "linalg":
            from gradrules.rules.scipy.linalg import (
                banded,
                construction,
                equations,
                factors,
                functions,
                funm,
                polar,
                similarity,
                solves,
                spectra,
            )

            _ask_layouts(subpackage)
        case "ndimage":
            from gradrules.rules.scipy import ndimage
        case "optimize":
            from gradrules.rules.scipy import optimize
        case "signal":
            from gradrules.rules.scipy import signal
        case "sparse":
            from gradrules.rules.scipy.sparse import direct, eigen, form, iterative
            from gradrules.rules.scipy.sparse import functions as matrix_functions
        case "spatial":
            from gradrules.rules.scipy.spatial import distance, neighbours, rotation, slerp
        case "special":
            from gradrules.rules.scipy import special
            from gradrules.rules.special import harmonics
        case "stats":
            from gradrules.rules.scipy.stats import (
                boxes,
                descriptive,
                formulas,
                kde,
                methods,
                moments,
                multivariate,
                variables,
            )


@functools.cache
def _ask_layouts(subpackage: str) -> None:
    """SciPy's own results are often in Fortran's order, and its rules are spelled in NumPy."""
    for op in registered():
        if str(getattr(op.function, "__module__", None)).startswith(f"scipy.{subpackage}."):
            describe(op, asks_layout=not op.traits.hides_boxes)  # to ask would call a callback


set_rule_loader(_load_for)
sparse_loaders.append(functools.partial(_load_scipy, "sparse"))
