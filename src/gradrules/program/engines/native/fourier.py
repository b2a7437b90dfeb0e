"""The `lower` of Fourier transforms: by library/fourier.h where it is quicker, else by NumPy."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.pointers.pointer import Pointer
from gradrules.core.values import Plain
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.array_loops import call_loop, find_loop
from gradrules.program.engines.native.c99 import literal
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step

_FEWEST_LINES = 4  # ours has one in each lane of a vector
_LONGEST = 4096  # so that those lines stay in the cache
_MOST_LANES = 8
_FLOAT = np.dtype(float)


def lower_transform(
    low: Lowering, step: Step, a: Any, *, n: int, axis: int, norm: Any
) -> GraphNode:
    name, dtype = step.op.__name__, np.promote_types(step.outputs[0].dtype, "F")
    node = low.complexes.numbers(a, np.finfo(dtype).dtype if name == "rfft" else dtype)
    return transformed(low, step, node, name, n, axis, norm)


def transformed(
    low: Lowering, step: Step, node: GraphNode, name: str, n: int, axis: int, norm: Any
) -> GraphNode:
    """As the function of `np.fft` with this name. Complex values are interleaved."""
    real, is_inverse = node.dtype, name[0] == "i"
    if norm not in (None, "backward", "ortho", "forward"):
        raise Unsupported
    divisor = (
        np.sqrt(n, dtype=real) if norm == "ortho" else n ** ((norm == "forward") != is_inverse)
    )
    scale, whole = np.reciprocal(divisor, dtype=real), np.promote_types(real, "F")
    dtypes = [real if name == "rfft" else whole, real, real if name == "irfft" else whole]
    private = f"rfft_n_{'odd' if n % 2 else 'even'}" if name == "rfft" else name
    loop = find_loop(low, builtin.optional("numpy.fft._pocketfft_umath", private), dtypes)
    shape = node.shape if name == "rfft" else node.shape[:-1]
    others = shape[:axis] + shape[axis + 1 :]
    if name in ("fft", "ifft") and real == _FLOAT and math.prod(others) >= _FEWEST_LINES:
        if 1 < n <= _LONGEST and math.prod(_radices(n)) == n:
            return _across_lines(low, step, node, n, axis, is_inverse, float(scale), loop)
    operands = [low.moved_axis(node, axis, len(others)), low.operand(scale, real)]
    length = n // 2 + 1 if name == "rfft" else n
    (result,) = call_loop(low, step, loop, operands, [(*others, length)])
    return low.moved_axis(result, len(others), axis)


def _radices(n: int) -> list[int]:
    choices = (4,) if n == 16 else (8, 4, 2, 3, 5)  # two passes of 4 beat those of 8 and 2
    radix = next((radix for radix in choices if n % radix == 0), None)
    return [] if radix is None else [radix, *_radices(n // radix)]


@functools.lru_cache(maxsize=64)
def _tables(n: int) -> tuple[Plain, Plain]:
    """The `plan` and the `roots` of fourier.h."""
    order = np.zeros(1, np.int64)
    for radix in reversed(_radices(n)):
        order = np.add.outer(order, len(order) * np.arange(radix)).ravel()
    roots = np.fft.fft(np.eye(1, n, 1, np.clongdouble)[0]).astype(complex)
    return np.concatenate([order, _radices(n)]), roots.view(float)


def _across_lines(
    low: Lowering,
    step: Step,
    node: GraphNode,
    n: int,
    axis: int,
    is_inverse: bool,
    scale: float,
    loop: Pointer,
) -> GraphNode:
    parts, (*given, _) = [*low.complexes.split(node)], node.shape
    shape = (*given[:axis], n, *given[axis + 1 :])
    if given[axis] > n:
        parts = [low.view(part, shape, g.identity_map(len(shape))) for part in parts]
    elif given[axis] < n:
        zeros = low.broadcast(low.operand(0.0), shape)
        parts = [low.patch(zeros, part, [0] * len(shape)) for part in parts]
    operands = [low.in_memory(x) for x in (*parts, *map(low.operand, _tables(n)))]
    sizes = f"{math.prod(shape) // n}, {n}, {math.prod(shape[axis + 1 :])}"
    template = (
        f"if (gradrules_fourier((double *[]){{@0, @1, @7, @8}}, {sizes}, {int(is_inverse)}, "
        f"{literal(scale)}, @2, @3, @9, (int64_t[]){{@4, @5, @6}})) return 0;"
    )
    call = low.calls.library(step, operands, template, loop)
    call.work = math.prod(shape) * n.bit_length()
    real, imag = (low.add(g.ResultNode(shape, _FLOAT, call, x)) for x, _ in operands[:2])
    low.add(g.ResultNode((4 * n * _MOST_LANES,), _FLOAT, call))
    return low.complexes.interleave(real, imag)
