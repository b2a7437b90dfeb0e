"""The way from a call to the rule that `choosing` finds for it, or else to the function."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.loans import Loan
from gradrules.arrays.overwritten import Writes, note_write, standing_for
from gradrules.callstack import Place, Site, place_of_operation, user_site
from gradrules.core.containers import COMMON_LEAVES, LEAF, PLAIN_LEAVES, flatten
from gradrules.core.levels import (
    Mode,
    Trace,
    call_watchers,
    holds_tracked,
    recording_trace,
    this_thread,
    top_trace,
)
from gradrules.core.locks import declaring
from gradrules.core.operands import first_box, unbox_objects
from gradrules.core.operation import NO_MATCH, Operation, operation
from gradrules.core.values import Function
from gradrules.custom.body import ArgumentForm
from gradrules.custom.both_modes import ReadyMade, WrittenCall
from gradrules.custom.call import Route, RuleCall, Written
from gradrules.custom.foreign import (
    FAILED,
    agrees_with_plain,
    call_guarded,
    call_plain,
    call_untracked,
)
from gradrules.custom.mutation import (
    Mutated,
    Source,
    assign_finals,
    call_on_copies,
    check_targets,
    given,
    placed,
)
from gradrules.custom.rule import Rule
from gradrules.custom.side_effects import attempt_cleanly
from gradrules.dispatch.choosing import Chooser
from gradrules.dispatch.unwrapping import underlying
from gradrules.errors import (
    AmbiguousRuleError,
    EscapeError,
    NoRuleError,
    SignatureError,
    describe,
    name_of,
)
from gradrules.tracked import TrackedArray, TrackedScalar


class RuleSet(Chooser):
    """All that users have declared of one function."""

    def __init__(self, op: Operation) -> None:
        super().__init__(op)
        self.public: Any = op.function  # what a library's rule is given as `f`
        self.is_own_rule = False  # the function of a `@grad` def, which `prepare` may look into
        self.native: object = None  # the compiled function that it applies to each element
        self.mutates: tuple[Mutated, ...] = ()
        # A stub, or for want of any rule an installed library, may lead to a ready-made one.
        self._may_import = True
        self._routes: dict[Any, Route] = {}  # of the calls whose spelling alone chooses the rule
        self._is_instance = _has_fields(op.function)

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

    def set_mutates(self, mutates: tuple[Mutated, ...]) -> None:
        with declaring:
            self.mutates = mutates
            self.op.rules_changed()

    def call(
        self, args: Sequence[Any], kwargs: dict[str, Any], callee: Any = None, is_pure: bool = False
    ) -> Any:
        """A call of a primitive. `callee` stands in for a function that is a dataclass instance.

        With `is_pure`, it is a call of the pure form of a function that mutates.
        """
        if call_watchers:
            for trace in this_thread.traces:
                trace.note(self.op)
        function = self.op.function if callee is None else callee
        if self.mutates and not is_pure:
            return self._call_mutating(function, args, kwargs)
        args, top = _gather(function if self._is_instance else None, args, kwargs)
        if self._may_import and not (self._is_instance or self.mutates):
            if (result := self._with_closures(args, kwargs)) is not NO_MATCH:
                return result
        if top is not None and top.differentiates:
            result = self._differentiate((top, function, args, kwargs), place_of_operation())
            return self.op.run_builtin(args, kwargs) if result is NO_MATCH else result
        code = function
        if self.mutates:
            code = functools.partial(call_on_copies, function, self._sources(len(args), kwargs))
        if (top := top or recording_trace()) is None:
            return call_untracked(code, args, kwargs)
        inlines = top.records and not top.verbatim
        if self.is_own_rule and inlines and not any(rule.opaque for rule in self.rules):
            if (result := _inlined(function, code, args, kwargs, top)) is not FAILED:
                return result
        if self.mutates:
            return top.process_primitive(self._pure_form(), args, kwargs)
        if self._is_instance:
            return top.process_primitive(operator.call, (function, *args), kwargs)
        return top.process_primitive(self.public, args, kwargs)

    def apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call of a NumPy function, which gives NO_MATCH if its built-in rule is to be used."""
        args, top = _gather(None, args, kwargs)
        if top is not None and top.has_members and self.rules and holds_tracked((args, kwargs)):
            # A rule is written for one member, so an outer derivative must see each one's call.
            return top.process_primitive(self.op.function, args, kwargs)
        if top is None or not top.differentiates:
            return NO_MATCH
        return self._differentiate((top, self.op.function, args, kwargs), user_site())

    def mutated_in(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Mutated, Any]:
        """The arguments that a call will write into."""
        targets = given(self._sources(len(args), kwargs), args, kwargs)
        return dict(zip(self._placed(), targets, strict=True))

    def _placed(self) -> list[Mutated]:
        return [placed(each, [rule.signature for rule in self.rules]) for each in self.mutates]

    def _sources(self, count: int, keywords: Container[object]) -> list[Source]:
        return [each.source(count, keywords) for each in self._placed()]

    def _pure_form(self) -> Function:
        pure = functools.partial(_call_pure, self.public)
        vars(pure).update(__name__=name_of(self.public))
        return pure

    def _call_mutating(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        if first_box((function, args, kwargs)) is None and recording_trace() is None:
            return call_untracked(function, args, kwargs)
        targets = self.mutated_in(args, kwargs)
        check_targets(function, targets, args, kwargs)
        return assign_finals(function, targets, self.call(args, kwargs, function, is_pure=True))

    def _differentiate(self, written: Written, place: Place | Site) -> object:
        """The call by a declared or an installed rule. NO_MATCH if the built-in one is left."""
        top, function, args, kwargs = written
        key: tuple[Any, ...] = self.op.version, top.mode, len(args)
        if kwargs:
            key += (*kwargs,)
        route = self._routes.get(key) or self._find_route(key, args, kwargs, top.mode)
        if route is None:
            return NO_MATCH
        leaves, form = args, route.flat
        if route.direct is None:
            leaves, form = route.leaves_of(*self._rules_arguments(route, written))
        else:
            for arg in args:
                if type(arg) not in COMMON_LEAVES:
                    leaves, form = route.leaves_of(args, kwargs)
                    break
        call = RuleCall(route, leaves, form, written, place)
        if top.listener is not None:
            top.listener(self, function, args, kwargs, call)
        result = top.process_rule(call)
        if form.originals:  # the tape keeps the form, and must not keep the caller's containers
            form.originals = ()
        for fingerprint in top.fingerprints:
            fingerprint.ruled(result, args, kwargs, self.rules)
        if call.writes or route.may_write:
            call.note_writes(result)
        return result

    def _find_route(
        self, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any], mode: Mode
    ) -> Route | None:
        """None if the call is left to the built-in rule."""
        choices = self._fitted(args, kwargs)
        declared = choices.best(args, kwargs, mode)
        found = declared or self._undeclared(choices)
        if self._leaves_to_builtin(found, choices):
            return None
        if not found:
            raise self._no_match(choices, args, kwargs)
        rule, binding, _ = self._settle(found, choices, args, kwargs, mode)
        prepends = rule.takes_function and not self._takes_instance(rule)
        places: dict[Source, Source] = {a.source: n for n, a in binding.keywords.items()}
        places |= {a.source: i + prepends for i, a in enumerate(binding.positional)}
        sources = self._sources(len(args), kwargs) if self.mutates else []
        if sources and rule.kind == "scalar":
            raise SignatureError(
                f"{describe(rule.function)} is a scalar rule, but its function mutates an "
                "argument. Write the rule with @gr.grad."
            )
        mutated = [None if s is None else places.get(s) for s in sources if not rule.is_ready_made]
        is_as_written = [a.source for a in binding.positional] == [*range(len(args))]
        is_direct = is_as_written and not (
            prepends or kwargs or binding.keywords or self._is_instance
        )
        route = Route(
            rule,
            binding,
            opaque=rule.opaque or found[0].rule.opaque,
            primitive=self._pure_form() if sources and rule.is_ready_made else self.public,
            one_level_down=self._one_level_down,
            mutated=mutated,
            direct=self.op.function if is_direct else None,
            flat=ArgumentForm([LEAF] * (prepends + len(binding.positional)), [], mutated),
        )
        if declared and not choices.has_checks():  # routes of older rules are dropped
            self._routes = {k: r for k, r in self._routes.items() if k[0] == key[0]} | {key: route}
        return route

    def _rules_arguments(self, route: Route, written: Written) -> tuple[list[Any], dict[str, Any]]:
        (_, function, args, kwargs), rule, binding = written, route.rule, route.binding
        positional = [argument.value(args, kwargs) for argument in binding.positional]
        keywords = {name: a.value(args, kwargs) for name, a in binding.keywords.items()}
        for name, value in keywords.items():
            if holds_tracked(value):
                raise EscapeError(
                    f"a tracked value was passed to {name_of(function)} as {name}=, but "
                    f"{describe(rule.function)} returns tangents only for positional parameters. "
                    f"Make {name} positional, or pass gr.stop_gradient({name})."
                )
        if len(positional) < route.flat.count:
            positional.insert(0, function if self._is_instance else route.primitive)
        elif self._is_instance and not rule.takes_function and holds_tracked(function):
            raise EscapeError(
                f"the fields of this {name_of(function)} are tracked, but "
                f"{describe(rule.function)} returns no tangent for them. Declare the rule on its "
                "__call__ method."
            )
        return positional, keywords

    def _one_level_down(self, written: Written) -> tuple[Any, Writes]:
        """The same call with the highest trace's boxes opened: its value, and what it wrote."""
        top, function, args, kwargs = written
        leaves, structure = flatten((function, tuple(args), kwargs))
        opened = list(map(top.open, leaves))
        callee, below, named = structure.build(opened)
        if self.op.is_numpy:
            return self.op.function(*below, **named), ()
        call = functools.partial(self.call, callee=callee, is_pure=True)
        value, writes = call_guarded(call, below, named)
        return value, standing_for(writes, opened, leaves)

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


