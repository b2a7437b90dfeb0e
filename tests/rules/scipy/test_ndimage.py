"""`scipy.ndimage` under `overdub`. Matrices come from the plain call on unit images."""

import numpy as np
import pytest
from scipy import ndimage as nd
from support import assert_close, central_differences

import gradrules as gr

RNG = np.random.default_rng(0)
X, IMAGE = RNG.uniform(0.1, 0.9, 5), RNG.uniform(0.1, 0.9, (3, 4))
FAR = RNG.uniform(-14, 19, (1, 30))
MODES = ["nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant"]


def check_linear(f, x):
    value, pullback = gr.vjp(gr.overdub(f), x)
    assert np.array_equal(value, f(x))
    g = np.cos(np.arange(value.size))
    assert_close(pullback(g)[0], [g @ f(unit) for unit in np.eye(len(x))], 1e-11)


@pytest.mark.parametrize("mode", MODES)
def test_every_order_far_beyond_the_edges(mode):
    for order in range(6):

        def f(x, order=order):
            options = {"order": order, "mode": mode, "cval": x[4]}
            return np.r_[nd.map_coordinates(x[:4], FAR, **options), nd.shift(x[:4], 2, **options)]

        def moved(s, order=order):
            return np.sum(nd.map_coordinates(X, FAR + s, order=order, mode=mode))

        check_linear(f, X)
        slope = gr.derivative(gr.overdub(moved))(0.0)
        assert abs(slope - central_differences(moved, 0.0, 1e-5)) < 1e-7


@pytest.mark.parametrize("mode", MODES)
def test_a_window_wider_than_the_image(mode):
    check_linear(lambda x: nd.convolve(x[:4], FAR[0, :12], mode=mode, cval=x[4], origin=2), X)


@pytest.mark.parametrize("mode", ["mirror", "reflect", "grid-wrap"])
def test_the_prefilter_of_a_long_line(mode):
    check_linear(lambda x: nd.spline_filter1d(x, 5, mode=mode), np.tile(X, 14))


def test_an_output_that_is_given():
    def f(x):
        out = np.zeros(5)
        assert nd.gaussian_filter(x, 1.0, output=out) is out
        nd.correlate1d(out, [1, 2, 4], output=out)
        return out

    check_linear(f, X)


def test_a_weight_of_zero_has_a_slope():
    gradient = gr.gradient(gr.overdub(lambda w: 1e-30 * nd.correlate(X, w)[2]))(np.zeros(3))
    assert_close(gradient, 1e-30 * X[1:4])


def test_a_replay_gives_the_kernel_its_weights_in_order():
    def f(sigma):
        return np.sum(nd.gaussian_filter(IMAGE, float(sigma)) * IMAGE)

    prepared = gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy")
    for sigma in (0.7, 0.71, 1.3):
        assert_close(prepared(sigma), central_differences(f, sigma), 1e-8)


def test_a_linear_shift_from_zero_takes_its_slopes_from_inside():
    with pytest.warns(gr.DerivativeWarning, match="image's edge"):
        slope = gr.derivative(gr.overdub(lambda s: nd.shift(X, s, order=1)))(0.0)
    assert_close(slope, -np.diff(X)[[0, 1, 2, 3, 3]])


JUMPING = {
    "shift": lambda s: np.sum(nd.shift(IMAGE, [0, s]) * IMAGE),
    "wrap": lambda s: np.sum(nd.shift(IMAGE, s, mode="wrap") * IMAGE),
    "rotate": lambda s: np.sum(nd.rotate(IMAGE, s, reshape=False) * IMAGE),
    "point": lambda s: nd.map_coordinates(IMAGE, [[2 + s], [1.3]], cval=np.nan)[0],
}
STEADY = {
    "cropped": lambda s: np.sum(nd.shift(IMAGE, [s, s])[1:-1, 1:-1]),
    "dark border": lambda s: np.sum(nd.shift(np.pad(IMAGE, 1), [s, s])[:, :4] ** 2),
    "along the edge": lambda s: nd.map_coordinates(IMAGE, [[0], [1.3 + s]])[0],
    "periodic": lambda s: nd.shift(np.r_[X, X[0]], [s], mode="wrap") @ np.arange(6),
    "no jump": lambda s: np.sum(nd.shift(IMAGE, [s, s], mode="grid-constant") * IMAGE),
}


@pytest.mark.parametrize("operator", [gr.gradient, gr.derivative, gr.hessian])
@pytest.mark.parametrize("name", JUMPING)
def test_a_jump_at_the_edge_is_told(name, operator):
    f = JUMPING[name]
    assert not np.allclose([f(-1e-7), f(1e-7)], f(0.0), atol=1e-3)
    with pytest.warns(gr.DerivativeWarning, match="image's edge"):
        operator(gr.overdub(f))(0.0)


@pytest.mark.parametrize("operator", [gr.gradient, gr.derivative])
@pytest.mark.parametrize("name", STEADY)
def test_an_edge_with_no_jump_in_the_result_is_not(name, operator):
    f = STEADY[name]
    assert abs(operator(gr.overdub(f))(0.0) - central_differences(f, 0.0, 1e-7)) < 1e-6


def test_a_replay_tells_of_the_edge():
    f = JUMPING["shift"]
    prepared = gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy")
    assert_close(prepared(0.3), central_differences(f, 0.3), 1e-8)
    with pytest.warns(gr.DerivativeWarning, match="image's edge"):
        prepared(0.0)
    assert_close(prepared(0.4), central_differences(f, 0.4), 1e-8)


def test_nan_as_the_constant():
    def f(s):
        return np.nansum(nd.shift(IMAGE, s, cval=np.nan))

    s = np.array([0.3, -0.6])
    assert_close(gr.gradient(gr.overdub(f))(s), central_differences(f, s), 1e-8)


def test_a_median_among_copies_of_the_constant_does_not_move():
    x = np.array([[0.0, 1], [2, 3]])
    f = gr.overdub(lambda x: nd.median_filter(x, 3, mode="constant")[0, 0])
    assert not gr.gradient(f)(x).any()


def test_a_tie_for_the_median_is_shared():
    f = gr.overdub(lambda x: nd.median_filter(x, 3)[1])
    assert gr.gradient(f)(np.array([1.0, 1, 2])).tolist() == [0.5, 0.5, 0]


def test_single_precision():
    value, pullback = gr.vjp(gr.overdub(lambda x: nd.zoom(x, 2)), X.astype("f"))
    assert np.array_equal(value, nd.zoom(X.astype("f"), 2))
    assert value.dtype == pullback(value)[0].dtype == np.float32


def test_labels_of_a_tracked_image():
    f = gr.overdub(lambda x: nd.sum_labels(x, nd.label(x * [1, 1, 0, 1, 1])[0], 2))
    assert gr.gradient(f)(X).tolist() == [0, 0, 0, 1, 1]


REFUSED = {
    "output=float": lambda x: nd.shift(np.arange(5), x[0])[1] * 1.0,
    "overwrite": lambda x: nd.shift(y := 2 * x, 1, y, order=1)[1],
    "fourier_ellipsoid": lambda x: nd.fourier_ellipsoid(X, x[0])[1],
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words):
    with pytest.raises(gr.NoRuleError, match=words):
        gr.gradient(gr.overdub(REFUSED[words]))(X)
