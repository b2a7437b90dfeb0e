"""The functions of `scipy.special` that are not ufuncs."""

import functools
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
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step
from gradrules.rules.numpy.common import inexact
from gradrules.rules.scipy._followed import follow
from gradrules.rules.special.formulas import if_real, no_closed_form, series
from gradrules.rules.special.hypergeometric_series import jacobi
from gradrules.rules.special.jets import evaluated, sin_pi_of, slopes

_SINC = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)]


def _refuse(function: str, **unhandled: Any) -> None:
    for what, given in unhandled.items():
        if given:
            raise NoRuleError(
                f"scipy.special.{function} has no derivative rule with {what.replace('_', ' ')}. "
                "Leave that out, or pass gr.stop_gradient(x) if no derivative should flow."
            )


def _largest(x: Any, axis: Any) -> Any:
    """A shift that cancels, so that no derivative need pass through it."""
    return np.max(np.real(stop_gradient(x)), axis=axis, keepdims=True)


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
    if (a := np.atleast_1d(inexact(a))).size == 0:
        return special.logsumexp(concrete(a), axis, None, keepdims, return_sign)
    with np.errstate(all="ignore"):
        if b is None and a.dtype.kind == "f":
            value, sign = _unweighted(a, axis, return_sign)
        else:
            value, sign = _weighted(a, np.ones((), a.dtype) if b is None else b, axis, return_sign)
    results: list[Any] = [value, sign] if return_sign else [value]
    results = [r if keepdims else np.squeeze(r, axis)[()] for r in results]
    return tuple(results) if return_sign else results[0]


def _unweighted(a: Any, axis: Any, return_sign: Any) -> tuple[Any, Any]:
    top = _largest(a, axis)
    shifted = a - _finite(top)
    # The leading ones are taken out, so that small terms are not rounded away.
    leading = shifted == 0
    count = np.maximum(np.sum(leading, axis=axis, keepdims=True), 1).astype(a.dtype)
    terms = np.where(leading, np.expm1(shifted), np.exp(shifted))
    value = np.log1p(np.sum(terms, axis=axis, keepdims=True) / count) + np.log(count) + top
    return value, np.sign(np.exp(top - _finite(top))) if return_sign else None


@operation
def weighted_exp(weight: Any, x: Any) -> Any:
    """`weight * exp(x)`, where a weight of zero removes even a term that is not finite."""
    return weight * np.exp(np.where(weight == 0, 0, x))


def _lower_weighted_exp(low: Lowering, step: Step, *args: Any) -> GraphNode:
    out = step.outputs[0]
    if out.dtype.kind != "f":
        raise Unsupported
    weight, x = (low.operand(arg, out.dtype) for arg in args)
    term = low.map("exp({0})", out.dtype, x)
    return low.map("{0} == 0 ? {0} : {0} * {1}", out.dtype, weight, term, shape=out.shape)


# The slope in a weight of zero is still the whole term, and overflows if that does. The body
# has another slope there, so it must not be inlined.
@builtin.scalar_rule(weighted_exp, lower=_lower_weighted_exp)
def _weighted_exp(y: Any, weight: Any, x: Any) -> Any:
    return Thunk(lambda: np.exp(x)), y


def _weighted(a: Any, b: Any, axis: Any, return_sign: Any) -> tuple[Any, Any]:
    """The sum is a `head` of the largest terms' weights, and the `rest`."""
    top = _finite(_largest(np.where(b == 0, -np.inf, a), axis))
    shifted = a - top
    leading = (shifted == 0) & np.isfinite(b)
    head = np.sum(np.where(leading, b, 0), axis=axis, keepdims=True)
    terms = np.where(
        leading, b * np.expm1(np.where(leading, shifted, 0)), weighted_exp.bind(b, shifted)
    )
    rest = np.sum(terms, axis=axis, keepdims=True)
    # A rest that the head could round away, and that cannot change its sign, is kept apart.
    is_apart = np.abs(stop_gradient(rest)) < np.abs(stop_gradient(head)) / 2
    is_apart = is_apart & np.isfinite(head) & (a.dtype.kind == "f")
    total = head + np.where(is_apart, 0, rest)
    small = np.log1p(np.where(is_apart, rest, 0) / np.where(is_apart, head, 1))
    value = np.log(np.abs(total) if return_sign else total)
    return (np.real(small) if return_sign else small) + value + top, np.sign(total)


@builtin.composite(special.softmax)
def _softmax(x: Any, axis: Any = None) -> Any:
    x = inexact(x)
    terms = np.exp(x - _largest(x, axis))
    return terms / np.sum(terms, axis=axis, keepdims=True)


@builtin.composite(special.log_softmax)
def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = inexact(x)
    shifted = x - _finite(_largest(x, axis))
    return shifted - np.log(np.sum(np.exp(shifted), axis=axis, keepdims=True))


@builtin.composite(special.factorial)
def _factorial(n: Any, exact: Any = False, extend: str = "zero") -> Any:
    n = as_array(n)
    _refuse("factorial", exact=exact, an_integer=n.dtype.kind in "biu")
    like = special.factorial(concrete(n), **{} if extend == "zero" else {"extend": extend})
    is_zero = extend == "zero" and n < 0
    value = np.where(is_zero, 0, special.gamma(np.where(is_zero, 0, n) + 1))
    value = value.astype(np.result_type(like))
    return value if isinstance(like, np.ndarray) else value[()]


