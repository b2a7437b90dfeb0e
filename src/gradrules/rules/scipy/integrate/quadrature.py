"""`quad`, `quad_vec` and `nquad` by Leibniz' rule, with a term for each jump that moves.

The derivative of an integral is another, one order up, which gives every order.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import integrate

from gradrules.core.levels import concrete, holds_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk
from gradrules.core.values import Function
from gradrules.decorators import grad, primitive
from gradrules.errors import NoRuleError
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.rules.scipy._followed import follow
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy._solvers import Arguments, SolverCall, as_given, evaluate, solver
from gradrules.rules.scipy.integrate.call_log import CallLog
from gradrules.rules.scipy.integrate.integrals import Integral, Quadrature, Sampling
from gradrules.rules.scipy.integrate.problem import (
    NUDGE,
    as_number,
    as_reals,
    direction,
    from_reals,
    on_both_sides,
    trying_points,
)


@primitive
def _nudge(problem: Integral, sampling: Sampling, a: Any, b: Any, theta: Any, fixed: Any) -> Any:
    with trying_points():
        is_tied = Quadrature(problem, sampling, a, b, theta, fixed).is_tied()
    sampling.direction = direction(theta)
    return NUDGE * is_tied * sampling.direction


@primitive
def _integral(
    problem: Integral, order: int, sampling: Sampling, a: Any, b: Any, theta: Any, fixed: Any
) -> Any:
    if not order:
        return sampling.value.copy()
    if not sampling.converged:
        raise problem.call.unconverged()
    return Quadrature(problem, sampling, a, b, theta, fixed).derivative(order)


@grad(of=_integral)
def _leibniz(
    problem: Any, order: int, sampling: Any, a: Any, b: Any, theta: Any, fixed: Any
) -> Any:
    def pullback(g: Any) -> Any:
        def at(limit: Any, sign: int) -> Any:
            if np.isinf(limit):
                return 0.0
            return sign * np.sum(g * problem.integrand(order, limit, theta, fixed))

        def inside() -> Any:
            above = _integral(problem, order + 1, sampling, a, b, theta, fixed)
            return np.tensordot(g, above, order + 1)

        ends = Thunk(lambda: at(a, -1)), Thunk(lambda: at(b, 1))
        return None, None, None, *ends, Thunk(inside), None

    return _integral(problem, order, sampling, a, b, theta, fixed), pullback


def _derived(
    call: SolverCall, arguments: Arguments, values: list[Any], known: Any, sampling: Any
) -> Any:
    problem = Integral(call, values, np.iscomplexobj(concrete(known)))
    theta, fixed = problem.pack(values)
    limits = as_number(arguments["a"]), as_number(arguments["b"])
    nudge = _nudge(problem, sampling, *stop_gradient((*limits, theta)), fixed)
    (reals,) = on_both_sides(
        lambda p: [_integral(problem, 0, sampling, *limits, p, fixed)], theta, nudge
    )
    value, shape = from_reals(reals, problem.is_complex), np.shape(known)
    return value.reshape(shape).astype(as_array(known).dtype) if shape else value[0]


def _solve_quad(call: SolverCall, arguments: Arguments) -> Any:
    log = CallLog()
    func = log.watch(arguments["func"])
    value, error, info, *trouble = call.solver(**{**arguments, "func": func, "full_output": True})
    if arguments["complex_func"]:
        trouble = [part[1] for part in info.values() if len(part) > 1]
    names = "points", "weight", "wvar", "maxp1", "limlst", "epsabs", "epsrel", "limit"
    sampling = Sampling(
        as_reals(value), abs(error), not trouble, log, {k: arguments[k] for k in names}
    )
    if arguments["full_output"]:
        messages = [] if arguments["complex_func"] else trouble  # or else they are in `info`
        return (value, error, info, *messages), sampling
    if trouble:
        warnings.warn(trouble[0], integrate.IntegrationWarning, stacklevel=2)
    return (value, error), sampling


@solver(integrate.quad)
def _quad(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    limits = arguments["a"], arguments["b"]
    if holds_tracked(arguments["wvar"]) or (arguments["weight"] and holds_tracked(limits)):
        raise NoRuleError(
            "quad has no derivative rule for a weight with a tracked wvar or tracked limits. "
            "Integrate a function that includes the weight."
        )
    result, sampling = call.run(_solve_quad, values)
    if not call.tracked:
        return result
    infos = [call.underivable(info, values, "the report") for info in result[2:3]]
    return _derived(call, arguments, values, result[0], sampling), result[1], *infos, *result[3:]


def _solve_vector(call: SolverCall, arguments: Arguments) -> Any:
    log = CallLog()
    here = {"f": log.watch(arguments["f"]), "workers": 1, "full_output": True}
    value, error, info = call.solver(**arguments | here)
    options = {k: arguments[k] for k in ("points", "epsabs", "epsrel")} | {"limit": 500}
    options["epsabs"] = max(options["epsabs"], 1e-11 * np.max(np.abs(value), initial=0))
    sampling = Sampling(as_reals(value), error, info.status in (0, 2), log, options)
    return (value, error, info)[: 2 + bool(arguments["full_output"])], sampling


@solver(integrate.quad_vec)
def _quad_vec(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    result, sampling = call.run(_solve_vector, values)
    if not call.tracked:
        return result
    return _derived(call, arguments, values, result[0], sampling), *result[1:]


def _nested(func: Function, ranges: Sequence[Any], options: Sequence[Any], *args: Any) -> Any:
    """The last range is the outermost, and each may depend on the variables outside it."""
    limits, named = (evaluate(x, *args) if callable(x) else x for x in (ranges[-1], options[-1]))
    if named.get("points") is not None:
        low, high = sorted(stop_gradient(list(limits)))
        named = named | {"points": [x for x in stop_gradient(named["points"]) if low <= x <= high]}
    inner = functools.partial(_nested, func, ranges[:-1], options[:-1]) if ranges[:-1] else func
    return Overdubbed(integrate.quad)(inner, *limits, args, **named)[0]


@solver(integrate.nquad)
def _nquad(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    value, *rest = call.run(as_given, values)
    if not call.tracked:
        return value, *rest
    with call.closure.filled(values) as given:
        ranges, options = list(given["ranges"]), given["opts"] or {}
        options = [options] * len(ranges) if isinstance(options, dict) else options
        nested = _nested(given["func"], ranges, options, *(given["args"] or ()))
    return with_formula(value, nested), *rest


follow(integrate, "trapezoid cumulative_trapezoid simpson")
