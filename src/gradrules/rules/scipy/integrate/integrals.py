"""The derivatives of an integral over a fixed range, at plain parameters.

The range is cut at each flip of the integrand's decisions. The integrand's derivative is integrated
over each smooth piece, and each jump that moves adds a term.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from scipy import integrate

from gradrules.core.values import Function, Handle, Plain
from gradrules.errors import NoRuleError
from gradrules.operators.api import jacobian, jvp
from gradrules.rules.scipy._solvers import Arguments, SolverCall, evaluate, extra
from gradrules.rules.scipy.integrate.call_log import NO_STATE, CallLog
from gradrules.rules.scipy.integrate.crossing import Crossing, is_tied
from gradrules.rules.scipy.integrate.problem import (
    NUDGE,
    Problem,
    as_reals,
    direction,
    trying_points,
)
from gradrules.rules.scipy.integrate.switches import Point
from gradrules.traces.watchful import unwatched

Flips = list[tuple[float, float]]  # the places just before and after each
_ONE_RULE = 21  # nodes: a range that needed no more has no jump


class Sampling(Handle):
    """What the user's quadrature found, and where it looked."""

    def __init__(
        self, value: Any, error: Any, converged: bool, log: CallLog, options: Arguments
    ) -> None:
        self.value, self.error, self.converged = value, error, converged
        self.places, self.options = np.unique(np.array(log.places, float)), options
        self.log = log
        self.direction: Any = 0.0  # of the parameters, in which a tie is parted


def _derivative(f: Function, order: int) -> Function:
    """With an axis for each order. Ties mostly last an instant, and are not looked for."""
    return jacobian(lambda theta: _derivative(f, order - 1)(unwatched(theta))) if order else f


class Integral(Problem):
    """The integrand that a call of `quad` or `quad_vec` states."""

    def __init__(self, call: SolverCall, values: list[Any], is_complex: bool) -> None:
        super().__init__(call, values)
        self.is_complex = is_complex

    def slope(self, t: Any, y: Any, theta: Any, fixed: list[Any]) -> Any:
        with self.arguments(theta, fixed) as given:
            found = evaluate(next(iter(given.values())), t, *extra(given))
        return as_reals(found, self.is_complex)

    def integrand(self, order: int, x: Any, theta: Any, fixed: list[Any]) -> Any:
        return _derivative(lambda theta: self.slope(x, NO_STATE, theta, fixed), order)(theta)


