"""The functions of `scipy.special` that are not ufuncs."""

import math
from typing import Any

import numpy as np
from scipy import special

from gradrules.core import builtin
from gradrules.core.levels import concrete, decide, is_tracked
from gradrules.core.operands import as_array, as_operand
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk
from gradrules.errors import NoRuleError
from gradrules.rules.special.formulas import no_closed_form
from gradrules.rules.special.kernels import lower_zeta


def _refuse(function: str, **unhandled: Any) -> None:
    for what, given in unhandled.items():
        if given:
            raise NoRuleError(
                f"scipy.special.{function} has no derivative rule with {what.replace('_', ' ')}. "
                "Leave that out, or pass gr.stop_gradient(x) if no derivative should flow."
            )


def _inexact(x: Any) -> Any:
    x = as_array(x)
    return x if x.dtype.kind in "fc" else x.astype(float)


def _largest(x: Any, axis: Any) -> Any:
    """A shift that cancels, so that no derivative need pass through it."""
    return np.max(np.real(stop_gradient(x)), axis=axis, keepdims=True, initial=-np.inf)


def _finite(x: Any) -> Any:
    return np.where(np.isfinite(x), x, 0)


@builtin.composite(special.logsumexp)
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: Any = False, return_sign: Any = False
) -> Any:
    if b is not None:
        a, b = as_operand(a), as_operand(b)
        dtype = np.result_type(concrete(a), concrete(b), 1.0)
        a, b = np.broadcast_arrays(as_array(a).astype(dtype), as_array(b).astype(dtype))
        b = np.atleast_1d(b)
    a = np.atleast_1d(_inexact(a))
    with np.errstate(all="ignore"):
        if b is None and a.dtype.kind == "f":
            top = _largest(a, axis)
            shifted = a - _finite(top)
            # The leading ones are taken out, so that small terms are not rounded away.
            leading = shifted == 0
            count = np.maximum(np.sum(leading, axis=axis, keepdims=True), 1).astype(a.dtype)
            terms = np.where(leading, np.expm1(shifted), np.exp(shifted))
            value = np.log1p(np.sum(terms, axis=axis, keepdims=True) / count) + np.log(count) + top
            sign = np.sign(np.exp(top - _finite(top))) if return_sign else None
        else:
            value, sign = _weighted(a, np.ones((), a.dtype) if b is None else b, axis, return_sign)
    results: list[Any] = [value, sign] if return_sign else [value]
    results = [r if keepdims else np.squeeze(r, axis)[()] for r in results]
    return tuple(results) if return_sign else results[0]


def _weighted(a: Any, b: Any, axis: Any, return_sign: Any) -> tuple[Any, Any]:
    top = _finite(_largest(np.where(b == 0, -np.inf, a), axis))
    # A weight of zero removes even an infinite term, but a finite one is the slope in that weight.
    removed = (b == 0) & ~np.isfinite(np.exp(stop_gradient(a) - top))
    total = np.sum(b * np.exp(np.where(removed, -np.inf, a - top)), axis=axis, keepdims=True)
    return np.log(np.abs(total) if return_sign else total) + top, np.sign(total)


@builtin.composite(special.softmax)
def _softmax(x: Any, axis: Any = None) -> Any:
    x = _inexact(x)
    terms = np.exp(x - _largest(x, axis))
    return terms / np.sum(terms, axis=axis, keepdims=True)


@builtin.composite(special.log_softmax)
def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = _inexact(x)
    shifted = x - _finite(_largest(x, axis))
    return shifted - np.log(np.sum(np.exp(shifted), axis=axis, keepdims=True))


@builtin.composite(getattr(special, "softplus", None))
def _softplus(x: Any, **kwargs: Any) -> Any:
    return np.logaddexp(0, as_array(x), **kwargs)


def _zeta_values(s: Any, q: Any) -> Any:
    return special.zeta(s, q)


def _zeta_partials(y: Any, s: Any, q: Any) -> Any:
    return no_closed_form("the exponent of zeta"), Thunk(lambda: -s * _hurwitz(s + 1, q))


_hurwitz = operation(_zeta_values).bind
builtin.scalar_rule(_zeta_values, in_double=True, lower=lower_zeta)(_zeta_partials)


@builtin.composite(special.zeta)
def _zeta(x: Any, q: Any = None, out: Any = None) -> Any:
    _refuse("zeta", a_tracked_exponent=q is None, out=out is not None)
    return _hurwitz(as_operand(x), as_operand(q))


@builtin.composite(special.polygamma)
def _polygamma(n: Any, x: Any) -> Any:
    n, x = as_array(n), as_array(x)
    _refuse("polygamma", a_tracked_order=is_tracked(n))
    m = np.where(n == 0, 1, n)
    return np.where(
        n == 0, special.psi(x), (-1.0) ** (m + 1) * special.gamma(m + 1.0) * _hurwitz(m + 1, x)
    )


