"""Noting what a function reads while it is traced.

Rewritten code reports each variable that it loads. What such a load gives is *outside*, and so is
whatever is then taken from that. All other objects were made in the call, and need no care.

A float or an array that is followed becomes an input. Anything that goes where no one reports
what is done with it is *fixed*: the trace holds only while all of it stays as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradrules.callstack import PACKAGE, package_of, user_site
from gradrules.core.forms import is_sparse
from gradrules.core.levels import Box
from gradrules.core.ownership import has_users_code, is_users
from gradrules.core.reachable import MISSING, attributes_of, instance_dict, load, slots_of
from gradrules.core.values import is_placeholder
from gradrules.program.ir import Var
from gradrules.program.outside import comparing, contents
from gradrules.program.outside.reads import (
    Care,
    Place,
    Read,
    attribute,
    item,
    itself,
    keys,
    outline,
    override,
)
from gradrules.program.tracer import Tracer

_BULKY = 1024  # elements
_INERT_BASES = ("builtins", "abc", "typing", "types", "argparse")


class Reader:
    def __init__(
        self,
        tracer: Tracer,
        follows: bool,
        earlier: Iterable[Read],
        promoted: set[str] | None,
    ) -> None:
        """`earlier` is what other traces read, which this one is shown in place of the present.

        Arrays by the `promoted` names are followed. If it is None, nothing becomes an input.
        """
        self.tracer, self.follows, self.promoted = tracer, follows, promoted
        self.reads: dict[object, Read] = {}  # by place
        self.known: dict[int, Read] = {}  # the outside objects, and what stands for them, by id
        # The items (or None) and the attributes of each container and object, when it was met.
        self.before: dict[Read, Any] = {}
        self.boxes: dict[Read, Any] = {}
        self.variables: list[Var] = []  # of the boxes, before any write
        self.born: dict[int, CellType] = {}  # the cells of this call's own variables
        self.followed_cells: set[int] = set()
        self.earlier = {r.place.identity: r for r in earlier if r.care is not Care.FOLLOWED}
        self.functions_handed: list[object] = []  # to code that may call them unseen
        self.functions_run: dict[FunctionType, None] = {}  # in order
        self._plain: dict[Read, object] = {}  # a copy, of a container that holds only plain data
        self.fixed: dict[Read, int] = {}  # and whether deeply
        self.obstacle = ""  # why no replay could do what this call did

    def obstruct(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def follows_at(self, place: Place, parent: Read | None) -> bool:
        """Whether a replay must follow what is at a place, as it does all inside an argument."""
        return self.follows or (
            parent.follows if parent else id(place.holder) in self.followed_cells
        )

    def root(self, value: object, name: str, follows: bool | None = None) -> Read:
        """An outside object that is itself a constant of the trace."""
        return self.known.get(id(value)) or self.add(
            name, Place(itself, value, None), value, None, follows
        )

    def note_run(self, function: FunctionType) -> None:
        """What a function does has gone into the trace, or may have."""
        if has_users_code(function) and not is_installed(function.__globals__):
            self.functions_run[function] = None

    def holder(self, value: object) -> Read | None:
        """The read that gave a value, if it is outside."""
        if (found := self.known.get(id(value))) is None and contents.is_namespace(value):
            return self.root(value, value.__name__)  # type: ignore[attr-defined]
        return found

    def read(self, name: str, place: Place, parent: Read | None = None, seen: bool = True) -> Any:
        """What to give the function for a place. Without `seen`, it will look for itself."""
        value = place.load()
        if (found := self.reads.get(place.identity)) is None:
            if self.is_own(place, parent, value) or isinstance(value, Box):
                return value
            found = self.add(name, place, value, parent, None, seen)
        elif self.is_own(place, parent, value):
            return value
        return found.shown

    def is_own(self, place: Place, parent: Read | None, value: object) -> bool:
        """Whether the function itself has put this value there."""
        if parent is None or (before := self.before.get(parent)) is None:
            return False
        if place.loader is attribute:
            is_stored = place.key in (instance_dict(place.holder) or slots_of(place.holder))
            return is_stored and before[1].get(place.key, MISSING) is not value
        if place.loader is not item or before[0] is None or item(before[0], place.key) is value:
            return False
        if isinstance(place.holder, list):  # which item that is depends on the list's length
            self.form(parent)
        return True

    def add(
        self,
        name: str,
        place: Place,
        value: object,
        parent: Read | None,
        follows: bool | None,
        seen: bool = False,
    ) -> Read:
        """Note a new read. If `follows` is None, it depends on where the place is."""
        if follows is None:
            follows = self.follows_at(place, parent)
        is_spread = parent is not None and (
            parent.care is Care.SPREAD or _is_costly(parent.value, place)
        )
        care = Care.FOLLOWED if follows else Care.SPREAD if is_spread else Care.WATCHED
        read = Read(name, user_site(), place, parent, care, follows, value, value)
        read.is_unseen = not seen
        self.reads[place.identity] = read
        if seen and not follows and (old := self.earlier.get(place.identity)) is not None:
            self._show_earlier(read, old)
        if parent is not None:
            parent.raise_care(care)
        if contents.is_atom(read.value) or read.value is MISSING or place.loader in (keys, outline):
            read.is_fixed = not (seen and follows and self._make_input(read))
        elif (first := self.known.get(id(read.value))) is not None:
            self._join(read, first)
        else:
            self.known[id(read.value)] = read
            self._meet(read, seen)
        return read

    def _show_earlier(self, read: Read, old: Read) -> None:
        """All traces of a function must agree on what is not followed, even if it has changed."""
        if (first := old.same_as or old).is_current() and old.value is read.value:
            return
        if first.kept is None or not contents.is_data(old.value):
            read.value = read.shown = old.value
        else:
            read.value, read.kept, read.shown = old.value, first.kept, first.kept.copy()
        read.is_earlier = True

    def _join(self, read: Read, first: Read) -> None:
        """One object, by two ways. If either is followed, all that was read through it is."""
        read.same_as, read.shown = first, first.shown
        if read.follows and not first.follows:
            inside = {first}
            for each in self.reads.values():
                if each is first or each.parent in inside:
                    inside.add(each)
                    each.follows = True
                    each.raise_care(Care.FOLLOWED)
        first.raise_care(read.care)
        if first.follows:
            read.raise_care(Care.FOLLOWED)

    def _make_input(self, read: Read) -> bool:
        numbers = None if self.promoted is None else comparing.numbers_of(read.value)
        if numbers is None:
            return False
        if type(numbers) is np.ndarray:
            is_writable = numbers is read.value and numbers.flags.writeable
            (numbers := numbers.copy("K")).setflags(write=is_writable)
        box = self.boxes[read] = self.tracer.input(numbers)
        self.variables.append(box._node)
        read.is_input, read.shown = True, comparing.with_numbers(read.value, box)
        self.known[id(read.shown)] = read
        read.raise_care(Care.FOLLOWED)
        return True

    def _meet(self, read: Read, seen: bool) -> None:
        value = read.value
        kind = type(value)
        if contents.is_data(value) and not contents.is_table(value):
            self._meet_data(read, seen)
        elif contents.is_container(value) or contents.is_record(value):
            self._meet_holder(read)
        else:
            read.is_fixed = not contents.is_table(value) and not contents.is_generator(value)
            if is_of_library(value):
                self.fix(read, deep=True)
            self._meet_members(read)
        for label, part in fixed_parts(value):
            if not contents.is_atom(part):
                self.root(part, label or read.name, read.follows)
        if kind is FunctionType and read.follows:
            self.followed_cells.update(map(id, value.__closure__ or ()))
        self.met(read)

    def met(self, read: Read) -> None:
        """Hear of a new outside object."""

    def _meet_data(self, read: Read, seen: bool) -> None:
        if read.kept is None:
            # Work on large data that never changes, such as a factorisation, is better done once.
            waits = not self.follows and _is_bulky(read.value)
            is_input = seen and ((read.follows and not waits) or read.name in (self.promoted or ()))
            read.is_deferred = seen and read.follows and not is_input
            is_filled = _is_filled(read.value)
            read.is_fixed = is_filled or not (is_input and self._make_input(read))
            if not is_filled and (read.is_fixed or type(read.value) is not np.ndarray):
                read.kept = comparing.keep(read.value)
        else:
            read.is_fixed = True
        self.known[id(read.shown)] = read
        self._meet_members(read)
        if isinstance(read.value, np.ndarray) and is_users(type(read.value)):
            for name in instance_dict(read.value) or ():
                self.attribute(read, read.value, name, seen=False)

    def _meet_members(self, read: Read) -> None:
        for member in contents.members(read.value):
            self.root(member, f"an item of {read.name}", read.follows)

    def _meet_holder(self, read: Read) -> None:
        value = read.value
        items = contents.items_of(value) if contents.is_container(value) else None
        self.before[read] = items, attributes_of(value)
        self._meet_members(read)
        bases = [b for b in type(value).__mro__ if not is_users(b)]
        if items is None and any(package_of(base) not in _INERT_BASES for base in bases):
            self.fix(read, deep=True)  # the methods of a library's class read it unseen
        elif unread := contents.unread_methods(value.__class__):
            read.is_fixed = items is None
            self.functions_handed += [*unread, value]

    def attribute(self, holder: Read, owner: object, name: str, seen: bool = True) -> object:
        """MISSING for a method, a property, or what is not there."""
        if contents.is_table(owner):
            is_column = name in owner.columns and not hasattr(type(owner), name)
            return self.item(holder, owner, name) if is_column else MISSING
        label = f"{holder.name}.{name}"
        if type(owner) is ModuleType:
            return self.variable(label, Place(load, vars(owner), name), seen)
        if (value := attribute(owner, name)) is MISSING:
            if hasattr(type(owner), name):
                self._method(holder, owner, name)
                return MISSING
            if hasattr(type(owner), "__getattr__"):
                if contents.is_container(owner):  # it may give an item for an attribute
                    self.fix(holder, deep=False)
                return MISSING
        holder.is_opened |= value is not MISSING and isinstance(owner, tuple)
        return self.read(label, Place(attribute, owner, name), holder, seen)

    def _method(self, holder: Read, owner: object, name: str) -> None:
        """Another object may have one of its own, and a class may be given a new one."""
        base = next((base for base in type(owner).__mro__ if name in vars(base)), None)
        method = None if base is None else vars(base)[name]
        if type(method) is not FunctionType or is_installed(method.__globals__) or method.__dict__:
            return
        if holder.follows and instance_dict(owner) is not None:
            self.read(f"{holder.name}.{name}", Place(override, owner, name), holder, seen=False)
        if (place := Place(load, base, name)).identity not in self.reads:
            self.add(method.__qualname__, place, method, None, None)

    def variable(self, name: str, place: Place, seen: bool = True) -> object:
        """A global, or a variable of a closure."""
        value: Any = place.load()
        if value is MISSING or type(value) is ModuleType or id(place.holder) in self.born:
            return value
        if callable(value) and type(place.holder) is dict and is_installed(place.holder):
            if type(value) is FunctionType:  # no one redefines it, but it may have defaults
                self.root(value, name)
                return value
            if isinstance(value, (type, BuiltinFunctionType)):
                return value
        return self.read(name, place, None, seen)

    def item(self, holder: Read, container: object, key: object, seen: bool = True) -> object:
        holder.is_opened |= seen
        return self.read(f"{holder.name}[{key!r}]", Place(item, container, key), holder, seen)

    def form(self, holder: Read) -> None:
        """The function has seen how long a container is, or what its keys are."""
        if (place := Place(keys, holder.value, None)).identity not in self.reads:
            before = self.before[holder][0] if holder in self.before else holder.value
            self.add(holder.name, place, keys(before, None), holder, None)

    def is_itemised(self, holder: Read) -> bool:
        """Whether reading a container's items one by one is worth it."""
        items = self.before[holder][0]
        is_long = len(items) > contents.MANY
        if holder not in self._plain:
            values = items.values() if type(items) is dict else items
            is_flat = all(map(contents.is_atom, values))
            self._plain[holder] = (
                items if is_flat else comparing.plain_data(items) if is_long else None
            )
        return self._plain[holder] is None or (holder.follows and not is_long)

    def fix(self, first: Read, deep: bool) -> None:
        """Make the trace depend on all that a value holds. With `deep`, on attributes too."""
        waiting = [first]
        while waiting:
            read = waiting.pop()
            if self.fixed.get(read := read.same_as or read, -1) < deep:
                self.fixed[read] = deep
                found = [self.reads.get(place.identity) for place in self._fix_one(read, deep)]
                waiting += filter(None, found)

    def _fix_one(self, read: Read, deep: bool) -> Iterator[Place]:
        """Yields the places inside."""
        value, (items, attributes) = read.value, self.before.get(read, (None, None))
        read.is_fixed |= items is None
        if contents.is_data(value):
            if read.kept is None and not _is_filled(value):
                read.kept = comparing.keep(value)
        elif items is not None and not self.is_itemised(read):
            read.is_fixed, read.kept = True, self._plain[read]
        elif items is not None:
            self.form(read)
            for key in items if type(items) is dict else range(len(items)):
                self.item(read, value, key, seen=False)
                yield Place(item, value, key)
        elif deep and type(value) is FunctionType and has_users_code(value):
            self.functions_handed.append(value)
        elif deep and (attributes is not None or is_of_library(value)):
            for name in _data_attributes(value):
                self.attribute(read, value, name, seen=False)
                yield Place(attribute, value, name)
        if deep:
            yield from (Place(itself, part, None) for _, part in fixed_parts(value))


