"""What a function does besides returning: drawing random numbers, and changing what it reaches."""

from __future__ import annotations

import random
import sys

from gradrules.arrays.views import ArrayBox, write
from gradrules.core.reachable import Reachable
from gradrules.core.values import Function, is_placeholder
from gradrules.custom.items import Contents
from gradrules.custom.watch import Watch
from gradrules.program.outside.draws import global_generators, same_state, set_state, state_of

# A generator that the function makes for itself leaves no other sign.
_DRAWING = frozenset({"random", "default_rng", "RandomState", "Random", "urandom", "rvs"})


class Effects:
    """The state of all that a function can reach, from before a run that may be thrown away."""

    def __init__(self, function: Function) -> None:
        self._reachable = reachable = Reachable(function)
        values = [value for *_, value in reachable.references]
        self.are_sure = (
            any(map(_is_used_up, values))
            or any(_DRAWING.intersection(f.__code__.co_names) for f in reachable.functions)
            or self.has_placeholder
        )
        if self.are_sure:
            return
        self._watch = Watch(function, (), again=True)
        self._watch.overlook_ours()
        self._containers = list(map(Contents.of, reachable.containers))  # logs too
        self._generators = [(each, state_of(each)) for each in global_generators().values()]
        boxes = [x for x in values if issubclass(type(x), ArrayBox) and x._is_live()]
        self._boxes = [(x, x._root._version, x._snapshot()) for x in boxes]

    @property
    def has_placeholder(self) -> bool:
        """Whether `overdub` has filled one of the arrays, whose contents are then out of sight."""
        return any(map(is_placeholder, self._reachable.arrays))

    def undo(self) -> bool:
        """Whether there were any."""
        changed = [past for past in self._containers if past.has_changed()]
        drawn = [pair for pair in self._generators if not same_state(pair[1], state_of(pair[0]))]
        written = [(x, old) for x, version, old in self._boxes if x._root._version != version]
        has_changed = self._watch.rewind()
        for past in changed:
            past.put_back()
        for generator, state in drawn:
            set_state(generator, state)
        for x, old in written:
            write(x, ..., old)
        return bool(has_changed or changed or drawn or written or self.has_placeholder)


def _is_used_up(value: object) -> bool:
    """Whether it is an iterator or a random generator."""
    kinds: tuple[type, ...] = (random.Random,)
    if (module := sys.modules.get("numpy.random")) is not None:
        kinds += (module.Generator, module.RandomState, module.BitGenerator, module.SeedSequence)
    owner = getattr(value, "__self__", None) if callable(value) else None
    if any(x is each for x in (value, owner) for each in global_generators().values()):
        return False  # each of SciPy's distributions holds one, so only its state can tell
    return hasattr(kind := type(value), "__next__") or any(
        issubclass(each, kinds) for each in (kind, type(owner))
    )
