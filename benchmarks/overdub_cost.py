"""What `overdub` adds to code that does not need it."""

import functools

import numpy as np
from timing import print_table, race
from workloads import WORKLOADS

import gradrules as gr


def main():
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


if __name__ == "__main__":
    main()
