import numpy as np
from scipy import interpolate as ip

from . import Call

RNG = np.random.default_rng(0)
X, POINTS = RNG.uniform(0.1, 0.9, 36), RNG.uniform(0, 5, (24, 2))
K, Q = np.arange(6.0), np.array([0.73, 2.61, 4.57])


def sites(x):
    return K + x[:6] / 4


def queries(x):
    return Q + x[30:33] / 9


def plane(x):
    return np.stack([queries(x), np.array([2.4, 2.7, 1.6])], axis=1)


def points(x):
    return POINTS + x[:24, None] / 9


def call(names, f, **options):
    names = " ".join(f"interpolate.{name}" for name in names.split())
    return Call(names, f, X, **{"step": 2e-4, **options})


def curve(name, *more, order=2, **options):
    def f(x):
        s = getattr(ip, name)(sites(x), x[6:12], *[make(x) for make in more], **options)
        return s(queries(x)), s.derivative()(Q), s.antiderivative()(Q), s.integrate(1 + x[12], 4.5)

    return call(name, f, order=order)


def fitpack(x):
    tck = ip.splrep(sites(x), x[6:12] - 0.5)
    others = [ip.splev(Q, f(tck)) for f in (ip.splder, ip.splantider)]
    return ip.splev(queries(x), tck), ip.splint(x[12], 4, tck), ip.spalde(2 + x[13], tck), others


def univariate(x):
    splines = [
        ip.InterpolatedUnivariateSpline(sites(x), x[6:12], k=2),
        ip.LSQUnivariateSpline(sites(x), x[6:12], [2 + x[20]], x[12:18]),
        ip.UnivariateSpline(sites(x), x[6:12]),
    ]
    return [(s(queries(x)), s.integral(1, 4), s.get_residual()) for s in splines]


def surface(s, x):
    slope = s.partial_derivative(1, 0)(Q, Q)
    return s(queries(x), Q), s.ev(Q, queries(x), 0, 1), s.integral(1 + x[0], 3, 1, 4), slope


def knots(x):
    return np.r_[[0.0] * 4, 2 + x[20], [6.0] * 4]


CALLS = [
    curve("CubicSpline"),
    curve("PchipInterpolator"),
    curve("Akima1DInterpolator", order=1),
    curve("CubicHermiteSpline", lambda x: x[12:18], order=1),
    curve("make_interp_spline", bc_type="natural"),
    curve("make_lsq_spline", knots, order=1),
    curve("make_smoothing_spline", lambda x: x[12:18], lambda x: x[18]),
    call("BSpline", lambda x: ip.BSpline(knots(x), x[:5] * (1 + 2j), 3)(queries(x), 1)),
    call(
        "PPoly BPoly",
        lambda x: [f(x[6:21].reshape(3, 5), sites(x))(queries(x)) for f in (ip.PPoly, ip.BPoly)],
    ),
    call("NdPPoly", lambda x: ip.NdPPoly(x[:20].reshape(2, 2, 5, 1), (sites(x), K[::5]))(plane(x))),
    call(
        "NdBSpline", lambda x: ip.NdBSpline((knots(x), K), x[:20].reshape(5, 4), (3, 1))(plane(x))
    ),
    call("interp1d", lambda x: ip.interp1d(sites(x), x[6:12])(queries(x))),
    call("splrep splev splint spalde splder splantider", fitpack),
    call("sproot", lambda x: ip.sproot(ip.splrep(sites(x), K - 2 + x[6:12] / 2))),
    call("splprep", lambda x: ip.splev(x[:2], ip.splprep([sites(x), x[6:12]], s=0)[0])),
    call(
        "make_splrep make_splprep",
        lambda x: [
            ip.make_splrep(sites(x), x[6:12])(Q),
            ip.make_splprep([sites(x), x[6:12]])[0](x[12]),
        ],
        since=(1, 15),
    ),
    call("InterpolatedUnivariateSpline LSQUnivariateSpline UnivariateSpline", univariate, order=1),
    call(
        "RectBivariateSpline",
        lambda x: surface(ip.RectBivariateSpline(sites(x), K, x.reshape(6, 6)), x),
    ),
    call(
        "LSQBivariateSpline",
        lambda x: ip.LSQBivariateSpline(*points(x).T, x[:24], [2 + x[30]], [], kx=2, ky=1)(Q, Q),
    ),
    call(
        "SmoothBivariateSpline bisplrep bisplev",
        lambda x: [
            ip.SmoothBivariateSpline(*points(x).T, x[:24], kx=1, ky=2)(Q, Q),
            ip.bisplev(queries(x), 2.0, ip.bisplrep(*POINTS.T, x[:24], kx=2, ky=2)),
        ],
    ),
    call(
        "RegularGridInterpolator interpn",
        lambda x: [
            ip.RegularGridInterpolator((sites(x), K), x.reshape(6, 6))(plane(x)),
            ip.interpn((sites(x), K), x.reshape(6, 6), plane(x), "splinef2d"),
        ],
    ),
    call(
        "RBFInterpolator",
        lambda x: ip.RBFInterpolator(points(x), x[:24], smoothing=x[25])(plane(x)),
    ),
    call("Rbf", lambda x: ip.Rbf(sites(x), x[6:12])(queries(x))),
    call(
        "LinearNDInterpolator NearestNDInterpolator griddata",
        lambda x: [
            ip.LinearNDInterpolator(points(x), x[:24], 0.0)(plane(x)),
            ip.NearestNDInterpolator(POINTS, x[:24])(plane(x)),
            ip.griddata(POINTS, x[:24], plane(x), fill_value=x[0]),
        ],
    ),
    call(
        "CloughTocher2DInterpolator",
        lambda x: ip.CloughTocher2DInterpolator(POINTS, x[:24], 0.0, 1e-13)(plane(X)),
    ),
    call(
        "BarycentricInterpolator",
        lambda x: ip.BarycentricInterpolator(K[:3], x[:3], wi=np.array([1, -2, 1.0]))(queries(x)),
    ),
    call("KroghInterpolator", lambda x: ip.KroghInterpolator(sites(x)[:3], x[6:9])(queries(x))),
]
