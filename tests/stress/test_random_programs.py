"""Random programs, on which both modes, both engines and finite differences must agree.

To hunt with more seeds: python tests/stress/test_random_programs.py FIRST STOP
"""

import random
import sys
import traceback

import numpy as np
import pytest
from scipy import special

import gradrules as gr

# Each keeps its values moderate. Thresholds are odd numbers, so that no value sits on a jump.
UNARY = [
    *(np.sin, np.cos, np.tanh, np.arctan, np.arcsinh, np.negative, special.erf),
    lambda a: special.sici(2 + np.sin(a))[0],
    lambda a: np.exp(-a * a),
    lambda a: np.log1p(a**2),
    lambda a: np.sqrt(1 + a * a),
    lambda a: (2 + np.cos(a)) ** -3,
    lambda a: abs(a - 0.137),
    lambda a: np.clip(a, -0.713, 0.917),
    lambda a: a * (a > 0.137) + np.sum(a < 0.291) / np.size(a),
    lambda a: a * np.where((a > 0.137) ^ (a < -0.413), 2, -1) / 2,
]
BINARY = [
    *(np.add, np.subtract, np.logaddexp),
    lambda a, b: a * np.tanh(b),
    lambda a, b: a / (2 + b * b),
    lambda a, b: np.maximum(a, b + 0.137),
    lambda a, b: np.where(a > 0.137, a, b),
    lambda a, b: (1.5 + np.sin(a)) ** np.cos(b),
]


