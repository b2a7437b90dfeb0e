"""What a tracked sparse matrix gives in place of an `np.matrix` or a sparse array with one axis."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from gradrules.callstack import is_rewritten, outside_frame
from gradrules.core.levels import Box
from gradrules.errors import NoRuleError
from gradrules.overdubbing.numpy_calls import for_asarray
from gradrules.overdubbing.overdubbed import stand_ins
from gradrules.overdubbing.subclasses import bare, viewed
from gradrules.rules.scipy.sparse.entries import class_of, refusal


class RefusesTheRest:
    """What is not defined is refused by name."""

    __array_ufunc__ = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refusal(f".{name} of a tracked matrix")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise refusal("a tracked matrix as an argument of a NumPy function")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise refusal("writing into this part of a tracked matrix")

    def __eq__(self, other: Any) -> Any:
        raise refusal("comparing a tracked matrix")

    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__


@dataclasses.dataclass(eq=False)
class DenseMatrix(RefusesTheRest):
    """In place of an `np.matrix`, whose `*` and indexing are not an array's."""

    A: Any

    def __getattr__(self, name: str) -> Any:
        if name == "A1":
            return np.ravel(self.A)
        if name == "T":
            return DenseMatrix(self.A.T)
        if name in ("ravel", "flatten"):
            return lambda: DenseMatrix(np.reshape(self.A, (1, -1)))
        return getattr(self.A, name) if name in ("shape", "dtype") else super().__getattr__(name)

    def _refuse(self, *args: Any) -> Any:
        raise NoRuleError(
            "a tracked np.matrix would lose its class outside gr.overdub, so it has no rules "
            "there. Overdub this code too, or take its .A or .A1."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __getitem__ = _refuse
    __matmul__ = __rmatmul__ = __truediv__ = __rtruediv__ = __pow__ = __neg__ = _refuse


for_asarray.register(DenseMatrix, lambda matrix: matrix.A)
stand_ins[np.matrix] = lambda matrix: DenseMatrix(bare(matrix))


def as_matrix(array: Any) -> Any:
    """Only rewritten code can use a real `np.matrix` that holds tracked values."""
    if not isinstance(array, Box):
        return array.view(np.matrix)
    return viewed(array, np.matrix) if is_rewritten(outside_frame()) else DenseMatrix(array)


@dataclasses.dataclass(eq=False, repr=False)
class TrackedSparseVector(RefusesTheRest):
    """A sparse array with one axis, which is the only row of a tracked matrix."""

    _row: Any
    format: str
    ndim = 1

    if not TYPE_CHECKING:
        __class__ = property(lambda self: class_of(self.format, True))  # for issparse

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "data", "nnz", "size", "reshape"):
            return getattr(self._row, name)
        if name in ("sum", "mean", "max", "min"):
            return lambda: getattr(self._row, name)()
        return self if name == "T" else super().__getattr__(name)

    @property
    def shape(self) -> tuple[int]:
        return (self._row.shape[1],)

    def toarray(self) -> Any:
        return self._row.toarray()[0]

    todense = toarray

    def __getitem__(self, key: Any) -> Any:
        return self._row[0, key]

    def __matmul__(self, other: Any) -> Any:
        is_vector = sparse.issparse(other) and other.ndim == 1
        return (self._row @ (other.toarray() if is_vector else other))[0]

    def __rmatmul__(self, other: Any) -> Any:
        return self @ other.T

    def __mul__(self, other: Any) -> Any:
        if sparse.issparse(other) or np.ndim(other):
            raise refusal("a product of a sparse array with one axis and an array")
        return TrackedSparseVector(self._row * other, self.format)

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other)

    def __imul__(self, other: Any) -> Any:
        self._row = (self * other)._row
        return self

    def __itruediv__(self, other: Any) -> Any:
        return self.__imul__(1 / other)

    def __neg__(self) -> Any:
        return self * -1

    dot, multiply, __rmul__ = __matmul__, __mul__, __mul__
