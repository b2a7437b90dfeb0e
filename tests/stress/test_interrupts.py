"""After an exception or an interrupt, wherever it lands, the next call is right."""

import gc
import itertools
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradrules as gr
from gradrules.core.levels import this_thread

X = np.array([0.3, 0.7, 1.1])
SLOPE = 6 * X**5
errors = pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])


def sixth_powers(visit=lambda place: None):
    @gr.grad
    def square(x):
        visit("rule")
        return x * x, lambda g: visit("pullback") or (2 * x * g,)

    def f(x):
        y = x * 1
        y *= x
        y[1:] *= x[1:]
        visit("function")
        y[0] = y[0] * x[0]
        y[:] = square(y)
        return np.sum(y)

    return f


@errors
@pytest.mark.parametrize("place", ["function", "rule", "pullback"])
@pytest.mark.parametrize("way", ["reverse", "forward", "overdub", "numpy", "native"])
def test_users_code_raises(way, place, error):
    failing = set()

    def visit(here):
        if here in failing:
            raise error

    f = sixth_powers(visit)
    backend = gr.Forward() if way == "forward" else None
    slope = gr.gradient(gr.overdub(f) if way == "overdub" else f, backend=backend)
    if way in ("numpy", "native"):
        slope = gr.prepare(slope, engine=way)
    for _ in range(2):
        failing.add(place)
        with pytest.raises(error):
            slope(X)
        failing.clear()
        assert not this_thread.traces and gc.isenabled()
        assert_allclose(slope(X), SLOPE)
        getattr(slope, "reset", tuple)()


@errors
@pytest.mark.parametrize("place", ["function", "rule", "pullback"])
def test_a_checkpoint_raises_in_a_sweep(place, error):
    failing = set()

    def visit(here):
        if here in failing:
            raise error

    def f(x):
        y = x * 1
        total = gr.checkpoint(sixth_powers(visit))(y)
        y *= x
        return total + np.sum(y)

    _, pullback = gr.vjp(f, X)
    failing.add(place)
    with pytest.raises(error):
        pullback(1.0)
    failing.clear()
    for _ in range(2):
        assert_allclose(pullback(1.0)[0], SLOPE + 2 * X)


@errors
@pytest.mark.parametrize("place", ["rule", "pullback"])
def test_an_opaque_rule_raises_in_a_replay(engine, place, error):
    failing = set()

    def visit(here):
        if here in failing:
            raise error

    @gr.grad(opaque=True)
    def square(x):
        visit("rule")
        return x * x, lambda g: visit("pullback") or (2 * x * g,)

    slope = gr.prepare(gr.gradient(lambda x: np.sum(square(x**3))), engine=engine)
    slope(X)
    failing.add(place)
    with pytest.raises(error):
        slope(2 * X)
    failing.clear()
    assert_allclose(slope(X), SLOPE)


def is_interrupted(call, count, kind, only=""):
    """Raises KeyboardInterrupt at one of the lines or calls that run, as Ctrl-C would."""
    seen = itertools.count()

    def hook(frame, event, arg):
        code = frame.f_code
        if code.co_name in ("__enter__", "__exit__") or "gradrules" not in code.co_filename:
            return None
        if event == kind and code.co_filename.endswith(only) and next(seen) == count:
            raise KeyboardInterrupt
        return hook if kind == "line" else None

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return next(seen) > count  # it landed in a finalizer, where Python drops it


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_sweep_with_writes_is_interrupted_at_every_line():
    _, pullback = gr.vjp(sixth_powers(), X)
    for count in itertools.count():
        if not is_interrupted(lambda: pullback(1.0), count, "line", "sweep.py"):
            break
        assert_allclose(pullback(1.0)[0], SLOPE, err_msg=f"after line {count}")
    assert count > 50


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_tracing_and_compiling_are_interrupted_all_along(engine):
    slope = gr.prepare(gr.gradient(sixth_powers()), engine=engine)
    count = 0
    while is_interrupted(lambda: slope(X), count, "call"):
        assert not this_thread.traces and gc.isenabled()
        assert_allclose(slope(X), SLOPE, err_msg=f"after call {count}")
        slope.reset()
        count += 1 + count // 6
    assert count > 500


@errors
def test_the_compiler_is_interrupted(error, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADRULES_CACHE_DIR", str(tmp_path / "cache"))
    inner = np.arcsinh if error is KeyboardInterrupt else np.arctan
    slope = gr.prepare(lambda x: np.cosh(inner(x)) * np.tan(x) - x, engine="native")

    def fail(*args, **kwargs):
        raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(subprocess, "Popen", fail)
        slope(X)
    assert_allclose(slope(X), np.cosh(inner(X)) * np.tan(X) - X)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("mode", [lambda f: f, gr.derivative], ids=["value", "derivative"])
def test_a_loop_that_does_not_end_is_interrupted(mode, is_first, engine):
    def f(x):
        y = x
        while y < 1:
            y = y * 1.5
        return y

    fast = gr.prepare(mode(f), engine=engine)
    if not is_first:
        fast(0.5)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    timer = threading.Timer(1.5, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            fast(-1.0)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert not this_thread.traces and fast(0.25) == mode(f)(0.25)
