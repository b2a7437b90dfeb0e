"""Calls of Python's own compiled functions, which work on objects through their special methods."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
import types
from collections import deque
from typing import Any

import numpy as np

from gradrules.arrays.labelled import Labelled
from gradrules.callstack import outside_frame, package_of
from gradrules.core.levels import Box, concrete
from gradrules.core.linear_maps import holds_pythons
from gradrules.core.values import Function
from gradrules.errors import EscapeError
from gradrules.overdubbing import subclasses
from gradrules.overdubbing.compiled import new_number
from gradrules.overdubbing.contents import is_involved
from gradrules.overdubbing.following import INERT, meet, meet_class
from gradrules.overdubbing.leftovers import storing_in, storing_on
from gradrules.overdubbing.promotion import twin_or_self, twins_inside
from gradrules.overdubbing.syntax import ARITHMETIC, COMPARISONS, UNARY, in_runtime, runtime
from gradrules.overdubbing.text import check_key, note_digest, shown, texts
from gradrules.program.doubts import asked_if_instance, needs_type
from gradrules.tracked import TrackedArray, TrackedScalar


def _ids(*functions: object) -> set[int]:
    return set(map(id, functions))


# They must see the caller's frame, or run nothing of an object's.
_UNTOUCHED = _ids(super, locals, globals, vars, eval, exec, breakpoint, id, callable, sys._getframe)
# They use an object as a whole, and never compute with what is in it.
_SHALLOW = _ids(len, issubclass, delattr, range, slice, functools.partial, property)
# They take the items of their one iterable as operands.
_COMBINE = _ids(min, max, math.prod, any, all, sorted, set, frozenset)
_COMBINE |= _ids(itertools.accumulate, itertools.groupby)
# They pass on the items of their iterables, and use none.
_PASS_ON = _ids(enumerate, zip, iter, map, filter, list, tuple, dict, deque, functools.reduce)
_PASS_ON |= _ids(*vars(itertools).values()) - _COMBINE
_CALLBACK_POSITIONS = {
    **dict.fromkeys(map(id, (map, filter, functools.reduce, itertools.starmap)), 0),
    **dict.fromkeys(map(id, (itertools.takewhile, itertools.dropwhile, itertools.filterfalse)), 0),
    **dict.fromkeys(map(id, (itertools.accumulate, itertools.groupby)), 1),
}
# The helpers that stand for the functions of `operator` in rewritten code.
_HELPERS = {
    id(getattr(operator, f"__{name}__")): node
    for node, name in (ARITHMETIC | COMPARISONS | UNARY).items()
}
_HELPERS |= {id(getattr(operator, f"i{name}")): f"In{node}" for node, name in ARITHMETIC.items()}
_HELPERS |= {id(abs): "Abs", id(operator.getitem): "item", id(operator.setitem): "set_item"}
_FORMAT = _ids(str, repr, ascii, format, print)
_NEW_NUMBER = _ids(float.__new__, complex.__new__)
_CONTAINERS = (list, dict, set, deque, tuple, frozenset)
_MISSING = object()


def adapted(f: Any) -> Function | None:
    """What to call for one of these functions. None for any other."""
    key = id(f)
    if key in _UNTOUCHED:
        return f  # type: ignore[no-any-return]
    if key in _OWN:
        return _OWN[key]
    if key in _HELPERS:
        return getattr(runtime, _HELPERS[key])  # type: ignore[no-any-return]
    if key in _SHALLOW:
        return functools.partial(_call_shallow, f)
    kind = type(f)
    if key in _FORMAT or (
        kind is types.BuiltinFunctionType
        and type(f.__self__) is str
        and f.__name__.startswith("format")
    ):
        return functools.partial(_call_for_text, f)
    if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
        if f.__name__ in ("__repr__", "__str__") and issubclass(type(f.__self__), _CONTAINERS):
            return functools.partial(
                _call_for_text, getattr(f.__objclass__, f.__name__), f.__self__
            )
        if issubclass(type(f.__self__), _CONTAINERS) and _is_of_container(f):
            return functools.partial(_call_container_method, f)
        if f.__name__ in ("__setattr__", "__getattribute__", "__new__", "__init_subclass__"):
            return functools.partial(_call_on_object, f)
        if f.__self__ is itertools.chain:
            return lambda parts: f(map(runtime.iterable, runtime.iterable(parts)))
        if type(f.__self__) in (str, bytes):
            return functools.partial(_call, f)
    elif kind is types.WrapperDescriptorType and f.__objclass__ in (object, type):
        return functools.partial(_call_on_object, f)
    if kind is types.BuiltinFunctionType and package_of(f) in ("_bisect", "_heapq"):
        return functools.partial(_call_on_sorted, f)
    is_python = package_of(f) in ("builtins", "itertools", "_functools", "_operator", "operator")
    is_number = f is float or f is complex
    if kind is type and (f.__module__ in ("builtins", "itertools", "operator") or f is deque):
        return None if is_number or "__dict__" in vars(f) else functools.partial(_call, f)
    if kind is types.BuiltinFunctionType and (is_python or f is math.prod):
        return functools.partial(_call, f)
    return None


def looks_at_no_items(f: Any) -> bool:
    """Whether a function only passes containers on, or reads them through the runtime."""
    key = id(f)
    if type(f) is types.BuiltinFunctionType and issubclass(type(f.__self__), _CONTAINERS):
        return f.__name__ in ("append", "insert", "extend")
    return f is not dict and f is not reversed and any(key in each for each in _THROUGH_RUNTIME)


def reads_attributes(f: object) -> bool:
    return isinstance(f, (operator.attrgetter, operator.methodcaller))


def _is_of_container(method: Any) -> bool:
    return (
        any(hasattr(base, method.__name__) for base in _CONTAINERS)
        and not hasattr(object, method.__name__)
    ) or method.__name__ == "__init__"


def _call_shallow(f: Function, /, *args: object, **kwargs: object) -> object:
    for arg in args:
        if type(arg) not in INERT:
            meet_class(type(arg))
    if f is functools.partial or f is property:
        meet([arg for arg in args if callable(arg)])
    return f(*args, **kwargs)


def _call_for_text(f: Function, /, *args: object, **kwargs: object) -> object:
    return f(*map(shown, args), **{key: shown(value) for key, value in kwargs.items()})


def _callback(value: Any) -> object:
    """For C to call."""
    if not callable(value):
        return value
    return lambda *args, **kwargs: runtime.resolve(value)(*args, **kwargs)


def _call(f: Any, /, *args: Any, **kwargs: Any) -> object:
    if texts and (f is hash or f is bytes or f.__name__ == "encode"):
        note_digest(f.__self__ if f.__name__ == "encode" else args[0] if args else None)
    if (f is min or f is max) and args and not kwargs and runtime.readers:
        args = args if args[1:] else (list(runtime.iterable(args[0])),)
        if _SCALARS.issuperset(map(type, items := args if args[1:] else args[0])):
            return runtime.extreme(f, items)
    if not kwargs and _SCALARS.issuperset(map(type, args)):
        return f(*args)
    given = list(args)
    position = 0 if f is iter and args[1:] else _CALLBACK_POSITIONS.get(id(f), len(args))
    if position < len(args):
        given[position] = _callback(args[position])
    if f is not dict:
        kwargs |= {name: _callback(kwargs[name]) for name in kwargs.keys() & {"key", "func"}}
        if key := kwargs.get("key"):
            kwargs["key"] = lambda item: _as_operand(key(item))
    if id(f) in _PASS_ON:
        count = {id(functools.reduce): 2, id(itertools.repeat): 0}.get(id(f), len(given))
        given[:count] = map(runtime.iterable, given[:count])
    elif id(f) in _COMBINE and args and not (f in (min, max) and args[1:]):
        items = runtime.iterable(args[0])
        given[0] = items if kwargs.get("key") else map(_as_operand, items)
    else:
        given = list(map(_as_operand, given))
    return f(*given, **kwargs)


def _as_operand(value: object) -> object:
    if type(value) in _SCALARS:
        return value
    meet((value,))
    return twins_inside(value)


def _sum(items: Any, /, start: Any = 0) -> object:
    """Each array is added as it comes, since a generator may refill it."""
    for is_scalar, run in itertools.groupby(runtime.iterable(items), lambda x: type(x) in _SCALARS):
        if is_scalar and type(start) in _SCALARS:
            start = sum(run, start)  # Python's own is compensated
        else:
            start = functools.reduce(runtime.Add, run, start)
    return start


def _call_container_method(f: Any, /, *args: Any, **kwargs: Any) -> object:
    """They keep what they are given as it is. Only those that search look at what is there."""
    name, container = f.__name__, f.__self__
    if name in _STORING:
        storing_in(container)
    if name in ("extend", "extendleft") and args:
        args = (runtime.iterable(args[0]),)
    elif name == "get" and texts and args and isinstance(container, dict):
        check_key(container, args[0])
    elif name == "sort":
        key = _callback(kwargs.get("key") or twins_inside)
        meet(container)
        return f(**kwargs | {"key": key})
    elif name in ("index", "count", "remove") and issubclass(type(container), (list, deque, tuple)):
        meet(container)
    for arg in args:
        if type(arg) not in INERT:
            meet_class(type(arg))
    return f(*args, **kwargs)


def _call_on_sorted(f: Function, /, items: Any, *args: Any, **kwargs: Any) -> object:
    """A search of `bisect` or a step of `heapq`, whose cost must not grow with the list."""
    storing_in(items)
    sample = items[:1] if type(items) is list else type(items)
    meet((args, items if f.__name__ == "heapify" else sample))
    if "key" in kwargs:
        kwargs["key"] = _callback(kwargs["key"])
    is_search = f.__name__.startswith("bisect")
    return f(twin_or_self(items), *(map(twin_or_self, args) if is_search else args), **kwargs)


def _call_on_object(f: Any, /, *args: Any, **kwargs: Any) -> object:
    """What `object` and `type` do, as `super().__setattr__` reaches it."""
    if f.__name__ == "__setattr__":
        storing_on(f.__self__ if hasattr(f, "__self__") else args[0])
    elif f.__name__ in ("__new__", "__call__") and args and issubclass(type(args[0]), type):
        meet_class(args[0])
    if id(f) in _NEW_NUMBER and args and args[0] not in (float, complex):
        return new_number(args[0], functools.partial(f, args[0]), *args[1:], **kwargs)
    if f is np.ndarray.__new__ and len(args) > 1 and is_involved(args[1:], kwargs):
        return _from_buffer(*args, **kwargs)
    return f(*args, **kwargs)


def _from_buffer(
    cls: type,
    shape: Any,
    dtype: Any = float,
    buffer: Any = None,
    offset: int = 0,
    strides: object = None,
    order: Any = None,
) -> object:
    """`ndarray.__new__`, as a subclass's constructor calls it."""
    data = subclasses.bare(buffer)
    if type(data) is not TrackedArray or data.dtype != dtype or offset or strides is not None:
        raise EscapeError(
            "an array cannot be made from the bytes of tracked values. Use np.asarray(x).view(cls)."
        )
    return subclasses.viewed(np.reshape(data.ravel("A"), shape, order=order or "C"), cls)


