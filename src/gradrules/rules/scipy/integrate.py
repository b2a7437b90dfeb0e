"""Quadrature by Leibniz' rule, and initial value problems by their sensitivity equations."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import numpy as np
from scipy import integrate

from gradrules.core import builtin
from gradrules.core.levels import holds_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.decorators import primitive
from gradrules.errors import NoRuleError
from gradrules.rules.scipy._sensitivity import Flow, Integral, integral, real, trajectory
from gradrules.rules.scipy._solvers import Arguments, SolverCall, solver


def _solve_quad(call: SolverCall, arguments: Arguments) -> Any:
    if arguments["complex_func"]:
        return call.solver(**arguments), True
    value, error, info, *trouble = call.solver(**{**arguments, "full_output": True})
    if arguments["full_output"]:
        return (value, error, info, *trouble), not trouble
    if trouble:
        warnings.warn(trouble[0], integrate.IntegrationWarning, stacklevel=2)
    return (value, error), not trouble


@solver(integrate.quad)
def _quad(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    a, b = arguments["a"], arguments["b"]
    for what, refused in {
        "complex_func=True": call.tracked and arguments["complex_func"],
        "a tracked wvar": holds_tracked(arguments["wvar"]),
        "tracked limits with a weight": arguments["weight"] and holds_tracked((a, b)),
    }.items():
        if refused:
            raise NoRuleError(
                f"quad has no derivative rule for {what}. Integrate a real function that includes "
                "any weight."
            )
    result, converged = call.run(_solve_quad, values)
    if not call.tracked:
        return result
    problem = Integral(call, values)
    limits = real(a, call).reshape(()), real(b, call).reshape(())
    value = integral(problem, 0, (as_array(result[0]), converged), *limits, *problem.pack(values))
    return value, *result[1:]


def _states(call: SolverCall, values: list[Any], known: Any, times: Any, converged: Any) -> Any:
    problem = Flow(call, values)
    return trajectory(problem, 0, (real(known, call), converged), times, *problem.pack(values))


@dataclasses.dataclass
class _Dense:
    """`sol.sol`. It solves again at each call, since a program cannot keep SciPy's object."""

    call: SolverCall
    values: list[Any]
    start: Any
    converged: Any

    def __call__(self, t: Any) -> Any:
        t = real(t, self.call)
        rows = _interpolate(self.call, *stop_gradient((self.values, np.ravel(t))))
        if self.call.tracked:
            rows = _states(self.call, self.values, rows, np.ravel(t) - self.start, self.converged)
        elif holds_tracked(t):
            raise NoRuleError(
                "the dense output of solve_ivp has no derivative rule in the time alone. Pass the "
                "time in t_eval."
            )
        return rows.T if t.shape else rows[0]


@primitive
def _interpolate(call: SolverCall, values: list[Any], times: Any) -> Any:
    with call.closure.filled(values) as arguments:
        return call.solver(**arguments).sol(times).T


def _solve_ivp(call: SolverCall, arguments: Arguments) -> Any:
    result = call.solver(**arguments)
    result.sol = None
    return result


@solver(integrate.solve_ivp)
def _ivp(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report = call.run(_solve_ivp, values)
    is_cut = report.status == 1 and arguments["t_eval"] is None
    call.refuse(report, values, *(() if is_cut else ("t", "y")))
    start, end = (real(t, call) for t in arguments["t_span"])
    if arguments["dense_output"]:
        report.sol = _Dense(call, values, start, report.success)
    if not call.tracked or is_cut or not len(report.t):
        return report
    if holds_tracked(arguments["t_eval"]):
        report.t = real(arguments["t_eval"], call)[: len(report.t)]
    elif arguments["t_eval"] is None and holds_tracked((start, end)):
        # The solver's steps keep their places within the span.
        moved = [t - stop_gradient(t) for t in (start, end)]
        share = stop_gradient((report.t - start) / (end - start))
        report.t = report.t + (1 - share) * moved[0] + share * moved[1]
    report.y = _states(call, values, report.y.T, report.t - start, report.success).T
    return report


def _solve_odeint(call: SolverCall, arguments: Arguments) -> Any:
    y, info = call.solver(**{**arguments, "full_output": True})
    converged = "successful" in info["message"] or "Nothing was done" in info["message"]
    return y, converged, info if arguments["full_output"] else None


@solver(integrate.odeint)
def _odeint(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    y, converged, info = call.run(_solve_odeint, values)
    if call.tracked:
        t = real(arguments["t"], call)
        y = _states(call, values, y, t - t[0], converged)
    return y if info is None else (y, info)


@builtin.composite(integrate.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, h = _samples(y, x, dx, axis)
    return np.sum(h * (y[..., 1:] + y[..., :-1]) / 2, axis=-1)


@builtin.composite(integrate.cumulative_trapezoid)
def _cumulative_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Any:
    if initial is not None and initial != 0:
        raise ValueError("`initial` must be `None` or `0`.")
    y, h = _samples(y, x, dx, axis)
    sums = np.cumsum(h * (y[..., 1:] + y[..., :-1]) / 2, axis=-1)
    if initial is not None:
        sums = np.concatenate([np.zeros((*sums.shape[:-1], 1), sums.dtype), sums], axis=-1)
    return np.moveaxis(sums, -1, axis)


@builtin.composite(integrate.simpson)
def _simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    samples, h = _samples(y, x, dx, axis)
    n = samples.shape[-1]
    if n < 3:
        return _trapezoid(y, x, dx, axis)
    if x is None:
        h = h * np.ones(n - 1, np.result_type(samples.real.dtype, 1.0))
    end = n - 1 - (n - 1) % 2  # of the whole pairs of intervals
    a, b = h[..., 0:end:2], h[..., 1:end:2]
    left, middle, right = (samples[..., i : end + i : 2] for i in range(3))
    inner = (2 - _ratio(b, a)) * left + _ratio((a + b) ** 2, a * b) * middle
    total = np.sum((a + b) / 6 * (inner + (2 - _ratio(a, b)) * right), axis=-1)
    if n % 2:
        return total
    a, b = h[..., -2], h[..., -1]  # the last interval, under the parabola through three points
    weights = (
        -_ratio(b**3, a * (a + b)),
        _ratio(b * (b + 3 * a), a),
        _ratio(b * (2 * b + 3 * a), a + b),
    )
    return total + sum(w * samples[..., i - 3] for i, w in enumerate(weights)) / 6


def _ratio(a: Any, b: Any) -> Any:
    """Zero at a repeated point, as in SciPy."""
    return np.where(b == 0, 0, a / np.where(b == 0, 1, b))


def _samples(y: Any, x: Any, dx: Any, axis: int) -> tuple[Any, Any]:
    """The samples and their spacing, along the last axis."""
    y = as_array(y)
    if x is not None:
        x = as_array(x)
        dx = np.diff(x if x.ndim == 1 else np.moveaxis(np.broadcast_to(x, y.shape), axis, -1))
    elif np.ndim(dx):
        dx = as_array(dx)
        dx = np.moveaxis(dx.reshape((1,) * (y.ndim - dx.ndim) + dx.shape), axis, -1)
    return np.moveaxis(y, axis, -1), dx
