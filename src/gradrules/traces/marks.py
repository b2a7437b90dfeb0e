"""Whether the ties on a tape move, from sweeps that are made only if there was one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.core.levels import Box, concrete, unrecorded
from gradrules.core.linear_maps import CorePullback, Derivative, Elementwise
from gradrules.core.operands import shape_of
from gradrules.core.operation import NO_KEYWORDS, operation
from gradrules.core.snapshots import snapshot
from gradrules.core.telling import for_check, gathering, suspects
from gradrules.core.values import Array, Mask, Plain
from gradrules.traces.kinks import Corner, hand_down, irregular, may_be_zero, off_zero
from gradrules.traces.sweep import DoubleNode, Entry, Node, Parents, Sweep
from gradrules.traces.ties import Tie, Topic

if TYPE_CHECKING:
    from gradrules.traces.tape import Tape

_DIVIDE = operation(np.divide)


class Mark(Entry):
    """The place of a tie on the tape. Only a `TieSweep` stops there."""

    __slots__ = ("always", "needed", "noise", "result", "sides", "topic")

    def __init__(self, tape: Tape, tie: Tie, corner: Corner | None = None) -> None:
        self.topic, self.needed, self.noise = tie.topic, tie.needed, tie.noise
        self.sides = [side._node if tape.owns(side) else None for side in (tie.a, tie.b)]
        self.result: Node | None = None if corner is None else corner.result._node
        self.always = corner is not None and corner.always

    def backward(self, sweep: Sweep) -> None:
        pass


class Share(Mark):
    """The place of a tie whose slopes could be shared in another way. See `Kinked.shared`."""

    __slots__ = ("weights",)

    def __init__(self, tape: Tape, tie: Tie, weights: Plain) -> None:
        super().__init__(tape, tie)
        self.weights = weights

    def backward(self, sweep: Sweep) -> None:
        tied, other = self.sides
        if isinstance(sweep, TieSweep) and sweep.passes_zeros and tied in sweep.cotangents:
            assert tied is not None
            g = _finite(for_check(sweep.cotangents[tied]) * self.weights)
            sweep.seed(tied, -g)
            if other is not None:
                sweep.seed(other, g)


class TieSweep(Sweep):
    """A sweep that no result depends on. A derivative that fails counts as zero in it."""

    def __init__(self, masked: bool, visit: Callable[[Mark, TieSweep], None]) -> None:
        super().__init__([], masked, False, None)
        self.visit = visit
        self.passes_zeros = False  # it takes the slopes of `off_zero`
        self.reasons: list[Mask] = []  # what a replay must find the same, for the same verdict

    def run(self, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):
            if type(entry) is Mark:
                self.visit(entry, self)
                continue
            try:
                if self.passes_zeros and self._has_died(entry):
                    continue
                if not (self.passes_zeros and entry in self.cotangents and self._pass(entry)):
                    entry.backward(self)
            except Exception:
                continue

    def _has_died(self, node: Any) -> bool:
        """Drop a traced cotangent of zero, so that a replay need sweep only as far as this."""
        g = self.cotangents.get(node)
        if not isinstance(g, Box) or not isinstance(g := for_check(g), Box) or concrete(g).any():
            return False
        self.reasons.append(np.any(for_check(g)))
        del self.cotangents[node]
        return True

    def seed(self, node: Node, g: Array) -> None:
        self.cotangents.add(node, g)
        if self.live is not None:
            self.live.mark(node, g != 0)

    def _pass(self, node: Any) -> bool:
        """Move the cotangent of the zeros of a size on. Whether that is all of it."""
        if type(node) is DoubleNode and (
            node.value is None or not may_be_zero(concrete(node.value))
        ):
            return False
        derivative = _builtin_derivative(node)
        if derivative is None or not derivative.op.traits.vanishes:
            return False
        op = derivative.op
        if op.traits.multilinear and None in node.parents:
            return False
        found = off_zero(op, derivative.args, getattr(derivative, "kwargs", NO_KEYWORDS))
        if found is None:
            return False
        zero, beside = found
        g = self.cotangents[node]
        tangents = beside.pull(np.where(zero, g, 0), node.parents)
        for parent, tangent in zip(node.parents, tangents, strict=True):
            if parent is not None and tangent is not None:
                self.seed(parent, _finite(for_check(tangent)))
        self.cotangents[node] = np.where(zero, 0, g)
        if self.live is not None:
            self.live.mark(node, self.live.pop_mask(node) & np.logical_not(zero))
        return bool(np.all(zero))


def _finite(values: Array) -> Array:
    return np.where(np.isnan(values), 0, values)


def _builtin_derivative(node: Node) -> Elementwise | CorePullback | None:
    derivative: Derivative | None = node.derivative
    if type(node) is DoubleNode and derivative is None:
        derivative = node.in_general()
    return derivative if isinstance(derivative, (Elementwise, CorePullback)) else None


def is_magnitude(node: Node | None, depth: int = 6) -> bool:
    """Whether a node is a size such as `abs(u)`, or a sum, a multiple or the largest of some."""
    if node is None or not depth or (derivative := _builtin_derivative(node)) is None:
        return False
    op, traits = derivative.op, derivative.op.traits
    if traits.vanishes and not (traits.multilinear and None in node.parents):
        return True
    keeps_zero = traits.linear or traits.multilinear or traits.linear_in or traits.selects
    if not keeps_zero or op.function is np.subtract:
        return False
    return any(is_magnitude(parent, depth - 1) for parent in node.parents)


def is_extreme(node: Node, of: Node) -> bool:
    derivative = node.derivative
    is_reduced = isinstance(derivative, CorePullback) and derivative.op.function in (np.max, np.min)
    return is_reduced and node.parents[0] is of


def divisions(entries: Sequence[Entry]) -> Iterator[tuple[Array, Array, Node]]:
    """The operands of each division by a tracked value, and the divisor's node."""
    for node in entries:
        if isinstance(node, Node) and getattr(node, "op", _DIVIDE) is _DIVIDE:
            derivative = _builtin_derivative(node)
            if derivative is not None and derivative.op is _DIVIDE and node.parents[1] is not None:
                yield derivative.args[0], derivative.args[1], node.parents[1]


