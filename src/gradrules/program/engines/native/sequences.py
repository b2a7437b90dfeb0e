"""The `lower`s of scans and sorts, in which each element of a line depends on the others."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradrules.core.pointers.pointer import NoPointer
from gradrules.core.pointers.sorts import sort_function
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering, basic_index
from gradrules.program.engines.native.templates import C_TYPES, Unsupported
from gradrules.program.ir import Step

# Both add in NumPy's order, and so give its bits. `gap` is negative where they run backwards.
_SCAN_OF_ROWS = """for (int64_t j = {first}; j < {size}; j += {span}) {{
{kind} total = @1[j] = @0[j];
for (int64_t k = 1; k < {length}; k++) @1[j + k * {gap}] = total = total {sign} @0[j + k * {gap}];
}}"""
_SCAN_OF_COLUMNS = """for (int64_t j = {first}; j < {size}; j += {span}) {{
memmove(@1 + j, @0 + j, {width} * sizeof *@1);
for (int64_t k = 1; k < {length}; k++) {{
{kind} *given = @0 + j + k * {gap};
{kind} *total = @1 + j + k * {gap};
#pragma omp simd
for (int64_t i = 0; i < {width}; i++) total[i] = total[i - ({gap})] {sign} given[i];
}}
}}"""
_SORT = """for (int64_t j = 0; j < {size}; j += {length}) {{
memcpy(@2 + j, @0 + j, {length} * sizeof *@2);
if (((int (*)(void *, intptr_t, void *))@1)(@2 + j, {length}, 0) < 0) return 0;
}}"""
_ARGSORT = """for (int64_t j = 0; j < {size}; j += {length}) {{
for (int64_t k = 0; k < {length}; k++) @2[j + k] = k;
if (((int (*)(void *, void *, intptr_t, void *))@1)(@0 + j, @2 + j, {length}, 0) < 0) return 0;
}}"""
_MEANS_OF_RUNS = """for (int64_t j = 0; j < {size};) {{
int64_t stop = j + 1, end = j - j % {length} + {length};
double total = @0[j];
for (; stop < end && @1[stop] == @1[j]; stop++) total += @0[stop];
if (stop - j > 1) total /= (double)(stop - j);
while (j < stop) @2[j++] = ({kind})total;
}}"""


def _lines(low: Lowering, template: str, *nodes: GraphNode) -> GraphNode:
    """Run C that reads these, and fills an array like the first, or the first itself."""
    inputs, offsets = zip(*map(low.in_memory, nodes), strict=True)
    call = low.add(g.CallNode(inputs, offsets, template, None, False))
    call.work = math.prod(nodes[0].shape)
    return low.add(g.ResultNode(nodes[0].shape, nodes[0].dtype, call, inputs[0]))


def lower_scan(low: Lowering, step: Step, a: Any, *, axis: int) -> GraphNode:
    def flipped(node: GraphNode) -> GraphNode:
        index = (*[slice(None)] * axis, slice(None, None, -1))
        return low.view(node, *basic_index(node.shape, index)) if is_backwards else node

    node = low.operand(a, step.outputs[0].dtype)
    length, width = node.shape[axis], math.prod(node.shape[axis + 1 :])
    if length == 1:
        return node
    is_backwards = g.as_window(node)[2][axis] < 0  # as in a pullback, whose flips then cancel
    template = (_SCAN_OF_ROWS if width == 1 else _SCAN_OF_COLUMNS).format(
        first=(length - 1) * width * is_backwards,
        size=math.prod(node.shape),
        span=length * width,
        length=length,
        width=width,
        gap=-width if is_backwards else width,
        kind=C_TYPES[node.dtype],
        sign="+" if step.op is np.cumsum else "*",
    )
    return flipped(_lines(low, template, flipped(node)))


def lower_sort(
    low: Lowering,
    step: Step,
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    **others: Any,
) -> GraphNode:
    """By NumPy's own function, since the order in which it leaves ties is its own."""
    node, out, gives_order = low.operand(a), step.outputs[0], step.op is np.argsort
    is_plain = kind in (None, "quicksort", "stable", "mergesort") and stable in (None, True, False)
    if others or order is not None or not is_plain or low.symbols is not None:
        raise Unsupported
    if axis is None:
        node, axis = low.reshape(node, out.shape), 0
    if type(axis) is not int or not node.shape or node.shape[axis] == 1:
        raise Unsupported
    try:
        address = sort_function(node.dtype, gives_order, stable or kind in ("stable", "mergesort"))
    except NoPointer:
        raise Unsupported from None
    axis, last = axis % len(node.shape), len(node.shape) - 1
    node = low.moved_axis(node, axis, last)
    size, length = math.prod(node.shape), node.shape[-1]
    template = (_ARGSORT if gives_order else _SORT).format(size=size, length=length)
    call = low.calls.library(step, [low.in_memory(node)], template, address)
    call.work = size * length.bit_length()
    return low.moved_axis(low.add(g.ResultNode(node.shape, out.dtype, call)), last, axis)


def lower_means_of_runs(low: Lowering, step: Step, a: Any, ordered: Any) -> GraphNode:
    node, keys = low.operand(a), low.operand(ordered)
    if node.dtype.kind != "f" or node.shape != keys.shape or math.prod(node.shape) == 1:
        raise Unsupported
    template = _MEANS_OF_RUNS.format(
        size=math.prod(node.shape), length=node.shape[-1], kind=C_TYPES[node.dtype]
    )
    return _lines(low, template, node, keys)
