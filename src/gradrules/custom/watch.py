"""Showing a pullback its arrays as they were when its rule returned.

Foreign code reuses its buffers, so a later call can overwrite an array, or rebind a name,
that an earlier pullback still refers to. What a pullback names is remembered, and put back while
it runs.
"""

import dis
import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradrules.core.levels import Box
from gradrules.core.snapshots import identical, snapshot

_MAX_DEPTH = 4
_MAX_ITEMS = 64
_IGNORED = {float, int, str, bool, np.float64, type(None), np.ufunc, types.BuiltinFunctionType}
_LIBRARIES = ("numpy", "scipy", "math", "gradrules", "jax", "torch", "autograd", "builtins")
_DATA = (float, int, complex, np.number, np.ndarray, tuple)
_STORES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
_MISSING = object()
Names = tuple[frozenset[str], frozenset[str]]  # that code reads, and that it assigns


class Watch:
    __slots__ = ("_arrays", "_attributes", "_every_cell", "_seen")

    def __init__(self, pullback: Any, arguments: Sequence[Any], every_cell: bool = False) -> None:
        """`every_cell` is for a function that runs again, and so must start from the same state."""
        self._every_cell = every_cell
        self._arrays: list[tuple[Any, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        if _is_self_contained(pullback, arguments):
            self._remember_variables(pullback)
            return
        self._seen = {id(leaf) for leaf in arguments if type(leaf) is np.ndarray}  # snapshots
        self._visit(pullback, (frozenset(["__call__"]), frozenset()), 0)
        for leaf in arguments:  # such as a sparse matrix, whose arrays no pullback names
            if type(leaf) not in _IGNORED and type(getattr(leaf, "__dict__", None)) is dict:
                self._visit_all([v for v in vars(leaf).values() if type(v) is np.ndarray], None, 0)
        self._seen.clear()

    def _visit_all(self, values: Iterable[Any], names: Any, depth: int) -> None:
        for value in values:
            if type(value) not in _IGNORED and value is not np:
                self._visit(value, names, depth + 1)

    def _visit(self, value: Any, names: Names, depth: int) -> None:
        if id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen.add(id(value))
        kind = type(value)
        if kind is np.ndarray:
            if value.flags.writeable and not value.dtype.hasobject:
                self._arrays.append((value, snapshot(value)))
            elif type(value.base) is np.ndarray:
                self._visit(value.base, names, depth)
        elif kind is types.FunctionType:
            if depth == 0 or not _is_library(value.__module__):
                self._visit_function(value, depth)
        elif kind is types.MethodType:
            self._visit(value.__self__, _names_in(getattr(value, "__code__", None)), depth)
        elif kind is functools.partial:
            names = _names_in(getattr(value.func, "__code__", None))
            self._visit_all([value.func, *value.args, *value.keywords.values()], names, depth)
        elif issubclass(kind, (tuple, list, dict)):
            if len(value) <= _MAX_ITEMS:
                self._visit_all(value.values() if issubclass(kind, dict) else value, names, depth)
        elif not issubclass(kind, Box):
            if kind is not types.ModuleType or not _is_library(value.__name__):
                self._visit_object(value, names, depth)

    def _remember_variables(self, function: Any) -> None:
        """A loop's variable, or a global, may be bound to something else by the time it is read."""
        read, assigned = _names_in(function.__code__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            value = _stored_attribute(cell, "cell_contents")
            if value is not _MISSING and (self._every_cell or _is_data(value, name, assigned)):
                self._attributes.append((cell, "cell_contents", value))
        for name in read:
            value = function.__globals__.get(name)
            if value is not None and _is_data(value, name, assigned):
                self._attributes.append((function.__globals__, name, value))

    def _visit_function(self, function: Any, depth: int) -> None:
        self._remember_variables(function)
        names = _names_in(function.__code__)
        parts = list(function.__defaults__ or ())
        cells = [_stored_attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        parts += [value for value in cells if value is not _MISSING]
        parts += [function.__globals__.get(name) for name in names[0]]
        self._visit_all(parts, names, depth)

    def _visit_object(self, owner: Any, names: Names, depth: int) -> None:
        cls: Any = type(owner)
        read, assigned = names = _with_methods(cls, names)
        for name in read:
            value = _stored_attribute(owner, name)
            if _is_data(value, name, assigned) and not isinstance(owner, type):
                self._attributes.append((owner, name, value))
            if value is not _MISSING:
                self._visit_all([value], names, depth)

    def rewind(self) -> list[tuple[Any, Any, Any]]:
        """Put the old state back. Returns the present one, for `restore`."""
        present: list[tuple[Any, Any, Any]] = []
        for array, old in self._arrays:
            if array.shape == old.shape and array.flags.writeable and not identical(array, old):
                present.append((array, None, array.copy()))
                array[...] = old
        for owner, name, old in self._attributes:
            if (now := _stored_attribute(owner, name)) is not old and now is not _MISSING:
                present.append((owner, name, now))
                _store(owner, name, old)
        return present

    @staticmethod
    def restore(present: list[tuple[Any, Any, Any]]) -> None:
        for owner, name, value in reversed(present):
            if name is None:
                owner[...] = value
            else:
                _store(owner, name, value)


def _is_self_contained(pullback: Any, arguments: Sequence[Any]) -> bool:
    """A quick test that a pullback names only numbers, NumPy and its read-only arguments."""
    if type(pullback) is not types.FunctionType or pullback.__defaults__:
        return False
    safe = {id(np)}
    for leaf in arguments:
        if type(leaf) is not np.ndarray and type(leaf) not in _IGNORED:
            return False
        safe.add(id(leaf))
    try:
        named = [cell.cell_contents for cell in pullback.__closure__ or ()]
    except ValueError:
        return False
    named += map(pullback.__globals__.get, _names_in(pullback.__code__)[0])
    for value in named:
        if type(value) not in _IGNORED and id(value) not in safe:
            return False
    return True


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_data(value: Any, name: str, assigned: frozenset[str]) -> bool:
    """Flags, and what the pullback itself assigns, such as a counter, stay as they are now."""
    return isinstance(value, _DATA) and type(value) is not bool and name not in assigned


def _store(owner: Any, name: str, value: Any) -> None:
    if type(owner) is dict:
        owner[name] = value
    else:
        object.__setattr__(owner, name, value)


def _stored_attribute(owner: Any, name: str) -> Any:
    """An attribute, a global or a cell's contents, read without running any of the user's code."""
    if type(owner) is dict:
        return owner.get(name, _MISSING)
    if type(owner) is types.CellType:
        try:
            return owner.cell_contents
        except ValueError:  # a variable that is not assigned
            return _MISSING
    if type(getattr(type(owner), name, None)) is types.MemberDescriptorType:
        return getattr(owner, name, _MISSING)
    try:
        return object.__getattribute__(owner, "__dict__").get(name, _MISSING)
    except AttributeError:
        return _MISSING


@functools.lru_cache(maxsize=1024)
def _with_methods(cls: type, names: Names) -> Names:
    """Adds the names that are used by the methods and properties among them."""
    read, assigned = names
    for name in read:
        member = getattr(cls, name, None)
        member = member.fget if isinstance(member, property) else member
        if type(member) is types.FunctionType and not _is_library(member.__module__):
            more = _names_in(member.__code__)
            read, assigned = read | more[0], assigned | more[1]
    return names if read == names[0] else _with_methods(cls, (read, assigned))


@functools.lru_cache(maxsize=1024)
def _names_in(code: Any) -> Names:
    """The globals and attributes that a function and its thunks mention."""
    if code is None:
        return frozenset(), frozenset()
    inner = [_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    assigned = frozenset(i.argval for i in dis.get_instructions(code) if i.opname in _STORES)
    read = frozenset(code.co_names).union(*[names[0] for names in inner])
    return read, assigned.union(*[names[1] for names in inner])
