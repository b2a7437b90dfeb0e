"""Elementwise functions that are not ufuncs."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import scimath

from gradrules.arrays.protocols import store
from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.rules.numpy.arithmetic import pointwise
from gradrules.rules.numpy.common import unwrapped
from gradrules.traces.deciders import compares_for_its_caller

# The derivative of sin(t) / t is t times a series in t * t, here from the highest power down.
_SINC_SERIES = [(-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(11, 0, -1)]


@builtin.scalar_rule(np.sinc)
def _sinc(y: Any, x: Any) -> Any:
    near = np.abs(x) < 1 / math.pi  # where the closed form cancels
    t, far = math.pi * np.where(near, x, 0), np.where(near, 1, x)
    square, series = t * t, _SINC_SERIES[0]
    for coefficient in _SINC_SERIES[1:]:
        series = series * square + coefficient
    return np.where(near, math.pi * t * series, (np.cos(math.pi * far) - y) / far)


def bessel_i(x: Any, *, order: int) -> Any:
    """The modified Bessel function, from its series, whose terms all have one sign."""
    half = np.asarray(x, np.result_type(x, np.float64)) / 2
    total = term = half**order / math.factorial(order)
    for k in itertools.count(1):
        if not np.any(np.abs(term) > 1e-20 * np.abs(total)):
            break
        term = term * (half / k * half / (k + order))
        total = total + term
    return total.astype(x.dtype)


BESSEL_I = operation(bessel_i)


@builtin.grad(BESSEL_I, pull_mask=pointwise)
def _bessel_i(x: Any, *, order: int) -> Any:
    def pullback(g: Any) -> Any:
        below, above = (BESSEL_I.bind(x, order=abs(order + step)) for step in (-1, 1))
        return (g * (below / 2 + above / 2),)

    return BESSEL_I.bind(x, order=order), pullback


@builtin.scalar_rule(np.i0)
def _i0(y: Any, x: Any) -> Any:
    return BESSEL_I.bind(x, order=1)


@builtin.composite(np.angle)
def _angle(z: Any, deg: bool = False) -> Any:
    z = as_array(z)
    if z.dtype.kind != "c":
        return operation(np.angle).run_whole((z, deg), {})
    radians = np.arctan2(z.imag, z.real)
    return radians * (180 / math.pi) if deg else radians


def from_parts(real: Any, imag: Any) -> Any:
    """`real + 1j * imag`, without the NaN that an infinite `imag` would put in the real part."""
    result = np.array(real, np.result_type(real, np.complex64))
    result.imag = imag
    return result


FROM_PARTS = operation(from_parts)


@builtin.grad(FROM_PARTS, linear=True, pull_mask=lambda live, real, imag: (live, live))
def _from_parts(real: Any, imag: Any) -> Any:
    return FROM_PARTS.bind(real, imag), lambda g: (np.real(g), np.imag(g))


@builtin.composite(np.nan_to_num)
@compares_for_its_caller
def _nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    @compares_for_its_caller
    def cleaned(part: Any) -> Any:
        limits = np.finfo(part.dtype)
        fills = (
            nan,
            limits.max if posinf is None else posinf,
            limits.min if neginf is None else neginf,
        )
        result = part
        for mask, fill in zip((part != part, part == np.inf, part == -np.inf), fills, strict=True):
            fill = as_array(fill)
            if fill.dtype.kind == "c" or np.broadcast_shapes(fill.shape, x.shape) != x.shape:
                np.copyto(np.empty(x.shape), np.empty(fill.shape, fill.dtype))  # raises
            result = np.where(mask, fill.astype(part.dtype, copy=False), result)
        return result

    given, x = x, as_array(x)
    if x.dtype.kind not in "fc":
        return unwrapped(np.copy(x) if copy else x)
    y = cleaned(x) if x.dtype.kind == "f" else FROM_PARTS.bind(cleaned(x.real), cleaned(x.imag))
    return unwrapped(store(x, y) if not copy and isinstance(given, np.ndarray) else y)


@builtin.composite(np.real_if_close)
@compares_for_its_caller
def _real_if_close(a: Any, tol: Any = 100) -> Any:
    a = as_array(a)
    a = a if isinstance(a, np.ndarray) else np.copy(a)
    if a.dtype.kind != "c":
        return a
    tol = np.finfo(a.dtype).eps * tol if tol > 1 else tol
    return a.real if np.all(np.abs(a.imag) < tol) else a  # the dtype depends on the values


def _continued(x: Any, outside: Callable[[Any], Any] = lambda x: x < 0) -> Any:
    """`x`, made complex if any of it is outside a real function's domain."""
    x = as_array(x)
    if x.dtype.kind == "c" or not np.any(outside(x)):
        return x
    return x.astype(np.complex64 if x.dtype.char in "fbhBH" else np.complex128)


def _on_complex_plane(name: str, *outside: Callable[[Any], Any]) -> None:
    builtin.composite(getattr(scimath, name))(lambda x: getattr(np, name)(_continued(x, *outside)))


for _name in ("sqrt", "log", "log2", "log10"):
    _on_complex_plane(_name)
for _name in ("arccos", "arcsin", "arctanh"):
    _on_complex_plane(_name, lambda x: np.abs(x) > 1)


@builtin.composite(scimath.logn)
def _logn(n: Any, x: Any) -> Any:
    return np.log(_continued(x)) / np.log(_continued(n))


@builtin.composite(scimath.power)
def _power(x: Any, p: Any) -> Any:
    p = as_array(p)
    return np.power(_continued(x), p * 1.0 if p.dtype.kind == "i" and np.any(p < 0) else p)
