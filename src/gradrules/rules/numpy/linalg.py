"""Linear systems, inverses and least squares."""

import math
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operands import as_array, as_operand
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk, conjugate, spread
from gradrules.program.engines.native import linear_algebra as native
from gradrules.program.engines.native.lower import Lowering
from gradrules.rules.numpy import determinants, matrices
from gradrules.rules.numpy.common import UNSET, inexact
from gradrules.rules.numpy.matrices import live_matrices, resolution
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.numpy.spectra import pull_singular_values
from gradrules.traces.batch import Batch

builtin.constant(np.linalg.matrix_rank)

builtin.describe(np.linalg.solve, lower=native.lower_solve)
builtin.describe(np.linalg.inv, lower=native.lower_inv)
builtin.describe(np.linalg.det, np.linalg.slogdet, lower=native.lower_determinant)
builtin.describe(determinants.COFACTORS, lower=native.lower_cofactors)
builtin.describe(np.linalg.cholesky, lower=native.lower_cholesky)
builtin.describe(np.linalg.eigh, np.linalg.eigvalsh, lower=native.lower_hermitian)
builtin.describe(np.linalg.svd, np.linalg.svdvals, lower=native.lower_svd)
builtin.describe(matrices.UNDEFINED_AT, lower=Lowering.convert)


def _live_systems(live: Any, a: Any, b: Any) -> tuple[Any, ...]:
    columns = np.any(live, axis=-2 if b.ndim > 1 else -1, keepdims=True)
    systems = np.any(columns, axis=-1, keepdims=True) if b.ndim > 1 else columns[..., None]
    return spread(systems, systems.shape[:-2] + a.shape[-2:]), spread(columns, live.shape)


def _batch_solve(batch: Batch, a: Any, b: Any) -> Any:
    """With one matrix for all members, they become more columns and share its factorisation."""
    if batch.owns(a):
        if len(a.shape) < 2 or not b.ndim:
            return None
        right = b[:, None] if b.ndim == 1 else b
        ndim = max(len(a.shape), right.ndim)
        right = right if batch.owns(right) else batch.member(batch.stack(right))
        solved = np.linalg.solve(batch.aligned(a, ndim), batch.aligned(right, ndim))
        return solved[..., 0] if b.ndim == 1 else solved
    columns = np.moveaxis(b._node, 0, -1)
    if b.ndim == 1:
        return np.moveaxis(np.linalg.solve(a, columns), -1, 0)
    solved = np.linalg.solve(a, np.reshape(columns, (*b.shape[:-1], b.shape[-1] * batch.size)))
    return np.moveaxis(np.reshape(solved, (*solved.shape[:-1], b.shape[-1], batch.size)), -1, 0)


@builtin.grad(np.linalg.solve, linear_in=(1,), pull_mask=_live_systems, batch=_batch_solve)
def _solve(a: Any, b: Any) -> Any:
    x = np.linalg.solve(a, b)

    def pullback(g: Any) -> Any:
        if b.ndim > 1:
            in_b = np.linalg.solve(adjoint(a), g)
            return Thunk(lambda: -in_b @ adjoint(x)), in_b
        in_b = np.linalg.solve(adjoint(a), g[..., None])
        return Thunk(lambda: -in_b * conjugate(x)[..., None, :]), in_b[..., 0]

    return x, pullback


@builtin.grad(np.linalg.inv, pull_mask=live_matrices)
def _inv(a: Any) -> Any:
    y = np.linalg.inv(a)
    return y, lambda g: (-adjoint(y) @ g @ adjoint(y),)


@builtin.composite(np.linalg.tensorinv)
def _tensorinv(a: Any, ind: int = 2) -> Any:
    a = as_array(a)
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    inverse = np.linalg.inv(np.reshape(a, (math.prod(a.shape[ind:]), -1)))
    return np.reshape(inverse, a.shape[ind:] + a.shape[:ind])


@builtin.composite(np.linalg.tensorsolve)
def _tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if axes is not None:
        order = list(range(a.ndim))
        for axis in axes:
            order.append(order.pop(order.index(axis)))
        a = np.transpose(a, order)
    shape = a.shape[b.ndim - a.ndim :]
    if a.size != (n := math.prod(shape)) ** 2:
        raise np.linalg.LinAlgError("prod(a.shape[b.ndim:]) must equal prod(a.shape[:b.ndim])")
    return np.reshape(np.linalg.solve(np.reshape(a, (n, n)), np.ravel(b)), shape)


