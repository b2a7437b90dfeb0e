"""Derivatives in parameters, where a function has an algorithm but its slope has no closed form.

A *formula* is such an algorithm, written for plain arrays. It runs on jets too, and so gives its
own derivatives of any order exactly. Traces see one elementwise operation, never the loops inside.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.core.values import Function
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import cos_pi, normal_density, sin_pi

_CHUNK = 4096  # elements at a time: they stay in the cache, and a slow one delays few others


class Jet(np.lib.mixins.NDArrayOperatorsMixin):
    """value + slope * e, where e * e = 0. Each level has its own e, and holds only lower levels."""

    __slots__ = ("level", "slope", "value")

    def __init__(self, level: int, value: Any, slope: Any) -> None:
        self.level, self.value, self.slope = level, value, slope

    def __add__(self, other: Any) -> Any:
        if type(other) is not Jet or other.level < self.level:
            return Jet(self.level, self.value + other, self.slope)
        if other.level > self.level:
            return other + self
        return Jet(self.level, self.value + other.value, self.slope + other.slope)

    def __mul__(self, other: Any) -> Any:
        if type(other) is not Jet or other.level < self.level:
            return Jet(self.level, self.value * other, self.slope * other)
        if other.level > self.level:
            return other * self
        slope = self.slope * other.value + self.value * other.slope
        return Jet(self.level, self.value * other.value, slope)

    def __truediv__(self, other: Any) -> Any:
        if type(other) is not Jet or other.level < self.level:
            return Jet(self.level, self.value / other, self.slope / other)
        if other.level > self.level:
            return other.__rtruediv__(self)
        ratio = self.value / other.value
        return Jet(self.level, ratio, (self.slope - ratio * other.slope) / other.value)

    def __rtruediv__(self, lower: Any) -> Any:
        ratio = lower / self.value
        return Jet(self.level, ratio, -ratio * self.slope / self.value)

    def __neg__(self) -> Any:
        return Jet(self.level, -self.value, -self.slope)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any) -> Any:
        if ufunc in _ARITHMETIC:
            name = _ARITHMETIC[ufunc]
            if self is args[0]:
                return getattr(self, f"__{name}__")(args[1])
            return getattr(self, f"__r{name}__")(args[0])
        if ufunc in _STEPS:
            return ufunc(*map(plain, args))
        if ufunc is np.power:
            return _power(*args)
        y = ufunc(self.value)
        return Jet(self.level, y, _SLOPES[ufunc](y, self.value) * self.slope)

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        assert function is np.where
        test, yes, no = args
        return mapped(lambda x: np.where(test, x, 0), yes) + mapped(
            lambda x: np.where(test, 0, x), no
        )


def plain(x: Any) -> Any:
    return plain(x.value) if type(x) is Jet else x


def parts(x: Any) -> list[Any]:
    """The value and all the derivatives."""
    return parts(x.value) + parts(x.slope) if type(x) is Jet else [x]


def largest_part(x: Any) -> Any:
    return functools.reduce(np.maximum, map(np.abs, parts(x)))


def mapped(f: Function, x: Any) -> Any:
    """`f` of each part, which for a linear `f` is `f` of the jet."""
    return Jet(x.level, mapped(f, x.value), mapped(f, x.slope)) if type(x) is Jet else f(x)


def shape_of(*args: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(*[np.shape(plain(arg)) for arg in args])


def _polygamma(n: int, x: Any) -> Any:
    if type(x) is Jet:
        return Jet(x.level, _polygamma(n, x.value), _polygamma(n + 1, x.value) * x.slope)
    return (-1) ** (n + 1) * math.factorial(n) * special.zeta(n + 1, x) if n else sp.psi(x)


def sin_pi_of(x: Any) -> Any:
    if type(x) is Jet:
        return Jet(x.level, sin_pi_of(x.value), np.pi * cos_pi_of(x.value) * x.slope)
    return sin_pi.bind(x)


def cos_pi_of(x: Any) -> Any:
    if type(x) is Jet:
        return Jet(x.level, cos_pi_of(x.value), -np.pi * sin_pi_of(x.value) * x.slope)
    return cos_pi.bind(x)


def _power(x: Any, p: Any, logs: int = 0) -> Any:
    """x**p * log(x)**logs. Its derivatives are of the same kind, and have limits at x = 0."""
    level = max(arg.level if type(arg) is Jet else 0 for arg in (x, p))
    if not level:
        power = np.power(x, p * 1.0)
        return np.where(power == 0, 0, power * np.log(x) ** logs) if logs else power
    (x, dx), (p, dp) = (_split(arg, level) for arg in (x, p))
    slope = 0 if dp is None else _power(x, p, logs + 1) * dp
    if dx is not None:
        lowered = p - 1 if type(p) is Jet else np.where(p == 0, 1, p - 1)  # 0 * x**-1 is 0 here
        in_x = p * _power(x, lowered, logs) + (logs and logs * _power(x, p - 1, logs - 1))
        slope = slope + np.where(largest_part(dx) == 0, 0, in_x * dx)  # a zero that stays put
    return Jet(level, _power(x, p, logs), slope)


def _split(x: Any, level: int) -> tuple[Any, Any]:
    return (x.value, x.slope) if type(x) is Jet and x.level == level else (x, None)


_ARITHMETIC = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv"}
_STEPS: set[np.ufunc] = {np.floor, np.rint, np.isfinite, np.equal, np.not_equal}
_STEPS |= {np.less, np.less_equal, np.greater, np.greater_equal}
_SLOPES: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.absolute: lambda y, x: np.where(x < 0, -1, 1),
    np.sqrt: lambda y, x: 0.5 / y,
    np.exp: lambda y, x: y,
    np.expm1: lambda y, x: np.exp(x),
    np.log: lambda y, x: 1 / x,
    np.log1p: lambda y, x: 1 / (1 + x),
    sp.gammaln: lambda y, x: _polygamma(0, x),
    sp.wofz: lambda y, x: 2j / math.sqrt(math.pi) - 2 * x * y,
    sp.ndtr: lambda y, x: normal_density(x),
}


def piecewise(test: Any, yes: Function, no: Function, *args: Any) -> Any:
    """One of two formulas, each of which sees only its own elements."""
    if np.all(test) or not np.any(test):
        return (yes if np.all(test) else no)(*args)
    shape = shape_of(test, *args)

    def piece(chosen: Any, formula: Function) -> Any:
        def taken(x: Any) -> Any:
            return np.broadcast_to(x, shape)[chosen] if np.ndim(x) else x

        def placed(x: Any) -> Any:
            whole = np.zeros(shape, np.result_type(x, float))
            whole[chosen] = x
            return whole

        return mapped(placed, formula(*[mapped(taken, arg) for arg in args]))

    test = np.broadcast_to(test, shape)
    return piece(test, yes) + piece(~test, no)


def undefined(*args: Any) -> Any:
    """The formula outside a domain: NaN, and so is each derivative."""
    return np.exp(sum(args) * np.nan)


def flat(*args: Any) -> Any:
    """The formula where a function is constant. Any constant would do, but a density needs 0."""
    return 0.0


def differentiated_formula(*args: Any, formula: Function, by: tuple[int, ...]) -> Any:
    """The derivative of a formula by each of these arguments in turn."""
    shape = shape_of(*args)
    columns: list[Any] = [
        np.broadcast_to(x, shape).ravel() if np.ndim(x) else np.float64(x) for x in args
    ]
    chunks = [np.zeros(0)]
    for start in range(0, size := math.prod(shape), _CHUNK):
        jets: list[Any] = [x[start : start + _CHUNK] if x.ndim else x for x in columns]
        for level, position in enumerate(by, 1):
            jets[position] = Jet(level, jets[position], np.float64(1))
        with np.errstate(all="ignore"):
            result = formula(*jets)
        for level in range(len(by), 0, -1):
            result = _split(result, level)[1]
        chunks.append(np.broadcast_to(0.0 if result is None else result, min(_CHUNK, size - start)))
    return np.concatenate(chunks).reshape(shape)[()]


def evaluated(formula: Function, *args: Any, by: tuple[int, ...] = ()) -> Any:
    """A formula of real arguments that may be tracked, or its derivative `by` some of them."""
    return operation(differentiated_formula).bind(*args, formula=formula, by=tuple(sorted(by)))


def slopes(formula: Function, *args: Any, by: tuple[int, ...] = ()) -> tuple[Thunk, ...]:
    """The partials of what `evaluated` gives."""
    derivative = functools.partial(evaluated, formula, *args)
    return tuple(Thunk(functools.partial(derivative, by=(*by, i))) for i in range(len(args)))


def rule_from(formula: Function) -> Function:
    """The rule of a ufunc that equals a formula, up to a constant."""
    return lambda y, *args: slopes(formula, *args)


@builtin.scalar_rule(differentiated_formula, in_double=True)
def _higher(y: Any, *args: Any, formula: Function, by: tuple[int, ...]) -> Any:
    return slopes(formula, *args, by=by)
