"""A write never reaches a framework's memory, and one that is meant to is refused."""

import dataclasses
import functools

import autograd
import jax
import numpy as np
import pytest
import torch
from c_routines import library
from numpy.testing import assert_allclose, assert_array_equal

import gradrules as gr
from gradrules.bridges import autograd as autograd_bridge
from gradrules.bridges import jax as jax_bridge
from gradrules.bridges import torch as torch_bridge

X = np.array([0.3, 0.7, 1.1])


@pytest.fixture(autouse=True)
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def in_torch(f):
    def gradient(x):
        x = torch.tensor(x, requires_grad=True)
        return torch.autograd.grad(f(x), x)[0].numpy()

    return gradient


WAYS = {
    "jax.grad": (jax_bridge.export, jax.grad),
    "jax.jit": (jax_bridge.export, lambda f: jax.grad(jax.jit(f))),
    "jax.jacfwd": (jax_bridge.export, jax.jacfwd),
    "backward": (torch_bridge.export, in_torch),
    "torch.func": (torch_bridge.export, lambda f: lambda x: torch.func.jacfwd(f)(torch.tensor(x))),
    "autograd": (autograd_bridge.export, autograd.grad),
}
every_way = pytest.mark.parametrize("export, gradient", WAYS.values(), ids=WAYS)


@gr.grad(mutates="y")
def add_twice(x, y=None):
    y = np.zeros(x.shape) if y is None else y
    library().axpy(2.0, x, y, x.size)
    return y, lambda g, gy: (2 * (g if gy is None else gy), gy)


@dataclasses.dataclass
class Scaler:
    k: float

    @gr.grad(mutates="y")
    def __call__(self, y):
        y *= self.k
        return None, lambda g, gy: (None, self.k * gy)


@dataclasses.dataclass
class Filler:
    value: float

    def __call__(self, y):
        y[...] = self.value


@every_way
@pytest.mark.parametrize(
    "call",
    [
        lambda export, x: add_twice(x, x * 1),
        lambda export, x: add_twice(X, y=x * 1),
        lambda export, x: add_twice(x, np.ones(3)),
        lambda export, x: Scaler(2.0)(x * 1),
        lambda export, x: gr.primitive(Filler(2.0), mutates="y")(x * 1),
        lambda export, x: gr.nondifferentiable(add_twice)(x, x * 1),
        lambda export, x: export(add_twice)(x, x * 1),
        lambda export, x: export(functools.partial(add_twice, X))(x * 1),
        lambda export, x: export(Scaler(2.0))(x * 1),
        lambda export, x: export(Scaler(2.0).__call__)(x * 1),
    ],
)
def test_a_declared_write_is_refused(export, gradient, call):
    with pytest.raises(gr.GradRulesError, match=r"writes into y, .* returns y afterwards"):
        gradient(functools.partial(call, export))(X)


@every_way
def test_a_write_inside_an_export_is_followed(export, gradient):
    @export
    def updated(x, y):
        add_twice(x, y)
        return y

    def loss(x):
        y = x**2
        return (updated(x, y) * y).sum()

    assert_allclose(gradient(loss)(X), 4 * X**3 + 6 * X**2)


@every_way
def test_a_call_that_leaves_out_the_mutated_argument(export, gradient):
    assert_allclose(gradient(lambda x: (add_twice(x) * x).sum())(X), 4 * X)


@gr.grad
def square_into(x, out):
    out[...] = np.asarray(x) ** 2
    return x * 1, lambda g: (g, None)


@every_way
def test_an_undeclared_write_into_a_numpy_array_is_refused(export, gradient):
    with pytest.raises(gr.GradRulesError, match="makes that array itself"):
        gradient(lambda x: square_into(x, -np.ones(3)).sum())(X)
    assert_allclose(gradient(export(lambda x: square_into(x, np.zeros(3)).sum()))(X), 1)


@gr.grad
def cube(x):
    """It uses its argument and its cotangent as scratch space, in C."""
    slope = 3 * x**2
    library().cube(x, x, x.size)

    def pullback(g):
        tangent = g * slope
        library().cube(g, g, g.size)
        return (tangent,)

    return x, pullback


@every_way
def test_scratch_space_is_never_the_frameworks(export, gradient):
    def loss(x):  # both terms get one cotangent, and x is read again
        return ((cube(x) + x) * x).sum()

    point = X.copy()
    assert_allclose(gradient(loss)(point), 4 * X**3 + 2 * X)
    assert_array_equal(point, X)


@pytest.mark.parametrize("shape", [(3,), (2, 3), (20, 3), (20, 400)])
@pytest.mark.parametrize("module, array", [(jax, jax.numpy.array), (torch.func, torch.tensor)])
def test_arguments_and_cotangents_stay_as_they_were(module, array, shape):
    point, seed = np.random.default_rng(0).normal(size=(2, *shape))
    x, g = array(point), array(seed)
    f = cube if len(shape) == 1 else module.vmap(cube)
    y, pullback = module.vjp(f, x)
    for _ in range(2):
        assert_allclose(pullback(g)[0], 3 * point**2 * seed)
    assert_allclose(y, point**3)
    assert_array_equal(x, point)
    assert_array_equal(g, seed)


@pytest.mark.parametrize("module, array", [(jax, jax.numpy.array), (torch.func, torch.tensor)])
def test_an_elementwise_function_that_overwrites_a_whole_batch(module, array):
    @gr.primitive
    def product(x, w):
        x, w = np.asarray(x), np.asarray(w)
        y = x * w
        x[...] = w[...] = np.nan
        return y

    gr.scalar_rule(of=product)(lambda y, x, w: (w, x))
    rows = np.random.default_rng(0).normal(size=(20, 3))
    x, w = array(rows), array(X)
    slopes = module.vmap(module.grad(lambda x, w: product(x, w).sum(), 1), (0, None))(x, w)
    assert_allclose(slopes, rows)
    assert_array_equal(x, rows)
    assert_array_equal(w, X)


@pytest.mark.parametrize("module, array", [(jax, jax.numpy.array), (torch.func, torch.tensor)])
def test_a_batch_of_writes(module, array):
    def updated(x, y):
        Scaler(3.0)(y)
        return add_twice(x, y) @ x

    export = jax_bridge.export if module is jax else torch_bridge.export
    rows = np.random.default_rng(0).normal(size=(20, 3))
    x, y = array(rows), array(X)
    slopes = module.vmap(module.grad(export(gr.overdub(updated))), (0, None))(x, y)
    assert_allclose(slopes, 4 * rows + 3 * X)
    assert_array_equal(y, X)
