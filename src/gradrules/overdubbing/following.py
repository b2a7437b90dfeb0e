"""Having a function run from its rewritten code, whoever calls it.

A visible call goes to a copy. But Python itself calls special methods and descriptors, and C calls
back. So when rewritten code first uses an object, the methods of its class are *diverted*: the
functions themselves get the rewritten code, until no trace is live. So does a function that is
handed to code which is not rewritten. On plain values, both codes do the same.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from gradrules.callstack import package_of
from gradrules.core.levels import live_traces
from gradrules.core.locks import new_lock
from gradrules.core.mentions import mentions
from gradrules.core.operation import find_operation
from gradrules.core.ownership import has_users_code, is_users
from gradrules.core.reachable import load
from gradrules.core.values import Function
from gradrules.dispatch.installed import undeclared
from gradrules.dispatch.lookup import RuleSet
from gradrules.overdubbing.libraries import is_followed_library
from gradrules.overdubbing.source import rewritten
from gradrules.overdubbing.syntax import runtime
from gradrules.program.outside.reads import written_code
from gradrules.program.outside.tracing import note_run
from gradrules.tracked import TrackedArray, TrackedScalar

# Their instances lead to no Python code.
INERT = {
    *(float, int, bool, complex, str, bytes, type(None), slice, range, type(...), ModuleType),
    *(np.float64, np.float32, np.complex128, np.int64, np.bool_, np.ufunc),
    *(np.ndarray, TrackedArray, TrackedScalar),
}
CONTAINERS: tuple[type, ...] = (list, tuple, dict, set, frozenset, deque, MappingProxyType)
CONTAINERS += (type({}.values()),)
# Where the wrappers of Python and NumPy keep what they will call.
_WRAPPED = (
    *("__func__", "__self__", "__wrapped__", "func", "fget", "fset", "fdel", "args", "keywords"),
    *("pyfunc", "dispatcher", "registry", "default_factory"),
)
_WRAPPER_PACKAGES = {"builtins", "functools", "collections", "types", "numpy"}

_lock = new_lock()
met: dict[int, object] = {}  # the classes and functions that are diverted, or need not be
# By the arguments of `meet_class`: the classes that it has begun, and those that it has finished.
_begun: dict[tuple[int, bool, bool], type] = {}
_diverted: dict[tuple[int, bool, bool], type] = {}
_undoing: list[Callable[[], object]] = []


def has_rules(f: object) -> bool:
    """Whether calls of it go to rules that a user declared, or that its package ships."""
    op = find_operation(f)
    if op is not None and isinstance(op.rules, RuleSet) and not op.is_numpy:
        return bool(op.rules.rules) or not (op.needs_wrapper or package_of(f) == "builtins")
    return is_users(f) and undeclared(f) is not None


def followed(f: FunctionType) -> FunctionType | str:
    """A function that does the same from rewritten code, or the reason why there is none."""
    note_run(f)
    code = rewritten(f.__code__, f.__globals__, idle=not live_traces)
    if code is f.__code__:
        return f
    if isinstance(code, str):
        return code
    new = FunctionType(code, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
    new.__kwdefaults__, new.__qualname__ = f.__kwdefaults__, f.__qualname__
    return new


def meet_class(cls: type, whole: bool = False, library: bool = False) -> None:
    """Divert what Python calls by itself on a class's instances, or with `whole` every method.

    One of NumPy's or SciPy's is left alone, and quick, until `library` says that it meets a box.
    """
    key = (id(cls), whole, library)
    if key in _diverted or not live_traces:
        return
    with _lock:  # another thread waits here until the class is ready
        if key in _begun:
            return
        _begin()
        _begun[key] = cls
        bases: tuple[type, ...] = cls.__mro__
        unseen = frozenset().union(*map(_called_unseen, bases))
        for base in bases:
            is_own = is_users(base) or _is_generated(base)
            if is_own or (library and is_followed_library(base)):
                for name, member in list(vars(base).items()):
                    is_named = type(member) in (FunctionType, staticmethod, classmethod)
                    if (
                        name[:2] == "__" == name[-2:]
                        or not is_named
                        or (is_own and (whole or f".{name}" in unseen))
                    ):
                        _meet_member(base, name, member)
        meet_class(type(cls))
        met[id(cls)] = _diverted[key] = cls


def divert_methods(cls: type) -> None:
    """Let code that is not rewritten use an instance of one of SciPy's classes that holds boxes."""
    with _lock:
        _begin()
        for base in filter(is_followed_library, cls.__mro__):
            for name, member in list(vars(base).items()):
                is_public = name == "__call__" or not name.startswith("_")
                if is_public and type(member) is FunctionType and is_followed_library(member):
                    if (op := find_operation(member)) is not None and op.needs_wrapper:
                        _replace(base, name, member, _to_rules(member))
                    else:
                        divert(member)


def _is_generated(cls: type) -> bool:
    """One that no class statement made says that it is from the module that did."""
    return vars(cls).get("__module__") in ("builtins", "types", "abc")


