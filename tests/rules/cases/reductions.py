import numpy as np
from support import if_numpy

from . import case, positive, values

MASK = np.array([[True, False, True], [True, True, True]])
HOLES = np.where([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]], np.nan, 0).astype(np.float32)
METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf
closest_observation interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased"""


def reduced(*functions):
    def f(x, s):
        x = x + s  # NumPy does not dispatch on initial=
        return [
            (
                g(x),
                g(x, -1, keepdims=True),
                g(x[None], (2, 0)),
                g(s),
                g(x, 0, initial=s, where=MASK, keepdims=True),
                g(x[:0], 0, initial=s),
            )
            for g in functions
        ]

    return case(functions, f, values(2, 3), values(low=0.1, high=0.2))


def spread(*functions):
    def f(x, m):
        x = x * m  # np.nanvar does not dispatch on mean=
        return [
            (
                g(x),
                g(x, 0, ddof=1, keepdims=True),
                g(x, -1, correction=1, where=MASK),
                g(x, 1, mean=m),
            )
            for g in functions
        ]

    return case(functions, f, values(2, 3), values(2, 1))


def scanned(function, standard):
    def f(x):
        return (
            function(x),
            function(x, 0),
            function(x, -1, complex),
            function(x[0, 0]),
            function(x[:0], 0),
        )

    def standard_case():
        g = getattr(np, standard)
        return [case(g, lambda x: (g(x[0]), g(x, axis=1, include_initial=True)), values(2, 3))]

    return case(function, f, values(2, 3)), *if_numpy((2, 1), standard_case)


def skipping(*functions, **options):
    def f(x):
        return [(g(x + HOLES), g(x + HOLES, axis=1)) for g in functions]

    return case(functions, f, values(3, 4), **options)


def with_repeats(x):
    return x[[0, 2, 1, 2]]


CASES = [
    reduced(np.sum),
    reduced(np.prod),
    reduced(np.max, np.amax),
    reduced(np.min, np.amin),
    case(np.prod, lambda x: (np.prod(x, (0, 2)), np.prod(x, 1, complex)), values(2, 2, 3)),
    case(np.ptp, lambda x: (np.ptp(x), np.ptp(x, 0, keepdims=True)), values(2, 3)),
    case(
        np.mean,
        lambda x: (np.mean(x), np.mean(x, 0, complex, None, True), np.mean(x, 1, where=MASK)),
        values(2, 3),
    ),
    case(
        np.average,
        lambda x, w: (
            np.average(x, 0, returned=True),
            np.average(x, weights=w, returned=True),
            np.average(x, -1, w[0], True, keepdims=True),
            np.average(x[None], (2, 1), w.T),
        ),
        values(2, 3),
        positive(2, 3),
    ),
    spread(np.var, np.std),
    spread(np.nanvar, np.nanstd),
    *scanned(np.cumsum, "cumulative_sum"),
    *scanned(np.cumprod, "cumulative_prod"),
    skipping(np.nansum, np.nanprod, np.nancumsum, np.nancumprod),
    skipping(np.nanmean, np.nanvar, np.nanstd),
    skipping(np.nanmax, np.nanmin, np.nanmedian),
    case(
        (np.sort, np.sort_complex, np.partition),
        lambda x: (
            np.sort(x),
            np.sort(x, 0, stable=True),
            np.sort(x, None),
            np.sort(with_repeats(x[0])),
            np.sort_complex(x),
            np.partition(x, 2),
            np.partition(x, [1, 4], None),
        ),
        values(2, 4),
    ),
    case(
        np.median,
        lambda x: (np.median(x), np.median(x, 0), np.median(x[None], (0, -1), keepdims=True)),
        values(3, 4),
    ),
    case(
        (np.quantile, np.percentile),
        lambda x, q: (
            np.quantile(x, 0.3),
            np.quantile(x, q, 1, keepdims=True),
            np.quantile(x, q, method="hazen"),
            np.percentile(x, [[0, 50, 100]], 0),
            np.percentile(x, 100 * q[0]),
            np.quantile(x, q, 1, method="inverted_cdf", weights=[1, 0, 2, 4]),
        ),
        values(3, 4),
        values(2, low=0, high=1),
        complex=False,
    ),
    case(
        np.quantile,
        lambda x: [np.quantile(x, [0, 0.25, 0.6, 1], method=m) for m in METHODS.split()],
        values(4),
        complex=False,
    ),
    case(
        (np.nanquantile, np.nanpercentile),
        lambda x, q: (np.nanquantile(x + HOLES, q, 1), np.nanpercentile(x + HOLES, 30)),
        values(3, 4),
        values(2, low=0, high=1),
        complex=False,
    ),
    case(
        (np.unique, np.unique_all, np.unique_counts, np.unique_inverse, np.unique_values),
        lambda x: (
            np.unique(with_repeats(x), return_counts=True)[0],
            np.unique(with_repeats(x).T, True, True, axis=1),
            np.unique_all(with_repeats(x)),
            np.unique_counts(x),
            np.unique_inverse(x),
            np.sort(np.unique_values(x)),
        ),
        values(3, 2),
    ),
    case(
        (np.union1d, np.setdiff1d, np.setxor1d),
        lambda x: [f(x[:3], x[2:]) for f in (np.union1d, np.setdiff1d, np.setxor1d)],
        values(5),
    ),
    case(
        (np.cov, np.corrcoef),
        lambda x, y, w: (
            np.cov(y),
            np.cov(x, y, bias=True),
            np.cov(x.T, y, False, fweights=[1, 2, 1, 3], aweights=w),
            np.corrcoef(x, y),
            np.corrcoef(y),
        ),
        values(2, 4),
        values(4),
        positive(4, real=True),
    ),
    case(np.bincount, lambda w: np.bincount([2, 0, 2], w, 4), values(3), complex=False),
    case(
        (np.histogram, np.histogram_bin_edges),
        lambda x, w, s: (
            np.histogram(x, 3),
            np.histogram(x, 3, weights=w, density=True),
            np.histogram(x + s, [-1, s, 1], weights=w, density=True),
            np.histogram(x + s, 2, (-1, s), weights=w),
            np.histogram_bin_edges(x, "sturges"),
        ),
        values(6),
        positive(6),
        values(low=0.2, high=0.4),
        complex=False,
    ),
    case(
        (np.histogramdd, np.histogram2d),
        lambda x, w: (
            np.histogramdd(x, (2, 3), weights=w, density=True),
            np.histogram2d(x[:, 0], x[:, 1], [-1.0, 0.0, 1.0], weights=w),
        ),
        values(6, 2),
        positive(6),
        complex=False,
    ),
]
