"""Functions and objects that reach tracked values, as arguments of solvers and of rules."""

import dataclasses
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np
import pydantic
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import integrate, optimize
from scipy.sparse.linalg import LinearOperator, aslinearoperator, gmres

import gradrules as gr

X = np.array([0.5, 0.3, 0.7])
M = np.array([[3.0, 1, 0], [1, 4, 1], [0, 2, 5]])
SCALE = None


class Line:
    def __init__(self, x):
        self.x = x

    def __call__(self, y):
        return self.at(y)

    def at(self, y):
        return self.x[0] * np.cos(y) + self.x[1]


class Owner(Line):
    def __del__(self):
        """It may own a resource, so it cannot be copied."""


@dataclasses.dataclass
class Fields:
    x: object

    def __call__(self, y):
        return self.x[0] * np.cos(y) + self.x[1]


class Private(pydantic.BaseModel):
    _x: object = None

    def at(self, y):
        return self._x[0] * np.cos(y) + self._x[1]


def line(y, x):
    return x[0] * np.cos(y) + x[1]


def by_global(x):
    global SCALE
    SCALE = x
    return lambda y: line(y, SCALE)


def by_class(x):
    class Local:
        a = x[0]

        def __call__(self, y):
            return self.a * np.cos(y) + x[1]

    return Local()


def by_module(x):
    module = ModuleType("settings")
    module.x = x
    return lambda y: line(y, module.x)


def by_private(x):
    model = Private()
    model._x = x
    return model.at


def by_containers(x):
    held = SimpleNamespace(all={"a": [x[0]], "b": (x[1],)})
    held.self = held
    return lambda y: held.self.all["a"][0] * np.cos(y) + held.all["b"][0]


def by_objects(x):
    held = np.array([x[0], x[1]])
    return lambda y: line(y, held)


def by_sparse(x):
    A = gr.overdub(lambda x: sp.csr_array(sp.diags_array(x)))(x)
    return lambda y: line(y, A @ np.ones(3))


WAYS = {
    "closure": lambda x: lambda y: line(y, x),
    "default": lambda x: lambda y, p=x[0], *, q=x[1]: p * np.cos(y) + q,
    "partial": lambda x: functools.partial(line, x=x),
    "method": lambda x: Line(x).at,
    "callable": Line,
    "owner": Owner,
    "dataclass": Fields,
    "global": by_global,
    "class": by_class,
    "module": by_module,
    "private": by_private,
    "containers": by_containers,
    "objects": by_objects,
    "sparse": by_sparse,
}
each_way = pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)


@gr.grad_from_rule(rule=gr.implicit_rule(lambda y, step, start=1.0: step(y) - y))
def fixed_point(step, start=1.0):
    y = start
    for _ in range(60):
        y = float(step(y))
    return y


def unrolled(x):
    y = 1.0
    for _ in range(60):
        y = line(y, x)
    return y


def check(f, reference, x=X, prepared=True):
    for backend in (gr.Reverse(), gr.Forward()):
        assert_allclose(gr.gradient(f, backend=backend)(x), gr.gradient(reference)(x), 1e-8)
    assert_allclose(gr.hessian(f)(x), gr.hessian(reference)(x), 1e-7, 1e-12)
    if prepared:
        fast = gr.prepare(gr.gradient(f))
        for point in (x, x + 0.1, x - 0.1):
            assert_allclose(fast(point), gr.gradient(reference)(point), 1e-8)


@each_way
def test_converted_function_takes_other_values(make):
    def f(x):
        g, values = gr.closure_convert(make(x), 1.0)
        assert g(0.0, *map(gr.stop_gradient, values)) == gr.stop_gradient(x[0] + x[1])
        return g(2.0, *[value**2 for value in values])

    check(f, lambda x: line(2.0, x**2), prepared=False)


@each_way
def test_solver(make):
    check(lambda x: fixed_point(make(x)), unrolled)


