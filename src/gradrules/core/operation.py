"""The registry: one `Operation` for each function whose calls gradrules handles.

Whichever way a call arrives, by NumPy's protocols, through a primitive or from overdubbed code, its
rule is looked for in this order:

1. The rules that users declared for the function, and those that its own package ships (`rules`).
2. The built-in rule (`run_builtin`), which `builtin.py` declares.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from gradrules.callstack import PACKAGE, package_of
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.layout import as_it_would_lie
from gradrules.core.levels import Box, call_watchers, decide, holds_tracked, this_thread, top_trace
from gradrules.core.locks import declaring
from gradrules.core.starter import Starter
from gradrules.core.values import Function
from gradrules.errors import NoRuleError, name_of

if TYPE_CHECKING:
    from gradrules.core.linear_maps import BuiltinRule

NO_KEYWORDS: dict[str, Any] = {}
NO_MATCH = object()
_DISPATCHING = (np.ufunc, type(np.sum))


class Kink(NamedTuple):
    """Where an operation's slope is a convention. Each part also takes the call's arguments."""

    at: Function  # from the result: its elements that are on the kink, or None if none can be
    square: Function | None = None  # for a size, which has its kink at zero: the smooth square
    other: Function | None = None  # for a tie, from the result: the same with other shares
    is_steep: bool = False  # its slope there is infinite, so a higher derivative shows as NaN


@dataclass(frozen=True, slots=True)
class Traits:
    """All that is known of an operation besides its rule. Each is optional."""

    # Its derivative.
    constant: bool = False  # almost everywhere, so it has none
    as_written: bool = False  # its steps have the arguments of the call, and so has its `lower`
    refused: bool = False  # it raises when it is given a tracked value
    linear: bool = False  # in all its arrays together; its pullback reads no values
    multilinear: bool = False  # in each array alone
    linear_in: tuple[int, ...] = ()  # in each of these arguments alone
    rearranges: bool = False  # each result is a sum of some of the elements, unscaled
    selects: bool = False  # it may drop elements; an elementwise one where a partial is 0
    pull_mask: Callable[..., tuple[Any, ...]] | None = None  # see `Derivative.pull_live`
    exponent: Callable[..., Any] | None = None  # from the arguments, if it is a power of the first
    steep: bool = False  # a partial may be infinite where the value is finite and not 0
    overflows: bool = False  # it has no pole, so an infinite value is one that is too large
    in_double: bool = False  # its partials get the widest types that it takes, as SciPy's need

    # Its ties and kinks. See `Watchful` and `Kinked`.
    compares: Function | None = None  # the method of `Watchful` that looks at it
    kink: Kink | None = None
    vanishes: tuple[int, ...] = ()  # where these arguments are 0, so is it, and it has no slope

    # Its calls and results.
    view: bool = False  # the result may be a view of the first argument
    varies: bool = False  # the result's shape or dtype depends on the values
    asks_layout: bool = False  # its composite's result must be moved into the function's layout
    about_form: bool = False  # it reads only shapes and dtypes
    needs_like: bool = False  # a constructor, which NumPy sends here only when given like=
    hides_boxes: bool = False  # in callbacks or iterators, so only its composite can find them
    # Traces that neither differentiate nor map see its body. A program is differentiated through
    # that body, so it must have the rule's slopes.
    inlined: bool = False
    operator: Function | None = None  # Python's operator for it, which is quicker on scalars

    # For the other traces, the passes and the native engine. See `Batch`, `Dependence`, `simplify`
    # and `Lowering` for what each is given, and for what happens without it.
    batch: Function | None = None
    sparsity: Function | None = None
    simplify: Function | None = None
    c: str | Mapping[str, str] | None = None  # a ufunc's template: for floats, or by dtype kinds
    lower: Function | None = None


class DeclaredRules(Protocol):
    """The rules that users have declared for a function. `dispatch` puts them on its operation."""

    def apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call's result, or NO_MATCH if it is left to the built-in rule."""


