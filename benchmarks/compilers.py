"""Races the C compilers that are found: the time of a prepared gradient, and of preparing it."""

import math
import os
import shlex
import shutil
import sys
import tempfile

import numpy as np
from timing import figure, once, print_table, race
from workloads import FURTHER, WORKLOADS

import gradrules as gr
from gradrules.program.engines.native.compilers import find_zig


def prepared_with(command, f, x):
    """The call, and the seconds that its first took."""
    os.environ["CC"] = command
    gradient = gr.prepare(gr.value_and_gradient(f), engine="native")
    return (lambda: gradient(x)), once(lambda: gradient(x))


def main(names):
    commands = {name: name for name in ("gcc", "clang") if shutil.which(name)}
    if zig := find_zig():
        commands["zig"] = shlex.join(zig)
    for command in commands.values():  # the first use also builds what all programs share
        prepared_with(command, np.sum, np.ones(3))
    rows, logs = [], dict.fromkeys(commands, 0.0)
    for name in names:
        f, x = (WORKLOADS | FURTHER)[name](np)
        built = {each: prepared_with(command, f, x) for each, command in commands.items()}
        times = race({each: call for each, (call, _) in built.items()})
        for each in commands:
            logs[each] += math.log(times[each] / next(iter(times.values()))) / len(names)
        cells = [f"{figure(1e6 * times[each])} µs ({built[each][1]:.2f} s)" for each in commands]
        rows.append([name, *cells])
    means = ["geometric mean, against the first", *(f"{math.exp(x):.2f}" for x in logs.values())]
    print_table(["gradient (preparing)", *commands], [*rows, means])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["GRADRULES_CACHE_DIR"] = cache
        main(sys.argv[1:] or [*WORKLOADS, *FURTHER])
