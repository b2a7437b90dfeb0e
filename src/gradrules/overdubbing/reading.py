"""What rewritten code reports to `prepare`, of what it reads and writes outside of itself.

Only the thread that is tracing reports. What a worker reads is found from the function it is given.
"""

from __future__ import annotations

import importlib.util
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from gradrules.core.levels import Box, concrete, decide
from gradrules.core.ownership import is_users_module
from gradrules.core.reachable import MISSING, instance_dict, load
from gradrules.overdubbing.syntax import in_runtime, runtime
from gradrules.program.outside import contents, unseen
from gradrules.program.outside.reads import Place, Read, attribute, item, of_this_thread
from gradrules.program.outside.tracing import Outside, current
from gradrules.program.outside.writes import put
from gradrules.tracked import TrackedArray, TrackedScalar

readers: list[Outside] = in_runtime([], "readers")  # of all threads
_ADDING = {"append", "appendleft", "add", "extend"}
_NO_HOLDERS = {float, int, bool, str, np.float64, np.ndarray, TrackedArray, TrackedScalar}


def _holder(value: object) -> tuple[Outside, Read] | None:
    """If a value is outside, who knows it and by which read."""
    if type(value) in _NO_HOLDERS or value is np or (outside := current()) is None:
        return None
    return None if (read := outside.holder(value)) is None else (outside, read)


def is_outside(value: object) -> bool:
    """Or whether some of its attributes may be: those that it gets from its class."""
    return _holder(value) is not None or type(value) is super or contents.is_record(value)


def _variables(names: FunctionType) -> Iterator[tuple[Outside, Place]]:
    """Those that a lambda mentions."""
    code, scope, outside = names.__code__, names.__globals__, current()
    if outside is not None and is_users_module(scope.get("__name__")):
        for cell, name in zip(names.__closure__ or (), code.co_freevars, strict=True):
            if id(cell) not in outside.born:
                yield outside, Place(load, cell, name)
        for name in code.co_names:
            if name in scope:
                yield outside, Place(load, scope, name)


@in_runtime
def variable(value: object, name: FunctionType) -> object:
    """A load of a variable that is not local."""
    if type(value) is not ModuleType:
        for outside, place in _variables(name):
            return outside.variable(place.key, place)
    return value


def load_variable(holder: object, name: str, scope: dict[str, Any]) -> object:
    """The same for a capture, which has the cell or the globals in hand."""
    value, outside = load(holder, name), current()
    if value is MISSING or outside is None or not is_users_module(scope.get("__name__")):
        return value
    return outside.variable(name, Place(load, holder, name))


def _counter_place(kind: str, holder: object, key: object) -> tuple[Place | None, Read | None]:
    if kind == "variable":
        return Place(load, holder, key), None
    found = _holder(holder)
    return _place(holder, key, kind == "attribute"), found and found[1]


def counter_at(kind: str, holder: object, key: object, counts: bool) -> object:
    """The number at an outside place, if adding to it would be no read. Otherwise MISSING.

    `counts` says that a fixed integer is added.
    """
    outside, (place, parent) = current(), _counter_place(kind, holder, key)
    if outside is None or place is None or place.identity in outside.reads:
        return MISSING
    assignment, value = outside.assignments.get(place.identity), place.load()
    if assignment is not None and assignment.is_done and not assignment.is_counter:
        return MISSING
    follows = outside.follows_at(place, parent)
    is_number = contents.is_atom(value) or (isinstance(value, Box) and not value.shape)
    return value if (counts and type(value) is int) or (is_number and not follows) else MISSING


def count(kind: str, holder: object, key: object, added: Any) -> None:
    """`+= added`, for a counter that a captured loop has counted in."""
    outside, (place, parent) = current(), _counter_place(kind, holder, key)
    assert outside is not None and place is not None
    outside.updating(place, parent, counts=True)
    assignment = outside.assignments[place.identity]
    old: Any = place.load()
    put(place, old + int(decide(added) if assignment.is_followed else concrete(added)))
    outside.storing(place, parent)
    if parent is not None:
        parent.is_opened = True


@in_runtime
def born(names: FunctionType) -> bool:
    """The start of a function whose inner functions use these variables of it."""
    if (outside := current()) is not None:
        outside.born.update({id(cell): cell for cell in names.__closure__ or ()})
    return True


