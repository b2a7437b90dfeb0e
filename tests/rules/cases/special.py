import numpy as np
from scipy import stats
from scipy.special import _ufuncs as sp
from support import SCIPY

from . import case, positive, values

X, POSITIVE, UNIT = values(3), positive(3), values(3, low=0.15, high=0.85)
DEGREES = np.array([[0], [1], [4]], np.uint8)


def group(names, parameters, *arguments, **options):
    """One case for several ufuncs, each called with the plain `parameters` first."""
    ufuncs = tuple(getattr(sp, name) for name in names.split())
    return case(ufuncs, lambda *x: [f(*parameters, *x) for f in ufuncs], *arguments, **options)


def real(*args, **options):
    return group(*args, complex=False, **options)


def near(*points):
    """One case for many ufuncs, as (names, *arguments). Each argument that is a float moves.

    Those that this SciPy lacks are left out.
    """
    homes = (sp, getattr(stats, "_boost", None))
    calls = [
        (getattr(home, name), point)
        for names, *point in points
        for name in names.split()
        for home in homes
        if hasattr(home, name)
    ]

    def f(t):
        return [
            ufunc(*[x * (1 + t[i]) if type(x) is float else x for i, x in enumerate(point)])
            for ufunc, point in calls
        ]

    ufuncs = tuple(ufunc for ufunc, _ in calls)
    return case(ufuncs, f, values(4, low=-0.03, high=0.03), complex=False, single=False)


def moments(name):
    return " ".join(f"_{name}_{m}" for m in ("mean", "variance", "skewness", "kurtosis_excess"))


def methods(name):
    return " ".join(f"_{name}_{m}" for m in ("pdf", "cdf", "sf", "ppf", "isf"))


