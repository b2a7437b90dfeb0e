"""A rule holds in another framework with no `export`."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import autograd
import jax
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import gradrules as gr


def backward(f):
    def slope(x):
        x = torch.tensor(x, requires_grad=True)
        return torch.autograd.grad(f(x), x)[0]

    return slope


def on_duals(f):
    def slope(x):
        with forward_ad.dual_level():
            y = f(forward_ad.make_dual(torch.tensor(x), torch.tensor(1.0)))
            return forward_ad.unpack_dual(y).tangent

    return slope


SLOPES = {
    "jax.grad": lambda f: lambda x: jax.grad(f)(np.float32(x)),
    "jax.jit": lambda f: lambda x: jax.grad(jax.jit(f))(np.float32(x)),
    "jax.jacfwd": lambda f: lambda x: jax.jacfwd(f)(np.float32(x)),
    "backward": backward,
    "duals": on_duals,
    "torch.func": lambda f: lambda x: torch.func.grad(f)(torch.tensor(x)),
    "torch.vmap": lambda f: backward(lambda x: torch.vmap(f)(x[None]).sum()),
    "autograd": autograd.grad,
}


# Each of these is the identity, and has the slope 3.
@gr.grad
def tripled(x):
    return x * 1, lambda g: (3 * g,)


@gr.grad
def inside(parts):
    return parts["x"][0] * 1, lambda g: ({"x": [3 * g]},)


@gr.grad
def spaced(parts):
    return parts.x * 1, lambda g: (SimpleNamespace(x=3 * g),)


@gr.grad_from_rule(rule=lambda f, x: (f(x), lambda g: (None, 3 * g)))
def imported(x):
    return x * 1


scalar = gr.primitive(lambda x: x * 1)
gr.scalar_rule(of=scalar)(lambda y, x: 3.0)


class Model:
    @gr.grad
    def method(self, x):
        return x * 1, lambda g: (None, 3 * g)


@dataclasses.dataclass
class Holder:
    x: float

    @gr.grad
    def method(self):
        return self.x * 1, lambda g: (Holder(3 * g),)

    def __call__(self, k):
        return self.x * k


def callable_instance(x):
    rule = lambda f, k: (f(k), lambda g: (Holder(3 * g), None))  # noqa: E731
    return gr.grad_from_rule(of=Holder(x), rule=rule)(lambda k: ...)(1)


@gr.primitive
@dataclasses.dataclass
class Point:
    x: float


@gr.grad(of=Point)
def _(x):
    return Point(x), lambda g: (3 * g.x,)


@gr.nondifferentiable
def frozen(*, of):
    return np.array(of[0])


CALLS = [
    tripled,
    imported,
    scalar,
    callable_instance,
    lambda x: tripled(x=x),
    lambda x: inside({"x": [x]}),
    lambda x: Model().method(x),
    lambda x: Holder(x).method(),
    lambda x: Point(x).x,
    lambda x: x * gr.stop_gradient({"x": x + 1})["x"],
    lambda x: x * gr.stop_gradient(SimpleNamespace(x=x + 1)).x,
    lambda x: spaced(SimpleNamespace(x=x)),
    lambda x: x * frozen(of=[x + 1]),
]


@pytest.mark.parametrize("name", SLOPES)
def test_the_rule_is_used(name):
    assert [float(SLOPES[name](f)(2.0)) for f in CALLS] == [3] * len(CALLS)


@pytest.mark.parametrize("name", SLOPES)
def test_a_primitive_with_no_rule_is_an_error(name):
    with pytest.raises(Exception, match="primitive with no rule"):
        float(SLOPES[name](gr.primitive(lambda x: x * x))(2.0))


def test_other_values_go_straight_to_the_function():
    cycle = [1.0]
    cycle.append(cycle)
    same = gr.primitive(lambda x: x)
    for value in (torch.ones(2), jax.numpy.ones(2), cycle, Model()):
        assert same(value) is value
        assert gr.nondifferentiable(lambda x: x)(value) is value


def test_inside_a_backend():
    from gradrules.bridges.torch import Backend

    assert gr.gradient(lambda x: tripled(x) * 2, backend=Backend())(1.0) == 6


def test_what_jax_has_compiled_for_the_bare_function_is_not_used():
    def bare(x):
        return x * 1

    f = gr.primitive(bare)
    gr.scalar_rule(of=f)(lambda y, x: 3.0)
    assert [jax.grad(jax.jit(g))(np.float32(2)) for g in (bare, f)] == [1, 3]


def test_a_container_that_only_jax_knows():
    class Pair:
        def __init__(self, x):
            self.x = x

    jax.tree_util.register_pytree_node(Pair, lambda p: ([p.x], None), lambda _, xs: Pair(*xs))
    assert jax.grad(lambda x: x * gr.stop_gradient(Pair(x)).x)(2.0) == 2
    with pytest.raises(gr.GradRulesError, match="register_container"):
        jax.grad(lambda x: gr.primitive(lambda p: p.x)(Pair(x)))(2.0)


def test_no_framework_is_imported():
    code = (
        "import sys, gradrules as gr; gr.primitive(len)([object()]); gr.stop_gradient(object());"
        "assert not {'jax', 'torch', 'autograd'} & set(sys.modules);"
        "import autograd; assert autograd.grad(lambda x: x * gr.stop_gradient(x))(2.0) == 2;"
        "assert not {'jax', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_named_tuples_of_torch_are_containers():
    first = gr.grad(lambda pair: (pair[0] * 1, lambda g: (type(pair)((7 * g, None)),)))
    assert backward(lambda v: (v * gr.stop_gradient(torch.sort(v)).values).sum())([3.0]) == 3
    assert backward(lambda v: first(v.max(0)))([3.0]) == 7


class Opaque:
    def __init__(self, w):
        self.w = w

    @gr.grad
    def scaled(self, x):
        return self.w * x, lambda g: (None, 7 * g)

    @gr.nondifferentiable
    def square(self):
        return self.w * self.w


@pytest.mark.parametrize("slope", [jax.grad, backward, gr.gradient])
def test_stop_gradient_tells_of_an_object_that_it_cannot_open(slope):
    with pytest.warns(gr.DerivativeWarning, match="test_finding.py.* Opaque apart"):
        slope(lambda w: gr.stop_gradient({"inner": Opaque([Opaque(w)])})["inner"].w[0].w * w)(3.0)
    assert slope(lambda w: gr.stop_gradient(Opaque(2.0)).w * w)(3.0) == 2


@pytest.mark.parametrize("slope", [jax.grad, backward])
def test_a_frameworks_value_in_an_attribute(slope):
    assert slope(lambda w: w * Opaque(w).square())(3.0) == 9
    with pytest.warns(gr.DerivativeWarning, match="test_finding.py.* its rule is not used"):
        slope(lambda w: Opaque(w).scaled(1.0))(3.0)


def test_a_body_that_is_written_in_the_framework_is_explained():
    size = gr.nondifferentiable(lambda x: x.abs())
    with pytest.raises(AttributeError, match="must compute with NumPy"):
        backward(lambda v: v * size(v))(3.0)
