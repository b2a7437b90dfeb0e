"""The kernels under `PPoly`, `BPoly` and `NdPPoly`, and so under the cubic interpolators.

Coefficients have the axes (power, interval, column), with the highest power first.
"""

import math
from typing import Any

import numpy as np
from scipy import interpolate

from gradrules.core import builtin
from gradrules.core.operands import first_box
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.rules.scipy._formulas import (
    column,
    doubles,
    fill,
    largest,
    on_copies,
    rows_at,
    with_checked_formula,
)
from gradrules.rules.scipy.interpolate.basis import polished


def _compiled(name: str) -> Any:
    return builtin.optional("scipy.interpolate._ppoly", name)


def _located(x: Any, q: Any, extrapolate: Any) -> tuple[Any, Any]:
    """Each query's interval among breakpoints that rise or fall, and whether it has a value."""
    sign = np.where(x[-1] >= x[0], 1.0, -1.0)
    x, q = sign * x, sign * q
    has_value = ~np.isnan(q) if extrapolate else (q >= x[0]) & (q <= x[-1])
    return np.searchsorted(x[1:-1], q, "right"), has_value[:, None]


def _power_sum(c: Any, s: Any, nu: int) -> Any:
    """The derivative of order `nu` of polynomials at `s`, or for -1 their integral from 0."""
    total: Any = np.zeros(c.shape[1:], c.dtype)
    power = s if nu < 0 else 1.0
    for p in range(max(nu, 0), len(c)):  # in SciPy's order, so that the rounding is the same
        term = c[len(c) - 1 - p] * power
        total = total + (term * (1 / (p + 1) if nu < 0 else math.perm(p, nu)) if nu else term)
        power = power * s if p < len(c) - 1 else None
    return total


def _pieces_at(c: Any, i: Any) -> Any:
    return np.swapaxes(rows_at(np.swapaxes(c, 0, 1), i), 0, 1)


def _values(c: Any, x: Any, q: Any, nu: int, extrapolate: Any) -> Any:
    i, has_value = _located(x, q, extrapolate)
    values = _power_sum(_pieces_at(c, i), (q - rows_at(x, i))[:, None], nu)
    return np.where(has_value, values, np.nan)


def _check_order(nu: int) -> None:
    if nu < 0:
        raise ValueError("Order of derivative cannot be negative")


@builtin.composite(_compiled("evaluate"))
def _evaluate(c: Any, x: Any, q: Any, nu: int, extrapolate: Any, out: Any) -> None:
    _check_order(nu)
    fill(out, _values(c, x, q, int(nu), extrapolate))


@builtin.composite(_compiled("evaluate_bernstein"))
def _evaluate_bernstein(c: Any, x: Any, q: Any, nu: int, extrapolate: Any, out: Any) -> None:
    if nu < 0:
        raise NotImplementedError("Cannot do antiderivatives in the B-basis yet.")
    i, has_value = _located(x, q, extrapolate)
    c, width = _pieces_at(c, i), rows_at(np.diff(x), i)[:, None]
    s = (q - rows_at(x, i))[:, None] / width
    for _ in range(nu):
        c = (len(c) - 1) * np.diff(c, axis=0) / width if len(c) > 1 else np.zeros(c.shape)
    while len(c) > 1:  # de Casteljau's algorithm
        c = (1 - s) * c[:-1] + s * c[1:]
    fill(out, np.where(has_value, c[0], np.nan))


@builtin.composite(_compiled("evaluate_nd"))
def _evaluate_nd(c: Any, xs: Any, orders: Any, q: Any, nu: Any, extrapolate: Any, out: Any) -> None:
    flat, defined, offsets = 0, True, []
    for x, line in zip(xs, q.T, strict=True):
        i, has_value = _located(x, line, extrapolate)
        flat, defined = flat * (len(x) - 1) + i, defined & has_value
        offsets.append((line - rows_at(x, i))[:, None])
    c = np.reshape(_pieces_at(c, flat), (*map(int, orders), *out.shape))
    for s, order in zip(offsets, nu, strict=True):
        _check_order(order)
        c = _power_sum(c, s, int(order))
    fill(out, np.where(defined, c, np.nan))


@builtin.composite(_compiled("fix_continuity"))
def _join(c: Any, x: Any, order: int) -> None:
    """Set the low coefficients of each piece so that it goes on from the one before."""
    rows, width = list(np.copy(c)), np.diff(x)[:-1, None]
    for nu in range(order, -1, -1):
        k = len(rows) - 1 - nu
        higher = np.stack([*rows[:k], *[np.zeros(c.shape[1:])] * (nu + 1)])
        rises = _power_sum(higher[:, :-1], width, nu) / math.factorial(nu)
        rows[k] = np.cumsum(np.concatenate([rows[k][:1], rises]), axis=0)
    fill(c, np.stack(rows))


@builtin.composite(_compiled("integrate"))
def _integrate(c: Any, x: Any, a: Any, b: Any, extrapolate: Any, out: Any) -> None:
    ends = np.stack([doubles(a), doubles(b)])
    i, has_value = _located(x, ends, extrapolate)
    parts = _power_sum(_pieces_at(c, i), (ends - rows_at(x, i))[:, None], -1)
    # The whole pieces between, which are counted backwards if the breakpoints fall.
    pieces = np.arange(len(x) - 1)[:, None]
    counts = (pieces < i[1]).astype(float) - (pieces < i[0])
    whole = np.where(counts != 0, counts * _power_sum(c, np.diff(x)[:, None], -1), 0)
    fill(out, np.where(np.all(has_value), np.sum(whole, axis=0) + parts[1] - parts[0], np.nan))


@builtin.composite(_compiled("real_roots"))
def _roots(c: Any, x: Any, y: Any, *options: bool) -> list[Any]:
    found = on_copies(_compiled("real_roots"), c, x, y, *options)
    for j, roots in enumerate(found):

        def residual(q: Any, nu: int, line: Any = c[..., j : j + 1]) -> Any:
            return _values(line, x, q, nu, True)[:, 0] - (0 if nu else y)

        with np.errstate(all="ignore"):
            formula = polished(roots, residual)
        what = "a root of a piecewise polynomial that is repeated, or at a jump"
        found[j] = with_checked_formula(roots, formula, what, largest(x))
    return found  # type: ignore[no-any-return]


_BARYCENTRIC = getattr(interpolate.BarycentricInterpolator, "_evaluate", None)


@builtin.composite(_BARYCENTRIC, hides_boxes=True)  # its Python drops the slope at a node
def _barycentric(self: Any, x: Any) -> Any:
    nodes, y, w = map(twin_or_self, (self.xi, self.yi, self.wi))
    if first_box((x, nodes, y, w)) is None or not x.size:
        return _BARYCENTRIC(self, x)  # type: ignore[misc]
    # Each term is multiplied by the distance to the nearest node, which removes the pole there.
    gaps = column(x, y) - nodes
    is_nearest = np.argmin(np.abs(gaps), axis=1)[:, None] == np.arange(len(nodes))
    least = np.sum(np.where(is_nearest, gaps, 0), axis=1, keepdims=True)
    terms = doubles(w) * np.where(is_nearest, 1, least / np.where(is_nearest, 1, gaps))
    return terms / np.sum(terms, axis=1, keepdims=True) @ y
