"""Library rules that serve both modes, and are told which arguments are tracked."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gradrules.core.containers import Structure, flatten
from gradrules.core.operands import is_inexact
from gradrules.core.operation import NO_MATCH
from gradrules.core.values import Function
from gradrules.custom.rule import Rule, ServesBothModes


class Marks(list[bool]):
    """Which leaves of an argument are tracked."""

    def __init__(self, structure: Structure, flags: Iterable[bool]) -> None:
        super().__init__(flags)
        self.structure = structure


TrackedFlags = Sequence[Marks]  # for `f` and each positional argument


class WrittenCall(NamedTuple):
    """A call as the function takes it, and as its rule does."""

    function: Function
    args: Sequence[Any]
    kwargs: dict[str, Any]
    positional: Sequence[Any]
    keywords: dict[str, Any]
    opaque: bool


class ReadyMade(ServesBothModes):
    """A library's reverse rule. gradrules itself calls `linearize`, which can do more."""

    def __call__(self, f: Any, /, *args: object, **kwargs: object) -> tuple[Any, Any]:
        return self.linearize(False, self.presumed(args), (f, *args), kwargs)

    def presumed(self, args: Sequence[Any]) -> TrackedFlags:
        """What counts as tracked when other code calls the rule."""
        flat = map(flatten, (None, *args))
        return [Marks(structure, map(is_inexact, leaves)) for leaves, structure in flat]

    def with_closures(self, call: WrittenCall) -> object:
        """The result of a call whose arguments hide boxes, if it looks for those. Else NO_MATCH."""
        return NO_MATCH

    def linearize(
        self, forward: bool, flags: TrackedFlags, call: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[..., Any]]:
        """The value of `call`, which is `(f, *args)`, and its pushforward or pullback."""
        raise NotImplementedError


def with_both_modes(rules: Sequence[Rule]) -> list[Rule]:
    """Adds the forward twin of each ready-made rule: first, so that a declared one replaces it."""
    ready = [r for r in rules if r.kind == "reverse" and isinstance(r.function, ReadyMade)]
    return [*[dataclasses.replace(rule, kind="forward") for rule in ready], *rules]
