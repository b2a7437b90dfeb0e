"""The `lower`s of the steps that passes/factorisations.py makes, by SciPy's LAPACK and BLAS."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.core.pointers.c_functions import capsule_contents
from gradrules.core.values import Shape
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step
from gradrules.program.passes import factorisations

if TYPE_CHECKING:
    from gradrules.program.engines.native.lower import Lowering

_FLOAT = np.dtype(float)
_BLOCK = 64  # columns of room for dgetri
# After the operands come the routine, the result, and room for the pivots as C's int.
_FACTORS = """int n = {n}, info, *pivots = (int *)@3;
memcpy(@2, @0, sizeof(double) * n * n);
{routine}(&n, &n, @2, &n, pivots, &info);
for (int i = 0; i < n; i++) @2[(int64_t)n * n + i] = pivots[i] - 1;"""
_PIVOTS = """int n = {n}, info, *pivots = (int *)@4, is_singular = 0;
for (int64_t i = 0; i < n; i++) {{
pivots[i] = (int)@0[(int64_t)n * n + i] + 1;
is_singular |= @0[i * n + i] == 0;
}}
"""
_SOLVE = """if (is_singular) return 0;
memcpy(@3, @1, sizeof(double) * n * {columns});
{routine}("{form}", &n, &(int){{{columns}}}, @0, &n, pivots, @3, &n, &info);"""
_INVERSE = """if (@1) {{
for (int64_t i = 0; i < (int64_t)n * n; i++) @3[i] = NAN;
}} else {{
if (is_singular) return 0;
memcpy(@3, @0, sizeof(double) * n * n);
{routine}(&n, @3, &n, pivots, @4 + n, &(int){{{room}}}, &info);
}}"""
_PRODUCT = """{routine}("{forms[1]}", "{forms[0]}", &(int){{{n}}}, &(int){{{m}}}, &(int){{{k}}},
&(double){{1}}, @1, &(int){{{leads[1]}}}, @0, &(int){{{leads[0]}}},
&(double){{0}}, @3, &(int){{{n}}});"""


def _call(
    low: Lowering,
    step: Step,
    name: str,
    template: str,
    operands: Sequence[tuple[GraphNode, int | None]],
    shapes: Sequence[Shape],
    **numbers: Any,
) -> GraphNode:
    module = importlib.import_module(
        f"scipy.linalg.cython_{'blas' if name == 'dgemm' else 'lapack'}"
    )
    capsule = getattr(module, "__pyx_capi__", {}).get(name)
    if capsule is None or low.symbols is not None:
        raise Unsupported
    signature, address, _ = capsule_contents(capsule)
    parameters = signature.partition("(")[2].rstrip(")").split(", ")
    if not all(each in ("int *", "char *") or each.endswith("_d *") for each in parameters):
        raise Unsupported  # it was built with wider integers
    routine = f"((void (*)({', '.join(['void *'] * len(parameters))}))@{len(operands)})"
    text = "\n".join(["{", template.format(routine=routine, **numbers), "}"])
    call = low.calls.library(step, operands, text, address)
    call.work = math.prod(shapes[0]) * shapes[0][-1]
    result, *_ = (low.add(g.ResultNode(shape, _FLOAT, call)) for shape in shapes)
    return result


def _transposed(low: Lowering, node: GraphNode) -> GraphNode:
    return low.moved_axis(node, 0, len(node.shape) - 1)


def _factors(low: Lowering, step: Step, a: Any) -> GraphNode:
    n, operands = a.shape[0], [low.in_memory(low.operand(a))]
    return _call(low, step, "dgetrf", _FACTORS, operands, [(n + 1, n), (n,)], n=n)


def _solve(low: Lowering, step: Step, factors: Any, b: Any, transposed: bool) -> GraphNode:
    n, rows = b.shape[0], _transposed(low, low.operand(b))
    operands = [low.in_memory(low.operand(factors)), low.in_memory(rows)]
    numbers = {"n": n, "columns": math.prod(b.shape[1:]), "form": "N" if transposed else "T"}
    solved = _call(low, step, "dgetrs", _PIVOTS + _SOLVE, operands, [rows.shape, (n,)], **numbers)
    return _transposed(low, solved)


def _inverse(low: Lowering, step: Step, factors: Any, transposed: bool, unless: Any) -> GraphNode:
    n, is_nan = factors.shape[1], low.reshape(low.operand(unless, np.dtype(bool)), ())
    operands = [low.in_memory(low.operand(factors)), (is_nan, None)]
    shapes = [(n, n), (n + _BLOCK * n,)]
    inverse = _call(low, step, "dgetri", _PIVOTS + _INVERSE, operands, shapes, n=n, room=_BLOCK * n)
    return _transposed(low, inverse) if transposed else inverse


def _slogdet(low: Lowering, step: Step, factors: Any) -> list[GraphNode]:
    def total(template: str, *inputs: GraphNode) -> GraphNode:
        return low.reduce("sum", low.map(template, _FLOAT, *inputs), (0,), ())

    node, n = low.operand(factors), factors.shape[1]
    diagonal = low.view(node, (n,), ((0, 1, 0), (0, 1, 0)))
    pivots, rows = low.view(node, (n,), ((-1, 0, n), (0, 1, 0))), low.operand(np.arange(float(n)))
    zeros = total("{0} == 0 ? 1.0 : 0.0", diagonal)
    flips = total("({0} < 0) != ({1} != {2}) ? 1.0 : 0.0", diagonal, pivots, rows)
    size = total("log({0})", low.map("fabs({0})", _FLOAT, diagonal))
    return [
        low.map("{0} > 0 ? 0.0 : (int64_t){1} % 2 ? -1.0 : 1.0", _FLOAT, zeros, flips),
        low.map("{0} > 0 ? -INFINITY : {1}", _FLOAT, zeros, size),
    ]


def _product(low: Lowering, step: Step, a: Any, b: Any) -> GraphNode:
    """BLAS reads each matrix as its transpose, and so multiplies them the other way round."""
    operands, forms, leads = [], "", []
    for node in map(low.operand, (a, b)):
        if by_columns := g.as_window(node)[2][0] == 1:
            node = _transposed(low, node)
        operands.append(low.in_memory(node))
        forms += "T" if by_columns else "N"
        leads.append(node.shape[1])
    (m, k), n = a.shape, b.shape[1]
    numbers = {"m": m, "k": k, "n": n, "forms": forms, "leads": leads}
    return _call(low, step, "dgemm", _PRODUCT, operands, [(m, n)], **numbers)


LOWERS: dict[object, Callable[..., Any]] = {
    factorisations.lu_factors: _factors,
    factorisations.lu_solve: _solve,
    factorisations.lu_inverse: _inverse,
    factorisations.lu_slogdet: _slogdet,
    factorisations.product: _product,
}
