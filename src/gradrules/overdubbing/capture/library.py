"""Calls that interpreted code makes for real: of NumPy and its kind, and of primitives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

from gradrules.arrays.views import was_written
from gradrules.callstack import package_of, user_line
from gradrules.core.containers import flatten, flatten_data, map_leaves
from gradrules.core.forms import is_sparse
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import first_box
from gradrules.core.operation import find_operation
from gradrules.core.reachable import Reachable
from gradrules.core.refusals import forget_since, next_serial
from gradrules.core.values import Function
from gradrules.custom.foreign import close
from gradrules.custom.watch import Watch
from gradrules.dispatch.unwrapping import underlying
from gradrules.errors import name_of
from gradrules.overdubbing.capture import containers, rows
from gradrules.overdubbing.capture.frames import Definition
from gradrules.overdubbing.capture.memory import (
    ArrayRef,
    as_view,
    doubt_dtype,
    entered,
    is_array,
    loaded,
    new_array,
    store,
)
from gradrules.overdubbing.capture.rows import Rows
from gradrules.overdubbing.capture.state import Capture
from gradrules.overdubbing.capture.walks import Walk, items_of
from gradrules.overdubbing.numpy_calls import DISPATCHER, WRITERS
from gradrules.overdubbing.ruled_calls import mutates
from gradrules.overdubbing.syntax import runtime
from gradrules.program.outside import contents
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable, varies
from gradrules.tracked import box

_MAKING = """
    array asarray asanyarray ascontiguousarray zeros ones full eye identity arange tri dtype
    finfo iinfo isscalar float64 float32 complex128 int64 int32 intp bool_ indices
"""
_PURE = {id(getattr(np, name)) for name in _MAKING.split()}
_IMPURE = {np.save, np.savez, np.savez_compressed, np.savetxt}
_WRITING_METHODS = {"fill", "sort", "put", "partition"}
_BY_ROWS = [
    getattr(np, name) for name in "array asarray stack sum mean max min std var prod".split()
]
_UNCHANGING = (str, bytes, type, np.dtype, slice, range, type(...), np.finfo, np.iinfo)


def is_pure(f: Any) -> bool:
    """Whether a function of a library does nothing but compute, from its arguments alone."""
    if type(f) is np.ufunc or type(getattr(f, "__self__", None)) is np.ufunc or id(f) in _PURE:
        return True
    if type(f) is DISPATCHER:
        return f not in _IMPURE
    if type(f) is BuiltinFunctionType and package_of(f) in ("math", "cmath"):
        return True
    function = f.__func__ if type(f) is MethodType else f
    if package_of(function) not in ("numpy", "scipy") or "random" in function.__module__:
        return False
    op = find_operation(function)
    is_ruled = op is not None and op.composite is not None and not op.traits.refused
    return is_ruled and "rvs" not in name_of(function)


class Call:
    """The arguments of one call, as real values and stand-ins."""

    def __init__(self, capture: Capture, writes: bool = False, takes_objects: bool = False) -> None:
        self.capture, self._writes, self._takes_objects = capture, writes, takes_objects
        self._arrays: list[tuple[ArrayRef, Any]] = []
        self._given: dict[int, Any] = {}

    def given(self, value: Any) -> Any:
        capture = self.capture
        kind: Any = type(value := entered(capture, value))
        if kind is ArrayRef:
            if id(value) not in self._given:
                array = loaded(capture, value, traced=self._writes)
                self._given[id(value)] = array.copy("K") if self._writes else array
                self._arrays.append((value, self._given[id(value)]))
            return self._given[id(value)]
        if kind is slice:
            return slice(*map(self.given, (value.start, value.stop, value.step)))
        if kind is Walk or (kind is list and type(containers.contents_of(capture, value)) is Rows):
            return list(map(self.given, items_of(capture, value)))
        if isinstance(value, Box) or contents.is_atom(value) or isinstance(value, _UNCHANGING):
            return value
        if is_sparse(value) and first_box(flatten_data(value)[0]) is None:
            capture.unseen.append(flatten_data(value)[0])
            return value
        is_made = kind in (list, dict) or issubclass(kind, tuple) or capture.birth(id(value))
        if is_made and (parts := containers.parts_of(capture, value)) is not None:
            new = {key: self.given(part) for key, part in parts.items()}
            if issubclass(kind, tuple):
                return tuple.__new__(kind, new.values())
            is_kept = not capture.birth(id(value)) and all(new[k] is parts[k] for k in parts)
            if is_kept and self._takes_objects:  # it may be a log, which the callee appends to
                capture.unseen.append(value)
                return value
            return containers.filled(kind.__new__(kind), new)
        if not self._takes_objects or kind is Definition or capture.birth(id(value)):
            raise Uncapturable(f"it hands a {kind.__name__} to code that is not followed")
        capture.unseen.append(value)
        return value

    def run(self, f: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = f(*map(self.given, args), **{k: self.given(v) for k, v in kwargs.items()})
        for ref, array in self._arrays:
            if was_written(array):
                store(self.capture, ref, array)
        return self.taken(result)

    def taken(self, result: Any) -> Any:
        """A result, as interpreted code has it."""
        capture, kind = self.capture, type(result)
        if is_array(result):
            for ref, array in self._arrays:
                if result is array:
                    return ref
                if np.may_share_memory(concrete(result), concrete(array)):
                    if self._writes:
                        raise Uncapturable("a call that writes gives a view")
                    return as_view(capture, ref, concrete(array), result)
            return new_array(capture, result if varies(result) else np.array(result, subok=False))
        if isinstance(result, Box) or contents.is_atom(result) or isinstance(result, _UNCHANGING):
            return result
        if issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_make")):
            return tuple.__new__(kind, map(self.taken, result))
        if kind is list or kind is dict:
            parts = enumerate(result) if kind is list else result.items()
            return containers.built(capture, kind, {key: self.taken(part) for key, part in parts})
        if callable(result) and package_of(result) == package_of(Call):  # a pullback
            return capture.made(result)
        raise Uncapturable(f"a call in it gives a {kind.__name__}")


def call_library(capture: Capture, f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args = [capture.present(arg) for arg in args]
    if any(f is each for each in _BY_ROWS) and args and type(args[0]) is list:
        if type(found := containers.contents_of(capture, args[0])) is Rows:
            if f is not np.stack or not (args[1:] or kwargs):
                args[0] = array = new_array(capture, rows.stacked(capture, found))
                f = np.array if f is np.stack else f
                has_dtype = "dtype" in kwargs or (f in (np.array, np.asarray) and args[1:])
                if array.dtype.kind == "f" and not has_dtype:
                    if rows.may_be_integers(found.table.form):
                        doubt_dtype(capture, array, np.int64)
    writes = "out" in kwargs or (type(f) is np.ufunc and len(args) > f.nin)
    writes |= (type(f) is DISPATCHER and f in WRITERS) or f.__name__ in ("put", "at")
    if type(f) is MethodType:
        capture.unseen.append(f.__self__)
    return Call(capture, writes).run(runtime.resolve(f), args, kwargs)


def call_method(
    capture: Capture, owner: object, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Of an array or a number."""
    if name in ("resize", "setflags", "tofile", "dump", "setfield", "byteswap") or name[0] == "_":
        raise Uncapturable(f"it calls the method {name}")

    def method(value: object, /, *args: object, **kwargs: object) -> object:
        return runtime.resolve(getattr(value, name))(*args, **kwargs)

    writes = "out" in kwargs or name in _WRITING_METHODS
    return Call(capture, writes).run(method, [owner, *args], kwargs)


