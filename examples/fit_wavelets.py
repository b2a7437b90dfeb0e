"""Restore a blurred and noisy electrocardiogram, through PyWavelets' compiled transform.

The signal is the sample ECG that comes with PyWavelets. The blur and the noise are simulated, so
the fit can be scored. It is the signal that explains the recording with few large wavelet details.

Usage: python fit_wavelets.py
"""

import numpy as np
import pywt
from scipy.optimize import minimize

import gradrules as gr

WAVELET, LEVELS = "sym4", 4
BLUR, NOISE = np.ones(7) / 7, 3.0
PENALTY, KNEE = 0.3, 1.0  # it is quadratic in a detail below the knee, and linear above


def adjoint(bands):
    """With norm=True the transform keeps lengths, and PyWavelets' inverse is its adjoint."""
    return pywt.iswt(list(bands), WAVELET, norm=True)


@gr.grad_from_rule(rule=gr.linear_rule(adjoint))
def transform(signal):
    """The stationary wavelet transform: a row for the trend, then details from coarse to fine."""
    return np.array(pywt.swt(signal, WAVELET, LEVELS, trim_approx=True, norm=True))


def blurred(signal):
    return np.convolve(signal, BLUR, "same")


def loss(signal, recording):
    misfit, details = blurred(signal) - recording, transform(signal)[1:]
    return 0.5 * np.sum(misfit**2) + PENALTY * np.sum(np.hypot(details, KNEE))


def observe(seed=0):
    """The true signal, and a recording of it."""
    ecg = pywt.data.ecg().astype(float)
    return ecg, blurred(ecg) + np.random.default_rng(seed).normal(0, NOISE, ecg.size)


def fit(recording):
    objective = gr.prepare(gr.value_and_gradient(loss))
    return minimize(objective, recording, (recording,), "L-BFGS-B", jac=True, tol=1e-12).x


def main():
    ecg, recording = observe()
    for name, signal in {"recording": recording, "fit": fit(recording)}.items():
        error = np.sqrt(np.mean((signal - ecg) ** 2))
        print(f"{name:10} RMS error {error:5.2f}, highest peak {signal.max():.0f}")
    print(f"The true peak is {ecg.max():.0f}.")


if __name__ == "__main__":
    main()
