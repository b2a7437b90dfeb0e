"""`vmap` against a loop over the members."""

import contextlib
import dataclasses
import functools
import math
import pickle
import queue
import types
import warnings
from random import SystemRandom

import numpy as np
import pytest
from numpy.random import PCG64
from numpy.random import default_rng as new_generator
from rules.test_table import CASES, Problem

import gradrules as gr
from gradrules.core.containers import flatten_data
from gradrules.operators import vmap as mapping

N = 12
XS = np.random.default_rng(0).normal(size=(N, 3))
W = np.array([0.3, -0.8, 1.1])


def looped(f, *stacks):
    results = [flatten_data(f(*member)) for member in zip(*stacks, strict=True)]
    return results[0][1].build(map(np.stack, zip(*[leaves for leaves, _ in results], strict=True)))


def assert_same(found, expected):
    (found, structure), (expected, wanted) = flatten_data(found), flatten_data(expected)
    assert structure == wanted
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11)


@pytest.fixture
def alone(monkeypatch):
    """The members that have run by themselves."""
    found, run = [], mapping._alone
    monkeypatch.setattr(mapping, "_alone", lambda *args: found.append(args[-1]) or run(*args))
    return found


def test_the_table_of_rules():
    rng = np.random.default_rng(1)
    for name in rng.permutation(sorted(CASES))[:100]:
        check_case(name, rng)


def check_case(name, rng):
    problem = Problem(name, CASES[name].complex and rng.random() < 0.25)
    stacks = [np.stack(x) for x in zip(*[problem.point() for _ in range(3)], strict=True)]
    axes = [0 if i == 0 or rng.random() < 0.7 else None for i in rng.permutation(len(stacks))]
    stacks = [x if axis == 0 else x[[0, 0, 0]] for x, axis in zip(stacks, axes, strict=True)]
    given = [x if axis == 0 else x[0] for x, axis in zip(stacks, axes, strict=True)]
    everything = tuple(range(len(stacks)))

    def f(*x):
        return problem.floats(problem.f(x))

    def total(ys):
        return sum(np.sum(np.sin(np.real(y))) for y in ys) + 0.0

    try:
        expected = looped(f, *stacks)
    except ValueError:  # the shape depends on the values
        return
    assert_same(gr.vmap(f, axes)(*given), expected)
    slope = gr.gradient(lambda *x: total(f(*x)), everything)
    assert_same(gr.vmap(slope, axes)(*given), slopes := looped(slope, *stacks))
    summed = tuple(g if axis == 0 else g.sum(0) for g, axis in zip(slopes, axes, strict=True))
    assert_same(gr.gradient(lambda *x: total(gr.vmap(f, axes)(*x)), everything)(*given), summed)


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    b: float


def test_axes_and_containers():
    def f(layer, data, *, scale):
        return {"y": scale * (layer.w @ data["x"] + layer.b) * data["x"], "rest": (layer.w, None)}

    mapped = gr.vmap(f, (Layer(None, 0), {"x": -1}), {"rest": None, "y": -1})
    found = mapped(Layer(W, XS[:, 0]), {"x": XS.T}, scale=XS[:, 1])
    assert_same(found["y"], XS[:, 1] * (XS @ W + XS[:, 0]) * XS.T)
    assert_same(found["rest"][0], W)
    assert found["rest"][1] is None
    assert not np.shares_memory(gr.vmap(lambda x: x)(XS), XS)
    assert_same(gr.vmap(lambda x: 2.0)(XS), np.full(N, 2.0))
    assert_same(pickle.loads(pickle.dumps(gr.vmap(np.sum)))(XS), XS.sum(1))


