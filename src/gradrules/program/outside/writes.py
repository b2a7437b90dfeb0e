"""What a prepared function assigns to outside of itself, done again after each replay."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from types import CellType
from typing import Any, Literal, NamedTuple

import numpy as np

from gradrules.core.containers import Blank, Structure, flatten, open_container
from gradrules.core.forms import DICTS, SEQUENCES, form_of
from gradrules.core.levels import Box, concrete
from gradrules.core.reachable import MISSING, attributes_of, store
from gradrules.core.registering import Registered
from gradrules.errors import ArgumentError
from gradrules.program.outside.reads import Loader, Place, Read, attribute, item

# The further results of a program, by id and with their positions. One that is stored twice is one.
Outputs = dict[int, tuple[int, object]]


@dataclass(eq=False, slots=True)
class Assignment:
    """A place that the function assigns to, or has declared that it may."""

    place: Place
    parent: Read | None
    old: object
    is_followed: bool
    is_done: bool = False
    # A counter, to which the function only adds, is not something that it reads. An augmented
    # assignment loads it, and then stores it.
    is_counter: bool = False
    phase: Literal["loading", "storing", None] = None


def put(place: Place, value: object) -> None:
    """Store a value, or delete what is there if it is MISSING. None of the user's code runs."""
    loader, holder, key = place
    if value is not MISSING and loader is item:
        holder[key] = value
    elif value is not MISSING:
        store(holder, key, value)
    elif place.load() is not MISSING:
        if type(holder) is CellType:
            del holder.cell_contents
        elif loader is attribute:
            (type if isinstance(holder, type) else object).__delattr__(holder, key)
        else:
            del holder[key]


class Held(Blank):
    """In a template, an outside object: it is stored as itself, and not as a copy."""

    def __init__(self, position: int) -> None:
        self.position = position  # among what a replay gathers


class Template(NamedTuple):
    """A value with gaps for the program's results."""

    structure: Structure
    leaves: list[object]
    gaps: dict[int, tuple[int, type | None]]  # each with its result, and Python's type for that

    @staticmethod
    def of(value: object, outputs: Outputs) -> Template:
        """Its arrays and traced numbers are added to `outputs`."""
        leaves, structure = flatten(value)
        gaps: dict[int, tuple[int, type | None]] = {}
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Box) or type(leaf) is np.ndarray:
                kind = type(concrete(leaf))
                position = outputs.setdefault(id(leaf), (len(outputs), leaf))[0]
                gaps[i] = position, kind if kind in (float, complex, int, bool) else None
                leaves[i] = None
        return Template(structure, leaves, gaps)

    def filled(self, results: Sequence[object], gathered: Sequence[object]) -> Any:
        leaves = [gathered[x.position] if type(x) is Held else x for x in self.leaves]
        for i, (position, kind) in self.gaps.items():
            leaves[i] = results[position] if kind is None else kind(results[position])
        return self.structure.build(leaves)


class Effect(NamedTuple):
    """One change, to `place`. With a `holder`, that is looked up at each call instead."""

    action: Literal["store", "add", "append", "fill"]
    holder: int | None  # among what a replay gathers, or among the containers of the arguments
    place: Place
    value: Template
    is_of_argument: bool = False


def apply_effects(
    effects: Sequence[Effect],
    results: Sequence[object],
    gathered: Sequence[Any],
    arguments: object,
    was_traced: bool = False,
) -> None:
    """A call that `was_traced` has added and appended itself, but its other changes hold copies."""
    containers: list[object] = []
    for action, holder, place, template, is_of_argument in effects:
        value = template.filled(results, gathered)
        if was_traced and action in ("add", "append") and not is_of_argument:
            continue
        if is_of_argument:
            containers = containers or containers_in(arguments)
        if holder is not None:
            place = place._replace(holder=(containers if is_of_argument else gathered)[holder])
        if action == "append":
            place.holder.append(value)
        elif action == "fill":
            place.holder[...] = value
        else:
            put(place, value if action == "store" else place.load() + value)


def assigns_into_shared(
    effects: Sequence[Effect], arguments: object, outside: Container[int]
) -> bool:
    """Whether an argument's container that is assigned into is also reached in another way."""
    written = {effect.holder or 0 for effect in effects if effect.is_of_argument}
    found = list(map(id, containers_in(arguments))) if written else []
    return any(found.count(found[i]) > 1 or found[i] in outside for i in written)


def containers_in(value: object) -> list[Any]:
    found, waiting = [], [value]
    while waiting:
        if (opened := open_container(container := waiting.pop())) is not None:
            found.append(container)
            waiting += opened[1]
    return found


class ArgumentContainers:
    """The function gets copies of the containers among its arguments, and may assign into them."""

    def __init__(self, arguments: object) -> None:
        self._before = [(each, _parts(each)) for each in containers_in(arguments)]

    def effects(self, template: Callable[[object], Template]) -> Iterator[Effect]:
        for position, (container, old) in enumerate(self._before):
            new, is_list = _parts(container), type(container) is list
            if is_list and len(new) < len(old):
                raise ArgumentError(
                    "a prepared function removed an item from a list that it was given, which a "
                    "replay cannot do. Work on a copy of the list, and return that."
                )
            for key in old | new:
                if (value := new.get(key, MISSING)) is not old.get(key, MISSING):
                    action: Any = "append" if is_list and key not in old else "store"
                    place = Place(_loader(container), None, key)
                    yield Effect(action, position, place, template(value), is_of_argument=True)

    def restore(self) -> None:
        """Those that held no inputs are the caller's own, and the effects are still to come."""
        for container, old in self._before:
            if type(container) is list:
                container[:] = old.values()
            elif not isinstance(container, tuple):
                for key, value in (dict.fromkeys(new := _parts(container), MISSING) | old).items():
                    if value is not new.get(key, MISSING):
                        put(Place(_loader(container), container, key), value)


def _loader(container: object) -> Loader:
    return item if form_of(type(container)) in (SEQUENCES, DICTS) else attribute


def _parts(container: object) -> dict[object, object]:
    if type(form_of(type(container))) is Registered:
        return dict(attributes_of(container).items())
    names, parts = open_container(container) or (None, ())
    return dict(enumerate(parts) if names is None else zip(names, parts, strict=True))
