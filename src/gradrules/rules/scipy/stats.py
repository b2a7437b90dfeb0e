"""`scipy.stats`: locations, scales, supports and freezing, around the formulas of each family."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import decide, holds_tracked, is_tracked
from gradrules.core.operands import first_box
from gradrules.core.operation import find_operation
from gradrules.core.stopping import stop_gradient
from gradrules.errors import NoRuleError
from gradrules.rules.scipy._families import formulas_of
from gradrules.rules.scipy._multivariate import as_real, dirichlet_logpdf, normal_logpdf

# Each method's value below and above the support.
_OUTSIDE = {
    **dict.fromkeys(("pdf", "pmf"), (0.0, 0.0)),
    **dict.fromkeys(("logpdf", "logpmf"), (-np.inf, -np.inf)),
    "cdf": (0.0, 1.0),
    "sf": (1.0, 0.0),
    "logcdf": (-np.inf, 0.0),
    "logsf": (0.0, -np.inf),
}


def _refusal(dist: Any, method: str, detail: str = "") -> NoRuleError:
    name = getattr(dist, "name", type(dist).__name__.removesuffix("_gen"))
    return NoRuleError(
        f"scipy.stats.{name}.{method} has no derivative rule{detail}. Write its formula in NumPy "
        "and scipy.special, or pass it gr.stop_gradient(x) if no derivative should flow through it."
    )


@functools.cache
def _signature(first: str, shapes: str | None, discrete: bool) -> inspect.Signature:
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [parameter(name) for name in [first, *(shapes or "").replace(",", " ").split()]]
    scale = [] if discrete else [parameter("scale", default=1.0)]
    return inspect.Signature([*required, parameter("loc", default=0.0), *scale])


def _evaluate(method: str, dist: Any, /, *args: Any, **kwargs: Any) -> Any:
    formulas, discrete = formulas_of(dist), isinstance(dist, stats.rv_discrete)
    if method not in formulas and "log" + method not in formulas:
        raise _refusal(dist, method)
    quantile = method not in _OUTSIDE
    first = "q" if quantile else "k" if discrete else "x"
    bound = _signature(first, dist.shapes, discrete).bind(*args, **kwargs)
    bound.apply_defaults()
    given = {name: as_real(value) for name, value in bound.arguments.items()}
    if discrete:
        for name in ("k", "loc", *(["n"] if dist.name in ("binom", "betabinom") else [])):
            if is_tracked(given[name]):
                raise _refusal(dist, method, f" in {name}, which is an integer")
    x, loc, scale = given.pop(first), given.pop("loc"), given.pop("scale", 1.0)
    shapes = list(given.values())
    with np.errstate(all="ignore"):
        valid = formulas["valid"](*shapes) & (scale > 0) & ~np.isnan(x - loc)
        if quantile:
            valid = valid & (x >= 0) & (x <= 1)
            value = _quantile(formulas, method, x, shapes) * scale + loc
        else:
            value = _at_point(formulas, method, (x - loc) / scale, shapes, scale, valid, discrete)
        # A product, so that the derivative is NaN wherever the value is.
        return value * np.where(valid, 1.0, np.nan)


def _quantile(formulas: Any, method: str, q: Any, shapes: list[Any]) -> Any:
    if is_tracked(q):  # its one-sided slope at 0 and 1 is the formula's
        return formulas[method](q, *shapes)
    low, high = formulas["support"](*shapes)
    end = (q == 0) | (q == 1)
    inner = formulas[method](np.where(end, 0.5, q), *shapes)
    return np.where(end, np.where(q == (0 if method == "ppf" else 1), low, high), inner)


def _at_point(
    formulas: Any, method: str, z: Any, shapes: list[Any], scale: Any, valid: Any, discrete: bool
) -> Any:
    low, high = formulas["support"](*shapes)
    if method.endswith(("pdf", "pmf")):
        below, above = (z < low) | np.isinf(z), z > high
        if discrete:
            below = below | (z != np.floor(z))
    elif discrete:
        z = np.floor(z)
        below, above = z < low, z >= high
    else:
        below, above = z <= low, z >= high
    outside = (below | above) & valid
    z = np.where(outside, formulas["point"](*map(stop_gradient, shapes)), z)
    if method.endswith("pdf"):
        value = formulas["logpdf"](z, *shapes) - np.log(scale)
        if method == "pdf":  # where it vanishes at an end, the logarithm has no slope
            value = np.exp(np.where(value == -np.inf, -np.inf, value))
    elif method in formulas:
        value = formulas[method](z, *shapes)
    else:
        value = np.exp(formulas["logpmf"](z, *shapes))
    return np.where(outside, np.where(below, *_OUTSIDE[method]), value)


@dataclasses.dataclass(eq=False)
class _Frozen:
    """A distribution frozen with tracked parameters."""

    dist: Any
    args: tuple[Any, ...]
    kwds: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dist", "args", "kwds"):
            raise AttributeError(name)
        if name in (*_OUTSIDE, "ppf", "isf") and hasattr(self.dist, name):
            return functools.partial(self._call, name)
        if not hasattr(self.dist, name) and name not in ("mean", "cov", "dim", "alpha"):
            raise AttributeError(f"a frozen distribution has no attribute {name!r}")
        if holds_tracked((self.args, self.kwds)):
            raise _refusal(self.dist, name)
        args, kwds = map_leaves(decide, (self.args, self.kwds))
        return getattr(self.dist(*args, **kwds), name)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) != 1:
            raise _refusal(self.dist, name, " when frozen, except for one argument")
        args = (self.dist, *args, *kwargs.values(), *self.args)
        method = getattr(type(self.dist), name)
        if (
            (op := find_operation(method))
            and op.composite
            and first_box((args, self.kwds)) is not None
        ):
            return op.run_builtin(args, self.kwds)
        if holds_tracked((args, self.kwds)):
            raise _refusal(self.dist, name)
        return method(*map_leaves(decide, args), **map_leaves(decide, self.kwds))


@builtin.composite(
    stats.rv_continuous.__call__, stats.rv_continuous.freeze, type(stats.dirichlet).__call__
)
def _freeze(dist: Any, /, *args: Any, **kwds: Any) -> _Frozen:
    if dist is stats.dirichlet:
        args, kwds = args[:1], {k: v for k, v in kwds.items() if k != "seed"}
    return _Frozen(dist, args, kwds)


@builtin.composite(type(stats.multivariate_normal).__call__)
def _freeze_normal(
    dist: Any, mean: Any = None, cov: Any = 1, allow_singular: Any = False, seed: Any = None
) -> _Frozen:
    if seed is not None:
        raise _refusal(dist, "__call__", " with seed=")
    return _Frozen(dist, (), {"mean": mean, "cov": cov, "allow_singular": allow_singular})


def _declare_univariate(name: str, base: type, frozen: type) -> None:
    builtin.composite(getattr(base, name))(functools.partial(_evaluate, name))

    @builtin.composite(getattr(frozen, name))
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _Frozen(self.dist, self.args, self.kwds)._call(name, *args, **kwargs)


def _declare_multivariate(
    dist: Any, frozen: type, logpdf: Callable[..., Any], parameters: Callable[[Any], Any]
) -> None:
    builtin.composite(type(dist).logpdf)(lambda _, *args, **kwargs: logpdf(*args, **kwargs))
    builtin.composite(type(dist).pdf)(lambda _, *args, **kwargs: np.exp(logpdf(*args, **kwargs)))
    builtin.composite(vars(frozen)["logpdf"])(lambda self, x: logpdf(x, *parameters(self)))
    builtin.composite(vars(frozen)["pdf"])(lambda self, x: np.exp(logpdf(x, *parameters(self))))


for _base, _example in ((stats.rv_continuous, stats.norm()), (stats.rv_discrete, stats.poisson(1))):
    for _name in (*_OUTSIDE, "ppf", "isf"):
        if hasattr(_base, _name):
            _declare_univariate(_name, _base, type(_example))
_declare_multivariate(
    stats.multivariate_normal,
    type(stats.multivariate_normal()),
    normal_logpdf,
    lambda frozen: (frozen.mean, frozen.cov, frozen.allow_singular),
)
_declare_multivariate(
    stats.dirichlet, type(stats.dirichlet([1, 1])), dirichlet_logpdf, lambda frozen: (frozen.alpha,)
)