@pytest.mark.parametrize("size", [0, 1])
def test_few_members(size):
    def f(a, x):
        return np.linalg.solve(a, x) if x[0] > 0 else math.erf(x[0]) * x

    a = np.eye(3) + np.zeros((size, 3, 3))
    assert gr.vmap(f, out_axes=1)(a, XS[:size]).shape == (3, size)
    assert gr.vmap(np.linalg.inv)(a).shape == (size, 3, 3)
    assert gr.prepare(gr.vmap(gr.gradient(np.prod)), engine="numpy")(XS[:size]).shape == (size, 3)
    assert_same(
        gr.gradient(lambda w: np.sum(gr.vmap(lambda x: w @ x)(XS[:size])))(W), XS[:size].sum(0)
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gr.vmap(np.add)(XS, XS[1:]), r"args\[0\] has 12 and that of args\[1\] has 11"),
        (lambda: gr.vmap(np.add, (0,))(XS, XS), "2 positional arguments"),
        (lambda: gr.vmap(np.add)(XS, 1.0), r"args\[1\], which has 0 dimensions"),
        (lambda: gr.vmap(np.sin, None)(XS), "no array to map"),
        (lambda: gr.vmap(np.sin, "0"), "must be an int"),
        (lambda: gr.vmap(len, ({"a": 0},))({"b": XS}), "dict with the parts"),
        (lambda: gr.vmap(np.sin, ((0, 0),))(XS), "no container"),
        (lambda: gr.vmap(np.sum)(XS, axis="a"), "always mapped"),
        (lambda: gr.vmap(np.sin, 0, 2)(XS), "out_axes gives the axis 2"),
        (lambda: gr.vmap(np.sin, 0, None)(XS), "differs between members"),
        (lambda: gr.vmap(lambda x: x[x > 0])(XS), "in one member and"),
        (lambda: gr.vmap(lambda x: x if x[0] > 0 else (x,))(XS), "different containers"),
    ],
)
def test_errors(call, words):
    with pytest.raises(gr.GradRulesError, match=words):
        call()


@gr.grad
def softplus(z):
    y = np.logaddexp(0, z)
    return y, lambda g: (2 * g * np.exp(z - y),)  # not the true slope, to show that it is used


erf, cube = gr.primitive(math.erf), gr.primitive(lambda x: x**3)
gr.scalar_rule(of=erf)(lambda y, x: 2 / math.sqrt(math.pi) * np.exp(-x * x))
gr.scalar_rule(of=cube)(lambda y, x: 3 * x * x)


def smooth(w, x):
    return np.tanh(w @ x) * np.linalg.solve(np.outer(x, x) + np.eye(3), w)[0]


def stopped(w, x):
    return np.sum(gr.stop_gradient(w * x) * w**2)


def masked_root(w, x):
    with np.errstate(invalid="ignore"):
        return np.sum(np.where(w * x > 0, np.sqrt(w * x), 0))


@gr.overdub  # NumPy tells no one when a plain array is indexed
def own_indices(w, x):
    y, order = np.outer(w, x), np.argsort(x)
    y[:, np.argmax(x)] *= 3
    y[order[:2], 0] = w[:2] ** 2
    return np.sum(y[..., order] ** 2 * W) + w[np.argmin(x)] + y[order, None, 1][0, 0]


def ruled(w, x):
    return np.sum(softplus(w * x)) * erf(w @ x) + cube(w[0] * x[0])


def checkpointed(w, x):
    return gr.checkpoint(lambda v: np.sum(np.sin(v * x)))(w) ** 2


def branching(w, x):
    if w @ x > 0:
        return np.sum(w * x) ** 2
    return np.sin(w[0] * x[1])


def halving(w, x):
    y = np.exp(w @ x)
    while y > 0.3:
        y = y * w[0]
    return y


def selecting(w, x):
    return np.sum((w * x)[x > 0] ** 2)


def catching(w, x):
    try:
        return np.sum(np.linalg.cholesky(np.diag(w * w + 0.05 * x)))
    except np.linalg.LinAlgError:
        return w @ x


@gr.overdub
def filling(w, x):
    y = np.zeros(3)
    for i in range(3):
        y[i] = math.exp(w[i] * x[i])
    return y @ W


BATCHED = [smooth, stopped, masked_root, own_indices, ruled, checkpointed, filling]


@pytest.mark.parametrize("f", [*BATCHED, branching, halving, selecting, catching])
def test_nesting(f, alone):
    def total(w, xs):
        return np.sum(np.sin(gr.vmap(f, (None, 0))(w, xs)))

    def by_loop(w, xs):
        return sum(np.sin(f(w, x)) for x in xs)

    def along(w, x):
        return gr.jvp(f, (w, x), (W, None))

    for g in (f, gr.gradient(f, (0, 1)), along, gr.hessian(f)):
        assert_same(gr.vmap(g, (None, 0))(W, XS), looped(g, [W] * N, XS))
    for operator in (lambda g: gr.gradient(g, (0, 1)), gr.hessian):
        assert_same(operator(total)(W, XS), operator(by_loop)(W, XS))
    slope, ws = gr.gradient(f), W * np.array([[1.0], [0.9]])
    expected = looped(lambda w: looped(slope, [w] * N, XS), ws)
    assert_same(gr.vmap(gr.vmap(slope, (None, 0)), (0, None))(ws, XS), expected)
    around = gr.gradient(lambda w: np.sum(gr.vmap(slope, (None, 0))(w, XS) ** 2))
    assert_same(around(W), gr.gradient(lambda w: sum(np.sum(slope(w, x) ** 2) for x in XS))(W))
    inside = gr.prepare(gr.vmap(slope, (None, 0)), engine="numpy")
    outside = gr.prepare(gr.gradient(total), engine="numpy")
    for xs in (XS, XS[::-1] + 0.1):
        assert_same(inside(W, xs), looped(slope, [W] * N, xs))
        assert_same(outside(W, xs), gr.gradient(by_loop)(W, xs))
    assert f not in BATCHED or not alone


