"""A derivative that is lost in text is told."""

import hashlib
from collections import OrderedDict

import numpy as np
import pytest
from overdubbing.checks import X

import gradrules as gr

KEYS = {
    "text": lambda x: f"{x[0]}",
    "a method's text": lambda x: OrderedDict(a=x[0]).__repr__(),
    "a tuple": lambda x: ("model", str(x[0])),
    "a hash": lambda x: hash(str(x[0])),
    "a hash as text": lambda x: f"run {hash(str(x[0]))}",
    "a digest": lambda x: hashlib.sha256(str(x[0]).encode()).hexdigest(),
}


@pytest.mark.parametrize("scale", [1.0, 1e-7])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: eval(f"sum({[x[0], 2]})"),
        lambda x: eval(f"other-{x[0]}", {"other": x[1]}),
        lambda x: eval(compile(f"{x[0]} * 2", "formula", "eval")),
    ],
)
def test_text_that_is_run(f, scale):
    with pytest.warns(gr.DerivativeWarning, match="read from text"):
        gr.gradient(gr.overdub(f))(np.array([scale, 3.0]))


def test_other_text_is_run_in_its_callers_scope():
    def f(x):
        assert str(x[0])
        return eval("2.5 * x[0]")

    assert gr.gradient(gr.overdub(f))(X).tolist() == [2.5, 0, 0]


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("key", KEYS)
def test_a_cache_is_told_when_it_is_hit(key, prepared):
    cache = OrderedDict()

    def f(x):
        if (name := KEYS[key](x)) not in cache:
            cache[name] = x[0] ** 2, 1.0
        return cache[name][0]

    gradient = gr.gradient(gr.overdub(f))
    assert gradient(X).tolist() == [2 * X[0], 0, 0]
    with pytest.warns(gr.DerivativeWarning, match="looked up by the text"):
        (gr.prepare(gradient, engine="numpy") if prepared else gradient)(X)


def test_a_constant_that_this_call_stored_is_no_stale_result():
    def f(x):
        table = {}
        table[str(x[0])] = 3.0
        return table[str(x[0])] * x[1]

    assert gr.gradient(gr.overdub(f))(X).tolist() == [0, 3, 0]


def test_text_in_the_source_came_from_no_tracked_value():
    factors = {"PM2.5": 3.0, "20240101": 5.0}

    def f(x):
        assert f"{x}".encode()
        return eval("2.5 * x") * factors["PM2.5"] * factors["20240101"]

    assert gr.gradient(gr.overdub(f))(2.5) == 37.5
