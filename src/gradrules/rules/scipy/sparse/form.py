"""A sparse matrix as a container. Its one leaf is the array of its entries; the rest is static."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse

from gradrules.core.forms import Keys, Opened, SparseForm, declare_form
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import as_array, is_number
from gradrules.errors import TangentError
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.rules.scipy.sparse.entries import (
    FORMATS,
    WITH_DATA,
    Places,
    added_at,
    class_of,
    matches,
    merged,
    whole_diagonals,
)
from gradrules.rules.scipy.sparse.in_place import TRACKED_CLASSES
from gradrules.rules.scipy.sparse.matrix import TrackedSparse
from gradrules.rules.scipy.sparse.results import DenseMatrix
from gradrules.rules.scipy.sparse.storage import Zeros


class Pattern:
    """All of a sparse matrix but the values of its entries."""

    def __init__(self, at: Places, format: str, zeros: Zeros) -> None:
        self.at, self.format, self.zeros = at, format, zeros
        self.shape = at.shape

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pattern) or self.format != other.format:
            return False
        return self.at is other.at or self.at.key == other.at.key

    def __hash__(self) -> int:
        return hash((self.format, self.shape, len(self.at)))


def _entries(matrix: Any) -> TrackedSparse | None:
    if isinstance(matrix, TrackedSparse):
        return matrix
    return TrackedSparse._of(matrix) if matrix.ndim == 2 else None


def _normal(matrix: TrackedSparse) -> tuple[Any, Places]:
    """One entry in each place, in an order that SciPy's own object of this format keeps."""
    values, at, format = matrix._values, matrix._at, matrix.format
    if format == "dia":
        whole = whole_diagonals(at.col - at.row, at.shape)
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
    return added_at((len(at),), wanted, matrix._values[stored])


class _SparseMatrices(SparseForm):
    def __init__(self, is_object: bool) -> None:
        self.is_object = is_object

    def contents(self, value: Any) -> Iterable[object]:
        if isinstance(value, TrackedSparse):
            return (twin_or_self(value._data),)
        return (value.data if value.format in WITH_DATA else np.zeros(0, value.dtype),)

    def open(self, value: Any) -> Opened | None:
        if (matrix := _entries(value)) is None:
            return None
        pattern = Pattern(matrix._at, matrix.format, matrix._zeros)
        return Opened(("data",), [matrix._values], pattern)

    def open_as_data(self, value: Any) -> Opened | None:
        if (matrix := _entries(value)) is None:
            return None
        values, at = _normal(matrix)
        return Opened(("data",), [values], Pattern(at, matrix.format, Zeros.STORED))

    def build(self, kind: Any, keys: Keys, static: Pattern, parts: list[Any]) -> object:
        (values,) = parts
        if values is None:  # in a tangent
            return None
        is_array = issubclass(kind, sparse.sparray)
        if type(values) is np.ndarray:
            if static.zeros is Zeros.DROPPED and not values.all():  # to csgraph they would be edges
                return static.at[values != 0].filled(values[values != 0], static.format, is_array)
            return static.at.filled(values, static.format, is_array)
        return TrackedSparse(values, static.at, static.format, is_array, static.zeros)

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


for _kind in TRACKED_CLASSES.values():
    declare_form(_kind, _SparseMatrices(is_object=False))
for _format in FORMATS:
    for _is_array in (True, False):
        declare_form(class_of(_format, _is_array), _SparseMatrices(is_object=True))
