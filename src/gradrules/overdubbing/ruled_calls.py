"""Calls from overdubbed code that go to a rule, which takes boxes and runs as it is written."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.callstack import package_of
from gradrules.core.containers import flatten, flatten_data
from gradrules.core.levels import is_tracked, recording_trace
from gradrules.core.operands import first_box, unbox_objects
from gradrules.core.operation import Operation, find_operation
from gradrules.core.values import Function
from gradrules.dispatch.lookup import RuleSet
from gradrules.dispatch.unwrapping import underlying
from gradrules.dispatch.wrappers import Primitive
from gradrules.errors import NoRuleError
from gradrules.overdubbing.contents import boxes_in, is_involved
from gradrules.overdubbing.following import INERT, followed, meet
from gradrules.overdubbing.libraries import is_followed_library
from gradrules.overdubbing.promotion import seal_views, twins, twins_inside, writable
from gradrules.overdubbing.subclasses import bare, has_twin
from gradrules.overdubbing.syntax import runtime
from gradrules.overdubbing.text import check_parsed

_NUMBERS = frozenset((float, int, np.float64))


def for_rule(value: object) -> Any:
    """A rule gets an array where its function would get one of a subclass."""
    if not twins:
        return value
    if has_twin(value):
        return plain_result(value)
    return twins_inside(value, in_objects=True)


def plain_result(value: Any) -> object:
    """An instance of a subclass, for code that takes boxes."""
    if not has_twin(value):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise NoRuleError(
            "a masked array with tracked values cannot be returned or given to a rule, since its "
            "mask would be lost. Call .filled() or .compressed() first."
        )
    return bare(value)


def call_ruled(rules: RuleSet, /, *args: object, **kwargs: object) -> object:
    _make_writable(rules, args, kwargs)
    if twins:
        _seal_for_rules(rules.op.function, args, kwargs)
    return rules.call(tuple(map(for_rule, args)), twins_inside(kwargs))


def call_primitive(f: Any, /, *args: object, **kwargs: object) -> object:
    if mutates(f):
        _make_writable(f._self_rules, args, kwargs)
    _seal_for_rules(underlying(f), args, kwargs)
    return call_with_twins(f, *args, **kwargs)


def mutates(f: object) -> bool:
    return type(f) is Primitive and bool(f._self_rules.mutates)


def _make_writable(rules: RuleSet, args: Sequence[object], kwargs: dict[str, object]) -> None:
    """Give twins to the plain arrays that a call will write boxes into."""
    if rules.mutates:
        incoming = list(map(unbox_objects, flatten(twins_inside((args, kwargs)))[0]))
        if (recorder := recording_trace()) is not None:  # it calls the function at each replay
            incoming.append(recorder.lift(np.float64(0)))
        for target in rules.mutated_in(args, kwargs).values():
            for array in flatten_data(target)[0]:
                writable(array, *incoming)


def _seal_for_rules(function: Function, *arguments: object) -> None:
    op = find_operation(function)
    rules = op.rules.rules if op is not None and isinstance(op.rules, RuleSet) else []
    seal_views(function, [rule.function for rule in rules], arguments)


def call_with_twins(f: Function, /, *args: object, **kwargs: object) -> object:
    return f(*map(for_rule, args), **twins_inside(kwargs))


def on_numbers(op: Operation) -> Function:
    """A function of `math`, or `float`, which loops call on plain numbers too."""
    function = op.function

    def call(*args: Any, **kwargs: object) -> object:
        for arg in args:
            if type(arg) not in _NUMBERS:
                return call_builtin(op, *map(_as_number, args), **kwargs)
        return call_builtin(op, *args, **kwargs) if kwargs else function(*args)

    def _as_number(value: Any) -> object:
        if type(value) in INERT:
            return value
        meet((value,))
        names = (
            ("__complex__", "__float__")
            if package_of(function) == "cmath" or function is complex
            else ("__float__",)
        )
        for name in names:
            if hasattr(type(value), name) and is_involved(value, class_member(type(value), name)):
                return runtime.resolve(getattr(value, name))()
        return value

    return call


def call_builtin(op: Operation, /, *args: object, **kwargs: Any) -> object:
    args, kwargs = tuple(map(for_rule, args)), twins_inside(kwargs)
    if op.traits.hides_boxes or first_box((args, kwargs)) is not None:
        return op.run_builtin(args, kwargs)
    if args and type(args[0]) is str:
        check_parsed(args[0])
    elif args and is_followed_library(type(args[0])) and type(op.function) is FunctionType:
        # Followed code has put boxes into one of SciPy's own objects, which no rule expects.
        if any(map(is_tracked, boxes_in(args[0]))) and callable(function := followed(op.function)):
            return function(*args, **kwargs)
    return op.function(*args, **kwargs)


def class_member(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
