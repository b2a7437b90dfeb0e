"""Hypergeometric functions, and the orthogonal polynomials among them."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.core.values import Function
from gradrules.rules.special import hypergeometric_series as series
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import if_real, is_pole, no_closed_form
from gradrules.rules.special.jets import slopes

_PARAMETER = no_closed_form("a degree or parameter")


def _declare(name: str, slope: Function, formula: Function | None = None) -> None:
    """`slope` is in the variable. With a `formula`, all parameters but a degree have one too."""

    @builtin.scalar_rule(getattr(sp, name), in_double=True)
    def partials(y: Any, *args: Any) -> Any:
        found = [_PARAMETER] * (len(args) - 1)
        if formula is not None:
            found = [if_real(partial, *args) for partial in slopes(formula, *args)[:-1]]
        if name.startswith("eval_"):
            found[0] = _PARAMETER
        return *found, Thunk(lambda: slope(*args))


def _times(factor: Any, f: Function, *args: Any) -> Any:
    """A series that ends at its first term is constant, even where the next function has a pole."""
    value = f(*args)
    return factor * np.where((factor == 0) & ~np.isfinite(value), 0, value)


def _hyp1f1(a: Any, b: Any, x: Any) -> Any:
    return _times(a / b, sp.hyp1f1, a + 1, b + 1, x)


def _hyp2f1(a: Any, b: Any, c: Any, x: Any) -> Any:
    return _times(a * b / c, sp.hyp2f1, a + 1, b + 1, c + 1, x)


def _hyperu(a: Any, b: Any, x: Any) -> Any:
    return _times(-a, sp.hyperu, a + 1, b + 1, x)


_declare("hyp0f1", lambda b, x: sp.hyp0f1(b + 1, x) / b, series.hyp0f1)
_declare("hyp1f1", _hyp1f1, series.hyp1f1)
_declare("hyp2f1", _hyp2f1, series.hyp2f1)
_declare("hyperu", _hyperu, series.hyperu)


def _lower(f: Any, n: Any, *args: Any) -> Any:
    """The polynomial of one degree less, which below degree 0 is 0."""
    constant = is_pole(n)
    return np.where(constant, 0, f(np.where(constant, 1, n) - 1, *args))


# These three families continue to negative degrees by symmetry.
def _legendre(n: Any, x: Any) -> Any:
    return _lower(sp.eval_gegenbauer, np.maximum(n, -n - 1), 1.5, x)


def _chebyt(n: Any, x: Any) -> Any:
    return np.abs(n) * _lower(sp.eval_chebyu, np.abs(n), x)


def _chebyu(n: Any, x: Any) -> Any:
    return 2 * np.sign(n + 1) * _lower(sp.eval_gegenbauer, np.maximum(n, -n - 2), 2.0, x)


def _gegenbauer(n: Any, a: Any, x: Any) -> Any:
    return 2 * a * _lower(sp.eval_gegenbauer, n, a + 1, x)


def _genlaguerre(n: Any, a: Any, x: Any) -> Any:
    return -_lower(sp.eval_genlaguerre, n, a + 1, x)


def _jacobi(n: Any, a: Any, b: Any, x: Any) -> Any:
    return (n + a + b + 1) / 2 * _lower(sp.eval_jacobi, n, a + 1, b + 1, x)


_declare("eval_legendre", _legendre)
_declare("eval_chebyt", _chebyt)
_declare("eval_chebyu", _chebyu)
_declare("eval_jacobi", _jacobi, series.jacobi)
_declare("eval_chebyc", lambda n, x: _chebyt(n, x / 2))
_declare("eval_chebys", lambda n, x: _chebyu(n, x / 2) / 2)
_declare("eval_sh_legendre", lambda n, x: 2 * _legendre(n, 2 * x - 1))
_declare("eval_sh_chebyt", lambda n, x: 2 * _chebyt(n, 2 * x - 1))
_declare("eval_sh_chebyu", lambda n, x: 2 * _chebyu(n, 2 * x - 1))
_declare("eval_sh_jacobi", lambda n, p, q, x: n * _lower(sp.eval_sh_jacobi, n, p + 2, q + 1, x))
_declare("eval_gegenbauer", _gegenbauer, series.gegenbauer)
_declare("eval_laguerre", lambda n, x: -_lower(sp.eval_genlaguerre, n, 1.0, x))
_declare("eval_genlaguerre", _genlaguerre, series.genlaguerre)
_declare("eval_hermite", lambda n, x: 2 * n * _lower(sp.eval_hermite, n, x))
_declare("eval_hermitenorm", lambda n, x: n * _lower(sp.eval_hermitenorm, n, x))


def _lpmv(m: Any, v: Any, x: Any) -> Any:
    inside = np.where(m == 0, 0, x)  # the recurrence has holes at the ends
    raised = (v - m + 1) * sp.lpmv(m, v + 1, inside) - (v + 1) * inside * sp.lpmv(m, v, inside)
    return np.where(m == 0, _legendre(v, x), raised / ((inside - 1) * (inside + 1)))


_declare("lpmv", _lpmv)
