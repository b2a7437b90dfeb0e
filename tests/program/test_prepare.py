import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
from support import assert_close, foreign

import gradrules as gr

X = np.array([1.0, -2.0, 3.0])


class Counted:
    """A function that counts how often its Python runs."""

    def __init__(self, f):
        self.f, self.calls = f, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.f(*args, **kwargs)


def test_one_trace_for_each_kind_of_arguments(engine):
    f = Counted(lambda x, p, *, n=1: {"y": x**n * p["scale"], "name": p["name"]})
    prepared = gr.prepare(f, engine=engine)
    same_kind = [(X, 2.0), (2 * X, 3.0), (np.repeat(X, 2)[::2], 4.0)]
    for x, scale in [*same_kind, (X[:2], 1.0), (X.astype("f"), 0.1)]:
        found = prepared(x, {"scale": scale, "name": "a"})
        np.testing.assert_array_equal(found["y"], x * scale, strict=True)
    assert f.calls == 3
    for n in (2, 2, True, 1):
        prepared(X, {"scale": 1.0, "name": "a"}, n=n)
    assert f.calls == 6


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(x**2) if x[0] > 0 else np.sum(x**3),
        lambda x: x[int(abs(x[0]))] * x[1],
        lambda x: np.sum(x[x > 0] ** 2) / len(x[x > 0]),
        lambda x: x[np.argmax(x)] ** 2,
        lambda x: sum(x[i] ** 2 for i in range(round(abs(x[0])))) + x[0],
    ],
)
def test_replay_never_takes_a_stale_branch(engine, f):
    prepared = gr.prepare(gr.gradient(f), engine=engine)
    for x in (X, -X, X, np.array([2.0, 1.0, 0.5]), X[[1, 2, 0]], -X):
        assert_close(prepared(x), gr.gradient(f)(x))


def test_source_is_followed_with_no_wrapper(engine):
    f = Counted(lambda x, s, data: x * math.exp(s) * scipy.stats.norm.cdf(data).sum())
    prepared = gr.prepare(gr.gradient(f), engine=engine)
    for x, s, data in [(1.0, 1.0, X), (2.0, 1.0, X), (1.0, 2.0, X), (1.0, 2.0, -X)]:
        assert_close(prepared(x, s, data), math.exp(s) * scipy.stats.norm.cdf(data).sum())
    assert f.calls == 1
    assert "guards: none" in prepared.explain(1.0, 1.0, X)


def test_a_constant_handed_to_code_with_no_source_is_guarded(engine):
    f = Counted(eval("lambda x, s: x * math.exp(s)"))
    prepared = gr.prepare(gr.gradient(f), engine=engine)
    assert [prepared(1.0, 1.0), prepared(2.0, 1.0), prepared(1.0, 0.0)] == [math.e, math.e, 1]
    assert f.calls == 2


def test_a_rule_that_an_eager_call_does_not_meet_is_not_used(engine):
    def double(x):
        return 2 * x

    gr.grad(of=gr.primitive(double))(lambda x: (2 * x, lambda g: (5 * g,)))
    for wrap, slope in [(lambda f: f, 2), (gr.overdub, 5)]:
        eager = gr.gradient(wrap(lambda x: double(x)))
        assert eager(1.0) == gr.prepare(eager, engine=engine)(1.0) == slope


def test_the_rule_of_a_function_that_cannot_be_followed_is_used(engine):
    def sine(x):
        return math.sin(x)

    gr.grad(of=gr.primitive(sine))(lambda x: (sine(x), lambda g: (math.cos(x) * g,)))
    assert gr.prepare(gr.gradient(lambda x: sine(x)), engine=engine)(0.0) == 1


def test_guards_that_keep_missing_end_in_eager_calls(engine):
    prepared = gr.prepare(lambda s: math.exp(int(s)), engine=engine)
    with pytest.warns(RuntimeWarning, match=r"decision at test_prepare\.py") as caught:
        assert [prepared(float(s)) for s in range(30)] == [math.exp(s) for s in range(30)]
    assert len(caught) == 1


def test_what_is_read_from_elsewhere_is_fixed_until_reset(engine):
    data = X.copy()
    prepared = gr.prepare(lambda x: x * data, engine=engine, changes="ignore")
    prepared(X)
    data[:] = 0
    assert_close(prepared(X), X * X)
    prepared.reset()
    assert_close(prepared(X), 0 * X)


