"""Hamiltonian Monte Carlo on a hierarchical model, with a compiled gradient.

The data are the effects of coaching on test scores in eight schools, from D. B. Rubin (1981),
"Estimation in parallel randomized experiments", Journal of Educational Statistics 6(4), 377-401.

Usage: python eight_schools.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import gradrules as gr

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def parameters(q):
    """The mean, the spread and each school's effect, from ten numbers of about unit scale."""
    mu, tau = 5 * q[0], np.exp(q[1])
    return mu, tau, mu + tau * q[2:]


def log_posterior(q, effects, errors):
    """mu ~ Normal(0, 5), tau ~ HalfCauchy(5), theta ~ Normal(mu, tau), effects ~ Normal(theta)."""
    mu, tau, theta = parameters(q)
    prior = -0.5 * (mu / 5) ** 2 - np.log1p((tau / 5) ** 2) - 0.5 * np.sum(q[2:] ** 2)
    # q[1] is the log of the Jacobian of tau = exp(q[1]).
    return prior + q[1] - 0.5 * np.sum(((effects - theta) / errors) ** 2)


def hmc(value_and_gradient, q, draws, rng, leaps=10, step=0.25):
    """A chain of positions, and the share of proposals that it accepted."""
    chain, accepted = np.empty((draws, len(q))), 0
    value, gradient = value_and_gradient(q)
    for i in range(draws):
        p = rng.standard_normal(len(q))
        energy = 0.5 * p @ p - value
        h = step * rng.uniform(0.5, 1.5)  # a fixed length could resonate with the posterior
        new_q, new_gradient = q, gradient
        for _ in range(leaps):
            p = p + 0.5 * h * new_gradient
            new_q = new_q + h * p
            new_value, new_gradient = value_and_gradient(new_q)
            p = p + 0.5 * h * new_gradient
        if np.log(rng.uniform()) < energy - (0.5 * p @ p - new_value):
            q, value, gradient = new_q, new_value, new_gradient
            accepted += 1
        chain[i] = q
    return chain, accepted / draws


def sample(draws=5000, warmup=500, seed=0):
    """Draws of mu, tau and theta, and the acceptance rate."""
    fast = gr.prepare(gr.value_and_gradient(log_posterior))
    rng = np.random.default_rng(seed)
    chain, rate = hmc(lambda q: fast(q, EFFECTS, ERRORS), np.zeros(10), warmup + draws, rng)
    mu, tau, theta = map(np.array, zip(*map(parameters, chain[warmup:]), strict=True))
    return mu, tau, theta, rate


def plot(tau, theta, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    at = np.arange(8)
    left.errorbar(at - 0.12, EFFECTS, ERRORS, fmt="s", color="gray", label="observed")
    left.errorbar(at + 0.12, theta.mean(axis=0), theta.std(axis=0), fmt="o", label="posterior")
    left.set_xticks(at, list("ABCDEFGH"))
    left.set(xlabel="school", ylabel="effect of coaching (points, mean ± 1 s.d.)")
    left.legend()
    right.hist(tau, bins=40, range=(0, 20), density=True)
    right.set(xlabel="spread between schools, tau (points)", ylabel="posterior density")
    FigureCanvasAgg(figure).print_png(path)


def main(path="eight_schools.png"):
    mu, tau, theta, rate = sample()
    print(f"accepted {rate:.0%} of proposals")
    print(f"mu  = {mu.mean():.2f} +- {mu.std():.2f}\ntau = {tau.mean():.2f} +- {tau.std():.2f}")
    plot(tau, theta, path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
