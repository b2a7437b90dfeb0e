"""A user's declaration of a rule."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any, Literal

from gradrules.core.levels import Fence
from gradrules.core.values import Function
from gradrules.errors import SignatureError, describe
from gradrules.signature import Scope, Signature

RuleKind = Literal["reverse", "forward", "scalar", "import"]


class ServesBothModes:
    """The base of `ReadyMade`, for this module, which that one imports."""


@dataclass(eq=False)
class Rule:
    """A def that returns a pullback, a pushforward or partials; or a stub that imports a rule."""

    function: Any
    kind: RuleKind
    opaque: bool = False
    takes_function: bool = False  # a library's rule gets the primitive first
    source: Any = None  # of an import: a Rule, a library, or None for the default ones
    scope: Scope | None = None
    hidden_parts: frozenset[str] | None = None  # what `side_effects` found, once it has looked
    variables: Any = field(default=None, repr=False)  # of its latest map, as `shallow` read them
    _signature: Signature | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.fence = Fence(self.function, None)
        self.is_forward = self.kind == "forward"
        self.is_ready_made = isinstance(self.function, ServesBothModes)

    @staticmethod
    def declared(function: Function, kind: RuleKind, decorator: str, **options: Any) -> Rule:
        """A rule whose def is checked now, where the user's mistake is."""
        takes_function = options.get("takes_function", False)
        if not (callable(function) if takes_function else inspect.isfunction(function)):
            raise SignatureError(
                f"{decorator} takes a function defined with def or lambda, not {function!r}. "
                + _NOT_A_DEF[callable(function)]
            )
        check_synchronous(function, decorator)
        rule = Rule(function, kind, scope=Scope(function), **options)
        if not rule.signature.positional and rule.signature.variadic is None:
            first = "the result, then " if kind == "scalar" else "the function, then "
            raise SignatureError(
                f"{describe(function)} has no positional parameter to differentiate. It must take "
                f"{first if rule.skips else ''}the arguments, by position."
            )
        return rule

    @property
    def skips(self) -> int:
        return int(self.takes_function or self.kind == "scalar")

    @property
    def signature(self) -> Signature:
        if self._signature is None:
            self._signature = Signature(self.function, self.skips, self.scope)
        return self._signature

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_signature": None, "variables": None}

    def __str__(self) -> str:
        name, _, place = describe(self.function).partition(" ")
        return f"{name}{self.signature} {place}".rstrip()

    def has_signature_of(self, other: Rule) -> bool:
        mine, theirs = self.signature, other.signature
        return (mine.variadic is None) == (theirs.variadic is None) and (
            mine.patterns == theirs.patterns
        )


_NOT_A_DEF = {
    True: "To give a rule to another callable, use @gr.grad(of=gr.primitive(f)); to differentiate "
    "a function, use gr.gradient(f).",
    False: "Options go by keyword, as in @gr.grad(of=f).",
}


def check_synchronous(function: Function, decorator: str) -> None:
    tests = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
    if any(test(function) for test in tests):
        raise SignatureError(
            f"{describe(function)} is async or a generator, but {decorator} needs its result at "
            "once. Write an ordinary def that returns it."
        )
