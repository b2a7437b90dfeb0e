"""What overdubbed code calls in place of each callable."""

from __future__ import annotations

import functools
import sys
import traceback
import types
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeGuard, cast

import numpy as np

from gradrules.callstack import PACKAGE, frame_package, package_of
from gradrules.core.containers import holds_live
from gradrules.core.levels import Box, live_traces, this_thread
from gradrules.core.operation import Operation, existing_operation, find_operation, operation
from gradrules.core.ownership import has_users_code, is_users
from gradrules.core.transformed import Transformed
from gradrules.core.values import Function
from gradrules.dispatch.construction import Construction
from gradrules.dispatch.installed import undeclared
from gradrules.dispatch.lookup import RuleSet
from gradrules.dispatch.methods import unbound
from gradrules.dispatch.wrappers import Primitive, Wrapper
from gradrules.errors import EscapeError, GradRulesError, describe
from gradrules.operators import api
from gradrules.operators.checkpoint import checkpoint
from gradrules.operators.vmap import vmap
from gradrules.overdubbing import frames, libraries, python_calls
from gradrules.overdubbing.compiled import call_compiled, call_solver, new_number
from gradrules.overdubbing.contents import is_involved, opaque
from gradrules.overdubbing.exposure import exposed
from gradrules.overdubbing.following import CONTAINERS, INERT, followed, has_rules, meet, meet_class
from gradrules.overdubbing.numpy_calls import (
    DISPATCHER,
    call_array_method,
    call_numpy,
    construct,
)
from gradrules.overdubbing.overdubbed import Overdubbed, copies
from gradrules.overdubbing.preparing import reported
from gradrules.overdubbing.promotion import seal_views, twins, twins_inside
from gradrules.overdubbing.reading import readers
from gradrules.overdubbing.ruled_calls import (
    call_builtin,
    call_primitive,
    call_ruled,
    call_with_twins,
    class_member,
    for_rule,
    mutates,
    on_numbers,
)
from gradrules.overdubbing.syntax import in_runtime
from gradrules.overdubbing.text import check_parsed, shown
from gradrules.overdubbing.wrapped_calls import call_cached, call_vectorized
from gradrules.program.prepare import prepare

_CONSTRUCTORS = {
    id(getattr(np, name))
    for name in (
        "array asarray asanyarray ascontiguousarray asfortranarray require full arange fromiter"
    ).split()
}
_OPERATORS = {
    id(f)
    for f in (
        *(api.gradient, api.jacobian, api.derivative, api.hessian, api.hvp, api.jvp, api.vjp),
        *(api.value_and_gradient, api.value_and_jacobian, api.value_and_derivative),
        *(api.from_inplace, checkpoint, prepare, vmap),
    )
}
# They read a function's code, to compile it or to differentiate it in their own way.
_FRAMEWORKS = {"jax", "torch", "autograd", "sympy", "numba", "dask", "matplotlib"}
_C_METHODS = (BuiltinFunctionType, types.MethodWrapperType)
_C_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_MAX_COPIES = 256
_GIVE_SOURCE = "Define that function in a file, or in a notebook's cell that has no %%time."
# By id, for the callables that live as long as the process and whose treatment cannot change.
_unchanging: dict[int, tuple[int, object, Function]] = {}


@in_runtime
def resolve(f: Any, is_reported: bool = False) -> Any:
    """What to call in place of `f`. The commonest callees come first, as each call comes here."""
    if readers and not is_reported:
        return reported(f, resolve(f, True))
    kind = type(f)
    if kind is FunctionType and (copy := copies.get(id(f))) is not None:
        _, declarations, code, defaults, found = copy
        if declarations == Operation.declarations and code is f.__code__:
            if defaults is f.__defaults__:
                return found
    if not live_traces:
        return f if kind is BuiltinFunctionType or kind is np.ufunc else _while_idle(f)
    if kind is np.ufunc or kind is DISPATCHER:
        return functools.partial(call_numpy, f)
    if (known := _unchanging.get(id(f))) is not None and known[0] == Operation.declarations:
        return known[2]
    if (kind is MethodType or kind is BuiltinFunctionType) and _method_has_rules(f):
        return functools.partial(call_primitive, _rules_of(f).public)
    if kind is MethodType:
        return _method(f)
    if not issubclass(kind, (type, Wrapper)) and has_rules(f):
        return functools.partial(call_ruled, _rules_of(f))
    if kind is FunctionType and has_users_code(f):
        return _remembered(f, _followed(f))
    if issubclass(kind, Transformed):
        return functools.partial(call_with_twins, f._around(Overdubbed))
    if id(f) in _OPERATORS or kind is functools.partial:
        return _while_idle(f)
    found = _adapted(f)
    is_global = kind is BuiltinFunctionType and type(f.__self__) is types.ModuleType
    if is_global or (kind is type and f.__module__ == "builtins" and not is_users(f)):
        _unchanging[id(f)] = Operation.declarations, f, found
    return found


