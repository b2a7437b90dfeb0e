import numpy as np
import pytest
from support import assert_close

import gradrules as gr

X = np.array([0.5, 1.5, 2.0])


def _closure(x, wrap):
    rate, buffer = np.exp(x[0]), np.zeros(3)
    step = wrap(lambda u, forcing, *, dt: {"u": u + dt * rate * np.sin(u) * forcing, "n": 1})
    for k in range(4):
        buffer[:] = k
        x = step(x, buffer, dt=0.1)["u"]
    return np.sum(x**2)


def _nested(x, wrap):
    inner = wrap(lambda u: np.sin(u) * x)
    return np.sum(wrap(lambda u: inner(inner(u))[::-1])(x) * x)


def _views_and_writes(x, wrap):
    y = x * 2
    head = y[:2]

    def square():
        z = np.zeros_like(y)
        z[1:] = head**2
        return z[1:], head

    total = 0.0
    for _ in range(2):
        y[0] = y[1] * y[2]
        a, alias = wrap(square)()
        alias[1] = x[0]
        total = total + np.sum(a * wrap(square)()[0] * head)
    wrap(lambda: y.__imul__(x))()
    return total + np.sum(y)


def _dropped(x, wrap):
    with np.errstate(invalid="ignore"):
        return np.sum(wrap(lambda u: np.sqrt(u - 1))(x)[1:])


@pytest.mark.parametrize("f", [_closure, _nested, _views_and_writes, _dropped])
def test_derivatives_are_unchanged(f, engine):
    for operator in (gr.gradient, gr.hessian):
        expected = operator(f)(X, lambda g: g)
        prepared = gr.prepare(operator(f), engine=engine)
        prepared(X + 0.1, gr.checkpoint)
        assert_close(operator(f)(X, gr.checkpoint), expected)
        assert_close(prepared(X, gr.checkpoint), expected)
    pullback = gr.vjp(lambda x: f(x, gr.checkpoint), X)[1]
    assert_close(pullback(2.0)[0], 2 * pullback(1.0)[0])
    assert_close(gr.gradient(f, backend=gr.Forward())(X, gr.checkpoint), pullback(1.0)[0])


def test_one_entry_stands_for_the_whole_call():
    def f(x):
        y = gr.checkpoint(lambda u: np.sum(np.sin(np.cos(u))))(x)
        assert len(x._trace.entries) == 1
        return y

    assert_close(gr.gradient(f)(X), -np.cos(np.cos(X)) * np.sin(X))


def test_a_function_that_does_not_repeat_itself():
    rng = np.random.default_rng(0)
    with pytest.raises(gr.GradRulesError, match="another result"):
        gr.gradient(gr.checkpoint(lambda x: x * rng.normal()))(1.0)


def test_a_value_that_leaves_by_a_side_door():
    def f(x):
        kept = []
        return gr.checkpoint(lambda u: kept.append(u * 2) or u * 3)(x) + kept[0]

    with pytest.raises(gr.EscapeError, match="other than as its result"):
        gr.gradient(f)(1.0)


def test_a_closure_is_seen_as_it_was():
    def f(x):
        total = 0.0
        for i in range(3):
            total = total + gr.checkpoint(lambda: np.sin((i + 1) * x))()  # noqa: B023
        return total

    assert gr.gradient(f)(0.0) == 6


def test_results_that_share_memory_still_do():
    def f(x):
        whole, head = gr.checkpoint(lambda: (y := x * x, y[:2]))()
        whole[0] = 0
        return np.sum(head)

    assert gr.gradient(f)(X).tolist() == [0, 3, 0]


def test_a_view_of_a_view_of_an_argument():
    def f(x):
        column = gr.checkpoint(lambda x: x.T[::-1][1])(x)
        total = column.sum()
        column *= 3
        return total + x.sum()

    assert gr.gradient(f)(np.ones((2, 2))).tolist() == [[4, 1], [4, 1]]


def test_a_plain_work_array_that_overdub_fills():
    work = np.zeros(2)

    def block(x):
        work[:] = x * x
        return 2 * work

    gradient = gr.gradient(gr.overdub(lambda x: gr.checkpoint(block)(x).sum()))
    assert gradient(np.array([1.0, 2.0])).tolist() == [4, 8]
