"""The edges of `scipy.stats`: special cases of parameters, tails, replays and refusals."""

import math

import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats
from support import assert_close

import gradrules as gr

pytestmark = pytest.mark.filterwarnings("error::gradrules.DerivativeWarning")
X = np.array([0.4, 1.1])


def slope(f, x):
    return gr.derivative(gr.overdub(f))(x)


def differences(f, x, h=1e-3):
    return (8 * (f(x + h) - f(x - h)) - f(x + 2 * h) + f(x - 2 * h)) / (12 * h)


@pytest.mark.parametrize(
    "f",
    [
        lambda c: stats.genextreme.logpdf(X, c * np.ones(2)) + stats.genextreme.isf(0.2, c),
        lambda c: stats.genextreme.nnlf((c, 0, 1), X),
        lambda c: stats.genpareto.pdf(X, c) + stats.genpareto.logsf(X, c),
        lambda c: stats.kappa4.logpdf(X, c, 2 * c) + stats.kappa4.cdf(X, c, 2 * c),
        lambda a: stats.skewnorm.pdf(X, a) + stats.skewnorm.sf(X, a),
        lambda x: stats.genlogistic.logpdf(x, 3.0),
        lambda x: stats.gennorm.cdf(x, 2 + x),
        lambda loc: stats.gamma.moment(3, 2.0, loc=loc),
        lambda power: stats.yeojohnson(X - 0.5, power) + stats.yeojohnson(X - 0.5, power + 2),
    ],
)
def test_special_cases_at_zero(f):
    assert_close(slope(f, 0.0), differences(f, 0.0), 1e-7)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda p: stats.binom.pmf(1, 4, p), 4),
        (lambda p: stats.binom.cdf(0, 4, p), -4),
        (lambda mu: stats.poisson.pmf([0, 1, 2], mu), [-1, 1, 0]),
        (lambda kappa: stats.vonmises.logpdf(X, kappa), np.cos(X)),
        (lambda b: stats.rice.pdf(X, b), [0, 0]),
        (lambda q: stats.expon.ppf(q), 1),
        (lambda x: stats.t.logpdf(1 + x, np.inf), -1),
        (lambda a: stats.gamma.pdf(0.0, 2 + a, scale=1 + a), 0),
    ],
)
def test_slopes_from_within(f, expected):
    assert_close(slope(f, 0.0), expected)


@pytest.mark.parametrize(("dist", "expected"), [(stats.cauchy, -2), (stats.logistic, -0.5)])
def test_curvature_at_the_centre(dist, expected):
    assert_close(gr.derivative(gr.derivative(gr.overdub(dist.logpdf)))(0.0), expected)


def test_a_special_case_with_no_formula_is_told():
    with pytest.warns(gr.DerivativeWarning, match="test of equality"):
        slope(lambda c: stats.triang.cdf(X / 2, c * np.ones(2)), 1.0)


def test_far_tails():
    assert_close(
        slope(lambda x: stats.truncnorm.logcdf(x, -1, 30), 9.0), stats.truncnorm.pdf(9.0, -1, 30)
    )
    assert_close(slope(stats.gumbel_l.logsf, 50.0), -math.exp(50))
    assert_close(slope(stats.laplace.logpdf, 900.0), -1)
    assert slope(stats.gumbel_r.pdf, -800.0) == 0


def test_third_derivative_of_a_tail_in_point_and_shape():
    f = gr.overdub(lambda t: stats.weibull_min.cdf(t, 2 * t))
    expected = mp.diff(lambda t: -mp.expm1(-(t ** (2 * t))), 0.8, 3)
    assert_close(gr.derivative(gr.derivative(gr.derivative(f)))(0.8), float(expected))


def test_integrals_of_the_density():
    for f in (lambda k: stats.vonmises.cdf(1.0, k), lambda b: stats.truncexpon.moment(3, b)):
        assert_close(slope(f, 2.0), differences(f, 2.0), 1e-7)


def test_tails_of_a_discrete_distribution_are_flat_between_its_points():
    assert slope(lambda k: stats.poisson.cdf(k, 2), 1.5) == 0
    assert slope(lambda mu: stats.poisson.ppf(0.3, mu), 2.0) == 0


@pytest.mark.parametrize("name", ["gamma", "t", "lognorm", "genextreme", "burr12", "truncnorm"])
def test_a_replay_takes_any_data_and_parameters(name):
    dist, calls = getattr(stats, name), []

    def f(p, x):
        calls.append(1)
        y = dist.logpdf(x, *p[: dist.numargs], scale=p[2]) + dist(*p[: dist.numargs]).logsf(x)
        return np.sum(np.where(y > -1e300, y, 0))

    prepared = gr.prepare(gr.value_and_gradient(gr.overdub(f)), engine="numpy")
    cases = [(np.array([0.3, 2, 1]), X), (np.array([0.6, 3, 2]), np.array([-4.0, 0.9]))]
    found = [prepared(*case) for case in cases]
    assert len(calls) == 1
    assert_close(found[1][0], f(*cases[1]))
    assert_close(found[1][1], gr.gradient(gr.overdub(f))(*cases[1]))


def test_a_compiled_loop_keeps_the_derivative_of_a_formula():
    def f(p):
        total = 0.0
        for i in range(200):
            total += stats.cauchy.logpdf(i / 100, p) + stats.norm.ppf(special.expit(p * i / 200))
        return total

    prepared = gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy")
    assert_close(prepared(0.7), gr.gradient(gr.overdub(f))(0.7))
    assert "compiled: the loop" in prepared.explain(0.7)


