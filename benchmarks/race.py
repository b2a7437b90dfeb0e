"""Race the workloads against JAX and autograd: `python benchmarks/race.py [workload ...]`."""

import functools
import os
import statistics
import sys
import tempfile

import autograd
import autograd.extend
import autograd.numpy
import chart
import jax_workloads
import numpy as np
from timing import figure, once, peak_bytes, print_table, race
from workloads import FURTHER, WORKLOADS, orbit, solve_kepler

import gradrules as gr

KALMAN_OPERATIONS = 13_000  # scalar operations that the workload records


kepler = gr.primitive(solve_kepler)
gr.scalar_rule(of=kepler)(lambda anomaly, _: 1 / (1 - 0.3 * np.cos(anomaly)))
their_kepler = autograd.extend.primitive(solve_kepler)
autograd.extend.defvjp(their_kepler, lambda anomaly, _: lambda g: g / (1 - 0.3 * np.cos(anomaly)))
EVERYTHING = (
    WORKLOADS | FURTHER | {"orbit": lambda xp: orbit(xp, kepler if xp is np else their_kepler)}
)


def measure(name):
    f, x = EVERYTHING[name](np)
    eager = gr.value_and_gradient(f)
    functions = {
        "autograd": autograd.value_and_grad(EVERYTHING[name](autograd.numpy)[0]),
        "eager": eager,
        "numpy": gr.prepare(eager, engine="numpy"),
        "jax": jax_workloads.value_and_gradient(name),
        "native": gr.prepare(eager, engine="native"),
    }
    calls = {key: functools.partial(function, x) for key, function in functions.items()}
    preparing = once(calls["native"])
    expected = calls["jax"]()[1]
    for key, call in calls.items():
        value, gradient = call()
        np.testing.assert_allclose(value, f(x), rtol=1e-10, err_msg=f"{name}, {key}")
        error = np.max(abs(gradient - expected)) / np.max(abs(expected))
        assert error < 1e-9, f"{name}: the gradient from {key} is off by {error:.1e}"
    return race(calls), preparing


def main(names):
    results = {name: measure(name) for name in names}
    header = ["Workload", "autograd", "eager", "NumPy engine", "JAX", "native"]
    header += ["autograd / eager", "JAX / native", "Preparing (s)"]
    rows = [
        [
            name,
            *(figure(seconds * 1e6) for seconds in t.values()),
            *map(figure, (t["autograd"] / t["eager"], t["jax"] / t["native"], preparing)),
        ]
        for name, (t, preparing) in results.items()
    ]
    print("One value with its gradient, in microseconds\n")
    print_table(header, rows)
    print()
    for ours, peer in (("eager", "autograd"), ("native", "jax")):
        mean = statistics.geometric_mean(
            t[peer] / t[ours] for name, (t, _) in results.items() if name in WORKLOADS
        )
        print(f"{peer} / {ours}, geometric mean of the first ten: {mean:.2f}")
    if set(names) >= set(WORKLOADS):
        ratios = {name: results[name][0]["jax"] / results[name][0]["native"] for name in WORKLOADS}
        chart.draw(ratios, statistics.geometric_mean(ratios.values()))
    f, x = WORKLOADS["kalman"](np)
    size = peak_bytes(lambda: gr.gradient(f)(x)) / KALMAN_OPERATIONS
    print(f"bytes for each recorded scalar operation: {size:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["GRADRULES_CACHE_DIR"] = cold_cache
        main(sys.argv[1:] or list(EVERYTHING))
