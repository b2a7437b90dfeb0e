"""What a function does besides returning: drawing random numbers, and changing what it reaches."""

from __future__ import annotations

import os
import queue
import random
import sys
from types import FunctionType, ModuleType
from typing import Any

from gradrules.arrays.views import ArrayBox, write
from gradrules.callstack import PACKAGE, package_of
from gradrules.core.mentions import mentions
from gradrules.core.ownership import has_users_code
from gradrules.core.reachable import Reachable, attributes_of, instance_dict
from gradrules.core.values import Function, is_placeholder
from gradrules.custom.items import Contents
from gradrules.custom.watch import Watch
from gradrules.program.outside.draws import global_generators, same_state, set_state, state_of

# Code that mentions one of these may make a generator, or draw from the operating system.
_MAKERS = frozenset(
    "default_rng Generator RandomState SeedSequence Random SystemRandom urandom secrets uuid4 "
    "qmc".split()
)
_DRAWS = frozenset({"random", "rvs"})  # a run for all members would most likely be thrown away


class Effects:
    """The state of all that a function can reach, from before a run that may be thrown away.

    If effects `are_sure`, or could not be seen or undone, nothing is kept: make no such run.
    """

    def __init__(self, function: Function) -> None:
        self._reachable = reachable = Reachable(function)
        values = [value for *_, value in reachable.references]
        self.are_sure = (
            any(map(_is_used_up, values))
            or _mentions_any(reachable, _DRAWS)
            or may_make_generator(reachable)
            or self.has_placeholder
        )
        if self.are_sure:
            return
        self._watch = Watch(function, (), again=True)
        self._watch.overlook_ours()
        self._new_names = _NewNames(reachable)
        self._containers = list(map(Contents.of, reachable.containers))  # logs too
        self._generators = [(each, state_of(each)) for each in global_generators().values()]
        boxes = [x for x in values if issubclass(type(x), ArrayBox) and x._is_live()]
        self._boxes = [(x, x._root._version, x._snapshot()) for x in boxes]

    @property
    def has_placeholder(self) -> bool:
        """Whether `overdub` has filled one of the arrays, whose contents are then out of sight."""
        return any(map(is_placeholder, self._reachable.arrays))

    def undo(self) -> bool:
        """Put the state back. Returns whether anything had changed."""
        changed = [past for past in self._containers if past.has_changed()]
        drawn = [pair for pair in self._generators if not same_state(pair[1], state_of(pair[0]))]
        written = [(x, old) for x, version, old in self._boxes if x._root._version != version]
        has_changed = self._watch.rewind() | self._new_names.delete()
        for past in changed:
            past.put_back()
        for generator, state in drawn:
            set_state(generator, state)
        for x, old in written:
            write(x, ..., old)
        return bool(has_changed or changed or drawn or written or self.has_placeholder)


class _NewNames:
    """Attributes and globals that do not exist yet, which a `Watch` of variables cannot see.

    Only those that users' code could tell count. Others are caches, or modules that were imported.
    """

    def __init__(self, reachable: Reachable) -> None:
        code = [(f, mentions(f.__code__)) for f in reachable.functions if has_users_code(f)]
        self._mentions = [names for _, names in code]
        self._globals = [
            (f.__globals__, name)
            for f, names in code
            if names.assigns_globals
            for name in names.assigned
            if name not in f.__globals__
        ]
        owners = [x for x in reachable.objects if package_of(type(x)) != PACKAGE]
        owners += [f for f, _ in code if not f.__dict__]  # the walk counts the others as objects
        self._owners = [(owner, _attribute_names(owner)) for owner in owners]

    def delete(self) -> bool:
        """Returns whether there were any."""
        new_globals = [(scope, name) for scope, name in self._globals if name in scope]
        new_attributes = [
            (owner, name)
            for owner, before in self._owners
            for name in _attribute_names(owner) - before
            if self._counts(owner, f".{name}")
        ]
        for scope, name in new_globals:
            scope.pop(name, None)
        for owner, name in new_attributes:
            _delete_attribute(owner, name)
        return bool(new_globals or new_attributes)

    def _counts(self, owner: object, attribute: str) -> bool:
        is_instance = not issubclass(type(owner), (FunctionType, ModuleType, type))
        return any(
            attribute in names.assigned
            or (is_instance and (names.reflects or attribute in names.loaded))
            for names in self._mentions
        )


def _attribute_names(owner: object) -> set[str]:
    return set(vars(owner) if issubclass(type(owner), type) else attributes_of(owner))


def _delete_attribute(owner: Any, name: str) -> None:
    """Past any `__delattr__` of the user's, as a frozen dataclass has."""
    if issubclass(type(owner), type):
        type.__delattr__(owner, name)
    elif name in (attributes := instance_dict(owner) or {}):
        del attributes[name]
    else:
        object.__delattr__(owner, name)  # a slot


def may_make_generator(reachable: Reachable) -> bool:
    """One that is made during a call may have no seed, and no one else sees its state.

    So it is found from the code: by its maker's name, or by the maker itself under another name.
    """
    makers = [os.urandom, getattr(sys.modules.get("numpy.random"), "default_rng", os.urandom)]
    kinds = _generator_classes()

    def is_maker(value: Any) -> bool:
        if issubclass(type(value), type):  # isinstance could run a proxy's code
            return issubclass(value, kinds)
        return any(value is maker for maker in makers)

    values = (value for *_, value in reachable.references)
    return _mentions_any(reachable, _MAKERS) or any(map(is_maker, values))


def _mentions_any(reachable: Reachable, names: frozenset[str]) -> bool:
    spellings = names | {f".{name}" for name in names}
    return any(not spellings.isdisjoint(mentions(f.__code__).loaded) for f in reachable.functions)


def _generator_classes() -> tuple[type, ...]:
    """Those of the modules that have been imported."""
    kinds: tuple[type, ...] = (random.Random,)
    if (module := sys.modules.get("numpy.random")) is not None:
        kinds += (module.Generator, module.RandomState, module.BitGenerator, module.SeedSequence)
    if (engine := getattr(sys.modules.get("scipy.stats.qmc"), "QMCEngine", None)) is not None:
        kinds += (engine,)
    return kinds


def _is_used_up(value: object) -> bool:
    """Whether it is an iterator, a queue or a random generator."""
    owner = getattr(value, "__self__", None) if callable(value) else None
    if any(x is each for x in (value, owner) for each in global_generators().values()):
        return False  # each of SciPy's distributions holds one, so only its state can tell
    kind, kinds = type(value), (queue.Queue, queue.SimpleQueue, *_generator_classes())
    return hasattr(kind, "__next__") or issubclass(kind, kinds) or issubclass(type(owner), kinds)
