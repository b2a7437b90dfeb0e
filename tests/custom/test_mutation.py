import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from c_routines import X, check_every_way, check_second_order, library
from scipy.linalg import blas
from support import assert_close

import gradrules as gr
from gradrules.errors import ArgumentError


@gr.grad(mutates="y")
def in_c(a, x, y):
    library().axpy(a, x, y, len(x))
    return None, lambda g, gy: (gy @ x, a * gy, gy)


@gr.grad(mutates="y")
def in_numpy(a, x, y):
    y += a * x
    return y, lambda g, gy: (gy @ x, a * gy, gy)


@gr.primitive(mutates="y")
def declared(a, x, y):
    library().axpy(a, x, y, len(x))


@gr.grad(of=declared)
def declared_rule(a, x, out):
    return declared(a, x, out), lambda g, gy: (gy @ x, a * gy, gy)


@gr.grad(mode="forward", mutates="y")
def pushed(a, x, y):
    y += a * x
    return None, lambda da, dx, dy: (None, dy + da * x + a * dx)


def plain(a, x, y):
    y += a * x


differenced = gr.primitive(lambda a, x, y: plain(a, x, y), mutates="y")
gr.grad_from_rule(of=differenced, rule=gr.finite_difference_rule())(lambda a, x, y: ...)


def whole(axpy, x):
    y = np.sin(x)
    before, view = y @ y, y[1:]
    axpy(x[0], x**2, y)
    return before + np.sum(y**3) + view[0]


def through_views(axpy, x):
    table = np.outer(x, x) + np.sin(x)
    for i in range(2):
        axpy(table[i, 0] * 1, table[:, i], table[:, i + 1])
    axpy(2.0, x[:2], y=table.T[0, ::-2])
    return np.sum(np.sin(table))


def into_zeros(axpy, x):
    y = np.zeros_like(x)
    axpy(0 * x[0], x, y)
    axpy(3.0, np.arange(3.0), y)
    axpy(x[1], np.exp(x), y)
    return y @ y


def into_a_plain_array(axpy, x):
    y = np.ones(4)
    axpy(x[1], np.exp(x), y[1:])
    return y @ y


PROGRAMS = [whole, through_views, into_zeros, gr.overdub(into_a_plain_array)]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("axpy", [in_c, in_numpy, declared, pushed, differenced])
def test_first_derivatives(program, axpy):
    check_every_way(lambda x: program(axpy, x), reference=lambda x: program(plain, x))


@pytest.mark.parametrize("program", PROGRAMS[:3])
@pytest.mark.parametrize("axpy", [in_numpy, declared, pushed])
def test_second_derivatives(program, axpy):
    check_second_order(lambda x: program(axpy, x), lambda x: program(plain, x))


@pytest.mark.parametrize("program", [*PROGRAMS[:3], into_a_plain_array])
@pytest.mark.parametrize("axpy", [in_c, in_numpy, declared])
def test_values(program, axpy, engine):
    prepared = gr.prepare(lambda x: program(axpy, x), engine=engine)
    for x in (X, X + 1, 0 * X):
        assert_close(program(axpy, x), program(plain, x))
        assert_close(prepared(x), program(plain, x))
    assert "guards: none" in prepared.explain(X)


def test_other_transformations():
    f, expected = lambda x: whole(declared, x), gr.gradient(lambda x: whole(plain, x))(X)
    assert_close(gr.gradient(gr.checkpoint(f))(X), expected)
    assert_close(gr.gradient(gr.trace(f, X + 1))(X), expected)
    assert_close(gr.trace(gr.gradient(f), X + 1)(X), expected)
    assert_close(
        gr.jacobian(lambda x: f(x) * np.ones(2), backend=gr.Sparse())(X).toarray()[1], expected
    )


@pytest.mark.parametrize("name", ["declared", "local"])
def test_pickling(name):
    cloudpickle = pytest.importorskip("cloudpickle")

    @gr.grad(mutates="y")
    def local(a, x, y):
        y += a * x
        return None, lambda g, gy: (gy @ x, a * gy, gy)

    axpy = pickle.loads(cloudpickle.dumps(local if name == "local" else declared))
    assert_close(*[gr.gradient(lambda x, f=f: whole(f, x))(X) for f in (axpy, plain)])


def test_two_arrays_that_are_also_the_value():
    seen = []

    @gr.grad(mutates=("x", "y"))
    def rotate(x, y):
        def pullback(g, gx, gy):
            seen.append(g)
            return 0.6 * gx - 0.8 * gy, 0.8 * gx + 0.6 * gy

        return blas.drot(x, y, 0.6, 0.8, overwrite_x=True, overwrite_y=True), pullback

    def f(x):
        a, b = np.sin(x), x**2
        c, d = rotate(a, b)
        assert c is a and d is b
        c *= 2
        return a @ np.exp(b)

    check_every_way(f)
    assert seen[0] == (None, None)


