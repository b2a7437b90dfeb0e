"""FITPACK's splines of two variables."""

import functools
from typing import Any

import numpy as np
from scipy import interpolate

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.operands import unbox_objects
from gradrules.rules.scipy._formulas import (
    column,
    differentiated_as,
    doubles,
    largest,
    on_copies,
    with_checked_formula,
    with_formula,
)
from gradrules.rules.scipy.interpolate.basis import (
    BasisRows,
    clamped,
    design,
    integral,
    not_a_knot,
    tensor_design,
    with_ends,
)
from gradrules.rules.scipy.interpolate.fitpack_curves import (
    OTHER_KNOTS,
    arguments_of,
    built,
    inner_function,
    is_search,
    searched,
)
from gradrules.rules.scipy.interpolate.fitting import UNDETERMINED, least_squares, on_grid

_ODD_KNOTS = "this surface of FITPACK's, whose knots repeat or are out of order"


def _compiled(name: str) -> Any:
    return getattr(inner_function("dfitpack") or inner_function("_fitpack"), name, None)


def _table(tx: Any, ty: Any, c: Any, kx: int, ky: int) -> Any:
    shape = (len(tx) - kx - 1, len(ty) - ky - 1)
    return np.reshape(doubles(c)[: shape[0] * shape[1]], shape)


def _design(t: Any, k: int, q: Any, nu: int = 0) -> BasisRows:
    t = doubles(t)
    return design(t, k, clamped(np.ravel(doubles(q)), t, k), nu)


def _tabulated(bands: list[BasisRows], table: Any) -> Any:
    return bands[1].times(bands[0].times(table).T).T


def _evaluate(
    name: str, is_grid: bool, tx: Any, ty: Any, c: Any, kx: int, ky: int, *rest: Any
) -> Any:
    value, error = on_copies(_compiled(name), tx, ty, c, kx, ky, *rest)
    if error:
        return value, int(error)
    dx, dy, x, y = (0, 0, *rest)[-4:]
    table, bands = _table(tx, ty, c, kx, ky), [_design(tx, kx, x, dx), _design(ty, ky, y, dy)]
    if is_grid:
        formula = _tabulated(bands, table)
    else:
        formula = tensor_design(bands, table.shape).times(np.ravel(table))
    size = largest(table) * largest(bands[0].entries) * largest(bands[1].entries)
    return with_checked_formula(value, formula, _ODD_KNOTS, size), 0


for _name, _is_grid in {"bispev": True, "parder": True, "bispeu": False, "pardeu": False}.items():
    builtin.composite(_compiled(_name))(functools.partial(_evaluate, _name, _is_grid))


@differentiated_as(interpolate.bisplev)
def _bisplev(x: Any, y: Any, tck: Any, dx: int = 0, dy: int = 0) -> Any:
    tx, ty, _, kx, ky = tck
    return _tabulated([_design(tx, kx, x, dx), _design(ty, ky, y, dy)], _table(*tck))


@builtin.composite(_compiled("pardtc"))
def _partial(tx: Any, ty: Any, c: Any, kx: int, ky: int, dx: int, dy: int) -> Any:
    value, error = on_copies(_compiled("pardtc"), tx, ty, c, kx, ky, dx, dy)
    table = _table(tx, ty, c, kx, ky)
    for t, k, nu in ((tx, kx, dx), (ty, ky, dy)):
        for j in range(nu):
            spans = t[k + 1 : len(t) - 1 - j] - t[1 + j : len(t) - k - 1]
            table = (k - j) * np.diff(table, axis=0) / column(spans, table)
        table = table.T
    return with_checked_formula(value[: table.size], table, _ODD_KNOTS, largest(c)), int(error)


@builtin.composite(_compiled("dblint"))
def _volume(tx: Any, ty: Any, c: Any, kx: int, ky: int, *limits: Any) -> Any:
    value = on_copies(_compiled("dblint"), tx, ty, c, kx, ky, *limits)
    xa, xb, ya, yb = map(doubles, limits)
    areas = integral(doubles(tx), _table(tx, ty, c, kx, ky), kx, xa, xb)
    formula = integral(doubles(ty), areas, ky, ya, yb)
    return with_checked_formula(value, formula, _ODD_KNOTS, largest(c) * largest(tx) * largest(ty))