def call_primitive(capture: Capture, f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Users' code, which is only ever called on values that the prepared call really has."""
    call = Call(capture, mutates(f), takes_objects=True)
    rules = getattr(getattr(f, "_self_rules", None), "rules", ())
    code = [underlying(f), *[rule.function for rule in rules]]
    capture.unseen += code
    if getattr(f, "_self_instance", None) is not None:
        capture.unseen.append(f._self_instance)
    return call.run(functools.partial(_on_real_values, capture, f, code), args, kwargs)


def _on_real_values(capture: Capture, f: Any, code: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Record a primitive's call, and undo its side effects: the region's own run will have them."""
    if not capture.is_real:
        args, kwargs = _with_real_values(capture, f, (args, kwargs))
    roots = [
        *code,
        *[x for x in flatten((args, kwargs))[0] if not (is_array(x) or isinstance(x, Box))],
    ]
    reached = Reachable(*roots)
    is_random = any(contents.is_generator(value) for *_, value in reached.references)
    if is_random or any("random" in each.__code__.co_names for each in reached.functions):
        raise Uncapturable(f"{name_of(f)} may draw random numbers")
    watch = Watch(lambda: roots, ())
    logs = [(each, len(each)) for each in reached.containers if type(each) is list]
    serial, steps = next_serial(), len(capture.tracer.steps)
    try:
        result = runtime.resolve(f)(*args, **kwargs)
        if watch.reaches_state and not mutates(f):
            again = runtime.resolve(f)(*args, **kwargs)
            first, second = (map(concrete, flatten_data(x)[0]) for x in (result, again))
            del capture.tracer.steps[steps:]
            watch.rewind()
            if not all(map(close, first, second)):
                raise Uncapturable(f"{name_of(f)} gives another result each time")
            result = runtime.resolve(f)(*args, **kwargs)
    finally:
        forget_since(serial)
        watch.rewind()
        for log, length in logs:
            del log[length:]
    return result


def _with_real_values(capture: Capture, f: Any, arguments: Any) -> Any:
    """The examples are made up here, so take those of a call that the unrolled code has made."""
    ledger, key = capture.outside.ledger, (user_line(), id(underlying(f)))
    leaves, structure = flatten(arguments)
    known = ledger.examples.get(key)
    if known is None or [np.shape(x) for x in known] != [np.shape(concrete(x)) for x in leaves]:
        ledger.wishes.setdefault(key, capture.origin.key)
        raise Uncapturable(f"{name_of(f)} has not been called yet")

    def real(leaf: Any, example: Any) -> object:
        if not isinstance(leaf, Box):
            return leaf
        example = np.array(example, np.asarray(leaf._value).dtype)
        if is_array(leaf) and mutates(f):  # a private copy, in which the caller looks for writes
            leaf._value[...] = example
            return leaf
        example = example if is_array(leaf) else type(leaf._value)(example[()])
        return box(example, leaf._trace, leaf._node)

    return structure.build(map(real, leaves, known))


def constant(capture: Capture, value: Any) -> Any:
    """A value that must be the same in every turn, such as a key or a format."""
    value = Call(capture).given(value)
    if isinstance(value, slice):
        map_leaves(functools.partial(constant, capture), (value.start, value.stop, value.step))
    if first_box(value) is not None:
        raise NeedsConstant("it needs the value of a number that varies")
    return value
