"""The rule of a linear map, from its adjoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core.containers import LEAF, map_data, map_leaves
from gradrules.core.levels import concrete
from gradrules.core.values import Array, Function, Plain
from gradrules.custom.both_modes import Marks, ReadyMade, TrackedFlags
from gradrules.custom.foreign import call_plain
from gradrules.decorators import grad_from_rule
from gradrules.errors import NoRuleError, name_of
from gradrules.operators.arguments import Leaves, fresh
from gradrules.ready_made.base import check_callable


def linear_rule(adjoint: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A rule for `f(x, *rest, **kwargs)` that is linear in `x`.

    `adjoint(g, *rest, **kwargs)` applies the conjugate transpose. Both may be foreign code.
    """
    check_callable(adjoint, "linear_rule takes a function adjoint(g, *rest)")
    return LinearRule(adjoint)


class LinearRule(ReadyMade):
    def __init__(self, adjoint: Callable[..., Any]) -> None:
        self.adjoint, self.__name__ = adjoint, f"linear_rule({name_of(adjoint)})"

    def presumed(self, args: Sequence[Any]) -> TrackedFlags:
        return [Marks(LEAF, [position == 1]) for position in range(len(args) + 1)]

    def linearize(
        self, forward: bool, flags: TrackedFlags, call: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[..., Any]]:
        f, x, *rest = call
        for position, marks in enumerate(flags):
            if position != 1 and any(marks):
                what = f"argument {position - 1}" if position else "a field"
                raise NoRuleError(
                    f"{what} of {name_of(f)} is tracked, but linear_rule gives only the derivative "
                    "in the first argument. Apply gr.stop_gradient to it, or write a full rule."
                )
        value = f(x, *rest, **kwargs)
        if forward:
            _check_odd(f, x, value, rest, kwargs)
            there = _Map(f, self.adjoint, x, value)
            return value, lambda _, t, *others: _apply(t, there, rest, kwargs)
        back = _Map(self.adjoint, f, value, x)
        return value, lambda g: (None, _apply(g, back, rest, kwargs), *[None] * len(rest))


def _check_odd(
    f: Function, x: Array, value: Array, rest: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Forward mode applies `f` itself to the tangent, so an added constant would get into it."""
    x, value, rest, kwargs = map_leaves(concrete, (x, value, tuple(rest), kwargs))
    inputs = Leaves.of(x)
    opposite = call_plain(f, (inputs.replaced([-v for v in inputs.values]), *rest), kwargs)
    for a, b in zip(Leaves.of(value).values, Leaves.of(opposite).values, strict=True):
        if np.max(np.abs(a + b), initial=0) > 1e-4 * np.max(np.abs(a), initial=0):
            raise NoRuleError(
                f"{name_of(f)} is not linear in its first argument: f(-x) is not -f(x). Add any "
                "constant outside it, or write a full rule."
            )


class _Map:
    """A linear function and its adjoint, with examples of what it takes and returns."""

    def __init__(self, function: Function, adjoint: Any, source: Any, target: Any) -> None:
        self.function, self.adjoint = function, adjoint
        self.source, self.target = (map_data(concrete, end) for end in (source, target))


def _apply_adjoint(g: Plain, linear: _Map, rest: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    swapped = _Map(linear.adjoint, linear.function, linear.target, linear.source)
    return _apply(g, swapped, rest, kwargs)


@grad_from_rule(rule=LinearRule(_apply_adjoint))
def _apply(v: Any, linear: _Map, rest: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A primitive that is linear in turn, which gives every order."""
    source, target = Leaves.of(linear.source), Leaves.of(linear.target)
    parts = source.read_tangent(v, "the tangent")
    given = source.replaced(list(map(fresh, parts, source.values)))
    result = linear.function(given, *rest, **kwargs)
    return target.tangent(target.read_tangent(result, f"the result of {name_of(linear.function)}"))
