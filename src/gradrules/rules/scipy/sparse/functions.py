"""Functions of a sparse matrix: its exponential, that exponential's action, and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse import linalg

from gradrules.core import builtin
from gradrules.core.levels import decide
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.kinks import root
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy._known import pulled, tracked_among, with_pullback
from gradrules.rules.scipy._solvers import Arguments, SolverCall, as_given, solver
from gradrules.rules.scipy.sparse.construction import in_class
from gradrules.rules.scipy.sparse.entries import added_at
from gradrules.rules.scipy.sparse.indexing import operand
from gradrules.rules.scipy.sparse.matrix import as_sparse
from gradrules.rules.scipy.sparse.operands import Operands, Times, is_explicit
from gradrules.rules.scipy.sparse.results import as_matrix
from gradrules.rules.scipy.sparse.storage import plain
from gradrules.rules.scipy.sparse.systems import LinearSystem
from gradrules.traces.deciders import compares_for_its_caller

_REACH, _TERMS = 4.0, 36  # for a step of this norm, the last of so many terms is below rounding
_KEPT_ELEMENTS = 2**20  # of the terms, which a pullback computes again a stretch at a time


class _Taylor(LinearSystem):
    """The terms of the series of exp(h A) in several steps, as the unknowns of a triangular system.

    Their axes are the step, the term, and those of the columns. Each term is h A / k times the one
    before, and each step's first is the sum of the last step's.
    """

    def product(self, times: Times, x: Any, adjoint: bool, *extras: Any) -> Any:
        factors = extras[0] / np.arange(1, _TERMS)[:, None, None]
        given = np.moveaxis(x[:, 1:] if adjoint else x[:, :-1], 2, 0)
        moved = times("A", np.reshape(given, (len(given), -1)), adjoint)
        moved = factors * np.moveaxis(np.reshape(moved, given.shape), 0, 2)
        none = np.zeros((1, 1, *x.shape[2:]))
        if adjoint:
            later = np.concatenate([x[1:, :1], none])
            return x - later - np.concatenate([moved, np.zeros(later.shape)], axis=1)
        earlier = np.concatenate([none, np.sum(x[:-1], axis=1, keepdims=True)])
        return x - np.concatenate([earlier, moved], axis=1)

    def solve_plainly(
        self, arguments: Arguments, times: Times, b: Any, adjoint: bool, *extras: Any
    ) -> Any:
        x, h, carried = b.copy(), extras[0], 0
        if not b.any():
            return x
        for terms in x[::-1] if adjoint else x:
            if adjoint:
                terms += carried
                for k in range(_TERMS - 1, 0, -1):
                    terms[k - 1] += h / k * times("A", terms[k], True)
            else:
                terms[0] += carried
                for k in range(1, _TERMS):
                    terms[k] += h / k * times("A", terms[k - 1], False)
            carried = terms[0] if adjoint else terms.sum(axis=0)
        return x

    def _first_terms(self, x: Any, steps: int) -> Any:
        return np.pad(x[None, None], ((0, steps - 1), (0, _TERMS - 1), (0, 0), (0, 0)))

    def _end(self, arguments: Arguments, times: Times, x: Any, h: Any, steps: int) -> Any:
        terms = self.solve_plainly(arguments, times, self._first_terms(x, steps), False, h)
        if np.any(np.abs(terms[:, -1]).max(axis=1) > 1e-12 * np.abs(terms[:, 0]).max(axis=1)):
            raise NoRuleError(
                "the derivative of expm_multiply underestimated the norm of its LinearOperator. "
                "Pass a sparse matrix, or take several shorter steps."
            )
        return terms[-1].sum(axis=0)

    def advanced(self, x: Any, span: Any, steps: int) -> Any:
        """exp(span A) x"""
        h, stretch = span / steps, max(1, _KEPT_ELEMENTS // (_TERMS * x.size))
        for start in range(0, steps, stretch):
            x = self._stretch(x, h, min(stretch, steps - start))
        return x

    def _stretch(self, x: Any, h: Any, steps: int) -> Any:
        def end(args: list[Any]) -> Any:
            return np.sum(self.solve(args[:-1], self._first_terms(args[-1], steps))[-1], axis=0)

        values = self.operands.values
        known = self.operands.plainly(self._end, values, x, h, steps)
        moving = tracked_among(args := [*values, h, x])
        return with_pullback(known, lambda g, _, *args: pulled(end, args, moving, g), *args)


def _steps(arguments: Arguments, times: Times, spans: Any) -> Any:
    """How many steps each span needs, rounded up to two bits so that a replay seldom differs."""
    A = arguments["A"]
    size = abs(A).sum(axis=0).max() if is_explicit(A) else linalg.onenormest(A)
    needed = np.maximum(size * np.abs(spans) / _REACH, 1)
    grain = 2 ** np.floor(np.log2(np.maximum(needed / 2, 1)))
    return (grain * np.ceil(needed / grain)).astype(int)


@solver(linalg.expm_multiply)
def _expm_multiply(call: SolverCall, arguments: Arguments, values: Sequence[Any]) -> Any:
    B = arguments["B"]
    if sparse.issparse(B):  # which entries of the result are zero depends on the values
        dense = operation(call.solver).run_builtin((), arguments | {"B": as_sparse(B).toarray()})
        kind = type(call.solver(*[_example(x) for x in (arguments["A"], B)]))
        return (
            in_class(as_sparse(dense), kind)
            if dense.ndim == 2 and kind is not np.ndarray
            else dense
        )
    known = call.run(as_given, values)
    if not call.tracked:
        return known
    series = _Taylor(operands := Operands(call, arguments, values, "A"))
    B = as_array(operand(B))
    operands.takes_columns = B.ndim == 2
    x = np.reshape(B, (len(B), -1)).astype(np.result_type(known.dtype, np.float64))
    spans = [1.0]
    if known.ndim > B.ndim:
        intervals = len(known) - (arguments["endpoint"] is None or bool(arguments["endpoint"]))
        spans = [arguments["start"], (arguments["stop"] - arguments["start"]) / intervals]
    lengths = as_array([1.0 * span for span in spans])
    steps = decide(operands.plainly(_steps, operands.values, lengths)).tolist()
    states = [series.advanced(x, lengths[0], steps[0])]
    while len(states) < math.prod(known.shape[: -B.ndim]):
        states.append(series.advanced(states[-1], lengths[1], steps[1]))
    return with_formula(known, np.reshape(np.stack(states), known.shape))


def _example(matrix: Any) -> Any:
    """A small matrix for which SciPy gives a result of the same class."""
    return matrix.__class__(np.ones((2, 2))) if sparse.issparse(matrix) else np.ones((2, 2))


@builtin.composite(linalg.expm)
def _expm(A: Any) -> Any:
    """The exponential is dense, unless the matrix falls into blocks."""
    dense = operation(scipy.linalg.expm).call((as_sparse(A).toarray(),), {})
    return (
        in_class(as_sparse(dense), type(linalg.expm(_example(A)))) if sparse.issparse(A) else dense
    )


@builtin.composite(linalg.matrix_power)
def _matrix_power(A: Any, power: Any) -> Any:
    return operand(A)._matrix_power(power)


@builtin.composite(linalg.norm)
@compares_for_its_caller
def _norm(x: Any, ord: Any = None, axis: Any = None) -> Any:
    if not sparse.issparse(x):
        raise TypeError("input is not sparse. use numpy.linalg.norm")
    (ord, axis), matrix = plain((ord, axis)), as_sparse(x)
    if axis is None and ord in (None, "f", "fro"):
        matrix._sort_as(linalg.norm)
    matrix = matrix.asformat("csr")._merged()
    values, at, axes = matrix._values, matrix._at, np.ravel((0, 1) if axis is None else axis)
    if len(axes) == 2 and ord == 2:
        return operation(linalg.svds).call((matrix,), {"k": 1})[1][0]
    ones = sparse.csr_matrix(matrix._ones())
    form = linalg.norm(ones, ord, axis)  # also for SciPy's errors
    if len(axes) == 2:
        if ord in (None, "f", "fro"):
            return np.linalg.norm(values)
        sums = _norm(matrix, 1, int(axes[0 if abs(ord) == 1 else 1]))
        return np.max(sums) if ord > 0 else np.min(sums)
    if ord == 0:
        return linalg.norm(sparse.csr_matrix(matrix._without_zeros()._ones()), 0, axis)
    if ord in (np.inf, -np.inf):
        sizes = matrix._with(np.abs(values), at)
        return np.ravel((sizes.max if ord > 0 else sizes.min)(int(axes[0])).toarray())
    if (p := 2 if ord is None else ord) < 1:
        matrix = matrix._as_stored("a norm of order below 1")
        values, at = matrix._values, matrix._at
    kept = 1 - axes[0] % 2
    powers = np.real(values * np.conj(values)) if p == 2 else np.abs(values) ** p
    totals = added_at((at.shape[kept],), (at.row, at.col)[kept], powers)
    norms = totals if p == 1 else root.bind(totals, p)
    is_matrix = isinstance(form, np.matrix) and not matrix._is_array  # as SciPy 1.18 may give
    return as_matrix(np.reshape(norms, form.shape)) if is_matrix else norms
