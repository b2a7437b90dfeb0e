"""Declaring the rules of special functions, and the tools that their formulas share.

The formulas call `scipy.special._ufuncs`, whose names are ufuncs even where SCIPY_ARRAY_API makes
the public ones functions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import _ufuncs as sp

from gradrules.core.builtin import F, core
from gradrules.core.linear_maps import Derivative, Elementwise, ElementwiseRule, NoDerivative
from gradrules.core.operands import as_array
from gradrules.core.operation import Operation, register
from gradrules.core.tangents import NotImplementedTangent

Formula = Callable[[Any], Any]
_declared: dict[str, Operation] = {}


class _InDoublePrecision(ElementwiseRule):
    """A `scalar_rule` that gets its arguments in the widest types that the function takes.

    A plain `scalar_rule` gives Python's numbers the result's dtype, which makes a degree a float
    and an order complex. SciPy computes in double precision anyway.
    """

    def __init__(self, rule: Callable[..., Any], integers: Sequence[int] = ()) -> None:
        super().__init__(rule)
        self.integers = integers  # the positions for which SciPy has an integer loop

    def linearize(self, op: Operation, args: list[Any], kwargs: Any) -> tuple[Any, Derivative]:
        def partials(y: Any, *given: Any) -> Any:
            wide = [_widen(arg, i in self.integers) for i, arg in enumerate(given)]
            if y.dtype.char in "fF":
                y = op.bind(*wide, **kwargs)
            return self.rule(y, *wide, **kwargs)

        value = op.bind(*args, **kwargs)  # an outer level may track the arguments too
        return value, Elementwise(op, partials, value, [as_array(arg) for arg in args])


def _widen(x: Any, keep_integer: bool) -> Any:
    if keep_integer and x.dtype.kind in "biu":
        dtype = np.dtype("long")
    else:
        dtype = np.promote_types(x.dtype, np.float64)
    return x if x.dtype == dtype else x.astype(dtype)


def _declare(name: str) -> Operation:
    op = _declared[name] = Operation(getattr(sp, name))
    op.composite = lambda *args: op.bind(*args)
    return op


def publish() -> list[np.ufunc]:
    """Register the operations only once complete, so that no thread finds one without its rule."""
    for op in _declared.values():
        register(op)
    return [getattr(sp, name) for name in _declared]


def rule(*names: str) -> Callable[[F], F]:
    """Give the named ufuncs the rule `partials(y, *args)`."""

    def decorate(partials: F) -> F:
        for name in names:
            ufunc = getattr(sp, name)
            integers = [i for i in range(ufunc.nin) if any(t[i] in "ilqpn" for t in ufunc.types)]
            _declare(name).builtin = _InDoublePrecision(partials, integers)
        return partials

    return decorate


def helper(function: Callable[..., Any], partials: Callable[..., Any]) -> Callable[..., Any]:
    """Make an elementwise function on plain arrays one that takes tracked values too."""
    op = core(function)
    op.builtin = _InDoublePrecision(partials)
    return op.bind


def piecewise_constant(*names: str) -> None:
    for name in names:
        _declare(name).builtin = NoDerivative


_output_rules: dict[str, Callable[..., Any]] = {}


def special_function(*args: Any, name: str, index: int) -> Any:
    return getattr(sp, name)(*args)[index]


def _output_partials(y: Any, *args: Any, name: str, index: int) -> Any:
    return _output_rules[name](*args)[index]


_output = helper(special_function, _output_partials)


def several_outputs(name: str) -> Callable[[F], F]:
    """Give a ufunc the rule `partials(*args)`, which has an entry for each output.

    Each output is an operation of its own, so that the pole of a dropped one harms no other.
    """

    def outputs(*args: Any) -> tuple[Any, ...]:
        return tuple(_output(*args, name=name, index=i) for i in range(getattr(sp, name).nout))

    def decorate(partials: F) -> F:
        _output_rules[name] = partials
        _declare(name).composite = outputs
        return partials

    return decorate


def no_closed_form(parameter: str) -> NotImplementedTangent:
    return NotImplementedTangent(f"the derivative in {parameter} has no usable closed form")


def either(test: Any, x: Any, yes: tuple[Formula, float], no: tuple[Formula, float]) -> Any:
    """One of two formulas in `x`. Each comes with a harmless input, for where it is not used."""
    return np.where(test, yes[0](np.where(test, x, yes[1])), no[0](np.where(test, no[1], x)))


def series(x: Any, coefficients: Sequence[float]) -> Any:
    """The polynomial with these coefficients, the constant first."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def is_pole(x: Any) -> Any:
    """Whether `x` is 0, -1, -2 and so on."""
    return x <= 0 if x.dtype.kind == "i" else (x <= 0) & (x == np.floor(x))
