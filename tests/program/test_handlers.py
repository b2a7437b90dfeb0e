import contextlib
import itertools
import math
import operator
import warnings

import numpy as np
import pytest
from support import assert_close

import gradrules as gr


def caught(formula, context=contextlib.nullcontext):
    def f(x):
        try:
            with context():
                return formula(x)
        except ZeroDivisionError:
            return 1e6 + 0 * x
        except OverflowError:
            return 2e6 + 0 * x
        except (ValueError, FloatingPointError, RuntimeWarning):
            return 3e6 + 0 * x

    return f


def strict():
    return np.errstate(all="raise")


def without_warnings():
    return warnings.catch_warnings(action="error")


FUNCTIONS = [
    caught(lambda x: 1 / x),
    caught(lambda x: 2 // x + 3 % x),
    caught(lambda x: x**-2 + 2.0**x),
    caught(lambda x: math.log(x) + math.exp(x)),
    caught(lambda x: math.cosh(x) + math.sqrt(x)),
    caught(lambda x: np.log(x * np.ones(2)).sum(), strict),
    caught(lambda x: np.tanh(np.exp(-np.float64(x))), strict),
    caught(lambda x: np.arctan(1 / np.float64(x)), strict),
    caught(lambda x: np.sqrt(x * np.ones(2)).sum() + np.exp(x), without_warnings),
]


@pytest.mark.filterwarnings("ignore::gradrules.DerivativeWarning")
@pytest.mark.parametrize("first", [1.5, 0.0, -1.0, 2000.0])
@pytest.mark.parametrize("f", FUNCTIONS)
def test_a_replay_takes_the_handler_that_the_plain_call_takes(f, first, engine):
    fast = gr.prepare(f, engine=engine)
    both = gr.prepare(gr.value_and_gradient(f), engine=engine)
    for x in (first, 2.0, 0.0, -1.0, 2000.0, -2000.0, 1.0, 2.5):
        assert_close(fast(x), f(x))
        assert_close(both(x)[0], f(x))


def test_many_points_share_the_trace_of_a_handler():
    fast = gr.prepare(FUNCTIONS[5], engine="numpy")
    assert [fast(-float(x)) for x in range(40)] == [3e6] * 40
    assert fast._allowance.traces == 1


def test_the_handler_may_be_the_callers(engine):
    fast = gr.prepare(lambda x: np.log(x).sum(), engine=engine)
    fast(np.ones(2))
    with strict(), pytest.raises(FloatingPointError):
        fast(np.ones(2)), fast(-np.ones(2))
    divide = gr.prepare(lambda a, b: a / b, engine=engine)
    divide(1.0, 2.0)
    with pytest.raises(ZeroDivisionError):
        divide(1.0, 0.0)


def test_a_root_of_a_negative_float_is_complex(engine):
    fast = gr.prepare(lambda x: x**0.5, engine=engine)
    for x in itertools.product([4.0, -4.0, -9.0]):
        assert_close(fast(*x), x[0] ** 0.5)


@pytest.mark.parametrize("order", [1, -1])
def test_a_float_that_is_only_traced_meets_one_that_is_tracked(order, engine):
    def f(x, data):
        try:
            return operator.truediv(*(x, data)[::order])
        except ZeroDivisionError:
            return 7 * x

    fast = gr.prepare(gr.gradient(f), engine=engine)
    assert fast(1.0, 1.0) == order
    with warnings.catch_warnings(action="ignore", category=gr.DerivativeWarning):
        assert fast(*(1.0, 0.0)[::order]) == 7
