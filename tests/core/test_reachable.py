"""The walk of what a function can reach, and the copies that are made along it."""

import collections
import functools
import types

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

import gradrules as gr
from gradrules.core.copying import Copier
from gradrules.core.reachable import MISSING, Reachable


def reaches(function, array, **options):
    return any(found is array for found in Reachable(function, **options).arrays)


class Holder:
    def __init__(self, work, other=None):
        self.work, self.other = work, other

    def method(self):
        return self.alias

    @property
    def alias(self):
        return self.work

    def __matmul__(self, x):
        return self.work @ x


class Slotted:
    __slots__ = ("work",)


def slotted(a):
    holder = Slotted()
    holder.work = a
    return holder


def chain(a):
    for _ in range(5000):
        a = types.SimpleNamespace(work=a)
    return a


def on_class(a):
    return type("Shared", (), {"work": a})()


def in_module(a):
    module = types.ModuleType("users_module")
    module.work = a
    return module


def read_work(holder):
    return holder.work


WAYS = {
    "long list": (lambda a: [*range(1000), a], lambda h: h[-1]),
    "deep": (chain, lambda h: h.work),
    "dict": (lambda a: collections.OrderedDict(k=(a,)), lambda h: h["k"]),
    "deque": (lambda a: collections.deque([a]), lambda h: h[0]),
    "method and property": (Holder, lambda h: h.method()),
    "special method": (Holder, lambda h: h @ 1),
    "helper": (Holder, lambda h: read_work(h)),
    "getattr": (Holder, lambda h: getattr(h, "wo" + "rk")),
    "slot": (slotted, lambda h: h.work),
    "class attribute": (on_class, lambda h: h.work),
    "module": (in_module, lambda h: h.work),
    "partial": (lambda a: functools.partial(np.dot, b=a), lambda h: h(1)),
    "default": (lambda a: lambda *, b=a: b, lambda h: h()),
    "bound": (lambda a: a.dot, lambda h: h(1)),
    "cached": (lambda a: functools.cache(lambda: a), lambda h: h()),
    "primitive": (lambda a: gr.primitive(lambda x: a), lambda h: h(1)),
    "operator": (lambda a: LinearOperator((2, 2), lambda x: a * x), lambda h: h @ 1),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_array_is_found(way):
    array, (hold, use) = np.ones(2), WAYS[way]
    holder = hold(array)
    assert reaches(lambda: use(holder), array)


def test_all_of_a_library_object_counts():
    matrix = sparse.csr_array(np.eye(2))
    assert reaches(lambda g: matrix @ g, matrix.data)


def test_what_no_code_mentions_is_left_out():
    holder = Holder(np.ones(2), np.ones(3))
    assert not reaches(lambda: holder.work, holder.other)


def test_a_log_can_be_left_out():
    log = [np.ones(2)]
    assert reaches(lambda g: log.append(g), log[0])
    assert not reaches(lambda g: log.append(g), log[0], watching=True)
    assert reaches(lambda g: log.append(log[0]), log[0], watching=True)


def test_the_walk_runs_no_users_code():
    class Touchy:
        def __getattr__(self, name):
            raise AssertionError(name)

        @property
        def work(self):
            raise AssertionError

    touchy = Touchy()
    assert Reachable(lambda: touchy.work + touchy.missing).arrays == []


def doubling(value):
    return 2 * value if type(value) is np.ndarray else MISSING


def test_a_copy_keeps_cycles_and_sharing_and_leaves_the_original():
    items = [np.ones(1)]
    holder = Holder(items, items)
    items.append(holder)

    def f():
        return holder.work, holder.other, f

    work, other, itself = (copy := Copier(Reachable(f), doubling).copy(f))()
    assert work is other and work[1].work is work and itself is copy
    assert (work[0], items[0]) == (2, 1)


def test_a_copy_has_no_limit_of_depth():
    holder = chain(np.ones(1))

    def f():
        found = holder
        while not isinstance(found, np.ndarray):
            found = found.work
        return found

    assert Copier(Reachable(f), doubling).copy(f)() == 2
