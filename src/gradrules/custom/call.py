"""One call of a user's rule, at any depth of nesting.

Below the calling trace, the arguments are plain, traced by `prepare`, or tracked by an outer
derivative. Code is *followed* if it runs on such boxes, and *sealed* if it is instead called on
plain values: `prepare` then calls it afresh, and an outer derivative of it is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.containers import COMMON_LEAVES, LEAF, Structure, flatten
from gradrules.custom.checks import TangentReader, check_count, checked_value, value_and_map
from gradrules.custom.foreign import FAILED, attempt, settled, stop_gradient
from gradrules.custom.linear import LinearMap, apply_sealed
from gradrules.custom.watch import Watch
from gradrules.derivative import Derivative, Elementwise, PullbackRule, Wanted
from gradrules.errors import GradRulesError, NoRuleError, TangentError, describe, user_line
from gradrules.levels import Box, Fence, Trace, is_tracked, recording_trace, top_trace
from gradrules.operands import is_inexact, is_number, shape_of
from gradrules.operation import Operation, operation
from gradrules.rule import Rule
from gradrules.snapshots import snapshot
from gradrules.tangents import Spec, Thunk
from gradrules.views import read_only


class RuleCall:
    """A rule with its arguments, taken apart into `leaves` for a trace."""

    def __init__(
        self,
        rule: Rule,
        args: list[Any],
        kwargs: dict[str, Any],
        opaque: bool,
        one_level_down: Callable[[], Any],
    ) -> None:
        self.leaves: list[Any] = []
        self._opens_all = rule.kind == "forward"  # a pushforward is given zeros for each float
        structures = [self._take_apart(value) for value in (*args, *kwargs.values())]
        self.body = Body(rule, structures, list(kwargs))
        self.opaque, self.one_level_down = opaque, one_level_down

    def _take_apart(self, value: Any) -> Structure:
        leaves, structure = ([value], LEAF) if type(value) in COMMON_LEAVES else flatten(value)
        # What holds no data keeps its identity: it may be a log, a cache or a solver.
        if structure is not LEAF and not any(isinstance(leaf, Box) for leaf in leaves):
            is_data = self._opens_all or isinstance(value, (list, tuple, dict))
            if not is_data or not any(map(is_number, leaves)):
                leaves, structure = [value], LEAF
        self.leaves += leaves
        return structure

    def linearize(self, trace: Trace, wanted: Wanted) -> tuple[Any, Derivative]:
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
        derivative = RuleDerivative(body, leaves)
        if top_trace(leaves) is None and recording_trace() is None:
            value, derivative.followed = body.run(*leaves)
            derivative.sealed = derivative.followed
        elif any(map(is_tracked, leaves)):
            # An outer level must differentiate the value by the rule too, not through its body.
            value = body.owned(self.one_level_down())
            if not self.opaque:
                result = attempt(lambda: body.run(*leaves), True, derivative.causes)
                derivative.followed = None if result is FAILED else result[1]
        else:
            result = FAILED if self.opaque else attempt(lambda: _run_with_trial(body, leaves))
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
            if not self.opaque:
                partials = attempt(lambda: body.partials(*inputs), nested, causes)
            if partials is FAILED:
                partials = _unknown_beyond(_sealed(body.partials, inputs), inputs, body, causes)
        return value, Elementwise(_USERS, lambda _: tuple(partials), None, ())


def _run_with_trial(body: Body, leaves: list[Any]) -> tuple[Any, RuleMap]:
    """Value and map must come from the same call, so both are followed or neither is."""
    value, linear = body.run(*leaves)
    recorder = recording_trace()
    mark = recorder.mark()
    with np.errstate(all="ignore"):
        linear([None if s is None else recorder.lift(s.zeros() + 1) for s in linear.sources])
    if not recorder.guarded_since(mark):
        recorder.discard_since(mark)
    return value, linear


def _sealed(function: Callable[..., Any], leaves: list[Any]) -> Any:
    leaves = [read_only(leaf) for leaf in map(stop_gradient, leaves)]
    top = top_trace(leaves) or recording_trace()
    return function(*leaves) if top is None else top.process_primitive(function, leaves, {})


class Body:
    """A rule's def as a function of flat leaves. It holds no values, so `prepare` can keep it."""

    def __init__(self, rule: Rule, structures: list[Structure], keywords: list[str]) -> None:
        self.rule, self.structures, self.keywords = rule, structures, keywords
        self.count = len(structures) - len(keywords)
        self.specs: list[Spec | None] = []  # of the leaves whose tangents are needed
        self.line = user_line()

    def __repr__(self) -> str:
        return f"the rule {describe(self.rule.function)}"

    def name(self, position: int) -> str:
        signature = self.rule.signature
        if self.rule.takes_function:
            if position == 0:
                return signature.skipped[0].name if signature.skipped else "the function"
            position -= 1
        return signature.name(position)

    def names(self) -> list[str]:
        return [self.name(position) for position in range(self.count)]

    def blame(self, error: Exception, part: str) -> None:
        error.add_note(
            f"gradrules: in {part} {describe(self.rule.function)}, called at {self.line}"
        )
        if isinstance(error, ValueError) and "read-only" in str(error):
            if not isinstance(error, GradRulesError):
                error.add_note("A rule's arguments and cotangents are read-only: work on a copy.")

    def _call(self, first: tuple[Any, ...], leaves: Sequence[Any]) -> Any:
        remaining = iter(leaves)
        values = [next(remaining) if s is LEAF else s._build(remaining) for s in self.structures]
        keywords = dict(zip(self.keywords, values[self.count :], strict=True))
        try:
            return self.rule.function(*first, *values[: self.count], **keywords)
        except Exception as error:
            self.blame(error, "the rule")
            raise

    def owned(self, value: Any) -> Any:
        leaves, structure = checked_value(value, self.rule)
        return structure.build(leaves)

    def run(self, *leaves: Any) -> tuple[Any, RuleMap]:
        top = top_trace(leaves)
        with Fence(self.rule.function, top):
            value, function = value_and_map(self._call((), leaves), self.rule)
            outputs, structure = checked_value(settled(value), self.rule)
        linear = RuleMap(self, function, leaves, outputs, structure, top)
        return structure.build(outputs), linear

    def partials(self, value: Any, *leaves: Any) -> list[Any]:
        """For each leaf, its partial derivative or None."""
        who = f"the scalar rule {describe(self.rule.function)}"
        if not is_number(value):
            raise TangentError(f"{who} needs a function with one number or array as its result.")
        found: list[Any] = []
        with Fence(self.rule.function, top_trace((value, *leaves))):
            result = self._call((value,), leaves)
            if self.count == 1 and not isinstance(result, (tuple, list)):
                result = (result,)
            check_count(result, self.names, self.count, lambda: (who, "partial"))
            reader = TangentReader((), lambda: who)
            for position, structure in enumerate(self.structures):
                specs = self.specs[len(found) : len(found) + structure.count()]
                name = lambda position=position: self.name(position)  # noqa: E731
                if not any(specs):
                    found += [None] * len(specs)
                    continue
                partial = reader.forced(result[position], name)
                if partial is not None:
                    partial = settled(reader.number(partial, name))
                    shapes = [partial.shape, *[spec.shape for spec in specs if spec]]
                    if structure is not LEAF or not all(_fits(s, shape_of(value)) for s in shapes):
                        raise TangentError(
                            f"{who} is for elementwise functions, but {name()} and its partial do "
                            f"not both broadcast to the result's shape {shape_of(value)}. Use "
                            "@gr.grad for other functions."
                        )
                found += [partial] * len(specs)
        return found


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(n in (1, m) for n, m in pairs)


