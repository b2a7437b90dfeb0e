"""Reverse mode: record each call's derivative, then apply them last to first."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.containers import flatten
from gradrules.errors import EscapeError
from gradrules.levels import Box, Trace, decide
from gradrules.linear_maps import Derivative, NoDerivative
from gradrules.operands import is_inexact
from gradrules.operation import Operation
from gradrules.snapshots import snapshot
from gradrules.tangents import Scatter, project, spread, sum_to
from gradrules.tracked import TrackedArray, TrackedScalar, box
from gradrules.views import GETITEM, assign
from gradrules.writes import overwritten_by_later

_FLOAT = np.dtype(float)


class Node:
    """A value on the tape, with the derivative of the call that made it, if any.

    An array keeps its node when it is written to. The sweep goes strictly backwards, so the
    node's cotangent is always that of the contents which the array had at that time.
    """

    __slots__ = ("computed", "derivative", "dtype", "parents", "shape")

    def __init__(self, value: Any, derivative: Any = None, parents: Sequence[Any] = ()) -> None:
        self.shape: tuple[int, ...] = value.shape
        self.dtype: np.dtype[Any] = value.dtype
        self.derivative: Any = derivative
        self.parents = parents
        # False for inputs and their rearrangements, where dropping elements can hide no NaN.
        self.computed = derivative is not None

    def backward(self, sweep: Sweep) -> None:
        g = sweep.cotangents.pop(self, None)
        if g is None:
            return
        if sweep.live is None:
            sweep.cotangents.add_all(self.parents, self.derivative.pull(g, self.parents))
        else:
            sweep.pull_live(self.derivative, g, sweep.live.pop_mask(self), self.parents)


class Constant(Node):
    """A plain array that tracked values may be written into."""

    __slots__ = ()

    def backward(self, sweep: Sweep) -> None:
        sweep.cotangents.pop(self, None)


class Joint:
    """A call with several outputs."""

    __slots__ = ("derivative", "outputs", "parents")

    def __init__(self, derivative: Derivative, parents: Sequence[Any], outputs: list[Any]) -> None:
        self.derivative, self.parents, self.outputs = derivative, parents, outputs

    def backward(self, sweep: Sweep) -> None:
        g = [sweep.cotangents.pop(node, None) for node in self.outputs]
        if all(part is None for part in g):
            return
        if sweep.live is None:
            sweep.cotangents.add_all(self.parents, self.derivative.pull(g, self.parents))
        else:
            live = [sweep.live.pop_mask(node) for node in self.outputs]
            sweep.pull_live(self.derivative, g, live, self.parents)


class Write:
    """An in-place write. Passing it undoes it, so that earlier pullbacks see earlier contents."""

    __slots__ = ("add", "index", "other_contents", "root", "source")

    def __init__(self, root: Any, index: Any, source: Node | None, add: bool) -> None:
        self.root, self.index, self.source, self.add = root, index, source, add
        self.other_contents = self._read()

    def _read(self) -> Any:
        contents = GETITEM.bind(self.root._value, self.index)
        return np.copy(contents) if contents.shape or isinstance(contents, np.ndarray) else contents

    def swap(self) -> None:
        contents, self.other_contents = self.other_contents, self._read()
        self.root._value = assign(self.root._value, self.index, contents)
        self.root._version += 1

    def backward(self, sweep: Sweep) -> None:
        self.swap()
        sweep.undone.append(self)
        self._route(sweep.cotangents)
        if sweep.live is not None:
            self._route(sweep.live)

    def _route(self, sums: Sums) -> None:
        """The written elements' cotangent goes to the source, and no further unless it added."""
        node = self.root._slot
        if node not in sums:
            return
        if self.source is not None:
            g = GETITEM.bind(sums.whole(node), self.index)
            g = np.copy(g) if isinstance(g, np.ndarray) else g
            if not self.add and (lost := overwritten_by_later(node.shape, self.index)) is not None:
                g = np.where(lost, 0, g)
        if not self.add:
            sums[node] = assign(sums.own(node), self.index, 0)
        if self.source is not None:
            extra = len(self.source.shape) - len(g.shape)  # NumPy drops leading axes of length 1
            sums.add(self.source, np.reshape(g, (1,) * extra + g.shape) if extra > 0 else g)