@each_way
def test_built_in_solvers(make):
    def root(x):
        step = make(x)
        return optimize.brentq(lambda y: step(y) - y, 0, 2, xtol=1e-14)

    assert_allclose(gr.gradient(gr.overdub(root))(X), gr.gradient(unrolled)(X), 1e-8)
    area = gr.overdub(lambda x: integrate.quad(make(x), 0, 1)[0])
    assert_allclose(gr.gradient(area)(X), [np.sin(1), 1, 0])


def test_array_that_overdub_filled():
    @gr.overdub
    def f(x):
        p = np.zeros(2)
        p[0], p[1] = x[0], x[1]
        g, values = gr.closure_convert(lambda y: line(y, p))
        return fixed_point(lambda y: line(y, p)) + g(2.0, *[2 * v for v in values])

    check(f, lambda x: unrolled(x) + line(2.0, 2 * x))


def test_third_derivative():
    def third(f):
        return gr.derivative(gr.derivative(gr.derivative(lambda t: f(t * X))))(1.0)

    assert_allclose(third(lambda x: fixed_point(lambda y: line(y, x))), third(unrolled), 1e-8)


def test_values_of_two_levels():
    def mixed(solve):
        return gr.derivative(lambda a: gr.derivative(lambda b: solve(a, b))(0.3))(0.5)

    found = mixed(lambda a, b: fixed_point(lambda y: a * np.cos(y) + b, start=a))
    assert_allclose(found, mixed(lambda a, b: unrolled([a, b])))


def test_solver_inside_a_solver():
    def f(x):
        return fixed_point(lambda y: 0.3 * fixed_point(lambda z: line(z, x) * np.cos(y)))

    want = gr.gradient(f, backend=gr.FiniteDifference())(X)
    assert_allclose(gr.gradient(f)(X), want, 1e-6, 1e-9)


def test_loop_variables_and_buffers_are_those_of_the_call():
    def f(x):
        total, shift = 0, np.zeros(3)
        for i in range(3):
            shift[:] = 0.1 * i
            total = total + fixed_point(lambda y: line(y, x / (i + 1) + shift))  # noqa: B023
        return total

    check(f, lambda x: sum(unrolled(x / (i + 1) + 0.1 * i) for i in range(3)))


def test_solve_fills_logs_and_counters_once():
    log, calls = [], 0

    def f(x):
        def step(y):
            nonlocal calls
            calls += 1
            log.append(y)
            return line(y, x)

        return fixed_point(step)

    gr.gradient(f)(X)
    assert (calls, len(log)) == (60, 60)


def test_values_in_a_log_do_not_count():
    log = []

    def f(x):
        log.append(2 * x)
        g, values = gr.closure_convert(lambda y: (log.append(y), y * x[0])[1])
        assert len(values) == 1
        return g(3.0, *values)

    assert_allclose(gr.gradient(f)(X), [3, 0, 0])
    assert log[1:] == [3]


def test_function_with_no_tracked_values_is_itself():
    assert gr.closure_convert(np.sin, 1.0) == (np.sin, [])


def test_own_rule_with_a_converted_function():
    @gr.grad
    def twice(g, y, *values):
        value, pullback = gr.vjp(lambda y, *v: g(g(y, *v), *v), y, *values)
        return value, lambda t: (None, *pullback(t))

    def f(x):
        g, values = gr.closure_convert(lambda y: line(y, x), 1.0)
        return twice(g, x[2], *values)

    check(f, lambda x: line(line(x[2], x), x))


@pytest.mark.parametrize("make", [WAYS["closure"], by_class])
def test_threads_share_a_converted_function(make):
    found = []

    def keep(x):
        found.extend(gr.closure_convert(make(x)))
        found[1] = gr.stop_gradient(found[1])
        return x[0]

    gr.gradient(keep)(X)
    g, values = found
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda k: g(0.0, *[k * v for v in values]), range(300)))
    finally:
        sys.setswitchinterval(interval)
    assert_allclose(results, 0.8 * np.arange(300))


