"""`scipy.signal`: convolutions and linear filters."""

from typing import Any

import numpy as np
from scipy import signal

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.tangents import Thunk, conjugate, unbroadcast
from gradrules.decorators import grad, primitive


@primitive
def _convolve(a: Any, b: Any, *, mode: str, method: str, axes: tuple[int, ...]) -> Any:
    """The mode is "full", or "valid" with `a` the larger."""
    if method in ("fftconvolve", "oaconvolve"):
        return getattr(signal, method)(a, b, mode, axes)
    if method == "convolve2d":
        return signal.convolve2d(a, b, mode)
    return signal.convolve(a, b, mode, method)


@grad(of=_convolve)
def _convolve_rule(a: Any, b: Any, *, mode: str, method: str, axes: tuple[int, ...]) -> Any:
    def pullback(g: Any) -> Any:
        def part(like: Any, first: Any, second: Any, mode: str) -> Any:
            return unbroadcast(_convolve(first, second, mode=mode, method=method, axes=axes), like)

        def mirror(x: Any) -> Any:
            return conjugate(np.flip(x, axes))

        if mode == "full":
            return Thunk(lambda: part(a, g, mirror(b), "valid")), Thunk(
                lambda: part(b, g, mirror(a), "valid")
            )
        return Thunk(lambda: part(a, g, mirror(b), "full")), Thunk(
            lambda: part(b, mirror(a), g, "valid")
        )

    return _convolve(a, b, mode=mode, method=method, axes=axes), pullback


