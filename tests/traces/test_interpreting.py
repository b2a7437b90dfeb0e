import operator

import numpy as np
import pytest

import gradrules as gr

X = np.array([0.3, -0.7, 1.1, 0.5])


def same(op, *args, **kwargs):
    return op(*args, **kwargs)


@gr.grad
def three(x):
    return 4 * x, lambda g: (3 * g,)


@gr.grad
def foreign(x):
    plain = np.asarray(x, dtype=float)
    return np.sin(plain), lambda g: (g * np.cos(plain),)


def writes(x):
    y = np.zeros_like(x)
    view = y.reshape(2, 2)[0]
    y[1:] = x[:-1] ** 2
    view += x[2:]
    np.add.at(y, [0, 0], x[:2])
    return np.sum(y * x) + view[1]


FUNCTIONS = [
    writes,
    lambda x: np.mean(three(x) ** 2),
    lambda x: np.sum(foreign(x) * x),
    lambda x: np.sum(x * gr.stop_gradient(x)),
    lambda x: np.sum(np.concatenate([x[x > 0], np.stack([x[0], x[1]])]) ** 3),
    lambda x: np.linalg.slogdet(x.reshape(2, 2))[1] if x[0] > 0 else 0.0,
]


@pytest.mark.parametrize("f", FUNCTIONS)
def test_the_identity_handler_nests(f):
    expected = gr.gradient(f)(X)
    assert gr.interpret(f, same)(X) == pytest.approx(f(X))
    inside, outside = gr.gradient(gr.interpret(f, same)), gr.interpret(gr.gradient(f), same)
    for g in (inside, outside, gr.interpret(inside, same)):
        np.testing.assert_allclose(g(X), expected)
        prepared = gr.prepare(g, engine="numpy")
        np.testing.assert_allclose(prepared(X), expected)
        np.testing.assert_allclose(prepared(2 * X), gr.gradient(f)(2 * X))
    forward = gr.gradient(gr.interpret(f, same), backend=gr.Forward())
    np.testing.assert_allclose(forward(X), expected)


@pytest.mark.parametrize("f", FUNCTIONS)
def test_a_traced_program_has_the_values_and_derivatives(f):
    program = gr.trace(f, X)
    assert program(2 * X) == pytest.approx(f(2 * X))
    expected = gr.gradient(f)(2 * X)
    np.testing.assert_allclose(gr.gradient(program)(2 * X), expected)
    np.testing.assert_allclose(gr.trace(gr.gradient(f), X)(2 * X), expected)
    for engine in ("numpy", "native"):
        bare = gr.prepare(gr.gradient(f), engine=engine, passes=[])
        bare(X)
        np.testing.assert_allclose(bare(2 * X), expected)


def test_the_handler_sees_calls_as_written():
    seen = []

    def handler(op, *args, **kwargs):
        seen.append((op, type(args[0]), kwargs))
        return op(*args, **kwargs)

    gr.interpret(lambda x: np.mean(three(x[1:] * 2), axis=0), handler)(X)
    assert [op for op, _, _ in seen] == [operator.getitem, np.multiply, three, np.mean]
    assert {kind for _, kind, _ in seen} == {np.ndarray}
    assert seen[-1][2] == {"axis": 0}


def test_second_derivatives_through_a_handler_follow_the_rule():
    inner = gr.interpret(gr.derivative(lambda x: three(x) ** 2), same)
    assert gr.derivative(inner)(1.0) == 18
