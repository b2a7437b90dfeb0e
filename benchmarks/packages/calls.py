"""Calls into published packages, chosen before any was tried. Each returns (f, x).

requirements.txt has the versions.
"""

import numpy as np

CALLS = {}


def call(build):
    CALLS[build.__name__] = build
    return build


def A(*v):
    return np.array(v, dtype=float)


def _regression(n=60):
    r = np.random.default_rng(0)
    X = np.column_stack([np.ones(n), r.normal(size=(n, 2))])
    eta = X @ A(0.3, 0.6, -0.4)
    return (
        X,
        (r.random(n) < 1 / (1 + np.exp(-eta))) * 1.0,
        r.poisson(np.exp(eta)) * 1.0,
        eta + r.normal(size=n),
    )


# pvlib
@call
def pvlib_i_from_v():
    from pvlib import pvsystem

    v = np.linspace(0, 30, 12)
    return lambda x: np.sum(pvsystem.i_from_v(v, x[0], x[1] * 1e-9, x[2], x[3], x[4])), A(
        7, 1.2, 0.3, 300, 1.6
    )


@call
def pvlib_singlediode_pmp():
    from pvlib import pvsystem

    return lambda x: pvsystem.singlediode(x[0], x[1] * 1e-9, x[2], x[3], x[4])["p_mp"], A(
        7, 1.2, 0.3, 300, 1.6
    )


@call
def pvlib_max_power_newton():
    from pvlib import pvsystem

    return lambda x: pvsystem.max_power_point(x[0], x[1] * 1e-9, x[2], x[3], x[4], method="newton")[
        "p_mp"
    ], A(7, 1.2, 0.3, 300, 1.6)


@call
def pvlib_perez_tilt():
    from pvlib import irradiance

    z, az = np.linspace(20, 75, 9), np.linspace(100, 250, 9)

    def f(x):
        return np.sum(
            irradiance.get_total_irradiance(
                x[0],
                x[1],
                z,
                az,
                700 + 0 * z,
                700 * np.cos(np.radians(z)) + 100,
                100 + 0 * z,
                dni_extra=1367.0,
                albedo=x[2],
                model="perez",
            )["poa_global"]
        )

    return f, A(31, 171, 0.25)


@call
def pvlib_pandas_yield():
    import pandas as pd
    from pvlib import irradiance, pvsystem, solarposition, temperature

    t = pd.date_range("2020-06-01 08:00", periods=9, freq="h", tz="UTC")
    sp = solarposition.get_solarposition(t, 45, 0)
    dni, dhi, ghi = (pd.Series(c, index=t) for c in (700.0, 100.0, 650.0))

    def f(x):
        poa = irradiance.get_total_irradiance(x[0], x[1], sp.zenith, sp.azimuth, dni, ghi, dhi)[
            "poa_global"
        ]
        return pvsystem.pvwatts_dc(
            poa, temperature.faiman(poa, 20.0, 2.0, x[2], 6.8), 250, -0.004
        ).sum()

    return f, A(31, 171, 25)


@call
def pvlib_iam_physical():
    from pvlib import iam

    return lambda x: np.sum(iam.physical(np.linspace(5, 85, 9), n=x[0], K=x[1], L=x[2] * 1e-3)), A(
        1.526, 4, 2
    )


# fluids, ht
@call
def fluids_friction_factor():
    import fluids

    return lambda x: fluids.friction_factor(Re=x[0] * 1e5, eD=x[1] * 1e-4), A(1.3, 2)


@call
def fluids_colebrook():
    import fluids

    return lambda x: fluids.friction.Colebrook(x[0] * 1e5, x[1] * 1e-4), A(1.3, 2)


@call
def fluids_v_terminal():
    import fluids

    return lambda x: fluids.drag.v_terminal(
        D=x[0] * 1e-3, rhop=x[1] * 1e3, rho=1000.0, mu=x[2] * 1e-3
    ), A(0.7, 2.6, 1.1)


@call
def fluids_tank_level():
    import fluids

    def f(x):
        return fluids.TANK(
            D=x[0],
            L=x[1],
            horizontal=True,
            sideA="ellipsoidal",
            sideB="ellipsoidal",
            sideA_a=0.3,
            sideB_a=0.3,
        ).h_from_V(x[2], method="brenth")

    return f, A(1.2, 4, 1.7)


