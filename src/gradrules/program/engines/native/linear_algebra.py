"""The `lower`s of matrix products and decompositions, by the loops that NumPy itself would run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.array_loops import call_loop, find_loop
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.pairs import PART_TYPES
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step, Var

_LAPACK = "numpy.linalg._umath_linalg"


def by_blas(low: Lowering, step: Step, a: Any, b: Any) -> GraphNode:
    out = step.outputs[0]
    loop, pair = find_loop(low, np.matmul, [out.dtype] * 3), (2,) * (out.dtype in PART_TYPES)
    left = a.shape if len(a.shape) > 1 else (1, *a.shape)
    right = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    operands = [low.reshape(low.complexes.numbers(a, out.dtype), left + pair)]
    operands.append(low.reshape(low.complexes.numbers(b, out.dtype), right + pair))
    operands = [x if pair or _suits_blas(x) else low.map("{0}", x.dtype, x) for x in operands]
    shape = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    (product,) = call_loop(low, step, loop, operands, [shape])
    return low.reshape(product, out.shape + pair)


def _suits_blas(node: GraphNode) -> bool:
    """With other strides, NumPy's loop may do without BLAS."""
    (rows, columns), (down, along) = node.shape[-2:], g.as_window(node)[2][-2:]
    return (along == 1 and down >= columns) or (down == 1 and along >= rows)


def _by_lapack(
    low: Lowering, step: Step, names: Sequence[str], *args: Any, may_fail: bool = True
) -> list[GraphNode]:
    """By the first of these ufuncs that NumPy has. As `np.linalg` does, it works in doubles."""
    found = [builtin.optional(_LAPACK, name) for name in names]
    if not all(hasattr(arg, "dtype") for arg in args):
        raise Unsupported
    given = np.dtype(complex if any(arg.dtype.kind == "c" for arg in args) else float)
    results = [np.promote_types(var.dtype, float) for var in step.outputs]
    loop = find_loop(low, next(filter(None, found), None), [given] * len(args) + results)
    operands = [low.complexes.numbers(arg, given) for arg in args]
    nodes = call_loop(low, step, loop, operands, [var.shape for var in step.outputs], may_fail)
    wanted = [PART_TYPES.get(var.dtype, var.dtype) for var in step.outputs]
    return [x if x.dtype == to else low.cast(x, to) for x, to in zip(nodes, wanted, strict=True)]


def lower_solve(low: Lowering, step: Step, a: Any, b: Any) -> list[GraphNode]:
    return _by_lapack(low, step, ["solve1" if len(b.shape) == 1 else "solve"], a, b)


def lower_inv(low: Lowering, step: Step, a: Any) -> list[GraphNode]:
    return _by_lapack(low, step, ["inv"], a)


def lower_determinant(low: Lowering, step: Step, a: Any) -> list[GraphNode]:
    return _by_lapack(low, step, [step.op.__name__], a, may_fail=False)


def lower_cofactors(low: Lowering, step: Step, a: Any) -> GraphNode:
    """The determinant times the inverse's transpose, unless one of them is out of range."""
    double, shape = np.dtype(float), a.shape
    if type(a) is not Var or a.dtype != double or shape[-1] == 1:
        raise Unsupported
    loops = [
        find_loop(low, builtin.optional(_LAPACK, name), [double] * 2) for name in ("det", "inv")
    ]
    (det,) = call_loop(low, step, loops[0], [low.operand(a)], [shape[:-2]])
    (inverse,) = call_loop(low, step, loops[1], [low.operand(a)], [shape])
    det = low.reshape(det, (*shape[:-2], 1, 1))
    found = low.map(
        "{0} * {1}", double, low.moved_axis(inverse, len(shape) - 1, len(shape) - 2), det
    )
    tests = low.map("(fabs({0}) < INFINITY) & (fabs({1}) >= 0x1p-1022)", np.dtype(bool), found, det)
    return low.calls.or_in_python(step, found, low.reduce("all", tests, (*range(len(shape)),), ()))


def lower_cholesky(low: Lowering, step: Step, a: Any, *, upper: bool = False) -> list[GraphNode]:
    return _by_lapack(low, step, ["cholesky_up" if upper else "cholesky_lo"], a)


def lower_hermitian(low: Lowering, step: Step, a: Any, *, UPLO: str = "L") -> list[GraphNode]:
    return _by_lapack(low, step, [step.op.__name__ + ("_lo" if UPLO in "Ll" else "_up")], a)


def lower_svd(
    low: Lowering, step: Step, a: Any, *, full_matrices: bool | None = None
) -> list[GraphNode]:
    ending = "" if step.op is np.linalg.svdvals else "_f" if full_matrices else "_s"
    in_numpy_2_0 = "svd_m" if a.shape[-2] < a.shape[-1] else "svd_n"
    return _by_lapack(low, step, ["svd" + ending, in_numpy_2_0 + ending], a)
