"""Declaring rules."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, overload

from gradrules.callstack import stack
from gradrules.core.levels import Mode
from gradrules.core.operation import operation
from gradrules.core.pointers.finding import check_native
from gradrules.core.values import Function
from gradrules.custom.checks import value_and_map
from gradrules.custom.mutation import Mutates, declared, placed
from gradrules.custom.rule import Rule, check_synchronous
from gradrules.dispatch.construction import Construction
from gradrules.dispatch.library import RuleLibrary, as_library
from gradrules.dispatch.lookup import RuleSet
from gradrules.dispatch.unwrapping import underlying
from gradrules.dispatch.wrappers import Nondifferentiable, Primitive
from gradrules.errors import SignatureError, describe, name_of
from gradrules.signature import Signature

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")
Library = RuleLibrary | Mapping[Any, Callable[..., Any]]


@overload
def primitive(function: F, /, *, mutates: Mutates = (), native: object = None) -> F: ...
@overload
def primitive(*, mutates: Mutates = (), native: object = None) -> Callable[[F], F]: ...
def primitive(function: Any = ..., /, *, mutates: Mutates = (), native: object = None) -> Any:
    """Make a function one that is never traced into, so that it may call C, Fortran or a solver.

    Calls that carry a tracked value go to its rules; all others go straight to `function`.
    `mutates` names the parameters whose arrays it writes into. `native` is a compiled function of
    scalars that `function` applies to each element. The native engine calls that instead.
    """

    def decorate(inner: Function) -> Function:
        wrapper: Function = _primitive(inner)
        _declare_mutated(underlying(inner), mutates, Signature.of_function(underlying(inner)))
        if native is not None:
            check_native(underlying(inner), native)
            RuleSet.of(operation(underlying(inner))).set_native(native)
        return wrapper

    return _decorator(decorate, () if function is ... else (function,))


def _primitive(function: Callable[..., Any]) -> Any:
    if type(function) is Primitive:
        return function
    _check_function(function, "primitive")
    if isinstance(function, type):
        try:
            Construction.hook(function)
        except TypeError:  # a class written in C
            return Primitive(function, _calling_module())
        RuleSet.of(operation(function))
        return function
    return Primitive(function, _calling_module())


def nondifferentiable(function: F, /) -> F:
    """Make a function that gets plain values, and through which no derivative passes."""

    def wrap(inner: Function) -> Function:
        _check_function(inner, "nondifferentiable", needs_arguments=False)
        return Nondifferentiable(inner, _calling_module())

    return _keeping_method_kind(wrap, function)  # type: ignore[no-any-return]


@overload
def grad(function: Callable[P, tuple[R, object]], /) -> Callable[P, R]: ...
@overload
def grad(
    *, of: None = None, mode: Mode = "reverse", mutates: Mutates = (), opaque: bool = False
) -> Callable[[Callable[P, tuple[R, object]]], Callable[P, R]]: ...
@overload
def grad(
    *, of: Callable[..., Any], mode: Mode = "reverse", mutates: Mutates = (), opaque: bool = False
) -> Callable[[F], F]: ...
def grad(
    *function: Any,
    of: Any = None,
    mode: Mode = "reverse",
    mutates: Mutates = (),
    opaque: bool = False,
    **others: Any,
) -> Any:
    """Declare a rule: a def that returns `(value, pullback)`.

    Alone, it makes the def a primitive whose plain calls return the value. With `of=f` it adds the
    def to the rules of `f`. With `mode="forward"` the def returns `(value, pushforward)`. Say
    `opaque=True` if the rule has state or randomness, so that `prepare` calls it every time.

    `mutates` names the parameters whose arrays the function writes into. The pullback then also
    gets a cotangent for the final contents of each.
    """
    if others or len(function) > 1:
        raise SignatureError(
            "gr.grad declares a rule, and its options are of=, mode=, mutates= and opaque=. "
            "To differentiate a function, use gr.gradient(f, argnums)."
        )
    if mode not in ("reverse", "forward"):
        raise SignatureError(f'mode must be "reverse" or "forward", not {mode!r}.')
    if of is not None:
        _check_reachable(of, "grad")

    def decorate(definition: Any) -> Function:
        rule = Rule.declared(definition, mode, "@gr.grad", opaque=opaque)
        if of is not None:
            _declare_mutated(underlying(of), mutates, rule.signature)
            _declare(of, rule)
            return definition  # type: ignore[no-any-return]

        @functools.wraps(definition)
        def value_only(*args: object, **kwargs: object) -> object:
            return value_and_map(definition(*args, **kwargs), rule)[0]

        wrapper = Primitive(value_only, _calling_module())
        wrapper._self_rules.is_own_rule = True
        _declare_mutated(value_only, mutates, rule.signature)
        wrapper._self_rules.add(rule)
        return wrapper

    return _decorator(decorate, function)


def scalar_rule(*function: Any, of: Any = None, opaque: bool = False) -> Callable[[F], F]:
    """Declare the rule of an elementwise function: `partials(result, *args)`.

    The def returns a tuple with the derivative in each argument, or a bare one if there is one.
    For a function with a tuple of results, it returns a tuple with such a row for each.
    """
    if of is None or function:
        raise SignatureError(
            "scalar_rule needs the function that the partials belong to: @gr.scalar_rule(of=f)."
        )
    _check_reachable(of, "scalar_rule")

    def decorate(definition: Function) -> Function:
        _declare(of, Rule.declared(definition, "scalar", "@gr.scalar_rule", opaque=opaque))
        return definition

    return _decorator(decorate, ())


@overload
def grad_from_rule(function: F, /) -> F: ...
@overload
def grad_from_rule(
    *,
    of: None = None,
    library: Library | None = None,
    rule: Callable[..., Any] | None = None,
    opaque: bool = False,
) -> Callable[[F], F]: ...
@overload
def grad_from_rule(
    *,
    of: F,
    library: Library | None = None,
    rule: Callable[..., Any] | None = None,
    opaque: bool = False,
) -> Callable[[Callable[..., Any]], F]: ...
def grad_from_rule(
    *function: Any, of: Any = None, library: Any = None, rule: Any = None, opaque: bool = False
) -> Any:
    """Import a library's rule for the calls that the def's signature accepts.

    Alone, the def is the function. With `of=f` it is only a signature, and the result is
    `primitive(f)`. The rule comes from `rule`, else `library`, else `default_library`.
    """
    if library is not None and rule is not None:
        raise SignatureError("grad_from_rule takes library= or rule=, not both.")
    source: Any = None if library is None else as_library(library)
    if rule is not None:
        source = Rule.declared(rule, "reverse", "rule=", takes_function=True)

    def decorate(definition: Function) -> Function:
        stub = Rule.declared(
            definition, "import", "@gr.grad_from_rule", opaque=opaque, source=source
        )
        if (of is None) == _is_empty(definition):
            raise SignatureError(
                f"{describe(definition)} has no body, so it is only a signature. Name its "
                "function with @gr.grad_from_rule(of=f)."
                if of is None
                else f"{describe(definition)} has a body, which would never run: with of=, the def "
                "is only a signature. Write ... as its body, or drop of=."
            )
        target = definition if of is None else of
        _declare(target, stub)
        return target if underlying(target) is not target else _primitive(target)

    if of is not None:
        _check_function(of, "grad_from_rule(of=)")
    return _decorator(decorate, function)


def _decorator(decorate: Callable[[Any], Any], given: tuple[Any, ...]) -> Function:
    """Serve both `@decorator` and `@decorator(...)`."""
    apply = functools.partial(_keeping_method_kind, decorate)
    return apply(*given) if given else apply


def _keeping_method_kind(decorate: Callable[[Any], Any], function: Any) -> Any:
    if type(function) in (staticmethod, classmethod):
        return type(function)(decorate(function.__func__))
    return decorate(function)


def _declare_mutated(function: Function, mutates: Mutates, signature: Signature | None) -> None:
    """It is a fact about the function, so it holds for all its rules."""
    if not (found := declared(mutates, signature)):
        return
    rules = RuleSet.of(operation(function))
    if rules.op.is_numpy or isinstance(function, type):
        raise SignatureError(
            "mutates= is not for classes, ufuncs or NumPy's own functions. Call "
            f"{name_of(function)} from a def, and declare that."
        )
    signatures = [s for s in (signature, *[rule.signature for rule in rules.rules]) if s]
    old, new = ([placed(each, signatures) for each in group] for group in (rules.mutates, found))
    if old and [each.key for each in old] != [each.key for each in new]:
        raise SignatureError(
            f"{name_of(function)} is declared to mutate {', '.join(map(str, old))}, not "
            f"{', '.join(map(str, new))}. Name the same parameters in the same order."
        )
    rules.set_mutates(tuple(old or new))


def _declare(function: Function, rule: Rule) -> None:
    function = underlying(function)
    if (original := Signature.of_function(function)) is not None:
        rule.signature.check_defaults(original)
    RuleSet.of(operation(function)).add(rule)


def _check_function(function: Any, decorator: str, needs_arguments: bool = True) -> None:
    if not callable(underlying(function)):
        raise SignatureError(f"{decorator} takes a function or a class, not {function!r}.")
    check_synchronous(function, decorator)
    if needs_arguments and inspect.isfunction(function):
        signature = Signature(function)
        if not signature.positional and signature.variadic is None:
            raise SignatureError(
                f"{describe(function)} has no positional parameter to differentiate. Tracked "
                "values must be passed by position."
            )


def _check_reachable(function: Any, decorator: str) -> None:
    """A rule for a function that never asks for one would be ignored without a word."""
    plain = underlying(function)
    if not callable(plain):
        raise SignatureError(f"of= takes the function that the rule is for, not {function!r}.")
    hooked = isinstance(plain, type) and isinstance(plain.__new__, Construction)
    if plain is function and not (hooked and plain.__new__._cls is plain):
        if not operation(plain).is_numpy:
            name = name_of(function)
            code = "f" if "<" in name else name  # a lambda has no name to write
            raise SignatureError(
                f"calls of {name} can never reach a rule: it is not a primitive, a ufunc or a "
                f"NumPy function that dispatches. Write `wrapped = gr.primitive({code})`, declare "
                f"the rule with @gr.{decorator}(of=wrapped), and call `wrapped`."
            )


def _is_empty(definition: Function) -> bool:
    """Whether a def's body is `...`, `pass` or a docstring."""
    body = [i for i in dis.get_instructions(definition) if i.opname not in ("RESUME", "NOP")]
    return all(
        i.opname == "RETURN_VALUE" or (i.opname.endswith("_CONST") and i.argval in (None, ...))
        for i in body
    )


def _calling_module() -> str | None:
    """Where a wrapper may get the name that pickle finds it by. Its function can't tell."""
    scopes = (frame.f_globals for frame in stack() if frame.f_globals is not globals())
    return next(scopes, {}).get("__name__")
