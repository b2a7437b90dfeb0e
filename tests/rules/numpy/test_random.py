import numpy as np
import pytest
from overdubbing.checks import X, check_like_plain
from scipy import stats

import gradrules as gr

DRAWS = [
    *[
        lambda r, x, name=name: getattr(r, name)(x[0], x[1], 4)
        for name in "normal laplace logistic gumbel uniform lognormal".split()
    ],
    lambda r, x: r.normal(loc=x, scale=[[1.0], [2.0]]),
    lambda r, x: r.normal(x[0]) + r.exponential(x) + r.rayleigh(scale=x[1], size=(2, 3)),
    lambda r, x: r.permutation(x) * x,
    lambda r, x: r.gamma([1.0, 2.0, 3.0], x),
    lambda r, x: r.multivariate_normal(x, np.eye(3) + 1, 2),
    lambda r, x: stats.norm.rvs(x[0], x[1], size=3, random_state=r),
    lambda r, x: r.poisson(x) * x + r.choice(3, p=x / x.sum()),
]


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("case", range(len(DRAWS)))
def test_a_draw_and_the_next_are_those_of_the_plain_call(case, make):
    def f(x):
        generator = make(0)
        return np.sum(DRAWS[case](generator, x) ** 2) * generator.random()

    check_like_plain(f)


def test_the_global_generator():
    check_like_plain(lambda x: np.random.seed(0) or np.random.normal(x[0], x[1]) ** 2)


def test_a_tracked_shape_is_refused():
    with pytest.raises(gr.NoRuleError, match="tracked shape"):
        gr.gradient(gr.overdub(lambda x: np.random.default_rng(0).gamma(x[0])))(X)


def test_the_old_uniform_takes_its_bounds_in_either_order():
    f = gr.overdub(lambda low: np.random.RandomState(0).uniform(low, 0.0))
    assert gr.value_and_gradient(f)(2.0) == pytest.approx((f(2.0), f(1.0)))
