import numpy as np
from scipy import stats
from scipy.stats._distr_params import distcont, distdiscrete

from . import Call

P = [0.7, 1.3, 2.2]
DATA, POINTS = np.sin(np.arange(1.0, 13) ** 2), np.cos(np.arange(10.0)).reshape(5, 2)
EYE = np.eye(2)
# SciPy's own examples, but for those that lie on a special case or are too sharp for differences.
SHAPES = {name: shapes for name, shapes in distcont + distdiscrete if isinstance(name, str)} | {
    "fatiguelife": (0.8,),
    "kappa4": (0.2, 0.1),
    "rel_breitwigner": (2.0,),
    "poisson_binom": (),
}
FAMILIES = """
    alpha anglit arcsine argus beta betaprime bradford burr burr12 cauchy chi chi2 cosine
    crystalball dgamma dweibull expon exponnorm exponpow exponweib f fatiguelife fisk foldcauchy
    foldnorm gamma genexpon genextreme gengamma genhalflogistic genlogistic gennorm genpareto gibrat
    gompertz gumbel_l gumbel_r halfcauchy halfgennorm halflogistic halfnorm hypsecant invgamma
    invgauss invweibull jf_skew_t johnsonsb johnsonsu kappa3 kappa4 kstwobign laplace
    laplace_asymmetric levy levy_l loggamma logistic loglaplace lognorm loguniform lomax maxwell
    mielke moyal nakagami norm pareto pearson3 powerlaw powerlognorm powernorm rayleigh rdist
    recipinvgauss reciprocal rel_breitwigner rice semicircular skewcauchy skewnorm t trapezoid
    triang truncexpon truncnorm truncpareto truncweibull_min tukeylambda uniform wald weibull_max
    weibull_min wrapcauchy bernoulli betabinom betanbinom binom boltzmann dlaplace geom logser
    nbinom planck poisson skellam yulesimon
"""
COSTLY = """
    gausshyper genhyperbolic geninvgauss ncf nct ncx2 norminvgauss vonmises vonmises_line
    nchypergeom_fisher zipf zipfian
"""


def family(name, methods="logpdf cdf", since=(1, 13)):
    """In the shapes that need not be integers, the location and the scale."""
    if not hasattr(stats, name):
        return Call(f"stats.{name}", None, None, since=since)
    dist, shapes = getattr(stats, name), SHAPES[name]
    free = [i for i, info in enumerate(dist._shape_info()) if not info.integrality]
    place = {} if isinstance(dist, stats.rv_discrete) else {"loc": 0.1, "scale": 1.2}
    methods = methods if place else methods.replace("pdf", "pmf")
    is_searched = place and type(dist)._ppf is stats.rv_continuous._ppf
    points = np.array([0.5, 0.9]) if is_searched else dist.ppf([0.3, 0.75], *shapes, **place)

    def f(p):
        given = [p[free.index(i)] if i in free else shape for i, shape in enumerate(shapes)]
        given += list(p[len(free) :])
        return [getattr(dist, method)(points, *given) for method in methods.split()]

    x = [*[shapes[i] for i in free], *place.values()]
    return Call(f"stats.{name}", f, x, order=1, since=since, step=1e-4)


def call(names, f, **options):
    return Call(
        " ".join(f"stats.{name}" for name in names.split()), f, P, **{"order": 1, **options}
    )


def matrix(p):
    return np.array([[p[1], p[0] / 2], [p[0] / 2, p[2]]])


def sample(p):
    return DATA * p[0] + DATA**2 * p[1] + DATA**3 * p[2]


def each(names, *args, **options):
    """Statistics of one sample."""
    return call(
        names, lambda p: [getattr(stats, n)(sample(p) + 4, *args) for n in names.split()], **options
    )


def rng():
    return np.random.default_rng(0)


class Ramp(stats.rv_continuous):
    def _pdf(self, x, rate):
        return rate**2 * x * np.exp(-rate * x)


class Steps(stats.rv_discrete):
    def _pmf(self, k, ratio):
        return (1 - ratio) * ratio**k


RAMP, STEPS, NORMAL = Ramp(a=0), Steps(), stats.multivariate_normal

