"""Similarity transforms: balancing, and the forms of Hessenberg and Schur."""

import functools
from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core.builtin import unsupported
from gradrules.core.levels import decide
from gradrules.core.stopping import stop_gradient
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.common import on_values
from gradrules.rules.numpy.matrices import resolution
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.numpy.spectra import COALESCING
from gradrules.rules.scipy._known import with_pullback
from gradrules.rules.scipy.linalg.common import matrix, take_rows
from gradrules.rules.scipy.linalg.equations import SYLVESTER
from gradrules.rules.scipy.linalg.original import derivative_of


@derivative_of(linalg.matrix_balance)
def _matrix_balance(found: Any, A: Any, separate: bool = False, **options: Any) -> Any:
    """The scales are powers of 2, and so are constant almost everywhere."""
    a = matrix(A, check_finite=False)
    if a.ndim > 2:
        raise unsupported(linalg.matrix_balance, "stacks of matrices")
    scales, order = on_values(linalg.matrix_balance, a, separate=True, **options)[1]
    return take_rows(take_rows(a, order).T, order).T * scales / scales[:, None], None


def _is_noise(x: Any, a: Any) -> Any:
    """Which elements of `x`, a vector for each matrix of `a`, are only rounding errors."""
    size = np.max(np.abs(stop_gradient(a)), axis=(-2, -1))
    return np.abs(x) <= resolution(a) * np.expand_dims(size, -1)


@derivative_of(linalg.hessenberg)
def _hessenberg(found: Any, a: Any, calc_q: bool = False) -> Any:
    """Arnoldi's process, in SciPy's own basis, where it meets no rounding errors."""
    a = matrix(a, check_finite=False)
    if (n := a.shape[-1]) <= 2:
        return (a, None) if calc_q else a
    h, q = found if calc_q else on_values(linalg.hessenberg, a, calc_q=True)
    below = np.real(np.linalg.diagonal(h, offset=-1))
    if np.any(_is_noise(below, a)):
        raise NoRuleError(
            "scipy.linalg.hessenberg has no derivative where its result has a zero just below the "
            "diagonal, since the basis is not unique there. Perturb the matrix."
        )
    m = h + adjoint(q) @ (a - stop_gradient(a)) @ q
    basis = np.broadcast_to(np.eye(n, 1, dtype=a.dtype), (*a.shape[:-1], 1))
    for j in range(n - 1):
        new = m @ basis[..., -1:]
        new = new - basis @ (adjoint(basis) @ new)
        length = np.linalg.norm(new, axis=-2, keepdims=True) * np.sign(below[..., j, None, None])
        basis = np.concatenate([basis, new / length], axis=-1)
    h = np.triu(adjoint(basis) @ m @ basis, -1)
    return (h, q @ basis) if calc_q else h


def _multipliers(t: Any, turn: Any, pairs: tuple[bool, ...]) -> Any:
    """Those of the conditions on T: zeros below its blocks, and equal diagonals within them.

    They are the block lower triangular L for which T'L - L T' has the skew part `turn`.
    """
    if not pairs:
        return np.zeros((1, 1), t.dtype)
    if pairs == (True,):
        return turn[1, 0] / (2 * (t[0, 1] + t[1, 0])) * np.diag([1, -1]).astype(t.dtype)
    k = (len(pairs) + 1) // 2
    k += pairs[k - 1]
    first = _multipliers(t[:k, :k], turn[:k, :k], pairs[: k - 1])
    last = _multipliers(t[k:, k:], turn[k:, k:], pairs[k:])
    rest = turn[k:, :k] - t[:k, k:].T @ first + last @ t[:k, k:].T
    below = SYLVESTER.bind(t[k:, k:].T, -t[:k, :k].T, rest)
    return np.block([[first, np.zeros(below.shape[::-1], t.dtype)], [below, last]])


def _pull_schur(g: Any, z: Any, a: Any, *, pairs: tuple[bool, ...]) -> Any:
    along = z.T @ g
    return (-z @ _multipliers(z.T @ a @ z, along - along.T, pairs) @ z.T,)


def has_repeated_eigenvalues(a: Any) -> Any:
    return np.any(COALESCING.function(*np.linalg.eig(a))[0])


@derivative_of(linalg.schur)
def _schur(found: Any, a: Any, output: str = "real", sort: Any = None) -> Any:
    t, z, *count = found
    if t.dtype.kind == "c":
        raise NoRuleError(
            "the complex Schur form has no derivative, since LAPACK does not choose its phases "
            "smoothly. Use eigvals for its diagonal, or the real form of a real matrix."
        )
    if t.ndim > 2:
        raise unsupported(linalg.schur, "stacks of matrices")
    a, is_pair = matrix(a, check_finite=False), np.diagonal(t, -1) != 0
    is_normal = is_pair & _is_noise(np.diagonal(t + t.T, -1), a)
    if np.any(is_normal) or on_values(has_repeated_eigenvalues, t):
        raise NoRuleError(
            "scipy.linalg.schur has no derivative at repeated eigenvalues, or at a block that is "
            "a multiple of a rotation, since its basis is not unique there. Use eigvals, or a "
            "matrix function such as sqrtm, logm, expm or signm."
        )
    z = with_pullback(z, functools.partial(_pull_schur, pairs=tuple(decide(is_pair).tolist())), a)
    is_stored = ~np.tri(len(t), k=-1, dtype=bool) | (t != 0)
    return np.where(is_stored, z.T @ a @ z, 0), z, *count
