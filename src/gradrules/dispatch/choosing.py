"""Which of a function's rules a call goes to.

1. Of the declared rules that fit, the one with the most specific signature. A `grad_from_rule`
   leads to its `rule=` or `library=`; with neither, to `default_library`, then to installed ones.
2. If none fits, and none is a `grad_from_rule`, an installed library of the function's own package.
3. The built-in rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradrules.core.callees import is_routine
from gradrules.core.levels import Mode
from gradrules.core.locks import declaring
from gradrules.core.operation import Operation
from gradrules.core.starter import Starter
from gradrules.custom.both_modes import with_both_modes
from gradrules.custom.rule import Rule
from gradrules.dispatch import installed
from gradrules.dispatch.candidates import (
    Candidate,
    best,
    settling_signature,
    type_text,
    without_replaced,
)
from gradrules.dispatch.library import RuleLibrary, rules_for
from gradrules.errors import AmbiguousRuleError, NoRuleError, describe, name_of
from gradrules.signature import Binding, Signature


class Choices:
    """Some rules, fitted to one way of spelling a call."""

    def __init__(self, rules: Sequence[Rule], call: Binding) -> None:
        self.call = call
        self.fitted = [(rule, Candidate.fit(rule, call)) for rule in without_replaced(rules)]
        self.candidates = [c for _, c in self.fitted if not isinstance(c, str)]
        self._best: dict[Any, list[Candidate]] = {}
        self.imports: dict[Rule, Choices] = {}

    def best(self, args: Sequence[Any], kwargs: dict[str, Any], mode: Mode) -> list[Candidate]:
        found = [c for c in self.candidates if not c.checks or c.objection(args, kwargs) is None]
        if len(found) < 2:
            return found
        key = (mode, *[candidate.rule for candidate in found])
        if key not in self._best:
            self._best[key] = best(found, mode)
        return self._best[key]

    def has_checks(self) -> bool:
        """Whether the values of the arguments have a say, here or in a library."""
        imported = self.imports.values()
        return any(c.checks for c in self.candidates) or any(map(Choices.has_checks, imported))

    def objections(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        lines = []
        for rule, fit in self.fitted:
            if not isinstance(fit, str):
                position = fit.objection(args, kwargs) or 0
                value = fit.binding.positional[position].value(args, kwargs)
                fit = f"`{rule.signature.text(position)}` does not accept this {type_text(value)}"
            lines.append(f"\n  {rule}: {fit}")
        return "".join(lines)


class Chooser:
    """The rules that users have declared for one function, and the choice among them."""

    def __init__(self, op: Operation) -> None:
        self.op = op
        self.rules: list[Rule] = []
        self._choices: dict[Any, Choices] = {}

    def declared_for(self, args: Sequence[Any], kwargs: dict[str, Any], mode: Mode) -> list[Rule]:
        """The declared rules that fit a call best."""
        return [found.rule for found in self._fitted(args, kwargs).best(args, kwargs, mode)]

    def _undeclared(self, choices: Choices) -> list[Candidate]:
        """The rules that the function's own package ships, unless stubs say which calls get one."""
        if any(rule.kind == "import" for rule in self.rules):
            return []
        library = installed.undeclared(self.op.function)
        return [] if library is None else [Candidate(library.stub, choices.call, ())]

    def _leaves_to_builtin(self, found: list[Candidate], choices: Choices) -> bool:
        """Whether nothing fits, or only stubs whose libraries have no rule, and it has one."""
        if self.op.composite is None or self.op.traits.needs_like:
            return False
        for stub in (candidate.rule for candidate in found):
            if stub.kind != "import" or stub.source is not None or stub in choices.imports:
                return False
        return not found or not self._offered(None)

    def _offered(self, source: Rule | RuleLibrary | None) -> list[Rule]:
        """The rules that a stub with this source imports."""
        rules = rules_for(self.op, source)
        return installed.requested(self.op.function) if not rules and source is None else rules

    def _fitted(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Choices:
        """The declared rules, fitted to the way in which a call is spelled."""
        key = (self.op.version, len(args), *kwargs)
        choices = self._choices.get(key)
        if choices is None:
            call: Any = Binding.as_written(len(args), kwargs)
            if (original := Signature.of_function(self.op.function)) is not None:
                try:
                    original.declared.bind(*args, **kwargs)
                except TypeError as error:
                    raise TypeError(f"{name_of(self.op.function)}() {error}") from None
                call = original.fit(call)
            with declaring:
                self.rules = without_replaced(self.rules)
                choices = Choices(self.rules, call)
                self._choices = {k: c for k, c in self._choices.items() if k[0] == key[0]}
                self._choices[key] = choices
        return choices

    def _settle(
        self,
        found: list[Candidate],
        choices: Choices,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        mode: Mode,
    ) -> Candidate:
        """The one rule that the best candidates lead to."""
        reached = [
            self._imported(c, choices, args, kwargs, mode) if c.rule.kind == "import" else c
            for c in found
        ]
        first = reached[0]
        for other in reached[1:]:
            is_imported = first.rule not in self.rules
            same_def = is_imported and other.rule.function is first.rule.function
            if not same_def or not _same_arguments(first.binding, other.binding):
                raise AmbiguousRuleError(
                    f"this call of {name_of(self.op.function)} fits these rules equally well:"
                    + "".join(f"\n  {candidate.rule}" for candidate in found)
                    + f"\nDeclare one for {settling_signature(found, args, kwargs)} to settle it."
                )
        return first

    def _imported(
        self,
        stub: Candidate,
        choices: Choices,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        mode: Mode,
    ) -> Candidate:
        """The library's rule that a `grad_from_rule` leads to."""
        name = name_of(self.op.function)
        if stub.rule not in choices.imports:
            if not (rules := self._offered(stub.rule.source)):
                raise NoRuleError(
                    f"{describe(stub.rule.function)} imports its rule, but "
                    f"{stub.rule.source or 'the default library'} has none for {name}. Register "
                    f"one with @library.rrule({name}), install a package that ships one, or "
                    "pass library= or rule=." + installed.failures()
                )
            # The function's own defaults must reach the rule, also those that the stub leaves out.
            call = choices.call if stub.binding.dropped_defaults else stub.binding
            call = call._replace(keywords=_defaults_beyond(call, stub.binding) | call.keywords)
            if any(self._takes_instance(rule) for rule in rules):
                call = call._replace(positional=call.positional[1:])
            choices.imports[stub.rule] = Choices(with_both_modes(rules), call)
        imported = choices.imports[stub.rule]
        found = imported.best(args, kwargs, mode)
        if not found:
            raise self._no_match(imported, args, kwargs)
        chosen = self._settle(found, imported, args, kwargs, mode)
        if self._takes_instance(chosen.rule):
            positional = (stub.binding.positional[0], *chosen.binding.positional)
            chosen = chosen._replace(binding=chosen.binding._replace(positional=positional))
        return chosen

    def _takes_instance(self, rule: Rule) -> bool:
        """Whether a library's rule for `__call__(self, x)` is `rule(f, x)`, with `self` as `f`."""
        if not rule.takes_function or getattr(self.op.function, "__name__", None) != "__call__":
            return False
        method, mine = Signature(self.op.function), rule.signature
        if (method.variadic is None) != (mine.variadic is None):
            return False
        required = [p for p in mine.positional if p.default is p.empty]
        return len(required) + 1 == sum(p.default is p.empty for p in method.positional)

    def _no_match(
        self, choices: Choices, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> NoRuleError:
        name = name_of(self.op.function)
        if not choices.fitted:
            return NoRuleError(
                f"{name} is a primitive with no rule, and was called with a tracked value. Declare "
                f"one with @gr.grad(of={name}), or mark it @gr.nondifferentiable."
                + (f"\n{Starter().advice()}" if is_routine(self.op.function) else "")
                + installed.advice(self.op.function)
            )
        return NoRuleError(
            f"no rule of {name} fits this call:{choices.objections(args, kwargs)}\n"
            "Declare a rule for these arguments, or widen an annotation." + installed.failures()
        )


def _defaults_beyond(call: Binding, stub: Binding) -> dict[str, Any]:
    """The stub's defaults for parameters that the function takes only through `**kwargs`."""
    named = {argument.name for argument in call.positional}
    return {n: a for n, a in stub.keywords.items() if a.source is None and n not in named}


def _same_arguments(a: Binding, b: Binding) -> bool:
    def sources(binding: Binding) -> list[Any]:
        arguments = [*binding.positional, *(binding.keywords[k] for k in sorted(binding.keywords))]
        return [(x.source, repr(x.default)) for x in arguments]

    return sources(a) == sources(b)
