"""Count the operations of a function, and of its gradient, with `interpret`."""

from collections import Counter

import numpy as np

import gradrules as gr


def count_operations(f, *args):
    counts = Counter()

    def handler(op, *args, **kwargs):
        counts[op.__name__] += 1
        return op(*args, **kwargs)

    gr.interpret(f, handler)(*args)
    return counts


def loss(x):
    return np.mean(np.sin(x) * np.sin(2 * x))


if __name__ == "__main__":
    print("value:   ", count_operations(loss, np.ones(3)))
    print("gradient:", count_operations(gr.gradient(loss), np.ones(3)))
