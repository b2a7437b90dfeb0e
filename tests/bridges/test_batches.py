"""A batch gives what a loop would, in few calls where that is sure."""

import itertools
import math

import jax
import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose

import gradrules as gr
from gradrules.bridges import jax as jax_bridge
from gradrules.bridges import torch as torch_bridge

N = 40
X = np.linspace(-2, 3, N)
ROWS = np.random.default_rng(0).normal(size=(N, 3))
A = np.array([[3.0, 1, 0], [1, 4, 1], [0, 2, 5]])


@pytest.fixture(autouse=True)
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def in_jax(f, x, slope=False):
    f = jax_bridge.export(f)
    return np.asarray(jax.vmap(jax.grad(f) if slope else f)(x))


def in_torch(f, x, slope=False):
    f = torch_bridge.export(f)
    return torch.vmap(torch.func.grad(f) if slope else f)(torch.tensor(x)).numpy()


both = pytest.mark.parametrize("mapped", [in_jax, in_torch])


def counted(f):
    def call(x):
        calls.append(None)
        return f(x)

    calls = []
    return call, calls


@gr.grad
def softplus(z):
    y = np.logaddexp(0, z)
    return y, lambda g: (g * np.exp(z - y),)


def written(x):
    y = np.zeros_like(x)
    y[1:] = x[:-1] ** 2
    y[0] += x[2]
    return y @ x


VECTORISABLE = {
    "a rule": (softplus, X),
    "a special function": (lambda x: scipy.special.erf(x) * x, X),
    "a branch": (lambda x: x**2 if x > 0.3 else np.sin(x), X),
    "a dropped NaN": (lambda x: np.where(x > 0, np.sqrt(x), 0.0), X),
    "the mean of a scalar": (lambda x: x**2 - np.mean(x) / np.size(x), X),
    "reductions": (lambda x: np.sum(np.cumsum(x - x.mean()) ** 2) / np.linalg.norm(x), ROWS),
    "the largest": (lambda x: np.max(x) * x[0], ROWS),
    "matrices": (lambda x: np.linalg.solve(A, x) @ (A @ x[::-1]), ROWS),
    "writes": (written, ROWS),
}


@both
@pytest.mark.parametrize("name", VECTORISABLE)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_few_calls_give_what_a_loop_does(mapped, name):
    f, x = VECTORISABLE[name]
    call, calls = counted(f)
    assert_allclose(mapped(call, x), [f(row) for row in x], rtol=1e-12)
    assert len(calls) <= 6  # for each of two branches: a run, a trace and a check
    assert_allclose(mapped(call, x, slope=True), [gr.gradient(f)(row) for row in x], rtol=1e-12)
    assert len(calls) <= 18


def ruled(function, slope, **options):
    f = gr.primitive(function)
    gr.scalar_rule(of=f, **options)(slope)
    return f


@both
def test_a_scalar_rule_sends_the_batch_to_code_that_cannot_be_followed(mapped):
    call, calls = counted(lambda x: np.sin(np.asarray(x, float)))
    f = ruled(call, lambda y, x: np.cos(np.asarray(x, float)))
    assert_allclose(mapped(lambda x: f(x) ** 2, X, slope=True), np.sin(2 * X))
    assert len(calls) <= 12  # for value and slope each: a run, a trace, the batch, three checks


@both
@pytest.mark.parametrize(
    "function",
    [
        lambda x: math.sin(x),  # a rule for math.sin itself would outlive the test
        lambda x: np.cumsum(x).reshape(np.shape(x)),
        lambda x: x - np.mean(x),
        lambda x: np.sum(x * np.ones(N)),
    ],
)
def test_a_scalar_rule_whose_function_takes_only_scalars(mapped, function):
    f = ruled(function, lambda y, x: math.cos(x))
    assert_allclose(mapped(f, X), [function(x) for x in X])
    assert_allclose(mapped(f, X, slope=True), np.cos(X))


@both
def test_a_scalar_rule_whose_function_is_right_only_at_the_ends_of_a_batch(mapped):
    f, x = ruled(lambda x: x / np.max(np.abs(x)), lambda y, x: 0.0), np.linspace(-2, 2, N)
    assert_allclose(mapped(f, x), np.sign(x))


