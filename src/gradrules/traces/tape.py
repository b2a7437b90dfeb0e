"""Reverse mode: record each call's derivative, then apply them last to first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import assign
from gradrules.core.containers import flatten
from gradrules.core.levels import Box, Trace, decide
from gradrules.core.linear_maps import Derivative, NoDerivative, Roll, Total, rolled
from gradrules.core.locks import new_lock
from gradrules.core.operands import is_inexact
from gradrules.core.operation import Operation, operation
from gradrules.core.snapshots import snapshot
from gradrules.errors import EscapeError
from gradrules.traces.sweep import FLOAT, Constant, DoubleNode, Joint, Node, Sweep, Write
from gradrules.tracked import TrackedArray, TrackedScalar, box

_POWER, _SQUARE = operation(np.power), operation(np.square)
_ARRAY, _DOUBLE = np.ndarray, np.float64
_SCALARS = {TrackedScalar, float, int, _DOUBLE}


class Tape(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Any] = []  # each has a `backward`
        self.drops_elements = False
        self.sweeps_once = False
        self._undone: list[Write] = []
        self._sweeping = new_lock()  # a sweep changes the arrays that were written to

    def input(self, value: Any) -> Any:
        return box(value, self, Node(value))

    def lift(self, value: Any) -> Any:
        self.entries.append(node := Constant(value))
        return box(value, self, node)

    def shortcut(self, op: Operation, args: Sequence[Any]) -> Any:
        if self.closed is not None or type(self) is not Tape:
            return None
        if op.plain_ufunc is not op.composite:
            return self._whole_array(op.function, *args)
        if op is _POWER and type(args[1]) is int and args[1] == 2:
            if type(args[0]._value) is _ARRAY:  # a lower trace must see which rule is needed
                op, args = _SQUARE, args[:1]
        values, kept, parents = [], [], []
        for arg in args:
            kind, parent = type(arg), None
            if (kind is TrackedScalar or kind is TrackedArray) and arg._trace is self:
                parent = arg._node
                arg = stored = arg._value
                if parent.dtype is not FLOAT or type(arg) is TrackedArray:
                    return None
                if type(arg) is TrackedScalar and not _SCALARS.issuperset(map(type, args)):
                    return None
            elif kind is float or kind is int or kind is _DOUBLE:
                if arg != arg:
                    return None
                stored = None if op.traits.linear else _DOUBLE(arg)
            elif kind is _ARRAY and arg.dtype is FLOAT:
                stored = None if op.traits.linear else snapshot(arg)
            else:
                return None
            values.append(arg)
            kept.append(stored)
            parents.append(parent)
        value = result = op.evaluate(*values)
        if op.traits.linear:
            value, kept = None, [None] * len(kept)
        elif op.traits.multilinear and None in parents:  # only the constant factor is needed
            value, kept[parents[0] is None] = None, None
        node = DoubleNode(op, result.shape, value, tuple(kept), parents)
        self.entries.append(node)
        return (TrackedArray if type(result) is _ARRAY else TrackedScalar)(result, self, node)

    def _whole_array(self, function: Any, x: Any, *options: Any) -> Any:
        if type(x) is not TrackedArray or x._trace is not self:
            return None
        parents = (x._node,)
        if type(x._value) is not _ARRAY or x._dtype is not FLOAT:
            return None
        derivative: Derivative
        if function is np.sum and not options:
            value, derivative = np.add.reduce(x._value, None), Total(x._shape)
        elif function is np.roll and len(x._shape) == len(options) == 1 and type(options[0]) is int:
            value, derivative = rolled(x._value, options[0]), Roll(options[0])
        else:
            return None
        self.entries.append(node := Node(value, derivative, parents))
        return box(value, self, node)

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        rule, traits = op.builtin, op.traits
        if rule is NoDerivative:
            return op.bind(*map(self.open, args), **kwargs)
        values, parents = [], []
        for arg in args:
            kind = type(arg)
            if (kind is TrackedScalar or kind is TrackedArray) and arg._trace is self:
                parents.append(arg._node)
                values.append(arg._value)
            else:
                parents.append(None)
                values.append(arg if traits.linear or kind is float else snapshot(arg))
        value, derivative = rule.linearize(op, values, kwargs)
        result = self._record(value, derivative, parents)
        if traits.selects or traits.rearranges:
            if any(parent is not None and parent.computed for parent in parents):
                self.drops_elements |= traits.selects
            elif traits.rearranges and isinstance(result, Box) and result._trace is self:
                result._node.computed = False
        return result

    def process_rule(self, call: Any) -> Any:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        parents = [
            leaf._node if isinstance(leaf, Box) and leaf._trace is self else None
            for leaf in call.leaves
        ]
        value, derivative = call.linearize(parents)
        return self._record(value, derivative, parents)

    def _record(self, value: Any, derivative: Derivative, parents: list[Any]) -> Any:
        kind = type(value)
        if kind is np.float64 or (kind is np.ndarray and value.dtype is FLOAT) or is_inexact(value):
            node = Node(value, derivative, parents)
            self.entries.append(node)
            return (TrackedScalar if kind is np.float64 else box)(value, self, node)
        leaves, structure = flatten(value)
        outputs = [Node(leaf) if is_inexact(leaf) else None for leaf in leaves]
        self.entries.append(Joint(derivative, parents, outputs))
        for i, output in enumerate(outputs):
            if output is not None:
                output.computed = True
                leaves[i] = box(leaves[i], self, output)
        return structure.build(leaves)

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        mine = isinstance(value, Box) and value._trace is self
        entry = Write(root, index, value._node if mine else None, add)
        root._value = assign(root._value, index, self.open(value), add)
        self.entries.append(entry)
        self.drops_elements |= not add
        root._slot.computed = True

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """Record again, in the middle of a sweep."""
        closed, self.closed = self.closed, None
        try:
            with self:
                yield
        finally:
            self.closed = closed

    def sweep(
        self, seeds: Any, inputs: Sequence[Any], masked: bool, zeros_drop: bool = False
    ) -> list[Any]:
        """The cotangents of `inputs`, with None for zero, given (node, cotangent) of outputs."""
        with self._sweeping, np.errstate(all="ignore"):
            while self._undone:
                self._undone[-1].put(self._undone[-1].after)
                self._undone.pop().after = None
            sweep = Sweep(self._undone, masked, self.sweeps_once and not self.drops_elements)
            for node, g in seeds:
                sweep.cotangents.add(node, g)
                if sweep.live is not None:
                    sweep.live.mark(node, g != 0 if zeros_drop else True)
            for entry in reversed(self.entries):
                entry.backward(sweep)
        for node in sweep.cotangents:
            if node.derivative is not None:  # a checkpoint took the node off the tape
                raise node.derivative.leaked()
        return [sweep.cotangents.get(node) for node in inputs]


def has_nan(value: Any) -> bool:
    """Also true where infinities of both signs meet, which costs only a needless second look."""
    return bool(decide(np.isnan(np.sum(value) if value.shape else value)))
