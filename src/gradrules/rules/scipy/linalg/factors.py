"""The triangular factorisations: Cholesky, LDL, LU, QR and RQ."""

import functools
from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import conjugate
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.matrices import halved_triangle, identity, live_matrices, triangle
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy._known import with_pullback
from gradrules.rules.scipy.linalg.common import (
    by_columns,
    constant,
    floats,
    matrix,
    take_rows,
    transposed,
)
from gradrules.rules.scipy.linalg.original import derivative_of
from gradrules.rules.scipy.linalg.solves import TRIANGULAR, oriented

# Some versions of SciPy leave the input in the other triangle, and some clear it.
_KEEPS_OTHER_TRIANGLE = bool(linalg.cho_factor(np.eye(2) + 1)[0][1, 0])


@builtin.composite(linalg.cholesky)
def _cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return np.linalg.cholesky(matrix(a, check_finite), upper=not lower)


@builtin.composite(linalg.cho_factor)
def _cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    a = matrix(a, check_finite)
    c = np.linalg.cholesky(a, upper=not lower)
    if _KEEPS_OTHER_TRIANGLE:
        c = np.where(triangle(a, not lower), c, a)
    return c, lower if a.ndim == 2 else np.full(a.shape[:-2], lower)


def _pull_ldl(g: Any, factors: Any, a: Any, blocks: Any, *, lower: bool, hermitian: bool) -> Any:
    """With X = inv(L) dA inv(L)', dD is the diagonal blocks of X, and dL = L X inv(D) off them."""
    (lu, d), (in_lu, in_d) = factors, g
    through_d = adjoint(np.linalg.solve(d, adjoint(in_lu) @ lu))
    inner = np.where(blocks, in_d, np.where(triangle(a, not lower), through_d, 0))
    inverse = np.linalg.inv(lu)
    whole = adjoint(inverse) @ inner @ (inverse if hermitian else conjugate(inverse))
    mirrored = adjoint(whole) if hermitian else transposed(whole)
    return halved_triangle(whole + mirrored, not lower), None


@derivative_of(linalg.ldl)
def _ldl(found: Any, A: Any, lower: bool = True, hermitian: bool = True) -> Any:
    lu, d, _ = found
    if np.any(np.linalg.slogdet(d).sign == 0):
        raise NoRuleError(
            "scipy.linalg.ldl has no derivative at a singular matrix. Add a multiple of the "
            "identity to it."
        )
    pullback = functools.partial(_pull_ldl, lower=lower, hermitian=hermitian)
    a, blocks = matrix(A, check_finite=False), (d != 0) | identity(d)
    return *with_pullback(np.stack([lu, d]), pullback, a, blocks), None


def row_order(pivots: Any, *, rows: int) -> Any:
    """The permutation that LAPACK's row swaps add up to."""
    order = np.tile(np.arange(rows), (*pivots.shape[:-1], 1))
    for index in np.ndindex(pivots.shape[:-1]):
        one = order[index]
        for i, j in enumerate(pivots[index]):
            one[i], one[j] = one[j], one[i]
    return order


def packed_lu(a: Any) -> Any:
    return tuple(linalg.lu_factor(a, check_finite=False))


def column_order(a: Any) -> Any:
    return linalg.qr(a, mode="r", pivoting=True, check_finite=False)[1]


ROW_ORDER, COLUMN_ORDER = constant(row_order), constant(column_order)
PACKED_LU = operation(packed_lu)


@builtin.grad(PACKED_LU, pull_mask=live_matrices)
def _packed_lu(a: Any) -> Any:
    lu, pivots = result = PACKED_LU.bind(a)

    def pullback(g: Any) -> Any:
        if g[0] is None:
            return (None,)
        m, n = a.shape[-2:]
        # Both factors are made square, by continuing them with the identity.
        eye = np.eye(n, m, dtype=lu.dtype)
        left = adjoint(np.tril(lu, -1) @ eye + np.eye(m, dtype=lu.dtype))
        right = eye @ np.triu(lu) + np.diag(np.arange(n) >= m)
        in_upper = np.triu(g[0])
        below = np.tril(left @ np.tril(g[0], -1) - in_upper @ adjoint(right), -1)
        # A pivot in the last row divides only zeros, so it may be 0 or a residue of rounding.
        divisor = np.where(np.diag(np.arange(n) == m - 1), 1, right)
        inner = in_upper + adjoint(TRIANGULAR.bind(divisor, adjoint(below), lower=False))
        inner = TRIANGULAR.bind(left, inner, lower=False)
        return (take_rows(inner, np.argsort(ROW_ORDER.bind(pivots, rows=m))),)

    return result, pullback


