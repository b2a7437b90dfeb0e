"""A filled array is never read stale, and no tracked value is left behind."""

import copy
import functools
import heapq
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import interpolate, optimize, stats
from support import assert_close, central_differences

import gradrules as gr

X = np.array([0.7, 1.3, 0.4])
LAST, HISTORY = None, []


def fill(x):
    out = np.zeros(3)
    out[:] = x**2
    return out


class State:
    def __init__(self, x):
        self.u = fill(x)

    def __iter__(self):
        return iter(self.u)

    def __abs__(self):
        return math.sqrt(self.u @ self.u)

    def __float__(self):
        return float(self.u[0])

    def __lt__(self, other):
        return self.u[0] < other.u[0]

    def __call__(self, z):
        return (z[0] - self.u[0]) ** 2

    def __enter__(self):
        self.u *= 2
        return self

    def __exit__(self, *error):
        self.u += 1

    @functools.cached_property
    def growth(self):
        return math.exp(self.u[0])


def combined(x):
    total = sum(fill(k * x) for k in (1, 2)) + math.prod({1: fill(x), 2: fill(x)}.values())
    flat = list(itertools.chain.from_iterable(fill(x) for _ in range(2)))
    flat.extend(fill(x))
    return np.ndarray.sum(total) + sum(flat)


def unpacking(x):
    (a, b, c), *_, (d, *_) = fill(x), 1, 2, fill(x)
    return a * b * c * d + sum(p * q * r for _, (p, q, r) in {1: fill(x)}.items())


def special_methods(x):
    with State(x) as state:
        total = abs(state) + float(state) + sum(v * v for v in state) + state.growth
    return total + copy.deepcopy(state).u.sum() + sorted([State(2 * x), State(x)])[0].u[0]


def containers(x):
    first = fill(x)
    heap, ranked = [(1, first)], [fill(2 * x), first]
    heapq.heappush(heap, (0, fill(3 * x)))
    ranked.sort(key=np.sum)
    return len(heap) * heapq.heappop(heap)[1].sum() + (ranked[0] is first) * ranked[0][1]


def truth(x):
    zero = np.ones(1)
    zero[0] = 0 * x[0]
    return (x[0] if not zero else x[1]) + (zero or x[2:])[0]


def windows(x):
    padded = np.zeros(5)
    view = np.lib.stride_tricks.sliding_window_view(padded, 2)
    padded[1:4] = x
    return np.sum(view**2)


def threads(x):
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(np.nansum, (fill(x) for _ in range(2))))


def kept_by_scipy(x):
    values = np.zeros(3)
    normal = stats.norm(values, 1)
    line = interpolate.interp1d([0.0, 1, 2], values, copy=False, assume_sorted=True)
    values[:] = x
    return normal.logpdf(0.3).sum() + line(0.3)


def lists(x):
    return (
        np.sum(np.diag([x[0], x[1]]) ** 2) + np.trace([x, x, x * x]) + np.outer((x[0], 1), x)[0, 1]
    )


@pytest.mark.parametrize(
    "f",
    [
        combined,
        unpacking,
        special_methods,
        containers,
        truth,
        windows,
        threads,
        kept_by_scipy,
        lists,
    ],
)
def test_value_and_gradient(f):
    eager = gr.value_and_gradient(gr.overdub(f))
    prepared = gr.prepare(eager)
    for operator, x in ((eager, X), (prepared, X), (prepared, 1.1 * X)):
        value, gradient = operator(x)
        assert_close(value, f(x))
        np.testing.assert_allclose(gradient, central_differences(f, x), rtol=1e-6, atol=1e-8)


def test_a_solver_without_a_rule_does_not_read_a_stale_attribute():
    def f(x):
        return optimize.line_search(State(x), np.sign, np.ones(1), -np.ones(1))[3]

    with pytest.raises(gr.GradRulesError):
        gr.gradient(gr.overdub(f))(X)


def test_a_container_gets_its_own_array_back():
    buffer = np.zeros(3)
    held = [buffer]

    def f(x):
        buffer[:] = x
        return copy.deepcopy(held)[0].sum()

    assert gr.gradient(gr.overdub(f))(X).tolist() == [1, 1, 1]
    assert held[0] is buffer


@functools.cache
def doubled():
    return 2 * LAST


def logged(x):
    global LAST
    LAST = x * x
    HISTORY.append((0, float(x[0])))
    return doubled().sum()


@pytest.mark.parametrize("wrap", [lambda f: f, gr.prepare])
def test_globals_and_caches_are_left_plain(wrap):
    assert_close(wrap(gr.gradient(gr.overdub(logged)))(X), 4 * X)
    assert (type(LAST), type(HISTORY[-1][1])) == (np.ndarray, np.float64)
    assert doubled.cache_info().currsize == 0
