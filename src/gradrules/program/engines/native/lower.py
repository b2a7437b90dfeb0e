"""From a program's steps to the graph. A step that has no lowering stays a Python call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import READ_ONLY, is_basic
from gradrules.arrays.writes import joined, stacked, with_added, with_set
from gradrules.core.snapshots import unrepeated
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import Buffer, IndexMap, Node, Shape
from gradrules.program.engines.native.templates import C_TYPES, TEMPLATES
from gradrules.program.ir import Program, Step, Var, guard, identity
from gradrules.program.passes.simplifying import uniform

# Above these numbers of multiplications, BLAS wins back the cost of a Python call.
_SMALL_MATRIX_VECTOR = 1 << 16
_SMALL_MATRIX_MATRIX = 1 << 13
_INT, _BOOL = np.dtype(np.int64), np.dtype(np.bool_)
_FLOAT = np.dtype(float)
_SCALAR_TEMPLATES = {
    ufunc: template.replace("#", "")
    for ufunc, template in TEMPLATES["f"].items()
    if ufunc is not np.power
}


class Unsupported(Exception):
    """This step stays a Python call."""


def is_native(value: Any) -> bool:
    return value.dtype in C_TYPES and 0 not in value.shape


class Lowering:
    def __init__(self, program: Program, inline_products: bool = False) -> None:
        self.inline_products = inline_products  # also those that BLAS would do faster
        self.nodes: list[Node] = []
        self.node_of: dict[Var, Node] = {}
        self._constants: dict[Any, Node] = {}
        self._flat_indices: dict[Shape, Any] = {}
        self._last = program._last_uses()
        self._sole_name: set[Var] = set()  # no other Var stands for the same node
        self._updated: set[Node] = set()  # an update has taken over their memory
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
        template = _SCALAR_TEMPLATES.get(step.op) if type(step.op) is np.ufunc else None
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
        self.node_of[out] = self.add(g.MAP, (), out.dtype, inputs, template)
        return True

    def _lower(self, step: Step) -> None:
        method = _elementwise if type(step.op) is np.ufunc else None
        method = None if step.afresh else _METHODS.get(step.op, method)
        if method is not None and step.result is None and all(map(is_native, step.outputs)):
            start = len(self.nodes)
            try:
                node = method(self, step, *step.args, **step.kwargs)
            except Unsupported:
                pass
            else:
                for var in step.outputs:
                    self.node_of[var] = node
                    if node.position >= start:
                        self._sole_name.add(var)
                    else:
                        self._sole_name.difference_update(step.inputs())
                return
        inputs = [self.node_of[var] for var in step.inputs() if var in self.node_of]
        self.add(g.PYTHON, (), None, inputs, step)
        for var in step.outputs:
            self._source(var)

    def _source(self, var: Var) -> None:
        if is_native(var):
            node = self.node_of[var] = self.add(g.SOURCE, var.shape, var.dtype)
            node.buffer = Buffer(var.shape, var.dtype)
            node.buffer.var = var

    def add(
        self,
        kind: g.Kind,
        shape: Shape,
        dtype: Any,
        inputs: Sequence[Node] = (),
        detail: Any = None,
    ) -> Node:
        self.nodes.append(Node(kind, shape, dtype, inputs, detail, len(self.nodes)))
        return self.nodes[-1]

    def operand(self, ref: Any, dtype: Any = None) -> Node:
        """A step's argument, cast if a dtype is given."""
        if dtype is not None and dtype not in C_TYPES:
            raise Unsupported
        if type(ref) is not Var:
            return self._constant(ref, dtype)
        node = self.node_of.get(ref)
        if node is None:
            raise Unsupported
        return node if dtype is None or node.dtype == dtype else self.cast(node, dtype)

    def cast(self, node: Node, dtype: Any) -> Node:
        if node.dtype.kind == "f" and dtype.kind == "i":
            raise Unsupported  # C leaves NaN and overflow undefined
        if node.dtype.kind == "b" and dtype.kind == "f":
            return self.map("{0} ? 1.0 : 0.0", dtype, node)  # unlike a cast, this vectorises
        return self.map("{0} != 0" if dtype.kind == "b" else "{0}", dtype, node)

    def _constant(self, value: Any, dtype: Any) -> Node:
        key: Any = (id(value), dtype)
        if type(value) is float or type(value) is np.float64:
            key = (value or repr(value), dtype)
        if (node := self._constants.get(key)) is not None:
            return node
        whole = np.asarray(value)
        if whole.dtype.kind not in "biuf" or not whole.size:
            raise Unsupported
        with np.errstate(all="ignore"):
            array = np.array(unrepeated(whole), dtype, order="C")
        if not is_native(array):
            raise Unsupported
        node = self.add(g.SOURCE, () if array.size == 1 else array.shape, array.dtype, (), value)
        node.buffer = Buffer(node.shape, array.dtype)
        node.buffer.constant = array
        node = self._constants[key] = self.broadcast(node, whole.shape)
        return node

    def view(self, node: Node, shape: Shape, index: IndexMap) -> Node:
        if shape == node.shape and index == g.identity_map(len(shape)):
            return node
        return self.add(g.VIEW, shape, node.dtype, (node,), index)

    def broadcast(self, node: Node, shape: Shape) -> Node:
        """Also drops leading axes of length 1, as assignment does."""
        if node.shape == shape:
            return node
        extra = len(shape) - len(node.shape)
        index = tuple((extra + i, 1, 0) if n > 1 else (-1, 0, 0) for i, n in enumerate(node.shape))
        return self.view(node, shape, index)

    def map(self, template: str, dtype: Any, *inputs: Node, shape: Shape | None = None) -> Node:
        shape = inputs[0].shape if shape is None else shape
        if shape:
            inputs = tuple([self.broadcast(x, shape) if x.shape else x for x in inputs])
        return self.add(g.MAP, shape, dtype, inputs, template)

    def reshape(self, node: Node, shape: Shape) -> Node:
        axes = [axis for axis, n in enumerate(shape) if n > 1]
        if [n for n in node.shape if n > 1] == [shape[axis] for axis in axes]:
            remaining = iter(axes)
            index = tuple((next(remaining), 1, 0) if n > 1 else (-1, 0, 0) for n in node.shape)
            return self.view(node, shape, index)
        base, offset = self.in_memory(node)
        return self.add(g.WINDOW, shape, node.dtype, (base,), (offset, g.contiguous_strides(shape)))

    def in_memory(self, node: Node) -> tuple[Node, int]:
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

    def reduce(self, name: str, node: Node, axes: tuple[int, ...], shape: Shape) -> Node:
        if node.shape == ():
            return self.reshape(node, shape)
        return self.add(g.REDUCE, shape, node.dtype, (node,), (name, axes))

    def patch(self, base: Node, value: Node, starts: Any, add: bool = False) -> Node:
        stops = tuple(map(operator.add, starts, value.shape))
        return self.add(g.PATCH, base.shape, base.dtype, (base, value), (tuple(starts), stops, add))

    def writable(self, step: Step) -> Node:
        """The array that a write may change: the same memory if nothing else needs it."""
        ref = step.args[0]
        node = self.operand(ref)
        is_last = type(ref) is Var and ref in self._sole_name and self._last[ref] == self._position
        if not is_last or step.inputs().count(ref) > 1 or node.kind in (g.SOURCE, g.VIEW, g.WINDOW):
            node = self.map("{0}", node.dtype, node)
        node.stored = True
        return node

    def update(self, kind: g.Kind, base: Node, inputs: list[Node], detail: Any) -> Node:
        self._updated.add(base)
        return self.add(kind, base.shape, base.dtype, (base, *inputs), detail)

    def positions(self, shape: Shape, index: Any) -> list[Node]:
        """The flat positions that an index with arrays picks, and the guard on their bounds."""
        parts = index if type(index) is tuple else (index,)
        if not any(type(part) is Var for part in parts):
            if shape not in self._flat_indices:
                self._flat_indices[shape] = np.arange(math.prod(shape)).reshape(shape)
            return [self._constant(self._flat_indices[shape][index], _INT)]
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
        checked = self.add(g.GUARD, (), _BOOL, (inside,), "!{0}")
        if rest:
            within = self._constant(np.arange(math.prod(rest)).reshape(rest), _INT)
            total = self.reshape(total, picked + (1,) * len(rest))
            total = self.map("{0} + {1}", _INT, total, within, shape=picked + rest)
        return [total, checked]


