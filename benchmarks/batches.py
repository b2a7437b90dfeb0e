"""Race per-sample gradients against JAX's: `python benchmarks/batches.py [model ...]`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import figure, once, print_table, race

import gradrules as gr

jax.config.update("jax_enable_x64", True)


def logistic(xp, rng):
    def loss(w, x, y):
        return xp.logaddexp(0, -y * (x @ w))

    return loss, rng.normal(size=50), rng.normal(size=(2000, 50)), rng.choice([-1.0, 1.0], 2000)


def mlp(xp, rng):
    def loss(layers, x, label):
        for w, b in layers[:-1]:
            x = xp.tanh(w @ x + b)
        z = layers[-1][0] @ x + layers[-1][1]
        z = z - xp.max(z)
        return xp.log(xp.sum(xp.exp(z))) - z[label]

    shapes = (32, 20), (32, 32), (10, 32)
    layers = [(rng.normal(size=shape) / 5, rng.normal(size=shape[0])) for shape in shapes]
    return loss, layers, rng.normal(size=(256, 20)), rng.integers(10, size=256)


def kriging(xp, rng):
    """A Gaussian process on eight points of each member's own."""

    def loss(p, t, y):
        kernel = p[0] * xp.exp(-p[1] * (t[:, None] - t) ** 2) + p[2] * xp.eye(8)
        return y @ xp.linalg.solve(kernel, y)

    return loss, np.array([1.0, 0.5, 0.1]), rng.normal(size=(500, 8)), rng.normal(size=(500, 8))


def huber(xp, rng):
    """Members take different branches. JAX needs `where` for that."""

    def loss(w, x, y):
        error = x @ w - y
        if xp is jnp:
            return jnp.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5)
        return error**2 / 2 if abs(error) < 1 else abs(error) - 0.5

    return loss, rng.normal(size=10) / 3, rng.normal(size=(2000, 10)), rng.normal(size=2000)


MODELS = {model.__name__: model for model in (logistic, mlp, kriging, huber)}
AXES = (None, 0, 0)


def measure(name):
    loss, *args = MODELS[name](np, np.random.default_rng(0))
    theirs = jax.jit(jax.vmap(jax.grad(MODELS[name](jnp, np.random.default_rng(0))[0]), AXES))
    on_device = jax.device_put(args)
    eager = gr.vmap(gr.gradient(loss), AXES)
    calls = {
        "eager": functools.partial(eager, *args),
        "jax": lambda: jax.block_until_ready(theirs(*on_device)),
        "prepared": functools.partial(gr.prepare(eager), *args),
    }
    preparing = once(calls["prepared"])
    expected = jax.tree.leaves(calls["jax"]())
    for key, call in calls.items():
        for found, wanted in zip(jax.tree.leaves(call()), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-8, 1e-10, err_msg=f"{name}, {key}")
    t = race(calls)
    cells = (*(seconds * 1e6 for seconds in t.values()), t["jax"] / t["prepared"], preparing)
    return [name, *map(figure, cells)]


if __name__ == "__main__":
    print("The gradients of all members, in microseconds\n")
    header = ["Model", "eager", "JAX", "prepared", "JAX / prepared", "Preparing (s)"]
    print_table(header, [measure(name) for name in sys.argv[1:] or MODELS])
