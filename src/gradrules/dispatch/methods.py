"""The rules of `obj.method`, which are mostly those of `Class.method`.

A rule for the bound method itself comes first. Otherwise the call becomes
`Class.method(obj, ...)`, so that the rule gets the instance, and can return its tangent.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from gradrules.core.containers import flatten
from gradrules.core.levels import this_thread, top_trace
from gradrules.core.operation import Operation, existing_operation, operation
from gradrules.core.ownership import is_users
from gradrules.core.values import Function
from gradrules.custom.rule import Rule
from gradrules.dispatch import installed
from gradrules.dispatch.library import rules_for
from gradrules.dispatch.lookup import RuleSet
from gradrules.dispatch.unwrapping import underlying

Caller = Callable[[Sequence[Any], dict[str, Any]], Any]


def unbound(function: Any) -> tuple[Function, object] | None:
    """`(Class.method, obj)` for `obj.method`, and `(Class.__call__, obj)` for a callable `obj`."""
    kind = type(function)
    if kind is MethodType:
        return underlying(function.__func__), function.__self__
    if kind is BuiltinFunctionType:
        owner = function.__self__
        if owner is None or issubclass(type(owner), (type, ModuleType)):
            return None
        method = getattr(type(owner), function.__name__, None)
        return (method, owner) if method is not None and hasattr(method, "__objclass__") else None
    method = underlying(kind.__call__)
    is_instance = type(method) is FunctionType or (
        is_users(kind) and not hasattr(function, "__name__")
    )
    return (method, function) if is_instance else None


def way_to_rules(rules: RuleSet, wrap: Callable[[Function], Function]) -> Caller:
    """What a primitive sends its calls to. `wrap` makes a primitive of another function."""
    parts = unbound(rules.op.function)
    return rules.call if parts is None else BoundMethod(rules, *parts, wrap).call


class BoundMethod:
    def __init__(
        self, own: RuleSet, method: Function, owner: object, wrap: Callable[[Function], Function]
    ) -> None:
        self._own, self._method, self._owner, self._wrap = own, method, owner, wrap
        self._primitives: dict[Rule | None, Function] = {}  # by the stub that leads to each

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        primitive = self._of_class(args, kwargs)
        if primitive is None:
            return self._own.call(args, kwargs)
        for trace in this_thread.traces:
            trace.note(self._own.op)
        return primitive(self._owner, *args, **kwargs)

    def _of_class(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Function | None:
        """The primitive of `Class.method`, if this call is to go there."""
        own, stub = self._own, None
        has_stubs = any(rule.kind == "import" for rule in own.rules)  # they say which calls get one
        if not has_stubs and not _has_rules(self._method):
            return None
        top = top_trace(flatten((self._owner, args, kwargs))[0])
        if top is None or not top.differentiates:
            return None
        if own.rules and (found := own.declared_for(args, kwargs, top.mode)):
            stub = found[0]
            if len(found) > 1 or stub.kind != "import" or _offers(stub, own.op):
                return None
            if not _offers(stub, operation(self._method)):
                return None
        elif has_stubs or installed.undeclared(own.op.function) is not None:
            return None
        if stub not in self._primitives:
            method = self._method
            self._primitives[stub] = self._wrap(method) if stub is None else _asking(method, stub)
        return self._primitives[stub]


def _has_rules(method: Function) -> bool:
    op = existing_operation(method)
    if op is not None and isinstance(op.rules, RuleSet) and op.rules.rules:
        return True
    return installed.undeclared(method) is not None


def _offers(stub: Rule, op: Operation) -> bool:
    if rules_for(op, stub.source):
        return True
    return stub.source is None and bool(installed.requested(op.function))


def _asking(method: Function, stub: Rule) -> Function:
    """A primitive with one instance's stub. Its rules are its own, so no other instance gets it."""
    signature = copy.copy(stub.signature)
    signature.positional = [Parameter("self", Parameter.POSITIONAL_ONLY), *signature.positional]
    signature._patterns = None
    rules = RuleSet(operation(method))
    rules.rules = [dataclasses.replace(stub, _signature=signature)]

    @functools.wraps(method, updated=())
    def primitive(*args: object, **kwargs: object) -> object:
        return rules.call(args, kwargs)

    rules.public = primitive
    return primitive
