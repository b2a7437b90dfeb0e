"""A formula's value where floats fail it, though the function that it stands for is fine.

SymPy writes the slope of `sinc` as `cos(x)/x - sin(x)/x**2`, which is NaN at 0 and only rounding
near it. Such a point is computed again with as many digits as it needs. If the formula has no value
there, a derivative is taken from its definition, and a function's value is its limit.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import mpmath
import numpy as np
import sympy

from gradrules.core.locks import new_lock
from gradrules.core.values import Function

Number = Any  # one of mpmath's
Point = Sequence[Number]

_BITS = 60  # a limit is taken at the distances 2**-_BITS and its square
_lock = new_lock()  # mpmath has one precision for all threads
_SAME_IN_MPMATH = """sin cos tan sec csc cot sinh cosh tanh sech csch coth asin acos atan atan2
asinh acosh atanh exp log expm1 log1p sinc sign floor re im erf erfc gamma besselj besseli"""
_PRECISE: dict[str, Function] = {
    **{name: getattr(mpmath, name) for name in _SAME_IN_MPMATH.split()},
    **{"Add": lambda *xs: mpmath.fsum(xs), "Mul": lambda *xs: mpmath.fprod(xs)},
    **{"Pow": operator.pow, "Abs": abs, "Max": max, "Min": min, "Not": operator.not_},
    **{"And": lambda *xs: all(xs), "Or": lambda *xs: any(xs)},
    **{"StrictLessThan": operator.lt, "LessThan": operator.le, "Equality": operator.eq},
    **{"StrictGreaterThan": operator.gt, "GreaterThan": operator.ge, "Unequality": operator.ne},
    "ITE": lambda condition, a, b: a if condition else b,
    "Heaviside": lambda x, at_zero: at_zero if x == 0 else mpmath.mpf(x > 0),
}


class _OutsideDomain(ArithmeticError):
    """A real formula has a complex part here."""


class Precise:
    """An expression, which may be the derivative of a `parent` in the variable at `axis`."""

    def __init__(
        self, expr: Any, variables: Sequence[Any], parent: Precise | None = None, axis: int = 0
    ) -> None:
        self._expr, self._variables, self._parent, self._axis = expr, variables, parent, axis
        self._is_real = all(v.is_real for v in variables) and not expr.has(sympy.I)
        powers = [abs(power.exp) for power in expr.atoms(sympy.Pow) if power.exp.is_Rational]
        # How many times over the digits of a small distance may cancel.
        self._depth = int(min(max(powers, default=0), 20)) + 4
        own = {i for i, variable in enumerate(variables) if expr.has(variable)}
        self.used: list[int] = sorted(own if parent is None else own.union(parent.used))

    def mended(self, value: Any, args: Sequence[Any], inaccurate: Any) -> Any:
        """`value`, with its inaccurate elements replaced wherever they can be computed."""
        value, inaccurate, *args = np.broadcast_arrays(value, inaccurate, *args)
        value = np.array(value, np.result_type(value, float))
        columns = [args[i][inaccurate].tolist() for i in self.used]
        rows = zip(value[inaccurate].tolist(), *columns, strict=True)
        at = functools.cache(self._at_floats)  # an array may hold one hole many times
        found = [old if (new := at(tuple(point))) is None else new for old, *point in rows]
        value = value.astype(np.result_type(value, np.array(found)))
        value[inaccurate] = found
        return value

    def _at_floats(self, used: tuple[complex, ...]) -> complex | None:
        given = dict(zip(self.used, used, strict=True))
        with _lock, mpmath.workprec(64):
            point = [mpmath.mpmathify(given.get(i, 1.0)) for i in range(len(self._variables))]
            if not all(map(mpmath.isfinite, point)) or (found := self._value(point, 0)) is None:
                return None
            return complex(found) if mpmath.im(found) else float(mpmath.re(found))

    def _value(self, point: Point, bits: int) -> Number | None:
        """None where there is none. The point may be as near as 2**(-2 * bits) to a hole."""
        try:
            value, is_on_edge = self._formula(point, bits)
        except _OutsideDomain:
            return None
        if value is not None and not (is_on_edge and self._parent):
            return value
        nearer = 3 * bits or _BITS  # so that its error is lost in the caller's differences
        with mpmath.workprec(self._precision(point, nearer)):
            limit = (
                self._limit(point, nearer) if self._parent is None else self._slope(point, nearer)
            )
        return value if limit is None else limit

    def _precision(self, point: Point, bits: int) -> int:
        sizes = [abs(mpmath.mag(x)) for x in point if x]
        return int(self._depth * max(2 * bits, 53, *sizes)) + 100

    def _formula(self, point: Point, bits: int) -> tuple[Number | None, bool]:
        """Its value, and whether a step or a condition in it is just at its edge."""
        known: dict[object, Number] = dict(zip(self._variables, point, strict=True))
        edges = []

        def visit(node: Any) -> Number:
            if node in known:
                return known[node]
            if node is sympy.true or node is sympy.false:
                return bool(node)
            if isinstance(node, sympy.Piecewise):
                for branch, condition in node.args:
                    if visit(condition):
                        return visit(branch)
                raise _OutsideDomain
            args = [] if node.is_Atom else [visit(arg) for arg in node.args]
            if isinstance(node, (sympy.sign, sympy.Heaviside)) or node.is_Relational:
                edges.append(args[0] == (args[1] if node.is_Relational else 0))
            known[node] = value = _applied(node, args)
            if not mpmath.isfinite(value):
                raise ZeroDivisionError
            if isinstance(value, mpmath.mpc) and self._is_real:
                if value.imag:
                    raise _OutsideDomain
                known[node] = value.real
            return known[node]

        try:
            with mpmath.workprec(self._precision(point, bits)):
                return visit(self._expr), any(edges)
        except _OutsideDomain:
            raise
        except (ArithmeticError, ValueError, TypeError, mpmath.libmp.NoConvergence):
            return None, False

    def _limit(self, point: Point, bits: int) -> Number | None:
        """The value that all ways to the point lead to, of those that lie in the domain."""

        def along(direction: list[Number], h: Number) -> Number | None:
            moved = [x + h * d for x, d in zip(point, direction, strict=True)]
            return self._formula(moved, bits)[0]

        limits = []
        for turn in (1, -1):
            for sign in (1, -1):
                direction = [sign * turn**i * mpmath.cbrt(i + 2) ** turn for i in range(len(point))]
                try:
                    limits.append(_converged(functools.partial(along, direction), bits, 0))
                except _OutsideDomain:
                    continue
        return _common(limits)

    def _slope(self, point: Point, bits: int) -> Number | None:
        """The limit of the parent's difference quotients, on each side that is in its domain."""
        parent, axis = self._parent, self._axis
        assert parent is not None

        @functools.cache
        def beside(h: Number) -> Number:
            value = parent._value([x + h if i == axis else x for i, x in enumerate(point)], bits)
            if value is None:
                raise _OutsideDomain
            return value

        def quotient(sign: int, h: Number) -> Number:
            h *= sign
            return (beside(2 * h) - beside(h) if centre is None else beside(h) - centre) / h

        try:
            centre, is_on_edge = parent._formula(point, bits)
        except _OutsideDomain:
            return None
        centre = None if is_on_edge else centre
        step, limits = mpmath.ldexp(1, -2 * bits), []
        for sign in (1, -1):
            try:
                noise = abs(beside(sign * step)) * step
                limits.append(_converged(functools.partial(quotient, sign), bits, noise))
            except _OutsideDomain:
                continue
        if centre is None and len(limits) == 2:  # the two sides may not meet
            limits.append(_converged(lambda h: (beside(h) - beside(-h)) / (2 * h), bits, noise))
        return _common(limits)


