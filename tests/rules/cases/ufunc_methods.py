import numpy as np

from . import case, positive, values

MASK = np.array([[True, False, True], [True, True, False]])
REPEATS = ([0, 1, 0, 0], [2, 1, 2, -1])


def reductions(ufunc):
    def f(x):
        start = 0.7 * x[1, 2]
        return (
            ufunc.reduce(x),
            ufunc.reduce(x, -1, keepdims=True, where=MASK, initial=start),
            ufunc.reduce(x[0], dtype=np.result_type(x, np.float64)),
            ufunc.reduce(x[:0], initial=start),
            ufunc.accumulate(x, 1),
            ufunc.accumulate(x.ravel()),
            ufunc.reduceat(x, [0, 2, 1], axis=-1),
        )

    return f


def over_all_axes(x):
    ufuncs = (np.add, np.maximum, np.fmin, np.logaddexp, np.logaddexp2, np.hypot)
    return [(u.reduce(x, None), u.reduce(x, (0, -1)), u.reduce(x[0, 0, 0])) for u in ufuncs]


def updates(*ufuncs):
    def f(x, b):
        x = x * np.mean(np.abs(b))
        for ufunc in ufuncs:
            ufunc.at(x, REPEATS, b)
            ufunc.at(x[0], slice(1, None), b[0] * 1.1)
        np.sin.at(x, [1, 1])
        return x

    return f


def methods(ufunc):
    return ufunc.reduce, ufunc.accumulate, ufunc.reduceat


CASES = [
    *[case(methods(u), reductions(u), positive(2, 3)) for u in (np.add, np.multiply, np.divide)],
    *[
        case(methods(u), reductions(u), values(2, 3), complex=False)
        for u in (np.maximum, np.fmin, np.logaddexp, np.hypot, np.subtract)
    ],
    case(np.add.reduce, over_all_axes, values(2, 2, 2), complex=False),
    case(
        np.subtract.outer,
        lambda x, y: (np.subtract.outer(x, y), np.power.outer(y, [1, y[0]])),
        values(2, 2),
        positive(3),
    ),
    case(np.add.at, updates(np.add, np.multiply, np.subtract), values(2, 3), positive(4)),
    case(np.maximum.at, updates(np.maximum, np.logaddexp), values(2, 3), values(4), complex=False),
]
