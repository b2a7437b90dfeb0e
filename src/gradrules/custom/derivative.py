"""The derivative that a call of a user's rule leaves on a trace.

Where its map cannot be followed, the result is tied to the arguments by an operation that has no
derivative in them. So a first derivative works, and a higher one is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.containers import flatten_data
from gradrules.core.levels import concrete, is_tracked, top_trace
from gradrules.core.linear_maps import Derivative, Wanted
from gradrules.core.operands import is_inexact
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.core.values import Array, Function
from gradrules.custom.body import Body, RuleMap
from gradrules.custom.foreign import FAILED, attempt, call_sealed
from gradrules.custom.maps import apply_sealed, scattered
from gradrules.errors import NoRuleError

_ARRAY, _DOUBLE = np.ndarray, np.float64


class RuleDerivative(Derivative):
    """Applies a rule's map: followed where that works, else sealed."""

    def __init__(
        self, body: Body, leaves: Sequence[Any], followed: RuleMap | None = None, sealed: Any = None
    ) -> None:
        """`sealed` is a map of plain values, which is boxed under `prepare`."""
        self.body, self.leaves, self.followed, self.sealed = body, leaves, followed, sealed

    @functools.cached_property
    def causes(self) -> list[Exception]:
        """Why following failed."""
        return []

    def describe(self) -> str:
        return repr(self.body)

    def pull(self, g: Any, wanted: Wanted) -> Any:
        linear = self.followed
        # The two are one map if the rule ran on plain values. A plain `g` then needs no trial.
        if linear is self.sealed is not None and not self.body.rule.is_forward:
            if type(g) is _DOUBLE:
                return linear.apply([g])
            if type(g) is _ARRAY:
                return linear.apply([g.copy(linear.orders[0] or "C")])
        return self._apply(g if type(g) is list else [g], self.body.rule.is_forward)

    def push(self, tangents: Sequence[Any]) -> Any:
        return self._apply(tangents, not self.body.rule.is_forward)

    def _apply(self, parts: Sequence[Any], transposed: bool) -> Any:
        followed = self.followed
        if followed is not None:
            if followed is self.sealed and top_trace(parts) is None:
                return followed.transposed(parts) if transposed else followed(parts)
            apply = followed.transposed_by_tracing if transposed else followed
            nested = any(map(is_tracked, (*parts, *self.leaves)))

            def follow() -> list[Any]:
                if not transposed and getattr(top_trace(parts), "transposes", False):
                    followed.check_transposable()
                return apply(parts)

            result = attempt(follow, nested, self.causes)
            if result is FAILED and followed.top is not None and not followed.lifts:
                followed.lifts = True
                result = attempt(follow, nested)
            if result is not FAILED:
                return result
        if self.sealed is None:
            self.sealed = call_sealed(self.body.run, self.leaves)[0][1]
        result = apply_sealed(self.sealed, parts, transposed)
        return unknown_beyond(result, self.leaves, self.body, self.causes)


def unknown_beyond(
    values: Sequence[Any], leaves: Sequence[Any], body: Body, causes: list[Exception]
) -> Any:
    """Mark values as depending on the tracked leaves in a way that no one knows."""
    tracked = [leaf for leaf in leaves if is_tracked(leaf)]
    if not tracked:
        return values
    reason = (body, causes[0] if causes else None)
    return [None if v is None else _UNKNOWN.bind(v, *tracked, reason=reason) for v in values]


def tracked_through(linear: object, value: Array, leaves: list[Any], body: Body) -> Any:
    """A plain value as a function of tracked leaves, whose derivative is the sealed map."""
    parts, structure = flatten_data(value)
    floats = [part for part in parts if is_inexact(part)]
    results = iter(_THROUGH.bind(linear, *floats, *leaves, about=(body, len(floats))))
    return structure.build(next(results) if is_inexact(part) else part for part in parts)


def _through_map(linear: Function, *values: Any, about: Any) -> tuple[Any, ...]:
    return tuple(value.copy() for value in values[: about[1]])


def _through_map_rule(linear: object, *values: object, about: Sequence[Any]) -> tuple[Any, Any]:
    body, count = about
    forward = body.rule.is_forward

    def pullback(g: Sequence[Any]) -> tuple[Any, ...]:
        outputs = concrete(linear).targets if forward else concrete(linear).sources
        tangents = apply_sealed(linear, scattered(g, outputs), forward)
        return *[None] * (1 + count), *unknown_beyond(tangents, list(values[count:]), body, [])

    return _THROUGH.bind(linear, *values, about=about), pullback


def _first_order_only(value: Array, *leaves: Any, reason: Sequence[Any]) -> Array:
    return value.copy()


def _first_order_only_rule(value: Array, *leaves: object, reason: Sequence[Any]) -> tuple[Any, Any]:
    body, cause = reason

    def refuse() -> Any:
        why = "is opaque" if cause is None else f"cannot run on tracked values ({_brief(cause)})"
        raise NoRuleError(
            f"{body!r}, called at {body.line}, has only a first derivative, because it {why}. For "
            "higher orders, write it in NumPy, and put foreign code in primitives that have rules."
        ) from cause

    result = _UNKNOWN.bind(value, *leaves, reason=reason)
    return result, lambda g: (g, *[Thunk(refuse)] * len(leaves))


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"


_UNKNOWN = operation(_first_order_only)
builtin.grad(_UNKNOWN)(_first_order_only_rule)
_THROUGH = operation(_through_map)
builtin.grad(_THROUGH)(_through_map_rule)
