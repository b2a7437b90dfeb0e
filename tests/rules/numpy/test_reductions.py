"""Reductions, scans, sorting and statistics at zeros, ties and NaN."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradrules as gr

from ..cases.reductions import METHODS


def gradient(f, x):
    with np.errstate(all="ignore"):
        return gr.gradient(f)(np.array(x, float))


def hessian(f, x):
    return np.array([gradient(lambda x, i=i: gr.gradient(f)(x)[i], x) for i in range(len(x))])


@pytest.mark.parametrize("x", [[2, 0, 3, 5, 7], [0, 2, 0, 5, 7], [0, 0, 3, 5, 0]])
@pytest.mark.parametrize(
    ("f", "ends"), [(np.prod, [5]), (lambda x: np.sum(np.cumprod(x)), range(1, 6))]
)
def test_products_at_zeros(f, ends, x):
    def without(*left_out):
        kept = [[x[k] for k in range(n) if k not in left_out] for n in ends if n > max(left_out)]
        return sum(map(math.prod, kept))

    assert_array_equal(gradient(f, x), [without(i) for i in range(5)])
    assert_array_equal(
        hessian(f, x), [[without(i, j) * (i != j) for i in range(5)] for j in range(5)]
    )


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([1e-200, 1e-200], [1e-200, 1e-200]),
        ([1e-200, 1e-200, 1e200, 1e200], [1e200, 1e200, 1e-200, 1e-200]),
        ([1e-150, 1e-150, 1e200, 1e200], [1e250, 1e250, 1e-100, 1e-100]),
    ],
)
def test_product_with_extreme_factors(x, expected):
    assert_allclose(gradient(np.prod, x), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (np.max, [0.5, 0, 0.5]),
        (np.nanmax, [0.5, 0, 0.5]),
        (np.median, [0.5, 0, 0.5]),
        (lambda x: np.max(x, initial=2), [1 / 3, 0, 1 / 3]),
        (lambda x: np.sort(x)[-1], [0.5, 0, 0.5]),
        (lambda x: np.partition(x, 1)[1], [0.5, 0, 0.5]),
        (lambda x: np.quantile(x, 0.25), [0.25, 0.5, 0.25]),
        (lambda x: np.unique(x)[1], [0.5, 0, 0.5]),
    ],
)
def test_ties_split_evenly(f, expected):
    assert_allclose(gradient(f, [2, 1, 2]), expected)


def test_quantile_averages_the_slopes_at_an_element():
    assert_allclose(gradient(lambda q: np.sum(np.quantile([0, 1, 4], q)), [0, 0.5, 1]), [2, 4, 6])


@pytest.mark.parametrize("f", [np.std, np.nanstd])
@pytest.mark.parametrize("level", [2, 0.1])
def test_deviation_is_flat_at_zero(f, level):
    assert_allclose(gradient(f, [level] * 3), 0, atol=1e-15)


@pytest.mark.parametrize(
    "f",
    [
        np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nanmax, np.nanmin, np.nanmedian,
        lambda y: np.nanquantile(y, 0.3),
        lambda y: np.nancumprod(y)[-1],
        lambda y: np.sum(np.cumprod(y)[:3]),
        lambda y: np.sum(np.cumsum(y)[:3]),
        lambda y: np.sort(y)[1],
        lambda y: np.unique(y)[1],
        lambda y: np.prod(y, where=y > 0),
        lambda y: np.std(y, where=y > 0),
        lambda y: np.max(y, where=y > 0, initial=0),
    ],
)  # fmt: skip
def test_dropped_elements_give_no_nan(f):
    def of_roots(x):
        return f(np.sqrt(x))

    assert_allclose(gradient(of_roots, [4, 9, 2, -1]), [*gradient(of_roots, [4, 9, 2]), 0])
    expected = np.pad(hessian(of_roots, [4, 9, 2]), (0, 1))
    assert_allclose(hessian(of_roots, [4, 9, 2, -1]), expected, atol=1e-15)


@pytest.mark.parametrize(
    "f", [np.prod, np.std, np.median, np.max, np.nanmean, np.nanstd, np.nanmax]
)
def test_dropped_slices_give_no_nan(f):
    found = gradient(lambda x: f(np.sqrt(x), axis=1)[0], [[4, 9, 2], [-1, -1, -1]])
    assert_allclose(found, [gradient(lambda x: f(np.sqrt(x)), [4, 9, 2]), [0, 0, 0]])


@pytest.mark.parametrize("method", METHODS.split())
def test_quantile_methods_match_numpy(method):
    x, q = np.array([3.0, 1, 4, 1.5, 9, 2, np.nan]), np.arange(25) / 24
    for f, n in itertools.product([np.quantile, np.nanquantile], [1, 2, 5, 7]):
        found = gr.vjp(lambda x, q, f=f: f(x, q, method=method), x[:n], q)[0]
        assert_allclose(found, f(x[:n], q, method=method), rtol=1e-14)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.float16])
def test_other_dtypes_under_prepare(dtype):
    def f(x):
        return [
            *(g(x) for g in (np.sum, np.prod, np.mean, np.std, np.median, np.nanmean, np.nanmax)),
            *(g(x) for g in (np.cumprod, np.sort, np.unique, np.count_nonzero, np.nanargmax)),
            np.sum(x, dtype=np.int8),
            np.max(x, initial=1, where=x < 2),
            np.all(x, where=x > 0),
        ]

    prepared, x = gr.prepare(f), np.array([3, 0, 1, 1]).astype(dtype)
    prepared(x[::-1].copy())
    for found, expected in zip(prepared(x), f(x), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: np.intersect1d(x, [1.0]), gr.NoRuleError),
        (lambda x: np.cov(x, fweights=x), gr.NoRuleError),
        (lambda x: np.max(x, where=x > 0), ValueError),
        (lambda x: np.quantile(x, 2), ValueError),
        (lambda x: np.quantile(x, 0.5, method="cubic"), ValueError),
        (lambda x: np.average(x, weights=[1, -1]), ZeroDivisionError),
    ],
)
def test_errors(f, error):
    with pytest.raises(error):
        gradient(f, [1, 2])


@pytest.mark.parametrize("length", [1, 2, 3, 7, 8, 20])
@pytest.mark.parametrize("function", [np.sum, np.max, np.min])
def test_many_short_rows_give_numpys_bits(function, length):
    a = np.random.default_rng(0).normal(size=(30, 100, length))
    zeros = a.copy()
    zeros[0], zeros[1, :, 0], zeros[1, :, 1:] = -0.0, 0.0, -0.0
    for x, keepdims in ((a, False), (a, True), (zeros, False)):
        value = gr.vjp(lambda x, keepdims=keepdims: function(x, -1, keepdims=keepdims), x)[0]
        expected = function(x, -1, keepdims=keepdims)
        assert (value.shape, value.tobytes()) == (expected.shape, expected.tobytes())
