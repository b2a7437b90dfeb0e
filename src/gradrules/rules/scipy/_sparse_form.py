"""A sparse matrix as a container. Its one leaf is the array of its entries; the rest is static."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse

from gradrules.core.forms import Keys, Opened, SparseForm, declare_form
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import as_array, is_number, unbox_objects
from gradrules.errors import TangentError
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.rules.scipy._sparse_entries import Places, added_at, matches, merged
from gradrules.rules.scipy._sparse_matrix import DenseMatrix, TrackedSparse, with_stored

FORMATS = ("coo", "csr", "csc", "dia", "lil", "dok", "bsr")
WITH_DATA = ("coo", "csr", "csc")  # whose `.data` is a list of the entries


class Pattern:
    """All of a sparse matrix but the values of its entries."""

    def __init__(self, at: Places, format: str, as_stored: bool) -> None:
        self.at, self.format, self.as_stored = at, format, as_stored
        self.shape = at.shape

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pattern) or self.format != other.format:
            return False
        return self.at is other.at or self.at.key == other.at.key

    def __hash__(self) -> int:
        return hash((self.format, self.shape, len(self.at.row)))

    @functools.cached_property
    def _template(self) -> Any:
        """Building this once makes each further matrix cost little more than its copies."""
        at, by_column = self.at, self.format == "csc"
        ones = np.ones(len(at.row), bool)
        if self.format == "coo" or not at.is_normal(self.format):
            return None
        major, minor = (at.col, at.row) if by_column else (at.row, at.col)
        starts = np.searchsorted(major, np.arange(at.shape[by_column] + 1))
        kind = sparse.csc_matrix if by_column else sparse.csr_matrix
        return kind((ones, minor, starts), shape=at.shape)

    def filled(self, kind: Any, values: Any) -> Any:
        """SciPy's own object. It shares no memory, since SciPy sorts and sums in place."""
        at, template = self.at, self._template
        if template is None:
            index = np.int32 if max(at.shape) < 2**31 else np.int64
            places = at.row.astype(index), at.col.astype(index)
            matrix = sparse.coo_array((np.array(values), places), shape=at.shape)
        else:
            parts = np.array(values), template.indices.copy(), template.indptr.copy()
            if self.format in WITH_DATA:
                return kind(parts, shape=at.shape)
            matrix = sparse.csr_array(parts, shape=at.shape)
        return kind(matrix.tobsr(at.block) if self.format == "bsr" else matrix)


def _entries(matrix: Any) -> TrackedSparse | None:
    """Any matrix with two axes, with all that it stores: duplicates and zeros too."""
    if isinstance(matrix, TrackedSparse):
        return matrix
    if matrix.ndim != 2:
        return None
    is_array = isinstance(matrix, sparse.sparray)
    if matrix.format in WITH_DATA:
        return with_stored(matrix, unbox_objects(twin_or_self(matrix.data)))
    if matrix.format == "dia":  # whose tocoo drops zeros
        at = _diagonals(matrix.offsets, matrix.shape)
        padded = np.pad(matrix.data, ((0, 0), (0, max(matrix.shape[1] - matrix.data.shape[1], 0))))
        order = np.argsort(matrix.offsets)
        which = order[np.searchsorted(matrix.offsets[order], at.col - at.row)]
        return TrackedSparse(padded[which, at.col], at, "dia", is_array)
    entries = matrix.tocoo(copy=True)
    at = Places(entries.row, entries.col, matrix.shape, getattr(matrix, "blocksize", (1, 1)))
    return TrackedSparse(entries.data, at, matrix.format, is_array)


def _diagonals(offsets: Any, shape: tuple[int, int]) -> Places:
    columns = np.add.outer(np.arange(shape[0]), np.unique(offsets))
    row, which = np.nonzero((columns >= 0) & (columns < shape[1]))
    return Places(row, columns[row, which], shape)


