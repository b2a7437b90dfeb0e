"""What the multivariate distributions need beyond their source."""

from typing import Any

import numpy as np
from scipy import special, stats

from gradrules.core import builtin
from gradrules.core.levels import concrete, is_tracked
from gradrules.core.operands import as_array
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.common import on_values
from gradrules.rules.scipy._followed import call_source
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy.stats.following import call

_PSD: Any = builtin.optional("scipy.stats._multivariate", "_PSD")
_VIA_PSD: Any = builtin.optional("scipy.stats._covariance", "CovViaPSD")
_NORMAL: Any = type(stats.multivariate_normal)
_INVERSE_WISHART: Any = type(stats.invwishart)


def decomposed(matrix: Any, **options: Any) -> tuple[Any, ...]:
    found = _PSD(matrix, **options)
    return found.U, found.log_pdet, found.eps, np.bool_(found.rank == len(matrix))


@builtin.composite(_PSD)
def _positive_definite(M: Any, *, allow_singular: Any = True) -> Any:
    """SciPy whitens with eigenvectors, which have no derivative at a repeated eigenvalue.

    A density needs only some `U` for which `U @ U.T` is the inverse, and this one is smooth.
    """
    M = as_array(M)
    U, log_pdet, eps, has_full_rank = on_values(decomposed, M, allow_singular=allow_singular)
    if not has_full_rank:
        raise NoRuleError(
            "scipy.stats has no derivative in a singular covariance matrix. Add a small multiple "
            "of the identity to it, or pass it gr.stop_gradient(cov)."
        )
    found = _PSD(concrete(M))
    found._M, found.U, found.log_pdet, found.eps = M, U, log_pdet, eps
    if is_tracked(M):
        root = np.linalg.cholesky(U.T @ (np.tril(M) + np.tril(M, -1).T) @ U)  # the identity, here
        found.U = with_formula(U, np.linalg.solve(root, U.T).T)
        found.log_pdet = with_formula(log_pdet, 2 * np.sum(np.log(np.diagonal(root))))
    return found


def _has_tracked_matrix(covariance: Any) -> bool:
    return type(covariance) is _VIA_PSD and is_tracked(covariance._LP)


@builtin.composite(getattr(_VIA_PSD, "_whiten", None), hides_boxes=True)
def _whiten(covariance: Any, x: Any) -> Any:
    if _has_tracked_matrix(covariance):
        raise NoRuleError(
            "cov_object.whiten has no derivative in the covariance matrix. Build the object with "
            "scipy.stats.Covariance.from_cholesky."
        )
    return call_source(_VIA_PSD._whiten, covariance, x)


@builtin.composite(getattr(_NORMAL, "_logpdf", None), hides_boxes=True)
def _normal_logpdf(dist: Any, x: Any, mean: Any, cov_object: Any) -> Any:
    if not _has_tracked_matrix(cov_object):
        return call_source(_NORMAL._logpdf, dist, x, mean, cov_object)
    white = (x - mean) @ cov_object._LP
    constant = white.shape[-1] * np.log(2 * np.pi) + cov_object._log_pdet
    return -0.5 * (constant + np.sum(white * white, axis=-1))


@builtin.composite(getattr(_INVERSE_WISHART, "_logpdf", None))
def _inverse_wishart_logpdf(
    dist: Any, x: Any, dim: int, df: Any, log_det_scale: Any, C: Any
) -> Any:
    """SciPy calls BLAS. The matrices of `x` lie along its last axis, and `C @ C.T` is the scale."""
    roots = np.linalg.cholesky(np.moveaxis(x, -1, 0))
    log_det = 2 * np.sum(np.log(np.diagonal(roots, axis1=1, axis2=2)), axis=1)
    trace = np.sum(np.linalg.solve(roots, np.broadcast_to(C, roots.shape)) ** 2, axis=(1, 2))
    constant = df * (log_det_scale - dim * np.log(2)) / 2 - call(special.multigammaln, df / 2, dim)
    return constant - (trace + (df + dim + 1) * log_det) / 2
