"""Direct solves. A matrix is factorised once, for all its solves and their derivatives."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from gradrules.core import builtin
from gradrules.core.levels import decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.snapshots import identical
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import NotImplementedTangent, Thunk, conjugate
from gradrules.errors import NoRuleError
from gradrules.rules.scipy.sparse.construction import in_class
from gradrules.rules.scipy.sparse.entries import refusal
from gradrules.rules.scipy.sparse.indexing import operand
from gradrules.rules.scipy.sparse.matrix import TrackedSparse, as_sparse
from gradrules.rules.scipy.sparse.products import outer_at
from gradrules.rules.scipy.sparse.storage import Zeros, plain


class Factoriser:
    """The factors of a pattern's latest values. A program keeps it for its replays."""

    def __init__(self, matrix: TrackedSparse, factorise: Any, is_exact: bool = True) -> None:
        self.at, self.is_exact, self._factorise = matrix._at, is_exact, factorise
        self._format, self._drops_zeros = matrix.format, matrix._zeros is Zeros.DROPPED
        self._latest: tuple[Any, Any] | None = None

    def factors(self, values: Any) -> Any:
        latest = self._latest
        if latest is None or not identical(latest[0], values):
            matrix = self.at.filled(values, self._format)
            matrix = matrix if self._format in ("csr", "csc") else matrix.tocsc()
            if self._drops_zeros:
                matrix.eliminate_zeros()
            latest = self._latest = values.copy(), self._factorise(matrix)
        return latest[1]


def _solved(factors: Any, b: Any, trans: str) -> Any:
    """`trans` may also be "C", for the conjugate, which is the adjoint of the transpose."""
    if trans == "C":
        return np.conj(factors.solve(np.conj(b), "N"))
    return factors.solve(np.array(b), trans)


_ADJOINT = {"N": "H", "H": "N", "T": "C", "C": "T"}


@operation
def sparse_solve(values: Any, b: Any, *, factoriser: Factoriser, trans: str) -> Any:
    return _solved(factoriser.factors(values), b, trans)


@builtin.grad(sparse_solve, linear_in=(1,))
def _solve_rule(values: Any, b: Any, *, factoriser: Factoriser, trans: str) -> Any:
    x, at = sparse_solve.bind(values, b, factoriser=factoriser, trans=trans), factoriser.at

    def pullback(g: Any) -> Any:
        in_b = sparse_solve.bind(values, g, factoriser=factoriser, trans=_ADJOINT[trans])

        def in_values() -> Any:
            if not factoriser.is_exact:
                return NotImplementedTangent("spilu's factors serve only as a preconditioner")
            total = -outer_at(at if trans in "NC" else at.transposed, in_b, x)
            return total if trans in "NT" else conjugate(total)

        return Thunk(in_values), in_b

    return x, pullback


@operation
def factored_solve(b: Any, *, lu: Any, trans: str) -> Any:
    return _solved(lu, b, trans)


@builtin.grad(factored_solve, linear=True)
def _factored_rule(b: Any, *, lu: Any, trans: str) -> Any:
    def pullback(g: Any) -> Any:
        return (factored_solve.bind(g, lu=lu, trans=_ADJOINT[trans]),)

    return factored_solve.bind(b, lu=lu, trans=trans), pullback


def _checked_trans(trans: str) -> str:
    if trans not in ("N", "T", "H", "n", "t", "h"):
        raise ValueError("trans must be N, T, or H")
    return trans.upper()


@builtin.composite(linalg.SuperLU.solve)
def _solve_factored(self: Any, rhs: Any, trans: str = "N") -> Any:
    return factored_solve.bind(as_array(rhs), lu=self, trans=_checked_trans(trans))


@dataclasses.dataclass
class TrackedFactors:
    """In place of a `SuperLU`."""

    _values: Any
    _factoriser: Factoriser

    @property
    def shape(self) -> tuple[int, int]:
        return self._factoriser.at.shape

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        rhs, trans = as_array(operand(rhs)), _checked_trans(trans)
        return sparse_solve.bind(self._values, rhs, factoriser=self._factoriser, trans=trans)

    def __getattr__(self, name: str) -> Any:
        if name not in ("L", "U", "nnz", "perm_c", "perm_r"):
            raise AttributeError(name)
        if name in "LU" and is_tracked(self._values):
            raise refusal(f".{name} of the factors of a tracked matrix")
        return getattr(self._factoriser.factors(decide(self._values)), name)


@operation
def check_factors(values: Any, *, factoriser: Factoriser) -> bool:
    """SciPy raises for a singular matrix when it is factorised."""
    return factoriser.factors(values) is not None


builtin.constant(check_factors)


