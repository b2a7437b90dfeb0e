"""What a second core gains: `python benchmarks/threads.py`."""

import functools
import os

import numpy as np
from eval_workloads import gmm, negbin
from timing import figure, once, print_table
from workloads import mixture, mlp

import gradrules as gr


def waves(np):
    """Elementwise functions and a sum."""
    x = np.random.default_rng(0).normal(size=200_000)
    return lambda x: np.sum(np.sin(x) * np.exp(-x * x) + np.tanh(x)), x


def gravity(np):
    """All pairs of 1,000 bodies."""

    def f(x):
        return np.sum(1 / np.sqrt(np.sum((x[:, None] - x) ** 2, axis=2) + 0.01))

    return f, np.random.default_rng(0).normal(size=(1000, 3))


CASES = {each.__name__: each for each in (waves, gravity, mixture, mlp, negbin)}
CASES["gmm_m"] = functools.partial(gmm, d=10, k=25)


def row(name):
    (f, x), calls = CASES[name](np), {}
    for count in "12":
        os.environ["OMP_NUM_THREADS"] = count
        calls[count] = functools.partial(gr.prepare(gr.value_and_gradient(f), engine="native"), x)
        calls[count]()  # the number is read when it is compiled
    assert calls["1"]()[0] == calls["2"]()[0]
    # Single calls, since a shared machine may take either core away for milliseconds.
    turns = [[[once(call) for _ in range(100)] for call in calls.values()] for _ in range(10)]
    one, two = np.median(turns, axis=(0, 2))
    return [name, *map(figure, (one * 1e6, two * 1e6, one / two))]


if __name__ == "__main__":
    print_table(["Workload", "One thread (µs)", "Two (µs)", "Gain"], map(row, CASES))
