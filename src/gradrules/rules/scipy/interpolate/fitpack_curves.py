"""FITPACK's splines of one variable."""

import functools
import inspect
import warnings
from typing import Any

import numpy as np
from scipy import interpolate

from gradrules.core import builtin
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import concrete, holds_tracked
from gradrules.core.operands import as_array, unbox_objects
from gradrules.core.values import Function
from gradrules.overdubbing.compiled import tied
from gradrules.overdubbing.leftovers import storing_on
from gradrules.rules.scipy._formulas import (
    column,
    doubles,
    largest,
    on_copies,
    with_checked_formula,
    with_formula,
)
from gradrules.rules.scipy.interpolate.basis import (
    blanked,
    clamped,
    design,
    integral,
    not_a_knot,
    periodic_knots,
    polished,
    with_ends,
)
from gradrules.rules.scipy.interpolate.fitting import UNDETERMINED, curve

OTHER_KNOTS = "a spline with the knots that FITPACK chose"
_ODD_KNOTS = "this spline of FITPACK's, whose knots repeat or are out of order"
_SEARCHED = (
    "a smoothing spline with s > 0 has no derivative in its data: FITPACK searches for its knots "
    "and meets s only roughly. Use s=0, a least-squares spline with given knots, or "
    "make_smoothing_spline with lam."
)


def inner_function(name: str) -> Any:
    """What the public functions and the classes call. It is Python, but its kernel varies."""
    return builtin.optional("scipy.interpolate._fitpack_impl", name)


def searched(value: Any, *inputs: Any) -> Any:
    """What a search for knots gave, which is refused if its derivative is needed."""
    return tied(value, flatten(inputs)[0], _SEARCHED)


def _parts(tck: Any) -> tuple[Any, Any, int]:
    """With a column of coefficients for each coordinate of a parametric curve."""
    return doubles(tck[0]), doubles(tck[1]).T, int(tck[2])


def _like(value: Any, formula: Any, size: Any) -> Any:
    """SciPy's result, which has lists for the formula's axes over coordinates and points."""
    if isinstance(value, list):
        return [_like(part, formula[i], size) for i, part in enumerate(value)]
    return with_checked_formula(value, formula, _ODD_KNOTS, size)


@builtin.composite(inner_function("splev"))
def _splev(x: Any, tck: Any, der: int = 0, ext: int = 0) -> Any:
    value = on_copies(inner_function("splev"), x, tck, der, ext)
    (t, c, k), q = _parts(tck), np.ravel(doubles(x))
    if not q.size:
        return value
    band = design(t, k, clamped(q, t, k) if ext == 3 and not der else q, der)
    formula = band.times(c)
    if ext == 1:
        formula = blanked(formula, q, t[k], t[len(t) - k - 1], 0.0)
    return _like(value, formula.T, largest(c) * largest(band.entries))


@builtin.composite(inner_function("spalde"))
def _spalde(x: Any, tck: Any) -> Any:
    value = on_copies(inner_function("spalde"), x, tck)
    (t, c, k), q = _parts(tck), np.ravel(doubles(x))
    formula = np.stack([design(t, k, q, nu).times(c) for nu in range(k + 1)]).T
    return _like(value, formula, largest(c))


@builtin.composite(inner_function("splint"))
def _splint(a: Any, b: Any, tck: Any, full_output: int = 0) -> Any:
    value = on_copies(inner_function("splint"), a, b, tck, full_output)
    (t, c, k), a, b = _parts(tck), doubles(a), doubles(b)
    if type(value) is not tuple:
        return _like(value, integral(t, c, k, a, b), largest(c) * largest(t))
    if holds_tracked((a, b, t)):
        raise builtin.unsupported(interpolate.splint, "full_output with tracked knots or limits")
    return _like(value[0], integral(t, c, k, a, b), largest(c) * largest(t)), value[1]


@builtin.composite(inner_function("sproot"))
def _sproot(tck: Any, mest: int = 10) -> Any:
    t, c, k = _parts(tck)
    if c.ndim > 1:
        return [_sproot((t, line, k), mest) for line in c.T]
    roots = on_copies(inner_function("sproot"), tck, mest)
    with np.errstate(all="ignore"):
        formula = polished(roots, lambda q, nu: design(t, k, q, nu).times(c))
    return with_checked_formula(roots, formula, "a repeated root of a spline", largest(t))


builtin.refuse(
    "the coefficients that it returns end in uninitialised memory. Use BSpline.insert_knot.",
    inner_function("insert"),
)


