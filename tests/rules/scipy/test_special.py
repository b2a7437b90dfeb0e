"""The functions of scipy.special that are not ufuncs, at their extremes."""

import numpy as np
import pytest
from scipy import special
from support import SCIPY, since

import gradrules as gr


def value_and_slope(f, x):
    return gr.value_and_gradient(gr.overdub(f))(x)


@pytest.mark.parametrize("weights", [None, [1.0, 1.0], [1.0, -3.0]])
def test_logsumexp_keeps_small_terms(weights):
    small = np.exp(-50) * (weights or [1, 1])[1]
    found = value_and_slope(lambda k: special.logsumexp([0.0, -k], b=weights), 50.0)
    assert found == pytest.approx((small, -small), rel=1e-14, abs=0)


def test_logsumexp_where_its_leading_terms_cancel():
    def f(k):
        return special.logsumexp([0.0, 0.0, -k], b=[1, -1, -2], return_sign=True)[0]

    assert value_and_slope(f, 50.0) == pytest.approx((np.log(2) - 50, -1))


def test_logsumexp_has_a_slope_in_a_weight_of_zero():
    found = value_and_slope(lambda b: special.logsumexp([0.0, 2.0], b=b), np.array([1.0, 0.0]))
    np.testing.assert_allclose(found[1], [1, np.exp(2)])


def test_an_empty_softmax_raises_as_scipys_does():
    with pytest.raises(ValueError, match="zero-size"):
        value_and_slope(lambda x: special.softmax(x).sum(), np.zeros(0))


@pytest.mark.parametrize("x", [0.0, 1e-9, 2 * np.pi, -4 * np.pi + 1e-4, 1.0])
def test_diric_is_a_mean_of_cosines(x):
    k, f = np.arange(4) - 1.5, gr.overdub(lambda x: special.diric(x, 4))
    assert gr.gradient(f)(x) == pytest.approx(np.mean(-k * np.sin(k * x)), rel=1e-9, abs=1e-14)
    assert gr.hessian(f)(x) == pytest.approx(np.mean(-k * k * np.cos(k * x)))


def test_a_followed_function_serves_a_primitive():
    assert gr.gradient(lambda x: gr.primitive(special.polygamma)(0, x))(1.0) == pytest.approx(
        np.pi**2 / 6
    )


@pytest.mark.parametrize("diff_n", [pytest.param(2, marks=since((1, 15), SCIPY))])
def test_legendre_functions_refuse_a_third_derivative(diff_n):
    with pytest.raises(gr.GradRulesError, match="only two derivatives"):
        value_and_slope(lambda x: special.legendre_p(5, x, diff_n=diff_n).sum(), 0.3)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize("term", [1000.0, np.inf])
def test_logsumexp_with_a_weight_of_zero_on_a_term_that_overflows(term, backend):
    a, b = np.array([0.0, term]), np.array([1.0, 0.0])

    def slope(f, x):
        return gr.gradient(gr.overdub(f), backend=backend)(x).tolist()

    assert slope(lambda b: special.logsumexp(a, b=b), b) == [1, np.inf]
    assert slope(lambda a: special.logsumexp(a, b=b), a) == [1, 0]
    assert slope(lambda w: special.logsumexp(a, b=w * b), np.ones(2)) == [1, 0]


def test_a_program_keeps_the_slope_of_logsumexp_in_a_weight_of_zero():
    f, b = gr.overdub(lambda b: special.logsumexp([0.0, 2.0], b=b)), np.array([1.0, 0.0])
    for gradient in (gr.gradient(gr.trace(f, b)), gr.prepare(gr.gradient(f))):
        np.testing.assert_allclose(gradient(b), [1, np.exp(2)])