def moving_topics(tape: Tape, outputs: Parents) -> list[Topic]:
    topics = list(tape.topics or ())
    used: list[Plain | None] = []
    slopes: list[tuple[Topic, Array, Plain, float]] = []
    with unrecorded(), gathering():
        if tape.has_corners:
            _find_uses(tape, outputs, used, slopes)
        moves, reasons = _moves(tape, topics, used)
        if not moves:
            topics = []
        elif len(topics) > 1:
            verdicts = {topic: _moves(tape, [topic], used) for topic in topics}
            topics = [topic for topic in topics if verdicts[topic][0]]
            reasons = [reason for _, each in verdicts.values() for reason in each]
    for reason in reasons:
        suspects(reason)
    for slope in slopes:
        hand_down(*slope)
    return topics


def _find_uses(
    tape: Tape,
    outputs: Parents,
    used: list[Plain | None],
    slopes: list[tuple[Topic, Array, Plain, float]],
) -> None:
    """For each corner, the elements that the result uses, and the slopes that leave it in doubt."""

    def visit(mark: Mark, sweep: TieSweep) -> None:
        if mark.result is None:
            return
        g = sweep.cotangents.get(mark.result)
        if g is None:
            used.append(None)
            return
        assert sweep.live is not None
        live = (concrete(sweep.live.get(mark.result, 1)) != 0) & (concrete(mark.needed) < np.inf)
        if not mark.always:
            sizes = [np.abs(concrete(other)) for other in sweep.cotangents.values()]
            largest = max(float(np.max(s, initial=0, where=s < np.inf)) for s in sizes)
            noise = float(np.finfo(g.dtype).eps) ** 0.65 * largest
            is_flat = np.abs(concrete(g)) <= noise
            slopes.append((mark.topic, snapshot(g), live & is_flat, noise))
            live = live & ~is_flat
        used.append(live)

    sweep = TieSweep(True, visit)
    for i, node in enumerate(outputs):
        if node is not None:
            sweep.seed(node, irregular(node.shape, node.dtype, 97 * i))
    tape.sweep_ties(sweep)


def _moves(tape: Tape, topics: list[Topic], used: list[Plain | None]) -> tuple[bool, list[Mask]]:
    """Whether any of the gaps moves, and the reasons.

    Each is weighted so that the gradient of their sum exceeds 1 if so.
    """
    start = 0  # in the irregular numbers

    def visit(mark: Mark, sweep: TieSweep) -> None:
        nonlocal start
        counts = np.True_ if mark.result is None else next(uses, None)
        if counts is None or mark.topic not in topics or not counts.any():
            return
        dtype = np.result_type(*[side.dtype for side in mark.sides if side is not None])
        least = float(np.finfo(dtype).tiny) ** 0.5
        bound = np.maximum(np.maximum(mark.needed, mark.noise), least)
        weights = irregular(shape_of(bound), dtype, start) / bound
        weights = weights if counts is np.True_ else np.where(counts, weights, 0)
        start += weights.size
        for side, sign in zip(mark.sides, (1, -1), strict=True):
            if side is not None:
                sweep.seed(side, sign * weights)

    for masked in (False, True):
        uses, start = iter(used), 0
        sweep = TieSweep(masked, visit)
        sweep.passes_zeros = True
        tape.sweep_ties(sweep)
        pairs = zip(map(sweep.cotangents.get, tape.input_nodes), tape.sizes, strict=True)
        with np.errstate(all="ignore"):
            speeds = [np.abs(for_check(g)) * size for g, size in pairs if g is not None]
            for speed in speeds:
                if concrete(moves := np.any(speed >= 1)):
                    return True, [moves]
            still = [~np.any(speed >= 1) if masked else np.all(speed < 1) for speed in speeds]
        if all(map(concrete, still)):  # else there is a NaN
            break
    return False, sweep.reasons + still
