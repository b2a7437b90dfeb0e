import numpy as np
from scipy import ndimage as nd

from . import Call

X = np.random.default_rng(0).permutation(np.linspace(0.12, 0.91, 24))  # well apart, for the ranks
LABELS = np.arange(20).reshape(4, 5) % 3


def image(x):
    return x[:20].reshape(4, 5)


def call(names, f, **options):
    return Call(" ".join(f"ndimage.{name}" for name in names.split()), f, X, **options)


def each(names, f, **options):
    """`f(function, x)`, for several functions with the same parameters."""
    return call(names, lambda x: [f(getattr(nd, n), x) for n in names.split()], **options)


CALLS = [
    each("correlate convolve", lambda f, x: f(image(x), x[20:].reshape(2, 2), origin=(-1, 0))),
    each("correlate1d convolve1d", lambda f, x: f(x * 1j, x[:3], mode="constant", cval=x[4])),
    each(
        "gaussian_filter gaussian_filter1d gaussian_laplace gaussian_gradient_magnitude",
        lambda f, x: f(image(x), 0.7 + x[21] / 9),
    ),
    each("sobel prewitt laplace spline_filter spline_filter1d", lambda f, x: f(image(x)), order=1),
    each(
        "uniform_filter uniform_filter1d median_filter minimum_filter maximum_filter "
        "minimum_filter1d maximum_filter1d",
        lambda f, x: f(image(x), 3),
    ),
    each("rank_filter percentile_filter", lambda f, x: f(x, 3, 5, mode="mirror")),
    each(
        "grey_erosion grey_dilation grey_opening grey_closing white_tophat black_tophat "
        "morphological_gradient morphological_laplace",
        lambda f, x: f(x, 3),
        order=1,
    ),
    call("generic_filter", lambda x: nd.generic_filter(x[:4], lambda v: v @ v * x[5], 2)),
    each(
        "fourier_shift fourier_gaussian fourier_uniform",
        lambda f, x: f(np.fft.rfft2(image(x)), x[20:22], 5),
    ),
    call("fourier_ellipsoid", lambda x: nd.fourier_ellipsoid(image(x), 2)),
    call("map_coordinates", lambda x: nd.map_coordinates(image(x), 3 * x[18:].reshape(2, 3))),
    call("shift zoom", lambda x: nd.zoom(nd.shift(image(x), x[20:22], order=5), 1.5, order=1)),
    call("rotate", lambda x: nd.rotate(image(x), 20 + x[20], mode="reflect")),
    call(
        "affine_transform",
        lambda x: nd.affine_transform(image(x), x[20:].reshape(2, 2), x[:2], mode="grid-wrap"),
    ),
    call("geometric_transform", lambda x: nd.geometric_transform(x[:4], lambda i: (i[0] * x[5],))),
    each(
        "center_of_mass sum_labels mean variance standard_deviation minimum maximum median",
        lambda f, x: f(image(x), LABELS, [1, 2]),
    ),
]