def _while_idle(f: Any) -> Any:
    """Nothing is tracked. All that matters is to reach, rewritten, any operator that is called."""
    kind = type(f)
    if kind is FunctionType and has_users_code(f):
        found = followed(f)
        return f if isinstance(found, str) else found if has_rules(f) else _remembered(f, found)
    if kind is MethodType:
        return MethodType(resolve(f.__func__), f.__self__)
    if kind is functools.partial:
        return functools.partial(resolve(f.func), *f.args, **f.keywords)
    if id(f) in _OPERATORS:
        return lambda function, *args, **kwargs: call_with_twins(
            f, Overdubbed(function), *args, **kwargs
        )
    if issubclass(kind, Transformed):
        return f._around(Overdubbed)
    if issubclass(kind, type):
        return _idle_constructor(f) if is_users(f) else f
    if is_users(kind) and type(method := class_member(kind, "__call__")) is FunctionType:
        return MethodType(resolve(method), f)
    return f


def _idle_constructor(cls: Any) -> Any:
    init = class_member(cls, "__init__")
    if type(cls).__call__ is not type.__call__ or cls.__new__ is not object.__new__:
        return cls

    def construct(*args: object, **kwargs: object) -> object:
        resolve(init)(instance := object.__new__(cls), *args, **kwargs)
        return instance

    return construct if type(init) is FunctionType else cls


def _rules_of(f: Function) -> RuleSet:
    """With a primitive to give a library's rule, whose own call of it then has a derivative."""
    rules = RuleSet.of(operation(f))
    if rules.public is rules.op.function:
        Primitive(rules.op.function, None)
    return rules


def _method_has_rules(f: Any) -> bool:
    """Whether it has some that `resolve` would not find from the Python function inside."""
    if (op := existing_operation(f)) is not None and getattr(op.rules, "rules", None):
        return True
    if issubclass(kind := type(f.__self__), type):
        return undeclared(f) is not None
    if type(f) is MethodType or kind in CONTAINERS:
        return False
    return (parts := unbound(f)) is not None and has_rules(parts[0])


def _method(f: Any) -> Any:
    owner, function = f.__self__, f.__func__
    if issubclass(type(owner), Box):
        name = _method_names(cast(Any, type(owner)))[function]
        is_plain = not twins and name not in ("view", "dot", "astype")
        return f if is_plain else functools.partial(call_array_method, owner, name)
    if type(function) is not FunctionType and _is_compiled(function):
        if _builtin_rule(function) is None and not has_rules(function):
            return functools.partial(_call_compiled, f, owner)
    return MethodType(resolve(function), owner)


@functools.cache
def _method_names(cls: Any) -> dict[object, str]:
    """Many of a box's methods are made by a factory, and do not know their own names."""
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    return {member: name for name, member in members if type(member) is FunctionType}


def _builtin_rule(f: object) -> Operation | None:
    op = find_operation(f)
    return op if op is not None and op.needs_wrapper else None


def _followed(f: FunctionType) -> Function:
    found = followed(f)
    return functools.partial(_call_as_it_is, f, found) if isinstance(found, str) else found


def _remembered(f: FunctionType, found: Function) -> Function:
    if len(copies) > _MAX_COPIES:  # a loop may make a new closure each time
        copies.clear()
    copies[id(f)] = f, Operation.declarations, f.__code__, f.__defaults__, found
    return found


def _call_as_it_is(f: FunctionType, reason: str, /, *args: object, **kwargs: object) -> Any:
    meet((f, args, kwargs), whole=True)
    seal_views(f, args, kwargs)
    try:
        return f(*map(twins_inside, exposed(args)), **twins_inside(exposed(kwargs)))
    except EscapeError as error:
        why = f"overdub could not rewrite {describe(f)}: {reason}. {_GIVE_SOURCE}"
        error.args = (f"{error.args[0]}\n{why}",)
        raise
    except (TypeError, AttributeError, ValueError) as error:
        if isinstance(error, GradRulesError) or not _is_about_boxes(error, (args, kwargs)):
            raise
        kind = "a read-only" if isinstance(error, ValueError) else "an object"
        raise EscapeError(
            f"SciPy could not compute with {kind} array of tracked values ({error}). overdub "
            f"would have followed it, but could not rewrite its caller {describe(f)}: {reason}. "
            f"{_GIVE_SOURCE}"
        ) from error


