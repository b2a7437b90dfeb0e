"""Building sparse matrices from tracked values, and what a plain one does with such values."""

import inspect
from typing import Any

import numpy as np
from scipy import sparse

from gradrules.core import builtin
from gradrules.core.levels import Box
from gradrules.core.operands import as_array
from gradrules.overdubbing.promotion import writable
from gradrules.rules.scipy.sparse.entries import (
    FORMATS,
    WITH_DATA,
    Places,
    class_of,
    numbered,
    picked,
    refusal,
)
from gradrules.rules.scipy.sparse.indexing import operand
from gradrules.rules.scipy.sparse.matrix import TrackedSparse, as_sparse
from gradrules.rules.scipy.sparse.results import TrackedSparseVector
from gradrules.rules.scipy.sparse.storage import Zeros, plain
from gradrules.traces.deciders import compares_for_its_caller


def _finished(matrix: Any, dtype: Any = None) -> Any:
    if not isinstance(matrix, TrackedSparse):  # it has one axis
        if dtype is not None and dtype != matrix.dtype:
            raise refusal("dtype= for a sparse array with one axis")
        return matrix
    if dtype is not None and dtype != matrix.dtype:
        matrix = matrix._mapped(lambda data: data.astype(dtype))
    return matrix._as_scipys()


def _placed(values: Any, numbers: Any, zeros: Zeros, dtype: Any = None) -> Any:
    return _finished(TrackedSparse._placed(np.ravel(values), numbers, zeros), dtype)


def in_class(matrix: Any, kind: Any) -> Any:
    """In the format of one of SciPy's classes, as a matrix or an array. It may share its data."""
    empty = kind((1, 1))
    source = matrix.asformat(empty.format)
    matrix = source._mapped(lambda data: data, may_give_zeros=False)._sharing_with(source)
    matrix._is_array = isinstance(empty, sparse.sparray)
    return matrix


def _from_parts(kind: Any, values: Any, given: Any, options: dict[str, Any], copy: bool) -> Any:
    """From values and the `given` arrays of their places. It shares with them what SciPy would."""
    format, places = kind((1, 1)).format, plain(given)
    if format == "dia":
        numbers = kind((numbered(values.shape), *places), **options)
        return TrackedSparse._from_diagonals(np.atleast_2d(values), numbers)
    if format in WITH_DATA and (format == "coo" or len(places) == 2):
        numbers = kind((numbered(values.shape), *places), **options)
        matrix = TrackedSparse._placed(values, numbers, Zeros.STORED)
        if isinstance(matrix, TrackedSparse) and matrix._data.shape == values.shape:
            matrix._data = values
            if format != "coo" and not copy and not isinstance(given[0], Box):
                matrix._is_lent = True
                if np.may_share_memory(numbers.indices, given[0]):
                    matrix._lent_indices = numbers.indices
        return matrix
    if len(places) == 2 or format not in (*WITH_DATA, "bsr"):
        numbers = kind((numbered(values.shape), *places), **options)
        return TrackedSparse._placed(np.ravel(values), numbers, Zeros.STORED)
    blocksize = options.pop("blocksize", None)
    matrix = _from_parts(sparse.coo_array, values, places, options, copy)
    if format != "bsr" and isinstance(matrix, TrackedSparse):
        numbers = kind((numbered(values.shape), *places), **options)
        if numbers.nnz == len(values):  # there were no duplicates to sum
            return TrackedSparse._placed(values, numbers, Zeros.STORED)
    return in_class(matrix.tobsr(blocksize) if format == "bsr" else matrix, kind)


def _declare_class(kind: Any) -> None:
    @builtin.composite(kind)
    def construct(
        arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, **options: Any
    ) -> Any:
        options = plain({"shape": shape, **options})
        if isinstance(arg1, tuple):
            if not (values := as_array(operand(arg1[0]))).ndim:  # it is a shape
                return kind(plain(arg1), dtype=dtype, **options)
            values = values.copy() if copy else values
            return _finished(_from_parts(kind, values, arg1[1:], options, copy), dtype)
        if not isinstance(given := operand(arg1), TrackedSparse):
            given = as_array(given)
            return _placed(given, kind(numbered(given.shape), **options), Zeros.DROPPED, dtype)
        if options.pop("shape") not in (None, given.shape) or options:
            given = given._merged()
            numbers = kind(given._numbers(), shape=plain(shape), **options)
            return _placed(given._values, numbers, given._zeros, dtype)
        return _finished(in_class(given.copy() if copy else given, kind), dtype)


def _declare_method(kind: Any, name: str) -> None:
    @builtin.composite(getattr(kind, name, None))
    @compares_for_its_caller
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.ndim != 1:
            return getattr(operand(self), name)(*args, **kwargs)
        vector = TrackedSparseVector(operand(self.reshape((1, -1))), self.format)
        if not hasattr(TrackedSparseVector, name):
            raise refusal(f"{name} of a sparse array with one axis")
        return getattr(vector, name)(*args, **kwargs)


