"""`solve_ivp` and `odeint`: the user's own numbers, with the derivatives of an accurate solve."""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any

import numpy as np
from scipy import integrate

from gradrules.core.levels import holds_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function, Plain
from gradrules.decorators import primitive
from gradrules.errors import GradRulesError, NoRuleError
from gradrules.rules.scipy._solvers import Arguments, SolverCall, checked, solver
from gradrules.rules.scipy.integrate.flow import Flow
from gradrules.rules.scipy.integrate.problem import (
    as_number,
    as_reals,
    direction,
    from_reals,
    on_both_sides,
    trying_points,
    with_derivative_of,
)
from gradrules.rules.scipy.integrate.states import Ivp, Record, instants, nudge, states
from gradrules.rules.scipy.integrate.trajectory import Course

_ODEINT_TOLERANCE = 1.49012e-8
_ANSWERS = 32  # the most that are kept


class _Log:
    """The times that a function was asked about, and evenly spread answers."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.answers: list[tuple[float, Plain, Plain]] = []
        self._stride = 1

    def watch(self, function: Function, is_time_first: bool) -> Function:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            t, y = args[:2] if is_time_first else args[1::-1]
            is_kept = not len(self.times) % self._stride
            self.times.append(t)
            if not is_kept:
                return function(*args)
            y, slope = np.copy(y), function(*args)
            if y.size == len(y):  # and not the columns of a Jacobian
                self.answers.append((t, y, copy.deepcopy(slope)))
            if len(self.answers) > _ANSWERS:
                self.answers, self._stride = self.answers[::2], 2 * self._stride
            return slope

        return call


def _record(
    ends: Any, log: _Log, rtol: Any, atol: Any, y0: Any, rows: Any, is_stiff: bool
) -> Record:
    start, end, last = map(float, ends)
    visited = np.unique(np.array(log.times, float))
    visited = visited[(visited > min(start, end)) & (visited < max(start, end))]
    y0, rows = as_reals(y0), np.abs(rows)
    largest = float(np.max(rows, initial=np.max(np.abs(y0), initial=0), where=np.isfinite(rows)))
    rtol, atol = max(float(np.max(rtol)), 1e-14), np.resize(np.array(atol, float), y0.size)
    visited = visited[::-1] if end < start else visited
    record = Record(Course(start, end, visited, rtol, atol, largest, is_stiff), last, y0.size)
    record.answers = log.answers
    return record


def _check_answers(ivp: Ivp, theta: Plain) -> None:
    """The derivative calls fresh copies of the function, which remember no earlier call."""
    course, flow = ivp.record.course, ivp.flow
    value, largest = flow.prepared(flow.value, 0), ivp.solve(0, theta).trajectory.largest
    negligible = (1e-4 * largest + course.atol) / (abs(course.end - course.start) or 1)
    for t, y, slope in ivp.record.answers:
        t, y, slope = np.float64(t), as_reals(y, flow.is_complex), as_reals(slope, flow.is_complex)
        allowed = negligible + 1e-3 * np.abs(slope)
        with trying_points():
            if not np.any(np.abs((found := value(t, y, theta, ivp.fixed)) - slope) > allowed):
                continue
            # Single precision, or another order of the arithmetic, may show or even flip a switch.
            near = [value(t + k * t, y + k * direction(y), theta, ivp.fixed) for k in (-1e-6, 1e-6)]
            is_off = np.abs(found - slope) > allowed + 2 * np.ptp([found, *near], axis=0)
        if np.any(is_off):
            raise NoRuleError(
                f"the function given to {flow.call.name} depends on its earlier calls: at "
                f"t = {t:.6g}, a fresh copy of it gives another slope than it gave the solver. "
                "Let it depend only on its arguments. For a switch that stays on, stop at a "
                "terminal event and solve again from there. Draw random numbers beforehand."
            )
    ivp.record.answers = []  # once is enough


def _check_agreement(ivp: Ivp, theta: Plain, times: Plain, rows: Plain) -> None:
    """A solver's error grows well past its tolerance, mostly as a shift in time."""
    course, flow = ivp.record.course, ivp.flow
    if np.any(course.sign * (times - course.start) < 0) or np.any(
        course.sign * (times - ivp.record.last) > 0
    ):
        raise NoRuleError(
            "the dense output of solve_ivp has no derivative outside the span that was solved, "
            "where it only extends a polynomial. Solve over a longer span."
        )
    _check_answers(ivp, theta)
    rows = np.reshape([as_reals(row, flow.is_complex) for row in rows], (len(times), -1))
    solve = ivp.solve(0, theta)
    accurate, share = solve.trajectory.states(times)[..., 0], min(0.1, 10 * course.rtol**0.5)
    allowed = share * solve.trajectory.largest + 100 * course.atol
    value = flow.prepared(flow.value, 0)
    for i in np.flatnonzero(~np.all(np.abs(rows - accurate) <= allowed, axis=1)):
        with trying_points():
            slope = np.fmax(
                *[np.abs(value(times[i], y, theta, ivp.fixed)) for y in (rows[i], accurate[i])]
            )
        shift = share / 10 * abs(times[i] - course.start) * slope
        if np.any(is_off := ~(np.abs(rows[i] - accurate[i]) <= allowed + shift)):
            k = np.argmax(is_off)
            raise flow.disagrees(
                f"at t = {times[i]:.6g}, y[{k}] is {rows[i, k]:.6g} and not {accurate[i, k]:.6g}",
                "Tighten rtol and atol, or limit its steps with max_step, hmax or tcrit.",
            )


