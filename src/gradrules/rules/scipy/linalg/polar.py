"""What is made of singular vectors, but is smooth where singular values repeat."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core.builtin import unsupported
from gradrules.core.stopping import stop_gradient
from gradrules.errors import NoRuleError
from gradrules.overdubbing.compiled import tied
from gradrules.rules.numpy.common import on_values
from gradrules.rules.numpy.matrices import resolution
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy._known import with_pullback
from gradrules.rules.scipy.linalg.common import floats, hermitian_part
from gradrules.rules.scipy.linalg.equations import SYLVESTER
from gradrules.rules.scipy.linalg.original import derivative_of

_DEFICIENT = (
    "the nearest orthogonal matrix, as polar and orthogonal_procrustes find it, has no derivative "
    "where the matrix lacks full rank, since it is not unique there. Add a small multiple of the "
    "identity, or use points that span the space."
)
# Older versions of SciPy only transpose a complex A.
_CONJUGATES = bool(linalg.orthogonal_procrustes([[1j]], [[1j]])[0].real > 0)


def _lacks_rank(a: Any) -> bool:
    s = np.linalg.svdvals(stop_gradient(a))
    return bool(np.any(s[..., -1] <= resolution(s) * s[..., 0]))


def _pull_orthogonal(g: Any, u: Any, a: Any) -> Any:
    """In A = U P, U turns by the W that solves P W + W P = U' dA - dA' U."""
    if a.shape[-2] < a.shape[-1]:
        return (adjoint(*_pull_orthogonal(adjoint(g), adjoint(u), adjoint(a))),)
    p, along = adjoint(u) @ a, adjoint(u) @ g
    tangent = u @ SYLVESTER.bind(p, p, along - adjoint(along))
    if a.shape[-2] > a.shape[-1]:
        tangent = tangent + adjoint(np.linalg.solve(p, adjoint(g - u @ along)))
    return (tangent,)


@derivative_of(linalg.polar)
def _polar(found: Any, a: Any, side: str = "right") -> Any:
    (a,) = floats(a, check_finite=False)
    if _lacks_rank(a):
        raise NoRuleError(_DEFICIENT)
    u = with_pullback(found[0], _pull_orthogonal, a)
    return u, hermitian_part(adjoint(u) @ a if side == "right" else a @ adjoint(u))


@derivative_of(linalg.orthogonal_procrustes)
def _orthogonal_procrustes(found: Any, A: Any, B: Any) -> Any:
    A, B = floats(A, B, check_finite=False)
    m = (adjoint(A) if _CONJUGATES else np.swapaxes(A, -1, -2)) @ B
    if _lacks_rank(m):
        return tied(found[0], [m], _DEFICIENT), np.sum(np.linalg.svdvals(m), axis=-1)
    u = with_pullback(found[0], _pull_orthogonal, m)
    return u, np.real(np.linalg.trace(adjoint(u) @ m))


def _basis(a: Any) -> Any:
    """Orthonormal columns with the range of `a`, at constant rank."""
    rank = on_values(linalg.orth, a).shape[1]
    order = on_values(linalg.qr, a, mode="r", pivoting=True)[1]
    return np.linalg.qr(np.take(a, order[:rank], axis=1)).Q


@derivative_of(linalg.subspace_angles)
def _subspace_angles(found: Any, A: Any, B: Any) -> Any:
    if found.ndim > 1:
        raise unsupported(linalg.subspace_angles, "stacks of matrices")
    bases = map(_basis, floats(A, B, check_finite=False))
    narrow, wide = sorted(bases, key=lambda basis: basis.shape[1])
    inside = adjoint(wide) @ narrow
    sines, cosines = np.linalg.svdvals(narrow - wide @ inside), np.linalg.svdvals(inside)
    return np.arctan2(sines, cosines[::-1])
