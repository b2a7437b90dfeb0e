"""What `overdub` adds to code that does not need it."""

import bisect
import functools
import math

import numpy as np
from timing import print_table, race
from workloads import WORKLOADS

import gradrules as gr


def arithmetic(n):
    total, x = 0.0, 0.3
    for i in range(n):
        total += x * i / (1.0 + x * x) - total * 1e-3
    return total


def spring(position, stiffness):
    return -stiffness * math.sin(position)


def calls(n):
    state = [1.0, 0.0]
    for _ in range(n):
        state[1] += 1e-3 * spring(state[0], 2.0)
        state[0] += 1e-3 * min(state[1], 5.0)
    return state[0]


def lookups(n):
    table, knots = dict.fromkeys(range(n), 1.0), list(range(n))

    def f(x):
        y = np.zeros(n)
        for i in range(n):
            if i in table:
                y[i] = x * bisect.bisect(knots, i + 0.5)
        return y.sum()

    return f


def on_plain_values():
    rows = []
    for loop in (arithmetic, calls):
        overdubbed = gr.overdub(loop)
        t = race(
            {
                "plain": functools.partial(loop, 20_000),
                "outside": functools.partial(overdubbed, 20_000),
                "inside": functools.partial(
                    gr.gradient(lambda x, f=overdubbed: x * f(20_000)), 1.0
                ),
            }
        )
        rows.append([loop.__name__, *[f"{t[k] / t['plain']:.1f}" for k in ("outside", "inside")]])
    print_table(["Scalar loop, overdubbed / not", "Plain call", "Inside a gradient"], rows)


def growth():
    t = race({n: functools.partial(gr.gradient(gr.overdub(lookups(n))), 1.0) for n in (300, 3000)})
    print(f"Lookups beside a filled array, time for 10 times the work: {t[3000] / t[300]:.1f}")


def on_workloads():
    rows = []
    for name, build in WORKLOADS.items():
        f, x = build(np)
        eager = {"plain": gr.gradient(f), "overdub": gr.gradient(gr.overdub(f))}
        rows.append([name])
        for gradients in (eager, {key: gr.prepare(g) for key, g in eager.items()}):
            np.testing.assert_array_equal(gradients["overdub"](x), gradients["plain"](x))
            t = race({key: functools.partial(g, x) for key, g in gradients.items()})
            rows[-1].append(f"{t['overdub'] / t['plain']:.2f}")
    print_table(["Time with overdub / without", "Eager", "Prepared"], rows)


def main():
    on_workloads()
    on_plain_values()
    growth()


if __name__ == "__main__":
    main()
