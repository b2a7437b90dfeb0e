"""The densities of the multivariate normal and Dirichlet distributions."""

from typing import Any

import numpy as np
from scipy import special, stats

from gradrules.core.containers import map_leaves
from gradrules.core.levels import concrete
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.errors import NoRuleError


def as_real(value: Any) -> Any:
    """SciPy's distributions compute in double precision."""
    value = as_array(value)
    if value.dtype.kind == "c":
        raise NoRuleError("scipy.stats has no rule for complex values. Pass their real part.")
    return value if value.dtype == np.float64 else value.astype(np.float64)


def normal_logpdf(x: Any, mean: Any = None, cov: Any = 1, allow_singular: Any = False) -> Any:
    x = as_real(x)
    mean = None if mean is None else as_real(mean)
    cov = as_real(
        cov.covariance if isinstance(cov, stats.Covariance) else 1 if cov is None else cov
    )
    # SciPy raises its own errors for bad shapes and matrices.
    dim = stats.multivariate_normal(*map_leaves(concrete, (mean, cov, allow_singular))).dim
    if cov.ndim < 2:
        cov = cov * np.eye(dim)
    cov = np.tril(cov) + np.tril(cov, -1).T
    spectrum = np.linalg.eigvalsh(stop_gradient(cov))
    if spectrum[0] <= 1e6 * np.finfo(float).eps * spectrum[-1]:  # SciPy's cutoff
        raise NoRuleError(
            "scipy.stats.multivariate_normal has no derivative rule for a singular covariance. "
            "Add a small multiple of the identity to it."
        )
    if x.ndim < 2:
        x = np.reshape(x, (-1, 1) if dim == 1 else (1, -1))
    centred = x - (np.zeros(dim) if mean is None else np.reshape(mean, dim))
    factor = np.linalg.cholesky(cov)
    white = np.linalg.solve(factor, np.reshape(centred, (-1, dim)).T)
    distance = np.reshape(np.sum(white * white, axis=0), centred.shape[:-1])
    constant = np.sum(np.log(np.diagonal(factor))) + dim / 2 * np.log(2 * np.pi)
    return -np.squeeze(distance) / 2 - constant


def dirichlet_logpdf(x: Any, alpha: Any) -> Any:
    x, alpha = as_real(x), as_real(alpha)
    complete = x.shape[:1] == alpha.shape
    off_simplex = complete and np.any(np.abs(np.sum(x, axis=0) - 1) > 1e-9)
    stats.dirichlet.logpdf(concrete(x), concrete(alpha))  # for its errors
    if not complete:
        x = np.concatenate([x, 1 - np.sum(x, axis=0, keepdims=True)])
    if off_simplex or np.any(x < 0) or np.any(alpha <= 0):  # guards, for a prepared function
        raise ValueError("dirichlet needs x on the simplex and positive alpha")
    constant = np.sum(special.gammaln(alpha)) - special.gammaln(np.sum(alpha))
    return np.squeeze(np.sum(special.xlogy(alpha - 1, x.T).T, axis=0)) - constant
