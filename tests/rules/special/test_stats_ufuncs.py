"""The private ufuncs of scipy.stats, at the ends of their parameters and in their tails."""

import mpmath as mp
import numpy as np
import pytest
from scipy import stats
from scipy.special import _ufuncs

from .comparing import assert_derivatives, derivative


def private(*names):
    homes = (_ufuncs, getattr(stats, "_boost", None))
    found = [getattr(home, name) for home in homes for name in names if hasattr(home, name)]
    return found[0] if found else pytest.skip("this SciPy has no such ufunc")


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("k", range(4))
def test_the_binomial_mass_is_a_polynomial(k, p):
    mass, x = private("_binom_pmf", "_binom_pdf"), np.polynomial.Polynomial([0, 1])
    polynomial = [1, 3, 3, 1][k] * x**k * (1 - x) ** (3 - k)
    for order in (1, 2, 3):
        found = derivative(mass, (2,) * order)(k, 3, p)
        assert found == pytest.approx(polynomial.deriv(order)(p), abs=1e-12)


def test_the_beta_density():
    def density(x, a, b):
        return x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b)

    points = [(1e-150, 2, 3), (0.3, 1e-3, 2), (0.499, 1e6, 1e6)]
    assert_derivatives(private("_beta_pdf"), density, points, [(0,), (1,), (1, 2)], 1e-10)
    assert derivative(private("_beta_pdf"), (0,))(0.0, 2.0, 3.0) == pytest.approx(12)
    assert derivative(private("_beta_pdf"), (1,))(0.0, 2.0, 3.0) == 0


def test_a_large_noncentrality():
    def density(x, df, nc):
        bessel = mp.besseli(df / 2 - 1, mp.sqrt(nc * x))
        return mp.exp(-(x + nc) / 2) * (x / nc) ** (df / 4 - 0.5) * bessel / 2

    points = [(1e6 + 3e3, 3.5, 1e6), (1, 3.5, 900), (900, 3.5, 1e-3)]
    assert_derivatives(private("_ncx2_pdf"), density, points, [(0,), (1,), (2,)], 1e-9)


def test_the_landau_density_has_the_slope_of_its_values():
    density, x = private("_landau_pdf"), np.array([-4, -1, 3, 45, 60, 1e4])
    expected = (density(x * (1 + 1e-7), 0, 1) - density(x * (1 - 1e-7), 0, 1)) / (2e-7 * x)
    np.testing.assert_allclose(derivative(density, (0,))(x, 0, 1), expected, 1e-6)


@pytest.mark.parametrize("s", [-2.0, 1.0, 2.5])
@pytest.mark.parametrize("n", [5, 1000])
def test_harmonic_numbers_have_no_pole(n, s):
    k = np.arange(1.0, n + 1)
    found = derivative(private("_gen_harmonic"), (1,))(n, s)
    assert found == pytest.approx(-np.sum(np.log(k) * k**-s), rel=1e-12)
