"""Lists that a loop builds anew in each turn, and vectors that shrink."""

import numpy as np
import pytest

import gradrules as gr

SERIES = np.sin(np.arange(200.0) ** 1.3)
POINTS = np.array([[1.01, 0.93, 1.27], [0.57, 1.19, 0.83]])


def two_rows(p):
    previous = [j * p[0] for j in range(13)]
    for i in range(1, 13):
        row = [i * p[1]]
        for j in range(1, 13):
            cost = (SERIES[i] - SERIES[20 + j] * p[2]) ** 2
            row.append(min(previous[j] + p[1], row[-1] + p[0], previous[j - 1] + cost))
        previous = row
    return previous[-1]


def forward_algorithm(p):
    alpha, total = [0.1] * 10, 0
    for z in SERIES[:12]:
        alpha = [(alpha[j] + p[1] * alpha[j - 1]) * np.exp(-p[0] * z * j) for j in range(10)]
        total += np.log(scale := sum(alpha))
        alpha = [a / scale for a in alpha] if scale > p[2] else alpha
    return total


def american_put(p):
    up = np.exp(0.05 * p[2])
    prices = p[0] * up ** np.arange(-30, 31, 2)
    value = np.maximum(p[1] - prices, 0)
    for _ in range(30):
        prices = prices[:-1] * up
        value = np.maximum(0.49 * value[1:] + 0.5 * value[:-1], p[1] - prices)
    return value[0]


def shrinks_until_it_is_small(p):
    v = np.sin(SERIES[:40] * p[0]) + 2
    while v[0] > 0.3 * p[2]:
        v = 0.4 * p[1] * v[1:] + 0.3 * v[:-1]
    print(end="")  # so the rest is not a part of the loop's region
    return np.sum(v**2)


def records_accepted_steps(p):
    t, h, times = 0, 0.1, [0.0]
    while t < 1:
        if h * p[0] < 0.05:
            t += h
            times.append(t)
        h = 0.04 / p[0]
    return times[-1] * p[1]


def records_substeps(p):
    y, seen = 0.0, []
    while y < 3:
        for z in SERIES[:10]:
            left = 1 + z / 2
            while left > 0:
                left -= 0.4 * p[0]
                y += 0.01 * p[1]
                seen.append(y)
    return sum(seen)


def resets_a_row_to_constants(p):
    row, total = [0.0] * 10, 0.0
    for z in SERIES[:12]:
        total += row[3]
        row = [e + p[1] for e in row] if z > p[0] - 1 else [0.5 for _ in range(10)]
    return total


def fills_one_list_twice(p):
    total = 0.0
    for k in range(10):
        found = []
        for z in SERIES[:10]:
            if z > p[0] - 1:
                found.append(z * p[1])
        for z in SERIES[10:40]:
            if z > p[0] - 1:
                found.append(z * p[2] * k)
        total += sum(found)
    return total


def writes_to_the_row_it_has_kept(p):
    previous, total = [0.0] * 12, 0.0
    for z in SERIES[:12]:
        row = [np.sin(e + z) for e in previous]
        if z > p[0] - 1:
            previous = row
        row[3] = p[1]
        total += previous[3]
    return total


def changes_the_first_vector_afterwards(p):
    first = v = SERIES[:30] * p[0]
    for z in SERIES[:12]:
        if z > 3 * p[1] - 2:
            v = v[1:] * p[2]
    first[0] = 5.0
    return v[0]


def explained(f, engine):
    fast = gr.prepare(gr.value_and_gradient(f), engine=engine)
    for p in POINTS:
        expected = [f(p), *gr.gradient(gr.overdub(f))(p)]
        np.testing.assert_allclose([fast(p)[0], *fast(p)[1]], expected, 1e-10, 1e-13)
    return fast.explain(POINTS[0]).splitlines()


@pytest.mark.parametrize(
    "f",
    [
        two_rows,
        forward_algorithm,
        american_put,
        shrinks_until_it_is_small,
        records_accepted_steps,
        records_substeps,
        resets_a_row_to_constants,
        fills_one_list_twice,
    ],
)
def test_it_compiles(f, engine):
    lines = explained(f, engine)
    assert any(line.startswith("compiled: the loop") for line in lines)
    assert all("it is short" in line for line in lines if line.startswith("unrolled"))


@pytest.mark.parametrize("f", [writes_to_the_row_it_has_kept, changes_the_first_vector_afterwards])
def test_a_write_is_seen_through_every_name(f):
    explained(f, "numpy")


@pytest.mark.parametrize("f", [forward_algorithm, american_put])
def test_second_derivatives(f):
    found = gr.prepare(gr.hessian(f), engine="numpy")(POINTS[0])
    np.testing.assert_allclose(found, gr.hessian(gr.overdub(f))(POINTS[0]), 1e-9, 1e-12)


def test_a_list_that_outgrows_its_room_gets_more():
    def f(h):
        t, times = 0.0, []
        while t < 1:
            t += h
            times.append(t)
        return sum(times)

    fast = gr.prepare(gr.gradient(f), engine="native")
    for steps in (100, 100_000):
        assert fast(1 / (steps - 0.5)) == steps * (steps + 1) / 2
    assert "unrolled" not in fast.explain(1 / (steps - 0.5))
