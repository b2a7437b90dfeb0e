"""Sums, products, quotients and powers, and the parts of complex numbers."""

import operator
from typing import Any

import numpy as np
from numpy._core import umath

from gradrules.arrays.views import bind_view
from gradrules.core.builtin import composite, traits
from gradrules.core.levels import Box, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.decorators import grad, scalar_rule
from gradrules.rules.numpy import slopes


def pointwise(live: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
    """The `reach` of an elementwise function that has a `@grad` rule."""
    return (live,) * len(args)


def widened(x: Any, y: Any) -> Any:
    """An argument in the result's dtype, so that a narrower one costs the partial no accuracy."""
    return x if x.dtype == y.dtype else x * y.dtype.type(1)


@scalar_rule(of=np.add)
@traits(linear=True)
def _add(y: Any, a: Any, b: Any) -> Any:
    return 1, 1


@scalar_rule(of=np.subtract)
@traits(linear=True)
def _subtract(y: Any, a: Any, b: Any) -> Any:
    return 1, -1


@scalar_rule(of=np.negative)
@traits(linear=True)
def _negative(y: Any, x: Any) -> Any:
    return -1


@scalar_rule(of=np.positive)
@traits(linear=True)
def _positive(y: Any, x: Any) -> Any:
    return 1


@scalar_rule(of=np.multiply)
@traits(multilinear=True)
def _multiply(y: Any, a: Any, b: Any) -> Any:
    return b, a


@scalar_rule(of=np.divide)
@traits(linear_in=(0,))
def _divide(y: Any, a: Any, b: Any) -> Any:
    return Thunk(lambda: 1 / widened(b, y)), Thunk(lambda: -y / b)


@scalar_rule(of=np.reciprocal)
def _reciprocal(y: Any, x: Any) -> Any:
    return -y * y


@scalar_rule(of=np.square)
def _square(y: Any, x: Any) -> Any:
    return 2 * x


@scalar_rule(of=np.sqrt)
def _sqrt(y: Any, x: Any) -> Any:
    return 0.5 / y


@scalar_rule(of=np.cbrt)
def _cbrt(y: Any, x: Any) -> Any:
    return (1 / 3) / (y * y)


def _power(y: Any, a: Any, b: Any) -> Any:
    def in_base() -> Any:
        n = widened(b, y)
        if not isinstance(n, Box) and not n.shape and n != 0:
            return 2 * widened(a, y) if n == 2 else n * a ** (n - 1)
        # a**0 is constant, also where a**-1 is infinite.
        if is_tracked(n):
            return n * np.where((a == 0) & (n == 0), 1, a) ** (n - 1)
        return n * a ** np.where(n == 0, 0, n - 1)

    def in_exponent() -> Any:
        return y * np.log(np.where(y == 0, 1, widened(a, y)))

    return Thunk(in_base), Thunk(in_exponent)


scalar_rule(of=np.power)(_power)
scalar_rule(of=np.float_power)(_power)


@scalar_rule(of=np.hypot)
def _hypot(y: Any, a: Any, b: Any) -> Any:
    a, b = widened(a, y), widened(b, y)
    return Thunk(lambda: slopes.cosine(a, b)), Thunk(lambda: slopes.cosine(b, a))


@scalar_rule(of=np.absolute)
def _absolute(y: Any, x: Any) -> Any:
    return conjugate(np.sign(x))


@scalar_rule(of=np.fabs)
def _fabs(y: Any, x: Any) -> Any:
    return np.sign(x)


@scalar_rule(of=np.copysign)
def _copysign(y: Any, a: Any, b: Any) -> Any:
    return Thunk(lambda: np.sign(a) * np.sign(y)), None


@grad(of=np.sign)
@traits(reach=pointwise)
def _complex_sign(z: Any) -> Any:
    y = np.sign(z)

    def pullback(g: Any) -> Any:
        # It can only move along the unit circle.
        size = np.abs(z)
        return (1j * y * (np.imag(np.conjugate(y) * g) / np.where(size == 0, 1, size)),)

    return y, pullback


@composite(np.sign)
def _sign_form(x: Any) -> Any:
    op = operation(np.sign)
    return op.bind(x) if x.dtype.kind == "c" else op.run_whole((x,), {})


@scalar_rule(of=np.remainder)
def _remainder(y: Any, a: Any, b: Any) -> Any:
    return 1, Thunk(lambda: -np.floor_divide(a, b))


@scalar_rule(of=np.fmod)
def _fmod(y: Any, a: Any, b: Any) -> Any:
    return 1, Thunk(lambda: np.rint((y - a) / b))  # a / b may round up to the next integer


@composite(np.divmod)
def _divmod(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b), np.remainder(a, b)


def _by_first_result(live: Any, x: Any) -> tuple[Any, ...]:
    return (live[0],)


@grad(of=np.modf)
@traits(reach=_by_first_result)
def _modf(x: Any) -> Any:
    return np.modf(x), lambda g: (g[0],)


@grad(of=np.frexp)
@traits(reach=_by_first_result)
def _frexp(x: Any) -> Any:
    mantissa, exponent = np.frexp(x)
    shift = -exponent  # the caller may write to `exponent`
    return (mantissa, exponent), lambda g: (np.ldexp(g[0], shift),)


@grad(of=np.ldexp)
@traits(linear_in=(0,), reach=pointwise)
def _ldexp(x: Any, n: Any) -> Any:
    return np.ldexp(x, n), lambda g: (np.ldexp(g, n), None)


@scalar_rule(of=np.nextafter)
def _nextafter(y: Any, a: Any, b: Any) -> Any:
    return 1, None


@grad(of=np.conjugate)
@traits(linear=True, rearranges=True)
def _conjugate(x: Any) -> Any:
    return np.conjugate(x), lambda g: (np.conjugate(g),)


# A real function of a complex argument has the partial p for which dy = Re(p dx).
@scalar_rule(of=np.real)
@traits(linear=True, view=True)
def _real(y: Any, x: Any) -> Any:
    return 1


@scalar_rule(of=np.imag)
@traits(linear=True, view=True)
def _imag(y: Any, x: Any) -> Any:
    return np.complex64(-1j)


@composite(np.real)
def _real_form(val: Any) -> Any:
    val = as_array(val)
    return bind_view(operation(np.real), val) if val.dtype.kind == "c" else val


@composite(np.imag)
def _imag_form(val: Any) -> Any:
    val = as_array(val)
    if val.dtype.kind == "c":
        return bind_view(operation(np.imag), val)
    return np.imag(np.zeros(val.shape, val.dtype)[()])


# NumPy 2.5 has private ufuncs of these names, which return new arrays.
for _part in (np.real, np.imag):
    if isinstance(_private := getattr(umath, _part.__name__, None), np.ufunc):
        composite(_private)(lambda x, part=_part: np.positive(part(x)))

_OPERATORS: dict[np.ufunc, Any] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.power: operator.pow,
    np.negative: operator.neg,
}
for _ufunc, _operator in _OPERATORS.items():
    operation(_ufunc).evaluate = _operator
