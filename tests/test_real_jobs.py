"""The three long examples, against references that use no derivative from gradrules."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
from matplotlib.image import imread
from scipy import optimize, special, stats

EXAMPLES = Path(__file__).parents[1] / "examples"


def load(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_hmc_matches_quadrature():
    job = load("eight_schools")
    # With theta integrated out by hand, two dimensions are left for a grid.
    mu, tau = np.meshgrid(np.linspace(-25, 30, 221), np.arange(0.05, 80, 0.1))
    variance = tau[..., None] ** 2 + job.ERRORS**2
    weight = stats.norm.pdf(job.EFFECTS, mu[..., None], np.sqrt(variance)).prod(axis=-1)
    weight *= stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5)
    weight /= weight.sum()
    theta = (job.EFFECTS * tau[..., None] ** 2 + mu[..., None] * job.ERRORS**2) / variance

    *draws, rate = job.sample()
    assert rate > 0.9  # a wrong gradient would keep the distribution, but not the energy
    for found, exact in zip(draws, (mu, tau, theta), strict=True):
        batches = np.array([batch.mean(axis=0) for batch in np.split(found, 25)])
        error = stats.sem(batches)
        assert np.all(error < 0.15)
        assert np.all(np.abs(found.mean(axis=0) - np.tensordot(weight, exact)) < 4 * error)


def series_velocity(orbit, times):
    """The radial velocity from Bessel's series, which needs no solver."""
    period, passage, e, omega, amplitude, offset = orbit
    n = np.arange(1, 200)
    angles = np.outer(2 * np.pi * (times - passage) / period, n)
    cos = -e + 2 * (1 - e**2) / e * np.cos(angles) @ special.jv(n, n * e)
    sin = 2 * np.sqrt(1 - e**2) * np.sin(angles) @ special.jvp(n, n * e)
    return offset + amplitude * ((cos + e) * np.cos(omega) - sin * np.sin(omega))


def test_the_orbit_matches_a_fit_by_series_and_differences():
    job = load("fit_orbit")
    times, observed = job.observe()
    orbit, errors = job.fit(times, observed)

    def residuals(orbit):
        return (series_velocity(orbit, times) - observed) / job.NOISE

    expected = optimize.least_squares(residuals, job.TRUTH, "3-point", ftol=1e-14).x
    np.testing.assert_allclose(orbit, expected, rtol=1e-5)
    assert np.all(np.abs(orbit - job.TRUTH) < 3 * errors)

    def second_difference(a, b):
        return sum(
            i * j * 0.5 * np.sum(residuals(orbit + i * a + j * b) ** 2)
            for i in (1, -1)
            for j in (1, -1)
        )

    steps = 1e-4 * np.eye(6)
    hessian = np.array([[second_difference(a, b) for a in steps] for b in steps]) / 4e-8
    np.testing.assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(hessian))), rtol=1e-4)


def precise_log_density(y0, y1, w0, w1, u0, u1, b):
    wy, wu = w0 * y0 + w1 * y1, w0 * u0 + w1 * u1
    alpha = mpmath.findroot(lambda a: a + wu * mpmath.tanh(a + b) - wy, (-30, 30), "anderson")
    t = mpmath.tanh(alpha + b)
    normal = mpmath.npdf(y0 - u0 * t) * mpmath.npdf(y1 - u1 * t)
    return mpmath.log(normal / (1 + wu * (1 - t**2)))


def test_the_planar_flow_is_replayed_at_new_points():
    job = load("planar_flow")
    rng = np.random.default_rng(1)
    for _ in range(5):
        z, w, u = rng.normal(size=2), *rng.uniform(-0.7, 0.7, (2, 2))
        b = rng.normal()
        y = job.forward(z, w, u, b)
        np.testing.assert_allclose(job.inverse(y, w, u, b), z, rtol=1e-12)

        jacobian = np.eye(2) + np.outer(u, w) / np.cosh(w @ z + b) ** 2
        found = job.inverse_jacobian(y, w, u, b)
        np.testing.assert_allclose(found, np.linalg.inv(jacobian), rtol=1e-11)

        point = [*y, *w, *u, b]
        orders = np.eye(7, dtype=int)[[0, 1, 4, 5, 6]].tolist()
        expected = [float(mpmath.diff(precise_log_density, point, order)) for order in orders]
        found = np.hstack([job.score(y, w, u, b), *job.shape_gradient(y, w, u, b)])
        np.testing.assert_allclose(found, expected, rtol=1e-10)

    # With no guard, the first trace served every point.
    for prepared in job.score, job.shape_gradient:
        assert "guards: none" in prepared.explain(y, w, u, b)


@pytest.mark.parametrize(
    ("command", "printed", "plots"),
    [
        (["eight_schools.py"], "tau = ", ["eight_schools.png"]),
        (["fit_orbit.py", "chosen.png"], "eccentricity", ["chosen.png"]),
        (["planar_flow.py"], "d/du", []),
    ],
)
def test_each_runs_as_a_script(command, printed, plots, tmp_path):
    command = [sys.executable, EXAMPLES / command[0], *command[1:]]
    assert printed in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert [path.name for path in tmp_path.glob("*.png")] == plots
    for name in plots:
        assert imread(tmp_path / name)[..., :3].std() > 0.05  # not blank
