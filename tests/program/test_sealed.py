"""What a replay gives to the users' code that it calls afresh."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_close

import gradrules as gr

X = np.array([0.3, 0.7, 1.1])


@gr.grad(opaque=True)
def product(matrix, x):
    return matrix @ x, lambda g: (None, matrix.T @ g)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.coo_matrix, sp.dia_array])
def test_a_sparse_matrix_is_as_it_was_at_each_call(kind):
    def f(x):
        matrix, total = kind(np.eye(3)), 0
        for _ in range(3):
            total = total + np.sum(product(matrix, x) ** 2)
            matrix.data *= 2
        return total

    prepared = gr.prepare(gr.gradient(f))
    prepared(X)
    assert_close(prepared(2 * X), 84 * X)


@gr.grad(opaque=True)
def scaled(settings, x):
    k = settings.k
    return k * x, lambda g: (None, k * g)


class Settings:
    k = 0.0


@pytest.mark.parametrize("kind", [SimpleNamespace, Settings])
def test_so_is_an_object_that_the_function_made(kind):
    def f(x):
        settings, total = kind(), 0
        for k in (1.0, 2.0):
            settings.k = k
            total = total + np.sum(scaled(settings, x) ** 2)
        return total

    prepared = gr.prepare(gr.gradient(f))
    prepared(X)
    assert_close(prepared(2 * X), 20 * X)


def test_so_is_a_variable_of_a_callback():
    @gr.grad(opaque=True)
    def applied(factor, x):
        k = factor()
        return k * x, lambda g: (None, k * g)

    def f(x):
        return sum(np.sum(applied(lambda: k, x) ** 2) for k in (1.0, 2.0))  # noqa: B023

    prepared = gr.prepare(gr.gradient(f))
    with pytest.warns(RuntimeWarning, match="changes k after the call"):
        for scale in range(1, 6):
            assert_close(prepared(scale * X), 10 * scale * X)


def test_a_rule_with_state_is_not_advanced_by_trials():
    clock = SimpleNamespace(step=0)

    @gr.grad
    def stepped(x):
        clock.step += 1
        k = clock.step
        return k * x, lambda g: (k * g,)

    prepared = gr.prepare(gr.gradient(lambda x: np.sum(stepped(x))))
    assert [prepared(X)[0] for _ in range(3)] == [1, 2, 3]


def test_a_primitive_may_fill_a_local_buffer_from_constants():
    store = ctypes.c_double(1.0)
    address = ctypes.addressof(store)  # out of sight, as the state of a C library is
    fill = gr.primitive(lambda out: out.fill(ctypes.c_double.from_address(address).value))

    def f(x):
        weights = np.zeros(3)
        fill(weights)
        return weights @ x

    prepared = gr.prepare(gr.gradient(f))
    assert [prepared(X)[0] for _ in range(2)] == [1, 1]
    store.value = 5.0
    assert prepared(X)[0] == 5
