"""Calling a ufunc's inner loop on whole arrays. That reaches NumPy's BLAS, LAPACK and FFT."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.core.pointers.finding import loop_for
from gradrules.core.pointers.pointer import NoPointer, Pointer
from gradrules.core.values import DType, Shape
from gradrules.program.engines.native import call_text as text
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.pairs import PART_TYPES
from gradrules.program.engines.native.templates import C_TYPES, Unsupported
from gradrules.program.ir import Step

if TYPE_CHECKING:
    from gradrules.program.engines.native.lower import Lowering


@functools.lru_cache(maxsize=256)
def _loop(ufunc: np.ufunc, dtypes: tuple[DType, ...]) -> Pointer:
    return loop_for(ufunc, dtypes)


def find_loop(low: Lowering, ufunc: Any, dtypes: Sequence[DType]) -> Pointer:
    """`dtypes` has those of the results too. A private ufunc that NumPy lacks is None."""
    is_held = all(dtype in C_TYPES or dtype in PART_TYPES for dtype in dtypes)
    if low.symbols is not None or type(ufunc) is not np.ufunc or not is_held:
        raise Unsupported
    try:
        return _loop(ufunc, tuple(dtypes))
    except NoPointer:
        raise Unsupported from None


def call_loop(
    low: Lowering,
    step: Step,
    loop: Pointer,
    operands: Sequence[GraphNode],
    shapes: Sequence[Shape],
    may_fail: bool = False,
) -> list[GraphNode]:
    """Results of these shapes. Core axes come last, and complex values are interleaved.

    A loop that `may_fail` raises the flag for an invalid operation, as LAPACK's do. The replay
    then misses, and NumPy raises its error when the function is traced again.
    """
    dtypes = [*loop.parameters, *loop.results]
    groups = re.findall(r"\((.*?)\)", getattr(loop.call, "signature", None) or "()" * len(dtypes))
    cores = [re.findall(r"\w+", group) for group in groups]
    batch = shapes[0][: len(shapes[0]) - len(cores[len(operands)])]
    windows = [_window(low, node, dtype) for node, dtype in zip(operands, dtypes, strict=False)]
    forms = [
        ((*shape, 2), PART_TYPES[dtype]) if dtype in PART_TYPES else (shape, dtype)
        for shape, dtype in zip(shapes, loop.results, strict=True)
    ]
    layouts = [(node.shape, window[2]) for node, window in zip(operands, windows, strict=True)]
    layouts += [(shape, g.contiguous_strides(shape)) for shape, _ in forms]
    sizes: dict[str, int] = {}
    outer, inner = [], []
    for (shape, strides), dtype, core in zip(layouts, dtypes, cores, strict=True):
        ndim, unit = len(shape) - (dtype in PART_TYPES), PART_TYPES.get(dtype, dtype).itemsize
        first, steps = ndim - len(core), [unit * stride for stride in strides]
        sizes.update(zip(core, shape[first:ndim], strict=True))
        inner += steps[first:ndim]
        outer.append([0] * (len(batch) - first) + [steps[i] * (shape[i] > 1) for i in range(first)])
    places = [*range(len(operands)), *range(len(operands) + 3, len(dtypes) + 3)]
    template = _text(
        _merged(batch, outer), [*sizes.values()], inner, places, len(operands), may_fail
    )
    call = low.calls.library(step, [window[:2] for window in windows], template, loop)
    call.work = math.prod(batch) * math.prod(sizes.values())
    return [low.add(g.ResultNode(shape, dtype, call)) for shape, dtype in forms]


def _window(low: Lowering, node: GraphNode, dtype: DType) -> tuple[GraphNode, int, Shape]:
    """A loop needs a number's parts side by side. A constant keeps only one if they are equal."""
    if dtype in PART_TYPES and g.as_window(node)[2][-1] != 1:
        node = low.map("{0}", node.dtype, node)
    return low.strided(node)


def _merged(batch: Shape, strides: list[list[int]]) -> list[tuple[int, Shape]]:
    """As few loops as run over the batch, each with its length and each operand's stride."""
    loops: list[tuple[int, Shape]] = []
    for n, steps in zip(batch, zip(*strides, strict=True), strict=True):
        if loops and loops[-1][1] == tuple(n * step for step in steps):
            loops[-1] = loops[-1][0] * n, steps
        elif n > 1:
            loops.append((n, steps))
    return loops or [(1, (0,) * len(strides))]


def _text(
    loops: list[tuple[int, Shape]],
    sizes: list[int],
    core_strides: list[int],
    places: list[int],
    count: int,
    may_fail: bool,
) -> str:
    *around, (length, strides) = loops
    pointers = [
        f"(char *)@{place}" + "".join(f" + {s[k]} * j{d}" for d, (_, s) in enumerate(around))
        for k, place in enumerate(places)
    ]
    return "\n".join(
        [
            *[f"for (int64_t j{d} = 0; j{d} < {n}; j{d}++)" for d, (n, _) in enumerate(around)],
            "{",
            *text.loop_call(pointers, [length, *sizes], [*strides, *core_strides], count),
            *["if (fetestexcept(FE_INVALID)) return 0;"] * may_fail,
            "}",
        ]
    )


def lower_complex_ufunc(low: Lowering, step: Step, kinds: Sequence[Any]) -> list[GraphNode]:
    """An elementwise ufunc that takes or gives complex values, for arguments of these kinds."""
    ufunc: Any = step.op
    dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    if (
        dtypes[ufunc.nin :] != tuple(var.dtype for var in step.outputs)
        or 0 in step.outputs[0].shape
    ):
        raise Unsupported
    loop = find_loop(low, ufunc, dtypes)
    operands = list(map(low.complexes.numbers, step.args, dtypes))
    return call_loop(low, step, loop, operands, [var.shape for var in step.outputs])
