"""Derivatives that need rules of their own, since differentiating them cancels or overflows.

They are inlined, so `prepare` still sees their formulas and can compile them.
"""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk


def _in_right_half(z: Any) -> Any:
    return np.where(np.signbit(z.real), -z, z)


@operation
def sech_squared(x: Any) -> Any:
    if x.dtype.kind != "c":
        return np.square(1 / np.cosh(x))
    small = np.exp(-2 * _in_right_half(x))  # 1 / (inf + inf j) is NaN
    return 4 * small / np.square(1 + small)


builtin.scalar_rule(sech_squared, inlined=True)(lambda y, x: -2 * y * np.tanh(x))


@operation
def logistic(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


builtin.scalar_rule(logistic, inlined=True)(lambda y, x: 0.25 * sech_squared.bind(0.5 * x))


@operation
def of_arctan(x: Any) -> Any:
    return 1 / (x + 1j) / (x - 1j) if x.dtype.kind == "c" else 1 / (1 + x * x)


builtin.scalar_rule(of_arctan, inlined=True)(lambda y, x: -2 * (x * y) * y)


@operation
def of_arctanh(x: Any) -> Any:
    return 1 / (1 - x) / (1 + x)


builtin.scalar_rule(of_arctanh, inlined=True)(lambda y, x: 2 * (x * y) * y)


# Subtracting a real number keeps the sign of a zero imaginary part, which picks the side of a cut.
@operation
def of_arcsin(x: Any) -> Any:
    if x.dtype.kind != "c":
        return 1 / np.sqrt((1 - x) * (1 + x))
    return 1 / np.sqrt(-(x - 1)) / np.sqrt(x - -1)


builtin.scalar_rule(of_arcsin, inlined=True)(lambda y, x: x * y * y * y)


@operation
def of_arccosh(x: Any) -> Any:
    return 1 / (np.sqrt(x - 1) * np.sqrt(x - -1))


builtin.scalar_rule(of_arccosh, inlined=True)(lambda y, x: -x * y * y * y)


@operation
def of_arcsinh(x: Any) -> Any:
    return of_arcsin.bind(1j * _in_right_half(x)) if x.dtype.kind == "c" else 1 / np.hypot(1, x)


builtin.scalar_rule(of_arcsinh, inlined=True)(lambda y, x: -x * y * y * y)


def _length(a: Any, b: Any) -> Any:
    """A divisor that gives 0 at the origin."""
    length = np.hypot(a, b)
    return np.where(length == 0, 1, length)


def _cosine_partials(y: Any, a: Any, b: Any) -> Any:
    sine, length = cosine.bind(b, a), _length(a, b)
    return Thunk(lambda: sine / length * sine), Thunk(lambda: -y / length * sine)


@operation
def cosine(a: Any, b: Any) -> Any:
    """`a / hypot(a, b)`."""
    return np.where(np.isinf(a) & np.isfinite(b), np.sign(a), a / _length(a, b))


builtin.scalar_rule(cosine, inlined=True)(_cosine_partials)
