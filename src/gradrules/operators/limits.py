"""Putting limits in place of the NaN in a product with a Jacobian, where they are known.

`traces/singular.py` has the sweeps. Seeds and results are stacks of `size`, unless that is None.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Array, Mask, Parts
from gradrules.traces.batch import in_any_member
from gradrules.traces.singular import Limits, RootProbe, may_hold
from gradrules.traces.sweep import Masking

MaskedSweep = Callable[[Masking], Parts]
_GOLDEN = (1 + math.sqrt(5)) / 2  # no ratio of a few rounding errors comes close to it


def each(function: Callable[..., Any], *columns: Parts) -> Parts:
    """`map`, which gives None where the first list has it."""
    return [None if row[0] is None else function(*row) for row in zip(*columns, strict=True)]


def _in_each_member(mask: Mask, size: int | None) -> Mask:
    return np.any(mask) if size is None else np.any(mask, tuple(range(1, mask.ndim)))


def per_member(flags: Mask, stack: Array) -> Mask:
    """A flag for each member, shaped to broadcast against a stack."""
    return np.reshape(flags, (-1,) + (1,) * (stack.ndim - 1)) if np.ndim(flags) else flags


def excused(seeds: Parts, size: int | None, values: Parts | None = None) -> Mask:
    """For each member, whether NaN is its due: a seed, or a value that it meets, is not finite."""
    found = np.False_
    for i, seed in enumerate(stop_gradient(seeds)):
        if seed is not None:
            bad = ~np.isfinite(seed)
            if values is not None:
                bad = bad | ((seed != 0) & ~np.isfinite(stop_gradient(values[i])))
            found = found | _in_each_member(bad, size)
    return found


def mended_pull(found: Parts, sweep: MaskedSweep, skipped: Mask) -> Parts:
    """The inputs' tangents, from the same sweep as gave `found`. Some members are `skipped`."""
    if not in_any_member(~skipped):
        return found

    def mended(old: Array, new: Array, unsound: Mask, kink: Array | None) -> object:
        keep = per_member(skipped, old)
        return _chosen(keep if unsound is None else keep | unsound, old, new, kink)

    return each(mended, found, *_take_limits(sweep))


def mended_push(
    found: Parts,
    push: MaskedSweep,
    pull: Callable[[Parts, Masking], Parts],
    tangents: Parts,
    values: Parts,
    size: int | None,
) -> Parts:
    """The outputs' tangents. Limits hold along the inputs for which reverse mode can take them."""
    finite = [np.isfinite(y) for y in stop_gradient(values)]
    if not any(map(in_any_member, finite)):
        return found
    seeds = [mask.astype(y.dtype) for mask, y in zip(finite, values, strict=True)]
    limits = _take_limits(lambda masking: pull(seeds, masking))
    skipped, kink = excused(tangents, size), None
    for t, g, unsound, zeros in zip(stop_gradient(tangents), *limits, strict=True):
        if t is not None and g is not None:
            bad = ~np.isfinite(stop_gradient(g)) | (False if unsound is None else unsound)
            skipped = skipped | _in_each_member((t != 0) & bad, size)
        if t is not None and zeros is not None:
            kink = np.sum(zeros) if kink is None else kink + np.sum(zeros)
    if not in_any_member(~skipped):
        return found

    def mended(old: Array, new: Array, is_finite: Mask) -> object:
        return _chosen(per_member(skipped, old) | ~is_finite, old, new, kink)

    return each(mended, found, push(Limits()), finite)


def _chosen(keep: Mask, old: Array, new: Any, kink: Array | None) -> Any:
    """`new`, except where `keep`. If that is nowhere, no enclosing derivative meets `old`."""
    new = np.zeros(old.shape, old.dtype)[()] if new is None else new
    new = new if kink is None else new + kink
    chosen = np.where(keep, old, new) if in_any_member(keep) else new
    return chosen if chosen.dtype == old.dtype else chosen.astype(old.dtype)


class _Limited(NamedTuple):
    """The result of a sweep by `Limits`, with what is known of the roots that it flattened."""

    tangents: Parts
    unsound: Parts  # masks of the inputs for which some root's slope is not 0
    kinks: Parts  # zeros to add, whose derivative is NaN where a root's argument is curved


def _take_limits(sweep: MaskedSweep) -> _Limited:
    tangents = sweep(limits := Limits())
    nothing: Parts = [None] * len(tangents)
    types = [np.finfo(g.dtype) for g in tangents if g is not None]
    if not (limits.met_root and types):
        return _Limited(tangents, nothing, nothing)
    coarsest = max(types, key=lambda info: info.eps)
    # A first derivative needs a stationary argument, which only a tiny nudge shows. A higher one
    # needs an argument that stays 0, as the distance between two equal points does under a scale.
    nudge = 1 / 8 if limits.is_nested else 2.0 ** (coarsest.minexp // 4)
    found = stop_gradient(sweep(RootProbe(nudge)))
    unsound = each(lambda g: g != 0, found)

    def confirm(test: Callable[[Array, Array], Mask], probe: RootProbe) -> Parts:
        if not any(map(may_hold, unsound)):
            return unsound
        again = stop_gradient(sweep(probe))
        return each(lambda mask, a, b: mask & ~test(np.abs(a), np.abs(b)), unsound, found, again)

    if not limits.is_nested:  # a smooth slope shrinks with the nudge
        unsound = confirm(lambda a, b: 15.9 * b < a, RootProbe(nudge / 16))
    # What rounding leaves of terms that cancel does not grow in proportion to them.
    tolerance = float(coarsest.eps) ** 0.4
    unsound = confirm(
        lambda a, b: np.abs(b - _GOLDEN * a) > tolerance * b, RootProbe(nudge, _GOLDEN)
    )
    kinks = each(_kink, sweep(RootProbe(0.0))) if limits.is_nested else nothing
    return _Limited(tangents, unsound, kinks)


def _kink(slope: Array) -> object:
    """No nudge finds an argument that is stationary because terms cancel, as in `x*x - 2*x + 1`."""
    change = slope - stop_gradient(slope)
    parts = (np.real(change), np.imag(change)) if change.dtype.kind == "c" else (change,)
    return sum(0 * np.sqrt(part) for part in parts)
