"""Eigenvalues and singular values, by the rules of `numpy.linalg`."""

import functools
from typing import Any, cast

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.levels import decide
from gradrules.core.stopping import stop_gradient
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.common import on_values
from gradrules.rules.numpy.matrices import UNDEFINED_AT, hermitian, resolution
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy._known import with_pullback
from gradrules.rules.scipy.linalg.banded import BANDED, dense_triangle
from gradrules.rules.scipy.linalg.common import floats
from gradrules.rules.scipy.linalg.original import derivative_of, has_parts, with_value
from gradrules.rules.scipy.linalg.solves import TRIANGULAR

_PHASE = (
    "the complex eigenvectors of scipy.linalg.eig(a, b) have no derivative, since LAPACK does not "
    "choose their phases smoothly. Use eig(solve(b, a)), or eigh(a, b) for a Hermitian pair."
)


def _turned(v: Any, chosen: Any) -> Any:
    """Columns with the signs of SciPy's own, which depend on the driver and on the precision."""
    overlap = np.sum(np.conjugate(stop_gradient(v)) * chosen, axis=-2, keepdims=True)
    overlap = np.where(overlap == 0, 1, overlap)
    return v * (overlap / np.abs(overlap))


@builtin.composite(linalg.svd)
def _svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    (a,) = floats(a, check_finite=check_finite)
    if lapack_driver not in ("gesdd", "gesvd"):
        raise ValueError(f"lapack_driver must be 'gesdd' or 'gesvd', not {lapack_driver!r}")
    if not compute_uv:
        return np.linalg.svdvals(a)
    u, s, vh = np.linalg.svd(a, full_matrices)
    if lapack_driver == "gesdd" and np.finfo(a.dtype).bits == 64:  # the same routine as NumPy's
        return u, s, vh
    found = on_values(linalg.svd, a, full_matrices, lapack_driver=lapack_driver)
    v = _turned(adjoint(vh), adjoint(found[2]))
    return with_value((_turned(u, found[0]), s, adjoint(v)), found)


@builtin.composite(linalg.svdvals)
def _svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.svdvals(*floats(a, check_finite=check_finite))


def _standard_form(a: Any, factor: Any, kind: int) -> Any:
    """The Hermitian matrix with the eigenvalues of a generalised problem."""
    if kind != 1:
        return adjoint(factor) @ a @ factor
    return TRIANGULAR.bind(factor, adjoint(TRIANGULAR.bind(factor, a, lower=True)), lower=True)


def first_place(chosen: Any, w: Any) -> Any:
    """Where a run of eigenvalues starts among all of them, for each matrix."""
    runs = np.lib.stride_tricks.sliding_window_view(w, chosen.shape[-1], axis=-1)
    return np.argmin(np.sum(np.abs(runs - chosen[..., None, :]), axis=-1), axis=-1)


def _hermitian_spectrum(
    found: Any, a: Any, lower: bool, first: Any, transform: Any = lambda v: v
) -> Any:
    """What SciPy `found` of a matrix: the values from the `first` on, and perhaps their vectors."""
    has_vectors = has_parts(found)
    chosen, uplo = found[0] if has_vectors else found, cast(Any, "L" if lower else "U")
    w, v = np.linalg.eigh(a, uplo) if has_vectors else (np.linalg.eigvalsh(a, uplo), None)
    if first is None:  # they were chosen by value
        first = on_values(first_place, chosen, w)
    places = np.broadcast_to(np.expand_dims(first, -1) + np.arange(chosen.shape[-1]), chosen.shape)
    w = np.take_along_axis(w, places, -1)
    if v is None:
        return w
    return w, _turned(transform(np.take_along_axis(v, places[..., None, :], -1)), found[1])