@call
def ht_effectiveness_ntu():
    import ht

    return lambda x: ht.effectiveness_NTU_method(
        mh=x[0],
        mc=x[1],
        Cph=1860.0,
        Cpc=1900.0,
        subtype="crossflow, mixed Cmax",
        Tci=15,
        Thi=130,
        UA=x[2] * 1e3,
    )["Q"], A(5.2, 1.45, 3.04)


@call
def ht_tube_bank():
    import ht

    return lambda x: ht.dP_Zukauskas(
        Re=x[0] * 1e4, n=7, ST=x[1] * 1e-2, SL=x[2] * 1e-2, D=0.0164, rho=1.217, Vmax=12.6
    ), A(1.39, 3.13, 3.43)


# colour-science
@call
def colour_srgb_to_lab():
    import colour

    return lambda x: np.sum(colour.XYZ_to_Lab(colour.sRGB_to_XYZ(x)) * A(1, 2, 3)), A(
        0.3, 0.55, 0.7
    )


@call
def colour_delta_e_2000():
    import colour

    return lambda x: colour.delta_E(x, A(55, 12, -30), method="CIE 2000"), A(50, 20, -18)


@call
def colour_ciecam02():
    import colour

    def f(x):
        s = colour.XYZ_to_CIECAM02(x, A(95.05, 100, 108.88), 318.31, 20.0)
        return s.J + s.C

    return f, A(25, 20, 12)


@call
def colour_spectrum_to_xyz():
    import colour

    shape = colour.SpectralShape(400, 700, 20)
    cmfs = colour.MSDS_CMFS["CIE 1931 2 Degree Standard Observer"].copy().align(shape)
    ill = colour.SDS_ILLUMINANTS["D65"].copy().align(shape)
    return (
        lambda x: (
            colour.sd_to_XYZ(
                colour.SpectralDistribution(x, shape.wavelengths), cmfs, ill, method="Integration"
            )
            @ A(1, 2, 3)
        ),
        np.linspace(0.2, 0.8, 16),
    )


# statsmodels
@call
def sm_logit():
    import statsmodels.api as sm

    X, yb, _, _ = _regression()
    return sm.Logit(yb, X).loglike, A(0.1, 0.4, -0.2)


@call
def sm_negbin():
    import statsmodels.api as sm

    X, _, yc, _ = _regression()
    m = sm.NegativeBinomial(yc, X)
    m._transparams = False
    return m.loglike, A(0.1, 0.4, -0.2, 0.5)


@call
def sm_glm_gamma():
    import statsmodels.api as sm

    X, _, _, y = _regression()
    return sm.GLM(np.exp(y / 2), X, family=sm.families.Gamma(sm.families.links.Log())).loglike, A(
        0.1, 0.4, -0.2
    )


@call
def sm_ordered():
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    X, _, yc, _ = _regression()
    return OrderedModel(np.minimum(yc, 2).astype(int), X[:, 1:], distr="probit").loglike, A(
        0.4, -0.2, -0.5, 0.1
    )


@call
def sm_sarimax():
    import statsmodels.api as sm

    return sm.tsa.SARIMAX(_regression()[3], order=(1, 0, 1)).loglike, A(0.4, 0.2, 1.3)


# scikit-learn
@call
def sk_matern_kernel():
    from sklearn.gaussian_process.kernels import Matern

    X = _regression(12)[0][:, 1:]
    return lambda x: np.sum(Matern(length_scale=x, nu=2.5)(X)), A(0.8, 1.4)


@call
def sk_gp_lml():
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process import kernels as k

    X, _, _, y = _regression(20)
    gp = GaussianProcessRegressor(
        k.ConstantKernel() * k.RBF([1.0, 1.0]) + k.WhiteKernel(), optimizer=None
    ).fit(X[:, 1:], y)
    return lambda x: gp.log_marginal_likelihood(x), A(0.2, -0.1, 0.3, -0.5)


@call
def sk_gp_predict():
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process import kernels as k

    X, _, _, y = _regression(20)
    gp = GaussianProcessRegressor(k.RBF(), alpha=0.1, optimizer=None).fit(X[:, 1:], y)

    def f(x):
        m, s = gp.predict(x.reshape(1, -1), return_std=True)
        return m[0] + 2 * s[0]

    return f, A(0.2, -0.4)


@call
def sk_pipeline_proba():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    X, yb, _, _ = _regression()
    m = make_pipeline(StandardScaler(), LogisticRegression()).fit(X[:, 1:], yb)
    return lambda x: m.predict_proba(x.reshape(1, -1))[0, 1], A(0.2, -0.4)


