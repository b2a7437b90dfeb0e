import dataclasses

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import defvjp, primitive
from autograd.test_util import check_grads
from numpy.testing import assert_allclose

import gradrules as gr
from gradrules.bridges.autograd import Backend, export, rule_from
from gradrules.testing import check_backend

X = np.array([0.3, 0.7, 1.1])


@pytest.mark.parametrize("z", [X, X + 0.4j])
def test_export_passes_autograds_checker(z):
    @export
    def f(p, index, *, scale):
        return np.abs(p[0][index]) * p[0] * p[1] * scale, index + 1, "text"

    def g(p):
        y, n, text = f(p, 1, scale=p[1] ** 2)
        assert (n, text) == (2, "text")
        return y

    check_grads(g, modes=["fwd", "rev"], order=2)((z, np.array([[1.0], [2.0]])))


def test_export_keeps_rules_and_float32():
    @gr.grad
    def f(x):
        return np.sum(x**2), lambda g: (3 * g * x,)

    gradient = autograd.grad(export(f))(X.astype("f"))
    assert gradient.dtype == np.float32
    assert_allclose(gradient, 3 * X, rtol=1e-6)
    assert_allclose(autograd.hessian(export(f))(X), 3 * np.eye(3))


def test_rule_from_a_primitive_with_one_vjp():
    @primitive
    def theirs(x, a):
        return a * np.sin(x)

    defvjp(theirs, lambda y, x, a: lambda g: g * a * np.cos(x))

    @gr.grad_from_rule(of=theirs, rule=rule_from(theirs))
    def f(x, a): ...

    assert_allclose(gr.gradient(f)(0.3, 2.0), 2 * np.cos(0.3))
    assert_allclose(gr.jvp(f, (X, 2.0), (X, None))[1], 2 * X * np.cos(X))
    with pytest.raises(gr.NoRuleError):
        gr.gradient(f, 1)(0.3, 2.0)


def test_rule_from_complex_and_second_order():
    @gr.grad_from_rule(rule=rule_from(lambda z: anp.sum(anp.abs(z) ** 2 * anp.real(z))))
    def f(z):
        return np.sum(np.abs(z) ** 2 * np.real(z))

    assert_allclose(gr.gradient(f)(1 + 2j), 7 + 4j)
    assert_allclose(gr.hessian(f)(X), np.diag(6 * X))


def test_backend():
    check_backend(Backend(), xp=anp)


def test_prepared_backend_keeps_each_turn_of_a_loop():
    def total(x, a):
        result = 0.0
        for k in (1, 2):
            result += gr.gradient(lambda x: a * anp.sin(k * x), backend=Backend())(x)  # noqa: B023
        return result

    prepared = gr.prepare(total, engine="numpy")
    for x, a in ((0.3, 1.0), (0.4, 2.0)):
        assert_allclose(prepared(x, a), a * (np.cos(x) + 2 * np.cos(2 * x)))


@pytest.mark.parametrize("outer", [Backend(), gr.Forward()])
def test_backend_in_second_order(outer):
    hessian = gr.hessian(lambda x: anp.sum(x**3), backend=gr.SecondOrder(outer, Backend()))
    assert_allclose(hessian(X), np.diag(6 * X))


def test_a_tracked_field_is_an_error():
    @dataclasses.dataclass
    class Scale:
        k: float

        def __call__(self, x):
            return self.k * x

    rule = rule_from(lambda x: 2 * x)

    def scaled(k, v):
        return gr.grad_from_rule(of=Scale(k), rule=rule)(lambda x: ...)(v)

    assert gr.gradient(scaled, 1)(2.0, 3.0) == 2
    with pytest.raises(gr.NoRuleError, match="fields"):
        gr.gradient(scaled)(2.0, 3.0)


def test_a_function_that_draws_again_is_told():
    rng = np.random.default_rng(0)

    def noisy(x):
        return (x * rng.normal()).sum()

    for gradient in (autograd.grad(export(noisy)), gr.gradient(noisy, backend=Backend())):
        with pytest.warns(gr.DerivativeWarning, match="another result"):
            gradient(X)
