"""From a program's steps to the graph. A step that has no lowering stays a Python call.

An operation's `Traits.lower` is called as `lower(lowering, step, *args, **kwargs)`, and returns the
node of its result, or a list for several, or raises `Unsupported`. A ufunc needs only its template.
`Lowering.operand` refuses a complex value: a `lower` that can take one asks `Lowering.complexes`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gradrules.arrays.views import is_basic
from gradrules.arrays.writes import with_added, with_set
from gradrules.core.containers import LEAF
from gradrules.core.operation import traits_of
from gradrules.core.snapshots import identical, unrepeated
from gradrules.core.values import DType, Index, Plain, Shape
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native import shared_factors
from gradrules.program.engines.native.calls import Calls
from gradrules.program.engines.native.graph import GraphNode, IndexMap
from gradrules.program.engines.native.pairs import ComplexNodes, complex_of, form_of, formula
from gradrules.program.engines.native.symbols import Symbols
from gradrules.program.engines.native.templates import (
    C_TYPES,
    Unsupported,
    is_native,
    promoted_as,
    template_of,
)
from gradrules.program.ir import Block, Step, Var, guard, identity

N = TypeVar("N", bound=GraphNode)
_INT, _BOOL = np.dtype(np.int64), np.dtype(np.bool_)
_FLOAT = np.dtype(float)
_FEW = 1024  # elements of a constant that is not worth making smaller


class Lowering:
    def __init__(
        self, program: Block, symbols: Symbols | None = None, outer: Lowering | None = None
    ) -> None:
        """`symbols` is given for exported C, which has no Python, no BLAS and no addresses.

        `outer` is that of the program which this is a part of.
        """
        self.symbols = symbols
        self.inline_products = symbols is not None  # also those that BLAS would do faster
        self.calls: Calls = Calls(self, symbols, outer.calls if outer else None)
        self.complexes = ComplexNodes(self)
        self.nodes: list[GraphNode] = []
        self.node_of: dict[Var, GraphNode] = {}
        self._constants: dict[Any, GraphNode] = {}
        self._alive: list[object] = []  # the constants, whose ids must stay their own
        self._flat_indices: dict[Shape, Any] = {}
        self._last = program._last_uses()
        self._sole_name: set[Var] = set()  # no other Var stands for the same node
        self._updated: set[GraphNode] = set()  # an update has taken over their memory
        for var in program.inputs:
            self._source(var)
        for self._position, step in enumerate(program.steps):
            if not self._lower_scalar(step):
                self._lower(step)
        self.results = [
            self.node_of[ref] for ref in program.outputs if type(ref) is Var and ref in self.node_of
        ]

    def _lower_scalar(self, step: Step) -> bool:
        """A quick way for arithmetic on float64 scalars, which is most of a long trace."""
        template = _double_template(step.op) if type(step.op) is np.ufunc else None
        if template is None or step.kwargs or step.result or (out := step.outputs[0]).shape:
            return False
        inputs = []
        for arg in step.args:
            if type(arg) is Var and arg.dtype is _FLOAT and not arg.weak:
                inputs.append(self.node_of[arg])
            elif type(arg) is float or type(arg) is np.float64 or (type(arg) is int and arg == 1):
                inputs.append(self._constant(arg, _FLOAT))
            else:
                return False
        self.node_of[out] = self.add(g.MapNode((), out.dtype, inputs, template))
        return True

    def _lower(self, step: Step) -> None:
        method = None if step.sealed else _OWN_STEPS.get(step.op) or traits_of(step.op).lower
        if method is None and type(step.op) is np.ufunc and not step.sealed:
            method = Lowering.elementwise
        if method is not None and self._by_method(step, method):
            return
        if (results := self.calls.lower(step)) is not None:
            self.node_of.update(zip(step.outputs, results, strict=True))
            self._sole_name.update(step.outputs)
            return
        inputs = [self.node_of[var] for var in step.inputs() if var in self.node_of]
        self.add(g.PythonNode(inputs, step))
        for var in step.outputs:
            self._source(var)

    def _by_method(self, step: Step, method: Callable[..., Any]) -> bool:
        """Whether the operation's own `lower` has given the step's outputs their nodes."""
        if step.result is not None and step.result.checked:
            is_one = traits_of(step.op).as_written and step.result.structure is LEAF
            if not (is_one and step.outputs):
                return False
        forms = list(map(form_of, step.outputs))
        if not all(forms):
            return False
        start = len(self.nodes)
        try:
            found = method(self, step, *step.args, **step.kwargs)
        except Unsupported:
            return False
        nodes = found if type(found) is list else [found][: len(forms)]
        if len(nodes) != len(forms) or any(node.dtype.kind == "c" for node in nodes):
            return False
        for var, node in zip(step.outputs, nodes, strict=True):
            self.node_of[var] = node
            if node.position >= start and step.op not in _SHARE_PARTS:
                self._sole_name.add(var)
            else:
                self._sole_name.difference_update(step.inputs())
        return True

    def _source(self, var: Var) -> None:
        if form := form_of(var):
            node = self.node_of[var] = self.add(g.SourceNode(*form))
            node.buffer.var = var

    def add(self, node: N) -> N:
        node.position = node.last_use = len(self.nodes)
        self.nodes.append(node)
        return node

    def operand(self, ref: Any, dtype: Any = None) -> GraphNode:
        """A step's argument, cast if a dtype is given."""
        if dtype is not None and dtype not in C_TYPES:
            raise Unsupported
        if type(ref) is not Var:
            return self._constant(ref, dtype)
        node = self.node_of.get(ref)
        if node is None or ref.dtype.kind == "c":
            raise Unsupported
        return node if dtype is None or node.dtype == dtype else self.cast(node, dtype)

    def cast(self, node: GraphNode, dtype: Any) -> GraphNode:
        if node.dtype.kind == "f" and dtype.kind == "i":
            raise Unsupported  # C leaves NaN and overflow undefined
        if node.dtype.kind == "b" and dtype.kind == "f":
            return self.map("{0} ? 1.0 : 0.0", dtype, node)  # unlike a cast, this vectorises
        return self.map("{0} != 0" if dtype.kind == "b" else "{0}", dtype, node)

    def _constant(self, value: Any, dtype: DTypeLike) -> GraphNode:
        key: Any = (id(value), dtype)
        if type(value) is float or type(value) is np.float64:
            key = (value or repr(value), dtype)
        if (node := self._constants.get(key)) is not None:
            return node
        whole = np.asarray(value)
        if whole.dtype.kind not in "biuf" or not whole.size:
            raise Unsupported
        with np.errstate(all="ignore"):
            array = np.array(_without_repeats(whole), dtype, order="C")
        if not is_native(array):
            raise Unsupported
        node = self.add(g.SourceNode(() if array.size == 1 else array.shape, array.dtype))
        self._alive.append(value)
        node.buffer.constant = array
        node = self._constants[key] = self.broadcast(node, whole.shape)
        return node

    def view(self, node: GraphNode, shape: Shape, index: IndexMap) -> GraphNode:
        if shape == node.shape and index == g.identity_map(len(shape)):
            return node
        return self.add(g.ViewNode(shape, node, index))

    def broadcast(self, node: GraphNode, shape: Shape) -> GraphNode:
        """Also drops leading axes of length 1, as assignment does."""
        if node.shape == shape:
            return node
        extra = len(shape) - len(node.shape)
        index = tuple((extra + i, 1, 0) if n > 1 else (-1, 0, 0) for i, n in enumerate(node.shape))
        return self.view(node, shape, index)

    def map(
        self, template: str, dtype: Any, *inputs: GraphNode, shape: Shape | None = None
    ) -> GraphNode:
        shape = inputs[0].shape if shape is None else shape
        if shape:
            inputs = tuple([self.broadcast(x, shape) if x.shape else x for x in inputs])
        return self.add(g.MapNode(shape, dtype, inputs, template))

    def reshape(self, node: GraphNode, shape: Shape) -> GraphNode:
        axes = [axis for axis, n in enumerate(shape) if n > 1]
        if [n for n in node.shape if n > 1] == [shape[axis] for axis in axes]:
            remaining = iter(axes)
            index = tuple((next(remaining), 1, 0) if n > 1 else (-1, 0, 0) for n in node.shape)
            return self.view(node, shape, index)
        base, offset = self.in_memory(node)
        return self.add(g.WindowNode(shape, base, (offset, g.contiguous_strides(shape))))

    def in_memory(self, node: GraphNode) -> tuple[GraphNode, int]:
        """A stored node that holds this one's elements in order, from an offset."""
        base, offset, strides = g.as_window(node)
        wanted = g.contiguous_strides(node.shape)
        in_order = all(
            n == 1 or a == b for n, a, b in zip(node.shape, strides, wanted, strict=True)
        )
        if not in_order or base in self._updated:
            base, offset = self.map("{0}", node.dtype, node), 0
        base.stored = True
        return base, offset

    def strided(self, node: GraphNode) -> tuple[GraphNode, int, Shape]:
        """A stored node that holds this one's elements, with their offset and strides."""
        base, offset, strides = g.as_window(node)
        if base in self._updated or not (base.shape or isinstance(base, g.SourceNode)):
            base = self.map("{0}", node.dtype, self.broadcast(node, node.shape or (1,)))
            offset, strides = 0, g.contiguous_strides(node.shape)
        base.stored = True
        return base, offset, strides

    def moved_axis(self, node: GraphNode, source: int, destination: int) -> GraphNode:
        axes = [axis for axis in range(len(node.shape)) if axis != source]
        axes.insert(destination, source)
        index = tuple((axes.index(axis), 1, 0) for axis in range(len(axes)))
        return self.view(node, tuple(node.shape[axis] for axis in axes), index)

    def reduce(self, name: str, node: GraphNode, axes: tuple[int, ...], shape: Shape) -> GraphNode:
        if node.shape == ():
            return self.reshape(node, shape)
        return self.add(g.ReduceNode(shape, node, name, axes))

    def product(self, terms: GraphNode, axis: int, shape: Shape) -> GraphNode:
        """The sum of a map that multiplies two arrays, which are first put into memory."""
        for factor in terms.inputs:
            g.as_window(factor)[0].stored = True
        return self.add(g.ProductNode(shape, terms, "sum", (axis,)))

    def patch(
        self, base: GraphNode, value: GraphNode, starts: Sequence[int], add: bool = False
    ) -> GraphNode:
        return self.add(g.PatchNode(base, value, tuple(starts), add))

    def writable(self, step: Step) -> GraphNode:
        """The array that a write may change: the same memory if nothing else needs it."""
        ref = step.args[0]
        node = self.operand(ref)
        is_last = type(ref) is Var and ref in self._sole_name and self._last[ref] == self._position
        is_borrowed = isinstance(node, (g.SourceNode, g.ViewNode, g.WindowNode))
        if not is_last or step.inputs().count(ref) > 1 or is_borrowed:
            node = self.map("{0}", node.dtype, node)
        node.stored = True
        return node

    def update(self, node: g.WriteNode) -> GraphNode:
        self._updated.add(node.inputs[0])
        return self.add(node)

    def join(self, out: Var, parts: list[GraphNode], axis: int) -> GraphNode:
        starts, strides = [0] * len(out.shape), g.contiguous_strides(out.shape)
        as_formula = len(parts) <= 4 and any(math.prod(part.shape) > 1 for part in parts)
        if as_formula:
            node = self.broadcast(self.operand(0, out.dtype), out.shape)
        else:
            node = self.add(g.EmptyNode(out.shape, out.dtype))
        for part in parts:
            if as_formula:
                node = self.patch(node, part, starts)
            else:
                axes = [i for i, n in enumerate(part.shape) if n > 1]
                value = self.reshape(part, tuple(part.shape[i] for i in axes))
                window = (starts[axis] * strides[axis], tuple(strides[i] for i in axes))
                node = self.update(g.UpdateNode(node, value, window, False))
            starts[axis] += part.shape[axis]
        return node

    def convert(self, step: Step, a: Any, *_: Any, **__: Any) -> GraphNode:
        """The `lower` of a step that only copies, casts or broadcasts its first argument."""
        return self.broadcast(self.operand(a, step.outputs[0].dtype), step.outputs[0].shape)

    def elementwise(self, step: Step, *args: Any, **kwargs: Any) -> GraphNode:
        """The `lower` of a ufunc, from its template."""
        template, dtypes = self.loop_of(step)
        inputs = [self.operand(arg, dtype) for arg, dtype in zip(args, dtypes, strict=False)]
        return self.map(template, step.outputs[0].dtype, *inputs, shape=step.outputs[0].shape)

    @staticmethod
    def loop_of(step: Step) -> tuple[str, tuple[DType, ...]]:
        """The template, and the dtypes of the arguments, of the loop that NumPy would run."""
        loop = None if step.kwargs else _loop(step.op, tuple(map(promoted_as, step.args)))
        if loop is None or any(type(arg) is int and abs(arg) >= 2**63 for arg in step.args):
            raise Unsupported
        return loop

    def positions(self, shape: Shape, index: Any) -> list[GraphNode]:
        """The flat positions that an index with arrays picks, and the guard on their bounds."""
        parts = index if type(index) is tuple else (index,)
        if not any(type(part) is Var for part in parts):
            if shape not in self._flat_indices:
                self._flat_indices[shape] = np.arange(math.prod(shape)).reshape(shape)
            flat = np.asarray(self._flat_indices[shape][index])
            starts, strides = _as_rows(flat)
            return [self.add(g.PositionsNode(flat.shape, self._constant(starts, _INT), strides))]
        while type(parts[-1]) is slice and parts[-1] == slice(None):
            parts = parts[:-1]
        if not all(type(p) is int or getattr(p, "dtype", _BOOL).kind == "i" for p in parts):
            raise Unsupported
        picked = np.broadcast_shapes(*[getattr(part, "shape", ()) for part in parts])
        rest = shape[len(parts) :]
        total, inside = self.operand(0, _INT), self.operand(True, _BOOL)
        for part, n, stride in zip(parts, shape, g.contiguous_strides(shape), strict=False):
            i = self.operand(part, _INT)
            template = f"{{0}} + ({{1}} < 0 ? {{1}} + {n} : {{1}}) * {stride}"
            total = self.map(template, _INT, total, i, shape=picked)
            inside = self.map(
                f"{{0}} & ({{1}} >= -{n}) & ({{1}} < {n})", _BOOL, inside, i, shape=picked
            )
        inside = self.reduce("all", inside, tuple(range(len(picked))), ())
        checked = self.add(g.GuardNode((inside,), "!{0}"))
        rows = self.reshape(total, picked + (1,) * len(rest))
        strides = (0,) * len(picked) + g.contiguous_strides(rest)
        return [self.add(g.PositionsNode(picked + rest, rows, strides)), checked]