@primitive
def _nudge_or_failure(ivp: Ivp, theta: Any, times: Any, converged: Any) -> tuple[Any, bool]:
    """Only a derivative that is used may raise, so that the user can test for success first."""
    try:
        return (nudge(ivp, theta, times), False) if converged else (0 * theta, True)
    except GradRulesError:
        return 0 * theta, True


def _raise_failure(ivp: Ivp, theta: Plain, times: Plain, converged: Any) -> None:
    if converged:
        nudge(ivp, theta, times)
    raise ivp.flow.call.unconverged()


@dataclasses.dataclass
class _Deriver:
    """Gives the parts of a result their derivatives."""

    ivp: Ivp
    theta: Any
    converged: Any

    @staticmethod
    def of(
        call: SolverCall, values: list[Any], record: Any, converged: Any, y0: Any, start: Any
    ) -> _Deriver:
        flow = Flow(call, values, np.iscomplexobj(as_array(y0)), holds_tracked(start))
        theta, fixed = flow.pack(values)
        return _Deriver(Ivp(flow, record, fixed), theta, converged)

    def rows(self, times: Any, known: Any, event: int | None = None) -> tuple[Any, Any]:
        """The times and the states there. Those of an event are where it happens."""
        times = as_reals(times)
        ivp = self.ivp._replace(times_move=event is not None or holds_tracked(times))
        theta, plain = self.theta, stop_gradient((ivp, self.theta, times))
        if not len(times):
            return times, known
        places = plain[2] if event is None else plain[2][:0]
        step, has_failed = _nudge_or_failure(*plain[:2], places, self.converged)
        if has_failed:
            moving = 0 * (np.sum(theta) + np.sum(times))
            failing = checked(moving, _raise_failure, *plain[:2], places, self.converged)
            return times if event is None else times + failing, known + failing

        def compute(theta: Any) -> list[Any]:
            at = times if event is None else instants(ivp, event, theta, times)
            return [at, states(ivp, 0, theta, at)]

        at, rows = on_both_sides(compute, theta, step)
        rows = from_reals(checked(rows, _check_agreement, *plain, known), ivp.flow.is_complex)
        return times if event is None else with_derivative_of(at, times), with_derivative_of(
            rows, known
        )


