"""Root finders, differentiated by the implicit function theorem."""

from __future__ import annotations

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
    as_given,
    checked,
    evaluate,
    extra,
    solver,
)


def _equation(x: Any, found: Any, call: SolverCall, values: list[Any]) -> Any:
    with call.closure.filled(values) as arguments:
        function = next(iter(arguments.values()))
        args = extra(arguments) if call.name != "newton" else tuple(arguments["args"])
        result = evaluate(function, x, *args)
    if call.name in ("root", "root_scalar"):  # True says that derivatives come with the value
        flags = [arguments.get(name) for name in ("jac", "fprime", "fprime2")]
        if any(not callable(flag) and flag for flag in flags):
            result = result[0]
    return np.ravel(as_array(result))


@grad_from_rule(rule=implicit_rule(_equation))
def _root(found: Any, call: SolverCall, values: list[Any]) -> Any:
    return own_copy(found)


def _check(x: Any, converged: Any, call: SolverCall, values: list[Any]) -> None:
    """Near a multiple root the Jacobian is small but not zero, and a Newton step halves it."""
    if not np.all(converged):
        raise call.unconverged()

    def equation(u: Any) -> Any:
        return _equation(u, None, call, values)

    jacobian = Jacobian(lambda u: [equation(u[0])], [x], f"the function given to {call.name}")
    step = jacobian.solve([equation(x)], False)[0]
    if np.any(step):
        again = jacobian.solve([jvp(equation, (x - step,), (step,))[1]], False)[0]
        if not np.max(np.abs(again - step)) <= 0.25 * np.max(np.abs(step)):
            raise jacobian._singular()


def _solution(x: Any, converged: Any, call: SolverCall, values: list[Any]) -> Any:
    if not call.tracked:
        return x
    x = as_array(x)
    return checked(_root(x, call, values), _check, x, converged, call, values)


def _residual(value: Any, x: Any) -> Any:
    """It stays zero as the root moves, provided that the root has a derivative."""
    return value + 0 * np.sum(x)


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


@solver(optimize.fsolve)
def _fsolve(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    x, converged, rest = call.run(_solve_fsolve, values)
    x = _solution(x, converged, call, values)
    if rest is None:
        return x
    call.refuse(rest[0], values, "fvec")["fvec"] = _residual(rest[0]["fvec"], x)
    return x, *rest


@solver(optimize.root)
def _system(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report = call.refuse(call.run(as_given, values), values, "x", "fun")
    report.x = _solution(report.x, report.success, call, values)
    report.fun = _residual(report.fun, report.x)
    return report
