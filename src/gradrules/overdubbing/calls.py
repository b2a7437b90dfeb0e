"""What overdubbed code calls in place of each callable."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import inspect
import itertools
import math
import sys
import types
from collections.abc import Callable, Iterator, Sequence, ValuesView
from typing import Any

import numpy as np

from gradrules.arrays.protocols import call_function
from gradrules.core.levels import Box, holds_tracked, live_traces
from gradrules.core.operands import as_array, first_box
from gradrules.core.operation import Operation, find_operation, operation
from gradrules.core.ownership import has_users_code, is_users
from gradrules.core.transformed import HoldsUsersValues, Transformed
from gradrules.core.values import Function
from gradrules.dispatch.installed import undeclared
from gradrules.dispatch.lookup import RuleSet
from gradrules.dispatch.wrappers import Construction, Wrapper
from gradrules.errors import EscapeError, NoRuleError, describe, name_of, package_of
from gradrules.operators import api
from gradrules.operators.checkpoint import checkpoint
from gradrules.overdubbing.exposure import exposed
from gradrules.overdubbing.numpy_calls import DISPATCHER, call_array_method, call_numpy
from gradrules.overdubbing.promotion import twin_or_self, twins, twins_inside
from gradrules.overdubbing.syntax import in_runtime, rewritten
from gradrules.program.prepare import prepare
from gradrules.tracked import TrackedArray

_CONSTRUCTORS = {
    id(getattr(np, name))
    for name in (
        "array asarray asanyarray ascontiguousarray asfortranarray require full arange fromiter"
    ).split()
}
_CALL_THEIR_ARGUMENTS = {
    id(f)
    for f in (
        map,
        filter,
        sorted,
        min,
        max,
        functools.reduce,
        itertools.starmap,
        itertools.accumulate,
        np.apply_along_axis,
        np.apply_over_axes,
        np.piecewise,
        np.fromfunction,
        np.vectorize,
    )
}
_ITERATE = {id(f) for f in (enumerate, zip, iter, map, filter, reversed)}
# They compute with the items of an iterable, which may be arrays that have twins.
_COMBINE = {id(f) for f in (sum, min, max, math.prod, itertools.accumulate)}
_SPECIAL_METHODS = {id(abs): "__abs__", id(float): "__float__", id(iter): "__iter__"}
# They must see the object itself, or the caller's frame.
_UNTOUCHED = {
    id(f)
    for f in (
        *(
            getattr(builtins, name)
            for name in "super locals globals vars dir eval exec breakpoint len id range".split()
        ),
        *(
            isinstance,
            issubclass,
            getattr,
            setattr,
            hasattr,
            callable,
            sys._getframe,
            functools.partial,
        ),
    )
}
_LOOK_AT_THEIR_CALLER = {
    "_warnings",
    "warnings",
    "inspect",
    "logging",
    "pdb",
    "traceback",
    "typing",
}


_OPERATORS = {
    id(f)
    for f in (
        *(api.gradient, api.jacobian, api.derivative, api.hessian, api.hvp, api.jvp, api.vjp),
        *(api.value_and_gradient, api.value_and_jacobian, api.value_and_derivative),
        *(api.from_inplace, checkpoint, prepare),
    )
}


@in_runtime
def resolve(f: Any) -> Any:
    kind = type(f)
    if kind is np.ufunc or kind is DISPATCHER:
        if live_traces and id(f) in _CALL_THEIR_ARGUMENTS:
            return functools.partial(_call_numpy_with_functions, f)
        return functools.partial(call_numpy, f) if live_traces else f
    if live_traces and id(f) in _SPECIAL_METHODS:
        return functools.partial(_call_special, f)
    if id(f) in _UNTOUCHED:
        return f
    if kind is types.MethodType:
        if isinstance(f.__self__, Box) and not twins:
            return f
        return types.MethodType(resolve(f.__func__), f.__self__)
    if live_traces and not isinstance(f, type) and has_rules(f):
        return functools.partial(_call_ruled, RuleSet.of(operation(f)))
    if kind is types.FunctionType and has_users_code(f):
        return _rewritten_function(f)
    if kind is functools.partial:
        return functools.partial(resolve(f.func), *f.args, **f.keywords)
    if isinstance(f, type) and is_users(f):
        return _constructor(f)
    if isinstance(f, Wrapper):
        return functools.partial(_call_other, f) if twins else f
    if issubclass(kind, Transformed):
        return f._around(Overdubbed)
    if (
        not isinstance(f, type)
        and type(method := inspect.getattr_static(kind, "__call__", None)) is types.FunctionType
    ):
        if is_users(kind) or (live_traces and _builtin(method) is not None):
            return types.MethodType(resolve(method), f)
    if id(f) in _OPERATORS:
        return lambda function, *args, **kwargs: f(Overdubbed(function), *args, **kwargs)
    return _adapted(f) if live_traces else f


def has_rules(f: object) -> bool:
    """Whether calls of it go to rules that a user declared, or that its package ships."""
    op = find_operation(f)
    if op is not None and isinstance(op.rules, RuleSet) and not op.is_numpy:
        return bool(op.rules.rules) or not op.needs_wrapper
    return is_users(f) and undeclared(f) is not None


def _builtin(f: object) -> Operation | None:
    op = find_operation(f)
    return op if op is not None and op.needs_wrapper else None


def _rewritten_function(f: Function) -> Function:
    code = rewritten(f.__code__, f.__globals__)
    if code is f.__code__:
        return f
    if isinstance(code, str):
        return functools.partial(_call_as_it_is, f, code)
    new = types.FunctionType(code, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
    new.__kwdefaults__, new.__qualname__ = f.__kwdefaults__, f.__qualname__
    return new


def _call_as_it_is(f: Function, reason: str, /, *args: object, **kwargs: object) -> Any:
    try:
        return f(*map(twins_inside, exposed(args)), **twins_inside(exposed(kwargs)))
    except EscapeError as error:
        error.args = (f"{error.args[0]}\noverdub could not rewrite {describe(f)}: {reason}.",)
        raise


def _call_ruled(rules: RuleSet, /, *args: object, **kwargs: object) -> object:
    return rules.call(twins_inside(args), twins_inside(kwargs))


def _constructor(cls: type) -> Function:
    init = inspect.getattr_static(cls, "__init__")
    if type(cls).__call__ is not type.__call__ or type(init) is not types.FunctionType:
        return cls
    if isinstance(cls.__new__, Construction):  # a primitive
        return functools.partial(_call_other, cls)
    if hasattr(cls, "__post_init__") and init.__code__.co_filename == "<string>":
        init = _init_dataclass
    else:
        init = resolve(init)

    def construct(*args: object, **kwargs: object) -> object:
        new: Any = cls.__new__
        instance = new(cls) if new is object.__new__ else resolve(new)(cls, *args, **kwargs)
        if type(instance) is cls:
            init(instance, *args, **kwargs)
        elif isinstance(instance, cls):
            resolve(type(instance).__init__)(instance, *args, **kwargs)
        return instance

    return construct


def _init_dataclass(instance: Any, /, *args: object, **kwargs: object) -> None:
    """The generated `__init__` has no source, and would call the original `__post_init__`."""
    cls = type(instance)
    given = inspect.signature(cls.__init__).bind(instance, *args, **kwargs).arguments
    stored, extra = {field.name for field in dataclasses.fields(cls)}, []
    for name, field in cls.__dataclass_fields__.items():
        value = given.get(name, field.default) if field.init else field.default
        if value is dataclasses.MISSING and field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        if name in stored and value is not dataclasses.MISSING:
            (object.__setattr__ if cls.__dataclass_params__.frozen else setattr)(
                instance, name, value
            )
        elif name in inspect.signature(cls.__init__).parameters:
            extra.append(value)
    resolve(instance.__post_init__)(*extra)


def users_method(value: object, name: str) -> Function | None:
    """A special method that is worth rewriting, bound; else None."""
    kind = type(value)
    if isinstance(value, (Box, float)) or kind is np.ndarray or not is_users(kind):
        return None
    method = inspect.getattr_static(kind, name, None)
    return types.MethodType(resolve(method), value) if type(method) is types.FunctionType else None


def _call_special(f: Function, /, *args: object, **kwargs: object) -> object:
    if len(args) == 1 and (method := users_method(args[0], _SPECIAL_METHODS[id(f)])) is not None:
        return f(method()) if f is iter else method()
    return _adapted(f)(*args, **kwargs)


def _call_numpy_with_functions(f: Any, /, *args: object, **kwargs: object) -> Any:
    args, kwargs = _calling(f, args, kwargs)
    return call_numpy(f, *args, **kwargs)


def _calling(f: object, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments, with functions that `f` will call overdubbed."""
    if package_of(f) == "concurrent" and name_of(f).endswith(("map", "submit")) and args[1:]:
        if type(args[0]).__name__ == "ThreadPoolExecutor":
            return (args[0], Overdubbed(args[1]), *args[2:]), kwargs
    if id(f) not in _CALL_THEIR_ARGUMENTS:
        return args, kwargs
    named = {
        k: Overdubbed(v) if k in ("key", "func") and callable(v) else v for k, v in kwargs.items()
    }
    return tuple(Overdubbed(a) if callable(a) and not i else a for i, a in enumerate(args)), named


