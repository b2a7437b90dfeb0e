"""The triangular factorisations: Cholesky and QR."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.rules.numpy.matrices import (
    UNDEFINED_AT,
    halved_triangle,
    identity,
    live_matrices,
    live_triangles,
    onto_triangle,
    per_matrix,
    resolution,
    triangle,
)
from gradrules.rules.numpy.products import adjoint

_DEPENDENT = (
    "np.linalg.qr has no derivative in the columns of Q and rows of R from the first linearly "
    "dependent column on, nor in the extra columns of mode='complete' if a column is triangular "
    "already. Use only the leading ones, with mode='reduced', or remove the dependent columns."
)


@builtin.grad(np.linalg.cholesky, pull_mask=live_triangles(lambda upper=False: upper))
def _cholesky(a: Any, *, upper: bool = False) -> Any:
    factor = np.linalg.cholesky(a, upper=upper)

    def pullback(g: Any) -> Any:
        u, g = (factor, adjoint(g)) if upper else (adjoint(factor), g)
        inner = halved_triangle(u @ np.where(triangle(a), g, 0))
        inverse = np.linalg.inv(u)
        return (onto_triangle(inverse @ inner @ adjoint(inverse), upper),)

    return factor, pullback


def _dependent(r: Any) -> Any:
    """Which pivots are lost in rounding, against the size of their columns."""
    size = np.abs(stop_gradient(r)[..., : min(r.shape[-2:]), : min(r.shape[-2:])])
    pivots = np.sum(np.where(identity(size), size, 0), axis=-2)
    return pivots <= resolution(r) * np.sum(size, axis=-2)


def _skips_a_reflection(q: Any) -> Any:
    """LAPACK does at a column that is triangular already. Else this determinant is at least 1."""
    top = stop_gradient(q)[..., : q.shape[-1], :]
    return np.linalg.slogdet(top - identity(top)).logabsdet < -1


def _pull_extra_columns(g: Any, q: Any) -> Any:
    """From k reflections, Q - I has rank k, so its first k columns `q` determine the others."""
    m, k = q.shape[-2:]
    moved = q - np.eye(m, k, dtype=q.dtype)
    top = np.where(per_matrix(_skips_a_reflection(q)), identity(q), moved[..., :k, :])
    ratio = q[..., k:, :] @ (inverse := np.linalg.inv(top))
    in_bottom = adjoint(g) @ moved @ adjoint(inverse)
    return g @ ratio + np.concatenate([-adjoint(ratio) @ in_bottom, in_bottom], axis=-2)


@builtin.grad(np.linalg.qr, pull_mask=live_matrices)
def _qr(a: Any, *, mode: Any) -> Any:
    result = np.linalg.qr(a, mode)

    def pullback(g: Any) -> Any:
        m, n = a.shape[-2:]
        k = min(m, n)
        q, r = result.Q[..., :k], result.R[..., :k, :]
        tangent: Any = None
        turn: Any = None
        if g[0] is not None:
            in_q = g[0][..., :k]
            if g[0].shape[-1] > k:
                in_q = in_q + _pull_extra_columns(g[0][..., k:], q)
            turn = along = adjoint(q) @ in_q
        if g[1] is not None:
            in_r = np.where(triangle(r, upper=True), g[1][..., :k, :], 0)
            tangent = q @ in_r
            turn = -in_r @ adjoint(r) if turn is None else turn - in_r @ adjoint(r)
        # LAPACK keeps the diagonal of R real, so Q takes up the phases.
        moved = q @ halved_triangle(turn - adjoint(turn))
        if m > k and g[0] is not None:
            moved = moved + (in_q - q @ along)
        square = np.where(identity(q) & _dependent(r)[..., None], 1, r[..., :k])
        moved = adjoint(np.linalg.solve(square, adjoint(moved)))
        if n > k:
            moved = moved @ np.eye(k, n, dtype=moved.dtype)
        return (moved if tangent is None else tangent + moved,)

    return result, pullback


@builtin.composite(np.linalg.qr)
def _qr_form(a: Any, mode: str = "reduced") -> Any:
    if mode in ("raw", "full", "f", "economic", "e"):
        raise unsupported(np.linalg.qr, f"mode={mode!r}, unlike 'reduced', 'complete' and 'r'")
    a = as_array(a)
    result = operation(np.linalg.qr).bind(a, mode="reduced" if mode == "r" else mode)
    q, r = result
    k, index = min(a.shape[-2:]), np.arange(q.shape[-1])
    # The others fix the last column of a real orthogonal matrix, whatever its pivot.
    free = np.arange(k) < a.shape[-2] - (a.dtype.kind != "c")
    lost = np.any((_dependent(r) & free)[..., None, :] & (np.arange(k) <= index[:, None]), axis=-1)
    r = UNDEFINED_AT.bind(r, lost[..., None] & triangle(r, upper=True), why=_DEPENDENT)
    if mode == "r":
        return r
    if q.shape[-1] > k:
        lost = lost | ((index >= k) & np.expand_dims(_skips_a_reflection(q[..., :k]), -1))
    q = UNDEFINED_AT.bind(q, lost[..., None, :], why=_DEPENDENT)
    return type(result)(q, r)