def _basic_index(shape: Shape, index: Any) -> tuple[Shape, IndexMap]:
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
def _loop(ufunc: np.ufunc, given: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]] | None:
    """The template, and the dtypes of the arguments, of the loop that NumPy would run."""
    dtypes = ufunc.resolve_dtypes((*given, None))[:-1]
    template = TEMPLATES.get(dtypes[0].kind, {}).get(ufunc)
    if template is None or len(set(dtypes)) > 1:
        return None
    return template.replace("#", "f" if dtypes[0] == np.float32 else ""), dtypes


def _promoted_as(ref: Any) -> Any:
    if type(ref) in (float, int, complex):
        return type(ref)
    if type(ref) is Var and ref.weak and ref.dtype.kind != "b":
        return {"f": float, "i": int, "c": complex}[ref.dtype.kind]
    return _BOOL if type(ref) is bool else ref.dtype


def _elementwise(low: Lowering, step: Step, *args: Any, **kwargs: Any) -> Node:
    op: Any = step.op
    loop = None if kwargs or op.nout > 1 else _loop(op, tuple(map(_promoted_as, args)))
    if loop is None or any(type(arg) is int and abs(arg) >= 2**63 for arg in args):
        raise Unsupported
    (template, dtypes), out = loop, step.outputs[0]
    if op is np.power and (exponent := uniform(args[1])) is not None:
        if exponent == 0.5:
            template, args = TEMPLATES["f"][np.sqrt].replace("#", ""), args[:1]
        elif 0 < abs(exponent) <= 16 and exponent == int(exponent):
            return _integer_power(low, low.operand(args[0], dtypes[0]), int(exponent), out.shape)
    inputs = [low.operand(arg, dtype) for arg, dtype in zip(args, dtypes, strict=False)]
    return low.map(template, out.dtype, *inputs, shape=out.shape)