def _without_repeats(array: Plain) -> Plain:
    """The array, with each axis along which it never changes cut to length 1."""
    array = unrepeated(array)
    for axis in range(array.ndim if array.size > _FEW else 0):
        first = array[(*[slice(None)] * axis, slice(1))]
        if array.shape[axis] > 1 and identical(first, array.take([-1], axis)):
            array = first if identical(np.broadcast_to(first, array.shape), array) else array
    return array


def _as_rows(positions: Plain) -> tuple[Plain, Shape]:
    """The positions without the axes along which they advance evenly, and each axis's stride."""
    strides = [0] * positions.ndim
    for axis in [axis for axis, n in enumerate(positions.shape) if n > 1 and positions.size]:
        steps = np.diff(positions, axis=axis)
        if np.all(steps == steps.flat[0]):
            positions, strides[axis] = positions.take([0], axis), int(steps.flat[0])
    return positions, tuple(strides)


def basic_index(shape: Shape, index: Any) -> tuple[Shape, IndexMap]:
    """The shape that an index without arrays gives, and where it reads."""
    parts = list(index) if type(index) is tuple else [index]
    missing = len(shape) - sum(part is not None and part is not Ellipsis for part in parts)
    at = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[at : at + 1] = [slice(None)] * missing
    result: list[int] = []
    reads: list[tuple[int, int, int]] = []
    for part in parts:
        if part is None:
            result.append(1)
        elif type(part) is int:
            reads.append((-1, 0, part % shape[len(reads)]))
        else:
            picked = range(shape[len(reads)])[part]
            reads.append((len(result), picked.step, picked.start))
            result.append(len(picked))
    return tuple(result), tuple(reads)


