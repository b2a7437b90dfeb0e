"""Problems that are given by matrices: bounded least squares, linear programs and isotonic fits."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import optimize

from gradrules.core import builtin
from gradrules.core.levels import is_tracked
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Plain
from gradrules.errors import NoRuleError
from gradrules.operators.api import jvp
from gradrules.rules.numpy.kinks import root
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy._solvers import Arguments, SolverCall, checked, solver
from gradrules.rules.scipy.optimize.optimum import Optimum
from gradrules.rules.scipy.optimize.polishing import SETTLED, TIED, disturbance
from gradrules.rules.scipy.optimize.problem import (
    Constraint,
    Minimisation,
    limits_of_pairs,
    limits_of_sides,
    times,
    vector,
)


def _residuals(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    return vector(times(arguments["A"], x)) - vector(arguments["b"])


def _squares(call: SolverCall, arguments: Arguments) -> Minimisation:
    limits = limits_of_sides(arguments.get("bounds", (0.0, np.inf)))
    return Minimisation(lambda x: np.sum(_residuals(call, arguments, x) ** 2) / 2, *limits)


def _exact(call: SolverCall, state: Any, values: list[Any], x: Any, succeeded: Any) -> Optimum:
    """These solvers have no absolute tolerance, so the solution's own size says what is small."""
    return Optimum(call, state, values, x, succeeded, np.max(np.abs(x), initial=0) / 2)


@solver(optimize.nnls)
def _nnls(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    x, norm = call.run(SolverCall.as_written, values)
    if not call.tracked:
        return x, norm
    optimum = _exact(call, _squares, values, x, True)
    squares = 2 * optimum.value(norm**2 / 2)
    # A norm that is zero but for rounding is on its kink.
    is_zero = norm <= 1e-13 * np.linalg.norm(stop_gradient(vector(arguments["b"])))
    return optimum.place(x), root.bind(squares - is_zero * stop_gradient(squares), 2)


@solver(optimize.lsq_linear)
def _lsq_linear(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report = call.run(SolverCall.as_written, values)
    call.refuse(report, values, "x", "cost", "fun", "active_mask")
    optimum = _exact(call, _squares, values, report.x, report.success)
    report.x, report.cost = optimum.place(report.x), optimum.value(report.cost)
    report.fun = optimum.part(report.fun, _residuals)
    return report


def _rows(arguments: Arguments, kind: str) -> list[Constraint]:
    matrix, limit = arguments[f"A_{kind}"], arguments[f"b_{kind}"]
    if matrix is None or not vector(limit).size:
        return []
    return [Constraint(lambda x: times(matrix, x), limit if kind == "eq" else -np.inf, limit)]


def _program(call: SolverCall, arguments: Arguments) -> Minimisation:
    bounds = arguments["bounds"]
    if bounds is None or not len(bounds):
        bounds = 0.0, None
    if not np.iterable(bounds[0]):  # the same for every variable
        bounds = [bounds]
    constraints = _rows(arguments, "ub") + _rows(arguments, "eq")
    return Minimisation(lambda x: vector(arguments["c"]) @ x, *limits_of_pairs(bounds), constraints)


def _slack(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    return vector(arguments["b_ub"]) - times(arguments["A_ub"], x)


@solver(optimize.linprog, guesses=("x0",))
def _linprog(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    if call.tracked and np.any(arguments["integrality"]):
        raise builtin.unsupported(call.solver, "integrality")
    report = call.refuse(call.run(SolverCall.as_written, values), values, "x", "fun", "slack")
    if report.x is not None:
        optimum = _exact(call, _program, values, report.x, report.success)
        report.x, report.fun = optimum.place(report.x), optimum.value(report.fun)
        if report.slack.size:
            report.slack = optimum.part(report.slack, _slack)
    return report


def _pooled(y: Any, weights: Any, blocks: Any) -> Any:
    """Each element's block's weighted mean."""
    totals = np.add.reduceat(weights * y, blocks[:-1]) / np.add.reduceat(weights, blocks[:-1])
    return totals[np.searchsorted(blocks, np.arange(y.size), "right") - 1]


def _check_blocks(y: Plain, weights: Plain, blocks: Plain, moves: list[bool]) -> None:
    """A block may split where its first part has its mean, or join an equal neighbour."""
    is_border = np.isin(np.arange(1, y.size), blocks)

    def margins(y: Any, weights: Any) -> Any:
        means = _pooled(y, weights, blocks)
        return np.where(
            is_border, np.diff(means), np.cumsum(weights * (y - means))[:-1] / weights[1:]
        )

    margin, change = jvp(margins, (y, weights), disturbance([y, weights], moves))
    size = np.max(np.abs(y), initial=0)
    if np.any((np.abs(margin) <= 1e-3 * TIED * size) & (np.abs(change) > SETTLED * size)):
        raise NoRuleError(
            "isotonic_regression met a tie, where the least change splits or joins blocks, so its "
            "result has no derivative. Merge equal data into one weighted point, or move them."
        )


@solver(optimize.isotonic_regression)
def _isotonic(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report = call.run(SolverCall.as_written, values)
    if not call.tracked:
        return report
    y, weights = vector(arguments["y"]), arguments["weights"]
    weights = np.ones(y.size) if weights is None else vector(weights)
    moves = [is_tracked(y), is_tracked(weights)]
    exact = _pooled(y, weights, report.blocks), np.add.reduceat(weights, report.blocks[:-1])
    for name, part in zip(("x", "weights"), exact, strict=True):
        part = checked(part, _check_blocks, y, weights, report.blocks, moves)
        report[name] = with_formula(report[name], part)
    return report