def _convolution(in1: Any, in2: Any, mode: str, method: str, axes: Any = None) -> Any:
    a, b = as_array(in1), as_array(in2)
    if mode not in ("full", "same", "valid"):
        raise ValueError("acceptable mode flags are 'valid', 'same', or 'full'")
    if a.ndim != b.ndim:
        raise ValueError("in1 and in2 should have the same dimensionality")
    if a.ndim == 0:
        return a * b
    axes = np.lib.array_utils.normalize_axis_tuple(range(a.ndim) if axes is None else axes, a.ndim)
    if mode == "valid":
        for first, second in ((a, b), (b, a)):
            if all(first.shape[i] >= second.shape[i] for i in axes):
                return _convolve(first, second, mode=mode, method=method, axes=axes)
        raise unsupported(signal.convolve, "mode='valid' where neither input is the larger")
    full = _convolve(a, b, mode="full", method=method, axes=axes)
    if mode == "full":
        return full
    sizes = zip(full.shape, a.shape, strict=True)
    return full[tuple(slice((m - n) // 2, (m - n) // 2 + n) for m, n in sizes)]


@builtin.composite(signal.convolve)
def _signal_convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    return _convolution(in1, in2, mode, method)


@builtin.composite(signal.correlate)
def _correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    return _convolution(in1, conjugate(np.flip(as_array(in2))), mode, method)


@builtin.composite(signal.fftconvolve)
def _fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    return _convolution(in1, in2, mode, "fftconvolve", axes)


@builtin.composite(signal.oaconvolve)
def _oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    return _convolution(in1, in2, mode, "oaconvolve", axes)


def _in_plane(a: Any, b: Any, mode: str, boundary: str, fill: Any, late: bool) -> Any:
    """With `late`, the centre of a kernel of even size is the later of its middle elements."""
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("the inputs must both be 2-D arrays")
    edges = {
        "fill": "",
        "pad": "",
        "wrap": "wrap",
        "circular": "wrap",
        "symm": "symmetric",
        "symmetric": "symmetric",
    }
    if boundary not in edges:
        raise ValueError("Acceptable boundary flags are 'fill', 'wrap' and 'symm'.")
    if mode in ("full", "same"):
        starts = [0 if mode == "full" else (m - 1 + late) // 2 for m in b.shape]
        widths = [
            (m - 1 - k, m - 1 if mode == "full" else k)
            for m, k in zip(b.shape, starts, strict=True)
        ]
        if edges[boundary]:
            a = np.pad(a, widths, edges[boundary])  # type: ignore[call-overload]
        else:
            fill = as_array(fill).astype(np.result_type(a.dtype, b.dtype))
            a = np.where(np.pad(np.ones(a.shape, bool), widths), np.pad(a, widths), fill)
        mode = "valid"
    return _convolution(a, b, mode, "convolve2d")


@builtin.composite(signal.convolve2d)
def _convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    return _in_plane(as_array(in1), as_array(in2), mode, boundary, fillvalue, False)


@builtin.composite(signal.correlate2d)
def _correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    kernel = conjugate(np.flip(as_array(in2)))
    return _in_plane(as_array(in1), kernel, mode, boundary, fillvalue, True)


def _extend(x: Any, before: int, after: int) -> Any:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)]) if before or after else x


@primitive
def _filter(b: Any, a: Any, x: Any, zi: Any) -> Any:
    """The output and then the final state, along the last axis. a[0] is 1."""
    return np.concatenate(signal.lfilter(b, a, x, zi=zi), axis=-1)


@grad(of=_filter)
def _filter_rule(b: Any, a: Any, x: Any, zi: Any) -> Any:
    # With * for full convolution, a * y + (zeros, then the final state) = b * x + zi.
    out = _filter(b, a, x, zi)
    n, order = x.shape[-1], zi.shape[-1]

    def slide(u: Any, v: Any) -> Any:
        # The lines lie end to end; what spills from one to the next is dropped or meets zeros.
        return np.correlate(_extend(np.ravel(u), 0, order), np.ravel(v), "valid")

    def pullback(g: Any) -> Any:
        source = g[..., :n] - slide(_extend(g[..., n:], n, 0), a).reshape(g.shape)[..., :n]
        one = np.eye(1, order + 1, dtype=a.dtype)[0]
        back = _filter(one, conjugate(a), source[..., ::-1], np.zeros(zi.shape, g.dtype))
        u = np.concatenate([back[..., :n][..., ::-1], g[..., n:]], axis=-1)
        return (
            Thunk(lambda: slide(u, _extend(x, 0, order))),
            Thunk(lambda: -slide(u, _extend(out[..., :n], 0, order))),
            Thunk(lambda: slide(u, b).reshape(g.shape)[..., :n]),
            u[..., :order],
        )

    return out, pullback


def _normalized(b: Any, a: Any, *others: Any) -> tuple[Any, Any]:
    b, a = np.atleast_1d(as_array(b)), np.atleast_1d(as_array(a))
    if b.ndim != 1 or a.ndim != 1 or not b.size or not a.size:
        raise ValueError("b and a must be non-empty 1-D arrays.")
    if a[0] == 0:
        raise ValueError("a[0] must not be zero.")
    dtype = np.result_type(*[v.dtype for v in (b, a, *others)], 1.0)
    b, a = (_extend(v.astype(dtype), 0, max(a.size, b.size) - v.size) for v in (b, a))
    return b / a[0], a / a[0]


@builtin.composite(signal.lfilter)
def _lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    x = np.moveaxis(as_array(x), axis, -1)
    b, a = _normalized(b, a, x, *([] if zi is None else [zi := as_array(zi)]))
    n, shape = x.shape[-1], (*x.shape[:-1], a.size - 1)
    if zi is not None and zi.ndim != x.ndim:
        raise ValueError("zi must have as many dimensions as x.")
    state = np.zeros(shape, a.dtype) if zi is None else np.moveaxis(zi, axis, -1)
    state = np.broadcast_to(state, shape)
    out = _filter(b, a, x, state) if a.size > 1 else b[0] * x
    y = np.moveaxis(out[..., :n], -1, axis)
    return y if zi is None else (y, np.moveaxis(out[..., n:], -1, axis))


@builtin.composite(signal.lfilter_zi)
def _lfilter_zi(b: Any, a: Any) -> Any:
    b, a = _normalized(b, a)
    return np.cumsum((b - a * (np.sum(b) / np.sum(a)))[:0:-1])[::-1]


@builtin.composite(signal.sosfilt)
def _sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sos = np.atleast_2d(as_array(sos))
    if sos.shape[1:] != (6,) or not np.all(sos[:, 3] == 1):
        raise ValueError("sos must have shape (n_sections, 6), with ones in sos[:, 3].")
    states = [None] * len(sos) if zi is None else list(as_array(zi))
    final = []
    for section, state in zip(sos, states, strict=True):
        x = _lfilter(section[:3], section[3:], x, axis, state)
        if state is not None:
            x, state = x
            final.append(state)
    return x if zi is None else (x, np.stack(final))


@builtin.composite(signal.filtfilt)
def _filtfilt(
    b: Any,
    a: Any,
    x: Any,
    axis: int = -1,
    padtype: Any = "odd",
    padlen: Any = None,
    method: str = "pad",
    irlen: Any = None,
) -> Any:
    if method != "pad":
        raise unsupported(signal.filtfilt, f"method={method!r}")
    if padtype not in ("odd", "even", "constant", None):
        raise ValueError("padtype must be 'even', 'odd', 'constant', or None.")
    x, zi = np.moveaxis(as_array(x), axis, -1), _lfilter_zi(b, a)
    n = x.shape[-1]
    edge = 0 if padtype is None else 3 * (zi.size + 1) if padlen is None else padlen
    if n <= edge:
        raise ValueError(f"The length of x must be greater than padlen, which is {edge}.")

    def beyond(v: Any) -> Any:
        end, mirrored = v[..., :1], v[..., edge:0:-1]
        if padtype == "constant":
            return np.broadcast_to(end, mirrored.shape)
        return 2 * end - mirrored if padtype == "odd" else mirrored

    x = np.concatenate([beyond(x), x, beyond(x[..., ::-1])[..., ::-1]], axis=-1)
    for _ in range(2):
        x = _lfilter(b, a, x, zi=zi * x[..., :1])[0][..., ::-1]
    return np.moveaxis(x[..., edge : edge + n], -1, axis)
