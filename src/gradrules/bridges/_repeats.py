"""Each derivative runs a bridged function again, so it must give the same result again."""

import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.callstack import user_site
from gradrules.core.levels import concrete
from gradrules.core.mentions import mentions
from gradrules.core.operands import is_number
from gradrules.core.ownership import has_users_code
from gradrules.core.reachable import Reachable, load
from gradrules.core.snapshots import identical
from gradrules.core.telling import tell
from gradrules.custom.foreign import close


class Repeats:
    """Compares the run that gave a value with the next that gives a derivative at that point."""

    def __init__(self, name: str) -> None:
        self._name, self._site = name, user_site()
        self._first: tuple[list[Any], list[Any]] | None = None
        self._variables: list[tuple[Any, str, object]] = []

    def note_variables(self, roots: Sequence[object]) -> None:
        """When the call returns. A loop around it may then give its variables other numbers.

        Those of its helpers count too, but not any that these functions assign themselves.
        """
        reached = Reachable(*roots)
        users = [f for f in reached.functions if f is roots[0] or has_users_code(f)]
        assigned = {name for f in users for name in mentions(f.__code__).assigned}
        self._variables = [
            (place, name, value)
            for holder, place, name, value in reached.references
            if type(holder) is FunctionType and holder in users
            if place is not None and name not in assigned and is_number(value)
        ]

    def check_variables(self) -> None:
        """Before a run. Only the next one is checked: it belongs to the same pass as the call."""
        variables, self._variables = self._variables, []
        for place, name, before in variables:
            now = load(place, name)
            if now is not before and not np.array_equal(concrete(now), concrete(before)):
                tell(
                    f"{name} was assigned again after the call of {self._name}, which reads it "
                    "and is being run only now, or again",
                    f"Pass {name} as an argument, or bind it as a default: `{name}={name}`.",
                    self._site,
                )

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