def _fitted(theirs: Any, given: dict[str, Any], box: Any, inner: Any, is_grid: bool) -> Any:
    """FITPACK's two sets of knots, coefficients and sum of squares, with their derivatives."""
    sites, degrees = [np.ravel(doubles(given[name])) for name in "xy"], (given["kx"], given["ky"])
    if inner is None:
        is_bent = any(len(t) > 2 * k + 2 for t, k in zip(theirs, degrees, strict=False))
        if is_search(given["s"] if is_grid else None, is_bent):
            return searched(theirs, given)
        inner = [not_a_knot(x, k) if is_bent else [] for x, k in zip(sites, degrees, strict=True)]
    knots = []
    for x, k, middle, low, high in zip(sites, degrees, inner, box[::2], box[1::2], strict=True):
        low, high = np.min(x) if low is None else low, np.max(x) if high is None else high
        knots.append(with_ends(doubles(middle), low, high, k))
    bands = [design(*axis) for axis in zip(knots, degrees, sites, strict=True)]
    if is_grid:
        z = np.reshape(doubles(given["z"]), list(map(len, sites)))
        c = on_grid(knots, degrees, sites, z)
        residuals = _tabulated(bands, c) - z
    else:
        sizes = [len(t) - k - 1 for t, k in zip(knots, degrees, strict=True)]
        band, z = tensor_design(bands, sizes), np.ravel(doubles(given["z"]))
        w = 1.0 if given["w"] is None else doubles(given["w"])
        c = least_squares(band, z, sizes[0] * sizes[1], w * np.ones(len(z)))
        residuals = w * (band.times(c) - z)
    return (
        *[with_checked_formula(*pair, OTHER_KNOTS) for pair in zip(theirs, knots, strict=False)],
        with_checked_formula(theirs[2], c, UNDETERMINED),
        with_formula(theirs[3], np.sum(np.square(residuals))),
    )


@builtin.composite(interpolate.bisplrep)
def _bisplrep(*args: Any, **kwargs: Any) -> Any:
    given = arguments_of(interpolate.bisplrep, *args, **kwargs)
    if given["task"] == 1:
        raise builtin.unsupported(interpolate.bisplrep, "task=1")
    value = on_copies(interpolate.bisplrep, **given)
    tck, fp, *rest = value if given["full_output"] else (value, np.float64(0))
    degrees, inner = [given["kx"], given["ky"]], None
    if given["task"] == -1:
        inner = [given[t][k + 1 : -k - 1] for t, k in zip(("tx", "ty"), degrees, strict=True)]
    box = [given[name] for name in ("xb", "xe", "yb", "ye")]
    *arrays, fp = _fitted((*tck[:3], fp), given, box, inner, False)
    return (arrays + degrees, fp, *rest) if given["full_output"] else arrays + degrees


def _arrays_of(cls: type, **given: Any) -> Any:
    spline = cls(**given)
    return *spline.tck, spline.fp


def _default_ends(given: dict[str, Any], axis: str) -> tuple[Any, Any]:
    """Those of `LSQBivariateSpline`: the data's, or a little beyond zero and the given knots."""
    x, t = doubles(given[axis]), np.append(doubles(given["t" + axis]), 0.0)
    low, high = np.min(t), np.max(t)
    margin = (high - low) / (len(t) + 2 * given["k" + axis] + 1)
    return (
        np.where(low > np.min(x), np.min(x), low - margin),
        np.where(high < np.max(x), np.max(x), high + margin),
    )


def _bivariate(cls: type, *args: Any, **kwargs: Any) -> Any:
    given = map_leaves(unbox_objects, arguments_of(cls, *args, **kwargs))
    theirs = on_copies(_arrays_of, cls, **given)
    inner = (given["tx"], given["ty"]) if "tx" in given else None
    is_grid = cls is interpolate.RectBivariateSpline
    box = list(given["bbox"])
    if inner is not None:
        defaults = (*_default_ends(given, "x"), *_default_ends(given, "y"))
        box = [ours if end is None else end for end, ours in zip(box, defaults, strict=True)]
    *tck, fp = _fitted(theirs, given, box, inner, is_grid)
    spline = built(cls, given)
    spline.tck, spline.fp = tuple(tck), fp
    return spline


for _name in ("RectBivariateSpline", "LSQBivariateSpline", "SmoothBivariateSpline"):
    _class = getattr(interpolate, _name)
    builtin.composite(_class)(functools.partial(_bivariate, _class))
