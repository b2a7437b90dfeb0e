"""One pass of reverse or forward mode over `f(x)`, for one seed or for a stack of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import concrete, is_differentiating
from gradrules.core.values import Array
from gradrules.operators.arguments import Leaves, as_output, untracked
from gradrules.traces.batch import Batch
from gradrules.traces.debug import NanSearch, debugging, fault_in, is_debugging, raise_blame
from gradrules.traces.dual import Dual, Undefined
from gradrules.traces.sweep import Node
from gradrules.traces.tape import Tape, has_nan
from gradrules.tracked import box

Unary = Callable[[Any], Any]
Parts = list[Any]  # one for each float leaf of a container; None is zero


def over_batch(apply: Callable[[Parts], Parts], seeds: Parts, size: int | None) -> Parts:
    """Apply a linear map to seeds that are stacks of `size`, or single if it is None."""
    if size is None:
        return apply(seeds)
    with Batch(size) as batch:
        results = apply([None if seed is None else batch.member(seed) for seed in seeds])
        return [None if result is None else batch.stack(result) for result in results]


class Recording:
    """One call of `f(x)` on a tape."""

    def __init__(self, f: Unary, x: Any, transposes: bool = False, once: bool = False) -> None:
        self.inputs = Leaves(*flatten(x))
        with Tape(sweeps_once=once) as tape:
            tape.transposes = transposes
            if debugging and is_debugging() and not transposes:
                tape.observer = NanSearch()
            boxes, self._sources, self._targets = [], [], []
            for value in self.inputs.values:
                self._sources.append(node := Node(value))
                boxes.append(box(value.copy("K"), tape, node))
            if not transposes:
                tape.watch(self.inputs.values, self._sources)
            result = as_output(f(self.inputs.replaced(boxes)), f)
            for value in result.values:
                self._targets.append(value._node if tape.owns(value) else None)
            self.outputs = result.opened(tape)
        self.value = self.outputs.replaced(self.outputs.values)
        self.tape = tape
        tape.settle(self._targets)

    def sweep(
        self, cotangents: Parts, masked: bool, zeros_drop: bool = False, size: int | None = None
    ) -> Parts:
        if size is not None:
            return over_batch(lambda g: self.sweep(g, masked, zeros_drop), cotangents, size)
        seeds = zip(self._targets, cotangents, strict=True)
        return self.tape.sweep(seeds, self._sources, masked, zeros_drop)

    def pull(self, cotangents: Parts, size: int | None = None, zeros_drop: bool = False) -> Parts:
        """With `zeros_drop`, a zero in a cotangent selects, as in a row of the identity matrix."""
        drops = self.tape.drops_elements
        # Masks cost several times the plain sweep, so they wait until a NaN shows the need. But an
        # enclosing derivative may have NaN that is not seen from here.
        masked = drops and is_differentiating()
        found = self.sweep(cotangents, masked, zeros_drop, size)
        if (drops or zeros_drop) and not masked and any(has_nan(g) for g in found if g is not None):
            found = self.sweep(cotangents, True, zeros_drop, size)
        if debugging and is_debugging() and fault_in(found):
            raise_blame(self.tape, lambda: self.sweep(cotangents, True, zeros_drop, size))
        return found

    def push(self, tangents: Parts, size: int | None = None) -> Parts:
        """Forward mode, by transposing the reverse pass."""

        def pull(cotangents: Parts) -> Parts:
            return self.sweep(cotangents, masked=False)

        # Not zeros, where a pullback may branch.
        point = [spec.zeros() + 1 for spec in self.outputs.specs]
        transposed = Recording(pull, point, transposes=True)
        seeds = [t for t, g in zip(tangents, transposed.value, strict=True) if g is not None]
        found = transposed.pull(seeds, size, zeros_drop=True)
        if any(has_nan(tangent) for tangent in found if tangent is not None):
            self.sweep(point, masked=True)  # raises where a rule knows that there is no derivative
        return found


def push(f: Unary, x: Any, tangents: Parts, size: int | None = None) -> tuple[Any, Parts]:
    """`f(x)` and its tangents, on duals."""
    inputs = Leaves(*flatten(x))
    values = []

    def run(seeds: Parts) -> Parts:
        with Dual() as dual:
            pairs = zip(inputs.values, seeds, strict=True)
            boxes = [box(value.copy("K"), dual, _like(seed, value)) for value, seed in pairs]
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
    if any(has_nan(tangent) for tangent in found if tangent is not None):
        # A tangent that is zero because nothing moves it gives NaN at an infinite partial. Reverse
        # mode knows how to mask such elements, and its transpose is forward mode.
        masked = Recording(f, x).push(tangents, size)
        found = [_without_nan(*pair) for pair in zip(found, masked, strict=True)]
    if debugging:
        check_push(lambda: Recording(f, x), tangents, found, size)
    return values[0], found


def check_push(
    record: Callable[[], Recording], tangents: Parts, found: Parts, size: int | None
) -> None:
    """For `debug_nans`: search from the inputs that move to the outputs that are not finite."""
    if not is_debugging() or fault_in(found) is None:
        return

    def anywhere(mask: Any) -> Any:
        return mask if size is None else mask.any(axis=0)

    recording = record()
    seeds = [None if t is None else anywhere(~np.isfinite(concrete(t))) * 1.0 for t in found]
    moving = [t is not None and anywhere(concrete(t) != 0) for t in tangents]

    def masked_pass() -> Parts:
        pairs = zip(recording.sweep(seeds, True, True), moving, strict=True)
        return [np.where(moves, concrete(g), 0) for g, moves in pairs if g is not None]

    raise_blame(recording.tape, masked_pass, forward=True)


def _like(seed: Array | None, value: object) -> Array | None:
    """A tangent is an array where its value is, and is never the user's own."""
    if seed is None or not isinstance(value, np.ndarray):
        return seed[()] if isinstance(seed, np.ndarray) else seed
    return seed if seed.shape else np.copy(seed)


def _without_nan(tangent: Array, other: Array) -> Array:
    if tangent is None:
        return None
    return np.where(np.isnan(tangent), 0 if other is None else other, tangent)
