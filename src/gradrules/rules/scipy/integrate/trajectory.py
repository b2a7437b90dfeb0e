"""An accurate solve with its sensitivities, which looks wherever the user's solve looked."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.values import Function, Plain
from gradrules.errors import GradRulesError, NoRuleError
from gradrules.operators.api import vjp
from gradrules.rules.scipy.integrate.carriers import OneDirection
from gradrules.rules.scipy.integrate.collocation import (
    ERROR_PER_DEFECT,
    NODES,
    STAGES,
    Interval,
    NewtonMatrix,
    combined,
    pull_stages,
    slope_weights,
    weights,
)
from gradrules.rules.scipy.integrate.crossing import Crossing, is_tied
from gradrules.rules.scipy.integrate.flow import halves, lifted
from gradrules.rules.scipy.integrate.problem import NUDGE, trying_points
from gradrules.rules.scipy.integrate.switches import Point

_VISITS_IN_A_STEP = 12  # at most so many of the times that the user's solve looked at
_BEYOND = 0.02  # of a step: its polynomial still holds so far past its end
_MAX_STALLS = 100  # steps or switches in a row that get nowhere
_AT_START = slope_weights(0.0)


class Course(NamedTuple):
    """What the user's solve was asked, and what it saw."""

    start: float
    end: float
    visited: Plain  # the times at which it called the function, in its order
    rtol: float
    atol: Plain
    largest: float  # of the states
    is_stiff: bool

    @property
    def sign(self) -> int:
        return -1 if self.end < self.start else 1


@dataclasses.dataclass
class Piece:
    """A polynomial, which holds until the next piece starts."""

    step: Interval
    nodes: Plain
    # A solved step has the Jacobian that served it. Any other is a tangent line, after a map.
    is_solved: bool
    jacobian: Any = None
    entry: tuple[Function, Plain] | None = None  # with the state that it was given

    def place(self, t: Any) -> Any:
        return (t - self.step.start) / self.step.length

    def at(self, t: Any) -> Any:
        return self.nodes[0] + combined(weights(self.place(t)), self.nodes - self.nodes[0])

    def slope(self, t: float) -> Plain:
        return combined(slope_weights(self.place(t)), self.nodes - self.nodes[0]) / self.step.length