def _declare_factorisation(original: Any) -> None:
    @builtin.composite(original)
    def factorise(A: Any, *args: Any, **options: Any) -> Any:
        matrix, (args, options) = as_sparse(A).asfptype(), plain((args, options))
        factoriser = Factoriser(
            matrix, lambda A: original(A.tocsc(), *args, **options), original is linalg.splu
        )
        check_factors.run_whole((stop_gradient(matrix._values),), {"factoriser": factoriser})
        return TrackedFactors(matrix._values.copy(), factoriser)


_declare_factorisation(linalg.splu)
_declare_factorisation(linalg.spilu)


@builtin.composite(linalg.factorized)
def _factorized(A: Any) -> Any:
    return operation(linalg.splu).run_builtin((A,), {}).solve


class _GeneralFactors:
    """As `spsolve` makes them: of the transpose for the format csr, and with NaN if singular."""

    def __init__(self, matrix: Any, permc_spec: Any) -> None:
        self._is_transposed = matrix.format == "csr"
        try:
            self._lu = linalg.splu(matrix.T if self._is_transposed else matrix, permc_spec)
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            self._lu = None

    def solve(self, b: Any, trans: str) -> Any:
        if self._lu is None:
            warnings.warn("Matrix is exactly singular", linalg.MatrixRankWarning, stacklevel=2)
            return np.full(b.shape, np.nan, b.dtype)
        flipped = {"N": "T", "T": "N", "H": "C"}
        return _solved(self._lu, b, flipped[trans] if self._is_transposed else trans)


def _solve(matrix: TrackedSparse, b: Any, factorise: Any) -> Any:
    if matrix.shape[0] != matrix.shape[1] or b.ndim not in (1, 2) or len(b) != matrix.shape[0]:
        raise ValueError(f"cannot solve a system of shape {matrix.shape} for one of {b.shape}")
    dtype = np.result_type(np.promote_types(matrix.dtype, np.float32), b.dtype)
    values, b = (x if x.dtype == dtype else x.astype(dtype) for x in (matrix._values, b))
    return sparse_solve.bind(values, b, factoriser=Factoriser(matrix, factorise), trans="N")


@functools.cache
def _solution_class(kind: Any) -> type:
    with warnings.catch_warnings(action="ignore"):
        return type(linalg.spsolve(kind(np.eye(2)), sparse.eye_array(2, format="csc")))


@builtin.composite(linalg.spsolve)
def _spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True) -> Any:
    """UMFPACK would find the same solution."""
    matrix, is_sparse = as_sparse(A), sparse.issparse(b) and b.ndim == 2
    if matrix.format in ("csr", "csc"):
        matrix.sum_duplicates()
    b = as_array(operand(b.toarray() if sparse.issparse(b) else b))
    x = _solve(matrix, b, lambda A: _GeneralFactors(A, permc_spec))
    if b.shape[1:] == (1,) or not is_sparse:
        return x[:, 0] if b.shape[1:] == (1,) else x
    return in_class(as_sparse(x), _solution_class(A.__class__ if sparse.issparse(A) else np.array))


@builtin.composite(linalg.inv)
def _inv(A: Any) -> Any:
    if not sparse.issparse(A):
        raise TypeError("Input must be a sparse arrays")
    matrix = as_sparse(A)._merged()
    at, n = matrix._at, matrix.shape[0]
    if matrix.shape == (len(at), len(at)) and n > 1 and np.array_equal(at.row, at.col):
        inverse = matrix._with(1 / matrix._values, at)  # a large diagonal matrix stays sparse
        return in_class(inverse, _solution_class(A.__class__))
    return _spsolve(A, sparse.eye_array(n, dtype=matrix.dtype, format="csc"))


class _Triangle:
    """A triangular matrix is its own factor."""

    def __init__(self, matrix: Any, lower: bool, unit_diagonal: bool) -> None:
        unit = sparse.eye_array(matrix.shape[0], dtype=matrix.dtype)
        self._matrix, self._lower = matrix + unit if unit_diagonal else matrix, lower

    def solve(self, b: Any, trans: str) -> Any:
        matrix, lower = self._matrix, self._lower
        if trans == "H":  # only a derivative asks for this
            if (sparse.triu(matrix, 1) if lower else sparse.tril(matrix, -1)).count_nonzero():
                raise NoRuleError(
                    "spsolve_triangular was given a matrix that is not triangular, so its result "
                    "solves no equation. Pass sparse.tril(A) or sparse.triu(A)."
                )
            matrix, lower = matrix.T.conj(), not lower
        return linalg.spsolve_triangular(matrix.tocsr(), b, lower=lower)


@builtin.composite(linalg.spsolve_triangular)
def _spsolve_triangular(
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Any:
    matrix = as_sparse(A).asformat("csr")._merged()
    if unit_diagonal:
        off = matrix._at.row != matrix._at.col
        matrix = matrix._with(matrix._values[off], matrix._at[off])
    return _solve(matrix, as_array(operand(b)), lambda A: _Triangle(A, lower, unit_diagonal))
