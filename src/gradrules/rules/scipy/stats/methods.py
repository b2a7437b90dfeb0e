"""The public methods of univariate distributions: locations, scales, supports and freezing.

SciPy's own drop the points outside the support by indexing, so `prepare` would trace them again for
new data. These select instead, and call the same hooks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from gradrules.core import builtin
from gradrules.core.levels import Box, holds_tracked, is_tracked
from gradrules.core.operands import as_array, first_box
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.rules.scipy._followed import call_source
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy.stats.following import call, call_hook, family_of
from gradrules.rules.scipy.stats.hooks import on_vectors

# Each method's value below and above the support.
_OUTSIDE = {
    **dict.fromkeys(("pdf", "pmf"), (0.0, 0.0)),
    **dict.fromkeys(("logpdf", "logpmf"), (-np.inf, -np.inf)),
    "cdf": (0.0, 1.0),
    "sf": (1.0, 0.0),
    "logcdf": (-np.inf, 0.0),
    "logsf": (0.0, -np.inf),
}
_FROZEN = {stats.rv_continuous: type(stats.norm()), stats.rv_discrete: type(stats.poisson(1))}


def _as_real(value: Any) -> Any:
    array = np.asarray(value)[()] if first_box(value) is None else as_array(value)
    if array.dtype.kind == "c":
        raise NoRuleError("scipy.stats has no rule for complex values. Pass their real part.")
    return array


def _select(condition: Any, chosen: Any, other: Callable[[], Any]) -> Any:
    """`np.where`, at no cost if the condition is known to hold everywhere."""
    if not isinstance(condition, Box) and np.all(condition):
        if np.broadcast_shapes(np.shape(condition), np.shape(chosen)) == np.shape(chosen):
            return chosen
    return np.where(condition, chosen, other())


def _inner_point(dist: Any, low: Any, high: Any) -> Any:
    """One that the hooks can be given in place of those outside the support."""
    step = 0.0 if isinstance(dist, stats.rv_discrete) else np.minimum((high - low) / 3, 1.0)
    return np.where(low > -np.inf, low + step, np.where(high < np.inf, high - step, 1.0))


def _refuse_integers(dist: Any, method: str, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if is_tracked(value):
            raise NoRuleError(
                f"scipy.stats.{dist.name}.{method} has no derivative in {name}, which must be an "
                "integer. Pass gr.stop_gradient of it."
            )


def _integer_shapes(dist: Any, shapes: Sequence[Any]) -> dict[str, Any]:
    if family_of(dist) in (None, "nbinom", "erlang"):  # these two take other numbers too
        return {}
    pairs = zip(dist._shape_info(), shapes, strict=False)
    return {info.name: shape for info, shape in pairs if info.integrality}


def _in_double(value: Any) -> Any:
    return value if value.dtype.kind == "f" and value.dtype.itemsize >= 8 else value.astype(float)


def _density(dist: Any, method: str, x: Any, shapes: list[Any], loc: Any, scale: Any) -> Any:
    z = _in_double((x - loc) / scale)
    at, fixed = stop_gradient((z, shapes))
    low, high = call_hook(dist, "_get_support", *fixed)
    inside = call_hook(dist, "_support_mask", at, *fixed)
    z = _select(inside, z, lambda: _inner_point(dist, low, high))
    value = on_vectors(dist, "_" + method, z, *shapes)
    if method == "pdf" and family_of(dist):
        # A formula may have no slope where it has died out, at an end or by underflow. The only
        # other zeros are at the centre of a two-sided family.
        is_centre = (at == 0) & ((low < 0) & (high > 0))
        inside = inside & ((stop_gradient(value) != 0) | is_centre)
    value = value / scale if method == "pdf" else value - np.log(scale)
    return _select(inside, value, lambda: _OUTSIDE[method][0]), ~np.isnan(at)


def _tail(dist: Any, method: str, x: Any, shapes: list[Any], loc: Any, scale: Any) -> Any:
    z = _in_double((x - loc) / scale)
    at, fixed = stop_gradient((z, shapes))
    low, high = call_hook(dist, "_get_support", *fixed)
    inside = (low < at) & (at < high)
    z = _select(inside, z, lambda: _inner_point(dist, low, high))
    value = on_vectors(dist, "_" + method, z, *shapes)
    return _select(inside, value, lambda: np.where(at <= low, *_OUTSIDE[method])), ~np.isnan(at)


def _discrete(dist: Any, method: str, k: Any, shapes: list[Any], loc: Any, scale: Any) -> Any:
    if is_mass := method.endswith("pmf"):
        _refuse_integers(dist, method, {"k": k, "loc": loc})
    moving = k - loc
    k, fixed = stop_gradient((moving, shapes))
    low, high = call_hook(dist, "_get_support", *fixed)
    if not is_mass:
        inside = (low <= k) & (k < high) & np.isfinite(k)
    elif hasattr(dist, "xk"):  # its points were listed, and need not be integers
        inside = (low <= k) & (k <= high)
    else:
        inside = (low <= k) & (k <= high) & call_hook(dist, "_nonzero", k, *fixed)
    point = _select(inside, moving, lambda: _inner_point(dist, low, high).astype(k.dtype))
    value = on_vectors(dist, "_" + method, point, *shapes)
    if not method.startswith("log"):  # only rounding is clipped, so the slope stays whole
        value = with_formula(np.clip(stop_gradient(value), 0.0, 1.0), value)
    return _select(inside, value, lambda: np.where(k < high, *_OUTSIDE[method])), ~np.isnan(k)


def _quantile(dist: Any, method: str, q: Any, shapes: list[Any], loc: Any, scale: Any) -> Any:
    at, is_discrete = stop_gradient(q), isinstance(dist, stats.rv_discrete)
    inside, is_probability = (at > 0) & (at < 1), (at >= 0) & (at <= 1)

    def ends(shapes: list[Any]) -> Any:
        low, high = call_hook(dist, "_get_support", *shapes)
        return np.where(at == (method == "isf"), low - is_discrete, high)

    if is_tracked(q) and not is_discrete:  # at 0 and 1 it has the slope from within
        z = on_vectors(dist, "_" + method, _select(is_probability, q, lambda: 0.5), *shapes)
        z = with_formula(_select(inside, stop_gradient(z), lambda: ends(stop_gradient(shapes))), z)
    else:
        z = on_vectors(dist, "_" + method, _select(inside, q, lambda: 0.5), *shapes)
        z = _select(inside, z, lambda: ends(shapes))
    return z * scale + loc, is_probability & ~np.isnan(stop_gradient(loc))


def _declare(base: type, method: str, formula: Function) -> None:
    """`formula` returns the value for valid parameters, and where the point is a valid one."""
    original, frozen = getattr(base, method), getattr(_FROZEN[base], method)
    first = original.__code__.co_varnames[1]

    @builtin.composite(original, hides_boxes=True)
    def of_distribution(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
        family = family_of(dist)
        if (family and first_box((args, kwargs)) is None) or not (args or first in kwargs):
            return original(dist, *args, **kwargs)
        x, *rest = args or [kwargs.pop(first)]
        shapes, loc, scale = dist._parse_args(*rest, **kwargs)
        x, loc, scale, *shapes = map(_as_real, (x, loc, scale, *shapes))
        if holds_tracked(shapes):
            _refuse_integers(dist, method, _integer_shapes(dist, shapes))
        with np.errstate(all="ignore"):
            valid = np.logical_and(call_hook(dist, "_argcheck", *stop_gradient(shapes)), scale > 0)
            if not family and not np.all(valid):  # a user's hooks expect never to meet these
                return call_source(original, dist, x, *rest, **kwargs)
            value, is_number = formula(dist, method, x, shapes, loc, scale)
            value, valid = _in_double(value), valid & is_number
            if not np.isnan(dist.badvalue):
                value = np.where(valid, value, dist.badvalue)
            elif isinstance(valid, Box) or not np.all(valid):
                # A product, so that the derivative is NaN wherever the value is.
                value = value * np.where(valid, 1.0, np.nan)
        return value[()] if isinstance(value, np.ndarray) and not value.ndim else value

    @builtin.composite(frozen, hides_boxes=True)
    def of_frozen(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return call_source(frozen, self, *args, **kwargs)
        return call(getattr(self.dist, method), *args, *self.args, **self.kwds)


for _method in ("pdf", "logpdf"):
    _declare(stats.rv_continuous, _method, _density)
for _method in ("cdf", "sf", "logcdf", "logsf"):
    _declare(stats.rv_continuous, _method, _tail)
for _method in ("pmf", "logpmf", "cdf", "sf", "logcdf", "logsf"):
    _declare(stats.rv_discrete, _method, _discrete)
for _base in _FROZEN:
    _declare(_base, "ppf", _quantile)
    _declare(_base, "isf", _quantile)


@builtin.composite(stats.rv_continuous.freeze)
def _freeze(dist: Any, /, *args: Any, **kwds: Any) -> Any:
    """SciPy builds the distribution anew, docstring and all, which costs more than a likelihood."""
    if not family_of(dist):
        return call_source(stats.rv_continuous.freeze, dist, *args, **kwds)
    base = stats.rv_discrete if isinstance(dist, stats.rv_discrete) else stats.rv_continuous
    frozen: Any = object.__new__(_FROZEN[base])
    frozen.args, frozen.kwds, frozen.dist = args, kwds, object.__new__(type(dist))
    vars(frozen.dist).update(vars(dist))
    frozen.random_state = dist._ctor_param["seed"]
    frozen.a, frozen.b = call_hook(dist, "_get_support", *dist._parse_args(*args, **kwds)[0])
    return frozen
