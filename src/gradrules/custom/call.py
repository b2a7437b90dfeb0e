"""One call of a user's rule, at any depth of nesting.

Below the calling trace, the arguments are plain, traced by `prepare`, or tracked by an outer
derivative. Code is *followed* if it runs on such boxes, and *sealed* if it is instead called on
plain values: `prepare` then calls it afresh, and an outer derivative of it is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import read_only
from gradrules.core import builtin
from gradrules.core.containers import (
    LEAF,
    Structure,
    flatten_data,
    holds_live,
)
from gradrules.core.levels import Box, concrete, is_tracked, recording_trace, top_trace
from gradrules.core.linear_maps import Derivative, Elementwise, Wanted
from gradrules.core.operands import is_inexact, is_number
from gradrules.core.operation import Operation, operation
from gradrules.core.snapshots import snapshot
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Spec, Thunk
from gradrules.core.values import Array, Function
from gradrules.custom.body import Body, RuleMap
from gradrules.custom.foreign import FAILED, agrees_with_plain, attempt
from gradrules.custom.maps import apply_sealed, scattered
from gradrules.custom.rule import Rule
from gradrules.custom.side_effects import hidden_parts, tell_if_hidden
from gradrules.errors import NoRuleError


class RuleCall:
    """A rule with its arguments, taken apart into `leaves` for a trace."""

    def __init__(
        self,
        rule: Rule,
        args: list[Any],
        kwargs: dict[str, Any],
        opaque: bool,
        one_level_down: Callable[[], Any],
        primitive: Function,
    ) -> None:
        self.leaves: list[Any] = []
        self._opens_all = rule.kind == "forward"  # a pushforward is given zeros for each float
        structures = [self._take_apart(value) for value in (*args, *kwargs.values())]
        self.body = Body(rule, structures, list(kwargs))
        self.opaque, self.one_level_down, self.primitive = opaque, one_level_down, primitive

    def _take_apart(self, value: object) -> Structure:
        leaves, structure = flatten_data(value, opens=holds_live)
        # What holds no data keeps its identity: it may be a log, a cache or a solver.
        if structure is not LEAF and not any(isinstance(leaf, Box) for leaf in leaves):
            is_data = self._opens_all or isinstance(value, (list, tuple, dict))
            if not is_data or not any(map(is_number, leaves)):
                leaves, structure = [value], LEAF
        self.leaves += leaves
        return structure

    def linearize(self, wanted: Wanted) -> tuple[Any, Derivative]:
        body = self.body
        leaves = [
            snapshot(leaf) if flag is None else read_only(leaf._open())
            for leaf, flag in zip(self.leaves, wanted, strict=True)
        ]
        body.specs = [
            None if flag is None else Spec.of(leaf)
            for leaf, flag in zip(leaves, wanted, strict=True)
        ]
        if body.rule.kind == "scalar":
            return self._linearize_elementwise(leaves)
        derivative, code = RuleDerivative(body, leaves), (body.rule.function, *leaves)
        if top_trace(leaves) is None and recording_trace() is None:
            value, derivative.followed = body.run(*leaves)
            derivative.sealed = derivative.followed
        elif any(map(is_tracked, leaves)) and self.opaque:
            # It may run only once, so that one run serves the outer levels too.
            body.specs = [
                Spec.of(leaf) if is_tracked(leaf) else spec
                for leaf, spec in zip(leaves, body.specs, strict=True)
            ]
            value, derivative.sealed = _sealed(body.run, leaves)
            value = _tracked_through(derivative.sealed, value, leaves, body)
        elif any(map(is_tracked, leaves)):
            # An outer level must differentiate the value by the rule too, not through its body.
            value = body.owned(self.one_level_down())
            tell_if_hidden(body, leaves, self.primitive)
            result = attempt(lambda: body.run(*leaves), True, derivative.causes, code)
            derivative.followed = None if result is FAILED else result[1]
        else:
            trial = functools.partial(_run_with_trial, body, leaves, self.primitive)
            result = FAILED if self.opaque else attempt(trial, code=code)
            if result is FAILED:
                value, derivative.sealed = _sealed(body.run, leaves)
            else:
                value, derivative.followed = result
        derivative.several = not is_inexact(value)
        return value, derivative

    def _linearize_elementwise(self, leaves: list[Any]) -> tuple[Any, Derivative]:
        body = self.body
        value = body.owned(self.one_level_down())
        inputs = [read_only(value), *leaves]
        causes: list[Exception] = []
        if top_trace(inputs) is None and recording_trace() is None:
            partials = body.partials(*inputs)
        else:
            nested = any(map(is_tracked, inputs))
            partials = FAILED
            if nested and not self.opaque:
                tell_if_hidden(body, leaves, self.primitive)
            is_replayed = not nested and recording_trace() is not None
            if not self.opaque and not (is_replayed and hidden_parts(body, leaves, self.primitive)):
                code = body.rule.function, *leaves
                partials = attempt(lambda: body.partials(*inputs), nested, causes, code)
            if partials is FAILED:
                partials = _unknown_beyond(_sealed(body.partials, inputs), inputs, body, causes)
        return value, _Partials(body, partials)


def _run_with_trial(body: Body, leaves: list[Any], primitive: Function) -> tuple[Any, RuleMap]:
    """Value and map must come from the same call, so both are followed or neither is."""
    recorder = recording_trace()
    if recorder is not None and recorder.verbatim:
        return FAILED  # type: ignore[no-any-return]
    value, linear = body.run(*leaves)
    if recorder is None:  # under `interpret`, where nothing is replayed
        return value, linear
    if hidden_parts(body, leaves, primitive):
        return FAILED  # type: ignore[no-any-return]
    mark = recorder.mark()
    with np.errstate(all="ignore"):
        linear([None if s is None else recorder.lift(s.zeros() + 1) for s in linear.sources])
    if not recorder.guarded_since(mark):
        recorder.discard_since(mark)
    if not agrees_with_plain(value, lambda *plain: body.run(*plain)[0], leaves):
        return FAILED  # type: ignore[no-any-return]
    return value, linear


def _sealed(function: Callable[..., Any], leaves: list[Any]) -> Any:
    leaves = [read_only(leaf) for leaf in map(stop_gradient, leaves)]
    top = top_trace(leaves) or recording_trace()
    return function(*leaves) if top is None else top.process_primitive(function, leaves, {})


class _Partials(Elementwise):
    """The derivative that a `scalar_rule` gives."""

    __slots__ = ("body",)
    _NO_TRAITS = Operation(Body.partials)

    def __init__(self, body: Body, partials: Sequence[Any]) -> None:
        super().__init__(self._NO_TRAITS, lambda _: tuple(partials), None, ())
        self.body = body

    def describe(self) -> str:
        return repr(self.body)


class RuleDerivative(Derivative):
    """Applies a rule's map: followed where that works, else sealed."""

    __slots__ = ("body", "causes", "followed", "leaves", "sealed", "several")

    def __init__(self, body: Body, leaves: list[Any]) -> None:
        self.body, self.leaves = body, leaves
        self.followed: RuleMap | None = None
        self.sealed: Any = None  # a map of plain values, boxed under `prepare`
        self.several = False
        self.causes: list[Exception] = []  # why following failed

    def describe(self) -> str:
        return repr(self.body)

    def pull(self, g: Any, wanted: Wanted) -> Any:
        return self._apply(g if self.several else [g], self.body.rule.kind == "forward")

    def push(self, tangents: Sequence[Any]) -> Any:
        return self._apply(tangents, self.body.rule.kind != "forward")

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
            if result is not FAILED:
                return result
        if self.sealed is None:
            self.sealed = _sealed(self.body.run, self.leaves)[1]
        result = apply_sealed(self.sealed, parts, transposed)
        return _unknown_beyond(result, self.leaves, self.body, self.causes)