@functools.lru_cache(maxsize=4096)
def _loop(ufunc: np.ufunc, given: tuple[DType | type, ...]) -> tuple[str, tuple[DType, ...]] | None:
    if traits_of(ufunc).c is None:
        return None
    dtypes = ufunc.resolve_dtypes((*given, None))[:-1]
    template = template_of(ufunc, dtypes[0])
    return None if template is None or len(set(dtypes)) > 1 else (template, dtypes)


@functools.lru_cache(maxsize=256)
def _double_template(ufunc: np.ufunc) -> str | None:
    return template_of(ufunc, _FLOAT) if traits_of(ufunc).lower is None else None


def _write(low: Lowering, step: Step, a: Any, index: Index, value: Any) -> GraphNode:
    out, add = step.outputs[0], step.op is with_added
    value = low.operand(value, out.dtype)
    if not is_basic(index):
        positions = low.positions(out.shape, index)
        inputs = [low.broadcast(value, positions[0].shape), *positions]
        return low.update(g.ScatterNode(low.writable(step), *inputs, add=add))
    shape, reads = basic_index(out.shape, index)
    if 0 in shape:
        raise Unsupported
    value = low.broadcast(value, shape)
    is_box = all(axis < 0 or step == 1 for axis, step, _ in reads)
    if is_box and 2 * math.prod(shape) >= math.prod(out.shape) > 1 and len(out.shape) <= 3:
        # Most of the array changes, so it is cheaper to compute it anew, fused with its makers.
        box = tuple(1 if axis < 0 else shape[axis] for axis, _, _ in reads)
        return low.patch(low.operand(a), low.reshape(value, box), [r[2] for r in reads], add)
    window = g.address(reads, 0, g.contiguous_strides(out.shape), len(shape))
    return low.update(g.UpdateNode(low.writable(step), value, window, add))


