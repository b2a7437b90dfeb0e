import numpy as np
import pytest

from gradrules.traces.dependence import Dependence, Sets
from gradrules.tracked import box


def inputs_of(f):
    """For each element of f(x), the elements of x that it depends on."""
    with Dependence(3) as trace:
        numbers = trace.numbers(f(box(np.array([1.0, 0.0, 3.0]), trace, np.arange(1, 4))))
    return [trace.sets.members(np.array([n]))[1].tolist() for n in np.ravel(numbers)]


def accumulated(x):
    y = np.zeros_like(x)
    np.add.at(y, [0, 0, 2], x)
    return y


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: x[1:] * x[:-1], [[0, 1], [1, 2]]),  # though one factor is zero here
        (lambda x: x * np.array([1, 0, 2]), [[0], [], [2]]),
        (lambda x: np.roll(x, 1), [[2], [0], [1]]),
        (lambda x: np.concatenate([x[:1], [5.0]]).astype("f"), [[0], []]),
        (np.cumsum, [[0], [0, 1], [0, 1, 2]]),
        (lambda x: np.array([[1, 0, 1], [0, 1, 0]]) @ x, [[0, 2], [1]]),
        (lambda x: np.sum(np.stack([x[:2], x[1:]]), 1), [[0, 1], [1, 2]]),
        (lambda x: np.linalg.inv(np.diag(x[::2]))[0], [[0, 2], [0, 2]]),
        (accumulated, [[0, 1], [], [2]]),
    ],
)
def test_dependence(f, expected):
    assert inputs_of(f) == expected


def test_a_union_of_one_set_is_that_set():
    sets = Sets(3)
    assert sets.unions(np.array([0, 0, 1, 1]), np.array([2, 0, 1, 3]), 3).tolist() == [2, 4, 0]
    assert sets.members(np.array([4]))[1].tolist() == [0, 2]
