"""Eigenvalues and singular values, with their vectors.

Each composite marks the vectors that have no derivative, so a pullback may take their cotangents
to be zero.
"""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import conjugate
from gradrules.core.telling import for_check
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.matrices import (
    UNDEFINED_AT,
    identity,
    live_matrices,
    live_triangles,
    nan_if_singular,
    onto_triangle,
    resolution,
    with_nans_of,
)
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.numpy.tied_values import (
    eigenvalues_through_ties,
    gaps,
    negligible,
    repeated,
    shared,
    singular_values_through_ties,
)
from gradrules.traces.ties import has_ties

_FIX = (
    " Higher derivatives use all the vectors. For a function of the matrix, call scipy.linalg's "
    "sqrtm, logm, expm, funm, polar or fractional_matrix_power under gr.overdub, which are right "
    "here. Otherwise index out the vectors that you need, or perturb the matrix."
)
_REPEATED = "the eigenvectors of repeated eigenvalues have no derivative." + _FIX
_SINGULAR = (
    "the singular vectors of repeated or zero singular values have no derivative, nor have the "
    "extra ones that full_matrices=False leaves out. For a null space, use the projector "
    "I - pinv(a) @ a, or the last columns of a complete QR of a.T." + _FIX
)
_DEFECTIVE = (
    "a repeated eigenvalue that lacks a full set of eigenvectors has no derivative. Use only the "
    "simple eigenvalues, or np.trace and np.linalg.det for their sum and product."
)
_PHASE = (
    "the result depends on the phase of a complex eigenvector or singular vector, which LAPACK "
    "does not choose smoothly at this matrix. Use what the phase cancels from, such as abs(v)**2, "
    "or divide the vector by one of its elements."
)
_live_uplo = live_triangles(lambda UPLO="L": UPLO.upper() == "U")


def _reciprocal(x: Any, floor: Any) -> Any:
    """Zero where `x` is noise, for terms that only undefined vectors would have."""
    small = np.abs(stop_gradient(x)) <= floor
    return np.where(small, 0, 1 / np.where(small, 1, x))


def _plus_diagonal(matrix: Any, diagonal: Any) -> Any:
    diagonal = np.where(identity(diagonal), diagonal[..., None, :], 0)
    return diagonal if matrix is None else matrix + diagonal


def phase_free(g: Any, v: Any, loose: Any) -> Any:
    """A copy of `g`, which must not turn the phases of the `loose` columns of `v`."""
    turn = np.abs(np.sum(np.conjugate(v) * g, axis=-2, keepdims=True).imag)
    noise = np.sqrt(np.finfo(v.dtype).eps) * np.sum(np.abs(g), axis=-2, keepdims=True)
    if np.any(loose & (turn > noise)):
        raise NoRuleError(_PHASE)
    return g.copy()


PHASE_FREE = operation(phase_free)


@builtin.grad(PHASE_FREE, linear_in=(0,), pull_mask=lambda live, g, v, loose: (live, None, None))
def _phase_free(g: Any, v: Any, loose: Any) -> Any:
    return PHASE_FREE.bind(g, v, loose), lambda h: (h, None, None)


def _anchored(g: Any, v: Any, anchors: Any) -> Any:
    """Pull `g` back through the choice of phase that keeps one element of each column real."""
    if v.dtype.kind != "c":
        return g
    anchor = np.sum(np.where(anchors, v, 0), axis=-2, keepdims=True)
    fixed, floor = stop_gradient(anchor), float(np.finfo(v.dtype).eps) ** 0.4
    loose = (np.abs(fixed.real) <= floor) | (np.abs(fixed.imag) > floor**2)
    g = PHASE_FREE.bind(g, stop_gradient(v), loose)
    turn = np.imag(np.sum(np.conjugate(v) * g, axis=-2, keepdims=True))
    return g - np.where(anchors & ~loose, 1j * (turn / np.where(loose, 1, anchor.real)), 0)


def _row(v: Any, index: int) -> Any:
    return (np.arange(v.shape[-2]) == index)[:, None]


def _pull_eigh(w: Any, v: Any, in_w: Any, in_v: Any, upper: bool) -> Any:
    if in_v is None:
        return onto_triangle((v * shared(in_w, w)[..., None, :]) @ adjoint(v), upper)
    # The reduction to a real tridiagonal matrix leaves the row that it starts from real.
    in_v = _anchored(in_v, v, _row(v, w.shape[-1] - 1 if upper else 0))
    inner = (adjoint(v) @ in_v) * _reciprocal(gaps(w), negligible(w)[..., None])
    if in_w is not None:
        inner = _plus_diagonal(inner, shared(in_w, w))
    return onto_triangle(v @ inner @ adjoint(v), upper)


