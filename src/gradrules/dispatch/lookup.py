"""A function's declared rules, and the way from a call to the one that runs.

1. Of the declared rules that fit, the one with the most specific signature. A `grad_from_rule`
   leads to its `rule=` or `library=`; with neither, to `default_library`, then to installed ones.
2. If none fits, and none is a `grad_from_rule`, an installed library of the function's own package.
3. The built-in rule.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

from gradrules.core.callees import is_routine
from gradrules.core.containers import COMMON_LEAVES, flatten, map_leaves
from gradrules.core.levels import (
    Mode,
    Trace,
    holds_tracked,
    recording_trace,
    this_thread,
    top_trace,
)
from gradrules.core.locks import declaring
from gradrules.core.operands import unbox_objects
from gradrules.core.operation import NO_MATCH, Operation
from gradrules.core.starter import Starter
from gradrules.core.values import Function
from gradrules.custom.both_modes import ReadyMade, WrittenCall, with_both_modes
from gradrules.custom.call import RuleCall
from gradrules.custom.foreign import FAILED, agrees_with_plain, attempt, call_plain
from gradrules.custom.rule import Rule
from gradrules.custom.simple import call_simply
from gradrules.dispatch import installed
from gradrules.dispatch.candidates import (
    Candidate,
    best,
    settling_signature,
    type_text,
    without_replaced,
)
from gradrules.dispatch.library import RuleLibrary, rules_for
from gradrules.errors import AmbiguousRuleError, EscapeError, NoRuleError, describe, name_of
from gradrules.signature import Binding, Signature
from gradrules.traces.tape import Tape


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

    def objections(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        lines = []
        for rule, fit in self.fitted:
            if not isinstance(fit, str):
                position = fit.objection(args, kwargs) or 0
                value = fit.binding.positional[position].value(args, kwargs)
                fit = f"`{rule.signature.text(position)}` does not accept this {type_text(value)}"
            lines.append(f"\n  {rule}: {fit}")
        return "".join(lines)


class RuleSet:
    """The rules that users have declared for one function."""

    def __init__(self, op: Operation) -> None:
        self.op = op
        self.rules: list[Rule] = []
        self.public: Any = op.function  # what a library's rule is given as `f`
        self.is_own_rule = False  # the function of a `@grad` def, which `prepare` may look into
        self.native: object = None  # the compiled function that it applies to each element
        self._choices: dict[Any, Choices] = {}
        self._may_import = (
            True  # a stub, or for want of any rule an installed library, may have one
        )
        # By version and number of arguments: the only rule, where it takes them as they come.
        self._simple: dict[tuple[int, int], Rule] = {}

    @staticmethod
    def of(op: Operation) -> RuleSet:
        with declaring:
            if not isinstance(op.rules, RuleSet):
                op.rules = RuleSet(op)
            return op.rules

    def add(self, rule: Rule) -> None:
        with declaring:
            self.rules = [*self.rules, rule]
            self._may_import = any(each.kind == "import" for each in self.rules)
            self.op.rules_changed()

    def set_native(self, native: object) -> None:
        with declaring:
            self.native = native
            self.op.rules_changed()

    def call(self, args: Sequence[Any], kwargs: dict[str, Any], callee: Any = None) -> Any:
        """A call of a primitive. `callee` stands in for a function that is a dataclass instance."""
        traces = this_thread.traces
        if len(traces) == 1 and not kwargs and callee is None:
            tape = traces[0]
            if type(tape) is Tape and tape.closed is None and tape.listener is None:
                rule = self._simple.get((self.op.version, len(args)))
                if rule and (result := call_simply(rule, tape, args)) is not NotImplemented:
                    for fingerprint in tape.fingerprints:
                        fingerprint.ruled(result, args, kwargs, self.rules)
                    return result
        for trace in traces:
            trace.note(self.op)
        function = self.op.function if callee is None else callee
        args, top = _gather(function, args, kwargs)
        if self._may_import and not _has_fields(function):
            if (result := self._with_closures(args, kwargs)) is not NO_MATCH:
                return result
        if top is not None and top.differentiates:
            result = self._differentiate(top, function, args, kwargs)
            return self.op.run_builtin(args, kwargs) if result is NO_MATCH else result
        if (top := top or recording_trace()) is None:
            return call_plain(function, args, kwargs)
        inlines = top.records and not top.verbatim
        if self.is_own_rule and inlines and not any(rule.opaque for rule in self.rules):
            code = function, args, kwargs
            result = attempt(lambda: _inlined(function, args, kwargs, top), code=code)
            if result is not FAILED:
                return result
        if _has_fields(function):
            return top.process_primitive(operator.call, (function, *args), kwargs)
        return top.process_primitive(self.public, args, kwargs)

    def apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call of a NumPy function, which gives NO_MATCH if its built-in rule is to be used."""
        args, top = _gather(self.op.function, args, kwargs)
        if top is None or not top.differentiates:
            return NO_MATCH
        return self._differentiate(top, self.op.function, args, kwargs)

    def _differentiate(
        self, top: Trace, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        """The call by a declared or an installed rule. NO_MATCH if the built-in one is left."""
        version = self.op.version  # another thread may declare a rule from here on
        choices = self._fitted(args, kwargs)
        found = choices.best(args, kwargs, top.mode) or self._undeclared(choices)
        if self._leaves_to_builtin(found, choices):
            return NO_MATCH
        if not found:
            raise self._no_match(choices, args, kwargs)
        declared = found[0].rule
        if len(found) > 1 or declared.kind == "import":
            chosen = self._settle(found, choices, args, kwargs, top.mode)
        else:
            chosen = found[0]
        rule, binding = chosen.rule, chosen.binding
        if len(self.rules) == 1 and rule is self.rules[0] and rule.kind == "reverse":
            as_written = [argument.source for argument in binding.positional] == [*range(len(args))]
            if as_written and not (chosen.checks or binding.keywords or _has_fields(function)):
                self._simple = {(version, len(args)): rule}
        positional = [argument.value(args, kwargs) for argument in binding.positional]
        keywords = {name: a.value(args, kwargs) for name, a in binding.keywords.items()}
        for name, value in keywords.items():
            if holds_tracked(value):
                raise EscapeError(
                    f"a tracked value was passed to {name_of(function)} as {name}=, but "
                    f"{describe(rule.function)} returns tangents only for positional parameters. "
                    f"Make {name} positional, or pass gr.stop_gradient({name})."
                )
        if rule.takes_function and not self._takes_instance(rule):
            positional.insert(0, function if _has_fields(function) else self.public)
        elif _has_fields(function) and not rule.takes_function and holds_tracked(function):
            raise EscapeError(
                f"the fields of this {name_of(function)} are tracked, but "
                f"{describe(rule.function)} returns no tangent for them. Declare the rule on its "
                "__call__ method."
            )

        def one_level_down() -> object:
            callee, below, named = map_leaves(top.open, (function, tuple(args), kwargs))
            if self.op.is_numpy:
                return self.op.function(*below, **named)
            return self.call(below, named, callee)

        opaque = rule.opaque or declared.opaque
        call = RuleCall(rule, positional, keywords, opaque, one_level_down, self.public)
        if top.listener is not None:
            top.listener(self, function, args, kwargs, call)
        result = top.process_rule(call)
        for fingerprint in top.fingerprints:
            fingerprint.ruled(result, args, kwargs, self.rules)
        return result

    def declared_for(self, args: Sequence[Any], kwargs: dict[str, Any], mode: Mode) -> list[Rule]:
        """The declared rules that fit a call best."""
        return [found.rule for found in self._fitted(args, kwargs).best(args, kwargs, mode)]

    def _with_closures(self, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """A ready-made rule may take the boxes that a callable argument reaches. Else NO_MATCH."""
        if COMMON_LEAVES.issuperset(map(type, flatten((args, kwargs))[0])):
            return NO_MATCH
        mode = this_thread.traces[-1].mode if this_thread.traces else "reverse"
        try:
            choices = self._fitted(args, kwargs)
            if not (found := choices.best(args, kwargs, mode) or self._undeclared(choices)):
                return NO_MATCH
            chosen = self._settle(found, choices, args, kwargs, mode)
        except (NoRuleError, AmbiguousRuleError, TypeError):  # raised again if a rule is needed
            return NO_MATCH
        rule, binding = chosen.rule, chosen.binding
        if not isinstance(rule.function, ReadyMade) or self._takes_instance(rule):
            return NO_MATCH
        positional = [argument.value(args, kwargs) for argument in binding.positional]
        keywords = {name: a.value(args, kwargs) for name, a in binding.keywords.items()}
        opaque = rule.opaque or found[0].rule.opaque
        call = WrittenCall(self.op.function, args, kwargs, positional, keywords, opaque)
        return rule.function.with_closures(call)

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


def _inlined(function: Function, args: Sequence[Any], kwargs: dict[str, Any], top: Trace) -> object:
    result = call_plain(function, args, kwargs, above=top)
    agrees = agrees_with_plain(result, functools.partial(call_plain, function), (args, kwargs))
    return result if agrees else FAILED


def _has_fields(function: object) -> bool:
    return dataclasses.is_dataclass(function) and not isinstance(function, type)


def _gather(
    function: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Trace | None]:
    """The arguments with object arrays turned into tracked ones, and the highest trace in them."""
    if not kwargs and COMMON_LEAVES.issuperset(map(type, args)) and not _has_fields(function):
        args = [unbox_objects(arg) for arg in args]
        return args, top_trace(args)
    everything = flatten(function)[0]
    gathered = []
    for value in (*args, *kwargs.values()):
        leaves, structure = flatten(value)
        boxed = [unbox_objects(leaf) for leaf in leaves]
        changed = any(map(operator.is_not, leaves, boxed))
        gathered.append(structure.build(boxed) if changed else value)
        everything += boxed
    kwargs.update(zip(list(kwargs), gathered[len(args) :], strict=True))
    return gathered[: len(args)], top_trace(everything)


def _defaults_beyond(call: Binding, stub: Binding) -> dict[str, Any]:
    """The stub's defaults for parameters that the function takes only through `**kwargs`."""
    named = {argument.name for argument in call.positional}
    return {n: a for n, a in stub.keywords.items() if a.source is None and n not in named}


def _same_arguments(a: Binding, b: Binding) -> bool:
    def sources(binding: Binding) -> list[Any]:
        arguments = [*binding.positional, *(binding.keywords[k] for k in sorted(binding.keywords))]
        return [(x.source, repr(x.default)) for x in arguments]

    return sources(a) == sources(b)
