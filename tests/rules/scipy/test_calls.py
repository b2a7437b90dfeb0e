"""The table of SciPy's calls: the plain value, both modes, a replay, and second derivatives."""

import numpy as np
import pytest
from support import SCIPY, since

import gradrules as gr

from .calls import every_call


def leaves(result):
    if isinstance(result, (tuple, list)):
        return [leaf for part in result for leaf in leaves(part)]
    return [result]


def weighted_sum(parts):
    """One real number that depends on every element."""
    total = 0.0
    for k, part in enumerate(parts):
        angles = np.arange(np.size(part)).reshape(np.shape(part)) + k + 1.0
        weights = np.cos(angles**1.5) + (1j * np.sin(angles) if np.iscomplexobj(part) else 0)
        total = total + np.real(np.sum(weights * part))
    return total


def slope(f, x, v, h):
    near, far = ((f(x + k * v) - f(x - k * v)) / (2 * k) for k in (h, 2 * h))
    return (4 * near - far) / 3


def parameter(call):
    return pytest.param(call, id=call.names.replace(" ", "+"), marks=since(call.since, SCIPY))


@pytest.mark.parametrize("call", [parameter(call) for call in every_call()])
def test_call(call):
    x, followed, seen = np.array(call.x, float), gr.overdub(call.f), []

    def plain(x):
        return weighted_sum(leaves(call.f(x.copy())))

    def f(x):
        return weighted_sum(leaves(followed(x.copy())))

    def keeping(x):
        parts = leaves(followed(x.copy()))
        seen[:] = gr.stop_gradient(parts)
        return weighted_sum(parts)

    gradient = gr.gradient(keeping)(x)
    for ours, theirs in zip(seen, leaves(call.f(x.copy())), strict=True):
        assert (np.shape(ours), np.result_type(ours)) == (np.shape(theirs), np.result_type(theirs))
        largest = np.max(np.abs(theirs), initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12 * largest)

    rng = np.random.default_rng(0)
    v = np.maximum(np.abs(x), 0.1) * rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
    along, allowed = np.sum(gradient * v), call.tol * np.sum(np.abs(gradient * v))
    assert allowed > 0
    assert abs(along - slope(plain, x, v, call.step)) <= allowed
    assert abs(along - gr.jvp(f, (x,), (v,))[1]) <= allowed

    prepared, moved = gr.prepare(gr.gradient(f), engine="numpy"), x + call.step * v
    prepared(x)
    size = np.abs(gradient).max()
    np.testing.assert_allclose(prepared(moved), gr.gradient(f)(moved), 0, call.tol * size)
    if call.order > 1:
        expected = slope(prepared, x, v, call.step)
        size += np.abs(expected).max()
        np.testing.assert_allclose(gr.hvp(f)(x, v), expected, 0, 100 * call.tol * size)