@builtin.composite(linalg.lu_factor)
def _lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return PACKED_LU.bind(*floats(a, check_finite=check_finite))


@builtin.composite(linalg.lu)
def _lu(
    a: Any,
    permute_l: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    p_indices: bool = False,
) -> Any:
    lu, pivots = PACKED_LU.bind(*floats(a, check_finite=check_finite))
    m, k = lu.shape[-2], min(lu.shape[-2:])
    lower = np.tril(lu[..., :k], -1) + np.eye(m, k, dtype=lu.dtype)
    upper = np.triu(lu[..., :k, :])
    order = np.argsort(ROW_ORDER.bind(pivots, rows=m))
    if permute_l:
        return take_rows(lower, order), upper
    if p_indices:
        return order.astype(np.int32), lower, upper
    return (order[..., None] == np.arange(m)).astype(np.finfo(lu.dtype).dtype), lower, upper


@builtin.composite(linalg.lu_solve)
def _lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    lu, pivots = lu_and_piv
    lu, b = floats(lu, b, check_finite=check_finite)
    if lu.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"Shapes of lu {lu.shape} and b {b.shape} are incompatible")
    order = ROW_ORDER.bind(as_array(pivots), rows=lu.shape[-2])
    lu, flipped = oriented(lu, trans)

    def solve(b: Any) -> Any:
        x = TRIANGULAR.bind(lu, b if flipped else take_rows(b, order), lower=True, unit=not flipped)
        x = TRIANGULAR.bind(lu, x, lower=False, unit=flipped)
        return take_rows(x, np.argsort(order)) if flipped else x

    return by_columns(solve, b)


@builtin.composite(linalg.qr)
def _qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> Any:
    if mode not in ("full", "qr", "r", "economic"):
        raise unsupported(linalg.qr, f"mode={mode!r}, unlike 'full', 'economic' and 'r'")
    (a,) = floats(a, check_finite=check_finite)
    order: tuple[Any, ...] = ()
    if pivoting:
        order = (COLUMN_ORDER.bind(stop_gradient(a)),)
        a = np.take_along_axis(a, order[0][..., None, :], -1)
    q, r = np.linalg.qr(a, "reduced" if mode == "economic" else "complete")
    return (r, *order) if mode == "r" else (q, r, *order)


@derivative_of(linalg.rq)
def _rq(found: Any, a: Any, mode: str = "full") -> Any:
    """LAPACK's reflections are those of QR, from the opposite corner."""

    def turned(x: Any) -> Any:
        return adjoint(x[..., ::-1, ::-1])

    a = matrix(a, check_finite=False)
    q, r = map(turned, np.linalg.qr(turned(a), "reduced" if mode == "economic" else "complete"))
    return r if mode == "r" else (r, q)


@builtin.composite(linalg.qr_multiply)
def _qr_multiply(
    a: Any,
    c: Any,
    mode: str = "right",
    pivoting: bool = False,
    conjugate: bool = False,
    overwrite_a: bool = False,
    overwrite_c: bool = False,
) -> Any:
    if mode not in ("left", "right"):
        raise ValueError(f"mode must be 'left' or 'right', not {mode!r}")
    a, c = floats(matrix(a), c)
    is_padded = overwrite_c and mode == "left"  # then c has a row for each of the complete Q
    q, r, *order = _qr(a, mode="full" if is_padded else "economic", pivoting=pivoting)
    q = np.conjugate(q) if conjugate else q
    return q @ c if mode == "left" else c @ q, r[..., : min(a.shape[-2:]), :], *order


builtin.refuse(
    "an update has no derivative rule. Factorise the changed matrix with scipy.linalg.qr.",
    *(linalg.qr_update, linalg.qr_insert, linalg.qr_delete),
)
