"""Time and memory of a very long tape, and growth in memory over many calls.

Usage: python benchmarks/stress.py [calls]
"""

import gc
import math
import resource
import sys

import numpy as np
from timing import figure, once, print_table

import gradrules as gr


def chain(x, operations):
    for _ in range(operations // 2):
        x = x * 1.000001 + 1e-9
    return x


@gr.grad
def triple(x):
    return 3 * x, lambda g: (3 * g,)


@gr.primitive
def redeclared(x):
    return 3 * x


library = gr.RuleLibrary("stress")


@gr.grad_from_rule(library=library)
def imported(x):
    return 3 * x


def with_rule(x):
    return np.sum(triple(np.sin(x)))


def with_local_rule(x):
    @gr.grad
    def local(x):
        return 3 * x, lambda g: (3 * g,)

    return np.sum(local(np.sin(x)))


def with_redeclared_rule(x):
    @gr.grad(of=redeclared)
    def rule(x):
        return 3 * x, lambda g: (3 * g,)

    return np.sum(redeclared(np.sin(x)))


def with_redeclared_library_rule(x):
    @library.rrule(imported)
    def rule(f, x):
        return 3 * x, lambda g: (None, 3 * g)

    return np.sum(imported(np.sin(x)))


def with_loop(x):
    y = np.zeros(len(x))
    for i in range(len(x)):
        y[i] = math.sin(x[i])
    return np.sum(triple(y))


# Each makes a function whose result is 3 cos(x).
REPEATED = {
    "a rule": lambda: gr.gradient(with_rule),
    "forward mode": lambda: gr.gradient(with_rule, backend=gr.Forward()),
    "a local rule": lambda: gr.gradient(with_local_rule),
    "a rule declared again": lambda: gr.gradient(with_redeclared_rule),
    "a library rule declared again": lambda: gr.gradient(with_redeclared_library_rule),
    "overdub": lambda: gr.gradient(gr.overdub(with_loop)),
    "overdub, a local rule": lambda: gr.gradient(gr.overdub(with_local_rule)),
    "prepared, native": lambda: gr.prepare(gr.gradient(with_rule), engine="native"),
    "prepared, numpy": lambda: gr.prepare(gr.gradient(with_rule), engine="numpy"),
    "prepared anew": lambda: lambda x: gr.prepare(gr.gradient(with_rule), engine="numpy")(x),
}


def peak_megabytes():
    unit = 1e6 if sys.platform == "darwin" else 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def repeat(f, calls):
    """Seconds for each call, and the number of blocks that Python then holds."""
    x = np.array([0.3, 0.7, 1.1])
    seconds = once(lambda: all(f(x) is not None for _ in range(calls)))
    gc.collect()
    return seconds / calls, sys.getallocatedblocks()


def main(calls):
    rows = []
    for name, make in REPEATED.items():
        f = make()
        blocks, peak = repeat(f, 1100)[1], peak_megabytes()  # enough to fill the bounded caches
        seconds, after = repeat(f, calls)
        rows.append(
            [name, figure(seconds * 1e6), str(after - blocks), f"{peak_megabytes() - peak:.1f}"]
        )
    print_table([f"{calls:,} calls", "µs each", "more blocks", "more MB at the peak"], rows)
    peak = peak_megabytes()
    seconds = once(lambda: gr.gradient(chain)(1.0, 1_000_000))
    print(f"\nA tape of a million operations: {seconds:.1f} s, {peak_megabytes() - peak:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
