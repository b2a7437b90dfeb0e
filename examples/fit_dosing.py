"""Calibrate a drug's absorption, which begins after a lag, to simulated blood samples.

The model is plain SciPy, and its right-hand side jumps at times that are fitted.

Usage: python fit_dosing.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import gradrules as gr

NAMES = ["lag (h)", "release time (h)", "absorption (1/h)", "clearance (L/h)", "volume (L)"]
TRUTH = np.array([1.3, 2.5, 1.1, 6.0, 32.0])
START = np.array([0.6, 1.5, 2.0, 4.0, 20.0])
DOSE, DOSED_AT = 200.0, (0.0, 12.0)  # mg and hours
NOISE = 0.05  # mg/L


def concentration(parameters, times):
    lag, release, absorption, clearance, volume = parameters

    def slope(t, amounts):
        gut, blood = amounts
        inflow = sum(DOSE / release for at in DOSED_AT if at + lag <= t < at + lag + release)
        return [inflow - absorption * gut, absorption * gut - clearance / volume * blood]

    options = {"rtol": 1e-8, "atol": 1e-8, "max_step": 0.5}  # no step may pass over a dose
    return solve_ivp(slope, (0, 24), [0.0, 0.0], t_eval=times, **options).y[1] / volume


def residuals(logs, times, observed):
    return (concentration(np.exp(logs), times) - observed) / NOISE


def observe(seed=0):
    times = np.add.outer(DOSED_AT, [0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 8, 10, 11.5]).ravel()
    return times, concentration(TRUTH, times) + np.random.default_rng(seed).normal(
        0, NOISE, times.size
    )


def fit(times, observed):
    """The best parameters, and their standard errors."""
    jacobian = gr.prepare(gr.jacobian(gr.overdub(residuals)))
    found = least_squares(residuals, np.log(START), jacobian, args=(times, observed), ftol=1e-5)
    best = np.exp(found.x)
    return best, best * np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)))


def plot(best, times, observed, path):
    figure, grid = Figure(figsize=(9, 4), layout="constrained"), np.linspace(0, 24, 500)
    axes = figure.subplots()
    for at in DOSED_AT:
        axes.axvspan(
            at + best[0], at + best[0] + best[1], color="0.92", label=None if at else "release"
        )
    axes.plot(grid, concentration(START, grid), ":", color="gray", label="first guess")
    axes.plot(grid, concentration(best, grid), label="fit")
    axes.errorbar(times, observed, NOISE, fmt=".", color="black", label="simulated data")
    axes.set(xlabel="time (h)", ylabel="concentration (mg/L)", xlim=(0, 24))
    figure.legend(loc="outside upper center", ncols=4)
    FigureCanvasAgg(figure).print_png(path)


def main(path="fit_dosing.png"):
    times, observed = observe()
    best, errors = fit(times, observed)
    for name, found, error, true in zip(NAMES, best, errors, TRUTH, strict=True):
        print(f"{name:18}{found:7.2f} +- {error:.2f}   (true {true:g})")
    plot(best, times, observed, path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