for _format in FORMATS:
    for _kind in (class_of(_format, True), class_of(_format, False)):
        _declare_class(_kind)
        for _name in ("add", "sub", "mul", "matmul"):
            _declare_method(_kind, f"__{_name}__")
            _declare_method(_kind, f"__r{_name}__")
        for _name in ("__truediv__", "__pow__", "dot", "multiply", "power", "maximum", "minimum"):
            _declare_method(_kind, _name)


@builtin.composite(*[class_of(format, True).setdiag for format in FORMATS])
def _setdiag(self: Any, values: Any, k: int = 0) -> None:
    values = operand(values)
    writable(self, values).setdiag(values, plain(k))


builtin.composite(sparse.issparse)(sparse.issparse)
for _name in ("", *[f"_{format}" for format in FORMATS]):
    if (_test := getattr(sparse, f"isspmatrix{_name}", None)) is not None:
        builtin.composite(_test)(_test)


def _declare_diagonals(original: Any) -> None:
    @builtin.composite(original)
    def diags(diagonals: Any, *args: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind(None, *plain(args), **plain(options)).arguments
        dtype, format = given.pop("dtype", None), given.pop("format", None)
        del given["diagonals"]
        if isinstance(diagonals, (list, tuple)):
            parts = [as_array(operand(part)) for part in diagonals]
            starts = np.cumsum([0] + [part.size for part in parts])
            numbers = [numbered(x.shape)[()] + n for x, n in zip(parts, starts, strict=False)]
            values = np.concatenate([np.ravel(part) for part in parts])
        else:
            values = as_array(operand(diagonals))
            numbers = numbered(values.shape)[()]
        return _placed(values, original(numbers, **given), Zeros.STORED, dtype).asformat(format)


_declare_diagonals(sparse.diags)
_declare_diagonals(sparse.diags_array)


@builtin.composite(sparse.spdiags)
def _spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: Any = None) -> Any:
    data = as_array(operand(data))
    numbers = sparse.spdiags(numbered(data.shape), *plain((diags, m, n)))
    return _finished(TrackedSparse._from_diagonals(np.atleast_2d(data), numbers)).asformat(format)


def _zeros_once_converted(matrix: TrackedSparse) -> Zeros:
    return Zeros.DROPPED if matrix.format == "dia" else matrix._zeros


@builtin.composite(sparse.kron)
def _kron(A: Any, B: Any, format: Any = None) -> Any:
    a, b = as_sparse(A), as_sparse(B)
    (m, n), values = b.shape, np.ravel(np.outer(a._values, b._values))
    row, col = np.add.outer(a._at.row * m, b._at.row), np.add.outer(a._at.col * n, b._at.col)
    pattern = sparse.kron(a._ones(), b._ones(), format)
    at = Places(row.ravel(), col.ravel(), pattern.shape)
    zeros = _zeros_once_converted(a).also(_zeros_once_converted(b))
    return _finished(TrackedSparse._summed(values, at, pattern, zeros))


@builtin.composite(sparse.kronsum)
def _kronsum(A: Any, B: Any, format: Any = None) -> Any:
    a, b = as_sparse(A), as_sparse(B)
    pattern = sparse.kronsum(a._ones(), b._ones(), format)
    left, right = (sparse.eye_array(x.shape[0], dtype=np.int8) for x in (b, a))
    total = as_sparse(_kron(left, a, "coo")) + _kron(b, right, "coo")
    return _finished(TrackedSparse._summed(total._values, total._at, pattern, Zeros.DROPPED))


def _declare_rearrangement(original: Any, depth: int) -> None:
    """For a function whose first argument is a matrix, or has matrices in lists to this depth."""
    first = next(iter(inspect.signature(original).parameters))

    @builtin.composite(original)
    def rearranged(*args: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind(*args, **options).arguments
        blocks, dtype = given.pop(first), given.pop("dtype", None)
        parts: list[Any] = []
        kinds: set[Zeros] = set()

        def with_numbers(block: Any, depth: int) -> Any:
            if depth:
                return [with_numbers(each, depth - 1) for each in block]
            if block is None:
                return None
            matrix = as_sparse(block)._merged()
            start = sum(map(len, parts))
            parts.append(matrix._values)
            kinds.add(_zeros_once_converted(matrix))
            numbers = matrix._filled(numbered(len(matrix._at)) + start)
            return numbers if sparse.issparse(block) else numbers.toarray()

        numbers = original(with_numbers(blocks, depth), **plain(given))
        zeros = kinds.pop() if len(kinds) == 1 else Zeros.EITHER
        return _placed(np.concatenate(parts), numbers, zeros, dtype)


for _depth, _functions in enumerate(
    [
        (sparse.tril, sparse.triu),
        (sparse.hstack, sparse.vstack, sparse.block_diag),
        (sparse.bmat, sparse.block_array),
    ]
):
    for _function in _functions:
        _declare_rearrangement(_function, _depth)


@builtin.composite(sparse.find)
@compares_for_its_caller
def _find(A: Any) -> Any:
    matrix = as_sparse(A)._merged()._without_zeros()
    row, col, numbers = sparse.find(matrix._numbers())
    return row, col, picked(matrix._values, numbers)
