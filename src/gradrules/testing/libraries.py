"""Running `check_rule` over the examples that a library declares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradrules.core.operation import Operation
from gradrules.core.values import Function
from gradrules.custom.rule import Rule
from gradrules.decorators import primitive
from gradrules.dispatch.candidates import without_replaced
from gradrules.dispatch.library import Example, RuleLibrary, examples_of
from gradrules.dispatch.lookup import RuleSet
from gradrules.testing.checker import RuleChecker


class Verdict(NamedTuple):
    function: Function
    rule: Rule
    outcome: Literal["passed", "failed", "no examples"]
    cause: str = ""


def verdicts(library: RuleLibrary, checker: RuleChecker) -> Iterator[Verdict]:
    for op, declared in list(library._rules.items()):
        rules = without_replaced(declared)
        for rule in rules:
            try:
                examples = examples_of(library, rule)
            except Exception as error:
                yield Verdict(op.function, rule, "failed", _described(error))
                continue
            with _only_with(op, _serving_both_modes(rule, rules)) as f:
                causes = [_fault(f, rule, example, checker) for example in examples]
            failures = [
                f"Example {i} of {len(causes)}: {cause}"
                for i, cause in enumerate(causes, 1)
                if cause
            ]
            if failures:
                yield Verdict(op.function, rule, "failed", "\n".join(failures))
            else:
                yield Verdict(op.function, rule, "passed" if examples else "no examples")


def _serving_both_modes(rule: Rule, rules: list[Rule]) -> list[Rule]:
    """Without those of the other mode, so that neither hides the other or takes its blame."""
    return [other for other in rules if {rule.kind, other.kind} != {"reverse", "forward"}]


@contextlib.contextmanager
def _only_with(op: Operation, rules: list[Rule]) -> Iterator[Function]:
    """The function's primitive, with these rules in place of any that would come first."""
    library, declared = RuleLibrary("checked"), RuleSet.of(op)
    library._rules[op] = rules
    stub = Rule.declared(lambda *args, **kwargs: ..., "import", "check", source=library)
    before, declared.rules = declared.rules, []
    try:
        declared.add(stub)
        yield primitive(op.function)
    finally:
        declared.rules = before
        op.rules_changed()


def _fault(f: Function, rule: Rule, example: Example, checker: RuleChecker) -> str | None:
    calls: list[tuple[tuple[object, ...], dict[str, object]]] = []
    try:
        if isinstance(example, tuple):
            calls.append((example, {}))
        else:
            example(lambda *args, **kwargs: calls.append((args, kwargs)))
        reached = [checker._check(f, args, kwargs) for args, kwargs in calls]
    except (Exception, SystemExit) as error:
        return _described(error)
    if not calls:
        return "it makes no call. Write it as lambda f: f(...)."
    if not all(rule in rules for rules in reached):
        return "another rule fits it better, so it does not check this one."
    return None


def _described(error: BaseException) -> str:
    kind = "" if type(error) is AssertionError and str(error) else f"{type(error).__name__}: "
    return "\n".join([f"{kind}{error}", *getattr(error, "__notes__", ())])
