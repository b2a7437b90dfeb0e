"""`scipy.fft`, `scipy.signal` and `scipy.interpolate` under `overdub`."""

import numpy as np
import pytest
from scipy import fft, signal, spatial
from scipy import interpolate as ip
from scipy.sparse.linalg import spsolve
from support import assert_close, central_differences

import gradrules as gr

X, V = np.random.default_rng(0).uniform(0.1, 0.9, (2, 24))
K = np.arange(6.0)
Q = np.array([-0.7, 0.83, 2.61, 4.37, 6.4])


def check(f):
    expected, g = f(X), gr.overdub(f)
    value = gr.vjp(g, X)[0]
    assert_close(value, expected, 1e-11)
    assert value.dtype == expected.dtype
    w = np.cos(np.arange(expected.size)).reshape(expected.shape)

    calls = []

    def loss(x):
        calls.append(None)
        return np.sum(w * np.abs(f(x) + 1) ** 2)

    def slope(h):
        return (h(X + 1e-6 * V) - h(X - 1e-6 * V)) / 2e-6

    gradient = gr.gradient(gr.overdub(loss))
    assert_close(gradient(X) @ V, slope(loss), 1e-6)
    assert_close(gr.derivative(lambda t: gr.overdub(loss)(X + t * V))(0.0), slope(loss), 1e-6)
    assert_close(
        gr.derivative(lambda t: gradient(X + t * V))(0.0), slope(gradient), 1e-6, noise=1e-8
    )
    prepared = gr.prepare(gradient, engine="numpy")
    prepared(X)
    traced = len(calls)
    replayed = prepared(V)
    assert len(calls) == traced
    assert_close(replayed, gradient(V), 1e-10)


@pytest.mark.parametrize("name", ["fft", "irfft", "rfft2", "hfftn", "ihfft2", "idctn", "dstn"])
def test_transforms(name):
    check(lambda x: getattr(fft, name)(x.reshape(4, 6)))


@pytest.mark.parametrize("type", [1, 2, 3, 4])
@pytest.mark.parametrize("f", [fft.dct, fft.idst])
def test_cosine_and_sine(f, type):
    check(lambda x: f(x, type, 26) + f(x, type, 26, norm="ortho"))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(
    "name", ["convolve", "correlate", "oaconvolve", "convolve2d", "correlate2d"]
)
def test_convolutions(name, mode):
    check(lambda x: getattr(signal, name)(x.reshape(4, 6), x[:6].reshape(2, 3) * (1 + 2j), mode))


@pytest.mark.parametrize("bc", ["not-a-knot", "natural", "clamped", "periodic"])
@pytest.mark.parametrize("n", [2, 3, 6])
def test_cubic_spline(bc, n):
    def f(x):
        y = x[6:18].reshape(2, 6)[:, np.arange(n) % (n - 1 if bc == "periodic" else n)]
        s = ip.CubicSpline(K[:n] + x[:n] / 4, y, 1, bc)
        return s(Q + x[19:]) + s(Q, 2) + s.derivative()(Q) + s.integrate(x[0], 7.0)[:, None]

    check(f)


@pytest.mark.parametrize(
    "kind", ["linear", "nearest", "previous", "next", "zero", "quadratic", "cubic"]
)
def test_interp1d(kind):
    plain = ip.interp1d(K, np.sin(K), kind, bounds_error=False, fill_value=(1, 2))

    def f(x):
        s = ip.interp1d(
            K[::-1] + x[:6] / 4, x[6:18].reshape(2, 6), kind, bounds_error=False, fill_value=x[1]
        )
        return s(Q) + plain(Q + x[19:])

    check(f)


