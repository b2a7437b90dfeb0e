"""Regions under each operator, with bad input, and where a derivative may not be the function's."""

import concurrent.futures
import pickle
import traceback

import numpy as np
import pytest
from program.regions.random_programs import check
from support import assert_close

import gradrules as gr
from gradrules.program import region
from gradrules.program.engines import python_regions
from gradrules.program.engines.native import services

SERIES = np.sin(np.arange(200.0) ** 1.3)
POINTS = np.random.default_rng(0).uniform(-1, 1, (3, 5))


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed, tmp_path):
    check(seed, tmp_path, "native" if seed % 4 == 0 else "numpy")


def smoothed(x):
    y = x * 1
    for u in SERIES[:30]:
        for i in range(1, len(x)):
            if y[i - 1] > u:
                y[i] = np.sin(y[i]) + 0.1 * x[i - 1]
    return y


def energy(x):
    return np.sum(smoothed(x) ** 3)


OPERATORS = {
    "forward jacobian": gr.jacobian(smoothed, backend=gr.Forward()),
    "reverse jacobian": gr.jacobian(smoothed, backend=gr.Reverse()),
    "hessian": gr.hessian(energy),
    "third": gr.gradient(lambda x: np.sum(gr.hvp(energy)(x, np.ones(5)))),
    "pattern": gr.jacobian(smoothed, backend=gr.Sparse(pattern=np.eye(5) + np.eye(5, k=-1))),
    "two pullbacks": lambda x: list(map(gr.vjp(smoothed, x)[1], np.eye(5)[3:])),
    "checkpoint": gr.gradient(gr.checkpoint(energy)),
}


def dense(result):
    return result.toarray() if hasattr(result, "toarray") else result


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_need_one_trace(name, engine):
    fast = gr.prepare(OPERATORS[name], engine=engine)
    for x in POINTS:
        assert_close(dense(fast(x)), dense(OPERATORS[name](x)))
    text = fast.explain(x)
    assert "compiled: the loop" in text and "since" not in text, text


def test_a_pattern_that_is_found_is_right_on_each_path(engine):
    fast = gr.prepare(gr.jacobian(smoothed, backend=gr.Sparse()), engine=engine)
    for x in POINTS:
        assert_close(dense(fast(x)), gr.jacobian(smoothed)(x))


def test_float32_stays_float32(engine):
    def f(x):
        y = x[0]
        for i in range(100):
            y = 0.5 * y + x[i % 5] if y > 0 else y * y - 0.1
        return y

    fast = gr.prepare(gr.value_and_gradient(f), engine=engine)
    for x in POINTS.astype("f4"):
        (value, slope), expected = fast(x), gr.value_and_gradient(f)(x)
        assert value.dtype == slope.dtype == "f4" and value == expected[0]
        np.testing.assert_allclose(slope, expected[1], rtol=1e-5)


def test_complex_numbers(engine):
    def f(x):
        z = 0j
        for _ in range(40):
            if abs(z) < 1.5:
                z = z * z / 2 + x[0] + 1j * x[1]
        return z.real * z.imag

    fast = gr.prepare(gr.gradient(f), engine=engine)
    for x in POINTS:
        assert_close(fast(x), gr.gradient(f)(x))


def test_threads_share_a_prepared_loop(engine):
    def f(x):
        y, n = x[0] ** 2, 0
        while n < 3000 * (2 + x[1]):  # so each needs a stack of another size
            y, n = np.sin(y) + x[2] / 100, n + 1
        return y

    fast, expected = gr.prepare(gr.gradient(f), engine=engine), list(map(gr.gradient(f), POINTS))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, [*POINTS] * 4)), expected * 4)


def test_a_prepared_loop_is_pickled():
    fast = gr.prepare(gr.gradient(energy))
    assert_close(fast(POINTS[0]), pickle.loads(pickle.dumps(fast))(POINTS[0]))


def test_a_nan_in_an_element_that_is_not_used_does_no_harm(engine):
    def f(x):
        total = 0.0
        for u in SERIES:
            roots = np.sqrt(x - u)
            total += np.sum(np.where(x > u, roots, 0)) if u > x[0] else u * x[1]
        return total

    def slope(x):
        gaps = (x - SERIES[SERIES > x[0], None]).clip(0)
        found = np.sum(np.divide(0.5, gaps**0.5, where=gaps > 0, out=0 * gaps), 0)
        return found + np.eye(5)[1] * SERIES[SERIES <= x[0]].sum()

    fast = gr.prepare(gr.gradient(f), engine=engine)
    for x in POINTS:
        with np.errstate(invalid="ignore"):
            assert_close(fast(x), slope(x))
    assert "compiled: the loop" in fast.explain(x)


