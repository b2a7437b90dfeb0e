"""Forward mode: each value carries its tangent, and nothing is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import assign, is_view_of, was_written
from gradrules.core.containers import flatten, flatten_data
from gradrules.core.levels import Box, concrete, unrecorded
from gradrules.core.linear_maps import CorePullback, Derivative, UserCall
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.operation import Operation
from gradrules.core.snapshots import snapshot
from gradrules.core.tangents import Spec, project, spread
from gradrules.core.telling import gathering
from gradrules.core.values import Array, Index, Mask, Plain
from gradrules.errors import EscapeError, NoRuleError
from gradrules.traces.deciders import is_deriving
from gradrules.traces.kinks import Corner, Kinked, may_be_zero, off_zero
from gradrules.traces.lanes import BESIDE_ZERO, UNEVEN, Lane, moving_elements, shows_kink
from gradrules.traces.sweep import Node, Sums
from gradrules.traces.ties import Tie, Topic, is_batched
from gradrules.traces.transpose import transpose
from gradrules.tracked import box


class Undefined:
    """A tangent that does not exist. As in reverse mode, that matters only if it is used."""

    def __init__(self, error: NoRuleError) -> None:
        self.error = error


class Forked:
    """The node of a value that comes from a kink: its tangent, and others that test the kink."""

    def __init__(self, tangent: object, others: dict[Lane, Any]) -> None:
        self.tangent, self.others = tangent, others


def _along(node: object, lane: Lane | None) -> Any:
    """A node's tangent in a lane, or with None its true one."""
    is_forked = type(node) is Forked
    if type(node) is Forked and lane in node.others:
        return node.others[lane]
    if lane is None or lane is BESIDE_ZERO:
        return node.tangent if is_forked else node  # type: ignore[attr-defined]
    return None


def _lanes(nodes: Sequence[Any]) -> list[Lane]:
    return list({lane: None for node in nodes if type(node) is Forked for lane in node.others})


def _fork(value: Box, lane: Lane, tangent: object) -> None:
    if type(tangent) is not Undefined:
        node = value._node
        others = node.others if type(node) is Forked else {}
        value._node = Forked(_along(node, None), others | {lane: tangent})


