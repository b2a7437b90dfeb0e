"""Errors about object arrays that the user's code catches."""

import contextlib
import sys

import numpy as np
import pytest
from scipy import special

import gradrules as gr

X = np.array([0.3])


@pytest.fixture(autouse=True)
def no_other_tracing():
    before = sys.gettrace()
    sys.settrace(None)
    yield
    left = sys.gettrace()
    sys.settrace(before)
    assert left is None


def penalised(f):
    def guarded(p):
        try:
            return f(p)
        except Exception:
            return 1e10

    return guarded


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize(
    "f",
    [
        lambda p: np.linalg.cholesky(np.array([[p[0] ** 2, 0], [0, 1]]))[0, 0],
        lambda p: np.log(np.exp(np.array([p[0], 0.0]))[0]),
        lambda p: np.interp(0.5, [0, 1], [p[0], p[0]]),
        lambda p: special.logit(special.expit(np.array([p[0]])))[0],
    ],
)
def test_a_caught_error_is_told_and_overdub_mends_it(f, backend):
    with pytest.warns(gr.DerivativeWarning, match="test_handlers.py.* object array") as told:
        gr.gradient(penalised(f), backend=backend)(X)
    assert len(told) == 1
    assert gr.gradient(gr.overdub(penalised(f)), backend=backend)(X) == pytest.approx(1)


def test_an_array_that_was_made_before_the_handler():
    def f(p):
        a = np.array([p[0], 0.0])
        with contextlib.suppress(TypeError):
            return np.exp(a)[0]
        return p[0]

    with pytest.warns(gr.DerivativeWarning, match="object array"):
        gr.gradient(f)(X)


def test_an_error_that_the_plain_call_meets_too_is_not_told():
    assert gr.gradient(penalised(lambda p: np.array([p[0], 1.0]) @ np.ones(3)))(X) == 0
    assert gr.gradient(penalised(lambda p: np.array([p[0], 1.0]) @ np.ones(2)))(X) == 1


def test_an_error_that_is_passed_on_is_not_told():
    def f(p):
        try:
            return np.exp(np.array([p[0], 0.0]))[0]
        except KeyError:
            return 0.0

    with pytest.raises(TypeError):
        gr.gradient(f)(X)


def test_a_debugger_keeps_its_tracing():
    def debugger(frame, event, arg):
        return None

    sys.settrace(debugger)
    gr.gradient(penalised(lambda p: np.sum(np.array([p[0], 1.0]))))(X)
    kept = sys.gettrace()
    sys.settrace(None)
    assert kept is debugger


def test_nothing_is_watched_outside_an_operator():
    gr.trace(lambda p: np.sum(np.array([p[0], 1.0])), X)
    assert sys.gettrace() is None