class Builder:
    """Its choices depend only on the seed and on shapes, so each run is the same program."""

    def __init__(self, seed, values, index, narrow):
        self.random, self.values = random.Random(seed), values
        self.index, self.narrow = index, narrow
        self.choice, self.below = self.random.choice, self.random.randrange

    def pick(self):
        return self.choice(self.values[-3:] if self.below(2) else self.values)

    def array(self):
        a = self.pick()
        return a if np.ndim(a) else a * np.linspace(0.5, 1, 3)

    def shaped(self, shape):
        fitting = [a for a in self.values if np.shape(a) == shape]
        if fitting and self.below(3):
            return self.choice(fitting)
        flat, size = np.ravel(self.pick()), int(np.prod(shape))
        return (flat[:size] if size <= flat.size else flat[np.arange(size) % flat.size]).reshape(
            shape
        )

    def broadcastable(self, shape):
        kept = shape[self.choice([0, 0, self.below(len(shape) + 1)]) :]
        return self.shaped(tuple(n if self.below(4) else 1 for n in kept))

    def part(self, n):
        low, high = sorted(self.random.sample(range(n + 1), 2))
        steps = [slice(None, None, -1), slice(low, None, 2), slice(high, None, -2)]
        return self.choice([slice(None), slice(low, high), slice(low, high), low - n, *steps])

    def key(self, shape):
        traced = self.index % (2 * shape[0]) - shape[0]
        fixed = [self.below(shape[-1]) for _ in range(4)]
        basic = tuple(map(self.part, shape))
        if self.below(3):
            return basic
        pair = (traced, self.index[::-1] % shape[1]) if len(shape) > 1 else traced[1:]
        return self.choice([traced, traced[0], pair, (..., fixed), np.arange(shape[0]) % 3 != 1])

    def unary(self):
        return self.choice(UNARY)(self.pick())

    def binary(self):
        a = self.pick()
        return self.choice(BINARY)(a, self.broadcastable(np.shape(a)))

    def reduction(self):
        a = self.array()
        function = self.choice([np.sum, np.mean, np.max, np.min, np.var])
        axis = self.choice([None, (0, -1)[: a.ndim], *range(a.ndim)])
        return np.arcsinh(function(a, axis=axis, keepdims=not self.below(3)))

    def read(self):
        a = self.array()
        return a[self.key(a.shape)]

    def rearrange(self):
        a = self.array()
        return self.choice(
            [
                lambda: np.transpose(a, self.random.sample(range(a.ndim), a.ndim)),
                lambda: a.reshape(a.shape[::-1]),
                lambda: np.roll(a, self.below(-3, 4), self.below(a.ndim)),
                lambda: np.diagonal(a) if a.ndim > 1 else a[:, None],
                lambda: np.broadcast_to(a, (2, *a.shape)) if a.ndim < 3 else a[0],
                lambda: np.pad(a, 1),
                lambda: np.einsum("i...->...i", a),
                lambda: np.cumsum(a, 0) / len(a),
            ]
        )()

    def join(self):
        a = self.array()
        parts = [a, *[self.shaped(a.shape) for _ in range(self.choice([1, 1, 2, 4]))]]
        if a.size > 500:
            return np.concatenate([part[: 1 + len(a) // 3] for part in parts])
        join = np.stack if a.ndim < 3 and self.below(2) else np.concatenate
        return join(parts, self.below(a.ndim))

    def product(self):
        if not self.below(4):  # large enough for BLAS
            return np.tanh(self.shaped((24, 30)) @ self.shaped((30, 20)) / 30)
        a = self.array()
        n = a.shape[-1]
        return np.tanh(a @ self.shaped(self.choice([(n,), (n, 1), (n, 3)])) / n)

    def write(self):
        a = self.array() * self.values[2]
        self.values.append(a)
        for _ in range(self.below(1, 4)):
            key = self.key(a.shape)
            before = a[key]  # if it is a view, it must see the writes
            self.values.append(before if self.below(2) else before * 0.5)
            value = self.broadcastable(np.shape(before))
            kind = self.below(3)
            if kind == 0:
                a[key] = np.copy(value)
            elif kind == 1:
                a[key] += value
            else:
                np.add.at(a, key, np.sin(value))
        return a

    def loop(self):
        a, total = np.ravel(self.array()) * self.values[2], self.values[2]
        stores = self.below(2)
        for i in range(self.choice([3, 8, 70])):
            total = np.sin(total) * 0.5 + a[i % len(a)] * 0.3
            if stores:
                a[(3 * i + 1) % len(a)] = total
        return a + total

    def cast(self):
        return self.array().astype(self.narrow)

    def run(self):
        steps = [self.unary, self.binary, self.binary, self.reduction, self.read, self.rearrange]
        steps += [self.join, self.product, self.write, self.write, self.loop, self.cast]
        for _ in range(self.below(3, 11)):
            self.values.append(self.choice(steps)())
        return self.values[-1], self.pick(), self.pick()


def program(seed, narrow):
    """A function with array results, a scalar function of those, and a maker of arguments."""
    shapes = [(5,), (4, 4), (3, 7), (2, 3, 4), (1, 6), (37,), (9, 17), (70, 65), (4500,)]
    first, second = random.Random(~seed).choices(shapes, k=2)

    def arrays(floats, index):
        return Builder(seed, list(floats), index, narrow).run()

    def scalar(floats, index):
        results = [np.ravel(a) for a in arrays(floats, index)]
        return sum(np.mean(np.sin(a + np.cos(np.arange(a.size)))) for a in results)

    def arguments(k):
        rng = np.random.default_rng([seed, k])
        floats = rng.normal(size=first), rng.normal(size=second), rng.uniform(0.5, 1)
        return floats, rng.integers(0, 1000, 4)

    return arrays, scalar, arguments


def assert_close(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert np.all(np.isfinite(b))
        bound = tolerance * max(1e-2, np.max(abs(b)))
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, strict=True)


def check(seed):
    narrow, tolerance = (np.float32, 1e-4) if seed % 4 == 3 else (np.float64, 1e-10)
    arrays, scalar, arguments = program(seed, narrow)
    points = arguments(0), arguments(1)
    tangent = arguments(2)[0]

    def slope(floats, index):
        return gr.jvp(lambda *floats: scalar(floats, index), floats, tangent)[1]

    def everything(*point):
        return *arrays(*point), *gr.gradient(scalar)(*point), slope(*point)

    expected = [everything(*point) for point in points]
    for run in (gr.overdub(everything), gr.prepare(gr.overdub(everything), engine="numpy")):
        assert_close(run(*points[0]), expected[0], tolerance)
    for engine in ("native", "numpy"):
        prepared = gr.prepare(everything, engine=engine)
        # Both calls come first, so that a result which shares the workspace is seen.
        for found, wanted in zip([prepared(*point) for point in points], expected, strict=True):
            assert_close(found, wanted, tolerance)

    (floats, index), (*_, dx, dy, ds, forward) = points[0], expected[0]
    reverse = sum(np.vdot(g, v) for g, v in zip((dx, dy, ds), tangent, strict=True))
    assert reverse == pytest.approx(forward, rel=tolerance, abs=tolerance / 10)

    exact = program(seed, np.float64)[1]

    def error(h):
        ahead, behind = ([x + t * v for x, v in zip(floats, tangent, strict=True)] for t in (h, -h))
        return abs((exact(ahead, index) - exact(behind, index)) / (2 * h) - reverse)

    # One of the steps may cross a jump.
    assert min(error(1e-6), error(3e-8)) < max(1e-6, tolerance) * max(1, abs(reverse))


@pytest.mark.parametrize("seed", range(12))
def test_modes_engines_and_finite_differences_agree(seed):
    check(seed)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
            print(seed, "agrees", flush=True)
        except Exception:
            print(seed, "FAILS", traceback.format_exc(-3), flush=True)