def test_results_are_always_new(engine):
    prepared = gr.prepare(lambda x: (x, x[1:], X, *[x + 1] * 2), engine=engine)
    arrays = [X, *prepared(X), *prepared(X)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert all(array.flags.writeable for array in arrays)


def test_inputs_are_read_only_unless_scratch(engine):
    def f(x, work):
        work[:] = x**2
        return np.sum(work)

    with pytest.raises(gr.GradRulesError, match="Scratch"):
        gr.prepare(f, engine=engine)(X, np.zeros(3))
    work = np.zeros(3)
    assert gr.prepare(f, engine=engine)(X, gr.Scratch(work)) == 14
    assert_close(gr.prepare(gr.gradient(f), engine=engine)(X, gr.Scratch(work)), 2 * X)
    assert not work.any()


def test_a_traceable_rule_is_inlined(engine):
    rule = Counted(lambda x: (4 * x, lambda g: (3 * g,)))
    f = gr.grad(lambda x: rule(x))
    prepared = gr.prepare(gr.value_and_gradient(f), engine=engine)
    prepared(1.0)
    calls = rule.calls
    assert prepared(2.0) == (8, 3)
    assert rule.calls == calls


@pytest.mark.parametrize("where", ["body", "pullback"])
def test_a_rule_that_decides_is_called_afresh(engine, where):
    @gr.grad
    def f(x):
        if where == "body":
            slope = 3 if x > 0 else 5
            return 4 * x, lambda g: (slope * g,)
        return 4 * x, lambda g: (3 * g if x > 0 else 5 * g,)

    loss = Counted(f)
    prepared = gr.prepare(gr.gradient(loss), engine=engine)
    assert [prepared(1.0), prepared(-1.0), prepared(2.0)] == [3, 5, 3]
    assert loss.calls == 1
    assert "the rule f (test_prepare.py" in prepared.explain(1.0)


def test_an_opaque_rule_uses_that_calls_pullback(engine):
    rng = np.random.default_rng(0)

    @gr.grad(opaque=True)
    def noisy(x):
        factor = rng.normal()
        return factor * x, lambda g: (factor * g,)

    for f in (gr.value_and_gradient(noisy), lambda _: gr.value_and_gradient(noisy)(1.0)):
        prepared = gr.prepare(f, engine=engine)
        results = [prepared(1.0) for _ in range(3)]
        assert all(value == slope for value, slope in results)
        assert len(set(results)) == 3


def test_a_primitives_result_may_change_shape(engine):
    positive = gr.nondifferentiable(lambda x: foreign(x)[foreign(x) > 0])
    prepared = gr.prepare(gr.gradient(lambda x: x[0] * np.mean(positive(x))), engine=engine)
    assert [prepared(X)[0], prepared(-X)[0], prepared(2 * X)[0]] == [2, 2, 4]


def test_stop_gradient_is_recomputed(engine):
    prepared = gr.prepare(gr.gradient(lambda x: x * gr.stop_gradient(x)), engine=engine)
    assert [prepared(2.0), prepared(3.0)] == [2, 3]


def test_a_sealed_rule_that_closes_over_traced_data(engine):
    def loss(x, data):
        f = gr.grad(lambda x: (foreign(x) * data, lambda g: (foreign(g) * data,)))
        return np.sum(f(x))

    prepared = gr.prepare(gr.gradient(loss), engine=engine)
    for data in (X, X, 2 * X, X):
        assert_close(prepared(X, data), data)


@pytest.mark.usefixtures("numpy_rules_restored")
def test_declaring_a_rule_invalidates_what_it_affects(engine):
    f = gr.grad(lambda x: (4 * x, lambda g: (3 * g,)))
    loss = Counted(lambda x: f(x) + np.mean(x))
    prepared = gr.prepare(gr.gradient(loss), engine=engine)
    assert prepared(1.0) == 4
    gr.grad(lambda x: (x, lambda g: (g,)))
    assert (prepared(1.0), loss.calls) == (4, 1)
    gr.grad(of=f)(lambda x: (4 * x, lambda g: (5 * g,)))
    assert prepared(1.0) == 6
    gr.grad(of=np.mean)(lambda a: (a, lambda g: (10 * g,)))
    assert prepared(1.0) == 15


def test_tracked_calls_have_the_originals_derivatives(engine):
    f = gr.prepare(gr.grad(lambda x: (4 * x, lambda g: (3 * g,))), engine=engine)
    assert f(1.0) == 4
    assert gr.gradient(f)(1.0) == 3
    assert gr.gradient(lambda w: gr.prepare(lambda x: w * x, engine=engine)(5.0))(1.0) == 5


def test_indices_are_checked(engine):
    prepared = gr.prepare(gr.gradient(lambda x, i: np.sum(x[i] ** 2)), engine=engine)
    assert prepared(X, np.array([0, -1, 0])).tolist() == [4, 0, 6]
    for bad in (3, -4, 2**40):
        with pytest.raises(IndexError):
            prepared(X, np.array([0, bad, 0]))
    assert prepared(X, np.array([1, 1, 1])).tolist() == [0, -12, 0]


def test_threads_share_one_prepared_function(engine):
    prepared = gr.prepare(gr.gradient(lambda x: np.sum(np.exp(x)) ** 2), engine=engine)
    points = np.random.default_rng(0).normal(size=(64, 30_000))
    with ThreadPoolExecutor(8) as pool:
        for x, found in zip(points, pool.map(prepared, points), strict=True):
            assert_close(found, 2 * np.sum(np.exp(x)) * np.exp(x))


def test_into(engine):
    prepared = gr.prepare(gr.value_and_gradient(np.sum), engine=engine)
    out = np.empty(3)
    assert prepared.into((None, out), X) == (2, out)
    assert out.tolist() == [1, 1, 1]
    with pytest.raises(gr.GradRulesError, match=r"out\[1\] must .* shape \(3,\)"):
        prepared.into((None, np.empty(4)), X)


def test_a_prepared_gradient_pickles():
    assert pickle.loads(pickle.dumps(gr.prepare(gr.gradient(np.sum))))(X).tolist() == [1, 1, 1]


def test_an_unhashable_static_argument():
    with pytest.raises(gr.GradRulesError, match="cannot take a set"):
        gr.prepare(len)({1})


@pytest.mark.parametrize("order", [1, -1])
def test_a_caught_error_is_a_decision(engine, order):
    def f(a):
        try:
            np.linalg.solve(a, np.ones(2))
        except np.linalg.LinAlgError:
            return 1e9
        return np.sum(a)

    prepared = gr.prepare(f, engine=engine)
    for a in [np.eye(2), np.zeros((2, 2)), 2 * np.eye(2)][::order] * 2:
        assert prepared(a) == f(a)


def test_text_made_from_an_input_is_never_stale(engine):
    prepared = gr.prepare(lambda x: f"{x:.1f}", engine=engine)
    assert [prepared(1.0), prepared(2.0)] == ["1.0", "2.0"]


def test_a_result_that_could_hide_a_stale_value(engine):
    with pytest.raises(gr.GradRulesError, match=r"result\[1\] .* is a function"):
        gr.prepare(lambda x: gr.vjp(np.sin, x), engine=engine)(1.0)


def test_a_nondifferentiable_function_of_constants_is_called_afresh(engine):
    draw = gr.nondifferentiable(np.random.default_rng(0).random)
    prepared = gr.prepare(lambda x: x * draw(), engine=engine)
    assert prepared(1.0) != prepared(1.0)


def test_a_rule_that_tells_boxes_from_arrays_is_not_inlined(engine):
    @gr.grad
    def f(x):
        k = 2 if type(x) is np.ndarray else 3
        return k * x, lambda g: (k * g,)

    assert_close(gr.prepare(f, engine=engine)(X), 2 * X)
    assert_close(gr.prepare(gr.gradient(lambda x: np.sum(f(x))), engine=engine)(X), 0 * X + 2)


def test_an_item_does_not_widen_single_precision(engine):
    f = lambda x: x.astype("f") * x[0].item()  # noqa: E731
    np.testing.assert_array_equal(gr.prepare(f, engine=engine)(X), f(X), strict=True)


@pytest.mark.usefixtures("numpy_rules_restored")
@pytest.mark.parametrize("x", [1.0, X])
def test_a_rule_for_an_operator_invalidates_too(engine, x):
    prepared = gr.prepare(gr.gradient(lambda x: np.sum(x**2)), engine=engine)
    assert_close(prepared(x), 2 * x)
    gr.scalar_rule(of=np.power)(lambda y, a, b: (7.0, None))
    assert_close(prepared(x), 0 * x + 7)
