"""The stored entries of a sparse matrix: an array of values, and their places, which are plain."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import sparse

from gradrules.arrays.views import assign
from gradrules.core.levels import Box
from gradrules.errors import NoRuleError

FORMATS = ("coo", "csr", "csc", "dia", "lil", "dok", "bsr")
WITH_DATA = ("coo", "csr", "csc")  # whose `.data` is a list of the entries


def refusal(what: str) -> NoRuleError:
    return NoRuleError(
        f"scipy.sparse has no derivative rule for {what}. Build the matrix from its entries with "
        "coo_array((values, (rows, columns))), or work on its .toarray()."
    )


def class_of(format: str, is_array: bool) -> Any:
    return getattr(sparse, f"{format}_{'array' if is_array else 'matrix'}")


class Places:
    """Where the entries are. Entries in one place add up."""

    def __init__(self, row: Any, col: Any, shape: Any, block: tuple[int, int] = (1, 1)) -> None:
        self.row, self.col = np.array(row, np.intp), np.array(col, np.intp)
        self.shape = (int(shape[0]), int(shape[1]))
        self.block = block  # of the format bsr

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: Any) -> Places:
        return Places(self.row[which], self.col[which], self.shape, self.block)

    @functools.cached_property
    def key(self) -> tuple[object, ...]:
        return self.shape, self.block, self.row.tobytes(), self.col.tobytes()

    def numbers(self) -> Any:
        """Each place as its index in the ravelled matrix."""
        return self.row * self.shape[1] + self.col

    @functools.cached_property
    def _is_sorted(self) -> bool:
        return bool(np.all(np.diff(self.numbers()) > 0))

    @functools.cached_property
    def _sorted(self) -> tuple[Any, Any]:
        order = np.argsort(numbers := self.numbers(), kind="stable")
        return np.append(numbers[order], -1), np.append(order, -1)

    @functools.cached_property
    def has_duplicates(self) -> bool:
        return not self._is_sorted and not np.diff(self._sorted[0]).all()

    def find(self, numbers: Any) -> Any:
        """Which entry is in each of some places, or -1."""
        known, order = self._sorted
        near = np.searchsorted(known[:-1], numbers)
        return np.where(known[near] == numbers, order[near], -1)

    def is_normal(self, format: str) -> bool:
        """Whether SciPy's format stores these entries as they are, with one in each place."""
        if format not in WITH_DATA:
            return self._is_sorted
        major = self.col if format == "csc" else self.row
        return not self.has_duplicates and (format == "coo" or bool(np.all(np.diff(major) >= 0)))

    @functools.cached_property
    def transposed(self) -> Places:
        return Places(self.col, self.row, self.shape[::-1], self.block[::-1])

    @functools.cached_property
    def format(self) -> str:
        """The quickest in which SciPy can multiply by entries in this order."""
        in_order = {"csr": self.row, "csc": self.col}
        return next((name for name, x in in_order.items() if np.all(np.diff(x) >= 0)), "coo")

    @functools.cached_property
    def template(self) -> Any:
        """A matrix in that format, to copy shallowly."""
        return self.filled(np.zeros(len(self), bool), self.format)

    @functools.cached_property
    def _indices(self) -> dict[str, tuple[Any, Any]]:
        return {}

    def indices(self, format: str) -> tuple[Any, Any]:
        """`(row, col)` for coo, and else `(indices, indptr)`, for entries in the format's order."""
        if format not in self._indices:
            major, minor = (self.col, self.row) if format == "csc" else (self.row, self.col)
            if format != "coo":
                lines = np.arange(self.shape[format == "csc"] + 1)
                major, minor = minor, np.searchsorted(major, lines)
            dtype = np.int32 if max(*self.shape, len(self)) < 2**31 else np.int64
            self._indices[format] = major.astype(dtype), minor.astype(dtype)
        return self._indices[format]

    def filled(self, values: Any, format: str = "coo", is_array: bool = True) -> Any:
        """SciPy's own object. It shares no memory, since SciPy sorts and sums in place."""
        kind = class_of(format, is_array)
        if format in ("csr", "csc"):
            return kind((values, *self.indices(format)), shape=self.shape, copy=True)
        matrix = sparse.coo_array((values, self.indices("coo")), shape=self.shape, copy=True)
        return kind(matrix.tobsr(self.block) if format == "bsr" else matrix)


