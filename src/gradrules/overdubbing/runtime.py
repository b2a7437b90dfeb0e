"""What rewritten code calls for its operators, attributes and items, and `overdub` itself."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gradrules.arrays import views
from gradrules.core.levels import holds_tracked, is_tracked, live_traces, top_trace
from gradrules.core.operands import as_array, first_box, unbox_objects
from gradrules.core.operation import find_operation
from gradrules.core.ownership import is_users
from gradrules.core.values import Function, Operand
from gradrules.errors import ArgumentError, NoRuleError, package_of
from gradrules.overdubbing.calls import Overdubbed, iterable, resolve, users_method
from gradrules.overdubbing.promotion import twin_or_self, twins, twins_inside, writable
from gradrules.overdubbing.syntax import in_runtime
from gradrules.tracked import TrackedArray, TrackedScalar

P = ParamSpec("P")
R = TypeVar("R")

_ARRAYS = {np.ndarray, TrackedArray}
_NUMERIC = {float, int, np.float64, TrackedScalar, *_ARRAYS}
_PLAIN_OWNERS = {types.ModuleType, list, dict, tuple, str, TrackedScalar}


def overdub(f: Callable[P, R], /) -> Callable[P, R]:
    """`f`, rewritten as it runs, with the Python functions that it calls.

    Then filling `np.zeros`, `math.sin(x)`, `float(x)`, `np.asarray(x, dtype=float)`, SciPy, and any
    function that has a rule, all keep the derivative. Nothing is changed in place.
    """
    if not callable(f):
        raise ArgumentError(f"overdub takes a function, not {f!r}.")
    return f if type(f) is Overdubbed else Overdubbed(f)


def _is_sparse(value: Any) -> bool:
    return str(type(value).__module__).startswith("scipy.sparse")


def _binary(name: str) -> Callable[[Any, Any], Any]:
    python = getattr(operator, f"__{name}__")

    def apply(a: object, b: object) -> Any:
        if twins:
            a, b = twin_or_self(a), twin_or_self(b)
        if type(a) in _NUMERIC and type(b) in _NUMERIC:
            return python(a, b)
        return _with_objects(name, python, a, b)

    return apply


def _with_objects(name: str, python: Function, a: object, b: object) -> object:
    for mine, other in ((a, b), (b, a)):
        from_scipy = package_of(other.__class__) == "scipy"  # or standing in for such an object
        if live_traces and from_scipy and first_box(mine) is not None:
            method = getattr(other.__class__, f"__{name}__" if other is a else f"__r{name}__", None)
            if (op := find_operation(method)) is not None and op.needs_wrapper:
                if (result := op.run_builtin((other, mine), {})) is not NotImplemented:
                    return result
        if type(other) is np.ndarray and type(mine) in (list, tuple):
            if first_box(seen := twins_inside(mine)) is not None:
                return python(as_array(seen), b) if mine is a else python(a, as_array(seen))
    if type(b) is type(a) or not isinstance(b, type(a)):  # a subclass's reflected method goes first
        first = users_method(a, f"__{name}__")
        if first is None and type(a) in (float, int, TrackedScalar):
            second = users_method(b, f"__r{name}__")
            if second is not None and not isinstance(b, (float, int, np.ndarray)):
                if (result := second(a)) is not NotImplemented:
                    return result
        elif first is not None and (result := first(b)) is not NotImplemented:
            return result
    return python(a, b)


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    python, binary = getattr(operator, f"__i{name}__"), _binary(name)

    def apply(a: object, b: Any) -> Any:
        if type(a) in _ARRAYS:
            b = unbox_objects(twins_inside(b))
            python(writable(a, b), twin_or_self(b))
            return a
        a = twin_or_self(a)
        if name in ("mul", "truediv") and _is_sparse(a):
            if isinstance(b, TrackedScalar) and is_tracked(b):  # an alias would keep the old values
                raise NoRuleError(
                    f"a plain {type(a).__name__} cannot be scaled in place by a tracked value. "
                    "Write A = A * t."
                )
        if not hasattr(type(a), f"__i{name}__") or (
            package_of(type(a)) == "scipy" and first_box(b) is not None
        ):
            return binary(a, b)
        method = users_method(a, f"__i{name}__")
        result = NotImplemented if method is None else method(b)
        return python(a, twin_or_self(b)) if result is NotImplemented else result

    return apply


def _unary(name: str) -> Callable[[Any], Any]:
    python = getattr(operator, name)

    def apply(a: object) -> Any:
        method = users_method(a, name)
        return python(twin_or_self(a)) if method is None else method()

    return apply


class _Augmented:
    """The left side of `a[i] += b` or `a.x += b`."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


# Under the names of their nodes in the syntax tree.
for _node, _name in {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "MatMult": "matmul",
    "Div": "truediv",
    "FloorDiv": "floordiv",
    "Mod": "mod",
    "Pow": "pow",
    "LShift": "lshift",
    "RShift": "rshift",
    "BitAnd": "and",
    "BitOr": "or",
    "BitXor": "xor",
}.items():
    in_runtime(_binary(_name), _node)
    _apply = in_runtime(_in_place(_name), f"In{_node}")
    setattr(_Augmented, f"__i{_name}__", lambda self, b, apply=_apply: apply(self.value, b))
for _node, _name in {"USub": "__neg__", "UAdd": "__pos__", "Invert": "__invert__"}.items():
    in_runtime(_unary(_name), _node)


