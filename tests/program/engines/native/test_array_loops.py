"""Products, decompositions, transforms, scans and sorts in a replay, against NumPy itself."""

import numpy as np
import pytest
import scipy.fft

import gradrules as gr


def sample(shape, dtype="d"):
    real, imag = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imag if dtype in "FD" else real).astype(dtype)


def assert_native(f, *points, tol=0.0):
    prepared = gr.prepare(f, engine="native")
    for x in points:
        with np.errstate(all="ignore"):
            for i, (a, b) in enumerate(zip(prepared(x), f(x), strict=True)):
                assert a.dtype == b.dtype
                for part in (np.real, np.imag):
                    np.testing.assert_allclose(
                        part(a), part(b), tol, tol, True, str(i), strict=True
                    )
    assert "Python calls: none" in prepared.explain(points[0])
    assert sum(map(len, prepared._variants.values())) == 1  # a miss would give NumPy's results too


def spoilt(x, *values):
    x = x.copy()
    x.flat[1 : 1 + 3 * len(values) : 3] = values
    return x


@pytest.mark.parametrize("dtype", "fD")
def test_decompositions(dtype):
    la = np.linalg

    def f(a):
        square, wide = a[..., :4], a[0, 0, :3]
        positive = square[0] @ square[0].conj().mT + np.eye(4, dtype=dtype)
        return (
            *(la.solve(square, a[0, 0, :, 5]), la.solve(square.mT[:, :1], a[0].real)),
            *(la.inv(square[:, ::-1]), la.det(square), *la.slogdet(square[0, 0])),
            *(la.cholesky(positive), la.cholesky(positive, upper=True), la.eigvalsh(square, "U")),
            *(la.svdvals(wide), la.svdvals(wide.T), *la.eigh(square)),
            *(*la.svd(wide), *la.svd(wide.T, full_matrices=False)),
        )

    a = sample((2, 3, 4, 6), dtype)
    assert_native(f, a, 2 * a, tol=1e-12 if dtype in "dD" else 1e-5)


@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky])
def test_a_failure_is_numpys_error(function):
    prepared, good = (
        gr.prepare(lambda a: function(2 * a), engine="native"),
        np.stack([np.eye(3)] * 2),
    )
    prepared(good)
    with pytest.raises(np.linalg.LinAlgError):
        prepared(good * [[[0]], [[1]]])
    np.testing.assert_array_equal(prepared(good), function(2 * good))


def test_the_gradient_of_a_determinant_needs_no_regular_matrix():
    gradient, a = gr.gradient(lambda a: np.sum(np.linalg.det(a))), sample((2, 3, 3))
    singular = np.stack([a[0], np.diag([2.0, 3.0, 0.0])])
    assert_native(lambda a: (gradient(a),), a, singular, a * 1e-110, a, tol=1e-14)


@pytest.mark.parametrize(("dtype", "n"), [("f", 20), ("D", 7), ("F", 20), ("l", 5), ("d", 260)])
def test_products(dtype, n):
    def f(a):
        return a[0] @ a[1].T, a[:, None] @ a[:, ::-1], a[0, 0] @ a, a @ a[0, 0], a[0, 0] @ a[1, 1]

    x = sample((2, n, n), dtype)
    assert_native(f, x, 2 * x, tol=1e-11 if dtype in "dDl" else 1e-4)


@pytest.mark.parametrize("dtype", "DF")
def test_fourier_transforms(dtype):
    def f(z):
        ours = [np.fft.fft(z, n, axis) for n in (9, 16, 50, 120) for axis in range(3)]
        return (
            *(*ours, np.fft.ifft2(z, norm="ortho"), np.fft.ifft(z, axis=0, norm="forward")),
            *(np.fft.fft(z, 7, 1), np.fft.fft(z[0, 0]), np.fft.fft(z, 1), np.fft.fft(z.real)),
            *(np.fft.rfft(z.real, 9, 0), np.fft.rfft2(z.imag), np.fft.irfft(z, 11, 1, "ortho")),
        )

    z = sample((3, 10, 12), dtype)
    points = z, spoilt(z, np.nan), spoilt(z, np.inf, -np.inf)
    assert_native(f, *points, tol=1e-13 if dtype == "D" else 1e-5)


def test_scipys_fourier_transforms():
    @gr.overdub
    def f(z):
        halves = scipy.fft.rfftn(z.real, (4, 7), (2, 0)), scipy.fft.irfft2(z, (5, 6), norm="ortho")
        return *halves, scipy.fft.fftn(z, (4, 6, 8)), scipy.fft.ifft(z, 7, norm="forward")

    assert_native(f, sample((3, 10, 12), "D"), tol=1e-13)


@pytest.mark.parametrize("dtype", "fl")
def test_scans_and_sorts_give_numpys_bits(dtype):
    def f(x):
        views = x, x[::-1, :, ::-1], x[:1, :1]
        scans = [s(v, i) for s in (np.cumsum, np.cumprod) for v in views for i in (0, 2)]
        sorts = [s(x, i) for s in (np.sort, np.argsort) for i in (0, -1, None)]
        return *scans, *sorts, np.cumsum(x > 0), np.argsort(x, kind="stable"), np.argsort(x > 0)

    x = np.round(sample((3, 2, 300)) * 3).astype(dtype)
    assert_native(f, x, *[spoilt(x, np.nan, np.inf, -np.inf, np.nan)] if dtype != "l" else ())


def test_the_gradient_of_a_sort_is_shared_among_ties():
    gradient = gr.gradient(lambda x: np.sum(np.sort(x) * np.arange(40.0)))
    x = sample((2, 40))
    assert_native(lambda x: (gradient(x),), x, np.round(x), tol=1e-14)


@pytest.mark.parametrize("dtype", "fD")
def test_norms(dtype):
    def f(x):
        return tuple(np.linalg.norm(x, p, 1) for p in (None, 3, 0.5, -2, 1, np.inf))

    x = sample((4, 3), dtype)
    assert_native(f, x, spoilt(x, np.nan, np.inf, 0), tol=1e-6 if dtype == "f" else 1e-14)


def test_exported_c_has_scans_but_no_library(tmp_path):
    x = sample((3, 3))
    gr.export_c(lambda x: np.cumsum(abs(x + 1j), 0), x, name="scanned", directory=tmp_path)
    for f in (np.sort, np.linalg.inv, lambda x: np.fft.fft(x).real):
        with pytest.raises(ValueError, match="need Python"):
            gr.export_c(f, x, name="refused", directory=tmp_path)


def test_a_large_complex_constant_whose_parts_are_equal():
    c = (1 + 1j) * sample((30, 30))
    z = sample((30, 30), "D")
    assert_native(lambda z: (c @ z, z**c, np.linalg.solve(z, c)), z, 0.5 * z, tol=1e-11)
