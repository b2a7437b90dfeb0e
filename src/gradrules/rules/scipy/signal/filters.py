"""Recursive filters."""

from typing import Any

import numpy as np
from scipy import signal

from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.rules.scipy._formulas import differentiated_as
from gradrules.rules.scipy._windows import slide


def _padded(x: Any, before: int, after: int) -> Any:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)]) if before or after else x


@operation
def _filtered(b: Any, a: Any, x: Any, zi: Any) -> Any:
    """The output and then the final state, along the last axis. a[0] is 1."""
    return np.concatenate(signal.lfilter(b, a, x, zi=zi), axis=-1)


@builtin.grad(_filtered)
def _filter_rule(b: Any, a: Any, x: Any, zi: Any) -> Any:
    # With * for full convolution, a * y + (zeros, then the final state) = b * x + zi.
    out = _filtered.bind(b, a, x, zi)
    n, order = x.shape[-1], zi.shape[-1]

    def correlated(u: Any, v: Any) -> Any:
        # The lines lie end to end; what spills from one to the next is dropped or meets zeros.
        return np.correlate(_padded(np.ravel(u), 0, order), np.ravel(v), "valid")

    def pullback(g: Any) -> Any:
        source = g[..., :n] - correlated(_padded(g[..., n:], n, 0), a).reshape(g.shape)[..., :n]
        one = np.eye(1, order + 1, dtype=a.dtype)[0]
        back = _filtered.bind(one, conjugate(a), source[..., ::-1], np.zeros(zi.shape, g.dtype))
        u = np.concatenate([back[..., :n][..., ::-1], g[..., n:]], axis=-1)
        return (
            Thunk(lambda: correlated(u, _padded(x, 0, order))),
            Thunk(lambda: -correlated(u, _padded(out[..., :n], 0, order))),
            Thunk(lambda: correlated(u, b).reshape(g.shape)[..., :n]),
            u[..., :order],
        )

    return out, pullback


def _normalized(b: Any, a: Any, *others: Any) -> tuple[Any, Any]:
    """Of one length and dtype, with a[0] equal to 1."""
    b, a = np.atleast_1d(as_array(b)), np.atleast_1d(as_array(a))
    dtype = np.result_type(*[v.dtype for v in (b, a, *others)], 1.0)
    b, a = (_padded(v.astype(dtype), 0, max(a.size, b.size) - v.size) for v in (b, a))
    return b / a[0], a / a[0]


@differentiated_as(signal.lfilter)
def _lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    x, has_feedback = np.moveaxis(as_array(x), axis, -1), as_array(a).size > 1
    b, a = _normalized(b, a, x, *([] if zi is None else [zi := as_array(zi)]))
    n, order = x.shape[-1], a.size - 1
    state = np.zeros(order, a.dtype) if zi is None else np.moveaxis(zi, axis, -1)
    state = np.broadcast_to(state, (*x.shape[:-1], order))
    if has_feedback:
        out = _filtered.bind(b, a, x, state)
    else:  # a recursion would carry a NaN on for ever
        taps = np.reshape(b[::-1], (*[1] * (x.ndim - 1), -1))
        out = slide(_padded(x, order, order), taps) + _padded(state, 0, n)
    y = np.moveaxis(out[..., :n], -1, axis)
    return y if zi is None else (y, np.moveaxis(out[..., n:], -1, axis))


@differentiated_as(signal.lfilter_zi)  # its Python skips the division where a[0] is 1
def _lfilter_zi(b: Any, a: Any) -> Any:
    a = np.atleast_1d(as_array(a))
    while len(a) > 1 and a[0] == 0:
        a = a[1:]
    b, a = _normalized(b, a)
    return np.cumsum((b - a * (np.sum(b) / np.sum(a)))[:0:-1])[::-1]


@differentiated_as(signal.sosfilt)
def _sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sos, final = np.atleast_2d(as_array(sos)), []
    for i, section in enumerate(sos):
        x = _lfilter(section[:3], section[3:], x, axis, None if zi is None else as_array(zi)[i])
        if zi is not None:
            x, state = x
            final.append(state)
    return x if zi is None else (x, np.stack(final))
