"""`quad`, `quad_vec` and `nquad` by Leibniz' rule, with a term for each jump that moves.

The derivative of an integral is another, one order up, which gives every order.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import integrate

from gradrules.core.levels import concrete, holds_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk
from gradrules.core.values import Function, Handle, Plain
from gradrules.decorators import grad, primitive
from gradrules.errors import NoRuleError
from gradrules.operators.api import jacobian, jvp
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.rules.scipy._followed import follow
from gradrules.rules.scipy._solvers import Arguments, SolverCall, as_given, evaluate, extra, solver
from gradrules.rules.scipy.integrate.crossing import Crossing, is_tied
from gradrules.rules.scipy.integrate.problem import (
    NUDGE,
    Problem,
    as_number,
    as_reals,
    direction,
    from_reals,
    logging,
    on_both_sides,
    trying_points,
    with_derivative_of,
)
from gradrules.rules.scipy.integrate.switches import Point
from gradrules.traces.watchful import unwatched

_NO_STATE = np.zeros(0)
_ONE_RULE = 21  # nodes: a range that needed no more has no jump


class Sampling(Handle):
    """What the user's quadrature found, and where it looked."""

    def __init__(
        self, value: Any, error: Any, converged: bool, log: list[float], options: Arguments
    ) -> None:
        self.value, self.error, self.converged = value, error, converged
        self.places, self.options = np.unique(np.array(log, float)), options
        self.direction: Any = 0.0  # in which a tie is parted


def _derivative(f: Function, order: int) -> Function:
    """With an axis for each order. Ties mostly last an instant, and are not looked for."""
    return jacobian(lambda theta: _derivative(f, order - 1)(unwatched(theta))) if order else f


class Integral(Problem):
    def __init__(self, call: SolverCall, values: list[Any], is_complex: bool) -> None:
        super().__init__(call, values)
        self.is_complex = is_complex

    def slope(self, t: Any, y: Any, theta: Any, fixed: list[Any]) -> Any:
        with self.arguments(theta, fixed) as given:
            found = evaluate(next(iter(given.values())), t, *extra(given))
        return as_reals(found, self.is_complex)

    def integrand(self, order: int, x: Any, theta: Any, fixed: list[Any]) -> Any:
        return _derivative(lambda theta: self.slope(x, _NO_STATE, theta, fixed), order)(theta)


class _Quadrature:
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
        return np.float64(x), _NO_STATE, theta, self.fixed

    def at(self, order: int, point: Point) -> Any:
        return self.problem.prepared(self.problem.integrand, order)(point[0], *point[2:])

    def flips(self, order: int) -> list[tuple[float, float]]:
        switches = self.problem.kinks if order > 1 else self.problem.switches
        places = list(self.places) or [0.0]
        return list(switches.crossings(self.point, places, 1e-16 * self.span))

    @functools.cached_property
    def _usual(self) -> Any:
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

    def _leaps(self, flips: list[tuple[float, float]]) -> bool:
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
                ends = [(x, _NO_STATE, self.theta + k * move, self.fixed) for k in (-1, 1)]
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

    def derivative(self, order: int) -> Plain:
        with trying_points():
            flips = self.flips(order)
            result = self._of_order(order, flips)
            if flips and order == 1:
                self._check_agreement(flips)
        if self.sign and (order > 1 or not self.problem.switches.is_straight):
            self._tell_of_ties(order)
        if self.sign and order > 1 and self._is_at_kink(order):
            self.problem.tell_of_kink("a limit")
        may_hide = self.problem.switches.is_opaque and len(self.sampling.places) > _ONE_RULE
        # QUADPACK takes a jump near a simple fraction of its range to be there, so it never moves.
        for share in (1 / np.e, 2 / np.pi) if may_hide or self._leaps(flips) else ():
            below = functools.partial(self._moved, order - 1, self._inside(share))
            if self.problem.check_hidden_jumps(
                below, self.theta, (result @ direction(self.theta))[None]
            ):
                break
        return result

    def _inside(self, share: float) -> float:
        if len(self.ends) == 2:
            return float(self.low + share * self.span)
        return float(self.high - share if np.isfinite(self.high) else sum(self.ends) + share)

    def _moved(self, order: int, cut: float, theta: Plain) -> tuple[Plain, Plain]:
        a, b = (self.low, self.high)[:: int(self.sign)]
        moved = _Quadrature(self.problem, self.sampling, a, b, theta, self.fixed)
        found = moved._of_order(order, moved.flips(order), cut)[None]
        return found, 1e-9 * (np.abs(found) + 0.1)

    def _of_order(self, order: int, flips: list[tuple[float, float]], *cuts: float) -> Plain:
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

    def _check_agreement(self, flips: list[tuple[float, float]]) -> None:
        pieces = self._pieces(0, [x for x, _ in flips])
        known, accurate = self.sampling.value, self.sign * np.sum(pieces, axis=0)
        allowed = 0.02 * sum(map(np.abs, pieces)) + 10 * self.sampling.error
        if np.any(is_off := np.abs(known - accurate) > allowed):
            k = np.argmax(is_off)
            raise self.problem.disagrees(
                f"it is {known[k]:.6g} and not {accurate[k]:.6g}", "Give it the jumps as points=."
            )

    def _tell_of_ties(self, order: int) -> None:
        """One that holds at an arbitrary place is a special case, and no passing instant."""
        x, v = np.float64(self._inside(0.2**0.5)), direction(self.theta)

        def along(f: Function) -> Function:
            return lambda theta: jvp(f, (theta,), (v,))[1]

        f: Function = lambda theta: self.problem.slope(x, _NO_STATE, theta, self.fixed)  # noqa: E731
        for _ in range(order):
            f = along(f)
        with np.errstate(all="ignore"):
            f(self.theta)


