"""Helpers for tests of prepared functions that have state."""

import warnings

import numpy as np

import gradrules as gr

X = np.array([1.0, 2.0, 3.0])


class State:
    def __init__(self, /, **k):
        self.__dict__.update(k)


def prepared(f, **k):
    return gr.prepare(f, engine="numpy", **k)


def right_or_told(call, expected):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        got = call()
    assert told or np.allclose(got, expected), (got, expected)


def sees(f, change, changes="follow"):
    p = prepared(f, changes=changes)
    p(1.0), p(1.0)
    change()
    right_or_told(lambda: p(1.0), f(1.0))


def draws_or_tells(p, *args):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        a, b = p(1.0, *args), p(1.0, *args)
    assert told or a != b


def no_source(text):
    exec(text, scope := {"np": np})
    return scope["f"]


def quiet(f, *args, **k):
    p = prepared(f, **k)
    for i in range(40):
        p(X + i, *args)
