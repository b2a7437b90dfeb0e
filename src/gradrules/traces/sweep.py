"""The entries of a tape, and the reverse pass over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import GETITEM, assign
from gradrules.arrays.writes import overwritten_by_later
from gradrules.core.levels import Box
from gradrules.core.linear_maps import Derivative, Elementwise, force
from gradrules.core.tangents import Scatter, project, spread, sum_to
from gradrules.tracked import TrackedScalar

FLOAT = np.dtype(float)
_LARGE = 4096
_COTANGENTS = {np.float64, np.ndarray, TrackedScalar}
_READY = {int, *_COTANGENTS}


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
        if self in sweep.cotangents:
            sweep.through(self.derivative, self)


class Constant(Node):
    """A plain array that tracked values may be written into."""

    __slots__ = ()

    def backward(self, sweep: Sweep) -> None:
        sweep.cotangents.pop(self, None)


class DoubleNode(Node):
    """The commonest entry, made quick: a built-in elementwise call on float64 values.

    They are plain, or else all scalars.

    It stands for an `Elementwise` derivative, which it makes only for masks and boxed arrays.
    """

    __slots__ = ("args", "value")

    def __init__(self, op: Any, shape: Any, value: Any, args: Any, parents: Sequence[Any]) -> None:
        self.shape, self.dtype, self.computed = shape, FLOAT, True
        self.derivative, self.value, self.args, self.parents = op, value, args, parents

    def backward(self, sweep: Sweep) -> None:
        sums, op = sweep.cotangents, self.derivative
        g: Any = sums.get(self)
        kind = type(g)
        if sweep.live is not None or kind not in _COTANGENTS:
            if g is not None:
                sweep.through(Elementwise(op, op.builtin.rule, self.value, self.args), self)
            return
        del sums[self]
        partials = op.builtin.rule(self.value, *self.args)
        if type(partials) is not tuple:
            partials = (partials,)
        is_large = kind is np.ndarray and g.size > _LARGE
        for position, parent in enumerate(self.parents):
            if parent is None:
                continue
            p = partials[position]
            if type(p) not in _READY and (p := force(p, op, position)) is None:
                continue
            if is_large:
                self._add_large(sums, parent, g, p)
                continue
            t: Any = g * p if type(p) is not int else g if p == 1 else -g if p == -1 else g * p
            if t.shape != parent.shape:
                sums.add(parent, t)
            else:
                earlier = sums.get(parent)
                sums[parent] = t if earlier is None else earlier + t
        if is_large and sweep.is_last:
            self.value = self.args = None  # the rest of the sweep can reuse the memory

    def _add_large(self, sums: Sums, parent: Node, g: Any, p: Any) -> None:
        """Here new arrays cost more than the arithmetic, so those that are ours are reused."""
        alone = len(self.parents) - self.parents.count(None) == 1
        owned = alone and self in sums.owned
        is_writable = type(p) is np.ndarray and p.flags.writeable
        # A value on the tape cannot serve as a cotangent: undoing a write would change it.
        is_shared = type(p) is np.ndarray and (
            p.base is not None or (is_writable and any(p is v for v in (self.value, *self.args)))
        )
        is_temporary = (
            alone and is_writable and not is_shared and (p.shape, p.dtype) == (self.shape, FLOAT)
        )
        if type(p) is int and p == 1:
            t = g
        elif not any(g.strides):  # one number throughout, as a sum's pullback gives
            g, owned = g.flat[0], is_temporary
            is_result = g == 1 and type(p) is not int and not is_shared
            t = p if is_result else np.multiply(p, g, out=p if owned else None)
            t = spread(t, self.shape)
        else:
            t, owned = np.multiply(g, p, out=p if is_temporary else g if owned else None), True
        if owned and parent.shape == self.shape and parent not in sums.owned:
            if parent in sums:
                t = np.add(t, sums[parent], out=t if type(sums[parent]) is np.ndarray else None)
            sums[parent] = t
            sums.owned.add(parent)
        else:
            sums.add(parent, t)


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

    __slots__ = ("add", "after", "before", "index", "root", "source")

    def __init__(self, root: Any, index: Any, source: Node | None, add: bool) -> None:
        self.root, self.index, self.source, self.add = root, index, source, add
        self.before, self.after = self._read(), None

    def _read(self) -> Any:
        contents = GETITEM.bind(self.root._value, self.index)
        return np.copy(contents) if contents.shape or isinstance(contents, np.ndarray) else contents

    def put(self, contents: Any) -> None:
        """Harmless to repeat, so the next sweep can finish what an interrupt has cut short."""
        self.root._value = assign(self.root._value, self.index, contents)
        self.root._version += 1

    def backward(self, sweep: Sweep) -> None:
        self.after = self._read()
        sweep.undone.append(self)
        self.put(self.before)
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
            if type(tangent) is np.float64 and node.dtype is FLOAT and not node.shape:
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

    def __init__(self, undone: list[Write], masked: bool, is_last: bool) -> None:
        self.is_last = is_last  # no other sweep will follow
        self.cotangents = Sums()
        self.live = Liveness() if masked else None
        self.undone = undone

    def through(self, derivative: Derivative, node: Node) -> None:
        """Move a node's cotangent on to its parents."""
        g = self.cotangents.pop(node)
        if self.live is None:
            self.cotangents.add_all(node.parents, derivative.pull(g, node.parents))
        else:
            self.pull_live(derivative, g, self.live.pop_mask(node), node.parents)

    def pull_live(self, derivative: Derivative, g: Any, live: Any, parents: Sequence[Any]) -> None:
        assert self.live is not None
        tangents, masks = derivative.pull_live(g, live, parents)
        self.cotangents.add_all(parents, tangents)
        for parent, tangent, mask in zip(parents, tangents, masks, strict=False):
            if parent is not None and tangent is not None and parent.computed:
                self.live.mark(parent, mask)
