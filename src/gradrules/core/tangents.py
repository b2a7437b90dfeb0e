"""What a pullback may return besides an array, and fitting a tangent to its argument."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.levels import Box
from gradrules.core.operands import as_array, dtype_of, shape_of
from gradrules.core.values import Array, Plain
from gradrules.errors import TangentError

_MANY, _SHORT_ROW = 1024, 64


@dataclass(frozen=True, slots=True)
class ZeroTangent:
    """The tangent of an argument that the value does not depend on. `None` means the same."""


@dataclass(frozen=True, slots=True)
class NoTangent:
    """The tangent of an argument that has no derivative, such as an index or a function."""


@dataclass(frozen=True, slots=True)
class NotImplementedTangent:
    """A tangent that exists but is not written. It raises only if its argument is tracked."""

    reason: str = ""


class Thunk:
    """A tangent that is computed only if its argument is tracked: `Thunk(lambda: g @ b.T)`."""

    __slots__ = ("_compute",)

    def __init__(self, compute: Callable[[], Any], /) -> None:
        self._compute = compute


class Scatter(NamedTuple):
    """The tangent of an indexed read: zero but for `values` at `index`. It costs what it holds."""

    index: Any
    values: Any


class Spec(NamedTuple):
    """The shape and dtype of a value, and so of its tangents."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(value: Any) -> "Spec":
        return Spec(shape_of(value), dtype_of(value))

    def zeros(self) -> Any:
        return np.zeros(self.shape, self.dtype) if self.shape else self.dtype.type(0)


def unbroadcast(g: object, like: Any) -> object:
    """Sum `g` over the axes that broadcasting added to `like`, giving it the shape of `like`."""
    return sum_to(as_array(g), np.shape(like))


def sum_to(g: Any, shape: tuple[int, ...]) -> Any:
    if g.shape == shape:
        return g
    if not shape and type(g) is np.ndarray:
        return np.add.reduce(g, None)
    extra = len(g.shape) - len(shape)
    if extra < 0 or any(n not in (1, m) for n, m in zip(shape, g.shape[extra:], strict=True)):
        raise TangentError(
            f"a tangent of shape {g.shape} is no broadcast of its argument's shape {shape}. Give "
            "unbroadcast the tangent first and the argument second."
        )
    stretched = [extra + axis for axis, n in enumerate(shape) if n != g.shape[extra + axis]]
    if type(g) is np.ndarray and (quick := _by_product(g, [*range(extra), *stretched])) is not None:
        return quick.reshape(shape)
    total = (np.add.reduce if type(g) is np.ndarray else np.sum)(g, (*range(extra), *stretched))
    return np.reshape(total, shape) if stretched else total


def _by_product(g: Plain, axes: list[int]) -> Plain | None:
    """A sum over the first or the last axes, where rows are short, which NumPy reduces slowly."""
    if g.size < _MANY or g.dtype != float or not g.flags.c_contiguous:
        return None
    count = math.prod(g.shape[axis] for axis in axes)
    if axes[-1] == len(axes) - 1 and g.size // count <= _SHORT_ROW and len(axes) < g.ndim:
        return np.asarray(np.ones(count) @ g.reshape(count, -1))
    if axes[0] == g.ndim - len(axes) and count <= _SHORT_ROW:
        return np.asarray(g.reshape(-1, count) @ np.ones(count))
    return None


def spread(value: Any, shape: tuple[int, ...]) -> Any:
    """`np.broadcast_to`, quick where it has little or nothing to do."""
    if value.shape == shape:
        return value
    if not value.shape and not issubclass(type(value), Box):
        scalar = value[()] if type(value) is np.ndarray else value  # a read-only buffer
        return np.ndarray(shape, value.dtype, scalar, 0, (0,) * len(shape))
    return np.broadcast_to(value, shape)


def project(tangent: Array, dtype: np.dtype[Any]) -> Array:
    """A tangent in its argument's dtype. A real argument can only move along the real axis."""
    if tangent.dtype.kind == "c" and dtype.kind != "c":
        tangent = tangent.real
    return tangent if tangent.dtype == dtype else tangent.astype(dtype)


def conjugate(value: Any) -> Any:
    """`np.conj`, free for real values."""
    dtype = value.dtype if type(value) is np.ndarray else dtype_of(value)
    return np.conjugate(value) if dtype.kind == "c" else value
