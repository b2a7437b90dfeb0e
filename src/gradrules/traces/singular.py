"""Masked sweeps that know some products of 0 and infinity to be 0.

`Limits` settles those that one operation can, and gives each root of zero the slope 0. That is
right only if the root's argument is stationary, as a sum of squares is. `RootProbe` finds that out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.levels import Box, is_tracked
from gradrules.core.linear_maps import CorePullback, Derivative, Elementwise, Pulled, Wanted
from gradrules.core.operands import as_array, dtype_of, is_inexact
from gradrules.core.operation import Operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Scatter, conjugate, spread
from gradrules.core.values import Array, Mask, Operand
from gradrules.traces.sweep import Masking


def may_hold(mask: Mask) -> bool:
    """False if a mask is known to be empty. One that `prepare` traces may fill in a replay."""
    return isinstance(mask, Box) or bool(mask.any() if type(mask) is np.ndarray else mask)


def _replaced(mask: Mask, new: Operand, old: Array) -> Any:
    return np.where(mask, new, old) if may_hold(mask) else old


def _is_known(arg: object) -> bool:
    return is_inexact(arg) or type(arg) is int


def _roots_of_zero(op: Operation, args: Sequence[Any]) -> Mask:
    if op.traits.exponent is None:
        return False
    exponent = op.traits.exponent(*args)
    is_root = (exponent >= 0.5) & (exponent < 1)  # below, even the root of a square is steep
    return may_hold(is_root) and is_root & (args[0] == 0)


def has_root_of_zero(op: Operation, args: Sequence[Any]) -> bool:
    return may_hold(_roots_of_zero(op, args))


class Limits(Masking):
    """The steps of a masked sweep in which what is infinite counts as constant.

    A pole also makes an infinity, which is not constant. But a cotangent of 0 still flows into it,
    and meets the pole's own infinite partial, so the inputs that move it get NaN.
    """

    def __init__(self, flattens_roots: bool = True) -> None:
        self.flattens_roots = flattens_roots
        self.met_root = False
        self.is_nested = False  # an enclosing derivative follows the argument of such a root

    def pull(self, derivative: Derivative, g: Any, live: Mask, wanted: Wanted) -> Pulled:
        if isinstance(derivative, Elementwise):
            if not (derivative.op.traits.linear or derivative.op.traits.selects):
                return self._elementwise(derivative, g, live, wanted)
        elif isinstance(derivative, CorePullback) and derivative.op.traits.multilinear:
            derivative = derivative.at([_without_infinities(arg) for arg in derivative.args])
        return derivative.pull_live(g, live, wanted)

    def _partials(self, derivative: Elementwise, wanted: Wanted) -> list[Any]:
        return derivative.factors(wanted)

    def _elementwise(self, derivative: Elementwise, g: Array, live: Mask, wanted: Wanted) -> Pulled:
        value, partials = stop_gradient(derivative.value), self._partials(derivative, wanted)
        args = [stop_gradient(arg) if _is_known(arg) else 1 for arg in derivative.args]
        any_infinite = _either([np.isinf(arg) for arg in args])
        spoiled = ~np.isfinite(stop_gradient(g))
        root = self._root(derivative, args, live)
        tangents: list[Any] = []
        for i, p in enumerate(partials):
            if p is None or type(p) is int:
                tangents.append(None if p is None else g * p)
                continue
            if may_hold(any_infinite):
                settled = _settled(value, args[i], any_infinite)
                p = _replaced(settled & ~np.isfinite(stop_gradient(p)), 0, p)
            if derivative.op.traits.overflows:  # as in 1 / (1 + exp(900))
                p = _replaced(np.isinf(value) & (stop_gradient(g) == 0), 0, p)
            if i == 0:
                p = _replaced(root, 0, p)
            tangent = g * conjugate(p)
            if may_hold(spoiled):
                zero = spoiled & (stop_gradient(p) == 0)
                held = zero & _held_at_zero(derivative, args, partials, i)
                tangent = _replaced(held | (zero & any_infinite), 0, g) * conjugate(p)
                if is_tracked(p) and may_hold(held):  # this 0 has no derivative if the factor moves
                    tangent = tangent + 0 * np.cbrt(np.real(np.where(held, p, 0)))
            if i == 0 and may_hold(root):
                tangent = self._past_root(tangent, g, root)
            tangents.append(tangent if live is True else np.where(live, tangent, 0))
        return tangents, [live] * len(tangents)

    def _root(self, derivative: Elementwise, args: Sequence[Any], live: Mask) -> Mask:
        """The elements that are a root of zero."""
        if not self.flattens_roots or not is_inexact(derivative.value):
            return False
        root = derivative.value.dtype.kind == "f" and _roots_of_zero(derivative.op, args)
        if may_hold(root) and may_hold(root & live):
            self.met_root = True
            self.is_nested |= is_tracked(derivative.args[0])
        return root

    def _past_root(self, tangent: Array, g: Array, root: Mask) -> Array:
        return tangent


def _either(masks: Sequence[Any]) -> Mask:
    found: Mask = np.False_
    for mask in masks:
        found = found | mask if may_hold(mask) else found
    return found


def _settled(value: Array | None, arg: Operand, any_infinite: Mask) -> Mask:
    """Where an argument has no effect, because it or another is infinite."""
    if value is None:  # a product with a constant
        return any_infinite
    stays = (np.isinf(value) & (arg != 0)) | (value == 0)  # as 0.5**inf does, but not inf / 0
    return (any_infinite & stays) | (np.isinf(arg) & np.isfinite(value))


def _held_at_zero(
    derivative: Elementwise, args: Sequence[Any], partials: Sequence[Any], position: int
) -> Mask:
    """Where another factor, or the numerator, is 0 and leaves this argument no effect.

    If that one moves, its own tangent must be what shows the cotangent's infinity.
    """
    traits, held = derivative.op.traits, []
    for i in range(len(args)) if traits.multilinear else traits.linear_in:
        if i != position and partials[i] is not None:
            held.append((args[i] == 0) & (stop_gradient(partials[i]) != 0))
        elif i != position and not is_tracked(derivative.args[i]):
            held.append(args[i] == 0)
    return _either(held)


def _without_infinities(factor: Array) -> object:
    return _replaced(np.isinf(stop_gradient(factor)), 0, factor)


class RootProbe(Limits):
    """Finds the gradient of a random sum of the arguments of roots of zero.

    A partial that is 0 is taken at arguments that are `nudge` away. So the result is in proportion
    to a small nudge, or less, where the argument is smooth and stationary, but not for `abs(x)`.
    """

    def __init__(self, nudge: float, weight: float = 1.0) -> None:
        super().__init__()
        self._nudge, self._weight = nudge, weight
        self._random = np.random.default_rng(0)

    def seed(self, g: Array) -> Array:
        return np.zeros(g.shape, g.dtype)[()]

    def _draw(self, like: Array) -> Array:
        return self._random.uniform(1, 2, like.shape).astype(np.finfo(dtype_of(like)).dtype)

    def _nudged(self, args: Sequence[Any], wanted: Wanted) -> list[Any]:
        return [
            arg + self._nudge * self._draw(arg)
            if is_inexact(arg) and (node is not None or is_tracked(arg))
            else arg
            for arg, node in zip(args, wanted, strict=False)
        ]

    def pull(self, derivative: Derivative, g: Any, live: Mask, wanted: Wanted) -> Pulled:
        tangents, masks = super().pull(derivative, g, live, wanted)
        if not self._nudge or (isinstance(derivative, Elementwise) and derivative.args):
            return tangents, masks
        if isinstance(derivative, CorePullback):
            traits = derivative.op.traits
            if traits.linear or traits.selects or traits.rearranges or traits.linear_in:
                return tangents, masks
            if traits.multilinear:
                return self._past_zero_factors(derivative, g, live, wanted, tangents), masks
        return _unless_stopped(g, tangents), masks

    def _partials(self, derivative: Elementwise, wanted: Wanted) -> list[Any]:
        partials, args = derivative.factors(wanted), derivative.args
        flat = [p is not None and type(p) is not int and stop_gradient(p) == 0 for p in partials]
        if not self._nudge or not args:
            return partials
        if derivative.op.traits.multilinear:  # only a product of two zeros is curved
            flat = [
                mask & (arg is not None and stop_gradient(arg) == 0)
                for mask, arg in zip(flat, args, strict=True)
            ]
        nudged = self._nudged(args, wanted)  # in any case, so that each probe draws the same
        if not any(map(may_hold, flat)):
            return partials
        nearby = Elementwise(derivative.op, derivative.partials, derivative.value, nudged)
        rows = zip(flat, nearby.factors(wanted), partials, strict=True)
        return [None if p is None else _replaced(mask, other, p) for mask, other, p in rows]

    def _past_zero_factors(
        self,
        derivative: CorePullback,
        g: Array,
        live: Mask,
        wanted: Wanted,
        tangents: Sequence[Any],
    ) -> list[Any]:
        nearby = derivative.at(self._nudged(derivative.args, wanted))
        others = super().pull(nearby, g, live, wanted)[0]
        return [
            None if t is None else _replaced(stop_gradient(arg) == 0, other, t)
            for arg, other, t in zip(derivative.args, others, tangents, strict=False)
        ]

    def _past_root(self, tangent: Array, g: Array, root: Mask) -> Array:
        # A root inside another's argument is itself about as large as the nudge.
        through = np.abs(stop_gradient(g)) / self._nudge if self._nudge else 0
        return np.where(root, self._draw(tangent) * (self._weight + through), tangent)


def _unless_stopped(g: Any, tangents: Sequence[Any]) -> list[Any]:
    """A rule that cannot be nudged may be flat only by a convention, so it never stops a probe."""

    def size(parts: Sequence[Any]) -> Any:
        arrays = [p.values if type(p) is Scatter else p for p in parts if p is not None]
        return sum((np.sum(np.abs(stop_gradient(as_array(a)))) for a in arrays), np.float16(0))

    passed = np.where(size(tangents) == 0, size(g if type(g) is list else [g]), 0)
    return [
        t if t is None or type(t) is Scatter else t + spread(passed, np.shape(t)) for t in tangents
    ]