# pykalman
@call
def pykalman_loglik():
    from pykalman import KalmanFilter

    y = np.cumsum(_regression(15)[3])[:, None]

    def f(x):
        return KalmanFilter(
            transition_matrices=np.array([[1, 1], [0, x[0]]]),
            observation_matrices=[[1.0, 0.0]],
            transition_covariance=x[1] * np.eye(2),
            observation_covariance=x[2] * np.eye(1),
        ).loglikelihood(y)

    return f, A(0.8, 0.3, 1.2)


# lmfit
@call
def lmfit_voigt():
    from lmfit import lineshapes

    return lambda x: np.sum(
        lineshapes.voigt(np.linspace(-3, 3, 21), x[0], x[1], x[2], x[3]) ** 2
    ), A(2, 0.2, 0.7, 0.4)


@call
def lmfit_pearson7():
    from lmfit import lineshapes

    return lambda x: np.sum(
        lineshapes.pearson7(np.linspace(-3, 3, 21), x[0], x[1], x[2], x[3]) ** 2
    ), A(2, 0.2, 0.7, 1.6)


@call
def lmfit_model_eval():
    from lmfit.models import GaussianModel, LinearModel

    m = GaussianModel() + LinearModel()

    def f(x):
        p = m.make_params(amplitude=x[0], center=x[1], sigma=x[2], slope=x[3], intercept=0.1)
        return np.sum(m.eval(p, x=np.linspace(-3, 3, 21)) ** 2)

    return f, A(2, 0.2, 0.7, 0.1)


# astropy
@call
def astropy_gaussian1d():
    from astropy.modeling.models import Gaussian1D

    return lambda x: np.sum(Gaussian1D(x[0], x[1], x[2])(np.linspace(-3, 3, 21)) ** 2), A(
        2, 0.2, 0.7
    )


@call
def astropy_sersic_evaluate():
    from astropy.modeling.models import Sersic1D

    return lambda x: np.sum(Sersic1D.evaluate(np.linspace(0.5, 5, 10), x[0], x[1], x[2])), A(
        1.5, 2, 2.5
    )


@call
def astropy_distmod():
    from astropy.cosmology import FlatwCDM

    return lambda x: np.sum(
        FlatwCDM(H0=x[0], Om0=x[1], w0=x[2]).distmod(A(0.1, 0.5, 1.2)).value
    ), A(70, 0.3, -0.9)


@call
def astropy_units():
    import astropy.constants as c
    import astropy.units as u

    return lambda x: np.sqrt(c.G * (x[0] * u.Msun) / (x[1] * u.au)).to_value(u.km / u.s), A(
        1.2, 2.5
    )


@call
def astropy_biweight():
    from astropy.stats import biweight_location

    return lambda x: biweight_location(x), _regression(9)[3]


# pint, xarray
@call
def pint_energy():
    import pint

    u = pint.UnitRegistry()
    return (
        lambda x: (0.5 * u.Quantity(x[0], "g") * u.Quantity(x[1], "km/h") ** 2).to("J").magnitude,
        A(300, 45),
    )


@call
def pint_array_ufuncs():
    import pint

    u = pint.UnitRegistry()
    return lambda x: np.sum(np.sqrt((x * u.cm) ** 2 + (0.02 * u.m) ** 2)).m_as("mm"), A(1, 2, 3)


@call
def xarray_weighted_mean():
    import xarray as xr

    lat = A(-30, 10, 50)
    w = xr.DataArray(np.cos(np.radians(lat)), dims="lat", coords={"lat": lat})
    return (
        lambda x: (
            (xr.DataArray(x.reshape(3, 2), dims=("lat", "lon"), coords={"lat": lat}) ** 2)
            .weighted(w)
            .mean()
            .data
        ),
        A(1, 2, 3, 4, 5, 6),
    )


@call
def xarray_fit_residual():
    import xarray as xr

    d = xr.DataArray(_regression(8)[3], dims="t", coords={"t": np.arange(8.0)})
    return lambda x: ((d - x[0] * np.exp(-x[1] * d.t)) ** 2).mean().item(), A(1.5, 0.3)


# tmm
@call
def tmm_coherent():
    import tmm

    return lambda x: tmm.coh_tmm(
        "p", [1, x[2] + 0.02j, 2.3, 1.5], [np.inf, x[0], x[1], np.inf], 0.3, 550
    )["R"], A(95, 60, 1.4)


