import numpy as np
import pytest
from support import assert_close

import gradrules as gr
from gradrules.traces.transpose import transpose

A, G = np.arange(6.0).reshape(2, 3), np.array([1.0, -2.0])


def test_a_linear_function_is_transposed():
    (found, unused), is_linear = transpose(lambda v: [A @ v[0] / 2], [np.ones(3), None], [G])
    assert_close(found, A.T @ G / 2)
    assert is_linear and unused is None


@pytest.mark.parametrize(
    "f",
    [np.sin, lambda v: v * v, lambda v: v + 1, lambda v: 1 / v, lambda v: v * gr.stop_gradient(v)],
)
def test_any_other_step_is_noticed(f):
    assert not transpose(lambda v: [f(v[0])], [np.ones(2)], [G])[1]
