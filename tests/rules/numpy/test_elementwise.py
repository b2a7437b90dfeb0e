"""Elementwise rules at special points and in the tails, and the methods of ufuncs."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpy.testing.overrides import get_overridable_numpy_ufuncs

import gradrules as gr

from ..coverage import classify

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = [0.0, 1e-200, -1e-9, 0.3]
UNIT = [*SMALL, 1 - 1e-12, -1 + 1e-12]
TAILS = [*SMALL, 20.0, -50.0, 300.0, -700.0]
WIDE = [*SMALL, -1e9, 1e100]
POSITIVE = [1e-100, 1e-9, 1.0, 1e9, 1e100]
PLANE = [1e-9 + 2e-9j, -2 + 0.5j, 0.5 - 30j, -40 - 1j, 1 + 1e-9j, 1e-9 + 1j]
FAR = [*PLANE, 1e90 - 2e90j]
UNARY = {
    np.exp: (mp.exp, TAILS + PLANE),
    np.exp2: (lambda x: 2**x, TAILS + PLANE),
    np.expm1: (mp.expm1, TAILS + PLANE),
    np.log: (mp.log, POSITIVE + FAR),
    np.log2: (lambda x: mp.log(x, 2), POSITIVE + FAR),
    np.log10: (mp.log10, POSITIVE + FAR),
    np.log1p: (mp.log1p, UNIT + POSITIVE + FAR),
    np.sqrt: (mp.sqrt, POSITIVE + FAR),
    np.cbrt: (mp.cbrt, POSITIVE),
    np.square: (lambda x: x * x, WIDE + FAR),
    np.reciprocal: (lambda x: 1 / x, POSITIVE + FAR),
    np.sin: (mp.sin, WIDE + PLANE),
    np.cos: (mp.cos, WIDE + PLANE),
    np.tan: (mp.tan, [*WIDE, *PLANE, np.pi / 2, 1 + 800j]),
    np.sinh: (mp.sinh, TAILS + PLANE),
    np.cosh: (mp.cosh, TAILS + PLANE),
    np.tanh: (mp.tanh, [*TAILS, *PLANE, 800.0, -800 + 1j]),
    np.arcsin: (mp.asin, UNIT + FAR),
    np.arccos: (mp.acos, UNIT + FAR),
    np.arctan: (mp.atan, WIDE + FAR),
    np.arcsinh: (mp.asinh, [*WIDE, *FAR, 1e200]),
    np.arccosh: (mp.acosh, [1 + 1e-12, 2.0, 1e100, 1e200, *FAR]),
    np.arctanh: (mp.atanh, UNIT + FAR),
    np.sinc: (mp.sincpi, [*SMALL, 0.32, 1.0, -40.25, *PLANE[:4]]),
    np.i0: (lambda x: mp.besseli(0, x), TAILS),
}
SCALES = [(1.0, 1e-9), (-1e-9, 2.0), (0.0, 2.0), (3e150, -4e150), (3e-150, 4e-150)]
GAPS = [(0.0, 0.0), (1e-9, 0.0), (-300.0, 300.0), (50.0, 0.0), (1e10, 1e10 + 1), (0.0, 2000.0)]
POWERS = [(1e-100, 0.5), (1e100, -1.0), (1 + 1e-12, 1e9), (2.0, 0.0), (2.0, 1.0), (0.5, 1e-20)]
BINARY = {
    np.divide: (lambda a, b: a / b, [(1e200, 1e160), (1e-200, 1e-160), (0.0, 3.0)]),
    np.power: (mp.power, POWERS),
    np.float_power: (mp.power, POWERS),
    np.hypot: (mp.hypot, SCALES),
    np.arctan2: (mp.atan2, SCALES),
    np.logaddexp: (lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), GAPS),
    np.logaddexp2: (lambda a, b: mp.log(2**a + 2**b, 2), GAPS),
}


def slope(f):
    """The derivative of a real or holomorphic function."""
    return lambda x: np.conj(gr.gradient(lambda t: np.real(f(t)))(x))


def summed(f, x):
    return gr.gradient(lambda t: np.sum(f(t)))(np.array(x))


def exact(f, point, orders):
    with mp.workdps(320):
        return complex(mp.diff(f, [mp.mpmathify(x) for x in point], orders, h=mp.mpf(10) ** -180))


@pytest.mark.parametrize("f", UNARY, ids=lambda f: f.__name__)
def test_two_derivatives_by_relative_error(f):
    reference, points = UNARY[f]
    for x in points:
        for order, found in enumerate([slope(f)(x), slope(slope(f))(x)], 1):
            expected = exact(reference, [x], [order])
            assert_allclose(found, expected, rtol=1e-12, atol=1e-307, err_msg=f"{x}, {order}")


@pytest.mark.parametrize("f", BINARY, ids=lambda f: f.__name__)
def test_partials_by_relative_error(f):
    reference, points = BINARY[f]
    gradient = gr.gradient(lambda x: f(*x))
    for x in points:
        for i, first in enumerate(np.eye(2, dtype=int)):
            assert_allclose(gradient(x)[i], exact(reference, x, first.tolist()), rtol=1e-12)
            row = gr.gradient(lambda x, i=i: gradient(x)[i])(x)
            expected = [exact(reference, x, (first + e).tolist()) for e in np.eye(2, dtype=int)]
            assert_allclose(row, expected, rtol=1e-12, atol=1e-307, err_msg=f"{x}, {i}")


@pytest.mark.parametrize("zero", [0.0, -0.0])
@pytest.mark.parametrize("f", [np.arcsin, np.arccos, np.arccosh, np.arcsinh, np.sqrt])
def test_the_sign_of_zero_picks_the_side_of_a_cut(f, zero):
    def point(along, across):
        return complex(across, along) if f is np.arcsinh else complex(along, across)

    for along in (2.0, -2.0):
        beside = point(along, np.copysign(1e-20, zero))
        assert_allclose(slope(f)(point(along, zero)), slope(f)(beside))


def test_every_ufunc_has_a_class():
    elementwise = [u for u in get_overridable_numpy_ufuncs() if u.signature is None]
    assert [u for u in elementwise if classify(u) is None] == []


def test_powers_at_zero():
    def polynomial(x):
        return np.sum(np.array([5.0, -3.0, 2.0]) * x ** np.arange(3))

    for x in (0.0, 1e-200):
        assert (slope(polynomial)(x), slope(slope(polynomial))(x)) == (-3, 4)
    assert slope(lambda p: 0.0**p)(2.0) == 0


def test_a_narrow_constant_costs_no_accuracy():
    c = np.float32([0.1])
    wide = float(c[0])
    assert_allclose(summed(lambda x: x / c, [2.0]), 1 / wide, rtol=1e-15)
    assert_allclose(summed(lambda x: x ** c[0], [2.0]), wide * 2 ** (wide - 1), rtol=1e-15)


def test_kinks():
    assert slope(lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))(0.0) == 0.5
    assert_array_equal(summed(lambda x: np.clip(x, 0, 1), [-1, 0, 0.5, 1]), [0, 0.5, 1, 0.5])
    assert_array_equal(summed(lambda x: np.maximum(x, np.inf), [1, np.inf]), [0, 0.5])
    assert_array_equal(summed(lambda x: np.maximum(x, 0), [np.nan, 1]), [np.nan, 1])
    for f in (np.abs, np.fabs, np.angle, lambda x: np.hypot(x, 0), lambda x: np.copysign(x, -1)):
        assert slope(f)(0.0) == 0
    assert slope(np.abs)(0j) == slope(np.sign)(0j) == 0
    assert slope(lambda x: np.modf(x)[0])(0.0) == 1


def test_infinite_arguments():
    assert gr.gradient(lambda x: np.logaddexp(*x))((-np.inf, -np.inf)) == (0.5, 0.5)
    assert slope(slope(lambda x: np.logaddexp(x, -np.inf)))(1.0) == 0
    assert gr.gradient(lambda x: np.hypot(*x))((-np.inf, 1.0)) == (-1, 0)


def test_the_quotient_of_a_remainder_is_the_one_that_numpy_used():
    assert slope(lambda b: np.fmod(1.0, b))(0.1) == slope(lambda b: 1.0 % b)(0.1) == -9


@pytest.mark.parametrize(
    "f",
    [
        lambda y: np.fmax(y, 0),
        np.nan_to_num,
        lambda y: np.nan_to_num(y * (1 + 1j)).real,
        lambda y: np.select([y > 0], [y]),
        lambda y: np.choose([0, 1], [0, y]),
        lambda y: np.modf(y)[0][1],
        lambda y: np.ldexp(y, 0)[1],
        np.fmax.reduce,
        lambda y: np.fmin.accumulate(y)[1],
        lambda y: np.logaddexp.reduce(y, where=[False, True]),
        lambda y: np.add.reduceat(y, [1]),
    ],
)
def test_a_dropped_nan_stays_out(f):
    assert_array_equal(summed(lambda x: f(np.sqrt(x)), [-1.0, 4.0]), [0, 0.25])


def test_running_extremes_split_ties_evenly():
    found = summed(np.maximum.accumulate, [1.0, 1.0, 0.0, 1.0, 2.0])
    assert_allclose(found, [2 + 1 / 3, 1 + 1 / 3, 0, 1 / 3, 1])
    assert_allclose(summed(np.fmax.reduce, [1.0, np.nan, 1.0, 1.0]), [1 / 3, 0, 1 / 3, 1 / 3])


def test_at_on_a_plain_array_is_loud():
    with pytest.raises(gr.EscapeError, match="zeros_like"):
        gr.gradient(lambda x: np.add.at(np.zeros(2), [0], x))(1.0)


def test_at_replays_with_new_indices(engine):
    def f(x, index):
        y = np.ones_like(x)
        np.multiply.at(y, index, x)
        np.add.at(y, index, x)
        return y, np.logical_or.reduce(index > 1), np.maximum.accumulate(index)

    prepared, x = gr.prepare(f, engine=engine), np.array([2.0, 3.0, 5.0])
    for index in np.array([[0, 0, 1], [2, 1, 2], [1, 1, 1]]):
        np.testing.assert_equal(prepared(x, index), f(x, index))


def test_a_ufunc_that_gets_a_rule_later_has_its_methods():
    from scipy.special import xlogy

    assert_allclose(summed(lambda x: xlogy.outer(x, [2.0, 3.0]), [1.0]), np.log(6))


def test_a_traced_python_number_stays_weak(engine):
    def gradient(x, c):
        return summed(lambda t: t / c + t**c + np.hypot(t, c) + np.maximum(t, c), x)

    x = np.float32([1, 2])
    found = gr.prepare(lambda c: gradient(x, c), engine=engine)(3.0)
    assert_allclose(found, gradient(x, 3.0), rtol=1e-6, strict=True)