def _is_about_boxes(error: Exception, arguments: object) -> bool:
    """Whether SciPy raised it, after tracked values were put into an object or read-only array."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, ValueError):
        is_write = "is read-only" in str(error) and holds_live(arguments)
        return frame_package(frame) == "scipy" and is_write
    return frame_package(frame) == "scipy" and any(t.made_object_arrays for t in this_thread.traces)


def _adapted(f: Any) -> Any:
    """Anything but a user's function."""
    kind = type(f)
    if (found := python_calls.adapted(f)) is not None:
        return found
    if (op := _builtin_rule(f)) is not None:
        return (
            on_numbers(op)
            if package_of(f) in ("math", "cmath", "builtins")
            else functools.partial(call_builtin, op)
        )
    if id(f) in _CONSTRUCTORS:
        return functools.partial(construct, f)
    if kind in _C_METHODS or kind in _C_DESCRIPTORS:
        return _c_function(f)
    if issubclass(kind, type):
        is_number = f.__new__ is float.__new__ or f.__new__ is complex.__new__
        return functools.partial(new_number, f, _class(f)) if is_number else _class(f)
    if kind is FunctionType:
        return _library_function(f)
    if issubclass(kind, Wrapper):
        return functools.partial(call_primitive, f) if twins or mutates(f) else f
    if kind is libraries.CACHE:
        return functools.partial(call_cached, f)
    if kind is np.vectorize:
        return functools.partial(call_vectorized, f)
    if type(method := class_member(kind, "__call__")) is FunctionType:
        meet_class(kind)
        return MethodType(resolve(method), f)
    if (parts := unbound(f)) is not None and has_rules(parts[0]):  # its class's __call__ in C
        return functools.partial(call_primitive, _rules_of(f).public)
    if method is not None and (op := _builtin_rule(method)) is not None:
        return functools.partial(call_builtin, op, f)
    # One that compiled code made from tracked values computes with those.
    return functools.partial(_call_compiled, f, f if id(f) in opaque else None)


def _c_function(f: Any) -> Any:
    if type(f) in _C_DESCRIPTORS:
        if f.__objclass__ is np.ndarray or issubclass(f.__objclass__, np.generic):
            return lambda array, /, *args, **kwargs: call_array_method(
                array, f.__name__, *args, **kwargs
            )
        return lambda owner, /, *args, **kwargs: resolve(_bound(f, owner))(*args, **kwargs)
    owner = f.__self__
    kind = type(owner)
    if package_of(f) in libraries.LOOK_AT_THEIR_CALLER:
        return f
    if kind is np.ufunc:
        return functools.partial(call_numpy, f)
    if issubclass(kind, (np.ndarray, np.generic)) and hasattr(np.ndarray, f.__name__):
        return functools.partial(call_array_method, owner, f.__name__)
    if owner is None or issubclass(kind, (types.ModuleType, type)):
        return functools.partial(_call_compiled, f, None)
    if (op := _builtin_rule(getattr(kind, f.__name__, None))) is not None:
        return functools.partial(call_builtin, op, owner)
    return functools.partial(_call_compiled, f, owner)


def _bound(descriptor: Any, owner: Any) -> Any:
    if issubclass(type(owner), Box):  # as in float.__add__(t, 1)
        return getattr(owner, descriptor.__name__)
    return descriptor.__get__(owner, type(owner))


def _is_compiled(f: Any) -> bool:
    """Whether a callable is neither a Python function nor a wrapper of one."""
    return type(class_member(type(f), "__call__")) is not FunctionType and not (
        issubclass(type(f), (Wrapper, functools.partial, libraries.CACHE, MethodType, type))
    )


def _class(cls: Any) -> Any:
    meet_class(cls)
    if isinstance(cls.__new__, Construction):
        return functools.partial(call_with_twins, cls)
    if package_of(cls) == "pandas":
        return functools.partial(_call_pandas, cls)
    if libraries.is_solver(cls):
        return functools.partial(_call_solver, cls)
    init, new = (class_member(cls, name) for name in ("__init__", "__new__"))
    if is_users(cls) and type(init) is FunctionType and callable(followed(init)):
        if has_users_code(init):
            return cls
    if package_of(cls) in libraries.LOOK_AT_THEIR_CALLER or issubclass(cls, BaseException):
        return cls
    if type(init) is FunctionType or type(new) is staticmethod:
        return functools.partial(_call_class, cls)
    return functools.partial(_call_compiled, cls, None)