class RuleMap(LinearMap):
    """The pullback or pushforward that one run of a rule returned, with its checks."""

    def __init__(
        self,
        body: Body,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        outputs: list[Any],
        structure: Structure,
        top: Trace | None,
    ) -> None:
        self.body, self.function, self.structure, self.top = body, function, structure, top
        self.watch = Watch(function, list(leaves))
        results = [Spec.of(leaf) if is_inexact(leaf) else None for leaf in outputs]
        if body.rule.kind == "forward":
            self.sources, self.targets = body.specs, results
            self.inputs = [Spec.of(leaf) if is_inexact(leaf) else None for leaf in leaves]
        else:
            self.sources, self.targets, self.inputs = results, body.specs, results

    def describe(self) -> str:
        return f"{self._part()} {describe(self.body.rule.function)}"

    def _part(self) -> str:
        return "the pushforward of" if self.body.rule.kind == "forward" else "the pullback of"

    def __call__(self, parts: Sequence[Any]) -> list[Any]:
        given = [
            None if spec is None else read_only(spec.zeros() if part is None else part)
            for part, spec in zip(parts, self.inputs, strict=True)
        ]
        top = top_trace(given)
        if top is None or (self.top is not None and self.top.level > top.level):
            top = self.top
        present = self.watch.rewind()
        try:
            with Fence(self.body.rule.function, top):
                return settled(self._read(given))  # type: ignore[no-any-return]
        except Exception as error:
            self.body.blame(error, self._part())
            raise
        finally:
            self.watch.restore(present)

    def _read(self, given: list[Any]) -> list[Any]:
        body = self.body
        reader = TangentReader(self.targets, self.describe)
        if body.rule.kind == "forward":
            remaining = iter(given)
            tangents = [structure._build(remaining) for structure in body.structures[: body.count]]
            reader.read(self.function(*tangents), self.structure, lambda: "the value")
            return reader.leaves
        result = self.function(self.structure.build(given))
        check_count(result, body.names, body.count, lambda: (self.describe(), "tangent"))
        for position, tangent in enumerate(result):
            name = lambda position=position: body.name(position)  # noqa: E731
            reader.read(tangent, body.structures[position], name)
        return reader.leaves + [None] * (len(self.targets) - len(reader.leaves))


