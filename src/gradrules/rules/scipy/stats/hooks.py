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
from gradrules.rules.scipy.stats.following import (
    FAMILIES,
    call_hook,
    call_source,
    family_of,
    with_value,
)

# `rule(source, family, hook, *arrays)`, where `source(*arrays)` follows SciPy's own code.
HookRule = Callable[..., Any]
_SIGNS = {"_cdf": 1, "_sf": -1}
_INVERTED = {"_ppf": "_cdf", "_isf": "_sf"}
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
        if np.all(valid) and takes_scalars(family) and not any(map(np.ndim, shapes)):
            return np.array(getattr(dist, hook)(np.ravel(x), *shapes), float).reshape(shape)[()]
        value, valid = np.full(shape, np.nan), np.broadcast_to(valid, shape).astype(bool)
        if valid.any():
            given = [np.broadcast_to(array, shape)[valid] for array in (x, *shapes)]
            value[valid] = getattr(dist, hook)(*given)
    return value[()]


builtin.constant(evaluate)


def takes_scalars(family: str | None) -> bool:
    """Whether hooks broadcast their shapes, which then need not be repeated for each point."""
    return family not in (None, "norminvgauss")


def constant(source: Function, family: str, hook: str, *arrays: Any) -> Any:
    """SciPy's value, in one step of a program."""
    return operation(evaluate).run_whole(arrays, {"family": family, "hook": hook})


def by_formula(source: Function, family: str, hook: str, *arrays: Any) -> Any:
    if (formula := formulas.get((family, hook))) is None:
        return source(*arrays)
    return with_value(constant(source, family, hook, *arrays), formula(*arrays))


def _in_shape(i: int, f: Function, x: Any, *shapes: Any) -> Any:
    """The partial of an elementwise function in one of its shapes."""
    moving = shapes[i].astype(float)
    along = lambda shape: f(x, *shapes[:i], shape, *shapes[i + 1 :])  # noqa: E731
    return jvp(along, (moving,), (np.ones(moving.shape)[()],))[1]


def _flat(family: str, hook: str, x: Any, *shapes: Any) -> Any:
    with np.errstate(all="ignore"):
        return on_vectors(FAMILIES[family], hook, x, *shapes)


def on_vectors(dist: Any, hook: str, x: Any, *shapes: Any) -> Any:
    """Call a hook as SciPy does, with vectors of one length."""
    shape = np.broadcast_shapes(*map(np.shape, (x, *shapes)))
    keeps_scalars = takes_scalars(family_of(dist)) and hook.endswith(("pdf", "pmf"))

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
    density: Function = functools.partial(_flat, family, "_pdf")
    for i in orders:
        density = functools.partial(_in_shape, i, density)
    gained = functools.partial(operation(mass_gained).bind, x, *shapes, family=family)
    in_shapes = [
        Thunk(functools.partial(gained, orders=(*orders, i))) if is_tracked(x) else None
        for i in range(len(shapes))
    ]
    return Thunk(lambda: density(x, *shapes)), *in_shapes


def _tail(source: Function, family: str, hook: str, x: Any, *shapes: Any) -> Any:
    if isinstance(FAMILIES[family], stats.rv_discrete):  # the generic `_sf` serves both kinds
        return source(x, *shapes)
    at_fixed_point = by_formula if holds_tracked(shapes) else constant
    value = at_fixed_point(source, family, hook, stop_gradient(x), *shapes)
    if not is_tracked(x):
        return value
    return value + _SIGNS[hook] * operation(mass_gained).bind(x, *shapes, family=family, orders=())


def _log_tail(source: Function, family: str, hook: str, *arrays: Any) -> Any:
    """SciPy's generic form searches for the median, which needs no derivative."""
    if isinstance(FAMILIES[family], stats.rv_discrete):  # older versions have one for both kinds
        return source(*arrays)
    value = constant(source, family, hook, *arrays)
    if not holds_tracked(arrays):
        return value
    return with_value(value, np.log(_flat(family, hook.replace("log", ""), *arrays)))


def quantile(q: Any, *shapes: Any, family: str, hook: str) -> Any:
    is_end = (q == 0) | (q == 1)
    x = evaluate(np.where(is_end, 0.5, q), *shapes, family=family, hook=hook)
    if not np.any(is_end):
        return x
    with np.errstate(all="ignore"):
        support = FAMILIES[family]._get_support(*shapes)
    return np.where(is_end, np.where(q == (hook == "_isf"), *support), x)[()]


@builtin.scalar_rule(quantile, in_double=True)
def _quantile_partials(x: Any, q: Any, *shapes: Any, family: str, hook: str) -> Any:
    """From `tail(x, *shapes) == q`."""
    tail = functools.partial(_flat, family, _INVERTED[hook])
    in_q = _SIGNS[_INVERTED[hook]] / _flat(family, "_pdf", x, *shapes)
    in_shapes = [
        Thunk(lambda i=i: -in_q * _in_shape(i, tail, x, *shapes))  # type: ignore[misc]
        for i in range(len(shapes))
    ]
    return in_q, *in_shapes


def _quantile(source: Function, family: str, hook: str, *arrays: Any) -> Any:
    if isinstance(FAMILIES[family], stats.rv_discrete):  # a staircase
        return constant(source, family, hook, *arrays)
    return operation(quantile).bind(*arrays, family=family, hook=hook)


for _dist in FAMILIES.values():
    for _hook in _INVERTED:
        declare(getattr(type(_dist), _hook), _hook, _quantile)
    for _hook in _SIGNS if isinstance(_dist, stats.rv_continuous) else ():
        declare(getattr(type(_dist), _hook), _hook, _tail)
for _hook in ("_logcdf", "_logsf"):
    declare(getattr(stats.rv_continuous, _hook), _hook, _log_tail)
