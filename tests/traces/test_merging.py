"""Repeated scalar operations are made once under `prepare`, and nothing else may change."""

import numpy as np
import pytest
from support import assert_close

import gradrules as gr

X = np.array([0.3, 1.1, 0.7])


def minor(a, row, columns):
    if len(columns) == 1:
        return a[row, columns[0]]
    total = 0.0
    for i, c in enumerate(columns):
        total = total + (-1) ** i * a[row, c] * minor(a, row + 1, columns[:i] + columns[i + 1 :])
    return total


def test_each_minor_is_differentiated_once():
    a = np.random.default_rng(0).normal(size=(6, 6))
    program = gr.trace(gr.gradient(lambda a: minor(a, 0, tuple(range(6)))), a)
    assert len(program.steps) < 720 * 3  # fewer than three for each term of the sum
    assert_close(program(a + 1), np.linalg.det(a + 1) * np.linalg.inv(a + 1).T, 1e-11)


def written(x):
    y = x * 2
    view = y[1:]
    before = y[1] * view[0]
    y[1] = x[0] * x[2]
    return before + np.sin(y[1] * view[0])


def checkpointed(x):
    def part(x):
        return np.sin(x[0] * x[1])

    return gr.checkpoint(part)(x) * part(x) * gr.checkpoint(part)(x)


def dropped(x):
    return np.where(x[0] > 0, np.log(x[0] * x[0]), 0) + np.where(x[1] < 0, np.log(x[0] * x[0]), 1)


def signed_zeros(x):
    return np.copysign(x[1], x[0] * 0.0) + 2 * np.copysign(x[1], x[0] * -0.0)


def nested(x):
    return gr.derivative(lambda t: np.sin(t * x[0]) * np.sin(t * x[0]))(x[1]) * np.sin(x[1] * x[0])


@pytest.mark.parametrize("f", [written, checkpointed, dropped, signed_zeros, nested])
@pytest.mark.parametrize("operator", [gr.gradient, gr.hessian])
def test_a_replay_agrees_with_the_eager_call(f, operator):
    prepared = gr.prepare(operator(f), engine="numpy")
    for x in (X, X + 0.2, -X):
        assert_close(prepared(x), operator(f)(x))


def test_a_repeat_still_raises_where_the_user_asks():
    def f(x):
        with np.errstate(all="ignore"):
            first = np.exp(x[0])
        with np.errstate(over="raise"):
            return np.minimum(first + np.exp(x[0]), 1)

    prepared = gr.prepare(gr.gradient(f), engine="numpy")
    prepared(X)
    with pytest.raises(FloatingPointError), np.errstate(over="ignore"):
        prepared(X + 1000)
