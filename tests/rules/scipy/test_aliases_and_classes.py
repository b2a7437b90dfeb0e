"""What SciPy's sorts in place do to a matrix, and results that leave `overdub` with a class."""

import numpy as np
import pytest
from scipy import interpolate, sparse
from scipy.sparse import linalg
from support import assert_close, central_differences

import gradrules as gr

X = np.array([1.5, 2.5, 3.7, 4.1])
WEIGHTS = np.array([[1.0, 2], [3, 5]])


def unsorted(data, format):
    if format == "coo":
        return sparse.coo_matrix((data, ([1, 1, 0, 0], [1, 0, 1, 0])))
    return getattr(sparse, f"{format}_matrix")((data, [1, 0, 1, 0], [0, 2, 4]))


READERS = {
    "sum": lambda A: A.sum(),
    "mean": lambda A: A.mean(),
    "tolil": lambda A: A.tolil(),
    "todok": lambda A: A.todok(),
    "todia": lambda A: A.todia(),
    "count_nonzero": lambda A: A.count_nonzero(),
    "norm": lambda A: linalg.norm(A),
}


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("name", READERS)
def test_the_order_of_the_data_after_a_call_that_only_seems_to_read(name, format):
    read = READERS[name]

    def f(x):
        read(A := unsorted(2 * x, format))
        return A.data @ np.arange(4)

    assert_close(gr.gradient(gr.overdub(f))(X), central_differences(f, X), 1e-7)


def test_a_write_through_data_from_before_a_sort_is_not_lost():
    def f(x, indices):
        A = sparse.csr_matrix((2 * x, indices, [0, 2, 4]), shape=(2, 2))
        data, total = A.data, 0
        for _ in range(2):
            total += linalg.spsolve(A, np.ones(2))[0]
            data *= x[0]
        return total

    expected = central_differences(lambda x: f(x, [1, 0, 1, 0]), X)
    assert_close(gr.gradient(gr.overdub(lambda x: f(x, [1, 0, 1, 0])))(X), expected, 1e-6)
    with pytest.raises(gr.NoRuleError, match="sort_indices"):
        gr.gradient(gr.overdub(lambda x: f(x, [0, 0, 1, 0])))(X)  # with a duplicate


def test_a_sort_shows_in_the_arrays_that_were_given_or_taken():
    def f(x):
        values, columns = 2 * x, np.array([1, 0, 1, 0], np.int32)
        A = sparse.csr_array((values, columns, np.array([0, 2, 4], np.int32)))
        data, indices, transposed = A.data, A.indices, A.T
        A.sort_indices()
        rebuilt = sparse.csr_array((values, columns, [0, 2, 4]))
        held = data @ X + values**2 @ X + A.data**3 @ indices
        return held + np.sum(WEIGHTS * (transposed.toarray() + rebuilt.toarray() ** 2))

    assert_close(gr.gradient(gr.overdub(f))(X), central_differences(f, X), 1e-7)


def test_a_sort_leaves_the_callers_matrix_whole():
    def f(A):
        data = A.data
        A.sort_indices()
        return np.sum(A.toarray() * WEIGHTS) + np.sum(data)

    for slope in (gr.gradient(f), gr.prepare(gr.gradient(f), engine="numpy")):
        A = unsorted(X.copy(), "csr")
        dense = A.toarray()
        assert_close(slope(A).toarray(), WEIGHTS + 1)
        assert_close(A.toarray(), dense)


def test_a_dense_matrix_that_leaves_overdub_has_its_array():
    dense = gr.overdub(lambda x: sparse.csr_matrix(x.reshape(2, 2)).todense())
    assert_close(gr.gradient(lambda x: np.sum(dense(x).A * WEIGHTS))(X), WEIGHTS.ravel())
    assert_close(gr.gradient(lambda x: dense(x).T.A1[1])(X), [0, 0, 1, 0])
    with pytest.raises(gr.NoRuleError, match="lose its class"):
        gr.gradient(lambda x: np.sum(dense(x) * dense(x)))(X)


def test_a_masked_array_that_leaves_overdub_keeps_its_mask():
    masked = gr.overdub(lambda x: np.ma.masked_array(x, [0, 1, 0, 0]))
    kept = np.array([1, 0, 1, 1])
    assert_close(gr.gradient(lambda x: masked(x).sum())(X), kept)
    assert_close(gr.gradient(lambda x: masked(x).mean())(X), kept / 3)
    assert_close(gr.gradient(lambda x: masked(x).filled(0) @ x)(X), 2 * X * kept)
    assert_close(gr.gradient(lambda x: np.sum(np.exp(masked(x))))(X), np.exp(X) * kept)


def test_a_write_into_the_coefficients_of_a_fitted_spline():
    def f(x):
        spline = interpolate.InterpolatedUnivariateSpline(np.arange(4), x)
        spline.get_coeffs()[0] = x[1] ** 2
        return spline(0.4)

    assert_close(gr.gradient(gr.overdub(f))(X), central_differences(f, X), 1e-7)
