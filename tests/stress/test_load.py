"""Long tapes, many calls, stated limits, and the short paths against the general ones."""

import gc
import math
import random
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from stress import REPEATED, chain

import gradrules as gr
from gradrules.custom import body
from gradrules.program import tracer
from gradrules.program.prepare import MAX_TRACES
from gradrules.traces.tape import Tape

X = np.array([0.3, 0.7, 1.1])


def test_a_long_tape_is_swept_and_freed_without_recursion():
    assert gr.gradient(chain)(1.0, 200_000) == pytest.approx(1.000001**100_000, rel=1e-9)


@pytest.mark.parametrize("name", REPEATED)
def test_repeated_calls_leave_no_objects_behind(name):
    slope = REPEATED[name]()

    def objects_after(calls):
        for _ in range(calls):
            found = slope(X)
        assert_allclose(found, 3 * np.cos(X))
        gc.collect()
        gc.collect()  # what finalizers have let go
        return len(gc.get_objects())

    before = objects_after(50)
    assert objects_after(300) - before < 100


def nested(depth, leaf):
    return leaf if depth == 0 else [nested(depth - 1, leaf)]


def cyclic():
    found = {"x": 1.0}
    found["left"] = found["right"] = found
    return found


@pytest.mark.parametrize("make", [cyclic, lambda: nested(200, 1.0)])
@pytest.mark.parametrize("place", ["argument", "result", "prepared", "rule", "value"])
def test_deep_and_cyclic_containers_are_refused(place, make):
    takes = gr.grad(lambda x, other: (x, lambda g: (g, None)))
    gives = gr.grad(lambda x: (make(), lambda g: (g,)))
    calls = {
        "argument": lambda: gr.gradient(lambda x: 1.0)(make()),
        "result": lambda: gr.vjp(lambda x: make(), 1.0),
        "prepared": lambda: gr.prepare(lambda x: 1.0)(make()),
        "rule": lambda: gr.gradient(takes)(1.0, make()),
        "value": lambda: gr.vjp(gives, 1.0),
    }
    with pytest.raises(gr.GradRulesError, match="100 deep"):
        calls[place]()


def test_a_container_near_the_limit_works():
    slope = gr.gradient(lambda x: np.sum(np.ravel(eval("x" + "[0]" * 90))) ** 2)
    assert slope(nested(90, 3.0)) == nested(90, 6.0)
    assert gr.prepare(slope, engine="numpy")(nested(90, 3.0)) == nested(90, 6.0)


def test_a_trace_that_is_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_STEPS", 1000)
    prepared = gr.prepare(gr.gradient(chain), engine="numpy", passes=[])  # so it is unrolled
    with pytest.raises(gr.GradRulesError, match="longer than 1,000 operations"):
        prepared(1.0, 10**12)
    assert prepared(1.0, 2) == 1.000001


def test_guards_that_keep_missing_warn_once_and_stop_compiling(engine):
    compiled = []

    def f(x, t):
        return x * math.sin(float(str(t)))

    passes = [lambda program: compiled.append(1) or program]
    prepared = gr.prepare(gr.gradient(f), engine=engine, passes=passes)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for t in np.linspace(0, 1, 4 * MAX_TRACES):
            assert prepared(2.0, t) == math.sin(t)
    (warning,) = caught
    assert f"test_load.py:{f.__code__.co_firstlineno + 1}" in str(warning.message)
    assert len(compiled) == MAX_TRACES


def outcome(call):
    try:
        return repr(call())
    except Exception as error:
        return type(error), str(error), getattr(error, "__notes__", None)


def write_to(x):
    x[...] = 0


VALUES = [
    lambda x: 2 * x,
    lambda x: x,
    lambda x: np.asarray(x)[..., None],
    lambda x: np.asarray(np.sum(x)),
    lambda x: float(np.sum(x)),
    lambda x: np.float32(2) * np.asarray(x, np.float32),
    lambda x: (x, "text", 2 * x),
    lambda x: x * 1j,
    lambda x: 3,
    lambda x: object,
    write_to,
]
TANGENTS = [
    lambda x, g: (x, None),
    lambda x, g: (np.asarray(x), "ignored"),
    lambda x, g: (x, np.ones(7)),
    lambda x, g: [x, None],
    lambda x, g: (x,),
    lambda x, g: x,
    lambda x, g: (np.ones(7), None),
    lambda x, g: (1.0, 2),
    lambda x, g: (x * 1j, None),
    lambda x, g: (None, None),
    lambda x, g: (gr.Thunk(lambda: x), gr.NotImplementedTangent("no")),
    lambda x, g: (gr.NotImplementedTangent("no"), None),
    lambda x, g: (x * np.sum(g), None),
    lambda x, g: (write_to(g), None),
]


@pytest.mark.parametrize("x", [X, 0.5, np.array(0.5)], ids=["array", "float", "0-d"])
def test_plain_tangents_have_the_general_results_and_errors(x, monkeypatch):
    def run(f):
        value, pullback = gr.vjp(lambda x: f(x, 2.0), x)
        return value, pullback(value), pullback(value)

    for value in VALUES:
        for tangents in TANGENTS:
            f = gr.grad(lambda x, k, v=value, t=tangents: (v(x), lambda g: t(x, g)))
            with monkeypatch.context() as patch:
                patch.setattr(body, "plain_tangents", lambda *_: None)
                general = outcome(lambda f=f: run(f))
            short = outcome(lambda f=f: run(f))
            assert short == general, (VALUES.index(value), TANGENTS.index(tangents))


UNARY = [np.sin, np.tanh, np.negative, np.positive, np.square, np.conj, np.abs, np.sum, np.copy]
BINARY = [np.add, np.subtract, np.multiply, np.maximum, np.hypot, lambda a, b: a / (b**2 + 1)]


def random_program(x, seed):
    rng = random.Random(seed)
    values = [x, x[::-1], x[0], np.exp(x)]
    for _ in range(12):
        a, b = rng.choice(values), rng.choice([*values, 2, 0.5, np.linspace(1, 2, len(x))])
        if (choice := rng.random()) < 0.3:
            values.append(rng.choice(UNARY)(a))
        elif choice < 0.9:
            values.append(rng.choice(BINARY)(*rng.sample([a, b], 2)))
        elif np.ndim(a):
            a[1] = np.mean(b)
    return sum(np.sum(value) for value in rng.sample(values, 4))


@pytest.mark.parametrize("size", [3, 5000])
def test_the_tapes_short_path_has_the_general_results(size, monkeypatch):
    x = np.linspace(-0.9, 0.7, size)
    short = [gr.value_and_gradient(random_program)(x, seed) for seed in range(200)]
    monkeypatch.setattr(Tape, "shortcut", lambda *_: None)
    for seed, (value, slope) in enumerate(short):
        general = gr.value_and_gradient(random_program)(x, seed)
        assert value == general[0]
        assert_allclose(slope, general[1], rtol=1e-9, atol=1e-9, err_msg=f"seed {seed}")
