"""Telling whether anything that a function can reach has changed.

A log that is only appended to is no state, and neither is a tally that is only added to.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import io
import random
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from gradrules.callstack import PACKAGE, package_of
from gradrules.core.mentions import mentions, nested_code
from gradrules.core.ownership import has_users_code
from gradrules.core.reachable import Reachable, instance_dict, load, store
from gradrules.core.snapshots import identical, snapshot
from gradrules.core.transformed import Transformed
from gradrules.custom.items import Contents
from gradrules.dispatch.wrappers import Primitive, all_rules
from gradrules.operators.effects import may_make_generator
from gradrules.program.outside.draws import global_generators, same_state, state_of

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


class State:
    """A record of the variables, items and memory that some roots reach, to compare with later."""

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots, reachable = roots, _with_rules(roots)
        self._functions = reachable.functions
        tallies = _tallies(reachable.functions)
        references = [
            (holder, place, key, value)
            for holder, place, key, value in reachable.references
            if place is None or not (key in tallies or package_of(type(holder)) == PACKAGE)
        ]
        tallied = [
            (place, key, value)
            for _, place, key, value in reachable.references
            if place is not None and key in tallies
        ]
        needed = {id(value) for *_, value in references} | set(map(id, roots))
        ignored = {id(value) for *_, value in tallied} - needed
        arrays = [*reachable.arrays, *[x for items in reachable.collections for x in items]]
        self._variables = [(place, key, x) for _, place, key, x in references if place is not None]
        self._contents = [Contents(c) for c in reachable.containers if id(c) not in ignored]
        self._arrays = [
            (np.asarray(array), snapshot(np.asarray(array)))
            for array in arrays
            if array.flags.writeable and not array.dtype.hasobject and id(array) not in ignored
        ]
        self._buffers = [(b, bytes(b)) for b in reachable.buffers if id(b) not in ignored]
        objects = [x for x in reachable.objects if not _is_code_or_ours(x)]
        self._sizes = [(d, len(d)) for d in map(instance_dict, objects) if d is not None]
        self._generators = [
            *global_generators().values(),
            *[x for x in objects if isinstance(x, _GENERATORS)],
        ]
        self._is_hidden = any(map(_hides_state, objects)) or may_make_generator(reachable)
        self._tallies = [(place, key) for place, key, _ in tallied]
        self._tally_containers = [c for c in reachable.containers if id(c) in ignored]

    def including(self, functions: Sequence[object]) -> State:
        """The present state, of these too."""
        new = [f for f in functions if not any(f is known for known in self._functions)]
        return State([*self._roots, *new]) if new else self

    def has_changed(self) -> bool:
        return (
            self._is_hidden
            or any(load(place, key) is not value for place, key, value in self._variables)
            or any(len(attributes) != size for attributes, size in self._sizes)
            or any(contents.has_changed() for contents in self._contents)
            or any(not identical(array, old) for array, old in self._arrays)
            or any(bytes(buffer) != old for buffer, old in self._buffers)
        )

    def put_back(self) -> bool:
        """Restore whatever can hold a box. Returns whether anything had changed."""
        if not self.has_changed():
            return False
        _restore(self._variables, self._contents)
        return True

    @contextlib.contextmanager
    def keeping_tallies(self) -> Iterator[None]:
        """Around a trace, which would add boxes to them."""
        variables = [(place, key, load(place, key)) for place, key in self._tallies]
        contents = list(map(Contents, self._tally_containers))
        try:
            yield
        finally:
            _restore(variables, contents)

    def draws(self) -> list[object]:
        """The states of the random generators, which others may use between two batches."""
        return list(map(state_of, self._generators))

    def has_drawn(self, before: list[object]) -> bool:
        return not all(map(same_state, before, self.draws()))


def _restore(variables: Sequence[tuple[Any, str, object]], contents: Sequence[Contents]) -> None:
    for place, key, value in variables:
        if load(place, key) is not value:
            store(place, key, value)
    for each in contents:
        each.put_back()


def _is_code_or_ours(value: object) -> bool:
    """Such an object gains attributes of gradrules' own."""
    return type(value) is FunctionType or package_of(type(value)) == PACKAGE


def _hides_state(value: object) -> bool:
    is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    return is_iterator or isinstance(value, random.SystemRandom)


def _with_rules(roots: Sequence[object]) -> Reachable:
    """What the roots reach, also through the rules and transformed functions among that."""
    known = {id(root): root for root in roots}
    while True:
        reachable = Reachable(*known.values(), watching=True)
        met = [*known.values(), *[value for *_, value in reachable.references]]
        seen = known.keys() | map(id, reachable.functions)
        if not (new := {id(f): f for x in met for f in _functions_in(x) if id(f) not in seen}):
            return reachable
        known |= new


def _functions_in(value: object) -> list[object]:
    """Those that the walk does not find in an object of ours."""
    if type(value) is Primitive:
        return [rule.function for rule in all_rules(value)]
    if issubclass(type(value), Transformed):
        return [part for part in (instance_dict(value) or {}).values() if callable(part)]
    return []


def _tallies(functions: Sequence[FunctionType]) -> set[str]:
    """The names that are only ever the target of a `+=`, so that no result depends on them."""
    codes = [f.__code__ for f in functions if has_users_code(f)]
    if any(mentions(code).reflects for code in codes):
        return set()
    uses = list(map(_targets_and_reads, codes))
    return set().union(*[targets for targets, _ in uses]).difference(*[reads for _, reads in uses])


@functools.lru_cache(maxsize=1024)
def _targets_and_reads(code: CodeType) -> tuple[set[str], set[str]]:
    """A load belongs to the target of a `+=` if it starts where that statement does."""
    targets, reads = set[str](), set[str]()
    for part in nested_code(code):
        instructions = [
            (i, None if not i.positions else (i.positions.lineno, i.positions.col_offset))
            for i in dis.get_instructions(part)
        ]
        sums = {at for i, at in instructions if i.argrepr == "+=" and at and at[1] is not None}
        for i, at in instructions:
            is_local = i.opname.startswith(("LOAD_FAST", "LOAD_CLOSURE", "LOAD_CONST"))
            if i.opname.startswith("LOAD") and not is_local and type(i.argval) is str:
                (targets if at in sums else reads).add(i.argval)
    return targets, reads
