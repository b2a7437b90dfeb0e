"""The states of an initial value problem at given times, as primitives of every order.

`states` is a function of `theta`, `_push` and `_pull` are its products with a vector, and the
derivatives of those are products one level up.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk
from gradrules.core.values import Handle, Plain
from gradrules.decorators import grad, primitive
from gradrules.errors import NoRuleError
from gradrules.operators.api import jvp, vjp
from gradrules.rules.scipy.integrate.call_log import CallLog
from gradrules.rules.scipy.integrate.carriers import AllDirections, OneDirection, is_small
from gradrules.rules.scipy.integrate.flow import Flow, halves
from gradrules.rules.scipy.integrate.problem import NUDGE, direction, trying_points
from gradrules.rules.scipy.integrate.trajectory import Course, Trajectory
from gradrules.traces.watchful import unwatched

_KEPT = 4  # solves: two sides of a tie, at two levels


class Record(Handle):
    """The user's solve, with the accurate ones that have been made of it."""

    def __init__(self, course: Course, last: float, size: int, log: CallLog) -> None:
        self.course, self.size, self.log = course, size, log
        self.dense: Any = None  # its interpolant, if that was asked for
        self.direction: Any = 1.0  # in which a tie is parted
        self.last = last  # the time that it reached
        self.solves: dict[tuple[int, bytes], _Solve] = {}


class Ivp(NamedTuple):
    """An initial value problem, as the primitives below are given it."""

    flow: Flow
    record: Record
    fixed: list[Any]
    times_move: bool = False  # those at which the states are wanted

    def solve(self, level: int, theta: Plain) -> _Solve:
        solves, key = self.record.solves, (level, theta.tobytes())
        solves[key] = found = solves.pop(key, None) or _Solve(self, level, theta.copy())
        if len(solves) > _KEPT:
            del solves[next(iter(solves))]
        return found


class _Solve:
    """An accurate solve at one level. It has all the sensitivities if those are cheap."""

    def __init__(self, ivp: Ivp, level: int, theta: Plain) -> None:
        self._ivp, self._level, self._theta = ivp, level, theta
        self._has_all = is_small(ivp.record.size << level, theta.size)
        self._pulls = 0
        self._columns: list[Trajectory] = []
        self.trajectory = self._along(direction(theta), theta, self._has_all)
        course, last = ivp.record.course, ivp.record.last
        samples = course.start + (last - course.start) * np.array([0.23, 0.37, 0.61, 0.83, 1])
        found = self.trajectory.states(samples)
        if level or not ivp.flow.switches.is_straight:
            for i in (1, 3):
                self._tell_of_ties(samples[i], found[i])
        if ivp.flow.switches.is_opaque or self.trajectory.has_leapt:
            self._check_hidden_jumps(samples, found)

    def _along(self, v: Plain, theta: Plain, has_all: bool = False) -> Trajectory:
        flow, record, fixed, _ = self._ivp
        kind = AllDirections if has_all else OneDirection
        return Trajectory(
            kind(flow, self._level, theta, fixed, record.course.is_stiff, v), record.course
        )

    def _tell_of_ties(self, t: float, state: Plain) -> None:
        """A tie that holds at an arbitrary time is a special case, and no passing instant."""
        carrier = self.trajectory.carrier
        slope = self._ivp.flow.at(self._level, np.float64(t), self._ivp.fixed, is_watched=True)
        y, change = state[:, 0], carrier.along(state)
        with np.errstate(all="ignore"):
            jvp(lambda k: slope(y + k * change, self._theta + k * carrier.v), (0.0,), (1.0,))

    def _check_hidden_jumps(self, times: Plain, found: Plain) -> None:
        carrier, (flow, record, fixed, _) = self.trajectory.carrier, self._ivp
        course = record.course
        if self.trajectory.has_leapt and course.is_stiff and course.rtol > 1e-9:
            # The errors of a stiff solve, at its looser tolerance, would drown the difference.
            course = course._replace(rtol=1e-9, atol=course.atol * 1e-9 / course.rtol)

        def solve(theta: Plain) -> tuple[Plain, Plain]:
            trajectory = self.trajectory
            if course is not record.course or np.any(theta != self._theta):
                still = OneDirection(flow, self._level, theta, fixed, course.is_stiff, 0 * theta)
                trajectory = Trajectory(still, course)
            states = trajectory.states(times)[..., 0]
            return states, 10 * trajectory.rtol * np.abs(states)

        flow.check_hidden_jumps(solve, self._theta, carrier.along(found))

    def _tell_of_kinks(self, times: Plain) -> None:
        if self._level == 1 and self.trajectory.is_at_kink(times, self._ivp.record.direction):
            self._ivp.flow.tell_of_kink("the start or an output time")

    def push(self, times: Plain, v: Plain) -> Any:
        self._tell_of_kinks(times)
        if self._has_all:
            return self.trajectory.states(times)[..., 1:] @ v
        size = np.max(np.abs(v / self.trajectory.carrier.v), initial=0)
        if not 0 < size < np.inf:
            return np.full((len(times), self._ivp.record.size << self._level), size * 0.0)
        return size * self._along(v / size, self._theta).states(times)[..., 1]

    def pull(self, times: Plain, g: Plain) -> Any:
        self._tell_of_kinks(times[g.any(axis=1)])
        if self._has_all:
            return np.tensordot(g, self.trajectory.states(times)[..., 1:], 2)
        if not g.any():
            return np.zeros_like(self._theta)
        # The rows of a Jacobian are pulled one by one, until its columns would have been cheaper.
        self._pulls += 1
        if self._pulls <= self._theta.size:
            return self.trajectory.pull(times, g)
        sizes = np.abs(self.trajectory.carrier.v)
        self._columns = self._columns or [self._along(v, self._theta) for v in np.diag(sizes)]
        return np.array([np.vdot(g, each.states(times)[..., 1]) for each in self._columns]) / sizes