class Dual(Kinked):
    """A box's node is its tangent: of its value's shape and dtype, None for zero, or Undefined."""

    mode = "forward"
    _has_forks = False
    _moved: tuple[Topic, ...] = ()
    _divisions: tuple[tuple[Array, Array], ...] = ()  # those by zero

    def lift(self, value: Any) -> Any:
        return box(value, self, None)

    def tangents(self, values: Sequence[Any], lane: Lane | None = None) -> list[Any]:
        nodes = self._nodes(values)
        return [_along(node, lane) for node in nodes] if self._has_forks else nodes

    def _nodes(self, values: Sequence[Any]) -> list[Any]:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        return [v._node if self.owns(v) else None for v in values]

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tangents = self.tangents(args)
        values = [self.open(arg) for arg in args]
        traits = op.traits
        if op.derivative is None:
            answer = op.bind(*values, **kwargs)
            if traits.compares is not None and self.inputs is not None:
                traits.compares(self, op, answer, *args, **kwargs)
            return answer
        value, derivative = op.derivative.linearize(op, values, kwargs)
        if isinstance(derivative, CorePullback):
            derivative = _Transposed(derivative, values, value)
        is_view = traits.view and is_view_of(value, values[0])
        copy = not is_view and any(map(was_written, args))
        result: Any = self._carry(value, derivative, tangents, copy)
        if self._has_forks:
            self._carry_lanes(value, derivative, args, result, copy)
        if traits.compares is not None and self.inputs is not None:
            traits.compares(self, op, result, *args, **kwargs)
        if op.function is np.divide and self.owns(args[1]) and not concrete(args[1]).all():
            self._divisions += ((snapshot(args[0]), snapshot(args[1])),)
        if traits.vanishes and self.inputs is not None and self._may_vanish(op, args, result):
            self._fork_at_zero(op, args, kwargs, result)
        if traits.kink or self.has_kinks:
            return self.past_kinks(op, args, kwargs, result)
        return result

    def process_rule(self, call: UserCall) -> Any:
        tangents = self.tangents(call.leaves)
        wanted = [Spec.of(leaf) if self.owns(leaf) else None for leaf in call.leaves]
        value, derivative = call.linearize(wanted)
        copy = any(map(was_written, call.leaves))
        result = self._carry(value, derivative, tangents, copy)
        if self._has_forks:
            self._carry_lanes(value, derivative, call.leaves, result, copy)
        return result

    def _carry(
        self, value: object, derivative: Derivative, tangents: list[Any], copy: bool
    ) -> object:
        """With `copy`, an argument's tangent is being changed in place, and must not be shared."""
        leaves, structure = flatten_data(value)
        results: Sequence[Any] = [None] * len(leaves)
        if undefined := [t for t in tangents if type(t) is Undefined]:
            results = undefined[:1] * len(leaves)
        elif any(t is not None for t in tangents) and any(map(is_inexact, leaves)):
            try:
                with np.errstate(all="ignore"):
                    results = derivative.push(tangents)
            except NoRuleError as error:
                results = [Undefined(error)] * len(leaves)
        for i, tangent in enumerate(results):
            leaf = leaves[i]
            if is_inexact(leaf):
                if tangent is not None and type(tangent) is not Undefined:
                    tangent = _fitted(tangent, leaf, copy)
                leaves[i] = box(leaf, self, tangent)
        return structure.build(leaves)

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        whole, part = self._nodes((root, value))
        root._value = assign(root._value, index, self.open(value), add)
        others = {}
        for lane in _lanes((whole, part)):
            is_own = bool(root._version) and lane in _lanes((whole,))
            others[lane] = _written(
                root, _along(whole, lane), is_own, index, _along(part, lane), add
            )
        # Until the first write, other values may share the tangent.
        whole, part = _along(whole, None), _along(part, None)
        root._node = _written(root, whole, bool(root._version), index, part, add)
        for lane, tangent in others.items():
            _fork(root, lane, tangent)

    def _carry_lanes(
        self, value: object, derivative: Derivative, args: Sequence[Any], result: object, copy: bool
    ) -> None:
        for lane in _lanes(self._nodes(args)):
            if lane is BESIDE_ZERO and not (is_inexact(value) and may_be_zero(concrete(value))):
                continue
            with unrecorded(), gathering():
                twin = self._carry(value, derivative, self.tangents(args, lane), copy)
            for leaf, other in zip(flatten(result)[0], flatten(twin)[0], strict=True):
                if self.owns(leaf):
                    _fork(leaf, lane, other._node)

    def _may_vanish(self, op: Operation, args: Sequence[Any], result: object) -> bool:
        if op.traits.multilinear:  # only a product of two zeros has no slope
            if not (self.owns(args[0]) and self.owns(args[1]) and may_be_zero(concrete(args[1]))):
                return False
        return self.owns(result) and may_be_zero(concrete(result)) and not is_deriving()

    def _fork_at_zero(
        self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any], result: Box
    ) -> None:
        self._has_forks = True
        (tangent,) = self.tangents((result,), BESIDE_ZERO)
        with np.errstate(all="ignore"):
            if tangent is not None and type(tangent) is not Undefined:
                if not is_batched(result) and (found := off_zero(op, args, kwargs)) is not None:
                    value, beside = concrete(result), found[1]
                    if isinstance(beside, CorePullback):
                        beside = _Transposed(beside, list(beside.args), value)
                    other: Any = self._carry(value, beside, self.tangents(args, BESIDE_ZERO), False)
                    if type(other._node) is not Undefined and other._node is not None:
                        tangent = _fitted(np.where(found[0], other._node, tangent), value)
        _fork(result, BESIDE_ZERO, tangent)

    def is_magnitude(self, box: Box) -> bool:
        return BESIDE_ZERO in _lanes((box._node,))

    def divisions(self) -> Sequence[tuple[Array, Array]]:
        found, self._divisions = self._divisions, ()
        return found

    def _moves(self, tie: Tie, lane: Lane = BESIDE_ZERO) -> Mask:
        """The elements of a tie that move."""
        sides = self.tangents((tie.a, tie.b), lane)
        if any(type(t) is Undefined for t in sides) or all(t is None for t in sides):
            return np.False_
        return moving_elements(tie, sides, self.input_nodes, self.sizes)

    def suspect(self, tie: Tie) -> None:
        if tie.topic in self._moved:
            return
        lanes = (BESIDE_ZERO, UNEVEN) if tie.topic.kind == "kink" else (BESIDE_ZERO,)
        if any(np.any(self._moves(tie, lane)) for lane in lanes):
            self._moved += (tie.topic,)

    def shared(self, tie: Tie, weights: Plain) -> None:
        if np.any(moves := self._moves(tie)):
            y: Any = tie.a
            a, b = (0 if t is None else t for t in self.tangents((y, tie.b), BESIDE_ZERO))
            with unrecorded():
                self._add_to_lane(y, UNEVEN, np.where(moves, (b - a) * weights, 0))

    def _add_to_lane(self, y: Box, lane: Lane, tangent: Array) -> None:
        self._has_forks = True
        earlier = _along(y._node, lane)
        _fork(y, lane, _fitted(tangent if earlier is None else tangent + earlier, concrete(y)))

    def suspect_corner(self, corner: Corner) -> None:
        """Start a lane at the elements that cross a kink, to see whether it reaches the result."""
        if np.any(moves := self._moves(corner.tie)):
            y, lane = corner.result, (corner.tie.topic, corner.always)
            start = np.nan if corner.always else self.fresh_weights(y)
            self._add_to_lane(y, lane, np.where(moves, start, 0))

    def moving(self, outputs: Sequence[Any]) -> list[Topic]:
        found = dict.fromkeys(self._moved)
        for output, node in zip(outputs, self._nodes(outputs), strict=True):
            for lane in _lanes((node,)):
                if type(lane) is tuple and (slope := node.others[lane]) is not None:
                    topic, always = lane
                    tangent = None if type(node.tangent) is Undefined else node.tangent
                    if shows_kink(topic, always, slope, output, tangent):
                        found[topic] = None
        return list(found)


