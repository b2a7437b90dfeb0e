"""A pass that turns log(1 + x) into log1p(x): one step fewer, and accurate for small x."""

import numpy as np

import gradrules as gr
from gradrules.passes import optimise


def use_log1p(program):
    def change(step):
        inner = program.producer(step.args[0]) if step.op is np.log else None
        if inner is not None and inner.op is np.add:
            for one, x in (inner.args, inner.args[::-1]):
                if isinstance(one, (int, float)) and one == 1:
                    return np.log1p, x
        return None

    return program.rewrite(change)


def f(x):
    return np.sum(np.log(1 + x))


fast = gr.prepare(f, passes=[optimise, use_log1p, optimise])

if __name__ == "__main__":
    x = np.full(3, 1e-20)
    print(optimise(use_log1p(gr.trace(f, x))))
    print(f(x), fast(x))