def test_a_bisection_is_told(engine):
    def root(a):
        low, high = 0 * a, a + 1
        for _ in range(60):
            middle = (low + high) / 2
            if middle * middle > a:
                high = middle
            else:
                low = middle
        return low

    fast = gr.prepare(gr.gradient(root), engine=engine)
    for a in (2.0, 3.0):
        with pytest.warns(gr.DerivativeWarning, match=f":{root.__code__.co_firstlineno + 4}"):
            fast(a)


def test_a_shortcut_at_zero_is_told_by_a_replay(engine):
    def f(x):
        total = 0.0
        for i in range(100):
            if x[i % 5] == 0:
                continue
            total += x[i % 5] * SERIES[i]
        return total

    fast = gr.prepare(gr.gradient(f), engine=engine)
    assert_close(fast(POINTS[0]), SERIES[:100].reshape(-1, 5).sum(0))
    with pytest.warns(gr.DerivativeWarning, match=f":{f.__code__.co_firstlineno + 3}"):
        fast(np.zeros(5))
    assert_close(fast(POINTS[1]), fast(POINTS[0]))


def test_a_nan_derivative_of_a_finite_value_is_told(engine):
    def f(x):
        total = 0.0
        for u in SERIES:
            if u > 0.5:
                total += (np.sqrt(x[0] ** 2 + x[1] ** 2) - np.sqrt(abs(x[3])) ** 2) * max(u, x[2])
        return total

    fast = gr.prepare(gr.gradient(f), engine=engine)
    fast(POINTS[0])
    with pytest.warns(gr.DerivativeWarning, match="NaN"):
        fast(np.zeros(5))


@pytest.mark.parametrize("turns", [50, 3_000_000])
@pytest.mark.parametrize("is_first", [False, True])
def test_an_index_out_of_bounds_names_its_line(turns, is_first):
    def f(x):
        total = 0.0
        for i in range(turns):
            total += x[int(x[0] * 5 * (i + 1) / turns + 0.01)] ** 2
        return total

    good, fast = np.arange(1.0, 6) / 10, gr.prepare(gr.gradient(f))
    if not is_first:
        fast(good)
    with pytest.raises(IndexError, match="out of bounds") as caught:
        fast(good + 1)
    text = "".join(traceback.format_exception(caught.value))
    line = f.__code__.co_firstlineno + 3
    assert f'test_running.py", line {line}' in text or f"test_running.py:{line}" in text
    assert_close(fast(good), [0.2 * turns, 0, 0, 0, 0], 1e-9)


def test_a_stack_past_its_limit(engine, monkeypatch):
    for module in (region, services, python_regions):
        monkeypatch.setattr(module, "STACK_LIMIT", 1 << 20)

    def f(x):
        y = x * 1
        while y[0] < 1:
            y = y + x[1] * np.cos(y) ** 2
        return y[0]

    fast, good = gr.prepare(gr.gradient(f), engine=engine), np.full(5, 0.1)
    for _ in range(2):
        assert_close(fast(good), gr.gradient(f)(good))
        with pytest.raises(MemoryError, match=f"test_running.py:{f.__code__.co_firstlineno + 2}"):
            fast(np.array([0.1, 1e-6, 0, 0, 0]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint64])
def test_a_python_integer_is_compared_exactly_with_a_narrow_one(dtype, engine):
    levels = np.full(400, 100, dtype)

    def f(p):
        total = 0.0
        for i in range(400):
            if levels[i] > (i if SERIES[i % 200] > p[0] else -1):
                total += p[1]
        return total

    for p in POINTS:
        assert_close(gr.prepare(f, engine=engine)(p), f(p))


def test_a_python_integer_that_does_not_fit_a_narrow_one_raises():
    levels = np.zeros(400, np.uint8)

    def f(p):
        return sum(p[1] * (levels[i] + i) for i in range(400) if p[0] < 2)

    with pytest.raises(OverflowError):
        gr.prepare(gr.gradient(f), engine="numpy")(POINTS[0])
