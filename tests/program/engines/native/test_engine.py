"""Kernels against NumPy itself."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

import gradrules as gr
from gradrules.core.operation import registered
from gradrules.program.engines.native.templates import template_of

SPECIAL = [0.0, -0.0, 0.5, -1.0, 1.0, 2.5, 30.0, -745.0, 1e-30, 1e30, np.inf, -np.inf, np.nan]


def assert_replays(f, *args, native=True, tol=1e-13):
    prepared = gr.prepare(f, engine="native")
    with np.errstate(all="ignore"):
        prepared(*[np.flip(arg).copy() if np.ndim(arg) else arg for arg in args])
        expected = f(*args)
        found = prepared(*args)
    for a, b in zip(*[x if type(x) is tuple else (x,) for x in (found, expected)], strict=True):
        assert np.asarray(a).dtype == np.asarray(b).dtype
        np.testing.assert_allclose(a, b, rtol=tol, atol=tol * 1e-20, strict=True)
    assert ("Python calls: none" in prepared.explain(*args)) == native


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-14), (np.float32, 1e-6)])
def test_every_template_at_special_values(dtype, tol):
    ufuncs = [op.function for op in registered() if template_of(op.function, np.dtype(dtype))]
    assert len(ufuncs) > 50

    def f(a, b):
        powers = [a**k for k in (3, -2, 0.5, 1.5)]
        return *[ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs], *powers

    assert_replays(f, *np.meshgrid(*[np.array(SPECIAL, dtype)] * 2), tol=tol)


@pytest.mark.parametrize("size", [3, 40, 5000])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_reductions_at_special_values(size, special):
    x = np.random.default_rng(0).uniform(size=(3, size))
    x[1, size // 2] = special

    def f(x):
        numbers = [r(x, axis) for r in (np.sum, np.max, np.min) for axis in (None, 0, 1)]
        return *numbers, np.any(x > 0.9, 1), np.all(x < 2, 0), np.sum(x > 0.5)

    assert_replays(f, x)


def test_a_long_sum_stays_accurate():
    assert_replays(lambda x: np.sum(x), np.full(3_000_000, 0.1), tol=2e-13)
    assert_replays(lambda x: np.sum(x), np.full(3_000_000, 0.1, "f"), tol=1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[::-1, 1::2].T[None] + x[2, 3],
        lambda x: np.exp(x).T.reshape(5, 6)[1:] * np.reshape(x[1:], (4, 6)),
        lambda x: np.roll(np.roll(x * 2, 2, 0) - x, -1, 1)[::-2],
        lambda x: np.concatenate([x[:, :2], np.ones((5, 1)), -x], axis=1)[:, 1:-1] ** 2,
        lambda x: np.stack([*x, x[0] + x[1]], axis=1),
        lambda x: (x @ x.T, x[0] @ x.T, x @ x[0], x[0] @ x[1], x.reshape(5, 2, 3) @ x[:3, :2]),
        lambda x: (x[[0, 4, 0], 1:], x[:, [-1]], x[np.eye(5, 6, dtype=bool)]),
        gr.gradient(
            lambda x: np.sum((x[1:-1, 2:] + x[2:, 1:-1] - x[:-2, :-2]) ** 2 * x[1:-1, 1:-1])
        ),
        gr.gradient(lambda x: np.sum(x[[0, 0, 3]] ** 2) + x[1, 1] * x[::2, ::3].sum()),
    ],
)
def test_views_joins_and_products(f):
    assert_replays(f, np.random.default_rng(0).uniform(1, 2, size=(5, 6)))


def test_what_has_no_kernel_stays_a_python_call():
    def f(x):
        return np.abs(np.exp(1j * x[1:]) + x[:-1]) * np.packbits(x > 1)[0] + np.sum(x[:0])

    assert_replays(f, np.arange(4.0), native=False)


def test_awkward_memory():
    prepared = gr.prepare(lambda x: x * 2, engine="native")
    x = np.arange(6.0).reshape(2, 3)
    unaligned = np.frombuffer(b"_" + x.tobytes(), offset=1).reshape(2, 3)
    for array in (x, np.asfortranarray(x), x.astype(">f8"), unaligned, x[::-1][::-1]):
        np.testing.assert_array_equal(prepared(array), 2 * x, strict=True)


def test_a_long_loop_compiles_few_kernels():
    def f(x):
        total = 0.0
        for k in np.linspace(2, 3, 2000):
            total = np.sin(total) / k + x
        return total

    prepared = gr.prepare(gr.gradient(f), engine="native")
    np.testing.assert_allclose(prepared(0.3), gr.gradient(f)(0.3), rtol=1e-13)
    assert int(prepared.explain(0.3).partition("calls of ")[2].split()[0]) < 10


def test_one_factorisation_serves_solve_slogdet_and_their_pullbacks():
    b = np.arange(40.0)

    def f(a):
        sign, size = np.linalg.slogdet(a)
        return sign * size + b @ np.linalg.solve(a.T, b) + np.sum(np.linalg.solve(a, a**2 @ a.T))

    prepared = gr.prepare(gr.value_and_gradient(f), engine="native")
    for a in np.random.default_rng(0).normal(size=(4, 40, 40)):
        for found, expected in zip(prepared(a), gr.value_and_gradient(f)(a), strict=True):
            assert_close(found, expected, 1e-10)
    assert re.findall(r"lu_factors[^,]*|np\.linalg", prepared.explain(a)) == ["lu_factors"]
    assert "Python calls: none" in prepared.explain(a)
    with np.errstate(invalid="ignore"), pytest.raises(np.linalg.LinAlgError):
        prepared(0 * a)


def test_results_do_not_share_the_workspace():
    prepared = gr.prepare(lambda a: (np.sin(a) @ np.cos(a) @ a, (a @ a).T), engine="native")
    a = np.random.default_rng(0).normal(size=(60, 60))
    first = prepared(a)
    prepared(2 * a)
    for found, expected in zip(first, (np.sin(a) @ np.cos(a) @ a, (a @ a).T), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-11)


STEPS = [
    *(np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum),
    lambda a, b: np.where(a > b, a, -b),
    lambda a, b: np.sqrt(a) + abs(b),
    lambda a, b: np.roll(a, 2, 1) - b.T[::-1],
    lambda a, b: np.max(a, 0) * np.min(b, 1, keepdims=True),
    lambda a, b: np.concatenate([a[:2], b[3:], a[:1]]),
    lambda a, b: a[[0, 0, 4, 2, 1]] * b[1, 2],
    lambda a, b: np.diagonal(a) / np.reshape(b[::-1], -1)[3:8, None],
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 4)), max_size=12), st.randoms())
@settings(max_examples=30)
def test_random_programs_give_numpys_bits(steps, random):
    def f(x):
        values = [x, x.T, -x, x * x]
        for step, back in steps:
            values.append(step(values[-1], values[-back]))
        return values[-1], values[-3]

    x = np.reshape([random.choice([*SPECIAL, 0.3, 1.7, 3.1]) for _ in range(25)], (5, 5))
    prepared = gr.prepare(f, engine="native")
    with np.errstate(all="ignore"):
        x[x == 0] = 4  # which of two zeros a maximum returns is not defined
        prepared(x.T.copy())
        for found, expected in zip(prepared(x), f(x), strict=True):
            np.testing.assert_array_equal(abs(found), abs(expected))
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(found[finite], expected[finite])
