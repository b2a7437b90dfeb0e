"""An element that a selection drops puts no NaN in the gradient; other products of 0 and inf do."""

import numpy as np
import pytest
from support import assert_close

import gradrules as gr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.array([4.0, -1.0, 0.0])
DATA = np.array([[1.0, 2.0, 3.0], [np.nan, 1.0, np.inf]])


def _overwritten(x):
    y = np.sqrt(x)
    y[1:] = 0
    return np.sum(y)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: np.sqrt(x)[0], [0.25, 0, 0]),
        (lambda x: np.sum(np.log(x)[x > 0]), [0.25, 0, 0]),
        (lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)), [0.25, 0, 0]),
        (lambda x: np.sum(np.sqrt(np.maximum(x, 0))[:2]), [0.25, 0, 0]),
        (lambda x: np.max(np.log(x[::2])), [0.25, 0, 0]),
        (lambda x: np.nansum(np.sqrt(x[:2])), [0.25, 0, 0]),
        (lambda x: np.roll(np.sqrt(x), 1)[1], [0.25, 0, 0]),
        (_overwritten, [0.25, 0, 0]),
        (lambda x: np.roll(np.concatenate([np.sqrt(x), x]), 1).reshape(2, 3).T[1, 0], [0.25, 0, 0]),
        (lambda x: (DATA @ x)[0], [1, 2, 3]),
        (lambda x: np.sum(np.exp(DATA * x), axis=1)[0], DATA[0] * np.exp(DATA[0] * X)),
        (lambda x: (DATA[:, :2] @ x[:2])[1], [np.nan, 1, 0]),
        (lambda x: (DATA[:, 1:] @ x[1:])[1], [0, 1, np.inf]),
        (lambda x: np.sum(np.sqrt(x[::2]) * [1, 0]), [0.25, 0, np.nan]),
        (lambda x: np.sqrt(x[2]) ** 2, [0, 0, np.nan]),
    ],
)
def test_dropped_elements(f, expected, engine):
    prepared = gr.prepare(gr.gradient(f), engine=engine)
    prepared(abs(X) + 1)
    for gradient in (gr.gradient(f), prepared, gr.gradient(f, backend=gr.Forward())):
        assert_close(gradient(X), np.array(expected, float))


def test_dropped_elements_at_second_order():
    gradient = gr.gradient(lambda x: np.sum(np.where(x > 0, x**1.5, 0)))
    for x in (X, X[::2]):
        assert_close(gr.gradient(lambda x: np.sum(gradient(x)))(x), np.where(x > 0, 0.375, 0))