@derivative_of(linalg.eigh)
def _eigh(
    found: Any,
    a: Any,
    b: Any = None,
    lower: bool = True,
    eigvals_only: bool = False,
    type: int = 1,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    first = None if subset_by_value is not None else 0
    first = first if subset_by_index is None else int(decide(subset_by_index[0]))
    if b is None:
        return _hermitian_spectrum(found, floats(a, check_finite=False)[0], lower, first)
    a, b = (hermitian(x, lower) for x in floats(a, b, check_finite=False))
    factor = np.linalg.cholesky(b)

    def transform(v: Any) -> Any:
        return factor @ v if type == 3 else TRIANGULAR.bind(adjoint(factor), v, lower=False)

    return _hermitian_spectrum(found, _standard_form(a, factor, type), lower, first, transform)


derivative_of(linalg.eigvalsh)(_eigh)


def _first_selected(select: Any, select_range: Any) -> int | None:
    """SciPy takes "all", "value" and "index" by name, by initial and by number."""
    kind = select[0].lower() if isinstance(select, str) else "avi"[select]
    return 0 if kind == "a" else None if kind == "v" else int(decide(select_range[0]))


@derivative_of(linalg.eig_banded)
@derivative_of(linalg.eigvals_banded)
def _eig_banded(
    found: Any,
    a_band: Any,
    lower: bool = False,
    eigvals_only: bool = False,
    select: Any = "a",
    select_range: Any = None,
    max_ev: int = 0,
) -> Any:
    a = dense_triangle(floats(a_band, check_finite=False)[0], lower)
    # For either half, LAPACK keeps the first element of each vector real.
    a = a if lower else adjoint(a)
    return _hermitian_spectrum(found, a, True, _first_selected(select, select_range))


def are_simple(w: Any, d: Any, e: Any) -> bool:
    """Whether a run of eigenvalues is apart from each other, and from all the rest."""
    noise = resolution(w) * (np.max(np.abs(d)) + 2 * np.max(np.abs(e)))
    near = linalg.eigvalsh_tridiagonal(
        d, e, "v", (w[0] - noise, w[-1] + noise + np.finfo(w.dtype).tiny)
    )
    return len(near) == len(w) and bool(np.all(np.diff(near) > noise))


def _rayleigh(v: Any, d: Any, e: Any) -> Any:
    return d @ (v * v) + 2 * e @ (v[1:] * v[:-1])


def _pull_few_vectors(g: Any, v: Any, d: Any, e: Any) -> Any:
    """Each solves (T - w) y = g across v, with y pinned where v is largest (Nelson, 1976)."""
    g, zero, columns = g - v * np.sum(v * g, axis=0), np.zeros(1, v.dtype), []
    for w, vector, right in zip(_rayleigh(v, d, e), v.T, g.T, strict=True):
        is_pinned = np.arange(len(d)) == np.argmax(np.abs(stop_gradient(vector)))
        beside = np.where(is_pinned[1:] | is_pinned[:-1], 0, e)
        rows = [zero, beside], [np.where(is_pinned, 1, d - w)], [beside, zero]
        band = np.stack([np.concatenate(row) for row in rows])
        columns.append(BANDED.bind(band, np.where(is_pinned, 0, right)[:, None], upper=1))
    y = np.concatenate(columns, axis=1)
    y = y - v * np.sum(v * y, axis=0)
    return -np.sum(y * v, axis=1), -np.sum(y[1:] * v[:-1] + y[:-1] * v[1:], axis=1)


@derivative_of(linalg.eigh_tridiagonal)
@derivative_of(linalg.eigvalsh_tridiagonal)
def _eigh_tridiagonal(
    found: Any,
    d: Any,
    e: Any,
    eigvals_only: bool = False,
    select: Any = "a",
    select_range: Any = None,
    tol: float = 0.0,
    lapack_driver: str = "auto",
) -> Any:
    """A few of many eigenpairs cost O(n) each. Others go by way of the dense matrix."""
    d, e = floats(d, e, check_finite=False)
    w = found[0] if has_parts(found) else found
    if w.ndim == 1 and 0 < 8 * len(w) < len(d) and on_values(are_simple, w, d, e):
        chosen = {"select": select, "select_range": select_range, "tol": tol}
        v = (found if has_parts(found) else on_values(linalg.eigh_tridiagonal, d, e, **chosen))[1]
        v = with_pullback(v, _pull_few_vectors, d, e)
        return (_rayleigh(v, d, e), v) if has_parts(found) else _rayleigh(v, d, e)
    e = np.concatenate([e, np.zeros((*e.shape[:-1], 1), e.dtype)], -1)
    band = np.stack(np.broadcast_arrays(d, e), -2)
    return _eig_banded(found, band, True, select=select, select_range=select_range)


def _spectrum_in_order(a: Any, chosen: Any) -> Any:
    """The eigenvalues and eigenvectors, in the order of SciPy's own eigenvalues."""
    w, v = np.linalg.eig(a)
    order = np.argmin(np.abs(chosen[..., None] - stop_gradient(w)[..., None, :]), axis=-1)
    return np.take_along_axis(w, order, -1), np.take_along_axis(v, order[..., None, :], -1)


@derivative_of(linalg.eig)
def _eig(
    found: Any,
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    chosen, *chosen_vectors = found if left or right else (found,)
    a, *weight = floats(*([a] if b is None else [a, b]), check_finite=False)
    if weight:
        _refuse_singular(weight[0], homogeneous_eigvals)
    chosen = chosen[..., 0, :] if homogeneous_eigvals else chosen

    def spectrum(side: Any) -> Any:
        m = np.linalg.solve(side(weight[0]), side(a)) if weight else side(a)
        w, v = _spectrum_in_order(m, np.conjugate(chosen) if side is adjoint else chosen)
        is_complex = (chosen.imag != 0) | (a.dtype.kind == "c")
        return w, UNDEFINED_AT.bind(v, is_complex[..., None, :], why=_PHASE) if weight else v

    w, v = spectrum(lambda x: x)
    vectors = ([spectrum(adjoint)[1]] if left else []) + ([v] if right else [])
    if homogeneous_eigvals:
        w = np.stack([w, np.ones(w.shape, w.dtype)], -2)
    return (w, *map(_turned, vectors, chosen_vectors)) if vectors else w


def _refuse_singular(b: Any, is_homogeneous: bool) -> None:
    if is_homogeneous:
        raise unsupported(linalg.eig, "homogeneous_eigvals=True together with b")
    if np.any(on_values(np.linalg.cond, b) > np.finfo(b.dtype).eps ** -0.5):
        raise NoRuleError(
            "scipy.linalg.eig has no derivative rule for a b that is nearly singular. With a shift "
            "s, the eigenvalues are s + 1 / eigvals(solve(a - s * b, b))."
        )


derivative_of(linalg.eigvals)(functools.partial(_eig, right=False))