@primitive
def nudge(ivp: Ivp, theta: Any, times: Any) -> Any:
    """The move of the parameters that parts coinciding switches, or zeros if there are none."""
    trajectory = ivp.solve(0, theta).trajectory
    ivp.record.direction = trajectory.carrier.v
    return NUDGE * trajectory.is_tied(times) * trajectory.carrier.v


@primitive
def states(ivp: Ivp, level: int, theta: Any, times: Any) -> Any:
    """A row for each time."""
    if level:
        theta, v = halves(theta)
        return np.hstack(
            [states(ivp, level - 1, theta, times), _push(ivp, level - 1, theta, times, v)]
        )
    return ivp.solve(0, theta).trajectory.states(times)[..., 0]


@primitive
def _push(ivp: Ivp, level: int, theta: Any, times: Any, v: Any) -> Any:
    return ivp.solve(level, theta).push(times, v)


@primitive
def _pull(ivp: Ivp, level: int, theta: Any, times: Any, g: Any) -> Any:
    return ivp.solve(level, theta).pull(times, g)


@primitive
def _slopes(ivp: Ivp, level: int, theta: Any, times: Any, rows: Any) -> Any:
    value = ivp.flow.prepared(ivp.flow.value, level)
    with trying_points():
        found = [value(t, z, theta, ivp.fixed) for t, z in zip(times, rows, strict=True)]
    return np.reshape(found, rows.shape)


def _in_time(ivp: Ivp, level: int, theta: Any, times: Any) -> Any:
    return _slopes(ivp, level, theta, times, states(ivp, level, theta, times))


@grad(of=states)
def _states_rule(ivp: Ivp, level: int, theta: Any, times: Any) -> Any:
    def pullback(g: Any) -> Any:
        across = Thunk(lambda: _pull(ivp, level, theta, times, g))
        return None, None, across, Thunk(lambda: np.sum(g * _in_time(ivp, level, theta, times), 1))

    return states(ivp, level, theta, times), pullback


@grad(of=states, mode="forward")
def _states_forward(ivp: Ivp, level: int, theta: Any, times: Any) -> Any:
    def pushforward(_: object, __: object, across: Any, along: Any) -> Any:
        change = _push(ivp, level, theta, times, across)
        if ivp.times_move:
            change = change + along[:, None] * _in_time(ivp, level, theta, times)
        return change

    return states(ivp, level, theta, times), pushforward


def _of_a_product(ivp: Ivp, level: int, theta: Any, times: Any, v: Any, g: Any) -> tuple[Any, Any]:
    """The derivatives of `g @ jacobian @ v` in the parameters and in the times."""

    # The level above is solved for a direction of the parameters' own size.
    size = stop_gradient(np.max(np.abs(v) / np.where(theta == 0, 1, np.abs(theta)), initial=0))
    size = np.where(size > 0, size, 1)
    both = np.concatenate([theta, v / size])

    def across() -> Any:
        seeds = np.concatenate([np.zeros(g.shape), g], axis=1)
        return size * halves(_pull(ivp, level + 1, both, times, seeds))[0]

    def along() -> Any:
        return size * np.sum(g * halves(_in_time(ivp, level + 1, both, times))[1], axis=1)

    return across, along