@builtin.grad(np.linalg.eigh, pull_mask=_live_uplo)
def _eigh(a: Any, *, UPLO: Any) -> Any:
    w, v = result = np.linalg.eigh(a, UPLO)
    return result, lambda g: (_pull_eigh(w, v, g[0], g[1], UPLO.upper() == "U"),)


@builtin.composite(np.linalg.eigh)
def _eigh_form(a: Any, UPLO: str = "L") -> Any:
    w, v = result = operation(np.linalg.eigh).bind(a := as_array(a), UPLO=UPLO)
    v = UNDEFINED_AT.bind(v, repeated(w)[..., None, :], why=_REPEATED)
    return type(result)(eigenvalues_through_ties(w, a, UPLO), v)


@builtin.grad(np.linalg.eigvalsh, pull_mask=_live_uplo)
def _eigvalsh(a: Any, *, UPLO: Any = "L") -> Any:
    def pullback(g: Any) -> Any:
        w, v = np.linalg.eigh(a, UPLO)
        return (_pull_eigh(w, v, g, None, UPLO.upper() == "U"),)

    return np.linalg.eigvalsh(a, UPLO), pullback


@builtin.composite(np.linalg.eigvalsh)
def _eigvalsh_form(a: Any, UPLO: str = "L") -> Any:
    w = operation(np.linalg.eigvalsh).bind(a := as_array(a), UPLO=UPLO)
    return eigenvalues_through_ties(w, a, UPLO)


@builtin.grad(np.linalg.eig, varies=True, pull_mask=live_matrices)
def _eig(a: Any) -> Any:
    w, v = result = np.linalg.eig(a)

    def pullback(g: Any) -> Any:
        in_w, in_v = g
        inner = None
        if in_v is not None:
            if v.dtype.kind == "c":
                if a.dtype.kind != "c":  # a real eigenvalue keeps a real eigenvector
                    in_v = np.where((w.imag == 0)[..., None, :], in_v.real, in_v)
                in_v = _anchored(in_v, v, _sole_largest(stop_gradient(v)))
            in_v = in_v - v * np.real(np.sum(conjugate(v) * in_v, axis=-2, keepdims=True))
            inner = (adjoint(v) @ in_v) * _reciprocal(conjugate(gaps(w)), negligible(w)[..., None])
        if in_w is not None:
            inner = _plus_diagonal(inner, shared(in_w, w))
        basis = adjoint(v)
        sign = np.linalg.slogdet(stop_gradient(basis)).sign
        return (np.linalg.solve(nan_if_singular(basis, sign), inner @ basis),)

    return result, pullback


def _sole_largest(v: Any) -> Any:
    """The element of each column that LAPACK makes real, unless rounding makes the choice."""
    size = np.abs(v)
    largest = size >= (1 - resolution(v)) * np.max(size, axis=-2, keepdims=True)
    return largest & (np.sum(largest, axis=-2, keepdims=True) == 1)


def coalescing(w: Any, v: Any) -> Any:
    """Which eigenvalues are repeated, and which of those are defective.

    Rounding splits a defective eigenvalue widely, so gaps are measured against conditioning.
    """
    _, s, vh = np.linalg.svd(v)
    eps = np.finfo(v.dtype).eps
    condition = np.linalg.norm(vh / np.maximum(s, eps)[..., None], axis=-2)
    both = np.minimum(condition[..., None], condition[..., None, :])
    close = (np.abs(gaps(w)) <= negligible(w)[..., None] * both) & ~identity(w)
    return close.any(-1), (close & (both > eps**-0.25)).any(-1)


COALESCING = operation(coalescing)
builtin.constant(COALESCING)


@builtin.composite(np.linalg.eig)
def _eig_form(a: Any) -> Any:
    w, v = result = operation(np.linalg.eig).bind(as_array(a))
    tied, defective = COALESCING.bind(w, v)
    return type(result)(
        UNDEFINED_AT.bind(w, defective, why=_DEFECTIVE),
        UNDEFINED_AT.bind(v, tied[..., None, :], why=_REPEATED),
    )


@builtin.composite(np.linalg.eigvals)
def _eigvals(a: Any) -> Any:
    return np.linalg.eig(a).eigenvalues


def pull_singular_values(a: Any, g: Any) -> Any:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return (u * np.where(s == 0, 0, shared(g, s))[..., None, :]) @ vh


@builtin.grad(np.linalg.svdvals, pull_mask=live_matrices)
def _svdvals(x: Any) -> Any:
    return np.linalg.svdvals(x), lambda g: (pull_singular_values(x, g),)