def _dir(*value: object) -> list[str]:
    return dir(*map(runtime.used, value)) if value else sorted(outside_frame().f_locals)


def _is_pythons(value: object) -> bool:
    """Whether it is a box that stands for one of Python's numbers, and not one of NumPy's."""
    return type(value) is TrackedScalar and (value._is_python or holds_pythons(value))


@in_runtime
def probed(value: object, name: str) -> object:
    """A value whose attribute is read in a `try`. One of Python's numbers has no shape there."""
    if _is_pythons(value) and not hasattr(value.__class__, name):
        raise AttributeError(f"'{value.__class__.__name__}' object has no attribute '{name}'")
    return value


def check_scalar_index(scalar: Any, key: object) -> None:
    """Raise NumPy's error, or Python's for a float: code may catch it to tell a number."""
    try:
        concrete(scalar)[key]
    except IndexError:
        if not _is_pythons(scalar):
            raise
        raise TypeError(f"'{scalar.__class__.__name__}' object is not subscriptable") from None


def _getattr(value: object, name: str, /, *default: object) -> object:
    if _is_pythons(value) and not hasattr(value.__class__, name):
        return getattr(np.asarray(concrete(value)).item(), name, *default)  # a float has no shape
    return getattr(runtime.owner(value), name, *default)


