"""One pass of reverse or forward mode over `f(x)`, for one seed or for a stack of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.layout import copy_in_layout
from gradrules.core.levels import call_watchers, is_differentiating, recording_trace
from gradrules.core.telling import gathering
from gradrules.core.values import Array, Parts, Plain
from gradrules.custom.foreign import close
from gradrules.operators import limits, nans
from gradrules.operators.arguments import Leaves, as_output, untracked
from gradrules.operators.reruns import roughly_agree, tell_of_rerun
from gradrules.traces.batch import Batch
from gradrules.traces.debug import NanSearch, debugging, fault_in, is_debugging, plain_values
from gradrules.traces.dual import Dual, Undefined
from gradrules.traces.merging import MergingTape
from gradrules.traces.sweep import Masking, Node
from gradrules.traces.tape import Tape
from gradrules.tracked import box

Unary = Callable[[Any], Any]
_FOR_NAN = "to look into a NaN in its derivative"


def over_batch(apply: Callable[[Parts], Parts], seeds: Parts, size: int | None) -> Parts:
    """Apply a linear map to seeds that are stacks of `size`, or single if it is None."""
    if size is None:
        return apply(seeds)
    with Batch(size) as batch:
        results = apply([None if seed is None else batch.member(seed) for seed in seeds])
        return [None if result is None else batch.stack(result) for result in results]


def _new_tape(once: bool) -> Tape:
    recorder = recording_trace() if call_watchers else None
    if recorder is None or recorder.has_stand_ins:  # a region's variables change from turn to turn
        return Tape(once)
    return MergingTape(recorder, once)


class Recording:
    """One call of `f(x)` on a tape."""

    def __init__(self, f: Unary, x: Any, transposes: bool = False, once: bool = False) -> None:
        self._f, self.inputs = f, Leaves.of(x)
        with _new_tape(once) as tape:
            tape.transposes = transposes
            if debugging and is_debugging() and not transposes:
                tape.observer = NanSearch()
            boxes, self._sources, self._targets = [], [], []
            for value in self.inputs.values:
                self._sources.append(node := Node(value))
                boxes.append(box(copy_in_layout(value), tape, node))
            tape.input_ids = set(map(id, boxes))
            if not transposes:
                tape.watch(self.inputs.values, self._sources)
            result = as_output(f(self.inputs.replaced(boxes)), f)
            tape.input_ids = ()  # the boxes may die, and others get their ids
            for value in result.values:
                self._targets.append(value._node if tape.owns(value) else None)
            self.outputs = result.opened(tape)
        self.value = self.outputs.replaced(self.outputs.values)
        self.tape = tape
        tape.settle(self._targets)

    def sweep(
        self,
        cotangents: Parts,
        masked: bool | Masking,
        zeros_drop: bool = False,
        size: int | None = None,
    ) -> Parts:
        if size is not None:
            return over_batch(lambda g: self.sweep(g, masked, zeros_drop), cotangents, size)
        seeds = zip(self._targets, cotangents, strict=True)
        return self.tape.sweep(seeds, self._sources, masked, zeros_drop)

    def pull(
        self,
        cotangents: Parts,
        size: int | None = None,
        zeros_drop: bool = False,
        tells: bool = True,
    ) -> Parts:
        """With `zeros_drop`, a zero in a cotangent selects, as in a row of the identity matrix.

        Without `tells`, the caller deals with a NaN.
        """
        found, has_nan = self._pull_masked(cotangents, size, zeros_drop)
        if not has_nan and not (debugging and is_debugging()):
            return found
        return self._looked_into(found, has_nan, cotangents, size, zeros_drop, tells)

    def _looked_into(
        self,
        found: Parts,
        has_nan: bool,
        cotangents: Parts,
        size: int | None,
        zeros_drop: bool,
        tells: bool,
    ) -> Parts:
        """The tangents, with each NaN mended or told."""
        if self.tape.is_spent:
            return self._pull_again(found, cotangents)
        sweep = functools.partial(self.sweep, cotangents, zeros_drop=zeros_drop, size=size)
        skipped = limits.excused(cotangents, size, self.outputs.values)
        if has_nan:
            found = limits.mended_pull(found, sweep, skipped)
        nans.report_pull(self.tape, found, sweep, skipped, tells)
        return found

    def gradient(self, seeds: Parts) -> Any:
        """The last `pull`, as a result for the user. An array that it has made needs no copy."""
        found, has_nan = self._pull_masked(seeds, None, False)
        if has_nan or (debugging and is_debugging()):
            return self.inputs.tangent(self._looked_into(found, has_nan, seeds, None, False, True))
        self.tape.clear()  # before any copy is made
        self._targets.clear()
        return self.inputs.tangent(found, list(map(self.tape.unshared.__contains__, self._sources)))

    def _pull_masked(
        self, cotangents: Parts, size: int | None, zeros_drop: bool
    ) -> tuple[Parts, bool]:
        """The tangents with no NaN from dropped elements, and whether they have any other."""
        drops = self.tape.drops_elements
        # Masks cost several times the plain sweep, so they wait until a NaN shows the need. But an
        # enclosing derivative may have NaN that is not seen from here.
        masked = drops and is_differentiating()
        found = self.sweep(cotangents, masked, zeros_drop, size)
        if (drops or zeros_drop) and not masked:
            if not nans.needs_masks(found):
                return found, False
            found = self.sweep(cotangents, True, zeros_drop, size)
        return found, nans.shows_nan(found)

    def _pull_again(self, found: Parts, cotangents: Parts) -> Parts:
        """A gradient on a new tape, since the first sweep has freed what the others need."""
        if limits.excused(cotangents, None, self.outputs.values):
            return found
        with gathering():  # the function has given its warnings
            again = Recording(self._f, self.inputs.replaced(self.inputs.values))
        if _agree(self.outputs.values, again.outputs.values):
            if _agree(found, mended := again.pull(cotangents)):
                return mended
        tell_of_rerun(self._f, _FOR_NAN)
        return found

    def push(self, tangents: Parts, size: int | None = None, tells: bool = True) -> Parts:
        """Forward mode, by transposing the reverse pass."""
        found, has_nan = self._transposed(False, tangents, size)
        if has_nan:
            push = lambda masking: self._transposed(masking, tangents, size)[0]  # noqa: E731
            found = limits.mended_push(found, push, self._rows, tangents, self.outputs.values, size)
        if tells and (has_nan or (debugging and is_debugging())):
            self.report_push(found, tangents, size)
        return found

    def _transposed(
        self, masked: bool | Masking, tangents: Parts, size: int | None
    ) -> tuple[Parts, bool]:
        # Not zeros, where a pullback may branch.
        point = [spec.zeros() + 1 for spec in self.outputs.specs]
        transposed = Recording(lambda g: self.sweep(g, masked), point, transposes=True)
        seeds = [t for t, g in zip(tangents, transposed.value, strict=True) if g is not None]
        found, has_nan = transposed._pull_masked(seeds, size, zeros_drop=True)
        if has_nan and not masked:
            self.sweep(point, masked=True)  # raises where a rule knows that there is no derivative
        return found, has_nan

    def _rows(self, cotangents: Parts, masking: Masking) -> Parts:
        return self.sweep(cotangents, masking, zeros_drop=True)

    def report_push(self, found: Parts, tangents: Parts, size: int | None) -> None:
        nans.report_push(self.tape, found, self._rows, tangents, self.outputs.values, size)


def _agree(first: Parts, second: Parts) -> bool:
    """Whether a second run has the first one's results, wherever those are finite."""

    def agree(a: Plain | None, b: Plain | None) -> bool:
        if a is None or b is None:
            return True
        known = np.isfinite(a)
        return a.shape == b.shape and close(np.where(known, a, 0), np.where(known, b, 0))

    return len(first) == len(second) and all(
        map(agree, map(plain_values, first), map(plain_values, second))
    )


