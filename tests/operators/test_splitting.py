"""Second derivatives at repeated eigenvalues and singular values."""

import numpy as np
import pytest
from numpy import linalg as la
from support import assert_close

import gradrules as gr

RNG = np.random.default_rng(0)
TURN = la.qr(RNG.normal(size=(4, 4))).Q
DIRECTIONS = RNG.normal(size=(2, 4, 4))
ZERO, AWAY = np.zeros(2), np.array([0.05, 0.02])
FORWARD, REVERSE = gr.Forward(), gr.Reverse()
MODES = [gr.SecondOrder(a, b) for a in (FORWARD, REVERSE) for b in (FORWARD, REVERSE)]


def matrix(x, spectrum=(1, 1, 1, 3), twist=0):
    change = np.tensordot(x, DIRECTIONS + twist * DIRECTIONS[::-1], 1)
    return (TURN * spectrum) @ TURN.T + change + np.conjugate(change.T)


def tall(x):
    return 2 * TURN[:, :3] + np.tensordot(x, DIRECTIONS, 1)[:, :3]


def stack(x):
    return np.stack([matrix(x, (1, 1, 2, 2)), matrix(x * x + x, (1, 2, 3, 4))])


def softly_largest(w):
    return np.max(w) + np.log(np.sum(np.exp(w - np.max(w))))


PAIRS = {
    "sum": (lambda x: np.sum(np.log(la.eigvalsh(matrix(x)))), lambda x: la.slogdet(matrix(x))[1]),
    "product": (
        lambda x: x[0] * np.sin(np.prod(la.eigh(matrix(x, twist=1j), "U")[0])),
        lambda x: x[0] * np.sin(la.det(matrix(x, twist=1j)).real),
    ),
    "stack": (
        lambda x: np.prod(np.sum(la.eigvalsh(stack(x)) ** 3, axis=-1)),
        lambda x: np.prod(la.trace(la.matrix_power(stack(x), 3))),
    ),
    "singular": (
        lambda x: np.sum(la.svdvals(tall(x)) ** 4) + np.prod(la.svd(tall(x).T)[1]),
        lambda x: np.sum((tall(x).T @ tall(x)) ** 2) + np.sqrt(la.det(tall(x).T @ tall(x))),
    ),
    "zero": (
        lambda x: np.sum(la.eigvalsh(matrix(x, 0)) ** 2),
        lambda x: np.sum(matrix(x, 0) ** 2),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_symmetric_function_has_its_hessian(name):
    f, smooth = PAIRS[name]
    for backend in MODES if name == "sum" else MODES[:1] + [None]:
        assert_close(gr.hessian(f, backend=backend)(ZERO), gr.hessian(smooth)(ZERO), 1e-10)


def test_a_replay_meets_a_tie_and_leaves_it():
    f, smooth = PAIRS["sum"]
    prepared = gr.prepare(gr.hvp(f), engine="numpy")
    for x in (AWAY, ZERO, -AWAY, ZERO):
        assert_close(prepared(x, AWAY), gr.hvp(smooth)(x, AWAY), 1e-10)


def test_a_tie_in_a_compiled_loop():
    def f(x):
        total = 0.0
        for k in range(1, 5):
            total += np.sum(la.eigvalsh(matrix(x / k)) ** 3)
        return total

    def smooth(x):
        return sum(np.trace(la.matrix_power(matrix(x / k), 3)) for k in range(1, 5))

    prepared = gr.prepare(gr.hvp(f), engine="numpy")
    for x in (AWAY, ZERO):
        assert_close(prepared(x, AWAY), gr.hvp(smooth)(x, AWAY), 1e-10)


def test_several_results_with_aux_and_a_closure():
    def slopes(y, values):
        def f(x):
            w = values(matrix(x + y))
            return w, (w, "kept")

        found, (_, kept) = gr.jacobian(f, has_aux=True)(ZERO)
        assert kept == "kept"
        return found

    def by_values(a):
        return np.stack([np.sum(la.eigvalsh(a) ** k) for k in (2, 3)])

    def by_traces(a):
        return np.stack([np.trace(la.matrix_power(a, k)) for k in (2, 3)])

    assert_close(*(gr.jacobian(slopes)(ZERO, f) for f in (by_values, by_traces)), 1e-10)


def test_a_simple_eigenvalue_beside_a_tie_and_a_maximum_that_cancels():
    for use in (lambda w: w[3], softly_largest):
        f = lambda x, use=use: use(la.eigvalsh(matrix(x)))  # noqa: E731
        slope = (gr.gradient(f)(1e-4 * AWAY) - gr.gradient(f)(-1e-4 * AWAY)) / 2e-4
        assert_close(gr.hvp(f)(ZERO, AWAY), slope, 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: la.eigvalsh(matrix(x))[0],
        lambda x: np.diff(la.eigvalsh(matrix(x)))[0] ** 2,
        lambda x: x[0] * la.eigvalsh(matrix(x))[0],
        lambda x: np.prod(np.diff(la.eigvalsh(matrix(x, (1, 1, 2, 2))))[::2]),
        lambda x: la.eigvalsh(matrix(x)) @ la.eigvalsh(matrix(x[::-1])),
        lambda x: la.svdvals(tall(x))[0],
    ],
)
def test_an_unsymmetric_function_is_refused(f):
    with pytest.raises(gr.NoRuleError, match=r"(?s)all of them alike.*test_splitting"):
        gr.hessian(f)(ZERO)


def test_a_kink_in_the_tied_values_is_told():
    with pytest.warns(gr.DerivativeWarning, match="kink"):
        gr.hessian(lambda x: np.max(la.eigvalsh(np.diag(1 + x))))(ZERO)


def test_a_third_derivative_is_refused():
    with pytest.raises(gr.NoRuleError, match="repeated eigenvalues"):
        gr.jacobian(gr.hessian(PAIRS["sum"][0]))(ZERO)


def test_a_function_that_cannot_be_run_again():
    def writing(x):
        x *= 2
        return PAIRS["sum"][0](x)

    with pytest.raises(gr.NoRuleError, match="Write to a copy"):
        gr.hessian(writing)(ZERO)
    with pytest.warns(gr.DerivativeWarning, match="did something else"):
        gr.hessian(lambda x: RNG.normal() * PAIRS["sum"][0](x))(ZERO)


def test_ties_in_some_members_of_a_batch():
    shifts = np.outer([0, 1, 2, 0, 3, 4, 5], AWAY)

    def total(f):
        return lambda x: np.sum(gr.vmap(f)(x + shifts))

    f, smooth = map(total, PAIRS["sum"])
    assert_close(gr.hvp(f)(ZERO, AWAY), gr.hvp(smooth)(ZERO, AWAY), 1e-10)
    with pytest.raises(gr.NoRuleError, match="all of them alike"):
        gr.hvp(total(lambda x: la.eigvalsh(matrix(x))[0]))(ZERO, AWAY)
