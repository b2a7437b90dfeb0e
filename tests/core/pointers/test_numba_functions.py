"""Numba's functions in a replay."""

import math

import numba
import numpy as np
import pytest
from compiled_code import by_pointer, replayed
from support import assert_close

import gradrules as gr

X = np.array([0.3, 0.7, 1.1])


def bump(x, n):
    return x**n + math.sin(x)


@pytest.mark.parametrize(
    "compiler",
    [numba.njit, numba.njit("f8(f8, i4)", nogil=True), numba.cfunc("f8(f8, i8)"), numba.vectorize],
    ids=["njit", "typed", "cfunc", "vectorize"],
)
@pytest.mark.parametrize("as_native", [False, True])
def test_a_gradient_calls_it_by_pointer(compiler, as_native):
    compiled = compiler(bump)
    if as_native:
        f = gr.primitive(lambda x, n: x**n + np.sin(x), native=compiled)
    else:
        f = gr.primitive(compiled)
    gr.scalar_rule(of=f)(lambda y, x, n: (n * x ** (n - 1) + np.cos(x), None))

    def loss(x):
        return np.sum(f(x, 3) ** 2) if as_native else sum(f(each, 3) ** 2 for each in x)

    found = by_pointer(gr.gradient(loss), (X / 2,), X)
    assert_close(found, 2 * (X**3 + np.sin(X)) * (3 * X**2 + np.cos(X)))


def test_overloads_tuples_keywords_and_defaults():
    parts = gr.primitive(numba.njit(lambda x, k=2: (x * k, np.int32(k), np.float32(x))))

    def f(x, n):
        return *parts(x[0]), *parts(k=n[0], x=x[1]), *parts(n[0], True)

    found = by_pointer(f, (X / 2, np.array([1])), X, np.array([5]))
    assert found == (0.6, 2, np.float32(0.3), 3.5, 5, np.float32(0.7), 5, 1, 5)


def test_vectorize_needs_no_primitive():
    scaled = numba.vectorize(["f4(f4, f4)", "f8(f8, f8)"])(lambda x, y: x * y + 1)
    found = by_pointer(lambda x: (scaled(x[:, None], x), scaled(x.astype("f"), 2)), (X / 2,), X)
    assert_close(found[0], np.outer(X, X) + 1)


def test_two_draws_of_a_vectorized_function_are_not_merged(engine):
    noisy = numba.vectorize(["f8(f8)"])(lambda x: x + np.random.random())
    assert np.all(gr.prepare(lambda x: noisy(x) - noisy(x), engine=engine)(X) != 0)


def test_an_exception_is_raised_by_the_replay_itself():
    @numba.njit
    def checked(x):
        if x < 0:
            raise ValueError("negative", x)
        return 1 / x

    traces, inverse = [], gr.primitive(checked)
    fast = gr.prepare(lambda x: traces.append(1) or 2 * inverse(x), engine="native")
    assert "by pointer: checked" in fast.explain(1.0)
    before = len(traces)
    with pytest.raises(ZeroDivisionError):
        fast(0.0)
    with pytest.raises(ValueError) as caught:
        fast(-3.0)
    assert caught.value.args == ("negative", -3.0)
    assert (fast(4.0), len(traces)) == (0.5, before)


def test_a_handler_in_the_function_sees_the_exception():
    inverse = gr.primitive(numba.njit(lambda x: 1 / x))

    def f(x):
        try:
            return inverse(x)
        except ZeroDivisionError:
            return -1.0

    fast = gr.prepare(f, engine="native")
    assert [fast(x) for x in (2.0, 0.0, 4.0)] == [0.5, -1, 0.25]


def test_an_exception_in_a_vectorized_function():
    @numba.vectorize(["f8(f8)"])
    def checked(x):
        if x < 0:
            raise ValueError("negative")
        return x

    fast = gr.prepare(lambda x: checked(x) + 1, engine="native")
    for x in (X, np.ones(5000)):
        fast(x)
        with pytest.raises(ValueError, match="negative"):
            fast(-x)


def test_random_state_advances_as_in_the_plain_call():
    seed = numba.njit(lambda: np.random.seed(0))
    noisy = gr.primitive(numba.njit(lambda x: x + np.random.normal()))

    def f(x):
        noisy(x)
        return noisy(x) - 2 * noisy(x)

    fast = gr.prepare(f, engine="native")
    assert "by pointer" in fast.explain(1.0)
    seed()
    expected = [f(1.0), f(1.0)]
    seed()
    assert [fast(1.0), fast(1.0)] == expected


def test_a_cfunc_does_what_its_python_does():
    root = gr.primitive(numba.cfunc("f8(f8)")(lambda x: math.sqrt(x) + 1 / (x - 1)))
    fast = gr.prepare(lambda x: root(x[0]), engine="native")
    assert "by pointer" in fast.explain(np.array([4.0]))
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        fast(np.array([-1.0]))
    with np.errstate(all="ignore"):
        assert fast(np.ones(1)) == fast(np.ones(1)) == np.inf


def test_a_routine_for_arrays_stays_a_python_call():
    found, explanation = replayed(gr.primitive(numba.njit(lambda x: x[::-1] * 2)), (X / 2,), X)
    assert_close(found, 2 * X[::-1])
    assert "since it is given whole arrays" in explanation
