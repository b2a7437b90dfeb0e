"""The workloads as a JAX user would write them: the two Python loops become `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import workloads

jax.config.update("jax_enable_x64", True)


def _kalman(x):
    noise, drift = jnp.exp(x[0]), jnp.exp(x[1])

    def step(state, observed):
        level, variance, loss = state
        total, error = variance + noise, observed - level
        gain = variance / total
        loss = loss + 0.5 * (jnp.log(total) + error * error / total)
        return (level + gain * error, variance * (1.0 - gain) + drift, loss), None

    return jax.lax.scan(step, (0.0, 10.0, 0.0), workloads.kalman_series())[0][2]


def _lorenz96(u):
    u = jax.lax.scan(lambda u, _: (workloads.lorenz96_step(jnp, u), None), u, length=200)[0]
    return jnp.sum(u**2)


def value_and_gradient(name):
    """Jitted, with NumPy arrays in and out, as an optimiser needs it."""
    f = {"kalman": _kalman, "lorenz96": _lorenz96}.get(name) or workloads.WORKLOADS[name](jnp)[0]
    compiled = jax.jit(jax.value_and_grad(f))

    def call(x):
        value, gradient = compiled(x)
        return np.asarray(value), np.asarray(gradient)

    return call
