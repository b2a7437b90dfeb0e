"""A sparse matrix with tracked entries, and its arithmetic."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from scipy import sparse

from gradrules.core.levels import Box, decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.overdubbing.promotion import writable
from gradrules.rules.scipy.sparse.entries import (
    WITH_DATA,
    Places,
    added_at,
    matches,
    merged,
    refusal,
    stretched,
)
from gradrules.rules.scipy.sparse.indexing import IndexedSparse, operand
from gradrules.rules.scipy.sparse.products import times_dense
from gradrules.rules.scipy.sparse.results import as_matrix
from gradrules.rules.scipy.sparse.storage import SparseStorage, Zeros
from gradrules.traces.deciders import compares_for_its_caller

_ZERO_AT_ZERO = frozenset(
    "sin tan arcsin arctan sinh tanh arcsinh arctanh rint sign expm1 log1p deg2rad rad2deg floor "
    "ceil trunc".split()
)


def _ndim(value: Any) -> int:
    return getattr(value, "ndim", 0)


def _refuse_out(out: Any) -> None:
    if out is not None:
        raise refusal("out=")


class TrackedSparse(IndexedSparse):
    def _dense(self, array: Any) -> Any:
        return array if self._is_array else as_matrix(array)

    def _with_data(self) -> TrackedSparse:
        """SciPy works on the entries of lil and dok in the format csr."""
        return self.asformat("csr") if self.format in ("lil", "dok") else self

    def _elementwise(self, function: Any) -> TrackedSparse:
        (matrix := self._with_data()).sum_duplicates()
        return matrix._mapped(function)

    @compares_for_its_caller
    def __getattr__(self, name: str) -> Any:
        if name in _ZERO_AT_ZERO:
            return functools.partial(self._elementwise, getattr(np, name))
        if name in ("real", "imag"):
            return self._with_data()._mapped(getattr(np, name))
        if name in ("A", "H") and hasattr(self.__class__, name):
            return self.toarray() if name == "A" else self.getH()
        return super().__getattr__(name)

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> TrackedSparse:
        if self.dtype == dtype:
            return self.copy() if copy else self
        (matrix := self._mapped(lambda data: data.astype(dtype, casting=casting))).sum_duplicates()
        return matrix._as_scipys()  # type: ignore[no-any-return]

    def asfptype(self) -> TrackedSparse:
        return self.astype(np.result_type(self.dtype, np.float32), copy=False)

    def conj(self, copy: bool = True) -> TrackedSparse:
        if self.dtype.kind != "c":
            return self.copy() if copy else self
        return self._with_data()._mapped(np.conj, may_give_zeros=False)

    conjugate = conj

    def getH(self) -> TrackedSparse:
        return self.conj().transpose()  # type: ignore[no-any-return]

    def get_shape(self) -> tuple[int, int]:
        return self.shape

    def getformat(self) -> str:
        return self.format

    def toarray(self, order: str | None = None, out: None = None) -> Any:
        _refuse_out(out)
        at = self._at
        if (order or ("F" if self.format == "csc" else "C")).upper() == "F":
            return added_at(self.shape[::-1], (at.col, at.row), self._values).T
        return added_at(self.shape, (at.row, at.col), self._values)

    def todense(self, order: str | None = None, out: None = None) -> Any:
        return self._dense(self.toarray(order, out))

    def diagonal(self, k: int = 0) -> Any:
        at, k = self._at, decide(k)
        on = np.flatnonzero(at.col - at.row == k)
        size = max(min(at.shape[0] + min(k, 0), at.shape[1] - max(k, 0)), 0)
        return added_at((size,), np.minimum(at.row, at.col)[on], self._values[on])

    def trace(self, offset: int = 0) -> Any:
        return np.sum(self.diagonal(offset))

    def _reduced_form(self, method: str, axis: Any, dtype: Any = None) -> Any:
        """SciPy's result for a matrix with no entries, or its error."""
        return getattr(self.__class__(self.shape, dtype=self.dtype), method)(axis, dtype)  # type: ignore[call-arg]

    def _kept_axis(self, axis: Any) -> int | None:
        axes = {each % 2 for each in np.ravel((0, 1) if axis is None else axis).tolist()}
        return None if len(axes) == 2 else 1 - axes.pop()

    def _totals(self, values: Any, axis: Any, form: Any) -> Any:
        if (kept := self._kept_axis(axis)) is None:
            totals = np.sum(values)
        else:
            totals = added_at((self.shape[kept],), (self._at.row, self._at.col)[kept], values)
            totals = np.reshape(totals, form.shape)
        totals = totals if totals.dtype == form.dtype else totals.astype(form.dtype)
        return as_matrix(totals) if isinstance(form, np.matrix) else totals

    def sum(self, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        _refuse_out(out)
        if axis is None:
            self._sort_as(self.__class__.sum)
        form, values = self._reduced_form("sum", axis, dtype), self._values
        if form.dtype.kind not in "fc" and self.dtype.kind in "fc":
            raise refusal("a sum of tracked entries in an integer dtype")
        wide = np.result_type(values.dtype, form.dtype)
        return self._totals(values if wide == values.dtype else values.astype(wide), axis, form)

    def mean(self, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        _refuse_out(out)
        if axis is None:
            self._sort_as(self.__class__.mean)
        form, kept = self._reduced_form("mean", axis, dtype), self._kept_axis(axis)
        count = self.shape[0] * self.shape[1] if kept is None else self.shape[1 - kept]
        return self._totals(self._values * (1.0 / count), axis, form)

    def _extreme(self, function: Any, axis: Any, explicit: bool) -> Any:
        """`max` or `min`. Each line's entries are padded with zeros, for those not stored."""
        if explicit:
            raise refusal("explicit=True")
        form, kept = self._reduced_form(function.__name__, axis), self._kept_axis(axis)
        self.sum_duplicates()
        values, at = merged(self._values, self._at, by_column=kept == 1)
        if kept is None:
            is_full = len(at) == self.shape[0] * self.shape[1]
            return function(values if is_full else np.append(values, self.dtype.type(0)))
        line = (at.row, at.col)[kept]
        rank = np.arange(len(at)) - np.searchsorted(line, line)
        width = min(rank.max(initial=0) + 2, self.shape[1 - kept])
        found = function(added_at((self.shape[kept], width), (line, rank), values), axis=1)
        numbers = type(form)(np.arange(1.0, len(found) + 1).reshape(form.shape))
        return self._placed(found, numbers, Zeros.DROPPED)

    def max(self, axis: Any = None, out: None = None, explicit: bool = False) -> Any:
        _refuse_out(out)
        return self._extreme(np.max, axis, explicit)

    def min(self, axis: Any = None, out: None = None, explicit: bool = False) -> Any:
        _refuse_out(out)
        return self._extreme(np.min, axis, explicit)

    def _of_both(self, function: Any, other: Any) -> Any:
        if not _ndim(other := operand(other)):
            if is_tracked(other) or function(decide(other), 0) != 0:
                raise refusal(f"{function.__name__} with a number that fills the matrix")
            whole = self._merged().asformat("csc" if self.format == "csc" else "csr")
            return whole._with(function(whole._values, other), whole._at, Zeros.EITHER)
        if not isinstance(other, TrackedSparse):
            return self._dense(function(self.toarray(), other))
        pattern = self._ones().maximum(other._ones())
        a, b = (self._summed(x._values, x._at, pattern, Zeros.DROPPED) for x in (self, other))
        return a._with(function(a._values, b._values), a._at)

    def maximum(self, other: Any) -> Any:
        return self._of_both(np.maximum, other)

    def minimum(self, other: Any) -> Any:
        return self._of_both(np.minimum, other)

    @compares_for_its_caller
    def power(self, n: Any, dtype: Any = None) -> TrackedSparse:
        if np.ndim(n) or stop_gradient(n) == 0:
            self._ones().power(decide(n))  # SciPy's error
            raise refusal("power with an exponent that is zero or an array")
        (matrix := self._with_data()).sum_duplicates()
        if is_tracked(n) or np.real(n) < 1:  # an element that is not stored stays zero
            matrix = matrix._as_stored("a power below 1")
        return matrix._mapped(lambda data: (data if dtype is None else data.astype(dtype)) ** n)

    @compares_for_its_caller
    def sqrt(self) -> TrackedSparse:
        (matrix := self._with_data()).sum_duplicates()
        return matrix._as_stored("sqrt")._mapped(np.sqrt)

    def __abs__(self) -> TrackedSparse:
        (matrix := self._with_data()).sum_duplicates()
        return matrix._mapped(np.abs, may_give_zeros=False)

    def __neg__(self) -> TrackedSparse:
        matrix = self if self.format == "dok" else self._with_data()
        return matrix._mapped(np.negative, may_give_zeros=False)

    def _scaled(self, factor: Any) -> TrackedSparse:
        is_nonzero = not isinstance(factor, Box) and factor != 0
        format = None if self.format in WITH_DATA else (self.__class__((1, 1)) * 2).format  # type: ignore[call-arg]
        matrix: TrackedSparse = self.asformat(format)
        return matrix._mapped(lambda data: data * factor, may_give_zeros=not is_nonzero)

    def multiply(self, other: Any) -> Any:
        if not _ndim(other := operand(other)):
            return self._scaled(other)
        is_sparse = isinstance(other, TrackedSparse)
        pattern = self._ones().multiply(other._ones() if is_sparse else np.ones(other.shape))
        if pattern.ndim != 2 or not sparse.issparse(pattern):
            raise refusal("multiply by an array with more than two axes")
        values, at = stretched(self._values, self._at, pattern.shape)
        if is_sparse:
            factors, places = stretched(other._values, other._at, pattern.shape)
            i, j = matches(at.numbers(), places.numbers())
            return self._summed(values[i] * factors[j], at[i], pattern, Zeros.DROPPED)
        other = np.atleast_2d(other)
        factors = other[at.row % other.shape[0], at.col % other.shape[1]]
        return self._summed(values * factors, at, pattern, self._zeros.also(Zeros.STORED))

    def dot(self, other: Any) -> Any:
        return self @ other if _ndim(operand(other)) else self.multiply(other)

    @compares_for_its_caller
    def __pow__(self, n: Any) -> Any:
        return self.power(n) if self._is_array else self._matrix_power(n)

    def _matrix_power(self, n: Any) -> Any:
        if self.shape[0] != self.shape[1] or operator.index(n := decide(n)) < 1:
            return sparse.linalg.matrix_power(self._ones().astype(self.dtype), n)
        if n == 1:
            return self.copy()
        half = self._matrix_power(n // 2)
        return self @ half @ half if n % 2 else half @ half

    def __matmul__(self, other: Any) -> Any:
        at, is_matrix, other = self._at, isinstance(other, np.matrix), operand(other)
        if not isinstance(other, TrackedSparse):
            product = times_dense(self._values, at, as_array(other))
            return self._dense(product) if is_matrix else product
        pattern = self._ones() @ other._ones()
        i, j = matches(at.col, other._at.row)
        places = Places(at.row[i], other._at.col[j], pattern.shape)
        return self._summed(self._values[i] * other._values[j], places, pattern, Zeros.DROPPED)

    def __rmatmul__(self, other: Any) -> Any:
        is_matrix, other = isinstance(other, np.matrix), operand(other)
        if isinstance(other, TrackedSparse):
            return other @ self
        product = times_dense(self._values, self._at.transposed, as_array(other).T).T
        return self._dense(product) if is_matrix else product

    def __mul__(self, other: Any) -> Any:
        return self.multiply(other) if self._is_array else self.dot(other)

    def __rmul__(self, other: Any) -> Any:
        if isinstance(seen := operand(other), TrackedSparse):
            return seen * self
        return self.multiply(seen) if self._is_array or not _ndim(seen) else self.__rmatmul__(other)

    def __truediv__(self, other: Any) -> Any:
        if isinstance(other := operand(other), TrackedSparse):
            raise refusal("division by a sparse matrix")
        return self.multiply(1 / other)

    def __imul__(self, other: Any) -> Any:
        if _ndim(other := operand(other)):
            return self * other
        if self.format in ("lil", "dok"):
            self._change_to(self._with(self._values * other, self._at))
        else:
            self._zeros = self._zeros.also(Zeros.STORED)
            data = writable(self._data, other)
            data *= other
        return self

    def __itruediv__(self, other: Any) -> Any:
        return self / other if _ndim(operand(other)) else self.__imul__(1 / other)

    def __add__(self, other: Any) -> Any:
        at, other = self._at, operand(other)
        if not _ndim(other):
            if is_tracked(other) or other != 0:
                raise refusal("adding a scalar to a sparse matrix")
            return self.copy()
        if not isinstance(other, TrackedSparse):
            return self._dense(self.toarray() + np.broadcast_to(other, self.shape))
        pattern = self._ones() + other._ones()
        places = Places(np.r_[at.row, other._at.row], np.r_[at.col, other._at.col], at.shape)
        terms = np.concatenate([self._values, other._values])
        return self._summed(terms, places, pattern, Zeros.DROPPED)

    def __radd__(self, other: Any) -> Any:
        other = operand(other)
        return other + self if isinstance(other, TrackedSparse) else self + other

    def __sub__(self, other: Any) -> Any:
        is_dok = self.format == "dok" and sparse.issparse(other)  # which adds in its own format
        return (self._with_data() if is_dok else self) + -operand(other)

    def __rsub__(self, other: Any) -> Any:
        return (-self).__radd__(other)

    def __iadd__(self, other: Any) -> Any:
        """Only the format lil adds in place."""
        if self.format != "lil":
            return self + other
        total = as_sparse(self + other if sparse.issparse(other) else self.toarray() + other)
        total = total.astype(self.dtype, copy=False).asformat("lil")
        total._is_array = self._is_array
        self._change_to(total)
        return self

    def __isub__(self, other: Any) -> Any:
        return self.__iadd__(-operand(other))


SparseStorage._result_class = TrackedSparse


def as_sparse(value: Any) -> Any:
    """Any matrix. A tracked dense one keeps its zeros as entries."""
    if isinstance(value := operand(value), TrackedSparse):
        return value
    if (dense := np.atleast_2d(as_array(value))).ndim != 2:
        raise refusal("a sparse array with more than two axes")
    row, col = np.nonzero(np.ones(dense.shape) if isinstance(dense, Box) else dense)
    return TrackedSparse(
        dense[row, col], Places(row, col, dense.shape), "coo", False, Zeros.DROPPED
    )
