"""Products, transforms, calculus and polynomials at awkward points."""

import tracemalloc

import numpy as np
import pytest
from numpy.polynomial import chebyshev, legendre
from numpy.polynomial import polynomial as P
from numpy.testing import assert_allclose, assert_array_equal
from support import if_numpy

import gradrules as gr

KNOTS, HEIGHTS = np.array([0.0, 1.0, 3.0]), np.array([1.0, 3.0, 2.0])
M = np.arange(6.0).reshape(2, 3)


def value(f, x):
    return gr.vjp(f, x)[0]


def test_einsum_forms_nothing_huge():
    def f(a):
        return np.einsum("ij,kl,jk,li", a, a, a, a)

    tracemalloc.start()
    found = gr.gradient(f)(np.eye(60))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found, 4 * np.eye(60))
    assert peak < 60**3 * 8


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64])
def test_traced_integers_keep_numpys_values_and_dtypes(dtype, engine):
    def f(a):
        return [
            *(np.einsum("ij,ij->i", a, a), np.einsum("ij,kj", a, a), np.vecdot(a, a)),
            *(np.trace(a), np.diff(a), np.convolve(a[0], a[1]), np.vander(a[0]), np.fft.rfft(a)),
            np.interp(a, KNOTS, HEIGHTS),
        ]

    a = (30 * M).astype(dtype)
    for found, expected in zip(gr.prepare(f, engine=engine)(a), f(a), strict=True):
        assert_allclose(found, expected, strict=True)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: np.einsum("ii", a),
        lambda a: np.einsum("ij,ij", a, a.T),
        lambda a: np.einsum("i", a),
        lambda a: np.einsum("ij->ii", a),
        lambda a: np.einsum("ij->k", a),
        lambda a: np.einsum("...j->j", a),
        lambda a: np.einsum("i1", a),
        lambda a: np.vecdot(a, a[:, :1]),
        *if_numpy((2, 2), lambda: [lambda a: np.matvec(a[0], a[0])]),
        lambda a: np.inner(a, a.T),
        lambda a: np.tensordot(a, a.T),
        lambda a: np.fft.fft(a, 0),
        lambda a: np.fft.hfft(a, norm="unit"),
        lambda a: np.gradient(a, edge_order=2),
        lambda a: np.convolve(a, a),
    ],
)
def test_what_numpy_rejects_is_rejected(f):
    for call in (f, lambda a: value(f, a)):
        with pytest.raises(ValueError):
            call(M)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: np.einsum("ij,ij", a, a),
        lambda a: np.einsum("", a[0, 0, ...]),
        lambda a: np.tensordot(a, a),
        lambda a: np.vdot(a, a),
        lambda a: np.vecdot(a[0], a[1]),
        lambda a: np.interp(a[0, 1], KNOTS, HEIGHTS),
        lambda a: np.polyval(a[0], 2.0),
        lambda a: np.trapezoid(a[0]),
    ],
)
def test_scalars_and_arrays_without_axes_are_told_apart(f):
    seen = []
    gr.vjp(lambda a: seen.append(f(a).__class__) or a, M)
    assert seen == [type(f(M))]


@pytest.mark.parametrize(
    "f",
    [
        lambda a: np.fft.irfft(np.fft.rfft(a), 2)[1],
        lambda a: np.einsum("ij,jk", a, np.eye(2))[1],
        lambda a: np.convolve(np.ravel(a), [0.5, 0.5], "valid")[2] * 2,
        lambda a: np.fft.ifft(np.fft.fft(np.ravel(a)[::-1], 2)).real,
        lambda a: np.interp([2.0, 3.0], [0, 1, 2, 3], np.ravel(a)),
    ],
)
def test_dropped_elements_give_no_nan(f):
    with np.errstate(all="ignore"):
        found = gr.gradient(lambda a: np.sum(f(np.sqrt(a))))(np.array([[0.0, -1.0], [1.0, 4.0]]))
    assert_allclose(found, [[0, 0], [0.5, 0.25]])


def test_interp_splits_evenly_at_knots():
    x = np.array([-np.inf, 0.0, 0.5, 1.0, 3.0, 4.0])
    found = gr.gradient(lambda p: np.sum(np.interp(*p)))((x, KNOTS, HEIGHTS))
    assert_allclose(found[0], [0, 1, 2, 0.75, -0.25, 0])
    assert_allclose(found[1], [-2, -1.75, 0.25])
    assert_allclose(found[2], [2.5, 1.5, 2])


