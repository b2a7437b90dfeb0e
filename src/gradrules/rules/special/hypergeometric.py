"""Hypergeometric functions, and the orthogonal polynomials among them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import is_pole, no_closed_form

_PARAMETER = no_closed_form("a degree or parameter")


def _in_last(name: str, slope: Callable[..., Any]) -> None:
    builtin.scalar_rule(getattr(sp, name), in_double=True)(
        lambda y, *args: (*[_PARAMETER] * (len(args) - 1), Thunk(lambda: slope(*args)))
    )


def _unless_constant(factor: Any, x: Any) -> Any:
    """A series that ends at its first term is constant, even where the next function has a pole."""
    return np.where(factor == 0, 0.5, x)


def _hyp1f1(a: Any, b: Any, x: Any) -> Any:
    return a / b * sp.hyp1f1(a + 1, b + 1, _unless_constant(a, x))


def _hyp2f1(a: Any, b: Any, c: Any, x: Any) -> Any:
    return a * b / c * sp.hyp2f1(a + 1, b + 1, c + 1, _unless_constant(a * b, x))


_in_last("hyp0f1", lambda b, x: sp.hyp0f1(b + 1, x) / b)
_in_last("hyp1f1", _hyp1f1)
_in_last("hyp2f1", _hyp2f1)
_in_last("hyperu", lambda a, b, x: -a * sp.hyperu(a + 1, b + 1, _unless_constant(a, x)))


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


def _jacobi(n: Any, a: Any, b: Any, x: Any) -> Any:
    return (n + a + b + 1) / 2 * _lower(sp.eval_jacobi, n, a + 1, b + 1, x)


_in_last("eval_legendre", _legendre)
_in_last("eval_chebyt", _chebyt)
_in_last("eval_chebyu", _chebyu)
_in_last("eval_jacobi", _jacobi)
_in_last("eval_chebyc", lambda n, x: _chebyt(n, x / 2))
_in_last("eval_chebys", lambda n, x: _chebyu(n, x / 2) / 2)
_in_last("eval_sh_legendre", lambda n, x: 2 * _legendre(n, 2 * x - 1))
_in_last("eval_sh_chebyt", lambda n, x: 2 * _chebyt(n, 2 * x - 1))
_in_last("eval_sh_chebyu", lambda n, x: 2 * _chebyu(n, 2 * x - 1))
_in_last("eval_sh_jacobi", lambda n, p, q, x: n * _lower(sp.eval_sh_jacobi, n, p + 2, q + 1, x))
_in_last("eval_gegenbauer", lambda n, a, x: 2 * a * _lower(sp.eval_gegenbauer, n, a + 1, x))
_in_last("eval_laguerre", lambda n, x: -_lower(sp.eval_genlaguerre, n, 1.0, x))
_in_last("eval_genlaguerre", lambda n, a, x: -_lower(sp.eval_genlaguerre, n, a + 1, x))
_in_last("eval_hermite", lambda n, x: 2 * n * _lower(sp.eval_hermite, n, x))
_in_last("eval_hermitenorm", lambda n, x: n * _lower(sp.eval_hermitenorm, n, x))
