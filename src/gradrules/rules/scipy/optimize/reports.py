"""The inverse Hessian that L-BFGS-B reports. It is an object, whose size differs in each solve."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize
from scipy.sparse.linalg import LinearOperator

from gradrules.core.containers import is_live
from gradrules.core.values import Array, Handle
from gradrules.decorators import primitive
from gradrules.rules.scipy._solvers import SolverCall


class _HeldOperator(Handle):
    def __init__(self, operator: Any) -> None:
        self.operator = operator


@primitive
def _read(held: _HeldOperator, name: str, *args: Array) -> Any:
    member = getattr(held.operator, name)
    return member(*args) if callable(member) else member


class _InverseHessian(optimize.LbfgsInvHessProduct):  # type: ignore[misc]
    """SciPy's operator, whose results raise if they are differentiated."""

    def __init__(self, held: _HeldOperator, size: int, tie: Callable[[Any], Any]) -> None:
        LinearOperator.__init__(self, float, (size, size))
        self._ask = lambda name, *args: tie(_read(held, name, *args))

    def __getattr__(self, name: str) -> Any:
        if name not in ("sk", "yk", "rho", "n_corrs"):
            raise AttributeError(name)
        return self._ask(name)

    def _matvec(self, x: Array) -> Any:
        return self._ask("dot", x)

    _matmat = _matvec

    def todense(self) -> Any:
        return self._ask("todense")


def with_operators_held(report: Any) -> Any:
    """A report that a replay of `prepare` can give again."""
    if isinstance(report.get("hess_inv"), LinearOperator):
        report["hess_inv"] = _HeldOperator(report["hess_inv"])
    if "lowest_optimization_result" in report:
        with_operators_held(report["lowest_optimization_result"])
    return report


def refusing(call: SolverCall, report: Any, values: list[Any], *keep: str) -> None:
    """`call.refuse`, for a report whose operators are held."""

    def tie(part: Any) -> Any:
        return call.underivable(part, list(filter(is_live, values)), "the field `hess_inv`")

    call.refuse(report, values, *keep)
    for each in (report, report.get("lowest_optimization_result", {})):
        if getattr(each.get("hess_inv"), "dtype", None) == np.dtype(object):
            each["hess_inv"] = _InverseHessian(each["hess_inv"], report.x.size, tie)
