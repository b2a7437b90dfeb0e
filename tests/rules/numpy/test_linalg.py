"""`numpy.linalg` at singular matrices, ties and the ends of the range."""

import itertools

import numpy as np
import pytest
from numpy import linalg as la
from support import assert_close, central_differences

import gradrules as gr

WEIGHTS = np.arange(1.0, 10).reshape(3, 3) ** 1.5
ROTATION = la.qr(WEIGHTS).Q
TIED = ROTATION @ np.diag([1.0, 1, 3]) @ ROTATION.T


def along(f, direction):
    return lambda x: np.sum(gr.gradient(f)(x) * direction)


def leibniz(a):
    return sum(
        la.det(np.eye(3)[[i, j, k]]) * a[0, i] * a[1, j] * a[2, k]
        for i, j, k in itertools.permutations(range(3))
    )


@pytest.mark.parametrize(
    "a", [np.zeros((3, 3)), np.ones((3, 3)), np.arange(9.0).reshape(3, 3), WEIGHTS]
)
def test_det_to_third_order_at_any_rank(a):
    found, expected = la.det, leibniz
    for direction in (WEIGHTS, ROTATION, None):
        np.testing.assert_allclose(gr.gradient(found)(a), gr.gradient(expected)(a), atol=1e-10)
        found, expected = along(found, direction), along(expected, direction)


def test_det_that_underflows():
    assert_close(gr.gradient(la.det)(1e-200 * np.eye(2)), 1e-200 * np.eye(2))


def test_cholesky_reads_one_triangle():
    found = gr.gradient(lambda a: np.sum(la.cholesky(a)))(np.array([[4.0, np.nan], [2, 10]]))
    assert_close(found, [[1 / 6, 0], [1 / 3, 1 / 6]])


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1, 1e200])
@pytest.mark.parametrize("p", [2, 3, -1])
def test_norm_at_any_scale(scale, p):
    x = np.array([3.0, -4.0])
    with np.errstate(all="ignore"):
        found = gr.gradient(lambda x: la.norm(x, p))(scale * x)
    assert_close(found, np.sign(x) * (abs(x) / la.norm(x, p)) ** (p - 1))


@pytest.mark.parametrize("p", [None, 1, 3, 0.5, np.inf])
def test_vector_norms_are_flat_at_zero(p):
    assert_close(gr.gradient(lambda x: la.norm(x, p))(np.zeros(2)), np.zeros(2))


@pytest.mark.parametrize("p", ["fro", "nuc", 2, 1])
def test_matrix_norms_are_flat_at_zero(p):
    assert_close(gr.gradient(lambda x: la.norm(x, p))(np.zeros((2, 3))), np.zeros((2, 3)))


def test_squared_norm_has_its_hessian_at_zero():
    assert_close(gr.gradient(along(lambda x: la.norm(x) ** 2, 1.0))(np.zeros(2)), [2, 2])


def test_a_dropped_zero_vector_leaves_the_hessian_finite():
    x = np.array([[0.0, 0], [3, 4]])
    found = gr.gradient(along(lambda x: la.norm(x, axis=1)[1] ** 2, 1.0))(x)
    assert_close(found, [[0, 0], [2, 2]])


@pytest.mark.parametrize(
    "f",
    [
        lambda a: la.slogdet(a).logabsdet,
        la.det,
        la.matrix_norm,
        lambda a: la.cond(a, 1),
        lambda a: la.eigh(a).eigenvectors,
        lambda a: la.svd(a).U,
        lambda a: la.qr(a).Q,
    ],
)
def test_a_dropped_singular_matrix_gives_zero(f):
    found = gr.gradient(lambda a: np.sum(f(a)[1]))(np.stack([np.zeros((3, 3)), WEIGHTS]))
    assert_close(found, [np.zeros((3, 3)), gr.gradient(lambda a: np.sum(f(a)))(WEIGHTS)])


@pytest.mark.parametrize("f", [la.inv, lambda a: la.solve(a, np.ones(3)), la.det])
def test_a_dropped_nan_matrix_gives_zero(f):
    with np.errstate(all="ignore"):
        found = gr.gradient(lambda a: np.sum(f(a)[1]))(np.stack([np.nan * WEIGHTS, WEIGHTS]))
    assert_close(found[0], np.zeros((3, 3)))


