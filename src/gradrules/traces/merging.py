"""A tape that makes a repeated scalar operation only once, for a gradient that is being prepared.

A later pass can merge the repeats in the function, but not those in its derivative, where each
has another cotangent. With one node for all of them, the cotangents are added first.

Scalars cannot be written to or aliased, so nothing else can tell. Arrays are left alone: keeping
them for a repeat that may never come would hold every temporary. Duals need none of this, since
equal operations have equal tangents, which the pass merges too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import GETITEM
from gradrules.core.levels import Box, Recorder, concrete
from gradrules.core.linear_maps import Derivative
from gradrules.core.operation import Operation
from gradrules.traces.sweep import Joint, Node
from gradrules.traces.tape import Tape
from gradrules.tracked import TrackedArray, TrackedScalar

_NUMBERS = {int, float, np.float64}
_SPENT = Derivative()


class MergingTape(Tape):
    def __init__(self, recorder: Recorder, sweeps_once: bool) -> None:
        super().__init__(sweeps_once)
        self._recorder = recorder
        self._made: dict[object, tuple[Box, object]] = {}  # each result's value and node

    def __exit__(self, *details: Any) -> None:
        self._made.clear()
        super().__exit__(*details)

    def clear(self) -> None:
        """A box that `prepare` keeps, as in a closure, must not hold all that led to it."""
        for entry in self.entries:
            if isinstance(entry, (Node, Joint)):
                entry.derivative, entry.parents = _SPENT, ()
        super().clear()

    def shortcut(self, op: Operation, args: Sequence[Any]) -> Any:
        key: list[object] = [op]
        for arg in args:
            if type(arg) is TrackedScalar and arg._trace is self:
                key.append(arg._node)
            elif type(arg) in _NUMBERS:
                key.append((type(arg), arg or repr(arg)))  # 0.0 is not -0.0
            else:
                return Tape.shortcut(self, op, args)
        if op.traits.steep or not self._may_merge():
            return Tape.shortcut(self, op, args)
        name = tuple(key)
        if (earlier := self._made.get(name)) is not None:
            return TrackedScalar(earlier[0], self, earlier[1])
        return self._noted(name, Tape.shortcut(self, op, args))

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is not GETITEM or not self._is_element(*args) or not self._may_merge():
            return Tape.process(self, op, args, kwargs)
        name = (args[0]._node, args[0]._root._version, args[1])
        if (earlier := self._made.get(name)) is not None:
            return TrackedScalar(earlier[0], self, earlier[1])
        return self._noted(name, Tape.process(self, op, args, kwargs))

    def _is_element(self, array: Any, index: object) -> bool:
        parts = index if type(index) is tuple else (index,)
        is_mine = type(array) is TrackedArray and array._trace is self
        return is_mine and len(parts) == array.ndim and all(type(part) is int for part in parts)

    def _may_merge(self) -> bool:
        """Not where each operation must be seen, as in a checkpoint, which forgets its nodes."""
        if self.closed is not None or self.fingerprints or self.has_kinks or self.observer:
            return False
        return not self._recorder.raises_float_errors()

    def _noted(self, name: object, result: Any) -> Any:
        """A value that may be the source of a NaN stays apart, to be told at its own line."""
        if type(result) is TrackedScalar and isinstance(result._value, Box):
            if 0 < abs(concrete(result)) < math.inf:
                self._made[name] = result._value, result._node
        return result
