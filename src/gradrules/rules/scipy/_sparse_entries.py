"""Arithmetic on the stored entries of a sparse matrix, whose places are plain."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from gradrules.arrays.views import assign
from gradrules.core import builtin
from gradrules.core.levels import Box
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate


class Places:
    """Where the entries are. Entries in one place add up."""

    def __init__(self, row: Any, col: Any, shape: Any, block: tuple[int, int] = (1, 1)) -> None:
        self.row, self.col = np.array(row, np.intp), np.array(col, np.intp)
        self.shape = (int(shape[0]), int(shape[1]))
        self.block = block  # of the format bsr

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
    def _has_duplicates(self) -> bool:
        return not self._is_sorted and not np.diff(np.sort(self.numbers())).all()

    def is_normal(self, format: str) -> bool:
        """Whether SciPy's format stores these entries as they are, with one in each place."""
        if format not in ("coo", "csr", "csc"):
            return self._is_sorted
        major = self.col if format == "csc" else self.row
        return not self._has_duplicates and (format == "coo" or bool(np.all(np.diff(major) >= 0)))

    def transposed(self) -> Places:
        return Places(self.col, self.row, self.shape[::-1], self.block[::-1])

    def filled(self, values: Any) -> Any:
        return sparse.coo_array((values, (self.row, self.col)), shape=self.shape, copy=True)


def added_at(shape: tuple[int, ...], index: Any, values: Any) -> Any:
    totals = np.zeros(shape, values.dtype)
    if isinstance(values, Box):
        return assign(totals, index, values, add=True)
    np.add.at(totals, index, values)
    return totals


def merged(values: Any, at: Places, by_column: bool = False) -> tuple[Any, Places]:
    """Sorted, with one entry in each place."""
    order = np.lexsort((at.row, at.col) if by_column else (at.col, at.row))
    row, col = at.row[order], at.col[order]
    first = np.ones(len(order), bool)
    first[1:] = (row[1:] != row[:-1]) | (col[1:] != col[:-1])
    if first.all():
        return values[order], Places(row, col, at.shape)
    place = np.empty_like(order)
    place[order] = np.cumsum(first) - 1
    return added_at((int(first.sum()),), place, values), Places(row[first], col[first], at.shape)


def matches(left: Any, right: Any) -> tuple[Any, Any]:
    """All the pairs (i, j) with `left[i] == right[j]`."""
    order = np.argsort(right, kind="stable")
    start = np.searchsorted(right[order], left)
    counts = np.searchsorted(right[order], left, "right") - start
    i = np.repeat(np.arange(len(left)), counts)
    return i, order[np.arange(len(i)) + np.repeat(start - np.cumsum(counts) + counts, counts)]


def times_dense(values: Any, at: Places, x: Any) -> Any:
    if x.ndim not in (1, 2) or x.shape[0] != at.shape[1]:
        raise ValueError(f"matmul: dimension mismatch between {at.shape} and {x.shape}")
    terms = (values if x.ndim == 1 else values[:, None]) * x[at.col]
    return added_at((at.shape[0], *x.shape[1:]), at.row, terms)


@operation
def sparse_solve(values: Any, b: Any, *, at: Places) -> Any:
    return linalg.spsolve(at.filled(values).tocsc(), b).reshape(b.shape)


@builtin.grad(sparse_solve, linear_in=(1,))
def _solve_rule(values: Any, b: Any, *, at: Places) -> Any:
    x = sparse_solve.bind(values, b, at=at)

    def pullback(g: Any) -> Any:
        in_b = sparse_solve.bind(conjugate(values), g, at=at.transposed())

        def in_values() -> Any:
            terms = in_b[at.row] * conjugate(x)[at.col]
            return -(terms if x.ndim == 1 else np.sum(terms, axis=1))

        return Thunk(in_values), in_b

    return x, pullback


@operation
def factored_solve(b: Any, *, lu: Any, trans: str) -> Any:
    return lu.solve(np.array(b), trans)


@builtin.grad(factored_solve, linear=True)
def _factored_rule(b: Any, *, lu: Any, trans: str) -> Any:
    def pullback(g: Any) -> Any:
        if trans == "T":
            return (conjugate(factored_solve.bind(conjugate(g), lu=lu, trans="N")),)
        return (factored_solve.bind(g, lu=lu, trans="H" if trans == "N" else "N"),)

    return factored_solve.bind(b, lu=lu, trans=trans), pullback