@pytest.mark.parametrize("fp", [[-np.inf, 1, 2, 0], [0, np.nan, 2, 1], [np.inf, np.inf, 1, 2]])
def test_interp_has_numpys_values_beside_infinities_and_repeated_knots(fp):
    x, xp = np.array([-1, 0, 0.5, 1, 1.5, 2, np.inf, np.nan]), [0, 1, 1, 2]
    assert_array_equal(value(lambda x: np.interp(x, xp, fp), x), np.interp(x, xp, fp))


def test_interp_refuses_unsorted_knots():
    with pytest.raises(gr.NoRuleError, match="decreasing xp"):
        gr.gradient(lambda x: np.interp(x, KNOTS[::-1], HEIGHTS))(0.5)


def test_interp_refuses_a_table_only_where_it_is_unsorted():
    xp, fp = np.array([0.0, 1, 2.1, 2, 3, 4]), np.array([0.0, 2, 3, 5, 6, 9])
    slopes = gr.gradient(lambda x: np.sum(np.interp(x, xp, fp)))
    for derivative in (slopes, gr.prepare(slopes, engine="numpy")):
        assert_allclose(derivative(np.array([3.5, 0.5, 2.5])), [3, 2, 1])
        for among in (2.0, 2.05, 2.1):
            with pytest.raises(gr.NoRuleError, match="decreasing xp"):
                derivative(np.array([3.5, 0.5, among]))
    assert_allclose(gr.gradient(lambda xp: np.interp(3.5, xp, fp))(xp), [0, 0, 0, 0, -1.5, -1.5])


def test_gradient_is_differentiated_in_evenly_spaced_coordinates():
    # The parabola through (0, 0), (1, 1), (x, 4) has the slope 1 + (3 / (x - 1) - 1) / x at 1.
    found = gr.gradient(lambda x: np.gradient(np.array([0.0, 1, 4]), x)[1])(np.arange(3.0))
    assert_allclose(found[2], -2)


def test_unwrap_has_slope_one_at_half_a_turn():
    p = np.array([0, np.pi, 0, 3 * np.pi])
    assert_allclose(value(np.unwrap, p), np.unwrap(p))
    assert_array_equal(gr.gradient(lambda p: np.unwrap(p) @ np.arange(4))(p), np.arange(4))


def test_a_root_at_zero_moves():
    found = gr.gradient(lambda p: np.min(np.roots(p).real))(np.array([1.0, -2.0, 0.0]))
    assert_allclose(found, [0, 0, 0.5])


@pytest.mark.parametrize("roots", [[1, 1], [0, 0, 2], [0.3, 0.3, 5], [0.7, 0.7, 0.7]])
def test_repeated_roots_raise(roots):
    with pytest.raises(gr.NoRuleError, match="repeated root"):
        gr.gradient(lambda p: np.roots(p)[0].real)(np.poly(roots))


@pytest.mark.parametrize(
    "f", [np.roots, lambda p: np.polymul(p, [1, 2]), lambda p: np.polydiv(p, [1, 2, 3, 4])]
)
def test_a_tracked_leading_zero_is_not_dropped(f):
    with pytest.raises(gr.NoRuleError, match="leading coefficient"):
        value(f, KNOTS)


def test_polydiv_keeps_the_rounding_that_numpy_keeps():
    u, v = np.float32([1.7, 0.3, 1.1, 0.9, 2.3]), np.float32([0.7, 1.3, 0.1])
    for found, expected in zip(value(lambda u: np.polydiv(u, v), u), np.polydiv(u, v), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("series", "derivative"),
    [
        (P.polyval, P.polyder),
        (chebyshev.chebval, chebyshev.chebder),
        (legendre.legval, legendre.legder),
    ],
)
def test_series_of_numpy_polynomial_work(series, derivative):
    in_x, in_c = gr.gradient(lambda p: np.sum(series(*p)))((KNOTS, HEIGHTS))
    assert_allclose(in_x, series(KNOTS, derivative(HEIGHTS)))
    assert_allclose(in_c, series(KNOTS, np.eye(3)).sum(1))
    assert_allclose(gr.gradient(lambda c: np.sum(series(KNOTS, c)))(HEIGHTS), in_c)
