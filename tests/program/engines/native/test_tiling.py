"""Bands, tiles, layouts and threads. `python test_tiling.py 0 500` runs more of the programs."""

import multiprocessing
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradrules as gr
from gradrules.program.engines.native import bands, loops, ordering, table, tiling


def written(a, b, data):
    a = a.copy()
    a[:, 0] += b[:, -1]
    a[3:, -1] = b[:-3, 0]
    return a


# Each takes two arrays of shape (n, m) and the data, and gives another.
STEPS = [
    lambda a, b, data: a * b + data.rows,
    lambda a, b, data: np.where(a > b, a, b / 2),
    lambda a, b, data: np.tanh(a) + np.exp(-b * b),
    lambda a, b, data: a - np.mean(b, 1, keepdims=True),
    lambda a, b, data: a - np.mean(b, 0),
    lambda a, b, data: a * np.max(b, 1, keepdims=True) + np.min(b),
    lambda a, b, data: a + np.any(b > 1, 1)[:, None] + np.all(b > -2, 0) + np.sum(b > 0, 0) / 99,
    lambda a, b, data: a[:, ::-1] - np.roll(b, 1, 1),
    lambda a, b, data: a[::-1] - np.roll(b, 2, 0),
    lambda a, b, data: np.concatenate([a[:1], a[1:] * b[:-1]]),
    lambda a, b, data: np.concatenate([a[:-1] * b[:-1], b[-1:]]),
    lambda a, b, data: np.stack([a[:, j] * b[:, -j] for j in range(a.shape[1])], 1),
    lambda a, b, data: a[data.picks] + b[:, data.picks[: b.shape[1]] % b.shape[1]],
    lambda a, b, data: a @ data.square + b,
    lambda a, b, data: a @ (b.T @ a) / len(a),
    lambda a, b, data: (data.wide @ (data.wide.T @ a)) / len(a) + b * (a @ b[0])[:, None],
    lambda a, b, data: np.mean(np.sin(a[:, None] - b[:4]) * data.rows[:, None], 1),
    lambda a, b, data: np.mean(a[:, None] * b[None, :20] ** 2, 1),
    lambda a, b, data: np.reshape(a.T * 2, a.shape) + np.reshape(np.ravel(b) * 3, b.shape),
    lambda a, b, data: (a.T * b[:, 0]).T,
    lambda a, b, data: np.sum(np.stack([a, b, a * b]) * b[0, :3, None, None], 0),
    lambda a, b, data: (a.astype(np.float32) * 2).astype(float) * 0 + b,
    written,
]


class Data:
    def __init__(self, rng, n, m):
        self.rows, self.square = rng.normal(size=(n, m)), rng.normal(size=(m, m)) / m
        self.wide, self.picks = rng.normal(size=(n, 11)), rng.integers(0, n, n)


def check_program(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    n, m = choose.choice([40, 130, 333]), choose.choice([3, 4, 9, 24, 40])
    steps = [(choose.choice(STEPS), choose.randint(1, 3)) for _ in range(choose.randint(2, 5))]
    data = Data(rng, n, m)

    def f(x):
        values = [data.rows * x[0], -x, x]
        for step, back in steps:
            values.append(step(values[-1], values[-back], data))
        return np.sum(np.sin(values[-1])), values[-2]

    def both(x):
        return f(x), gr.gradient(lambda x: f(x)[0])(x)

    is_derivative = seed % 3 > 0
    function, x = (both if is_derivative else lambda x: [f(x)]), rng.normal(size=(n, m)) / 2
    prepared = gr.prepare(function, engine="native")
    prepared(x / 2)
    if not is_derivative:
        x[rng.integers(n, size=2), rng.integers(m, size=2)] = choose.choice([np.nan, np.inf])
    with np.errstate(all="ignore"):
        found, expected = ([*each[0], *each[1:]] for each in (prepared(x), function(x)))
    for a, b in zip(found, expected, strict=True):
        size = np.max(np.abs(b), initial=1, where=np.isfinite(b))
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-9 * size, err_msg=f"seed {seed}")


def cut_finely(patch):
    """So that small arrays get tiles, threads, prefetches and unrolled loops."""
    patch.setenv("OMP_NUM_THREADS", "3")
    patch.setattr(bands, "_MIN_SIZE", 40)
    patch.setattr(ordering, "_WORTH_UNROLLING", 100)
    for name in ("_CACHE_BYTES", "_PRICE_OF_THREADS", "_OUTSIDE_CACHE"):
        patch.setattr(tiling, name, 300)
    for name, value in {"_TILE_BYTES": 999, "_SHORTEST_VECTOR": 16, "_PRICE_OF_CHUNK": 30}.items():
        patch.setattr(tiling, name, value)