def _called_unseen(base: type) -> frozenset[str]:
    """The methods that a base which is not followed, such as Thread or Mapping, may call."""
    if is_users(base) or package_of(base) in ("builtins", "abc", "typing", "numpy", "enum"):
        return frozenset()
    functions = [member for member in vars(base).values() if type(member) is FunctionType]
    return frozenset().union(*[mentions(f.__code__).loaded for f in functions])


def _meet_member(cls: type, name: str, member: Any) -> None:
    if type(member) is FunctionType and has_rules(member):
        _replace(cls, name, member, _to_rules(member))
    elif type(member) is property and member.fget is not None and has_rules(member.fget):
        _replace(cls, name, member, member.getter(_to_rules(member.fget)))
    elif (
        hasattr(type(member), "__get__")
        or is_users(type(member))
        or (name[:2] == "__" == name[-2:] and callable(member))
    ):
        if not issubclass(type(member), type):
            meet((member,), library=is_followed_library(cls))


def _to_rules(f: Function) -> Function:
    """A rule calls its function, so that must keep its own code."""

    @functools.wraps(f)
    def call(*args: object, **kwargs: object) -> object:
        return runtime.resolve(f)(*args, **kwargs)

    return call


def _replace(cls: type, name: str, old: object, new: object) -> None:
    _undoing.append(functools.partial(type.__setattr__, cls, name, old))
    type.__setattr__(cls, name, new)


def meet(values: Iterable[object], whole: bool = False, library: bool = False) -> None:
    """Divert what code that is not rewritten could call, when it is given these values."""
    waiting: list[Any] = [value for value in values if type(value) not in INERT]
    visited: dict[int, object] = {}
    while waiting and live_traces:
        if id(value := waiting.pop()) in visited:
            continue
        visited[id(value)], kind = value, type(value)
        found: Iterable[object] = ()
        if kind is FunctionType:
            found = _meet_function(value, library)
        elif issubclass(kind, type):
            meet_class(value, whole)
        else:
            meet_class(kind, whole)
            if issubclass(kind, CONTAINERS):
                found = items_of(value)
            if package_of(kind) in _WRAPPER_PACKAGES and kind not in (list, tuple, dict):
                found = [*found, *[getattr(value, name, None) for name in _WRAPPED]]
        if not INERT.issuperset(map(type, found)):
            waiting += [item for item in found if type(item) not in INERT]


def items_of(container: Any) -> list[Any]:
    """Through the built-in class, so that no method of a subclass runs."""
    base: Any = next(base for base in CONTAINERS if issubclass(type(container), base))
    if base in (dict, MappingProxyType):
        return [*base.keys(container), *base.values(container)]
    return list(base.__iter__(container))


def _meet_function(f: FunctionType, library: bool) -> list[object]:
    """Returns what the function may call unseen, if it cannot be followed."""
    with _lock:
        if (id(f) in met and not library) or has_rules(f):
            return []
        _begin()
        is_new, met[id(f)] = id(f) not in met, f
        op = find_operation(f)
        if has_users_code(f) or (library and is_followed_library(f) and op is None):
            if divert(f):
                return []
    return _callees(f) if is_new else []


def divert(f: FunctionType) -> bool:
    """Give any function its rewritten code, if it has any."""
    with _lock:
        _begin()
        met[id(f)], old = f, f.__code__
        if isinstance(new := rewritten(old, f.__globals__), CodeType) and new is not old:
            _undoing.append(functools.partial(_restore_code, f, old, new))
            written_code[id(new)] = old
            f.__code__ = new
            note_run(f)
    return isinstance(new, CodeType)


def _callees(f: FunctionType) -> list[Any]:
    """What a function that is not followed names, and so may call."""
    found = [load(cell, "") for cell in f.__closure__ or ()]
    found += [*(f.__defaults__ or ()), *[vars(f).get(name) for name in _WRAPPED]]
    if has_users_code(f):
        names = mentions(f.__code__)
        found += map(f.__globals__.get, names.globals)
        for module in [value for value in found if type(value) is ModuleType]:
            found += [vars(module).get(name[1:]) for name in names.loaded if name[0] == "."]
        return found
    return [value for value in found if callable(value) or type(value) is MappingProxyType]


def _restore_code(f: FunctionType, old: CodeType, new: CodeType) -> None:
    if f.__code__ is new:
        f.__code__ = old


def _begin() -> None:
    if not met and not _begun:
        _undo_later()


def _undo_later() -> None:
    """Wait for the end of some live trace, and again, until none is left. Then undo it all."""
    with _lock:
        for trace in sorted(live_traces.copy(), key=lambda trace: trace.level):
            trace.at_end.append(_undo_later)
            if trace in live_traces:  # another thread's may just have ended
                return
        while _undoing:
            _undoing[-1]()
            _undoing.pop()
        for table in (met, _begun, _diverted):
            table.clear()
