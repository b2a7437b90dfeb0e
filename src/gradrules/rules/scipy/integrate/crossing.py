"""What a jump of the callback adds to a derivative.

The parameters move the jump by a time `delay`, for which the state follows the wrong one of the two
slopes. So at the jump's fixed place, the state is carried forward by `delay` on the slope before,
and back on the slope after. `delay` is zero, and only its derivatives count, so a Taylor series as
long as the order of the derivative is exact.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.levels import concrete
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.operators.api import jvp
from gradrules.rules.scipy.integrate.problem import NUDGE, Problem
from gradrules.rules.scipy.integrate.switches import Flip, Point
from gradrules.traces.watchful import unwatched


def advanced(slope: Function, t: Any, y: Any, delay: Any, order: int) -> Any:
    """The state `delay` later, where that is zero but for its derivatives."""

    def in_time(f: Function) -> Function:
        return lambda t, y: jvp(f, (t, y), (np.float64(1), slope(t, y)))[1]

    term, factor, result = slope, delay, y
    for k in range(order):
        result, term, factor = result + factor * term(t, y), in_time(term), factor * delay / (k + 2)
    return result


class Crossing:
    """The map across a flip, between two points that only rounding sets apart.

    An integral's state is no argument of its callback, so its points have an empty one.
    """

    def __init__(
        self, problem: Problem, flip: Flip, before: Point, after: Point, order: int
    ) -> None:
        self._problem, self._flip, self._order = problem, flip, order
        self._before, self._after = before, after
        self.slopes = [problem.slope(*point) for point in (before, after)]
        t, y, theta, fixed = before
        self._level = flip.gap(*before)
        self._rate = 0.0
        if self._level is not None:
            along = np.float64(1), self.slopes[0][: y.size]
            self._rate = jvp(lambda t, y: flip.gap(unwatched(t), y, theta, fixed), (t, y), along)[1]
        if not 0 < abs(self._rate) < np.inf:
            raise NoRuleError(
                f"the function given to {problem.call.name} jumps at {t:.6g}, where {flip.name} "
                "changes, and it is not known how that place moves with the tracked values. Decide "
                "by an ordering of two numbers that cross there, or split the range."
            )

    def __call__(self, y: Any, theta: Any) -> Any:
        """`y` has the value of the state after the flip."""
        zero, delay = np.float64(0), np.float64(0)
        before, after = (
            self._on_side(self._problem.slope, point, theta)
            for point in (self._before, self._after)
        )
        gap = self._on_side(self._flip.gap, self._before, theta)
        change = y - concrete(y)
        for k in range(self._order):  # each of these Newton steps makes one more order right
            there = advanced(before, zero, change, delay, k and k + 1)
            delay = delay - (gap(delay, there) - self._level) / self._rate
        if self._order == 1:
            return y + delay * (self.slopes[0] - self.slopes[1])
        there = advanced(before, zero, change, delay, self._order)
        return concrete(y) + advanced(after, delay, there, -delay, self._order)

    @staticmethod
    def _on_side(f: Function, point: Point, theta: Any) -> Function:
        """`f`, of the changes in time and state since a point."""
        t, y, _, fixed = point
        return lambda delay, change: f(t + delay, y + change[: y.size], theta, fixed)


def is_tied(
    problem: Problem,
    along: Callable[[float, float], Point],
    places: list[float],
    flips: list[float],
    jumps: Callable[[Point, Point], bool],
    span: float,
) -> bool:
    """Whether a jump is at one of the `places`, or at another flip, and the least move parts them.

    `along(t, k)` is the solution's point at `t` when the parameters have moved by `k` directions.
    """
    switches = problem.switches
    for t in places:
        ends = along(t, -NUDGE), along(t, NUDGE)
        sides = [switches.sides(end) for end in ends]
        if None not in sides and sides[0] != sides[1] and jumps(*ends):
            return True
    width = 1000 * NUDGE * span
    for t in flips:
        for k in (-NUDGE, NUDGE):

            def moved(t: float, k: float = k) -> Point:
                return along(t, k)

            found = list(switches.crossings(moved, (t - width, t + width), 1e-7 * width))
            if len(found) > 1 and any(jumps(*map(moved, ends)) for ends in found):
                return True
    return False
