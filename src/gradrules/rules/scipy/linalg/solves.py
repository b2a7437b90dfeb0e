"""Dense linear systems, inverses and least squares."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk
from gradrules.rules.numpy.matrices import identity, triangle
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy.linalg.common import by_columns, floats, hermitian, matrix, transposed


def triangular(a: Any, b: Any, *, lower: bool, unit: bool = False) -> Any:
    return linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit, check_finite=False)


TRIANGULAR = operation(triangular)


@builtin.grad(TRIANGULAR, linear_in=(1,))
def _triangular(a: Any, b: Any, *, lower: bool, unit: bool = False) -> Any:
    x = TRIANGULAR.bind(a, b, lower=lower, unit=unit)

    def pullback(g: Any) -> Any:
        in_b = TRIANGULAR.bind(adjoint(a), g, lower=not lower, unit=unit)
        read = ~triangle(a, lower) if unit else triangle(a, not lower)
        return Thunk(lambda: np.where(read, -in_b @ adjoint(x), 0)), in_b

    return x, pullback


def oriented(a: Any, trans: Any) -> tuple[Any, bool]:
    """The matrix that LAPACK's `trans` means, and whether its triangles changed places."""
    if trans in (0, "N"):
        return a, False
    if trans not in (1, 2, "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    return transposed(a) if trans in (1, "T") else adjoint(a), True


@builtin.composite(linalg.solve_triangular)
def _solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    a, b = floats(a, b, check_finite=check_finite)
    a, flipped = oriented(a, trans)
    options = {"lower": bool(lower) != flipped, "unit": bool(unit_diagonal)}
    return by_columns(lambda b: TRIANGULAR.bind(a, b, **options), b)


@builtin.composite(linalg.cho_solve)
def _cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    c, lower = c_and_lower
    c, b = floats(c, b, check_finite=check_finite)
    if (is_lower := bool(np.all(lower))) != bool(np.any(lower)):
        raise unsupported(linalg.cho_solve, "a stack of both lower and upper factors")
    left, right = (c, adjoint(c)) if is_lower else (adjoint(c), c)
    return by_columns(
        lambda b: TRIANGULAR.bind(right, TRIANGULAR.bind(left, b, lower=True), lower=False), b
    )


def _as_assumed(a: Any, assume_a: str | None, lower: bool) -> Any:
    """The matrix that SciPy takes `a` for."""
    if assume_a in (None, "gen", "general", "banded"):
        return a
    if assume_a in ("sym", "symmetric"):
        return np.where(triangle(a, not lower), a, transposed(a))
    if assume_a in ("her", "hermitian", "pos", "positive definite"):
        return hermitian(a, lower)
    if assume_a == "diagonal":
        return np.where(identity(a), a, 0)
    if assume_a == "tridiagonal":
        return np.triu(np.tril(a, 1), -1)
    if assume_a in ("upper triangular", "lower triangular"):
        return np.where(triangle(a, assume_a == "upper triangular"), a, 0)
    raise ValueError(f"{assume_a} is not a recognized matrix structure")


def definite(a: Any, b: Any) -> Any:
    return linalg.solve(a, b, assume_a="pos", check_finite=False)


DEFINITE = operation(definite)


@builtin.grad(DEFINITE, linear_in=(1,))
def _definite(a: Any, b: Any) -> Any:
    """`a` is a whole Hermitian matrix, and moves only as one."""
    x = DEFINITE.bind(a, b)

    def pullback(g: Any) -> Any:
        in_b = DEFINITE.bind(a, g)
        return Thunk(lambda: -in_b @ adjoint(x)), in_b

    return x, pullback


def _solver(assume_a: str | None) -> Any:
    return DEFINITE.bind if assume_a in ("pos", "positive definite") else np.linalg.solve


@builtin.composite(linalg.solve)
def _solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Any:
    a, b = floats(a, b, check_finite=check_finite)
    if transposed and a.dtype.kind == "c":
        raise unsupported(linalg.solve, "transposed=True with complex values")
    a, _ = oriented(_as_assumed(matrix(a, False), assume_a, lower), int(transposed))
    return by_columns(lambda b: _solver(assume_a)(a, b), b)


@builtin.composite(linalg.inv)
def _inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Any:
    (a,) = floats(a, check_finite=check_finite)
    if assume_a is None:
        return np.linalg.inv(a)
    return _solver(assume_a)(_as_assumed(a, assume_a, lower), np.eye(a.shape[-1], dtype=a.dtype))


@builtin.composite(linalg.det)
def _det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    (a,) = floats(a, check_finite=check_finite)
    return np.linalg.det(floats(a, np.float64(0), check_finite=False)[0])  # always double


@builtin.composite(linalg.norm)
def _norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    return np.linalg.norm(floats(a, check_finite=check_finite)[0], ord, axis, keepdims)


@builtin.composite(linalg.pinv)
def _pinv(
    a: Any,
    *,
    atol: Any = None,
    rtol: Any = None,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    (a,) = floats(a, check_finite=check_finite)
    cut = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    if np.any(as_array(cut) < 0) or (atol is not None and atol < 0):
        raise ValueError("atol and rtol values must be positive.")
    if atol is None and not return_rank:
        return np.linalg.pinv(a, cut)
    s = np.linalg.svdvals(stop_gradient(a))
    largest = np.max(s, axis=-1, initial=0)
    if atol is not None:
        cut = cut + atol / np.where(largest == 0, 1, largest)
    inverse = np.linalg.pinv(a, cut)
    if return_rank:
        return inverse, np.sum(s > np.expand_dims(cut * largest, -1), axis=-1)
    return inverse


@builtin.composite(linalg.lstsq)
def _lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> Any:
    a, b = floats(a, b, check_finite=check_finite)
    if a.ndim > 2 or b.ndim > 2:
        raise unsupported(linalg.lstsq, "stacks of matrices")
    if lapack_driver not in (None, "gelsd", "gelss", "gelsy"):
        raise ValueError(f"LAPACK driver {lapack_driver!r} is not found")
    if lapack_driver == "gelsy" and cond is not None:
        raise unsupported(linalg.lstsq, "cond with lapack_driver='gelsy'")
    x, squares, rank, s = np.linalg.lstsq(a, b, np.finfo(a.dtype).eps if cond is None else cond)
    if lapack_driver == "gelsy":
        return x, np.empty(0, x.dtype), rank, None
    return x, squares[0] if b.ndim == 1 and squares.size else squares, rank, s
