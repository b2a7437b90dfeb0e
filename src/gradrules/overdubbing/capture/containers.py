"""Lists, dicts and objects in interpreted code, with what it has assigned laid over them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from gradrules.core.ownership import is_users
from gradrules.core.reachable import MISSING, attributes_of
from gradrules.overdubbing import reading
from gradrules.overdubbing.capture.state import (
    Capture,
    Either,
    Replan,
    Spot,
    Unsettled,
    may_be_missing,
)
from gradrules.overdubbing.syntax import runtime
from gradrules.program.outside import contents
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable

UNORDERED = "the keys of a dict, or their order, depend on the path"


class Items(tuple[Any, ...]):
    """Those of a list, where their number is known."""

    __slots__ = ()


def is_record(value: object) -> bool:
    """Whether it is an object that is no more than its attributes and its Python methods."""
    if type(value) is SimpleNamespace:
        return True
    bases = type(value).__mro__
    is_plain = all(is_users(base) or base.__module__ in ("abc", "typing") for base in bases[:-1])
    return len(bases) > 1 and is_plain and contents.is_record(value)


def is_outside(capture: Capture, value: object) -> bool:
    """Whether an object is older than the call that is being prepared."""
    return capture.outside.holder(value) is not None


def held(capture: Capture, spot: Spot, load: Callable[[], object]) -> Any:
    """What a spot holds. `load` asks the real object."""
    if spot in capture.values:
        if spot in capture.unread and may_be_missing(capture.values[spot]):
            capture.plan.reads.add(spot)
            raise Replan
        return capture.values[spot]
    if capture.birth(spot.holder):
        return MISSING
    if spot not in capture.originals:
        capture.originals[spot] = load()
    return capture.originals[spot]


def assign(capture: Capture, spot: Spot, value: object, peek: Callable[[], object]) -> None:
    """`peek` gives what the real object holds, which another path may leave there."""
    if not capture.birth(spot.holder) and spot not in capture.originals:
        capture.originals[spot] = peek()
    capture.assign(spot, value)


def assign_part(
    capture: Capture,
    spot: Spot,
    value: object,
    peek: Callable[[], object],
    load: Callable[[], object],
) -> None:
    """An attribute or a dict's item. Outside, what another path leaves there must be `load`ed."""
    holder = capture.outside.holder(capture.holders[spot.holder])
    if holder is None:
        return assign(capture, spot, value, peek)
    if spot in capture.plan.reads:
        load()
    if spot not in capture.originals:
        capture.unread.add(spot)
    elif not holder.follows:  # a replay leaves it out, so only a trace can tell that it happens
        capture.assign(spot._replace(kind="assigned"), True)
    capture.assign(spot, value)


def set_dict_item(capture: Capture, table: dict[Any, Any], key: object, value: object) -> None:
    spot = capture.spot(table, "item", key)
    others = [capture.values[spot._replace(key=x)] for x in _assigned(capture, table, "item")]
    if type(old := capture.values.get(spot)) is Either and may_be_missing(old) and others[1:]:
        if not is_outside(capture, table):
            raise Unsettled(UNORDERED)
    load = functools.partial(dict_item, capture, table, key)
    assign_part(capture, spot, value, lambda: table.get(key, MISSING), load)


def contents_of(capture: Capture, items: list[Any]) -> Any:
    """A list's `Items`, or its `Rows`."""
    return held(capture, capture.spot(items, "items"), lambda: Items(runtime.iterable(items)))


def items_of(capture: Capture, sequence: Any) -> tuple[Any, ...]:
    if type(sequence) is not list:
        return tuple(runtime.iterable(sequence))
    if type(found := capture.present(contents_of(capture, sequence))) is not Items:
        raise NeedsConstant("it takes apart a list that a loop has filled")
    return found


def new_list(capture: Capture, items: Any) -> list[Any]:
    new: list[Any] = capture.made([])
    capture.values[capture.spot(new, "items")] = Items(items)
    return new


def dict_item(capture: Capture, table: dict[Any, Any], key: object) -> Any:
    def load() -> object:
        return runtime.item(table, key) if key in runtime.searched(table) else MISSING

    return held(capture, capture.spot(table, "item", key), load)


def _assigned(capture: Capture, holder: object, kind: str) -> list[Any]:
    return [s.key for s in capture.values if s[:2] == (id(holder), kind) and not s.counts]


def dict_of(capture: Capture, table: dict[Any, Any]) -> dict[Any, Any]:
    keys = dict.fromkeys([*runtime.iterable(table), *_assigned(capture, table, "item")])
    return {key: dict_item(capture, table, key) for key in keys}


def whole_dict(capture: Capture, table: dict[Any, Any]) -> dict[Any, Any]:
    """For code that counts its keys, or runs over them."""
    parts = dict_of(capture, table)
    if any(map(may_be_missing, parts.values())):
        raise Unsettled(UNORDERED)
    return parts


def attribute_of(capture: Capture, owner: object, name: str) -> Any:
    """One that the object itself holds, or MISSING."""

    def load() -> object:
        if name in attributes_of(owner):
            found = reading.attribute_of(owner, name)
            return attributes_of(owner)[name] if found is MISSING else found
        return MISSING

    return held(capture, capture.spot(owner, "attribute", name), load)


def parts_of(capture: Capture, value: Any) -> dict[object, Any] | None:
    """Those of a container that can be built again from them."""
    kind: Any = type(value)
    if kind is list:
        found = contents_of(capture, value)
        return dict(enumerate(found)) if type(found) is Items else None
    if kind is tuple or kind is Items or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        is_ours = kind.__module__.startswith(__package__) and kind is not Items
        return None if is_ours else dict(enumerate(runtime.iterable(value)))
    if kind is dict:
        return {key: x for key, x in dict_of(capture, value).items() if x is not MISSING}
    if not is_record(value) or kind.__new__ not in (object.__new__, SimpleNamespace.__new__):
        return None
    names = dict.fromkeys([*attributes_of(value), *_assigned(capture, value, "attribute")])
    return {name: attribute_of(capture, value, name) for name in names}


def built(capture: Capture, kind: Any, parts: dict[object, Any]) -> Any:
    """A new container, whose parts only interpreted code can see."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts.values())
    if kind is list:
        return new_list(capture, parts.values())
    if hasattr(kind, "__del__"):
        raise Uncapturable(f"it makes a {kind.__name__}, which has a __del__")
    new = capture.made(kind.__new__(kind))
    for key, part in parts.items():
        capture.values[capture.spot(new, "item" if kind is dict else "attribute", key)] = part
    return new


def filled(shell: Any, parts: dict[object, Any]) -> Any:
    """A real container, given its parts."""
    if type(shell) is list:
        shell[:] = parts.values()
    elif type(shell) is dict:
        shell.update(parts)
    else:
        for name, part in parts.items():
            (setattr if type(shell) is SimpleNamespace else object.__setattr__)(shell, name, part)  # type: ignore[arg-type]
    return shell
