"""Less usual ways to reach a variable."""

import collections
import configparser
import contextlib
import contextvars
import dataclasses
import functools
import threading
import typing
import weakref

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, optimize
from states import State, no_source, prepared, quiet, right_or_told, sees

import gradrules as gr

pytestmark = pytest.mark.filterwarnings("error")
G = 2.0


def test_attr_dict():
    class Config(dict):
        __getattr__ = dict.__getitem__

    c = Config(a=2.0, b=3.0)
    sees(lambda x: c.a * x + c["b"], lambda: c.update(a=5.0))


def test_optimize_result():
    r = optimize.OptimizeResult(x=2.0, fun=1.0)
    sees(lambda x: r.x * x + r["fun"], lambda: r.update(x=5.0))


def test_method_replaced_on_class():
    class M:
        def act(self, x):
            return 2 * x

    m = M()
    sees(lambda x: m.act(x), lambda: setattr(M, "act", lambda self, x: 3 * x))


def test_method_overridden_on_argument():
    class M:
        def act(self, x):
            return 2 * x

    a, b, p = M(), M(), prepared(lambda x, m: m.act(x))
    b.act = np.sin
    p(1.0, a)
    assert p(1.0, b) == np.sin(1.0)


def test_class_attribute_through_super():
    class A:
        k = 2.0

    class B(A):
        def f(self, x):
            return super().k * x

    sees(B().f, lambda: setattr(A, "k", 4.0))


def test_class_variable_of_dataclass_argument():
    @dataclasses.dataclass
    class C:
        k: float
        g: typing.ClassVar[float] = 9.8

    p, c = prepared(lambda x, c: c.g * c.k * x), C(1.0)
    p(1.0, c)
    C.g = 1.0
    right_or_told(lambda: p(1.0, c), 1.0)


def test_lazy_cache_changed_later():
    m = State(K=None)

    def f(x):
        if m.K is None:
            m.K = np.ones(3)
        return np.sum(m.K * x)

    sees(f, lambda: setattr(m, "K", np.zeros(3)), "warn")


@pytest.mark.parametrize("kind", ["none", "get", "no_source"])
def test_step_that_is_used(kind):
    o, d, D = State(t=None), {}, np.arange(10.0)

    def none(x):
        o.t = 1 if o.t is None else o.t + 1
        return D[o.t] * x

    def get(x):
        d["t"] = d.get("t", 0) + 1
        return D[d["t"]] * x

    bare = no_source("t = 0\ndef f(x):\n global t\n t += 1\n return t * x")
    p = prepared({"none": none, "get": get, "no_source": bare}[kind])
    p(1.0)
    right_or_told(lambda: p(1.0), 2.0)


@pytest.mark.parametrize("make", [collections.deque, set, dict.fromkeys, np.array])
def test_objects_in_other_containers(make):
    o = State(k=2.0)
    held = make([o])
    sees(lambda x: sum(each.k * x for each in held), lambda: setattr(o, "k", 3.0))


def test_ragged_array():
    c = np.array([np.ones(2), np.ones(3)], dtype=object)
    sees(lambda x: np.sum(c[1] * x), lambda: c[1].fill(3.0))


def test_user_list():
    c = collections.UserList([2.0])
    sees(lambda x: c[0] * x, lambda: c.__setitem__(0, 3.0))


def test_thread_local():
    c = threading.local()
    c.k = 2.0
    sees(lambda x: c.k * x, lambda: setattr(c, "k", 3.0))


def test_context_variable():
    c = contextvars.ContextVar("c", default=2.0)
    sees(lambda x: c.get() * x, lambda: c.set(3.0))


def test_weak_reference():
    parent = weakref.ref(o := State(k=2.0))
    sees(lambda x: parent().k * x, lambda: setattr(o, "k", 3.0))


def test_row_of_structured_array():
    row = np.ones(2, dtype=[("k", float)])[0]
    sees(lambda x: row["k"] * x, lambda: row.__setitem__("k", 3.0))


def test_attribute_of_array_subclass():
    a = np.ones(3).view(type("Signal", (np.ndarray,), {}))
    a.dt = 1.0
    sees(lambda x: a.dt * x, lambda: setattr(a, "dt", 3.0))


def test_frame_attrs():
    df = pd.DataFrame({"a": [1.0]})
    df.attrs["dt"] = 2.0
    sees(lambda x: df.attrs["dt"] * x, lambda: df.attrs.update(dt=3.0))


def test_setting_of_scipy_object():
    g = interpolate.RegularGridInterpolator((np.arange(5.0),), np.arange(5.0) ** 2)
    sees(lambda x: g([1.5])[0] * x, lambda: setattr(g, "method", "nearest"))


@pytest.mark.parametrize("f", [lambda x: eval("G * x"), lambda x: globals()["G"] * x])
def test_eval_and_globals(f):
    globals()["G"] = 2.0
    sees(f, lambda: globals().update(G=3.0))


def test_argument_of_function_without_source():
    p, m = prepared(no_source("def f(x, m): return m.k * x")), State(k=1.0)
    p(1.0, m)
    m.k = 2.0
    assert p(1.0, m) == 2.0


@pytest.mark.parametrize(
    "test",
    [lambda k: k is np.inf, lambda k: not hasattr(k, "shape"), lambda k: (k > 1) is True],
    ids=["is_inf", "hasattr_shape", "is_true"],
)
def test_float_attribute_acts_as_a_float(test):
    assert prepared(lambda x, o: x if test(o.k) else -x)(1.0, State(k=np.inf)) == 1


def test_configparser():
    c = configparser.ConfigParser()
    c["s"] = {"k": "2"}
    assert prepared(lambda x: c.getfloat("s", "k") * x)(1.0) == 2


def test_singledispatch():
    @functools.singledispatch
    def g(a):
        return 0

    g.register(int, lambda a: 2)
    assert prepared(lambda x: g(1) * x)(1.0) == 2


def test_rule_reads_its_object_argument():
    square = gr.primitive(lambda x, o: o.k * x * x)

    @gr.grad(of=square)
    def _(x, o):
        return square(x, o), lambda g: (2 * o.k * x * g, None)

    o, p = State(k=2.0), prepared(gr.gradient(lambda x, o: square(x, o)))
    p(1.0, o)
    o.k = 3.0
    assert p(1.0, o) == 6


def test_a_float_that_is_followed_is_still_itself():
    def f(x, o):
        twin = State(k=o.k)
        return x if twin.k is o.k else -x

    assert prepared(f)(1.0, State(k=2.0)) == 1


def test_a_context_manager_is_no_iterator_of_data():
    @contextlib.contextmanager
    def timed():
        yield

    quiet(eval("lambda x: x.sum() * bool(entered.gen)", {"entered": timed()}))


@pytest.mark.parametrize("changes", ["warn", "follow"])
def test_what_a_subclass_of_thread_reads(changes):
    settings = {"k": 2.0}

    class Worker(threading.Thread):
        def run(self):
            self.out = settings["k"]

    def f(x):
        (worker := Worker()).start()
        worker.join()
        return worker.out * x

    sees(f, lambda: settings.update(k=3.0), changes)


def test_a_variable_of_a_protocol():
    class Scaled(typing.Protocol):
        rate = 2.0

    class Model(Scaled):
        pass

    model, factors = Model(), [1.0]
    scale = no_source("def f(x, model): return model.rate * x")
    fast = gr.prepare(lambda x: factors[0] * scale(x, model), engine="numpy", changes="follow")
    assert fast(3.0) == 6
    Scaled.rate = 4.0
    assert fast(3.0) == 12
