"""The arguments of `scipy.fft` and `scipy.fftpack`, which one formula reads for all transforms."""

import numpy as np
import pytest
from scipy import fft, fftpack
from support import assert_close

import gradrules as gr

X, DIRECTION = np.random.default_rng(0).normal(size=(2, 3, 4))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: fft.rfft(x=x, n=5, axis=0, norm="forward", workers=1),
        lambda x: fft.irfft2(x, (2, 5), (1, 0), "ortho", False, None),
        lambda x: fft.dstn(x, 3, s=5, axes=0, norm="ortho", orthogonalize=False),
        lambda x: fftpack.ifft2(x, shape=(4, 3)),
        lambda x: fftpack.idct(x, 3, 5, 0),
        lambda x: fftpack.idstn(x, type=1, shape=(2, 5), norm="ortho"),
    ],
)
def test_a_transform_is_its_own_derivative(f):
    jacobian = gr.jacobian(gr.overdub(lambda x: np.real(f(x) * (1 + 2j))), backend=gr.Reverse())(X)
    assert_close(np.tensordot(jacobian, DIRECTION), np.real(f(DIRECTION) * (1 + 2j)), 1e-12)


@pytest.mark.parametrize("norm", [None, "backward", "forward", "ortho"])
@pytest.mark.parametrize("name", ["idct", "idstn"])
def test_the_older_inverses_are_scaled_as_forward_transforms(name, norm):
    def f(x):
        return getattr(fftpack, name)(x, norm=norm)

    expected = np.transpose([f(row) for row in np.eye(4)])
    np.testing.assert_allclose(gr.jacobian(gr.overdub(f))(np.ones(4)), expected, atol=1e-14)
