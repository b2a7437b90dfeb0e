"""`scipy.fft`. Each transform is a call of its N-D form, whose transpose is another such call."""

import inspect
import operator
from typing import Any

import numpy as np
import scipy.fft

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import spread
from gradrules.core.values import Function
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.program.engines.native.fourier import transformed
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step
from gradrules.rules.numpy.fft import occurrences, opposite_norm

Axes = tuple[int, ...]  # counted from the end, so that a batch needs no others
_TRANSPOSED = {1: 1, 2: 3, 3: 2, 4: 4}
# The ends of the input that count once in the sum, where the other terms count twice.
_SINGLE = {("dctn", 1): [0, -1], ("dctn", 3): [0], ("dstn", 3): [-1]}
_TO_HALF, _FROM_HALF = ("rfftn", "ihfftn"), ("irfftn", "hfftn")


@operation
def _transformed(x: Any, *, name: str, **options: Any) -> Any:
    return getattr(scipy.fft, name)(x, **options)


def _whole_slabs(live: Any, x: Any, *, axes: Axes, **options: Any) -> tuple[Any, ...]:
    return (spread(np.any(live, axis=axes, keepdims=True), x.shape),)


def _lower(
    low: Lowering, step: Step, x: Any, *, name: str, s: Axes, axes: Axes, norm: Any = None, **_: Any
) -> GraphNode:
    """The Fourier transforms, one axis at a time."""
    if name not in ("fftn", "ifftn", "rfftn", "irfftn"):
        raise Unsupported
    dtype = np.promote_types(step.outputs[0].dtype, "F")
    node = low.complexes.numbers(x, np.finfo(dtype).dtype if name == "rfftn" else dtype)
    names = [name[:-1].replace("r", "")] * (len(axes) - 1) + [name[:-1]]
    passes = list(zip(names, s, axes, strict=True))
    for each, n, axis in passes[::-1] if name == "rfftn" else passes:
        node = transformed(low, step, node, each, n, axis + len(x.shape), norm)
    return node


@builtin.grad(
    _transformed,
    lower=_lower,
    linear=True,
    pull_mask=_whole_slabs,
    batch=lambda batch, x, **options: _transformed.bind(x._node, **options),
)
def _transform_rule(x: Any, **options: Any) -> Any:
    transposed = _trigonometric_transpose if "type" in options else _fourier_transpose
    shape = x.shape
    return _transformed.bind(x, **options), lambda g: (_resized(transposed(g, **options), shape),)


def _resized(a: Any, shape: tuple[int, ...]) -> Any:
    if a.shape == shape:
        return a
    a = a[tuple(map(slice, shape))]
    return np.pad(a, [(0, n - m) for n, m in zip(shape, a.shape, strict=True)])


def _fourier_transpose(g: Any, *, name: str, s: Axes, axes: Axes, norm: Any) -> Any:
    opposite = name[1:] if name[0] == "i" else "i" + name
    if name in _TO_HALF:
        g = g / occurrences(g, s[-1], g.ndim + axes[-1])
    back = _transformed.bind(g, name=opposite, s=s, axes=axes, norm=opposite_norm(norm))
    return back * occurrences(back, s[-1], g.ndim + axes[-1]) if name in _FROM_HALF else back


def _trigonometric_transpose(g: Any, *, name: str, type: int, axes: Axes, **options: Any) -> Any:
    other, forward = _TRANSPOSED[type], name.removeprefix("i")

    def counts(type: int) -> Any:
        product = np.ones((), np.finfo(g.dtype).dtype)
        for axis in () if options["orthogonalize"] else axes:
            line = np.full(g.shape[axis], 2, product.dtype)
            line[_SINGLE.get((forward, type if name == forward else _TRANSPOSED[type]), [])] = 1
            product = product * line.reshape(-1, *[1] * (-1 - axis))
        return product

    back = _transformed.bind(g / counts(other), name=name, type=other, axes=axes, **options)
    return back * counts(type)


def _transform(name: str, x: Any, s: Any, axes: Any, **options: Any) -> Any:
    x = as_array(x)
    s, axes = (v if v is None or np.iterable(v) else [v] for v in (s, axes))
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    axes = tuple(axis - x.ndim for axis in np.lib.array_utils.normalize_axis_tuple(axes, x.ndim))
    if s is not None and len(s) != len(axes):
        raise ValueError("when given, axes and shape arguments have to be of the same length")
    lengths = [x.shape[axis] for axis in axes]
    if s is not None:
        lengths = [m if n == -1 else operator.index(n) for n, m in zip(s, lengths, strict=True)]
    elif name in _FROM_HALF and axes:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if not axes and name not in (*_TO_HALF, *_FROM_HALF):
        return x
    return _transformed.bind(x, name=name, s=tuple(lengths), axes=axes, **options)


def formula_for(function: Function, *, scales_inverse: bool = True) -> Function:
    """A transform of `scipy.fft` or `scipy.fftpack`, with its own signature, as its N-D form.

    `scales_inverse` is false if an inverse cosine or sine transform is scaled as a forward one.
    """
    signature, name = inspect.signature(function), function.__name__.rstrip("n2") + "n"

    def formula(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments  # of which `overwrite_x` and `workers` change no result
        if given.get("plan") is not None:
            raise unsupported(function, "the argument plan")
        if "n" in given:
            s, axes = given["n"], given["axis"]
            if s is not None and s < 1:
                raise ValueError(f"invalid number of data points ({s}) specified")
        else:
            s, axes = given.get("s", given.get("shape")), given["axes"]
        norm = given.get("norm")
        if "type" not in given:
            return _transform(name, given["x"], s, axes, norm=norm)
        if name[0] == "i" and not scales_inverse:
            norm = opposite_norm(norm)
        if (orthogonalize := given.get("orthogonalize")) is None:
            orthogonalize = norm == "ortho"
        options = {"type": operator.index(given["type"]), "orthogonalize": bool(orthogonalize)}
        return _transform(name, given["x"], s, axes, norm=norm, **options)

    return formula


for _name in "fft ifft rfft irfft hfft ihfft dct idct dst idst".split():
    for _suffix in ("", "2", "n") if "fft" in _name else ("", "n"):
        _function = getattr(scipy.fft, _name + _suffix)
        builtin.composite(_function)(formula_for(_function))
for _name in ("fht", "ifht"):  # only their dispatch is compiled
    if (_body := builtin.optional("scipy.fft._fftlog_backend", _name)) is not None:
        builtin.composite(getattr(scipy.fft, _name))(Overdubbed(_body))
builtin.composite(scipy.fft.fftshift)(lambda x, axes=None: np.fft.fftshift(as_array(x), axes))
builtin.composite(scipy.fft.ifftshift)(lambda x, axes=None: np.fft.ifftshift(as_array(x), axes))
