"""Each way to read outside state, under each value of `changes=`."""

import collections
import copy
import dataclasses
import functools
import operator
import sys
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, sparse, stats
from support import assert_close

import gradrules as gr

X = np.array([0.3, 0.7, 1.1])
RATE = 1.0
Pair = collections.namedtuple("Pair", "rate data")
CASES, BECOME_INPUTS = [], set()


def case(make):
    """`make` gives a function, and something to call with 2.0, 3.0 and so on that changes it."""
    CASES.append(make)
    return make


def with_one_trace(make):
    BECOME_INPUTS.add(make)
    return case(make)


@dataclasses.dataclass
class Settings:
    rate: float = 1.0
    steps: int = 1


class Model:
    scale = 1.0

    def __init__(self):
        self.rate, self.data, self.calls = 1.0, np.ones(3), 0

    @property
    def twice(self):
        return 2 * self.rate

    def __call__(self, x):
        self.calls += 1
        return self.twice * self.scale * (x @ self.data)


def setter(owner, name):
    return lambda value: setattr(owner, name, value)


def filler(array):
    return lambda value: operator.setitem(array, -1, value)


@with_one_trace
def a_global():
    (module := sys.modules[__name__]).RATE = 1.0
    return lambda x: RATE * RATE * x[0], setter(module, "RATE")


@with_one_trace
def a_closure():
    rate = 1.0

    def change(value):
        nonlocal rate
        rate = value

    return lambda x: sum(rate * rate * v for v in x), change


@with_one_trace
def contents():
    data = np.ones(3)
    return lambda x: x @ np.log(1 + data), filler(data)


@with_one_trace
def large_contents():
    data = np.ones(3000)
    return lambda x: x[0] * data.sum(), filler(data)


@with_one_trace
def a_property():
    return (model := Model()), setter(model, "rate")


@with_one_trace
def a_method():
    return (model := Model()).__call__, lambda value: setattr(model, "data", value * X)


@with_one_trace
def a_class_attribute():
    class Own(Model):
        pass

    return Own(), setter(Own, "scale")


@with_one_trace
def a_shadowed_class_attribute():
    return (model := Model()), setter(model, "scale")


@with_one_trace
def a_module():
    module = types.ModuleType("my_settings")
    module.rate = 1.0
    return lambda x: module.rate * x[0], setter(module, "rate")


@with_one_trace
def slots():
    class Slotted:
        __slots__ = ("rate",)

    (owner := Slotted()).rate = 1.0
    return lambda x: getattr(owner, "ra" + "te") * x[0], setter(owner, "rate")


@with_one_trace
def a_replaced_object():
    holder = types.SimpleNamespace(settings=Settings())
    return lambda x: holder.settings.rate * x[0], lambda v: setattr(holder, "settings", Settings(v))


@with_one_trace
def nested_items():
    config = {"fit": {"rate": 1.0}}

    def inner(x, options):
        return options.get("rate", 0) * x[0]

    return lambda x: inner(x, config["fit"]), lambda value: config["fit"].update(rate=value)


@with_one_trace
def values_of_a_dict():
    rates = {"a": 1.0, "b": 1.0}
    return lambda x: sum(rates.values()) * x[0], lambda value: rates.update(b=value)


@with_one_trace
def layers():
    stack = [(np.eye(3), 0.5), (np.eye(3), 0.1)]

    def f(x):
        for _, (weights, bias) in enumerate(stack[:-1]):
            x = np.tanh(weights @ x + bias)
        return np.sum(stack[-1][0] @ x)

    return f, lambda value: operator.setitem(stack, 0, (value * np.eye(3), -value / 9))


@with_one_trace
def a_named_tuple():
    pair = Pair(1.0, np.ones(3))
    return lambda x: pair.rate * x @ pair.data, filler(pair.data)


@with_one_trace
def an_object_in_a_partial():
    settings = Settings()
    return functools.partial(lambda s, x: s.rate * x[0], settings), setter(settings, "rate")


@with_one_trace
def a_column():
    table = pd.DataFrame({"a": np.ones(3), "b": X})
    return lambda x: ((x * table.a - table["b"]) ** 2).sum(), lambda v: table.__setitem__(
        "a", v * X
    )


@with_one_trace
def a_sparse_matrix():
    matrix = sparse.csr_array(np.triu(np.ones((3, 3))))
    return lambda x: np.sum((matrix @ x) ** 2), filler(matrix.data)


