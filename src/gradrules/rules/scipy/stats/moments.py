"""Moments and entropies, where following SciPy's source would be wrong or slow."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from scipy import integrate, special, stats

from gradrules.core import builtin
from gradrules.core.levels import holds_tracked
from gradrules.core.operands import as_array, first_box
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.rules.numpy.common import on_values
from gradrules.rules.scipy._followed import call_source
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy.stats.following import FAMILIES, call, call_hook, family_of
from gradrules.rules.scipy.stats.hooks import on_vectors


@builtin.composite(stats.rv_continuous.moment, hides_boxes=True)
def _moment(dist: Any, order: Any, *args: Any, **kwds: Any) -> Any:
    """SciPy has a special case for a location of zero, in which that plays no part."""
    moment = functools.partial(call_source, stats.rv_continuous.moment, dist)
    shapes, loc, scale = dist._parse_args(*args, **kwds)
    if not holds_tracked(loc):
        return moment(order, *args, **kwds)
    value = stop_gradient(moment(*stop_gradient((order, *args)), **stop_gradient(kwds)))
    n, loc, scale = int(stop_gradient(order)), as_array(loc), as_array(scale)
    parameters = (np.stack(shapes, -1),) if family_of(dist) == "poisson_binom" else shapes
    terms = [
        math.comb(n, k) * loc ** (n - k) * scale**k * moment(k, *parameters) for k in range(n + 1)
    ]
    return with_formula(value, sum(terms[1:], terms[0]))


def integrated(*args: Any, family: str, hook: str) -> Any:
    return np.float64(getattr(stats.rv_continuous, hook)(FAMILIES[family], *args))


def _by_density(hook: str, integrand: Function) -> None:
    """SciPy's generic integral is differentiated as that of `integrand(x, density, *options)`."""
    function: Any = getattr(stats.rv_continuous, hook, None)

    @builtin.composite(function, hides_boxes=True)
    def composite(dist: Any, /, *args: Any) -> Any:
        if (family := family_of(dist)) is None:
            value = call_source(function, dist, *stop_gradient(args))
        elif first_box(args) is None:
            value = function(dist, *args)
        else:
            value = on_values(integrated, *args, family=family, hook=hook)
        if not holds_tracked(args):
            return value
        count = len(args) - dist.numargs
        options, shapes = args[:count], tuple(np.reshape(as_array(a), ()) for a in args[count:])

        def at(x: Any, *shapes: Any) -> Any:
            return integrand(x, on_vectors(dist, "_pdf", x, *shapes), *options)

        low, high = call_hook(dist, "_get_support", *shapes)
        # Cut where the mass is, which an integral over the whole line might not find.
        bulk = call(dist.ppf, [0.05, 0.95], *stop_gradient(shapes))
        cuts = [low, *stop_gradient(bulk), high]
        parts = [call(integrate.quad, at, a, b, shapes)[0] for a, b in itertools.pairwise(cuts)]
        return with_formula(stop_gradient(value), sum(parts))


# SciPy integrates powers of the quantiles, each of which may be a search over integrals.
_by_density("_mom1_sc", lambda x, density, order: x**order * density)
_by_density("_entropy", lambda x, density: special.entr(np.where(density > 0, density, 1)))
