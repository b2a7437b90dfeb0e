"""The integrals of random variables such as `stats.Normal`. The rest of those is followed."""

import functools
from typing import Any

import numpy as np
from scipy import special

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import decide, holds_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.overdubbing.promotion import twins_inside
from gradrules.rules.scipy._followed import call_source
from gradrules.rules.scipy._formulas import with_checked_formula
from gradrules.rules.scipy.stats.following import call

_CONTINUOUS: Any = builtin.optional(
    "scipy.stats._distribution_infrastructure", "ContinuousDistribution"
)
_QUADRATURE: Any = getattr(_CONTINUOUS, "_quadrature", None)

# The tanh-sinh rule on (0, 1), as in SciPy: the nodes' distances to the ends, and weights.
_STEPS = np.linspace(-4, 4, 1025)
_LEFT, _RIGHT = (special.expit(side * np.pi * np.sinh(_STEPS)) for side in (1, -1))
_WEIGHTS = np.pi * np.cosh(_STEPS) * _LEFT * _RIGHT * (_STEPS[1] - _STEPS[0])


def _terms(f: Function, low: Any, high: Any, *args: Any) -> Any:
    """Those whose sum is the integral of `f(x, *args)`."""
    has_low, has_high = (bool(np.isfinite(stop_gradient(end))) for end in (low, high))
    if has_low and has_high:
        x, stretch = low * _RIGHT + high * _LEFT, high - low
    elif has_low or has_high:
        x, stretch = low + _LEFT / _RIGHT if has_low else high - _LEFT / _RIGHT, _RIGHT**-2
    else:
        x, stretch = 1 / _RIGHT - 1 / _LEFT, _RIGHT**-2 + _LEFT**-2
    # The outermost nodes round to the ends, or lie where the density underflows.
    at, fixed, ends = stop_gradient((x, args, (low, high)))
    trial = stop_gradient(f(at, *fixed))
    is_alive = (trial != 0) | (np.abs(_STEPS) < 1)  # a zero in the middle may have a slope
    kept = decide(np.isfinite(trial) & is_alive & (at != ends[0]) & (at != ends[1]))
    return (stretch * _WEIGHTS)[kept] * f(x[kept], *args)


@builtin.composite(_QUADRATURE, hides_boxes=True)
def _quadrature(
    variable: Any,
    integrand: Any,
    limits: Any = None,
    args: Any = (),
    params: Any = None,
    log: bool = False,
) -> Any:
    """With `log`, the integrand and the result are logarithms."""
    given = limits, args, params
    if not isinstance(variable, _CONTINUOUS) or not holds_tracked(given):
        return call_source(_QUADRATURE, variable, integrand, *given, log)
    args, params = args or (), params or {}
    if limits is None:
        limits = twins_inside(call(variable._support, **params))
    value = _QUADRATURE(variable, integrand, *map_leaves(decide, (limits, args, params)), log)
    if np.iscomplexobj(value):
        raise builtin.unsupported(_QUADRATURE, "the logarithm of an integral that may be negative")
    names, count = list(params), len(args)

    def at(offset: Any, *arrays: Any) -> Any:
        x, *values = np.broadcast_arrays(*arrays)
        y = call(integrand, x, *values[:count], **dict(zip(names, values[count:], strict=True)))
        return np.exp(y - offset) if log else y

    operands = map(as_array, (value, *limits, *args, *params.values()))
    offsets, *arrays = np.broadcast_arrays(*operands)
    with np.errstate(all="ignore"):
        parts = [
            _terms(functools.partial(at, stop_gradient(offsets[i])), *[a[i] for a in arrays])
            for i in np.ndindex(offsets.shape)
        ]
        formula = np.reshape(as_array([np.sum(terms) for terms in parts]), offsets.shape)
        formula = value + np.log(formula) if log else formula
    what = "this integral of a random variable, whose density is too narrow or not smooth"
    size = sum(np.sum(np.abs(terms)) for terms in stop_gradient(parts))
    return with_checked_formula(value, formula, what, size)