def push(
    f: Unary, x: Any, tangents: Parts, size: int | None = None, tells: bool = True
) -> tuple[Any, Parts]:
    """`f(x)` and its tangents, on duals."""
    inputs = Leaves.of(x)
    values = []

    def run(seeds: Parts) -> Parts:
        with Dual() as dual:
            pairs = zip(inputs.values, seeds, strict=True)
            boxes = [box(copy_in_layout(value), dual, _like(seed, value)) for value, seed in pairs]
            dual.input_ids = set(map(id, boxes))
            dual.watch(inputs.values, seeds)
            result = as_output(f(inputs.replaced(boxes)), f)
            dual.settle(result.values)
            found = dual.tangents(result.values)
            values.append(untracked(result.replaced(result.values), dual))
        for tangent in found:
            if type(tangent) is Undefined:
                raise tangent.error
        return found

    found = over_batch(run, tangents, size)
    if nans.needs_masks(found) or (debugging and is_debugging() and fault_in(found)):
        # A tangent that is zero because nothing moves it gives NaN at an infinite partial. Reverse
        # mode knows how to mask such elements, and its transpose is forward mode.
        with gathering():  # the function has given its warnings
            recording = Recording(f, x)
        if not _agree(Leaves.of(values[0]).values, recording.outputs.values):
            tell_of_rerun(f, _FOR_NAN)
            return values[0], found
        others = recording.push(tangents, size, tells=False)
        if not roughly_agree(found, others):
            tell_of_rerun(f, _FOR_NAN)
        found = [_without_nan(*pair) for pair in zip(found, others, strict=True)]
        if tells or is_debugging():
            recording.report_push(found, tangents, size)
    return values[0], found


def _like(seed: Array | None, value: object) -> Array | None:
    """A tangent is an array where its value is, and is never the user's own."""
    if seed is None or not isinstance(value, np.ndarray):
        return seed[()] if isinstance(seed, np.ndarray) else seed
    return seed if seed.shape else np.copy(seed)


def _without_nan(tangent: Array, other: Array) -> Array:
    if tangent is None:
        return None
    return np.where(np.isnan(tangent), 0 if other is None else other, tangent)
