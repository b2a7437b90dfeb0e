import operator

import numpy as np

from . import case, values

MASK = np.array([[True, False, True, True], [False] * 4, [True, True, False, False]])
INDICES = [
    -1,
    (1, -2),
    (slice(None, None, -2), None, slice(1, 3)),
    (..., np.int64(2)),
    [2, 0, 2],
    ([0, 0, 2], [1, 1, -1]),
    (slice(None), [[3], [0]]),
    np.ix_([0, 2], [1, 1]),
    MASK,
    (MASK[:, 0], slice(2)),
    True,
    [],
    slice(0),
    (),
]


def written(index):
    def f(x, v):
        x = x * v
        x[index] = v * x[index]
        x[index] += v
        return x

    return f


CASES = [
    *[case(operator.getitem, lambda x, i=i: x[i], values(3, 4)) for i in INDICES],
    *[case(operator.getitem, written(i), values(3, 4), values()) for i in INDICES],
    case(operator.getitem, lambda x: np.sum(x[x > 0] ** 2), values(6), complex=False),
    case(operator.getitem, lambda x: x[np.argsort(x)], values(6), complex=False),
]
