"""Forward mode: each value carries its tangent, and nothing is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import assign, is_view_of, was_written
from gradrules.core.containers import flatten
from gradrules.core.linear_maps import CorePullback, Derivative, UserCall
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.operation import Operation
from gradrules.core.tangents import Spec, project, spread
from gradrules.errors import EscapeError, NoRuleError
from gradrules.traces.sweep import Node, Sums
from gradrules.traces.ties import Watchful
from gradrules.traces.transpose import transpose
from gradrules.tracked import box


class Undefined:
    """A tangent that does not exist. As in reverse mode, that matters only if it is used."""

    def __init__(self, error: NoRuleError) -> None:
        self.error = error


class Dual(Watchful):
    """A box's node is its tangent: of its value's shape and dtype, None for zero, or Undefined."""

    mode = "forward"

    def lift(self, value: Any) -> Any:
        return box(value, self, None)

    def tangents(self, values: Sequence[Any]) -> list[Any]:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        return [v._node if self.owns(v) else None for v in values]

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tangents = self.tangents(args)
        values = [self.open(arg) for arg in args]
        if op.derivative is None:
            return op.bind(*values, **kwargs)
        value, derivative = op.derivative.linearize(op, values, kwargs)
        if isinstance(derivative, CorePullback):
            derivative = _Transposed(derivative, values, value)
        is_view = op.traits.view and is_view_of(value, values[0])
        return self._carry(value, derivative, tangents, not is_view and any(map(was_written, args)))

    def process_rule(self, call: UserCall) -> Any:
        tangents = self.tangents(call.leaves)
        wanted = [(self.owns(leaf)) or None for leaf in call.leaves]
        value, derivative = call.linearize(wanted)
        return self._carry(value, derivative, tangents, any(map(was_written, call.leaves)))

    def _carry(
        self, value: object, derivative: Derivative, tangents: list[Any], copy: bool
    ) -> object:
        """With `copy`, an argument's tangent is being changed in place, and must not be shared."""
        leaves, structure = flatten(value)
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
                    tangent = spread(project(as_array(tangent), leaf.dtype), leaf.shape)
                    if isinstance(leaf, np.ndarray):
                        tangent = np.copy(tangent) if copy or not leaf.shape else tangent
                    elif isinstance(tangent, np.ndarray):
                        tangent = tangent[()]
                leaves[i] = box(leaf, self, tangent)
        return structure.build(leaves)

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        (tangent,) = self.tangents((value,))
        root._value = assign(root._value, index, self.open(value), add)
        whole = root._node
        if type(tangent) is Undefined:
            root._node = tangent
        elif type(whole) is not Undefined and (whole is not None or tangent is not None):
            if whole is None:
                whole = np.zeros(root.shape, root.dtype)
            elif not root._version:  # until now, other values may have shared it
                whole = np.copy(whole)
            root._node = assign(whole, index, 0 if tangent is None else tangent, add)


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
        outputs = flatten(self.value)[0]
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
