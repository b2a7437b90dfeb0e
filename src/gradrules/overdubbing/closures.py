"""A solver's callback as a function of the boxes that it can reach.

It is copied, with its closure, globals and objects, so that a derivative taken later sees them as
they were at the call. A box that is missed here meets the fence of the solver's primitive.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.core.copying import Copier
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import unbox_objects
from gradrules.core.ownership import has_users_code
from gradrules.core.reachable import MISSING, Reachable
from gradrules.core.snapshots import own_copy
from gradrules.errors import PACKAGE
from gradrules.overdubbing.following import has_rules
from gradrules.overdubbing.promotion import twin_or_self


class _Gap:
    """Where a box was."""

    def __init__(self, index: int) -> None:
        self.index = index


class Closure:
    """Any value without its boxes, which `close` returns beside it."""

    def __init__(self, template: object, original: object) -> None:
        self._template, self._reachable = template, Reachable(template)
        self._original = [original]

    def __call__(self, values: Sequence[Any]) -> Any:
        def fill(leaf: object) -> Any:
            return own_copy(values[leaf.index] if type(leaf) is _Gap else leaf)

        return Copier(self._reachable, _at_leaves(fill)).copy(self._template)

    def for_solving(self, values: Sequence[Any]) -> object:
        """The first solve shares all that holds no box, so that the caller's logs get filled."""
        return self._original.pop() if self._original else self(values)


def close(value: object) -> tuple[Closure, list[Any]]:
    boxes: list[Any] = []
    taken: list[object] = []
    plain: dict[int, Any] = {}

    def take(leaf: object) -> object:
        seen = unbox_objects(twin_or_self(leaf))
        if not isinstance(seen, Box):
            return own_copy(leaf)
        boxes.append(own_copy(seen))
        taken.append(leaf)
        plain[id(leaf)] = own_copy(concrete(seen))
        return _Gap(len(boxes) - 1)

    reachable = Reachable(value)
    template = Copier(reachable, _at_leaves(take)).copy(value)
    opened = Copier(reachable, _at_leaves(lambda leaf: plain[id(leaf)]), reachable.holders(taken))
    return Closure(template, opened.copy(value)), boxes


def _at_leaves(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def exchange(value: object) -> object:
        if issubclass(type(value), (Box, np.ndarray, _Gap)):
            return change(value)
        if type(value) is FunctionType:  # rules are found by its identity
            is_ours = str(value.__globals__.get("__name__")).partition(".")[0] == PACKAGE
            is_copied = has_users_code(value) or (is_ours and value.__closure__ is not None)
            return MISSING if is_copied and not has_rules(value) else value
        return MISSING

    return exchange
