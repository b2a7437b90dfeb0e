"""Non-linear least squares. The derivative uses the whole Hessian, not Gauss and Newton's part."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from gradrules.core.copying import is_linear_operator
from gradrules.core.operands import as_array
from gradrules.core.values import Plain
from gradrules.errors import NoRuleError
from gradrules.operators.api import gradient, jacobian
from gradrules.rules.scipy._solvers import Arguments, SolverCall, checked, evaluate, extra, solver
from gradrules.rules.scipy.optimize.optimum import Optimum
from gradrules.rules.scipy.optimize.problem import Minimisation, limits_of_sides, vector
from gradrules.rules.scipy.optimize.reports import refused_jacobian

_SOLVED = (1, 2, 3, 4)  # MINPACK's codes
# Of a squared residual, in forms that keep small ones.
_LOSSES: dict[str, Callable[[Any], Any]] = {
    "soft_l1": lambda z: 2 * z / (np.sqrt(1 + z) + 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(np.where(z <= 1, 1, z)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


def _residuals(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    if call.name == "curve_fit":
        return _misfit(arguments, x)
    if call.name == "leastsq":
        return vector(evaluate(arguments["func"], x, *extra(arguments)))
    keywords = arguments["kwargs"] or {}
    return vector(evaluate(arguments["fun"], x, *arguments["args"], **keywords))


def _misfit(arguments: Arguments, x: Any) -> Any:
    """A curve's distances from the data, in units of their errors."""
    xdata, ydata, sigma = arguments["xdata"], _floats(arguments["ydata"]), arguments["sigma"]
    xdata = _floats(xdata) if isinstance(xdata, (list, tuple, np.ndarray)) else xdata
    sigma = _floats(1.0 if sigma is None else sigma)
    if arguments["nan_policy"] == "omit":
        gaps = np.isnan(as_array(xdata))
        known = ~(np.any(gaps, tuple(range(gaps.ndim - 1))) | np.isnan(ydata))
        xdata, ydata = as_array(xdata)[..., known], ydata[known]
        if sigma.shape[:1] == known.shape:
            sigma = sigma[known][:, known] if sigma.ndim == 2 else sigma[known]
    distances = as_array(evaluate(arguments["f"], xdata, *x)) - ydata
    if sigma.ndim == 2 and sigma.size > 1:
        lower = np.tril(sigma)  # SciPy reads only this
        return np.linalg.solve(np.linalg.cholesky(lower + np.tril(sigma, -1).T), distances)
    return vector(distances / sigma)


def _floats(data: Any) -> Any:
    return as_array(data).astype(float)


def _cost_of(arguments: Arguments, residuals: Any) -> Any:
    loss, scale = arguments.get("loss", "linear"), arguments.get("f_scale", 1.0)
    if loss == "linear":
        return np.sum(residuals**2) / 2
    z = (residuals / scale) ** 2
    return scale**2 * np.sum(evaluate(loss, z)[0] if callable(loss) else _LOSSES[loss](z)) / 2


def _problem(call: SolverCall, arguments: Arguments) -> Minimisation:
    limits = limits_of_sides(arguments.get("bounds", (-np.inf, np.inf)))
    return Minimisation(lambda x: _cost_of(arguments, _residuals(call, arguments, x)), *limits)


def _slope(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    return gradient(_problem(call, arguments).objective)(x)


def _jacobian(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    """Each row is weighted by the root of the loss's curvature, as SciPy reports it."""
    rows = jacobian(lambda x: _residuals(call, arguments, x))(x)
    if arguments.get("loss", "linear") == "linear":
        return rows
    slopes = gradient(lambda residuals: _cost_of(arguments, residuals))
    curvatures = gradient(lambda r: np.sum(slopes(r)))(_residuals(call, arguments, x))
    # Huber's is zero in the tails but for rounding, whose root would have a steep slope.
    is_curved = curvatures > 1e-14
    return rows * np.where(is_curved, np.sqrt(np.where(is_curved, curvatures, 1)), 0)[:, None]


def _check_rank(name: str, rows: Plain) -> None:
    if np.linalg.matrix_rank(rows) < rows.shape[1]:
        raise NoRuleError(
            f"the Jacobian of the residuals of {name} is singular, so the covariance has no "
            "derivative. Remove the redundant parameters, or scale them."
        )


def _covariance(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    rows = _jacobian(call, arguments, x)
    covariance = np.linalg.inv(checked(rows.T @ rows, _check_rank, call.name, rows))
    if arguments.get("absolute_sigma", True):
        return covariance
    if len(rows) <= x.size:
        return np.full(covariance.shape, np.inf)
    return covariance * 2 * _problem(call, arguments).objective(x) / (len(rows) - x.size)


@solver(optimize.least_squares, guesses=("x0", "x_scale"))
def _least_squares(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report = call.run(SolverCall.as_written, values)
    formulas = {"fun": _residuals, "grad": _slope}
    if isinstance(report.jac, np.ndarray):
        formulas["jac"] = _jacobian
    call.refuse(report, values, "x", "cost", *formulas)
    if call.tracked and is_linear_operator(report.jac):
        report.jac = refused_jacobian(report.jac, call, values)
    optimum = Optimum(call, _problem, values, report.x, report.success, arguments["x0"])
    report.x, report.cost = optimum.place(report.x), optimum.value(report.cost)
    for name, formula in formulas.items():
        report[name] = optimum.part(report[name], formula)
    return report


def _with_residuals(call: SolverCall, optimum: Optimum, details: Any, values: list[Any]) -> Any:
    call.refuse(details, values, "fvec")["fvec"] = optimum.part(details["fvec"], _residuals)
    return details


@solver(optimize.leastsq, guesses=("x0", "diag"))
def _leastsq(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    x, *rest, status = call.run(SolverCall.as_written, values)
    optimum = Optimum(call, _problem, values, x, np.isin(status, _SOLVED), arguments["x0"])
    if rest:
        covariance, details, message = rest
        covariance = None if covariance is None else optimum.part(covariance, _covariance)
        rest = [covariance, _with_residuals(call, optimum, details, values), message]
    return optimum.place(x), *rest, status


@solver(optimize.curve_fit, guesses=("p0", "x_scale", "diag"))
def _curve_fit(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    x, covariance, *rest = call.run(SolverCall.as_written, values)
    optimum = Optimum(call, _problem, values, x, start=arguments["p0"])
    if rest:
        _with_residuals(call, optimum, rest[0], values)
    return optimum.place(x), optimum.part(covariance, _covariance), *rest