@pytest.mark.parametrize("seed", range(16))
def test_random_programs_agree_with_numpy(seed, monkeypatch):
    cut_finely(monkeypatch)
    check_program(seed)


FEATURES = np.random.default_rng(0).normal(size=(20_011, 12))
WEIGHTS = np.random.default_rng(1).normal(size=(12, 7))


def loss(w):
    return np.sum(np.log(np.sum(np.exp(FEATURES @ w), axis=1)))


def softmax_gradient(w):
    shares = np.exp(FEATURES @ w)
    return FEATURES.T @ (shares / shares.sum(axis=1, keepdims=True))


def on_threads(monkeypatch, count):
    monkeypatch.setenv("OMP_NUM_THREADS", str(count))
    prepared = gr.prepare(gr.value_and_gradient(loss), engine="native")
    assert f"on up to {count} threads" in prepared.explain(WEIGHTS)
    return prepared


def test_the_bits_are_the_same_on_any_number_of_threads(monkeypatch):
    value, gradient = on_threads(monkeypatch, 1)(WEIGHTS)
    np.testing.assert_allclose(gradient, softmax_gradient(WEIGHTS), atol=1e-9)
    for count in (2, 3, 8):
        prepared = on_threads(monkeypatch, count)
        for _ in range(10):
            found = prepared(WEIGHTS)
            assert (found[0], found[1].tobytes()) == (value, gradient.tobytes())


def test_a_band_keeps_only_a_tile_of_what_it_passes_on(monkeypatch):
    text = on_threads(monkeypatch, 2).explain(WEIGHTS)
    workspace = int(text.partition(" bytes of")[0].split()[-1].replace(",", ""))
    assert workspace < 8 * len(FEATURES)


def test_pythons_threads_share_the_pool(monkeypatch):
    prepared, points = on_threads(monkeypatch, 2), [WEIGHTS / k for k in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        for w, (_, gradient) in zip(points, pool.map(prepared, points), strict=True):
            np.testing.assert_allclose(gradient, softmax_gradient(w), atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*fork")  # other tests leave threads of their own
@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not fork")
def test_the_pool_survives_a_fork(monkeypatch):
    prepared, context = on_threads(monkeypatch, 2), multiprocessing.get_context("fork")
    value, answers = prepared(WEIGHTS)[0], context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(prepared(WEIGHTS)[0]), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and answers.get() == value == prepared(WEIGHTS)[0]


@pytest.mark.parametrize(("text", "count"), [("3", 3), (" 4,2", 4), ("0", None), ("many", None)])
def test_the_number_of_threads(monkeypatch, text, count):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = table.thread_count()
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert table.thread_count() == (count or cores)


def test_products_of_every_layout():
    rng = np.random.default_rng(0)
    shapes = [(5, 130, 33), (37, 9, 70), (64, 200, 6), (11, 64, 11)]
    pairs = [(rng.normal(size=(m, k)), rng.normal(size=(k, n))) for m, k, n in shapes]
    given = [(a, b, a.T.copy(), b.T.copy()) for a, b in pairs]

    def f(given):
        return [[x @ y for x in (a, at.T, a[::-2]) for y in (b, bt.T)] for a, b, at, bt in given]

    for found, expected in zip(gr.prepare(f, engine="native")(given), f(given), strict=True):
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-12)


@pytest.mark.parametrize("across_rows", [False, True])
def test_planning_grows_in_proportion_to_a_trace(monkeypatch, across_rows):
    looks, accesses, with_accesses = [], loops.Nest.accesses, loops.Nest.with_accesses
    monkeypatch.setattr(loops.Nest, "accesses", lambda x: looks.append(1) or accesses(x))
    monkeypatch.setattr(
        loops.Nest, "with_accesses", lambda x, f: looks.append(1) or with_accesses(x, f)
    )

    def count(steps):
        def f(u):
            rate = np.exp(u)
            for _ in [None] * steps:
                u = u + rate * (np.roll(u, 1, 0) if across_rows else u.sum(1, keepdims=True)) / 99
            return np.sum(u * u)

        looks.clear()
        u, g = np.linspace(-1, 0, 1800).reshape(600, 3), gr.gradient(f)
        np.testing.assert_allclose(gr.prepare(g, engine="native")(u), g(u), 1e-10, 1e-12)
        return len(looks)

    assert count(40) < 4.6 * count(10)


if __name__ == "__main__":
    cut_finely(pytest.MonkeyPatch())
    for seed in range(*map(int, sys.argv[1:])):
        check_program(seed)
