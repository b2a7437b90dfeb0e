import numpy as np
import pytest
from eval_workloads import EVALS
from loop_workloads import MODELS, RACED
from loops import flat, nearby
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


def between(a, b, t):
    return tuple(map(between, a, b, [t] * len(a))) if type(a) is tuple else a + t * (b - a)


@pytest.mark.parametrize("name", RACED | MODELS)
def test_a_loop_is_traced_once_and_agrees_with_differences(name):
    (f, start), rng = (RACED | MODELS)[name](), np.random.default_rng(1)
    fast = gr.prepare(gr.value_and_gradient(f))
    fast(start)
    x, other = nearby(start, rng), nearby(start, rng)
    value, gradient = fast(x)
    np.testing.assert_allclose(value, f(x), rtol=1e-10)
    h = 1e-6  # of a step of 1%, which crosses no threshold
    a, b = (fast(between(x, other, t))[0] for t in (h, -h))
    slope = flat(gradient) @ (flat(other) - flat(x))
    np.testing.assert_allclose(slope, (a - b) / (2 * h), rtol=1e-4, atol=1e-9 * abs(value))
    assert "compiled: the loop" in fast.explain(x) and fast._allowance.traces == 1


@pytest.mark.parametrize("name", ["gmm_s", "ht_s", "kmeans_s", "ode_s", "phase", "negbin", "cox"])
def test_an_eval_replays_as_it_runs_eagerly(name):
    builder, operator = EVALS[name]
    f, x = builder(np)
    fast, point = gr.prepare(operator(f), engine="native"), nearby(x, np.random.default_rng(1))
    assert "Python calls: none" in fast.explain(x)
    expected = flat(operator(f)(point))
    np.testing.assert_allclose(flat(fast(point)), expected, 1e-9, 1e-12 * np.abs(expected).max())
