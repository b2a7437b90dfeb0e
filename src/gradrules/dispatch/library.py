"""Collections of rules that need no import of gradrules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gradrules.core.locks import declaring
from gradrules.core.operation import Operation, operation
from gradrules.core.values import Function
from gradrules.custom.rule import Rule, RuleKind
from gradrules.dispatch.candidates import without_replaced
from gradrules.dispatch.unwrapping import underlying
from gradrules.errors import SignatureError

R = TypeVar("R", bound=Callable[..., Any])


class RuleLibrary:
    """Rules of the form `rule(f, *args, **kwargs) -> (value, pullback)`, for any callables.

    A library changes nothing by itself: `grad_from_rule` says which calls use it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._rules: dict[Operation, list[Rule]] = {}

    def __repr__(self) -> str:
        return f"RuleLibrary({self.name!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return "default_library" if self is default_library else super().__reduce_ex__(protocol)

    def rrule(self, function: Callable[..., Any], /, *, opaque: bool = False) -> Callable[[R], R]:
        """Declare a rule that returns `(value, pullback)`.

        The pullback returns a tuple: the tangent of `f` itself, then one for each argument.
        """
        return self._declare(function, "reverse", "rrule", opaque)

    def frule(self, function: Callable[..., Any], /, *, opaque: bool = False) -> Callable[[R], R]:
        """Declare a rule that returns `(value, pushforward)`.

        The pushforward takes the tangent of `f` itself, then one for each argument.
        """
        return self._declare(function, "forward", "frule", opaque)

    def _declare(
        self, function: Function, kind: RuleKind, name: str, opaque: bool
    ) -> Callable[[R], R]:
        if not callable(underlying(function)):
            raise SignatureError(
                f"{name} takes the function that the rule is for, as in @lib.{name}(f), not "
                f"{function!r}."
            )

        def decorate(rule: R) -> R:
            declared = Rule.declared(rule, kind, f"@{name}", takes_function=True, opaque=opaque)
            add_rule(self, operation(underlying(function)), declared)
            return rule

        return decorate


default_library = RuleLibrary("default")


def add_rule(library: RuleLibrary, op: Operation, rule: Rule) -> None:
    with declaring:
        library._rules[op] = [*library._rules.get(op, ()), rule]
        op.rules_changed()


def as_library(source: object) -> RuleLibrary:
    """A library, or one with the rules of a `{function: rule}` mapping."""
    if isinstance(source, RuleLibrary):
        return source
    if not isinstance(source, Mapping):
        raise SignatureError(
            f"library= takes a RuleLibrary or a {{function: rule}} mapping, not {source!r}. For a "
            "single rule, use rule=."
        )
    library = RuleLibrary("mapping")
    for function, rule in source.items():
        library.rrule(function)(rule)
    return library


def rules_for(op: Operation, source: Rule | RuleLibrary | None) -> list[Rule]:
    """What an import may choose from."""
    if isinstance(source, Rule):
        return [source]
    rules = (source or default_library)._rules
    with declaring:
        if op in rules:
            rules[op] = without_replaced(rules[op])
        return rules.get(op, [])


def rules_of_function(library: RuleLibrary, function: Function) -> list[Rule]:
    """A library's rules for a function, without making an operation for one that has none."""
    is_bound = hasattr(function, "__self__")  # each access makes a new, equal object
    for op, rules in list(library._rules.items()):
        if op.function is function or (is_bound and op.function == function):
            return rules
    return []