class RuleDerivative(Derivative):
    """Applies a rule's map: followed where that works, else sealed."""

    __slots__ = ("body", "causes", "followed", "leaves", "sealed", "several")

    def __init__(self, body: Body, leaves: list[Any]) -> None:
        self.body, self.leaves = body, leaves
        self.followed: RuleMap | None = None
        self.sealed: Any = None  # a map of plain values, boxed under `prepare`
        self.several = False
        self.causes: list[Exception] = []  # why following failed

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        return self._apply(g if self.several else [g], self.body.rule.kind == "forward")

    def _apply(self, parts: Sequence[Any], transposed: bool) -> list[Any]:
        followed = self.followed
        if followed is not None:
            if followed is self.sealed and top_trace(parts) is None:
                return followed.transposed(parts) if transposed else followed(parts)
            apply = followed.transposed_by_tracing if transposed else followed
            nested = any(map(is_tracked, (*parts, *self.leaves)))
            result = attempt(lambda: apply(parts), nested, self.causes)
            if result is not FAILED:
                return result
        if self.sealed is None:
            self.sealed = _sealed(self.body.run, self.leaves)[1]
        result = apply_sealed(self.sealed, parts, transposed)
        return _unknown_beyond(result, self.leaves, self.body, self.causes)


def _unknown_beyond(values: Any, leaves: list[Any], body: Body, causes: list[Exception]) -> Any:
    """Mark values as depending on the tracked leaves in a way that no one knows."""
    tracked = [leaf for leaf in leaves if is_tracked(leaf)]
    if not tracked:
        return values
    reason = (body, causes[0] if causes else None)
    return [None if v is None else _UNKNOWN.bind(v, *tracked, reason=reason) for v in values]


def _first_order_only(value: Any, *leaves: Any, reason: Any) -> Any:
    return value.copy()


def _first_order_only_rule(value: Any, *leaves: Any, reason: Any) -> tuple[Any, Any]:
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
_UNKNOWN.builtin = PullbackRule(_first_order_only_rule)
_USERS = Operation(Body.partials)