def test_a_frozen_distribution_is_scipys():
    def f(x):
        frozen = stats.truncexpon(x, scale=2)
        frozen.random_state = 3
        assert type(frozen) is type(stats.truncexpon(1))
        assert frozen.random_state is not stats.truncexpon.random_state
        return frozen.b + frozen.support()[1]

    assert slope(f, 1.0) == 3


def test_single_precision_gives_scipys_value():
    x = X.astype(np.float32)
    value = gr.vjp(gr.overdub(lambda x: stats.gamma.logpdf(x, x[0], x[0] / 2, x[1])), x)[0]
    np.testing.assert_array_equal(value, stats.gamma.logpdf(x, x[0], x[0] / 2, x[1]), strict=True)


class Decay(stats.rv_continuous):
    def _pdf(self, x):
        if np.any(x < 0):
            raise ValueError("SciPy never asks for a point outside the support")
        return self.rate * np.exp(-self.rate * x)


def test_a_subclass_with_a_tracked_attribute():
    def f(rate):
        dist = Decay(a=0)
        dist.rate = rate
        return dist.pdf([-1.0, 1.0]).sum() + dist.cdf(1.0)

    assert_close(slope(f, 0.5), 1.5 * math.exp(-0.5), 1e-7)


def test_a_subclass_has_the_slope_of_its_own_tail():
    class Stretched(type(stats.norm)):
        def _cdf(self, x):
            return super()._cdf(2 * x)

    assert_close(slope(Stretched().cdf, 0.5), 2 * stats.norm.pdf(1))


def test_covariance_object_is_not_judged_by_its_matrix():
    cov = stats.Covariance.from_diagonal([1.0, 1e-12])
    assert_close(slope(lambda k: stats.multivariate_normal.logpdf([k, 2e-6], None, cov), 2.0), -2)


def test_orthant_probability_in_three_dimensions():
    def f(r):
        return stats.multivariate_normal.cdf(np.zeros(3), cov=r + (1 - r) * np.eye(3))

    assert_close(slope(f, 0.3), 3 / (4 * math.pi * math.sqrt(1 - 0.3**2)), 1e-7)


def test_kernel_of_zero_weight():
    def f(w):
        return stats.gaussian_kde([0.0, 1, 3], 0.5, [1, 1, w]).logpdf(2.0)[0]

    assert_close(slope(f, 0.0), (4 * f(1e-6) - f(2e-6) - 3 * f(0.0)) / 2e-6, 1e-5)


def test_a_remembered_interval_is_not_reused():
    result = stats.tukey_hsd([1.0, 2, 4], [2.0, 5, 6])
    high = result.confidence_interval(0.9).high[0, 0]
    radius = stats.t.ppf(0.95, 4)  # for two samples, the range is a multiple of Student's t
    expected = high / radius / stats.t.pdf(radius, 4) / 2
    assert_close(slope(lambda q: result.confidence_interval(q).high[0, 0], 0.9), expected, 1e-6)


def test_resampling_draws_what_the_plain_call_draws():
    def f(x):
        method = stats.PermutationMethod(n_resamples=20, random_state=np.random.default_rng(0))
        return tuple(stats.pearsonr(x, np.arange(6.0), method=method))

    x = np.cos(np.arange(6.0))
    assert_close(gr.vjp(gr.overdub(f), x)[0], f(x))


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda n: stats.binom.pmf(1, n, 0.5), "in n, which must be an integer"),
        (lambda a: stats.gamma.rvs(a), "rvs has no derivative"),
        (lambda x: stats.pearson3.pdf(1.0, x - 2), "Move the shape off zero"),
        (lambda x: stats.genextreme.mean(x - 2), "Move the shape off zero"),
        (lambda x: stats.norm.pdf(x * 1j), "complex"),
        (lambda x: stats.multivariate_normal.pdf(X, X, np.full((2, 2), x), True), "singular"),
        (lambda x: stats.multivariate_normal(X, x).cov_object.whiten(X).sum(), "from_cholesky"),
    ],
)
def test_refusals(f, match):
    with pytest.raises(gr.GradRulesError, match=match):
        slope(f, 2.0)


def test_a_statistic_without_source():
    statistic = eval("lambda x, axis: stats.skew(x, axis)")

    def f(x):
        draw = np.random.default_rng(0).normal
        return stats.monte_carlo_test(
            x * np.arange(4) ** 2, draw, statistic, n_resamples=2
        ).statistic

    with pytest.raises(gr.GradRulesError, match="could not rewrite"):
        slope(f, 2.0)


def test_a_replayed_solver_sees_the_new_attribute_of_a_subclass():
    def median(rate):
        dist = Decay(a=0)
        dist.rate = rate
        return dist.median()

    prepared = gr.prepare(gr.gradient(gr.overdub(median)), engine="numpy")
    for rate in (0.7, 0.8):
        assert_close(prepared(rate), -math.log(2) / rate**2, 1e-7)


@pytest.mark.parametrize("lam", [0.0, 5e-5, 0.3])
def test_tukeys_quantiles_where_his_tail_is_approximated(lam):
    def f(lam):
        return stats.tukeylambda.ppf(0.01, lam) + 3 * stats.tukeylambda.isf(0.2, lam)

    assert slope(f, lam) == pytest.approx(differences(f, lam), rel=1e-8)