@call
def tmm_incoherent():
    import tmm

    return lambda x: tmm.inc_tmm(
        "s", [1, x[1], 1.5, 1], [np.inf, x[0], 1e6, np.inf], ["i", "c", "i", "i"], 0.2, 550
    )["T"], A(80, 1.38)


# python-control
@call
def control_feedback_gain():
    import control as ct

    return lambda x: np.abs(
        ct.feedback(ct.tf([x[0], x[1]], [1, 0]) * ct.tf([1], [1, 2, 1]))(1.3j)
    ), A(2, 0.7)


@call
def control_step_response():
    import control as ct

    def f(x):
        s = ct.ss([[0, 1], [-x[0], -x[1]]], [[0], [1]], [[1, 0]], 0)
        return np.sum((ct.step_response(s, np.linspace(0, 5, 21)).outputs - 1) ** 2)

    return f, A(2, 0.7)


@call
def control_lqr():
    import control as ct

    return lambda x: np.sum(
        ct.lqr(np.array([[0, 1], [-2, -0.3]]), np.array([[0], [1.0]]), np.diag(x), np.eye(1))[0]
    ), A(2, 0.7)


# ase
def _ase(calc, symbols, scale):
    from ase import Atoms

    def f(x):
        a = Atoms(symbols, positions=x.reshape(-1, 3))
        a.calc = calc()
        return a.get_potential_energy()

    return f, scale * A(0.05, 0.02, 0.01, 1.1, 0.1, 0.03, 0.5, 1.0, 0.1, 0.45, 0.4, 0.95)


@call
def ase_lennard_jones():
    from ase.calculators.lj import LennardJones

    return _ase(LennardJones, "Ar4", 1.0)


@call
def ase_emt():
    from ase.calculators.emt import EMT

    return _ase(EMT, "Cu4", 2.3)


@call
def ase_dihedral():
    from ase import Atoms

    return lambda x: Atoms("C4", positions=x.reshape(4, 3)).get_dihedral(0, 1, 2, 3), _ase(
        None, "", 1.0
    )[1]


# networkx, sgp4
def _graph(x):
    import networkx as nx

    g = nx.Graph()
    for (a, b), w in zip([(0, 1), (1, 2), (2, 3), (0, 2), (1, 3)], x, strict=True):
        g.add_edge(a, b, weight=w)
    return g


@call
def nx_dijkstra():
    import networkx as nx

    return lambda x: nx.dijkstra_path_length(_graph(x), 0, 3), A(1, 0.7, 1.2, 2.1, 2.6)


@call
def nx_pagerank():
    import networkx as nx

    return lambda x: nx.pagerank(_graph(x), tol=1e-13, max_iter=500)[0], A(1, 0.7, 1.2, 2.1, 2.6)


@call
def nx_resistance():
    import networkx as nx

    return lambda x: nx.resistance_distance(_graph(x), 0, 3, weight="weight"), A(
        1, 0.7, 1.2, 2.1, 2.6
    )


@call
def sgp4_propagate():
    from sgp4.model import WGS72, Satrec

    def f(x):
        s = Satrec()
        s.sgp4init(
            WGS72,
            "i",
            5,
            25000.5,
            x[0] * 1e-2,
            0.0,
            0.0,
            x[1] * 1e-2,
            1.1,
            x[2],
            0.4,
            x[3] * 1e-2,
            2.0,
        )
        r = s.sgp4_tsince(300.0)[1]
        return r[0] + 2 * r[1] + 3 * r[2]

    return f, A(1.0, 1.2, 0.9, 6.6)


# SciPy
@call
def scipy_rosen():
    from scipy.optimize import rosen

    return lambda x: rosen(x), A(1.2, 0.7, -0.4)


@call
def scipy_rotation():
    from scipy.spatial.transform import Rotation

    return lambda x: Rotation.from_rotvec(x).apply(A(1, 2, 3)) @ A(0.3, -1, 0.5), A(0.2, 0.7, -0.4)


@call
def scipy_ndimage_blur():
    from scipy.ndimage import gaussian_filter

    return lambda x: np.sum(gaussian_filter(x.reshape(3, 3), 1.0) ** 2), _regression(9)[3]


@call
def scipy_gaussian_kde():
    from scipy.stats import gaussian_kde

    kde = gaussian_kde(_regression(20)[3])
    return lambda x: np.sum(kde.logpdf(x)), A(0.2, 0.9)


@call
def scipy_welch():
    from scipy.signal import welch

    return lambda x: welch(x, nperseg=8)[1][2], _regression(16)[3]
