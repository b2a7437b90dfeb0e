"""Dense linear systems, inverses and least squares."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.arrays.methods import as_python
from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.levels import Box, concrete, decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk, conjugate
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.matrices import hermitian, identity, triangle
from gradrules.rules.numpy.norms import scaled_norm
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy.linalg.common import by_columns, floats, matrix, transposed
from gradrules.rules.scipy.linalg.original import derivative_of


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
    (a,) = floats(a, check_finite=check_finite)
    is_whole = a.size and axis is None and not keepdims and not is_tracked(ord)
    if is_whole and a.ndim == 1 and decide(ord) in (None, 2):
        y = scaled_norm.bind(a)
    else:
        y = np.linalg.norm(a, ord, axis, keepdims)
    # Where SciPy calls BLAS or LAPACK itself, the result is a Python float.
    is_python = is_whole and type(linalg.norm(_like(a), decide(ord))) is float
    return as_python(y) if is_python and isinstance(y, Box) else y


def _like(a: Any) -> Any:
    """A small array with the dtype and the number of axes of `a`, and as contiguous."""
    flags = concrete(a).flags
    step = 1 if flags.forc else 2
    return np.ones([min(n, 2) * step for n in a.shape], a.dtype)[(np.s_[::step],) * a.ndim]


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


@derivative_of(linalg.pinvh)
def _pinvh(
    found: Any, a: Any, lower: bool = True, return_rank: bool = False, **cutoffs: Any
) -> Any:
    inverse = _pinv(hermitian(matrix(a, False), lower), check_finite=False, **cutoffs)
    return (inverse, None) if return_rank else inverse


@derivative_of(linalg.lstsq)
def _lstsq(found: Any, a: Any, b: Any, cond: Any = None, lapack_driver: str | None = None) -> Any:
    a, b = floats(a, b, check_finite=False)
    if a.ndim > 2 or b.ndim > 2:
        raise unsupported(linalg.lstsq, "stacks of matrices")
    if lapack_driver == "gelsy" and cond is not None:
        raise unsupported(linalg.lstsq, "cond with lapack_driver='gelsy'")
    x, squares, rank, s = np.linalg.lstsq(a, b, np.finfo(a.dtype).eps if cond is None else cond)
    if rank != found[2]:
        raise NoRuleError(
            "rounding decides the rank that scipy.linalg.lstsq finds here, so its result has no "
            "derivative. Pass a larger cond, or remove the dependent columns."
        )
    has_squares = squares.size and np.size(found[1])
    return x, squares if has_squares else None, None, None if found[3] is None else s


_COMPILED = builtin.optional("scipy.linalg._solve_toeplitz", "levinson")


def levinson(diagonals: Any, b: Any) -> Any:
    assert _COMPILED is not None
    return _COMPILED(np.array(diagonals), np.array(b))  # it takes only what it could write to


LEVINSON = operation(levinson)


@builtin.grad(LEVINSON)
def _levinson(diagonals: Any, b: Any) -> Any:
    """`solve_toeplitz` for one vector. Element (i, j) is `diagonals[n - 1 + i - j]`."""
    x, reflections = LEVINSON.bind(diagonals, b)

    def pullback(g: Any) -> Any:
        if g[1] is not None:
            raise NoRuleError(
                "the reflection coefficients of Levinson's recursion have no derivative rule. Use "
                "the last element of solve_toeplitz for each order."
            )
        in_b = LEVINSON.bind(conjugate(diagonals[::-1]), g[0])[0]
        return Thunk(lambda: -np.convolve(in_b, conjugate(x[::-1]))), in_b

    return (x, reflections), pullback


builtin.composite(_COMPILED)(lambda a, b: LEVINSON.bind(as_array(a), as_array(b)))
builtin.constant(linalg.bandwidth, linalg.issymmetric, linalg.ishermitian)