def stored_entries(matrix: Any) -> tuple[Any, Places]:
    """All that one of SciPy's matrices stores, in its order: duplicates and zeros too.

    In the formats that have such an array, the values are `.data` itself.
    """
    if matrix.format == "dia":
        at = whole_diagonals(matrix.offsets, matrix.shape)
        return on_diagonals(matrix.data, matrix.offsets, at), at
    if matrix.format not in ("csr", "csc"):
        entries = matrix if matrix.format == "coo" else matrix.tocoo(copy=True)
        block = getattr(matrix, "blocksize", (1, 1))
        return entries.data, Places(entries.row, entries.col, matrix.shape, block)
    major = np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr))
    minor = matrix.indices[: len(major)]  # SciPy allows spare room at the end
    row, col = (major, minor) if matrix.format == "csr" else (minor, major)
    at = Places(row, col, matrix.shape)
    return (matrix.data if len(matrix.data) == len(at) else matrix.data[: len(at)]), at


def whole_diagonals(offsets: Any, shape: tuple[int, int]) -> Places:
    columns = np.add.outer(np.arange(shape[0]), np.unique(offsets))
    row, which = np.nonzero((columns >= 0) & (columns < shape[1]))
    return Places(row, columns[row, which], shape)


def on_diagonals(data: Any, offsets: Any, at: Places) -> Any:
    """The entries of the format dia, whose `data` has a row for each of the offsets."""
    if (missing := at.shape[1] - data.shape[1]) > 0:
        data = np.pad(data, ((0, 0), (0, missing)))
    order = np.argsort(offsets)
    return data[order[np.searchsorted(offsets[order], at.col - at.row)], at.col]


def numbered(shape: Any) -> Any:
    """What SciPy is given in place of values, to show where it puts each. 0 is for no entry."""
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape)


def picked(values: Any, numbers: Any) -> Any:
    """The values that have these numbers."""
    numbers = np.asarray(numbers).astype(np.intp)
    if not numbers.any():
        return np.zeros(numbers.shape, values.dtype)[()]
    taken = values[numbers[()] - 1]
    return taken if numbers.all() else np.where(numbers != 0, taken, 0)


def added_at(shape: tuple[int, ...], index: Any, values: Any) -> Any:
    totals = np.zeros(shape, values.dtype)
    if isinstance(values, Box):
        return assign(totals, index, values, add=True)
    np.add.at(totals, index, values)
    return totals


def merged(values: Any, at: Places, by_column: bool = False) -> tuple[Any, Places]:
    """Sorted, with one entry in each place."""
    order = np.argsort((at.transposed if by_column else at).numbers(), kind="stable")
    first = np.diff(at.numbers()[order], prepend=-1) != 0
    if first.all():
        return values[order], at[order]
    place = np.empty_like(order)
    place[order] = np.cumsum(first) - 1
    return added_at((int(first.sum()),), place, values), at[order[first]]


def matches(left: Any, right: Any) -> tuple[Any, Any]:
    """All the pairs (i, j) with `left[i] == right[j]`."""
    order = np.argsort(right, kind="stable")
    start = np.searchsorted(right[order], left)
    counts = np.searchsorted(right[order], left, "right") - start
    i = np.repeat(np.arange(len(left)), counts)
    return i, order[np.arange(len(i)) + np.repeat(start - np.cumsum(counts) + counts, counts)]


def stretched(values: Any, at: Places, shape: Any) -> tuple[Any, Places]:
    """The entries of a matrix that is broadcast to a shape."""
    if at.shape == tuple(shape):
        return values, at
    if np.broadcast_shapes(at.shape, shape) != tuple(shape):
        raise ValueError(f"a sparse matrix of shape {at.shape} cannot be broadcast to {shape}")
    copies = [n if m == 1 else 1 for m, n in zip(at.shape, shape, strict=True)]
    which, down, across = np.indices((len(at), *copies)).reshape(3, -1)
    return values[which], Places(at.row[which] + down, at.col[which] + across, shape)