@both
def test_a_rule_that_cannot_be_followed_is_not_trusted_with_a_batch(mapped):
    @gr.grad
    def f(x):  # on a batch, only the middle would be wrong
        plain = np.array(x, float)
        return np.where(abs(plain) < 0.1, plain.max(), plain), lambda g: (g,)

    assert_allclose(mapped(f, X), X)


def counter():
    n = 0

    def f(x):
        nonlocal n
        n += 1
        return x * (n > 20)

    return f


def running_maximum():
    best = [0.5]

    def f(x):
        if x > best[0]:
            best[0] = float(x)
        return best[0] - x

    return f


def previous():
    last = np.zeros(1)

    def f(x):
        y = x + last[0]
        last[0] = max(x, 0)
        return y

    return f


def rare_draws():
    rng = np.random.default_rng(1)
    return lambda x: x + (rng.random() < 0.2)


def global_draws():
    np.random.seed(0)
    return lambda x: x + (np.random.random() < 0.2)


def iterator():
    numbers = itertools.count()
    return lambda x: x + (next(numbers) > 20)


def in_a_rule():
    n = [0]

    def function(x):
        n[0] += 1
        return x * (n[0] > 20)

    return ruled(function, lambda y, x: 1.0)


def overdubbed():
    return gr.overdub(counter())


def checkpointed():
    return gr.checkpoint(counter())


def attribute():
    class Filter:
        def __call__(self, x):
            self.y = getattr(self, "y", 0.0) / 2 + x
            return self.y

    return Filter()


@both
@pytest.mark.parametrize(
    "make",
    [
        counter,
        running_maximum,
        previous,
        rare_draws,
        global_draws,
        iterator,
        in_a_rule,
        attribute,
        overdubbed,
        checkpointed,
    ],
)
def test_state_goes_from_member_to_member(mapped, make):
    x = np.concatenate([X, X / 2])
    expected = list(map(make(), x))
    assert_allclose(mapped(make(), x), expected)


@both
def test_a_tally_or_a_cache_is_no_state(mapped):
    tally, cache = {"calls": 0}, {}

    def f(x):
        tally["calls"] += 1
        return x * cache.setdefault("scale", 2.0)

    assert_allclose(mapped(f, X), 2 * X)
    assert tally["calls"] <= 3


def test_a_compiled_batch_reads_what_has_changed():
    limit, slopes = np.array([2.0]), {"right": 1.0}
    clipped = ruled(lambda x: x * 1.0, lambda y, x: np.where(x > limit[0], slopes["right"], 0.0))
    gradient = jax.jit(jax.vmap(jax.grad(jax_bridge.export(clipped))))
    for limit[0], slopes["right"] in [(2, 1.0), (2, 1.0), (1, 1.0), (1, 3.0)]:
        assert_allclose(gradient(X), slopes["right"] * (X > limit[0]))


@both
def test_one_members_error_or_warning_is_kept(mapped):
    def checked(x):
        if x > 2.9:
            raise OverflowError("too large")
        return x

    with pytest.raises(OverflowError):
        mapped(checked, X)
    with pytest.warns(gr.DerivativeWarning, match="test_batches.py"):
        mapped(lambda x: x if x > 3.0 else 2 * x - 3, X, slope=True)
    with pytest.raises(gr.GradRulesError, match="shapes"):
        mapped(lambda x: x[x > 0], ROWS)


def test_a_jacobian_runs_the_function_once_or_twice():
    f, calls = counted(lambda x: np.cumsum(softplus(x)))
    expected = np.tril(np.ones((N, N))) * scipy.special.expit(X)
    for name, most in [("jacrev", 1), ("jacfwd", 2)]:
        for find in (
            lambda name: getattr(jax, name)(jax_bridge.export(f))(X),
            lambda name: getattr(torch.func, name)(torch_bridge.export(f))(torch.tensor(X)),
        ):
            calls.clear()
            assert_allclose(find(name), expected)
            assert len(calls) <= most


