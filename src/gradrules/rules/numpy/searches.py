"""Functions that find or count elements. Their C spares a compiled loop a call of Python."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import C_TYPES, Unsupported
from gradrules.program.ir import Step
from gradrules.rules.numpy.reductions import axes_of, kept_shape

_INT, _FLOAT = np.dtype(np.int64), np.dtype(float)
_FEW = 4096  # elements, beyond which NumPy's one pass is quicker than our two
# NaN sorts last. The operands are the sorted array, the values, and the result.
_BISECTION = """for (int64_t k = 0; k < {count}; k++) {{
int64_t low = 0, high = {length};
{kind} value = {value};
while (low < high) {{
int64_t middle = (low + high) / 2;
{kind} item = @0[middle];
if ({goes_after}) low = middle + 1;
else high = middle;
}}
@2[k] = low;
}}"""
_GOES_AFTER = {
    "left": "item < value || (value != value && item == item)",
    "right": "!(value < item || (item != item && value == value))",
}


def _is_axis(axis: object) -> bool:
    return axis is None or type(axis) is int


def _lower_extreme(
    low: Lowering, step: Step, a: Any, axis: Any = None, *more: Any, **options: Any
) -> GraphNode:
    """The least position of an element that is the extreme, or is NaN."""
    node, shape = low.operand(a), step.outputs[0].shape
    size = int(np.prod(node.shape))
    if more or options or not _is_axis(axis) or node.dtype.kind != "f" or size > _FEW:
        raise Unsupported
    axes = axes_of(node, axis)
    best = low.reduce(step.op.__name__[3:], node, axes, kept_shape(node.shape, axes))
    along = [n if i in axes else 1 for i, n in enumerate(node.shape)]
    places = low.operand(np.arange(float(np.prod(along))).reshape(along))
    hits = low.map("({0} == {1}) | ({0} != {0}) ? {2} : INFINITY", _FLOAT, node, best, places)
    return low.map("(int64_t){0}", _INT, low.reduce("min", hits, axes, shape))


def _lower_count(low: Lowering, step: Step, a: Any, axis: Any = None, **options: Any) -> GraphNode:
    if options or not _is_axis(axis):
        raise Unsupported
    ones = low.map("{0} != 0 ? 1.0 : 0.0", _FLOAT, low.operand(a))  # a sum of these vectorises
    total = low.reduce("sum", ones, axes_of(ones, axis), step.outputs[0].shape)
    return low.map("(int64_t){0}", _INT, total)


def _lower_bisection(
    low: Lowering, step: Step, a: Any, v: Any, side: Any = "left", sorter: Any = None
) -> GraphNode:
    out = step.outputs[0]
    dtype = np.result_type(low.operand(a).dtype, low.operand(v).dtype)
    if sorter is not None or side not in _GOES_AFTER or dtype.kind != "f":
        raise Unsupported
    (array, start), values = low.in_memory(low.operand(a, dtype)), low.operand(v, dtype)
    values, offset = low.in_memory(values) if out.shape else (values, None)
    text = _BISECTION.format(
        count=int(np.prod(out.shape)),
        length=low.operand(a).shape[0],
        kind=C_TYPES[dtype],
        value="@1[k]" if out.shape else "@1",
        goes_after=_GOES_AFTER[side],
    )
    call = low.add(g.CallNode([array, values], [start, offset], text, None, False))
    return low.add(g.ResultNode(out.shape, out.dtype, call))


builtin.constant(np.argmax, np.argmin, lower=_lower_extreme)
builtin.constant(np.count_nonzero, lower=_lower_count)
builtin.constant(np.searchsorted, lower=_lower_bisection)