def _normal(matrix: TrackedSparse) -> tuple[Any, Places]:
    """One entry in each place, in an order that SciPy's own object of this format keeps."""
    values, at, format = matrix._values, matrix._at, matrix.format
    if format == "dia":
        whole = _diagonals(at.col - at.row, at.shape)
        return (values, at) if whole.key == at.key else (_taken(matrix, whole), whole)
    if at.is_normal(format):
        return values, at
    values, places = merged(values, at, format == "csc")
    return values, Places(places.row, places.col, at.shape, at.block)


def _taken(matrix: TrackedSparse, at: Places) -> Any:
    """A matrix's elements in some places, which differ from each other."""
    if matrix._at.key == at.key:
        return matrix._values
    wanted, stored = matches(at.numbers(), matrix._at.numbers())
    return added_at((len(at.row),), wanted, matrix._values[stored])


class _SparseMatrices(SparseForm):
    def __init__(self, is_object: bool) -> None:
        self.is_object = is_object

    def contents(self, value: Any) -> Iterable[object]:
        if isinstance(value, TrackedSparse):
            return (value._values,)
        return (value.data if value.format in WITH_DATA else np.zeros(0, value.dtype),)

    def open(self, value: Any) -> Opened | None:
        if (matrix := _entries(value)) is None:
            return None
        pattern = Pattern(matrix._at, matrix.format, matrix._as_stored)
        return Opened(("data",), [matrix._values], pattern)

    def open_as_data(self, value: Any) -> Opened | None:
        if (matrix := _entries(value)) is None:
            return None
        values, at = _normal(matrix)
        return Opened(("data",), [values], Pattern(at, matrix.format, matrix.format in WITH_DATA))

    def build(self, kind: Any, keys: Keys, static: Pattern, parts: list[Any]) -> object:
        (values,) = parts
        if values is None:  # in a tangent
            return None
        if type(values) is np.ndarray:
            return static.filled(kind, values)
        is_array = issubclass(kind, sparse.sparray)
        return TrackedSparse(values, static.at, static.format, is_array, static.as_stored)

    def tangent_parts(
        self, kind: Any, keys: Keys, static: Pattern, tangent: Any, is_direction: bool
    ) -> list[Any] | None:
        """Any matrix of the same shape will do, sparse or dense."""
        at = static.at
        if isinstance(tangent, (DenseMatrix, np.matrix)):
            tangent = tangent.A
        if sparse.issparse(tangent):
            if tangent.shape != at.shape or (matrix := _entries(tangent)) is None:
                return None
            if is_direction and matrix._at.key != at.key:
                values, places = merged(concrete(matrix._values), matrix._at)
                _check_inside(places.numbers()[values != 0], at)
            return [_taken(matrix, at)]
        if not isinstance(tangent, (np.ndarray, Box, list)):
            return None
        if not is_number(tangent := as_array(tangent)) or tangent.shape != at.shape:
            return None
        if is_direction:
            _check_inside(np.flatnonzero(concrete(tangent)), at)
        return [tangent[at.row, at.col]]

    def spread(self, static: Pattern, values: Any, axis: int, /) -> Any:
        at, before, after = static.at, values.shape[:axis], values.shape[axis + 1 :]
        index = (*[slice(None)] * axis, at.row, at.col)
        return added_at((*before, *at.shape, *after), index, values)


def _check_inside(moving: Any, at: Places) -> None:
    if len(outside := np.setdiff1d(moving, at.numbers())):
        raise TangentError(
            f"a tangent moves the element {divmod(int(outside[0]), at.shape[1])} of a sparse "
            "matrix that stores no entry there, so that part of the derivative would be lost. "
            "Store an explicit zero there, or keep the tangent within the matrix's pattern."
        )


declare_form(TrackedSparse, _SparseMatrices(is_object=False))
for _format in FORMATS:
    for _kind in ("array", "matrix"):
        declare_form(getattr(sparse, f"{_format}_{_kind}"), _SparseMatrices(is_object=True))
