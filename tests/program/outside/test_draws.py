import random

import numpy as np
import pytest
from scipy import stats
from support import assert_close

import gradrules as gr

X = np.array([0.3, 0.7, 1.1])
DRAWS = [
    lambda x, rng: x + rng.normal(size=3),
    lambda x, rng: rng.normal(x, x[0]) * rng.random(),
    lambda x, rng: x[rng.integers(3)] * x[rng.permutation(3)],
    lambda x, rng: x * (rng.random(3) < 0.5),
    lambda x, rng: (x if rng.random() < 0.5 else -x) * rng.uniform(),
    lambda x, rng: rng.permutation(x) + rng.choice([1.0, 2.0]),
]


@pytest.mark.parametrize("f", DRAWS)
def test_a_generator_that_is_an_argument_draws_afresh(f, engine):
    fast = gr.prepare(f, engine=engine)
    for seed in range(3):
        mine, theirs = np.random.default_rng(seed), np.random.default_rng(seed)
        for _ in range(4):
            assert_close(fast(X, mine), f(X, theirs))
    assert fast._allowance.traces <= 2


@pytest.mark.parametrize("f", DRAWS)
def test_a_draw_is_told_at_the_second_call(f):
    rng = np.random.default_rng(0)
    fast = gr.prepare(lambda x: f(x, rng), engine="numpy")
    first = fast(X)
    with pytest.warns(gr.StaleWarning, match='draws from rng.*"follow"'):
        assert_close(fast(X), first)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.normal(),
        lambda: random.gauss(0, 1),
        lambda: random.random(),
        lambda: np.random.default_rng().normal(),
        lambda: stats.norm.rvs(),
        eval("lambda: np.random.normal()"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*without a replay")
def test_the_global_generators(draw):
    fast = gr.prepare(lambda x: x + draw())
    fast(1.0)
    with pytest.warns(gr.StaleWarning, match="draws? from"):
        fast(1.0)
    fast = gr.prepare(lambda x: x + draw(), changes="follow")
    assert len({fast(1.0) for _ in range(5)}) == 5


@pytest.mark.parametrize("changes", ["warn", "follow"])
def test_a_function_that_seeds_its_generator_is_healthy(changes):
    def f(x):
        np.random.seed(0)
        return x + np.random.normal() + np.random.default_rng(1).normal()

    fast = gr.prepare(f, changes=changes)
    assert_close([fast(1.0), fast(2.0)], [f(1.0), f(2.0)])


def test_a_primitive_draws_for_itself():
    draw = gr.nondifferentiable(lambda: np.random.normal())
    fast = gr.prepare(lambda x: x + draw())
    assert fast(1.0) != fast(1.0)


def test_an_iterator():
    batches = iter(np.arange(9.0))
    fast = gr.prepare(lambda x: x * next(batches))
    fast(1.0)
    with pytest.warns(gr.StaleWarning, match="iterator batches"):
        fast(1.0)
    fast = gr.prepare(lambda x: x * next(batches), changes="follow")
    assert [fast(1.0), fast(1.0)] == [1, 2]
