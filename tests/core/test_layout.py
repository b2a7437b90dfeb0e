import itertools

import numpy as np
import pytest
import scipy.linalg

import gradrules as gr

CUBE = np.cos(np.arange(27.0)).reshape(3, 3, 3) + 2
CUBES = [
    CUBE.transpose(order).copy().transpose(np.argsort(order))
    for order in itertools.permutations(range(3))
]
CALLS = {
    "pad": lambda x: np.pad(x, 1),
    "pad by edges": lambda x: np.pad(x, ((0, 0), (0, 0), (2, 1)), "edge"),
    "take": lambda x: np.take(x, [2, 0], 1),
    "repeat": lambda x: np.repeat(x, [1, 2, 1], 2),
    "delete": lambda x: np.delete(x, 1, 0),
    "stack": lambda x: np.stack([x, 2 * x], 1),
    "select": lambda x: np.select([x > 2], [x]),
    "cross": lambda x: np.cross(x, x**2, axis=0),
    "dot": lambda x: np.dot(2.0, x[0]),
    "einsum": lambda x: np.einsum("ijk,jlk->lik", x, x),
    "gradient": lambda x: np.gradient(x)[1],
    "median": lambda x: np.median(x, 1),
    "quantile": lambda x: np.quantile(x, [0.2, 0.7], 1),
    "polyval": lambda x: np.polyval([1.0, 2.0], x),
    "accumulate": lambda x: np.maximum.accumulate(x, 1),
    "cholesky": lambda x: gr.primitive(scipy.linalg.cholesky)(x[0] @ x[0].T + np.eye(3)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_result_lies_as_the_plain_one_does(call):
    def f(x):
        y = call(x)
        return np.concatenate([y.ravel("K"), y.reshape(-1, order="A")])

    prepared = gr.prepare(f, engine="numpy")
    for x in CUBES:
        value, tangent = gr.jvp(f, (x,), (CUBE**2,))
        for found in (value, gr.vjp(f, x)[0], prepared(x)):
            np.testing.assert_allclose(found, f(x), atol=1e-12)
        step = np.zeros_like(x)
        step[...] = 1e-6 * CUBE**2
        np.testing.assert_allclose(tangent, (f(x + step) - f(x - step)) / 2e-6, atol=1e-6)


@pytest.mark.parametrize(
    "backend",
    [
        *(None, gr.Forward(), gr.Forward(5), gr.FiniteDifference(), gr.ComplexStep()),
        *(gr.Sparse(), gr.Sparse(gr.Reverse()), gr.Sparse(gr.FiniteDifference())),
    ],
    ids=repr,
)
@pytest.mark.parametrize("order", "KA")
@pytest.mark.parametrize("x", [CUBES[3], CUBES[5], CUBES[5][::2]], ids=["mixed", "F", "gaps"])
def test_an_argument_keeps_its_layout(x, order, backend):
    def f(x):
        x[0] *= 1.0
        return x.ravel(order) ** 2

    positions = [x.ravel().tolist().index(element) for element in x.ravel(order)]
    expected = np.diag(2 * x.ravel())[positions]
    found = gr.jacobian(f, backend=backend)(x)
    found = found.toarray() if isinstance(backend, gr.Sparse) else found.reshape(x.size, -1)
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize("order", "KA")
@pytest.mark.parametrize(
    "call", [lambda x: x, CALLS["pad"], CALLS["delete"], lambda x: np.insert(x, 1, 0, 1)]
)
def test_a_replay_sees_the_layout_of_a_reversed_argument(call, order):
    def f(x):
        return call(x).ravel(order)

    x, jacobian = CUBES[5][::-1], gr.jacobian(f)
    np.testing.assert_array_equal(gr.prepare(f, engine="numpy")(x), f(x))
    np.testing.assert_array_equal(gr.prepare(jacobian, engine="numpy")(x), jacobian(x))
