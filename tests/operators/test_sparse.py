import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import rosen_hess
from support import assert_close

import gradrules as gr

X = np.random.default_rng(0).uniform(0.5, 1.5, 12)
BAND = np.eye(12) + 2 * np.eye(12, k=3)
unknown = gr.grad(lambda x: (2 * x, lambda g: (2 * g,)))
elementwise = gr.primitive(lambda x: 2 * x)
gr.scalar_rule(of=elementwise)(lambda y, x: 2.0)


def rosenbrock(x):
    return np.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _filled(x):
    y = np.zeros_like(x)
    for i in range(1, 12):
        y[i] = x[i] * x[i - 1]
    np.add.at(y, [0, 0], x[[5, 7]])
    return y


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.diff(x) ** 2,
        lambda x: BAND @ np.sin(x),
        lambda x: np.cumsum(x**2),
        lambda x: np.sum(x.reshape(3, 4) ** 2, axis=1),
        lambda x: np.append(x * x[0], np.sum(x)),
        lambda x: elementwise(x) * np.roll(x, 1),
        _filled,
    ],
)
@pytest.mark.parametrize("inner", [None, gr.Forward(), gr.Reverse(), gr.FiniteDifference()])
def test_the_pattern_is_exact(f, inner):
    found, expected = gr.jacobian(f, backend=gr.Sparse(inner))(X), gr.jacobian(f)(X)
    assert type(found) is scipy.sparse.csr_array
    assert found.nnz == np.count_nonzero(expected)
    assert_close(found.toarray(), expected, 1e-9)


def test_a_rule_of_unknown_structure_is_dense():
    assert gr.jacobian(unknown, backend=gr.Sparse())(X).nnz == 144


def test_a_hessian_takes_a_pass_for_each_colour(engine):
    passes = []

    class Counting(gr.Backend):
        mode = "forward"

        def jvp(self, f, args, tangents):
            passes.append(1)
            return gr.jvp(f, args, tangents)

    backend = gr.Sparse(gr.SecondOrder(Counting(), gr.Reverse()))
    found = gr.hessian(rosenbrock, backend=backend)(X)
    assert (found.nnz, len(passes)) == (34, 3)
    prepared = gr.prepare(gr.hessian(rosenbrock, backend=gr.Sparse()), engine=engine)
    prepared(0 * X)
    assert_close(prepared(X).toarray(), rosen_hess(X))


def test_an_arrowhead_needs_no_dense_work():
    x = np.ones(50_000)
    assert gr.hessian(lambda x: x[0] * np.sum(x**2), backend=gr.Sparse())(x).nnz == 3 * len(x) - 2
    with pytest.raises(gr.GradRulesError, match="not sparse"):
        gr.hessian(lambda x: np.sum(x) ** 2, backend=gr.Sparse())(x)


def test_a_prepared_pattern_holds_wherever_the_guards_do(engine):
    def f(x, weights, order):
        y = np.where(x > 1, x[order], x) * weights
        return y if x[0] > 1 else y[::-1]

    prepared = gr.prepare(gr.jacobian(f, backend=gr.Sparse()), engine=engine)
    order = np.arange(12)
    for args in [(X, 0 * X, order), (X, X, order), (X[::-1], X, order[::-1]), (2 - X, X, order)]:
        assert_close(prepared(*args).toarray(), gr.jacobian(f)(*args))


@pytest.mark.parametrize("inner", [None, gr.Reverse(), gr.FiniteDifference()])
def test_a_supplied_pattern_is_probed(inner):
    def jacobian(pattern):
        return gr.jacobian(lambda x: BAND @ x**2, backend=gr.Sparse(inner, pattern))(X)

    assert_close(jacobian(scipy.sparse.coo_matrix(BAND)).toarray(), 2 * BAND * X, 1e-9)
    with pytest.raises(gr.GradRulesError, match="misses an entry"):
        jacobian(np.eye(12))
    with pytest.raises(gr.GradRulesError, match="has shape"):
        jacobian(np.eye(3))


def test_constant_entries_under_prepare(engine):
    prepared = gr.prepare(gr.jacobian(np.diff, backend=gr.Sparse()), engine=engine)
    assert_close(prepared(X).toarray(), np.diff(np.eye(12), axis=0))


def test_differences_keep_the_scale_of_x():
    found = gr.jacobian(np.log, backend=gr.Sparse(gr.FiniteDifference()))(1e-6 * X)
    assert_close(found.diagonal(), 1e6 / X, 1e-9)


def test_a_large_row_does_not_blind_the_probe():
    with pytest.raises(gr.GradRulesError, match="misses an entry in row 1"):
        gr.jacobian(lambda x: [1e14 * x[0], x[0] + x[1]], backend=gr.Sparse(None, np.eye(2)))(X[:2])