@pytest.mark.parametrize("f", [np.exp, np.sin])
def test_a_matrix_function_at_repeated_eigenvalues_raises(f, engine):
    def loss(a):
        w, v = la.eigh(a + a.T)
        return np.sum((v * f(w)) @ v.T * WEIGHTS)

    prepared = gr.prepare(gr.gradient(loss), engine=engine)
    prepared(WEIGHTS)
    for gradient in (gr.gradient(loss), prepared):
        with pytest.raises(gr.NoRuleError, match="repeated eigenvalues"):
            gradient(np.zeros((3, 3)))


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda a: la.eigh(a).eigenvectors[:, 2] ** 2, TIED),
        (lambda a: la.eigh(a).eigenvalues ** 2 @ np.ones(3), TIED),
        (lambda a: np.sum(np.real(la.eigvals(a) ** 3)), TIED),
        (lambda a: la.svd(a).U[:, 0] ** 2, TIED),
        (lambda a: la.norm(a, "nuc"), TIED),
        (lambda a: la.svd(a).Vh[2] ** 2, np.arange(12.0).reshape(4, 3)),
        (lambda a: la.qr(a).R[0], np.array([[1.0, 2, 1], [2, 4, 0], [2, 4, 5], [1, 2, 3]])),
        (la.pinv, ROTATION),
    ],
)
def test_what_is_defined_beside_a_degeneracy(f, a):
    def loss(a):
        return np.sum(f(a) * WEIGHTS[0])

    assert_close(gr.gradient(loss)(a), central_differences(loss, a), 1e-8, noise=1e-9)


def test_tied_values_split_evenly():
    assert_close(gr.gradient(lambda a: la.eigvalsh(a)[0])(np.eye(2)), np.eye(2) / 2)
    assert_close(gr.gradient(lambda a: la.norm(a, 2))(np.eye(2)), np.eye(2) / 2)


def test_small_eigenvalues_are_not_ties():
    w = np.array([1e-20, 1e-18, 1])
    assert_close(gr.gradient(lambda a: np.sum(np.log(la.eigvalsh(a))))(np.diag(w)), np.diag(1 / w))


@pytest.mark.parametrize(
    ("f", "a", "cause"),
    [
        (lambda a: la.svd(a).U, TIED, "repeated or zero"),
        (lambda a: la.eigh(a)[1], TIED, "sqrtm, logm, expm, funm, polar"),
        (lambda a: la.svd(a).U[:, 2], np.vander([1.0, 2, 3, 4], 2), "full_matrices"),
        (lambda a: la.eig(a).eigenvectors, TIED, "repeated"),
        (la.eigvals, np.eye(3, k=1), "full set"),
        (la.eigvals, ROTATION @ (np.eye(3) + np.eye(3, k=1)) @ ROTATION.T, "full set"),
        (lambda a: la.qr(a).Q, np.ones((3, 2)), "dependent"),
        (lambda a: la.qr(a, "complete").Q, np.eye(3, 1), "complete"),
        (lambda a: la.qr(a, "raw")[0], WEIGHTS, "raw"),
        (lambda a: 1j * la.eigh(a).eigenvectors, np.diag([1, 2 + 0j]), "phase"),
        (lambda a: la.norm(a, a[0, 0]), np.eye(2), "tracked ord"),
    ],
)
def test_undefined_derivatives_raise(f, a, cause):
    with pytest.raises(gr.NoRuleError, match=cause):
        gr.gradient(lambda a: np.sum(np.real(f(a))))(a)


def test_a_loose_phase_that_cancels():
    def loss(a):
        v = la.eigh(a).eigenvectors[:, 1]
        return np.real(v[0] * np.conj(v[1]))

    assert_close(gr.gradient(loss)(np.diag([1, 3 + 0j])), [[0, 0], [0.5, 0]])


@pytest.mark.parametrize(
    "f", [la.norm, la.det, la.cholesky, la.pinv, la.svdvals, la.eigvalsh, lambda a: la.qr(a).Q]
)
def test_empty_matrices(f):
    assert gr.gradient(lambda a: np.sum(f(a)))(np.zeros((0, 0))).shape == (0, 0)


@pytest.mark.parametrize("shape", [(4, 0), (0, 4), (2, 0, 0)])
def test_an_empty_svd(shape):
    def f(a):
        return sum(np.sum(part) for part in la.svd(a, full_matrices=False))

    assert gr.gradient(f)(np.zeros(shape)).shape == shape


def test_a_tracked_order_that_is_infinite_is_a_constant():
    found = gr.gradient(lambda x, p: la.norm(x, p), argnums=(0, 1))(np.array([1.0, -2]), np.inf)
    assert_close(found[0], [0, -1])
    assert found[1] == 0


def test_real_if_close_tells_of_an_imaginary_part_that_moves():
    def f(x, y):
        return np.real(np.real_if_close(x[0] + 1j * y * x[1]))

    assert_close(gr.gradient(f)(np.array([1.0, 0]), 0), [1, 0])
    with pytest.warns(gr.DerivativeWarning, match="tolerance"):
        gr.gradient(f)(np.array([1.0, 0]), 1)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "f",
    [
        lambda m: m**2,
        lambda m: la.eigh(m)[1],
        lambda m: la.svd(m).Vh,
        lambda m: la.solve(WEIGHTS, m),
        lambda m: la.multi_dot([m, m, m]),
    ],
)
def test_a_matrix_stays_one(f):
    def loss(a):
        return (f(np.asmatrix(a)) * ROTATION)[0, 1]

    assert_close(gr.value_and_gradient(gr.overdub(loss))(WEIGHTS)[0], loss(WEIGHTS))
