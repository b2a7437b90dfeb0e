"""Choosing among several declarations for a call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.levels import Mode, concrete, is_tracked
from gradrules.core.patterns import ANYTHING, Pattern, accepts, variables, within
from gradrules.custom.rule import Rule
from gradrules.errors import name_of
from gradrules.signature import Binding, same_default


def without_replaced(rules: Sequence[Rule]) -> list[Rule]:
    """The rules that no later one with the same signature and mode has replaced."""

    def replaces(new: Rule, old: Rule) -> bool:
        return {new.kind, old.kind} != {"reverse", "forward"} and new.has_signature_of(old)

    return [r for i, r in enumerate(rules) if not any(replaces(new, r) for new in rules[i + 1 :])]


class Candidate(NamedTuple):
    """A rule, with a way of spelling a call fitted to its signature."""

    rule: Rule
    binding: Binding
    checks: tuple[tuple[int, Pattern], ...]  # the positions whose annotation says something

    @staticmethod
    def fit(rule: Rule, call: Binding) -> Candidate | str:
        signature = rule.signature
        binding = signature.fit(call)
        if isinstance(binding, str):
            return binding
        checks = tuple(
            (i, signature.pattern(i))
            for i, argument in enumerate(binding.positional)
            if signature.pattern(i) != ANYTHING
            # `k: int = None` is common, and must not reject its own default.
            and not (
                argument.source is None
                and same_default(argument.default, signature.parameter(i).default)
            )
        )
        return Candidate(rule, binding, checks)

    def objection(self, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
        """The first position whose annotation rejects its argument."""
        bindings: dict[Any, Any] = {}
        for position, pattern in self.checks:
            if not accepts(
                pattern, self.binding.positional[position].value(args, kwargs), bindings
            ):
                return position
        return None

    def at_least_as_narrow(self, other: Candidate) -> bool:
        """Whether at every argument this accepts a subset of what the other does."""
        mine, theirs = self.rule.signature, other.rule.signature
        sizes = len(self.binding.positional), len(other.binding.positional)
        for i in range(max(sizes)):
            a = mine.pattern(i) if i < sizes[0] else ANYTHING
            b = theirs.pattern(i) if i < sizes[1] else ANYTHING
            if not within(a, b):
                return False
        # Where the other repeats a TypeVar, this must tie the same two arguments together.
        for i, j in itertools.combinations(range(min(sizes)), 2):
            if variables(theirs.pattern(i)) & variables(theirs.pattern(j)):
                a, b = mine.pattern(i), mine.pattern(j)
                narrower = a == b and not within(theirs.pattern(i), a)
                if not (variables(a) & variables(b) or narrower):
                    return False
        return True

    def rank(self, mode: Mode) -> tuple[Any, ...]:
        """What decides between signatures that accept the same values."""
        signature = self.rule.signature
        given = sum(
            a.source is not None for a in self.binding.positional[: len(signature.positional)]
        )
        return (
            given,
            signature.variadic is None,
            not self.binding.dropped_defaults,
            -len(signature.positional),
            self.rule.kind not in ("reverse", "forward") or self.rule.kind == mode,
        )


def best(candidates: Sequence[Candidate], mode: Mode) -> list[Candidate]:
    """The candidates that no other beats. More than one is a tie."""

    def beats(a: Candidate, b: Candidate) -> bool:
        return a.at_least_as_narrow(b) and (
            not b.at_least_as_narrow(a) or a.rank(mode) > b.rank(mode)
        )

    return [b for b in candidates if not any(a is not b and beats(a, b) for a in candidates)]


def settling_signature(
    tied: Sequence[Candidate], args: Sequence[Any], kwargs: dict[str, Any]
) -> str:
    """A signature that is at least as narrow as each of the tied ones."""
    parameters = []
    for i in range(min(len(candidate.binding.positional) for candidate in tied)):
        signatures = [candidate.rule.signature for candidate in tied]
        narrowest = [
            s for s in signatures if all(within(s.pattern(i), t.pattern(i)) for t in signatures)
        ]
        name = signatures[0].name(i).replace("[", "_").replace("]", "")
        if narrowest:
            parameters.append(name + "".join(narrowest[0].text(i).partition(":")[1:]))
        else:
            parameters.append(
                f"{name}: {type_text(tied[0].binding.positional[i].value(args, kwargs))}"
            )
    return f"({', '.join(parameters)})"


def type_text(value: object) -> str:
    """The narrowest annotation for a value."""
    plain = concrete(value)
    if is_tracked(value):
        return f"{type(value).__name__}[np.{plain.dtype}]"
    if isinstance(plain, np.ndarray):
        return f"NDArray[np.{plain.dtype}]"
    return name_of(type(plain))
