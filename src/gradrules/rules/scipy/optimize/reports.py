"""The operators in reports. They hide their numbers, so their products are refused instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from scipy import optimize
from scipy.sparse.linalg import LinearOperator

from gradrules.core.containers import is_live
from gradrules.core.values import Array, Handle
from gradrules.decorators import primitive
from gradrules.rules.scipy._solvers import SolverCall


class _HeldOperator(Handle):
    """L-BFGS-B's inverse Hessian, whose size differs in each solve."""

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
        self._held, self._tie = held, tie

    def _ask(self, name: str, *args: Array) -> Any:
        return self._tie(_read(self._held, name, *args))

    def __getattr__(self, name: str) -> Any:
        if name not in ("sk", "yk", "rho", "n_corrs"):
            raise AttributeError(name)
        return self._ask(name)

    def _matvec(self, x: Array) -> Any:
        return self._ask("dot", x)

    _matmat = _matvec

    def todense(self) -> Any:
        return self._ask("todense")


def _nested(report: Any) -> list[Any]:
    return [report, report.get("lowest_optimization_result", {})]


def take_operators(report: Any) -> dict[int, _HeldOperator]:
    """Leave a report that a replay of `prepare` can give again."""
    taken = {}
    for i, each in enumerate(_nested(report)):
        if isinstance(each.get("hess_inv"), LinearOperator):
            taken[i], each["hess_inv"] = _HeldOperator(each["hess_inv"]), None
    return taken


def _tie(call: SolverCall, values: list[Any], field: str) -> Callable[[Any], Any]:
    """A report may outlive the derivative, and its numbers are then plain."""
    return lambda part: call.underivable(
        part, list(filter(is_live, values)), f"the field `{field}`"
    )


def put_operators(report: Any, taken: dict[int, Any], call: SolverCall, values: list[Any]) -> None:
    tie = _tie(call, values, "hess_inv")
    for i, held in taken.items():
        _nested(report)[i]["hess_inv"] = _InverseHessian(held, report.x.size, tie)


def refused_jacobian(operator: Any, call: SolverCall, values: list[Any]) -> Any:
    tie = _tie(call, values, "jac")
    products = (lambda v: tie(operator @ v)), (lambda v: tie(operator.H @ v))
    return LinearOperator(operator.shape, *products, dtype=operator.dtype)
