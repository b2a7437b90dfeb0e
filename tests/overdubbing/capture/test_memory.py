"""Arrays that hold integers on one path and floats on another. Integers truncate a write."""

import numpy as np
import pytest

import gradrules as gr

SERIES = np.sin(np.arange(12.0) ** 1.3)
DERIVED = {
    "copy": lambda a: a.copy(),
    "product": lambda a: 2 * a,
    "element": lambda a: np.array([a[0], 2]),
    "zeros_like": lambda a: np.zeros_like(a),
    "pad": lambda a: np.pad(a, 1),
    "dtype": lambda a: np.zeros(2, a.dtype),
    "tolist": lambda a: np.array(a.tolist()),
}


def from_a_filled_list(derive):
    def f(x):
        items = []
        for z in SERIES:
            items.append(x[1] * z if z > x[0] else 0)
        b = derive(np.array(items))
        b[0] = 0.5
        return b.sum() * x[1]

    return f


def after_a_branch(derive):
    def f(x):
        b = derive(np.array([x[1] if x[0] < 1 else 0, 1]))
        b[0] = 0.5
        return b.sum() * x[1]

    return f


def from_before_a_loop(derive):
    def f(x):
        a, total = np.array([x[1] if x[0] < 1 else 0, 1]), 0.0
        for z in SERIES:
            b = derive(a)
            b[0] = 0.5
            total += b.sum() * max(z, x[1] - 1)
        return total

    return f


def from_the_last_turn(derive):
    def f(x):
        a, total = np.zeros(2), 0.0
        for z in SERIES:
            b = derive(a)
            b[0] = 0.5
            total += b.sum() * x[1]
            a = np.array([x[1] if z + 1.1 > x[0] else 0, 1])
        return total

    return f


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *[(make, name) for make in (from_a_filled_list, after_a_branch) for name in DERIVED],
        (from_before_a_loop, "copy"),
        (from_the_last_turn, "copy"),
    ],
)
def test_a_write_to_what_is_made_from_one_is_as_in_numpy(make, name):
    f = make(DERIVED[name])
    fast = gr.prepare(gr.value_and_gradient(f), engine="numpy")
    for x in np.array([[0.05, 1.5], [3.0, 1.5]]):
        value, slope = fast(x)
        step = np.array([0, 1e-6])
        assert value == pytest.approx(f(x), rel=1e-12)
        assert slope[1] == pytest.approx((f(x + step) - f(x - step)) / 2e-6, rel=1e-7)


def test_a_sum_of_truths_on_one_path_is_their_or():
    def f(x):
        total = 0.0
        for z in SERIES:
            a = x[1] if z > x[0] else np.True_
            total = total + (a + a) * x[1]
        return total

    x, count = np.array([0.1, 3.0]), np.sum(SERIES > 0.1)
    slope = gr.prepare(gr.gradient(f), engine="numpy")(x)[1]
    assert slope == pytest.approx(4 * 3 * count + (len(SERIES) - count))