@pytest.mark.parametrize(
    "transform",
    [
        lambda m, f: m.vmap(m.jacrev(f, 1), (0, None)),
        lambda m, f: m.vmap(m.jacfwd(m.jacrev(f)), (0, None)),
        lambda m, f: m.grad(lambda x, w: (m.vmap(f, (0, None))(x, w) ** 2).sum(), 1),
        lambda m, f: lambda x, w: m.vmap(m.vmap(f, (0, None)), (None, 0))(x, x * w),
    ],
)
def test_nested_batches(transform):
    def model(xp):
        return lambda x, w: xp.sin(x * w) * (x @ w)

    expected = transform(jax, model(jax.numpy))(ROWS, A[1])
    assert_allclose(jax.jit(transform(jax, jax_bridge.export(model(np))))(ROWS, A[1]), expected)
    found = transform(torch.func, torch_bridge.export(model(np)))
    assert_allclose(found(torch.tensor(ROWS), torch.tensor(A[1])), expected)


@both
def test_single_precision(mapped):
    found = mapped(lambda x: softplus(x * 2.0), X.astype("f"), slope=True)
    assert found.dtype == np.float32
    assert_allclose(found, 2 * scipy.special.expit(2 * X), rtol=1e-5)


ONE_POSITIVE = np.where(np.arange(12) == 3, 0.5, -1.0)


@pytest.mark.parametrize("f", [lambda x: (max(0, x), 3 * x), lambda x: (max(0, x),)])
def test_members_that_return_an_int_where_others_return_a_float(f):
    def in_jax(w):
        return jax.vmap(jax_bridge.export(f))(w)[0]

    assert_allclose(jax.grad(lambda w: in_jax(w).sum())(ONE_POSITIVE), ONE_POSITIVE > 0)
    assert_allclose(jax.jvp(in_jax, (ONE_POSITIVE,), (np.ones(12),))[1], ONE_POSITIVE > 0)
    w = torch.tensor(ONE_POSITIVE, requires_grad=True)
    torch.vmap(torch_bridge.export(f))(w)[0].sum().backward()
    assert_allclose(w.grad, ONE_POSITIVE > 0)


def test_a_partial_that_branches_for_the_whole_array():
    huber = gr.primitive(lambda x: np.where(np.abs(x) <= 1, x * x / 2, np.abs(x) - 0.5))
    gr.scalar_rule(of=huber)(lambda y, x: x if np.all(np.abs(x) <= 1) else np.sign(x))
    z = np.where(np.arange(20) == 3, 0.5, 2.0)
    assert_allclose(jax.vmap(jax.grad(huber))(z), np.clip(z, -1, 1))


def test_a_primitive_whose_dtype_comes_from_its_first_element():
    inner = np.vectorize(lambda x: 0 if x < 0 else x * x)
    ramp = gr.primitive(lambda x: inner(x))
    gr.scalar_rule(of=ramp)(lambda y, x: 2 * np.maximum(x, 0))
    assert_allclose(jax.vmap(ramp)(ONE_POSITIVE), np.maximum(ONE_POSITIVE, 0) ** 2)


def test_each_member_draws_from_a_generator_of_its_own():
    noisy = jax_bridge.export(lambda x: x * np.random.default_rng().normal())
    assert len(set(jax.vmap(noisy)(np.array([0.0] + [1.0] * 19)).tolist())) == 20


def test_a_first_member_of_zero_hides_no_unseen_factor(tmp_path):
    path, grid = tmp_path / "factor", np.linspace(0, 1, 20)
    f = jax.jit(jax.vmap(jax_bridge.export(lambda x: x * float(path.read_text()))))
    for factor in (2, 3):
        path.write_text(str(factor))
        assert_allclose(f(grid), factor * grid)


def test_a_running_total_keeps_no_traced_value():
    class Counted:
        def __init__(self):
            self.total = 0.0

        def __call__(self, x):
            self.total += x
            return x * x

    f = Counted()
    jax.vmap(jax_bridge.export(f))(np.ones(20))
    assert type(f.total) is np.float64
