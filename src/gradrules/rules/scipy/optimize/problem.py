"""The one form in which every minimiser's task is stated, and its Lagrangian.

A *level* is an element of `x` or of a constraint's function, in that order. Each has a lower and
an upper limit. Its *side* is -1 or 1 if it is held at that limit, and 0 if it is free.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from gradrules.callstack import user_place
from gradrules.core.operands import as_array
from gradrules.rules.scipy._solvers import Arguments, SolverCall, evaluate

# A bound at zero is approached from inside, where `abs` has its slope and `sqrt` a finite one.
INSIDE = 1e-100


class Constraint(NamedTuple):
    function: Callable[[Any], Any]
    lower: Any
    upper: Any


class Minimisation(NamedTuple):
    objective: Callable[[Any], Any]  # of a vector. The sum of what it returns is minimised
    lower: Any = -np.inf
    upper: Any = np.inf
    constraints: Sequence[Constraint] = ()


def vector(value: Any) -> Any:
    return np.ravel(as_array(value)).astype(float, copy=False)


def times(matrix: Any, x: Any) -> Any:
    """With a dense or a sparse matrix, or an operator."""
    is_nested = isinstance(matrix, (list, tuple))
    return evaluate(operator.matmul, as_array(matrix) if is_nested else matrix, x)


def limits_of_pairs(bounds: Any) -> tuple[Any, Any]:
    """From `Bounds`, or a `(lower, upper)` for each variable, in which None is no limit."""
    if isinstance(bounds, optimize.Bounds):
        return bounds.lb, bounds.ub
    if bounds is None or not len(bounds):
        return -np.inf, np.inf
    if isinstance(bounds, np.ndarray) and bounds.dtype.kind != "O":
        return bounds[:, 0], bounds[:, 1]
    lower = [vector(-np.inf if low is None else low) for low, _ in bounds]
    upper = [vector(np.inf if high is None else high) for _, high in bounds]
    return np.concatenate(lower), np.concatenate(upper)


def limits_of_sides(bounds: Any) -> tuple[Any, Any]:
    """From `Bounds`, or all the lower limits and all the upper ones."""
    return (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else (bounds[0], bounds[1])


def constraints_of(given: Any) -> list[Constraint]:
    """From one or several of SciPy's dicts and objects."""
    if isinstance(given, dict):
        function, args = given["fun"], given.get("args", ())
        upper = 0.0 if given["type"].lower() == "eq" else np.inf
        return [Constraint(lambda x: evaluate(function, x, *args), 0.0, upper)]
    if isinstance(given, optimize.NonlinearConstraint):
        return [Constraint(lambda x: evaluate(given.fun, x), given.lb, given.ub)]
    if isinstance(given, optimize.LinearConstraint):
        return [Constraint(lambda x: times(given.A, x), given.lb, given.ub)]
    if isinstance(given, optimize.Bounds):
        return [Constraint(lambda x: x, given.lb, given.ub)]
    return [] if given is None else [each for part in given for each in constraints_of(part)]


def _spread(limit: Any, like: Any) -> Any:
    return np.broadcast_to(vector(limit), like.shape)


def _levels(constraints: Sequence[Constraint], x: Any) -> tuple[Any, ...]:
    columns: list[list[Any]] = [[np.zeros(0)] * 3]
    for function, lower, upper in constraints:
        level = vector(function(x))
        columns.append([level, _spread(lower, level), _spread(upper, level)])
    return tuple(np.concatenate(parts) for parts in zip(*columns, strict=True))


def _on_bounds(problem: Minimisation, x: Any, sides: Any) -> Any:
    lower, upper, held = _spread(problem.lower, x), _spread(problem.upper, x), sides[: x.size]
    return np.where(held < 0, lower + INSIDE, np.where(held > 0, upper - INSIDE, x))


class Conditions:
    """A call's problem, as a function of the `values` that its arguments reach."""

    def __init__(
        self, call: SolverCall, state: Callable[[SolverCall, Arguments], Minimisation]
    ) -> None:
        self.call, self._state, self.place = call, state, user_place()

    @contextlib.contextmanager
    def _problem(self, values: list[Any]) -> Iterator[Minimisation]:
        with self.call.closure.filled(values) as arguments:
            yield self._state(self.call, arguments)

    def bounds(self, x: Any, values: list[Any]) -> tuple[Any, Any]:
        with self._problem(values) as problem:
            return _spread(problem.lower, x), _spread(problem.upper, x)

    def on_bounds(self, x: Any, sides: Any, values: list[Any]) -> Any:
        """`x`, with the elements that are held replaced by their bounds."""
        with self._problem(values) as problem:
            return _on_bounds(problem, x, sides)

    def levels(self, x: Any, values: list[Any]) -> tuple[Any, ...]:
        """All the levels, their lower limits and their upper ones."""
        with self._problem(values) as problem:
            bounds = Constraint(lambda x: x, problem.lower, problem.upper)
            return _levels([bounds, *problem.constraints], x)

    def objective(self, x: Any, values: list[Any]) -> Any:
        with self._problem(values) as problem:
            return np.sum(as_array(problem.objective(x)))

    def terms(self, x: Any, multipliers: Any, sides: Any, values: list[Any]) -> Any:
        """The Lagrangian, in the objective's shape. What is held or free has no effect on it."""
        with self._problem(values) as problem:
            x, held = _on_bounds(problem, x, sides), sides[x.size :]
            terms = as_array(problem.objective(x))
            if not problem.constraints:
                return terms
            level, lower, upper = _levels(problem.constraints, x)
            excess = np.where(held == 0, 0, level - np.where(held < 0, lower, upper))
            return terms + np.sum(multipliers * excess)

    def lagrangian(self, x: Any, multipliers: Any, sides: Any, values: list[Any]) -> Any:
        return np.sum(self.terms(x, multipliers, sides, values))
