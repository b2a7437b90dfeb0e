"""Elliptic integrals and functions. Carlson's forms have no hole at m = 0, unlike Legendre's."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.errors import NoRuleError
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import each_output

_STEP = 0.35
_BLOCK = 10_000  # values of an integrand that are computed together


def carlson_integral(*args: Any, powers: tuple[float, ...]) -> Any:
    """The integral over t > 0 of the product of (t + arg) ** -power.

    The trapezoidal rule in log(t) converges geometrically, but slowly for an argument near the
    negative axis. Closed forms exist, but they divide by the differences of the arguments.
    """
    with np.errstate(all="ignore"):
        stacked = np.array(np.broadcast_arrays(*args))
        logs = np.log(stacked)
        finite = logs[np.isfinite(logs)]
        step = _STEP * (1 - np.abs(finite.imag).max(initial=0) / np.pi)
        if step < _STEP / 1000:
            raise NoRuleError(
                "Carlson's integrals have no derivative rule on or next to the negative axis. "
                "Keep such an argument's call constant, or declare a rule that covers it."
            )
        first = finite.real.min(initial=0) - 80
        last = finite.real.max(initial=0) + 40 / (sum(powers) - 1)
        total = np.zeros(logs.shape[1:], logs.dtype)
        nodes = step * np.arange(int(first / step), int(last / step))
        for s in np.array_split(nodes, min(1 + nodes.size * total.size // _BLOCK, nodes.size)):
            total += np.exp(s - np.tensordot(powers, _log_sum(s, logs[..., None]), 1)).sum(-1)
    diverges = np.tensordot(powers, logs == -np.inf, 1) >= 1
    return np.where(diverges, np.inf, step * total)[()]


def _log_sum(s: Any, logs: Any) -> Any:
    """np.logaddexp, which takes no complex numbers."""
    top = np.maximum(s, logs.real)
    return top + np.log(np.exp(s - top) + np.exp(logs - top))


def _carlson_partials(y: Any, *args: Any, powers: tuple[float, ...], scale: float = 1) -> Any:
    def partial(i: int) -> Thunk:
        raised = tuple(p + (i == j) for j, p in enumerate(powers))
        return Thunk(lambda: -scale * powers[i] * _carlson(*args, powers=raised))

    return tuple(partial(i) for i in range(len(args)))


_carlson = operation(carlson_integral).bind
builtin.scalar_rule(carlson_integral, in_double=True)(_carlson_partials)


@builtin.scalar_rule(sp.elliprd, in_double=True)
def _elliprd(y: Any, *args: Any) -> Any:
    return _carlson_partials(y, *args, powers=(0.5, 0.5, 1.5), scale=1.5)


@builtin.scalar_rule(sp.elliprj, in_double=True)
def _elliprj(y: Any, *args: Any) -> Any:
    return _carlson_partials(y, *args, powers=(0.5, 0.5, 0.5, 1), scale=1.5)


@builtin.scalar_rule(sp.elliprg, in_double=True)
def _elliprg(result: Any, x: Any, y: Any, z: Any) -> Any:
    def slope(*args: Any) -> Thunk:  # the last factor is t itself
        return Thunk(lambda: _carlson(*args, 0.0, powers=(1.5, 0.5, 0.5, -1)) / 8)

    return slope(x, y, z), slope(y, z, x), slope(z, x, y)


@builtin.scalar_rule(sp.elliprc, in_double=True)
def _elliprc(result: Any, x: Any, y: Any) -> Any:
    is_cut = (np.real(y) < 0) & (np.imag(y) == 0)  # there it is a principal value
    p, q, gap = np.where(is_cut, 1, x), np.where(is_cut, 1, y), np.where(is_cut, y - x, 1)

    def in_x() -> Any:
        return np.where(is_cut, (result - 1 / np.sqrt(x)) / (2 * gap), -sp.elliprd(q, q, p) / 6)

    def in_y() -> Any:
        on_cut = (np.sqrt(np.where(is_cut, x, 1)) / y - result) / (2 * gap)
        return np.where(is_cut, on_cut, -sp.elliprd(p, q, q) / 3)

    return Thunk(in_x), Thunk(in_y)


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


def _f_in_m(phi: Any, m: Any) -> Any:
    turns, sin, cos2, delta2 = _reduced(phi, m)
    whole = 2 * turns * _k_slope(np.where(turns == 0, 0, m))
    return whole + sin**3 * sp.elliprd(cos2, 1, delta2) / 6


@builtin.scalar_rule(sp.ellipkinc, in_double=True)
def _ellipkinc(y: Any, phi: Any, m: Any) -> Any:
    return Thunk(lambda: 1 / np.sqrt(_reduced(phi, m)[3])), Thunk(lambda: _f_in_m(phi, m))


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
    sn, cn, dn, phi = sp.ellipj(u, m)

    def through_amplitude(in_u: Any, direct: Any = 0) -> Any:  # which inverts ellipkinc
        return in_u, Thunk(lambda: direct - in_u * _f_in_m(phi, m))

    delta = through_amplitude(-m * sn * cn, -sn * sn / (2 * dn))
    return through_amplitude(cn * dn), through_amplitude(-sn * dn), delta, through_amplitude(dn)
