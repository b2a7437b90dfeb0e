"""A pass that factorises a matrix once for its solves, its determinant and its inverse.

NumPy does not expose LU factors, so it needs SciPy, and does nothing without it.
"""

from __future__ import annotations

import importlib.util
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from gradrules.core.values import Array, Plain
from gradrules.program.ir import B, Step, Var
from gradrules.program.passes.dead_code import remove_dead_code

_MIN_SIZE = 32  # below this, the calls cost more than the factorisation
_SEEN_THROUGH = (np.transpose, np.where)
_SlogdetResult: Any = type(np.linalg.slogdet(np.eye(0)))


def lu_factors(a: Plain) -> Plain:
    """Those of the transpose, which is how LAPACK reads C's order. A last row has the pivots."""
    from scipy.linalg import lapack

    factors = np.empty((len(a) + 1, len(a)))
    factors[:-1] = a
    factors[-1] = lapack.dgetrf(factors[:-1].T, overwrite_a=True)[1]
    return factors


def _regular(factors: Plain) -> tuple[Plain, Plain]:
    if not np.diagonal(factors).all():
        raise np.linalg.LinAlgError("Singular matrix")
    return factors[:-1].T, factors[-1].astype(np.intc)


def lu_solve(factors: Plain, b: object, transposed: bool) -> Any:
    from scipy.linalg import lapack

    return lapack.dgetrs(*_regular(factors), b, trans=int(not transposed))[0]


def lu_inverse(factors: Plain, transposed: bool, unless: Any) -> Any:
    from scipy.linalg import lapack

    if unless:
        return np.full(factors[:-1].shape, np.nan)
    inverse = lapack.dgetri(*_regular(factors), lwork=64 * len(factors))[0]
    return inverse if transposed else inverse.T


def lu_slogdet(factors: Plain) -> object:
    diagonal, pivots = np.diagonal(factors), factors[-1]
    if not diagonal.all():
        return _SlogdetResult(np.float64(0), np.float64(-np.inf))
    flips = np.count_nonzero(pivots != np.arange(len(pivots))) + np.count_nonzero(diagonal < 0)
    return _SlogdetResult(np.float64(1 - 2 * (flips % 2)), np.sum(np.log(np.abs(diagonal))))


def product(a: Plain, b: Array) -> Any:
    """SciPy's wheel has a BLAS of its own, whose threads would fight with those of NumPy's."""
    from scipy.linalg import blas

    return blas.dgemm(1.0, b.T, a.T).T


def _is_large_product(a: Any, b: Var) -> bool:
    return all(len(x.shape) == 2 and min(x.shape) >= _MIN_SIZE and x.dtype == float for x in (a, b))


def share_factorisations(program: B) -> B:
    uses = [s for s in program.steps if s.op in (np.linalg.solve, np.linalg.inv, np.linalg.slogdet)]
    if len(uses) < 2:
        return program
    made_by = {step.outputs[0]: step for step in program.steps if len(step.outputs) == 1}
    found = {step: source for step in uses if (source := _source(step, made_by)) is not None}
    counts = Counter(matrix for matrix, _, _ in found.values())
    if max(counts.values(), default=0) < 2 or importlib.util.find_spec("scipy") is None:
        return program
    factors: dict[Var, Var] = {}
    steps = []
    for step in program.steps:
        if step in found and counts[found[step][0]] > 1:
            matrix, transposed, unless = found[step]
            if matrix not in factors:
                factors[matrix] = Var((matrix.shape[0] + 1, matrix.shape[0]), matrix.dtype, True)
                steps.append(Step(lu_factors, (matrix,), {}, (factors[matrix],)))
            op, *args = {
                np.linalg.solve: (lu_solve, step.args[-1], transposed),
                np.linalg.inv: (lu_inverse, transposed, unless),
                np.linalg.slogdet: (lu_slogdet,),
            }[step.op]
            step = step.replaced([factors[matrix], *args], {})
            step.op = op
        elif step.op is np.matmul and _is_large_product(*step.args):
            step = step.replaced(step.args, {})
            step.op = product
        steps.append(step)
    return remove_dead_code(replace(program, steps=steps))


def _source(step: Step, made_by: dict[Var, Step]) -> tuple[Var, bool, Any] | None:
    """The step's matrix, whether it is transposed, and when it is replaced by NaN."""
    matrix, transposed, unless = step.args[0], False, False
    if type(matrix) is not Var or len(matrix.shape) != 2 or matrix.shape[0] < _MIN_SIZE:
        return None
    if any(arg.dtype != float or len(arg.shape) > 2 or 0 in arg.shape for arg in step.args):
        return None
    while (maker := made_by.get(matrix)) is not None and maker.op in _SEEN_THROUGH:
        source = maker.args[-1]
        if type(source) is not Var or source.shape != matrix.shape or source.dtype != float:
            break
        if maker.op is np.transpose and maker.kwargs["axes"] == (1, 0):
            transposed = not transposed
        elif maker.op is np.where and step.op is np.linalg.inv and unless is False:
            # As slogdet's pullback keeps a singular matrix from raising.
            condition, fill, _ = maker.args
            if type(fill) is not float or fill == fill or np.prod(condition.shape) != 1:
                break
            unless = condition
        else:
            break
        matrix = source
    return matrix, transposed, unless
