import itertools
import math

import numpy as np
import pytest
from scipy import integrate, optimize
from support import assert_close

import gradrules as gr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.array([0.5, 1.5, 2.0])
BACKENDS = [None, gr.Reverse(), gr.Forward(), gr.Forward(2), gr.FiniteDifference()]
MODES = [gr.Reverse(), gr.Forward()]


@pytest.mark.parametrize("backend", [*BACKENDS, gr.ComplexStep()])
def test_containers_argnums_and_aux(backend):
    def f(a, name, p):
        return {"y": a * p["w"], "list": [np.sum(p["w"]), 0], "name": name}, a * 2

    operator = gr.value_and_jacobian(f, (0, 2), has_aux=True, backend=backend)
    (value, aux), found = operator(3.0, "text", {"w": X, "n": 4})
    assert (aux, value["name"], found["name"], found["y"][1]["n"]) == (6, "text", None, None)
    assert_close(found["y"][0], X, 1e-10)
    assert_close(found["y"][1]["w"], 3 * np.eye(3), 1e-10)
    assert_close([row[1]["w"] for row in found["list"]], [[1, 1, 1], [0, 0, 0]], 1e-10)
    hessian, aux = gr.hessian(lambda x: (x**3, x), has_aux=True, backend=backend)(2.0)
    assert_close([hessian, aux], [12, 2], 1e-7)


@pytest.mark.parametrize("backend", BACKENDS)
def test_complex_jacobians(backend):
    z = X + 1j

    def jacobian(f, x):
        return gr.jacobian(f, backend=backend)(x)

    assert_close(jacobian(lambda x: np.exp(1j * x), X), np.diag(1j * np.exp(1j * X)), 1e-10)
    assert_close(jacobian(lambda z: np.abs(z) ** 2, z), np.diag(2 * z), 1e-10)
    assert_close(jacobian(lambda z: z**2, z), np.diag(2 * z), 1e-10)
    assert_close(gr.vjp(np.square, z, backend=backend)[1](z)[0], 2 * abs(z) ** 2 + 0j, 1e-10)
    assert_close(gr.jvp(np.conj, (z,), (z,), backend=backend)[1], z.conj(), 1e-10)
    with pytest.raises(gr.GradRulesError, match="not holomorphic"):
        jacobian(np.conj, z)


def test_an_infinite_entry_does_not_hide_a_conjugate():
    jacobian = gr.jacobian(lambda z: np.stack([z[0] * np.inf, np.conj(z[1])]))
    with np.errstate(invalid="ignore"), pytest.raises(gr.GradRulesError, match="not holomorphic"):
        jacobian(np.array([1j, 2j]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_dtypes_and_empty_arrays(backend):
    assert gr.jacobian(lambda x: x * X, backend=backend)(X.astype("f")).dtype == np.float32
    assert gr.jacobian(lambda x: X + np.sum(x), backend=backend)(X[:0]).shape == (3, 0)
    assert gr.jacobian(lambda x: x[:0], backend=backend)(X).shape == (0, 3)
    assert gr.gradient(lambda x: 5, backend=backend)(X).tolist() == [0, 0, 0]


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=3)))
def test_modes_nest_in_any_order(modes, engine):
    f = lambda x: np.sum(np.sin(x)) * x[0]  # noqa: E731
    for mode in modes:
        f = gr.jacobian(f, backend=mode)
    expected = np.zeros((3, 3, 3))
    for i in range(3):
        expected[i, i, i] -= X[0] * np.cos(X[i])
        for index in [(0, i, i), (i, 0, i), (i, i, 0)]:
            expected[index] -= np.sin(X[i])
    prepared = gr.prepare(f, engine=engine)
    prepared(2 * X)
    assert_close(f(X), expected)
    assert_close(prepared.into(np.empty((3, 3, 3)), X), expected)


def test_forward_levels_are_not_confused():
    assert gr.derivative(lambda x: x * gr.derivative(lambda y: x + y)(1.0))(1.0) == 1


def test_the_mode_is_chosen_from_the_sizes_and_chunks_are_passes():
    calls = []
    f = gr.grad(lambda x: (x, lambda g: (3 * g,)))
    gr.grad(of=f, mode="forward")(lambda x: (x, lambda t: 5 * t))
    assert gr.jacobian(lambda x: f(x)[:2])(X)[0, 0] == 3
    assert gr.jacobian(lambda x: np.tile(f(x), 2))(X)[0, 0] == 5
    for chunk, passes in [(None, 1), (4, 3), (1, 10)]:
        calls.clear()
        gr.gradient(lambda x: calls.append(1) or x @ x, backend=gr.Forward(chunk))(np.ones(10))
        assert len(calls) == passes


