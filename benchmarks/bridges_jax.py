"""An exported function against a hand-written custom_vjp over pure_callback."""

import functools

import jax
import numpy as np
from timing import figure, print_table, race

import gradrules as gr
from gradrules.bridges.jax import export


def solve(M):
    E = M
    for _ in range(5):
        E = E - (E - 0.3 * np.sin(E) - M) / (1 - 0.3 * np.cos(E))
    return E


def pull(E, g):
    return g / (1 - 0.3 * np.cos(E))


@gr.grad
def kepler(M):
    E = solve(M)
    return E, lambda g: (pull(E, g),)


@gr.grad
def softplus(z):
    y = np.logaddexp(0, z)
    return y, lambda g: (g * np.exp(z - y),)


solver = gr.primitive(solve)


@gr.scalar_rule(of=solver)
def partials(E, M):
    return pull(E, 1)


def callback(f, *args):
    return jax.pure_callback(lambda *xs: f(*map(np.asarray, xs)), args[0], *args)


by_hand = jax.custom_vjp(lambda M: callback(solve, M))
by_hand.defvjp(lambda M: (callback(solve, M),) * 2, lambda E, g: (callback(pull, E, g),))


def timed(f, x):
    compiled = jax.jit(jax.value_and_grad(lambda x: (f(x) ** 2).sum()))
    return lambda: jax.block_until_ready(compiled(x))


def mapped():
    """A gradient at each of 1,000 points, against one callback that computes them all."""
    x = jax.numpy.linspace(0.1, 3, 1000)
    for name, f, slope in [
        ("softplus, by `@grad`", softplus, lambda z: np.exp(z - np.logaddexp(0, z))),
        ("Kepler, by `@grad`", kepler, lambda M: pull(solve(M), 1)),
        ("Kepler, by `scalar_rule`", solver, lambda M: pull(solve(M), 1)),
    ]:
        ours = jax.jit(jax.vmap(jax.grad(export(f))))
        theirs = jax.jit(functools.partial(callback, slope))
        np.testing.assert_allclose(ours(x), theirs(x))
        calls = {g: lambda g=g: jax.block_until_ready(g(x)) for g in (ours, theirs)}
        yield row(name, *race(calls).values())


def row(name, ours, theirs):
    return [name, *map(figure, (ours * 1e6, theirs * 1e6, ours / theirs))]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    rows = []
    for size in (10, 1000, 100_000):
        x = jax.numpy.linspace(0.1, 3, size)
        ours, theirs = race(
            {"ours": timed(export(kepler), x), "theirs": timed(by_hand, x)}
        ).values()
        rows.append(row(f"{size:,}", ours, theirs))
    print_table(["Elements", "export (µs)", "by hand (µs)", "Ratio"], rows)
    print_table(["Function", "export (µs)", "one callback (µs)", "Ratio"], list(mapped()))
