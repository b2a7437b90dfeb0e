"""Race GradBench's evals against JAX on one core: `python benchmarks/evals.py [eval ...]`."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from eval_workloads import EVALS
from loops import nearby
from timing import figure, once, print_table, race

import gradrules as gr


def parts(result):
    if isinstance(result, (tuple, list)):
        return [leaf for part in result for leaf in parts(part)]
    return [result.sorted_indices().data if hasattr(result, "sorted_indices") else result]


def measure_here(name):
    if hasattr(os, "sched_setaffinity"):  # before JAX counts the cores
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    from eval_rivals import in_jax

    builder, operator = EVALS[name]
    (f, x), rng = builder(np), np.random.default_rng(1)
    functions = {"ours": gr.prepare(operator(f)), "JAX": in_jax(name)}
    preparing = once(lambda: functions["ours"](x))
    points = [nearby(x, rng) for _ in range(4)]
    for point in points:
        for a, b in zip(*[parts(each(point)) for each in functions.values()], strict=True):
            np.testing.assert_allclose(a, b, 0, 1e-8 * np.max(np.abs(b)), err_msg=name)

    def at_new_points(function):
        cycle = itertools.cycle(points)
        return lambda: function(next(cycle))

    times = race({key: at_new_points(each) for key, each in functions.items()})
    print(json.dumps([times["JAX"], times["ours"], preparing]))


def measure(name):
    """In a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {"GRADRULES_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, __file__, "--one", name]
        return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main(names):
    results = {name: measure(name) for name in names}
    rows = [
        [name, *map(figure, (theirs * 1e6, ours * 1e6, theirs / ours, preparing))]
        for name, (theirs, ours, preparing) in results.items()
    ]
    print_table(["Eval", "JAX (µs)", "gradrules (µs)", "JAX / gradrules", "Preparing (s)"], rows)
    mean = statistics.geometric_mean(theirs / ours for theirs, ours, _ in results.values())
    print(f"\nJAX / gradrules, geometric mean: {mean:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure_here(sys.argv[2])
    else:
        main(sys.argv[1:] or list(EVALS))
