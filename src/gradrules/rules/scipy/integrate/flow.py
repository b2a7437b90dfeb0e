"""An initial value problem, and the problems that its derivatives solve.

At each *level* the state and the parameters are those of the level below, followed by their
tangents. So a derivative of any order is a first derivative at some level.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gradrules.core.levels import concrete
from gradrules.core.operands import as_array
from gradrules.core.values import Function
from gradrules.operators.api import jacobian, jvp, vjp
from gradrules.operators.sparse import Sparse
from gradrules.rules.scipy._solvers import Arguments, SolverCall, evaluate
from gradrules.rules.scipy.integrate.crossing import advanced
from gradrules.rules.scipy.integrate.problem import Problem, as_number, as_reals, from_reals
from gradrules.traces.watchful import unwatched


def halves(x: Any) -> tuple[Any, Any]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def lifted(f: Function, level: int, is_watched: bool = False) -> Function:
    """`f(y, theta)` at a level. Its ties, which mostly last an instant, are not looked for."""
    if not level:
        return f if is_watched else lambda y, theta: f(y, unwatched(theta))
    below = lifted(f, level - 1, is_watched)

    def function(z: Any, theta: Any) -> Any:
        point, tangents = zip(
            halves(z), halves(theta if is_watched else unwatched(theta)), strict=True
        )
        return np.concatenate(jvp(below, point, tangents))

    return function


def joint_jacobian(f: Function, z: Any, theta: Any) -> Any:
    """The Jacobians of `f(z, theta)` in both arguments, side by side."""
    return jacobian(lambda x: f(x[: z.size], x[z.size :]))(np.concatenate([z, theta]))


class Flow(Problem):
    """The equation that a call of `solve_ivp` or `odeint` states."""

    def __init__(
        self, call: SolverCall, values: list[Any], is_complex: bool, start_moves: bool
    ) -> None:
        super().__init__(call, values)
        self.is_complex, self._start_moves = is_complex, start_moves

    def slope(self, t: Any, y: Any, theta: Any, fixed: list[Any]) -> Any:
        y = from_reals(y, self.is_complex)
        with self.arguments(theta, fixed) as given:
            if self.call.name == "odeint":
                found = evaluate(
                    given["func"], *((t, y) if given["tfirst"] else (y, t)), *given["args"]
                )
            else:
                found = evaluate(
                    given["fun"], t, y[:, None] if given["vectorized"] else y, *_args(given)
                )
        found = np.ravel(as_array(found))
        return as_reals(
            found if found.shape == y.shape else np.broadcast_to(found, y.shape), self.is_complex
        )

    def events(self, which: int, times: Any, rows: Any, theta: Any, fixed: list[Any]) -> Any:
        """The values of an event's function."""
        rows = from_reals(rows, self.is_complex)
        with self.arguments(theta, fixed) as given:
            event = given["events"] if callable(given["events"]) else given["events"][which]
            found = [evaluate(event, times[i], rows[i], *_args(given)) for i in range(len(times))]
        return np.stack(list(map(as_number, found)))

    def start(self, theta: Any, fixed: list[Any]) -> tuple[Any, Any]:
        with self.arguments(theta, fixed) as given:
            times = given["t"] if self.call.name == "odeint" else given["t_span"]
            return as_number(times[0]), as_reals(given["y0"], self.is_complex)

    def entry(self, level: int, fixed: list[Any]) -> Function:
        """The map to the first state, which stays at its time even if the start moves."""

        def first(_: Any, theta: Any) -> Any:
            t, y = self.start(theta, fixed)
            if not self._start_moves:
                return y
            slope = functools.partial(self.slope, theta=theta, fixed=fixed)
            return advanced(slope, t if level else concrete(t), y, concrete(t) - t, level + 1)

        return lifted(first, level)

    def at(self, level: int, t: Any, fixed: list[Any], is_watched: bool = False) -> Function:
        """The slope at a level and a time, as a function of the state and the parameters."""
        return lifted(lambda y, theta: self.slope(t, y, theta, fixed), level, is_watched)

    # The solves call these in their inner loops, through `prepared`.

    def value(self, level: int, t: Any, z: Any, theta: Any, fixed: list[Any]) -> Any:
        return self.at(level, t, fixed)(z, theta)

    def pushed(self, level: int, t: Any, state: Any, theta: Any, v: Any, fixed: list[Any]) -> Any:
        return np.stack(jvp(self.at(level, t, fixed), (state[:, 0], theta), (state[:, 1], v)), 1)

    def pulled(self, level: int, t: Any, z: Any, g: Any, theta: Any, fixed: list[Any]) -> Any:
        return vjp(self.at(level, t, fixed), z, theta)[1](g)

    def derivatives(self, level: int, t: Any, z: Any, theta: Any, fixed: list[Any]) -> Any:
        return joint_jacobian(self.at(level, t, fixed), z, theta)

    def in_state(self, level: int, t: Any, z: Any, theta: Any, fixed: list[Any]) -> Any:
        return jacobian(lambda z: self.at(level, t, fixed)(unwatched(z), theta))(z)

    def sparse_in_state(self, level: int, t: Any, z: Any, theta: Any, fixed: list[Any]) -> Any:
        slope = self.at(level, t, fixed)
        return jacobian(lambda z: slope(unwatched(z), theta), backend=Sparse())(z)


def _args(given: Arguments) -> Any:
    return () if given["args"] is None else given["args"]
