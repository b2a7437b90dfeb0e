"""Collections of rules that need no import of gradrules."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from gradrules.core.locks import declaring
from gradrules.core.operation import Operation, existing_operation, operation
from gradrules.core.values import Function
from gradrules.custom.rule import Rule, RuleKind
from gradrules.dispatch.candidates import without_replaced
from gradrules.dispatch.unwrapping import class_method, underlying
from gradrules.errors import SignatureError

R = TypeVar("R", bound=Callable[..., Any])
# A call to check a rule with: its positional arguments, or `lambda f: f(...)`.
Example = tuple[object, ...] | Callable[[Callable[..., object]], object]


class RuleLibrary:
    """Rules of the form `rule(f, *args, **kwargs) -> (value, pullback)`, for any callables.

    A library changes nothing by itself: `grad_from_rule` says which calls use it. A rule's
    `examples` are the calls that `python -m gradrules check` tries.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._rules: dict[Operation, list[Rule]] = {}
        self._examples: dict[Rule, list[Example]] = {}

    def __repr__(self) -> str:
        return f"RuleLibrary({self.name!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return "default_library" if self is default_library else super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_examples": {}}  # they may be lambdas, and no worker needs them

    def rrule(
        self, function: Function, /, *, opaque: bool = False, examples: Iterable[Example] = ()
    ) -> Callable[[R], R]:
        """Declare a rule that returns `(value, pullback)`.

        The pullback returns a tuple: the tangent of `f` itself, then one for each argument.
        """
        return self._declare(function, "reverse", "rrule", opaque, examples)

    def frule(
        self, function: Function, /, *, opaque: bool = False, examples: Iterable[Example] = ()
    ) -> Callable[[R], R]:
        """Declare a rule that returns `(value, pushforward)`.

        The pushforward takes the tangent of `f` itself, then one for each argument.
        """
        return self._declare(function, "forward", "frule", opaque, examples)

    def scalar_rule(
        self, function: Function, /, *, opaque: bool = False, examples: Iterable[Example] = ()
    ) -> Callable[[R], R]:
        """Declare the rule of an elementwise function: `partials(result, *args)`.

        As with `gr.scalar_rule`, the def returns the derivative in each argument.
        """
        return self._declare(function, "scalar", "scalar_rule", opaque, examples)

    def _declare(
        self, function: Function, kind: RuleKind, name: str, opaque: bool, examples: object
    ) -> Callable[[R], R]:
        if not callable(underlying(function)):
            raise SignatureError(
                f"{name} takes the function that the rule is for, as in @lib.{name}(f), not "
                f"{function!r}."
            )
        calls = _as_examples(examples)

        def decorate(rule: R) -> R:
            declared = Rule.declared(
                rule, kind, f"@{name}", takes_function=kind != "scalar", opaque=opaque
            )
            if calls:
                self._examples[declared] = calls
            add_rule(self, operation(underlying(function)), declared)
            return rule

        return decorate


def _as_examples(examples: object) -> list[Example]:
    calls = list(examples) if isinstance(examples, Iterable) else None
    if calls is None or not all(isinstance(call, tuple) or callable(call) for call in calls):
        raise SignatureError(
            "examples takes a list of calls, each a tuple of arguments or a function that makes "
            f"the call, as in [(1.0,), lambda f: f(2.0, steps=5)], not {reprlib.repr(examples)}."
        )
    return calls


def examples_of(library: RuleLibrary, rule: Rule) -> list[Example]:
    """Those it was declared with, else its def's `examples`, which a plain mapping can carry."""
    return library._examples.get(rule) or _as_examples(getattr(rule.function, "examples", ()))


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
    library = source or default_library
    rules = library._rules
    with declaring:
        if op in rules:
            rules[op] = without_replaced(rules[op])
        return rules.get(op) or _inherited(library, op.function)


def rules_of_function(library: RuleLibrary, function: Function) -> list[Rule]:
    """A library's rules for a function, without making an operation for one that has none."""
    is_bound = hasattr(function, "__self__")  # each access makes a new, equal object
    for op, rules in list(library._rules.items()):
        if op.function is function or (is_bound and op.function == function):
            return rules
    return _inherited(library, function)


def _inherited(library: RuleLibrary, function: Any) -> list[Rule]:
    """For a class method, the rules of the nearest base class's. Each class binds it anew."""
    if (member := class_method(function)) is not None:
        for base in function.__self__.__mro__[1:]:
            if inspect.getattr_static(base, function.__name__, None) is member:
                op = existing_operation(getattr(base, function.__name__))
                if op is not None and op in library._rules:
                    return library._rules[op]
    return []
