"""`scipy.fft`, `scipy.signal` and `scipy.interpolate` under `overdub`."""

import numpy as np
import pytest
from scipy import fft, signal
from scipy import interpolate as ip
from support import assert_close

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


def test_refusals():
    with pytest.raises(gr.NoRuleError, match="roots"):
        gr.gradient(gr.overdub(lambda y: ip.CubicSpline(K, y).roots()[0]))(np.sin(K))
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
