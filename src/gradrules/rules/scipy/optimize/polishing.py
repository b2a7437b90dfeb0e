"""The exact minimum beside a solver's result, by Newton's method on plain values.

A solver stops early, and often a little off the limits that hold its minimum. The derivative is
taken where Newton's steps end. How they get there tells whether there is one: at a kink they jump
to and fro, and at a minimum with no curvature the Hessian does not settle.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gradrules.core.operands import is_inexact
from gradrules.core.telling import gathering
from gradrules.core.values import Array, Parts, Plain
from gradrules.errors import NoRuleError
from gradrules.operators.api import gradient, jvp, value_and_gradient
from gradrules.ready_made.jacobian import DENSE, UnsolvedError
from gradrules.rules.scipy.optimize.active_set import Linearised, independent
from gradrules.rules.scipy.optimize.newton import Hessian, NewtonSystem, by_differences
from gradrules.rules.scipy.optimize.problem import INSIDE, Conditions
from gradrules.traces.kinks import irregular

# Distances, relative to the variables' sizes.
NEAR = 2e-2  # of a result from the minimum: what SciPy's loosest default tolerances leave
NEAR_AFTER_FAILURE = 1e-3  # if the solver itself has doubts
SETTLED = 1e-6  # of a step, after which the next is only rounding
TIED = 1e-9  # of a level from a limit that it is on
_STEPS = 60  # enough for the slow approach to the minimum of x**6

_FIXES = {
    "far": "Give it a better start, more steps or a tighter tolerance, or scale the problem. If "
    "the minimum is at a kink of abs or maximum, state that with bounds or constraints.",
    "kink": "If the minimum is at a kink or a jump, as one of abs or maximum may be, state that "
    "with bounds or constraints, or smooth it. If the objective is noisy, compute it more exactly.",
    "saddle": "Start it somewhere else.",
    "flat": "Remove the redundant variables, or add a penalty that makes the minimum strict.",
    "weak": "Move the limit or the data a little, or remove a limit that is redundant.",
}
_SADDLE = "stopped at a saddle or a maximum, and not at a minimum", "saddle"
_FLAT = "found a minimum with a singular Hessian, which is not unique or has no curvature", "flat"
_WEAK = (
    "found a minimum at which a bound or a constraint is weakly active: it is reached but not "
    "needed, and the least change decides whether it holds",
    "weak",
)


class Minimum:
    """Raises if the minimum's value has no derivative. If only its place has none, `solve` does."""

    def __init__(
        self, conditions: Conditions, found: Plain, succeeded: bool, unit: Plain, values: list[Any]
    ) -> None:
        """`unit` says what is small, for a variable that is near zero."""
        self._conditions, self._values, self._found = conditions, values, found
        self._near = NEAR if succeeded else NEAR_AFTER_FAILURE
        self._lower, self._upper = conditions.bounds(found, values)
        widths = self._upper - self._lower
        self._least_size = 0.2 * np.where(widths > 0, np.minimum(unit, widths), unit)
        self._size = np.maximum(np.abs(found), self._least_size)
        self._noise = np.zeros(found.size)  # in the slope
        self.x, self.sides = found, np.zeros((), int)
        self._first_order_only: NoRuleError | None = None  # why the objective has no Hessian
        # Each step sets these, so they end as those of the minimum.
        self.multipliers: Plain
        self._here: Linearised
        self._system: NewtonSystem
        with gathering(), np.errstate(all="ignore"):  # the points on the way are not the user's
            is_strict = self._descend()
            self._flaw = self._judge(is_strict)
        with gathering() as self.notices:  # of kinks and ties in the variables that are free
            if self._first_order_only is None:
                jvp(self._slope_with(self.sides), (self.x,), (irregular(found.shape, found.dtype),))

    def solve(self, parts: Parts, adjoint: bool) -> Parts:
        """With the Hessian of the Lagrangian in the variables and the multipliers."""
        if self._first_order_only is not None:
            raise self._first_order_only
        if self._flaw is not None:
            raise self._refusal(*self._flaw)
        held = self.sides[self.x.size :] != 0
        move, multipliers = self._system.solve(parts[0], parts[1][held]), np.zeros(held.size)
        multipliers[held] = move.multipliers
        return [move.x, multipliers]

    def _refusal(self, cause: str, fix: str) -> UnsolvedError:
        message = f"{self._conditions.call.name} {cause}, so its result has no derivative."
        return UnsolvedError(f"{message} {_FIXES[fix]}").at(self._conditions.place)

    def _distance(self, step: Plain) -> float:
        return float(np.max(np.abs(step) / self._size, initial=0))

    def _has_strayed(self, allowance: float = 1.0) -> bool:
        return not self._distance(self.x - self._found) <= allowance * self._near

    def _too_far(self) -> tuple[str, str]:
        gap = f"Newton's method leaves it by {np.max(np.abs(self.x - self._found)):.2g}"
        return f"did not converge to a smooth minimum ({gap})", "far"

    def _lagrangian(self, x: Plain) -> Any:
        return self._conditions.lagrangian(x, self.multipliers, self.sides, self._values)

    def _slope_with(self, sides: Plain) -> Any:
        slope, multipliers = gradient(self._conditions.lagrangian), self.multipliers
        return lambda x: slope(x, multipliers, sides, self._values)

    def _descend(self) -> bool:
        """Step until two steps in a row are only rounding. Says if the minimum is strict."""
        length, stalls = np.inf, 0
        responses: list[Plain] = []  # of the Hessians since the steps have settled
        for _ in range(_STEPS):
            held, earlier = self.sides != 0, length
            self.x = np.clip(self.x, self._lower + INSIDE, self._upper - INSIDE)
            step = self._step()
            self.x, length = self.x + step, self._distance(step)
            is_same_face = np.array_equal(held, self.sides != 0)
            stalls += length > max(SETTLED, 0.9 * earlier)
            # The value errs by the square of the distance, so it may be good where `x` is not.
            if self._has_strayed(10) or stalls > (2 if is_same_face else 8):
                break
            if length > SETTLED or not is_same_face:
                responses.clear()
            if length > SETTLED:
                continue
            response = self._system.response()
            responses.append(response.x)
            if len(responses) > 1:
                drift = responses[-1] - responses[-2]
                rounding = TIED * self._distance(self._system.unscaled(1.0))
                is_steady = self._distance(drift) <= 0.1 * self._distance(response.x) + rounding
                if is_steady or self._system.is_singular or len(responses) > 4:
                    self._softest = response.ray if self._system.is_singular else drift
                    return is_steady and not self._system.is_singular
        if self._has_strayed():
            raise self._refusal(*self._too_far())
        if self._system.lowest < 0:
            raise self._refusal(*_SADDLE)
        raise self._refusal("stopped where the objective's slope does not vanish", "kink")

    def _step(self) -> Plain:
        """Newton's, with the limits that are pressed on held, and those that it would cross."""
        self._here = here = Linearised(self._conditions, self.x, self._values)
        n, reach = here.n, here.reach(self._size)
        near = (self.sides != 0) | (here.gaps <= SETTLED * reach)
        if not here.is_finite():
            raise self._refusal("stopped where a function or its slope is not finite", "far")
        self.sides = here.holding(near, self._size, self._noise)
        hessian = self._curve()
        while True:
            step = self._step_on_face(hessian)
            change = here.change(step)
            levels = here.levels + change
            beyond = np.maximum(here.lower - levels, levels - here.upper)
            crossed = np.flatnonzero((self.sides == 0) & (beyond > TIED * reach))
            room = np.maximum(np.abs(change) - beyond, 0)
            if not len(blocking := self._blocking(crossed, room[crossed], beyond[crossed])):
                return step
            self.sides[blocking] = np.where(levels < here.lower, -1, 1)[blocking]
            if blocking[0] >= n:  # it brings its own curvature
                hessian = self._curve()

    def _curve(self) -> Hessian:
        """The Lagrangian's Hessian, and with it the slope's noise."""
        here, n = self._here, self.x.size
        self.multipliers = here.multipliers(self.sides, self._size)
        slope = self._slope_with(np.concatenate([np.zeros(n, int), self.sides[n:]]))
        try:
            hessian = Hessian(slope, self.x)
        except NoRuleError as error:
            if n > DENSE:
                raise
            # The minimum's value needs no Hessian but for this check. The differences are long, so
            # that a kink between their ends still gives a step that is not settled.
            self._first_order_only, stride = error, 100 * SETTLED * self._size
            ends = np.clip([self.x - stride, self.x + stride], here.lower[:n], here.upper[:n])
            hessian = by_differences(slope, self.x, *ends)
        terms = np.abs(here.slope) + np.abs(self.multipliers) @ np.abs(here.rows)
        self._noise = TIED * (terms + np.nan_to_num(hessian.bound(self.x))) + INSIDE**0.8
        return hessian

    def _step_on_face(self, hessian: Hessian) -> Plain:
        here, n = self._here, self.x.size
        free, held = self.sides[:n] == 0, self.sides[n:] != 0
        if not np.all(np.isfinite(hessian.bound(1.0 * free)[free])):
            raise self._refusal("stopped where the objective's curvature is not finite", "kink")
        self._system = system = NewtonSystem(hessian, here.rows[held], free, self._size)
        self._resize()
        shortfall = here.shortfall(self.sides)
        onto_bounds = shortfall[:n] * (np.abs(shortfall[:n]) > INSIDE)
        force = -here.slope - self.multipliers @ here.rows - hessian @ onto_bounds
        move = system.solve(force, (shortfall[n:] - here.rows @ onto_bounds)[held])
        if move.unbalanced > system.length(self._noise):  # only another limit can stop it
            return np.asarray(onto_bounds + move.x + move.ray / self._distance(move.ray))
        return np.asarray(onto_bounds + move.x)

    def _resize(self) -> None:
        """A variable near zero is known only as well as the others are, in the units they share."""
        free, units = self._system.free, self._system.units
        shared = units * np.max(np.abs(self.x[free]) / units, initial=0)
        least = np.full(free.size, 0.2 * min(np.max(np.abs(self.x), initial=0), 1))
        least[free] = np.maximum(np.minimum(shared, 1), 5e-3 * shared)
        self._size = np.max([np.abs(self._found), self._least_size, least], axis=0)

    def _blocking(self, crossed: Plain, room: Plain, beyond: Plain) -> Plain:
        """The limit that a step meets first, or all the near ones if there are only bounds."""
        here = self._here
        if not len(self._system.rows) and np.all(crossed < here.n):
            if len(near := crossed[room <= NEAR * self._size[crossed]]):
                return np.asarray(near)
        for place in crossed[np.argsort(room / beyond), None]:
            if not self._system.spans(here.normals(place)[0]):
                return np.asarray(place)
        return crossed[:0]

    def _judge(self, is_strict: bool) -> tuple[str, str] | None:
        """Why the place of the minimum has no derivative, if it has none."""
        here, system = self._here, self._system
        reach = here.reach(self._size)
        if np.any(here.gaps < -10 * SETTLED * reach):
            raise self._refusal("did not converge to a point that meets the constraints", "far")
        if self._has_climbed():
            raise self._refusal("stopped at a jump of the objective", "kink")
        if system.lowest < (0 if is_strict else -1e-6) or not (is_strict or self._rises()):
            raise self._refusal(*_SADDLE)
        weak = (self.sides == 0) & (here.gaps <= TIED * reach)
        if weak.any() or not is_strict:
            slips, change = self._disturbed()
            if slips:  # to another of the minima, so that their value has a kink
                raise self._refusal(*_FLAT)
            if np.any(weak & (np.abs(change) > SETTLED * reach)):
                touched = here.normals(np.flatnonzero(weak | (self.sides != 0))) * self._size
                if len(independent(touched)[0]) < len(touched):  # the multipliers are not unique
                    raise self._refusal(*_WEAK)
                return _WEAK if is_strict else _FLAT
        if not is_strict:
            return _FLAT
        return self._too_far() if self._has_strayed() else None

    def _has_climbed(self) -> bool:
        """Whether the objective has risen from the solver's result, by more than slopes explain."""
        start = np.clip(self._found, self._lower + INSIDE, self._upper - INSIDE)
        before, slope = value_and_gradient(self._lagrangian)(start)
        explained = 10 * np.abs(slope) @ np.abs(self.x - start) + self._noise @ self._size
        return not self._lagrangian(self.x) <= before + 1e-5 * abs(before) + explained

    def _rises(self) -> bool:
        """Whether the objective does not fall, to either side, where it has no curvature."""
        stride = NEAR * self._softest / (self._distance(self._softest) or 1.0)
        points = np.clip([self.x, self.x - stride, self.x + stride], self._lower, self._upper)
        centre, *sides = map(self._lagrangian, points)
        return not min(sides) < centre - 1e-12 * abs(centre) - self._noise @ np.abs(stride)

    def _disturbed(self) -> tuple[bool, Plain]:
        """As the tracked values move: whether the minimum slips, and how the gaps change."""
        conditions, here, n = self._conditions, self._here, self.x.size
        direction = disturbance(self._values, conditions.call.moves)

        def slopes(*values: Any) -> Parts:
            slope = gradient(conditions.lagrangian, (0, 1))
            return list(slope(self.x, self.multipliers, self.sides, list(values)))

        def gaps(x: Array, *values: Any) -> Any:
            x = conditions.on_bounds(x, self.sides, list(values))
            levels, lower, upper = conditions.levels(x, list(values))
            return levels - np.where(here.nearer < 0, lower, upper)

        force, shift = jvp(slopes, self._values, direction)[1]
        move = self._system.solve(-force, -shift[self.sides[n:] != 0])
        slips = move.unbalanced > SETTLED * move.force + self._system.length(self._noise)
        return slips, jvp(gaps, (self.x, *self._values), (move.x, *direction))[1]


def disturbance(values: list[Any], moves: list[bool]) -> list[Any]:
    """A tangent in no special direction, which moves each number by about its size, or by 1."""
    tangents, used = [], 0
    for value, is_moving in zip(values, moves, strict=True):
        tangent = None
        if is_moving and is_inexact(value):
            size = np.where(np.isfinite(value), np.where(value == 0, 1, np.abs(value)), 0)
            tangent = (size * irregular(size.shape, np.asarray(value).dtype, used))[()]
            used += size.size
        tangents.append(tangent)
    return tangents
