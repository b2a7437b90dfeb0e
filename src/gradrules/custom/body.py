"""Running a user's def, and the pullback or pushforward that it returns, with every check."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any

from gradrules.arrays.views import read_only
from gradrules.core.containers import LEAF, Structure
from gradrules.core.levels import Fence, Trace, top_trace
from gradrules.core.operands import is_inexact, is_number, shape_of
from gradrules.core.tangents import Spec
from gradrules.core.values import Function
from gradrules.custom.both_modes import Marks, ReadyMade
from gradrules.custom.checks import TangentReader, check_count, checked_value, value_and_map
from gradrules.custom.foreign import without_closed_boxes
from gradrules.custom.maps import LinearMap
from gradrules.custom.rule import Rule
from gradrules.custom.watch import Watch
from gradrules.errors import GradRulesError, TangentError, describe, user_line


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

    def arguments(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(leaves)
        values = [next(remaining) if s is LEAF else s._build(remaining) for s in self.structures]
        return values[: self.count], dict(zip(self.keywords, values[self.count :], strict=True))

    def _call(self, first: tuple[Any, ...], leaves: Sequence[Any]) -> Any:
        values, keywords = self.arguments(leaves)
        try:
            if isinstance(ready := self.rule.function, ReadyMade):
                tracked = (spec is not None for spec in self.specs)
                flags = [Marks(s, islice(tracked, s.size())) for s in self.structures]
                forward, count = self.rule.kind == "forward", self.count
                return ready.linearize(forward, flags[:count], values, keywords)
            return self.rule.function(*first, *values, **keywords)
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
            outputs, structure = checked_value(without_closed_boxes(value), self.rule)
        watch = Watch(function, leaves, rule=self.rule.function)
        linear = RuleMap(self, watch, leaves, outputs, structure, top)
        return structure.build(outputs), linear

    def partials(self, value: object, *leaves: Any) -> list[Any]:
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
                specs = self.specs[len(found) : len(found) + structure.size()]
                name = functools.partial(self.name, position)
                if not any(specs):
                    found += [None] * len(specs)
                    continue
                partial = reader.forced(result[position], name)
                if partial is not None:
                    partial = without_closed_boxes(reader.number(partial, name))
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
        watch: Watch,
        leaves: Sequence[Any],
        outputs: list[Any],
        structure: Structure,
        top: Trace | None,
    ) -> None:
        self.body, self.structure, self.top = body, structure, top
        self.watch = watch
        results = [Spec.of(leaf) if is_inexact(leaf) else None for leaf in outputs]
        if body.rule.kind == "forward":
            self.sources, self.targets = body.specs, results
            self.inputs = [Spec.of(leaf) if is_inexact(leaf) else None for leaf in leaves]
        else:
            self.sources, self.targets, self.inputs = results, body.specs, results

    def describe(self) -> str:
        return f"{self._part()} {describe(self.body.rule.function)}"

    def origin(self) -> tuple[Rule, str]:
        return self.body.rule, self.body.line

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
        try:
            with Fence(self.body.rule.function, top):
                return self.watch.show(self.read, given)
        except Exception as error:
            self.body.blame(error, self._part())
            raise

    def read(self, function: Function, given: list[Any]) -> list[Any]:
        """The checked leaves of what `function`, which is the map itself, returns."""
        return without_closed_boxes(self._leaves(function, given))  # type: ignore[no-any-return]

    def _leaves(self, function: Function, given: list[Any]) -> list[Any]:
        body = self.body
        reader = TangentReader(self.targets, self.describe, body.rule.kind == "forward")
        if body.rule.kind == "forward":
            remaining = iter(given)
            tangents = [structure._build(remaining) for structure in body.structures[: body.count]]
            reader.read(function(*tangents), self.structure, lambda: "the value")
            return reader.leaves
        result = function(self.structure.build(given))
        check_count(result, body.names, body.count, lambda: (self.describe(), "tangent"))
        for position, tangent in enumerate(result):
            reader.read(tangent, body.structures[position], functools.partial(body.name, position))
        return reader.leaves + [None] * (len(self.targets) - len(reader.leaves))
