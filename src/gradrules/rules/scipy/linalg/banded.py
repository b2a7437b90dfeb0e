"""Matrices in band storage, where element (i, j) is at [upper + i - j, j]."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy.linalg.common import by_columns, floats


def _rows(ab: Any, upper: int) -> tuple[Any, Any]:
    """The row of each stored element, and the mask of those that are inside the matrix."""
    count, n = ab.shape[-2:]
    rows = np.arange(count)[:, None] - upper + np.arange(n)
    return np.clip(rows, 0, n - 1), (rows >= 0) & (rows < n)


def _adjoint_band(ab: Any, upper: int) -> Any:
    count = ab.shape[-2]
    rows, inside = _rows(ab, count - 1 - upper)
    return np.where(inside, conjugate(ab[..., np.arange(count)[::-1, None], rows]), 0)


def banded(ab: Any, b: Any, *, upper: int, definite: bool = False) -> Any:
    if definite:
        return linalg.solveh_banded(ab[..., : upper + 1, :], b, check_finite=False)
    return linalg.solve_banded((ab.shape[-2] - 1 - upper, upper), ab, b, check_finite=False)


BANDED = operation(banded)


@builtin.grad(BANDED, linear_in=(1,))
def _banded(ab: Any, b: Any, *, upper: int, definite: bool = False) -> Any:
    x = BANDED.bind(ab, b, upper=upper, definite=definite)

    def pullback(g: Any) -> Any:
        in_b = BANDED.bind(_adjoint_band(ab, upper), g, upper=ab.shape[-2] - 1 - upper)

        def in_band() -> Any:
            rows, inside = _rows(ab, upper)
            products = in_b[..., rows, :] * conjugate(x)[..., None, :, :]
            return np.where(inside, -np.sum(products, axis=-1), 0)

        return Thunk(in_band), in_b

    return x, pullback


def _both_halves(ab: Any, lower: bool) -> tuple[Any, Any]:
    """The lower and the upper band, given one that is the adjoint of the other."""
    return (ab, _adjoint_band(ab, 0)) if lower else (_adjoint_band(ab, ab.shape[-2] - 1), ab)


@builtin.composite(linalg.solve_banded)
def _solve_banded(
    l_and_u: Any,
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    ab, b = floats(ab, b, check_finite=check_finite)
    lower, upper = map(int, l_and_u)
    if lower + upper + 1 != ab.shape[-2]:
        raise ValueError(f"l+u+1 ({lower + upper + 1}) does not equal ab.shape[0] ({ab.shape[-2]})")
    return by_columns(lambda b: BANDED.bind(ab, b, upper=upper), b)


@builtin.composite(linalg.solveh_banded)
def _solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Any:
    ab, b = floats(ab, b, check_finite=check_finite)
    below, above = _both_halves(ab, lower)
    whole = np.concatenate([above[..., :-1, :], np.real(below[..., :1, :]), below[..., 1:, :]], -2)
    return by_columns(lambda b: BANDED.bind(whole, b, upper=ab.shape[-2] - 1, definite=True), b)


@builtin.composite(linalg.cho_solve_banded)
def _cho_solve_banded(
    cb_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    cb, b = floats(cb_and_lower[0], b, check_finite=check_finite)
    below, above = _both_halves(cb, cb_and_lower[1])
    upper = cb.shape[-2] - 1
    return by_columns(lambda b: BANDED.bind(above, BANDED.bind(below, b, upper=0), upper=upper), b)


def dense_triangle(ab: Any, lower: bool) -> Any:
    """The triangular matrix whose band is `ab`."""
    count, n = ab.shape[-2:]
    upper, columns = 0 if lower else count - 1, np.arange(n)
    stored = upper + columns[:, None] - columns
    in_band = (stored >= 0) & (stored < count)
    return np.where(in_band, ab[..., np.clip(stored, 0, count - 1), columns], 0)


@builtin.composite(linalg.cholesky_banded)
def _cholesky_banded(
    ab: Any, overwrite_ab: bool = False, lower: bool = False, check_finite: bool = True
) -> Any:
    """By way of the dense matrix."""
    (ab,) = floats(ab, check_finite=check_finite)
    dense = dense_triangle(ab, lower)
    factor = np.linalg.cholesky(dense) if lower else adjoint(np.linalg.cholesky(adjoint(dense)))
    rows, inside = _rows(ab, 0 if lower else ab.shape[-2] - 1)
    return np.where(inside, factor[..., rows, np.arange(ab.shape[-1])], ab)