class Operation:
    """A function, with the ways to differentiate it.

    Its built-in rule starts at the `composite`. That spells it in other operations, or puts the
    arguments in order and calls `bind`. Traces then see a *core* operation, with a `derivative`.
    """

    __slots__ = (
        *("composite", "declarer", "derivative", "evaluate", "function", "is_loaded", "is_numpy"),
        *("is_smooth_ufunc", "rules", "traits", "version"),
    )
    declarations: ClassVar[int] = 0  # counts changes to the rules of all operations

    def __init__(self, function: Function) -> None:
        self.function = function
        self.evaluate = function  # the same, or its `Traits.operator`
        owner = getattr(function, "__self__", None)  # of np.add.reduce
        # NumPy's protocols bring its calls with tracked values here.
        self.is_numpy = type(function) in _DISPATCHING or type(owner) is np.ufunc
        self.rules: DeclaredRules | None = None
        self.version = 0  # of the rules
        self.declarer = 0  # the thread that last changed them
        self.is_loaded = False  # no module is still to declare its built-in rule
        # Only `builtin.py` sets these.
        self.composite: Function | None = None
        self.derivative: BuiltinRule | None = None
        self.traits = Traits()
        self.is_smooth_ufunc = False  # a bare call needs nothing but its partials

    def __reduce__(self) -> tuple[Function, tuple[Function]]:
        return operation, (self.function,)

    @property
    def needs_wrapper(self) -> bool:
        """Whether it has a built-in rule that only `overdub` or a primitive can send a call to."""
        return self.composite is not None and not (self.is_numpy or self.traits.needs_like)

    def rules_changed(self) -> None:
        self.declarer = threading.get_ident()
        self.version += 1
        Operation.declarations += 1

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The whole call, as the user wrote it."""
        if call_watchers:
            for trace in this_thread.traces:
                trace.note(self)
            if any(trace.verbatim for trace in tuple(call_watchers)):
                top = top_trace(flatten((args, kwargs))[0])
                if top is not None and top.verbatim and top in call_watchers:
                    if (result := top.intercept(self, args, kwargs)) is not NO_MATCH:
                        return result
        if self.rules is not None and (result := self.rules.apply(args, kwargs)) is not NO_MATCH:
            return result
        return self.run_builtin(args, kwargs)

    def run_builtin(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An argument that the composite has no parameter for is an error, never ignored."""
        try:
            if self.composite is None:
                raise self.no_rule()
            result = self.composite(*args, **kwargs)
            if self.traits.asks_layout:
                return as_it_would_lie(result, self.function, args, kwargs)
            return result
        except NoRuleError:
            if self.traits.hides_boxes or holds_tracked((args, kwargs)):
                raise
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            if self.traits.hides_boxes or holds_tracked((args, kwargs)):
                detail = str(error).partition("() ")[2]
                raise self.no_rule(f" for these arguments (it {detail})") from None
        # Nothing is differentiated, so no rule is needed: `prepare` can replay any NumPy function.
        if self.needs_wrapper:  # but others may return objects, which a replay cannot build
            return self.function(*map_leaves(decide, tuple(args)), **map_leaves(decide, kwargs))
        return self.run_whole(args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """The call in its core form: arrays by position, options by keyword."""
        trace = args[0]._trace if len(args) == 1 and isinstance(args[0], Box) else top_trace(args)
        if trace is None or (
            self.traits.inlined and not (trace.differentiates or trace.has_members)
        ):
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
        is_ufunc = hasattr(self.function, "nin")  # Numba's are no np.ufunc
        if is_ufunc and self.composite is None and not name.startswith("np."):
            return NoRuleError(Starter().message(name))
        target = name if name.replace(".", "").isidentifier() else "..."
        return NoRuleError(
            f"{name} has no derivative rule{detail}. Declare one with @gr.grad(of={target}), or "
            "pass it gr.stop_gradient(x) if no derivative should flow through it."
        )


class _Unpickled(list[Operation]):
    """Left behind when its function is pickled: primitives carry their rules themselves."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()


_registry: dict[object, Operation] = {}
_ATTRIBUTE = "_gradrules_operation"
_NO_TRAITS = Traits()

RuleLoader = Callable[[object], None]
_load_rules: RuleLoader | None = None


def set_rule_loader(loader: RuleLoader) -> None:
    """Extension point for `rules`: what declares a function's built-in rule when it is first met.

    SciPy is optional and slow to import, so its rules cannot all be declared at the start.
    """
    global _load_rules
    _load_rules = loader


def operation(function: Function) -> Operation:
    """The one operation of a function, made on first need."""
    found = _registry.get(id(function))
    if found is not None and found.is_loaded:
        return found
    if (found := find_operation(function)) is not None:
        return found
    with declaring:
        if type(function) is not FunctionType:
            found = permanent_operation(function)
        elif (found := existing_operation(function)) is None:
            # Kept on the function, so that a local function and its rules are freed together.
            found = Operation(function)
            function.__dict__[_ATTRIBUTE] = _Unpickled([found])
    found.is_loaded = True
    return found


def find_operation(function: object) -> Operation | None:
    """A function's operation, if it has one or a built-in rule. Nothing is made for any other."""
    found = existing_operation(function)
    if found is None or not found.is_loaded:
        if _load_rules is not None:
            _load_rules(function)  # waits for any other thread that is half-way through it
        if (found := existing_operation(function)) is not None:
            found.is_loaded = True
    return found


def permanent_operation(function: Function) -> Operation:
    """The operation to declare a built-in rule on. It loads nothing, and leaves no mark."""
    return existing_operation(function) or _registry.setdefault(_key(function), Operation(function))


def traits_of(function: object) -> Traits:
    """Those of the function that a step calls."""
    found = _registry.get(id(function)) or existing_operation(function)
    return _NO_TRAITS if found is None else found.traits


def existing_operation(function: object) -> Operation | None:
    """`find_operation`, but no built-in rule is loaded."""
    found = _registry.get(_key(function))
    if found is not None or type(function) is not FunctionType:
        return found
    kept: list[Operation] | None = function.__dict__.get(_ATTRIBUTE)
    # It is another function's if functools.wraps copied it.
    return kept[0] if kept and kept[0].function is function else None


def _key(function: object) -> object:
    """Equal instances, of a dataclass say, are still different functions. Bound methods are not."""
    is_bound = type(function) in (MethodType, BuiltinFunctionType)
    return function if is_bound and _is_hashable(function) else id(function)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def registered() -> list[Operation]:
    return list(_registry.values())


def is_internal(function: object) -> bool:
    """Whether a function is one of our helpers, which users cannot call on boxes."""
    return type(function) in (FunctionType, MethodType) and package_of(function) == PACKAGE
