"""A function that is given new code, as by a reloader, and a class that is given a new member."""

import functools
import threading

import numpy as np
import pytest
from states import prepared

import gradrules as gr

pytestmark = pytest.mark.filterwarnings("error")


def double(x):
    return 2 * x


def triple(x):
    return 3 * x


def in_a_loop(x):
    total = 0.0
    for _ in range(5000):
        total += double(x)
    return total / 5000


@gr.grad
def with_rule(x):
    return double(x), lambda g: (double(g),)


class Base:
    def method(self, x):
        return 2 * x

    @staticmethod
    def static(x):
        return 2 * x

    def __call__(self, x):
        return 2 * x

    def __mul__(self, x):
        return 2 * x

    @property
    def slope(self):
        return 2.0

    @functools.cached_property
    def cached(self):
        return 2.0


class Model(Base):
    pass


MODEL = Model()


def triple_method(self, x):
    return 3 * x


def check_change(f, change):
    warning, following = (prepared(gr.gradient(f), changes=c) for c in ("warn", "follow"))
    for _ in range(30):  # past the calls in which everything is compared
        assert np.isclose(warning(1.0), 2) and np.isclose(following(1.0), 2)
    change()
    assert np.isclose(following(1.0), 3)
    with pytest.warns(gr.StaleWarning, match="double|Base|Model"):
        assert np.isclose(warning(1.0), 2)


@pytest.mark.parametrize("f", [double, lambda x: double(x), in_a_loop, with_rule])
def test_a_function_gets_new_code(monkeypatch, f):
    check_change(f, lambda: monkeypatch.setattr(double, "__code__", triple.__code__))


@pytest.mark.parametrize(
    ("name", "f"), [("method", MODEL.method), ("__mul__", lambda x: MODEL * x)]
)
def test_a_method_gets_new_code(monkeypatch, name, f):
    new = triple_method.__code__
    check_change(f, lambda: monkeypatch.setattr(vars(Base)[name], "__code__", new))


@pytest.mark.parametrize(
    ("name", "new", "f"),
    [
        ("method", triple_method, lambda x: MODEL.method(x)),
        ("method", triple_method, lambda x: Model().method(x)),
        ("method", triple_method, lambda x: Base.method(None, x)),
        ("static", staticmethod(triple), lambda x: Model.static(x)),
        ("__call__", triple_method, MODEL),
        ("__mul__", triple_method, lambda x: MODEL * x),
        ("slope", property(lambda self: 3.0), lambda x: MODEL.slope * x),
        ("cached", 3.0, lambda x: Model().cached * x),
    ],
)
def test_a_class_gets_a_new_member(monkeypatch, name, new, f):
    check_change(f, lambda: monkeypatch.setattr(Base, name, new))


@pytest.mark.parametrize(
    ("name", "f"), [("method", lambda x: Model().method(x)), ("__mul__", lambda x: MODEL * x)]
)
def test_a_subclass_gets_a_member_in_place_of_an_inherited_one(monkeypatch, name, f):
    check_change(f, lambda: monkeypatch.setattr(Model, name, triple_method, raising=False))


def test_rewritten_code_that_another_thread_lends_is_no_change():
    fast, results = prepared(lambda x: MODEL * x), []
    fast(1.0)

    def replay_meanwhile(x):
        y = MODEL * x
        thread = threading.Thread(target=lambda: results.append(fast(1.0)))
        thread.start()
        thread.join()
        return y

    assert gr.gradient(gr.overdub(replay_meanwhile))(1.0) == 2
    assert results == [2]
