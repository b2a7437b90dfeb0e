import numpy as np
from numpy import linalg as la

from . import case, values

SHIFT = 4 * np.eye(3, dtype=np.float32)
GRADED = np.diag(np.float32([4, 9, 15]))


def norms(x):
    return (
        la.norm(x),
        la.norm(x[0, 0], 2),
        la.norm(x, axis=-1, keepdims=True),
        la.norm(x, axis=(2, 0)),
        *(la.norm(x, p, 1) for p in (0, 1, 3, 0.5, -2, np.inf, -np.inf)),
    )


def matrix_norms(x):
    orders = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
    return *(la.matrix_norm(x, ord=p) for p in orders), la.norm(x, 1, (2, 0), True)


def vector_norms(x):
    return (
        la.vector_norm(x),
        la.vector_norm(x, axis=(2, 0), ord=3, keepdims=True),
        la.vector_norm(x, axis=1),
    )


def full_svd(a):
    u, s, vh = la.svd(a)
    return u[..., :2], s, vh


def complete_qr(a):
    q, r = la.qr(a, "complete")
    return q[..., :2], r


def tensors(a, b):
    a = a + 5 * np.eye(4, dtype=np.float32).reshape(2, 2, 4)
    return la.tensorinv(a), la.tensorsolve(a, b), la.tensorsolve(a.T, b, axes=(0,))


CASES = [
    case(
        la.solve,
        lambda a, b: (la.solve(a + SHIFT, b), la.solve(a + SHIFT, b[0, 0, :, 0])),
        values(2, 3, 3),
        values(2, 1, 3, 2),
    ),
    case(
        (la.inv, la.slogdet), lambda a: (la.inv(a + SHIFT), la.slogdet(a + SHIFT)), values(2, 3, 3)
    ),
    case(la.det, lambda a: (la.det(a), la.det(a[0]), la.det(a[0, :1, :1])), values(2, 3, 3)),
    case(
        la.cholesky,
        lambda a: (la.cholesky(a + 2 * SHIFT), la.cholesky(a[0] + 2 * SHIFT, upper=True)),
        values(2, 3, 3),
    ),
    case(la.eigh, lambda a: (la.eigh(a), la.eigh(a[0], "U")), values(2, 3, 3)),
    case(la.eigvalsh, lambda a: (la.eigvalsh(a), la.eigvalsh(a[0], UPLO="U")), values(2, 3, 3)),
    case((la.eig, la.eigvals), lambda a: (la.eig(a + GRADED), la.eigvals(a[0])), values(2, 3, 3)),
    case(
        la.eig, lambda a: la.eig(a + np.float32([[0, 9, 0], [-4, 0, 0], [0, 0, 5]])), values(3, 3)
    ),
    case(la.svd, lambda a: (la.svd(a, False), la.svd(a[0].T, False)), values(2, 5, 2)),
    case(la.svd, lambda a: (la.svd(a[:3]), la.svd(a.T, False)), values(4, 3)),
    case(la.svd, full_svd, values(4, 2)),
    case(la.svd, None, values(2, 3), complex=False),
    case(
        (la.svdvals, la.svd),
        lambda a: (
            la.svdvals(a[:, :2]),
            la.svd(a, compute_uv=False),
            la.svd(a, hermitian=True),
            la.svd(a, compute_uv=False, hermitian=True),
        ),
        values(2, 3, 3),
    ),
    case(la.qr, lambda a: (la.qr(a), la.qr(a[0].T), la.qr(a[0, :3], "r")), values(2, 4, 3)),
    case(la.qr, complete_qr, values(4, 2)),
    case(
        la.pinv,
        lambda a: (la.pinv(a), la.pinv(a[0].T, rtol=None), la.pinv(a[0, :2], hermitian=True)),
        values(2, 4, 2),
    ),
    case(
        la.pinv,
        lambda a: (la.pinv(a + GRADED, 0.45), la.pinv(a[:, :2] @ a[:2], 1e-6)),
        values(3, 3, low=-1, high=1),
    ),
    case(
        la.lstsq,
        lambda a, b: (la.lstsq(a, b), la.lstsq(a, b[:, 0], -1), la.lstsq(a.T, b[:2])),
        values(4, 2),
        values(4, 3),
    ),
    case(la.lstsq, lambda a, b: la.lstsq(a / 2 + GRADED, b, 0.45), values(3, 3), values(3)),
    case((la.tensorinv, la.tensorsolve), tensors, values(2, 2, 4), values(2, 2)),
    case(
        la.cond,
        lambda a: [la.cond(a + SHIFT, p).real for p in (None, -2, 1, "fro")],
        values(2, 3, 3),
    ),
    case(la.norm, norms, values(2, 3, 2)),
    case(la.matrix_norm, matrix_norms, values(2, 3, 2)),
    case(la.vector_norm, vector_norms, values(2, 3, 2)),
]
