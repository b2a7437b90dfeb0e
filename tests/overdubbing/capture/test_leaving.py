"""What a captured loop leaves behind, and what it does to things that outlast the call."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close

import gradrules as gr

SERIES = np.sin(np.arange(200.0) ** 1.3)
POINTS = np.array([[0.3, 0.8], [-0.4, 0.5], [2.0, -0.2], [0.3, 0.8]])


def agrees(f, engine, **options):
    slope = gr.value_and_gradient(gr.overdub(f))
    fast = gr.prepare(gr.value_and_gradient(f), engine=engine, **options)
    for p in POINTS:
        assert_close(fast(p)[1], slope(p)[1])
        assert_close(fast(p)[0], f(p.copy()))
    return fast.explain(p)


def test_a_result_that_may_be_an_older_array_is_written_to(engine):
    def f(p):
        first = best = p * 2
        for u in SERIES:
            if u > p[0]:
                best = p * u
        best[0] = 3 * p[1]
        return first @ first + best @ p

    assert "may be another object" in agrees(f, engine)


def test_a_result_that_may_be_an_older_list_is_appended_to(engine):
    def f(p):
        a, b = [p[0]], [p[1] ** 2]
        chosen = a if p[0] > 0 else b
        chosen.append(p[0] * p[1])
        return sum(a) - 2 * sum(b)

    agrees(f, engine)


def test_the_attributes_of_an_argument_are_assigned_in_each_replay(engine):
    def run(state, p):
        for u in SERIES:
            if u > p[0]:
                state.level = 0.9 * state.level + u * p[1]
                state.history[1:] = state.history[:-1].copy()
                state.history[0] = state.level
        return state.level

    ours, theirs = (SimpleNamespace(level=0.5, history=np.zeros(3)) for _ in range(2))
    fast = gr.prepare(run, engine=engine)
    for p in POINTS:
        assert_close(fast(ours, p), run(theirs, p))
        assert_close([ours.level, *ours.history], [theirs.level, *theirs.history])


def test_followed_state_is_read_and_written(engine):
    def build():
        tank, gains = SimpleNamespace(level=0.5), np.array([1.0, 2.0])

        def run(p):
            for u in SERIES:
                if u > p[0]:
                    tank.level = 0.9 * tank.level + u * p[1] * gains[0]
            return tank.level

        return run, tank, gains

    (run, ours, our_gains), (plain, theirs, their_gains) = build(), build()
    fast = gr.prepare(run, engine=engine, changes="follow")
    for p in POINTS:
        assert_close((fast(p), ours.level), (plain(p), theirs.level))
        our_gains[0] = their_gains[0] = their_gains[0] + 1
    assert "compiled: the loop" in fast.explain(p)


@pytest.mark.parametrize("changes", ["warn", "follow", "ignore"])
def test_data_that_only_an_untaken_arm_reads_changes(changes, engine):
    settings = {"gain": 2.0}

    def f(p):
        total = 0.0
        for u in SERIES:
            total += settings["gain"] * p[1] if u > p[0] else u
        return total

    fast, before = gr.prepare(f, engine=engine, changes=changes), f(POINTS[0])
    fast(POINTS[2])
    settings["gain"] = 3.0
    if changes == "warn":
        with pytest.warns(gr.StaleWarning, match="gain"):
            assert_close(fast(POINTS[0]), before)
    else:
        assert_close(fast(POINTS[0]), f(POINTS[0]) if changes == "follow" else before)


@pytest.mark.parametrize("changes", ["warn", "follow"])
def test_a_counter_in_a_loop(changes, engine):
    counts = {"hits": 0}

    def f(p):
        total = 0.0
        for u in SERIES:
            if u > p[0]:
                counts["hits"] += 1
                total += u * p[1]
        return total

    fast = gr.prepare(f, engine=engine, changes=changes)
    for p in POINTS:
        assert_close(fast(p), p[1] * SERIES[SERIES > p[0]].sum())
    followed = sum(np.sum(SERIES > p[0]) for p in POINTS)
    assert counts["hits"] == (followed if changes == "follow" else np.sum(SERIES > POINTS[0, 0]))
    assert type(counts["hits"]) is int


def test_draws_in_a_loop_are_made_afresh(engine):
    def walk(p, rng):
        x = 0.0
        for _ in range(50):
            x = x + p[0] * rng.normal() if x < 1 else x / 2
        return x

    fast, ours, theirs = gr.prepare(walk, engine=engine), *map(np.random.default_rng, (0, 0))
    for p in POINTS:
        assert_close(fast(p, ours), walk(p, theirs))


def test_what_is_not_captured_is_unrolled_and_explained(engine, capsys):
    def f(p):
        total = 0.0
        for u in SERIES[:20]:
            print(end=".")
            total += max(u, p[0]) * p[1]
        return total

    line = f.__code__.co_firstlineno
    text = agrees(f, engine)
    assert f"unrolled: the loop at test_leaving.py:{line + 2}, since at " in text, text
    assert f"test_leaving.py:{line + 3} it calls print" in text
    capsys.readouterr()
    gr.prepare(f, engine=engine)(POINTS[0])
    assert capsys.readouterr().out == "." * 20


def test_an_arm_that_raises_is_a_guard(engine):
    def f(p):
        total = 0.0
        for u in SERIES:
            if u * p[0] > 1.5:
                raise ValueError(f"unstable at {u:.1f}")
            total += max(u, p[1]) ** 2
        return total

    fast = gr.prepare(gr.gradient(f), engine=engine)
    for p in POINTS[:2]:
        assert_close(fast(p), gr.gradient(f)(p))
        with pytest.raises(ValueError, match=r"unstable at 0\.8"):
            fast(POINTS[2])
    assert "compiled: the loop" in fast.explain(p)


LONG = np.random.default_rng(0).normal(size=400)


def asks_isinstance(x):
    a = 0
    for d in LONG:
        if d * x[0] > 5:
            a = a + x[1]
    return a + x[1] * (2.0 if isinstance(a, int) else 3.0)


def asks_type(x):
    a = x[1] if x[0] > 1 else 0
    return a + x[1] * (2.0 if type(a) is int else 3.0)


def writes_to_array_of_list(x):
    out = []
    for d in LONG:
        out.append(x[1] * d if d * x[0] > 5 else 0)
    a = np.array(out)
    a[0] = 0.5
    return a.sum() * x[1]


def writes_after_a_call(x):
    out = [x[1] * d if d * x[0] > 5 else 0 for d in LONG]
    a = np.array(out)
    print(end="")
    a[0] = 0.5
    return a.sum() * x[1]


@pytest.mark.parametrize("scales", [(3.0, 0.5), (0.5, 3.0)])
@pytest.mark.parametrize(
    "f", [asks_isinstance, asks_type, writes_to_array_of_list, writes_after_a_call]
)
def test_number_keeps_the_type_of_its_path(f, scales):
    fast = gr.prepare(gr.value_and_gradient(f), engine="numpy")
    for scale in scales:
        x = np.array([scale, 1.5])
        assert fast(x)[0] == pytest.approx(f(x), rel=1e-12)


def test_list_that_starts_with_an_integer_gives_an_array_that_can_be_written():
    def f(x):
        out = [990]
        for d in LONG:
            out.append(out[-1] * 0.9 if d > x[0] else out[-1] + x[1])
        a = np.array(out)
        a -= a.mean()
        return a @ a

    fast, x = gr.prepare(gr.value_and_gradient(f), engine="numpy"), np.array([0.1, 1.5])
    assert fast(x)[0] == pytest.approx(f(x), rel=1e-12)
    assert "unrolled" not in fast.explain(x)