def _dirichlet_kernel(x: Any, n: Any) -> Any:
    """A ratio of two sincs, about the nearest of the points where the sines are both zero."""

    def sinc(u: Any) -> Any:
        return np.where(np.abs(u) < 0.3, series(u * u, _SINC), sin_pi_of(u) / (np.pi * u))

    turns = np.rint(x / (2 * np.pi))
    rest = x / (2 * np.pi) - turns
    sign = np.where((n > 0) & (n == np.floor(n)), (-1.0) ** (turns * (n - 1)), np.nan)
    return sign * sinc(n * rest) / sinc(rest)


def diric(x: Any, n: Any) -> Any:
    return special.diric(x, n)


builtin.composite(special.diric)(lambda x, n: operation(diric).bind(as_array(x), as_array(n)))
builtin.scalar_rule(diric, in_double=True)(
    lambda y, x, n: (if_real(slopes(_dirichlet_kernel, x, n)[0], x), no_closed_form("a count"))
)


def jacobi_roots(a: Any, b: Any, k: Any, *, n: int) -> Any:
    """The roots with the indices `k`."""
    roots = np.vectorize(lambda a, b: special.roots_jacobi(n, a, b)[0], signature="(),()->(n)")
    found, indices = np.broadcast_arrays(roots(a, b), np.asarray(k, int)[..., None])
    return np.take_along_axis(found, indices[..., :1], -1)[..., 0]


@builtin.scalar_rule(jacobi_roots, in_double=True)
def _roots_partials(y: Any, a: Any, b: Any, k: Any, *, n: int) -> Any:
    def moved(position: int) -> Any:
        in_exponent, in_x = (evaluated(jacobi, n, a, b, y, by=(i,)) for i in (position, 3))
        return -in_exponent / in_x

    return Thunk(lambda: moved(1)), Thunk(lambda: moved(2)), None


@builtin.composite(special.roots_jacobi)
def _roots_jacobi(n: Any, alpha: Any, beta: Any, mu: Any = False) -> Any:
    """SciPy's own code hands equal or zero exponents to simpler families, which drop one."""
    special.roots_jacobi(n := decide(n), concrete(alpha), concrete(beta))  # for its errors
    n, a, b = int(n), as_array(alpha), as_array(beta)
    x = operation(jacobi_roots).bind(a, b, np.arange(n), n=n)
    slope = special.eval_jacobi(n - 1, a + 1, b + 1, x)
    shares = _softmax(-np.log(1 - x) - np.log(1 + x) - 2 * np.log(np.abs(slope)))
    total = np.exp((a + b + 1) * np.log(2) + special.betaln(a + 1, b + 1))
    return (x, total * shares, total) if mu else (x, total * shares)


@builtin.composite(special.roots_gegenbauer)
def _roots_gegenbauer(n: Any, alpha: Any, mu: Any = False) -> Any:
    special.roots_gegenbauer(decide(n), concrete(alpha))  # for its errors
    return _roots_jacobi(n, alpha - 0.5, alpha - 0.5, mu)


# The signs of the orders below and above in a derivative.
_SPHERICAL = {"jn": (1, -1), "yn": (1, -1), "in": (1, 1), "kn": (-1, -1)}


def spherical_bessel(n: Any, z: Any, *, kind: str, derivative: bool) -> Any:
    return getattr(special, f"spherical_{kind}")(np.asarray(n, "long"), z, derivative)


@builtin.scalar_rule(spherical_bessel, in_double=True)
def _spherical_partials(y: Any, n: Any, z: Any, *, kind: str, derivative: bool) -> Any:
    """The recurrence that does not divide by `z`. The derivatives obey it too."""
    down, up = _SPHERICAL[kind]
    below, above = (
        operation(spherical_bessel).bind(m, z, kind=kind, derivative=derivative)
        for m in (np.where(n == 0, 0, n - 1), n + 1)
    )
    return None, (down * n * below + up * (n + 1) * above) / (2 * n + 1)


def _spherical(kind: str, n: Any, z: Any, derivative: Any = False) -> Any:
    n, z = as_array(n), as_array(z)
    _refuse(f"spherical_{kind}", a_tracked_order=is_tracked(n))
    return operation(spherical_bessel).bind(
        n.astype("long"), z, kind=kind, derivative=bool(derivative)
    )


for _kind in _SPHERICAL:
    builtin.composite(getattr(special, f"spherical_{_kind}"))(functools.partial(_spherical, _kind))


follow(special, "softplus sinc zeta polygamma multigammaln lambertw comb perm")
follow(special, "jvp yvp ivp kvp h1vp h2vp")


def _declare_wrapped(function: Any, ufunc: np.ufunc) -> None:
    builtin.composite(function)(lambda *args, **kwargs: ufunc(*map(as_operand, args), **kwargs))


# With SCIPY_ARRAY_API set, some ufuncs become functions that call them.
for _function in vars(special).values():
    if isinstance(_inner := getattr(_function, "__wrapped__", None), np.ufunc):
        _declare_wrapped(_function, _inner)
