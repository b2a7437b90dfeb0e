"""Recognising the orderings of a search, by their values or by their source."""

import itertools
from collections import deque
from collections.abc import Hashable

from gradrules.callstack import outside_frame
from gradrules.traces.deciders import steers


class Searches:
    """The close orderings of one trace, by the instruction that makes them."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Narrowing, bool]] = {}

    def hear(self, kind: Hashable, time: int, gap: float) -> tuple[float | None, bool]:
        """The `Narrowing.width` of an ordering, and whether its source `steers` a search.

        `time` counts all orderings, close or not.
        """
        frame = outside_frame()
        key = kind, id(frame.f_code), frame.f_lasti
        if key not in self._known:
            self._known[key] = Narrowing(), steers(frame)
        narrowing, is_steering = self._known[key]
        return narrowing.width(time, gap), is_steering


class Narrowing:
    """Recognises orderings that close in on a tie from both sides, as bisection's do.

    Chance brings one gap as close, but in a look-up or a sort the next ones are wide again.
    """

    def __init__(self) -> None:
        self._gaps: deque[float] = deque(maxlen=12)  # of orderings in a row, with their signs
        self._time = self._pause = 0  # of the last of them, and before it

    def width(self, time: int, gap: float) -> float | None:
        """The widest of the last six gaps, if they end a search."""
        pause = time - self._time
        if pause > self._pause + 4:  # longer than a turn of the search, so a wide gap came between
            self._gaps.clear()
        self._time, self._pause = time, pause
        self._gaps.append(gap)
        if len(self._gaps) < 12 or 30 * abs(gap) > abs(self._gaps[0]):
            return None
        gaps = list(self._gaps)
        widths = [max(map(abs, gaps[i : i + 3])) for i in range(0, 12, 3)]
        shrinks = all(2 * later < earlier for earlier, later in itertools.pairwise(widths))
        crossings = sum((a > 0) != (b > 0) for a, b in itertools.pairwise(gaps))
        return widths[2] if shrinks and 30 * widths[3] < widths[0] and crossings > 1 else None
