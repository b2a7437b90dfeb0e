"""Sums, products, quotients and powers, and the parts of complex numbers."""

import operator
from typing import Any

import numpy as np

from gradrules.builtin import composite, traits
from gradrules.decorators import grad, scalar_rule
from gradrules.levels import Box
from gradrules.operands import as_array
from gradrules.operation import operation
from gradrules.tangents import Thunk, conjugate
from gradrules.views import bind_view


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
    return Thunk(lambda: 1 / b), Thunk(lambda: -y / b)


@scalar_rule(of=np.reciprocal)
def _reciprocal(y: Any, x: Any) -> Any:
    return -y * y


@scalar_rule(of=np.square)
def _square(y: Any, x: Any) -> Any:
    return 2 * x


@scalar_rule(of=np.sqrt)
def _sqrt(y: Any, x: Any) -> Any:
    return 0.5 / y


@scalar_rule(of=np.power)
def _power(y: Any, a: Any, b: Any) -> Any:
    def in_base() -> Any:
        if not isinstance(b, Box) and not b.shape and b != 0:
            return 2 * a if b == 2 else b * a ** (b - 1.0)
        # a**0 is constant, also where a**-1 is infinite.
        return b * np.where((a == 0) & (b == 0), 1, a) ** (b.astype(y.dtype) - 1)

    def in_exponent() -> Any:
        return y * np.log(np.where(y == 0, 1, a).astype(y.dtype))

    return Thunk(in_base), Thunk(in_exponent)


@scalar_rule(of=np.absolute)
def _absolute(y: Any, x: Any) -> Any:
    return conjugate(np.sign(x))


@composite(np.sign)
def _sign_form(x: Any) -> Any:
    if x.dtype.kind != "c":
        return operation(np.sign).bind(x)
    size = np.abs(x)
    return np.where(size == 0, 0, x / np.where(size == 0, 1, size))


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