def _integer_power(low: Lowering, base: Node, exponent: int, shape: Shape) -> Node:
    def product(n: int) -> str:
        return "{0}" if n == 1 else f"({product(n // 2)} * {product(n - n // 2)})"

    template = product(exponent) if exponent > 0 else f"1 / {product(-exponent)}"
    return low.map(template, base.dtype, base, shape=shape)


def _where(low: Lowering, step: Step, condition: Any, a: Any, b: Any) -> Node:
    out = step.outputs[0]
    inputs = low.operand(condition, _BOOL), low.operand(a, out.dtype), low.operand(b, out.dtype)
    return low.map("{0} ? {1} : {2}", out.dtype, *inputs, shape=out.shape)


def _convert(low: Lowering, step: Step, a: Any, *_: Any, **__: Any) -> Node:
    return low.broadcast(low.operand(a, step.outputs[0].dtype), step.outputs[0].shape)


def _reshape(low: Lowering, step: Step, a: Any, *, shape: Shape) -> Node:
    return low.reshape(low.operand(a), shape)


def _transpose(low: Lowering, step: Step, a: Any, *, axes: Shape) -> Node:
    index = tuple((axes.index(axis), 1, 0) for axis in range(len(axes)))
    return low.view(low.operand(a), step.outputs[0].shape, index)


def _diagonal(low: Lowering, step: Step, a: Any, *, offset: int, axis1: int, axis2: int) -> Node:
    node, shape = low.operand(a), step.outputs[0].shape
    ndim = len(node.shape)
    starts = {axis1 % ndim: max(-offset, 0), axis2 % ndim: max(offset, 0)}
    others = iter(range(ndim))
    index = tuple(
        (ndim - 2, 1, starts[i]) if i in starts else (next(others), 1, 0) for i in range(ndim)
    )
    return low.view(node, shape, index)


def _getitem(low: Lowering, step: Step, a: Any, index: Any) -> Node:
    node = low.operand(a)
    if is_basic(index):
        return low.view(node, *_basic_index(node.shape, index))
    positions = low.positions(node.shape, index)
    base, offset = low.in_memory(node)
    return low.add(g.GATHER, step.outputs[0].shape, node.dtype, (base, *positions), offset)


def _write(low: Lowering, step: Step, a: Any, index: Any, value: Any) -> Node:
    out, add = step.outputs[0], step.op is with_added
    value = low.operand(value, out.dtype)
    if not is_basic(index):
        positions = low.positions(out.shape, index)
        inputs = [low.broadcast(value, positions[0].shape), *positions]
        return low.update(g.SCATTER, low.writable(step), inputs, add)
    shape, reads = _basic_index(out.shape, index)
    if 0 in shape:
        raise Unsupported
    value = low.broadcast(value, shape)
    is_box = all(axis < 0 or step == 1 for axis, step, _ in reads)
    if is_box and 2 * math.prod(shape) >= math.prod(out.shape) > 1 and len(out.shape) <= 3:
        # Most of the array changes, so it is cheaper to compute it anew, fused with its makers.
        box = tuple(1 if axis < 0 else shape[axis] for axis, _, _ in reads)
        return low.patch(low.operand(a), low.reshape(value, box), [r[2] for r in reads], add)
    window = g.address(reads, 0, g.contiguous_strides(out.shape), len(shape))
    return low.update(g.UPDATE, low.writable(step), [value], (*window, add))