def _fitted(tangent: object, value: Array, copy: bool = False) -> object:
    fitted = spread(project(as_array(tangent), value.dtype), value.shape)
    if isinstance(value, np.ndarray):
        return np.copy(fitted) if copy or not value.shape else fitted
    return fitted[()] if isinstance(fitted, np.ndarray) else fitted


def _written(root: Array, whole: Any, is_own: bool, index: Index, part: Any, add: bool) -> object:
    """An array's tangent after a write. It is changed in place if it `is_own`."""
    if type(part) is Undefined:
        return part
    if type(whole) is Undefined or (whole is None and part is None):
        return whole
    if whole is None:
        whole = np.zeros(root.shape, root.dtype)
    elif not is_own:
        whole = np.copy(whole)
    return assign(whole, index, 0 if part is None else part, add)


class _Transposed(Derivative):
    """The pushforward of a core operation that has only a pullback."""

    __slots__ = ("args", "derivative", "value")

    def __init__(self, derivative: CorePullback, args: list[Any], value: object) -> None:
        self.derivative, self.args, self.value = derivative, args, value

    def push(self, tangents: Sequence[Any]) -> Sequence[Any]:
        op, args = self.derivative.op, self.args
        traits = op.traits

        def applied(changed: Sequence[Any]) -> Any:
            return self.derivative.rerun(changed)[0]

        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        if traits.multilinear:
            terms = [applied([*args[:i], tangents[i], *args[i + 1 :]]) for i in moving]
            return [sum(terms[1:], terms[0])]
        if traits.linear and traits.view:
            return [applied([tangents[0], *args[1:]])]
        if traits.linear and all(is_inexact(arg) or not is_number(arg) for arg in args):
            zeros = [Spec.of(arg).zeros() if is_number(arg) else arg for arg in args]
            return [applied([z if t is None else t for z, t in zip(zeros, tangents, strict=True)])]
        outputs = flatten_data(self.value)[0]
        point = [Spec.of(y).zeros() if is_inexact(y) else None for y in outputs]
        try:
            return self._through_pullback(point, tangents)
        except NoRuleError:
            if len(point) == 1:
                raise
        # Some outputs have no derivative here, such as the eigenvectors of equal eigenvalues.
        results: list[Any] = []
        for i, zero in enumerate(point):
            alone = [zero if j == i else None for j in range(len(point))]
            try:
                results.append(None if zero is None else self._through_pullback(alone, tangents)[i])
            except NoRuleError as error:
                results.append(Undefined(error))
        return results

    def _through_pullback(self, point: list[Any], tangents: Sequence[Any]) -> list[Any]:
        nodes = [None if t is None else Node(x) for t, x in zip(tangents, self.args, strict=True)]

        def pull(g: list[Any]) -> list[Any]:
            sums = Sums()
            sums.add_all(nodes, self.derivative.pull(g[0] if is_inexact(self.value) else g, nodes))
            return [None if node is None else sums.get(node) for node in nodes]

        return transpose(pull, point, tangents)[0]
