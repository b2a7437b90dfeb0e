import numpy as np
import pytest
from c_routines import X, check_every_way, check_second_order
from support import assert_close, foreign

import gradrules as gr


def polar(r, t):
    return r * np.cos(t), r * np.sin(t), 7


ruled = gr.primitive(lambda r, t: polar(foreign(r), foreign(t)))
gr.scalar_rule(of=ruled)(lambda y, r, t: ((y[0] / r, -y[1]), (y[1] / r, y[0]), None))


def loss(f, x):
    a, b, steps = f(x[0], x)
    return steps * a @ np.exp(b) + f(x[1], x[2])[1]


def test_several_results():
    check_every_way(lambda x: loss(ruled, x))
    check_second_order(lambda x: loss(ruled, x), lambda x: loss(polar, x))


@pytest.mark.parametrize(
    "rows",
    [
        lambda y, x: ((y[1],), (-y[0],)),
        lambda y, x: (y[1], -y[0]),
        lambda y, x: (foreign(y[1]), -foreign(y[0])),
    ],
)
def test_one_argument(rows):
    sincos = gr.primitive(lambda x: (np.sin(x), np.cos(x)))
    gr.scalar_rule(of=sincos)(rows)
    check_every_way(lambda x: np.sum(sincos(x)[0] * sincos(2 * x)[1]))


def test_they_are_sparse():
    found = gr.jacobian(lambda x: np.concatenate(ruled(2.0, x)[:2]), backend=gr.Sparse())(X)
    assert found.nnz == 6
    assert_close(found.toarray(), 2 * np.vstack([np.diag(-np.sin(X)), np.diag(np.cos(X))]))


def test_an_element_that_is_dropped_gives_no_nan():
    roots = gr.primitive(lambda x: (np.sqrt(x), 2 * np.sqrt(x)))
    gr.scalar_rule(of=roots)(lambda y, x: (0.5 / y[0], 1 / y[0]))
    with np.errstate(divide="ignore"):
        found = gr.gradient(lambda x: roots(x)[1][1:].sum())(np.array([0.0, 4.0]))
    assert found.tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("function", "rows", "text"),
    [
        (lambda x: (x, x), lambda y, x: (1.0,), "tuple with 2 rows"),
        (lambda x: (x, x), lambda y, x: ((1.0, 1.0), (1.0,)), "2 partials for 1 parameter"),
        (lambda x: (x, x.sum()), lambda y, x: (1.0, 1.0), "with one shape"),
        (lambda x: [x, x], lambda y, x: (1.0, 1.0), "or a tuple"),
    ],
)
def test_wrong_forms(function, rows, text):
    f = gr.primitive(function)
    gr.scalar_rule(of=f)(rows)
    with pytest.raises(gr.TangentError, match=text):
        gr.gradient(lambda x: f(x)[0].sum())(X)


square = gr.primitive(lambda x: foreign(x) ** 2)
gr.scalar_rule(of=square)(lambda y, x: 2 * x)


def test_tangent_that_is_a_broadcast_one():
    assert_close(gr.derivative(lambda t: square(t + X))(1.0), 2 * (1 + X))


@np.errstate(invalid="ignore")
def test_masked_sweep():
    def f(x):
        return np.sum(square(np.where(x > 0, np.sqrt(x), 0)))

    x = np.array([-1.0, 2.0])
    assert_close(gr.gradient(f)(x), [0, 1])
    assert_close(gr.hessian(f)(x), np.zeros((2, 2)), noise=1e-15)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_nan_at_a_root_of_zero_is_told(backend):
    gradient = gr.gradient(lambda x: np.sum(np.sqrt(square(x))), backend=backend)
    with pytest.warns(gr.DerivativeWarning, match="NaN"):
        found = gradient(np.array([0.0, -2.0]))
    assert np.isnan(found[0]) and found[1] == -1