class Sums(dict[Node, Any]):
    """The cotangents gathered so far. Only those that are `owned` may be changed in place."""

    __slots__ = ("owned",)

    def __init__(self) -> None:
        self.owned: set[Node] = set()

    def add_all(self, nodes: Sequence[Any], tangents: Sequence[Any]) -> None:
        for node, tangent in zip(nodes, tangents, strict=False):
            if node is None or tangent is None:
                continue
            if type(tangent) is np.float64 and node.dtype is _FLOAT and not node.shape:
                earlier = self.get(node)
                self[node] = tangent if earlier is None else earlier + tangent
            else:
                self.add(node, tangent)

    def add(self, node: Node, tangent: Any) -> None:
        if type(tangent) is Scatter:
            values = project(tangent.values, node.dtype)
            self[node] = assign(self.own(node), tangent.index, values, add=True)
            return
        if type(tangent) is complex:
            tangent = np.complex128(tangent)
        if tangent.shape != node.shape:
            tangent = sum_to(tangent, node.shape)
        if tangent.dtype is not node.dtype:
            tangent = project(tangent, node.dtype)
        if node not in self:
            self[node] = tangent
        elif node in self.owned and type(self[node]) is type(tangent) is np.ndarray:
            self[node] += tangent
        else:
            self[node] = self.whole(node) + tangent
            if node.shape:
                self.owned.add(node)

    def whole(self, node: Node) -> Any:
        return self[node] if node.shape else np.copy(self[node])

    def own(self, node: Node) -> Any:
        """The node's cotangent as an array that nothing else refers to."""
        if node not in self:
            self[node] = np.zeros(node.shape, node.dtype)
        elif node not in self.owned or not node.shape:
            self[node] = np.copy(self[node])
        self.owned.add(node)
        return self[node]


class Liveness(Sums):
    """For each element, a count that is zero if selections drop it on every way to the result."""

    __slots__ = ()

    def mark(self, node: Node, mask: Any) -> None:
        if mask is True:
            self[node] = spread(node.dtype.type(1), node.shape)
            self.owned.discard(node)
        elif mask is not None:
            self.add(node, mask if type(mask) is Scatter else mask.astype(float))

    def pop_mask(self, node: Node) -> Any:
        counts = self.pop(node, None)
        if counts is None:
            return True
        mask = counts != 0
        return True if not isinstance(mask, Box) and mask.all() else mask


class Sweep:
    """The state of one reverse pass."""

    def __init__(self, undone: list[Write], masked: bool) -> None:
        self.cotangents = Sums()
        self.live = Liveness() if masked else None
        self.undone = undone

    def pull_live(self, derivative: Derivative, g: Any, live: Any, parents: Sequence[Any]) -> None:
        assert self.live is not None
        tangents, masks = derivative.pull_live(g, live, parents)
        self.cotangents.add_all(parents, tangents)
        for parent, tangent, mask in zip(parents, tangents, masks, strict=False):
            if parent is not None and tangent is not None and parent.computed:
                self.live.mark(parent, mask)


class Tape(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Any] = []  # each has a `backward`
        self.drops_elements = False
        self._undone: list[Write] = []
        self._sweeping = threading.RLock()  # a sweep changes the arrays that were written to

    def input(self, value: Any) -> Any:
        return box(value, self, Node(value))

    def lift(self, value: Any) -> Any:
        self.entries.append(node := Constant(value))
        return box(value, self, node)

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        rule, traits = op.builtin, op.traits
        if rule is NoDerivative:
            return op.evaluate(*map(self.open, args), **kwargs)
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
        if (
            kind is np.float64
            or (kind is np.ndarray and value.dtype is _FLOAT)
            or is_inexact(value)
        ):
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
                self._undone.pop().swap()
            sweep = Sweep(self._undone, masked)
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