@builtin.composite(np.linalg.svdvals)
def _svdvals_form(x: Any, /) -> Any:
    return singular_values_through_ties(operation(np.linalg.svdvals).bind(x := as_array(x)), x)


def _pull_tall_svd(u: Any, s: Any, v: Any, in_u: Any, in_s: Any, in_v: Any) -> Any:
    m, k = u.shape[-2], s.shape[-1]
    u, extra, floor = u[..., :k], u[..., k:], negligible(s)[..., None]
    inner: Any = None
    if in_u is not None or in_v is not None:
        # One phase turns both vectors of a pair, and LAPACK keeps the first row of v real.
        pairs = np.concatenate([v, u], axis=-2)
        first = np.zeros(v.shape, v.dtype) if in_v is None else in_v
        second = np.zeros(u.shape, u.dtype) if in_u is None else in_u[..., :k]
        both = _anchored(np.concatenate([first, second], axis=-2), pairs, _row(pairs, 0))
        along = adjoint(u) @ both[..., k:, :]
        left, right = (x - adjoint(x) for x in (along, adjoint(v) @ both[..., :k, :]))
        sums = s[..., None, :] + s[..., None]
        inner = (left + right) * _reciprocal(gaps(s), floor) / 2
        inner = inner + (left - right) * _reciprocal(sums, floor) / 2
    if in_s is not None:
        inner = _plus_diagonal(inner, np.where(s == 0, 0, shared(in_s, s)))
    tangent = u @ inner
    if m > k and in_u is not None:
        outside = in_u[..., :k] - u @ along
        if extra.shape[-1] == 1:
            outside = outside - extra @ (adjoint(in_u[..., k:]) @ u)
        elif extra.shape[-1]:
            outside = with_nans_of(outside, in_u[..., k:])
        tangent = tangent + outside * _reciprocal(s[..., None, :], floor)
    return tangent @ adjoint(v)


@builtin.grad(np.linalg.svd, pull_mask=live_matrices)
def _svd(a: Any, *, full_matrices: bool) -> Any:
    u, s, vh = result = np.linalg.svd(a, full_matrices)

    def pullback(g: Any) -> Any:
        if not a.size:
            return (None,)
        in_u, in_s, in_v = g[0], g[1], None if g[2] is None else adjoint(g[2])
        if a.shape[-2] >= a.shape[-1]:
            return (_pull_tall_svd(u, s, adjoint(vh), in_u, in_s, in_v),)
        return (adjoint(_pull_tall_svd(adjoint(vh), s, u, in_v, in_s, in_u)),)

    return result, pullback


_SVDResult = type(np.linalg.svd(np.empty((0, 0))))


@builtin.composite(np.linalg.svd)
def _svd_form(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a = as_array(a)
    if hermitian:
        return _hermitian_svd(a) if compute_uv else np.sort(abs(np.linalg.eigvalsh(a)))[..., ::-1]
    if not compute_uv:
        return np.linalg.svdvals(a)
    u, s, vh = operation(np.linalg.svd).bind(a, full_matrices=bool(full_matrices))
    if is_tracked(getattr(s, "_value", None)) and has_ties(for_check(s) == 0):
        s = np.where(s == 0, np.linalg.svdvals(a), s)  # which tells of its kink
    # A zero singular value leaves its shorter vector defined, as a null vector.
    short, zero = repeated(s), s <= negligible(s)
    long = short | zero
    if extras := max(u.shape[-1], vh.shape[-2]) - s.shape[-1]:
        # So is a single real vector that completes the basis.
        free = np.any(zero, axis=-1, keepdims=True) | (extras > 1 or a.dtype.kind == "c")
        long = np.concatenate([long, np.broadcast_to(free, (*s.shape[:-1], extras))], axis=-1)
    left, right = (long, short) if a.shape[-2] >= a.shape[-1] else (short, long)
    u = UNDEFINED_AT.bind(u, left[..., None, :], why=_SINGULAR)
    vh = UNDEFINED_AT.bind(vh, right[..., None], why=_SINGULAR)
    return _SVDResult(u, singular_values_through_ties(s, a), vh)


def _hermitian_svd(a: Any) -> Any:
    w, u = np.linalg.eigh(a)
    order = np.argsort(np.abs(w))[..., ::-1]
    w, u = np.take_along_axis(w, order, -1), np.take_along_axis(u, order[..., None, :], -1)
    vh = adjoint(np.where(np.signbit(w)[..., None, :], -u, u))
    zero = np.abs(w) <= negligible(w)
    return _SVDResult(u, np.abs(w), UNDEFINED_AT.bind(vh, zero[..., None], why=_SINGULAR))
