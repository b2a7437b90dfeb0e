import types

import numpy as np
import pytest
from support import assert_close

import gradrules as gr

X = np.array([0.3, 0.7, 1.1])


def state():
    return types.SimpleNamespace(
        total=0.0, calls=0, work=np.zeros(3), other=np.ones(3), log=[], table={}, last=None
    )


def accumulate(x, s):
    s.total += x[0]
    return s.total * x[1]


def count(x, s):
    s.calls += 1
    return x[0]


def fill(x, s):
    s.work[:] = x**2
    return s.work.sum()


def decay(x, s):
    s.work *= 0.5
    s.work += x
    return s.work @ x


def swap(x, s):
    s.work, s.other = s.other, s.work
    s.work[0] = x[0] * s.other[0]
    return s.work.sum()


def log(x, s):
    s.log.append((x[0], "step"))
    s.table.update(x=2 * x)
    s.table["flag"] = True
    return x[1]


def momentum(x, s):
    s.last = x if s.last is None else 0.9 * s.last + x
    return s.last @ x


def plain(value):
    return {k: np.array(v, object).tolist() if k == "log" else v for k, v in vars(value).items()}


@pytest.mark.parametrize("through", ["argument", "closure"])
@pytest.mark.parametrize("f", [accumulate, count, fill, decay, swap, log, momentum])
def test_writes_are_done_as_in_the_plain_call(f, through, engine):
    mine, theirs = state(), state()
    fast = gr.prepare(f, engine=engine)
    if through == "closure":
        fast = gr.prepare(lambda x, _: f(x, mine), engine=engine, changes="follow")
    for k in range(1, 7):
        assert_close(fast(k * X, mine if through == "argument" else None), f(k * X, theirs))
        np.testing.assert_equal(mine.log, theirs.log)
        np.testing.assert_equal(mine.table, theirs.table)
        for name in ("total", "calls", "work", "other"):
            assert_close(getattr(mine, name), getattr(theirs, name))
        mine.table["flag"] = theirs.table["flag"] = False
    assert fast._allowance.traces <= 3


def test_writes_inside_a_gradient():
    s = state()
    fast = gr.prepare(gr.gradient(lambda x: decay(x, s) + accumulate(x, s)), changes="follow")
    for _ in range(3):
        work, total = s.work.copy(), s.total
        assert_close(fast(X), work / 2 + 2 * X + [X[1], total + X[0], 0])
        assert_close(s.work, work / 2 + X)


def test_variables_are_assigned():
    t, steps = 0.0, 0

    def f(x):
        nonlocal t, steps
        t = 0.0 if steps > 1 else t
        steps += 1
        t += x
        return t

    fast = gr.prepare(f, changes="follow")
    assert [fast(1.0) for _ in range(4)] == [1, 2, 1, 1]
    assert (t, steps) == (1, 4)


@pytest.mark.parametrize("f", [fill, decay])
def test_a_work_array_needs_no_option(f):
    mine, theirs = state(), state()
    fast = gr.prepare(lambda x: f(x, mine))
    for k in range(1, 5):
        assert_close(fast(k * X), f(k * X, theirs))
        f(X, mine), f(X, theirs)
    assert fast._allowance.traces == 2


@pytest.mark.parametrize("f", [accumulate, momentum])
def test_state_that_the_function_itself_changes_is_told(f):
    s = state()
    fast, plain = gr.prepare(lambda x: f(x, s)), state()
    for _ in range(1 if f is accumulate else 2):  # a variable that was None may have been a cache
        assert_close(fast(X), f(X, plain))
    with pytest.warns(gr.StaleWarning, match=r"reads s\.(total|last)"):
        fast(X)


def test_totals_that_are_never_read_are_not_told():
    s, calls, counts = state(), 0, [0]

    def f(x):
        nonlocal calls
        calls += 1
        counts[0] += 1
        s.total += x
        return x

    fast = gr.prepare(f)
    assert [fast(1.0), fast(2.0), f(3.0), fast(4.0)] == [1, 2, 3, 4]


def test_a_write_that_no_replay_can_do_is_left_to_the_function():
    queue = list(range(9))
    fast = gr.prepare(lambda x: x * queue.pop(0), changes="follow")
    with pytest.warns(RuntimeWarning, match="shortens the list queue"):
        assert [fast(1.0) for _ in range(6)] == list(range(6))


def test_a_write_through_one_of_two_views():
    whole = np.zeros(4)
    part = whole[:2]

    def f(x):
        part[:] += x
        return whole.sum()

    fast = gr.prepare(f, changes="follow")
    assert [fast(1.0) for _ in range(3)] == [2, 4, 6]


def test_assignments_into_containers_that_are_arguments(engine):
    def step(params, history, g):
        params["w"] = params["w"] - g
        params["inner"][0] = g[0]
        params.pop("stale", None)
        history.append(g.sum())
        return g.sum()

    fast = gr.prepare(step, engine=engine)
    for k in (1, 2, 3):
        params, history = {"w": np.zeros(3), "inner": [0.0], "stale": 1}, []
        fast(params, history, k * X)
        np.testing.assert_equal(params, {"w": -k * X, "inner": [k * X[0]]})
        assert_close(history, [k * X.sum()])
    assert fast._allowance.traces == 1


def test_shortening_a_list_that_is_an_argument():
    with pytest.raises(gr.GradRulesError, match="removed an item from a list"):
        gr.prepare(lambda items: items.pop())([1.0, 2.0])
