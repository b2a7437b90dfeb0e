"""The entries of a tape, and the reverse pass over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from gradrules.arrays.views import GETITEM, ArrayBox, assign, is_basic
from gradrules.arrays.writes import overwritten_by_later
from gradrules.callstack import Place, Site
from gradrules.core.levels import Box
from gradrules.core.linear_maps import Derivative, Elementwise, Pulled, force
from gradrules.core.operation import Operation
from gradrules.core.tangents import Scatter, project, spread, sum_to
from gradrules.core.values import Array, Index, Operand, Shape
from gradrules.tracked import TrackedScalar

FLOAT = np.dtype(float)
LARGE = 4096  # elements, above which it pays to avoid new arrays
_ARRAY, _DOUBLE = np.ndarray, np.float64
_PLAIN = {np.float64, np.ndarray}
_COTANGENTS = {TrackedScalar, *_PLAIN}
UNARY = object()  # in place of a second operand


class Entry:
    """Something that happened on a tape."""

    __slots__ = ("place",)
    place: Place | Site  # set for a call whose derivative may be infinite, to name it in a warning

    def backward(self, sweep: Sweep) -> None:
        """Move the cotangents of what it made on to what it used."""
        raise NotImplementedError


class Node(Entry):
    """A value on the tape, with the derivative of the call that made it, if any.

    An array keeps its node when it is written to. The sweep goes strictly backwards, so the
    node's cotangent is always that of the contents which the array had at that time.
    """

    __slots__ = ("computed", "derivative", "dtype", "parents", "shape")

    def __init__(
        self, value: Array, derivative: Derivative | None = None, parents: Parents = ()
    ) -> None:
        self.shape, self.dtype = value.shape, value.dtype
        self.derivative, self.parents = derivative, parents
        # False for inputs and their rearrangements, where dropping elements can hide no NaN.
        self.computed = derivative is not None

    def backward(self, sweep: Sweep) -> None:
        if self in sweep.cotangents and self.derivative is not None:
            sweep.through(self.derivative, self)


Parents = Sequence[Node | None]  # of a call: None for each argument that is not on the tape


class Forgotten(Derivative):
    """In place of the derivative of a node that was taken off the tape. No cotangent may come."""

    def __init__(self, error: Callable[[], Exception]) -> None:
        self.error = error


class ConstantNode(Node):
    """A plain array that tracked values may be written into."""

    __slots__ = ()

    def backward(self, sweep: Sweep) -> None:
        sweep.cotangents.pop(self, None)


class DoubleNode(Node):
    """The commonest entry, made quick: a smooth built-in ufunc on float64 values.

    They are plain and small, or else all scalars. It stands for an `Elementwise` derivative, which
    it makes only for masks and boxed arrays. Its operands `a` and `b`, and their nodes, are in no
    list or tuple: the collector would spend as long on those as a loop of scalars spends on itself.
    """

    __slots__ = ("a", "b", "first", "op", "second", "value")
    dtype = FLOAT

    def __init__(
        self,
        op: Operation,
        shape: Shape,
        value: Array | None,
        a: Operand | None,
        b: object,
        first: Node | None,
        second: Node | None,
    ) -> None:
        self.shape, self.computed, self.derivative = shape, True, None
        self.op, self.value = op, value
        self.a, self.b = a, b  # None unless the partials read it
        self.first, self.second = first, second

    @property
    def parents(self) -> Parents:
        return (self.first,) if self.b is UNARY else (self.first, self.second)

    @parents.setter
    def parents(self, nodes: Parents) -> None:
        self.first, self.second, *_ = *nodes, None, None

    def in_general(self) -> Derivative:
        assert self.op.derivative is not None
        args = (self.a,) if self.b is UNARY else (self.a, self.b)
        return Elementwise(self.op, self.op.derivative.rule, self.value, args)

    def backward(self, sweep: Sweep) -> None:
        sums, declared = sweep.cotangents, self.op.derivative
        g = sums.pop(self, None)
        if type(g) not in _COTANGENTS or sweep.live is not None or declared is None:
            if g is not None:
                sums[self] = g
                sweep.through(self.in_general(), self)
            return
        terms: tuple[tuple[int, Node | None, Any], ...]
        if self.b is UNARY:
            terms = ((0, self.first, declared.rule(self.value, self.a)),)
        else:
            in_a, in_b = declared.rule(self.value, self.a, self.b)
            terms = (0, self.first, in_a), (1, self.second, in_b)
        for position, parent, p in terms:
            if parent is None:
                continue
            if type(p) is int:
                t = g if p == 1 else -g if p == -1 else g * p
            elif type(p) in _COTANGENTS or (p := force(p, self.op, position)) is not None:
                t = g * p
            else:
                continue
            if parent.shape != self.shape:
                sums.add(parent, t)
            else:
                sums[parent] = sums[parent] + t if parent in sums else t


class Joint(Entry):
    """A call with several outputs."""

    __slots__ = ("derivative", "outputs", "parents")

    def __init__(self, derivative: Derivative, parents: Parents, outputs: Parents) -> None:
        self.derivative, self.parents, self.outputs = derivative, parents, outputs

    def backward(self, sweep: Sweep) -> None:
        g = [node and sweep.cotangents.pop(node, None) for node in self.outputs]
        if all(part is None for part in g):
            return
        if sweep.live is None:
            sweep.cotangents.add_all(self.parents, self.derivative.pull(g, self.parents))
        else:
            live = [node is None or sweep.live.pop_mask(node) for node in self.outputs]
            sweep.pull_live(self.derivative, g, live, self.parents)


class Write(Entry):
    """An in-place write. Passing it undoes it, so that earlier pullbacks see earlier contents."""

    __slots__ = ("add", "after", "before", "index", "root", "source")

    def __init__(self, root: ArrayBox, index: Index, source: Node | None, add: bool) -> None:
        self.root, self.index, self.source, self.add = root, index, source, add
        self.before = self._read()
        self.after: Array | None = None

    def _read(self) -> Array:
        contents: Array = GETITEM.bind(self.root._value, self.index)
        return np.copy(contents) if contents.shape or isinstance(contents, np.ndarray) else contents

    def put(self, contents: Array | None) -> None:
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

    def add_all(
        self, nodes: Parents, tangents: Sequence[Any], source: Derivative | None = None
    ) -> None:
        for node, tangent in zip(nodes, tangents):  # noqa: B905 (a keyword would double its cost)
            if node is None or tangent is None:
                continue
            kind = type(tangent)
            if kind is _DOUBLE:
                fits = node.dtype is FLOAT and not node.shape
            else:
                fits = kind is _ARRAY and tangent.size <= LARGE
                fits = fits and tangent.dtype is node.dtype and tangent.shape == node.shape
            if fits:
                earlier = self.get(node)  # the usual case, in which nothing needs fitting
                self[node] = tangent if earlier is None else earlier + tangent
            elif kind is Scatter:
                self._scatter(node, *tangent)
            else:
                is_new = kind is _ARRAY and source is not None and source.pulls_new_arrays()
                self.add(node, tangent, is_new)

    def _scatter(self, node: Node, index: Index, values: Array) -> None:
        is_first, total = node not in self, self.own(node)
        is_plain = type(total) is _ARRAY and type(values) in _PLAIN
        if not (is_plain and values.dtype is node.dtype and is_basic(index)):
            self[node] = assign(total, index, project(values, node.dtype), add=True)
        elif is_first and values.shape:  # reading new zeros would make each page fault twice
            np.add(values, 0, out=total[index])
        else:
            total[index] += values

    def add(self, node: Node, tangent: Any, owned: bool = False) -> None:
        """With `owned`, the tangent is an array that nothing else refers to."""
        if type(tangent) is Scatter:
            self._scatter(node, *tangent)
            return
        if type(tangent) is complex:
            tangent = np.complex128(tangent)
        if tangent.shape != node.shape:
            tangent, owned = sum_to(tangent, node.shape), False
        if tangent.dtype is not node.dtype:
            tangent = project(tangent, node.dtype)
        earlier = self.get(node)
        if earlier is None:
            self[node] = tangent
        elif node in self.owned and type(earlier) is type(tangent) is np.ndarray:
            earlier += tangent
        elif owned and type(earlier) is np.ndarray:
            self[node] = np.add(tangent, earlier, out=tangent)
        else:
            self[node], owned = self.whole(node) + tangent, bool(node.shape)
        if owned:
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

    def pop_mask(self, node: Node) -> Operand:
        counts = self.pop(node, None)
        if counts is None:
            return True
        mask = counts != 0
        return True if not isinstance(mask, Box) and mask.all() else mask


class Observer(Protocol):
    """Extension point for `debug_nans`, which watches a tape without changing what it runs."""

    def recorded(
        self, entry: Entry, derivative: Derivative, parents: Parents, result: object
    ) -> None:
        """Hear of a call that was put on the tape."""

    def passing(self, entry: Entry) -> AbstractContextManager[None]:
        """The context in which a sweep passes an entry."""

    def screened(self, derivative: Derivative, g: object, tangents: Sequence[Any]) -> Sequence[Any]:
        """The tangents that a masked sweep goes on with, from those that the entry made of `g`."""


class Masking:
    """The steps of a masked sweep. `singular.py` has others."""

    def seed(self, g: Array) -> Array:
        return g

    def pull(self, derivative: Derivative, g: Any, live: Any, wanted: Parents) -> Pulled:
        return derivative.pull_live(g, live, wanted)


MASKING = Masking()


class Sweep:
    """The state of one reverse pass."""

    def __init__(
        self, undone: list[Write], masked: bool | Masking, is_last: bool, observer: Observer | None
    ) -> None:
        self.is_last = is_last  # no other sweep is likely to follow
        self.has_freed = False  # and now none can
        self.cotangents = Sums()
        self.masking = masked if isinstance(masked, Masking) else MASKING
        self.live = Liveness() if masked else None
        self.undone, self.observer = undone, observer

    def run(self, entries: Sequence[Entry]) -> None:
        if self.observer is None:
            for entry in reversed(entries):
                entry.backward(self)
            return
        for entry in reversed(entries):
            with self.observer.passing(entry):
                entry.backward(self)

    def through(self, derivative: Derivative, node: Node) -> None:
        """Move a node's cotangent on to its parents."""
        g = self.cotangents.pop(node)
        if self.live is None:
            self.cotangents.add_all(node.parents, derivative.pull(g, node.parents), derivative)
        else:
            self.pull_live(derivative, g, self.live.pop_mask(node), node.parents)

    def pull_live(self, derivative: Derivative, g: object, live: object, parents: Parents) -> None:
        assert self.live is not None
        tangents, masks = self.masking.pull(derivative, g, live, parents)
        if self.observer is not None:
            tangents = self.observer.screened(derivative, g, tangents)
        self.cotangents.add_all(parents, tangents)
        for parent, tangent, mask in zip(parents, tangents, masks, strict=False):
            if parent is not None and tangent is not None and parent.computed:
                self.live.mark(parent, mask)
