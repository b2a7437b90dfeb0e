"""quad and its kin, against integrals in closed form."""

import mpmath as mp
import numpy as np
import pytest
from scipy.integrate import dblquad, quad, quad_vec

import gradrules as gr

from .checks import assert_like, assert_slopes


def gradient(f, x):
    return gr.gradient(gr.overdub(f))(x)


@pytest.mark.parametrize("end", [1, np.inf])
@pytest.mark.parametrize("place", [0.1, 0.25, 1 / 3, 0.5, 0.79])
def test_a_jump_that_moves(place, end):
    def area(p):
        return quad(lambda x: np.exp(-p * x) * (x < p), 0, end)[0]

    expected = gr.gradient(lambda p: -np.expm1(-p * p) / p)(place)
    assert gradient(area, place) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_small_jump_to_second_order(sign):
    def area(p):
        return quad(lambda x: 100 * p[0] * x + (p[1] * x if x * x < p[0] else 0), *(0, 1)[::sign])[
            0
        ]

    assert_like(area, lambda p: sign * (50 * p[0] + p[1] * p[0] / 2), [0.3, 1e-3], 1e-8)


def test_a_kink_to_second_order():
    assert_like(
        lambda p: quad(lambda x: abs(x - p[0]), 0, 1)[0], lambda p: p[0] ** 2 - p[0], [0.3], 1e-8
    )


def test_a_jump_at_the_limit():
    assert_slopes(lambda c: quad(lambda x: x * (x < c), 0, c)[0], 0.6, 0.6)


def test_jumps_that_coincide():
    assert_slopes(
        lambda c: quad(lambda x: (x < c[0]) + 3 * (x < c[1]), 0, 1)[0], [0.3, 0.3], [1, 3]
    )


def test_an_empty_range():
    assert_slopes(lambda b: quad(lambda x: b * x + 2, 0, b)[0], 0.0, 2)


def test_a_window_that_the_quadrature_missed_raises():
    with pytest.raises(gr.GradRulesError, match=r"it is 0 and not 0.001"):
        gradient(lambda c: quad(lambda x: 1.0 * (c < x < c + 0.001), 0, 1)[0], 0.3)


def test_an_integrand_that_overflows_far_out():
    def f(b):
        return quad(lambda x: np.exp(-x * x / 2) / (1 + np.exp(-b - 3 * x)), -np.inf, np.inf)[0]

    slope = mp.quad(
        lambda x: mp.exp(-x * x / 2) * mp.sech(0.25 + 1.5 * x) ** 2 / 4, [-12, -2, 0, 2, 12]
    )
    with np.errstate(over="ignore"):
        assert_slopes(f, 0.5, float(slope))


def test_a_complex_integrand():
    def f(p):
        value = quad(lambda x: np.exp(1j * p[0] * x), 0, 1, complex_func=True)[0]
        return value.real + 2 * value.imag

    assert_like(f, lambda p: (np.sin(p[0]) + 2 - 2 * np.cos(p[0])) / p[0], [1.3])


def test_a_vector_with_jumps():
    def f(p):
        return quad_vec(lambda x: x ** np.arange(1, 3) * (x < p), 0, 1)[0] @ np.array([1.0, 2])

    assert_like(f, lambda p: p[0] ** 2 / 2 + 2 * p[1] ** 3 / 3, [0.3, 0.7])


def test_a_double_integral():
    def f(p):
        return dblquad(lambda y, x: p[0] * x * y, 0, p[1], 0, lambda x: p[2] * x)[0]

    assert_like(f, lambda p: p[0] * p[2] ** 2 * p[1] ** 4 / 8, [2, 0.7, 1.5], order=1)


def test_a_jump_in_the_inner_variable():
    assert gradient(
        lambda c: dblquad(lambda y, x: x * (y < c), 0, 1, 0, 1, epsabs=1e-4)[0], 0.3
    ) == pytest.approx(0.5)


def test_a_jump_in_the_outer_variable_alone_is_refused():
    with pytest.raises(gr.NoRuleError, match="seems to jump"):
        gradient(lambda c: dblquad(lambda y, x: y * (x < c), 0, 1, 0, 1, epsabs=1e-4)[0], 0.3)


def test_a_special_case_in_the_integrand_is_told():
    with pytest.warns(gr.DerivativeWarning, match="test of equality"):
        gradient(lambda k: quad(lambda x: 1.0 if k == 0 else np.exp(k * x), 0, 1)[0], 0.0)


@pytest.mark.parametrize("integrator", [quad, quad_vec])
def test_an_integrand_that_remembers_is_refused_unless_that_is_a_cache(integrator):
    def area(k, is_cache):
        seen = {}

        def integrand(x):
            return k * seen.setdefault(x, x * x if is_cache else 1 + (len(seen) > 0))

        return integrator(integrand, 0, 1)[0]

    assert gradient(lambda k: area(k, True), 1.3) == pytest.approx(1 / 3)
    with pytest.raises(gr.NoRuleError, match="depends on its earlier calls"):
        gradient(lambda k: area(k, False), 1.3)
