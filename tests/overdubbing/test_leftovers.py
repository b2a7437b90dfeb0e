import collections
import dataclasses
import functools
import json
import math
import operator
import types

import numpy as np
import pytest
from overdubbing.checks import X, check_like_plain

import gradrules as gr


@dataclasses.dataclass
class Record:
    value: float


class Slotted:
    __slots__ = ("value",)


class Objective:
    best = np.inf
    total = 0.0

    def __init__(self):
        self.log, self.table, self.slotted = collections.deque(), {}, Slotted()

    def __call__(self, x):
        value = x @ x
        self.best = min(self.best, float(value))
        self.log.append((value, [Record(value)], types.SimpleNamespace(x=x)))
        self.table.setdefault("all", []).append(value)
        self.table["last"] = self.slotted.value = value
        Objective.total += value
        return value


@pytest.mark.parametrize(
    "operator", [gr.gradient, gr.hessian, lambda f: gr.prepare(gr.gradient(f))]
)
def test_an_object_is_usable_afterwards(operator):
    objective = Objective()
    operator(gr.overdub(objective))(X)
    value, (record,), space = objective.log[0]
    kept = [objective.best, value, record.value, objective.slotted.value, Objective.total]
    assert all(issubclass(type(v), float) for v in kept) and type(space.x) is np.ndarray
    assert json.loads(json.dumps(objective.table))["last"] == objective(X) == X @ X


def test_a_closure_is_usable_afterwards():
    best = np.inf

    def f(x):
        nonlocal best
        best = min(best, x @ x)
        return x @ x

    gr.gradient(gr.overdub(f))(X)
    assert f(X) == best == X @ X


def test_a_cache_that_hits_in_a_later_call_is_told():
    cache = {}

    def f(x):
        if "x" not in cache or not np.array_equal(x, cache["x"]):
            cache.update(x=x.copy(), value=x @ x)
        return cache["value"]

    gradient = gr.gradient(gr.overdub(f))
    assert gradient(2 * X).tolist() == (4 * X).tolist() and gradient(X).tolist() == (2 * X).tolist()
    with pytest.warns(gr.DerivativeWarning, match="cached result has no"):
        gradient(X)


def test_a_checkpoint_still_sees_what_was_stored():
    weights, model = {}, types.SimpleNamespace()

    def f(x):
        weights["w"], model.b = x[0], x[1]
        return gr.checkpoint(lambda h: math.sin(weights["w"] * h + model.b))(x[2])

    check_like_plain(f)


def test_a_checkpoint_that_reads_a_filled_array():
    def f(x):
        work = np.zeros(2)
        work[:] = x[:2]
        return gr.checkpoint(lambda h: np.sin(work * h).sum())(x[2])

    check_like_plain(f)


def test_a_partial_and_a_default_are_usable_afterwards():
    kept = []

    def f(x):
        kept.extend([functools.partial(operator.mul, x[0]), lambda t, a=x[1]: a * t])
        return x[0]

    gr.gradient(gr.overdub(f))(X)
    assert [g(2.0) for g in kept] == [2 * X[0], 2 * X[1]]