@in_runtime
def declaring(names: FunctionType) -> None:
    """A `global` or `nonlocal` statement."""
    for outside, place in _variables(names):
        outside.assignment(place, None)


@in_runtime
def assigned(names: FunctionType) -> None:
    for outside, place in _variables(names):
        outside.storing(place, None)


@in_runtime
def updating_variable(name: FunctionType, counts: bool) -> None:
    for outside, place in _variables(name):
        outside.updating(place, None, counts)


@in_runtime
def imported(scope: dict[str, Any], module: str, *names: str) -> None:
    """After `from module import names`."""
    source = sys.modules.get(importlib.util.resolve_name(module, scope.get("__package__")))
    if found := _holder(source):
        for name in names:
            found[0].attribute(found[1], source, name, seen=False)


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


def touching(value: object) -> None:
    """Before what may be a write."""
    if (outside := current()) is not None and outside.ledger.copies:
        outside.ledger.look_at(id(value))


def equating(values: Iterable[object]) -> None:
    if (outside := current()) is not None and outside.ledger.copies:
        outside.ledger.hear_of_search(values)


def storing(owner: object, key: Any, is_attribute: bool) -> None:
    touching(owner)
    if (found := _holder(owner)) and (place := _place(owner, key, is_attribute)) is not None:
        outside, holder = found
        holder.is_opened = True
        if type(owner) is list and not 0 <= key < len(outside.before[holder][0]):
            outside.form(holder)  # which item that is depends on the list's length
        if type(owner) is not list or place.key < len(outside.before[holder][0]):
            outside.storing(place, holder)


def updating(owner: object, key: object, is_attribute: bool, counts: bool) -> None:
    if (found := _holder(owner)) and (place := _place(owner, key, is_attribute)) is not None:
        found[0].updating(place, found[1], counts)


@in_runtime
def counting(owner: object, name: str) -> None:
    """Before `owner.name = owner.name + 1`."""
    updating(owner, name, is_attribute=True, counts=True)


def adding_to(container: object) -> None:
    if found := _holder(container):
        found[1].is_opened = True


def attribute_of(owner: Any, name: str) -> object:
    """What stands for an attribute of an outside object. MISSING leaves the lookup to Python."""
    if not (found := _holder(owner)):
        return _of_class(owner, name)
    outside, holder = found
    if contents.is_bag(owner):
        holder.is_opened = True
        if name not in _ADDING:
            outside.fix(holder, deep=False)
    elif isinstance(owner, (threading.local, ContextVar)):
        outside.read(holder.name, Place(of_this_thread, owner, name), holder, seen=False)
    elif name == "__dict__":
        outside.fix(holder, deep=True)
    elif contents.is_container(owner) and (hasattr(dict, name) or hasattr(list, name)):
        return MISSING if name == "__class__" else _container_method(outside, holder, owner, name)
    elif holder in outside.before or type(owner) is FunctionType or contents.is_namespace(owner):
        return outside.attribute(holder, owner, name)
    elif contents.is_table(owner):
        if (column := outside.attribute(holder, owner, name)) is MISSING:
            outside.fix(holder, deep=False)
        return column
    return MISSING


def _of_class(owner: Any, name: str) -> object:
    bases = type(owner).__mro__
    if issubclass(type(owner), super):
        bases = owner.__self_class__.__mro__
        bases = bases[bases.index(owner.__thisclass__) + 1 :]
    elif name in (instance_dict(owner) or ()):
        return MISSING
    base = next((base for base in bases if name in vars(base)), None)
    if base is None or hasattr(type(vars(base)[name]), "__get__") or name.startswith("__"):
        return MISSING
    return found[0].attribute(found[1], base, name) if (found := _holder(base)) else MISSING


def _update(container: Any, /, *args: Any, **kwargs: Any) -> None:
    for key, value in dict(*map(handed, args), **kwargs).items():
        runtime.set_item(container, key, value)


