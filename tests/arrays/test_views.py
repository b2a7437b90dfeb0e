"""Random views and writes, beside plain NumPy and finite differences."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from support import assert_close, central_differences

import gradrules as gr

X = np.random.default_rng(0).uniform(-1, 1, (6, 8))
SEEDS = st.integers(0, 2**16)


class World:
    """What the steps act on: tracked arrays, a plain buffer and index array, and a running loss."""

    def __init__(self, x):
        self.arrays = [x * 1.0, np.zeros_like(x[0])]
        self.buffer, self.indices, self.loss = np.ones(1), np.zeros(3, int), 0.0

    def pick(self, rng):
        return self.arrays[-1 - int(len(self.arrays) * rng.uniform() ** 2)]


def basic_index(rng, shape):
    def part(n):
        start, stop = sorted(rng.choice(n + 1, 2, replace=False).tolist())
        options = [slice(None), slice(start, stop), slice(None, None, -1), slice(start, None, 2)]
        return [*options, start][rng.integers(5)]

    return tuple(part(n) for n in shape[: rng.integers(len(shape)) + 1]) if shape else ()


def any_index(rng, world, shape):
    kind = rng.integers(6) if shape else 5
    if kind == 0:
        return rng.uniform(size=shape) < 0.5
    if kind == 1:
        world.indices[:] = rng.integers(-shape[0], shape[0], 3)
        return world.indices
    if kind == 2:
        return tuple(rng.integers(n, size=4) for n in shape)
    return basic_index(rng, shape)


def make_view(world, rng):
    a = world.pick(rng)
    kind = rng.integers(6)
    view = [a.T, a.reshape(-1), a.reshape(a.shape[::-1])][kind] if kind < 3 else None
    world.arrays.append(a[(*basic_index(rng, a.shape), ...)] if view is None else view)


def compute(world, rng):
    a = world.pick(rng)
    world.buffer[:] = rng.uniform(0.5, 1)
    result = np.sin(a) * world.buffer.reshape([1] * a.ndim) + np.mean(world.pick(rng))
    world.arrays.append(result if a.ndim else np.copy(result))


def write(world, rng):
    a = world.pick(rng)
    index = any_index(rng, world, a.shape)
    shape = np.shape(a[index])
    source = world.pick(rng)
    if source.size >= np.prod(shape) and rng.integers(3):
        value = source.reshape(-1)[::-1][: int(np.prod(shape))].reshape(shape)  # it may overlap
    else:
        value = [0.5, np.cos(source).sum() / source.size][rng.integers(2)]
    kind = rng.integers(4)
    if kind == 0:
        a[index] += value
    elif kind == 1:
        a[index] *= value
    else:
        # NumPy itself garbles some overlapping assignments, so the reference works on a copy.
        a[index] = value.copy() if type(value) is np.ndarray else value


def update_whole(world, rng):
    a = world.pick(rng)
    a *= np.cos(a)
    a -= a[::-1] / 2 if a.ndim else 1


def use(world, rng):
    a = world.pick(rng)
    part = a[any_index(rng, world, a.shape)]
    world.loss = world.loss + np.sum(np.sin(part) * part)


class ViewsAndWrites(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.steps = []

    @rule(step=st.sampled_from([make_view, compute, update_whole, use]), seed=SEEDS)
    def act(self, step, seed):
        self.steps.append((step, seed))

    @rule(seed=SEEDS)
    def write_through_a_view(self, seed):
        self.steps += [(make_view, seed), (write, seed + 1)]

    @rule(seed=SEEDS)
    def write_and_use(self, seed):
        self.steps += [(write, seed), (use, seed + 1)]

    def run(self, x):
        world = World(x)
        for step, seed in self.steps:
            step(world, np.random.default_rng(seed))
        return world.loss + sum(np.sum(np.sin(a + k)) for k, a in enumerate(world.arrays))

    def teardown(self):
        direction = np.random.default_rng(1).normal(size=X.shape)

        def slope(f):
            a, b = ((f(X + h * direction) - f(X - h * direction)) / (2 * h) for h in (2e-5, 1e-5))
            return (4 * b - a) / 3

        value, pullback = gr.vjp(self.run, X)
        assert_close(value, self.run(X), 1e-13)
        (gradient,) = pullback(1.0)
        np.testing.assert_allclose(np.sum(gradient * direction), slope(self.run), 1e-6, 1e-7)
        assert_close(pullback(2.0)[0], 2 * gradient)

        curvature = gr.gradient(lambda x: np.sum(gr.gradient(self.run)(x) * direction))
        assert_close(curvature(X), slope(gr.gradient(self.run)), 1e-6)

        assert_close(gr.hvp(self.run)(X, direction), curvature(X), 1e-11)
        for backend in (gr.Forward(), gr.Reverse(), gr.Sparse()):
            pair = gr.jacobian(lambda x: self.run(x) * np.ones(2), backend=backend)(X)
            pair = pair.toarray() if isinstance(backend, gr.Sparse) else pair
            assert_close(pair[1].reshape(X.shape), gradient, 1e-11)
        assert_close(gr.gradient(gr.checkpoint(self.run))(X), gradient)

        for engine in ("numpy", "native"):
            f = gr.prepare(lambda x: (self.run(x), gr.gradient(self.run)(x)), engine=engine)
            f(X[::-1].copy())
            for found, expected in zip(f(X), (value, gradient), strict=True):
                assert_close(found, expected, 1e-11)
        prepared = gr.prepare(curvature, engine="numpy")
        prepared(X[::-1].copy())
        assert_close(prepared(X), curvature(X), 1e-11)


TestViewsAndWrites = ViewsAndWrites.TestCase
TestViewsAndWrites.settings = settings(max_examples=25, stateful_step_count=10)


def _through_real_part(x):
    z = x * (1 + 2j)
    part = z.imag[1:]
    part[0] = x[0] ** 2
    z.real[2] += x[1]
    return np.sum(np.abs(z) ** 2) + part[1]


def _writes_its_argument(x):
    x[0] = x[1] * x[2]
    return np.sum(x**2)


def _sees_a_later_write_through_asarray(x):
    y = x * 1.0
    alias = np.asarray(y)
    y[0] = x[1] ** 2
    return alias[0] * alias[1]


@pytest.mark.parametrize(
    "f", [_through_real_part, _writes_its_argument, _sees_a_later_write_through_asarray]
)
def test_particular_writes(f, engine):
    x = np.array([1.0, 2.0, 3.0])
    expected = central_differences(lambda x: f(x.copy()), x)
    for gradient in (gr.gradient(f), gr.prepare(gr.gradient(f), engine=engine)):
        gradient(x + 1)
        assert_close(gradient(x), expected, 1e-9)
    assert x.tolist() == [1, 2, 3]


def test_layout_decides_whether_a_reshape_sees_a_write(engine):
    def f(x):
        y = x * 2
        y.reshape(-1)[0] = 0
        return y

    prepared = gr.prepare(f, engine=engine)
    for x in (X, np.asfortranarray(X)) * 2:
        assert_close(prepared(x), f(x))


def test_a_write_into_an_outer_levels_array_is_refused():
    def outer(x):
        y = np.zeros_like(x)
        return gr.gradient(lambda w: y.__setitem__(0, w) or w)(1.0)

    with pytest.raises(gr.EscapeError, match="zeros_like"):
        gr.gradient(outer)(np.ones(2))


def _add_twice(z, x):
    np.add.at(z.reshape(1), [0, 0], x[0])
    return z


def _assign_twice(z, x):
    z.reshape(1)[[0, 0]] = x
    return z


def _assign_to_none(z, x):
    z[None][:0] = x[0]
    return z + x[1]


def _pick_from_a_broadcast(z, x):
    repeated = np.broadcast_to(z, (40,))
    part = repeated[:3]
    z[...] = x[0]
    return np.sum(repeated[[0, 1, 2]]) + np.sum(part)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize(
    "use", [_add_twice, _assign_twice, _assign_to_none, _pick_from_a_broadcast]
)
def test_views_of_an_array_with_no_axes(use, backend):
    def f(x):
        return use(np.zeros_like(x, shape=()), x) * x[1]

    x, both = np.array([2.0, 3.0]), gr.value_and_gradient(f, backend=backend)
    for value, gradient in (both(x), gr.prepare(both, engine="numpy")(x)):
        assert value == f(x)
        assert_close(gradient, central_differences(f, x), 1e-9)


def test_part_of_a_read_only_view_is_read_only_after_a_write_to_its_root():
    def f(x):
        y = x * 1.0
        y[0, 0] = 1
        view = y[:]
        view.setflags(write=False)
        view[1:][0] = 2
        return np.sum(y)

    with pytest.raises(ValueError, match="read-only"):
        gr.gradient(f)(X)
