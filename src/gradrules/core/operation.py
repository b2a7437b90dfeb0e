"""The registry: one `Operation` for each function whose calls gradrules handles."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, ClassVar

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Trace, holds_tracked, this_thread, top_trace
from gradrules.core.locks import declaring
from gradrules.errors import NoRuleError, name_of

NO_KEYWORDS: dict[str, Any] = {}
NO_MATCH = object()
interceptors: set[Trace] = set()  # running traces that see a call before its rules or composite
_DISPATCHING = (np.ufunc, type(np.sum))


@dataclass(frozen=True, slots=True)
class Traits:
    """What a core operation promises beyond its rule. See docs/internals.md."""

    linear: bool = False  # in all its arrays together; its pullback reads no values
    multilinear: bool = False  # in each array alone
    linear_in: tuple[int, ...] = ()  # in each of these arguments alone
    rearranges: bool = False  # each result is a sum of some of the elements, unscaled
    selects: bool = False  # it may drop elements; an elementwise one where a partial is 0
    view: bool = False  # the result may be a view of the first argument
    varies: bool = False  # the result's shape or dtype depends on the values
    reach: Callable[..., tuple[Any, ...]] | None = None  # see `Derivative.pull_live`


class Operation:
    """A function, with the ways to differentiate it.

    A call goes to the user's `rules` if one fits, else to the `composite`, which spells it in other
    operations, else to the traces as a core operation with a `builtin` rule.
    """

    __slots__ = (
        "builtin",
        "composite",
        "declarer",
        "evaluate",
        "function",
        "plain_ufunc",
        "rules",
        "traits",
        "version",
    )
    declarations: ClassVar[int] = 0  # counts changes to the rules of all operations

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.evaluate = function  # the same, but faster on scalars for Python's operators
        self.rules: Any = None  # a dispatch.RuleSet
        self.composite: Callable[..., Any] | None = None
        self.builtin: Any = None  # one of the kinds in builtin.py
        self.plain_ufunc: Any = False  # the composite, if that only binds a smooth `scalar_rule`
        self.traits = Traits()
        self.version = 0
        self.declarer = 0  # the thread that last changed its rules

    def __reduce__(self) -> Any:
        return operation, (self.function,)

    @property
    def is_numpy(self) -> bool:
        """Whether NumPy's protocols bring calls with tracked values here."""
        owner = getattr(self.function, "__self__", None)  # of np.add.reduce
        return type(self.function) in _DISPATCHING or type(owner) is np.ufunc

    def rules_changed(self) -> None:
        self.declarer = threading.get_ident()
        self.version += 1
        Operation.declarations += 1

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The whole call, as the user wrote it."""
        for trace in this_thread.traces:
            trace.note(self)
        if interceptors and (top := top_trace(flatten((args, kwargs))[0])) in interceptors:
            if (result := top.intercept(self, args, kwargs)) is not NO_MATCH:
                return result
        if self.rules is not None:
            result = self.rules.apply(args, kwargs)
            if result is not NO_MATCH:
                return result
        try:
            if self.composite is None:
                raise self.no_rule()
            return self.composite(*args, **kwargs)
        except NoRuleError:
            if holds_tracked((args, kwargs)):
                raise
        # Nothing is differentiated, so no rule is needed: `prepare` can replay any function.
        return self.run_whole(args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """The call in its core form: arrays by position, options by keyword."""
        trace = top_trace(args)
        if trace is None:
            return self.evaluate(*args, **kwargs)
        return trace.process(self, args, kwargs)

    def run_whole(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call through which no derivative passes, with boxes anywhere in its arguments."""
        trace = top_trace(flatten((args, kwargs))[0])
        if trace is None:
            return self.function(*args, **kwargs)
        return trace.process_whole(self, args, kwargs)

    def no_rule(self, detail: str = "") -> NoRuleError:
        name = name_of(self.function)
        return NoRuleError(
            f"{name} has no derivative rule{detail}. Declare one with @gr.grad(of={name}), or pass "
            "it gr.stop_gradient(x) if no derivative should flow through it."
        )


class _Unpickled(list[Operation]):
    """Left behind when its function is pickled: primitives carry their rules themselves."""

    def __reduce__(self) -> Any:
        return list, ()


_registry: dict[Any, Operation] = {}
_ATTRIBUTE = "_gradrules_operation"
# Called with a function that has no operation yet, to load the built-in rules that cover it.
loaders: list[Callable[[Any], None]] = []


def operation(function: Any) -> Operation:
    """The one operation of a function, made on first need."""
    if (found := _registry.get(id(function))) is not None:
        return found
    if type(function) is FunctionType:
        # Kept on the function, so that a local function and its rules are freed together.
        if (found := existing_operation(function)) is None:
            with declaring:
                found = existing_operation(function) or Operation(function)
                function.__dict__[_ATTRIBUTE] = _Unpickled([found])
        return found
    key = _key(function)
    found = _registry.get(key)
    if found is None:
        for load in loaders:
            load(function)
        found = _registry.setdefault(key, Operation(function))
    return found


def underlying(function: Any) -> Any:
    """The function inside a primitive, which may be a class's static or class method."""
    inner = function
    if type(function) is FunctionType and function.__module__ == "scipy.special":
        # With SCIPY_ARRAY_API set, some ufuncs become functions that call them.
        inner = getattr(function, "__wrapped__", None)
        return inner if type(inner) is np.ufunc else function
    if type(inner) in (staticmethod, classmethod) or (
        type(inner) is MethodType and isinstance(inner.__self__, type)
    ):
        inner = inner.__func__
    return inner._self_function if hasattr(type(inner), "_attach") else function


def existing_operation(function: Any) -> Operation | None:
    """A function's operation if it has one. Nothing is made, or kept on the function."""
    if type(function) is not FunctionType:
        return _registry.get(_key(function))
    kept = function.__dict__.get(_ATTRIBUTE)  # another function's, if functools.wraps copied it
    return kept[0] if kept and kept[0].function is function else None


def _key(function: Any) -> Any:
    """Equal instances, of a dataclass say, are still different functions. Bound methods are not."""
    is_bound = type(function) in (MethodType, BuiltinFunctionType)
    return function if is_bound and _is_hashable(function) else id(function)


def register(op: Operation) -> None:
    """Add a finished operation, so that no thread finds it without its rule."""
    _registry.setdefault(id(op.function), op)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def registered() -> list[Operation]:
    return list(_registry.values())
