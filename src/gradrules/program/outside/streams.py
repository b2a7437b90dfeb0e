"""Outside objects that advance when they are used: generators, iterators, queues and files.

A replay draws again from a generator that is followed. Any other use of a followed stream is an
obstacle to replaying, and the use of one that is not followed is *frozen* into the trace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.callstack import Site, user_site
from gradrules.core.containers import flatten
from gradrules.core.values import Function
from gradrules.program.ir import Var, is_traceable
from gradrules.program.outside import contents
from gradrules.program.outside.draws import Draw, global_generators, same_state, set_state, state_of
from gradrules.program.outside.reader import Reader
from gradrules.program.outside.reads import Read, itself


class Streams:
    """Those that one trace has met."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.draws: list[Draw] = []  # that a replay makes again
        self.generators: list[Read] = []  # of each of those
        self.drawn: list[Var] = []  # the inputs that they give
        self.frozen: dict[Site, tuple[Read, str]] = {}  # with words for what the function does
        self._first_states: dict[Read, object] = {}
        # A generator whose state is no longer the last one seen has had a draw that was not seen.
        self._last_states: dict[Read, object] = {}
        self._seeded: set[Read] = set()  # by the function, so each call draws the same
        self._drawn_by_rules: set[Read] = set()

    def meet(self, read: Read) -> None:
        """Hear of a new outside object, which may be a stream."""
        if contents.is_generator(read.value):
            self._first_states[read] = self._last_states[read] = state_of(read.value)
        elif contents.is_iterator(read.value) and not contents.is_record(read.value):
            self._advances(read, "takes items from the iterator", read.site)

    def _advances(self, read: Read, doing: str, site: Site) -> None:
        """The function does something to a stream that no replay will do."""
        if read.follows:
            self._reader.obstruct(f"at {site} it {doing} {read.name}")
        elif read not in self._seeded:
            self.frozen.setdefault(site, (read, f"{doing} {read.name}"))

    def draw(
        self, read: Read, method: Function, args: Sequence[object], kwargs: dict[str, object]
    ) -> Any:
        """A call of a generator's method, on plain values."""
        name = method.__name__
        is_seeding = name in ("seed", "set_state", "setstate")
        if name in ("get_state", "getstate"):
            return method(read.value, *args, **kwargs)
        if not read.follows:
            self._last_states[read] = None  # whatever else draws from it, the verdict is the same
            if not is_seeding:
                self._advances(read, "draws from", user_site())
            elif any(x is not None for x in (*args, *kwargs.values())):
                self._seeded.add(read)
            return method(read.value, *args, **kwargs)
        self._find_unseen_draw(read)
        draw = Draw.of(len(self.generators), method, args, kwargs)
        result = method(read.value, *args, **kwargs)
        self._last_states[read] = state_of(read.value)
        if self._reader.promoted is None or "out" in kwargs or name in ("set_state", "setstate"):
            self._advances(read, f"calls {name} of", user_site())
        elif not (is_seeding or is_traceable(result)) or not _holds_numbers((args, kwargs)):
            self._advances(read, f"calls {name} on objects, with", user_site())
        else:
            self.generators.append(read)
            self.draws.append(draw)
            if not is_seeding:
                result = self._reader.tracer.input(result)
                self.drawn.append(result._node)
        return result

    def note_unseeded(self, generator: object) -> None:
        """The function has made a generator from the system's entropy."""
        read = self._reader.root(generator, "a generator with no seed")
        if not hasattr(generator, "uniform"):  # its own draws are not seen
            self._advances(read, "draws from", read.site)

    def note_channel(self, read: Read) -> None:
        """The function calls a method of a queue or a file."""
        if read.follows:
            self._advances(read, "reads from or writes to", user_site())

    def note_reached_by_rules(self, ids: Container[int]) -> None:
        """Code that a replay calls can reach the objects with these ids."""
        self._drawn_by_rules.update(read for read in self.generators if id(read.value) in ids)

    @contextlib.contextmanager
    def excusing_draws(self) -> Iterator[None]:
        """Around code that a replay calls again, or whose result does not depend on its draws."""
        self._find_unseen_draws()
        try:
            yield
        finally:
            self._find_unseen_draws(excused=True)

    def _find_unseen_draws(self, excused: bool = False) -> None:
        for read in self._first_states:
            self._find_unseen_draw(read, excused)

    def _find_unseen_draw(self, read: Read, excused: bool = False) -> None:
        last = self._last_states[read]
        if last is not None and not same_state(now := state_of(read.value), last):
            self._last_states[read] = now
            if not excused:
                self._advances(read, "has code that is not followed draw from", read.site)
            elif read.follows:
                self._drawn_by_rules.add(read)

    def finish(self) -> None:
        """When the function has returned."""
        self._find_unseen_draws()
        for read in self._drawn_by_rules.intersection(self.generators):
            # A replay makes all its own draws first, so their order would change.
            self._reader.obstruct(f"both it and a primitive draw from {read.name}")
        for site, (read, _) in list(self.frozen.items()):
            first = self._first_states.get(read)
            if first is not None and same_state(state_of(read.value), first):
                if read.place.loader is not itself or read.name in global_generators():
                    del self.frozen[site]  # it has put the state back

    def undo(self) -> None:
        for read, state in self._first_states.items():
            set_state(read.value, state)


def _holds_numbers(value: object) -> bool:
    leaves = flatten(value)[0]
    return all(contents.is_atom(x) or isinstance(x, (np.ndarray, type, np.dtype)) for x in leaves)