def _container_method(outside: Outside, holder: Read, container: Any, name: str) -> object:
    is_dict = isinstance(container, Mapping) and _has_plain_items(container)
    if name in _ADDING or (name in ("insert", "clear", "update") and not holder.follows):
        holder.is_opened = True
    elif type(container) is dict and name == "update":
        return lambda *args, **kwargs: _update(container, *args, **kwargs)
    elif is_dict and name == "get":
        return lambda key, default=None, /: _get(container, key, container.get, default)
    elif is_dict and name == "setdefault":
        return lambda key, default=None, /: _get(container, key, container.setdefault, default)
    elif is_dict and name == "keys":
        items_of(container)
    elif is_dict and name in ("values", "items") and outside.is_itemised(holder):
        return getattr(
            {key: _get(container, key, container.get) for key in items_of(container)}, name
        )
    else:
        outside.fix(holder, deep=False)
    return MISSING


def _get(container: object, key: object, method: Any, *default: object) -> object:
    return method(key, *default) if (found := item_of(container, key)) is MISSING else found


def item_of(container: Any, key: Any) -> object:
    """What stands for an item of an outside container. MISSING leaves the lookup to Python."""
    if type(key) not in _NO_HOLDERS:
        handed(key)
    if not (found := _holder(container)):
        return MISSING
    outside, holder = found
    if contents.is_table(container):
        if contents.is_atom(key) and key in container.columns and container.columns.is_unique:
            return outside.item(holder, container, key)
    elif not contents.is_container(container):
        measured(container)
        return MISSING
    elif type(key) is slice and type(container) in (list, tuple):
        return type(container)(items_of(container))[key]
    elif _has_plain_items(container) and _is_key(container, key):
        if isinstance(container, Mapping):
            return outside.item(holder, container, key)
        if len(container) <= contents.MANY or outside.is_itemised(holder):
            if key < 0:
                outside.form(holder)
                key = key + len(container) if -key <= len(container) else key
            return outside.item(holder, container, int(key))
    outside.fix(holder, deep=False)
    return MISSING


def items_of(container: Any) -> Any:
    """What to iterate over in place of a value."""
    found = _holder(container)
    if not found or not contents.is_container(container):
        measured(container)
        return container
    (outside, holder), is_mapping = found, isinstance(container, Mapping)
    if not _has_plain_items(container) or not (is_mapping or outside.is_itemised(holder)):
        outside.fix(holder, deep=False)
        return container
    outside.form(holder)
    holder.is_opened = True
    return container if is_mapping else _each_item(container)


def _each_item(sequence: Any) -> Iterator[object]:
    for i, value in enumerate(sequence):
        yield value if (found := item_of(sequence, i)) is MISSING else found


def measured(container: object) -> None:
    """The function looks at how long a value is."""
    if found := _holder(container):
        if contents.is_container(container):
            found[0].form(found[1])
        elif contents.is_table(container) or contents.is_bag(container):
            found[0].fix(found[1], deep=False)


class _Keys:
    """The right side of `in`, for a dict that other calls may add to."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __contains__(self, key: object) -> bool:
        item_of(self._container, key)
        return key in self._container


def searched(container: Any) -> object:
    equating(container if type(container) in (list, tuple, set, dict) else ())
    if _holder(container) and isinstance(container, Mapping) and _has_plain_items(container):
        return _Keys(container)
    return handed(container)


@in_runtime
def handed(value: Any, deep: bool = False) -> Any:
    """A value is used in a way that nothing reports."""
    if readers and (outside := current()) is not None:
        unseen.hand_over(outside, (value,), deep)
    return value


def compared(a: Any, b: Any) -> tuple[object, object]:
    """What to give to `is`. An argument's box stands for an array that may be outside too."""
    if (outside := current()) is None or (a is b and isinstance(a, Box)):
        return a, b
    if a is not b and id(a) in outside.ledger.copies and id(b) in outside.ledger.copies:
        outside.ledger.spoil(outside.ledger.copies[id(a)].origin, "a result is compared by `is`")
    for mine, other in ((a, b), (b, a)):
        if (read := outside.known.get(id(other))) is None:
            continue
        if type(read.value) in contents.FLOATS:
            read.is_fixed = True
            return compared(mine, read.value)
        is_array = type(read.value) is np.ndarray
        if is_array and (given := outside.arguments.get(id(mine))) is not None:
            read.is_pinned = True
            outside.identities.append((mine._node, read, given is read.value))
            return given, read.value
        read.is_pinned |= read.follows and (id(mine) in outside.known or not is_array)
    return a, b