def fixed_parts(value: Any) -> list[tuple[str, object]]:
    """What a callable was made of, each with its name if it has one."""
    kind = type(value)
    if kind is MethodType:
        return [("self", value.__self__), ("", value.__func__)]
    if kind is BuiltinFunctionType:
        return [] if isinstance(value.__self__, ModuleType) else [("", value.__self__)]
    if issubclass(kind, functools.partial):
        bound = [("an argument of a partial", each) for each in value.args]
        return [("", value.func), *bound, *value.keywords.items()]
    if kind is FunctionType and has_users_code(value):
        code, defaults = value.__code__, value.__defaults__ or ()
        names = code.co_varnames[: code.co_argcount][::-1]
        return [*zip(names, defaults[::-1], strict=False), *(value.__kwdefaults__ or {}).items()]
    is_wrapper = kind is FunctionType or package_of(kind) in (PACKAGE, "functools")
    inner = (instance_dict(value) or {}).get("__wrapped__") if is_wrapper else None
    return [] if inner is None else [("", inner)]


def is_of_library(value: object) -> bool:
    is_array_library = package_of(type(value)) in ("numpy", "scipy")
    return is_array_library and not (contents.is_generator(value) or type(value) is np.memmap)


def _data_attributes(value: object) -> list[str]:
    """The attributes to watch. A library's methods keep private flags and counts, so not those."""
    own = attributes_of(value)
    if is_of_library(value):
        return [
            name
            for name, part in own.items()
            if (not callable(part) or package_of(type(part)) == "scipy")
            and (type(part) in contents.FLOATS or not contents.is_atom(part) or name[0] != "_")
        ]
    shared = [name for base in type(value).__mro__ if is_users(base) for name in vars(base)]
    return [name for name in (*own, *shared) if type(name) is str and not name.startswith("__")]


def _is_costly(holder: object, place: Place) -> bool:
    if place.loader is item:
        return contents.is_table(holder) or contents.count(holder) > contents.MANY
    return place.loader is attribute and is_of_library(holder)


def _is_bulky(value: Any) -> bool:
    return (is_sparse(value) or type(value) is np.ndarray) and value.size > _BULKY


def _is_filled(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_placeholder(value)


def is_installed(scope: dict[str, object]) -> bool:
    return "-packages" in str(scope.get("__file__"))
