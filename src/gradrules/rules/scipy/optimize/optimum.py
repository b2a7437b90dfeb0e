"""Giving a minimiser's results their derivatives. The values stay SciPy's own.

The minimum's place moves so that the Lagrangian stays stationary. Its value moves as the Lagrangian
does at a fixed place, by the envelope theorem, and so needs no unique place. Nothing is computed or
checked until a derivative is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.operands import as_array
from gradrules.core.snapshots import own_copy
from gradrules.core.stopping import stop_gradient
from gradrules.core.telling import give
from gradrules.core.values import Parts, Plain
from gradrules.custom.both_modes import ReadyMade, TrackedFlags
from gradrules.decorators import grad_from_rule, primitive
from gradrules.operators.api import gradient, jvp, vjp
from gradrules.ready_made.base import split
from gradrules.ready_made.implicit import ImplicitRule, Latest, System
from gradrules.rules.scipy._solvers import Arguments, SolverCall
from gradrules.rules.scipy.optimize.polishing import Minimum
from gradrules.rules.scipy.optimize.problem import Conditions, Minimisation, vector

# A part of a result, from the call, its arguments and the minimum's place.
Formula = Callable[[SolverCall, Arguments, Any], Any]


class SolverOutcome(NamedTuple):
    """What a solve gave. In a replay of `prepare`, these differ."""

    x: Any
    succeeded: Any
    start: Any


class _Minima:
    """The minimum of a call's problem, which all the parts of its result share."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions, self._latest = conditions, Latest()

    def at(self, outcome: SolverOutcome, values: list[Any]) -> Minimum:
        return self._latest.of(self._polished, outcome, values)

    def _polished(self, outcome: SolverOutcome, values: list[Any]) -> Minimum:
        x, start = outcome.x, outcome.start
        # SciPy's tolerances are absolute, so 1 is the unit unless the start shows a smaller one.
        unit = np.where((start == 0) | np.all(start == x), 1, np.minimum(np.abs(start), 1))
        return Minimum(self.conditions, x, bool(outcome.succeeded), unit, values)


@primitive
def _polish(
    minima: _Minima, outcome: SolverOutcome, values: list[Any]
) -> tuple[list[Plain], Plain]:
    minimum = minima.at(outcome, values)
    for notice in minimum.notices:
        give(notice)
    return [minimum.x.copy(), minimum.multipliers.copy()], minimum.sides.copy()


def _stationarity(
    point: Parts,
    found: Parts,
    sides: Any,
    minima: _Minima,
    outcome: SolverOutcome,
    values: list[Any],
) -> Parts:
    x, multipliers = point
    return list(gradient(minima.conditions.lagrangian, (0, 1))(x, multipliers, sides, values))


class _StationarySystem(System):
    def jacobian(self, root: Parts, args: Sequence[Any], kwargs: dict[str, Any]) -> Minimum:
        minima, outcome, values = args[2:]
        return minima.at(outcome, values)  # type: ignore[no-any-return]


class _StationaryRule(ImplicitRule):
    system = _StationarySystem


@grad_from_rule(rule=_StationaryRule(_stationarity))
def _stationary(
    found: Parts, sides: Any, minima: _Minima, outcome: SolverOutcome, values: list[Any]
) -> Parts:
    return list(map(own_copy, found))


class _PartRule(ReadyMade):
    """The derivative of a formula at the minimum, or with none that of the minimum's value."""

    def linearize(
        self, forward: bool, flags: TrackedFlags, call: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[..., Any]]:
        f, part, formula, minima, outcome, values = call
        layout, moving, fixed = split(call, flags)
        conditions, like = minima.conditions, as_array(part)

        def exact(parts: Parts) -> Any:
            moved = layout.join(parts, fixed)[-1]
            found, sides = _polish(minima, outcome, stop_gradient(values))
            if formula is None:
                x, multipliers = _stationary(found, sides, minima, outcome, values)
                result = conditions.terms(x, multipliers, sides, moved)
            else:
                x = _stationary(found, sides, minima, outcome, moved)[0]
                x = conditions.on_bounds(x, sides, moved)
                with conditions.call.closure.filled(moved) as arguments:
                    result = as_array(formula(conditions.call, arguments, x))
            return np.reshape(result, like.shape).astype(like.dtype, copy=False)

        def pushforward(*tangents: object) -> Any:
            return jvp(exact, (moving,), (layout.moving(tangents),))[1]

        def pullback(g: Any) -> tuple[Any, ...]:
            return layout.tangents(vjp(exact, moving)[1](g)[0])

        return f(*call[1:]), pushforward if forward else pullback


@grad_from_rule(rule=_PartRule())
def _part(
    part: Any, formula: Formula | None, minima: _Minima, outcome: SolverOutcome, values: list[Any]
) -> Any:
    return own_copy(part)


class Optimum:
    """The result of one call, whose parts can each be given their derivative."""

    def __init__(
        self,
        call: SolverCall,
        state: Callable[[SolverCall, Arguments], Minimisation],
        values: list[Any],
        x: Any,
        succeeded: Any = True,
        start: Any = None,
    ) -> None:
        """`state` makes the problem from the arguments. `start` is the guess, if there is one."""
        self._call, self._values, self._minima = call, values, _Minima(Conditions(call, state))
        start = vector(0.0 if start is None else stop_gradient(start))
        self._outcome = SolverOutcome(own_copy(vector(x)), succeeded, own_copy(start))

    def part(self, part: Any, formula: Formula | None) -> Any:
        if not self._call.tracked:
            return part
        return _part(part, formula, self._minima, self._outcome, self._values)

    def place(self, x: Any) -> Any:
        return self.part(x, _itself)

    def value(self, least: Any) -> Any:
        return self.part(least, None)


def _itself(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    return x