class Quadrature:
    """An integral over one range, at plain parameters."""

    def __init__(
        self, problem: Integral, sampling: Sampling, a: Any, b: Any, theta: Plain, fixed: list[Any]
    ) -> None:
        self.problem, self.sampling, self.theta, self.fixed = problem, sampling, theta, fixed
        self.sign, (self.low, self.high) = np.sign(b - a) if a != b else 0, sorted((a, b))
        self.ends = [x for x in (self.low, self.high) if np.isfinite(x)]
        self.places = np.unique([*self.ends, *sampling.places])
        self.span = (
            np.ptp(self.ends) if len(self.ends) == 2 else 1 + np.max(np.abs(self.ends), initial=0)
        )

    def point(self, x: float, k: float = 0.0) -> Point:
        theta = self.theta + k * direction(self.theta) if k else self.theta
        return np.float64(x), NO_STATE, theta, self.fixed

    def at(self, order: int, point: Point) -> Any:
        return self.problem.prepared(self.problem.integrand, order)(point[0], *point[2:])

    def flips(self, order: int) -> Flips:
        switches = self.problem.kinks if order > 1 else self.problem.switches
        places = list(self.places) or [0.0]
        return list(switches.crossings(self.point, places, 1e-16 * self.span))

    @functools.cached_property
    def _usual(self) -> Any:
        """The size of each element of the integrand."""
        some = self.sampling.places[:: 1 + len(self.places) // 20]
        sizes = np.abs([self.at(0, self.point(x)) for x in some] or [0.0])
        return np.max(sizes, axis=0, initial=0, where=np.isfinite(sizes))

    def jumps(self, before: Point, after: Point, order: int = 0, share: float = 1e-5) -> bool:
        a, b = self.at(order, before), self.at(order, after)
        return bool(np.any(np.abs(a - b) > share * (np.abs(a) + (0 if order else self._usual))))

    @functools.cached_property
    def _crowded(self) -> list[float]:
        """Cuts where the user's nodes crowd: a steep edge there is a spike of the derivative."""
        marks = self.sampling.places[::_ONE_RULE]
        sizes = self.span if len(self.ends) == 2 else np.maximum(self.span, np.abs(marks[1:]))
        is_narrow = np.diff(marks) < sizes / 50
        return [*marks[:-1][is_narrow], *marks[1:][is_narrow]]

    def _leaps(self, flips: Flips) -> bool:
        """Whether the function jumps where no decision flips, as `x / abs(x)` does."""
        if not self._crowded:
            return False
        places = self.sampling.places
        with trying_points():
            changes = np.abs(np.diff([self.at(0, self.point(x)) for x in places], axis=0))
            slopes = changes / np.diff(places)[:, None]
            is_leap = slopes[1:-1] > 10 * np.maximum(slopes[:-2], slopes[2:])
            found = 1 + np.flatnonzero(np.any(is_leap & (changes[1:-1] > 1e-6 * self._usual), 1))
        return any(all(b < places[i] or a > places[i + 1] for a, b in flips) for i in found)

    def _is_at_kink(self, order: int) -> bool:
        """Whether a switch that moves is at a limit, so that the order below has a kink."""
        move = 3 * NUDGE * self.sampling.direction  # past the nudge that has parted a tie
        with trying_points():
            for x in map(np.float64, self.ends):
                ends = [(x, NO_STATE, self.theta + k * move, self.fixed) for k in (-1, 1)]
                sides = list(map(self.problem.kinks.sides, ends))
                is_flip = None not in sides and sides[0] != sides[1]
                if is_flip and any(self.jumps(ends[0], ends[1], k, 1e-3) for k in range(order)):
                    return True
        return False

    def is_tied(self) -> bool:
        flips = [x for x, _ in self.flips(1)]
        if self.problem.switches.is_straight:
            return False
        return is_tied(self.problem, self.point, self.ends, flips, self.jumps, self.span)

    def _refuse_memory(self) -> None:
        self.sampling.log.refuse_memory(
            lambda x, _: self.at(0, self.point(x)),
            1e-4 * self._usual,
            self.problem.is_complex,
            self.problem.call.name,
        )

    def derivative(self, order: int) -> Plain:
        """In the parameters, with an axis for each order. It raises or tells if it is in doubt."""
        with trying_points():
            self._refuse_memory()
            flips = self.flips(order)
            result = self._of_order(order, flips)
            if flips and order == 1:
                self._check_agreement(flips)
        if self.sign and (order > 1 or not self.problem.switches.is_straight):
            self._tell_of_ties(order)
        if self.sign and order > 1 and self._is_at_kink(order):
            self.problem.tell_of_kink("a limit")
        self._check_hidden_jumps(order, flips, result)
        return result

    def _check_hidden_jumps(self, order: int, flips: Flips, result: Plain) -> None:
        may_hide = self.problem.switches.is_opaque and len(self.sampling.places) > _ONE_RULE
        if not may_hide and not self._leaps(flips):
            return
        change = (result @ direction(self.theta))[None]
        # QUADPACK takes a jump near a simple fraction of its range to be there, so it never moves.
        # A cut at an odd share of the range changes those fractions.
        for share in (1 / np.e, 2 / np.pi):
            below = functools.partial(self._moved, order - 1, self._inside(share))
            if self.problem.check_hidden_jumps(below, self.theta, change):
                return

    def _inside(self, share: float) -> float:
        if len(self.ends) == 2:
            return float(self.low + share * self.span)
        return float(self.high - share if np.isfinite(self.high) else sum(self.ends) + share)

    def _moved(self, order: int, cut: float, theta: Plain) -> tuple[Plain, Plain]:
        a, b = (self.low, self.high)[:: int(self.sign)]
        moved = Quadrature(self.problem, self.sampling, a, b, theta, self.fixed)
        found = moved._of_order(order, moved.flips(order), cut)[None]
        return found, 1e-9 * (np.abs(found) + 0.1)

    def _of_order(self, order: int, flips: Flips, *cuts: float) -> Plain:
        total = np.sum(self._pieces(order, [x for x, _ in flips], *cuts), axis=0)
        switches = self.problem.kinks if order > 1 else self.problem.switches
        for ends in flips if order else ():
            points = self.point(ends[0]), self.point(ends[1])
            flip = switches.flip(*points)
            if flip is None or not flip.moves or ends[0] <= self.low or ends[1] >= self.high:
                continue  # `is_tied` sees to one at an end
            if any(self.jumps(*points, k, 1e-9) for k in range(order + (order > 1))):
                if self.sampling.options.get("weight"):
                    raise NoRuleError(
                        "quad has no derivative rule for a jump that moves, under a weight. "
                        "Integrate a function that includes the weight."
                    )
                crossing = Crossing(self.problem, flip, *points, order)
                area = functools.partial(crossing, np.zeros(len(total)))
                total = total + _derivative(area, order)(self.theta)
        return self.sign * total  # type: ignore[no-any-return]

    def _pieces(self, order: int, flips: list[float], *cuts: float) -> list[Plain]:
        options = dict(self.sampling.options)
        points = options.pop("points")
        inner = [*flips, *cuts, *self._crowded, *(() if points is None else points)]
        inner = [] if options.get("weight") else inner
        edges = [self.low, *sorted({x for x in inner if self.low < x < self.high}), self.high]
        integrand = functools.cache(lambda x: self.at(order, self.point(x)))
        zero = np.zeros((np.size(self.sampling.value), *(self.theta.size,) * order))
        spans = [ends for ends in itertools.pairwise(edges) if ends[0] != ends[1]]
        return [zero, *[self._smooth(integrand, *ends, zero.shape, options) for ends in spans]]

    def _smooth(self, f: Function, a: float, b: float, shape: Any, options: Arguments) -> Plain:
        if b - a < 1e-13 * max(abs(a), abs(b)) < np.inf:
            return np.zeros(shape)
        tight = options | {k: min(options[k], 1e-10) for k in ("epsabs", "epsrel")}
        tight |= {"limit": max(options["limit"], 200), "full_output": True}
        result = np.empty(shape)
        for i in np.ndindex(shape):
            result[i], error, *rest = integrate.quad(lambda x, i=i: f(x)[i], a, b, **tight)
            allowed = max(options["epsabs"], max(options["epsrel"], 1e-8) * abs(result[i]), 1e-13)
            diverges = len(rest) > 1 and ("divergent" in rest[1] or not error <= allowed)
            if diverges or not np.isfinite(result[i]):
                raise self.problem.failed(rest[1] if diverges else "it is not finite")
        return result

    def _check_agreement(self, flips: Flips) -> None:
        pieces = self._pieces(0, [x for x, _ in flips])
        known, accurate = self.sampling.value, self.sign * np.sum(pieces, axis=0)
        allowed = 0.02 * sum(map(np.abs, pieces)) + 10 * self.sampling.error
        if np.any(is_off := np.abs(known - accurate) > allowed):
            k = np.argmax(is_off)
            raise self.problem.disagrees(
                f"it is {known[k]:.6g} and not {accurate[k]:.6g}", "Give it the jumps as points=."
            )

    def _tell_of_ties(self, order: int) -> None:
        """A tie that holds at an arbitrary place is a special case, and no passing instant."""
        x, v = np.float64(self._inside(0.2**0.5)), direction(self.theta)

        def along(f: Function) -> Function:
            return lambda theta: jvp(f, (theta,), (v,))[1]

        f: Function = lambda theta: self.problem.slope(x, NO_STATE, theta, self.fixed)  # noqa: E731
        for _ in range(order):
            f = along(f)
        with np.errstate(all="ignore"):
            f(self.theta)
