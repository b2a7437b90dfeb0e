"""Piecewise polynomials and B-splines whose knots, coefficients and queries may be tracked."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.interpolate
import scipy.sparse
import scipy.sparse.linalg

from gradrules.arrays import views
from gradrules.core.levels import Box, decide
from gradrules.core.operands import as_array
from gradrules.core.tangents import Thunk, conjugate
from gradrules.decorators import grad, primitive
from gradrules.errors import NoRuleError

_ORIGINALS = (scipy.interpolate.PPoly, scipy.interpolate.BSpline)


def floats(value: Any) -> Any:
    value = as_array(value)
    dtype = np.complex128 if value.dtype.kind == "c" else np.float64
    return value if value.dtype == dtype else value.astype(dtype)


def pick(array: Any, index: Any) -> Any:
    """A plain array would ask a traced index for its value."""
    return views.getitem(array, index) if isinstance(index, Box) else array[index]


def column(v: Any, like: Any) -> Any:
    """A vector that broadcasts along the first axis of `like`."""
    return np.reshape(v, (-1, *[1] * (like.ndim - 1)))


def interval(knots: Any, q: Any, side: Any = "right") -> Any:
    return np.searchsorted(knots[1:-1], q, side)


def placed(values: Any, shape: tuple[int, ...], axis: int) -> Any:
    """A row for each query, rearranged so that the query's shape stands at `axis`."""
    rest = values.shape[1:]
    return np.reshape(np.moveaxis(values, 0, axis), (*rest[:axis], *shape, *rest[axis:]))


def bounded(values: Any, q: Any, low: Any, high: Any) -> Any:
    return np.where(column((q < low) | (q > high), values), np.nan, values)


@primitive
def solve(entries: Any, rows: Any, columns: Any, b: Any) -> Any:
    """Solve a sparse real system, whose repeated entries add up."""
    dtype = np.result_type(entries, b)
    matrix = scipy.sparse.csc_array((entries, (rows, columns)), (len(b), len(b)), dtype)
    flat = b.reshape(len(b), -1).astype(dtype)
    return scipy.sparse.linalg.splu(matrix).solve(flat).reshape(b.shape)


@grad(of=solve)
def _solve_rule(entries: Any, rows: Any, columns: Any, b: Any) -> Any:
    x = solve(entries, rows, columns, b)

    def pullback(g: Any) -> Any:
        u, rest = solve(entries, columns, rows, g), tuple(range(1, b.ndim))
        return (
            Thunk(lambda: -np.sum(pick(u, rows) * conjugate(pick(x, columns)), rest)),
            None,
            None,
            u,
        )

    return x, pullback


class Interpolant:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not any(hasattr(kind, name) for kind in _ORIGINALS):
            raise AttributeError(name)
        raise NoRuleError(
            f"no rule for `{name}` of an interpolator that was built from tracked values. Call "
            "the interpolator, or build it from gr.stop_gradient(values) if they are constant."
        )


@dataclass(eq=False)
class Piecewise(Interpolant):
    """Stands for `PPoly`."""

    c: Any
    x: Any
    extrapolate: Any
    axis: int

    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
        x, knots = floats(x), self.x
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if nu < 0:
            raise ValueError("Order of derivative cannot be negative")
        q = np.ravel(x)
        if extrapolate == "periodic":
            q = knots[0] + (q - knots[0]) % (knots[-1] - knots[0])
        sign = 1 if knots[-1] >= knots[0] else -1
        i = interval(sign * knots, sign * q)
        c = pick(np.moveaxis(self.derivative(nu).c, 1, 0), i)
        values = c[:, 0]
        offset = column(q - pick(knots, i), values)
        for k in range(1, c.shape[1]):
            values = values * offset + c[:, k]
        if not extrapolate:
            values = bounded(values, q, *(knots[0], knots[-1])[::sign])
        return placed(values, x.shape, self.axis)

    def derivative(self, nu: int = 1) -> "Piecewise":
        if nu <= 0:
            return self.antiderivative(-nu)
        factors = [float(math.perm(p, nu)) for p in range(len(self.c) - 1, nu - 1, -1)]
        c = self.c[:-nu] * column(factors, self.c) if factors else 0 * self.c[:1]
        return Piecewise(c, self.x, self.extrapolate, self.axis)

    def antiderivative(self, nu: int = 1) -> "Piecewise":
        if nu <= 0:
            return self.derivative(-nu) if nu else self
        c = self.c / column(np.arange(len(self.c), 0.0, -1), self.c)
        width, areas = column(np.diff(self.x), c[0]), 0.0
        for row in c:
            areas = (areas + row) * width
        start = np.concatenate([np.zeros((1, *c.shape[2:])), np.cumsum(areas, axis=0)[:-1]])
        extrapolate = self.extrapolate != "periodic" and self.extrapolate
        once = Piecewise(np.concatenate([c, start[None]]), self.x, extrapolate, self.axis)
        return once.antiderivative(nu - 1)

    def integrate(self, a: Any, b: Any, extrapolate: Any = None) -> Any:
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        area, start, end = self.antiderivative(), self.x[0], self.x[-1]

        def up_to(q: Any) -> Any:
            if extrapolate != "periodic":
                return area(q, 0, extrapolate)
            turns = (q - start) // (end - start)
            return turns * area(end, 0, True) + area(q - turns * (end - start), 0, True)

        return up_to(b) - up_to(a)


