"""What a solve leaves in its copy of a function's closure. `core/rebuilt.py` has the policy."""

from __future__ import annotations

from types import FunctionType

import numpy as np

from gradrules.core.copying import Copier
from gradrules.core.reachable import MISSING, Reachable, load, store
from gradrules.core.rebuilt import assign, changed_keys, is_count, parts_of, tell_if_read
from gradrules.core.snapshots import identical


class Leftovers:
    def __init__(self, reachable: Reachable, copier: Copier) -> None:
        """Before the solve, once `copier` has made its copies."""
        self._reachable, self._copier = reachable, copier
        self._variables = [
            (place, key, load(copy, key))
            for holder, place, key, _ in reachable.references
            if type(holder) is FunctionType and place is not holder
            if (copy := copier.copy_of(place)) is not place
        ]
        self._holders = [
            (holder, parts_of(copy))
            for holder in {id(x): x for x in (*reachable.containers, *reachable.objects)}.values()
            if type(copy := copier.copy_of(holder)) is type(holder) and copy is not holder
        ]

    def pass_back(self, culprit: str) -> None:
        copy_of = self._copier.copy_of
        lost: list[object] = []
        written: list[object] = [
            array
            for array in self._reachable.arrays
            if type(copy_of(array)) is np.ndarray and not identical(copy_of(array), array)
        ]
        for place, key, before in self._variables:
            if (now := load(copy_of(place), key)) is not before:
                if is_count(before, now):
                    store(place, key, now)
                else:
                    lost.append(key)
        for holder, parts in self._holders:
            present = parts_of(copy_of(holder))
            for key in changed_keys(parts, present):
                is_new_item = type(key) is int and key not in parts
                if not is_new_item and is_count(parts.get(key, MISSING), present.get(key)):
                    assign(holder, key, present[key])
                elif type(key) is str:
                    lost.append(key)
                else:
                    written.append(holder)
        ids = set(map(id, written))
        names = [key for _, _, key, value in self._reachable.references if id(value) in ids]
        tell_if_read([*lost, *names], culprit)