@grad(of=_push)
def _push_rule(ivp: Ivp, level: int, theta: Any, times: Any, v: Any) -> Any:
    def pullback(g: Any) -> Any:
        back = Thunk(lambda: _pull(ivp, level, theta, times, g))
        return None, None, *map(Thunk, _of_a_product(ivp, level, theta, times, v, g)), back

    return _push(ivp, level, theta, times, v), pullback


@grad(of=_pull)
def _pull_rule(ivp: Ivp, level: int, theta: Any, times: Any, g: Any) -> Any:
    def pullback(v: Any) -> Any:
        forth = Thunk(lambda: _push(ivp, level, theta, times, v))
        return None, None, *map(Thunk, _of_a_product(ivp, level, theta, times, v, g)), forth

    return _pull(ivp, level, theta, times, g), pullback


@grad(of=_pull, mode="forward")
def _pull_forward(ivp: Ivp, level: int, theta: Any, times: Any, g: Any) -> Any:
    def pushforward(_: object, __: object, across: Any, along: Any, more: Any) -> Any:
        change = _pull(ivp, level, theta, times, more)
        change = change + _of_a_product(ivp, level, theta, times, across, g)[0]()
        if ivp.times_move:
            back = vjp(lambda theta: _in_time(ivp, level, theta, times), theta)[1]
            change = change + back(along[:, None] * g)[0]
        return change

    return _pull(ivp, level, theta, times, g), pushforward


@grad(of=_slopes)
def _slopes_rule(ivp: Ivp, level: int, theta: Any, times: Any, rows: Any) -> Any:
    def slopes(theta: Any, times: Any, rows: Any) -> Any:
        value = functools.partial(ivp.flow.value, level, theta=unwatched(theta), fixed=ivp.fixed)
        return np.stack([value(times[i], rows[i]) for i in range(len(times))])

    def pullback(g: Any) -> Any:
        return None, None, *vjp(slopes, theta, times, rows)[1](g)

    return _slopes(ivp, level, theta, times, rows), pullback


@primitive
def instants(ivp: Ivp, which: int, theta: Any, near: Any) -> Any:
    """The accurate times of an event, from those that the user's solve found."""
    return np.array([_instant(ivp, which, theta, t) for t in near])


def _instant(ivp: Ivp, which: int, theta: Plain, near: float) -> float:
    """The last time before the event's sign changes, since the slope may change with it."""
    trajectory, course = ivp.solve(0, theta).trajectory, ivp.record.course

    def sign(t: float) -> Any:
        times = np.array([t])
        return np.sign(
            ivp.flow.events(which, times, trajectory.states(times)[..., 0], theta, ivp.fixed)
        )

    here, (first, last) = sign(near), sorted((course.start, course.end))
    for width in abs(near - course.start) * 0.1 * 4.0 ** np.arange(-18, 1):
        for other in np.clip(near + course.sign * np.array([-width, width]), first, last):
            if sign(other) != here:
                low, high = sorted((near, other), key=lambda t: course.sign * t)
                before = sign(low)
                while low != (middle := (low + high) / 2) != high:
                    low, high = (middle, high) if sign(middle) == before else (low, middle)
                return float(low)
    if not here:
        return near
    raise ivp.flow.disagrees(f"that has no event near t = {near:.6g}", "Tighten rtol and atol.")


@grad(of=instants)
def _instants_rule(ivp: Ivp, which: int, theta: Any, near: Any) -> Any:
    times = instants(ivp, which, theta, near)

    def values(theta: Any, times: Any) -> Any:
        return ivp.flow.events(which, times, states(ivp, 0, theta, times), theta, ivp.fixed)

    def pullback(g: Any) -> Any:
        rates = vjp(lambda times: values(theta, times), times)[1](np.ones(len(times)))[0]
        if np.any(rates == 0):
            raise NoRuleError(
                "an event of solve_ivp has no slope in time where it happens, so its time has no "
                "derivative. Let its function pass through zero, as a difference does."
            )
        return None, None, vjp(lambda theta: values(theta, times), theta)[1](-g / rates)[0], None

    return times, pullback
