"""Declaring built-in rules. Nothing else changes what an `Operation` knows of itself.

`grad` and `scalar_rule` take the same defs as the public decorators. But these rules are trusted:
nothing checks or copies what they return. They take arrays by position and options by keyword, and
give way to any rule of a user's.

Each declaration takes `Traits` by keyword. Each skips a function that is None, which is how a name
that this version of NumPy or SciPy lacks costs only its own rule.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from gradrules.core.containers import map_leaves
from gradrules.core.linear_maps import BuiltinRule, ElementwiseRule, PullbackRule
from gradrules.core.operands import as_array, as_operand, unbox_objects
from gradrules.core.operation import Operation, operation, permanent_operation
from gradrules.core.values import Function
from gradrules.errors import NoRuleError, name_of

F = TypeVar("F", bound=Function)
Target = Function | Operation | None


def scalar_rule(*functions: Target, **traits: object) -> Callable[[F], F]:
    """Give elementwise functions the rule `partials(result, *args)`."""
    return functools.partial(_with_derivative, ElementwiseRule, functions, traits)


def grad(*functions: Target, **traits: object) -> Callable[[F], F]:
    """Give functions a rule that returns `(value, pullback)`."""
    return functools.partial(_with_derivative, PullbackRule, functions, traits)


def linearized(*functions: Target, **traits: object) -> Callable[[F], F]:
    """Give functions a rule that returns the value and a `Derivative` of its own."""
    return functools.partial(_with_derivative, BuiltinRule, functions, traits)


def composite(*functions: Target, **traits: object) -> Callable[[F], F]:
    """Spell functions, classes or unbound methods in terms of others, or of their own core form."""

    def decorate(definition: F) -> F:
        for op in _described(functions, traits):
            op.composite, op.is_smooth_ufunc = definition, False
        return definition

    return decorate


def constant(*functions: Target, **traits: object) -> None:
    """Declare functions whose results are constant almost everywhere. They run on values."""
    for op in _described(functions, {"constant": True, "as_written": True, **traits}):
        is_ufunc = isinstance(op.function, np.ufunc)
        op.composite = _ufunc_form(op) if is_ufunc else functools.partial(_on_values, op)


def describe(*functions: Target, **traits: object) -> None:
    """Add traits to functions whose rules are declared elsewhere."""
    list(_described(functions, traits))


def refuse(reason: str, *functions: Target) -> None:
    """Declare functions that must not be given tracked values. `reason` ends with the fix."""

    def refusal(function: Function, /, *args: object, **kwargs: object) -> NoReturn:
        raise NoRuleError(f"{name_of(function)} cannot take a tracked value: {reason}")

    for op in _described(functions, {"refused": True}):
        op.composite = functools.partial(refusal, op.function)


def unsupported(function: Function, what: str) -> NoRuleError:
    """The error for an argument that a built-in rule does not handle."""
    return operation(function).no_rule(f" for {what}")


def optional(module: str, name: str) -> Function | None:
    """A name that is private or recent, in a module that is loaded. None if it is not there."""
    return getattr(sys.modules.get(module), name, None)


def _described(functions: Iterable[Target], traits: dict[str, Any]) -> Iterator[Operation]:
    for function in functions:
        if function is not None:
            op = function if isinstance(function, Operation) else permanent_operation(function)
            if traits:
                op.traits = dataclasses.replace(op.traits, **traits)
                op.evaluate = op.traits.operator or op.function
            yield op


def _with_derivative(
    kind: type[BuiltinRule], functions: Iterable[Target], traits: dict[str, Any], rule: F
) -> F:
    for op in _described(functions, traits):
        op.derivative = kind(rule)
        if op.composite is None and isinstance(op.function, np.ufunc):
            op.composite = _ufunc_form(op)
            is_special = op.traits.selects or op.traits.in_double or op.traits.compares
            op.is_smooth_ufunc = kind is ElementwiseRule and op.function.nin < 3 and not is_special
        elif op.composite is None and op.is_numpy:
            op.composite = _core_form(op, rule)
    return rule


def _on_values(op: Operation, /, *args: object, **kwargs: object) -> object:
    return op.run_whole(*map_leaves(unbox_objects, (args, kwargs)))


def _ufunc_form(op: Operation) -> Function:
    def call(*args: object, **kwargs: object) -> Any:
        if kwargs:
            raise op.no_rule(f" for the argument {next(iter(kwargs))}")
        return op.bind(*args)

    return call


def _core_form(op: Operation, rule: Function) -> Function:
    """The call of a function whose rule has NumPy's parameters, with the options keyword-only."""
    is_elementwise = isinstance(op.derivative, ElementwiseRule)

    @functools.cache
    def names() -> tuple[list[str], list[str]]:
        parameters = list(inspect.signature(rule).parameters.values())[is_elementwise:]
        arrays = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        return arrays, [p.name for p in parameters]

    def call(*args: object, **kwargs: object) -> Any:
        arrays, everything = names()
        given = dict(zip(everything, args, strict=False)) | kwargs
        if len(args) > len(everything) or not set(given) <= set(everything):
            extra = sorted(set(given) - set(everything)) or [f"number {len(args)}"]
            raise op.no_rule(f" for the argument {extra[0]}")
        convert = as_operand if is_elementwise else as_array
        return op.bind(*[convert(given.pop(name)) for name in arrays], **given)

    return call
