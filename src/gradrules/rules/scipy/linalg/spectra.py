"""Eigenvalues and singular values, by the rules of `numpy.linalg`."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy.linalg.common import constant, floats, hermitian
from gradrules.rules.scipy.linalg.solves import TRIANGULAR


def vectors_of(a: Any, *, singular: bool) -> Any:
    return linalg.svd(a, full_matrices=False)[0] if singular else linalg.eig(a)[1]


VECTORS_OF = constant(vectors_of)


def _flips(a: Any, v: Any, singular: bool) -> Any:
    """NumPy computes single precision in double, and may come to other signs than SciPy."""
    chosen = VECTORS_OF.bind(stop_gradient(a), singular=singular)
    k = chosen.shape[-1]
    overlap = np.real(np.sum(np.conjugate(stop_gradient(v)[..., :k]) * chosen, axis=-2))
    return overlap < 0


def _flipped(v: Any, flips: Any) -> Any:
    """`v` with some of its leading columns negated."""
    rest = np.zeros((*flips.shape[:-1], v.shape[-1] - flips.shape[-1]), bool)
    return np.where(np.concatenate([flips, rest], -1)[..., None, :], -v, v)


def _is_single(a: Any) -> bool:
    return bool(np.finfo(a.dtype).bits == 32)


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
    if lapack_driver != "gesdd" and (compute_uv or lapack_driver != "gesvd"):
        raise unsupported(linalg.svd, f"the vectors of lapack_driver={lapack_driver!r}")
    if not compute_uv:
        return np.linalg.svdvals(a)
    u, s, vh = np.linalg.svd(a, full_matrices)
    if _is_single(a):
        flips = _flips(a, u, singular=True)
        u, vh = _flipped(u, flips), adjoint(_flipped(adjoint(vh), flips))
    return u, s, vh


@builtin.composite(linalg.svdvals)
def _svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.svdvals(*floats(a, check_finite=check_finite))


def chosen_vectors(*matrices: Any, **options: Any) -> Any:
    return linalg.eigh(*matrices, check_finite=False, **options)[1]


def with_value(x: Any, value: Any) -> Any:
    """`value`, with the derivative of `x`."""
    return value.copy(order="K")


CHOSEN_VECTORS, WITH_VALUE = constant(chosen_vectors), operation(with_value)


@builtin.grad(WITH_VALUE, pull_mask=lambda live, x, value: (live, None))
def _with_value(x: Any, value: Any) -> Any:
    return WITH_VALUE.bind(x, value), lambda g: (g, None)


def _standard_form(a: Any, factor: Any, kind: int) -> Any:
    """The Hermitian matrix with the eigenvalues of a generalised problem."""
    if kind != 1:
        return adjoint(factor) @ a @ factor
    return TRIANGULAR.bind(factor, adjoint(TRIANGULAR.bind(factor, a, lower=True)), lower=True)


@builtin.composite(linalg.eigh)
def _eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    if subset_by_value is not None:
        raise unsupported(linalg.eigh, "subset_by_value, unlike subset_by_index")
    given = floats(*([a] if b is None else [a, b]), check_finite=check_finite)
    a, n = given[0], given[0].shape[-1]
    subset = None if subset_by_index is None else tuple(map(int, subset_by_index))
    first, last = subset or (0, n - 1)
    if subset and not 0 <= first <= last < n:
        raise ValueError(f"Requested eigenvalue indices are not valid. Valid range is [0, {n - 1}]")
    if b is not None:
        if type not in (1, 2, 3):
            raise ValueError('"type" keyword only accepts 1, 2, and 3.')
        factor = np.linalg.cholesky(hermitian(given[1], lower))
        a = _standard_form(hermitian(a, lower), factor, type)
    uplo: Any = "L" if lower else "U"
    if eigvals_only:
        return np.linalg.eigvalsh(a, uplo)[..., first : last + 1]
    w, v = (x[..., first : last + 1] for x in np.linalg.eigh(a, uplo))
    if b is not None:
        v = factor @ v if type == 3 else TRIANGULAR.bind(adjoint(factor), v, lower=False)
    # Each driver has its own signs, and its own basis for a repeated eigenvalue.
    chosen = CHOSEN_VECTORS.bind(
        *stop_gradient(given), lower=lower, type=type, subset_by_index=subset, driver=driver
    )
    overlap = np.sum(np.conjugate(stop_gradient(v)) * chosen, axis=-2, keepdims=True)
    overlap = np.where(overlap == 0, 1, overlap)
    return w, WITH_VALUE.bind(v * (overlap / np.abs(overlap)), chosen)


@builtin.composite(linalg.eigvalsh)
def _eigvalsh(a: Any, b: Any = None, **options: Any) -> Any:
    return _eigh(a, b, eigvals_only=True, **options)


@builtin.composite(linalg.eig)
def _eig(
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    if b is not None:
        raise unsupported(linalg.eig, "the argument b, unlike eigh")
    if left or homogeneous_eigvals:
        raise unsupported(linalg.eig, "left=True" if left else "homogeneous_eigvals=True")
    (a,) = floats(a, check_finite=check_finite)
    w, v = np.linalg.eig(a)
    w = w.astype(np.result_type(w.dtype, np.complex64))
    if not right:
        return w
    if _is_single(a):
        v = _flipped(v, _flips(a, v, singular=False))
    return w, np.real(v) if a.dtype.kind != "c" and np.all(np.imag(w) == 0) else v


@builtin.composite(linalg.eigvals)
def _eigvals(a: Any, b: Any = None, overwrite_a: bool = False, **options: Any) -> Any:
    return _eig(a, b, right=False, **options)