@with_one_trace
def a_checkpoint():
    model = Model()
    return gr.checkpoint(lambda x: model(x) ** 2), setter(model, "rate")


@case
def an_int():
    settings = Settings()
    return lambda x: x[0] ** settings.steps, lambda value: setattr(settings, "steps", int(value))


@case
def a_function():
    holder = types.SimpleNamespace(f=lambda x: x)
    return lambda x: holder.f(x[0]), lambda value: setattr(holder, "f", lambda x: value * x)


@case
def a_new_key():
    options = {}
    return lambda x: x[0] * (2 if "a" in options else 1), lambda value: options.update(a=value)


@case
def a_new_attribute():
    owner = Settings()
    return lambda x: x[0] * getattr(owner, "late", 1), setter(owner, "late")


@case
def a_longer_list():
    rates = [1.0]
    return lambda x: x[0] * rates[0] * len(rates), rates.append


@case
def a_list_as_an_array():
    rates = [1.0, 1.0, 1.0]
    return lambda x: rates[0] * x @ np.array(rates), filler(rates)


@case
def a_list_as_an_operand():
    rates = [1.0, 1.0, 1.0]
    return lambda x: rates[0] * np.sum(x * rates), filler(rates)


@case
def a_dict_with_its_own_equality():
    class ByName(dict):
        def __eq__(self, other):
            return self.name == other.name

    rates = ByName(a=1.0)
    return lambda x: x[0] * dict(rates)["a"], lambda value: rates.update(a=value)


@case
def a_long_list():
    rates = [1.0] * 500
    return lambda x: x[0] * sum(rates), filler(rates)


@case
def keywords():
    options = {"a": 1.0, "b": 1.0}
    return lambda x: options["a"] * (lambda a, b: b)(**options) * x[0], lambda v: options.update(
        b=v
    )


@case
def a_set():
    chosen = {0}
    return lambda x: sum(x[i] for i in chosen), lambda value: chosen.add(int(value) % 3)


@case
def a_default():
    data = np.ones(3)
    return lambda x, data=data: x @ data, filler(data)


@case
def an_array_in_a_partial():
    data = np.ones(3)
    return functools.partial(np.dot, data), filler(data)


@case
def no_source():
    scope = {"rate": 1.0}
    return eval("lambda x: rate * x[0]", scope), lambda value: scope.update(rate=value)


@case
def an_object_for_code_with_no_source():
    settings, inner = Settings(), eval("lambda x, s: s.rate * x[0]")
    return lambda x: settings.rate * inner(x, settings), setter(settings, "rate")


@case
def a_class_with_no_source():
    scope = {"__name__": "typed_in"}
    exec("class Own:\n rate = 1.0\n def __mul__(self, x): return self.rate * x", scope)
    return lambda x: own * x[0], setter(own := scope["Own"](), "rate")


@case
def an_inlined_rule():
    settings = Settings()
    rule = gr.grad(lambda x: (settings.rate * x, lambda g: (settings.rate * g,)))
    return lambda x: rule(x[0]), setter(settings, "rate")


@case
def reflection():
    settings = Settings()
    return lambda x: vars(settings)["rate"] * x[0], setter(settings, "rate")


@case
def a_copy():
    settings = Settings()
    return lambda x: copy.deepcopy(settings).rate * x[0], setter(settings, "rate")


@case
def an_attrgetter():
    settings = Settings()
    return lambda x: operator.attrgetter("rate")(settings) * x[0], setter(settings, "rate")


@case
def a_pattern():
    settings = Settings()

    def f(x):
        match settings:
            case Settings(rate=rate):
                return rate * x[0]

    return f, setter(settings, "rate")


@case
def an_import():
    sys.modules.setdefault("late_settings", types.ModuleType("late_settings")).a = 1.0

    def f(x):
        from late_settings import a

        return a * x[0]

    return f, setter(sys.modules["late_settings"], "a")


@case
def a_cached_object():
    settings = functools.cache(Settings)
    return lambda x: settings().rate * x[0], setter(settings(), "rate")


@case
def a_worker():
    settings = Settings()

    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return x[0] * pool.submit(lambda: settings.rate).result()

    return f, setter(settings, "rate")


@case
def a_spline():
    spline = interpolate.CubicSpline(np.arange(4.0), np.arange(4.0) ** 2)
    return lambda x: spline(x[0]), lambda value: operator.setitem(spline.c, (0, 0), value)


@case
def a_frozen_distribution():
    prior = stats.norm(scale=1.0)
    return lambda x: prior.logpdf(x[0]), lambda value: prior.kwds.update(scale=value)