def _adapted(f: Any) -> Any:
    """A function whose body cannot be rewritten."""
    owner = getattr(f, "__self__", None) if type(f) is types.BuiltinFunctionType else None
    if type(owner) is np.ufunc:
        return functools.partial(call_numpy, f)
    if type(owner) is np.ndarray or isinstance(owner, np.generic):
        return functools.partial(call_array_method, owner, f.__name__)
    if type(f) is types.MethodDescriptorType and f.__objclass__ is np.ndarray:
        return lambda array, *args, **kwargs: call_array_method(array, f.__name__, *args, **kwargs)
    if type(owner) is list and f.__name__ == "extend":
        return lambda items: f(iterable(items))
    if type(owner) is list and f.__name__ == "sort":
        exposed(owner)
        return lambda **options: f(**_calling(sorted, (), options)[1])
    if owner is itertools.chain:
        return lambda parts: f(map(iterable, iterable(parts)))
    if type(owner) in (list, dict, set):
        return f  # they only keep what they are given
    if package_of(f) in _LOOK_AT_THEIR_CALLER:
        return f
    if (op := _builtin(f)) is not None:
        return functools.partial(_call_builtin, op)
    if owner is not None and (op := _builtin(getattr(type(owner), f.__name__, None))) is not None:
        return functools.partial(_call_builtin, op, owner)  # a method of a compiled class
    return functools.partial(_call_other, f)


