"""Reverse mode: record each call's derivative, then apply them last to first."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import assign, was_written
from gradrules.callstack import place_of_operation
from gradrules.core.containers import flatten_data
from gradrules.core.float_errors import silenced
from gradrules.core.levels import Box, concrete, is_mapping, is_tracked, recording_trace
from gradrules.core.linear_maps import Derivative, UserCall
from gradrules.core.locks import new_lock
from gradrules.core.operands import is_inexact
from gradrules.core.operation import Operation
from gradrules.core.snapshots import snapshot
from gradrules.core.values import Array, Plain
from gradrules.errors import EscapeError
from gradrules.traces.kinks import Corner, Kinked
from gradrules.traces.large import POWER, SQUARE, LargeNode, lean
from gradrules.traces.marks import (
    Mark,
    Share,
    TieSweep,
    divisions,
    is_extreme,
    is_magnitude,
    moving_topics,
)
from gradrules.traces.singular import has_root_of_zero
from gradrules.traces.sweep import (
    FLOAT,
    LARGE,
    UNARY,
    ConstantNode,
    DoubleNode,
    Entry,
    Forgotten,
    Joint,
    Masking,
    Node,
    Observer,
    Parents,
    Sweep,
    Write,
)
from gradrules.traces.ties import Tie, Topic
from gradrules.tracked import TrackedArray, TrackedScalar, box

_ARRAY, _DOUBLE = np.ndarray, np.float64
_PLAIN = {_ARRAY, _DOUBLE, float, int}
_BOXES = {TrackedScalar, TrackedArray}
_SCALARS = {TrackedScalar, float, int, _DOUBLE}


def _has_zero(scalars: Sequence[Any]) -> bool:
    return 0 in map(concrete, scalars)


class Tape(Kinked):
    has_corners = False
    _searched: Entry | None = None  # the last entry that `divisions` has seen

    def __init__(self, sweeps_once: bool = False) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.observer: Observer | None = None
        self.drops_elements = False
        self.sweeps_once = sweeps_once
        self.is_spent = False  # a sweep has freed values that another would need
        self.unshared: Container[Node] = ()  # the last sweep's results for these are new arrays
        self._undone: list[Write] = []
        # A sweep changes the arrays that were written to. No fork can go on with a single sweep.
        self.sweeping = threading.RLock() if sweeps_once else new_lock()

    def input(self, value: Any) -> Any:
        return box(value, self, Node(value))

    def lift(self, value: Any) -> Any:
        self.entries.append(node := ConstantNode(value))
        return box(value, self, node)

    def shortcut(self, op: Operation, args: Sequence[Any]) -> Any:
        if self.closed is not None:
            return None
        a = b = first = second = None
        for arg in args:
            a, first = b, second
            kind = type(arg)
            if kind in _BOXES:
                if arg._trace is not self:
                    return None
                second = arg._node if kind is TrackedScalar or arg._view else arg._slot
                b = arg._value
                if second.dtype is not FLOAT:
                    return None
                if type(b) not in _PLAIN and not self._takes_nested(op, b, args):
                    return None
            elif arg.dtype is FLOAT if kind is _ARRAY else kind in _PLAIN and arg == arg:
                b, second = arg, None
            else:
                return None
        value = op.evaluate(a, b) if a is not None else op.evaluate(b)
        is_array, traits = type(value) is _ARRAY, op.traits
        if a is None:
            a, b, first, second = b, UNARY, second, None
        elif op is POWER and kind is int and b == 2:
            op, b = SQUARE, UNARY
        elif traits.linear:  # its partials read nothing
            a = b = None
        elif first is None:
            a = snapshot(a) if type(a) is _ARRAY else _DOUBLE(a)
        elif second is None:
            b = snapshot(b) if kind is _ARRAY else _DOUBLE(b)
        node: Node
        if is_array and value.size > LARGE:
            count = 1 if b is UNARY else 2
            node = LargeNode(op, value, (a, b)[:count], (first, second)[:count])
            if op.traits.exponent and has_root_of_zero(op, (a, b)[:count]):
                self.sweeps_once = False  # its NaN will need more
        elif traits.linear:
            node = DoubleNode(op, value.shape, None, None, b, first, second)
        elif traits.multilinear and (first is None or second is None):  # it needs only the constant
            a, b = (a, None) if first is None else (None, b)
            node = DoubleNode(op, value.shape, None, a, b, first, second)
        else:
            node = DoubleNode(op, value.shape, value, a, b, first, second)
        # Finding the frame adds a tenth to the cost, so x**2 and ordinary scalars go without.
        if not (traits.linear or traits.multilinear or kind is int):
            is_ordinary = type(value) is _DOUBLE and 0.0 < math.fabs(value) < math.inf
            if traits.steep or not is_ordinary:
                node.place = place_of_operation()
        self.entries.append(node)
        result: Box = (TrackedArray if is_array else TrackedScalar)(value, self, node)
        if self.observer is not None:
            derivative = node.in_general() if type(node) is DoubleNode else node.derivative
            assert derivative is not None
            self.observer.recorded(node, derivative, node.parents, result)
        return result

    def _takes_nested(self, op: Operation, inner: object, args: Sequence[Any]) -> bool:
        """Whether `shortcut` may go on with a scalar of a lower trace."""
        if type(inner) is not TrackedScalar or not _SCALARS.issuperset(map(type, args)):
            return False
        may_be_kink = (op.traits.kink or self.has_kinks) and is_tracked(inner)
        return not (may_be_kink and (_has_zero(args) or recording_trace() or is_mapping()))

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        rule, traits = op.derivative, op.traits
        if rule is None:
            opened = list(map(self.open, args))
            is_plain = _PLAIN.issuperset(map(type, opened))
            answer = (op.evaluate if is_plain else op.bind)(*opened, **kwargs)
            if traits.compares is not None and self.inputs is not None:
                traits.compares(self, op, answer, *args, **kwargs)
            return answer
        values, parents = [], []
        for arg in args:
            kind = type(arg)
            if (kind is TrackedScalar or kind is TrackedArray) and arg._trace is self:
                parents.append(arg._node if kind is TrackedScalar or arg._view else arg._slot)
                values.append(arg._value)
            else:
                parents.append(None)
                values.append(arg if traits.linear or kind is float else snapshot(arg))
        value, derivative = rule.linearize(op, values, kwargs)
        if type(value) is TrackedArray and op.is_smooth_ufunc and value.dtype is FLOAT:
            if all(getattr(x, "dtype", FLOAT) is FLOAT for x in values):
                derivative = lean(op, value, values, parents)
                del parents[len(derivative.args) :]
        result = self.record(value, derivative, parents)
        if traits.compares is not None and self.inputs is not None:
            traits.compares(self, op, result, *args, **kwargs)
        if not (traits.linear or traits.multilinear or traits.selects):
            self.entries[-1].place = place_of_operation()
        if traits.rearranges or traits.selects:
            for parent in parents:
                if parent is not None and parent.computed:
                    self.drops_elements |= traits.selects
                    break
            else:
                if traits.rearranges and type(entry := self.entries[-1]) is Node:
                    entry.computed = False
        if (traits.kink and isinstance(value, Box)) or self.has_kinks:
            return self.past_kinks(op, args, kwargs, result)
        return result

    def suspect(self, tie: Tie) -> None:
        self.entries.append(Mark(self, tie))

    def suspect_corner(self, corner: Corner) -> None:
        self.has_corners = True
        self.entries.append(Mark(self, corner.tie, corner))

    def shared(self, tie: Tie, weights: Plain) -> None:
        self.entries.append(Share(self, tie, weights))

    def is_magnitude(self, box: Box) -> bool:
        return is_magnitude(box._node)

    def is_extreme(self, value: object, array: object) -> bool:
        if not (self.owns(value) and self.owns(array)) or was_written(value) or was_written(array):
            return False
        return len(value.shape) in (0, len(array.shape)) and is_extreme(value._node, array._node)

    def divisions(self) -> Iterable[tuple[Array, Array]]:
        new = list(itertools.takewhile(lambda x: x is not self._searched, reversed(self.entries)))
        self._searched = new[0] if new else self._searched
        return [(a, box(b, self, node)) for a, b, node in divisions(new)]

    def moving(self, outputs: Parents) -> list[Topic]:
        return moving_topics(self, outputs)

    @silenced
    def sweep_ties(self, sweep: TieSweep) -> None:
        """Run a sweep that leaves nothing changed."""
        with self.sweeping:
            sweep.undone = self._undone
            sweep.run(self.entries)
            self._redo()

    def _redo(self) -> None:
        while self._undone:
            self._undone[-1].put(self._undone[-1].after)
            self._undone.pop().after = None

    def process_rule(self, call: UserCall) -> Any:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        parents = []
        for leaf in call.leaves:
            parents.append(leaf._node if type(leaf) in _BOXES and leaf._trace is self else None)
        value, derivative = call.linearize(parents)
        result = self.record(value, derivative, parents)
        self.entries[-1].place = call.place
        return result

    def record(self, value: Any, derivative: Derivative, parents: Parents) -> object:
        """Put a call on the tape, and box the floats in its value."""
        kind = type(value)
        entry: Entry
        result: Any
        if kind is _DOUBLE or (kind is _ARRAY and value.dtype is FLOAT):
            entry = Node(value, derivative, parents)
            result = (TrackedScalar if kind is _DOUBLE else TrackedArray)(value, self, entry)
        elif is_inexact(value):
            result = box(value, self, entry := Node(value, derivative, parents))
        else:
            leaves, structure = flatten_data(value)
            outputs = [Node(leaf) if is_inexact(leaf) else None for leaf in leaves]
            for i, output in enumerate(outputs):
                if output is not None:
                    output.computed = True
                    leaves[i] = box(leaves[i], self, output)
            entry, result = Joint(derivative, parents, outputs), structure.build(leaves)
        self.entries.append(entry)
        if self.observer is not None:
            self.observer.recorded(entry, derivative, parents, result)
        return result

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        mine = self.owns(value)
        entry = Write(root, index, value._node if mine else None, add)
        root._value = assign(root._value, index, self.open(value), add)
        self.entries.append(entry)
        self.drops_elements |= not add
        root._slot.computed = True

    def clear(self) -> None:
        """After the last sweep. Writes refer back to their arrays, which would linger."""
        self.entries.clear()

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """Record again, in the middle of a sweep."""
        closed, self.closed = self.closed, None
        try:
            with self:
                yield
        finally:
            self.closed = closed

    @silenced
    def sweep(
        self,
        seeds: Iterable[tuple[Node | None, Array | None]],
        inputs: Parents,
        masked: bool | Masking,
        zeros_drop: bool = False,
    ) -> list[Any]:
        """The cotangents of `inputs`, with None for zero, given (node, cotangent) of outputs."""
        with self.sweeping:
            if self._undone:
                self._redo()
            is_last = self.sweeps_once and not self.drops_elements and self.observer is None
            sweep = Sweep(self._undone, masked, is_last, self.observer)
            for node, g in seeds:
                if node is None or g is None:
                    continue
                sweep.cotangents.add(node, sweep.masking.seed(g) if masked else g)
                if sweep.live is not None:
                    sweep.live.mark(node, g != 0 if zeros_drop else True)
            sweep.run(self.entries)
            self.is_spent = sweep.has_freed
            self.unshared = sweep.cotangents.owned.intersection(inputs)
        for node in sweep.cotangents:
            if isinstance(node.derivative, Forgotten):
                raise node.derivative.error()
        return list(map(sweep.cotangents.get, inputs))  # type: ignore[arg-type]
