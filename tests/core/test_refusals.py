import contextlib
import gc
import math
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import optimize

import gradrules as gr

X = np.array([0.3, 0.7, 1.1])


def refuse(x):
    """Refused with and without overdub."""
    return np.frombuffer(x.tobytes())[0]


def broad(x):
    try:
        return refuse(x)
    except Exception:
        return x @ x


def by_name(x):
    try:
        return refuse(x)
    except (gr.EscapeError, gr.NoRuleError):
        return x @ x


def suppressed(x):
    with contextlib.suppress(TypeError):
        return refuse(x)
    return x @ x


def returned_in_finally(x):
    try:
        refuse(x)
    finally:
        return x @ x  # noqa: B012


def translated(x):
    def inner():
        try:
            refuse(x)
        except TypeError as error:
            raise RuntimeError("the model failed") from error

    with contextlib.suppress(RuntimeError):
        inner()
    return x @ x


def unread_future(x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(refuse, x)
    return x @ x


def lost_in_a_thread(x):
    thread = threading.Thread(target=refuse, args=(x,))
    thread.start()
    thread.join()
    return x @ x


def checkpointed(x):
    return gr.checkpoint(broad)(x)


def told(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        action()
    return [w for w in seen if w.category is gr.DerivativeWarning]


OPERATORS = {
    "reverse": gr.gradient,
    "forward": lambda f: gr.gradient(f, backend=gr.Forward()),
    "chunks": lambda f: gr.jacobian(f, backend=gr.Forward(1)),
    "sparse": lambda f: gr.jacobian(f, backend=gr.Sparse()),
    "hessian": gr.hessian,
}
CATCHING = [broad, by_name, suppressed, returned_in_finally, translated, checkpointed]


@pytest.mark.parametrize("wrap", [lambda f: f, gr.overdub], ids=["plain", "overdub"])
@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
@pytest.mark.parametrize("f", [*CATCHING, unread_future, lost_in_a_thread])
def test_a_caught_refusal_is_told_once_in_each_call(f, operator, wrap, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    eager = operator(wrap(f))
    prepared = gr.prepare(eager, engine="numpy")
    for call in (eager, prepared, prepared):
        (warning,) = told(lambda call=call: call(X))
        assert warning.filename == __file__
        assert ("a handler caught" if f in CATCHING else "in a thread") in str(warning.message)
        assert "tobytes" in str(warning.message)


def test_the_message_has_both_lines_and_the_refusals_own_fix():
    def f(x):
        try:
            return math.log(x[0])
        except Exception:
            return 1e10

    (warning,) = told(lambda: gr.gradient(f)(X))
    assert warning.lineno == f.__code__.co_firstlineno + 2
    assert "gr.overdub" in str(warning.message)


def test_a_rule_that_is_missing():
    def f(x):
        try:
            return gr.primitive(lambda t: 2 * t)(x)
        except NotImplementedError:
            return x

    with pytest.warns(gr.DerivativeWarning, match="NoRuleError"):
        gr.gradient(f)(1.0)


def test_a_refusal_that_compiled_code_replaces_with_its_own_error():
    def f(x):
        try:
            return optimize.brentq(lambda z: z - 0.5, x[0], 2)
        except Exception:
            return 1e10

    with pytest.warns(gr.DerivativeWarning, match="refusal"):
        gr.gradient(f)(X)


def test_other_routes_and_delivered_errors_are_healthy():
    class Model:
        def __init__(self, x):
            self.x = x

        @property
        def raw(self):
            return self.x.data

    def f(x):
        hasattr(x, "data"), hasattr(Model(x), "raw")
        with contextlib.suppress(TypeError):
            return float(x)  # the plain call fails here too
        with contextlib.suppress(gr.EscapeError):
            gr.gradient(math.sin)(1.0)
        return x @ x

    assert gr.gradient(f)(X).tolist() == (2 * X).tolist()


def test_a_refusal_that_ends_the_call_is_only_raised():
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(refuse, x)
        try:
            return future.result()
        except TypeError:
            raise

    with pytest.raises(gr.EscapeError):
        gr.gradient(f)(X)


def test_an_unrelated_thread_does_not_warn_here():
    kept = []
    gr.gradient(lambda x: kept.append(x) or x @ x)(X)

    def elsewhere():
        with contextlib.suppress(gr.EscapeError):
            gr.gradient(math.sin)(1.0)
        with contextlib.suppress(gr.EscapeError):
            np.sin(kept[0])

    def f(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(elsewhere).result()
        return x @ x

    assert gr.gradient(f)(X).tolist() == (2 * X).tolist()


def test_many_refusals_keep_few_frames_alive():
    alive = weakref.WeakSet()

    class Large:
        pass

    def attempt(x):
        alive.add(held := Large())
        return broad(x), held

    def f(x):
        for _ in range(300):
            attempt(x)
        gc.collect()
        assert len(alive) < 20
        return x @ x

    assert len(told(lambda: gr.gradient(f)(X))) == 1


def test_a_refused_array_that_compiled_code_replaces_with_its_own_error():
    def f(x):
        try:
            return optimize.fsolve(lambda z: z - x[0], 1.0)[0]
        except Exception:
            return 1e10

    (warning,) = told(lambda: gr.gradient(f)(X))
    assert "compiled code met a refusal" in str(warning.message)