def _call_builtin(op: Operation, /, *args: object, **kwargs: Any) -> object:
    if twins and args and package_of(type(args[0])) == "scipy":  # it may have kept such an array
        kept = vars(exposed(args[0])) if hasattr(args[0], "__dict__") else {}
        if first_box((kept.get("args"), kept.get("kwds"))) is not None:  # a frozen distribution
            return op.run_builtin(twins_inside(args), twins_inside(kwargs))
    args, kwargs = twins_inside(args), twins_inside(kwargs)
    if op.traits.hides_boxes or first_box((args, kwargs)) is not None:
        return op.run_builtin(args, kwargs)
    return op.function(*args, **kwargs)


def _call_other(f: Any, /, *args: Any, **kwargs: Any) -> object:
    if id(f) in _ITERATE:
        args = tuple(arg if f is reversed else iterable(arg) for arg in args)
    elif id(f) in _COMBINE and args and isinstance(args[0], (Iterator, ValuesView)):
        args = (map(exposed, args[0]), *args[1:])
    args, kwargs = _calling(
        f, tuple(map(twins_inside, exposed(args))), twins_inside(exposed(kwargs))
    )
    if f is type and len(args) == 1:
        return args[0].__class__ if isinstance(args[0], Box) else type(args[0])
    if id(f) in _CONSTRUCTORS:
        if f in (np.array, np.asarray) and args:
            args = (for_asarray(args[0]), *args[1:])
        if f is np.fromiter and args:
            args = (
                list(
                    itertools.islice(
                        args[0], kwargs["count"] if kwargs.get("count", -1) >= 0 else None
                    )
                ),
                *args[1:],
            )
        if (found := first_box((args, kwargs))) is not None:
            return call_function(f, found, args, {k: v for k, v in kwargs.items() if k != "like"})
    elif type(f) is np.vectorize and first_box((args, kwargs)) is not None and not f.signature:
        return _vectorized(resolve(f.pyfunc), f, args, kwargs)
    elif hasattr(f, "cache_info") and hasattr(f, "__wrapped__"):
        if first_box((args, kwargs)) is not None:  # a cache must not keep them
            return resolve(f.__wrapped__)(*args, **kwargs)
        result = f(*args, **kwargs)
        if (found := first_box(result)) is not None:  # from a global, a closure or an attribute
            found._trace.at_end.append(f.cache_clear)
        return result
    elif hasattr(f, "dispatch") and hasattr(f, "registry") and args:  # functools.singledispatch
        return resolve(f.dispatch(args[0].__class__))(*args, **kwargs)
    elif package_of(f) == "scipy" and holds_tracked((args, kwargs)):
        public = ".".join(part for part in f.__module__.split(".") if not part.startswith("_"))
        raise NoRuleError(
            f"{public}.{name_of(f)} has no derivative rule. Give gr.primitive of it one with "
            "@gr.grad(of=...), or pass it gr.stop_gradient(x) if no derivative should flow through "
            "it."
        )
    return f(*args, **kwargs)


