"""Second derivatives, Jacobians, sparsity, checkpoints, memory, and the backends' own methods."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from eval_workloads import EVALS
from timing import figure, once, peak_bytes, print_table, race
from workloads import WORKLOADS

import gradrules as gr

jax.config.update("jax_enable_x64", True)

LARGE_EVALS = ("kmeans_l", "gmm_m", "lse_l", "ode_m", "ba_sparse")

# In a process of its own, so that the peak is the whole process's, imports included.
SPARSE = """
import time, numpy as np, scipy.sparse, gradrules as gr
f = lambda x: np.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)
x = np.random.default_rng(0).uniform(0.5, 1.5, 100_000)
start = time.perf_counter()
found = gr.hessian(f, backend=gr.Sparse())(x)
seconds = time.perf_counter() - start
np.testing.assert_allclose(found.diagonal(1), -400 * x[:-1])
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"Sparse Hessian of Rosenbrock, 100,000 variables: {seconds:.2f} s, {int(peak) / 1e3:.0f} MB")
"""


def hessian_products():
    rows = []
    for name, build in WORKLOADS.items():
        f, x = build(np)
        gradient, product = gr.prepare(gr.gradient(f)), gr.prepare(gr.hvp(f))
        v = np.cos(x)
        expected = (gradient(x + 1e-6 * v) - gradient(x - 1e-6 * v)) / 2e-6
        np.testing.assert_allclose(product(x, v), expected, atol=1e-5 * np.max(abs(expected)))
        t = race({"g": functools.partial(gradient, x), "h": functools.partial(product, x, v)})
        rows.append([name, figure(t["h"] * 1e6), figure(t["h"] / t["g"])])
    print_table(["Prepared hvp", "µs", "In gradients"], rows)


def jacobians():
    rows = []
    for n in (10, 100):
        rng = np.random.default_rng(0)
        weights, x = rng.normal(size=(n, n)) / n, rng.normal(size=n)
        functions = {
            "stencil": lambda xp, x: (xp.roll(x, -1) - xp.roll(x, 2)) * xp.roll(x, 1) - x,
            "layer": lambda xp, x, weights=weights: xp.tanh(weights @ x) * x + xp.sum(x**2),
        }
        for name, f in functions.items():
            ours = gr.prepare(gr.jacobian(functools.partial(f, np)))
            calls = {"ours": functools.partial(ours, x)}
            for mode in (jax.jacfwd, jax.jacrev):
                theirs = jax.jit(mode(functools.partial(f, jnp)))
                np.testing.assert_allclose(ours(x), theirs(x), atol=1e-12)
                calls[mode] = lambda theirs=theirs, x=x: np.asarray(theirs(x))
            t = race(calls)
            best = min(t[jax.jacfwd], t[jax.jacrev])
            rows.append([f"{name}, {n} by {n}", figure(t["ours"] * 1e6), figure(best / t["ours"])])
    print_table(["Prepared Jacobian", "µs", "JAX / ours"], rows)


def checkpoints():
    def simulate(u, wrap):
        def hundred_steps(u):
            for _ in range(100):
                u = u + 0.001 * (np.roll(u, 1) * np.sin(u) - u)
            return u

        for _ in range(100):
            u = wrap(hundred_steps)(u)
        return np.sum(u**2)

    u = np.linspace(0, 1, 1000)
    calls = [functools.partial(gr.gradient(simulate), u, w) for w in (lambda f: f, gr.checkpoint)]
    np.testing.assert_allclose(calls[0](), calls[1](), rtol=1e-12)
    (a, b), (s, t) = map(peak_bytes, calls), map(once, calls)
    print(
        f"10,000 steps, checkpointed every 100: {a / 1e6:.0f} MB to {b / 1e6:.1f} MB "
        f"({a / b:.0f} times less), in {t / s:.1f} times the time"
    )


def memory_of_preparing():
    cases = {name: EVALS[name] for name in LARGE_EVALS}
    cases |= {name: (WORKLOADS[name], gr.value_and_gradient) for name in ("rosenbrock_1m", "mlp")}
    gr.prepare(gr.gradient(lambda x: sum(x[i] for i in range(99))))(np.ones(99))  # loads modules
    rows = []
    for name, (build, operator) in cases.items():
        f, x = build(np)
        calls = [functools.partial(g, x) for g in (operator(f), gr.prepare(operator(f)))]
        eager, preparing = map(peak_bytes, calls)
        rows.append([name, *map(figure, (eager / 1e6, preparing / 1e6, preparing / eager))])
    print_table(["Peak memory", "Eager MB", "Preparing MB", "Ratio"], rows)


def backends():
    def vector(x):
        return np.sin(x) * np.roll(x, 1)

    def scalar(x):
        return np.sum(vector(x) ** 2)

    x = np.linspace(0.1, 1, 12)
    operators = {
        "gradient": lambda b: gr.gradient(scalar, backend=b)(x),
        "jacobian": lambda b: gr.jacobian(vector, backend=b)(x),
        "derivative": lambda b: gr.derivative(lambda t: vector(t * x), backend=b)(1.0),
        "jvp": lambda b: gr.jvp(vector, (x,), (x,), backend=b),
        "vjp": lambda b: gr.vjp(vector, x, backend=b)[1](x),
        "hvp": lambda b: gr.hvp(scalar, backend=b)(x, x),
        "hessian": lambda b: gr.hessian(scalar, backend=b)(x),
    }
    rows = []
    both = gr.SecondOrder(gr.Forward(), gr.Reverse())
    for b in (
        gr.Reverse(),
        gr.Forward(),
        both,
        gr.Sparse(),
        gr.FiniteDifference(),
        gr.ComplexStep(),
    ):
        rows.append([type(b).__name__])
        for call in operators.values():
            t = race({k: functools.partial(call, k) for k in (b, b.fallback())}, 3, 0.01)
            rows[-1].append(" / ".join(figure(seconds * 1e3) for seconds in t.values()))
    print_table(["Eager ms, own / fallback", *operators], rows)


if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", SPARSE], check=True)
    for section in (checkpoints, memory_of_preparing, hessian_products, jacobians, backends):
        print()
        section()
