"""Declaring the built-in rules, in what the public decorators do not cover.

A rule under `gradrules.rules` is trusted: nothing checks or copies what it returns, and it gives
way to any rule of a user's. It takes its arrays by position and its options by keyword.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradrules.core.containers import map_leaves
from gradrules.core.linear_maps import ElementwiseRule, NoDerivative, PullbackRule
from gradrules.core.operands import as_array, as_operand, unbox_objects
from gradrules.core.operation import Operation, Traits, operation
from gradrules.errors import NoRuleError, name_of

F = TypeVar("F", bound=Callable[..., Any])


def is_builtin(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith(
        ("gradrules.rules.numpy.", "gradrules.rules.special.")
    )


def traits(**promises: Any) -> Callable[[F], F]:
    """Give a rule `Traits`. It goes below `@grad(of=...)` or `@scalar_rule(of=...)`."""

    def decorate(rule: F) -> F:
        vars(rule)["traits"] = Traits(**promises)
        return rule

    return decorate


def add_rule(function: Any, rule: Callable[..., Any], elementwise: bool) -> None:
    op = function if isinstance(function, Operation) else operation(function)
    op.builtin = (ElementwiseRule if elementwise else PullbackRule)(rule)
    op.traits = getattr(rule, "traits", op.traits)
    if op.composite is None:
        op.composite = _ufunc_form(op) if isinstance(function, np.ufunc) else _core_form(op, rule)
        if elementwise and isinstance(function, np.ufunc) and not op.traits.selects:
            op.plain_ufunc = op.composite


def core(function: Callable[..., Any]) -> Operation:
    """Make a function on plain arrays a core operation, to be given a rule and called by `bind`."""
    return operation(function)


def composite(*functions: Any) -> Callable[[F], F]:
    """Define NumPy functions in terms of others, or of their own core form.

    An argument that the def has no parameter for is an error, never ignored.
    """

    def decorate(definition: F) -> F:
        for function in functions:
            operation(function).composite = refusing_unknown(operation(function), definition)
        return definition

    return decorate


def no_derivative(*functions: Any) -> None:
    """Declare functions whose results are constant almost everywhere. They run on values."""
    for function in functions:
        op = operation(function)
        op.builtin = NoDerivative
        if isinstance(function, np.ufunc):
            op.composite = _ufunc_form(op)
        else:
            op.composite = functools.partial(_on_values, op)


def refuse(reason: str, *functions: Any) -> None:
    """Declare functions that must not be given tracked values. `reason` ends with the fix."""

    def refusal(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NoRuleError(f"{name_of(function)} cannot take a tracked value: {reason}")

    for function in functions:
        op = operation(function)
        op.builtin, op.composite = Refused, functools.partial(refusal, function)


class Refused:
    """Marks a function that raises when it is given a tracked value."""


def unsupported(function: Any, what: str) -> NoRuleError:
    """The error for an argument that a built-in rule does not handle."""
    return operation(function).no_rule(f" for {what}")


def _on_values(op: Operation, /, *args: Any, **kwargs: Any) -> Any:
    return op.run_whole(*map_leaves(unbox_objects, (args, kwargs)))


def _ufunc_form(op: Operation) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise op.no_rule(f" for the argument {next(iter(kwargs))}")
        return op.bind(*args)

    return call


def _core_form(op: Operation, rule: Callable[..., Any]) -> Callable[..., Any]:
    """The call of a function whose rule has NumPy's parameters, with the options keyword-only."""

    @functools.cache
    def names() -> tuple[list[str], list[str]]:
        parameters = list(inspect.signature(rule).parameters.values())
        if isinstance(op.builtin, ElementwiseRule):
            del parameters[0]
        arrays = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        return arrays, [p.name for p in parameters]

    def call(*args: Any, **kwargs: Any) -> Any:
        arrays, everything = names()
        given = dict(zip(everything, args, strict=False)) | kwargs
        if len(args) > len(everything) or not set(given) <= set(everything):
            extra = sorted(set(given) - set(everything)) or [f"number {len(args)}"]
            raise op.no_rule(f" for the argument {extra[0]}")
        convert = as_operand if isinstance(op.builtin, ElementwiseRule) else as_array
        return op.bind(*[convert(given.pop(name)) for name in arrays], **given)

    return call


def refusing_unknown(op: Operation, definition: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return definition(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            detail = str(error).partition("() ")[2]
        raise op.no_rule(f" for these arguments (it {detail})")

    return call
