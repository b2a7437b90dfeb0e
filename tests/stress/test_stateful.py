"""Objectives with state, called as an optimiser calls them. Each result is right, or told."""

import math
import random
import warnings

import numpy as np
import pytest

import gradrules as gr

# Terms of an objective. Each takes the model, which holds its state, and the point.


def smooth(m, x):
    return m.rate * np.sum(np.sin(x + m.data))


def counted(m, x):
    m.calls += 1
    m.log.append("called")
    return x[0] * x[1] * m.options["weight"]


def work_array(m, x):
    for i in range(3):
        m.work[i] = math.exp(m.rate * x[i] / 4)
    return m.work @ m.data


def lazy_constant(m, x):
    if m.table is None:
        m.table = np.arange(3.0)
    return m.table @ x**2


def distance(m, x):
    return np.linalg.norm(x) ** 2 + abs(x[0]) ** 2


def handler(m, x):
    try:
        return math.log(x[0] + 0.25)
    except ValueError:
        return m.rate * x[1]


def division(m, x):
    try:
        return float(x[2]) / m.options["divisor"]
    except ZeroDivisionError:
        return x[1]


def power(m, x):
    return (1 + x[0] ** 2) ** m.steps


def memo(m, x):
    if m.last is None or not np.array_equal(x, m.last):
        m.last, m.value = x.copy(), np.sum((x - 2) ** 2)
    return m.value


def close_memo(m, x):
    if m.near is None or np.max(np.abs(x - m.near)) > 1e-13:
        m.near, m.near_value = x.copy(), np.sum(np.cos(x + 1))
    return m.near_value


def shortcut(m, x):
    return np.log(3.0) if x[1] == 0 else np.expm1(np.log(3.0) * x[1]) / x[1]


def skipped_gain(m, x):
    return x[2] * m.data.sum() if x[2] else 0.0


def warm_start(m, x):
    y, target = m.root, 2 + np.sin(x[0])
    while abs(y * y - target) > 1e-14:
        y = (y + target / y) / 2
    m.root = gr.stop_gradient(y)
    return y


def bisection(m, x):
    low, high = 0.0, 4.0
    for _ in range(54):
        middle = (low + high) / 2
        low, high = (middle, high) if middle**2 - (2 + np.sin(x[1])) < 0 else (low, middle)
    return middle


def penalty(m, x):
    try:
        return float(np.sum(x)) ** 2
    except Exception:
        return 1e10


HEALTHY = [smooth, counted, work_array, lazy_constant, distance, handler, division, power, penalty]
RISKY = [memo, close_memo, shortcut, skipped_gain, warm_start, bisection]
CHANGES = [
    lambda m, v: setattr(m, "rate", v),
    lambda m, v: setattr(m, "steps", 1 + int(2 * v)),
    lambda m, v: m.data.__setitem__(1, v),
    lambda m, v: setattr(m, "data", v * m.data),
    lambda m, v: m.options.update(weight=v),
    lambda m, v: m.options.update(divisor=0.0 if v < 1 else v),
]
WAYS = {
    "reverse": lambda m: gr.gradient(m.f),
    "overdub": lambda m: gr.gradient(gr.overdub(m.f)),
    "forward": lambda m: gr.gradient(gr.overdub(m.f), backend=gr.Forward()),
    "warn": lambda m: gr.prepare(gr.gradient(m.f), engine="numpy"),
    "follow": lambda m: gr.prepare(gr.gradient(m.f), engine="numpy", changes="follow"),
    "argument": lambda m: (
        lambda x, fast=gr.prepare(gr.gradient(Model.f, 1), engine="numpy"): fast(m, x)  # noqa: B008
    ),
}


class Model:
    def __init__(self, terms):
        self.terms, self.rate, self.steps, self.data = terms, 1.0, 1, np.array([1.0, 2.0, 3.0])
        self.options = {"weight": 1.0, "divisor": 2.0}
        self.calls, self.log, self.work, self.root = 0, [], np.zeros(3), 1.0
        self.table = self.last = self.near = None

    def f(self, x):
        return sum(term(self, x) for term in self.terms)

    def without_history(self):
        new = Model(self.terms)
        new.rate, new.steps, new.data, new.options = self.rate, self.steps, self.data, self.options
        return new


def differences(model, x):
    f = lambda x: model.without_history().f(x)  # noqa: E731
    return np.array([f(x + h) - f(x - h) for h in 1e-5 * np.eye(3)]) / 2e-5


def run(seed, way, terms, changes):
    """Whether each gradient was right, and whether it was told."""
    chance = random.Random(seed)
    model = Model(chance.sample(terms, chance.randint(1, 3)))
    gradient, x, outcomes = WAYS[way](model), np.zeros(3), []
    for _ in range(8):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                if chance.random() < 0.5:
                    model.f(x)
                is_right = np.allclose(gradient(x.copy()), differences(model, x), 1e-5, 1e-6)
                is_told = any(w.category in (gr.DerivativeWarning, gr.StaleWarning) for w in caught)
            except gr.GradRulesError:
                is_right, is_told = False, True
        outcomes.append((is_right, is_told))
        assert is_right or is_told, (seed, [term.__name__ for term in model.terms], x)
        if changes and chance.random() < 0.3:
            chance.choice(CHANGES)(model, chance.uniform(0.5, 1.5))
        if chance.random() < 0.6:  # else the point is repeated
            x = np.array([chance.choice([0.0, chance.uniform(-1, 1)]) for _ in range(3)])
    return outcomes


@pytest.mark.parametrize("way", WAYS)
def test_each_gradient_is_right_or_told(way):
    outcomes = [each for seed in range(30) for each in run(seed, way, HEALTHY + RISKY, True)]
    assert (False, True) in outcomes
    assert (True, False) in outcomes


@pytest.mark.parametrize("way", ["overdub", "forward", "warn", "follow", "argument"])
def test_healthy_code_is_right_and_not_told(way):
    for seed in range(20):
        assert set(run(seed, way, HEALTHY, changes=way != "warn")) == {(True, False)}, seed
