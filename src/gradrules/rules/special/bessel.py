"""Bessel and Airy functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import NotImplementedTangent, Thunk
from gradrules.rules.special import orders
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import each_output, if_real
from gradrules.rules.special.jets import evaluated, slopes

_NOT_HOLOMORPHIC = NotImplementedTangent(
    "its scaling is not holomorphic, so for complex arguments scale the unscaled function yourself"
)

builtin.scalar_rule(sp.j0, in_double=True)(lambda y, x: -sp.j1(x))
builtin.scalar_rule(sp.y0, in_double=True)(lambda y, x: -sp.y1(x))
builtin.scalar_rule(sp.i0, in_double=True)(lambda y, x: sp.i1(x))
builtin.scalar_rule(sp.k0, in_double=True)(lambda y, x: -sp.k1(x))
builtin.scalar_rule(sp.j1, in_double=True)(lambda y, x: (sp.j0(x) - sp.jv(2, x)) / 2)
builtin.scalar_rule(sp.y1, in_double=True)(lambda y, x: sp.y0(x) - y / x)
builtin.scalar_rule(sp.i1, in_double=True)(lambda y, x: (sp.i0(x) + sp.iv(2, x)) / 2)
builtin.scalar_rule(sp.k1, in_double=True)(lambda y, x: -sp.k0(x) - y / x)


def _slope(f: Any, v: Any, x: Any, below: float, above: float) -> Any:
    """The recurrence in the neighbouring orders, which unlike the others has no hole at x = 0."""
    return below / 2 * f(v - 1, x) + above / 2 * f(v + 1, x)


def _hankel_in_order(sign: complex, is_scaled: bool, v: Any, x: Any) -> Any:
    in_order = evaluated(orders.jv, v, x, by=(0,)) + sign * evaluated(orders.yv, v, x, by=(0,))
    return in_order * np.exp(-sign * x) if is_scaled else in_order


_FORMULAS = {sp.jv: orders.jv, sp.yv: orders.yv, sp.iv: orders.iv, sp.kv: orders.kv}
_FORMULAS |= {sp.jve: orders.jv, sp.yve: orders.yv, sp.ive: orders.ive, sp.kve: orders.kve}
_HANKELS = {sp.hankel1: (1j, False), sp.hankel2: (-1j, False)}
_HANKELS |= {sp.hankel1e: (1j, True), sp.hankel2e: (-1j, True)}


def _in_order(f: Any, v: Any, x: Any) -> Any:
    """The partial of a Bessel function in its order."""
    if f in _HANKELS:
        return if_real(Thunk(lambda: _hankel_in_order(*_HANKELS[f], v, x)), x)
    return if_real(slopes(_FORMULAS[f], v, x)[0], x)


def _by_recurrence(f: Any, below: int, above: int) -> Callable[..., Any]:
    return lambda y, v, x: (_in_order(f, v, x), Thunk(lambda: _slope(f, v, x, below, above)))


for _ufunc in (sp.jv, sp.yv, sp.hankel1, sp.hankel2):
    builtin.scalar_rule(_ufunc, in_double=True)(_by_recurrence(_ufunc, 1, -1))
builtin.scalar_rule(sp.iv, in_double=True)(_by_recurrence(sp.iv, 1, 1))
builtin.scalar_rule(sp.kv, in_double=True)(_by_recurrence(sp.kv, -1, -1))
# SciPy truncates the orders of these two.
builtin.scalar_rule(sp.yn, in_double=True)(
    lambda y, n, x: (None, Thunk(lambda: _slope(sp.yv, np.trunc(n), x, 1, -1)))
)
builtin.scalar_rule(sp.kn, in_double=True)(
    lambda y, n, x: (None, Thunk(lambda: _slope(sp.kv, np.trunc(n), x, -1, -1)))
)


def _for_real(partials: Callable[..., Any]) -> Callable[..., Any]:
    return lambda y, v, x: (_NOT_HOLOMORPHIC,) * 2 if x.dtype.kind == "c" else partials(y, v, x)


builtin.scalar_rule(sp.jve, in_double=True)(_for_real(_by_recurrence(sp.jve, 1, -1)))
builtin.scalar_rule(sp.yve, in_double=True)(_for_real(_by_recurrence(sp.yve, 1, -1)))


def _scaled_slope(y: Any, v: Any, x: Any, turn: Any, near: Any, valid: Any = True) -> Any:
    """`near`, but from Hankel's expansion in 1 / (turn * x) where the terms of `near` cancel."""
    far = (np.abs(x) > 40 + v * v) & valid
    x, square = np.where(far, x, 1e3), np.where(far, 4 * v * v, 1)
    u = 1 / (8 * turn * x)
    term: Any = 1
    total, weighted = term, term / 2
    for k in range(1, 13):
        term = term * u * ((square - (2 * k - 1) ** 2) / k)
        total, weighted = total + term, weighted + (k + 0.5) * term
    return np.where(far, -y * (weighted / total) / x, near)


def _i_slope(y: Any, v: Any, x: Any, unscaled: Any) -> Any:
    return _scaled_slope(y, v, x, np.where(x < 0, 1.0, -1.0), unscaled - np.sign(x) * y)


builtin.scalar_rule(sp.i0e, in_double=True)(lambda y, x: _i_slope(y, 0, x, sp.i1e(x)))
builtin.scalar_rule(sp.k0e, in_double=True)(lambda y, x: _scaled_slope(y, 0, x, 1, y - sp.k1e(x)))
builtin.scalar_rule(sp.k1e, in_double=True)(
    lambda y, x: _scaled_slope(y, 1, x, 1, y - sp.k0e(x) - y / x)
)


@builtin.scalar_rule(sp.i1e, in_double=True)
def _i1e(y: Any, x: Any) -> Any:
    second = sp.ive(2, np.where(np.abs(x) > 50, 0, x))  # not used there, and NaN far out
    return _i_slope(y, 1, x, (sp.i0e(x) + second) / 2)


@builtin.scalar_rule(sp.ive, in_double=True)
@_for_real
def _ive(y: Any, v: Any, x: Any) -> Any:
    return _in_order(sp.ive, v, x), Thunk(lambda: _i_slope(y, v, x, _slope(sp.ive, v, x, 1, 1)))


def _scaled_by_exp(f: Any, turn: complex, below: int) -> Callable[..., Any]:
    """The rule of a function that is scaled by exp(turn * x)."""

    def partials(y: Any, v: Any, x: Any) -> Any:
        near = turn * y + _slope(f, v, x, below, -1)
        valid = (np.real(turn * x) >= 0) | (np.real(x) > 0)  # elsewhere a second term may matter
        return _in_order(f, v, x), _scaled_slope(y, v, x, turn, near, valid)

    return partials


builtin.scalar_rule(sp.kve, in_double=True)(_scaled_by_exp(sp.kve, 1, -1))
builtin.scalar_rule(sp.hankel1e, in_double=True)(_scaled_by_exp(sp.hankel1e, -1j, 1))
builtin.scalar_rule(sp.hankel2e, in_double=True)(_scaled_by_exp(sp.hankel2e, 1j, 1))


@each_output(sp.airy)
def _airy(x: Any) -> Any:
    ai, ai_slope, bi, bi_slope = sp.airy(x)
    return ai_slope, Thunk(lambda: x * ai), bi_slope, Thunk(lambda: x * bi)