PCHIP, BSPLINE = ip.PchipInterpolator(K, np.sin(K)), ip.make_interp_spline(K, np.sin(K))
GRID = ip.RegularGridInterpolator((K[:4], K), X.reshape(4, 6))
OTHERS = {
    "axes": lambda x: signal.fftconvolve(x.reshape(4, 6), x[None, :3], "same", axes=1),
    "symm": lambda x: signal.correlate2d(x.reshape(4, 6), x[:4].reshape(2, 2), "same", "symm"),
    "fill": lambda x: signal.convolve2d(x.reshape(4, 6), x[:4].reshape(2, 2), fillvalue=x[0]),
    "lfilter": lambda x: signal.lfilter(x[:2], x[2:5] + np.array([1, 0, 1j]), x),
    "state": lambda x: np.vstack(
        signal.lfilter(x[:3], [2, x[3]], x.reshape(8, 3), 0, x[:6].reshape(2, 3))
    ),
    "filtfilt": lambda x: signal.filtfilt(x[:3], [2, x[3]], x),
    "sosfilt": lambda x: signal.sosfilt(signal.butter(4, 0.3, output="sos"), x),
    "ends": lambda x: ip.CubicSpline(K, x[:6], bc_type=((2, x[7]), (2, x[8])))(Q),
    "plain": lambda x: PCHIP(5 * x) + BSPLINE(5 * x, 1) + GRID((3 * x, x[0])) + PCHIP(x[0]),
    "interpn": lambda x: ip.interpn(
        (K[:4] + x[:4] / 9, -K),
        x.reshape(4, 6),
        x.reshape(12, 2) * [3, -4],
        bounds_error=False,
        fill_value=None,
    ),
    "nearest": lambda x: ip.interpn((K[:4], K), x.reshape(4, 6), 3 * x[:2], "nearest"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_others(name):
    check(OTHERS[name])


def test_a_query_out_of_bounds():
    with pytest.raises(ValueError, match="out of bounds"):
        gr.gradient(gr.overdub(lambda q: GRID(q)[0]))(np.array([9.0, 1.0]))


def test_a_query_that_was_filled_in():
    def f(x):
        q = np.zeros(2)
        q[1] = x[0]
        return ip.CubicSpline(K, x[:6])(q) + ip.CubicSpline(K, np.sin(K))(q)

    check(f)


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_interp1d_extrapolates(kind):
    plain = ip.interp1d(K, np.sin(K), kind, fill_value="extrapolate")
    check(lambda x: ip.interp1d(K, x[:6], kind, fill_value="extrapolate")(Q) + plain(9 * x[0]))


def agrees(f, x=X):
    """The very value of the plain call, and its slope. This is much quicker than `check`."""
    value, pullback = gr.vjp(gr.overdub(f), x)
    assert np.array_equal(value, f(x))
    w, v = np.cos(np.arange(np.size(value))).reshape(np.shape(value)), V[: len(x)]
    slope = central_differences(lambda t: np.sum(w * f(x + t * v)).real, 0.0)
    assert_close(pullback(w.astype(value.dtype))[0] @ v, slope, 1e-7)


def test_interp1d_at_a_repeated_knot_and_beside_nan():
    def f(k):
        twice = ip.interp1d([0, 1, 1, 2], k * np.array([1.0, 2, 5, 3]), fill_value="extrapolate")
        gap = ip.interp1d([0, 1, 2, 3], k * np.array([1.0, 2, np.nan, 3]))
        return twice([1.0])[0] + gap([1.0])[0]

    assert gr.value_and_gradient(gr.overdub(f))(2.0) == (8, 4)


def test_a_replay_with_other_queries_outside():
    line, traced = ip.interp1d(K, K**2, bounds_error=False, fill_value=0), []

    def f(q):
        traced.append(None)
        return np.sum(line(q))

    prepared = gr.prepare(gr.gradient(gr.overdub(f)), engine="numpy")
    assert prepared(np.array([0.5, 1.5])).tolist() == [1, 3]
    count = len(traced)
    assert prepared(np.array([7.0, 2.5])).tolist() == [0, 5]
    assert len(traced) == count


def test_results_have_their_own_classes():
    def f(y):
        assert type(ip.PchipInterpolator(K, y)) is ip.PchipInterpolator
        assert type(ip.make_interp_spline(K, y)) is ip.BSpline
        assert type(ip.UnivariateSpline(K, y, s=0)) is ip.InterpolatedUnivariateSpline
        return y[0]

    gr.gradient(gr.overdub(f))(X[:6])


@pytest.mark.parametrize("k", [1, 2, 3, 4])
@pytest.mark.parametrize("per", [0, 1])
def test_fitpack_knots(k, per):
    def f(x):
        tck = ip.splrep(K + x[:6] / 4, x[6 + np.arange(6) % 5], k=k, per=per)
        return np.array([ip.splev(Q, tck, der, ext) for der in (0, 1) for ext in (0, 1, 3)])

    agrees(f)


@pytest.mark.parametrize("k", [0, 1, 2, 3])
@pytest.mark.parametrize("bc", [None, "periodic"])
def test_interpolating_knots(k, bc):
    agrees(lambda x: ip.make_interp_spline(K + x[:6] / 4, x[6 + np.arange(6) % 5], k, None, bc).c)


def test_a_root_to_third_order():
    def f(y):  # the spline is the cube itself
        return ip.CubicSpline(K, K**3).solve(y)[0]

    third = gr.derivative(gr.derivative(gr.derivative(gr.overdub(f))))(12.0)
    assert_close(third, 10 / 27 * 12 ** (-8 / 3), 1e-9)


def test_barycentric_slope_at_a_node():
    assert_close(gr.derivative(gr.overdub(ip.BarycentricInterpolator(K, K**3)))(2.0), 12.0)


def test_a_cubic_grid():
    def f(x):
        grid = (K[:4] + x[:4] / 4, K)
        return ip.RegularGridInterpolator(grid, x.reshape(4, 6), "cubic", solver=spsolve)(x[:2] + 1)

    assert_close(gr.jacobian(gr.overdub(f))(X)[0], central_differences(lambda x: f(x)[0], X), 1e-7)


@pytest.mark.parametrize(
    "mode", "constant wrap edge smooth symmetric reflect antisymmetric antireflect line".split()
)
def test_upfirdn(mode):
    agrees(lambda x: signal.upfirdn(x[:11], x[11:14], 2, 3, mode=mode, cval=x[15]))


EXACT = {
    "real spectrum": lambda x: fft.fftn(x.reshape(4, 6), (5, 3)),
    "minimum phase": lambda x: signal.minimum_phase(np.r_[x[:2], 4, x[1::-1]]),
    "swapped": lambda x: signal.correlate2d(1j * x[None, :2], x.reshape(4, 6) + 1j, "valid"),
    "leading one": lambda x: signal.lfilter_zi(x[:2], [1 + x[2] - X[2], x[3]]),
    "no feedback": lambda x: signal.lfilter([1, 2], 1, np.r_[np.nan, x])[2:],
    "gust": lambda x: signal.filtfilt(x[:2], [2, x[3]], x, method="gust"),
}


@pytest.mark.parametrize("name", EXACT)
def test_plain_values(name):
    agrees(EXACT[name])


def test_the_width_of_a_peak_at_the_height_of_a_sample():
    f = gr.overdub(lambda share: signal.peak_widths(np.array([0.0, 1, 2, 1, 0]), [2], share)[0][0])
    assert gr.gradient(f)(0.5) == 4


@pytest.mark.filterwarnings("ignore::scipy.signal.BadCoefficients")
def test_a_numerator_that_starts_from_zero():
    with pytest.warns(gr.DerivativeWarning, match="_filter_design"):
        gr.gradient(gr.overdub(lambda b: signal.step(([b, 1], [1, 2, 3]), T=K)[1][1]))(0.0)


class Triangles(ip.LinearNDInterpolator):
    pass


SITES = V.reshape(12, 2)
REFUSED = {
    "s > 0": lambda x: ip.UnivariateSpline(K, x[:6], s=1e-4)(2.5),
    "Pass lam": lambda x: ip.make_smoothing_spline(K, x[:6])(2.5),
    "insert_knot": lambda x: ip.insert(2.5, ip.splrep(K, x[:6]))[1][0],
    "at a jump": lambda x: ip.PPoly(np.array([[-1, 1]]) * x[0], K[:3]).roots()[0],
    "only in its values": lambda x: ip.griddata(SITES, V[:12], x[None, :2], "cubic")[0],
    "Triangles": lambda x: Triangles(SITES, x[:12])(0.5, 0.5),
    "LinearND": lambda x: ip.LinearNDInterpolator(spatial.Delaunay(SITES * x[0]), V[:12])(0.3, 0.3),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words):
    with pytest.raises(gr.NoRuleError, match=words):
        gr.gradient(gr.overdub(REFUSED[words]))(X)


def test_an_interpolator_that_is_kept_is_plain_afterwards():
    kept = []

    def f(y):
        kept.extend([ip.InterpolatedUnivariateSpline(K, y[:6]), ip.LinearNDInterpolator(SITES, y)])
        return y[0]

    gr.gradient(gr.overdub(f))(X[:12])
    assert_close(kept[0](K), X[:6])
    assert_close(kept[1](SITES), X[:12])


@pytest.mark.parametrize("kind", ["bandpass", "bandstop"])
def test_a_band_filter_with_a_double_pole_has_only_a_first_derivative(kind):
    def f(edges):
        return signal.butter(3, edges, kind)[1] @ np.arange(7)

    followed, edges = gr.overdub(f), np.array([0.25, 0.75])
    assert_close(gr.gradient(followed)(edges), central_differences(f, edges), 1e-6)
    with pytest.raises(gr.NoRuleError, match="double pole"):
        gr.hessian(followed)(edges)
    edges[1] += 1e-3
    expected = central_differences(lambda edges: gr.gradient(followed)(edges)[0], edges)
    assert_close(gr.hessian(followed)(edges)[0], expected, 1e-5)


def test_a_thin_plate_has_no_curvature_at_a_node():
    sites = np.reshape(X[:10], (5, 2))
    at = gr.overdub(lambda q: ip.RBFInterpolator(sites, V[:5])(q[None])[0])
    with pytest.warns(gr.DerivativeWarning, match="exactly at a kink"):
        gr.hessian(at)(sites[2])
    # Each site is at a distance of zero from itself, which never moves.
    shifted = gr.overdub(lambda d: ip.RBFInterpolator(sites + d, V[:5])([[0.5, 0.5]])[0])
    assert_close(gr.hessian(shifted)(np.zeros(2)), gr.hessian(at)(np.full(2, 0.5)), 1e-8)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize(
    ("cls", "y"),
    [
        (ip.PchipInterpolator, np.ones(6)),
        (ip.PchipInterpolator, K**2),  # the first slope is just clipped
        (ip.Akima1DInterpolator, np.ones(6)),
        (ip.Akima1DInterpolator, 0.1 * K),
    ],
)
def test_a_kink_of_a_local_slope_is_told_if_it_moves_and_is_used(cls, y, backend):
    def slopes(f, x):
        return gr.jacobian(gr.overdub(f), backend=backend)(x)

    with pytest.warns(gr.DerivativeWarning, match="Pchip or Akima"):
        slopes(lambda y: cls(K, y)(0.4), y)
    assert_close(slopes(lambda y: cls(K, y)(K) @ K, y), K, 1e-12, 1e-12)
    assert slopes(lambda a: cls(K, a * y + a)(0.4), 1.0) == pytest.approx(cls(K, y)(0.4) + 1)


def test_the_tail_of_a_decay_is_no_kink_of_akima():
    def f(rate):
        x = np.arange(31.0)
        return np.sum(ip.Akima1DInterpolator(x, np.exp(-rate * x))(np.linspace(0, 30, 50)))

    expected = (f(2 + 1e-6) - f(2 - 1e-6)) / 2e-6
    assert gr.gradient(gr.overdub(f))(2.0) == pytest.approx(expected, rel=1e-6)