@functools.singledispatch
def for_asarray(value: object) -> object:
    """Extension point for `rules`: the array in an object that only `np.asarray` may take apart."""
    return value


def _vectorized(
    function: Function, options: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if kwargs or options.excluded:
        return options(*args, **kwargs)
    arrays = np.broadcast_arrays(*map(as_array, args))
    results = [function(*[a[i] for a in arrays]) for i in np.ndindex(arrays[0].shape)]
    if results and type(results[0]) is tuple:
        return tuple(
            np.reshape(as_array(list(r)), arrays[0].shape) for r in zip(*results, strict=True)
        )
    return np.reshape(as_array(results), arrays[0].shape)


@in_runtime
def iterable(value: Any) -> Any:
    """An array may get its twin while it is being iterated over."""
    if live_traces and type(value) in (np.ndarray, TrackedArray) and value.shape:
        if value.dtype.kind in "fc":
            return (twin_or_self(value)[i] for i in range(len(value)))
    if live_traces and (method := users_method(value, "__iter__")) is not None:
        return method()
    return value


class Overdubbed(Transformed, HoldsUsersValues):
    """The result of `overdub`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())

    def __repr__(self) -> str:
        return f"<overdubbed {name_of(self._function)}>"

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        named = getattr(sys.modules.get(self.__module__), getattr(self, "__name__", ""), None)
        return (
            self.__name__
            if named is self and self.__module__ != "__main__"
            else (Overdubbed, (self._function,))
        )

    def __call__(self, /, *args: Any, **kwargs: object) -> Any:
        return twins_inside(resolve(self._function)(*args, **kwargs))

    def _around(self, change: Callable[[Function], Function]) -> Function:
        return resolve(self._function)  # type: ignore[no-any-return]