@in_runtime
def unpacked(value: object, pattern: tuple[Any, ...]) -> Any:
    """What to unpack. The pattern has a tuple for each nested target, and "*" for a starred one."""
    if not live_traces:
        return value
    if not (twins and isinstance(value, (tuple, list)) and tuple in map(type, pattern)):
        return iterable(twin_or_self(value)) if is_users(type(value)) else twin_or_self(value)
    parts = list(pattern)
    if "*" in parts:
        star = parts.index("*")
        parts[star : star + 1] = [None] * (len(value) - len(parts) + 1)
    if len(parts) != len(value):
        return value
    return [unpacked(v, part) if part else v for v, part in zip(value, parts, strict=True)]


@in_runtime
def each_unpacked(values: Any, pattern: tuple[Any, ...]) -> Any:
    return (unpacked(value, pattern) for value in values) if live_traces else values


class _Managed:
    """A context manager whose methods are rewritten."""

    def __init__(self, enter: Any, leave: Any) -> None:
        self.enter, self.leave = enter, leave

    def __enter__(self) -> Any:
        return self.enter()

    def __exit__(self, *error: object) -> object:
        return self.leave(*error)


@in_runtime
def managed(value: Any) -> object:
    enter, leave = users_method(value, "__enter__"), users_method(value, "__exit__")
    return value if enter is None or leave is None else _Managed(enter, leave)


class _Subscript:
    def __getitem__(self, index: Any) -> object:
        return index


in_runtime(_Subscript(), "index")


@in_runtime
def item(container: Any, key: Any) -> Any:
    kind = type(container)
    if kind in _ARRAYS:
        container = twin_or_self(container)
        if (
            type(key) is not int
            and type(container) is np.ndarray
            and container.dtype.kind in "biufc"
        ):
            # The plain array would ask a traced index for its value.
            if top_trace((key,)) is not None:
                return views.getitem(container, key)
    elif container is np.r_ or container is np.c_:
        parts = twins_inside(key if type(key) is tuple else (key,))
        if first_box(parts) is not None and not isinstance(parts[0], str):
            arrays = [as_array(np.r_[part] if type(part) is slice else part) for part in parts]
            return np.hstack(arrays) if container is np.r_ else np.column_stack(arrays)
    elif kind is not list and (method := users_method(container, "__getitem__")) is not None:
        return method(key)
    return (twin_or_self(container) if twins else container)[key]


def _set_item(container: object, key: Any, value: object) -> None:
    if type(container) in _ARRAYS:
        value = unbox_objects(twins_inside(value))
        writable(container, value, key)[key] = twins_inside(value)
    elif type(container) is np.flatiter:
        value = unbox_objects(twins_inside(value))
        writable(container.base, value).flat[key] = value
    elif _is_sparse(container) and holds_tracked(twins_inside(value)):
        raise NoRuleError(
            f"a tracked value cannot be written into a {type(container).__name__}. Collect the "
            "entries in lists, and build it with coo_array((values, (rows, columns)))."
        )
    elif (method := users_method(container, "__setitem__")) is not None:
        method(key, value)
    else:
        twin_or_self(container)[key] = value


class _ItemTarget:
    __slots__ = ("container",)

    def __init__(self, container: Any) -> None:
        self.container = container

    def __setitem__(self, key: object, value: object) -> None:
        _set_item(self.container, key, value)


@in_runtime
def target(container: Any) -> Any:
    return (
        container if type(container) is list or type(container) is dict else _ItemTarget(container)
    )


def _cached(member: Any, instance: Any) -> Any:
    if member.attrname not in vars(instance):
        vars(instance)[member.attrname] = resolve(member.func)(instance)
    return vars(instance)[member.attrname]


def _find_properties(cls: Any) -> dict[str, property]:
    members = {
        name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()
    }
    found = {name: member for name, member in members.items() if type(member) is property}
    for name, member in members.items():
        if type(member) is functools.cached_property:
            found[name] = property(functools.partial(_cached, member))
    overridden = cls.__getattribute__ is not object.__getattribute__ or hasattr(cls, "__getattr__")
    return found if is_users(cls) and not overridden else {}


_properties: Any = functools.lru_cache(maxsize=1024)(_find_properties)


class _Owner:
    """An object whose properties are rewritten."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        object.__setattr__(self, "value", value)

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, "value")
        member = _properties(type(value)).get(name)
        return (
            getattr(value, name)
            if member is None or not member.fget
            else resolve(member.fget)(value)
        )

    def __setattr__(self, name: str, new: Operand) -> None:
        value = object.__getattribute__(self, "value")
        cls: Any = type(value)
        if _is_sparse(value) and holds_tracked(twin_or_self(new)):
            raise NoRuleError(
                f".{name} of a plain {cls.__name__} cannot be set to a tracked value. Write "
                "A.data[:] = t, or build a new matrix from it."
            )
        member = _properties(cls).get(name)
        if member is None or not member.fset or cls.__setattr__ is not object.__setattr__:
            setattr(value, name, new)
        else:
            resolve(member.fset)(value, new)


@in_runtime
def owner(value: object) -> Any:
    """What to take an attribute from."""
    kind = type(value)
    if kind in _PLAIN_OWNERS:
        return value
    if kind in _ARRAYS or (twins and twin_or_self(value) is not value):
        return twin_or_self(value)
    if live_traces and _is_sparse(value):
        return _Owner(value)
    return _Owner(value) if isinstance(kind, Hashable) and _properties(kind) else value


@in_runtime
class Augmenting:
    """The container on the left of an augmented assignment."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        object.__setattr__(self, "value", value)

    def __getattribute__(self, name: str) -> Any:
        return _Augmented(getattr(owner(object.__getattribute__(self, "value")), name))

    def __setattr__(self, name: str, new: object) -> None:
        setattr(owner(object.__getattribute__(self, "value")), name, new)

    def __getitem__(self, key: object) -> Any:
        return _Augmented(item(object.__getattribute__(self, "value"), key))

    def __setitem__(self, key: object, new: Operand) -> None:
        _set_item(object.__getattribute__(self, "value"), key, new)
