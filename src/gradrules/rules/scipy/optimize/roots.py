"""Root finders, differentiated by the implicit function theorem."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from gradrules.core.operands import as_array
from gradrules.core.snapshots import own_copy
from gradrules.decorators import grad_from_rule
from gradrules.operators.api import jvp
from gradrules.ready_made.implicit import implicit_rule
from gradrules.ready_made.jacobian import Jacobian
from gradrules.rules.scipy._solvers import (
    Arguments,
    SolverCall,
    checked,
    evaluate,
    extra,
    solver,
)
from gradrules.rules.scipy.optimize.optimum import Optimum
from gradrules.rules.scipy.optimize.problem import Minimisation, vector

# What is zero at a solution, from the call, its arguments and the unknown.
Residual = Callable[[SolverCall, Arguments, Any], Any]
_GUESSES = ("x0", "x1", "xin", "a", "b", "bracket")


def _function(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    function = next(iter(arguments.values()))
    if call.name in ("newton", "fixed_point"):
        result = evaluate(function, x, *arguments["args"])
        return result if call.name == "newton" else as_array(result) - x
    result = evaluate(function, x, *(extra(arguments) if "args" in arguments else ()))
    if call.name in ("root", "root_scalar"):  # True says that derivatives come with the value
        flags = [arguments.get(name) for name in ("jac", "fprime", "fprime2")]
        if any(not callable(flag) and flag for flag in flags):
            result = result[0]
    return result


class _Equations:
    """A call's residual, as a function of the unknown and of the values that the call reaches."""

    def __init__(self, call: SolverCall, residual: Residual) -> None:
        self.call, self._residual = call, residual

    def at(self, x: Any, values: list[Any]) -> Any:
        with self.call.closure.filled(values) as arguments:
            return np.ravel(as_array(self._residual(self.call, arguments, x)))


def _equation(x: Any, found: Any, equations: _Equations, values: list[Any]) -> Any:
    return equations.at(x, values)


@grad_from_rule(rule=implicit_rule(_equation))
def _root(found: Any, equations: _Equations, values: list[Any]) -> Any:
    return own_copy(found)


def _check(x: Any, converged: Any, equations: _Equations, values: list[Any]) -> None:
    """Near a multiple root the Jacobian is small but not zero, and a Newton step halves it."""
    if not np.all(converged):
        raise equations.call.unconverged()

    def equation(u: Any) -> Any:
        return equations.at(u, values)

    name = f"the function given to {equations.call.name}"
    jacobian = Jacobian(lambda u: [equation(u[0])], [x], name)
    jacobian.check_root(1.0)
    step = jacobian.solve([equation(x)], False)[0]
    if np.any(step):
        again = jacobian.solve([jvp(equation, (x - step,), (step,))[1]], False)[0]
        if not np.max(np.abs(again - step)) <= 0.25 * np.max(np.abs(step)):
            raise jacobian.singular()


def root_of(residual: Residual, x: Any, converged: Any, call: SolverCall, values: list[Any]) -> Any:
    """A solver's `x`, with the derivative that keeps the residual zero."""
    if not call.tracked:
        return x
    x, equations = as_array(x), _Equations(call, residual)
    return checked(_root(x, equations, values), _check, x, converged, equations, values)


_solution = functools.partial(root_of, _function)


def at_root(residual: Any, x: Any) -> Any:
    """It stays zero as the root moves, provided that the root has a derivative."""
    return residual + 0 * np.sum(x)


def _solve_scalar(call: SolverCall, arguments: Arguments) -> Any:
    if call.name == "root_scalar":
        result = call.solver(**arguments)
    else:
        result = call.solver(**{**arguments, "full_output": True})
        if hasattr(result, "zero_der"):  # newton on an array
            return None, tuple(result)
        result = result[1]
    return result, None


@solver(
    *(optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748),
    *(optimize.newton, optimize.root_scalar),
    guesses=_GUESSES,
)
def _scalar(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report, several = call.run(_solve_scalar, values)
    if several is not None:
        x = _solution(several[0], several[1], call, values)
        return _Roots(x, *several[1:]) if arguments["full_output"] else x
    call.refuse(report, values, "root")
    report.root = _solution(report.root, report.converged, call, values)
    if call.name == "root_scalar":
        return report
    return (report.root, report) if arguments["full_output"] else report.root


class _Roots(NamedTuple):
    root: Any
    converged: Any
    zero_der: Any


def _solve_fsolve(call: SolverCall, arguments: Arguments) -> Any:
    x, info, status, message = call.solver(**{**arguments, "full_output": True})
    if arguments["full_output"]:
        return x, status == 1, (info, status, message)
    if status != 1:  # SciPy warns or raises only without full_output
        call.solver(**arguments)
    return x, status == 1, None


@solver(optimize.fsolve, guesses=_GUESSES)
def _fsolve(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    x, converged, rest = call.run(_solve_fsolve, values)
    x = _solution(x, converged, call, values)
    if rest is None:
        return x
    call.refuse(rest[0], values, "fvec")["fvec"] = at_root(rest[0]["fvec"], x)
    return x, *rest


def _squares(call: SolverCall, arguments: Arguments) -> Minimisation:
    return Minimisation(lambda x: np.sum(vector(_function(call, arguments, x)) ** 2))


@solver(optimize.root, guesses=_GUESSES)
def _system(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report = call.refuse(call.run(SolverCall.as_written, values), values, "x", "fun")
    if np.size(report.fun) > np.size(report.x):  # "lm" then minimises the sum of squares
        optimum = Optimum(call, _squares, values, report.x, report.success, arguments["x0"])
        report.x, report.fun = optimum.place(report.x), optimum.part(report.fun, _function)
        return report
    report.x = _solution(report.x, report.success, call, values)
    report.fun = at_root(report.fun, report.x)
    return report


@solver(
    *(optimize.fixed_point, optimize.newton_krylov, optimize.broyden1, optimize.broyden2),
    *(optimize.anderson, optimize.diagbroyden, optimize.linearmixing, optimize.excitingmixing),
    guesses=_GUESSES,
)
def _raising_on_failure(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    return _solution(call.run(SolverCall.as_written, values), True, call, values)