CALLS = [
    *map(family, FAMILIES.split()),
    *[family(name, "logpdf") for name in COSTLY.split()],
    family("irwinhall", "cdf", since=(1, 14)),
    family("dpareto_lognorm", "logpdf", since=(1, 15)),
    family("landau", "cdf", since=(1, 15)),
    family("ksone", "cdf"),
    call("poisson_binom", lambda p: stats.poisson_binom(p / 3).cdf([0, 1]), since=(1, 15)),
    call("gamma", lambda p: [stats.gamma.ppf(*p), stats.gamma.logsf(p[2], p[1])], order=2),
    call("foldnorm", lambda p: stats.foldnorm(p[1], scale=p[2]).interval(p[0]), order=2),
    call(
        "weibull_min",
        lambda p: [
            stats.weibull_min(*p).stats("mvsk"),
            stats.weibull_min(*p).entropy(),
            stats.weibull_min(*p).rvs(2, rng()),
            stats.weibull_min(*p).support()[0],
            stats.weibull_min.nnlf(p, DATA + 3),
        ],
    ),
    call("rv_continuous", lambda p: [RAMP.logpdf(p, p[0]), RAMP(p[0]).cdf(p[1])]),
    call("rv_discrete", lambda p: [STEPS.pmf([0, 2], p[0]), STEPS.cdf(2.5, p[0])]),
    call("rv_histogram", lambda p: stats.rv_histogram((p, np.arange(4.0)), density=True).cdf(p)),
    call("multivariate_normal", lambda p: NORMAL.logpdf(POINTS, p[:2], EYE * p[2]), order=2),
    call(
        "multivariate_normal",
        lambda p: NORMAL.cdf([[1, 2], [0, np.inf]], p[:2], matrix(p), lower_limit=[-1, -np.inf]),
        order=2,
    ),
    call(
        "Covariance", lambda p: NORMAL.pdf(POINTS, cov=stats.Covariance.from_precision(matrix(p)))
    ),
    call("multivariate_t", lambda p: stats.multivariate_t.logpdf(POINTS, p[:2], matrix(p), p[2])),
    call("matrix_normal", lambda p: stats.matrix_normal.logpdf(EYE, None, EYE * p[0], matrix(p))),
    call("wishart", lambda p: stats.wishart.logpdf(matrix(p), p[2], EYE * p[0])),
    call("invwishart", lambda p: stats.invwishart(p[2], EYE * p[0]).logpdf(matrix(p)), order=2),
    call("dirichlet", lambda p: [stats.dirichlet(p).pdf([0.2, 0.3]), stats.dirichlet.entropy(p)]),
    call("multinomial", lambda p: stats.multinomial.logpmf([1, 2, 0], 3, p / p.sum())),
    call("dirichlet_multinomial", lambda p: stats.dirichlet_multinomial.logpmf([1, 2, 0], p, 3)),
    call(
        "vonmises_fisher",
        lambda p: stats.vonmises_fisher.logpdf([0, 0.6, 0.8], p / np.linalg.norm(p), p[2]),
    ),
    call(
        "gaussian_kde",
        lambda p: [
            stats.gaussian_kde(sample(p), p[2] / 5, np.exp(DATA * p[0]))(p),
            stats.gaussian_kde(POINTS.T * p[:2, None]).logpdf(p[1:]),
        ],
        order=2,
    ),
    call(
        "Normal Uniform Mixture",
        lambda p: [
            stats.Mixture([stats.Normal(mu=p[0], sigma=p[1]), stats.Normal()]).logpdf(p),
            stats.Uniform(a=-p[0], b=p[2]).icdf(p[0]),
        ],
        since=(1, 15),
    ),
    call(
        "truncate",
        lambda p: stats.truncate(stats.Normal(mu=p[0], sigma=p[1]), p[2]).mean(),
        since=(1, 15),
    ),
    call("gompertz", lambda p: stats.gompertz.entropy([p[0], 200 * p[1]])),
    each("skew kurtosis zscore gzscore gmean hmean sem iqr variation gstd median_abs_deviation"),
    each("tstd tsem tvar tmean kstat kstatvar entropy differential_entropy jarque_bera chisquare"),
    each("circmean circvar circstd"),
    each("moment pmean boxcox yeojohnson scoreatpercentile", 3),
    each("trim_mean expectile", 0.2),
    call("describe", lambda p: stats.describe(sample(p))[1:]),
    call(
        "pearsonr linregress theilslopes siegelslopes",
        lambda p: [
            tuple(f(sample(p), DATA + p[0]))
            for f in (stats.pearsonr, stats.linregress, stats.theilslopes, stats.siegelslopes)
        ],
    ),
    call(
        "ttest_1samp ttest_ind ttest_rel f_oneway bartlett levene",
        lambda p: [
            tuple(stats.ttest_1samp(sample(p), p[0])),
            tuple(stats.ttest_ind(sample(p), DATA, equal_var=False)),
            *[tuple(f(sample(p), DATA)) for f in (stats.ttest_rel, stats.f_oneway)],
            *[tuple(f(sample(p), DATA)) for f in (stats.bartlett, stats.levene)],
        ],
    ),
    call(
        "wasserstein_distance energy_distance zmap boxcox_llf yeojohnson_llf",
        lambda p: [
            stats.wasserstein_distance(sample(p), p, v_weights=p),
            stats.energy_distance(sample(p), p),
            stats.zmap(p, sample(p)),
            stats.boxcox_llf(p[0], p),
            stats.yeojohnson_llf(p[0], sample(p)),
        ],
    ),
]
