"""Derivatives in orders and parameters against mpmath, on each branch of their formulas."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special
from scipy.special import _ufuncs as sp

import gradrules as gr

from .comparing import assert_derivatives, derivative


def poisson_mixture(term, nc):
    count = int(nc + 60)
    return mp.fsum(mp.exp(-nc / 2) * (nc / 2) ** j / mp.fac(j) * term(j) for j in range(count))


def chndtr(x, df, nc):
    if x < df + nc:
        return poisson_mixture(lambda j: mp.gammainc(df / 2 + j, 0, x / 2, regularized=True), nc)
    return -poisson_mixture(lambda j: mp.gammainc(df / 2 + j, x / 2, regularized=True), nc)


def ncfdtr(m, n, nc, x):
    w = m * x / (n + m * x)
    return poisson_mixture(lambda j: mp.betainc(m / 2 + j, n / 2, 0, w, regularized=True), nc)


def student_pdf(df, nc, t):
    """Its slope in t, by a parabolic cylinder function."""
    z = nc * t / mp.sqrt(df + t * t)
    size = 2 * (df / 2) ** (df / 2) * mp.gamma(df + 1) / mp.gamma(df / 2) / mp.sqrt(2 * mp.pi)
    return (
        size
        * mp.exp(z * z / 4 - nc * nc / 2)
        * mp.pcfd(-df - 1, -z)
        / (df + t * t) ** (df / 2 + 0.5)
    )


def wright(a, b, x):
    return mp.fsum(x**k * mp.rgamma(a * k + b) / mp.fac(k) for k in range(120))


def voigt(x, sigma, gamma):
    z = (x + 1j * gamma) / sigma / mp.sqrt(2)
    return mp.re(mp.exp(-z * z) * mp.erfc(-1j * z)) / sigma / mp.sqrt(2 * mp.pi)


def kolmogorov(x):
    return -mp.jtheta(4, 0, mp.exp(-2 * x * x))


ORDERS = [(0.3, 1e-6), (0.5, 2), (1.25, 0.7), (2.5, 40), (30.5, 20), (-0.3, 1), (-2.75, 6)]
# The function, its reference, the points, and the arguments by which it is differentiated.
TABLE = {
    "kv": (special.kv, mp.besselk, [*ORDERS, (80.5, 1), (1.5, 600)], "0 00 01"),
    "kve": (special.kve, lambda v, x: mp.besselk(v, x) * mp.exp(x), [(1.5, 1e5)], "0 10"),
    "iv": (special.iv, mp.besseli, [*ORDERS, (0, 1), (1, 1), (2, 600)], "0 00 01"),
    "ive": (special.ive, lambda v, x: mp.besseli(v, x) * mp.exp(-x), [(1.5, 1e4)], "0"),
    "jv": (special.jv, mp.besselj, [*ORDERS, (0, 1), (1, 9), (-1, 2), (2, 1e6)], "0 00 01"),
    "yv": (special.yv, mp.bessely, ORDERS, "0 00 01"),
    "struve": (special.struve, mp.struveh, [*ORDERS, (0, 9), (-1.5, 3)], "0 1 01 11"),
    "modstruve": (special.modstruve, mp.struvel, ORDERS, "0 1"),
    "hyp0f1": (special.hyp0f1, mp.hyp0f1, [(1.5, 3), (-2.5, -1), (1.5, -900), (2, 900)], "0 00 01"),
    "hyp1f1": (
        special.hyp1f1,
        mp.hyp1f1,
        [(0.5, 1.5, x) for x in (-2000, -300, 0.5, 300)] + [(-2, 1.5, 2), (1.5, -20.5, 3)],
        "0 1 01 20",
    ),
    "hyp1f1 at a = 0": (special.hyp1f1, mp.hyp1f1, [(0, 1.5, 2)], "0 00 02 20"),
    "hyp2f1": (
        special.hyp2f1,
        mp.hyp2f1,
        [(0.5, 1.25, 2.6, x) for x in (-1e6, -3, 0.3, 0.9999, 1)]
        + [(0.4, 3.1, 2.2, -50), (-2, 3.5, 1.2, 0.95)],
        "0 1 2 02",
    ),
    "hyperu": (
        special.hyperu,
        mp.hyperu,
        [(0.6, 1.25, 1e-6), (0.01, 1.5, 2), (5, 2.5, 300), (-2.3, 0.5, 1.5), (2, 30.5, 1)],
        "0 1 01",
    ),
    "jacobi": (special.eval_jacobi, mp.jacobi, [(1, 0, 0, 0.3), (30, 0.5, 2, -0.7)], "1 2 13"),
    "zeta": (sp._zeta, mp.zeta, [(1.001, 1), (2, 1e-3), (3, 1e6), (40, 30)], "0 00 01"),
    "zetac": (special.zetac, mp.zeta, [(-20.5,), (-2,), (0,), (0.5,), (3,), (60,)], "0 00"),
    "chndtr": (special.chndtr, chndtr, [(1e-3, 3, 2), (4, 0.5, 9), (150, 3, 2)], "0 1 2"),
    "ncfdtr": (special.ncfdtr, ncfdtr, [(3, 5, 2, 1e-3), (3, 5, 8, 40)], "0 1 2 3"),
    "nctdtr": (
        derivative(special.nctdtr, (2,)),
        student_pdf,
        [(0.5, 1, 2), (4.5, 5, -9), (300.5, -2, -1), (3.5, 30, 25)],
        "0 1",
    ),
    "wright": (
        special.wright_bessel,
        wright,
        [(0.5, 1, 0.3), (2, 0.1, 1e3), (0, 2, 20)],
        "0 1 2 12",
    ),
    "voigt": (special.voigt_profile, voigt, [(1, 2, 3), (13, 1, 0.5), (1e4, 1, 2)], "0 1 2"),
    "kolmogorov": (special.kolmogorov, kolmogorov, [(0.15,), (0.99,), (1,), (4,)], "0 00"),
    "elliprc": (special.elliprc, mp.elliprc, [(1, 1), (1e-9, 3), (2, -1)], "0 1 01"),
    "elliprg": (special.elliprg, mp.elliprg, [(1, 1, 1), (1e-9, 2, 1e9)], "0 2"),
    "elliprj": (special.elliprj, mp.elliprj, [(1, 1, 1, 1), (1e-9, 2, 1e9, 3)], "0 3"),
    "berp": (special.berp, lambda x: mp.diff(lambda x: mp.ber(0, x), x), [(0.1,), (30,)], "0"),
    "dn": (
        lambda u, m: special.ellipj(u, m)[2],
        lambda u, m: mp.re(mp.ellipfun("dn", u, m)),
        [(0.3, 0), (7, 0.5), (2, 0.999)],
        "1 11",
    ),
}


@pytest.mark.parametrize("name", TABLE)
def test_against_mpmath(name):
    f, reference, points, orders = TABLE[name]
    orders = [tuple(map(int, by)) for by in orders.split()]
    assert_derivatives(f, reference, points, orders, 1e-10)


@pytest.mark.parametrize(
    ("f", "point", "by", "expected"),
    [
        (special.jv, (1.0, 0.0), (0,), 0),
        (special.iv, (0.5, 0.0), (0, 0), 0),
        (special.struve, (0.0, 0.0), (1,), 2 / np.pi),
        (special.struve, (1.0, 0.0), (1, 1), 4 / (3 * np.pi)),
        (special.beip, (0.0,), (0,), 0.5),
        (special.chndtr, (2.0, 2.0, 0.0), (2,), -np.exp(-1) / 2),
        (special.wright_bessel, (1.0, 2.0, 0.0), (2, 2), 1 / 6),
        (special.voigt_profile, (0.0, 0.0, 1.0), (1, 1), -2 / np.pi),
        (special.voigt_profile, (20.0, 1.0, 0.0), (0,), -20 * np.exp(-200) / np.sqrt(2 * np.pi)),
        (special.elliprg, (0.0, 1.0, 1.0), (0,), np.pi / 8),
        (special.tklmbda, (0.0, 0.0), (0,), 0.25),
        (special.tklmbda, (5.0, 1.0), (0,), 0),
        (special.smirnov, (5, 0.0), (1,), -1),
        (special.lpmv, (0, 3, 1.0), (2,), 6),
    ],
)
def test_natural_starting_points(f, point, by, expected):
    assert derivative(f, by)(*point) == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda a: special.hyp1f1(-a - 60, 1.5, 40), "cancel"),
        (lambda a: special.eval_genlaguerre(2.5, a, 0.3), "not an integer"),
        (lambda v: special.jv(v + 1e6, 1e6), "too long"),
        (lambda v: special.kv(v, 1 + 1j).real, "real arguments"),
        (lambda q: special.mathieu_cem(2, q, 30)[0], "order or parameter"),
    ],
)
def test_what_cannot_be_computed_raises(f, match):
    with pytest.raises(gr.GradRulesError, match=match):
        gr.gradient(f)(0.5)


def test_a_search_that_finds_nothing_has_no_derivative():
    with pytest.warns(gr.DerivativeWarning, match="ncfdtrinc"):
        assert np.isnan(gr.gradient(lambda p: special.ncfdtrinc(3, 5, p, 0.001))(0.4))
