"""What a solver asked of its callback, and whether the callback remembers its earlier calls.

A derivative calls fresh copies of the callback, in another order. So it is right only if such a
copy gives the answers that the solver got.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.values import Function, Plain
from gradrules.errors import NoRuleError
from gradrules.rules.scipy.integrate.problem import as_reals, direction, trying_points

NO_STATE = np.zeros(0)  # that of an integral, whose callback takes only a place
_MAX_ANSWERS = 32


class CallLog:
    """All the places that a callback was asked about, and an evenly spread few of its answers."""

    def __init__(self) -> None:
        self.places: list[float] = []
        self._answers: list[tuple[float, Plain, Any]] = []
        self._stride = 1

    def watch(self, function: Function, place: int = 0, state: int | None = None) -> Function:
        """The callback, which now keeps this log. The numbers are positions of its arguments."""

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            is_kept = not len(self.places) % self._stride
            self.places.append(args[place])
            if not is_kept:
                return function(*args)
            y = NO_STATE if state is None else np.copy(args[state])
            answer = function(*args)
            if y.size == len(y):  # and not the columns of a Jacobian
                self._answers.append((args[place], y, copy.deepcopy(answer)))
            if len(self._answers) > _MAX_ANSWERS:
                self._answers, self._stride = self._answers[::2], 2 * self._stride
            return answer

        return call

    def refuse_memory(
        self, fresh: Callable[[Any, Plain], Plain], negligible: Any, is_complex: bool, name: str
    ) -> None:
        """Raise if `fresh(place, state)` gives another answer. Once it has passed, it is free."""
        for t, y, answer in self._answers:
            t, y, answer = np.float64(t), as_reals(y, is_complex), as_reals(answer, is_complex)
            with trying_points():
                found, allowed = fresh(t, y), negligible + 1e-3 * np.abs(answer)
                if not np.any(np.abs(found - answer) > allowed):
                    continue
                # Single precision, or another order of the arithmetic, may even flip a switch.
                near = [fresh(t + k * t, y + k * direction(y)) for k in (-1e-6, 1e-6)]
                is_off = np.abs(found - answer) > allowed + 2 * np.ptp([found, *near], axis=0)
            if np.any(is_off):
                raise NoRuleError(
                    f"the function given to {name} depends on its earlier calls: at {t:.6g}, a "
                    "fresh copy of it gives another result than it gave the solver. Let it depend "
                    "only on its arguments. For a switch that stays on, stop there and start "
                    "again with another function. Draw random numbers beforehand."
                )
        self._answers = []
