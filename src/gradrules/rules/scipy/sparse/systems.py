"""Linear systems whose matrix is known by its products with a solver's operands.

K x = b gives dx = K^-1 (db - dK x). That is another such solve, which gives every order.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.sparse import linalg

from gradrules.errors import NoRuleError
from gradrules.rules.scipy._known import pulled, tracked_among, with_pullback
from gradrules.rules.scipy._solvers import Arguments
from gradrules.rules.scipy.sparse.operands import Operands, Times
from gradrules.traces.kinks import irregular

# An approximate solution, from the operator, the right side and the relative residual to aim at.
Method = Callable[[Any, Any, float], Any]


def krylov(solver: Any, M: Any = None) -> Method:
    def method(K: Any, b: Any, goal: float) -> Any:
        options: dict[str, Any] = {} if solver is linalg.minres else {"atol": 0.0}
        if solver in (linalg.gcrotmk, linalg.lgmres, linalg.gmres):  # these count restarts
            options["maxiter"] = min(len(b) + 10, 1000)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return solver(K, b, rtol=goal, M=M, **options)[0]  # its result is checked

    return method


class LinearSystem:
    """Its `values` are those of the operands, and then its own `extras`."""

    fix = ""  # for when a solve fails
    # A singular matrix may solve for a tangent and yet miss how its null space moves.
    must_be_regular = False

    def __init__(self, operands: Operands) -> None:
        self.operands = operands

    def product(self, times: Times, x: Any, adjoint: bool, *extras: Any) -> Any:
        raise NotImplementedError

    def methods(
        self, arguments: Arguments, times: Times, b: Any, adjoint: bool, *extras: Any
    ) -> Iterator[Method]:
        """What to try, in turn."""
        raise NotImplementedError

    def solve(self, values: Sequence[Any], b: Any, adjoint: bool = False, known: Any = None) -> Any:
        operands, count, moving = self.operands, len(self.operands.values), tracked_among(values)

        def pullback(g: Any, x: Any, b: Any, *values: Any) -> list[Any]:
            def product(values: list[Any]) -> Any:
                return self.product(operands.times(values), x, adjoint, *values[count:])

            in_b = self.solve(values, g, not adjoint)
            return [in_b, *pulled(product, values, moving, -in_b)]

        if known is None:
            known = operands.plainly(self.solve_plainly, values, b, adjoint, *values[count:])
        return with_pullback(known, pullback, b.astype(known.dtype), *values)

    def solve_plainly(
        self, arguments: Arguments, times: Times, b: Any, adjoint: bool, *extras: Any
    ) -> Any:
        if not b.any() or not np.isfinite(b).all():
            return b * b.dtype.type(np.nan if b.any() else 0)
        wide = b.astype(np.result_type(b, np.float64))
        K = linalg.LinearOperator(
            (len(b), len(b)),
            lambda x: self.product(times, np.ravel(x), adjoint, *extras),
            lambda x: self.product(times, np.ravel(x), not adjoint, *extras),
            dtype=wide.dtype,
        )
        eps = float(np.finfo(b.dtype).eps)
        sides = [irregular(b.shape, wide.dtype)] if self.must_be_regular and not adjoint else []
        for side in (*sides, wide):
            methods = self.methods(arguments, times, side, adjoint, *extras)
            x, error = _refined(K, side, methods, goal=eps**0.75, enough=eps**0.4)
            if not error <= eps**0.4:
                raise NoRuleError(
                    f"the derivative of {self.operands.call.name} needs a linear solve, which "
                    f"stopped at a relative residual of {error:.1g}. {self.fix}"
                )
        return x.astype(b.dtype)


def _refined(
    K: Any, b: Any, methods: Iterator[Method], goal: float, enough: float
) -> tuple[Any, float]:
    """A solution and its true relative residual, which a method's own estimate may be far below."""
    scale = np.abs(b).max()
    b = b / scale
    x, residual, error, size = np.zeros_like(b), b, 1.0, np.linalg.norm(b)
    for method in methods:
        before = np.inf
        while 10 * goal < error < before / 2:
            before = error
            better = x + error * method(K, residual / error, goal / error)
            if (new := np.linalg.norm(left := b - K.matvec(better)) / size) < error:
                x, residual, error = better, left, float(new)
        if error <= enough:
            break
    return x * scale, error
