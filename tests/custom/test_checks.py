from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import gradrules as gr

X = np.array([1.0, 2.0])


def gradient(f, *args):
    return gr.gradient(lambda x: np.sum(f(x, *args)))(X)


def with_pullback(pullback, imported):
    if not imported:
        return gr.grad(lambda x, *scales: (4 * x, pullback))
    return gr.grad_from_rule(rule=lambda f, x, *scales: (4 * x, pullback))(lambda x, *scales: 4 * x)


@pytest.mark.parametrize(
    ("imported", "pullback", "message"),
    [
        (
            False,
            lambda g: (g, None),
            r"2 tangents for 3 parameters \(x, scales\[0\], scales\[1\]\)",
        ),
        (False, lambda g: (g, None, None, None), "4 tangents for 3"),
        (False, lambda g: [g, None, None], "a list of 3, not a tuple"),
        (False, lambda g: g, "an array of shape .*not a tuple"),
        (False, lambda g: (g[:1], None, None), r"shape \(1,\) for x, which has shape \(2,\)"),
        (False, lambda g: (0.0, None, None), "unbroadcast"),
        (False, lambda g: ("g", None, None), "a str for x"),
        (True, lambda g: (g, None, None), r"3 tangents for 4 parameters \(f, x, "),
        (True, lambda g: (None, g, None, None, None), "5 tangents for 4"),
        (True, lambda g: [None, g, None, None], "not a tuple"),
        (True, lambda g: (None, g[:, None], None, None), r"shape \(2, 1\) for x"),
    ],
)
def test_bad_tangents(imported, pullback, message):
    with pytest.raises(gr.TangentError, match=message) as caught:
        gradient(with_pullback(pullback, imported), 1, 2)
    assert "(test_checks.py:" in str(caught.value)


def test_the_count_is_checked_on_every_call():
    answers = iter([(X,), (X, X)])
    f = with_pullback(lambda g: next(answers), imported=False)
    gradient(f)
    with pytest.raises(gr.TangentError):
        gradient(f)


def test_tangents_are_projected():
    f = gr.grad(lambda x: (4 * x, lambda g: (g * np.complex128(3 + 1j),)))
    found = gr.gradient(lambda x: np.sum(f(x)))(X.astype("f"))
    np.testing.assert_array_equal(found, np.float32([3, 3]), strict=True)


class Pair(NamedTuple):
    a: float
    b: float


@dataclass
class Params:
    pair: Pair
    table: dict
    label: str


def test_containers_in_and_out():
    seen = []

    @gr.grad
    def f(p):
        def pullback(g):
            seen.append(g)
            return (Params(Pair(3 * g["y"], None), {"v": gr.ZeroTangent(), "w": [X]}, None),)

        return {"y": 4 * p.pair.a, "unused": X, "n": 3, "status": "ok"}, pullback

    p = Params(Pair(1.0, 2.0), {"w": [X], "v": (1.0,)}, "name")
    found = gr.gradient(lambda p: f(p)["y"])(p)
    assert (found.pair, found.label, found.table["v"]) == (Pair(3, 0), None, (0,))
    np.testing.assert_array_equal(found.table["w"], [X])
    (g,) = seen
    assert (g["n"], g["status"], g["unused"].tolist()) == (None, None, [0, 0])


@pytest.mark.parametrize("tangent", [{"b": 1.0}, [1.0], 1.0])
def test_a_tangent_in_another_container(tangent):
    f = gr.grad(lambda p: (p["a"], lambda g: (tangent,)))
    with pytest.raises(gr.TangentError, match="same container"):
        gr.gradient(f)({"a": 1.0})


def test_a_value_that_could_hide_a_derivative():
    with pytest.raises(gr.TangentError, match="returned a range"):
        gradient(gr.grad(lambda x: ((x, range(2)), lambda g: (g[0],))))


def test_an_object_array_counts_as_a_tracked_array():
    @gr.grad
    def f(x: gr.TrackedArray):
        return 4 * x, lambda g: (3 * g,)

    assert gradient(lambda x: f(np.array([x[1], 1.0, x[1]]))).tolist() == [0, 6]


def test_unbroadcast():
    assert gr.unbroadcast(np.ones((4, 3, 2)), np.ones((3, 1))).tolist() == [[8.0]] * 3
    assert gr.unbroadcast(X, 1.0) == 3
    with pytest.raises(gr.TangentError):
        gr.unbroadcast(X, np.ones(3))
