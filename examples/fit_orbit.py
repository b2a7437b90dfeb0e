"""Fit a planet's orbit to simulated radial velocities, through a solver that cannot be traced.

Usage: python fit_orbit.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy.optimize import least_squares, newton

import gradrules as gr

NAMES = ["period", "periastron time", "eccentricity", "periastron angle", "amplitude", "offset"]
TRUTH = np.array([37.0, 11.0, 0.55, 1.1, 42.0, -3.0])  # days, radians and m/s
START = np.array([36.5, 9.0, 0.3, 0.7, 30.0, 0.0])
BOUNDS = [1, -np.inf, 0, -np.inf, 0, -np.inf], [np.inf, np.inf, 0.95, np.inf, np.inf, np.inf]
NOISE = 3.0


@gr.primitive
def kepler(M, e):
    """The eccentric anomaly E, where E - e sin(E) = M. SciPy sees only plain values."""
    start = M + 0.85 * e * np.sign(np.sin(M))
    return newton(lambda E: E - e * np.sin(E) - M, start, lambda E: 1 - e * np.cos(E), tol=1e-12)


@gr.scalar_rule(of=kepler)
def kepler_partials(E, M, e):
    dM = 1 / (1 - e * np.cos(E))
    return dM, dM * np.sin(E)


def velocity(orbit, times):
    period, passage, e, omega, amplitude, offset = orbit
    E = kepler(2 * np.pi * (times - passage) / period, e)
    anomaly = 2 * np.arctan2(np.sqrt(1 + e) * np.sin(E / 2), np.sqrt(1 - e) * np.cos(E / 2))
    return offset + amplitude * (np.cos(anomaly + omega) + e * np.cos(omega))


def residuals(orbit, times, observed):
    return (velocity(orbit, times) - observed) / NOISE


def observe(count=80, seed=0):
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, 150, count))
    return times, velocity(TRUTH, times) + rng.normal(0, NOISE, count)


def fit(times, observed):
    """The best orbit, and its standard errors from the exact Hessian."""
    jacobian = gr.prepare(gr.jacobian(residuals))
    orbit = least_squares(residuals, START, jacobian, BOUNDS, args=(times, observed)).x
    hessian = gr.hessian(lambda orbit: 0.5 * np.sum(residuals(orbit, times, observed) ** 2))(orbit)
    return orbit, np.sqrt(np.diag(np.linalg.inv(hessian)))


def plot(orbit, times, observed, path):
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    grid = np.linspace(0, 150, 1000)
    top.plot(grid, velocity(START, grid), ":", color="gray", label="first guess")
    top.plot(grid, velocity(orbit, grid), label="fit")
    top.errorbar(times, observed, NOISE, fmt=".", color="black", label="simulated data")
    top.set(ylabel="radial velocity (m/s)")
    figure.legend(loc="outside upper center", ncols=3)
    bottom.axhline(0)
    bottom.errorbar(times, observed - velocity(orbit, times), NOISE, fmt=".", color="black")
    bottom.set(xlabel="time (days)", ylabel="residual (m/s)")
    FigureCanvasAgg(figure).print_png(path)


def main(path="fit_orbit.png"):
    times, observed = observe()
    orbit, errors = fit(times, observed)
    for name, found, error, true in zip(NAMES, orbit, errors, TRUTH, strict=True):
        print(f"{name:17}{found:8.3f} +- {error:.3f}   (true {true:g})")
    plot(orbit, times, observed, path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
