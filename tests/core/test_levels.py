import pytest
from scipy.optimize import brentq, fsolve

import gradrules as gr

SOLVERS = [
    lambda m: brentq(lambda a: a - m, m - 1, m + 2),
    lambda m: fsolve(lambda a: a - m, 0.0)[0],
]


@pytest.mark.parametrize("operator", [gr.gradient, gr.derivative])
@pytest.mark.parametrize("solve", SOLVERS)
def test_a_refusal_that_c_code_replaces_is_raised_again(solve, operator):
    with pytest.raises(gr.EscapeError, match=rf"overdub.*\n.*py:{solve.__code__.co_firstlineno}$"):
        operator(solve)(0.3)
    assert operator(gr.overdub(solve))(0.3) == pytest.approx(1)


def test_a_refusal_that_was_caught_does_not_hide_a_later_error():
    def f(x):
        with pytest.raises(gr.EscapeError):
            float(x)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        gr.gradient(f)(0.3)
