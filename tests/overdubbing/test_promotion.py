"""A placeholder is never read in silence, and never left behind."""

import numpy as np
import pandas as pd
import pytest
from overdubbing.checks import X, check_like_plain
from scipy.spatial import KDTree

import gradrules as gr

WORK = np.zeros(3)
HEAD = WORK[:2]
READS = [
    "max(0.0, WORK[0])",
    "WORK[WORK > 0].sum()",
    "np.nansum(HEAD)",
    "np.fmax(WORK, 0)[0]",
    "WORK.astype(float)[0]",
    "float(WORK[0] == 0)",
]


@pytest.mark.parametrize("source", READS)
def test_code_that_is_not_followed_cannot_read_it(source):
    read = eval(f"lambda: {source}")

    def f(x):
        WORK[:] = x
        return read() + x[0]

    with pytest.raises(gr.EscapeError, match="read by code that overdub does not follow"):
        gr.gradient(gr.overdub(f))(X)
    assert WORK.tolist() == X.tolist() and HEAD.tolist() == X[:2].tolist()


def test_nor_can_a_rule_through_a_view():
    @gr.grad
    def scaled(t):
        return t * max(0.0, HEAD[0]), lambda g: (g,)

    def f(x):
        WORK[:] = x
        return scaled(x[0])

    with pytest.raises(gr.EscapeError, match="read by code that overdub does not follow"):
        gr.gradient(gr.overdub(f))(X)


def test_nor_can_the_caller():
    @gr.overdub
    def fill(x):
        WORK[:] = x

    with pytest.raises(gr.EscapeError, match="read by code that overdub does not follow"):
        gr.gradient(lambda x: fill(x) or x[0] * np.nansum(HEAD))(X)


KEEPERS = [
    (memoryview, lambda view: max(0.0, view[0, 0])),
    (np.nditer, lambda cells: sum(max(0.0, float(cell)) for cell in cells)),
    (KDTree, lambda tree: tree.query([2.0])[1]),
    (lambda a: pd.DataFrame(a, copy=False), lambda frame: frame.max().sum()),
]


@pytest.mark.parametrize(("make", "read"), KEEPERS)
def test_nor_can_an_object_that_points_at_it(make, read):
    def f(x):
        keeper = make(a := np.ones((3, 1)))
        a[:, 0] = x
        return read(keeper) * x[0]

    with pytest.raises(gr.EscapeError, match="shares its memory"):
        gr.gradient(gr.overdub(f))(X)


def test_an_interrupt_leaves_the_values():
    def f(x):
        WORK[:] = 2 * x
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gr.hessian(gr.overdub(f))(X)
    assert WORK.tolist() == (2 * X).tolist()


def enumerated(x):
    y = np.ones(3)
    for (i,), value in np.ndenumerate(y):
        y[(i + 1) % 3] = value * x[i]
    return y.prod() + sum(v * v for v in y.flat)


def backwards(x):
    y, items = np.ones(3), [0.0]
    for i, value in enumerate(reversed(y)):
        y[1 - i] = value * x[i]
    items[:] = y
    return sum(items)


def refilled(x):
    buffer = np.zeros(3)
    return sum(np.multiply(x, k, out=buffer) for k in (1, 2, 3)).prod()


def empty_slice(x):
    u = np.zeros(2)
    u[1:-1] += u[2:] * x[0]
    return u.sum() + x[0]


def filled_in_an_inner_derivative(x):
    y = np.zeros(1)

    def inner(t):
        y[0] = t * x[0] ** 2
        return y[0] * t

    return gr.derivative(gr.overdub(inner))(1.0) + y[0]


@pytest.mark.parametrize(
    "f", [enumerated, backwards, refilled, empty_slice, filled_in_an_inner_derivative]
)
def test_like_the_plain_call(f):
    check_like_plain(f)


def test_a_prepared_hessian_writes_into_what_it_computed_from_data():
    def f(x, data):
        v = 2 * data
        v[0] = x[0] ** 3
        return v.sum()

    assert gr.prepare(gr.hessian(gr.overdub(f)))(X, X)[0, 0] == pytest.approx(6 * X[0])


def test_a_filled_array_keeps_its_last_values_after_an_inner_sweep():
    work = np.zeros(1)

    def inner(y):
        work[0] = y * y
        return work[0]

    def outer(x):
        return gr.gradient(inner)(x) + work[0]

    assert gr.value_and_gradient(gr.overdub(outer))(3.0) == (15, 8)
    assert work[0] == 9


def test_the_shape_of_an_array_that_one_variable_holds_is_assigned():
    def f(x):
        base = np.outer(x, x[:2])
        flat = base[:]
        flat.shape = -1
        flat[4] = x[0] ** 3
        return base[2, 0] * flat[1]

    check_like_plain(f)


@pytest.mark.parametrize("keep", [lambda a: a, lambda a: [a], lambda a: a[1:]])
def test_the_shape_of_a_shared_array_is_not(keep):
    def f(x):
        y = 2 * x
        other = keep(y)
        y.shape = 3, 1
        return np.sum(other * y)

    with pytest.raises(gr.NoRuleError, match="cannot be assigned"):
        gr.gradient(gr.overdub(f))(X)
