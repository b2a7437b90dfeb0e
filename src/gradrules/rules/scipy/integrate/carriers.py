"""The two ways to carry sensitivities along a solution, and the choice between them by cost."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradrules.core.values import Function, Plain
from gradrules.operators.api import jvp
from gradrules.rules.scipy.integrate.collocation import (
    STAGES,
    Interval,
    NewtonMatrix,
    solve_sensitivities,
    solve_stages,
)
from gradrules.rules.scipy.integrate.flow import Flow, joint_jacobian

# Up to these sizes, all the sensitivities of a step cost less than one and an adjoint do.
_FEW_STATES, _FEW_ENTRIES = 40, 4000
_ALWAYS_NEWTON = 100  # states up to which a Jacobian pays even if the problem is not stiff
_SPARSE_FROM = 300


def is_small(states: int, parameters: int) -> bool:
    return states <= _FEW_STATES and states * parameters <= _FEW_ENTRIES


class OneDirection:
    """The state and its derivative along `v`, by products with the Jacobian."""

    def __init__(
        self, flow: Flow, level: int, theta: Plain, fixed: list[Any], is_stiff: bool, v: Plain
    ) -> None:
        self.flow, self.level, self.theta, self.fixed = flow, level, theta, fixed
        self.v, self._is_stiff = v, is_stiff
        self.steps = np.ones(1)  # for each sensitivity, a large move of what it is taken in
        self._pushed = flow.prepared(flow.pushed, level)

    def along(self, state: Plain) -> Plain:
        """The derivative along `v`."""
        return state[..., 1]

    def slope(self, t: float, state: Plain) -> Any:
        return self._pushed(np.float64(t), state, self.theta, self.v, self.fixed)

    def through(self, entry: Function, state: Plain) -> Plain:
        return np.stack(jvp(entry, (state[:, 0], self.theta), (state[:, 1], self.v)), axis=1)

    def jacobian(self, t: float, z: Plain) -> Any:
        if z.size > _ALWAYS_NEWTON and not self._is_stiff:
            return None
        form = self.flow.in_state if z.size < _SPARSE_FROM else self.flow.sparse_in_state
        return self.flow.prepared(form, self.level)(t, z, self.theta, self.fixed)

    def stages(
        self, step: Interval, first: Plain, guess: Plain, allowed: Plain
    ) -> tuple[Plain | None, Any]:
        """Their states if they are found, and the Jacobian that served for it."""
        jacobian = self.jacobian(step.times[STAGES // 2], guess[STAGES // 2, :, 0])
        newton = NewtonMatrix(jacobian, step.length)
        return solve_stages(self.slope, step, first, guess, newton, allowed), jacobian


class AllDirections(OneDirection):
    """The state and its derivative in every parameter, from whole Jacobians."""

    def __init__(
        self, flow: Flow, level: int, theta: Plain, fixed: list[Any], is_stiff: bool, v: Plain
    ) -> None:
        super().__init__(flow, level, theta, fixed, is_stiff, v)
        self.steps = np.maximum(np.abs(theta), 1)
        self._value, self._derivatives = (
            flow.prepared(f, level) for f in (flow.value, flow.derivatives)
        )

    def along(self, state: Plain) -> Plain:
        return state[..., 1:] @ self.v

    def slope(self, t: float, state: Plain) -> Any:
        point = np.float64(t), state[:, 0], self.theta, self.fixed
        return _chained(self._value(*point), self._derivatives(*point), state)

    def through(self, entry: Function, state: Plain) -> Plain:
        point = state[:, 0], self.theta
        return _chained(entry(*point), joint_jacobian(entry, *point), state)

    def jacobian(self, t: float, z: Plain) -> Any:
        return self._derivatives(t, z, self.theta, self.fixed)[:, : z.size]

    def stages(
        self, step: Interval, first: Plain, guess: Plain, allowed: Plain
    ) -> tuple[Plain | None, Any]:
        times, theta, fixed, guess = step.times, self.theta, self.fixed, guess[:, :, 0]
        newton = NewtonMatrix(self.jacobian(times[STAGES // 2], guess[STAGES // 2]), step.length)
        stages = solve_stages(
            lambda t, z: self._value(t, z, theta, fixed),
            step,
            first[:, 0],
            guess,
            newton,
            allowed[:, 0],
        )
        if stages is None:
            return None, None
        each = np.array(
            [self._derivatives(t, z, theta, fixed) for t, z in zip(times, stages, strict=True)]
        )
        found = solve_sensitivities(each, step.length, first[:, 1:], allowed)
        return np.concatenate([stages[:, :, None], found], axis=2), None


def _chained(value: Plain, derivatives: Plain, state: Plain) -> Plain:
    n = len(state)
    moving = state[:, 1:].any(axis=1)  # the others may have an infinite slope
    return np.column_stack(
        [value, derivatives[:, :n][:, moving] @ state[moving, 1:] + derivatives[:, n:]]
    )
