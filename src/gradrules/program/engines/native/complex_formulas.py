"""Complex ufuncs in real arithmetic, with NumPy's results at NaN, infinity and overflow.

Each is given `f`, which applies a C template, and then the two parts of each argument. It returns
two parts, or one real result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from gradrules.core.values import DType


class Arithmetic(Protocol):
    dtype: DType  # of the parts
    is_scalar: bool

    def __call__(self, template: str, *operands: Any, is_test: bool = False) -> Any: ...


@functools.cache
def _fuses_products() -> bool:
    """Whether NumPy's loop rounds once here, so that an overflow gives infinity and not NaN."""
    with np.errstate(all="ignore"):
        z = np.full(16, 1e200 + 1e200j)
        return not np.isnan((z * z.copy()).real).any()


def _multiply(f: Arithmetic, a: Any, b: Any, c: Any, d: Any) -> Any:
    if _fuses_products() and not f.is_scalar:
        return f("fma#({0}, {1}, -({2} * {3}))", a, c, b, d), f(
            "fma#({0}, {1}, {2} * {3})", a, d, b, c
        )
    return f("{0} * {1} - {2} * {3}", a, c, b, d), f("{0} * {1} + {2} * {3}", a, d, b, c)


def _divide(f: Arithmetic, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Smith's method (1962). Dividing by zero divides each part by it."""
    wide = "fabs#({0}) >= fabs#({1})"
    large, small = f(wide + " ? {0} : {1}", c, d), f(wide + " ? {1} : {0}", c, d)
    ratio = f("{1} / {0}", large, small)
    scale = f("({0} == 0) & ({1} == 0) ? INFINITY : 1 / ({0} + {1} * {2})", large, small, ratio)
    start = "(({0} == 0) & ({1} == 0) ? {2} : " + wide
    return (
        f(start + " ? {2} + {3} * {4} : {2} * {4} + {3}) * {5}", c, d, a, b, ratio, scale),
        f(start + " ? {2} - {3} * {4} : {2} * {4} - {3}) * {5}", c, d, b, a, ratio, scale),
    )


def _absolute(f: Arithmetic, a: Any, b: Any) -> Any:
    return f("hypot#({0}, {1})", a, b)


def _sign(f: Arithmetic, a: Any, b: Any) -> Any:
    """An infinite size leaves the infinite part's sign, or else the imaginary part's."""
    size, is_infinite = _absolute(f, a, b), "fabs#({0}) == INFINITY"
    both = f"({is_infinite}) & (fabs#({{1}}) == INFINITY) ? NAN"
    real = f(f"{both} : {is_infinite} ? copysign#(1, {{0}}) : 0", a, b)
    imag = f(f"{both} : {is_infinite} ? 0 : copysign#(1, {{1}})", a, b)
    usual = "{1} == INFINITY ? {2} : {1} == 0 ? 0 : {0} / {1}"
    return f(usual, a, size, real), f(usual, b, size, imag)


def _exp(f: Arithmetic, a: Any, b: Any) -> Any:
    """A part may be finite where exp(a) is not, so a large one is applied in quarters."""
    large = f"{{0}} > {700 if f.dtype == float else 80}"
    size = f("exp#({0})", f(large + " ? {0} / 4 : {0}", a))
    scaled = f"{large} ? {{3}} * {{2}} * {{2}} * {{2}} * {{2}} : {{3}} * {{2}}"
    lost = "!(fabs#({1}) < INFINITY)"  # so there is no angle
    real = f"(fabs#({{0}}) == INFINITY) & {lost} ? {{2}} : {scaled}"
    imag = f"{{1}} == 0 ? {{1}} : ({{0}} == -INFINITY) & {lost} ? copysign#(0, {{1}}) : {scaled}"
    return f(real, a, b, size, f("cos#({0})", b)), f(imag, a, b, size, f("sin#({0})", b))


def _test(template: str) -> Callable[..., Any]:
    return lambda f, *parts: f(template, *parts, is_test=True)


FORMULAS: dict[object, Callable[..., Any]] = {
    np.add: lambda f, a, b, c, d: (f("{0} + {1}", a, c), f("{0} + {1}", b, d)),
    np.subtract: lambda f, a, b, c, d: (f("{0} - {1}", a, c), f("{0} - {1}", b, d)),
    np.negative: lambda f, a, b: (f("-{0}", a), f("-{0}", b)),
    np.positive: lambda f, a, b: (a, b),
    np.conjugate: lambda f, a, b: (a, f("-{0}", b)),
    np.multiply: _multiply,
    np.square: lambda f, a, b: _multiply(f, a, b, a, b),
    np.divide: _divide,
    np.absolute: _absolute,
    np.sign: _sign,
    np.exp: _exp,
    np.equal: _test("({0} == {2}) & ({1} == {3})"),
    np.not_equal: _test("({0} != {2}) | ({1} != {3})"),
    np.isnan: _test("({0} != {0}) | ({1} != {1})"),
    np.isinf: _test("(fabs#({0}) == INFINITY) | (fabs#({1}) == INFINITY)"),
    np.isfinite: _test("(fabs#({0}) < INFINITY) & (fabs#({1}) < INFINITY)"),
}