def _applied(node: Any, args: list[Number]) -> Number:
    precision = mpmath.mp.prec
    if node.is_Pow or (node.is_Function and not isinstance(node, (sympy.log, sympy.Abs))):
        if mpmath.mag(args[-1]) > 2**14:  # as in exp(exp(1e9)), which would take for ever
            if isinstance(node, sympy.exp) and mpmath.re(args[0]) < 0:
                return mpmath.mpf(0)
            raise OverflowError
    if (function := _PRECISE.get(type(node).__name__)) is not None:
        return function(*args)
    if node.is_Rational:
        return mpmath.mpf(node.p) / node.q
    if args:
        exact = [sympy.Integer(int(x)) if mpmath.isint(x) else sympy.sympify(x) for x in args]
        node = node.func(*exact)
    return node._to_mpmath(precision, allow_ints=False)


def _converged(at: Callable[[Number], Number | None], bits: int, noise: Number) -> Number | None:
    """The limit of `at(h)` for small h. None if it has none, or comes to it too slowly to tell."""
    far, near = at(mpmath.ldexp(1, -bits)), at(mpmath.ldexp(1, -2 * bits))
    if far is None or near is None:
        return None
    if abs(near) <= max(noise, abs(far) / 1000):
        return mpmath.mpf(0)
    return near if abs(near - far) <= abs(near) / 10**6 else None


def _common(limits: list[Number | None]) -> Number | None:
    if not limits or any(limit is None for limit in limits):
        return None
    first: Number = limits[0]
    return first if all(abs(x - first) <= abs(first) / 10**12 for x in limits) else None
