"""The reverse pass reuses large arrays in place, and must never change one still needed."""

import tracemalloc

import numpy as np
import pytest
from support import assert_close

import gradrules as gr

X = np.random.default_rng(0).uniform(0.5, 1.5, (100, 100))


def overwriting(x):
    y = np.exp(x)
    total = np.sum(y**2) + np.sum(y * x)
    y[::2] = x[::2] ** 2
    return total + np.sum(np.sin(y))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(np.exp(x) * 2 + x),
        lambda x: np.sum(np.exp(x)) + np.sum(x * X) - np.sum(x[0] - x),
        lambda x: np.sum(np.sin(y := x**2 + 1) * y / (y + np.exp(y))),
        lambda x: np.sum((x[1:] - x[:-1] ** 2) ** 2 * x[0, 0] + (x + x)[1:]),
        lambda x: np.sum(np.sum(np.hypot(x, x.T) + np.logaddexp(x, 1.0), axis=0) ** 2),
        lambda x: np.sum(np.sum(((X - x[0]) * np.exp(x[:, :1])) ** 2, axis=1) ** 2),
        lambda x: np.sum(np.cos((y := np.exp(x)) - y * 3) * np.cos(y + y) * np.cos(y * y)),
        lambda x: np.sum(np.sin(x.reshape(-1, 4) - x[0, :4] - x.reshape(-1, 4)[:, :1] * 2)),
        lambda x: np.sum(np.tanh(x @ X / 50) * (x @ x) + x / x[3, 3]),
        lambda x: np.max(x) ** 2 + np.log(np.sum(np.exp(x - np.max(x)))) - np.min(x[1:]),
        lambda x: np.linalg.slogdet(x @ x.T + np.eye(100))[1] + np.linalg.slogdet(x + x.T)[1],
        overwriting,
    ],
)
def test_large_arrays_against_forward_mode(f):
    direction = np.cos(X * 100)
    expected = gr.jvp(f, (X,), (direction,))[1]
    pullback = gr.vjp(f, X)[1]
    for gradient in (gr.gradient(f)(X), pullback(1.0)[0], pullback(2.0)[0] / 2):
        assert_close(np.sum(gradient * direction), expected, 1e-10)


def test_a_gradient_is_the_callers_own():
    x, y = gr.gradient(lambda x, y: np.sum(np.sin(x + y)), (0, 1))(X, X)
    x[...] = 0
    assert_close(y, np.cos(2 * X))


def test_a_tie_at_the_zero_of_a_square_is_seen():
    def f(x):
        return np.sum(x) if np.sum((x - X) ** 2) == 0 else np.sum(x**2)

    with pytest.warns(gr.DerivativeWarning):
        gr.gradient(f)(X)


def peak(f, x):
    tracemalloc.start()
    try:
        f(x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_tracing_keeps_only_what_the_partials_read():
    def f(x):
        for _ in range(10):
            x = 0.5 * (0.25 * x**2 + 1.0)
        return np.sum(x)

    x, gradient = np.linspace(0, 1, 100_000), gr.gradient(f)
    assert peak(gradient, x) < 15 * x.nbytes
    assert peak(lambda x: gr.trace(gradient, x), x) < 20 * x.nbytes


def test_an_exponent_of_two_keeps_its_derivative():
    def f(x, p):
        return np.sum(x**p)

    assert_close(gr.gradient(f, 1)(X, 2.0), np.sum(X**2 * np.log(X)))
    mixed = gr.gradient(lambda x: gr.gradient(f, 1)(x, 2.0))(X)
    assert_close(mixed, X * (2 * np.log(X) + 1))
