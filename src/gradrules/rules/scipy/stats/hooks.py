"""Rules for the hooks of SciPy's own distributions: the private methods at location 0 and scale 1.

A density is followed. The slope of a tail is the density, and a quantile is differentiated through
its tail, so neither needs a rule for the compiled code or the search that gives its value.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from scipy import stats

from gradrules.core import builtin
from gradrules.core.levels import holds_tracked, is_tracked
from gradrules.core.operands import as_array, first_box
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk
from gradrules.core.values import Function
from gradrules.operators.api import jvp
from gradrules.program.engines.native.lower import Lowering
from gradrules.rules.numpy.common import on_values
from gradrules.rules.scipy._followed import call_source
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy.stats.following import FAMILIES, call_hook, family_of

# `rule(source, family, hook, *arrays)`, where `source(*arrays)` follows SciPy's own code.
HookRule = Callable[..., Any]
_SIGNS = {"_cdf": 1, "_sf": -1}
_INVERTED = {"_ppf": "_cdf", "_isf": "_sf"}
# Their tails, quantiles and densities have no branch and no search, so they can be compiled.
_STRAIGHT = set(
    """norm lognorm t gamma chi2 invgamma f expon uniform cauchy laplace logistic weibull_min pareto
    halfnorm halfcauchy gumbel_r gumbel_l rayleigh genextreme genpareto""".split()
)
# By family and hook: what to differentiate in place of SciPy's source.
formulas: dict[tuple[str, str], Function] = {}


def declare(function: Any, hook: str, rule: HookRule) -> None:
    """Give a rule to the function behind a hook. Users' subclasses inherit only its source."""
    if type(function) is not FunctionType:
        return

    @builtin.composite(function, hides_boxes=True)
    def composite(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (family := family_of(dist)) is None:
            return call_source(function, dist, *args, **kwargs)
        if first_box((args, kwargs)) is None:
            return function(dist, *args, **kwargs)
        if kwargs:
            args = inspect.signature(function).bind(dist, *args, **kwargs).args[1:]
        source = functools.partial(call_source, function, dist)
        with np.errstate(all="ignore"):
            return rule(source, family, hook, *map(as_array, args))


def evaluate(x: Any, *shapes: Any, family: str, hook: str) -> Any:
    """SciPy's value. As in its own calls, the hook never meets shapes that are not valid."""
    dist, shape = FAMILIES[family], np.broadcast_shapes(*map(np.shape, (x, *shapes)))
    with np.errstate(all="ignore"):
        valid = dist._argcheck(*shapes)
        if np.all(valid) and _takes_scalars(family) and not any(map(np.ndim, shapes)):
            return np.array(getattr(dist, hook)(np.ravel(x), *shapes), float).reshape(shape)[()]
        value, valid = np.full(shape, np.nan), np.broadcast_to(valid, shape).astype(bool)
        if valid.any():
            given = [np.broadcast_to(array, shape)[valid] for array in (x, *shapes)]
            value[valid] = getattr(dist, hook)(*given)
    return value[()]


def _is_discrete(family: str) -> bool:
    return isinstance(FAMILIES[family], stats.rv_discrete)


def _takes_scalars(family: str | None) -> bool:
    """Whether hooks broadcast their shapes, which then need not be repeated for each point."""
    return family not in (None, "norminvgauss")


def constant(source: Function, family: str, hook: str, *arrays: Any) -> Any:
    """SciPy's value. `prepare` sees its source only if that takes the same steps for any input."""
    arrays = stop_gradient(arrays)
    if family in _STRAIGHT and first_box(arrays) is not None:
        value = as_array(source(*arrays))
        return np.broadcast_to(value, np.broadcast_shapes(*map(np.shape, arrays))).astype(float)
    return on_values(evaluate, *arrays, family=family, hook=hook)


def by_formula(source: Function, family: str, hook: str, *arrays: Any) -> Any:
    if (formula := formulas.get((family, hook))) is None:
        return source(*arrays)
    return with_formula(constant(source, family, hook, *arrays), formula(*arrays))


def _in_shape(i: int, f: Function, x: Any, *shapes: Any) -> Any:
    """The partial of an elementwise function in one of its shapes."""
    tangents = [np.ones(shape.shape)[()] if j == i else None for j, shape in enumerate(shapes)]
    return jvp(f, (x, *shapes), (None, *tangents))[1]


def _of_family(family: str, hook: str, x: Any, *shapes: Any) -> Any:
    with np.errstate(all="ignore"):
        return on_vectors(FAMILIES[family], hook, x, *shapes)


def on_vectors(dist: Any, hook: str, x: Any, *shapes: Any) -> Any:
    """Call a hook as SciPy does, with vectors of one length."""
    shape = np.broadcast_shapes(*map(np.shape, (x, *shapes)))
    family = family_of(dist)
    keeps_scalars = family in _STRAIGHT or (
        _takes_scalars(family) and hook.endswith(("pdf", "pmf"))
    )

    def vector(array: Any) -> Any:
        array = array if np.shape(array) == shape else np.broadcast_to(array, shape)
        return array if len(shape) == 1 else np.reshape(array, -1)

    given = [vector(array) if np.ndim(array) or not keeps_scalars else array for array in shapes]
    value = as_array(call_hook(dist, hook, vector(x), *given))
    if value.shape == shape:
        return value
    return np.reshape(value, shape) if value.size != 1 else np.broadcast_to(np.sum(value), shape)


def mass_gained(x: Any, *shapes: Any, family: str, orders: tuple[int, ...]) -> Any:
    """The integral of the density, from where `x` is to where it moves. So its value is zero.

    The density is first differentiated in each of the shapes that `orders` lists.
    """
    return np.zeros(np.broadcast_shapes(*map(np.shape, (x, *shapes))))[()]


@builtin.scalar_rule(
    mass_gained, in_double=True, lower=lambda low, step, *_, **__: low.convert(step, 0.0)
)
def _mass_gained(y: Any, x: Any, *shapes: Any, family: str, orders: tuple[int, ...]) -> Any:
    density: Function = functools.partial(_of_family, family, "_pdf")
    for i in orders:
        density = functools.partial(_in_shape, i, density)
    gained = functools.partial(operation(mass_gained).bind, x, *shapes, family=family)
    in_shapes = [
        Thunk(functools.partial(gained, orders=(*orders, i))) if is_tracked(x) else None
        for i in range(len(shapes))
    ]
    return Thunk(lambda: density(x, *shapes)), *in_shapes


def _tail(source: Function, family: str, hook: str, x: Any, *shapes: Any) -> Any:
    if _is_discrete(family):  # the generic `_sf` serves both kinds
        return source(x, *shapes)
    at_fixed_point = by_formula if holds_tracked(shapes) else constant
    value = at_fixed_point(source, family, hook, stop_gradient(x), *shapes)
    if not is_tracked(x):
        return value
    return value + _SIGNS[hook] * operation(mass_gained).bind(x, *shapes, family=family, orders=())


def _log_tail(source: Function, family: str, hook: str, *arrays: Any) -> Any:
    """SciPy's generic form searches for the median, which needs no derivative."""
    if _is_discrete(family):  # older versions have one for both kinds
        return source(*arrays)
    value = constant(source, family, hook, *arrays)
    if not holds_tracked(arrays):
        return value
    return with_formula(value, np.log(_of_family(family, hook.replace("log", ""), *arrays)))


def quantile(x: Any, q: Any, *shapes: Any, family: str, hook: str) -> Any:
    """The known quantile `x`, as a function of the other arguments."""
    return np.copy(x)[()]


@builtin.scalar_rule(quantile, in_double=True, lower=Lowering.convert)
def _quantile_partials(x: Any, _: Any, q: Any, *shapes: Any, family: str, hook: str) -> Any:
    """From `tail(x, *shapes) == q`."""
    tail = functools.partial(_of_family, family, _INVERTED[hook])
    in_q = _SIGNS[_INVERTED[hook]] / _of_family(family, "_pdf", x, *shapes)

    def in_shape(i: int) -> Any:
        return -in_q * _in_shape(i, tail, x, *shapes)

    return None, in_q, *[Thunk(functools.partial(in_shape, i)) for i in range(len(shapes))]


def _quantile(source: Function, family: str, hook: str, q: Any, *shapes: Any) -> Any:
    if (family, hook) in formulas:
        return by_formula(source, family, hook, q, *shapes)
    if _is_discrete(family) or not holds_tracked((q, shapes)):
        return constant(source, family, hook, q, *shapes)
    at, fixed = stop_gradient((q, shapes))
    is_end = (at == 0) | (at == 1)
    x = constant(source, family, hook, np.where(is_end, 0.5, at), *fixed)
    support = call_hook(FAMILIES[family], "_get_support", *fixed)
    x = np.where(is_end, np.where(at == (hook == "_isf"), *support), x)
    return operation(quantile).bind(x, q, *shapes, family=family, hook=hook)


for _dist in FAMILIES.values():
    for _hook in _INVERTED:
        declare(getattr(type(_dist), _hook), _hook, _quantile)
    for _hook in _SIGNS if isinstance(_dist, stats.rv_continuous) else ():
        declare(getattr(type(_dist), _hook), _hook, _tail)
for _hook in ("_logcdf", "_logsf"):
    declare(getattr(stats.rv_continuous, _hook), _hook, _log_tail)


def _constant_mask(name: str) -> None:
    """The ends of a support have cases of their own, which are no ties of the result's."""
    function: Any = getattr(stats.rv_continuous, name, None)
    builtin.composite(function)(
        lambda dist, /, *args: call_source(function, dist, *stop_gradient(args))
    )


_constant_mask("_support_mask")
_constant_mask("_open_support_mask")
