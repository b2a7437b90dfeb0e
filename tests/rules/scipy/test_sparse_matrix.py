"""A tracked sparse matrix does what SciPy's does: in its pattern, its aliases and its writes."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse import csgraph
from support import SCIPY, assert_close, since

import gradrules as gr

V, X = np.array([3.0, 4.0]), np.array([0.7, 1.3, -0.4, 2.1])
ROW, COL = np.array([2, 0, 1, 0]), np.array([0, 2, 1, 0])
D = np.arange(9.0).reshape(3, 3) % 4


def slope(f, x):
    """Also checks the value and forward mode."""
    value, found = gr.value_and_derivative(gr.overdub(f))(x)
    assert_close(value, f(x))
    assert_close(gr.gradient(gr.overdub(f))(x), found)
    return found


def plain_slope(f, x):
    return (f(x + 1e-6) - f(x - 1e-6)) / 2e-6


def test_conversion_shares_data_where_scipys_does():
    def f(k):
        m = sp.csr_array((k * V, ([0, 1], [0, 1])))
        m.tocoo().data *= 2
        m.tocoo(copy=False).data *= k
        m.tocsc().data *= 5
        return m.sum()

    assert_close(slope(f, 2.0), plain_slope(f, 2.0), 1e-8)


def test_dia_shares_its_data():
    def f(k):
        data = k * V[None]
        m = sp.dia_array((data, [0]), shape=(2, 2))
        data *= k
        m.data[0, 0] = 0
        return m.sum() + data[0, 0]

    assert slope(f, 2.0) == 16


def test_power_sorts_a_coo_matrix():
    def f(k):
        m = sp.coo_array((k * X, (ROW, COL)))
        m.power(2)
        return m.data[0] + m.row[0]

    assert slope(f, 2.0) == X[3]


def test_transpose_still_shares_data_that_was_sorted():
    def f(k):
        m = sp.csr_array((k * X[:3], [1, 0, 1], [0, 2, 3]))
        alias = m.T
        abs(m)
        m.data[0] *= k
        return alias[0, 0]

    assert slope(f, 2.0) == 4 * X[1]


def test_zeros_of_a_dense_matrix_are_no_entries():
    assert slope(lambda k: sp.csr_array(k * np.eye(2)).power(-1).sum(), 2.0) == -0.5
    assert slope(lambda k: k * sp.csr_array(k * np.eye(2)).nnz, 2.0) == 2


def test_compiled_code_sees_scipys_pattern():
    assert (
        slope(lambda k: k * csgraph.connected_components(sp.csr_array(k * np.eye(3)))[0], 2.0) == 3
    )


def test_zero_that_moves_keeps_its_derivative_or_is_told():
    def matrix(k):
        return sp.csr_array(np.eye(2) + k)

    assert slope(lambda k: sp.triu(matrix(k)).sum(), 0.0) == 3
    for f in (lambda k: matrix(k).data.sum(), lambda k: matrix(k).power(-1).sum()):
        with pytest.warns(gr.DerivativeWarning):
            gr.gradient(gr.overdub(f))(0.0)


RESULTS = {
    "sum": lambda A: (A.sum(dtype=np.float32), A.sum(1), 1 / A.mean(0)),
    "extremes": lambda A: (A.max(), A.min(0), A.maximum(A.T)),
    "elementwise": lambda A: (
        np.abs(A).sqrt(),
        np.sin(A),
        np.conj(A),
        A.multiply(A[[0]]),
        A / (D + 1),
    ),
    "formats": lambda A: (A.todia(), A.tolil() * 2, A.todok().T, A + D, A.reshape(1, 9)),
    "order": lambda A: ((A @ A).data, (A + A.T).data, A[:, [2, 0]].data),
}


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csc_array])
@pytest.mark.parametrize("name", RESULTS)
def test_results_have_scipys_classes_and_values(name, kind):
    def f(x):
        results = RESULTS[name](kind((x, (ROW, COL))))
        forms.append([(r.__class__, r.shape, r.dtype) for r in results])
        return np.concatenate([np.ravel(r.toarray() if sp.issparse(r) else r) for r in results])

    forms, v = [], np.cos(np.arange(4))
    value, tangent = gr.jvp(gr.overdub(f), (X,), (v,))
    assert_close(value, f(X), 1e-7)
    assert forms[0] == forms[-1]
    assert_close(tangent, (f(X + 1e-3 * v) - f(X - 1e-3 * v)) / 2e-3, 1e-4, noise=1e-6)


@since((1, 15), SCIPY)
def test_row_with_one_axis():
    plain = sp.csr_array(D)
    assert slope(lambda k: (k * plain)[1] @ np.ones(3) + plain[2] @ (k * np.ones(3)), 2.0) == 9


def edit(A, t):
    A[0, 0] = t
    A[2, 1] += t**2
    A[np.ix_([2, 0], [2, 0])] += t * D[:2, :2]
    A[1, :] = 0
    A[:2, 1:] = sp.eye_array(2) * t
    A.setdiag([t, 3], -1)
    A *= t
    return A


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("kind", [sp.lil_matrix, sp.dok_array, sp.csr_array, sp.csc_matrix])
def test_writes_into_a_plain_matrix(kind):
    def f(t):
        edit(alias := kind(D), t)
        kept.append(alias)
        return np.sum(alias.toarray() ** 2)

    kept = []
    assert_close(gr.gradient(gr.overdub(f))(1.5), plain_slope(f, 1.5), 1e-8)
    assert type(kept[0]) is kind
    assert_close(kept[0].toarray(), edit(kind(D), 1.5).toarray())
    fast, count = gr.prepare(gr.hessian(gr.overdub(lambda t: edit(kind(D), t).sum()))), len(kept)
    fast(1.5)
    curvature = np.diff([edit(kind(D), t).sum() for t in (1.0, 2.0, 3.0)], 2)[0]  # of a cubic
    assert_close(fast(2.0), curvature)
    assert len(kept) == count


def test_matrix_gets_its_class_back_after_an_error():
    A = sp.lil_array((2, 2))

    def f(t):
        A[0, 1] = t
        raise KeyError

    with pytest.raises(KeyError):
        gr.gradient(gr.overdub(f))(2.0)
    assert type(A) is sp.lil_array
    assert A.toarray().tolist() == [[0, 2], [0, 0]]


def test_data_is_assigned_and_scaled_through_an_alias():
    def f(t):
        A, B = sp.csr_array(D), sp.csr_array(D)
        alias = A.T
        A *= t
        B.data = B.data * t**2
        return alias.sum() + B.sum()

    assert slope(f, 2.0) == 5 * D.sum()


def test_prepared_assembly_is_traced_once():
    def energy(x):
        runs.append(1)
        K = sp.lil_matrix((31, 31))
        for e in range(30):
            for i in range(2):
                for j in range(2):
                    K[e + i, e + j] += x[e] ** 2 * (1 if i == j else -1)
        u = np.arange(31.0)
        return u @ (K.tocsr() @ u)

    runs, x = [], np.linspace(0, 1, 30)
    fast = gr.prepare(gr.gradient(gr.overdub(energy)), engine="numpy")
    fast(x)
    count = len(runs)
    assert_close(fast(x + 1), 2 * (x + 1))
    assert len(runs) == count


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [sp.lil_array, sp.csr_array])
@pytest.mark.parametrize("place", [(0, 1), (0, 0)], ids=["stored", "new"])
def test_prepared_function_that_changes_an_older_matrix(kind, place):
    A = kind(D)

    def f(t):
        A[place] += t
        return A.sum() * t

    fast = gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy")
    assert [fast(t) - D.sum() for t in (0.0, 1.0, 2.0, 3.0)] == [0, 2, 5, 9]
    assert A.sum() == D.sum() + 6


def test_product_of_a_large_matrix(tmp_path):
    A = sp.diags_array([-1.0, 3, -2], offsets=[-1, 0, 1], shape=(1500, 1500)).tocsc()
    x, square = np.cos(np.arange(1500)), gr.overdub(lambda x: x[0] * A @ x)
    assert_close(square(x), x[0] * A @ x)
    expected = (x[0] * A + sp.csc_array((A @ x)[:, None]) @ sp.eye_array(1, 1500)).toarray()
    assert_close(gr.jacobian(square, backend=gr.Sparse())(x).toarray(), expected)
    assert_close(gr.vjp(square, x)[1](x)[0], x @ expected)
    gr.export_c(gr.overdub(lambda x: A @ x), x, name="product", directory=tmp_path)
