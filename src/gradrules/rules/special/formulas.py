"""The tools that the formulas of special functions share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.builtin import F
from gradrules.core.operation import operation
from gradrules.core.tangents import NotImplementedTangent
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.kernels import lower_cos_pi, lower_sin_pi

Formula = Callable[[Any], Any]
DEGREE = math.pi / 180


def each_output(ufunc: np.ufunc) -> Callable[[F], F]:
    """Split a ufunc into an operation for each output, so that a dropped one's pole harms no other.

    The def is `partials(*args)`, with an entry for each output.
    """

    def special_function(*args: Any, index: int) -> Any:
        return ufunc(*args)[index]

    def lower(low: Any, step: Any, *args: Any, index: int) -> Any:
        return low.calls.ufunc(step, ufunc, *args, index=index)

    special_function.__qualname__ = ufunc.__name__  # for messages

    def decorate(partials: F) -> F:
        builtin.scalar_rule(special_function, in_double=True, lower=lower)(
            lambda y, *args, index: partials(*args)[index]
        )
        output = operation(special_function).bind
        builtin.composite(ufunc)(
            lambda *args: tuple(output(*args, index=i) for i in range(ufunc.nout))
        )
        return partials

    return decorate


def _reduced(x: Any) -> tuple[Any, Any]:
    """`x` less the nearest integer n, which is exact, and (-1)**n."""
    n = np.rint(np.real(x))
    return x - n, 1 - 2 * (n % 2)


@operation
def sin_pi(x: Any) -> Any:
    """sin(pi x), accurate next to its zeros."""
    rest, sign = _reduced(x)
    return sign * np.sin(np.pi * rest)


@operation
def cos_pi(x: Any) -> Any:
    rest, sign = _reduced(x)
    return sign * np.sin(np.pi * (0.5 - np.where(np.real(rest) < 0, -rest, rest)))


builtin.scalar_rule(sin_pi, sp._sinpi, in_double=True)(lambda y, x: np.pi * cos_pi.bind(x))
builtin.scalar_rule(cos_pi, sp._cospi, in_double=True)(lambda y, x: -np.pi * sin_pi.bind(x))
builtin.describe(sin_pi, lower=lower_sin_pi)
builtin.describe(cos_pi, lower=lower_cos_pi)


def no_closed_form(parameter: str) -> NotImplementedTangent:
    return NotImplementedTangent(f"the derivative in {parameter} has no usable closed form")


def if_real(partial: Any, *args: Any) -> Any:
    """A partial that is written only for real arguments."""
    if any(arg.dtype.kind == "c" for arg in args):
        return NotImplementedTangent("that derivative is written only for real arguments")
    return partial


def either(test: Any, x: Any, yes: tuple[Formula, float], no: tuple[Formula, float]) -> Any:
    """One of two formulas in `x`. Each comes with a harmless input, for where it is not used."""
    return np.where(test, yes[0](np.where(test, x, yes[1])), no[0](np.where(test, no[1], x)))


def series(x: Any, coefficients: Sequence[float]) -> Any:
    """The polynomial with these coefficients, the constant first."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def normal_density(x: Any) -> Any:
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def is_pole(x: Any) -> Any:
    """Whether `x` is 0, -1, -2 and so on."""
    return x <= 0 if x.dtype.kind == "i" else (x <= 0) & (x == np.floor(x))
