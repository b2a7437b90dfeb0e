"""`solve_ivp` and `odeint`: the user's own numbers, with the derivatives of an accurate solve."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from scipy import integrate

from gradrules.core.levels import holds_tracked, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.telling import for_check
from gradrules.core.values import Plain
from gradrules.decorators import primitive
from gradrules.errors import GradRulesError, NoRuleError
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy._solvers import Arguments, SolverCall, checked, solver
from gradrules.rules.scipy.integrate.call_log import CallLog
from gradrules.rules.scipy.integrate.flow import Flow
from gradrules.rules.scipy.integrate.problem import (
    as_number,
    as_reals,
    from_reals,
    on_both_sides,
    trying_points,
)
from gradrules.rules.scipy.integrate.states import Ivp, Record, instants, nudge, states
from gradrules.rules.scipy.integrate.trajectory import Course
from gradrules.traces.kinks import note_jump

_ODEINT_TOLERANCE = 1.49012e-8
_FREE_SHARE = 0.01  # of the span: if `max_step` fixes all the other steps, they hardly move


def _record(
    ends: Any, log: CallLog, rtol: Any, atol: Any, y0: Any, rows: Any, is_stiff: bool
) -> Record:
    start, end, last = map(float, ends)
    visited = np.unique(np.array(log.places, float))
    visited = visited[(visited > min(start, end)) & (visited < max(start, end))]
    y0, rows = as_reals(y0), np.abs(rows)
    largest = float(np.max(rows, initial=np.max(np.abs(y0), initial=0), where=np.isfinite(rows)))
    rtol, atol = max(float(np.max(rtol)), 1e-14), np.resize(np.array(atol, float), y0.size)
    visited = visited[::-1] if end < start else visited
    return Record(Course(start, end, visited, rtol, atol, largest, is_stiff), last, y0.size, log)


def _refuse_memory(ivp: Ivp, theta: Plain) -> None:
    course, flow = ivp.record.course, ivp.flow
    value, largest = flow.prepared(flow.value, 0), ivp.solve(0, theta).trajectory.largest
    negligible = (1e-4 * largest + course.atol) / (abs(course.end - course.start) or 1)
    ivp.record.log.refuse_memory(
        lambda t, y: value(t, y, theta, ivp.fixed), negligible, flow.is_complex, flow.call.name
    )


def _check_agreement(ivp: Ivp, theta: Plain, times: Plain, rows: Plain) -> None:
    """Raise unless the user's `rows` are near the accurate ones.

    A solver's error grows well past its tolerance, mostly as a shift in time, which is allowed for.
    """
    course, flow = ivp.record.course, ivp.flow
    if np.any(course.sign * (times - course.start) < 0) or np.any(
        course.sign * (times - ivp.record.last) > 0
    ):
        raise NoRuleError(
            "the dense output of solve_ivp has no derivative outside the span that was solved, "
            "where it only extends a polynomial. Solve over a longer span."
        )
    _refuse_memory(ivp, theta)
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
        if not len(times):
            return times, known
        plain_ivp, plain_theta, plain_times = stop_gradient((ivp, self.theta, times))
        outputs = plain_times if event is None else plain_times[:0]  # an event moves with a switch
        attempt = plain_ivp, plain_theta, outputs, self.converged
        step, has_failed = _nudge_or_failure(*attempt)
        if has_failed:
            failing = checked(0 * (np.sum(self.theta) + np.sum(times)), _raise_failure, *attempt)
            return times if event is None else times + failing, known + failing

        def compute(theta: Any) -> list[Any]:
            at = times if event is None else instants(ivp, event, theta, times)
            return [at, states(ivp, 0, theta, at)]

        at, rows = on_both_sides(compute, self.theta, step)
        rows = checked(rows, _check_agreement, plain_ivp, plain_theta, plain_times, known)
        rows = with_formula(known, from_reals(rows, ivp.flow.is_complex))
        return times if event is None else with_formula(times, at), rows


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
    log = CallLog()
    result = call.solver(**{**arguments, "fun": log.watch(arguments["fun"], 0, 1)})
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
        _note_moving_steps(result.t, result.y, arguments.get("max_step", np.inf))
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
    return times, rows.T.copy("K")


def _note_moving_steps(times: Any, y: Any, max_step: Any) -> None:
    """The derivative leaves out how the solver adapts its steps, so a use of inner ones is told."""
    if len(times) > 2:
        lengths = np.abs(np.diff(for_check(times)))
        is_free = lengths[:-1] < (1 - 1e-6) * for_check(max_step)  # the last one is cut to fit
        they_move = np.sum(lengths[:-1] * is_free) > _FREE_SHARE * np.sum(lengths)
        is_inner = np.pad(np.ones(len(times) - 2, bool), 1)
        note_jump(y, y, is_inner & (they_move | is_tracked(times)), "steps", always=False)


def _solve_odeint(call: SolverCall, arguments: Arguments) -> Any:
    log = CallLog()
    func = log.watch(arguments["func"], *((0, 1) if arguments["tfirst"] else (1, 0)))
    y, info = call.solver(**{**arguments, "func": func, "full_output": True})
    converged = "successful" in info["message"] or "Nothing was done" in info["message"]
    ends = np.ravel(arguments["t"])[[0, -1, -1]]
    rtol, atol = (
        _ODEINT_TOLERANCE if x is None else x for x in map(arguments.get, ("rtol", "atol"))
    )
    is_stiff = bool(log.places) and bool(np.any(info["nje"][-1:] > 0))
    record = _record(ends, log, rtol, atol, arguments["y0"], y, is_stiff)
    return y, converged, record, info if arguments["full_output"] else None


@solver(integrate.odeint)
def _odeint(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    y, converged, record, info = call.run(_solve_odeint, values)
    if call.tracked:
        times = as_reals(arguments["t"])
        y = _Deriver.of(call, values, record, converged, y, times).rows(times, y)[1]
    return y if info is None else (y, call.refuse(info, values))