def _join(low: Lowering, out: Var, parts: list[Node], axis: int) -> Node:
    starts, strides = [0] * len(out.shape), g.contiguous_strides(out.shape)
    as_formula = len(parts) <= 4 and any(math.prod(part.shape) > 1 for part in parts)
    if as_formula:
        node = low.broadcast(low.operand(0, out.dtype), out.shape)
    else:
        node = low.add(g.EMPTY, out.shape, out.dtype)
    for part in parts:
        if as_formula:
            node = low.patch(node, part, starts)
        else:
            axes = [i for i, n in enumerate(part.shape) if n > 1]
            value = low.reshape(part, tuple(part.shape[i] for i in axes))
            window = (starts[axis] * strides[axis], tuple(strides[i] for i in axes))
            node = low.update(g.UPDATE, node, [value], (*window, False))
        starts[axis] += part.shape[axis]
    return node


def _joined(low: Lowering, step: Step, *arrays: Any, axis: int) -> Node:
    out = step.outputs[0]
    return _join(low, out, [low.operand(a, out.dtype) for a in arrays if 0 not in a.shape], axis)


def _stacked(low: Lowering, step: Step, *arrays: Any) -> Node:
    out = step.outputs[0]
    parts = [low.reshape(low.operand(a, out.dtype), (1, *out.shape[1:])) for a in arrays]
    return _join(low, out, parts, 0)


def _roll(low: Lowering, step: Step, a: Any, *, shift: int, axis: int) -> Node:
    node = low.operand(a)
    n = node.shape[axis]
    if not (shift := shift % n):
        return node
    leading = (slice(None),) * axis
    parts = [slice(n - shift, None), slice(n - shift)]
    views = [low.view(node, *_basic_index(node.shape, (*leading, part))) for part in parts]
    return _join(low, step.outputs[0], views, axis)


def _reduction(name: str) -> Callable[..., Node]:
    def method(low: Lowering, step: Step, a: Any, *, axis: tuple[int, ...], keepdims: bool) -> Node:
        out = step.outputs[0]
        if name in ("max", "min") and out.dtype.kind != "f":
            raise Unsupported
        return low.reduce(name, low.operand(a, out.dtype), axis, out.shape)

    return method


def _matmul(low: Lowering, step: Step, a: Any, b: Any) -> Node:
    out = step.outputs[0]
    rows, inner, columns = a.shape[-2:-1], a.shape[-1], b.shape[1:][-1:]
    batch = out.shape[: len(out.shape) - len(rows) - len(columns)]
    each = math.prod(rows) * inner * math.prod(columns)
    is_vector = math.prod(rows) == 1 or math.prod(columns) == 1 or inner == 1
    is_small = each <= (_SMALL_MATRIX_VECTOR if is_vector else _SMALL_MATRIX_MATRIX)
    if not (is_small or low.inline_products) or out.dtype.kind != "f":
        raise Unsupported
    loops, axis = (*batch, *rows, inner, *columns), len(batch) + len(rows)
    left = low.reshape(low.operand(a, out.dtype), a.shape + (1,) * len(columns))
    right_shape = b.shape[:-2] + (1,) * len(rows) + b.shape[-2:] if columns else b.shape
    right = low.reshape(low.operand(b, out.dtype), right_shape)
    product = low.map("{0} * {1}", out.dtype, left, right, shape=loops)
    return low.reduce("sum", product, (axis,), out.shape)


def _guard(low: Lowering, step: Step, value: Var, expected: Any) -> Node:
    if math.prod(value.shape) != 1:
        raise Unsupported
    inputs = [low.reshape(low.operand(ref, value.dtype), ()) for ref in (value, expected)]
    differ = "memcmp(&{0}, &{1}, sizeof {0})" if value.dtype.kind == "f" else "{0} != {1}"
    return low.add(g.GUARD, (), _BOOL, inputs, differ)


_METHODS: dict[Any, Callable[..., Node]] = {
    **dict.fromkeys((identity, READ_ONLY.function, np.copy, np.astype, np.broadcast_to), _convert),
    **{getattr(np, name): _reduction(name) for name in ("sum", "max", "min", "any", "all")},
    np.where: _where,
    np.reshape: _reshape,
    np.transpose: _transpose,
    np.diagonal: _diagonal,
    np.roll: _roll,
    np.matmul: _matmul,
    operator.getitem: _getitem,
    with_set: _write,
    with_added: _write,
    joined: _joined,
    stacked: _stacked,
    guard: _guard,
}
