"""The derivatives of the incomplete gamma and beta functions in their shapes, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import gradrules as gr
from gradrules.rules.special import summation

from .comparing import assert_derivatives, derivative, exact


def lower_gamma(a, x):
    power = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1))
    return power * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def gamma_tail(a, x):
    """gammainc, less 1 where that keeps more digits."""
    return lower_gamma(a, x) if x < 1.1 * a + 5 else -mp.gammainc(a, x, regularized=True)


def lower_beta(a, b, x):
    power = x**a * (1 - x) ** b / a / mp.beta(a, b)
    return power * mp.mp.hypsum(2, 1, "RRR", [a + b, mp.mpf(1), a + 1], x, maxterms=10**6)


def beta_tail(a, b, x):
    return lower_beta(a, b, x) if x < 0.51 else -lower_beta(b, a, 1 - x)


def test_gamma():
    points = [(a, x) for a in (1e-9, 1e-3, 0.5, 1, 3, 20) for x in (1e-12, 0.4, 2.9, 3, 21, 600)]
    points += [(1e-3, 1e-100), (1e3, 400), (1e3, 2000), *[(1e6, 1e6 + d) for d in (-3e4, 50, 3e3)]]
    assert_derivatives(special.gammainc, gamma_tail, points, [(0,), (0, 0), (0, 1)])
    assert_derivatives(special.gammainc, gamma_tail, points[14:17], [(1, 0), (0, 0, 0), (0, 0, 1)])
    assert_derivatives(special.gammaincc, lambda a, x: -gamma_tail(a, x), points[:6], [(0,)])


def test_beta():
    shapes = [(1e-3, 1e-3), (1e-3, 4), (0.5, 0.5), (1.5, 2), (2, 3), (30, 0.2)]
    points = [(a, b, x) for a, b in shapes for x in (1e-9, 0.3, 0.8, 1 - 1e-9)]
    points += [(1e6, 1e6, 0.499), (1e6, 2, 1 - 1e-6), (1e-3, 1e6, 1e-5), (400, 900, 0.1)]
    assert_derivatives(special.betainc, beta_tail, points, [(0,), (1,), (0, 1), (1, 1)], 1e-10)
    assert_derivatives(special.betainc, beta_tail, points[17:19], [(0, 2), (2, 1), (0, 1, 1)])


def test_student():
    def cdf(df, t):
        return mp.sign(t) * lower_beta(mp.mpf(0.5), df / 2, t * t / (df + t * t)) / 2

    points = [(df, t) for df in (0.1, 3, 1e4, 1e8, 1e15) for t in (-3, -1e-5, 0.5)]
    assert_derivatives(special.stdtr, cdf, points, [(0,), (0, 0), (0, 1)], 1e-9)
    assert derivative(special.stdtr, (0, 1))(3.0, 0.0) == pytest.approx(
        derivative(special.stdtr, (1, 0))(3.0, 0.0)
    )


@pytest.mark.parametrize(
    ("f", "ends"),
    [
        (special.gammainc, [0, np.inf]),
        (special.chdtrc, [0, np.inf]),
        (special.gammaincinv, [0]),
        (special.gammainccinv, [1]),
        (special.stdtr, [-np.inf, 0, np.inf]),
        (lambda a, x: special.gdtr(a, a, x), [0, np.inf]),
        (lambda a, x: special.betainc(a, 2 * a, x), [0, 1]),
        (lambda a, x: special.betaincinv(a, 2 * a, x), [0, 1]),
        (lambda a, x: special.fdtrc(a, 2 * a, x), [0, np.inf]),
    ],
)
@pytest.mark.parametrize("by", [(0,), (0, 0)])
def test_the_ends_do_not_move(f, ends, by):
    shapes = np.array([0.3, 1, 1.5, 2, 3, 50])
    with np.errstate(all="ignore"):
        assert not derivative(f, by)(shapes, np.array(ends, float)[:, None]).any()


@pytest.mark.parametrize("p", [1e-200, 1e-5, 0.5, 1 - 1e-9])
def test_an_inverse_keeps_its_probability(p):
    a, x = 7.5, special.gammainccinv(7.5, p)
    expected = -exact(gamma_tail, (a, x), (0,)) / exact(gamma_tail, (a, x), (1,))
    assert gr.gradient(special.gammainccinv)(a, p) == pytest.approx(float(expected), rel=1e-11)


def test_arrays_of_any_size():
    x = np.linspace(0, 9, 5000)
    slope = derivative(special.gammainc, (0,))
    np.testing.assert_allclose(slope(np.full(5000, 2.0), x)[-1], slope(2.0, 9.0))
    assert slope(2.0, np.zeros(0)) == 0


def test_a_fraction_that_is_cut_short_raises(monkeypatch):
    monkeypatch.setattr(summation, "COUNTS", range(1, 50))
    with pytest.raises(gr.GradRulesError, match="converges too slowly"):
        gr.gradient(special.gammainc)(1e6, 1e6)
