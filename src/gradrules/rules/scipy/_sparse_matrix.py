"""A sparse matrix with tracked entries."""

from __future__ import annotations

import dataclasses
import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, decide
from gradrules.core.operands import as_array, as_operand
from gradrules.errors import NoRuleError
from gradrules.overdubbing.numpy_calls import for_asarray
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.rules.scipy._sparse_entries import Places, added_at, matches, merged, times_dense


def refusal(what: str) -> NoRuleError:
    return NoRuleError(
        f"scipy.sparse has no derivative rule for {what}. Build the matrix from its entries with "
        "coo_array((values, (rows, columns))), or work on its .toarray()."
    )


class _Closed:
    """What is not defined is refused by name."""

    __array_ufunc__ = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refusal(f".{name} of a tracked matrix")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise refusal("a tracked matrix as an argument of a NumPy function")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise refusal("writing into a tracked matrix")

    def __eq__(self, other: Any) -> Any:
        raise refusal("comparing a tracked matrix")

    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__


@dataclasses.dataclass(eq=False)
class DenseMatrix(_Closed):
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
        raise NoRuleError("a tracked np.matrix has no rules. Convert it with np.asarray or .A1.")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __getitem__ = _refuse
    __matmul__ = __rmatmul__ = __truediv__ = __rtruediv__ = __pow__ = __neg__ = _refuse


for_asarray.register(DenseMatrix, lambda matrix: matrix.A)