def _call_pure(primitive: Function, /, *args: object, **kwargs: object) -> object:
    return RuleSet.of(operation(underlying(primitive))).call(args, kwargs, is_pure=True)


def _inlined(
    function: Function, code: Function, args: Sequence[Any], kwargs: dict[str, Any], top: Trace
) -> object:
    """The value of a `@grad` def under `prepare`, from following `code`, which calls it."""
    loan = Loan(args, kwargs)

    def follow() -> object:
        result = call_plain(code, loan.args, loan.kwargs, above=top)
        agrees = agrees_with_plain(result, functools.partial(call_plain, code), (args, kwargs))
        return result if agrees else FAILED

    result = attempt_cleanly(follow, (function, args, kwargs))
    for leaf, contents in () if result is FAILED else loan.writes():
        note_write(leaf, contents, name_of(function), None)
    return result


def _has_fields(function: object) -> bool:
    return dataclasses.is_dataclass(function) and not isinstance(function, type)


def _gather(
    instance: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Trace | None]:
    """The arguments with object arrays turned into tracked ones, and the highest trace in them.

    `kwargs` is changed in place.
    """
    if not kwargs and instance is None:
        top = None
        for arg in args:
            kind = type(arg)
            if kind is TrackedScalar or kind is TrackedArray:
                if top is None or arg._trace.level > top.level:
                    top = arg._trace
            elif kind not in PLAIN_LEAVES and (kind is not np.ndarray or arg.dtype.hasobject):
                break
        else:
            return args, top
    everything = flatten(instance)[0]
    gathered = []
    for value in (*args, *kwargs.values()):
        leaves, structure = flatten(value)
        boxed = [unbox_objects(leaf) for leaf in leaves]
        changed = any(map(operator.is_not, leaves, boxed))
        gathered.append(structure.build(boxed) if changed else value)
        everything += boxed
    kwargs.update(zip(list(kwargs), gathered[len(args) :], strict=True))
    return gathered[: len(args)], top_trace(everything)
