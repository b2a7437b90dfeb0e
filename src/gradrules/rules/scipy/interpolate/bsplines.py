"""`BSpline`, and the functions that make one from data."""

import operator
from typing import Any

import numpy as np
from scipy import interpolate

from gradrules.core import builtin
from gradrules.core.levels import holds_tracked
from gradrules.core.operands import as_array, first_box
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.rules.scipy._formulas import (
    doubles,
    fill,
    on_copies,
    with_checked_formula,
    with_formula,
)
from gradrules.rules.scipy.interpolate.basis import (
    BasisRows,
    blanked,
    design,
    not_a_knot,
    periodic_knots,
    with_ends,
)
from gradrules.rules.scipy.interpolate.fitting import UNDETERMINED, curve, solution

_NAMED_ENDS = {"clamped": 1, "natural": 2}  # the derivative that is zero there
# Since SciPy 1.18, the public class passes its calls on to this one.
_SPLINE: Any = builtin.optional("scipy.interpolate._bsplines", "_BSpline") or interpolate.BSpline
_CALL = _SPLINE.__call__


def compiled(name: str) -> Any:
    """A kernel of B-splines, from whichever module has it in this version."""
    places = (builtin.optional(f"scipy.interpolate.{m}", name) for m in ("_dierckx", "_bspl"))
    return next((found for found in places if found is not None), None)


def _values(t: Any, c: Any, k: int, q: Any, nu: int, extrapolate: Any) -> Any:
    if nu < 0:
        raise ValueError("Order of derivative cannot be negative")
    k = operator.index(k)
    values = design(t, k, q, nu).times(c)
    if k == 0 or nu > 0:  # the basis may not show that a query is NaN
        values = np.where(np.isnan(q)[:, None], np.nan, values)
    return values if extrapolate else blanked(values, q, t[k], t[len(t) - k - 1])


@builtin.composite(compiled("evaluate_spline"))
def _evaluate(t: Any, c: Any, k: int, q: Any, nu: int, extrapolate: Any, out: Any = None) -> Any:
    values = _values(t, c, k, q, nu, extrapolate)
    return values if out is None else fill(out, values)


