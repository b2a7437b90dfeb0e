import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gradrules as gr
from gradrules.testing import check_rule

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_fits_match_their_references():
    example = runpy.run_path(str(EXAMPLES / "fit_real_data.py"))
    np.testing.assert_allclose(*example["fit_logistic"](), rtol=0, atol=1e-5)
    np.testing.assert_allclose(*example["fit_nile"](), rtol=1e-4)


@pytest.fixture(scope="module")
def blas():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "in_place_blas.py")))


def test_the_blas_rules_are_right(blas):
    x, y, *rows = np.random.default_rng(0).normal(size=(5, 3))
    R = np.array(rows) + 3 * np.eye(3)
    check = check_rule.options(order=2)
    check(blas.axpy, 1.5, x, y)
    check(blas.scal, 1.5, x)
    check(blas.rot, x, y, 0.6, 0.7)
    check(blas.trsv, R, x)
    check(blas.trsv, R, x, True)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()], ids=repr)
def test_algorithms_on_blas_have_the_derivatives_of_algebra(blas, backend):
    def fitted(A, b):  # both are the squared length of b's projection on the columns of A
        return b @ A @ blas.least_squares(A, b)

    def projected(A, b):
        return np.sum((b @ blas.orthonormalise(A)) ** 2)

    rng = np.random.default_rng(1)
    for f in (fitted, projected):
        eager = gr.gradient(f, (0, 1), backend=backend)
        prepared = gr.prepare(eager, engine="numpy")
        for gradient in (eager, prepared, prepared):
            A, b = rng.normal(size=(4, 2)), rng.normal(size=4)
            x = np.linalg.lstsq(A, b)[0]
            for found, half in zip(gradient(A, b), [np.outer(b - A @ x, x), A @ x], strict=True):
                np.testing.assert_allclose(found, 2 * half, rtol=0, atol=1e-12)


def test_the_wavelet_fit_is_a_minimum_and_nearer_the_truth():
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "fit_wavelets.py")))
    ecg, recording = example.observe()
    signal = example.fit(recording)

    def slope(at, direction):  # by differences, and so without the rule
        ahead, behind = (example.loss(at + h * direction, recording) for h in (1e-4, -1e-4))
        return (ahead - behind) / 2e-4

    gradient = gr.gradient(example.loss)(recording, recording)
    for direction in np.random.default_rng(0).normal(size=(5, ecg.size)):
        assert gradient @ direction == pytest.approx(slope(recording, direction), rel=1e-6)
        assert abs(slope(signal, direction)) < 1e-3 * np.linalg.norm(gradient)
    assert np.linalg.norm(signal - ecg) < np.linalg.norm(recording - ecg)
    assert abs(signal.max() - ecg.max()) < 3 * example.NOISE < ecg.max() - recording.max()


def test_the_dosing_fit_finds_its_lag(tmp_path):
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "fit_dosing.py")))
    best, errors = example.fit(*example.observe())
    assert np.all(np.abs(best - example.TRUTH) < 3 * errors) and errors[0] < 0.05
    example.plot(best, *example.observe(), tmp_path / "fit.png")
    assert (tmp_path / "fit.png").stat().st_size