@case
def a_whole_table():
    table = pd.DataFrame({"a": np.ones(3)})
    return lambda x: x @ table.to_numpy()[:, 0], lambda value: table.__setitem__("a", value * X)


def differences(f):
    return np.array([f(X + h) - f(X - h) for h in 1e-6 * np.eye(3)]) / 2e-6


def counting(f, runs):
    return lambda *args: runs.append(1) or f(*args)


@pytest.mark.parametrize("make", CASES)
def test_a_change_is_told(make):
    f, change = make()
    fast, old = gr.prepare(gr.gradient(f), engine="numpy"), differences(f)
    for _ in range(2):
        assert_close(fast(X), old, 1e-6)
    change(2.0)
    with pytest.warns(gr.StaleWarning, match=r'test_reads\.py:.*\.reset\(\).*"follow"'):
        assert_close(fast(X), old, 1e-6)
    fast.reset()
    assert_close(fast(X), differences(f), 1e-6)


@pytest.mark.parametrize("make", CASES)
def test_a_change_is_followed(make, engine):
    (f, change), runs = make(), []
    fast = gr.prepare(gr.gradient(counting(f, runs)), engine=engine, changes="follow")
    for value in (2.0, 3.0, 4.0):
        for _ in range(2):
            assert_close(fast(X), differences(f), 1e-6)
        change(value)
    assert len(runs) == 6
    assert fast._allowance.traces <= (1 if make in BECOME_INPUTS else 3)


@pytest.mark.parametrize("make", CASES)
def test_a_change_is_ignored(make):
    f, change = make()
    fast = gr.prepare(gr.gradient(f), engine="numpy", changes="ignore")
    old = fast(X)
    change(2.0)
    assert_close(fast(X), old)


def test_the_warning_names_the_variable():
    config = {"model": Model()}
    fast = gr.prepare(lambda x: config["model"](x))
    fast(X)
    config["model"].rate = 2.0
    with pytest.warns(gr.StaleWarning, match=r"reads config\['model'\]\.rate, which has changed"):
        fast(X)


def test_what_was_not_read_may_change():
    model, config, table = Model(), {"rate": 2.0, "epoch": 0}, pd.DataFrame({"a": X})
    log, cache = [], {}

    def f(x, options=config):
        log.append(1)
        if "key" not in cache:
            cache["key"] = np.ones(3)
        return options["rate"] * model(x) + cache["key"] @ x + table["a"].sum()

    fast = gr.prepare(gr.gradient(f))
    for epoch in range(3):
        assert_close(fast(X), 5 * np.ones(3))
        f(X)
        config["epoch"], model.other, table["fit"], cache[epoch] = epoch, epoch, epoch * X, 0
        model.data, model.rate = np.ones(3), float("1")  # other objects, with the same values


def test_a_change_of_a_large_array_is_told_in_time(monkeypatch):
    data, now = np.ones(10_000), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    fast = gr.prepare(lambda x: x * data.sum())
    for _ in range(50):
        fast(1.0)
    data[5], now[0] = 2, 1.0
    with pytest.warns(gr.StaleWarning, match="reads data"):
        for _ in range(20):
            fast(1.0)


@pytest.mark.parametrize("changes", ["warn", "ignore"])
def test_every_path_has_the_same_settings(changes):
    settings, data = {"a": 1.0}, np.ones(2)
    fast = gr.prepare(lambda x: settings["a"] * data[0] * (x if x > 0 else -x), changes=changes)
    assert fast(1.0) == 1
    settings["a"], data[0] = 2.0, 3.0
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [fast(-1.0), fast(1.0), fast(-1.0)] == [1, 1, 1]
    assert len(caught) == (3 if changes == "warn" else 0)


def test_a_path_that_cannot_be_shown_the_old_settings_replaces_the_others():
    scope = {"a": 1.0}
    fast = gr.prepare(eval("lambda x: a * (x if x > 0 else -x)", scope), changes="ignore")
    fast(1.0)
    scope["a"] = 2.0
    assert [fast(-1.0), fast(1.0), fast(-1.0)] == [2, 2, 2]


def test_a_rule_that_is_called_afresh_reads_for_itself():
    settings = Settings()
    rule = gr.grad(opaque=True)(lambda x: (settings.rate * x, lambda g: (settings.rate * g,)))
    fast = gr.prepare(gr.gradient(lambda x: rule(x)))
    fast(1.0)
    settings.rate = 2.0
    assert fast(1.0) == 2


