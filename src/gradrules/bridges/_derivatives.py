"""The derivatives of a flat function, as flat functions again, so that there is every order.

Complex cotangents follow gradrules' convention here. A bridge conjugates them if it must.
"""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.bridges._common import ArrayFunction, ExportedCall, replaced
from gradrules.core.containers import flatten
from gradrules.core.levels import top_trace
from gradrules.core.operands import as_array, is_inexact
from gradrules.core.snapshots import identical
from gradrules.core.values import Array, Function, Parts
from gradrules.operators.arguments import Leaves
from gradrules.operators.dense import chunk_for
from gradrules.operators.modes import chunk_on
from gradrules.operators.products import Recording, push

NO_TICKET = np.int32(0)
_next_number = itertools.count().__next__
# What the tapes that wait for a compiled pullback may weigh. One that is dropped is made again.
_MAX_WEIGHT, _ENTRY_WEIGHT = 2**28, 2**10


def _of_moving(
    function: Function, name: str, point: Sequence[Any], moving: Sequence[int]
) -> tuple[Function, list[Any]]:
    """A function of a list of values, as one of only those at `moving`; and those."""

    def partial(values: Sequence[Any]) -> Any:
        return function(replaced(point, moving, values))

    partial.__qualname__ = name
    return partial, [point[i] for i in moving]


class RecordedCall(ArrayFunction):
    """`base`, run on a tape, so that a pullback need not run it again.

    A framework carries only arrays from the value to the pullback. So the tape stays here, and a
    last output is the *ticket* for it. If this function `is_reused`, as a compiled one is, a ticket
    serves once; otherwise the tapes live as long as the function does.
    """

    def __init__(self, base: ExportedCall, moving: Sequence[int], is_reused: bool) -> None:
        self.base, self.moving, self.is_reused = base, tuple(moving), is_reused
        self.name, self.roots = base.name, base.roots
        self._tapes: dict[int, tuple[Recording, int]] = {}
        self._weight, self._lock = 0, threading.Lock()

    def __call__(self, *values: Any) -> list[Any]:
        if top_trace(values) is not None:
            return [*self.base(*values), NO_TICKET]
        run = lambda point: self.base.run(point, is_first=True)  # noqa: E731
        recording = Recording(*_of_moving(run, self.name, values, self.moving))
        ticket = _next_number() % (2**31 - 1) + 1
        if self.is_reused:
            self._keep_within_limit(ticket, recording)
        else:
            self._tapes[ticket] = recording, 0
        return [*recording.value, np.int32(ticket)]

    def _keep_within_limit(self, ticket: int, recording: Recording) -> None:
        largest = max([x.nbytes for x in recording.inputs.values + recording.outputs.values])
        weight = (len(recording.tape.entries) + 4) * (largest + _ENTRY_WEIGHT)
        with self._lock:
            while self._tapes and self._weight + weight > _MAX_WEIGHT:
                self._weight -= self._tapes.pop(next(iter(self._tapes)))[1]
            self._tapes[ticket] = recording, weight
            self._weight += weight

    def redeem(self, ticket: int) -> Recording | None:
        with self._lock:
            find = self._tapes.pop if self.is_reused else self._tapes.get
            recording, weight = find(ticket, (None, 0))
            self._weight -= weight
        return recording


@dataclasses.dataclass(eq=False, repr=False)
class LinearisedCall(ArrayFunction):
    """The derivative of `base` at a point of `count` arrays, in those at the positions `moving`.

    It takes the point, and then a tangent for each moving array; it gives a tangent for each output
    that is `chosen`. If `pulls`, it takes the latter's cotangents and gives the former's.
    """

    base: ArrayFunction
    count: int
    moving: Sequence[int]
    pulls: bool
    # Positions among all outputs, since one member of a batch may give an int where others do not.
    chosen: Sequence[int]
    recorded: RecordedCall | None = None  # if there is one, the point ends with its ticket
    size: int | None = None  # the length of a first axis, along which it maps many vectors

    def __post_init__(self) -> None:
        self.name = f"{'vjp' if self.pulls else 'jvp'} of {self.base.name}"
        self.roots = self.base.roots

    def transposed(self, given: Sequence[int]) -> LinearisedCall:
        """The transpose. That of a pushforward takes cotangents for only the `given` results."""
        chosen = self.chosen if self.pulls else [self.chosen[i] for i in given]
        return dataclasses.replace(self, pulls=not self.pulls, chosen=chosen)

    def __call__(self, *values: Any) -> list[Any]:
        point, vectors = values[: self.count], [*map(as_array, values[self.count :])]
        recording = None
        if self.recorded is not None:
            point, ticket = point[:-1], point[-1]
            if top_trace(values) is None and tuple(self.moving) == self.recorded.moving:
                recording = self.recorded.redeem(int(ticket))
        f, x = _of_moving(lambda at: self.base(*at), self.base.name, point, self.moving)
        if not self.pulls:
            return self._pushed(f, x, vectors)
        if recording is None or not all(map(_same, recording.inputs.values, x)):
            recording = Recording(f, x)
        return self._pulled(recording, vectors)

    def _pulled(self, recording: Recording, vectors: Parts) -> Parts:
        def pull(given: Parts, size: int | None) -> Parts:
            outputs, seeds = recording.outputs, dict(zip(self.chosen, given, strict=True))
            given = [seeds.get(i) for i in float_positions(recording.value)]
            if size is None:
                given = outputs.read_tangent(outputs.like(given), "the cotangent")
            return _dense(recording.pull(given, size), recording.inputs.values, size)

        return self._in_chunks(pull, vectors, lambda: chunk_on(recording))

    def _pushed(self, f: Function, x: Parts, vectors: Parts) -> Parts:
        def forward(given: Parts, size: int | None) -> Parts:
            if size is None:
                given = Leaves(*flatten(x)).read_tangent(given, "the tangent")
            value, parts = push(f, x, given, size)
            found = dict(zip(float_positions(value), parts, strict=True))
            like = [as_array(value[i] if i in found else np.float32(value[i])) for i in self.chosen]
            return _dense([found.get(i) for i in self.chosen], like, size)

        return self._in_chunks(forward, vectors, lambda: chunk_for(sum(map(np.size, x))))

    def _in_chunks(
        self, apply: Callable[[Parts, int | None], Parts], vectors: Parts, chunk: Callable[[], int]
    ) -> Parts:
        if self.size is None or (step := chunk()) >= self.size:
            return apply(vectors, self.size)
        pieces = [
            apply([v[start : start + step] for v in vectors], min(step, self.size - start))
            for start in range(0, self.size, step)
        ]
        return [np.concatenate(column) for column in zip(*pieces, strict=True)]


def float_positions(outputs: Sequence[object]) -> list[int]:
    return [i for i, y in enumerate(outputs) if is_inexact(y)]


def _same(a: object, b: object) -> bool:
    return identical(np.asarray(a), np.asarray(b))


def _dense(parts: Parts, values: Sequence[Array], size: int | None) -> Parts:
    lead = () if size is None else (size,)
    pairs = zip(parts, values, strict=True)
    return [np.zeros(lead + x.shape, x.dtype)[()] if part is None else part for part, x in pairs]
