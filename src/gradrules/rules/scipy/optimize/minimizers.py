"""The minimisers of a scalar function: local and global, in one variable and in several."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from gradrules.core import builtin
from gradrules.operators.api import gradient
from gradrules.rules.scipy._solvers import Arguments, SolverCall, evaluate, extra, solver
from gradrules.rules.scipy.optimize.optimum import Optimum
from gradrules.rules.scipy.optimize.problem import (
    Constraint,
    Minimisation,
    constraints_of,
    limits_of_pairs,
    vector,
)
from gradrules.rules.scipy.optimize.reports import put_operators, take_operators

# The other methods warn of these arguments, and ignore them.
_TAKE_CONSTRAINTS = ("slsqp", "trust-constr", "cobyla", "cobyqa")
_TAKE_BOUNDS = (*_TAKE_CONSTRAINTS, "l-bfgs-b", "tnc", "nelder-mead", "powell")
_GUESSES = ("x0", "bracket", "brack", "initial_simplex", "direc", "hess_inv0")


def _objective(arguments: Arguments, args: Any, has_slope: bool = False) -> Callable[[Any], Any]:
    """A gradient that the user supplies is only for the solver."""
    function = next(iter(arguments.values()))
    if has_slope:
        return lambda x: evaluate(function, x, *args)[0]
    return lambda x: evaluate(function, x, *args)


def _local(call: SolverCall, arguments: Arguments) -> Minimisation:
    method = arguments.get("method")
    name = method.lower() if isinstance(method, str) else "slsqp"  # or another that takes all
    return Minimisation(
        _objective(arguments, extra(arguments), arguments.get("jac") is True),
        *limits_of_pairs(arguments.get("bounds") if name in _TAKE_BOUNDS else None),
        constraints_of(arguments.get("constraints") if name in _TAKE_CONSTRAINTS else None),
    )


def _hopping(call: SolverCall, arguments: Arguments) -> Minimisation:
    options = arguments["minimizer_kwargs"] or {}
    return _local(call, {"fun": arguments["func"], "args": (), **options})


def _in_a_box(call: SolverCall, arguments: Arguments) -> Minimisation:
    objective = _objective(arguments, arguments["args"] or (), _gives_slope(arguments))
    constraints = constraints_of(arguments.get("constraints"))
    if arguments.get("vectorized") and arguments["workers"] == 1:
        objective = _on_a_column(objective)
        constraints = [Constraint(_on_a_column(f), *limits) for f, *limits in constraints]
    return Minimisation(objective, *limits_of_pairs(arguments["bounds"]), constraints)


def _gives_slope(arguments: Arguments) -> bool:
    groups = arguments.get("minimizer_kwargs"), arguments.get("options")
    return any(group and group.get("jac") is True for group in groups)


def _on_a_column(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x[:, None])


def _scalar(call: SolverCall, arguments: Arguments) -> Minimisation:
    objective, bounds = _objective(arguments, extra(arguments)), arguments.get("bounds")
    if call.name == "fminbound":
        bounds = arguments["x1"], arguments["x2"]
    return Minimisation(
        lambda x: objective(x[0]), *limits_of_pairs(None if bounds is None else [bounds])
    )


def _free(call: SolverCall, arguments: Arguments) -> Minimisation:
    args = arguments["args"]
    return Minimisation(
        _objective(arguments, args if call.name != "brute" or np.iterable(args) else [args])
    )


def _bounded(call: SolverCall, arguments: Arguments) -> Minimisation:
    has_slope = arguments["fprime"] is None and not arguments["approx_grad"]
    objective = _objective(arguments, arguments["args"], has_slope)
    return Minimisation(objective, *limits_of_pairs(arguments["bounds"]))


def _cobyla(call: SolverCall, arguments: Arguments) -> Minimisation:
    args, functions, given = (arguments[name] for name in ("args", "cons", "consargs"))
    constraints = [
        {"type": "ineq", "fun": function, "args": args if given is None else given}
        for function in ([functions] if callable(functions) else functions)
    ]
    return Minimisation(_objective(arguments, args), constraints=constraints_of(constraints))


def _slsqp(call: SolverCall, arguments: Arguments) -> Minimisation:
    constraints = [
        {"type": kind, "fun": function, "args": arguments["args"]}
        for kind, name in (("eq", "eqcons"), ("ineq", "ieqcons"))
        for function in (*arguments[name], arguments[f"f_{name}"])
        if function is not None
    ]
    objective = _objective(arguments, arguments["args"])
    return Minimisation(
        objective, *limits_of_pairs(arguments["bounds"]), constraints_of(constraints)
    )


def _start(arguments: Arguments) -> Any:
    """The guess, or the width of a bracket."""
    bracket = arguments.get("bracket", arguments.get("brack"))
    return arguments.get("x0") if bracket is None else vector(bracket[-1]) - vector(bracket[0])


_REPORTING = {
    "minimize": _local,
    "minimize_scalar": _scalar,
    "basinhopping": _hopping,
    **dict.fromkeys(("differential_evolution", "dual_annealing", "shgo", "direct"), _in_a_box),
}


def _slope(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    objective = (_REPORTING.get(call.name) or _LISTING[call.name].state)(call, arguments).objective
    return gradient(lambda x: np.sum(objective(x)))(x)


def _solve(call: SolverCall, arguments: Arguments) -> Any:
    # SciPy writes to these, which would count as the callback's doing.
    own = {name: copy.copy(arguments[name]) for name in ("bounds", "options") if name in arguments}
    report = call.as_written(arguments | own)
    return report, take_operators(report) if call.tracked else {}


@solver(*[getattr(optimize, name) for name in _REPORTING], guesses=_GUESSES)
def _with_report(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    if call.tracked and np.any(arguments.get("integrality")):
        raise builtin.unsupported(call.solver, "integrality")
    report, operators = call.run(_solve, values)
    if not call.tracked or report.get("x") is None:
        return report
    slope = "grad" if "grad" in report else "jac"  # trust-constr's `jac` is of the constraints
    has_slope = call.name == "minimize" and np.shape(report.get(slope)) == np.shape(report.x)
    call.refuse(report, values, "x", "fun", *[slope] * has_slope)
    put_operators(report, operators, call, values)
    success = report.get("success", True)
    optimum = Optimum(call, _REPORTING[call.name], values, report.x, success, _start(arguments))
    report.x = optimum.place(report.x)
    if "fun" in report:
        report.fun = optimum.value(report.fun)
    if has_slope:
        report[slope] = optimum.part(report[slope], _slope)
    return report


class _Listing(NamedTuple):
    """A function that returns a tuple with `full_output`, of which the first item is the place."""

    state: Callable[[SolverCall, Arguments], Minimisation]
    succeeded: Callable[[Any], Any] = lambda items: True
    has_value: bool = True  # as the second item


_LISTING = {
    "fmin": _Listing(_free, lambda items: items[4] == 0),
    "fmin_powell": _Listing(_free, lambda items: items[5] == 0),
    "fmin_cg": _Listing(_free, lambda items: items[4] == 0),
    "fmin_bfgs": _Listing(_free, lambda items: items[6] == 0),
    "fmin_ncg": _Listing(_free, lambda items: items[5] == 0),
    "fmin_l_bfgs_b": _Listing(_bounded, lambda items: items[2]["warnflag"] == 0),
    "fmin_tnc": _Listing(_bounded, lambda items: 0 <= items[2] <= 2, has_value=False),
    "fmin_cobyla": _Listing(_cobyla, has_value=False),
    "fmin_slsqp": _Listing(_slsqp, lambda items: items[3] == 0),
    "fminbound": _Listing(_scalar, lambda items: items[2] == 0),
    "golden": _Listing(_scalar),
    "brent": _Listing(_scalar),
    "brute": _Listing(_free),
}


def _solve_listing(call: SolverCall, arguments: Arguments) -> tuple[list[Any], Any]:
    """The items that were asked for, and whether the solve succeeded."""
    found = call.as_written(
        arguments, **{"full_output": True} if "full_output" in arguments else {}
    )
    items = list(found) if isinstance(found, tuple) else [found]
    succeeded = np.bool_(_LISTING[call.name].succeeded(items))
    if not arguments.get("full_output", True):
        items = [items[0], items[-1]] if arguments.get("retall") else items[:1]
    return items, succeeded


@solver(*[getattr(optimize, name) for name in _LISTING], guesses=(*_GUESSES, "ranges"))
def _with_items(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    if call.tracked and not callable(arguments.get("finish", len)):
        raise builtin.unsupported(call.solver, "finish=None, which gives a point of the grid")
    listing, (items, succeeded) = _LISTING[call.name], call.run(_solve_listing, values)
    optimum = Optimum(call, listing.state, values, items[0], succeeded, _start(arguments))
    parts = [optimum.place(items[0])]
    if listing.has_value and arguments.get("full_output", True):
        parts.append(optimum.value(items[1]))
    for i in range(len(parts), len(items)):
        parts.append(call.underivable(items[i], values, f"item {i}"))
    return tuple(parts) if len(parts) > 1 else parts[0]
