import cmath
import dataclasses
import functools
import math
from math import sin as sine

import numpy as np
import pytest
from support import assert_close, central_differences

import gradrules as gr

X, DATA = np.array([0.3, 0.7, 1.1]), np.array([1.0, 2.0, 4.0])
WORK = np.zeros(3)


def filled(x, data):
    a, b, c = np.zeros(3), np.eye(3), data.copy()
    a[0], b[1, 2] = x[0] ** 2, x[1]
    b[:, 0] += x
    c *= x
    c[1:] = c[:-1] * data[0]
    np.multiply(a, x, out=(d := np.empty(3)))
    np.sin(x, e := np.empty(3))
    return np.sum(b @ c) + a.dot(c) + d.sum() * e[1]


def aliases(x, data):
    grid = np.ones((3, 4), order="F") * data[0]
    row, flipped, kept = grid[1], grid.T[::-1], {"all": [grid]}
    total = np.sum(row * x[0])
    grid[1, :3] = x**2
    row[0] += x[2]
    first, *_ = row
    stacked = np.stack([row, kept["all"][0][1]])
    return total + np.sum(stacked**2) + flipped[3, 1] * first + (row[1] > 0) * sum(row)


def _fill(out, x):
    for i, value in enumerate(out):
        out[(i + 1) % 3] = value * x[i] + 1


class Model:
    def __init__(self, x):
        self.state, self.gain = np.zeros(3), math.exp(x[0])

    @property
    def energy(self):
        return math.hypot(*self.state)

    def __matmul__(self, x):
        self.state[:2] += self.gain * x[1:]
        self.state += math.cos(x[0])
        return self


@dataclasses.dataclass
class Derived:
    a: float

    def __post_init__(self):
        self.root = math.sqrt(self.a)


def objects(x, data):
    out = np.ones(3)
    _fill(out, x)
    return (Model(x) @ out).energy + Derived(x[1]).root


def writers(x, data):
    a, b, c = np.zeros((3, 3)), np.zeros(3), np.empty(3)
    np.fill_diagonal(a, x)
    np.add.at(b, [0, 0, 2], x)
    c.fill(x[0])
    np.copyto(c[1:], x[:2])
    a.flat[1] = x[2]
    return c @ a @ b


def conversions(x, data):
    m = np.array([[x[0], 1], [float(x[1]), np.float64(x[2])]], dtype=float)
    z = np.array([cmath.exp(1j * x[0]), complex(x[1], x[2])])
    v = np.asarray(x, dtype=np.float64)
    lists = np.exp([x[0], 0.0]) @ np.r_[1.0, x[1:2]] + np.mean([x[1], 2]) + data.dot(v)
    return (
        np.linalg.det(m) + z.imag.sum() + lists + np.full(2, x[0]).sum() + (type(v) is np.ndarray)
    )


def functions(x, data):
    a, b, c = map(float, x)
    through = functools.partial(math.pow, b)(c) + functools.reduce(math.atan2, x) + sine(a)
    special = math.erf(a) * math.lgamma(b) + math.log(c, 3) + math.fsum(v * v for v in x)
    return through + special + np.vectorize(math.tanh)(x).sum() + max(x, key=math.cos)


@functools.cache
def _table():
    return np.ones(3)


def shared(x, data):
    WORK[:] = x * _table()
    return np.sum(WORK**2)


@pytest.mark.parametrize("f", [filled, aliases, objects, writers, conversions, functions, shared])
def test_derivatives_are_kept(f, engine):
    expected = central_differences(lambda x: f(x, DATA), X)
    for backend in (gr.Forward(), None):
        value, gradient = gr.value_and_gradient(gr.overdub(f), backend=backend)(X, DATA)
        assert_close(value, f(X, DATA))
        assert_close(gradient, expected, 1e-9, noise=1e-10)
    prepared = gr.prepare(gr.overdub(gr.gradient(f)), engine=engine)
    prepared(X + 0.01, 2 * DATA)
    assert_close(prepared(X, DATA), gradient)
    assert len(next(iter(prepared._variants.values()))) == 1
    row = central_differences(lambda x: gr.gradient(gr.overdub(f))(x, DATA)[0], X)
    assert_close(gr.hessian(gr.overdub(f))(X, DATA)[0], row, 1e-8, noise=1e-10)


def test_globals_are_left_with_plain_values():
    gr.gradient(gr.overdub(shared))(X, DATA)
    assert (type(WORK), WORK.tolist(), _table().tolist()) == (np.ndarray, X.tolist(), [1, 1, 1])


def test_code_that_is_not_rewritten_cannot_use_a_stale_alias():
    def f(x):
        buffer = np.zeros(3)
        gr.overdub(_fill)(buffer, x)
        return np.sum(buffer * x)

    with pytest.raises(gr.EscapeError, match="read by code that overdub does not follow"):
        gr.gradient(f)(X)


def theirs(x):
    return 4 * x


def test_a_rule_is_reached_under_any_name():
    gr.grad_from_rule(of=theirs, rule=lambda f, x: (f(x), lambda g: (None, 3 * g)))(lambda x: ...)
    renamed = theirs

    def f(x):
        return renamed(x) + next(map(theirs, [x]))

    assert [gr.gradient(f)(1.0), gr.gradient(gr.overdub(f))(1.0)] == [8, 6]


def test_an_escape_names_overdub():
    for f in (filled, functions, conversions):
        with pytest.raises(gr.EscapeError, match=r"gr\.overdub"):
            gr.gradient(f)(X, DATA)


def test_scipy_without_a_rule_is_refused_by_name():
    import scipy.signal

    with pytest.raises(gr.NoRuleError, match=r"scipy\.signal\.remez"):
        gr.gradient(gr.overdub(lambda x: scipy.signal.remez(5, [0, 0.1, 0.3, 0.5], x[:2])[0]))(X)


@pytest.mark.parametrize(("number", "slope"), [(float, 2), (np.float64, 3)])
def test_indexing_a_number_raises_what_its_type_would(number, slope):
    def f(x):
        try:
            return number(x[0])[0]
        except TypeError:
            return 2 * x[0]
        except IndexError:
            return 3 * x[0]

    gradient = gr.gradient(gr.overdub(f))
    assert f(np.ones(1)) == slope
    for run in (gradient, gr.prepare(gradient, engine="numpy")):
        assert run(np.ones(1)).tolist() == [slope]
