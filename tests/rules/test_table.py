"""Every built-in rule against NumPy's value and finite differences, to second order."""

import importlib
import pkgutil
import zlib
from collections import Counter

import numpy as np
import pytest

import gradrules as gr
from gradrules.core.containers import flatten
from gradrules.core.operation import registered

from . import cases
from .coverage import classify

CASES = {}
for _module in pkgutil.iter_modules(cases.__path__):
    _seen = Counter()
    for _case in importlib.import_module(f"{cases.__name__}.{_module.name}").CASES:
        _seen[_name := _case.covers[0].__name__] += 1
        CASES[f"{_module.name}-{_name}-{_seen[_name]}"] = _case

REAL_AND_COMPLEX = [
    pytest.param(name, kind == "complex", id=f"{name}-{kind}")
    for name, case in CASES.items()
    for kind in ("real", "complex")[: 1 + case.complex]
]


class Problem:
    """A case at a seeded point, reduced to a real scalar by random weights."""

    def __init__(self, name, is_complex):
        self.case, self.is_complex = CASES[name], is_complex
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.x = self.point()
        self.weights = [self.like(y) for y in self.floats(self.f(self.x))]

    def point(self):
        return tuple(a.draw(self.rng, self.is_complex) for a in self.case.arguments)

    def like(self, value):
        parts = self.rng.uniform(0.5, 1.5, (2, *np.shape(value))) * self.rng.choice(
            [-1, 1], (2, *np.shape(value))
        )
        return parts[0] + 1j * parts[1] if np.iscomplexobj(value) else parts[0]

    def f(self, x):
        return self.case.f(*[a.copy() for a in x])

    @staticmethod
    def floats(result):
        return [y for y in flatten(result)[0] if y is not None and np.result_type(y).kind in "fc"]

    def loss(self, x):
        # The square makes the cotangent depend on x, so that second order tests the pullback too.
        pairs = zip(self.weights, self.floats(self.f(x)), strict=True)
        return sum(np.sum(np.real(w * y) + 0.1 * np.real(w * y) ** 2) for w, y in pairs)


def inner(a, b):
    return sum(np.sum(np.real(np.conj(u) * v)) for u, v in zip(a, b, strict=True))


def assert_slope(found, f, x, direction):
    def central(h):
        up, down = (tuple(a + s * d for a, d in zip(x, direction, strict=True)) for s in (h, -h))
        return (f(up) - f(down)) / (2 * h)

    expected = (4 * central(2e-5) - central(4e-5)) / 3
    np.testing.assert_allclose(found, expected, rtol=2e-7, atol=1e-9 * (1 + abs(f(x))))


def assert_same(found, expected, tol):
    (found, structure), (expected, expected_structure) = flatten(found), flatten(expected)
    assert structure == expected_structure
    for a, b in zip(found, expected, strict=True):
        if b is None:
            assert a is None
            continue
        scale = np.max(np.abs(b * 1.0), initial=1e-3, where=np.isfinite(b))
        np.testing.assert_allclose(a, b, rtol=0, atol=tol * scale, strict=True)
        sized = np.abs(b * 1.0) > 100 * np.finfo(np.result_type(b, 1.0)).eps * scale  # not rounding
        np.testing.assert_allclose(np.asarray(a)[sized], np.asarray(b)[sized], rtol=tol**0.5)


