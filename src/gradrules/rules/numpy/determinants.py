"""Determinants. The derivatives of `det` are polynomials, so none of them needs an inverse."""

import contextlib
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.rules.numpy.cumulative import products_of_others
from gradrules.rules.numpy.matrices import identity, live_matrices, nan_if_singular, per_matrix
from gradrules.rules.numpy.products import adjoint


@builtin.grad(np.linalg.slogdet, pull_mask=live_matrices)
def _slogdet(a: Any) -> Any:
    result = np.linalg.slogdet(a)

    def pullback(g: Any) -> Any:
        in_sign, weight = g
        if in_sign is not None and a.dtype.kind == "c":
            turn = 1j * np.imag(np.conjugate(result.sign) * in_sign)
            weight = turn if weight is None else weight + turn
        elif weight is None:
            return (None,)
        regular = nan_if_singular(a, result.sign)
        if type(regular) is np.ndarray:  # in C's order, as the arrays that it will meet
            return (per_matrix(weight) * np.linalg.inv(adjoint(regular)),)
        return (per_matrix(weight) * adjoint(np.linalg.inv(regular)),)

    return result, pullback


def _diagonalised(a: Any) -> Any:
    """The SVD, after det(u vh), which is NaN for a matrix that is not finite."""
    finite = per_matrix(np.isfinite(a).all((-2, -1)))
    u, s, vh = np.linalg.svd(np.where(finite, a, 0))
    return np.where(finite, per_matrix(np.linalg.det(u @ vh)), np.nan), u, s, vh


def cofactors(a: Any) -> Any:
    """The matrix of the partials of `det`."""
    with np.errstate(all="ignore"):
        # Rounding errors cancel in this product, so it fails only at the ends of the range.
        with contextlib.suppress(np.linalg.LinAlgError):
            det = np.linalg.det(a)
            found = per_matrix(det) * np.linalg.inv(a).mT
            if np.isfinite(found).all() and (abs(det) >= np.finfo(a.dtype).tiny).all():
                return found
        if a.ndim > 2:
            return np.stack([cofactors(each) for each in a])
        phase, u, s, vh = _diagonalised(a)
        return phase * conjugate((u * products_of_others(s)) @ vh)


def cofactors_along(a: Any, e: Any) -> Any:
    """The derivative of the cofactors in the direction `e`."""
    phase, u, s, vh = _diagonalised(a)
    e, eye = adjoint(u) @ e @ adjoint(vh), identity(a)
    pairs = np.where(eye, 0, products_of_others(np.where(eye, 1, s[..., None, :])))
    inner = np.where(eye, pairs @ np.linalg.diagonal(e)[..., None], -pairs * e.mT)
    return phase * (conjugate(u) @ inner @ conjugate(vh))


COFACTORS, COFACTORS_ALONG = operation(cofactors), operation(cofactors_along)


@builtin.grad(np.linalg.det, pull_mask=live_matrices)
def _det(a: Any) -> Any:
    return np.linalg.det(a), lambda g: (per_matrix(g) * conjugate(COFACTORS.bind(a)),)


@builtin.grad(COFACTORS, pull_mask=live_matrices)
def _cofactors(a: Any) -> Any:
    return COFACTORS.bind(a), lambda g: (COFACTORS_ALONG.bind(conjugate(a), g),)


@builtin.grad(
    COFACTORS_ALONG, linear_in=(1,), pull_mask=lambda live, a, e: live_matrices(live, a) * 2
)
def _cofactors_along(a: Any, e: Any) -> Any:
    def in_a(g: Any) -> Any:
        """A cofactor is the determinant of a minor, so this is a second derivative of each."""
        n = a.shape[-1]
        if n < 3:
            return None
        others = np.nonzero(~identity(a))[1].reshape(n, n - 1)
        minors = (..., others[:, None, :, None], others[None, :, None, :])
        change = conjugate(COFACTORS_ALONG.bind(a[minors], e[minors]))
        signs = 1 - 2 * (np.add.outer(range(n), range(n)) % 2)
        return signs * np.sum(change * g[minors], axis=(-2, -1))

    def pullback(g: Any) -> Any:
        return Thunk(lambda: in_a(g)), Thunk(lambda: COFACTORS_ALONG.bind(conjugate(a), g))

    return COFACTORS_ALONG.bind(a, e), pullback
