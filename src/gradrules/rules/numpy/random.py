"""Draws whose location or scale is tracked: a standard draw, moved and stretched.

The generator advances just as in the plain call.
"""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import decide, holds_tracked
from gradrules.core.operands import as_array
from gradrules.core.values import Array, Function
from gradrules.program.outside.tracing import drawn


def _moved(
    draw: Function, generator: object, standard: tuple[Any, ...], loc: Any, scale: Any, size: Any
) -> Array:
    loc, scale = as_array(loc), as_array(scale)
    if draw is not np.random.RandomState.uniform and np.any(scale < 0):  # that takes low > high
        raise ValueError("scale < 0")
    shape = np.broadcast_shapes(loc.shape, scale.shape, *map(np.shape, standard))
    size = (shape or None) if size is None else map_leaves(decide, size)
    result: Array = loc + scale * drawn(draw, generator, *map(decide, standard), size=size)
    if size is not None and result.shape != np.broadcast_shapes(size):
        raise ValueError(f"parameters of shape {shape} do not fit size={size}")
    return result


def _location_and_scale(draw: Function) -> None:
    @builtin.composite(draw)
    def form(self: object, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Array:
        return _moved(draw, self, (), loc, scale, size)


def _scale(draw: Function) -> None:
    @builtin.composite(draw)
    def form(self: object, scale: Any = 1.0, size: Any = None) -> Array:
        return _moved(draw, self, (), 0.0, scale, size)


def _declare(cls: Any) -> None:
    for name in ("normal", "laplace", "logistic", "gumbel"):
        _location_and_scale(getattr(cls, name))
    for name in ("exponential", "rayleigh"):
        _scale(getattr(cls, name))

    @builtin.composite(cls.uniform)
    def uniform(self: object, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Array:
        return _moved(cls.uniform, self, (), low, as_array(high) - as_array(low), size)

    @builtin.composite(cls.permutation)
    def permutation(self: object, x: Any, axis: int = 0) -> Any:
        x = as_array(x)
        if not x.shape:
            return drawn(cls.permutation, self, decide(x))
        return np.take(x, drawn(cls.permutation, self, x.shape[axis]), axis)

    @builtin.composite(cls.shuffle)
    def shuffle(self: object, x: Any, axis: int = 0) -> None:
        if isinstance(x, list):
            x[:] = [x[i] for i in decide(drawn(cls.permutation, self, len(x)))]
        else:  # NumPy would swap views of the rows, and so repeat some
            x[...] = permutation(self, x, axis)

    @builtin.composite(cls.lognormal)
    def lognormal(self: object, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return np.exp(_moved(cls.normal, self, (), mean, sigma, size))

    @builtin.composite(cls.gamma)
    def gamma(self: object, shape: Any, scale: Any = 1.0, size: Any = None) -> Array:
        if holds_tracked(shape):
            raise builtin.unsupported(cls.gamma, "a tracked shape")
        return _moved(cls.standard_gamma, self, (shape,), 0.0, scale, size)

    @builtin.composite(cls.multivariate_normal)
    def multivariate(self: Any, mean: Any, cov: Any, *args: Any, **options: Any) -> Any:
        mean, cov = as_array(mean), as_array(cov)
        if not holds_tracked(cov):
            zero = np.zeros(mean.shape)
            return mean + drawn(cls.multivariate_normal, self, zero, decide(cov), *args, **options)
        if options.get("method") != "cholesky":  # the signs of the other factors are arbitrary
            raise builtin.unsupported(cls.multivariate_normal, 'a tracked cov without "cholesky"')
        unit = np.zeros(mean.shape), np.eye(mean.size)
        return (
            mean
            + drawn(cls.multivariate_normal, self, *unit, *args, **options)
            @ np.linalg.cholesky(cov).T
        )


_declare(np.random.Generator)
_declare(np.random.RandomState)