@pytest.mark.parametrize("backend", [None, *MODES, gr.Sparse()])
def test_an_infinite_partial_spoils_only_its_own_entry(backend, engine):
    jacobian = gr.jacobian(np.sqrt, backend=backend)
    for f in (jacobian, gr.prepare(jacobian, engine=engine)):
        f(X[:2])
        found = f(np.array([0.0, 4.0]))
        found = found.toarray() if isinstance(backend, gr.Sparse) else found
        assert found.tolist() == [[np.inf, 0], [0, 0.25]]


def test_forward_mode_at_repeated_eigenvalues():
    tangent = (np.array([[1.0, 2.0], [2.0, 5.0]]),)
    assert gr.jvp(lambda a: np.sum(np.linalg.eigh(a)[0]), (np.eye(2),), tangent)[1] == 6
    with pytest.raises(gr.NoRuleError):
        gr.jvp(lambda a: np.linalg.eigh(a)[1], (np.eye(2),), tangent)


def test_scipy_takes_the_results_as_they_are():
    def rosenbrock(x, k):
        return np.sum(k * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def residuals(x, k):
        return [k * (x[1] - x[0] ** 2), 1 - x[0]]

    for second in ({"hess": gr.hessian(rosenbrock)}, {"hessp": gr.prepare(gr.hvp(rosenbrock))}):
        options = {"method": "trust-ncg", "jac": gr.gradient(rosenbrock), "tol": 1e-10}
        assert_close(
            optimize.minimize(rosenbrock, X, (100.0,), **options, **second).x, X * 0 + 1, 1e-8
        )
    for solve in (optimize.least_squares, optimize.root):
        assert_close(
            solve(residuals, X[:2], args=(10,), jac=gr.jacobian(residuals)).x, [1, 1], 1e-8
        )

    def rates(t, y):
        return [-1000 * y[0] + y[1], -y[1], 0]

    for backend in (None, gr.Sparse()):
        jacobian = gr.jacobian(rates, 1, backend=backend)
        solved = integrate.solve_ivp(rates, (0, 1), X, "Radau", jac=jacobian, rtol=1e-8, atol=1e-10)
        assert solved.njev > 0
        assert_close(solved.y[1, -1], X[1] / math.e, 1e-7)


def test_value_backends_see_no_rules_and_keep_their_accuracy_at_any_scale():
    f = gr.grad(lambda x: (np.log(x), lambda g: (3 * g,)))
    for backend, x in itertools.product([gr.FiniteDifference(), gr.ComplexStep()], [1e-6, 1, 1e6]):
        assert_close(gr.derivative(f, backend=backend)(x), 1 / x, 1e-9)
    assert_close(gr.derivative(np.exp, backend=gr.FiniteDifference())(1e-12), 1.0, 1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gr.jvp(np.sin, (X,), (X[:2],)), r"tangents\[0\] must .* shape \(3,\)"),
        (lambda: gr.jvp(np.sin, (X,), (X, X)), "2 tangents for 1 argument"),
        (lambda: gr.jvp(np.sin, X, X), "as tuples"),
        (lambda: gr.jvp(len, ({"a": X},), ({"b": X},)), r"must be a dict with the parts"),
        (lambda: gr.hvp(np.sum)(X, 1.0), r"v must .* shape \(3,\)"),
        (lambda: gr.jacobian(np.sin, -2)(X), "out of range"),
        (lambda: gr.derivative(np.sin)(X), "in a scalar"),
        (lambda: gr.hessian(np.sin)(X), "real scalar"),
        (lambda: gr.gradient(np.sin, backend=gr.Forward())(X), "real scalar"),
        (lambda: gr.jacobian(np.sin)(np.zeros(10**6)), "Sparse.*hvp"),
        (lambda: gr.jacobian(np.sin, backend=gr.Forward())(np.zeros(10**6)), "Sparse.*hvp"),
        (lambda: gr.jacobian(np.sin, backend=gr.Reverse())(np.zeros(10**6)), "Sparse.*hvp"),
        (lambda: gr.hessian(np.sum)(np.zeros(10**6)), "Sparse.*hvp"),
        (lambda: gr.gradient(np.sum, backend=gr.Forward), "an instance"),
        (lambda: gr.Forward(0), "positive"),
        (lambda: gr.derivative(lambda x: x * abs(x), backend=gr.ComplexStep())(1.0), "analytic"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gr.GradRulesError, match=message) as caught:
        call()
    assert "test_api.py" in str(caught.value)
