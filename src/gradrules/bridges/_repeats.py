"""Each derivative runs a bridged function again, so it must give the same result again."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.levels import concrete
from gradrules.core.operands import is_number
from gradrules.core.snapshots import identical
from gradrules.core.telling import tell
from gradrules.custom.foreign import close
from gradrules.errors import user_site


class Repeats:
    """Compares the run that gave a value with the next that gives a derivative at that point."""

    def __init__(self, name: str) -> None:
        self._name, self._site = name, user_site()
        self._first: tuple[list[Any], list[Any]] | None = None

    def first(self, point: Sequence[object], outputs: Sequence[object]) -> None:
        self._first = _copies(point), _copies(outputs)

    def again(self, point: Sequence[object], outputs: Sequence[object]) -> None:
        first, self._first = self._first, None
        if first is None:
            return
        before, now = first[0], _copies(point)
        is_same_point = len(before) == len(now) and all(map(identical, before, now))
        if is_same_point and not agree(_copies(outputs), first[1]):
            tell(
                f"{self._name} gave another result when it was run again for its derivative",
                "Pass it random numbers, and whatever changes between its calls, as arguments.",
                self._site,
            )


def agree(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    """As far as two runs of a solver with a warm start do."""
    return all(map(functools.partial(close, tolerance=1e-5), found, expected))


def _copies(leaves: Sequence[object]) -> list[Any]:
    return [np.array(concrete(leaf)) for leaf in leaves if is_number(leaf)]
