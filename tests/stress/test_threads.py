"""Threads and worker processes."""

import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradrules as gr
from gradrules.core import locks
from gradrules.dispatch import installed

THREADS = 8
X = np.array([0.3, -0.7, 1.1])
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@gr.grad
def says_three(x):
    return 4 * x, lambda g: (3 * g,)


def loss(x):
    y = np.sin(x)
    y[0] = y[0] * 2
    return np.sum(says_three(y)) if x[0] > 0 else np.sum(x**2)


def slope(x):
    return 3 * np.cos(x) * [2, 1, 1] if x[0] > 0 else 2 * x


def together(job):
    barrier = threading.Barrier(THREADS)

    def run(i):
        barrier.wait(30)
        return job(i)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def test_threads_differentiate_prepare_and_declare_at_once(engine):
    shared = gr.prepare(gr.gradient(loss), engine=engine)
    rewritten = gr.overdub(loss)

    def job(i):
        for n in range(6):
            x = X * (i + 1) * (-1) ** n

            @gr.grad
            def own(x):
                return x * 1, lambda g: (i * g,)

            assert_allclose(gr.gradient(loss)(x), slope(x))
            assert_allclose(gr.gradient(rewritten, backend=gr.Forward())(x), slope(x))
            assert_allclose(shared(x), slope(x))
            assert gr.prepare(gr.gradient(own), engine="numpy")(1.0) == i

    together(job)
    assert gc.isenabled()


def test_threads_share_a_pullback_that_undoes_writes():
    _, pullback = gr.vjp(loss, X)
    for i, found in enumerate(together(lambda i: [pullback(float(i))[0] for _ in range(30)])):
        assert_allclose(found, [i * slope(X)] * 30)


@pytest.mark.parametrize("in_library", [False, True])
def test_no_declaration_is_lost(in_library):
    kinds = [type(f"Kind{i}", (), {}) for i in range(THREADS)]
    library = gr.RuleLibrary("shared")
    functions = [lambda x, kind: x for _ in range(20)]

    def job(i):
        for f in functions:
            if in_library:

                @library.rrule(f)
                def rule(f, x, kind: kinds[i]):
                    return x, lambda g: (None, i * g, None)

            else:

                @gr.grad(of=gr.primitive(f))
                def rule(x, kind: kinds[i]):
                    return x, lambda g: (i * g, None)

    together(job)
    for f in functions:
        p = gr.grad_from_rule(f, library=library) if in_library else gr.primitive(f)
        assert [gr.gradient(p)(1.0, kind()) for kind in kinds] == list(range(THREADS))


def declare_slope(f, k):
    @gr.grad(of=f)
    def rule(x):
        return f(x), lambda g: (k * g,)


def test_a_rule_declared_while_another_thread_traces_is_not_missed():
    f = gr.primitive(lambda x: x)
    declare_slope(f, 2)
    pending = [threading.Thread(target=declare_slope, args=(f, 5))]

    def traced(x):
        y = f(x)
        while pending:
            pending[0].start()
            pending.pop().join()
        return y

    prepared = gr.prepare(gr.gradient(traced), engine="numpy")
    assert prepared(1.0) in (2, 5)
    assert prepared(1.0) == 5


def passes_in_a_fork(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(10)
    child.kill()
    child.join()
    return child.exitcode == 0


def passes_in_a_fork_during(action, check):
    """Forks while another thread is stopped inside `action(pause)`."""
    paused, resume = threading.Event(), threading.Event()

    def pause():
        if threading.current_thread() is thread:
            paused.set()
            resume.wait(30)

    thread = threading.Thread(target=action, args=(pause,))
    thread.start()
    try:
        assert paused.wait(30)
        return passes_in_a_fork(check)
    finally:
        resume.set()
        thread.join()


def test_fork_while_another_thread_declares():
    def hold(pause):
        with locks.declaring, installed._publishing:
            pause()

    def check():
        f = gr.primitive(lambda x: x)
        declare_slope(f, 7)
        assert gr.gradient(f)(1.0) == 7
        assert_allclose(gr.gradient(lambda x: np.hypot.outer(x, 0.0).sum())(X), np.sign(X))

    assert passes_in_a_fork_during(hold, check)


def test_fork_while_another_thread_traces():
    hooks = []
    prepared = gr.prepare(gr.gradient(lambda x: hooks[0]() or loss(x)), engine="numpy")

    def check():
        assert_allclose(prepared(X), slope(X))
        assert gc.isenabled()

    assert passes_in_a_fork_during(lambda pause: hooks.append(pause) or prepared(X), check)


def test_fork_while_another_thread_sweeps():
    hooks = []

    @gr.grad
    def waits(x):
        return x * 1, lambda g: hooks[0]() or (g,)

    _, pullback = gr.vjp(lambda x: loss(waits(x)), X)
    assert passes_in_a_fork_during(
        lambda pause: hooks.append(pause) or pullback(1.0),
        lambda: assert_allclose(pullback(1.0)[0], slope(X)),
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_after_native_code_has_run(method):
    prepared = gr.prepare(gr.gradient(np.linalg.norm), engine="native")
    points = [X, -X, np.arange(1.0, 6.0)]
    prepared(X)
    with multiprocessing.get_context(method).Pool(2) as pool:
        for f in (prepared, gr.gradient(np.linalg.norm)):
            for x, found in zip(points, pool.map_async(f, points).get(60), strict=True):
                assert_allclose(found, x / np.linalg.norm(x))


def test_a_fork_replays_its_parents_native_code():
    prepared = gr.prepare(gr.gradient(loss), engine="native")
    prepared(X)
    assert passes_in_a_fork(lambda: assert_allclose(prepared(2 * X), slope(2 * X)))
    assert_allclose(prepared(X), slope(X))