CASES = [
    near(
        ("gammainc gammaincc gammaincinv gammainccinv chdtr chdtrc chdtri stdtr stdtrit", 2.5, 0.4),
        ("betainc betaincc betaincinv betainccinv btdtr btdtri fdtr fdtrc fdtri", 2.5, 1.7, 0.4),
        ("gdtr gdtrc gdtrix", 2.5, 1.7, 0.4),
    ),
    near(
        ("btdtria gdtria nrdtrimn", 0.3, 1.7, 0.4),
        ("btdtrib gdtrib nrdtrisd", 1.7, 0.3, 0.4),
        ("chdtriv pdtrik stdtridf", 0.8, 1.3),
        ("fdtridfd", 3.0, 0.7, 2.0),
        ("bdtrik nbdtrik", 0.6, 7.0, 0.4),
        ("bdtrin nbdtrin", 3.0, 0.6, 0.4),
    ),
    near(
        ("chndtr chndtrix nctdtridf", 0.3, 2.0, 1.5),
        ("chndtridf chndtrinc", 4.0, 0.4, 0.6),
        ("nctdtr nctdtrit nctdtrinc", 4.0, 0.4, 0.6),
        # SciPy's own values of these have four digits, unless the noncentrality is tiny or huge.
        ("ncfdtr ncfdtri", 3.0, 5.0, 0, 0.6),
        ("ncfdtrinc", 2.0, 5.0, 4e-10, 1e-9),
        ("ncfdtridfd", 2.0, 0.8, 0, 2.0),
        ("ncfdtridfn", 0.25, 8.0, 0, 0.4),
    ),
    near(
        *[(methods(name), 0.4, 2.5, 1.5) for name in "beta ncx2 nct landau cauchy".split()],
        (
            methods("ncf") + " _skewnorm_cdf _skewnorm_sf _skewnorm_ppf _skewnorm_isf",
            0.4,
            2.5,
            3.5,
            1.5,
        ),
        ("_invgauss_cdf _invgauss_sf _invgauss_ppf _invgauss_isf", 0.4, 2.5, 1.5),
    ),
    near(
        *[(moments(name), 9.0, 0.4) for name in "beta binom nbinom ncx2 nct".split()],
        (moments("ncf"), 3.0, 15.0, 1.5),
        ("_binom_pmf _binom_pdf _binom_cdf _binom_sf", 3, 7.0, 0.4),
        ("_nbinom_pmf _nbinom_pdf _nbinom_cdf _nbinom_sf", 3, 7.0, 0.4),
        ("_scaled_exp1", 0.4),
        ("_cosine_cdf _cosine_invcdf _log1pmx _riemann_zeta zetac", 0.4),
        ("_log1mexp", -0.4),
        ("_gen_harmonic", 40, 1.3),
        ("_normalized_gen_harmonic", 2, 7, 40, 1.3),
        ("_zeta", 2.5, 1.3),
    ),
    near(
        ("kolmogorov kolmogi _kolmogc _kolmogci _kolmogp", 0.7),
        ("smirnov smirnovi _smirnovc _smirnovci _smirnovp", np.int32(7), 0.35),
        ("tklmbda", 0.7, 0.3),
        ("voigt_profile wright_bessel log_wright_bessel besselpoly", 0.7, 1.3, 0.4),
        ("_bivariate_normal_cdf", 0.7, 1.3, 0.4),
        ("ellipj", 2.7, 0.4),
        ("elliprc", 0.7, -1.3),
    ),
    near(("jv yv iv kv jve yve ive kve hankel1 hankel2e struve modstruve", 1.3, 2.2)),
    near(
        ("hyp0f1", 1.3, 0.4),
        ("hyp1f1 hyperu", 0.7, 1.3, 2.4),
        ("hyp2f1", 0.7, 1.3, 2.4, 0.3),
        ("eval_gegenbauer eval_genlaguerre", 4, 0.7, 0.3),
        ("eval_jacobi", 4, 0.7, 1.3, 0.3),
        ("lpmv", 1, 3, 0.3),
    ),
    near(
        ("ber bei ker kei berp beip kerp keip kelvin itj0y0 iti0k0", 1.3),
        ("it2j0y0 it2i0k0 itstruve0 it2struve0 itmodstruve0", 0.8),
        ("pbdv pbvv pbwa", 2, 0.7),
        ("mathieu_cem mathieu_sem", 2, 3, 25.0),
    ),
    group("gamma rgamma psi", (), values(2, low=-0.9, high=-0.1)),
    group("loggamma psi rgamma exp1 expi spence log1p", (), POSITIVE),
    real("gammaln entr cbrt y0 y1 k0 k1 k0e k1e ellipkm1", (), POSITIVE),
    real("beta betaln poch binom agm rel_entr kl_div powm1", (), POSITIVE, positive(2, 1)),
    group("erf erfc erfi erfcx dawsn ndtr log_ndtr wofz", (), X),
    group("expm1 wrightomega _sinpi _cospi", (), X),
    real("erfinv erfcinv ndtri logit ellipk ellipe", (), UNIT),
    real("ndtri_exp", (), values(3, low=-3, high=-0.2)),
    real("exp2 exp10 cosm1 expit log_expit exprel j0 j1 i0 i1", (), X),
    real("i0e i1e sindg cosdg tandg cotdg", (), values(4, low=-80, high=80)),
    real("radian", (), X, X, X),
    group("xlogy xlog1py", (), X, POSITIVE),
    real("huber pseudo_huber boxcox boxcox1p owens_t", (), POSITIVE, X),
    real("inv_boxcox inv_boxcox1p", (), UNIT, values(3, low=-0.6, high=0.6)),
    group("jv yv iv kv kve", (1,), POSITIVE),
    group("hankel1 hankel2 hankel1e hankel2e hyp0f1", (0.7,), POSITIVE),
    real("jve yve ive _zeta", (1.5,), POSITIVE),
    real("yn kn expn pdtr pdtrc", (DEGREES // 2,), POSITIVE),
    group("airy sici shichi fresnel", (), POSITIVE),
    case(sp._lambertw, lambda z: [sp._lambertw(z, k, 1e-12) for k in (0, -1)], POSITIVE),
    real("gammainc gammaincc gammaincinv gammainccinv pdtri", (2,), UNIT),
    real("bdtr bdtrc bdtri nbdtr nbdtrc nbdtri", (np.int64(2), np.int64(5)), UNIT),
    group("elliprf elliprd elliprg", (), POSITIVE, POSITIVE, positive()),
    group("elliprj", (1.0, 2.0), positive(), positive()),
    group("elliprc", (), POSITIVE, positive()),
    real("ellipkinc ellipeinc", (), values(3, low=-6, high=6), UNIT),
    group("hyp1f1", (0.5, 1.7), X, complex=SCIPY >= (1, 14)),  # before, its own value is wrong
    group("hyp2f1", (0.5, 1.2, 2.3), values(3, low=-0.5, high=0.4)),
    group("eval_legendre eval_chebyt eval_chebyu eval_chebyc eval_chebys", (DEGREES,), UNIT),
    group("eval_sh_legendre eval_sh_chebyt eval_sh_chebyu eval_laguerre", (3,), UNIT),
    real("eval_legendre eval_chebyt eval_chebyu eval_laguerre", (np.c_[[0, 2.5]],), UNIT),
    real("eval_legendre eval_chebyt eval_chebyu", (np.c_[[-4, -1]],), UNIT),
    group("eval_gegenbauer eval_genlaguerre", (DEGREES, 0.7), UNIT),
    group("eval_jacobi eval_sh_jacobi", (DEGREES, 1.5, 0.7), UNIT),
    real("eval_hermite eval_hermitenorm", (DEGREES,), UNIT),
]
