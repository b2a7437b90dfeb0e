"""The gamma function, its logarithmic derivatives and its ratios."""

import math
from typing import Any

import numpy as np
from scipy import special

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import cos_pi, either, sin_pi
from gradrules.rules.special.jets import piecewise, sin_pi_of
from gradrules.rules.special.kernels import as_maps, lower_digamma, lower_zeta

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)

builtin.constant(sp.gammasgn)


def hurwitz_zeta(q: Any, *, s: int) -> Any:
    """SciPy's takes no complex `q`. For that, this is the Euler-Maclaurin formula."""
    if not np.iscomplexobj(q):
        return special.zeta(s, q)
    r = 1 / (q + 16)
    total = sum((1 / (q + k)) ** s for k in range(16)) + r ** (s - 1) / (s - 1) + r**s / 2
    for k, b in enumerate(BERNOULLI, 1):
        total += b * math.comb(s + 2 * k - 2, s - 1) / (2 * k) * r ** (s + 2 * k - 1)
    return total


def _hurwitz_partial(y: Any, q: Any, *, s: int) -> Any:
    return -s * _hurwitz(q, s=s + 1)


_hurwitz = operation(hurwitz_zeta).bind
builtin.scalar_rule(hurwitz_zeta, in_double=True)(_hurwitz_partial)
builtin.describe(hurwitz_zeta, lower=lambda low, step, q, *, s: lower_zeta(low, step, s, q))


def _polygamma(n: int, x: Any) -> Any:
    return (-1.0) ** (n + 1) * math.factorial(n) * _hurwitz(x, s=n + 1) if n else _digamma(x)


def digamma(x: Any) -> Any:
    """SciPy's loses digits next to the poles on the negative axis."""
    y = np.array(sp.psi(x))
    left = (np.real(x) < 0) & (np.imag(x) == 0) & np.isfinite(y)
    x = np.asarray(x)[left]
    y[left] = sp.psi(1 - x) - np.pi * cos_pi.bind(x) / sin_pi.bind(x)
    return y[()]


@builtin.scalar_rule(sp.psi, digamma, in_double=True)
def _psi(y: Any, x: Any) -> Any:
    def reflected(x: Any) -> Any:  # the sum for zeta would take -x terms to pass the poles
        return (np.pi / sin_pi.bind(x)) ** 2 - _polygamma(1, 1 - x)

    left = (np.real(x) < 0) & (np.abs(np.imag(x)) < 20)
    return either(left, x, (reflected, -0.5), (lambda x: _polygamma(1, x), 1))


_digamma = operation(digamma).bind
builtin.describe(digamma, lower=lower_digamma)
builtin.describe(sp.psi, lower=as_maps("digamma({0})"))


def _near_pole(x: Any) -> Any:
    """Where a ratio's zero meets a pole of psi, or so nearly that second derivatives cancel."""
    return (x < 0.5) & (np.abs(x - np.rint(x)) < 1e-3)


def polygamma_step(a: Any, b: Any, *, n: int) -> Any:
    """polygamma(n, a + b) - polygamma(n, a), also where they nearly agree or share a pole."""
    a, b = np.broadcast_arrays(a, b)
    mirror = (a <= 0) & (a + b <= 0) & (b == np.floor(b))  # the reflection's cotangents cancel
    a, b = np.where(mirror, 1 - a, a), np.where(mirror, -b, b)
    step = np.array(_polygamma(n, a + b) - _polygamma(n, a))
    close = np.abs(b) < 0.1 * a
    start, half = a[close][:, None], b[close][:, None] / 2
    step[close] = (half * _polygamma(n + 1, start + half * (1 + _NODES))) @ _WEIGHTS
    return np.where(mirror, (-1) ** n * step, step)[()]


def _step_partials(y: Any, a: Any, b: Any, *, n: int) -> Any:
    return Thunk(lambda: _step(a, b, n=n + 1)), Thunk(lambda: _polygamma(n + 1, a + b))


_step = operation(polygamma_step).bind
builtin.scalar_rule(polygamma_step, in_double=True)(_step_partials)


def psi_step(a: Any, b: Any) -> Any:
    """psi(a + b) - psi(a)."""
    return _step(a, b, n=0)


