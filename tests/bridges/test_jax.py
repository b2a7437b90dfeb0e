import pickle
import re
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import gradrules as gr
from gradrules.bridges.jax import Backend, export, rule_from
from gradrules.testing import check_backend

X = np.array([0.3, 0.7, 1.1])


@pytest.fixture(autouse=True)
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def model(xp):
    return lambda x, a: xp.sum(xp.sin(x * a) * x)


def scanned(f):
    return lambda x, a: jax.lax.scan(lambda c, _: (f(x, c), None), a, length=2)[0]


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda f: jax.jit(jax.value_and_grad(f, (0, 1))),
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.jit(jax.jacrev(jax.jacrev(f))),
        lambda f: jax.jit(jax.vmap(jax.grad(f, 1), (0, None))),
        lambda f: jax.grad(lambda x, a: jax.vmap(f, (0, None))(x, a).sum(), (0, 1)),
        lambda f: jax.grad(scanned(f), (0, 1)),
        lambda f: jax.grad(jax.checkpoint(f)),
    ],
)
def test_export_composes(transform):
    found, expected = (transform(f)(X, 0.5) for f in (export(model(np)), model(jnp)))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12), found, expected)


@pytest.mark.parametrize("z", [X, X + 0.4j])
def test_export_containers_keywords_and_complex(z):
    @export
    def f(p, index, *, power, name):
        return {"y": np.abs(p["z"][index]) ** power * p["z"] * p["s"], "n": index + len(name)}

    def g(z, s):
        return f({"z": z, "s": s}, jnp.array(1), power=2, name="ab")["y"]

    check_grads(g, (z, np.array([[1.0], [2.0]])), order=2)
    counted = jax.jit(lambda z, i: f({"z": z, "s": 1.0}, i, power=1, name="ab")["n"])
    assert counted(z, 2) == 4


def test_export_finds_shapes_where_zero_fails():
    f = export(lambda a: np.linalg.cholesky(a)[0, 0])
    assert_allclose(jax.jit(jax.grad(f))(4 * np.eye(2))[0, 0], 0.25)


def test_export_reads_live_state_and_allows_writes():
    scale = np.ones(1)

    def f(x):
        x *= scale
        return np.sum(x)

    gradient = jax.jit(jax.grad(export(f)))
    assert_allclose(gradient(X), 1)
    scale[0] = 2
    assert_allclose(gradient(X), 2)


def test_x64_off():
    jax.config.update("jax_enable_x64", False)
    assert jax.jit(jax.grad(export(model(np))))(X.astype("f"), 0.5).dtype == np.float32
    with pytest.warns(RuntimeWarning, match="x64"):
        export(np.sin)(X)
    with pytest.raises(gr.GradRulesError, match="x64"):
        gr.gradient(imported(np.sin, jnp.sin))(0.3)
    with pytest.raises(gr.GradRulesError, match="x64"):
        gr.gradient(jnp.sum, backend=Backend())(X)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: jax.jit(jax.hessian(f))])
def test_arguments_that_jax_has_rounded_are_told(transform):
    jax.config.update("jax_enable_x64", False)
    f = export(lambda x: np.sum(x**3))
    transform(f)(jnp.asarray(X))
    for x in (X, 0.1):
        with pytest.warns(gr.DerivativeWarning, match="test_jax.py.* has rounded"):
            transform(lambda x: f(2 * x))(x)


def test_an_integer_that_jax_would_wrap():
    jax.config.update("jax_enable_x64", False)
    with pytest.raises(gr.GradRulesError, match="does not fit"):
        export(lambda: np.int64(2**40))()


def test_a_cast_or_a_stopped_result_in_an_imported_rule_is_told():
    with pytest.warns(gr.DerivativeWarning, match="lower precision"):
        gr.gradient(imported(np.sin, lambda x: jnp.sin(x.astype("float32"))))(0.3)
    pair = imported(lambda x: (x, x), lambda x: (x, jax.lax.stop_gradient(x)))
    with pytest.warns(gr.DerivativeWarning, match="derivative of zero"):
        gr.gradient(lambda x: sum(pair(x)))(0.3)