def test_the_variables_of_the_call_itself_are_not_outside():
    def f(x):
        total, work = Settings(), np.ones(3)

        def add(v):
            total.rate += v
            work[0] += v

        for v in x:
            add(v)
        parts = [lambda: own.rate for own in [total]]  # noqa: B023
        return (lambda k: (lambda: k.rate)())(total) + work[0] + parts[0]()

    fast = gr.prepare(f, changes="follow")
    assert_close([fast(X), fast(2 * X), fast(X)], [f(X), f(2 * X), f(X)])
    assert fast._allowance.traces == 1


@pytest.mark.parametrize("changes", ["warn", "follow", "ignore"])
@pytest.mark.parametrize(
    ("f", "make"),
    [
        (lambda x, model: model(x), lambda v: vars(m := Model()).update(rate=v, data=v * X) or m),
        (lambda x, o: o.rates["a"] * x[0], lambda v: types.SimpleNamespace(rates={"a": v})),
        (lambda x, matrix: np.sum((matrix @ x) ** 2), lambda v: sparse.csr_array(v * np.eye(3))),
        (lambda x, column: ((x - column) ** 2).sum(), lambda v: pd.Series(v * X)),
        (lambda x, table: x @ table["a"] ** 2, lambda v: pd.DataFrame({"a": v * X, "b": "text"})),
    ],
)
def test_arguments_are_always_followed(f, make, changes):
    fast = gr.prepare(gr.gradient(f), changes=changes)
    for value in (2.0, 3.0, 4.0):
        assert_close(fast(X, make(value)), differences(lambda x, v=value: f(x, make(v))), 1e-6)
    assert fast._allowance.traces == 1


def test_an_argument_may_change_its_form():
    f = lambda x, data: np.sum(data @ x) + x[0] * data.shape[0]  # noqa: E731
    fast = gr.prepare(gr.gradient(f))
    for matrix in (np.eye(3), np.eye(3)[::-1], np.ones((2, 3))):
        for data in (sparse.csr_array(matrix), sparse.lil_array(matrix), pd.DataFrame(matrix)):
            assert_close(fast(X, data), matrix.sum(0) + [len(matrix), 0, 0])


def test_the_closure_of_an_argument_is_followed():
    data = np.ones(3)
    fast, inner = gr.prepare(lambda x, g: g(x)), lambda x: x @ data
    fast(X, inner)
    data[:] = 2
    assert_close(fast(X, inner), 2 * X.sum())


def test_an_argument_that_is_used_by_its_identity():
    a, b = Model(), Model()
    rates = {a: 2.0, b: 3.0}
    fast = gr.prepare(lambda x, m: x * rates[m] + (m is a))
    assert [fast(1.0, a), fast(1.0, b), fast(1.0, a)] == [3, 3, 3]
    assert [fast(2.0, a), fast(2.0, b)] == [5, 6]


def test_code_that_takes_no_box_still_gets_an_attribute():
    def f(x, model):
        model.calls += 1
        return x * model.data.ctypes.shape[0] * model.data[0]

    fast, model = gr.prepare(f), Model()
    assert fast(1.0, model) == 3
    model.data[0] = 2
    assert (fast(1.0, model), fast(1.0, model), model.calls) == (6, 6, 3)


def test_one_array_given_twice(engine):
    f = lambda a, b: a @ b + (0.1 if a is b else 0.0)  # noqa: E731
    fast = gr.prepare(f, engine=engine)
    for a, b in [(X, X), (X, X.copy()), (2 * X, X), (X, X)]:
        assert_close(fast(a, b), f(a, b))
    assert_close(gr.trace(np.dot, X, X)(X, 2 * X), 2 * X @ X)


def test_an_argument_that_is_an_outside_array():
    fast = gr.prepare(lambda a: a.sum() + (a is X))
    assert_close([fast(X), fast(X.copy()), fast(X)], X.sum() + np.array([1, 0, 1]))


def test_an_unknown_value_of_changes():
    with pytest.raises(gr.GradRulesError, match='"follow"'):
        gr.prepare(np.sum, changes="track")


def test_old_settings_are_told_when_an_argument_makes_it_trace_again():
    settings = Settings()
    fast = gr.prepare(lambda x, other: settings.rate * x**other.steps)
    fast(2.0, types.SimpleNamespace(steps=1))
    settings.rate = 3.0
    with pytest.warns(gr.StaleWarning, match=r"settings\.rate"):
        assert fast(2.0, types.SimpleNamespace(steps=2)) == 4
