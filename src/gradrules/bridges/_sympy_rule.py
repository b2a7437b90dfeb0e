"""An expression as a primitive whose partials are that primitive of its derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy

from gradrules.bridges._common import own_tangent
from gradrules.bridges._sympy_holes import Precise
from gradrules.bridges._sympy_values import Formula
from gradrules.core.operands import as_array, dtype_of, is_inexact, is_number
from gradrules.core.tangents import Thunk, conjugate, unbroadcast
from gradrules.decorators import primitive, scalar_rule
from gradrules.errors import ArgumentError, SignatureError, count, name_of

_BITS = 1100  # enough for the exact product of twenty doubles


def rule_from(expr: Any, *symbols: Any) -> Callable[..., Any]:
    """A rule for `rule=`, of a function that computes `expr` with one argument for each symbol.

    It is elementwise, and its arguments broadcast. A tuple or list of expressions gives one of
    arrays, and a Matrix gives an array with the matrix's axes last.
    """
    if not symbols or not all(isinstance(symbol, sympy.Symbol) for symbol in symbols):
        raise SignatureError("rule_from needs a Symbol for each argument: rule_from(x * y, x, y).")
    if len(set(symbols)) < len(symbols):
        raise SignatureError(f"rule_from was given a symbol twice in {symbols}. Name each once.")
    is_matrix, is_sequence = isinstance(expr, sympy.MatrixBase), isinstance(expr, (tuple, list))
    entries = [_checked(e, symbols) for e in (expr if is_matrix or is_sequence else [expr])]
    known: dict[tuple[bool, ...], list[_Expression]] = {}  # functools.cache cannot be pickled

    def formulas(complex_flags: tuple[bool, ...]) -> list[_Expression]:
        # SymPy differentiates |x| only if it knows that x is real.
        variables = [
            sympy.Dummy(s.name) if is_complex else sympy.Dummy(s.name, real=True)
            for s, is_complex in zip(symbols, complex_flags, strict=True)
        ]
        renamed = dict(zip(symbols, variables, strict=True))
        return [_Expression(entry.xreplace(renamed), variables) for entry in entries]

    def rule(f: Any, /, *args: Any) -> tuple[Any, Any]:
        if len(args) != len(symbols):
            raise ArgumentError(
                f"{name_of(f)} was called with {count(len(args), 'argument')}, but its expression "
                f"has the symbols {symbols}. Give rule_from one for each parameter."
            )
        args = tuple(arg if is_number(arg) else as_array(arg) for arg in args)
        flags = tuple(dtype_of(arg).kind == "c" for arg in args)
        found = known.get(flags) or known.setdefault(flags, formulas(flags))
        values = [_value(formula, *args) for formula in found]

        def tangent(gs: Any, i: int) -> Any:
            pairs = zip(found, gs, strict=True)
            total = sum(g * conjugate(_value(e.partial(i), *args)) for e, g in pairs)
            return unbroadcast(total, args[i])

        def pullback(g: Any) -> tuple[Any, ...]:
            gs = [g[(..., *at)] for at in np.ndindex(*expr.shape)] if is_matrix else g
            each = functools.partial(tangent, gs if is_matrix or is_sequence else [g])
            return own_tangent(f), *[Thunk(functools.partial(each, i)) for i in range(len(args))]

        if is_matrix:
            return np.reshape(np.stack(values, axis=-1), (*values[0].shape, *expr.shape)), pullback
        if is_sequence:
            return (values if isinstance(expr, list) else tuple(values)), pullback
        return values[0], pullback

    return rule


def _checked(entry: Any, symbols: tuple[Any, ...]) -> Any:
    # Never a string: SymPy parses one by running it as Python.
    if not (isinstance(entry, sympy.Expr) or type(entry) in (int, float, complex)):
        raise SignatureError(
            f"rule_from takes a SymPy expression, or a tuple or Matrix of them, not {entry!r}."
        )
    entry = sympy.sympify(entry, strict=True).doit()
    if missing := sorted(map(str, entry.free_symbols - set(symbols))):
        raise SignatureError(
            f"the expression also depends on {', '.join(missing)}. List every symbol after it, "
            "or substitute numbers for them."
        )
    # SymPy rounds a product of Floats to their precision, and terms would then fail to cancel.
    return entry.xreplace({x: sympy.Float(x, precision=_BITS) for x in entry.atoms(sympy.Float)})


class _Expression:
    """An expression, and its derivatives as they come to be needed."""

    def __init__(
        self, expr: Any, variables: list[Any], parent: _Expression | None = None, axis: int = 0
    ) -> None:
        self.expr, self.variables = expr, variables
        self._formula = Formula(expr, variables, parent and parent.expr)
        self._precise: Precise = Precise(expr, variables, parent._precise if parent else None, axis)
        self._partials: dict[int, _Expression] = {}

    def evaluate(self, args: list[Any]) -> Any:
        value, inaccurate = self._formula(args)
        if np.any(inaccurate):
            value = self._precise.mended(value, args, inaccurate)
        if not self._formula.has_branches and not np.all(np.isfinite(value)):
            self._formula.parts(args)  # for NumPy's warning
        return value

    def partial(self, i: int) -> _Expression:
        if i not in self._partials:
            if not self.variables[i].is_real:
                _check_holomorphic(self.expr, self.variables[i])
            slope = self.expr.diff(self.variables[i]).replace(_is_jump, lambda _: sympy.S.Zero)
            # SymPy writes n * x**n / x, which is NaN at zero.
            slope = sympy.powsimp(slope.doit(), combine="exp")
            self._partials[i] = _Expression(slope, self.variables, self, i)
        return self._partials[i]


def _is_jump(node: object) -> bool:
    """The derivative of a step, which is zero wherever it exists."""
    if isinstance(node, sympy.Derivative):
        steps = (sympy.floor, sympy.ceiling)
        return isinstance(node.expr, steps) or _is_real_sign(node.expr)
    return isinstance(node, sympy.DiracDelta)


def _is_real_sign(node: Any) -> bool:
    real = all(symbol.is_real for symbol in node.free_symbols) and not node.has(sympy.I)
    return isinstance(node, sympy.sign) and real


def _check_holomorphic(expr: Any, z: Any) -> None:
    parts = expr.atoms(sympy.Abs, sympy.re, sympy.im, sympy.arg, sympy.conjugate, sympy.sign)
    if any(part.has(z) for part in parts):
        raise ArgumentError(
            f"{expr} has no complex derivative in {z.name}, since it takes that number apart. "
            "Give the real and imaginary parts a symbol each."
        )


@primitive
def _value(formula: _Expression, *args: Any) -> Any:
    dtype = np.result_type(*args, 1.0)
    wide = [np.asarray(arg, np.promote_types(dtype_of(arg), float)) for arg in args]
    value = formula.evaluate(wide)
    shape = np.broadcast_shapes(*[arg.shape for arg in wide])
    dtype = np.result_type(dtype, 1j if np.iscomplexobj(value) else 1.0)
    return np.broadcast_to(value, shape).astype(dtype)[()]


@scalar_rule(of=_value)
def _partials(value: object, formula: _Expression, *args: Any) -> tuple[Any, ...]:
    def slope(i: int) -> Any:
        return _value(formula.partial(i), *args)

    thunks = [Thunk(functools.partial(slope, i)) for i in range(len(args))]
    return None, *[t if is_inexact(arg) else None for t, arg in zip(thunks, args, strict=True)]