def imported(f, fn):
    @gr.grad_from_rule(rule=rule_from(fn))
    def function(*args, **kwargs):
        return f(*args, **kwargs)

    return function


def test_rule_from_has_every_mode_and_order():
    def written(xp):
        return lambda p, n, k=1.0: {"b": xp.sin(p["x"]) ** n * k * xp.conj(p["z"]), "a": p["x"]}

    def loss(f):
        return lambda x: np.sum(np.abs(f({"x": x, "z": x * 1j + 1}, 2, k=3.0)["b"] + 1j) ** 2)

    found, expected = (
        loss(imported(written(np), jax.jit(written(jnp), static_argnums=1))),
        loss(written(np)),
    )
    for operator in (gr.gradient, gr.hessian, lambda f: gr.gradient(f, backend=gr.Forward())):
        assert_allclose(operator(found)(X), operator(expected)(X), rtol=1e-12)
    prepared = gr.prepare(gr.gradient(found), engine="numpy")
    for x in (X, X + 1):
        assert_allclose(prepared(x), gr.gradient(expected)(x), rtol=1e-12)


def with_backward(backward):
    fn = jax.custom_vjp(lambda x: x**2)
    fn.defvjp(lambda x: (x**2, x), lambda x, g: (backward(x, g),))
    return imported(np.square, fn)


def test_rule_from_a_callback_has_only_the_first_order():
    f = with_backward(lambda x, g: jax.pure_callback(lambda x, g: 3 * x * g, x, x, g))
    assert gr.gradient(f)(2.0) == 6
    assert gr.jvp(f, (2.0,), (1.0,))[1] == 6
    with pytest.raises(gr.NoRuleError):
        gr.hessian(f)(2.0)


def test_rule_from_clipping_has_no_forward_mode():
    f = with_backward(lambda x, g: jnp.clip(g, -0.5, 0.5))
    assert gr.gradient(f)(2.0) == 0.5
    with pytest.raises(gr.NoRuleError, match="linear"):
        gr.jvp(f, (2.0,), (1.0,))


def test_backend():
    check_backend(Backend(), xp=jnp)


def test_prepared_backend_takes_new_constants():
    gradient = gr.prepare(gr.gradient(model(jnp), backend=Backend()), engine="numpy")
    for a in (X, 2 * X):
        assert_allclose(gradient(X, a), gr.gradient(model(np))(X, a), rtol=1e-12)


@pytest.mark.parametrize("name", ["jax", "autograd"])
def test_missing_framework(name):
    code = f"import sys; sys.modules['{name}'] = None; import gradrules.bridges.{name}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"pip install {name}" in error


def test_manual():
    text = (Path(__file__).parents[2] / "docs/bridges.md").read_text().partition("## PyTorch")[0]
    blocks = re.findall(r"```py\n(.*?)```", text, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "manual"})


def test_a_function_that_draws_again_is_told():
    rng = np.random.default_rng(0)

    def noisy(x):
        return (x * rng.normal()).sum()

    value, slope = jax.value_and_grad(export(noisy))(X)
    assert_allclose(slope @ X, value)  # they are of one run
    forward = lambda x: jax.jvp(export(noisy), (x,), (x,))  # noqa: E731
    for gradient in (forward, gr.gradient(noisy, backend=Backend())):
        with pytest.warns(gr.DerivativeWarning, match="another result"):
            gradient(X)


@gr.grad
def softplus(z):
    y = np.logaddexp(0, z)
    return y, lambda g: (g * np.exp(z - y),)


@export
def cube(x):
    return x**3


def test_pickle():
    assert pickle.loads(pickle.dumps(cube)) is cube
    assert jax.grad(pickle.loads(pickle.dumps(export(softplus))))(0.0) == 0.5
    assert jax.grad(pickle.loads(cloudpickle.dumps(export(lambda x: np.sin(x)))))(0.0) == 1