def _unknown_beyond(
    values: Sequence[Any], leaves: list[Any], body: Body, causes: list[Exception]
) -> Any:
    """Mark values as depending on the tracked leaves in a way that no one knows."""
    tracked = [leaf for leaf in leaves if is_tracked(leaf)]
    if not tracked:
        return values
    reason = (body, causes[0] if causes else None)
    return [None if v is None else _UNKNOWN.bind(v, *tracked, reason=reason) for v in values]


def _tracked_through(linear: object, value: Array, leaves: list[Any], body: Body) -> Any:
    """A plain value as a function of tracked leaves, whose derivative is the sealed map."""
    parts, structure = flatten_data(value)
    floats = [part for part in parts if is_inexact(part)]
    results = iter(_THROUGH.bind(linear, *floats, *leaves, about=(body, len(floats))))
    return structure.build(next(results) if is_inexact(part) else part for part in parts)


def _through_map(linear: Function, *values: Any, about: Any) -> tuple[Any, ...]:
    return tuple(value.copy() for value in values[: about[1]])


def _through_map_rule(linear: object, *values: object, about: Sequence[Any]) -> tuple[Any, Any]:
    body, count = about
    forward = body.rule.kind == "forward"

    def pullback(g: Sequence[Any]) -> tuple[Any, ...]:
        outputs = concrete(linear).targets if forward else concrete(linear).sources
        tangents = apply_sealed(linear, scattered(g, outputs), forward)
        return *[None] * (1 + count), *_unknown_beyond(tangents, list(values[count:]), body, [])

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