def test_a_branch_splits_the_batch(alone):
    xs = np.random.default_rng(2).normal(size=(100, 3))
    assert_same(gr.vmap(branching, (None, 0))(W, xs), looped(branching, [W] * 100, xs))
    assert not alone


@pytest.mark.parametrize("f", [branching, halving])
def test_prepared_members_that_part_need_no_new_trace(f):
    slope, rng = gr.gradient(f), np.random.default_rng(3)
    fast = gr.prepare(gr.vmap(slope, (None, 0)))
    for _ in range(8):
        xs = rng.normal(size=(40, 3))
        assert_same(fast(W, xs), looped(slope, [W] * 40, xs))
    assert fast._allowance.traces <= 2
    assert "vmap cannot batch" in (text := fast.explain(W, xs))
    assert "batches.py" not in text


def told(call):
    with warnings.catch_warnings(record=True) as found, np.errstate(all="ignore"):
        warnings.simplefilter("always")
        return call(), {str(each.message) for each in found}


def special(x):
    return 1.0 + 0 * x if x == 0 else (np.exp(x) - 1) / x


def chosen(x):
    return np.where(x > 0, x, 2 * x)


def steep(x):
    return np.sqrt(x * x * x + x * 0) * 0 + np.arccos(1 - x * x)


@pytest.mark.parametrize("f", [special, chosen, steep, gr.derivative(lambda x: x * abs(x))])
@pytest.mark.parametrize("at", [0, 7])
def test_one_members_warnings(f, at):
    xs = np.linspace(0.1, 0.9, N)
    fast = gr.prepare(gr.vmap(gr.derivative(f)), engine="numpy")
    assert not told(lambda: fast(xs))[1]
    xs[at] = 0
    expected, words = told(lambda: looped(gr.derivative(f), xs))
    assert words
    for g in (gr.vmap(gr.derivative(f)), fast, gr.gradient(lambda x: np.sum(gr.vmap(f)(x)))):
        found, said = told(lambda g=g: g(xs))
        assert_same(found, expected)
        assert len(said) == len(words)


def test_each_member_draws_for_itself():
    def noisy(x, rng):
        return x + rng.normal()

    expected = XS + np.random.default_rng(4).normal(size=(N, 1))
    assert_same(gr.vmap(noisy, (0, None))(XS, np.random.default_rng(4)), expected)
    fast = gr.prepare(gr.vmap(noisy, (0, None)), engine="numpy")
    for _ in range(2):
        assert_same(fast(XS, np.random.default_rng(4)), expected)
    assert len(set(gr.vmap(lambda x: np.random.default_rng().random())(XS))) == N


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: new_generator().normal(),
        lambda x: PCG64().random_raw(),
        lambda x: SystemRandom().gauss(0, 1),
        lambda x: sum(np.random.default_rng().normal() for _ in x),
    ],
)
def test_a_generator_is_found_under_any_name_and_in_nested_code(draw):
    assert len(set(gr.vmap(draw)(XS))) == N


def test_a_primitives_python_integers_do_not_overflow():
    digits = gr.primitive(lambda x: int(abs(x) * 100) + 5)
    is_positive = gr.primitive(lambda x: bool(x > 0))

    def f(x):
        return digits(x[0]) ** 20 * 1.0, is_positive(x[0]) + is_positive(x[1])

    for g in (gr.vmap(f), gr.prepare(gr.vmap(f), engine="numpy")):
        assert_same(g(XS), looped(f, XS))


class Slotted:
    __slots__ = ("first",)


@pytest.mark.parametrize(
    "make", [types.SimpleNamespace, Slotted, lambda: type("Empty", (), {}), lambda: lambda: None]
)
def test_an_attribute_that_the_first_member_creates_is_seen_by_the_others(make):
    holder = make()

    def centred(x):
        if not hasattr(holder, "first"):
            holder.first = x * 1
        return x - holder.first

    assert_same(gr.vmap(centred)(XS), XS - XS[0])
    assert_same(holder.first, XS[0])


