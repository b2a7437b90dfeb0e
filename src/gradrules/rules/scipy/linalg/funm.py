"""`funm`, by divided differences of the user's function (Daleckii and Krein, 1965)."""

import functools
from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.operators.products import push
from gradrules.overdubbing.compiled import tied
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.rules.numpy.common import on_values
from gradrules.rules.numpy.matrices import resolution
from gradrules.rules.numpy.tied_values import depth, gaps, negligible, repeated
from gradrules.rules.scipy.linalg.common import floats
from gradrules.rules.scipy.linalg.original import with_value
from gradrules.traces.kinks import irregular

_DEFECTIVE = (
    "scipy.linalg.funm has no derivative rule at a matrix that nearly lacks a full set of "
    "eigenvectors, or where its own value is inaccurate. Use expm, logm, sqrtm, sinm, cosm or "
    "fractional_matrix_power, which are right there."
)
_NOT_ANALYTIC = (
    "scipy.linalg.funm has no derivative rule at complex or repeated eigenvalues unless func is "
    "analytic and acts on each element alone. Write func without abs, real or conj."
)


def schur_diagonal(a: Any) -> Any:
    """The eigenvalues as `funm` gives them to its function."""
    return np.diag(linalg.rsf2csf(*linalg.schur(a))[0]).copy()


def funm_with(a: Any, values: Any, *, disp: bool) -> Any:
    return linalg.funm(a, lambda _: values, disp)


def diagonalised(a: Any) -> Any:
    """Complex eigenvalues and eigenvectors, with the inverse of those if it is accurate."""
    is_hermitian = np.abs(a - a.conj().T).max() <= resolution(a) * np.abs(a).max()
    dtype = np.result_type(a, np.complex64)
    w, v = (x.astype(dtype) for x in (np.linalg.eigh if is_hermitian else np.linalg.eig)(a))
    is_accurate = np.linalg.cond(v) < np.finfo(dtype).eps ** (-1 / 3)
    return w, v, np.linalg.inv(v) if is_accurate else np.full_like(v, np.nan)


@builtin.composite(linalg.funm, hides_boxes=True)
def _funm(A: Any, func: Function, disp: bool = True) -> Any:
    if np.ndim(A) > 2 or not np.size(A):
        return _each(A, func, disp)

    def f(z: Any) -> Any:
        return as_array(Overdubbed(func)(np.copy(z)))

    values = f(on_values(schur_diagonal, a := as_array(A)))
    found = on_values(funm_with, a, values, disp=disp)
    if not (is_tracked(a) or is_tracked(values)):
        return found
    if depth(a) > 2:
        raise unsupported(linalg.funm, "a third or higher derivative")
    value = _differentiable(found if disp else found[0], floats(a)[0], f, [a, values])
    return value if disp else (value, found[1])


def _each(stack: Any, func: Function, disp: bool) -> Any:
    if not np.size(stack):
        return on_values(linalg.funm, stack, func, disp)
    linalg.funm(np.ones((1, 1, 1)), np.exp, disp=False)  # raises in a version that takes no stacks
    found = [_funm(a, func, disp) for a in as_array(stack)]
    return np.stack(found) if disp else tuple(map(np.stack, zip(*found, strict=True)))


def _differentiable(found: Any, a: Any, f: Function, inputs: list[Any]) -> Any:
    """Taylor's polynomial in the tracked zero `a - stop_gradient(a)`, to the order needed."""
    w, v, inverse = on_values(diagonalised, a)
    values = f(w).astype(w.dtype)
    inner = np.diag(values)
    if not _agree(stop_gradient(v @ inner @ inverse), found):
        return tied(found, inputs, _DEFECTIVE)
    if is_tracked(a):
        slope = functools.partial(_slope, f)
        slopes = slope(w)
        if not _is_differentiable(f, w, stop_gradient(slopes)):
            return tied(found, inputs, _NOT_ANALYTIC)
        change = inverse @ (a - stop_gradient(a)) @ v
        first = _first_differences(w, values, slopes)
        inner = inner + first * change
        if depth(a) > 1:
            second = _second_differences(w, first, _slope(slope, w))
            inner = inner + np.sum(second * change[:, :, None] * change, axis=1)
    return with_value(v @ inner @ inverse, found)


def _slope(f: Function, w: Any, direction: Any = 1) -> Any:
    (tangent,) = push(lambda z: f(z).astype(w.dtype), w, [direction * np.ones(w.shape, w.dtype)])[1]
    return np.zeros(w.shape, w.dtype) if tangent is None else tangent


def _agree(a: Any, b: Any) -> bool:
    allowed = np.finfo(a.dtype).eps ** (1 / 3) * np.max(np.abs(a))
    return bool(np.all(np.abs(a - b) <= allowed))


def _is_differentiable(f: Function, w: Any, slopes: Any) -> bool:
    """Along each direction that the eigenvalues can take: simple real ones are taken to stay so."""
    direction = irregular(w.shape, w.dtype)
    if not np.any(repeated(w) | (np.abs(w.imag) > negligible(w))):
        direction = direction.real
    return _agree(slopes * direction, stop_gradient(_slope(f, w, direction)))


def _quotient(rise: Any, gap: Any, limit: Any, noise: Any) -> Any:
    """`rise / gap`, or its `limit` where that explains the rise but for rounding."""
    is_close = (np.abs(stop_gradient(rise - limit * gap)) <= noise) | (gap == 0)
    return np.where(is_close, limit, rise / np.where(is_close, 1, gap))


def _size(w: Any, values: Any, slopes: Any) -> Any:
    """What rounding errors in the values are relative to."""
    return np.abs(stop_gradient(values)) + np.abs(stop_gradient(slopes)) * np.max(np.abs(w))


def _first_differences(w: Any, values: Any, slopes: Any) -> Any:
    noise = 4 * np.finfo(w.dtype).eps * _size(w, values, slopes)
    return _quotient(gaps(values), gaps(w), (slopes + slopes[:, None]) / 2, noise + noise[:, None])


def _second_differences(w: Any, first: Any, curvatures: Any) -> Any:
    """f[w_i, w_k, w_j], from the two of the three that are farthest apart."""
    rises = first[:, :, None] - first
    widths = np.broadcast_to(w[:, None, None] - w, rises.shape)
    rise, gap = rises, widths
    for axes in ((1, 0, 2), (0, 2, 1)):
        is_wider = np.abs(np.transpose(widths, axes)) > np.abs(gap)
        rise = np.where(is_wider, np.transpose(rises, axes), rise)
        gap = np.where(is_wider, np.transpose(widths, axes), gap)
    noise = np.finfo(w.dtype).eps ** (2 / 3) * _size(w, np.diagonal(first), curvatures)
    limit, noise = (x[:, None, None] + x[:, None] + x for x in (curvatures / 6, noise))
    return _quotient(rise, gap, limit, noise)
