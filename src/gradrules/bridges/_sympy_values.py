"""Evaluating a SymPy expression by walking its tree, so that no name in it ever becomes code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy

from gradrules.core.values import Function
from gradrules.errors import NoRuleError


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
            "SymPy's special functions need SciPy. Install it with: pip install 'gradrules[scipy]'"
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


def evaluator(expr: Any, variables: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """`expr` as a function of its variables' values. Each distinct part is computed once."""
    slots = {variable: i for i, variable in enumerate(variables)}
    steps: list[tuple[Function, list[int]]] = []

    def visit(node: object) -> int:
        if node not in slots:
            function, parts = _step(node)
            steps.append((function, [visit(part) for part in parts]))
            slots[node] = len(slots)
        return slots[node]

    result = visit(expr)
    # Every branch is computed everywhere, also where it is not defined.
    warnings: Any = "ignore" if expr.has(sympy.Piecewise) else None

    def evaluate(args: Sequence[Any]) -> Any:
        values = list(args)
        with np.errstate(all=warnings):
            for function, operands in steps:
                values.append(function(*[values[i] for i in operands]))
        return values[result]

    return evaluate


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
