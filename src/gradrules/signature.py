"""Reading a def's signature, and fitting a call to it.

Fitting works on where the arguments came from, not on their values, so its result is cached for
each way of spelling a call.
"""

from __future__ import annotations

import builtins
import importlib
import inspect
import re
import types
import typing
from collections.abc import Iterable, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from gradrules.callstack import stack
from gradrules.core.numpy_signatures import signature_of
from gradrules.core.patterns import ANYTHING, Parser, Pattern
from gradrules.core.values import Function
from gradrules.errors import SignatureError, describe, name_of

_NO_DEFAULT = Parameter.empty
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Argument(NamedTuple):
    name: str | None
    source: int | str | None  # a position or a keyword in the user's call; None for a default
    default: Any = None

    def value(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        source = self.source
        if source is None:
            return self.default
        return args[source] if isinstance(source, int) else kwargs[source]

    @property
    def is_open(self) -> bool:
        """NumPy marks some arguments that were not given with a placeholder."""
        return self.source is None and _is_placeholder(self.default)


class Binding(NamedTuple):
    positional: tuple[Argument, ...]
    keywords: dict[str, Argument]
    dropped_defaults: bool = False

    @staticmethod
    def as_written(count: int, keywords: Iterable[str]) -> Binding:
        positional = tuple(Argument(None, i) for i in range(count))
        return Binding(positional, {name: Argument(name, name) for name in keywords})


def _is_placeholder(default: object) -> bool:
    return default is Ellipsis or type(default).__name__ == "_NoValueType"


def same_default(a: Any, b: Any) -> bool:
    try:
        return a is b or bool(np.array_equal(a, b, equal_nan=isinstance(a, float)))
    except (TypeError, ValueError):
        return False


class Signature:
    """A callable's parameters, less the first `skip`, which gradrules itself fills."""

    def __init__(self, function: Function, skip: int = 0, scope: Scope | None = None) -> None:
        self.function, self._scope = function, scope
        self.declared = signature_of(function)
        parameters = list(self.declared.parameters.values())
        positional = [p for p in parameters if p.kind in _POSITIONAL]
        self.skipped, self.positional = positional[:skip], positional[skip:]
        self.variadic = next((p for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.keyword_only = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._patterns: tuple[Pattern, ...] | None = None

    @staticmethod
    def of_function(function: Function) -> Signature | None:
        """The signature that calls of a function are bound to, if it has one."""
        try:
            # Numba's ufuncs show their kernel's, in which the outputs are parameters too.
            return None if hasattr(type(function), "nout") else Signature(function)
        except (TypeError, ValueError):
            return None

    def __str__(self) -> str:
        return f"({', '.join(map(self.text, range(len(self._annotated))))})"

    @property
    def _annotated(self) -> list[Parameter]:
        return self.positional + ([self.variadic] if self.variadic else [])

    def parameter(self, position: int) -> Parameter:
        return self._annotated[min(position, len(self.positional))]

    def text(self, position: int) -> str:
        """A parameter as it was written, without its default."""
        parameter = self.parameter(position)
        text = str(parameter.replace(default=_NO_DEFAULT)).replace("'", "")
        return re.sub(r"(gradrules\.tracked|typing|\w+(\.\w+)*\.<locals>)\.|~", "", text)

    def name(self, position: int) -> str:
        extra = position - len(self.positional)
        return self.parameter(position).name + (f"[{extra}]" if extra >= 0 else "")

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        """One for each positional parameter, and one for `*args`. Names are looked up late."""
        if self._patterns is None:
            parser = Parser()
            self._patterns = tuple(
                ANYTHING if p.annotation is p.empty else parser.parse(self._resolve(p))
                for p in self._annotated
            )
        return self._patterns

    def pattern(self, position: int) -> Pattern:
        return self.patterns[min(position, len(self.positional))]

    def _resolve(self, parameter: Parameter) -> Any:
        function = inspect.unwrap(self.function)
        local = {} if self._scope is None else self._scope.names()
        local |= {p.__name__: p for p in getattr(function, "__type_params__", ())}
        holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
        try:
            return typing.get_type_hints(holder, getattr(function, "__globals__", {}), local)[
                "hint"
            ]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise SignatureError(
                f"the annotation of {parameter.name} in {describe(self.function)} cannot be read: "
                f"{error}. Annotations choose between rules, so define or import what it names "
                "at run time, or remove it."
            ) from error

    def fit(self, call: Binding) -> Binding | str:
        """The call as this signature takes it, or the reason why it cannot."""
        keywords = dict(call.keywords)
        keywords |= {a.name: a for a in call.positional if a.name in self.keyword_only and a.name}
        queue = [a for a in call.positional if a.name not in self.keyword_only]
        positional = []
        for parameter in self.positional:
            by_name = parameter.kind is not parameter.POSITIONAL_ONLY or not self.takes_keywords
            given = (
                queue.pop(0) if queue else keywords.pop(parameter.name, None) if by_name else None
            )
            if (argument := _or_default(given, parameter)) is None:
                return f"it needs an argument for {parameter.name}"
            positional.append(argument)
        if self.variadic is not None:
            while queue and queue[-1].is_open:
                queue.pop()
            positional += queue
        else:
            if any(argument.name is None for argument in queue):
                return f"it takes {len(self.positional)} positional, not {len(call.positional)}"
            keywords |= {argument.name: argument for argument in queue if argument.name}
        taken = {}
        for name, parameter in self.keyword_only.items():
            if (argument := _or_default(keywords.pop(name, None), parameter)) is None:
                return f"it needs the keyword {name}"
            taken[name] = argument
        if self.takes_keywords:
            taken |= {name: a for name, a in keywords.items() if not a.is_open}
            return Binding(tuple(positional), taken)
        for name, argument in keywords.items():
            if argument.source is not None:
                return f"it has no parameter for {name}"
        return Binding(tuple(positional), taken, dropped_defaults=bool(keywords))

    def check_defaults(self, original: Signature) -> None:
        """Calls are bound to the original first, so another default here would never be used."""
        by_name = {p.name: p for p in original.positional} | original.keyword_only
        queue = [p for p in original.positional if p.name not in self.keyword_only]
        pairs = [
            (mine, queue[i] if i < len(queue) else by_name.get(mine.name))
            for i, mine in enumerate(self.positional)
        ]
        pairs += [(mine, by_name.get(name)) for name, mine in self.keyword_only.items()]
        for mine, theirs in pairs:
            defaults = (mine.default, _NO_DEFAULT if theirs is None else theirs.default)
            if any(d is _NO_DEFAULT or _is_placeholder(d) for d in defaults):
                continue
            if not same_default(*defaults):
                raise SignatureError(
                    f"{describe(self.function)} gives {mine.name} the default {defaults[0]!r}, but "
                    f"{name_of(original.function)} gives it {defaults[1]!r}. Use the same default, "
                    "or none."
                )


def _or_default(given: Argument | None, parameter: Parameter) -> Argument | None:
    if (given is None or given.is_open) and parameter.default is not _NO_DEFAULT:
        if given is None or not _is_placeholder(parameter.default):
            return Argument(parameter.name, None, parameter.default)
    return None if given is None else given._replace(name=parameter.name)


class Scope:
    """The names that a def's string annotations mention, which may be local."""

    def __init__(self, function: Function) -> None:
        function = inspect.unwrap(function)
        hints = getattr(function, "__annotations__", {}).values()
        quoted = [str(hint) for hint in hints if isinstance(hint, str) or "'" in repr(hint)]
        self._wanted = set(re.findall(r"(?<![\w.])[^\W\d]\w*", " ".join(quoted)))
        self._globals = getattr(function, "__globals__", {})
        self._found: dict[str, Any] = {}
        self._frames: list[types.FrameType] = []
        # A closure keeps no name that only annotations mention, so the enclosing frames are asked.
        for frame in stack() if self._wanted else ():
            if getattr(function, "__qualname__", "").startswith(frame.f_code.co_qualname + "."):
                self._frames.append(frame)
        # Frames are kept only for a name that does not exist yet, such as a method's own class.
        if all(hasattr(builtins, name) for name in self._wanted - set(self.names())):
            self._frames = []

    def names(self) -> dict[str, Any]:
        for frame in self._frames:
            local = frame.f_locals
            for name in self._wanted.intersection(local):
                self._found.setdefault(name, local[name])
        return {n: self._globals[n] for n in self._wanted if n in self._globals} | self._found

    def __getstate__(self) -> dict[str, Any]:
        # cloudpickle keeps only the globals that a function's code uses. Modules go by name.
        names = self.names()
        modules = {n: m.__name__ for n, m in names.items() if isinstance(m, types.ModuleType)}
        return {"modules": modules, "others": {n: names[n] for n in names if n not in modules}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        modules = {name: importlib.import_module(path) for name, path in state["modules"].items()}
        self._found = modules | state["others"]
        self._wanted, self._globals, self._frames = set(), {}, []
