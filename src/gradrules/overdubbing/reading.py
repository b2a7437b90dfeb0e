"""What rewritten code reports to `prepare`, of what it reads and writes outside of itself."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from gradrules.core.levels import Box, this_thread
from gradrules.core.ownership import is_users_module
from gradrules.core.reachable import MISSING, load
from gradrules.overdubbing.syntax import in_runtime
from gradrules.program.outside import contents, tracing, unseen
from gradrules.program.outside.reads import Place, Read, attribute, item
from gradrules.program.outside.tracing import Outside

readers: list[Outside] = in_runtime([], "readers")  # of all threads
_NOT_READING = {"append", "extend", "insert", "update", "clear"}


def _reader() -> tuple[Outside | None, bool]:
    """With whether it may give boxes. A thread with no traces may be a worker, or a stranger."""
    if this_thread.traces:
        return tracing.current(), True
    return next(iter(readers[-1:]), None), False


def _holder(value: object) -> tuple[Any, Read | None, bool]:
    if type(value) in contents.FLOATS or issubclass(type(value), Box):
        return None, None, False
    outside, seen = _reader()
    return outside, None if outside is None else outside.holder(value), seen


def _variables(names: FunctionType) -> list[Place]:
    """Those that a lambda mentions."""
    code = names.__code__
    if not is_users_module(names.__globals__.get("__name__")):
        return []
    cells = zip(names.__closure__ or (), code.co_freevars, strict=True)
    scope = names.__globals__
    return [Place(load, *pair) for pair in (*cells, *[(scope, name) for name in code.co_names])]


@in_runtime
def variable(value: object, name: FunctionType) -> object:
    """A load of a variable that is not local."""
    outside, seen = _reader()
    if outside is None or value is np:
        return value
    for place in _variables(name):
        if (found := outside.variable(place.key, place, seen)) is not MISSING and seen:
            return found
    return value


@in_runtime
def born(names: FunctionType) -> bool:
    """The start of a function whose inner functions use these variables of it."""
    if (outside := _reader()[0]) is not None:
        outside.born.update({id(cell): cell for cell in names.__closure__ or ()})
    return True


@in_runtime
def declaring(names: FunctionType) -> None:
    """A `global` or `nonlocal` statement."""
    if (outside := _reader()[0]) is not None:
        for place in _variables(names):
            outside.assignment(place, None)


@in_runtime
def assigned(names: FunctionType) -> None:
    if (outside := _reader()[0]) is not None:
        for place in _variables(names):
            outside.storing(place, None)


@in_runtime
def updating_variable(name: FunctionType, counts: bool) -> None:
    if (outside := _reader()[0]) is not None:
        for place in _variables(name):
            outside.updating(place, None, counts)


@in_runtime
def imported(scope: dict[str, Any], module: str, *names: str) -> None:
    """After `from module import names`."""
    found = sys.modules.get(importlib.util.resolve_name(module, scope.get("__package__")))
    outside, holder, _ = _holder(found)
    for name in names if holder is not None else ():
        outside.attribute(holder, found, name, seen=False)


def _place(owner: Any, key: Any, is_attribute: bool) -> Place | None:
    """Where an assignment stores. None if code decides that, which then reports for itself."""
    if is_attribute and type(owner) is ModuleType:
        return Place(load, vars(owner), key)
    if is_attribute:
        member = inspect.getattr_static(type(owner), key, None)
        has_setter = hasattr(type(member), "__set__") and type(member) is not MemberDescriptorType
        is_plain = not has_setter and not inspect.isfunction(type(owner).__setattr__)
        return Place(attribute, owner, key) if is_plain else None
    if type(owner) is list and type(key) is int:
        return Place(item, owner, key + len(owner) * (key < 0))
    return Place(item, owner, key) if _has_plain_items(owner) and _is_key(owner, key) else None


def _has_plain_items(container: object) -> bool:
    kind: Any = type(container)
    is_standard = kind.__module__ in ("builtins", "collections", "os")
    return contents.is_container(container) and (
        is_standard or type(kind.__getitem__) is not FunctionType
    )


def _is_key(container: object, key: object) -> bool:
    if not isinstance(container, Mapping):
        return type(key) is int or issubclass(type(key), np.integer)
    parts = key if type(key) is tuple else (key,)
    return not any(isinstance(x, (Box, tuple)) or type(x).__hash__ is None for x in parts)


def storing(owner: object, key: object, is_attribute: bool) -> None:
    outside, holder, _ = _holder(owner)
    if holder is not None and (place := _place(owner, key, is_attribute)) is not None:
        holder.is_opened = True
        outside.storing(place, holder)


def updating(owner: object, key: object, is_attribute: bool, counts: bool) -> None:
    outside, holder, _ = _holder(owner)
    if holder is not None and (place := _place(owner, key, is_attribute)) is not None:
        outside.updating(place, holder, counts)


def is_outside(value: object) -> bool:
    return type(value) is not np.ndarray and _holder(value)[1] is not None


def attribute_of(owner: Any, name: str) -> object:
    """What stands for an attribute of an outside object. MISSING leaves the lookup to Python."""
    outside, holder, seen = _holder(owner)
    if holder is None:
        return MISSING
    if contents.is_container(owner) and any(hasattr(base, name) for base in (dict, list)):
        return _container_method(outside, holder, owner, name)
    if name == "__dict__":
        outside.fix(holder, deep=True)
    elif holder in outside.before or type(owner) is FunctionType or contents.is_namespace(owner):
        found = outside.attribute(holder, owner, name, seen)
        return found if seen else MISSING
    elif contents.is_table(owner) and seen:
        if (found := outside.attribute(holder, owner, name)) is MISSING:
            outside.fix(holder, deep=False)
        return found  # type: ignore[no-any-return]
    return MISSING


def _container_method(outside: Outside, holder: Read, container: Any, name: str) -> object:
    if name in _NOT_READING:
        holder.is_opened = True
    elif not isinstance(container, Mapping) or not _has_plain_items(container):
        outside.fix(holder, deep=False)
    elif name == "get":
        return lambda key, default=None, /: _get(container, key, default)
    elif name == "setdefault":
        return lambda key, default=None, /: _get(container, key, None, default)
    elif name == "keys":
        outside.form(holder)
        holder.is_opened = True
    elif name in ("values", "items") and outside.is_itemised(holder):
        outside.form(holder)
        return getattr({key: _get(container, key, None) for key in container}, name)
    else:
        outside.fix(holder, deep=False)
    return MISSING


def _get(container: Any, key: object, default: object, *stored: object) -> object:
    if (found := item_of(container, key)) is not MISSING:
        return found
    return container.setdefault(key, *stored) if stored else container.get(key, default)


def item_of(container: Any, key: object) -> object:
    """What stands for an item of an outside container. MISSING leaves the lookup to Python."""
    if not contents.is_atom(key):
        handed(key)
    outside, holder, seen = _holder(container)
    if holder is None:
        return MISSING
    is_column = contents.is_table(container) and contents.is_atom(key) and seen
    if (is_column and key in container.columns and container.columns.is_unique) or (
        _has_plain_items(container) and _is_key(container, key)
    ):
        is_long = contents.count(container) > contents.MANY and not isinstance(container, Mapping)
        if not is_long or outside.is_itemised(holder):
            key = (
                key
                if isinstance(container, Mapping) or is_column
                else _position(outside, holder, key)
            )
            found = outside.item(holder, container, key, seen)
            return found if seen else MISSING
    if type(key) is slice and type(container) in (list, tuple):
        return type(container)(items_of(container))[key]
    if contents.is_container(container) or contents.is_table(container):
        outside.fix(holder, deep=False)
    return MISSING


def _position(outside: Outside, holder: Read, index: Any) -> int:
    if index >= 0:
        return int(index)
    outside.form(holder)
    return int(index) + len(holder.value) if -index <= len(holder.value) else int(index)


def items_of(container: Any) -> Any:
    """What to iterate over in place of a value."""
    outside, holder, seen = _holder(container)
    if holder is None or not (contents.is_container(container) or contents.is_table(container)):
        return container
    if isinstance(container, Mapping) and _has_plain_items(container):
        outside.form(holder)
        holder.is_opened = True
    elif seen and _has_plain_items(container) and outside.is_itemised(holder):
        outside.form(holder)
        holder.is_opened = True
        return _each_item(container)
    else:
        outside.fix(holder, deep=False)
    return container


def _each_item(sequence: Any) -> Iterator[object]:
    for i, value in enumerate(sequence):
        yield value if (found := item_of(sequence, i)) is MISSING else found


def measured(container: object) -> None:
    """The function looks at how long a value is."""
    outside, holder, _ = _holder(container)
    if holder is not None and contents.is_container(container):
        outside.form(holder)
    elif holder is not None and contents.is_table(container):
        outside.fix(holder, deep=False)


class _Keys:
    """The right side of `in`, for a dict that other calls may add to."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __contains__(self, key: object) -> bool:
        item_of(self._container, key)
        return key in self._container


def searched(container: object) -> object:
    if is_outside(container) and isinstance(container, Mapping) and _has_plain_items(container):
        return _Keys(container)
    return handed(container)


@in_runtime
def handed(value: Any, deep: bool = False) -> Any:
    """A value is used in a way that nothing reports."""
    if readers and (outside := _reader()[0]) is not None:
        unseen.hand_over(outside, (value,), deep)
    return value


def compared(values: Iterable[Any]) -> list[object]:
    """The operands of `is`, with the arrays themselves for their boxes where those are outside."""
    outside, values = _reader()[0], list(values)
    if outside is None:
        return values
    found = [outside.known.get(id(value)) for value in values]
    for value, mine, other in zip(values, found, found[::-1], strict=True):
        given = outside.arguments.get(id(value))
        if given is not None and other is not None and type(other.value) is np.ndarray:
            other.is_pinned = True
            outside.identities.append((value._node, other, given is other.value))
            return [given, other.value]
        if mine is not None and (other is not None or not contents.is_data(mine.value)):
            mine.is_pinned = mine.follows
    return values