def _fitted(
    theirs: Any, x: Any, y: Any, w: Any, ends: Any, inner: Any, k: int, is_periodic: Any = False
) -> Any:
    """FITPACK's knots, coefficients and sum of squares, with their derivatives.

    They have some if the knots were given, or are those of interpolation, or there are none inside.
    """
    x, y, w = doubles(x), doubles(y), None if w is None else doubles(w)
    count, size = len(theirs[0]) - 2 * k - 2, len(theirs[0]) - k - 1
    if inner is None and count == 0 and not is_periodic:
        inner = np.empty(0)
    if is_periodic:
        t = periodic_knots(x, k, inner)
    else:
        low, high = (x[i] if end is None else end for i, end in zip((0, -1), ends, strict=True))
        t = with_ends(not_a_knot(x, k) if inner is None else inner, low, high, k)
    if len(t) != len(theirs[0]):
        return searched(theirs, x, y, w, ends)
    c = curve(t, k, x, y, w, is_periodic)
    residuals = (design(t, k, x).times(c) - y) * (1 if w is None else column(w, y))
    return (
        with_checked_formula(theirs[0], t, OTHER_KNOTS),
        with_checked_formula(theirs[1], np.concatenate([c, theirs[1][size:]]), UNDETERMINED),
        with_formula(theirs[2], np.sum(np.square(residuals[:-1] if is_periodic else residuals))),
    )


def is_search(s: Any, has_inner_knots: bool) -> bool:
    """Whether a fit that chose its own knots is neither an interpolant nor one polynomial."""
    return has_inner_knots and bool(s is None or s > 0)


def arguments_of(function: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


@builtin.composite(inner_function("splrep"))
def _splrep(*args: Any, **kwargs: Any) -> Any:
    given = arguments_of(inner_function("splrep"), *args, **kwargs)
    value = on_copies(inner_function("splrep"), **given)
    (t, c, _), fp, *rest = value if given["full_output"] else (value, np.float64(0))
    x, y, w, k, s, inner = (given[name] for name in ("x", "y", "w", "k", "s", "t"))
    s = 0 if s is None and w is None else s
    if inner is None and is_search(s, bool(given["per"]) or len(t) > 2 * k + 2):
        t, c, fp = searched((t, c, fp), args, kwargs)
    else:
        ends, inner = (given["xb"], given["xe"]), None if inner is None else doubles(inner)
        t, c, fp = _fitted((t, c, fp), x, y, w, ends, inner, k, given["per"])
    return ((t, c, k), fp, *rest) if given["full_output"] else (t, c, k)


@builtin.composite(inner_function("splprep"))
def _splprep(*args: Any, **kwargs: Any) -> Any:
    given = arguments_of(inner_function("splprep"), *args, **kwargs)
    value = on_copies(inner_function("splprep"), **given)
    ([t, c, _], u), fp, *rest = value if given["full_output"] else (value, np.float64(0))
    points, k, is_periodic = doubles(given["x"]).T, given["k"], given["per"]
    if is_periodic:
        points = np.concatenate([points[:-1], points[:1]])
    if given["u"] is None:
        lengths = np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1))
        u, ends = with_formula(u, np.concatenate([[0], lengths / lengths[-1]])), (0, 1)
    else:
        u, ends = with_formula(u, doubles(given["u"])), (given["ub"], given["ue"])
    inner = doubles(given["t"])[k + 1 : -k - 1] if given["task"] == -1 else None
    theirs = (t, np.stack(c, axis=1), fp)
    if inner is None and is_search(given["s"], bool(is_periodic) or len(t) > 2 * k + 2):
        t, c, fp = searched(theirs, args, kwargs)
    else:
        t, c, fp = _fitted(theirs, u, points, given["w"], ends, inner, k, is_periodic)
    result = [t, list(c.T), k], u
    return (result, fp, *rest) if given["full_output"] else result


def built(cls: type, given: dict[str, Any]) -> Any:
    """An instance from the present values. The caller must replace all that depends on them."""
    with warnings.catch_warnings(action="ignore"):  # the call that gave its arrays has warned
        spline = on_copies(cls, **map_leaves(concrete, given))
    storing_on(spline)
    return spline


def _arrays_of(cls: type, **given: Any) -> Any:
    spline = cls(**given)
    return *spline._eval_args[:2], spline.get_residual()


def _univariate(cls: type, *args: Any, **kwargs: Any) -> Any:
    given = map_leaves(unbox_objects, arguments_of(cls, *args, **kwargs))
    theirs, k = on_copies(_arrays_of, cls, **given), given["k"]
    x, y, w = (v if v is None else np.ravel(as_array(v)) for v in map(given.get, "xyw"))
    if is_search(given.get("s", 0), len(theirs[0]) > 2 * k + 2):
        t, c, fp = searched(theirs, given)
    else:
        inner = doubles(given["t"]) if "t" in given else None
        t, c, fp = _fitted(theirs, x, y, w, given["bbox"], inner, k)
    spline = built(cls, given)
    data = list(spline._data)
    # The workspace is longer than the spline. `set_smoothing_factor` fits the data in it again.
    data[8:11] = *[np.pad(v, (0, len(data[8]) - len(v))) for v in (t, c)], fp
    data[:3] = x, y, data[2] if w is None else w
    spline._data, spline._eval_args = tuple(data), (t, data[9][: len(c)], k)
    return spline


for _name in ("UnivariateSpline", "InterpolatedUnivariateSpline", "LSQUnivariateSpline"):
    _class = getattr(interpolate, _name)
    builtin.composite(_class)(functools.partial(_univariate, _class))
