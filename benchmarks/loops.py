"""Race Python's loops, as they are written: `python benchmarks/loops.py [workload ...]`."""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from loop_workloads import MODELS, RACED
from timing import figure, once, print_table, race

import gradrules as gr

EVERYTHING = RACED | MODELS


def preparing(name, scale):
    """Seconds and peak megabytes, in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--prepare", name, str(scale)]
        environment = os.environ | {"GRADRULES_CACHE_DIR": cache}
        return json.loads(subprocess.check_output(command, env=environment))


def prepare_here(name, scale):
    f, x = EVERYTHING[name](scale)
    seconds = once(lambda: gr.prepare(gr.value_and_gradient(f))(x))
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def nearby(x, rng):
    if isinstance(x, tuple):
        return tuple(nearby(part, rng) for part in x)
    return x * (1 + 0.01 * rng.standard_normal(np.shape(x) or None))


def flat(result):
    parts = result if isinstance(result, (tuple, list)) else None
    return np.ravel(result) if parts is None else np.concatenate(list(map(flat, parts)))


def measure(name):
    """Seconds for each contender at new points, and how many of those traced again."""
    import loop_rivals

    (f, x), rng, traces = EVERYTHING[name](), np.random.default_rng(1), []
    counted = lambda x: traces.append(None) or f(x)  # noqa: E731
    functions = {"plain": f, "ours": gr.prepare(gr.value_and_gradient(counted))}
    if name in RACED:
        functions |= {"JAX": loop_rivals.in_jax(name, f), "Enzyme": loop_rivals.in_enzyme(name, f)}
    functions = {key: function for key, function in functions.items() if function is not None}
    functions["ours"](x)
    points = [nearby(x, rng) for _ in range(8)]
    for point in points:
        found = flat(functions["ours"](point))
        np.testing.assert_allclose(found[0], f(point), rtol=1e-9, err_msg=name)
        for rival in functions.keys() - {"plain", "ours"}:
            error = np.max(np.abs(flat(functions[rival](point)) - found)) / np.max(np.abs(found))
            assert error < 1e-9, f"{name}: {rival} differs by {error:.1e}"

    def at_new_points(function):
        cycle = itertools.cycle(points)
        return lambda: function(next(cycle))

    return race({key: at_new_points(each) for key, each in functions.items()}), len(traces) - 1


def main(names):
    cold = {name: (*preparing(name, 1), preparing(name, 100)[0]) for name in names}
    results = {name: measure(name) for name in names}
    header = ["Workload", "Plain Python, value only", "JAX", "Enzyme", "gradrules", "New traces"]
    rows = [
        [
            name,
            *[figure(t[k] * 1e6) if k in t else "" for k in ("plain", "JAX", "Enzyme", "ours")],
            *(str(traces), *map(figure, cold[name])),
        ]
        for name, (t, traces) in results.items()
    ]
    print("One value with its gradient, in microseconds\n")
    print_table([*header, "Preparing (s)", "Peak (MB)", "100 times the steps (s)"], rows)
    print()
    for rival in ("Enzyme", "JAX"):
        if ratios := [t[rival] / t["ours"] for t, _ in results.values() if rival in t]:
            print(f"{rival} / gradrules, geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--prepare"]:
        prepare_here(sys.argv[2], int(sys.argv[3]))
    else:
        main(sys.argv[1:] or list(EVERYTHING))