@builtin.composite(_CALL, hides_boxes=True)  # its Python views complex numbers as reals
def _call(self: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
    kept = vars(self)
    t, c = (twin_or_self(kept.get(name, kept.get("_" + name))) for name in "tc")
    if first_box((t, c, x)) is None:
        return _CALL(self, x, nu, extrapolate)
    t, c, x, k = doubles(t), doubles(c), doubles(x), self.k
    q, extrapolate = np.ravel(x), self.extrapolate if extrapolate is None else extrapolate
    if extrapolate == "periodic":
        q, extrapolate = t[k] + (q - t[k]) % (t[len(t) - k - 1] - t[k]), False
    values = _values(t, np.reshape(c, (len(c), -1)), k, q, nu, extrapolate)
    values = np.reshape(values, (*x.shape, *c.shape[1:]))
    return np.moveaxis(values, range(x.ndim), range(self.axis, self.axis + x.ndim))


@builtin.composite(compiled("find_interval"))
def _interval(*args: Any) -> int:
    return operator.index(on_copies(compiled("find_interval"), *args))


@builtin.composite(compiled("data_matrix"))
def _design_matrix(x: Any, t: Any, k: int, w: Any, *options: Any) -> Any:
    entries, first, size = on_copies(compiled("data_matrix"), x, t, k, w, *options)
    return with_formula(entries, (design(t, k, x).entries * w).T), first, operator.index(size)


def _arrays_of(make: Function, *args: Any, **kwargs: Any) -> Any:
    spline = make(*args, **kwargs)
    return spline.t, spline.c, spline.extrapolate == "periodic"


def _spline(theirs: Any, t: Any, c: Any, k: int, axis: int) -> Any:
    """SciPy's spline, with the derivatives of these knots and coefficients."""
    t = with_checked_formula(theirs[0], t, "a spline with the knots that this SciPy chooses")
    c = with_checked_formula(theirs[1], c, UNDETERMINED)
    build = Overdubbed(interpolate.BSpline.construct_fast)
    return build(t, c, k, "periodic" if theirs[2] else True, axis % c.ndim)


def _end_rows(condition: Any, shape: tuple[int, ...]) -> list[tuple[int, Any]]:
    """The orders and values of the derivatives that are given at one end."""
    if isinstance(condition, str):
        return [(_NAMED_ENDS[condition], np.zeros((1, *shape)))]
    pairs = () if condition is None else condition
    return [(int(nu), np.reshape(doubles(value), (1, *shape))) for nu, value in pairs]


@builtin.composite(interpolate.make_interp_spline)
def _interpolating(
    x: Any,
    y: Any,
    k: int = 3,
    t: Any = None,
    bc_type: Any = None,
    axis: int = 0,
    check_finite: bool = True,
) -> Any:
    make = interpolate.make_interp_spline
    theirs = on_copies(_arrays_of, make, x, y, k, t, bc_type, axis, check_finite)
    x, y, k = doubles(x), np.moveaxis(doubles(y), axis, 0), operator.index(k)
    if k < 2 and t is None:
        return _spline(theirs, np.concatenate([x[:k], x, x[-1:]]), y, k, axis)
    if isinstance(bc_type, str) and bc_type == "periodic":
        t = periodic_knots(x, k)
        return _spline(theirs, t, curve(t, k, x, y, is_periodic=True), k, axis)
    if bc_type is None or isinstance(bc_type, str):
        bc_type = (None if bc_type == "not-a-knot" else bc_type,) * 2
    if t is None:
        has_no_ends = bc_type[0] is None and bc_type[1] is None
        t = with_ends(not_a_knot(x, k) if has_no_ends else x[1:-1], x[0], x[-1], k)
    t = doubles(t)
    bands, targets = [design(t, k, x)], [y]
    for end, condition in zip((x[:1], x[-1:]), bc_type, strict=True):
        for nu, value in _end_rows(condition, y.shape[1:]):
            bands.append(design(t, k, end, nu))
            targets.append(value)
    c = solution(bands, np.concatenate(targets)) if y.size else theirs[1]
    return _spline(theirs, t, c, k, axis)


@builtin.composite(interpolate.make_lsq_spline)
def _nearest(
    x: Any,
    y: Any,
    t: Any,
    k: int = 3,
    w: Any = None,
    axis: int = 0,
    check_finite: bool = True,
    **method: str,
) -> Any:
    make = interpolate.make_lsq_spline
    theirs = on_copies(_arrays_of, make, x, y, t, k, w, axis, check_finite, **method)
    t, y, k = doubles(t), np.moveaxis(doubles(y), axis, 0), operator.index(k)
    return _spline(theirs, t, curve(t, k, doubles(x), y, w if w is None else doubles(w)), k, axis)


@builtin.composite(interpolate.make_smoothing_spline)
def _smoothing(x: Any, y: Any, w: Any = None, lam: Any = None, **options: int) -> Any:
    if lam is None and holds_tracked((x, y, w)):
        raise NoRuleError(
            "make_smoothing_spline has no derivative through its search for lam. Pass lam."
        )
    theirs = on_copies(_arrays_of, interpolate.make_smoothing_spline, x, y, w, lam, **options)
    axis = options.get("axis", 0)
    if lam is None:
        return _spline(theirs, theirs[0], theirs[1], 3, axis)
    if as_array(lam).ndim:
        raise builtin.unsupported(interpolate.make_smoothing_spline, "an array as lam")
    x, y = doubles(x), np.moveaxis(doubles(y), axis, 0)
    t = with_ends(x[1:-1], x[0], x[-1], 3)
    stiffness = doubles(lam) / (1 if w is None else doubles(w))
    # At each site, the residual is the stiffness times the jump in the third derivative.
    at, third, i = design(t, 3, x), design(t, 3, x, 3), np.arange(len(x))
    after, before = stiffness * (i < len(x) - 1), stiffness * (i > 0)
    balance = BasisRows(
        np.concatenate([at.columns, third.columns, third.columns[:, i - 1]]),
        np.concatenate([at.entries, after * third.entries, -before * third.entries[:, i - 1]]),
    )
    straight = design(t, 3, x[[0, -1]], 2)
    c = solution([balance, straight], np.concatenate([y, np.zeros((2, *y.shape[1:]))]))
    return _spline(theirs, t, c, 3, axis)