def test_a_value_beside_a_container_and_integers():
    @dataclass
    class State:
        u: np.ndarray
        steps: np.ndarray

    @gr.grad(mutates="state")
    def advance(state, k):
        old = state.u.copy()
        state.u *= k
        state.steps += 1
        return old.sum(), lambda g, gs: (State(g + k * gs.u, None), gs.u @ old)

    def f(x):
        state = State(np.sin(x), np.zeros(1, int))
        total = advance(state, x[0]) * advance(state, x[1])
        return total + state.steps[0] * state.u[2]

    check_every_way(f)


def test_an_output_that_is_optional():
    @gr.grad(mutates="out")
    def square(x, out=None):
        return np.multiply(x, x, out=out), lambda g, go: (2 * x * (go if g is None else g), None)

    def f(x):
        out = np.empty_like(x)
        square(x, out)
        return square(out) @ x

    check_every_way(f)


@pytest.mark.parametrize("mutates", ["y", 2])
def test_a_function_with_no_signature(mutates):
    axpy = gr.primitive(library()["axpy"], mutates=mutates)
    axpy.argtypes, axpy.restype = library().axpy.argtypes, None
    gr.grad(of=axpy)(
        lambda a, x, y, n: (axpy(a, x, y, n), lambda g, gy: (gy @ x, a * gy, gy, None))
    )
    check_every_way(lambda x: whole(lambda *args: axpy(*args, 3), x))


def test_scratch_and_inputs(engine):
    def f(x, y):
        declared(2.0, x, y)
        return y @ y

    assert gr.prepare(f, engine=engine)(X, gr.Scratch(np.zeros(3))) == pytest.approx(4 * X @ X)
    with pytest.raises(ArgumentError, match="Scratch"):
        gr.prepare(f, engine=engine)(X, np.zeros(3))
    y = np.ones(3)
    assert_close(gr.gradient(f, 1)(X, y), 2 * (1 + 2 * X))
    assert y.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda y: declared(1.0, y, y), ArgumentError, "shares its memory"),
        (lambda y: declared(1.0, y[:2], y[1:]), ArgumentError, "shares its memory"),
        (lambda y: declared(1.0, y, np.zeros(3)), gr.EscapeError, "np.zeros_like"),
        (lambda y: declared(1.0, y, object()), ArgumentError, "not a object"),
        (lambda y: declared(1.0, y, np.asarray(2 * y)), ArgumentError, "object array"),
    ],
)
def test_calls_that_are_refused(call, error, text):
    with pytest.raises(error, match=text):
        gr.gradient(lambda x: call(np.sin(x)) or 0.0)(X)


@pytest.mark.parametrize(
    ("declare", "text"),
    [
        (lambda: gr.primitive(lambda x, y: None, mutates="z"), "parameters of .* are x, y"),
        (lambda: gr.primitive(lambda x, y: None, mutates=2), "parameters of .* are x, y"),
        (lambda: gr.primitive(lambda x, y: None, mutates=("y", 1)), "twice"),
        (lambda: gr.primitive(lambda x, y: None, mutates=True), "name or position"),
        (lambda: gr.primitive(np.add, mutates="out"), "ufuncs"),
        (lambda: gr.grad(of=declared, mutates="x")(lambda a, x, y: None), "mutate y, not x"),
    ],
)
def test_declarations_that_are_refused(declare, text, numpy_rules_restored):
    with pytest.raises(gr.SignatureError, match=text):
        declare()


def test_a_pushforward_must_give_each_tangent():
    @gr.grad(mode="forward", mutates="y")
    def double(y):
        y *= 2
        return None, lambda dy: 2 * dy

    with pytest.raises(gr.TangentError, match="the value, the final y"):
        gr.jvp(lambda x: double(2 * x), (X,), (X,))


def test_a_view_of_a_mutated_array_is_not_returned_as_a_copy():
    @gr.grad(mutates="y")
    def doubled(y, part):
        y *= 2
        return y[part], lambda g, gy: (2 * gy, None)

    def f(x, part):
        y = np.sin(x)
        doubled(y, part)[0] = 0
        return np.sum(y)

    assert_close(gr.gradient(lambda x: f(x, slice(None)))(X), 2 * np.cos(X) * [0, 1, 1])
    with pytest.raises(ArgumentError, match="returns a view of an array that it mutates"):
        gr.gradient(lambda x: f(x, slice(2)))(X)
