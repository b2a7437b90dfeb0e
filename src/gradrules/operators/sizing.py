"""The first run for a Jacobian, whose shape decides the mode but is known only afterwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Trace, recording_trace
from gradrules.core.linear_maps import CorePullback, Elementwise
from gradrules.core.snapshots import unrepeated
from gradrules.custom.rule import Rule
from gradrules.operators import dense
from gradrules.operators.arguments import Leaves
from gradrules.operators.checkpoint import Checkpoint, nodes_of
from gradrules.operators.products import Recording
from gradrules.operators.reruns import Repeated
from gradrules.traces.fingerprints import Fingerprint
from gradrules.traces.sweep import ConstantNode, DoubleNode, Entry, Write
from gradrules.traces.tape import Tape
from gradrules.tracked import TrackedArray

_ENTRY = 64  # the memory of an entry itself, in elements
_ARRAYS_IN_USE = 32  # as many as any run may hold
_FEW_ELEMENTS = 1 << 14  # whose arithmetic costs less than a call of Python's for each
_CALLS_IN_A_RUN = 4  # for each column, the calls of a rule that cost less than running again


class FirstRun:
    """`f(x)` on a tape, which serves either mode. `recording` is None if `f` must run again.

    That is when the tape outgrows the memory of forward mode, which needs none, or when forward
    mode is due and has rules of its own, or would cost far more from the tape.
    """

    def __init__(self, f: Repeated, x: object) -> None:
        self.columns = dense.coordinates(Leaves.of(x).specs)
        self.largest = 1  # of the arrays on the tape
        self.is_whole, self.has_forward_rules = True, False
        recorder = recording_trace()
        mark = 0 if recorder is None else recorder.mark()
        f.fingerprint = lambda tape: _Sizing(tape, self)
        recording = Recording(f, x)
        f.fingerprint = Fingerprint
        self.value, self.rows = recording.value, dense.coordinates(recording.outputs.specs)
        # A transposed sweep would store all that a checkpoint has left out.
        push_is_costly = self.has_forward_rules or Checkpoint in map(type, recording.tape.entries)
        # Rows come more directly from a tape, but a program of columns folds more constants.
        prefers_columns = not self.is_whole or (recorder is not None and not push_is_costly)
        self.is_forward = self.rows > self.columns - prefers_columns
        if self.is_whole and recorder is None and self.rows * self.largest <= _FEW_ELEMENTS:
            self.is_forward &= not all(map(_takes_rows_at_once, recording.tape.entries))
        self.recording: Recording | None = recording
        if not self.is_whole or (self.is_forward and push_is_costly):
            self.recording = None
            recording.tape.entries.clear()
            if recorder is not None:
                recorder.discard_since(mark)
        dense.check_size(self.rows, self.columns)
        self.chunk = dense.chunk_for(self.largest + self.columns)


class _Sizing(Fingerprint):
    """Also counts the elements that the tape keeps, and empties it when they are too many."""

    def __init__(self, tape: Trace, run: FirstRun) -> None:
        super().__init__(tape)
        assert isinstance(tape, Tape)
        self._run, self._entries = run, tape.entries
        self._kept = 0
        self._constants: dict[int, int] = {}  # their sizes; the tape stores each once
        # Forward mode is only due if the result has more elements than this.
        self._budget = max(dense.BATCH_ELEMENTS, run.columns**2)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if not self._run.is_whole:
            self._empty()

    def made(self, result: Any, origin: int) -> None:
        Fingerprint.made(self, result, origin)
        self._kept += _ENTRY
        if type(result) is TrackedArray and not result._version:  # not a write
            self._kept += (size := math.prod(result._shape))
            if size > self._run.largest:
                self._run.largest = size
                self._budget = max(self._budget, _ARRAYS_IN_USE * size)
        if self._kept > self._budget:
            # Checkpoints may have taken the place of many entries.
            self._kept = sum(map(_size, self._entries)) + sum(self._constants.values())
            if self._kept > 0.8 * self._budget:
                self._empty()

    def constant(self, value: Any) -> int:
        digest = super().constant(value)
        if type(value) is np.ndarray and value.size > _ENTRY and digest not in self._constants:
            self._constants[digest] = size = unrepeated(value).size
            self._kept += size
            self._budget = max(self._budget, _ARRAYS_IN_USE * size)
        return digest

    def ruled(
        self, result: object, args: Sequence[Any], kwargs: dict[str, Any], rules: Sequence[Rule]
    ) -> None:
        super().ruled(result, args, kwargs, rules)
        kinds = {rule.kind for rule in rules}
        if kinds >= {"forward", "reverse"}:
            self._run.has_forward_rules = True
        elif not kinds or kinds - {"reverse", "scalar"}:
            # Going against a rule's direction may take a call for each element on one side.
            side = (args, kwargs) if kinds == {"forward"} else result
            probes = sum(math.prod(x.shape) for x in flatten(side)[0] if self.trace.owns(x))
            self._run.has_forward_rules |= probes > _CALLS_IN_A_RUN * self._run.columns

    def _empty(self) -> None:
        self._run.is_whole = False
        for node in nodes_of(self._entries):
            node.derivative, node.parents = None, ()
        self._entries.clear()
        self._constants.clear()
        self._kept = 0


def _takes_rows_at_once(entry: Entry) -> bool:
    """Other pullbacks may be called once for each row."""
    derivative = getattr(entry, "derivative", None)
    if type(derivative) is CorePullback:
        return derivative.op.traits.batch is not None
    return type(entry) in (DoubleNode, ConstantNode, Write) or isinstance(derivative, Elementwise)


def _size(entry: Entry) -> int:
    if type(entry) is Write:
        return _ENTRY + entry.before.size
    return _ENTRY + sum(math.prod(node.shape) for node in nodes_of([entry]))
