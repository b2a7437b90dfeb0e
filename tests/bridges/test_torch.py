import pickle
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import gradrules as gr
from gradrules.bridges.torch import Backend, export, rule_from
from gradrules.testing import check_backend

X = np.array([0.3, -0.8, 1.1])


def tensor(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_export_passes_torchs_checks(dtype):
    @export
    def f(p, index, mode, *, scale):
        y = np.sin(p["a"]) * np.conj(p["b"]) * scale
        return {"y": y[index, ::-1], "norm": np.sum(np.abs(y) ** 2), "n": len(mode), "mode": mode}

    def call(a, b, scale):
        result = f({"a": a, "b": b}, torch.tensor([1, 0]), "ab", scale=scale)
        assert (result["n"].item(), result["mode"]) == (2, "ab")
        return result["y"], result["norm"]

    args = tensor(2, 1, dtype=dtype), tensor(2, dtype=dtype), tensor()
    assert gradcheck(call, args, check_forward_ad=True)
    assert gradgradcheck(call, args, check_fwd_over_rev=True)


TRANSFORMS = {
    "grad": func.grad,
    "hessian": func.hessian,
    "forward twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "reverse twice": lambda f: func.jacrev(func.jacrev(f)),
    "third order": lambda f: func.jacfwd(func.jacrev(func.jacfwd(f))),
    "vmap of grad": lambda f: lambda x: func.vmap(func.grad(f), 1)(torch.outer(x, x[:2])),
    "grad of vmap": lambda f: func.grad(lambda x: func.vmap(f)(torch.outer(x, x)).prod()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_export_under_torch_func(name):
    ours = export(lambda x, y: (np.sum(np.sin(x) * y), np.argmax(x)))
    found = TRANSFORMS[name](lambda x: ours(x, x[0])[0] ** 2)(torch.tensor(X))
    expected = TRANSFORMS[name](lambda x: (torch.sin(x) * x[0]).sum() ** 2)(torch.tensor(X))
    torch.testing.assert_close(found, expected)


def test_export_runs_a_rule_once_and_keeps_float32():
    calls = []

    @gr.grad
    def f(x):
        calls.append(x)
        return x**2, lambda g: (3 * g,)

    x = tensor(3, dtype=torch.float32)
    y = export(f)(x)
    y.sum().backward()
    assert (len(calls), y.dtype, y.device) == (1, torch.float32, x.device)
    assert x.grad.tolist() == [3, 3, 3]


def test_export_refuses_what_it_cannot_do():
    @gr.grad
    def f(x):
        slope = np.cos(float(x))
        return np.sin(x), lambda g: (g * slope,)

    x = tensor()
    (slope,) = torch.autograd.grad(export(f)(x), x, create_graph=True)
    with pytest.raises(gr.NoRuleError, match="first derivative"):
        slope.backward()
    with pytest.raises(gr.GradRulesError, match="bfloat16"):
        export(f)(x.bfloat16())
    with pytest.raises(gr.GradRulesError, match="jacrev"):
        torch.autograd.functional.jacobian(export(np.sin), tensor(2), vectorize=True)


def test_export_keeps_a_constant_that_is_overwritten():
    x, weights = tensor(2), np.ones(2)
    y = export(lambda x, w: np.sum(w * x**2))(x, weights)
    weights[:] = 5
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [2, 2]


def imported(fn, f=np.sin):
    return gr.grad_from_rule(rule=rule_from(fn))(lambda *args, **kwargs: f(*args, **kwargs))


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize("x", [X, X.astype(np.float32), X + 0.5j])
def test_rule_from_matches_the_built_in_rules(x, backend):
    def model(xp, p, n, *, k):
        return xp.sin(p["x"]) ** n * p["a"] * k, xp.argmax(abs(p["x"]))

    def derivative(f):
        def loss(x, a):
            return np.sum(np.abs(f({"x": x, "a": a}, 2, k=1.5)[0] + 1j))

        return gr.gradient(loss, (0, 1), backend=backend)

    ours = derivative(imported(partial(model, torch), partial(model, np)))
    theirs = derivative(partial(model, np))
    prepared = gr.prepare(ours, engine="numpy")
    for run, point in [(ours, x), (prepared, x), (prepared, 2 * x)]:
        for found, expected in zip(run(point, 0.7), theirs(point, 0.7), strict=True):
            assert found.dtype == expected.dtype
            assert_allclose(found, expected, rtol=1e4 * np.finfo(x.dtype).eps)


def sine(backward):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.slope = x.cos()
        return torch.tensor(np.sin(x.detach().numpy()))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return imported(type("Sine", (torch.autograd.Function,), methods))


def in_torch(ctx, g):
    return g * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize("x", [0.0, 1e-17, 0.4, np.pi / 2, 300.0])
def test_higher_orders_of_a_function_class(x):
    second = gr.gradient(gr.gradient(sine(in_torch)))
    assert second(x) == pytest.approx(-np.sin(x))
    assert gr.gradient(second)(x) == pytest.approx(-np.cos(x))


@pytest.mark.parametrize(
    "backward",
    [
        torch.autograd.function.once_differentiable(in_torch),
        lambda ctx, g: torch.tensor(g.detach().numpy() * ctx.slope.numpy()),
        lambda ctx, g: torch.tensor(g.numpy() * ctx.slope.numpy()),
        lambda ctx, g: g * ctx.slope,
    ],
)
def test_a_missing_order_is_an_error(backward):
    f = sine(backward)
    for backend in (gr.Reverse(), gr.Forward()):
        assert_allclose(gr.jacobian(f, backend=backend)(X), np.diag(np.cos(X)))
        for x in (X, X.astype(np.float32)):
            with pytest.raises(gr.NoRuleError):
                gr.hessian(lambda x: np.sum(f(x)), backend=backend)(x)


def test_a_detached_result_is_an_error():
    with pytest.raises(gr.NoRuleError, match="does not require grad"):
        gr.gradient(imported(lambda x: x.detach().sin()))(1.0)


def test_an_unused_argument_and_a_repeated_one():
    first = imported(lambda a, b: a**2, lambda a, b: a**2)
    assert gr.gradient(first, (0, 1))(3.0, 1.0) == (6, 0)
    product = imported(torch.mul, np.multiply)
    assert gr.hessian(lambda x: product(x, x))(3.0) == 2


def test_backend():
    check_backend(Backend(), xp=torch)


def test_missing_framework():
    code = "import sys; sys.modules['torch'] = None; import gradrules.bridges.torch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install torch" in result.stderr


def test_manual():
    text = (Path(__file__).parents[2] / "docs/bridges.md").read_text()
    blocks = re.findall(r"```py\n(.*?)```", text.split("## PyTorch\n")[1].split("\n## ")[0], re.S)
    assert blocks
    exec("\n".join(blocks), {})


def test_backend_tells_a_lost_derivative_from_a_constant():
    assert gr.gradient(lambda x: torch.tensor(2.0), backend=Backend())(1.0) == 0
    with pytest.raises(gr.NoRuleError, match="not require grad"):
        gr.gradient(lambda x: torch.tensor(np.sin(x.item())), backend=Backend())(1.0)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize(
    "fn, f",
    [
        (lambda x: (x * x, x.detach().sin()), lambda x: (x * x, np.sin(x))),
        (lambda x: torch.stack([x[0] * x[2], x[1].detach()]), lambda x: x[:2] * [x[2], 1]),
    ],
)
def test_a_part_that_is_detached_is_told(fn, f, backend):
    gradient = gr.gradient(lambda x: sum(map(np.sum, imported(fn, f)(x))), backend=backend)
    prepared = gr.prepare(gradient, engine="numpy")
    for run in (gradient, prepared, prepared):
        with pytest.warns(gr.DerivativeWarning, match="test_torch.py.* derivative of zero"):
            run(X)


def test_an_argument_that_is_detached_is_told_only_if_tracked():
    f = imported(lambda a, b: a * b.detach(), np.multiply)
    assert gr.gradient(f)(2.0, 3.0) == 3
    with pytest.warns(gr.DerivativeWarning, match="derivative of zero"):
        gr.gradient(f, 1)(2.0, 3.0)


def test_true_zeros_and_unused_results_are_not_told():
    x = np.array([0.0, 0.0, -1.0, 2.0, 800.0])
    for fn, f, slopes in [
        (torch.relu, lambda x: np.maximum(x, 0), [0, 0, 0, 1, 1]),
        (torch.abs, np.abs, [0, 0, -1, 1, 1]),
        (torch.floor, np.floor, [0] * 5),
        (lambda x: x**3, lambda x: x**3, 3 * x**2),
        (torch.tanh, np.tanh, 1 - np.tanh(x) ** 2),
    ]:
        ours = imported(fn, f)
        assert_allclose(gr.vjp(ours, x)[1](np.ones(5))[0], slopes)
    pair = imported(lambda x: (x, x.detach()), lambda x: (x, x))
    assert gr.gradient(lambda x: pair(x)[0])(2.0) == 1


@pytest.mark.parametrize(
    "fn", [lambda x: x.float().sin(), lambda x: (x * 1.1 / 1.1).float().sin().double()]
)
def test_a_cast_to_single_precision_is_told(fn):
    f = imported(fn)
    gradient = gr.gradient(lambda x: np.sum(f(x)))
    assert_allclose(gradient(X.astype("f")), np.cos(X), rtol=1e-6)
    for _ in range(2):
        with pytest.warns(gr.DerivativeWarning, match="lower precision"):
            gradient(X)


def test_a_function_that_draws_again_is_told():
    def noisy(x):
        return torch.sum(x**2 * torch.rand(3, dtype=x.dtype))

    for gradient in (gr.gradient(noisy, backend=Backend()), gr.gradient(imported(noisy, np.sum))):
        with pytest.warns(gr.DerivativeWarning, match="another result"):
            gradient(X)
    rng = np.random.default_rng(0)
    with pytest.warns(gr.DerivativeWarning, match="another result"):
        func.jacfwd(export(lambda x: x * rng.normal()))(torch.tensor(X))


@gr.grad
def steep(x):
    return np.sin(x), lambda g: (3 * g * np.cos(x),)


def test_pickle():
    x = torch.tensor(X, requires_grad=True)
    pickle.loads(pickle.dumps(export(steep)))(x).sum().backward()
    assert_allclose(x.grad, 3 * np.cos(X))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("f", [export(steep), steep], ids=["exported", "bare"])
@pytest.mark.filterwarnings("error:Dynamo")
def test_compile(f, backend):
    torch.compiler.reset()

    def loss(x):
        return (f(2 * x) + x).sum()

    def step(x):
        loss(x).backward()
        return x.grad

    compiled = partial(torch.compile, backend=backend)
    ways = [lambda x, g=compiled(loss): torch.autograd.grad(g(x), x)[0]]  # noqa: B008
    if backend != "inductor":
        ways.append(compiled(step))
        x = torch.tensor(X, requires_grad=True)
        assert_allclose(torch.autograd.grad(compiled(f)(x).sum(), x)[0], 3 * np.cos(X))
    if backend != "eager":  # which fails at any graph break inside `func.grad`
        ways.append(compiled(func.grad(loss)))
    for way in ways:
        for x in (X, X + 1):
            found = way(torch.tensor(x, requires_grad=True))
            assert_allclose(found.detach(), 6 * np.cos(2 * x) + 1)


def exported_program(f, x):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: f(x)})
    return torch.export.export(module(), (x,))


@pytest.mark.parametrize(
    "record",
    [
        func.linearize,
        torch.jit.trace,
        exported_program,
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, tracing_mode="fake")(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: torch.fx.symbolic_trace(f),
    ],
)
@pytest.mark.parametrize("f", [export(steep), steep], ids=["exported", "bare"])
def test_a_graph_that_would_hold_a_constant_is_refused(record, f):
    with pytest.raises(gr.NoRuleError, match="as a constant"):
        record(lambda x: f(2 * x), torch.tensor(X))


def test_value_and_gradient_come_from_one_run():
    calls = []
    f = export(lambda x: (calls.append(None), np.sum(x**2))[1])
    slope, value = func.grad_and_value(f)(torch.tensor(X))
    assert_allclose([*slope, value], [*2 * X, X @ X])
    assert len(calls) == 1
