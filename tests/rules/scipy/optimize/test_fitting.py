import numpy as np
import pytest
from scipy import optimize
from scipy.sparse.linalg import aslinearoperator
from support import assert_close, central_differences

import gradrules as gr

from .modes import check_refusal, check_slope, replayed

T = np.linspace(0, 4, 12)
NOISE = 0.05 * np.cos(np.arange(12) ** 2)


def decay(t, height, rate):
    return height * np.exp(-rate * t)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_badly_scaled_fit(unit):
    def f(s):
        y = s * (np.exp(-T) + NOISE) * unit
        x, covariance = optimize.curve_fit(decay, T * unit, y, [unit, 1 / unit])
        return np.log(np.stack([x[0], x[0] * x[1], covariance[0, 0]]))

    check_slope(f, 2.0, [0.5, 0.5, 1], 1e-4)


@pytest.mark.parametrize("loss", ["huber", "cauchy", "arctan"])
def test_losses(loss):
    def f(s):
        report = optimize.least_squares(
            lambda x: decay(T, *x) - np.exp(-s * T) - NOISE,
            [0.5, 1],
            "cs",
            bounds=(0, [0.9 * s, 9]),
            loss=loss,
            f_scale=0.1 * s,
            ftol=1e-15,
            xtol=1e-15,
            gtol=1e-15,
        )
        return report.x.sum() + report.cost + report.jac[3, 1]

    assert_close(gr.gradient(gr.overdub(f))(1.0), central_differences(f, 1.0), 1e-4)


def test_correlated_errors():
    design, lags = np.stack([T, T**0], 1), np.abs(T - T[:, None])

    def errors(s):
        return np.eye(12) + np.exp(-s * lags)

    def fitted(s):
        found = optimize.curve_fit(lambda t, a, b: a * t + b, T, T + NOISE, None, errors(s), True)
        return found[0][0] + found[1][0, 1]

    def exact(s):
        weighted = np.linalg.solve(errors(s), design).T
        covariance = np.linalg.inv(weighted @ design)
        return (covariance @ weighted @ (T + NOISE))[0] + covariance[0, 1]

    check_slope(fitted, 1.0, central_differences(exact, 1.0))


def test_missing_data_are_omitted():
    def f(s):
        y = np.where(T > 3, np.nan, np.exp(-s * T))
        return optimize.curve_fit(decay, T, y, nan_policy="omit")[0][1]

    assert_close(replayed(f, [1.3, 0.8]), [1, 1], 1e-9)


def test_redundant_parameters_leave_only_the_cost():
    def fit(s):
        return optimize.least_squares(lambda x: x[0] * x[1] - s * np.array([1, 3]), [1, 2])

    check_slope(lambda s: fit(s).cost, 1.5, 3)
    check_refusal(lambda s: fit(s).x, 1.5, "singular")


def test_a_jacobian_that_is_an_operator_is_no_constant():
    def fit(s):
        def slopes(x):
            return aslinearoperator(np.diag(2 * x))

        return optimize.least_squares(lambda x: x * x - s, [1, 1], slopes)

    check_slope(lambda s: fit(s).x, 4.0, [0.25, 0.25])
    check_refusal(lambda s: fit(s).jac @ np.ones(2), 4.0, "jac")
