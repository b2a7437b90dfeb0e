"""Elliptic integrals and functions. Carlson's forms have no hole at m = 0, unlike Legendre's."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import NotImplementedTangent, Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import each_output, no_closed_form

_STEP = 0.35


def carlson_integral(*args: Any, powers: tuple[float, ...]) -> Any:
    """The integral over t > 0 of the product of (t + arg) ** -power.

    The trapezoidal rule in log(t) converges geometrically. Closed forms exist, but they divide by
    the differences of the arguments.
    """
    with np.errstate(all="ignore"):
        logs = np.log(np.broadcast_arrays(*args))
        finite = logs[np.isfinite(logs)]
        total = np.zeros(logs.shape[1:])
        first, last = finite.min(initial=0) - 80, finite.max(initial=0) + 30
        for s in _STEP * np.arange(int(first / _STEP), int(last / _STEP)):
            total += np.exp(s - np.tensordot(powers, np.logaddexp(s, logs), 1))
    diverges = np.tensordot(powers, logs == -np.inf, 1) >= 1
    return np.where(diverges, np.inf, _STEP * total)[()]


def _carlson_partials(y: Any, *args: Any, powers: tuple[float, ...], scale: float = 1) -> Any:
    def partial(i: int) -> Thunk:
        raised = tuple(p + (i == j) for j, p in enumerate(powers))
        return Thunk(lambda: -scale * powers[i] * _carlson(*args, powers=raised))

    return tuple(partial(i) for i in range(len(args)))


_carlson = operation(carlson_integral).bind
builtin.scalar_rule(carlson_integral, in_double=True)(_carlson_partials)


@builtin.scalar_rule(sp.elliprd, in_double=True)
def _elliprd(y: Any, *args: Any) -> Any:
    if y.dtype.kind == "c":
        return (NotImplementedTangent("it is written only for real arguments"),) * 3
    return _carlson_partials(y, *args, powers=(0.5, 0.5, 1.5), scale=1.5)


@builtin.scalar_rule(sp.elliprf, in_double=True)
def _elliprf(result: Any, x: Any, y: Any, z: Any) -> Any:
    return (
        Thunk(lambda: -sp.elliprd(y, z, x) / 6),
        Thunk(lambda: -sp.elliprd(z, x, y) / 6),
        Thunk(lambda: -sp.elliprd(x, y, z) / 6),
    )


def _k_slope(m: Any) -> Any:
    return sp.elliprd(0, 1, 1 - m) / 6


def _e_slope(m: Any) -> Any:
    return -sp.elliprd(0, 1 - m, 1) / 6


builtin.scalar_rule(sp.ellipk, in_double=True)(lambda y, m: _k_slope(m))
builtin.scalar_rule(sp.ellipe, in_double=True)(lambda y, m: _e_slope(m))
builtin.scalar_rule(sp.ellipkm1, in_double=True)(lambda y, p: -sp.elliprd(0, 1, p) / 6)


def _reduced(phi: Any, m: Any) -> tuple[Any, Any, Any, Any]:
    """The half turns in `phi`; and of the rest, sin, cos ** 2 and 1 - m * sin ** 2."""
    sin, cos = np.sin(phi), np.cos(phi)
    turns = np.rint((phi - np.arctan(sin / cos)) / np.pi)
    return turns, sin * np.sign(cos), cos * cos, cos * cos + (1 - m) * sin * sin


@builtin.scalar_rule(sp.ellipkinc, in_double=True)
def _ellipkinc(y: Any, phi: Any, m: Any) -> Any:
    turns, sin, cos2, delta2 = _reduced(phi, m)

    def in_m() -> Any:
        whole = 2 * turns * _k_slope(np.where(turns == 0, 0, m))
        return whole + sin**3 * sp.elliprd(cos2, 1, delta2) / 6

    return Thunk(lambda: 1 / np.sqrt(delta2)), Thunk(in_m)


@builtin.scalar_rule(sp.ellipeinc, in_double=True)
def _ellipeinc(y: Any, phi: Any, m: Any) -> Any:
    turns, sin, cos2, delta2 = _reduced(phi, m)

    def in_m() -> Any:
        whole = 2 * turns * _e_slope(np.where(turns == 0, 0, m))
        return whole - sin**3 * sp.elliprd(cos2, delta2, 1) / 6

    return Thunk(lambda: np.sqrt(delta2)), Thunk(in_m)


@builtin.scalar_rule(sp.agm, in_double=True)
def _agm(y: Any, a: Any, b: Any) -> Any:
    def slope(mine: Any, other: Any) -> Any:
        return 2 / (3 * np.pi) * mine * sp.elliprd(0, other * other, mine * mine)

    return Thunk(lambda: slope(a / y, b / y)), Thunk(lambda: slope(b / y, a / y))


@each_output(sp.ellipj)
def _ellipj(u: Any, m: Any) -> Any:
    sn, cn, dn, _ = sp.ellipj(u, m)
    in_m = no_closed_form("the parameter m of ellipj")
    return [(in_u, in_m) for in_u in (cn * dn, -sn * dn, -m * sn * cn, dn)]
