"""A flat function on a batch, with the results that a loop over the members would give.

The function is never just handed the batch, since it may mix the elements of its arguments. One
member is run as it is and then traced, and the program is replayed on the others. A member that
takes another path gets the same treatment. What has state, or cannot be traced, is looped over.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.bridges._common import ArrayFunction
from gradrules.bridges._derivatives import NO_TICKET, LinearisedCall, RecordedCall
from gradrules.bridges._paths import Path, Replayed, same_result
from gradrules.bridges._state import State
from gradrules.core.values import Parts, Plain, Shape
from gradrules.errors import ArgumentError

# These decide only how soon the loop takes over.
_FEW = 8  # members, which are not worth a trace
_MAX_ROUNDS = 6  # of tracing, or of waiting for a cache to fill, in one batch


def on_batch(flat: ArrayFunction, values: Sequence[Plain], batch: Shape) -> Parts:
    """Values have the leading axes `batch`, each of which may have length 1. Results have all."""
    if not batch:
        return flat(*[value[()] for value in values])
    if isinstance(flat, LinearisedCall) and flat.size is None:
        point = values[: flat.count]
        axes = [i for i, n in enumerate(batch) if n > 1 and all(x.shape[i] == 1 for x in point)]
        if axes:
            return _with_many_vectors(flat, values, batch, axes)
    rank, size = len(batch), math.prod(batch)
    stacked = tuple(math.prod(value.shape[:rank]) > 1 for value in values)
    stacks = [
        _merged(value, batch) if is_stack else value.reshape(value.shape[rank:])[()]
        for value, is_stack in zip(values, stacked, strict=True)
    ]
    form = stacked, *[(value.shape[rank:], value.dtype) for value in values]
    batcher = flat.batchers.get(form) or flat.batchers.setdefault(form, _Batcher(stacked))
    return [y.reshape(batch + y.shape[1:]) for y in batcher.run(flat, stacks, size)]


def _merged(value: Plain, batch: Shape) -> Plain:
    shape = value.shape[len(batch) :]
    whole = value if value.shape == batch + shape else np.broadcast_to(value, batch + shape)
    return whole.reshape(math.prod(batch), *shape)


def _with_many_vectors(
    flat: LinearisedCall, values: Sequence[Plain], batch: Shape, axes: list[int]
) -> Parts:
    """Along `axes` the point stays the same, as in a Jacobian, so one run serves all vectors."""
    inner = tuple(batch[i] for i in axes)
    outer = tuple(n for i, n in enumerate(batch) if i not in axes)
    behind, size = range(len(outer), len(batch)), math.prod(inner)
    operands = [np.squeeze(x, tuple(axes)) for x in values[: flat.count]]
    for vector in values[flat.count :]:
        vector = np.moveaxis(vector, axes, behind)
        lead, shape = vector.shape[: len(outer)], vector.shape[len(batch) :]
        operands.append(np.broadcast_to(vector, lead + inner + shape).reshape(*lead, size, *shape))
    many = flat.batchers.setdefault(size, dataclasses.replace(flat, size=size))
    return [
        np.moveaxis(np.reshape(y, outer + inner + y.shape[len(outer) + 1 :]), behind, axes)
        for y in on_batch(many, operands, outer)
    ]


class _Results:
    """Members' outputs, in pieces. A later piece replaces an earlier one's members."""

    def __init__(self, flat: ArrayFunction, stacks: Parts, stacked: Sequence[bool]) -> None:
        self._flat, self._pairs = flat, list(zip(stacks, stacked, strict=True))
        self._stacked = stacked
        self.pieces: list[tuple[Any, Parts]] = []

    def member(self, i: int) -> Parts:
        return [x[i] if is_stack else x for x, is_stack in self._pairs]

    def along(self, path: Path, members: Plain) -> Replayed | None:
        """A replay on some members, unless the first of them takes another path."""
        values = [x[members] if is_stack else x for x, is_stack in self._pairs]
        hits, outputs = path.replay(values, self._stacked, len(members))
        return (hits, outputs) if len(hits) and hits[0] == 0 else None

    def run(self, i: int) -> Parts:
        outputs = [np.array(y) for y in self._flat(*self.member(i))]  # it may reuse a buffer
        self.pieces.append((i, outputs))
        return outputs

    def confirm(self, found: Replayed | None, members: Plain, first: Parts) -> bool:
        """Whether a replay agrees with real runs, of which that of the first member is given.

        This finds state that cannot be seen, and code that tells boxes from arrays. It takes a
        second member, since a first one of zero would hide any factor.
        """
        if found is None:
            return False
        hits, outputs = found
        flat = self._flat
        if type(flat) is RecordedCall:  # tickets differ
            flat, outputs = flat.base, outputs[:-1]
        if not all(map(same_result, [y[0] for y in outputs], first)):
            return False
        if len(hits) == 1:
            return True
        other = _unlike_the_first(outputs, len(hits))
        second = map(np.array, flat(*self.member(members[hits[other]])))
        return all(map(same_result, [y[other] for y in outputs], second))

    def joined(self, size: int) -> Parts:
        forms = {tuple(y.shape[np.ndim(at) :] for y in ys) for at, ys in self.pieces}
        if len(forms) > 1:
            raise ArgumentError(
                f"{self._flat} returned the shapes {' and '.join(map(str, sorted(forms)[:2]))} for "
                "members of one batch. Make them the same, or call it in a loop."
            )
        joined = [
            np.empty((size, *shape), np.result_type(*{ys[k].dtype for _, ys in self.pieces}))
            for k, shape in enumerate(forms.pop())
        ]
        for at, outputs in self.pieces:
            for whole, y in zip(joined, outputs, strict=True):
                whole[at] = y
        return joined


def _unlike_the_first(outputs: Parts, size: int) -> int:
    for y in outputs:
        if len(unlike := np.flatnonzero((y != y[0]).reshape(size, -1).any(1))):
            return int(unlike[2 * len(unlike) // 5])
    return size - 1


class _Known(NamedTuple):
    """Paths through a function, which hold for as long as what it reaches stays the same."""

    state: State
    paths: tuple[Path, ...]


class _Batcher:
    """Runs one function on batches of one form, as a compiled program does again and again."""

    def __init__(self, stacked: Sequence[bool]) -> None:
        self._stacked = stacked
        self._known: _Known | None = None
        self._is_hopeless = False  # its first trace failed, so it is always looped over

    def run(self, flat: ArrayFunction, stacks: Parts, size: int) -> Parts:
        results, pending = _Results(flat, stacks, self._stacked), np.arange(size)
        if isinstance(flat, LinearisedCall) and flat.recorded is not None and flat.pulls:
            has_tape = np.broadcast_to(stacks[flat.count - 1] != NO_TICKET, size)
            for i in pending[has_tape].tolist():
                results.run(i)
            pending = pending[~has_tape]
        if len(pending) > _FEW and not self._is_hopeless:
            self._replay(flat, results, pending)
        else:
            for i in pending.tolist():
                results.run(i)
        return results.joined(size)

    def _replay(self, flat: ArrayFunction, results: _Results, members: Plain) -> None:
        """Members that are run alone are run in order, and each sees what the others left."""
        if (known := self._known) is None or known.state.has_changed():
            known = _Known(State(flat.roots), ())
        pending, rounds = members, 0
        is_ahead = False  # a replay has given the results of later members
        while len(pending):
            i = int(pending[0])
            tries = len(pending) > _FEW and rounds < _MAX_ROUNDS and not self._is_hopeless
            if not (tries or is_ahead):
                results.run(i)
                pending = pending[1:]
                continue
            rounds += 1
            paths = [path for path in known.paths if tries and path.is_current()]
            found = next(filter(None, (results.along(path, pending) for path in paths)), None)
            draws = None if found else known.state.draws()  # there are none on a known path
            expected = results.run(i)
            if known.state.has_changed() or (draws and known.state.has_drawn(draws)):
                pending, is_ahead = members[members > i], False
                known = _Known(State(flat.roots), ())
                continue
            agrees = results.confirm(found, pending, expected)
            if tries and not agrees:
                if found:  # something unseen has changed, so no path holds
                    known = known._replace(paths=())
                known, found = self._with_new_path(flat, results, pending, known)
                agrees = results.confirm(found, pending, expected)
            if found and agrees:
                hits, outputs = found
                results.pieces.append((pending[hits[1:]], [y[1:] for y in outputs]))
                pending, is_ahead = np.delete(pending, hits), True
            else:
                # Two failures use up the rounds, and the loop takes over.
                pending, rounds = pending[1:], rounds + _MAX_ROUNDS // 2
        self._known = known

    def _with_new_path(
        self, flat: ArrayFunction, results: _Results, members: Plain, known: _Known
    ) -> tuple[_Known, Replayed | None]:
        with known.state.keeping_tallies():
            path = Path.traced(flat, results.member(int(members[0])))
        if known.state.put_back() or path is None:  # the trace must leave no boxes behind
            self._is_hopeless = not known.paths
            return known, None
        paths = path, *known.paths[: _MAX_ROUNDS - 1]
        return _Known(known.state.including(path.roots), paths), results.along(path, members)