@primitive
def _nudge(problem: Integral, sampling: Sampling, a: Any, b: Any, theta: Any, fixed: Any) -> Any:
    with trying_points():
        is_tied = _Quadrature(problem, sampling, a, b, theta, fixed).is_tied()
    sampling.direction = direction(theta)
    return NUDGE * is_tied * sampling.direction


@primitive
def _integral(
    problem: Integral, order: int, sampling: Sampling, a: Any, b: Any, theta: Any, fixed: Any
) -> Any:
    if not order:
        return sampling.value.copy()
    if not sampling.converged:
        raise problem.call.unconverged()
    return _Quadrature(problem, sampling, a, b, theta, fixed).derivative(order)


@grad(of=_integral)
def _leibniz(
    problem: Any, order: int, sampling: Any, a: Any, b: Any, theta: Any, fixed: Any
) -> Any:
    def pullback(g: Any) -> Any:
        def at(limit: Any, sign: int) -> Any:
            if np.isinf(limit):
                return 0.0
            return sign * np.sum(g * problem.integrand(order, limit, theta, fixed))

        def inside() -> Any:
            above = _integral(problem, order + 1, sampling, a, b, theta, fixed)
            return np.tensordot(g, above, order + 1)

        ends = Thunk(lambda: at(a, -1)), Thunk(lambda: at(b, 1))
        return None, None, None, *ends, Thunk(inside), None

    return _integral(problem, order, sampling, a, b, theta, fixed), pullback


def _derived(
    call: SolverCall, arguments: Arguments, values: list[Any], known: Any, sampling: Any
) -> Any:
    problem = Integral(call, values, np.iscomplexobj(concrete(known)))
    theta, fixed = problem.pack(values)
    limits = as_number(arguments["a"]), as_number(arguments["b"])
    nudge = _nudge(problem, sampling, *stop_gradient((*limits, theta)), fixed)
    (reals,) = on_both_sides(
        lambda p: [_integral(problem, 0, sampling, *limits, p, fixed)], theta, nudge
    )
    value, shape = from_reals(reals, problem.is_complex), np.shape(known)
    return value.reshape(shape).astype(as_array(known).dtype) if shape else value[0]


def _solve_quad(call: SolverCall, arguments: Arguments) -> Any:
    log: list[float] = []
    func = logging(arguments["func"], log)
    value, error, info, *trouble = call.solver(**{**arguments, "func": func, "full_output": True})
    if arguments["complex_func"]:
        trouble = [part[1] for part in info.values() if len(part) > 1]
    names = "points", "weight", "wvar", "maxp1", "limlst", "epsabs", "epsrel", "limit"
    sampling = Sampling(
        as_reals(value), abs(error), not trouble, log, {k: arguments[k] for k in names}
    )
    if arguments["full_output"]:
        return (
            value,
            error,
            info,
            *trouble[: None if not arguments["complex_func"] else 0],
        ), sampling
    if trouble:
        warnings.warn(trouble[0], integrate.IntegrationWarning, stacklevel=2)
    return (value, error), sampling


@solver(integrate.quad)
def _quad(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    limits = arguments["a"], arguments["b"]
    if holds_tracked(arguments["wvar"]) or (arguments["weight"] and holds_tracked(limits)):
        raise NoRuleError(
            "quad has no derivative rule for a weight with a tracked wvar or tracked limits. "
            "Integrate a function that includes the weight."
        )
    result, sampling = call.run(_solve_quad, values)
    if not call.tracked:
        return result
    infos = [call.underivable(info, values, "the report") for info in result[2:3]]
    return _derived(call, arguments, values, result[0], sampling), result[1], *infos, *result[3:]


def _solve_vector(call: SolverCall, arguments: Arguments) -> Any:
    log: list[float] = []
    here = {"f": logging(arguments["f"], log), "workers": 1, "full_output": True}
    value, error, info = call.solver(**arguments | here)
    options = {k: arguments[k] for k in ("points", "epsabs", "epsrel")} | {"limit": 500}
    options["epsabs"] = max(options["epsabs"], 1e-11 * np.max(np.abs(value), initial=0))
    sampling = Sampling(as_reals(value), error, info.status in (0, 2), log, options)
    return (value, error, info)[: 2 + bool(arguments["full_output"])], sampling


@solver(integrate.quad_vec)
def _quad_vec(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    result, sampling = call.run(_solve_vector, values)
    if not call.tracked:
        return result
    return _derived(call, arguments, values, result[0], sampling), *result[1:]


def _nested(func: Function, ranges: Sequence[Any], options: Sequence[Any], *args: Any) -> Any:
    """The last range is the outermost, and each may depend on the variables outside it."""
    limits, named = (evaluate(x, *args) if callable(x) else x for x in (ranges[-1], options[-1]))
    if named.get("points") is not None:
        low, high = sorted(stop_gradient(list(limits)))
        named = named | {"points": [x for x in stop_gradient(named["points"]) if low <= x <= high]}
    inner = functools.partial(_nested, func, ranges[:-1], options[:-1]) if ranges[:-1] else func
    return Overdubbed(integrate.quad)(inner, *limits, args, **named)[0]


@solver(integrate.nquad)
def _nquad(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    value, *rest = call.run(as_given, values)
    if not call.tracked:
        return value, *rest
    with call.closure.filled(values) as given:
        ranges, options = list(given["ranges"]), given["opts"] or {}
        options = [options] * len(ranges) if isinstance(options, dict) else options
        nested = _nested(given["func"], ranges, options, *(given["args"] or ()))
    return with_derivative_of(nested, value), *rest


follow(integrate, "trapezoid cumulative_trapezoid simpson")
