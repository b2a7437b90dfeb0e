"""Invert a planar flow, y = z + u tanh(w.z + b), and differentiate its density.

The flow is from Rezende and Mohamed (2015), "Variational inference with normalizing flows". It has
an inverse where w.u > -1, but not in closed form: one step finds a root.
"""

import math

import numpy as np
from scipy.optimize import brentq

import gradrules as gr


def find_alpha(wy, wu, b):
    """The value of w.z, which solves alpha + wu tanh(alpha + b) = wy."""
    reach = abs(wu) + 1
    return brentq(lambda a: a + wu * math.tanh(a + b) - wy, wy - reach, wy + reach, xtol=1e-15)


def find_alpha_rule(f, wy, wu, b):
    alpha = f(wy, wu, b)
    t = np.tanh(alpha + b)
    slope = 1 / (1 + wu * (1 - t**2))
    # One tangent for f and for each argument. Those of untracked arguments are ignored.
    return alpha, lambda g: (None, g * slope, -g * slope * t, g * (slope - 1))


@gr.grad_from_rule(of=find_alpha, rule=find_alpha_rule)
def solve(wy: float, wu: float, b: float): ...


def forward(z, w, u, b):
    return z + u * np.tanh(w @ z + b)


def inverse(y, w, u, b):
    return y - u * np.tanh(solve(w @ y, w @ u, b) + b)


def log_density(y, w, u, b):
    """The log density of y = forward(z), where z is standard normal."""
    z = inverse(y, w, u, b)
    stretch = 1 + (w @ u) * (1 - np.tanh(w @ z + b) ** 2)
    return -0.5 * (z @ z + len(z) * np.log(2 * np.pi)) - np.log(stretch)


# Each is traced once, and finds a new root at every call.
score = gr.prepare(gr.gradient(log_density))  # wu and b are untracked
inverse_jacobian = gr.prepare(gr.jacobian(inverse))
shape_gradient = gr.prepare(gr.gradient(log_density, argnums=(2, 3)))  # wy is untracked


def main():
    flow = np.array([1.5, -0.5]), np.array([0.8, 1.1]), 0.3
    for y in np.random.default_rng(0).normal(0, 2, (3, 2)):
        z = inverse(y, *flow)
        identity = inverse_jacobian(y, *flow) @ gr.jacobian(forward)(z, *flow)
        du, db = shape_gradient(y, *flow)
        print(f"y = {y}, z = {z}")
        print(f"  log density: d/dy = {score(y, *flow)}, d/du = {du}, d/db = {db:.8f}")
        print(f"  the Jacobians are inverses to {np.abs(identity - np.eye(2)).max():.0e}")


if __name__ == "__main__":
    main()