def test_a_cached_property_a_new_global_and_a_queue_are_state():
    class Model:
        x = None

        @functools.cached_property
        def first(self):
            return self.x * 1

        def __call__(self, x):
            self.x = x
            first, self.x = self.first, None
            return first

    def counting(x):
        global COUNT
        COUNT = globals().get("COUNT", -1) + 1
        return COUNT

    items = queue.Queue()
    for i in range(N):
        items.put(i)
    assert_same(gr.vmap(Model())(XS), XS[[0] * N])
    assert_same(gr.vmap(counting)(XS), np.arange(N))
    del globals()["COUNT"]
    assert_same(gr.vmap(lambda x: items.get_nowait())(XS), np.arange(N))


def test_side_effects_happen_once_for_each_member():
    log, total, calls = [], np.zeros(3), 0

    def f(x):
        nonlocal calls
        calls += 1
        log.append(x[0])
        total[:] += 1
        return calls * x

    assert_same(gr.vmap(f)(XS), np.arange(1, N + 1)[:, None] * XS)
    assert (log, calls, total[0]) == (list(XS[:, 0]), N, N)
    items = iter(range(N))
    assert_same(gr.vmap(lambda x: next(items))(XS), np.arange(N))
    gr.vmap(lambda x: np.negative(x, out=x))(xs := XS.copy())
    assert_same(xs, -XS)


def test_pythons_numbers_stay_pythons():
    @gr.overdub
    def f(x):
        y = math.sin(x[0])
        return x.astype(np.float32) * y * erf(x[1]), (y > 0) + (y > -0.5), np.nanmax(x)

    assert_same(gr.vmap(f)(XS), looped(f, XS))


def test_a_bare_except_hides_nothing():
    def f(x):
        with contextlib.suppress(BaseException):
            if x[0] > 0:
                return 2 * x
        return x

    assert_same(gr.vmap(f)(XS), looped(f, XS))


def test_an_error_names_its_member():
    with pytest.raises(ValueError, match=r"member 1 of vmap"):
        gr.vmap(gr.overdub(lambda x: math.log(x)))(np.array([1.0, -1.0, 2.0]))


def test_an_opaque_rule_keeps_each_members_pullback():
    @gr.grad(opaque=True)
    def square(x):
        return x * x, lambda g: (2 * g * x,)

    slope = gr.vmap(gr.gradient(lambda x: np.sum(square(x))))
    assert_same(slope(XS), 2 * XS)
    assert_same(gr.prepare(slope, engine="numpy")(XS), 2 * XS)
    assert_same(gr.gradient(lambda x: np.sum(gr.vmap(square)(x)))(XS), 2 * XS)


def test_a_primitive_that_mutates():
    @gr.grad(mutates="y")
    def add_into(y, x):
        y += x
        return None, lambda g, gy: (gy, gy)

    def f(x):
        y = x * x
        add_into(y, x)
        return y @ y

    for g in (f, gr.gradient(f)):
        assert_same(gr.vmap(g)(XS), looped(g, XS))
    assert_same(gr.gradient(lambda x: np.sum(gr.vmap(f)(x)))(XS), looped(gr.gradient(f), XS))


def test_a_scalar_rule_gets_whole_stacks_only_if_it_can_take_them():
    scaled = gr.primitive(lambda x: x / np.max(np.abs(x)) + x)
    gr.scalar_rule(of=scaled)(lambda y, x: 1.0)
    assert_same(gr.vmap(scaled)(XS[:, 0]), np.sign(XS[:, 0]) + XS[:, 0])
    assert len(gr.trace(gr.vmap(cube), XS).steps) < 4


@pytest.mark.parametrize("seed", range(40))
def test_own_indices_follow_numpy(seed):
    rng = np.random.default_rng(seed)
    kinds = [*rng.choice(["own", "pair", "fixed", "int", "slice", "new"], 2), "own"]
    kinds = [*rng.permutation(kinds[: rng.integers(3)] + kinds[-1:])]
    kinds.insert(rng.integers(len(kinds) + 1), "rest")

    def f(a, i, pair):
        parts = {"own": i, "pair": pair, "fixed": np.array([[0], [2]]), "int": 1, "new": None}
        index = tuple({**parts, "slice": slice(1, 3), "rest": ...}[kind] for kind in kinds)
        b = a * 1
        b[index] = np.sin(a[index])
        b[i][0] *= 2  # through a view
        return b, a[index]

    def total(*args):
        return sum(np.sum(y**2) for y in f(*args))

    args = rng.normal(size=(5, 3, 3, 4, 3)), rng.integers(-3, 3, 5), np.tile([[2, 0]], (5, 1))
    for g in (f, gr.gradient(total)):
        assert_same(gr.vmap(g)(*args), looped(g, *args))
    shared = looped(gr.gradient(total), [args[0][0]] * 5, *args[1:])
    assert_same(gr.vmap(gr.gradient(total), (None, 0, 0))(args[0][0], *args[1:]), shared)


