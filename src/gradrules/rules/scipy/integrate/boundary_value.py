"""`solve_bvp`, through the collocation equations on its last mesh."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import integrate, interpolate

from gradrules.core.levels import holds_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Plain
from gradrules.decorators import grad_from_rule
from gradrules.errors import ArgumentError, NoRuleError
from gradrules.operators.api import jvp
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.ready_made.implicit import implicit_rule
from gradrules.ready_made.jacobian import Jacobian
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy._solvers import Arguments, SolverCall, checked, evaluate, solver
from gradrules.rules.scipy.integrate.problem import (
    Problem,
    as_reals,
    direction,
    from_reals,
    trying_points,
)
from gradrules.rules.scipy.integrate.switches import Point

_NEWTON_STEPS = 2  # SciPy stops its own once the equations are met about as well as `tol` asks


class BoundaryProblem(Problem):
    """Its unknowns are a list: the states on the mesh, and then `p` if there is one."""

    def __init__(self, call: SolverCall, values: list[Any], unknowns: list[Any]) -> None:
        super().__init__(call, values)
        self._size, self._is_complex = len(unknowns[0]), np.iscomplexobj(unknowns[0])
        self._has_p = len(unknowns) > 1

    def slope(self, t: Any, y: Any, theta: Any, fixed: list[Any]) -> Any:
        y = from_reals(y, self._is_complex)
        unknowns = [y[: self._size, None], y[self._size :]][: 1 + self._has_p]
        with self.arguments(theta, fixed) as given:
            return as_reals(_slopes(given, np.reshape(t, 1), *unknowns))


def _slopes(given: Arguments, x: Any, y: Any, *p: Any) -> Any:
    slopes = as_array(evaluate(given["fun"], x, y, *p))
    if given["S"] is None:
        return slopes
    # At the left end, S @ y / (x - a) tends to S @ y'.
    singular, is_end = as_array(given["S"]), stop_gradient(x == as_array(given["x"])[0])
    at_end = np.linalg.pinv(np.eye(len(y)) - singular) @ slopes
    distance = np.where(is_end, 1, x - as_array(given["x"])[0])
    return np.where(is_end, at_end, slopes + singular @ y / distance)


def _equations(
    unknowns: list[Any], _: Any, problem: Problem, x: Any, theta: Any, fixed: Any
) -> Any:
    """Simpson's rule over each interval, with the state in its middle from the cubic."""
    (y, *p), h = unknowns, np.diff(x)
    with problem.arguments(theta, fixed) as given:
        slopes = _slopes(given, x, y, *p)
        middle = (y[:, 1:] + y[:, :-1]) / 2 - h / 8 * np.diff(slopes)
        mean = (slopes[:, :-1] + 4 * _slopes(given, x[:-1] + h / 2, middle, *p) + slopes[:, 1:]) / 6
        ends = as_array(evaluate(given["bc"], y[:, 0], y[:, -1], *p))
    return np.concatenate([np.ravel(np.diff(y) - h * mean), ends])


@grad_from_rule(rule=implicit_rule(_equations))
def _solution(found: list[Any], problem: Problem, x: Any, theta: Any, fixed: Any) -> Any:
    for _ in range(_NEWTON_STEPS):
        with trying_points():
            jacobian = Jacobian(
                lambda u: [_equations(u, None, problem, x, theta, fixed)],
                found,
                "solve_bvp's equations",
            )
            step = jacobian.solve(jacobian.recording.outputs.values, False)
        found = [a - b for a, b in zip(found, step, strict=True)]
    return found


def _check_solution(
    problem: Problem, x: Plain, slopes: Plain, found: list[Any], theta: Plain, fixed: Any
) -> None:
    """Refuse a jump that moves, which the equations on a mesh cannot show, and a coarse mesh."""
    curve = interpolate.CubicHermiteSpline(x, found[0], slopes, axis=1)

    def along(t: float) -> Point:
        return np.float64(t), as_reals(np.concatenate([curve(t), *found[1:]])), theta, fixed

    with trying_points():
        for ends in problem.switches.crossings(along, list(x), 1e-14 * (x[-1] - x[0])):
            before, after = map(along, ends)
            flip = problem.switches.flip(before, after)
            jump = np.abs(problem.slope(*before) - problem.slope(*after))
            if flip is not None and flip.moves and np.max(jump) > 1e-8 * np.max(np.abs(slopes)):
                raise NoRuleError(
                    f"the function given to solve_bvp jumps at {ends[0]:.6g}, a place that depends "
                    "on tracked values, which has no derivative rule. Smooth the jump, or solve "
                    "for each side as states of their own."
                )
        _check_mesh(problem, x, curve, found[1:], theta, fixed)


def _check_mesh(
    problem: Problem, x: Plain, curve: Any, p: list[Any], theta: Plain, fixed: Any
) -> None:
    """The mesh was refined for the solution, which may be far smoother than its derivative."""

    def change(mesh: Plain) -> Any:
        found = [curve(mesh), *p]
        solve = functools.partial(_solution, found, problem, mesh, fixed=fixed)
        return jvp(solve, (theta,), (direction(theta),))[1][0]

    coarse = change(x)
    fine = change(np.sort(np.concatenate([x, x[:-1] + 0.45 * np.diff(x)])))
    sizes = np.max(np.abs(fine), axis=1, keepdims=True)
    allowed = 0.02 * sizes + 1e-6 * (np.max(sizes) + np.max(np.abs(curve(x))))
    if np.any(np.abs(coarse - fine[:, ::2]) > allowed):
        raise ArgumentError(
            f"the last mesh of solve_bvp, with {len(x)} nodes, is too coarse for the derivative, "
            "which changes by more than 2% on a finer one. Start it with more nodes, or lower tol."
        )


def _unconverged(call: SolverCall) -> None:
    raise call.unconverged()


def _solve(call: SolverCall, arguments: Arguments) -> Any:
    # With `S`, SciPy writes to the guess, which would count as the callback's doing.
    result = call.solver(**arguments | {"y": np.array(arguments["y"])})
    result.sol = None
    return result


@solver(integrate.solve_bvp)
def _bvp(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    result = call.run(_solve, values)
    if call.tracked:
        call.refuse(result, values, "x", "y", "yp", "p")
        _give_derivatives(result, call, arguments, values)
    result.sol = Overdubbed(interpolate.CubicHermiteSpline)(result.x, result.y, result.yp, axis=1)
    return result


def _give_derivatives(
    result: Any, call: SolverCall, arguments: Arguments, values: list[Any]
) -> None:
    known = [result.y] + ([] if result.p is None else [result.p])
    problem = BoundaryProblem(call, values, known)
    theta, fixed = problem.pack(values)
    if not result.success:
        failing = checked(0 * np.sum(theta), _unconverged, call)
        result.update({name: result[name] + failing for name in ("y", "yp", "p")[: 1 + len(known)]})
        return
    x = result.x
    if holds_tracked(arguments["x"]):  # the nodes that were added keep their places between these
        first = as_reals(arguments["x"])
        x = with_formula(x, np.interp(x, stop_gradient(first), first))
    where = problem, result.x, result.yp, known, theta, fixed
    unknowns = _solution(known, problem, x, theta, fixed)
    y, *p = (checked(u, _check_solution, *where) for u in unknowns)
    with problem.arguments(theta, fixed) as given:
        result.yp = with_formula(result.yp, _slopes(given, x, y, *p))
    result.x, result.y = x, with_formula(result.y, y)
    result.p = with_formula(result.p, p[0]) if p else None
