"""The functions of scipy.special that are not ufuncs."""

import numpy as np
from scipy import special

from . import Call

X = [0.7, 1.3, 2.2]


def names(text):
    return " ".join(f"special.{name}" for name in text.split())


def exponentials(x):
    table = np.outer(x, [1.0, -2.0])
    return (
        special.logsumexp(table, axis=0),
        special.logsumexp(table, 1, b=x[:2] - 1, return_sign=True)[0],
        special.softmax(table, axis=1),
        special.log_softmax(table),
    )


def gammas(x):
    return (
        special.polygamma([0, 1, 2], x),
        special.multigammaln(x + 1, 3),
        special.zeta(x + 1, x[0]) + special.zeta(x),
        special.factorial(x),
        special.comb(x + 3, x[0]) + special.comb(x, 2, repetition=True),
        special.perm(x + 3, x[1]),
    )


def spherical(x):
    kinds = (special.spherical_jn, special.spherical_yn, special.spherical_in, special.spherical_kn)
    return [f([0, 1, 2], x, derivative) for f in kinds for derivative in (False, True)]


def bessel_slopes(x):
    kinds = (special.jvp, special.yvp, special.ivp, special.h1vp, special.h2vp)
    return special.kvp(x[0], x), [f(1, x, 2) for f in kinds]


def others(x):
    return (
        special.lambertw(x, [0, 1, -1]),
        special.sinc(x),
        special.diric(4 * x, [2, 3, 8]),
        special.assoc_laguerre(x, 3, x[0]),
    )


def quadratures(x):
    """From equal and zero exponents, which are special cases in SciPy."""
    return (
        special.roots_jacobi(3, x[0], x[1], mu=True),
        special.roots_gegenbauer(4, x[2]),
        special.roots_sh_jacobi(3, x[0] + 1.5, x[1] + 0.5),
        special.roots_genlaguerre(3, x[2]),
    )


def harmonics(x):
    return (
        special.legendre_p([[2], [5]], x),
        special.assoc_legendre_p(3, -2, x / 3, norm=True),
        special.sph_legendre_p(3, 1, x[0]),
        special.sph_harm_y(3, [-1, 0, 2], x, x[0]),
    )


def tables(x):
    return (
        special.legendre_p_all(3, x),
        special.assoc_legendre_p_all(2, 1, x / 3),
        special.sph_legendre_p_all(2, 2, x[0]),
        special.sph_harm_y_all(2, 1, x, x[0]),
    )


def own_derivatives(x):
    return special.legendre_p(4, x, diff_n=1), special.sph_harm_y_all(2, 2, x, x[0], diff_n=1)


CALLS = [
    Call(names("logsumexp softmax log_softmax"), exponentials, X),
    Call(names("softplus"), lambda x: special.softplus(x), X, since=(1, 15)),
    Call(names("polygamma multigammaln zeta factorial comb perm"), gammas, X),
    Call(names("spherical_jn spherical_yn spherical_in spherical_kn"), spherical, X),
    Call(names("jvp yvp ivp kvp h1vp h2vp"), bessel_slopes, X),
    Call(names("lambertw sinc diric assoc_laguerre"), others, X),
    Call(
        names("roots_jacobi roots_gegenbauer roots_sh_jacobi roots_genlaguerre"),
        quadratures,
        [0.5, 0.5, 0],
    ),
    Call(
        names("legendre_p assoc_legendre_p sph_legendre_p sph_harm_y"), harmonics, X, since=(1, 15)
    ),
    Call(
        names("legendre_p_all assoc_legendre_p_all sph_legendre_p_all sph_harm_y_all"),
        tables,
        X,
        since=(1, 15),
    ),
    Call(names("legendre_p sph_harm_y_all"), own_derivatives, X, order=1, since=(1, 15)),
]
