"""Two fits to real data, each with a custom rule and a compiled gradient."""

import numpy as np
from scipy.optimize import minimize
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from statsmodels.datasets import nile

import gradrules as gr

# Logistic regression, with a rule written by hand.


@gr.grad
def softplus(z):
    y = np.logaddexp(0, z)
    return y, lambda g: (g * np.exp(z - y),)


def logistic_loss(theta, features, labels):
    weights, intercept = theta[:-1], theta[-1]
    z = features @ weights + intercept
    return np.sum(softplus(z) - labels * z) + 0.5 * np.sum(weights**2)


def fit_logistic():
    """Our coefficients and scikit-learn's, on the Wisconsin breast-cancer data."""
    features, labels = load_breast_cancer(return_X_y=True)
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    fun = gr.prepare(gr.value_and_gradient(logistic_loss))
    start = np.zeros(features.shape[1] + 1)
    fit = minimize(fun, start, args=(features, labels), jac=True, method="BFGS", tol=1e-10)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(features, labels)
    return fit.x, np.append(theirs.coef_, theirs.intercept_)


# A Kalman filter as a Python loop, with a rule imported from a library.


def surprise(error, variance):
    """Minus the log density of a normal error. Think of it as another package's function."""
    return 0.5 * (np.log(2 * np.pi * variance) + error**2 / variance)


their_rules = gr.RuleLibrary("their_rules")


@their_rules.rrule(surprise)
def surprise_rule(f, error, variance):
    ratio = error / variance
    return f(error, variance), lambda g: (None, g * ratio, g * 0.5 * (1 / variance - ratio**2))


@gr.grad_from_rule(of=surprise, library=their_rules)
def imported_surprise(error: float, variance: gr.TrackedScalar): ...


def local_level_loss(log_variances, series):
    noise, drift = np.exp(log_variances)
    level, variance, loss = series[0], noise + drift, 0.0
    for observed in series[1:]:
        total, error = variance + noise, observed - level
        loss = loss + imported_surprise(error, total)
        gain = variance / total
        level, variance = level + gain * error, variance * (1 - gain) + drift
    return loss


def fit_nile():
    """Our variances, and the known estimates, for the yearly flow of the Nile."""
    series = nile.load().data["volume"].to_numpy()
    fun = gr.prepare(gr.value_and_gradient(local_level_loss))
    start = np.log([series.var() / 2, series.var() / 20])
    fit = minimize(fun, start, args=(series,), jac=True, method="BFGS", tol=1e-8)
    return np.exp(fit.x), np.array([15099.0, 1469.1])


if __name__ == "__main__":
    ours, theirs = fit_logistic()
    print(f"Logistic regression\n{'':14}{'gradrules':>12}{'scikit-learn':>14}")
    for i in (0, 1, 2, 3, -1):
        print(f"  {'intercept' if i < 0 else f'weight {i}':12}{ours[i]:12.7f}{theirs[i]:14.7f}")
    print(f"  largest difference in {len(ours)} coefficients: {np.max(abs(ours - theirs)):.1e}")

    ours, known = fit_nile()
    print(f"\nLocal-level model of the Nile\n{'':14}{'gradrules':>12}{'known':>14}")
    for name, a, b in zip(("observation", "level"), ours, known, strict=True):
        print(f"  {name:12}{a:12.1f}{b:14.1f}")
