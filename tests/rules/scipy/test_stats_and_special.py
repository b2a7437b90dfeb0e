import os
import subprocess
import sys

import numpy as np
import pytest
from cases.programs import negative_binomial
from scipy import special, stats
from support import assert_close, central_differences

import gradrules as gr


def check(f, x, deep=True):
    x, dubbed = np.array(x, float), gr.overdub(f)
    value, gradient = gr.value_and_gradient(dubbed)(x)
    assert_close(value, f(x), 1e-11)
    assert_close(gradient, central_differences(f, x), 1e-7)
    if deep:
        v = np.cos(np.arange(x.size))
        assert_close(gr.jvp(dubbed, (x,), (v,))[1], gradient @ v, 1e-9)
        slope = gr.gradient(dubbed)
        along = central_differences(lambda t: slope(x + t * v) @ v, 0.0)
        assert_close(gr.hvp(dubbed)(x, v) @ v, along, 1e-6)
        prepared = gr.prepare(slope, engine="numpy")
        prepared(x)
        assert_close(prepared(x * 1.01), slope(x * 1.01), 1e-10)


def finite_sum(y):
    return np.sum(np.where(np.isfinite(y), y, 0))


softplus = getattr(special, "softplus", np.exp)  # it came with SciPy 1.15
CONTINUOUS = {
    **dict.fromkeys(
        "norm expon uniform cauchy laplace logistic halfnorm halfcauchy gumbel_r gumbel_l "
        "rayleigh".split(),
        (),
    ),
    **dict.fromkeys(
        "lognorm t gamma chi2 weibull_min invgamma pareto skewnorm vonmises".split(), (2.5,)
    ),
    "beta": (2.0, 3.0),
    "f": (3.0, 5.0),
    "truncnorm": (0.1, 2.0),
    "genextreme": (0.3,),
}
DISCRETE = {
    "poisson": (2.5,),
    "binom": (5, 0.3),
    "bernoulli": (0.3,),
    "nbinom": (2.5, 0.4),
    "geom": (0.3,),
    "betabinom": (5, 2.0, 3.0),
}
X, Q = np.array([-3.0, 0.45, 0.9, 2.1, 7.0]), np.array([0.1, 0.45, 0.8])


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name):
    dist, shapes = getattr(stats, name), CONTINUOUS[name]
    check(lambda p: finite_sum(dist.logpdf(X + p[0], *p[2:], scale=p[1])), [0.02, 1.3, *shapes])
    methods = (
        ["pdf"] if name in ("skewnorm", "vonmises") else "pdf cdf sf logcdf logsf ppf isf".split()
    )
    for method in methods:
        at = Q if method in ("ppf", "isf") else X
        check(
            lambda p, m=method, at=at: finite_sum(getattr(dist(*shapes, p[1], p[2]), m)(at * p[0])),
            [1, 0.1, 1.3],
            False,
        )
        edges = np.array([-np.inf, -1, 0, 1, 2, np.inf, np.nan])[
            1 if method == "pdf" else 0 : -2 if method == "pdf" else None
        ]
        scales = np.array([[1.0], [-1.0]])
        f = gr.overdub(lambda s, m=method, at=edges: getattr(dist, m)(at, *shapes, scale=s))
        with np.errstate(all="ignore"):
            assert_close(gr.vjp(f, scales)[0], f(scales))


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete(name):
    dist, (*fixed, last) = getattr(stats, name), DISCRETE[name]
    k = np.array([-1, 0, 1, 1, 1.5, 3, 9])
    for method in ["logpmf", "pmf"] + (
        [] if name == "betabinom" else ["cdf", "sf", "logcdf", "logsf"]
    ):
        check(
            lambda p, m=method: finite_sum(getattr(dist, m)(k, *fixed, p[0])),
            [last],
            method == "logpmf",
        )


PRIOR, NORMAL = stats.gamma(2, scale=3), stats.multivariate_normal([0, 1], [[2, 1], [1, 3]])
PROGRAMS = {
    "frozen outside": lambda p: PRIOR.logpdf(p).sum() + PRIOR.cdf(p[0]) + NORMAL.pdf(p[:2]),
    "half open": lambda p: stats.truncnorm.logpdf(
        1.0, -p[0] / p[1], (np.inf - p[0]) / p[1], p[0], p[1]
    ),
    "gev at zero": lambda p: (
        stats.genextreme.logpdf(p[1], p[0] - 0.7) + stats.genextreme.ppf(0.9, p[0] - 0.7)
    ),
    "normal": lambda p: stats.multivariate_normal.logpdf(
        np.eye(2), p[:2], [[p[1], 9], [p[0] / 2, p[2]]]
    ).sum(),
    "frozen normal": lambda p: stats.multivariate_normal(p, p).pdf(np.ones(3)),
    "dirichlet": lambda p: stats.dirichlet(p).logpdf(special.softmax(p)),
    "logsumexp": lambda p: special.logsumexp([[p[0], -np.inf, p[0]], p], axis=1).sum(),
    "signed": lambda p: np.prod(special.logsumexp(p, b=[p[0] - 0.7, 1, -p[1]], return_sign=True)),
    "softmax": lambda p: special.log_softmax(p)[0] * softplus(p[1]) + special.sinc(p[2]),
    "gammas": lambda p: (
        special.polygamma([0, 1, 2], p).sum()
        + special.multigammaln(p[2], 3)
        + special.zeta(3, p[0])
    ),
    "lambertw": lambda p: special.lambertw(p).real.sum() + special.lambertw(p[0], 1).imag,
    "counting": lambda p: (
        special.factorial(p[0]) + special.comb(p[2], p[0]) + special.perm(p[2], p[1])
    ),
    "spherical": lambda p: np.sum(
        special.spherical_jn([0, 1, 2], p)
        + special.spherical_yn(1, p, True)
        + special.spherical_in(1, p)
        + special.spherical_kn(0, p)
    ),
    "bessel": lambda p: np.sum(
        special.jvp(1, p) + special.yvp(0, p, 2) + special.ivp(1, p) + special.kvp(1, p, 3)
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    check(PROGRAMS[name], [0.7, 1.3, 2.2])


def test_negative_binomial():
    check(negative_binomial, [0.5, 0.2, -0.1, 0.1, 0.3])


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda x: stats.poisson.logpmf(x, 1), "integer"),
        (lambda x: special.spherical_jn(x, 1.0), "order"),
    ],
)
def test_refusals(f, match):
    with pytest.raises(gr.GradRulesError, match=match):
        gr.gradient(gr.overdub(f))(2.0)


def test_wrapped_ufuncs(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import gradrules as gr\nfrom scipy import special, stats\n"
        "def f(x):\n"
        "    y = special.expit(x)\n"
        "    return y + stats.norm.cdf(x) - special.ndtr(x) + special.logsumexp([0, x])\n"
        "assert abs(gr.gradient(gr.overdub(f))(0.0) - 0.75) < 1e-14\n"
    )
    subprocess.run([sys.executable, script], env={**os.environ, "SCIPY_ARRAY_API": "1"}, check=True)