def cubic_coefficients(x: Any, y: Any, slopes: Any) -> Any:
    h = column(np.diff(x), y)
    secant = np.diff(y, axis=0) / h
    t = (slopes[:-1] + slopes[1:] - 2 * secant) / h
    return np.stack([t / h, (secant - slopes[:-1]) / h - t, slopes[:-1], y[:-1]])


def _end(condition: Any, h: Any, secant: Any, sign: int, both: bool) -> tuple[Any, Any, Any]:
    """The factors of the end's slope and of its neighbour's, and what they sum to."""
    if isinstance(condition, str):
        if condition == "not-a-knot":
            if len(h) == 1:
                return 1.0, 0.0, secant[0]
            if len(h) == 2 and both:  # one condition twice, so take the parabola
                return 1.0, 1.0, 2 * secant[0]
            d = h[0] + h[1]
            return h[1], d, ((h[0] + 2 * d) * h[1] * secant[0] + h[0] ** 2 * secant[1]) / d
        condition = (1 if condition == "clamped" else 2, np.zeros(secant.shape[1:]))
    order, value = condition
    if decide(order) == 1:
        return 1.0, 0.0, floats(value)
    return 2.0, 1.0, 3 * secant[0] - sign * floats(value) * h[0] / 2


def cubic_slopes(x: Any, y: Any, conditions: Any) -> Any:
    """The slopes at the knots that make the second derivative continuous."""
    n, h = len(x), np.diff(x)
    secant = np.diff(y, axis=0) / column(h, y)
    periodic = isinstance(conditions[0], str) and conditions[0] == "periodic"
    i = np.arange(0 if periodic else 1, n - 1)
    left, right = h[i - 1], h[i]
    b = 3 * (column(right, y) * secant[i - 1] + column(left, y) * secant[i])
    entries = np.concatenate([right, 2 * (left + right), left])
    rows, columns = np.tile(i, 3), np.concatenate([i - 1, i, i + 1])
    if periodic:
        return solve(entries, rows, columns % (n - 1), b)[np.arange(n) % (n - 1)]
    both = all(isinstance(c, str) and c == "not-a-knot" for c in conditions)
    *first, top = _end(conditions[0], h, secant, 1, both)
    *last, bottom = _end(conditions[1], h[::-1], secant[::-1], -1, both)
    return solve(
        np.concatenate([entries, as_array(first + last)]),
        np.r_[rows, 0, 0, n - 1, n - 1],
        np.r_[columns, 0, 1, n - 1, n - 2],
        np.concatenate([np.expand_dims(top, 0), b, np.expand_dims(bottom, 0)]),
    )


def _basis(t: Any, k: int, q: Any, nu: int = 0) -> tuple[Any, list[Any]]:
    """The first of the k + 1 B-splines that are nonzero at each query, and their values."""
    first = interval(t[k : len(t) - k], q)
    near = [pick(t, first + j) for j in range(2 * k + 1)]
    values: list[Any] = [np.full(q.shape, float(nu <= k))]
    for degree in range(1, k + 1):
        raised: list[Any] = [0.0]
        for j, value in enumerate(values, k + 1):
            low, high = near[j - degree], near[j]
            down, up = (-degree, degree) if degree > k - nu else (high - q, q - low)
            share = value / (high - low)
            raised[-1:] = [raised[-1] + down * share, up * share]
        values = raised
    return first, values


@dataclass(eq=False)
class Spline(Interpolant):
    """Stands for `BSpline`."""

    t: Any
    c: Any
    k: int
    extrapolate: Any
    axis: int

    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
        x, low, high = floats(x), self.t[self.k], self.t[-self.k - 1]
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if nu < 0:
            raise ValueError("Order of derivative cannot be negative")
        q = np.ravel(x)
        if extrapolate == "periodic":
            q = low + (q - low) % (high - low)
        first, basis = _basis(self.t, self.k, q, nu)
        values = sum(column(b, self.c) * pick(self.c, first + j) for j, b in enumerate(basis))
        return placed(values if extrapolate else bounded(values, q, low, high), x.shape, self.axis)


def spline_through(x: Any, y: Any, k: int, axis: int = 0) -> Spline:
    """The not-a-knot spline of degree k, at least 1."""
    inner, cut = x if k % 2 else (x[1:] + x[:-1]) / 2, (k + 1) // 2
    t = np.concatenate([np.repeat(x[:1], k + 1), inner[cut:-cut], np.repeat(x[-1:], k + 1)])
    first, basis = _basis(t, k, x)
    rows, columns = np.tile(np.arange(len(x)), k + 1), [first + j for j in range(k + 1)]
    return Spline(t, solve(np.concatenate(basis), rows, np.concatenate(columns), y), k, True, axis)