class Trajectory:
    """A solution and its sensitivities, in pieces. It is solved only as far as it is asked."""

    def __init__(self, carrier: OneDirection, course: Course) -> None:
        self.carrier, self.flow, self._course = carrier, carrier.flow, course
        self._switches = self.flow.kinks if carrier.level else self.flow.switches
        self._pieces: list[Piece] = []
        self._flips: list[float] = []
        self._longest = 0.0  # of the steps
        self.has_leapt = False  # the slope jumped where no decision flipped, as `v / abs(v)` does
        self._reach = max(abs(course.start), abs(course.end)) or 1.0
        self._span = abs(course.end - course.start) or self._reach
        self._resolution = 1e-15 * self._reach
        # This bounds the error between steps. That at their ends, which adds up, is far smaller.
        self.rtol = min(max(10 * course.rtol, 1e-11), 1e-5 if course.is_stiff else 1e-8)
        self._t, self._h = course.start, 0.01 * self._span
        entry = self.flow.entry(carrier.level, carrier.fixed)
        with trying_points():
            state = carrier.through(entry, np.zeros((0, 1 + carrier.steps.size)))
            if not np.all(np.isfinite(state)):
                raise self.flow.failed("that of its first state is not finite")
            self._n = len(state) >> carrier.level
            atol = course.atol * self.rtol / course.rtol
            largest = self.rtol * (course.largest or np.inf)
            atol = np.clip(atol, 1e-20 * min(largest, 1), largest)
            self._atol = np.resize(atol, len(state))[:, None]
            self._largest, self._steepest = np.abs(state), np.zeros_like(state)
            self._restart(state, (entry, np.zeros(0)))
            self.flow.switches.sides(self._point(self._t, state))

    @property
    def largest(self) -> Plain:
        """Of each state so far."""
        return self._largest[:, 0]

    def states(self, times: Plain) -> Plain:
        found = np.empty((len(times), *self._largest.shape))
        for k, rows in self._by_piece(times):
            found[rows] = self._pieces[k].at(times[rows])
        return found

    def _by_piece(self, times: Plain) -> Iterator[tuple[int, Plain]]:
        """The index of each piece that holds some of the times, with their positions."""
        sign = self._course.sign
        last = min(np.max(sign * times, initial=-np.inf), sign * self._course.end)
        if sign * self._t < last:
            with trying_points():
                self._solve_until(last)
        starts = [sign * piece.step.start for piece in self._pieces]
        owners = np.maximum(np.searchsorted(starts, sign * times, "right") - 1, 0)
        order = np.argsort(owners, kind="stable")
        if len(times):
            for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
                yield owners[rows[0]], rows

    def _point(self, t: float, state: Plain) -> Point:
        theta = self.carrier.theta
        level_zero = theta[: theta.size >> self.carrier.level]
        return np.float64(t), state[: self._n, 0], level_zero, self.carrier.fixed

    def _point_on(self, piece: Piece, t: float) -> Point:
        return self._point(t, self._state if t == self._t else piece.at(t))

    def _restart(self, state: Plain, entry: tuple[Function, Plain] | None) -> None:
        """Go on from this state. Its tangent line holds until the next step is solved."""
        slope = self.carrier.slope(self._t, state)
        slope = np.where(np.isfinite(slope), slope, 0)  # as the slope in `n` of `t**n` at zero
        step = Interval(self._t, self._course.sign * self._h)
        nodes = state + np.multiply.outer(step.length * NODES, slope)
        self._pieces.append(Piece(step, nodes, False, entry=entry))
        self._state, self._slope = state, slope

    def _allowed(self, state: Plain) -> Any:
        """The error that each entry may have, where the state's sizes are these."""
        sizes = np.maximum(self._largest, state)
        scale = sizes[:, :1] + self._atol / self.rtol
        # A sensitivity has no units of its own, so it is measured against its fellows too.
        fellows = 1e-3 * self.rtol * scale * np.max(sizes[:, 1:] / scale, axis=0)
        floor = np.maximum(self._atol / self.carrier.steps, fellows)
        return self.rtol * state + np.concatenate([self._atol, floor], axis=1)

    def _solve_until(self, last: float) -> None:
        course, sign, stalls = self._course, self._course.sign, 0
        visited = sign * course.visited
        while sign * self._t < last:
            before = self._t
            ahead = np.searchsorted(visited, sign * before, "right") + _VISITS_IN_A_STEP
            limit = course.visited[ahead] if ahead < len(course.visited) else course.end
            length = min(abs(course.end - before), max(abs(limit - before), 1e-9 * self._span))
            length = length if length < 1.05 * self._h else self._h
            self._advance(
                course.end if length == abs(course.end - before) else before + sign * length
            )
            has_stalled = abs(self._t - before) <= 1e-12 * abs(before - course.start)
            stalls = stalls + 1 if has_stalled else 0
            if stalls > _MAX_STALLS or self._h < 1e-40 * self._span:
                raise self._stuck()

    def _stuck(self) -> GradRulesError:
        if self._flips and abs(self._flips[-1] - self._t) <= 1e-6 * self._span:
            return NoRuleError(
                f"at t = {self._t:.6g}, the solution of {self.flow.call.name} slides along a "
                "switch of its function, which pushes it back from both sides. That has no "
                "derivative rule. Smooth the switch, with np.tanh for example."
            )
        return self.flow.failed(f"its steps shrank to nothing at t = {self._t:.6g}")

    def _advance(self, end: float) -> None:
        """Try a step that ends no later than `end`, or cross a switch that is at hand."""
        start, latest = self._t, self._pieces[-1]
        trusted = max(_BEYOND * abs(latest.step.length) * latest.is_solved, 100 * self._resolution)
        if (ahead := self._first_switch(latest, start, end)) is not None:
            if abs(ahead[0] - start) <= trusted:
                return self._cross(latest, *ahead)
            end = start + (1 - _BEYOND / 2) * (ahead[0] - start)
        if abs(end - start) <= 100 * self._resolution and end == self._course.end:
            self._t = end
        elif (piece := self._solved(Interval(start, end - start), latest)) is not None:
            self._pieces.append(piece)
            self._note_leap(piece)
            self._t, self._state, self._slope = end, piece.nodes[-1], piece.slope(end)
            self._largest = np.maximum(self._largest, np.abs(self._state))
            self._steepest = np.maximum(self._steepest, np.abs(self._slope))
            if (passed := self._first_switch(piece, start, end, self._flips)) is not None:
                self._cross(piece, *passed)

    def _note_leap(self, piece: Piece) -> None:
        """A jump is only passed by a step so short that all its change of slope is negligible."""
        length = abs(piece.step.length)
        self._longest = max(self._longest, length)
        if self._h < 0.02 * self._longest:
            change = piece.slope(piece.step.start + piece.step.length) - self._slope
            rate = np.max((np.abs(change) / self._allowed(self._largest))[: self._n, 0])
            self.has_leapt |= bool(rate * length < 300 and rate * self._span > 1e4)

    def _solved(self, step: Interval, latest: Piece) -> Piece | None:
        """The step, if it is accurate. Either way the next one's length is chosen."""
        first, guess, length = self._state, latest.at(step.times), abs(step.length)
        if length > 8 * abs(latest.step.length):  # too far for its polynomial
            guess = first + np.multiply.outer(step.times - step.start, self._slope)
        sizes = np.abs(first)
        try:
            allowed = self._allowed(np.maximum(sizes, np.abs(guess[0])))
            stages, jacobian = self.carrier.stages(step, first, guess, allowed)
        except (ArithmeticError, ValueError):  # the step left the function's domain
            if length < 1e-12 * self._span:
                raise
            stages = None
        excess = np.nan
        if stages is not None:
            nodes = np.concatenate([first[None], stages])
            defect = step.length * self._slope - combined(_AT_START, nodes - first)
            allowed = self._allowed(np.maximum(sizes, np.abs(stages[-1])))
            excess = ERROR_PER_DEFECT * np.max(np.abs(defect) / allowed)
        factor = 0.85 * max(excess, 1e-5) ** (-1 / (STAGES + 1)) if excess < np.inf else 0.4
        is_cut_short = excess <= 1 and length < 0.9 * self._h and factor > 1
        self._h = max(length * max(factor, 0.1), self._h * is_cut_short)
        return Piece(step, nodes, True, jacobian) if excess <= 1 else None

    def _first_switch(
        self, piece: Piece, start: float, end: float, flips: list[float] | None = None
    ) -> tuple[float, float] | None:
        """A flip that the state decides counts only if the slope jumps, as noise may cause it."""
        if self._switches.is_straight:
            return None

        along = functools.partial(self._point_on, piece)
        for ends in self._switches.crossings(along, (start, end), self._resolution):
            flip = self._switches.flip(*map(along, ends))
            if flip is not None and (not flip.reads_state or self._jumps(piece, *ends)):
                return ends
            if flips is not None:
                flips.append(ends[0])
        return None

    def _jumps(self, piece: Piece, before: float, after: float) -> bool:
        """Under a second derivative, one of the sensitivities' slopes matters too."""
        columns = slice(None if self.carrier.level else 1)
        a, b = (self.carrier.slope(t, piece.at(t))[:, columns] for t in (before, after))
        negligible = self._allowed(np.zeros_like(self._state)) / self._span + 1e-9 * self._steepest
        return bool(np.any(np.abs(a - b) > negligible[:, columns] + 1e-9 * np.abs(a)))

    def _cross(self, piece: Piece, before: float, after: float) -> None:
        """Start again just after a flip, with the sensitivities carried across any jump."""
        points = self._point_on(piece, before), self._point_on(piece, after)
        state, entry = piece.at(after), None
        flip = self._switches.flip(*points)
        is_at_start = abs(before - self._course.start) <= self._resolution  # `is_tied` sees to it
        if (
            flip is not None
            and flip.moves
            and not is_at_start
            and self._jumps(piece, before, after)
        ):
            level = self.carrier.level
            entry = lifted(Crossing(self.flow, flip, *points, level + 1), level), state[:, 0]
            state = self.carrier.through(entry[0], state)
        self._t = after
        self._flips.append(after)
        self._restart(state, entry)

    def is_tied(self, times: Plain) -> bool:
        """Whether a switch is at the start, at one of these times or at another switch."""
        if self.flow.switches.is_straight:
            return False
        carrier, places = self.carrier, [self._course.start, *times]
        known = dict(zip(places, self.states(np.array(places)), strict=True))
        value = self.flow.prepared(self.flow.value, 0)

        def along(t: float, k: float) -> Point:
            state = known[t] if t in known else self.states(np.array([t]))[0]
            moved = state[:, 0] + k * carrier.along(state)
            return np.float64(t), moved, carrier.theta + k * carrier.v, carrier.fixed

        def jumps(a: Point, b: Point) -> bool:
            usual = self._steepest[:, 0] + self._atol[:, 0] / self.rtol / self._span
            return bool(np.any(np.abs(value(*a) - value(*b)) > 1e-5 * usual))

        with trying_points():
            return is_tied(self.flow, along, places, self._flips[:], jumps, self._span)

    def is_at_kink(self, times: Plain, sizes: Plain) -> bool:
        """At level 1: whether its tangent moves a switch across the start or these times."""
        if self._switches.is_straight:
            return False
        places, fixed = np.array([self._course.start, *times]), self.carrier.fixed
        (theta, v), value = halves(self.carrier.theta), self.flow.prepared(self.flow.value, 1)
        # Well past the nudge that has parted a tie. `sizes` are the parameters' before it.
        moves = np.array([-100, 100]) * NUDGE / (np.max(np.abs(v / sizes), initial=0) or 1)
        with trying_points():
            for t, y, change in zip(places, *halves(self.states(places)[..., 0]), strict=True):
                ends = [(t, y + k * change, theta + k * v, fixed) for k in moves]
                sides = list(map(self._switches.sides, ends))
                if None not in sides and sides[0] != sides[1]:
                    a, b = (value(t, np.r_[z, change], np.r_[p, v], fixed) for _, z, p, _ in ends)
                    if np.any(np.abs(a - b) > 1e-4 * (self._steepest[:, 0] + np.abs(a))):
                        return True
        return False

    def pull(self, times: Plain, cotangents: Plain) -> Plain:
        """The parameters' cotangent from the states', by the transpose of each step."""
        seeds = {
            k: weights(self._pieces[k].place(times[rows])).T @ cotangents[rows]
            for k, rows in self._by_piece(times)
        }
        theta, fixed = self.carrier.theta, self.carrier.fixed
        total, later = np.zeros_like(theta), np.zeros(len(self._state))
        pulled = self.flow.prepared(self.flow.pulled, self.carrier.level)
        sizes = self._largest[:, 0] + self._atol[:, 0] / self.rtol, np.abs(self.carrier.v)

        def pullback(t: float, state: Plain, g: Plain) -> Any:
            in_state, in_parameters = pulled(t, state[:, 0], g, theta, fixed)
            if not np.isfinite(in_state.sum()):  # which does no harm in a state that does not move
                is_still = np.abs(state[:, 1]) <= self._atol[:, 0]
                in_state = np.where(is_still & ~np.isfinite(in_state), 0, in_state)
            return in_state, in_parameters

        with trying_points():
            for k in range(max(seeds, default=-1), -1, -1):
                piece, g = self._pieces[k], seeds.get(k, 0.0)
                end = self._pieces[min(k + 1, len(self._pieces) - 1)].step.start
                g = g + np.outer(weights(piece.place(end)), later)
                if piece.is_solved:
                    newton = NewtonMatrix(piece.jacobian, piece.step.length)
                    stages = piece.nodes[1:]
                    found = pull_stages(
                        pullback, piece.step, stages, g[1:], newton, sizes, self.rtol
                    )
                    if found is None:
                        raise self.flow.failed(f"its adjoint is not found at t = {end:.6g}")
                    later, total = g[0] + found[0], total + found[1]
                elif piece.entry is None:
                    later = g.sum(axis=0)
                else:
                    later, more = vjp(*piece.entry, theta)[1](g.sum(axis=0))
                    total = total + more
        return total