@builtin.grad(np.linalg.pinv, pull_mask=live_matrices)
def _pinv(a: Any, *, rcond: Any) -> Any:
    """At constant rank (Golub and Pereyra, 1973), where what is cut off is only rounding."""
    y = operation(np.linalg.pinv).bind(a, rcond=rcond)

    def pullback(g: Any) -> Any:
        yh, gh = adjoint(y), adjoint(g)
        if a.shape[-2] >= a.shape[-1]:  # grouped so that every square product is the small one
            left, right = gh @ (y @ yh), yh @ (y @ gh)
            return (left - a @ (y @ left) + right - right @ (y @ a) - yh @ (g @ yh),)
        left, right = (gh @ y) @ yh, (yh @ y) @ gh
        return (left - (a @ y) @ left + right - (right @ y) @ a - (yh @ g) @ yh,)

    return y, pullback


def _noise(a: Any, s: Any) -> float:
    """The relative size of singular values that rounding alone explains."""
    return max(resolution(s), max(a.shape[-2:]) * float(np.finfo(s.dtype).eps))


def _truncated_inverse(a: Any, kept: Any) -> Any:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    scaled = np.where(kept[..., None, :], adjoint(vh) / np.where(kept, s, 1)[..., None, :], 0)
    return scaled @ np.where(kept[..., None], adjoint(u), 0)


@builtin.composite(np.linalg.pinv)
def _pinv_form(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = UNSET) -> Any:
    a = inexact(a)
    if rcond is not None and rtol is not UNSET:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    if rcond is None:
        rcond = 1e-15 if rtol is UNSET else rtol
    if rcond is None:
        rcond = max(a.shape[-2:]) * np.finfo(a.dtype).eps
    rcond = stop_gradient(as_array(rcond))  # the result is a step function of it
    if hermitian:
        a = matrices.hermitian(a, lower=True)
    # The two cases need different formulas, so `prepare` has to guard on which one holds.
    if a.size and np.any(rcond > _noise(a, a)):
        s = np.linalg.svdvals(stop_gradient(a))
        kept = s > np.expand_dims(rcond, -1) * s[..., :1]
        if np.any(~kept & (s > _noise(a, s) * s[..., :1])):
            return _truncated_inverse(a, kept)
    return operation(np.linalg.pinv).bind(a, rcond=rcond)


@builtin.grad(np.linalg.lstsq, varies=True)
def _lstsq(a: Any, b: Any, *, rcond: Any) -> Any:
    x, _, rank, s = result = np.linalg.lstsq(a, b, rcond)

    def pullback(g: Any) -> Any:
        in_x, in_squares, _, in_s = g
        if not a.size and in_squares is None:
            return None, None
        columns: Any = (lambda v: v[:, None]) if b.ndim == 1 else (lambda v: v)
        solution, residual = columns(x), columns(b - a @ x)
        in_a: list[Any] = []  # terms, computed only if `a` is tracked
        in_b = []
        if in_x is not None and a.size:
            cutoff = _rcond_for_rank(stop_gradient(s), rank)
            inverse = operation(np.linalg.pinv).bind(a, rcond=cutoff)
            in_x = columns(in_x)
            in_b.append(through := adjoint(inverse) @ in_x)
            unseen = in_x - inverse @ (a @ in_x)
            in_a.append(lambda: residual @ adjoint(inverse @ through))
            in_a.append(lambda: adjoint(inverse) @ solution @ adjoint(unseen))
        if in_squares is not None and in_squares.size:
            in_b.append(2 * residual * in_squares)
        if in_b:
            total = sum(in_b[1:], in_b[0])
            in_a.append(lambda: -total @ adjoint(solution))
        if in_s is not None:
            in_a.append(lambda: pull_singular_values(a, in_s))
        return (
            Thunk(lambda: sum((term() for term in in_a[1:]), in_a[0]())) if in_a else None,
            np.reshape(total, b.shape) if in_b else None,
        )

    return result, pullback


def _rcond_for_rank(s: Any, rank: Any) -> Any:
    """An `rcond` in the middle of the gap, so that `pinv` finds the same rank."""
    kept = np.arange(len(s)) < rank
    return (np.min(np.where(kept, s, np.inf)) + np.max(np.where(kept, 0, s))) / (2 * s[0])


@builtin.composite(np.linalg.lstsq)
def _lstsq_form(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    rcond = None if rcond is None else stop_gradient(as_operand(rcond))
    x, squares, rank, s = operation(np.linalg.lstsq).bind(a, b, rcond=rcond)
    if rcond is not None and a.size:
        kept = np.arange(len(s)) < rank
        if np.any(~kept & (s > _noise(a, s) * s[0])):
            x = _truncated_inverse(a, kept) @ b
    return x, squares, rank, s
