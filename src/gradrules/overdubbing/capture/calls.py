"""What a call in interpreted code does, by its callee. An unknown one ends the capture."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.callstack import PACKAGE, package_of
from gradrules.core.ownership import has_users_code, is_users
from gradrules.core.stopping import stop_gradient
from gradrules.core.transformed import Transformed
from gradrules.dispatch.wrappers import Wrapper
from gradrules.errors import name_of
from gradrules.operators import api
from gradrules.operators.checkpoint import checkpoint
from gradrules.operators.modes import Automatic, Forward, Reverse
from gradrules.overdubbing.capture import builtins, containers, flow, library, stretches, walks
from gradrules.overdubbing.capture.frames import Definition, FunctionText
from gradrules.overdubbing.capture.leaving import Outputs
from gradrules.overdubbing.capture.library import Call
from gradrules.overdubbing.capture.objects import Bound
from gradrules.overdubbing.capture.options import for_each_case
from gradrules.overdubbing.capture.state import RegionScope, Stretch
from gradrules.overdubbing.capture.subscripts import is_integer
from gradrules.overdubbing.following import has_rules
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.overdubbing.ruled_calls import class_member
from gradrules.overdubbing.source import definition_of
from gradrules.program.outside.tracing import note_run
from gradrules.program.prepare import Prepared
from gradrules.program.regions.applying import apply_region
from gradrules.program.regions.tracer import RegionTracer, Uncapturable

if TYPE_CHECKING:
    from gradrules.overdubbing.capture.interpreter import SourceInterpreter

_CHECKPOINTED = checkpoint(len).__code__
_MAKING_FUNCTIONS = (
    *(api.gradient, api.jacobian, api.derivative, api.hessian),
    *(api.value_and_gradient, api.value_and_jacobian, api.value_and_derivative),
)
_APPLYING = (api.hvp, api.jvp, api.vjp)


@dataclasses.dataclass(eq=False)
class Curried:
    function: Any
    args: Sequence[Any]
    keywords: dict[str, Any]


@dataclasses.dataclass(eq=False)
class Checkpointed:
    function: Any


def call(
    interpreter: SourceInterpreter, f: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    capture = interpreter.capture
    kind = type(f := capture.present(f))
    if (own := builtins.FUNCTIONS.get(id(f))) is not None:
        return own(interpreter, *args, **kwargs)
    if kind is Bound and type(f.method) is str and isinstance(f.owner, (list, dict, tuple)):
        return builtins.container_method(interpreter, f.owner, f.method, *args, **kwargs)
    args = [interpreter.as_value(arg) for arg in args]
    if kind is Definition:
        return interpreter.run_function(f, args, kwargs)
    if kind is Bound and type(f.method) is str:
        if f.owner is None:  # `object.__init__`
            return None
        return library.call_method(capture, f.owner, f.method, args, kwargs)
    if (inner := _unwrapped(f)) is not None:
        return call(interpreter, inner.function, [*inner.args, *args], inner.keywords | kwargs)
    if kind is Checkpointed or (kind is FunctionType and f.__code__ is _CHECKPOINTED):
        function = f.function if kind is Checkpointed else f.__wrapped__
        return _recomputed(interpreter, function, args, kwargs)
    if f is stop_gradient:
        return Call(capture).run(f, args, kwargs)
    if issubclass(kind, Wrapper):
        return library.call_primitive(capture, f, args, kwargs)
    if issubclass(kind, Transformed) or package_of(f) == PACKAGE:
        return _call_ours(interpreter, f, args, kwargs)
    if kind is FunctionType and has_users_code(f) and not has_rules(f):
        return interpreter.run_function(_with_source(f), args, kwargs)
    if f is ord or getattr(f, "__objclass__", None) is str:
        on_constants = lambda *args: f(*library.constant(capture, args), **kwargs)  # noqa: E731
        return for_each_case(capture, on_constants, *args)
    if Stretch in map(type, args) and library.is_pure(f):
        return stretches.call(capture, f, args, kwargs)
    if f is np.arange and len(args) < 3 and not kwargs and any(map(is_integer, args)):
        return stretches.counting(capture, walks.of_range(capture, *args))
    if f is np.empty:  # an example's garbage would become a constant of the region
        f = np.zeros
    if f is float or f is complex or library.is_pure(f):
        return library.call_library(capture, f, args, kwargs)
    if issubclass(kind, type):
        return _constructed(interpreter, f, args, kwargs)
    if containers.is_record(f) and type(method := class_member(kind, "__call__")) is FunctionType:
        return call(interpreter, method, [f, *args], kwargs)
    raise Uncapturable(f"it calls {name_of(f)}")


def _unwrapped(f: Any) -> Curried | None:
    """The call that a callable only passes on."""
    kind = type(f)
    if kind is Curried:
        return f  # type: ignore[no-any-return]
    if kind is Bound:
        return Curried(f.method, [f.owner], {})
    if kind is MethodType and not library.is_pure(f) and not has_rules(f):
        return Curried(f.__func__, [f.__self__], {})
    if kind is functools.partial:
        return Curried(f.func, f.args, f.keywords)
    return Curried(f._function, (), {}) if kind in (Overdubbed, Prepared, Interpreted) else None


def _with_source(f: FunctionType) -> Definition:
    if isinstance(node := definition_of(f.__code__, f.__globals__), str):
        raise Uncapturable(f"it calls {name_of(f)}, and {node}")
    note_run(f)
    code = f.__code__
    closure = dict(zip(code.co_freevars, f.__closure__ or (), strict=True))
    source = FunctionText(code.co_filename, code.co_name, f.__globals__, closure)
    return Definition(node, source, None, f.__defaults__ or (), f.__kwdefaults__ or {})


def _recomputed(
    interpreter: SourceInterpreter, f: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """A checkpoint is a loop of one turn, whose reverse runs that turn again."""
    capture = interpreter.capture
    result = flow.new_variable(capture)

    def once(turn: object) -> bool:
        capture.values[result] = call(interpreter, f, args, kwargs)
        return False

    flow.loop(capture, flow.Turns(1, recomputes=True), once)
    return capture.values.pop(result).value  # it has surely been assigned


def _constructed(
    interpreter: SourceInterpreter, cls: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    capture = interpreter.capture
    if issubclass(cls, BaseException):
        return cls(*library.constant(capture, tuple(args)))
    if cls is SimpleNamespace and not args:
        return containers.built(capture, cls, dict(kwargs.items()))
    is_plain = is_users(cls) and type(cls).__call__ is type.__call__ and not has_rules(cls)
    if is_plain and hasattr(cls, "_fields") and "_make" in vars(cls):
        return cls(*args, **kwargs)  # a named tuple, which looks at none of its parts
    if not is_plain or cls.__new__ is not object.__new__:
        raise Uncapturable(f"it makes a {cls.__name__}")
    new, init = containers.built(capture, cls, {}), class_member(cls, "__init__")
    if not containers.is_record(new):
        raise Uncapturable(f"it makes a {cls.__name__}")
    is_generated = type(init) is FunctionType and init.__code__.co_filename == "<string>"
    if is_generated and dataclasses.is_dataclass(new):
        _fill_dataclass(interpreter, new, inspect.signature(cls).bind(*args, **kwargs).arguments)
    elif init is not object.__init__ or args or kwargs:
        call(interpreter, init, [new, *args], kwargs)
    return new


def _fill_dataclass(interpreter: SourceInterpreter, new: Any, given: dict[str, Any]) -> None:
    capture, cls = interpreter.capture, type(new)
    fields = dataclasses.fields(new)
    has_setter = type(class_member(cls, "__setattr__")) is FunctionType
    is_frozen = cls.__dataclass_params__.frozen
    if given.keys() - {field.name for field in fields} or (has_setter and not is_frozen):
        raise Uncapturable(f"it makes a {cls.__name__}")
    for field in fields:
        if type(inspect.getattr_static(cls, field.name, None)) is property:
            raise Uncapturable(f"it makes a {cls.__name__}")
        value = given.get(field.name, field.default)
        if value is dataclasses.MISSING and field.default_factory is not dataclasses.MISSING:
            value = call(interpreter, field.default_factory, (), {})
        if value is not dataclasses.MISSING:
            capture.values[capture.spot(new, "attribute", field.name)] = value
    if (after := class_member(cls, "__post_init__")) is not None:
        call(interpreter, after, [new], {})


def _call_ours(
    interpreter: SourceInterpreter, f: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    capture = interpreter.capture
    backend = kwargs.get("backend") or getattr(f, "_backend", None)
    if backend is not None and type(backend) not in (Automatic, Forward, Reverse):
        raise Uncapturable(f"it differentiates with {backend!r}")
    if f is checkpoint:
        return capture.made(Checkpointed(*args))
    if any(f is each for each in _MAKING_FUNCTIONS):
        others = library.constant(capture, tuple(args[1:]))
        return capture.made(f(Interpreted(interpreter, args[0]), *others, **kwargs))
    if any(f is each for each in _APPLYING):
        f, args = functools.partial(f, Interpreted(interpreter, args[0])), args[1:]
        return Call(capture).run(functools.partial(f, **kwargs), args, {})
    if issubclass(type(f), Transformed):
        f = f._around(functools.partial(Interpreted, interpreter))
    elif not capture.birth(id(f)):
        raise Uncapturable(f"it calls {name_of(f)}")
    return Call(capture, takes_objects=True).run(f, args, kwargs)


class Interpreted:
    """For an operator to call. Each call is a region of its own, which it can transform."""

    def __init__(self, interpreter: SourceInterpreter, function: object) -> None:
        self._interpreter, self._function = interpreter, function
        self.__name__ = name_of(function)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        capture = self._interpreter.capture
        outer, before = capture.scope, capture.snapshot()
        with RegionTracer(outer.tracer, is_differentiated=True) as tracer:
            capture.scope = RegionScope(tracer, capture.now(), outer)
            try:
                outputs = Outputs(capture)
                result = outputs.maker_of(call(self._interpreter, self._function, args, kwargs))
                region, operands = outputs.region()
            finally:
                capture.scope = outer
                capture.restore(before)
        outputs.results = apply_region(region, operands)
        return result()
