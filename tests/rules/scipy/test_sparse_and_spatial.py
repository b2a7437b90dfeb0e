import numpy as np
import pytest
import scipy.sparse as sp
from cases.programs import topology_spsolve
from scipy.sparse.linalg import factorized, splu, spsolve
from scipy.spatial import distance, distance_matrix
from support import assert_close, central_differences

import gradrules as gr

X = np.array([0.7, 1.3, -0.4, 2.1, 0.9, 1.6])
ROW, COL = np.array([0, 1, 2, 2, 0, 1]), np.array([0, 1, 0, 2, 0, 2])
P = sp.csr_matrix(np.array([[3.0, 1, 0], [0, 4, 2], [1, 0, 5]]))
Q, LU = sp.csc_array(P), splu(P.tocsc())
POINTS = np.array([[0.1, 0.5], [1.2, -0.7], [0.3, 2.0], [-1.1, 0.25]])
METRICS = (
    "euclidean sqeuclidean cityblock cosine chebyshev canberra braycurtis seuclidean mahalanobis"
)


def m(x):
    return sp.coo_matrix((x, (ROW, COL)), shape=(3, 3)).tocsr()


def a(x):
    return sp.csc_array((list(x), (ROW, COL)))


def refilled(x):
    matrix = P.copy()
    alias = matrix.T
    matrix.data[:] += x
    matrix.data *= x
    matrix *= 2
    return spsolve(matrix, X[:3]) + alias @ X[3:] + matrix[0, 0] + matrix.diagonal()


CASES = {
    "refilled": refilled,
    **{
        f"pdist {k}": lambda x, k=k: distance.pdist(POINTS * x[:2] + POINTS**2 * x[2], k) * x[3]
        for k in METRICS.split()
    },
    "cdist": lambda x: distance.cdist(x.reshape(3, 2), POINTS, "minkowski", p=3, w=x[:2]),
    "cdist with itself": lambda x: distance.cdist(x.reshape(3, 2), x.reshape(3, 2)),
    "callable": lambda x: distance.pdist(x.reshape(3, 2), lambda u, v: u @ v),
    "squareform": lambda x: distance.squareform(distance.squareform(x) ** 2),
    "vectors": lambda x: distance.correlation(x[:3], x[3:]) + distance.euclidean(x, X + 1),
    "distance_matrix": lambda x: distance_matrix(x.reshape(3, 2), POINTS),
    "compressed": lambda x: sp.csr_array((x, COL, [0, 2, 3, 6])).T.toarray(),
    "dense": lambda x: sp.csr_matrix(x.reshape(2, 3) - 0.7) @ x[:3],
    "data": lambda x: m(x).data * m(x).indices,
    "diags": lambda x: sp.diags([x[:2], x[3:], x[2]], [-1, 0, 1], shape=(3, 3)).toarray(),
    "diags_array": lambda x: (sp.diags_array(x[:3]) * Q).toarray(),
    "spdiags": lambda x: sp.spdiags(x.reshape(2, 3), [0, 1], 3, 3).toarray(),
    "kron": lambda x: sp.kron(m(x), P).diagonal(1),
    "blocks": lambda x: sp.bmat([[m(x), None], [P, m(x).T]]) @ x,
    "stacks": lambda x: sp.vstack([sp.hstack([a(x), Q]), sp.block_diag([Q, a(x)])]) @ x,
    "sums": lambda x: np.asarray(m(x).sum(axis=1)).ravel() + a(x).sum(0) + m(x).mean(0).A1,
    "index": lambda x: m(x)[[2, 0, 2], :][:, 1:].toarray() * m(x)[0, 0] + a(x)[[0, 1], [0, 0]],
    "matrix star": lambda x: (P * m(x) - m(x) * P / x[0] + x[1] * m(x) ** 2) * x[:3],
    "array star": lambda x: (Q * a(x) + x[:3] * a(x) + a(x) ** 2).toarray() + (a(x) + x[3:]),
    "plain": lambda x: P @ x[:3] + x[3:] @ Q + P.dot(x[:3]) + x[3:] * P + (x[0] * Q) @ X[:3],
    "spsolve": lambda x: spsolve(m(x) + P, x.reshape(3, 2)) + spsolve(P, x[:3])[:, None],
    "complex": lambda x: abs(spsolve(m(x * (1 + 2j)) + P, x[:3])),
    "splu": lambda x: splu(a(x)).solve(x[:3], "T") + factorized(a(x))(X[:3]) + LU.solve(x[3:]),
    "topology": lambda x: topology_spsolve(x**2, 3, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_derivatives(name):
    def f(x):
        y = np.ravel(CASES[name](x))
        return np.sum(np.sin(y / 10 + np.arange(y.size)))

    followed, v = gr.overdub(f), np.cos(np.arange(6.0))
    gradient = gr.gradient(followed)
    value, slope = gr.value_and_gradient(followed)(X)
    assert_close(value, f(X))
    assert_close(slope, central_differences(f, X), 1e-7)
    assert_close(gr.jvp(followed, (X,), (v,))[1], slope @ v, 1e-9)
    curvature = (gradient(X + 1e-6 * v) - gradient(X - 1e-6 * v)) / 2e-6
    assert_close(gr.gradient(lambda x: gradient(x) @ v)(X), curvature, 1e-6)
    runs = []
    prepared = gr.prepare(lambda x: runs.append(1) or gradient(x), engine="numpy")
    prepared(X)
    count = len(runs)
    assert_close(prepared(X + 0.01), gradient(X + 0.01), 1e-10)
    assert len(runs) == count


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: m(x).tobsr().data, "data"),
        (lambda x: (m(x) > 0).sum(), "comparing"),
        (lambda x: splu(a(x)).U.sum(), "factors"),
        (lambda x: (x[0] * sp.csr_array(x[0] * np.eye(2))).nnz, "eliminate_zeros"),
        (lambda x: distance.pdist(x.reshape(3, 2), "hamming"), "hamming"),
    ],
)
def test_refusals(f, cause):
    with pytest.raises(gr.NoRuleError, match=cause):
        gr.gradient(gr.overdub(f))(X)
