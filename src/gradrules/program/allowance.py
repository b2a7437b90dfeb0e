"""When tracing again costs more than it saves.

It is counted in calls and not in seconds, so that a program does the same on every machine.
"""

from __future__ import annotations

from collections.abc import Hashable

MAX_TRACES = 16  # for one kind of arguments, and one state of what is followed
MAX_KEPT = 128  # compiled traces of one function, for all kinds together
FREE_TRACES = 32  # before any must be earned
REPLAYS_PER_TRACE = 100  # about what pays for one
_RETURNS = 3  # from which a kind of arguments is worth a trace of its own
_REMEMBERED = 4096  # kinds whose returns are counted


class Allowance:
    """Each trace spends from it, and replays earn it back."""

    def __init__(self) -> None:
        self.traces = self.replays = 0
        self._sightings: dict[Hashable, int] = {}

    def allows(self, new_kind: Hashable | None, kept: int) -> bool:
        """Whether to trace once more, for a kind that has no trace or else for a known one."""
        if self.traces < FREE_TRACES + self.replays // REPLAYS_PER_TRACE:
            return True
        if new_kind is None or kept >= MAX_KEPT:
            return False
        if len(self._sightings) > _REMEMBERED:
            self._sightings.clear()
        self._sightings[hash(new_kind)] = count = self._sightings.get(hash(new_kind), 0) + 1
        return count >= _RETURNS
