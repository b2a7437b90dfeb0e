import types

import numpy as np
import pytest

import gradrules as gr


def test_an_argument_that_never_repeats():
    fast = gr.prepare(lambda x, i: x * i, engine="numpy")
    with pytest.warns(RuntimeWarning, match=r"np\.array\(i\)") as caught:
        assert [fast(1.0, i) for i in range(500)] == list(range(500))
    assert (len(caught), fast._allowance.traces) == (1, 32)


def test_more_kinds_than_are_kept():
    fast = gr.prepare(lambda x, i: x * i, engine="numpy")
    with pytest.warns(RuntimeWarning, match="without a replay"):
        assert [fast(1.0, i % 130) for i in range(1300)] == [i % 130 for i in range(1300)]
    assert fast._allowance.traces == 128


def test_traces_that_pay_for_themselves_go_on():
    fast = gr.prepare(lambda x, i: x * i, engine="numpy")
    assert sum(fast(1.0, i // 120) for i in range(120 * 150)) == 120 * sum(range(150))
    assert fast._allowance.traces == 150


def test_a_setting_that_keeps_changing():
    settings = types.SimpleNamespace(rate=1.0, step=0)
    fast = gr.prepare(lambda x: x * settings.rate * settings.step, engine="numpy", changes="follow")
    with pytest.warns(RuntimeWarning, match=r"settings\.step keeps changing"):
        for settings.step in range(60):
            assert fast(1.0) == settings.step


def test_calls_without_a_replay_do_what_a_replay_would():
    def f(x, params, i):
        params["w"] = np.array([x, i], dtype=float)
        return params["w"].sum()

    fast, params = gr.prepare(f, engine="numpy"), {"w": np.zeros(2)}
    with pytest.warns(RuntimeWarning, match="without a replay"):
        for i in range(40):
            assert (fast(1.0, params, i), params["w"][1]) == (1 + i, i)


def test_calls_without_a_replay_pass_by_the_rules_that_a_replay_does():
    def double(x):
        return 2 * x

    gr.grad(of=gr.primitive(double))(lambda x: (2 * x, lambda g: (5 * g,)))
    fast = gr.prepare(gr.gradient(lambda x, i: double(x)), engine="numpy")
    with pytest.warns(RuntimeWarning, match="without a replay"):
        assert {fast(1.0, i) for i in range(40)} == {2}
