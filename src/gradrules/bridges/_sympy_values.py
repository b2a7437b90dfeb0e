"""Evaluating a SymPy expression by walking its tree, so that no name in it ever becomes code."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy

from gradrules.core.values import Function
from gradrules.errors import NoRuleError

_EPSILON = np.finfo(float).eps / 2
_STEPS = (sympy.sign, sympy.Heaviside)
_NAN_AT_POLES = (sympy.gamma, sympy.polygamma, sympy.factorial, sympy.binomial, sympy.beta)


def _folded(function: Function) -> Function:
    return lambda *args: functools.reduce(function, args)


def _of_reciprocal(function: Function) -> Function:
    return lambda x: function(np.divide(1, x))


def _reciprocal_of(function: Function) -> Function:
    return lambda x: 1 / function(x)


_NUMPY: dict[str, Function] = {
    **{n: getattr(np, n) for n in "sin cos tan sinh cosh tanh exp log sign floor".split()},
    **{n: getattr(np, n) for n in "conjugate expm1 log1p log2 log10 exp2 hypot".split()},
    **{f"a{n}": getattr(np, f"arc{n}") for n in "sin cos tan tan2 sinh cosh tanh".split()},
    **{"Add": _folded(np.add), "Mul": _folded(np.multiply), "Pow": np.power, "Mod": np.mod},
    **{"Max": _folded(np.maximum), "Min": _folded(np.minimum), "Abs": np.abs, "ceiling": np.ceil},
    **{"re": np.real, "im": np.imag, "arg": np.angle, "Heaviside": np.heaviside},
    **{"And": _folded(np.logical_and), "Or": _folded(np.logical_or), "Not": np.logical_not},
    **{"StrictLessThan": np.less, "LessThan": np.less_equal, "Equality": np.equal},
    **{"StrictGreaterThan": np.greater, "GreaterThan": np.greater_equal, "ITE": np.where},
    "Unequality": np.not_equal,
    "sinc": lambda x: np.sinc(x / np.pi),
}
for _name, _inverse in {"sec": "cos", "csc": "sin", "cot": "tan"}.items():
    for _h in ("", "h"):
        _NUMPY[_name + _h] = _reciprocal_of(_NUMPY[_inverse + _h])
        _NUMPY[f"a{_name}{_h}"] = _of_reciprocal(_NUMPY[f"a{_inverse}{_h}"])


@functools.cache
def _special() -> dict[str, Function]:
    try:
        from scipy import special as sp
    except ImportError as error:
        raise ImportError(
            "SymPy's special functions need SciPy. Install it with: pip install scipy"
        ) from error

    def lambert(x: Any, k: object = 0) -> Any:
        w = sp.lambertw(x, np.asarray(k, int))
        return w if np.iscomplexobj(x) else np.where(w.imag == 0, w.real, np.nan)

    def part(function: Function, i: int) -> Function:
        return lambda x: function(x)[i]

    same = "erf erfc erfi erfinv erfcinv gamma loggamma beta hankel1 hankel2"
    return {
        **{name: getattr(sp, name) for name in same.split()},
        **{"besselj": sp.jv, "bessely": sp.yv, "besseli": sp.iv, "besselk": sp.kv},
        **{"Ei": sp.expi, "zeta": sp.zeta, "binomial": sp.binom, "LambertW": lambert},
        **{"Si": part(sp.sici, 0), "Ci": part(sp.sici, 1)},
        **{"Shi": part(sp.shichi, 0), "Chi": part(sp.shichi, 1)},
        **{"fresnels": part(sp.fresnel, 0), "fresnelc": part(sp.fresnel, 1)},
        **{"airyai": part(sp.airy, 0), "airyaiprime": part(sp.airy, 1)},
        **{"airybi": part(sp.airy, 2), "airybiprime": part(sp.airy, 3)},
        **{"elliptic_k": sp.ellipk, "elliptic_f": sp.ellipkinc},
        "elliptic_e": lambda *args: (sp.ellipe if len(args) == 1 else sp.ellipeinc)(*args),
        "factorial": lambda x: sp.gamma(x + 1),  # SciPy's own is 0 below zero
        "polygamma": lambda n, x: sp.polygamma(n, x) if np.any(n) else sp.psi(x),
        "lowergamma": lambda a, x: sp.gamma(a) * sp.gammainc(a, x),
        "uppergamma": lambda a, x: sp.gamma(a) * sp.gammaincc(a, x),
    }


def _piecewise(*parts: Any) -> Any:
    return np.select([np.asarray(test, bool) for test in parts[1::2]], parts[::2], np.nan)


class Formula:
    """An expression as a function of its variables' values. Each distinct part is computed once."""

    def __init__(self, expr: Any, variables: Sequence[Any], parent: Any = None) -> None:
        """`parent` is the expression whose derivative it is."""
        slots = {variable: i for i, variable in enumerate(variables)}
        self._steps: list[tuple[Any, Function, list[int]]] = []

        def visit(node: object) -> int:
            if node not in slots:
                function, parts = _step(node)
                self._steps.append((node, function, [visit(part) for part in parts]))
                slots[node] = len(slots)
            return slots[node]

        self._result, self._is_derivative = visit(expr), parent is not None
        self.has_branches = expr.has(sympy.Piecewise)
        self._follows_steps = self._is_derivative and parent.has(*_STEPS)
        divides = any(
            p.base.free_symbols and not p.exp.is_nonnegative for p in expr.atoms(sympy.Pow)
        )
        self._may_cancel = divides and expr.has(sympy.Add)

    def parts(self, args: Sequence[Any]) -> list[Any]:
        values = list(args)
        for _, function, operands in self._steps:
            values.append(function(*[values[i] for i in operands]))
        return values

    def __call__(self, args: Sequence[Any]) -> tuple[Any, Any]:
        """The value, and a mask of the elements that may not be the function's."""
        overflows: list[object] = []
        with np.errstate(all="ignore"):  # every branch is computed, also where it is not defined
            with np.errstate(over="call", call=lambda kind, _: overflows.append(kind)):
                values = self.parts(args)
            value, inaccurate = values[self._result], np.False_
            if overflows:  # which may end in a finite number, as x / sqrt(1 + x**2) does in 0
                inaccurate = self._has_infinite_part(values)
            elif not np.all(finite := np.isfinite(value)):
                inaccurate = ~finite & self._has_infinite_part(values)
            if self._may_cancel:
                error = self._rounding(values)
                inaccurate = inaccurate | (error > 1e-10 * np.abs(value))
            if self._is_derivative:
                inaccurate = inaccurate | self._on_edge(values)
        return value, inaccurate

    def _has_infinite_part(self, values: list[Any]) -> Any:
        """A hole or an overflow has one, as a point outside the domain has not."""
        found = functools.reduce(np.logical_or, map(np.isinf, values))
        for (node, _, _), value in zip(reversed(self._steps), reversed(values), strict=False):
            if isinstance(node, _NAN_AT_POLES) or np.iscomplexobj(value):  # 0j**-1 is NaN too
                found = found | np.isnan(value)
        return found

    def _rounding(self, values: list[Any]) -> Any:
        """An estimate of the result's error, carried through each step."""
        errors: list[Any] = [0.0] * (len(values) - len(self._steps))
        for node, function, operands in self._steps:
            value, pairs = values[len(errors)], [(values[i], errors[i]) for i in operands]
            if isinstance(node, sympy.Piecewise):
                error = function(*[pair[k % 2 == 0] for k, pair in enumerate(pairs)])
            elif not operands or not isinstance(node, sympy.Expr):
                error = 0.0
            elif node.is_Add:
                error = sum(e for _, e in pairs)
            elif node.is_Mul:
                product, error = pairs[0]
                for x, e in pairs[1:]:
                    product, error = product * x, error * np.abs(x) + e * np.abs(product)
            else:
                relative = sum(np.where(x == 0, 0, np.divide(e, np.abs(x))) for x, e in pairs)
                error = relative * (1 if isinstance(node, sympy.log) else np.abs(value))
            errors.append(error + _EPSILON * np.abs(value))
        return errors[self._result]

    def _on_edge(self, values: list[Any]) -> Any:
        """Where SymPy has differentiated a piece that holds at one point only, like `sign(0)`."""
        found, ties = np.False_, 0
        for node, _, operands in self._steps:
            if isinstance(node, _STEPS) and self._follows_steps:
                found = found | (values[operands[0]] == 0)
            elif getattr(node, "is_Relational", False):
                weight = 2 if isinstance(node, (sympy.Eq, sympy.Ne)) else 1
                ties = ties + weight * (values[operands[0]] == values[operands[1]])
        return found | (ties > 1)


def _step(node: Any) -> tuple[Function, Sequence[Any]]:
    if node is sympy.true or node is sympy.false:
        return functools.partial(bool, node), ()
    if getattr(node, "is_number", False):
        number = complex(node.evalf(20))
        return (lambda: number if number.imag else number.real), ()
    if isinstance(node, sympy.Piecewise):
        return _piecewise, [part for pair in node.args for part in pair.args]
    name = type(node).__name__
    # A user's own function may share a name with one of SymPy's.
    if str(type(node).__module__).startswith("sympy."):
        if (function := _NUMPY.get(name) or _special().get(name)) is not None:
            return function, node.args
    raise NoRuleError(
        f"{node} is needed for this value or derivative, but NumPy and SciPy have no {name}. "
        "Rewrite the expression in other functions, or write the rule with @gr.scalar_rule."
    )
