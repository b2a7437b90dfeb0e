"""What a prepared gradient stores."""

import re
import tracemalloc

import numpy as np
import pytest
from support import assert_close

import gradrules as gr
from gradrules.program.regions import budget

X = np.linspace(0.1, 1, 2000)


def kept_and_peak(fast, x):
    """In arrays like x: the workspace, and what a replay allocates."""
    text = fast.explain(x)
    tracemalloc.start()
    fast(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    workspace = re.search(r"([\d,]+) bytes of workspace", text)
    return (peak + (int(workspace[1].replace(",", "")) if workspace else 0)) / x.nbytes


def run(y, steps):
    for _ in range(steps):
        y = np.sin(y) + 0.1 * y * y[::-1]  # so that no tile can go through the steps alone
    return y


@pytest.mark.parametrize("unrolls", [False, True])
def test_a_checkpoint_saves_memory(unrolls, engine):
    def build(wrap):
        def f(x):
            for _ in iter(range(20)) if unrolls else range(20):
                x = wrap(run)(x, 20)
            return np.sum(x)

        return gr.gradient(f)

    plain, saving = (gr.prepare(build(w), engine=engine) for w in (lambda f: f, gr.checkpoint))
    for x in (X, X / 2):
        assert_close(saving(x), build(lambda f: f)(x))
    assert kept_and_peak(plain, X) > 400
    assert kept_and_peak(saving, X) < 120


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("room", [150, 40])
def test_a_long_loop_keeps_to_the_budget(room, stops, engine, monkeypatch):
    monkeypatch.setattr(budget, "BUDGET", room * X.nbytes)

    def f(x):
        y = x
        for i in range(1003):
            y = np.sin(y) + 0.01 * x * np.cos(i)
            if stops and i > 900 * x[-1] + 0.5:
                break
        return np.sum(y)

    fast = gr.prepare(gr.gradient(f), engine=engine)
    for x in (X, X / 2):
        assert_close(fast(x), gr.gradient(f)(x))
    assert kept_and_peak(fast, X) < room + 25  # the rest is for the values of one turn