@pytest.mark.parametrize(("name", "is_complex"), REAL_AND_COMPLEX)
def test_value_and_two_derivatives(name, is_complex):
    p = Problem(name, is_complex)
    assert_same(gr.vjp(p.f, p.x)[0], p.f(p.x), 1e-13)
    gradient = gr.gradient(p.loss)
    found = gradient(p.x)
    for i in range(len(p.x)):
        direction = [p.like(a) * (i == j) for j, a in enumerate(p.x)]
        assert_slope(inner(found, direction), p.loss, p.x, direction)
        # The same, with the other arguments plain.
        alone = gr.gradient(lambda a, i=i: p.loss((*p.x[:i], a, *p.x[i + 1 :])))(p.x[i])
        assert_same(alone, found[i], 1e-11)
    u, v = ([p.like(a) for a in p.x] for _ in range(2))

    def along_u(x):
        return inner(gradient(x), u)

    curvature = gr.gradient(along_u)(p.x)
    assert_slope(inner(curvature, v), along_u, p.x, v)
    # Forward mode must agree: alone, over reverse mode, and on a batch of tangents.
    assert_same(gr.jvp(p.loss, (p.x,), (tuple(u),))[1] + 0.0, np.float64(inner(found, u)), 1e-9)
    assert_same(gr.hvp(p.loss)(p.x, tuple(u)), curvature, 1e-9)

    def in_plane(c):
        return tuple(a + c[0] * d + c[1] * e for a, d, e in zip(p.x, u, v, strict=True))

    expected = np.array([inner(found, u), inner(found, v)])
    in_plane_gradient = gr.gradient(lambda c: p.loss(in_plane(c)), backend=gr.Forward())
    assert_same(in_plane_gradient(np.zeros(2)), expected, 1e-9)
    pair = gr.jacobian(lambda x: p.loss(x) * np.array([1.0, 2.0]), backend=gr.Reverse())(p.x)
    assert_same(tuple(block[1] / 2 for block in pair), found, 1e-10)


@pytest.mark.parametrize(("name", "is_complex"), REAL_AND_COMPLEX)
def test_overdub_changes_nothing(name, is_complex):
    p = Problem(name, is_complex)
    assert_same(gr.vjp(gr.overdub(p.f), p.x)[0], p.f(p.x), 1e-13)
    assert_same(gr.gradient(gr.overdub(p.loss))(p.x), gr.gradient(p.loss)(p.x), 1e-13)


@pytest.mark.parametrize("name", CASES)
def test_the_sparsity_pattern_misses_nothing(name):
    p = Problem(name, False)

    def f(x):
        parts = [np.ravel(part) for y in p.floats(p.f(x)) for part in (np.real(y), np.imag(y))]
        return np.concatenate([np.zeros(0), *parts])

    v = tuple(p.like(a) for a in p.x)
    product = gr.jacobian(f, backend=gr.Sparse())(p.x) @ np.concatenate([np.ravel(a) for a in v])
    assert_same(product, gr.jvp(f, (p.x,), (v,))[1], 1e-9)


@pytest.mark.parametrize(("name", "is_complex"), REAL_AND_COMPLEX)
def test_replay_at_a_new_point(name, is_complex, engine):
    p = Problem(name, is_complex)

    def everything(x):
        return p.f(x), gr.value_and_gradient(p.loss)(x)[1]

    prepared = gr.prepare(everything, engine=engine)
    prepared(p.point())
    assert_same(prepared(p.x), everything(p.x), 1e-10)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.single])
def test_single_precision_stays_single(name):
    p = Problem(name, False)
    single = tuple(a.astype(np.float32) for a in p.x)
    assert_same(gr.vjp(p.f, single)[0], p.f(single), 1e-4)
    expected = tuple(a.astype(np.float32) for a in gr.gradient(p.loss)(p.x))
    assert_same(gr.gradient(p.loss)(single), expected, 2e-3)


def rule_of(function):
    """All ufuncs share one definition of each method, which is declared on first need."""
    is_method = isinstance(getattr(function, "__self__", None), np.ufunc)
    return function.__name__ if is_method else function


def test_every_rule_has_a_case():
    covered = {rule_of(function) for case in CASES.values() for function in case.covers}
    reached = [op.function for op in registered() if not op.needs_wrapper]
    ours = [function for function in reached if classify(function) == "differentiable"]
    assert [function for function in ours if rule_of(function) not in covered] == []