@builtin.scalar_rule(sp.gammaln, sp.loggamma, in_double=True)
def _gammaln(y: Any, x: Any) -> Any:
    return _digamma(x)


builtin.describe(sp.gammaln, lower=as_maps("gammaln({0})"))


@builtin.scalar_rule(sp.gamma, in_double=True)
def _gamma(y: Any, x: Any) -> Any:
    return y * _digamma(x)


def _rgamma_slope(x: Any) -> Any:
    def reflected(x: Any) -> Any:  # the zeros of rgamma are the poles of psi
        return sp.gamma(1 - x) * (cos_pi.bind(x) - _digamma(1 - x) * sin_pi.bind(x) / np.pi)

    left = (np.real(x) < 0.5) & (np.abs(np.imag(x)) < 1)
    return either(left, x, (reflected, 0), (lambda x: -_digamma(x) * sp.rgamma(x), 1))


@builtin.scalar_rule(sp.rgamma, in_double=True)
def _rgamma(y: Any, x: Any) -> Any:
    return _rgamma_slope(x)


def reciprocal_gamma(x: Any) -> Any:
    """rgamma as a formula that runs on jets."""

    def reflected(x: Any) -> Any:
        return sin_pi_of(x) / np.pi * np.exp(sp.gammaln(1 - x))

    return piecewise(x < 0.5, reflected, lambda x: np.exp(-sp.gammaln(x)), x)


@builtin.scalar_rule(sp.betaln, in_double=True)
def _betaln(y: Any, a: Any, b: Any) -> Any:
    return Thunk(lambda: -psi_step(a, b)), Thunk(lambda: -psi_step(b, a))


def _ratio_slope(top: Any, bottom: Any) -> Any:
    """The derivative of gamma(top + t) / gamma(bottom + t) at t = 0, with `bottom` near a pole."""
    return sp.gamma(top) * (_rgamma_slope(bottom) + _digamma(top) * sp.rgamma(bottom))


@builtin.scalar_rule(sp.beta, in_double=True)
def _beta(y: Any, a: Any, b: Any) -> Any:
    def slope(a: Any, b: Any) -> Any:
        zero = _near_pole(a + b) & ~_near_pole(a) & ~_near_pole(b)
        p, q = np.where(zero, a, 1), np.where(zero, b, 1)
        usual = -y * psi_step(np.where(zero, 1, a), np.where(zero, 1, b))
        return np.where(zero, sp.gamma(q) * _ratio_slope(p, p + q), usual)

    return Thunk(lambda: slope(a, b)), Thunk(lambda: slope(b, a))


@builtin.scalar_rule(sp.poch, in_double=True)
def _poch(y: Any, z: Any, m: Any) -> Any:
    def in_z() -> Any:
        zero = _near_pole(z) & ~_near_pole(z + m)
        at_zero = _ratio_slope(np.where(zero, z + m, 1), np.where(zero, z, 1))
        return np.where(zero, at_zero, y * psi_step(np.where(zero, 1, z), m))

    return Thunk(in_z), Thunk(lambda: y * _digamma(z + m))


@builtin.scalar_rule(sp.binom, in_double=True)
def _binom(y: Any, n: Any, k: Any) -> Any:
    # Around its zeros it is beta(n + 1, u) * sin(pi * u) / pi, with u = k - n or u = -k.
    above = _near_pole(n - k + 1) & ~_near_pole(n + 1)
    zero = above | (_near_pole(k + 1) & ~_near_pole(n + 1))
    u, top = np.where(above, k - n, np.where(zero, -k, 1)), np.where(zero, n + 1, 1)
    size, sine = sp.beta(top, u), sin_pi.bind(u) / np.pi
    in_u = size * (cos_pi.bind(u) - psi_step(u, top) * sine)
    k = np.where(zero, 0, k)

    def in_n() -> Any:
        at_zero = -size * psi_step(top, u) * sine - np.where(above, in_u, 0)
        return np.where(zero, at_zero, -y * psi_step(n + 1, -k))

    def in_k() -> Any:
        return np.where(zero, np.where(above, in_u, -in_u), y * psi_step(k + 1, n - 2 * k))

    return Thunk(in_n), Thunk(in_k)
