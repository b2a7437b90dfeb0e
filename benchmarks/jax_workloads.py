"""The workloads as a JAX user would write them: the Python loops become `lax.scan`."""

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


def _recurrent(x):
    def step(state, given):
        return jnp.tanh(x.reshape(8, 8) @ state + given), None

    return jnp.sum(jax.lax.scan(step, jnp.zeros(8), workloads.recurrent_inputs())[0] ** 2)


@jax.custom_jvp
def _kepler(mean_anomaly):
    form = jax.ShapeDtypeStruct(mean_anomaly.shape, mean_anomaly.dtype)
    return jax.pure_callback(lambda m: workloads.solve_kepler(np.asarray(m)), form, mean_anomaly)


@_kepler.defjvp
def _kepler_jvp(args, tangents):
    anomaly = _kepler(*args)
    return anomaly, tangents[0] / (1 - 0.3 * jnp.cos(anomaly))


_REWRITTEN = {"kalman": _kalman, "lorenz96": _lorenz96, "recurrent": _recurrent}
_REWRITTEN["orbit"] = workloads.orbit(jnp, _kepler)[0]


def value_and_gradient(name):
    """Jitted, with NumPy arrays in and out, as an optimiser needs it."""
    f = _REWRITTEN.get(name) or (workloads.WORKLOADS | workloads.FURTHER)[name](jnp)[0]
    compiled = jax.jit(jax.value_and_grad(f))

    def call(x):
        value, gradient = compiled(x)
        return np.asarray(value), np.asarray(gradient)

    return call