def test_pythons_floats_are_tangents():
    f = export(softplus)
    assert jax.jvp(f, (0.0,), (1.0,))[1] == 0.5
    assert jax.vjp(f, 0.0)[1](1.0) == (0.5,)
    assert jax.linearize(f, 0.0)[1](1.0) == 0.5
    assert jax.linear_transpose(jax.linearize(f, 0.0)[1], 0.0)(1.0) == (0.5,)
    assert jax.jvp(jax.grad(f), (0.0,), (1.0,))[1] == 0.25


@pytest.mark.parametrize(
    "transform, runs",
    [
        (jax.value_and_grad, 1),
        (lambda f: jax.jit(jax.value_and_grad(f)), 1),
        (lambda f: jax.value_and_grad(jax.jit(f)), 1),
        (lambda f: jax.jit(jax.grad(f)), 1),
        (lambda f: jax.jit(jax.grad(lambda x, a: f(x, a) ** 2)), 1),
        (lambda f: jax.jit(lambda x, a: jax.value_and_grad(f)(x, a)[0]), 1),
        (lambda f: jax.jit(jax.value_and_grad(scanned(f))), 2),
        (lambda f: jax.jit(lambda x, a: jax.vmap(jax.value_and_grad(f), (0, None))(x, a)), 3),
    ],
)
def test_value_and_gradient_come_from_one_run(transform, runs):
    calls = []
    ours = transform(export(lambda x, a: (calls.append(None), model(np)(x, a))[1]))
    for x in (X, X + 1):  # the first call may also find the shapes
        calls.clear()
        jax.tree.map(assert_allclose, ours(x, 0.5), transform(model(jnp))(x, 0.5))
    assert len(calls) == runs


def test_a_compiled_pullback_serves_again_and_out_of_order():
    forward = jax.jit(lambda x: jax.vjp(export(np.sin), x)[1])
    first, second = forward(X), forward(2 * X)
    for pullback, x in [(first, X), (second, 2 * X), (first, X)]:
        assert_allclose(pullback(np.ones(3))[0], np.cos(x))


def test_an_unused_result_may_have_an_infinite_slope():
    assert jax.grad(lambda x: export(lambda x: (np.sqrt(x), 2 * x))(x)[1])(0.0) == 2


def test_an_int_at_a_made_up_argument_hides_no_derivative():
    hinge = export(lambda x, edge: max(0, x - edge))
    assert jax.jit(jax.grad(lambda x: x + hinge(x, 1)))(1.5) == 2

    def step(x, _=None):
        return x + hinge(x, 1000), None

    for f in (step, jax.jit(step), lambda x: jax.lax.scan(step, x, length=1)):
        with pytest.raises(Exception, match=r"write 0\.0 for 0"):
            jax.jit(jax.grad(f, has_aux=True))(1500.0)[0].block_until_ready()


def test_a_loops_variable_that_changes_before_the_run_is_told():
    def total(x):
        return sum(export(lambda x: k * x * x)(x) for k in (1.0, 2.0))  # noqa: B023

    assert jax.grad(total)(1.0) == 6
    with pytest.warns(gr.DerivativeWarning, match="test_jax.py.* k was assigned again"):
        jax.jit(jax.grad(total))(1.0).block_until_ready()


def test_a_loops_variable_that_only_a_helper_reads_is_told():
    def total(x):
        def weight():
            return k

        result = 0.0
        for k in (1.0, 2.0):  # noqa: B007
            result += export(lambda x: weight() * x * x)(x)
        return result

    assert jax.grad(total)(1.0) == 6
    with pytest.warns(gr.DerivativeWarning, match="k was assigned again"):
        jax.jit(jax.grad(total))(1.0).block_until_ready()


@pytest.mark.parametrize("zero", [np.int64(0), False])
def test_no_kind_of_integer_at_the_made_up_arguments_hides_a_derivative(zero):
    hinge = export(lambda x: max(zero, x - 1000))
    with pytest.raises(Exception, match=r"write 0\.0 for 0"):
        jax.jit(jax.grad(lambda x: x + hinge(x)))(1500.0).block_until_ready()
