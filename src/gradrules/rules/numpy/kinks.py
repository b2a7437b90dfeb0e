"""Where functions have kinks, and which have no slope at zero. `traces/kinks.py` says what for."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.levels import Box
from gradrules.core.operands import dtype_of, shape_of
from gradrules.core.operation import Kink, operation
from gradrules.rules.numpy.norms import scaled_norm
from gradrules.rules.numpy.reductions import Axes, with_axes
from gradrules.rules.numpy.sorting import pick
from gradrules.traces.kinks import irregular


def _at_zero(y: Any, *args: Any, **options: Any) -> Any:
    return y == 0


def _squared(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if dtype_of(x).kind == "c" else x * x


def _norm_is_zero(y: Any, x: Any, *, ord: Any = None, axis: Any = None) -> Any:
    return ~np.any(x != 0, axis) if ord is None else y == 0  # a replay may not need `y` itself


def _squared_norm(x: Any, *, ord: Any = None, axis: Any = None) -> Any:
    return np.sum(_squared(x), axis) if ord is None else None


def _is_half(exponent: Any) -> bool:
    return not isinstance(exponent, Box) and not shape_of(exponent) and exponent == 0.5


@operation
def root(total: Any, p: Any) -> Any:
    """`total ** (1 / p)`, with a slope of 0 at zero, as a norm has."""
    return np.sqrt(total) if p == 2 else total ** (1 / p)


@builtin.scalar_rule(
    root,
    inlined=True,
    vanishes=(0,),
    kink=Kink(_at_zero, square=lambda total, p: total if p == 2 else None),
)
def _root(y: Any, total: Any, p: Any) -> Any:
    zero = total == 0
    safe = np.where(zero, 1, y)
    return np.where(zero, 0, 0.5 / safe if p == 2 else safe ** (1 - p) / p), None


builtin.describe(np.absolute, np.fabs, vanishes=(0,), kink=Kink(_at_zero, _squared))
builtin.describe(np.copysign, kink=Kink(_at_zero, lambda a, b: a * a))
builtin.describe(np.hypot, vanishes=(0, 1), kink=Kink(_at_zero, lambda a, b: a * a + b * b))
builtin.describe(
    np.linalg.norm, scaled_norm, vanishes=(0,), kink=Kink(_norm_is_zero, _squared_norm)
)
builtin.describe(np.linalg.svdvals, vanishes=(0,), kink=Kink(_at_zero))
builtin.describe(np.sqrt, vanishes=(0,), kink=Kink(_at_zero, lambda x: x, is_steep=True))
builtin.describe(
    np.power,
    np.float_power,
    vanishes=(0,),
    kink=Kink(lambda y, a, b: y == 0 if _is_half(b) else None, lambda a, b: a, is_steep=True),
)
builtin.describe(np.square, vanishes=(0,))
builtin.describe(np.multiply, np.matmul, vanishes=(0, 1))

builtin.describe(
    *(np.maximum, np.minimum, np.fmax, np.fmin),
    kink=Kink(lambda y, a, b: a == b, other=lambda y, a, b: a),
)


def _is_shared(y: Any, a: Any, *, axis: Axes, keepdims: bool) -> Any:
    return np.sum(a == with_axes(y, a.shape, axis), axis, keepdims=keepdims) > 1


def _shared_unevenly(y: Any, a: Any, *, axis: Axes, keepdims: bool) -> Any:
    gaps = a - with_axes(y, a.shape, axis)
    gaps = np.where(gaps == 0, gaps * irregular(a.shape, a.dtype), 0)
    return y + np.sum(gaps, axis, keepdims=keepdims)


builtin.describe(np.max, np.min, kink=Kink(_is_shared, other=_shared_unevenly))


def _in_rows_that_repeat(y: Any, a: Any, *, axis: int, **options: Any) -> Any:
    rows = np.swapaxes(np.sort(y, axis) if "kth" in options else y, axis, -1)
    repeats = np.any(rows[..., 1:] == rows[..., :-1], axis=-1, keepdims=True)
    return np.broadcast_to(np.swapaxes(repeats, axis, -1), y.shape)


def _without_sharing(y: Any, a: Any, *, axis: int, **options: Any) -> Any:
    y, a = np.swapaxes(y, axis, -1), np.swapaxes(a, axis, -1)
    return np.swapaxes(pick(pick(a, np.argsort(a)), np.argsort(np.argsort(y))), axis, -1)


builtin.describe(np.sort, np.partition, kink=Kink(_in_rows_that_repeat, other=_without_sharing))
