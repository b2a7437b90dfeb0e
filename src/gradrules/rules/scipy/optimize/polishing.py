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
from gradrules.operators.api import gradient, jvp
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
        self._least_size = 0.2 * unit
        self._size = np.maximum(np.abs(found), self._least_size)
        self._noise = np.zeros(found.size)  # in the slope
        self.x, self.sides = found, np.zeros((), int)
        self._first_order_only: NoRuleError | None = None  # why the objective has no Hessian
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

    def _too_far(self) -> tuple[str, str]:
        gap = np.max(np.abs(self.x - self._found))
        return (
            f"did not converge to a smooth minimum (Newton's method leaves it by {gap:.2g})",
            "far",
        )

    def _slope_with(self, sides: Plain) -> Any:
        slope, multipliers = gradient(self._conditions.lagrangian), self.multipliers
        return lambda x: slope(x, multipliers, sides, self._values)

    def _descend(self) -> bool:
        """Step until two steps in a row are only rounding. Says if the minimum is strict."""
        lower, upper = self._conditions.bounds(self.x, self._values)
        length, stalls, settled, response = np.inf, 0, 0, None
        for _ in range(_STEPS):
            self.x, sides, earlier = (
                np.clip(self.x, lower + INSIDE, upper - INSIDE),
                self.sides,
                length,
            )
            step = self._step()
            self.x, length = self.x + step, self._distance(step)
            is_same_face = np.array_equal(sides != 0, self.sides != 0)
            if not self._distance(self.x - self._found) <= 10 * self._near:
                break
            if length > SETTLED:
                settled, stalls = 0, stalls + (length > 0.9 * earlier)
                if stalls > (2 if is_same_face else 8):
                    break
                continue
            settled = settled + 1 if is_same_face else 1
            before, response = response, self._system.response()
            if settled > 1 and before is not None:
                drift = response.x - before.x
                if self._system.is_singular:
                    self._softest = response.ray
                elif self._distance(drift) <= 0.1 * self._distance(response.x):
                    return True
                elif settled > 4:
                    self._softest = drift
                else:
                    continue
                return False
        if not self._distance(self.x - self._found) <= self._near:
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
            levels = here.levels + here.change(step)
            beyond = np.maximum(here.lower - levels, levels - here.upper)
            crossed = np.flatnonzero((self.sides == 0) & (beyond > TIED * reach))
            if not len(blocking := self._blocking(crossed, beyond)):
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
        # A variable near zero is known only as well as the others allow, in the units they share.
        shared = system.units * np.max(np.abs(self.x[free]) / system.units, initial=0)
        least = np.maximum(np.minimum(shared, 1), 5e-3 * shared)
        self._size[free] = np.maximum(
            np.maximum(np.abs(self._found), self._least_size)[free], least
        )
        shortfall = here.shortfall(self.sides)
        onto_bounds = shortfall[:n] * (np.abs(shortfall[:n]) > INSIDE)
        force = -here.slope - self.multipliers @ here.rows - hessian @ onto_bounds
        move = system.solve(force, (shortfall[n:] - here.rows @ onto_bounds)[held])
        if move.unbalanced > system.length(self._noise):  # only another limit can stop it
            return np.asarray(onto_bounds + move.x + move.ray / self._distance(move.ray))
        return np.asarray(onto_bounds + move.x)

    def _blocking(self, crossed: Plain, beyond: Plain) -> Plain:
        """The limit that a step meets first, or all the near ones if there are only bounds."""
        here = self._here
        if not len(self._system.rows) and np.all(crossed < here.n):
            near = crossed[here.gaps[crossed] <= NEAR * self._size[crossed]]
            if len(near):
                return np.asarray(near)
        gaps = np.maximum(here.gaps[crossed], 0)
        for place in crossed[np.argsort(gaps / (gaps + beyond[crossed])), None]:
            if not self._system.spans(here.normals(place)[0]):
                return np.asarray(place)
        return crossed[:0]

    def _judge(self, is_strict: bool) -> tuple[str, str] | None:
        """Why the place of the minimum has no derivative, if it has none."""
        here, system = self._here, self._system
        reach = here.reach(self._size)
        if np.any(here.gaps < -10 * SETTLED * reach):
            raise self._refusal("did not converge to a point that meets the constraints", "far")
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
        return None if self._distance(self.x - self._found) <= self._near else self._too_far()

    def _rises(self) -> bool:
        """Whether the objective does not fall, to either side, where it has no curvature."""
        bounds = self._conditions.bounds(self.x, self._values)
        stride = NEAR * self._softest / (self._distance(self._softest) or 1.0)
        points = np.clip([self.x, self.x - stride, self.x + stride], *bounds)
        rest = self.multipliers, self.sides, self._values
        centre, *sides = (self._conditions.lagrangian(x, *rest) for x in points)
        return not min(sides) < centre - 1e-12 * abs(centre) - self._noise @ np.abs(stride)

    def _disturbed(self) -> tuple[bool, Plain]:
        """As the tracked values move: whether the minimum slips, and how the gaps change."""
        conditions, here, n = self._conditions, self._here, self.x.size
        direction = disturbance(self._values, conditions.call.moves)

        def slopes(*values: Any) -> Parts:
            slope = gradient(conditions.lagrangian, (0, 1))
            return list(slope(self.x, self.multipliers, self.sides, list(values)))

        def gaps(x: Array, *values: Any) -> Array:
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