def _guard(low: Lowering, step: Step, value: Var, expected: Any) -> GraphNode:
    if math.prod(value.shape) != 1:
        raise Unsupported
    inputs = [low.reshape(low.operand(ref, value.dtype), ()) for ref in (value, expected)]
    differ = "memcmp(&{0}, &{1}, sizeof {0})" if value.dtype.kind == "f" else "{0} != {1}"
    return low.add(g.GuardNode(inputs, differ))


def _formula(low: Lowering, step: Step, *operands: Any, template: str, dtype: DType) -> GraphNode:
    out, inputs = step.outputs[0], [low.operand(ref, dtype) for ref in operands]
    return low.map(template, out.dtype, *inputs, shape=out.shape)


def _part(low: Lowering, step: Step, z: Any) -> GraphNode:
    return low.complexes.parts(z, step.outputs[0].dtype)[step.op is np.imag]


# `ComplexNodes` remembers the nodes of these steps, so no write may take over their memory.
_SHARE_PARTS = {np.real, np.imag, complex_of}
# The steps that a tracer or a pass makes itself.
_OWN_STEPS: dict[object, Callable[..., Any]] = {
    identity: Lowering.convert,
    with_set: _write,
    with_added: _write,
    guard: _guard,
    formula: _formula,
    complex_of: lambda low, step, *parts: low.complexes.interleave(*map(low.operand, parts)),
    np.real: _part,
    np.imag: _part,
    **shared_factors.LOWERS,
}