def _hasattr(value: object, name: str, /) -> bool:
    return _getattr(value, name, _MISSING) is not _MISSING


def _setattr(value: object, name: str, new: object, /) -> None:
    setattr(runtime.changed_owner(value), name, new)


def _next(iterator: Any, /, *default: object) -> object:
    if type(iterator) is np.flatiter and (twin := twin_or_self(iterator.base)) is not iterator.base:
        index = iterator.index
        return (
            twin.flat[index]
            if next(iterator, _MISSING) is not _MISSING
            else next(iterator, *default)
        )
    meet_class(type(iterator), library=True)
    return next(iterator, *default)


def _type(*args: Any, **kwargs: Any) -> object:
    if len(args) == 1:
        if type(args[0]) is TrackedScalar:
            needs_type(args[0])
        return args[0].__class__ if issubclass(type(args[0]), (Box, Labelled)) else type(args[0])
    meet(args)
    # The class would say that it is from this module, where `type` is called.
    module = {"__module__": outside_frame().f_globals.get("__name__")}
    return type(args[0], args[1], module | args[2], **kwargs)


def _isinstance(value: object, kinds: Any, /) -> bool:
    answer = bool(_call_shallow(isinstance, value, kinds))
    return asked_if_instance(value, kinds, answer) if type(value) is TrackedScalar else answer


def _reversed(value: Any, /) -> object:
    if type(value) is np.ndarray and value.shape:  # it may get its twin meanwhile
        return (twin_or_self(value)[i] for i in reversed(range(len(value))))
    return reversed(runtime.used(value))


_SCALARS = {float, int, bool, str, np.float64, TrackedScalar}
_STORING = {
    *("append", "appendleft", "extend", "extendleft", "insert", "update", "setdefault"),
    *("__setitem__", "__iadd__", "__ior__", "__init__"),
}
_OWN: dict[int, Function] = {
    id(getattr): _getattr,
    id(setattr): _setattr,
    id(next): _next,
    id(type): _type,
    id(isinstance): _isinstance,
    id(sum): _sum,
    id(bool): lambda value=False, /: bool(runtime.used(value)),
    id(hasattr): _hasattr,
    id(dir): _dir,
    id(reversed): _reversed,
}
_THROUGH_RUNTIME = (_UNTOUCHED, _SHALLOW, _PASS_ON, _COMBINE, _HELPERS, _OWN)
