"""One thing that a prepared function read, and where it is found."""

from __future__ import annotations

import enum
import inspect
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from gradrules.callstack import Site
from gradrules.core.containers import open_level
from gradrules.core.reachable import MISSING, instance_dict
from gradrules.program.outside import comparing, contents

Loader = Callable[[Any, Any], object]


class Care(enum.IntEnum):
    """What a replay does about a read."""

    SPREAD = 0  # it compares now and then
    WATCHED = 1  # it compares, and warns
    FOLLOWED = 2  # it takes the new value, or traces again


def attribute(holder: object, name: str) -> object:
    """What is stored under a name, without running any code. MISSING for a method or property."""
    found: Any = inspect.getattr_static(holder, name, MISSING)
    if type(found) is MemberDescriptorType or type(found).__name__ == "_tuplegetter":
        return MISSING if isinstance(holder, type) else getattr(holder, name, MISSING)
    is_own = name in getattr(holder, "__dict__", ()) and not isinstance(holder, type)
    return MISSING if hasattr(type(found), "__get__") and not is_own else found


def override(holder: object, name: str) -> object:
    """What an object has of its own in place of a method."""
    return (instance_dict(holder) or {}).get(name, MISSING)


def of_this_thread(holder: object, name: str) -> object:
    """A variable that each thread or task has for itself."""
    return holder.get(MISSING) if type(holder) is ContextVar else getattr(holder, name, MISSING)


def item(holder: Any, key: Any) -> object:
    if isinstance(holder, (list, tuple)):
        base: Any = list if isinstance(holder, list) else tuple
        length = base.__len__(holder)
        return base.__getitem__(holder, key) if -length <= key < length else MISSING
    return dict.get(holder, key, MISSING) if isinstance(holder, dict) else holder.get(key, MISSING)


def keys(holder: Any, _: None) -> object:
    """A container's form: its keys, or for a sequence their number."""
    if isinstance(holder, (list, tuple)):
        return contents.count(holder)
    if isinstance(holder, dict):
        return tuple(contents.dict_class(holder).keys(holder))
    return tuple(holder.keys())


def part(holder: object, position: int) -> object:
    """A part of an object or a registered container, which need not be in any attribute."""
    parts = (open_level(holder) or (None, []))[1]
    return parts[position] if position < len(parts) else MISSING


def outline(holder: object, _: None) -> object:
    """The form of an object or a registered container: everything about it but its parts."""
    return (opened := open_level(holder)) and (opened[0], len(opened[1]))


# The code that a function was written with, by the id of the rewritten code that it may carry.
written_code: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


def code_of(function: FunctionType, _: str) -> object:
    code = function.__code__
    return written_code.get(id(code), code)


def itself(holder: object, _: None) -> object:
    return holder


def argument(objects: Sequence[object], position: int) -> object:
    return objects[position]


# What tells two places with one holder and key apart. The loaders that are not listed share a
# kind, since a variable of a module is also an item of its dict.
_KINDS: dict[Loader, int] = {attribute: 1, keys: 2, itself: 3, override: 4, part: 5, outline: 6}


class Place(NamedTuple):
    """Where a value is found: `loader(holder, key)`."""

    loader: Loader
    holder: Any
    key: Any

    @property
    def identity(self) -> tuple[int, object]:
        is_cell = type(self.holder) is CellType
        return id(self.holder), None if is_cell else (_KINDS.get(self.loader), self.key)

    def load(self) -> object:
        return self.loader(self.holder, self.key)


@dataclass(eq=False, slots=True)
class Read:
    name: str  # as in `self.layers[0].scale`
    site: Site
    place: Place
    parent: Read | None  # what gave the holder. A replay may then find another one there
    care: Care
    follows: bool  # whatever is read through it is followed
    value: Any
    shown: Any  # what the function got: the value, an input's box, or an earlier trace's copy
    kept: Any = None  # a copy, if its contents matter
    same_as: Read | None = None  # the read that first gave this object
    is_input: bool = False
    is_fixed: bool = False  # this very object, or these contents, went into the trace
    is_pinned: bool = False  # the trace depends on which object it is
    is_opened: bool = False  # a container whose items were seen being taken
    is_unseen: bool = False  # it is only known that code which is not followed could read it
    may_count: bool = False  # and that code may keep a counter or a log here
    is_deferred: bool = False  # it is followed, but a constant until it first changes
    is_earlier: bool = False  # the value is not the present one, but what an earlier trace read

    def raise_care(self, care: Care) -> None:
        """A replay must get to this value first, so whatever leads to it needs as much."""
        read: Read | None = self
        while read is not None and read.care < care:
            read.care = care
            if read.same_as is not None:
                read.same_as.raise_care(care)
            read = read.parent

    def is_current(self) -> bool:
        now = self.place.load()
        if self.kept is None:
            return comparing.same(now, self.value)
        return comparing.comparison(self.value)(now, self.kept)

    def has_same_contents(self) -> bool:
        return comparing.comparison(self.value)(self.value, self.kept)

    def is_like(self, other: Read) -> bool:
        """Whether two traces got the same from one place."""
        if self.kept is not None and other.kept is not None:
            return comparing.comparison(self.value)(self.kept, other.kept)
        is_open = not (self.is_fixed and other.is_fixed) and type(self.value) is type(other.value)
        return is_open or comparing.same(self.value, other.value)