def test_converted_function_calls_itself():
    def f(x):
        def power(n, again):
            return 1.0 if n == 0 else again(n - 1) * x[0]

        g, values = gr.closure_convert(power)

        def at(n):
            return g(n, at, *[(n + 1) * v for v in values])

        return at(2)

    assert_allclose(gr.gradient(f)(X), [6, 0, 0])


def test_prepared_solver_follows_what_its_function_reads():
    settings = SimpleNamespace(shift=0.0)
    fast = gr.prepare(
        gr.gradient(lambda x: fixed_point(lambda y: line(y, x) + settings.shift)), changes="follow"
    )
    for settings.shift in (0.0, 0.1, 0.2):
        assert_allclose(fast(X), gr.gradient(unrolled)(X + np.array([0, settings.shift, 0])))


def test_prepared_solver_is_traced_once():
    calls = []
    fast = gr.prepare(lambda x: (calls.append(0), fixed_point(Line(x)))[1], changes="ignore")
    assert_allclose([fast(X), fast(X / 2), fast(X / 3)], [unrolled(X / k) for k in (1, 2, 3)])
    assert len(calls) == 1


def test_what_cannot_be_rebuilt_is_told():
    class Table(dict):
        pass

    def f(x):
        table = Table(a=x)
        return gr.closure_convert(lambda y: table["a"] * y)

    with pytest.raises(gr.EscapeError, match="in a Table"):
        gr.gradient(f)(1.0)


@gr.grad_from_rule(rule=gr.implicit_rule(lambda u, A, b: A @ u - b))
def solve(A: LinearOperator, b):
    return gmres(A, b, rtol=1e-13)[0]


class Shifted(LinearOperator):
    def __init__(self, x):
        super().__init__(float, (3, 3))
        self.x = x

    def _matvec(self, v):
        return M @ v + self.x * v


def local_subclass(x):
    class Local(LinearOperator):
        def _matvec(self, v):
            return M @ v + x * v

    return Local(float, (3, 3))


def diagonal(x):
    return LinearOperator((3, 3), lambda v: x * v, rmatvec=lambda v: x * v)


OPERATORS = {
    "lambda": lambda x: LinearOperator((3, 3), matvec=lambda v: M @ v + x * v),
    "typed": lambda x: LinearOperator((3, 3), matvec=lambda v: M @ v + x * v, dtype=float),
    "dense": lambda x: aslinearoperator(M + np.diag(x)),
    "sparse": lambda x: aslinearoperator(gr.overdub(lambda: sp.csr_array(M) + sp.diags_array(x))()),
    "subclass": Shifted,
    "local": local_subclass,
    "sum": lambda x: aslinearoperator(sp.csr_array(M)) + diagonal(x),
    "product": lambda x: diagonal(np.sqrt(x)) @ diagonal(np.sqrt(x)).T + aslinearoperator(M),
    "scaled": lambda x: x[0] * diagonal(x / x[0]).H + aslinearoperator(M),
    "power": lambda x: diagonal(np.sqrt(x)) ** 2 + aslinearoperator(M),
    "transposed": lambda x: aslinearoperator(M.T + np.diag(x)).T,
}


@pytest.mark.parametrize("wrap", [lambda f: f, gr.overdub], ids=["plain", "overdub"])
@pytest.mark.parametrize("make", OPERATORS.values(), ids=OPERATORS)
def test_linear_operator(make, wrap):
    f = wrap(lambda x: np.sum(solve(make(x), np.sin(x)) ** 2))
    check(f, lambda x: np.sum(np.linalg.solve(M + np.diag(x), np.sin(x)) ** 2))


def test_plain_linear_operator_with_a_tracked_right_side():
    A = aslinearoperator(sp.csr_array(M))
    check(lambda x: np.sum(solve(A, x) ** 2), lambda x: np.sum(np.linalg.solve(M, x) ** 2))