def test_closures_programs_and_loops_around_it():
    def f(w):
        for _ in range(5):
            w = gr.vmap(lambda x, w=w: np.tanh(x @ w) * gr.stop_gradient(x[0] * w[0]))(XS)[:3]
        return w

    def by_loop(w):
        for _ in range(5):
            w = np.stack([np.tanh(x @ w) * gr.stop_gradient(x[0] * w[0]) for x in XS[:3]])
        return w

    expected = gr.jacobian(by_loop)(W)
    for g in (f, gr.trace(f, W), gr.prepare(f)):
        assert_same(g(W), by_loop(W))
    for backend in (gr.Forward(), gr.Reverse()):
        assert_same(gr.jacobian(f, backend=backend)(W), expected)
    assert_same(gr.prepare(gr.jacobian(f), engine="numpy")(W), expected)
    assert_same(gr.vmap(gr.jacobian(f))(XS), looped(gr.jacobian(by_loop), XS))
    pullback = gr.vjp(f, W)[1]
    assert_same(gr.vmap(pullback)(np.eye(3))[0], expected)


def test_a_replay_notices_a_nan_in_one_of_many_members():
    fast = gr.prepare(gr.vmap(gr.gradient(masked_root), (None, 0)))
    xs = np.abs(np.random.default_rng(5).normal(size=(300, 3))) * W
    assert_same(fast(W, xs), xs / (2 * np.sqrt(W * xs)))
    expected = xs / (2 * np.sqrt(W * xs))
    xs[211, 1], expected[211, 1] = -xs[211, 1], 0
    assert_same(fast(W, xs), expected)


@pytest.mark.parametrize("count", [2, 20])
def test_side_effects_after_a_branch_are_seen_by_later_members(count):
    xs = np.random.default_rng(4).permutation(40).astype(float)[:, None]
    seen, shared = [], xs.copy()

    def counting(x):
        if x[0] < count:
            seen.append(1)
        return len(seen) * x

    def clearing(x):
        if x[0] < count:
            x -= 100
        return np.sum(shared < 0) * np.ones(1)

    running = np.cumsum(xs < count, axis=0)
    assert_same(gr.vmap(counting)(xs), running * xs)
    assert_same(gr.vmap(clearing)(shared), running * 1.0)
    assert_same(shared, xs - 100 * (xs < count))


def test_an_outer_derivative_gives_a_numpy_functions_rule_one_member(numpy_rules_restored):
    gr.grad(of=np.cumsum)(lambda x: (np.cumsum(x), lambda g: (len(x) * g,)))
    gr.grad(of=np.tanh)(lambda x: (np.tanh(x), lambda g: (g / np.sum(g),)))
    slope = gr.gradient(lambda xs: np.sum(gr.vmap(lambda x: np.cumsum(x) + np.tanh(x))(xs)))
    assert_same(slope(XS), np.full(XS.shape, 3 + 1 / 3))


def test_an_outer_derivative_keeps_the_slope_of_a_root_at_zero():
    xs = np.array([[0, 0, 0], [1, np.nan, 2], [1, 2, 4]])
    found = gr.gradient(lambda xs: np.sum(gr.vmap(np.std)(xs)))(xs)
    assert_same(found, looped(gr.gradient(np.std), xs))


def test_prepared_members_may_differ_in_their_results_dtype():
    def f(x):
        return 0 if x[0] > 0 else x[1]

    fast = gr.prepare(gr.vmap(f))
    for xs in (XS, -XS):
        assert_same(fast(xs), looped(f, xs))


@pytest.mark.parametrize("backend", [None, gr.Forward()])
def test_a_result_without_an_axis_must_have_one_derivative_too(backend):
    def slope(f):
        shared = gr.vmap(f, in_axes=(0, None), out_axes=None)
        return gr.gradient(lambda w: shared(np.arange(1.0, 7), w), backend=backend)

    assert slope(lambda x, w: 3 * w + 0 * x)(0.0) == 3
    assert gr.prepare(slope(lambda x, w: 3 * w), engine="numpy")(0.0) == 3
    with pytest.warns(gr.DerivativeWarning, match="out_axes has None"):
        slope(lambda x, w: x * w)(0.0)
