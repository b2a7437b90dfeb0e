"""The function that a ready-made rule is given."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.overwritten import note_write
from gradrules.core.containers import flatten
from gradrules.core.levels import concrete
from gradrules.core.transformed import HoldsUsersValues
from gradrules.core.values import Function
from gradrules.custom.foreign import call_guarded
from gradrules.errors import name_of


class OnCopies(HoldsUsersValues):
    """Calls a primitive on copies, since such a rule needs the arguments again afterwards."""

    def __init__(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._pending: tuple[Any, ...] | None = (tuple(args), kwargs)  # until the first call
        self._writes: list[tuple[Any, Any]] = []

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        result, writes = call_guarded(lambda a, k: self._function(*a, **k), args, kwargs)
        if writes and self._pending is not None:  # the first call gives the value
            pairs = zip(flatten((args, kwargs))[0], flatten(self._pending)[0], strict=False)
            origins = {id(leaf): origin for leaf, origin in pairs}
            self._writes = [(origins.get(id(leaf), leaf), contents) for leaf, contents in writes]
        self._pending = None
        return result

    def pass_on_writes(self) -> None:
        """Leave the rule's arguments as the function would have, for its caller to find."""
        for leaf, contents in self._writes:
            if type(leaf) is np.ndarray:
                leaf[...] = concrete(contents)
            else:
                note_write(leaf, contents, name_of(self._function), None)
        self._pending, self._writes = None, []