@dataclasses.dataclass(eq=False, repr=False)
class TrackedSparse(_Closed):
    _values: Any
    _at: Places
    format: str
    _is_array: bool
    # SciPy drops entries that come out as zero, but they may have a derivative.
    _as_stored: bool = False

    def _scipy_class(self) -> Any:
        return getattr(sparse, f"{self.format}_{'array' if self._is_array else 'matrix'}")

    if not TYPE_CHECKING:
        __class__ = property(_scipy_class)  # for isinstance and issparse

    def __repr__(self) -> str:
        return f"<tracked {self.__class__.__name__} of shape {self.shape}>"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and twin_or_self(value) is twin_or_self(
            self._values
        ):  # the end of `A.data *= t`
            return
        if name not in self.__dataclass_fields__:
            raise refusal(f"setting .{name} of a tracked matrix")
        object.__setattr__(self, name, value)

    def _with(
        self, values: Any, at: Places | None = None, format: str | None = None
    ) -> TrackedSparse:
        stored = self._as_stored and at is None
        return TrackedSparse(values, at or self._at, format or self.format, self._is_array, stored)

    def _dense(self, array: Any) -> Any:
        return array if self._is_array else DenseMatrix(array)

    def _merged(self) -> TrackedSparse:
        format = "csc" if self.format == "csc" else "csr"
        values, at = merged(self._values, self._at, format == "csc")
        return TrackedSparse(values, at, format, self._is_array, self._as_stored)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("to") and name[2:] in ("coo", "csr", "csc", "dia", "lil", "dok", "bsr"):
            return lambda copy=False: self.asformat(name[2:], copy)
        if not name.startswith("_") and self._as_stored:
            at = self._at
            major, minor = (at.col, at.row) if self.format == "csc" else (at.row, at.col)
            if name in ("nnz", "size"):
                return len(major)
            if name == "data":
                return self._values
            if name in (("row", "col") if self.format == "coo" else ("indices", "indptr")):
                starts = np.searchsorted(major, np.arange(at.shape[self.format == "csc"] + 1))
                found = (starts if name == "indptr" else major if name == "row" else minor).copy()
                found.flags.writeable = False
                return found
        return super().__getattr__(name)

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self._at.shape

    @property
    def dtype(self) -> Any:
        return self._values.dtype

    def asformat(self, format: str | None, copy: bool = False) -> TrackedSparse:
        if format is None or format == self.format:
            return self.copy() if copy else self
        values, at = self._values.copy(), self._at
        if format != "coo":
            values, at = merged(values, at, format == "csc")
        stored = self._as_stored and format in ("coo", "csr", "csc")
        return TrackedSparse(values, at, format, self._is_array, stored)

    def copy(self) -> TrackedSparse:
        return self._with(self._values.copy())

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> TrackedSparse:
        if self.dtype == dtype:
            return self.copy() if copy else self
        return self._with(self._values.astype(dtype, casting=casting), self._at)

    def conj(self, copy: bool = True) -> TrackedSparse:
        return self._with(np.conj(self._values))

    conjugate = conj

    def transpose(self, axes: None = None, copy: bool = False) -> TrackedSparse:
        if axes not in (None, (1, 0)):
            raise ValueError("TrackedSparse matrices do not support an 'axes' parameter.")
        format = {"csr": "csc", "csc": "csr"}.get(self.format, self.format)
        values = self._values.copy() if copy else self._values
        return TrackedSparse(values, self._at.transposed(), format, self._is_array, self._as_stored)

    T = property(transpose)

    def toarray(self) -> Any:
        return added_at(self.shape, (self._at.row, self._at.col), self._values)

    def todense(self) -> Any:
        return self._dense(self.toarray())

    def diagonal(self, k: int = 0) -> Any:
        at = self._at
        on = np.flatnonzero(at.col - at.row == k)
        size = max(min(at.shape[0] + min(k, 0), at.shape[1] - max(k, 0)), 0)
        return added_at((size,), np.minimum(at.row, at.col)[on], self._values[on])

    def trace(self, offset: int = 0) -> Any:
        return np.sum(self.diagonal(offset))

    def sum(self, axis: int | None = None) -> Any:
        if axis is None:
            return np.sum(self._values)
        kept = (1, 0)[axis]
        totals = added_at((self.shape[kept],), (self._at.row, self._at.col)[kept], self._values)
        return totals if self._is_array else DenseMatrix(np.expand_dims(totals, axis))

    def mean(self, axis: int | None = None) -> Any:
        return (self / (self.shape[0] * self.shape[1] if axis is None else self.shape[axis])).sum(
            axis
        )

    def power(self, n: Any) -> TrackedSparse:
        if np.ndim(n) or n == 0:
            raise refusal("power with an exponent that is zero or an array")
        whole = self._merged()
        return whole._with(whole._values**n, whole._at, self.format)

    def __abs__(self) -> TrackedSparse:
        whole = self._merged()
        return whole._with(np.abs(whole._values), whole._at, self.format)

    def __neg__(self) -> TrackedSparse:
        return self._with(-self._values)

    def __getitem__(self, key: Any) -> Any:
        """SciPy indexes a matrix of the entries' numbers, in which 0 is for no entry."""
        whole = self._merged()
        numbers = self._scipy_class()(whole._at.filled(np.arange(1, len(whole._values) + 1)))
        found = numbers[map_leaves(_plain_index, key)]
        if not sparse.issparse(found):
            padded = np.concatenate([np.zeros(1, self.dtype), whole._values])
            taken = padded[np.asarray(found)[()]]
            return DenseMatrix(taken) if isinstance(found, np.matrix) else taken
        if found.ndim != 2:
            raise refusal("a one-dimensional slice (index with [[i], :] to keep two)")
        entries = found.tocoo()
        at = Places(entries.row, entries.col, found.shape)
        return self._with(whole._values[entries.data - 1], at, found.format)

    def multiply(self, other: Any) -> Any:
        at, other = self._at, operand(other)
        if isinstance(other, TrackedSparse):
            if other.shape != self.shape:
                raise refusal("multiply of sparse matrices with different shapes")
            i, j = matches(at.numbers(), other._at.numbers())
            values = self._values[i] * other._values[j]
            return self._with(values, Places(at.row[i], at.col[i], at.shape))._merged()
        if not np.ndim(other):
            return self._with(self._values * other)
        if np.broadcast_shapes(other.shape, self.shape) != self.shape:
            raise refusal("multiply that broadcasts the sparse matrix")
        other = np.atleast_2d(other)
        factors = other[at.row % other.shape[0], at.col % other.shape[1]]
        return self._with(self._values * factors, at, "coo")

    def dot(self, other: Any) -> Any:
        other = operand(other)
        return self @ other if _ndim(other) else self.multiply(other)

    def __pow__(self, n: Any) -> Any:
        if self._is_array:
            return self.power(n)
        if operator.index(n) < 1 or self.shape[0] != self.shape[1]:
            raise refusal("a matrix power below 1, or of a matrix that is not square")
        return self.copy() if n == 1 else self ** (n - 1) @ self

    def __matmul__(self, other: Any) -> Any:
        at, other = self._at, operand(other)
        if not isinstance(other, TrackedSparse):
            return times_dense(self._values, at, as_array(other))
        if at.shape[1] != other.shape[0]:
            raise ValueError(f"matmul: dimension mismatch between {at.shape} and {other.shape}")
        i, j = matches(at.col, other._at.row)
        places = Places(at.row[i], other._at.col[j], (at.shape[0], other.shape[1]))
        return self._with(self._values[i] * other._values[j], places)._merged()

    def __rmatmul__(self, other: Any) -> Any:
        other = operand(other)
        return other @ self if isinstance(other, TrackedSparse) else (self.T @ as_array(other).T).T

    def __mul__(self, other: Any) -> Any:
        other = operand(other)
        if self._is_array or not _ndim(other):
            return self.multiply(other)
        return self @ other

    def __rmul__(self, other: Any) -> Any:
        other = operand(other)
        if isinstance(other, TrackedSparse):
            return other * self
        return (
            self.multiply(other) if self._is_array or not _ndim(other) else self.__rmatmul__(other)
        )

    def __truediv__(self, other: Any) -> Any:
        other = operand(other)
        if isinstance(other, TrackedSparse):
            raise refusal("division by a sparse matrix")
        return self.multiply(1 / other)

    def __imul__(self, other: Any) -> Any:
        if _ndim(other := operand(other)):
            return self * other
        self._values *= other
        return self

    def __itruediv__(self, other: Any) -> Any:
        return self / other if _ndim(operand(other)) else self.__imul__(1 / other)

    def __add__(self, other: Any) -> Any:
        at, other = self._at, operand(other)
        if not _ndim(other):
            if isinstance(other, Box) or other != 0:
                raise refusal("adding a scalar to a sparse matrix")
            return self.copy()
        if not isinstance(other, TrackedSparse):
            return self._dense(self.toarray() + np.broadcast_to(other, self.shape))
        if other.shape != self.shape:
            raise ValueError("inconsistent shapes")
        places = Places(np.r_[at.row, other._at.row], np.r_[at.col, other._at.col], at.shape)
        return self._with(np.concatenate([self._values, other._values]), places)._merged()

    def __radd__(self, other: Any) -> Any:
        other = operand(other)
        return other + self if isinstance(other, TrackedSparse) else self + other

    def __sub__(self, other: Any) -> Any:
        return self + -operand(other)

    def __rsub__(self, other: Any) -> Any:
        return (-self).__radd__(other)