def _without_containers(args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    """To look into those would make a call that merely keeps a long list cost its length."""
    return [arg for arg in (*args, *kwargs.values()) if type(arg) not in CONTAINERS]


def _call_class(cls: Any, /, *args: object, **kwargs: object) -> object:
    """One whose constructor is not a user's own code."""
    meet(_without_containers(args, kwargs))
    bases = [base for base in cls.__mro__ if libraries.is_followed_library(base)]
    if bases and is_involved(args, kwargs):
        for made in _made_by(cls):
            meet_class(made, library=True)
    if bases or is_users(cls) or package_of(cls) in sys.stdlib_module_names:
        return cls(*args, **kwargs)
    return _call_exposed(cls, *args, **kwargs)


def _made_by(cls: Any) -> list[type]:
    """A class's own `__new__` may return an instance of a subclass, whose `__init__` then runs."""
    if type(class_member(cls, "__new__")) is not staticmethod:
        return [cls]
    return [cls, *[made for child in type.__subclasses__(cls) for made in _made_by(child)]]


def _library_function(f: FunctionType) -> Function:
    module = libraries.module_of(f)
    package = module.partition(".")[0]
    if package in libraries.LOOK_AT_THEIR_CALLER:
        return f
    if package in libraries.STANDARD:
        return _followed(f)
    if libraries.is_solver(f):
        return functools.partial(_call_solver, f)
    if package in ("json", "pprint", "ast"):
        return functools.partial(_call_on_text, f)
    if package == "pandas":
        return functools.partial(_call_pandas, f)
    if package in _FRAMEWORKS or package == PACKAGE:
        return functools.partial(_call_exposed, f) if twins else f
    return functools.partial(_call_library, f)


def _call_library(f: FunctionType, /, *args: object, **kwargs: object) -> object:
    if libraries.is_followed_library(f):
        if kwargs.get("like") is not None:  # NumPy sends it to the box
            meet(args)
        elif is_involved(f, args, kwargs):
            try:
                return _followed(f)(*args, **kwargs)
            except ValueError as error:  # it tried a callback, and blames that for our refusal
                cause = error.__cause__
                if isinstance(error, GradRulesError) or not isinstance(cause, GradRulesError):
                    raise
                raise cause from None
        return f(*args, **kwargs)
    meet((f, *_without_containers(args, kwargs)), whole=True)
    if package_of(f) in ("concurrent", "multiprocessing", "asyncio"):
        args = tuple(Overdubbed(arg) if _cannot_be_diverted(arg) else arg for arg in args)
    return _call_exposed(f, *args, **kwargs)


def _cannot_be_diverted(f: object) -> TypeGuard[Function]:
    is_ruled = (
        callable(f) and not isinstance(f, type) and (has_rules(f) or _builtin_rule(f) is not None)
    )
    return is_ruled or type(f) in (np.ufunc, DISPATCHER)


def _call_on_text(f: Function, /, *args: object, **kwargs: object) -> object:
    meet((args, kwargs), whole=True)
    check_parsed(args[0] if args else None)
    return f(*map(shown, args), **kwargs)


def _call_pandas(f: Function, /, *args: object, **kwargs: object) -> object:
    meet([value for value in (*args, *kwargs.values()) if callable(value)])
    return frames.call_function(f, *args, **kwargs)


def _call_exposed(f: Function, /, *args: object, **kwargs: object) -> object:
    return f(*map(twins_inside, exposed(args)), **twins_inside(exposed(kwargs)))


def _call_solver(f: Function, /, *args: object, **kwargs: object) -> object:
    meet((args, kwargs), whole=True)
    return call_solver(f, *twins_inside(args), **twins_inside(kwargs))


def _call_compiled(f: Function, owner: object, /, *args: object, **kwargs: object) -> object:
    if not INERT.issuperset(map(type, args)) or kwargs:
        meet((args, kwargs), whole=True)
    if args and package_of(f) == "decimal":
        check_parsed(args[0])
    return call_compiled(f, owner, tuple(map(for_rule, args)), twins_inside(kwargs))