@builtin.composite(special.multigammaln)
def _multigammaln(a: Any, d: Any) -> Any:
    _refuse("multigammaln", a_tracked_dimension=is_tracked(d))
    a, d = as_array(a), decide(d)
    if not np.isscalar(d) or np.floor(d) != d or np.any(a <= (d - 1) / 2):  # type: ignore[operator]
        special.multigammaln(concrete(a), d)  # raises
    terms = np.stack([special.gammaln(a - j / 2) for j in range(int(d))])
    return d * (d - 1) / 4 * np.log(np.pi) + np.sum(terms, axis=0)


def _lambertw_values(z: Any, k: Any, *, tol: float) -> Any:
    return special.lambertw(z, k, tol)


_lambert = operation(_lambertw_values).bind
builtin.scalar_rule(_lambertw_values, in_double=True)(
    lambda y, z, k, *, tol: (np.exp(-y) / (1 + y), None)
)


@builtin.composite(special.lambertw)
def _lambertw(z: Any, k: Any = 0, tol: Any = 1e-8) -> Any:
    return _lambert(as_array(z), as_array(k), tol=float(decide(tol)))


@builtin.composite(special.factorial)
def _factorial(n: Any, exact: Any = False, extend: str = "zero") -> Any:
    n = as_array(n)
    _refuse("factorial", exact=exact, an_integer=n.dtype.kind in "biu")
    special.factorial(concrete(n), **{} if extend == "zero" else {"extend": extend})  # may raise
    n = n.astype(np.promote_types(n.dtype, float))
    if extend == "complex":
        return special.gamma(n + 1)
    return np.where(n < 0, 0, special.gamma(np.where(n < 0, 0, n) + 1))[()]


@builtin.composite(special.comb)
def _comb(N: Any, k: Any, *, exact: Any = False, repetition: Any = False) -> Any:
    _refuse("comb", exact=exact)
    N, k = as_array(N), as_array(k)
    if repetition:
        return np.where((k == 0) & (N >= 0) & (N < 1), 1, _comb(N + k - 1, k))[()]
    return np.where((k <= N) & (k >= 0), special.binom(N, k), 0)[()]


@builtin.composite(special.perm)
def _perm(N: Any, k: Any, exact: Any = False) -> Any:
    _refuse("perm", exact=exact)
    N, k = as_array(N), as_array(k)
    return np.where((k <= N) & (k >= 0), special.poch(N - k + 1, k), 0)[()]


# The signs of the orders below and above in a derivative.
_SPHERICAL = {"jn": (1, -1), "yn": (1, -1), "in": (1, 1), "kn": (-1, -1)}


def _spherical_values(n: Any, z: Any, *, kind: str) -> Any:
    return getattr(special, f"spherical_{kind}")(np.asarray(n, "long"), z)


def _spherical_slope(n: Any, z: Any, kind: str) -> Any:
    """The recurrence that does not divide by `z`."""
    down, up = _SPHERICAL[kind]
    below, above = (_spherical(m, z, kind=kind) for m in (np.where(n == 0, 0, n - 1), n + 1))
    return (down * n * below + up * (n + 1) * above) / (2 * n + 1)


_spherical = operation(_spherical_values).bind
builtin.scalar_rule(_spherical_values, in_double=True)(
    lambda y, n, z, *, kind: (None, _spherical_slope(n, z, kind))
)


def _declare_spherical(kind: str) -> None:
    @builtin.composite(getattr(special, f"spherical_{kind}"))
    def call(n: Any, z: Any, derivative: Any = False) -> Any:
        n, z = as_array(n), as_array(z)
        _refuse(f"spherical_{kind}", a_tracked_order=is_tracked(n))
        n = n.astype("long")
        return _spherical_slope(n, z, kind) if derivative else _spherical(n, z, kind=kind)


def _declare_bessel_slope(name: str, bessel: Any, down: int, up: int) -> None:
    @builtin.composite(getattr(special, name))
    def call(v: Any, z: Any, n: Any = 1) -> Any:
        v, z, n = as_operand(v), as_operand(z), decide(n)
        getattr(special, name)(0, 1.0, n)  # for its errors
        n = int(n)
        weights = [down ** (n - i) * up**i * math.comb(n, i) / 2**n for i in range(n + 1)]
        return sum(weight * bessel(v - n + 2 * i, z) for i, weight in enumerate(weights))


for _kind in _SPHERICAL:
    _declare_spherical(_kind)
_declare_bessel_slope("jvp", special.jv, 1, -1)
_declare_bessel_slope("yvp", special.yv, 1, -1)
_declare_bessel_slope("ivp", special.iv, 1, 1)
_declare_bessel_slope("kvp", special.kv, -1, -1)
_declare_bessel_slope("h1vp", special.hankel1, 1, -1)
_declare_bessel_slope("h2vp", special.hankel2, 1, -1)
if special.sinc is not np.sinc:
    builtin.composite(special.sinc)(lambda x: np.sinc(as_array(x)))


def _declare_wrapped(function: Any, ufunc: np.ufunc) -> None:
    builtin.composite(function)(lambda *args, **kwargs: ufunc(*map(as_operand, args), **kwargs))


# With SCIPY_ARRAY_API set, some ufuncs become functions that call them.
for _function in vars(special).values():
    if isinstance(_inner := getattr(_function, "__wrapped__", None), np.ufunc):
        _declare_wrapped(_function, _inner)
