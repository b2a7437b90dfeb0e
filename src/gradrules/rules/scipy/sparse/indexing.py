"""Reading and writing the elements of a tracked sparse matrix. Each costs what it touches."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from scipy import sparse

from gradrules.arrays.views import assign
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, decide
from gradrules.core.operands import as_array, as_operand
from gradrules.overdubbing.leftovers import storing_on
from gradrules.overdubbing.promotion import twin_or_self, twins_inside, writable
from gradrules.overdubbing.subclasses import bare
from gradrules.rules.scipy.sparse.entries import class_of, picked, refusal, stretched
from gradrules.rules.scipy.sparse.results import DenseMatrix, TrackedSparseVector, as_matrix
from gradrules.rules.scipy.sparse.storage import SparseStorage, Zeros
from gradrules.tracked import TrackedScalar

_INTEGERS = (int, np.int64, np.int32)
_SMALL_BLOCK = 1024  # up to this size, looking up each element is quicker than SciPy's indexing


def operand(value: Any) -> Any:
    """A tracked sparse matrix, an array or a number."""
    value = twin_or_self(value)
    if isinstance(value, SparseStorage):
        return value
    if type(value) is TrackedSparseVector:
        return value.toarray()
    if not sparse.issparse(value):
        return as_operand(value.A if type(value) is DenseMatrix else bare(twins_inside(value)))
    if value.ndim != 2:
        raise refusal("a sparse array that is not two-dimensional")
    return SparseStorage._of(value).copy()


def _plain_index(part: Any) -> Any:
    if type(part) is slice:
        return slice(decide(part.start), decide(part.stop), decide(part.step))
    return decide(twin_or_self(part))


@functools.lru_cache(maxsize=8)
def _empty(format: str, is_array: bool, shape: tuple[int, int]) -> Any:
    return class_of(format, is_array)(shape)


class IndexedSparse(SparseStorage):
    def _selected(self, key: Any) -> tuple[Any, Any]:
        """The row and the column of each element of `self[key]`."""
        key = key.nonzero() if sparse.issparse(key) else key
        row, col = np.indices(self.shape, sparse=True)
        return tuple(np.broadcast_to(each, self.shape)[key] for each in (row, col))

    def _slots_at(self, row: Any, col: Any) -> Any:
        """Which entry each element is, from 1, or 0 if it has none."""
        numbers = np.asarray(row * self.shape[1] + col)
        if self._slots is None:
            return self._at.find(numbers) + 1
        found = [self._slots.get(number, 0) for number in numbers.ravel().tolist()]
        return np.reshape(np.array(found, np.intp), numbers.shape)

    def _number_being_filled(self, key: Any) -> int | None:
        """The number of one element's place, on a short path for the loops of an assembly."""
        if self._slots is not None and type(key) is tuple and len(key) == 2:
            (i, j), (m, n) = key, self.shape
            if type(i) in _INTEGERS and type(j) in _INTEGERS and 0 <= i < m and 0 <= j < n:
                return int(i) * n + int(j)
        return None

    def __getitem__(self, key: Any) -> Any:
        if (number := self._number_being_filled(key)) is not None and self._slots is not None:
            slot = self._slots.get(number)
            return self.dtype.type(0) if slot is None else self._data[slot - 1]
        key = map_leaves(_plain_index, key)
        form = _empty(self.format, self._is_array, self.shape)[key]  # also for SciPy's errors
        whole = self if self._slots is not None else self._merged()
        if not sparse.issparse(form):
            slots = np.reshape(whole._slots_at(*self._selected(key)), np.shape(form))
            found = picked(twin_or_self(whole._data), slots)
            return as_matrix(found) if isinstance(form, np.matrix) else found
        is_costly = self._slots is not None or len(whole._data) > _SMALL_BLOCK
        if is_costly and 0 < math.prod(form.shape) <= _SMALL_BLOCK:
            slots = whole._slots_at(*self._selected(key))
            numbers = type(form)(np.reshape(slots, form.shape))
        else:
            numbers = whole._numbers()[key]
        return self._placed(twin_or_self(whole._data), numbers, whole._zeros)

    def __iter__(self) -> Any:
        is_flat = next(iter(_empty(self.format, self._is_array, (1, 1)))).ndim == 1
        return (self[i] if is_flat else self[[i], :] for i in range(self.shape[0]))

    def __setitem__(self, key: Any, value: Any) -> None:
        is_ready = type(value) is TrackedScalar and value.dtype == self.dtype
        if is_ready and (number := self._number_being_filled(key)) is not None:
            self._insert(number, value)
            return
        if self.format in ("dia", "bsr") or not hasattr(self.__class__, "__setitem__"):
            raise TypeError(f"{self.__class__.__name__!r} object does not support item assignment")
        key, value = map_leaves(_plain_index, key), operand(value)
        row, col = self._selected(key)
        if isinstance(value, SparseStorage):
            value = value._merged().copy()
            if np.ndim(row) == 2 and isinstance(old := self[key], SparseStorage):
                values, at = stretched(value._values, value._at, row.shape)
                cleared = old._at.row, old._at.col
                self._put(row[cleared], col[cleared], np.zeros(len(old._at)))
                self._put(row[at.row, at.col], col[at.row, at.col], values)
                self._zeros = self._zeros.also(Zeros.DROPPED)
                return
            value = value.toarray()
        value = as_array(value)
        if [n for n in value.shape if n != 1] != [n for n in np.shape(row) if n != 1]:
            value = np.broadcast_to(value, np.shape(row))
        self._put(np.ravel(row), np.ravel(col), np.ravel(value))

    def setdiag(self, values: Any, k: int = 0) -> None:
        (m, n), k, values = self.shape, decide(k), as_array(operand(values))
        if (k > 0 and k >= n) or (k < 0 and -k >= m):
            raise ValueError("k exceeds array dimensions")
        size = min(m + min(k, 0), n - max(k, 0))
        values = values[:size] if values.ndim else np.broadcast_to(values, (size,))
        along = np.arange(len(values))
        self._put(along - min(k, 0), along + max(k, 0), values)

    def _put(self, row: Any, col: Any, values: Any) -> None:
        values = values if values.dtype == self.dtype else values.astype(self.dtype)
        if self._slots is None and self._at.has_duplicates:
            self.sum_duplicates()
        slots, drops = self._slots_at(row, col), self.format in ("lil", "dok")
        if drops and not isinstance(values, Box):
            kept = (slots != 0) | (values != 0)
            row, col, values, slots = row[kept], col[kept], values[kept], slots[kept]
        self._zeros = self._zeros.also(Zeros.DROPPED if drops else Zeros.STORED)
        if self._slots is None and slots.all():  # then what shares the data sees the write
            if self.format in ("csr", "csc"):
                writable(self._data, values)[slots - 1] = values
                return
            if self._offsets is not None and np.all(col < self._data.shape[1]):
                which = np.argmax((col - row)[:, None] == self._offsets, axis=1)
                writable(self._data, values)[which, col] = values
                return
        self._insert(row * self.shape[1] + col, values)

    def _insert(self, numbers: Any, values: Any) -> None:
        """The data grows as a list does, and is sorted when it is next used as a whole."""
        if self._slots is None:
            self._change_to(self._with(self._values.copy(), self._at))
            self._slots = {number: i for i, number in enumerate(self._places.numbers().tolist(), 1)}
        known = self._slots
        slots = [known.setdefault(n, len(known) + 1) - 1 for n in np.ravel(numbers).tolist()]
        if len(known) > len(self._data):
            self._data = np.concatenate([self._data, np.zeros(len(known), self.dtype)])
        storing_on(self)
        self._data = assign(
            self._data, np.array(slots, np.intp) if values.ndim else slots[0], values
        )
