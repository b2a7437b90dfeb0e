import numpy as np
import pytest
from scipy import special
from support import assert_close

import gradrules as gr
from gradrules.traces.dual import Dual, Undefined
from gradrules.tracked import box

X, V = np.array([0.5, 2.0]), np.array([1.0, -3.0])


def pushed(f, x=X, v=V):
    with Dual() as dual:
        return dual.tangents([f(box(x.copy(), dual, v))])[0]


def test_elementwise_linear_and_transposed_rules():
    assert_close(pushed(np.sin), np.cos(X) * V)
    assert_close(pushed(np.cumsum), np.cumsum(V))
    assert_close(pushed(lambda x: x @ x), 2 * X @ V)
    assert_close(pushed(np.prod), X[1] * V[0] + X[0] * V[1])


def test_what_nothing_moves_has_no_tangent():
    assert pushed(lambda x: np.sin(np.ones_like(x))) is None


def test_a_write_leaves_the_given_tangent_alone():
    def f(x):
        x[0] = 2 * x[1]
        return x

    assert pushed(f).tolist() == [-6, -3] and V.tolist() == [1, -3]


def test_a_tangent_that_does_not_exist_matters_only_if_used():
    def mathieu(q):
        return special.mathieu_cem(2, q, X)[0]

    assert type(pushed(mathieu)) is Undefined
    assert_close(pushed(lambda x: (mathieu(x), np.sin(x))[1]), np.cos(X) * V)


def test_a_box_is_refused_once_its_trace_has_ended():
    with Dual() as dual:
        x = box(X, dual, V)
        assert dual.owns(x) and not dual.owns(X) and not Dual().owns(x)
    with pytest.raises(gr.EscapeError, match="had ended"):
        np.sin(x)
