import numpy as np
import pytest
from support import assert_close
from workloads import WORKLOADS

import gradrules as gr


@pytest.mark.parametrize("name", WORKLOADS)
def test_eager_and_both_engines_agree_with_differences(name):
    f, x = WORKLOADS[name](np)
    direction = np.random.default_rng(1).normal(size=x.shape)
    a, b = ((f(x + h * direction) - f(x - h * direction)) / (2 * h) for h in (2e-5, 1e-5))
    eager = gr.value_and_gradient(f)
    value, gradient = eager(x)
    assert value == f(x)
    np.testing.assert_allclose(gradient @ direction, (4 * b - a) / 3, rtol=1e-6)
    for engine in ("native", "numpy"):
        prepared = gr.prepare(eager, engine=engine)
        prepared(x + 0.01 * direction)
        again, replayed = prepared(x)
        np.testing.assert_allclose(again, value, rtol=1e-12)
        assert_close(replayed, gradient, 1e-10)