def _plain_index(part: Any) -> Any:
    if type(part) is slice:
        return slice(decide(part.start), decide(part.stop), decide(part.step))
    return decide(twin_or_self(part))


def _ndim(value: Any) -> int:
    return getattr(value, "ndim", 0)


def operand(value: Any) -> Any:
    """A `TrackedSparse`, an array or a number."""
    if isinstance(value, TrackedSparse):
        return value
    if not sparse.issparse(value):
        return as_operand(twin_or_self(value))
    if value.ndim != 2:
        raise refusal("a sparse array that is not two-dimensional")
    if isinstance(written := twin_or_self(getattr(value, "data", None)), Box):
        return with_stored(value, written)
    entries = value.tocoo(copy=True)
    at = Places(entries.row, entries.col, value.shape)
    return TrackedSparse(entries.data, at, value.format, isinstance(value, sparse.sparray))


def with_stored(matrix: Any, data: Any) -> TrackedSparse:
    """A matrix with this for its `.data`."""
    if matrix.format not in ("coo", "csr", "csc"):
        raise refusal(f"writing into .data of the {matrix.format} format")
    if matrix.format == "coo":
        at = Places(matrix.row, matrix.col, matrix.shape)
    else:
        major = np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr))
        minor = matrix.indices[: len(major)]
        row, col = (major, minor) if matrix.format == "csr" else (minor, major)
        at = Places(row, col, matrix.shape)
    if len(data) > len(at.row):  # SciPy allows spare room at the end
        data = data[: len(at.row)]
    return TrackedSparse(data, at, matrix.format, isinstance(matrix, sparse.sparray), True)


def as_sparse(value: Any) -> TrackedSparse:
    value = operand(value)
    if isinstance(value, TrackedSparse):
        return value
    dense = np.atleast_2d(as_array(value))
    if dense.ndim != 2:
        raise refusal("a sparse array that is not two-dimensional")
    row, col = np.nonzero(np.ones(dense.shape) if isinstance(dense, Box) else dense)
    return TrackedSparse(dense[row, col], Places(row, col, dense.shape), "coo", False)