@dataclasses.dataclass
class _Dense:
    """`sol.sol`."""

    deriver: _Deriver

    def __call__(self, t: Any) -> Any:
        t = as_array(t)
        if t.ndim > 1:
            raise ValueError("`t` must be a float or a 1-D array.")
        times = as_reals(t, False)
        rows = _interpolate(self.deriver.ivp.record, stop_gradient(times))
        if self.deriver.ivp.flow.call.tracked or holds_tracked(t):
            rows = self.deriver.rows(times, rows)[1]
        return rows.T if t.shape else rows[0]


@primitive
def _interpolate(record: Record, times: Any) -> Any:
    return record.dense(times).T


def _solve_ivp(call: SolverCall, arguments: Arguments) -> tuple[Any, Record]:
    log = _Log()
    result = call.solver(**{**arguments, "fun": log.watch(arguments["fun"], True)})
    ends = [*arguments["t_span"], arguments["t_span"][1]]
    if result.status == 1:
        ends[2] = max(np.concatenate(result.t_events), key=lambda t: abs(t - ends[0]))
    tolerances = arguments.get("rtol", 1e-3), arguments.get("atol", 1e-6)
    record = _record(ends, log, *tolerances, arguments["y0"], np.array(result.y), result.nlu > 0)
    record.dense, result.sol = result.sol, None
    return result, record


@solver(integrate.solve_ivp)
def _ivp(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    result, record = call.run(_solve_ivp, values)
    start, end = map(as_number, arguments["t_span"])
    deriver = _Deriver.of(call, values, record, result.success, arguments["y0"], start)
    if arguments["dense_output"]:
        result.sol = _Dense(deriver)
    if not call.tracked:
        return result
    for k, times in enumerate(result.t_events or ()):
        result.t_events[k], result.y_events[k] = deriver.rows(times, result.y_events[k], k)
    if not len(result.t):
        return result
    if arguments["t_eval"] is None:
        result.t, result.y = _at_own_steps(deriver, result, start, end)
    else:
        if holds_tracked(arguments["t_eval"]):
            result.t = as_reals(arguments["t_eval"])[: len(result.t)]
        result.y = deriver.rows(result.t, result.y.T)[1].T
    return result


def _at_own_steps(deriver: _Deriver, result: Any, start: Any, end: Any) -> tuple[Any, Any]:
    """The steps keep their places within the span, which ends at any terminal event."""
    times, rows, last = result.t, result.y.T, None
    if result.status == 1:
        for at, there in zip(result.t_events, result.y_events, strict=True):
            if len(at) and stop_gradient(at[-1]) == times[-1]:
                end, last = at[-1], there[-1:]
    if holds_tracked((start, end)):
        span = times[-1] - times[0]
        shares = (times - times[0]) / span if span else np.linspace(0, 1, len(times))
        moves = [t - stop_gradient(t) for t in (start, end)]
        times = times + (1 - shares) * moves[0] + shares * moves[1]
    if last is None:
        rows = deriver.rows(times, rows)[1]
    else:
        rows = np.concatenate([deriver.rows(times[:-1], rows[:-1])[1], last])
    return times, rows.T


def _solve_odeint(call: SolverCall, arguments: Arguments) -> Any:
    log = _Log()
    func = log.watch(arguments["func"], arguments["tfirst"])
    y, info = call.solver(**{**arguments, "func": func, "full_output": True})
    converged = "successful" in info["message"] or "Nothing was done" in info["message"]
    ends = np.ravel(arguments["t"])[[0, -1, -1]]
    rtol, atol = (
        _ODEINT_TOLERANCE if x is None else x for x in map(arguments.get, ("rtol", "atol"))
    )
    is_stiff = bool(log.times) and bool(np.any(info["nje"][-1:] > 0))
    record = _record(ends, log, rtol, atol, arguments["y0"], y, is_stiff)
    return y, converged, record, info if arguments["full_output"] else None


@solver(integrate.odeint)
def _odeint(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    y, converged, record, info = call.run(_solve_odeint, values)
    if call.tracked:
        times = as_reals(arguments["t"])
        y = _Deriver.of(call, values, record, converged, y, times).rows(times, y)[1]
    return y if info is None else (y, call.refuse(info, values))
