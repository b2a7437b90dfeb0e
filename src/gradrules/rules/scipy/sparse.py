"""`scipy.sparse`: building matrices from tracked values, products and solves."""

import dataclasses
import inspect
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, decide
from gradrules.core.operands import as_array
from gradrules.overdubbing.promotion import with_twin_inside
from gradrules.rules.scipy._sparse_entries import Places, factored_solve, sparse_solve
from gradrules.rules.scipy._sparse_form import FORMATS
from gradrules.rules.scipy._sparse_matrix import (
    TrackedSparse,
    as_sparse,
    operand,
    refusal,
)


def _operate(name: str, a: Any, b: Any) -> Any:
    if sparse.issparse(a):
        return getattr(operand(a), f"__{name}__")(b)
    return getattr(operand(b), f"__r{name}__", lambda a: NotImplemented)(a)


def _declare_operator(cls: type, name: str) -> None:
    builtin.composite(getattr(cls, f"__{name}__", None))(lambda a, b: _operate(name, a, b))
    builtin.composite(getattr(cls, f"__r{name}__", None))(lambda b, a: _operate(name, a, b))


def _plain(value: Any) -> Any:
    return map_leaves(decide, value)


def _result(matrix: TrackedSparse, format: Any, is_array: bool, dtype: Any = None) -> Any:
    values = (
        matrix._values if dtype is None or dtype == matrix.dtype else matrix._values.astype(dtype)
    )
    whole = TrackedSparse(values, matrix._at, matrix.format, is_array, matrix._as_stored)
    matrix = whole.asformat(format)
    if isinstance(matrix._values, Box):
        return matrix
    return matrix._scipy_class()(matrix._at.filled(matrix._values))


def _numbered(values: Any) -> Any:
    return np.arange(1.0, values.size + 1).reshape(values.shape)


def _placed(values: Any, numbers: Any, dtype: Any = None) -> Any:
    """The values where SciPy put their numbers, which count from 1."""
    entries = numbers.tocoo()
    kept = entries.data != 0
    at = Places(entries.row[kept], entries.col[kept], numbers.shape)
    taken = np.ravel(values)[entries.data[kept].astype(np.intp) - 1]
    is_array = isinstance(numbers, sparse.sparray)
    return _result(TrackedSparse(taken, at, numbers.format, is_array), None, is_array, dtype)


def _declare_class(format: str, is_array: bool) -> None:
    cls = getattr(sparse, f"{format}_{'array' if is_array else 'matrix'}")

    @builtin.composite(cls)
    def construct(arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False) -> Any:
        shape = _plain(shape)
        if not isinstance(arg1, tuple):
            if is_array and not sparse.issparse(arg1) and as_array(arg1).ndim != 2:
                raise refusal("a sparse array that is not two-dimensional")
            matrix = as_sparse(arg1)
            if shape is not None and tuple(shape) != matrix.shape:
                raise refusal("a shape that differs from the given matrix's")
            return _result(matrix.copy() if copy else matrix, format, is_array, dtype)
        values, places = as_array(arg1[0]), _plain(arg1[1:])
        if not values.ndim or format not in ("coo", "csr", "csc", "dia"):
            raise refusal(f"this form of {cls.__name__}")
        if format == "dia":
            return _placed(values, cls((_numbered(values), *places), shape=shape), dtype)
        form = cls if len(places) == 2 else sparse.coo_array
        entries = form((np.ones(values.shape), *places), shape=shape).tocoo()
        if entries.ndim != 2 or entries.nnz != len(values):
            raise refusal(f"this form of {cls.__name__}")
        at = Places(entries.row, entries.col, entries.shape)
        given = format if len(places) == 2 else "coo"
        matrix = TrackedSparse(values.copy() if copy else values, at, given, is_array, True)
        return _result(matrix, format, is_array, dtype)

    with_twin_inside.register(cls, operand)
    for name in ("add", "sub", "mul", "matmul", "truediv", "pow"):
        _declare_operator(cls, name)
    for name in ("dot", "multiply"):
        builtin.composite(getattr(cls, name))(
            lambda self, other, name=name: getattr(operand(self), name)(other)
        )


for _format in FORMATS:
    _declare_class(_format, True)
    _declare_class(_format, False)

builtin.composite(sparse.issparse)(sparse.issparse)
for _name in ("", "_coo", "_csr", "_csc", "_dia", "_lil"):
    if (_test := getattr(sparse, f"isspmatrix{_name}", None)) is not None:
        builtin.composite(_test)(_test)


def _declare_diagonals(original: Any) -> None:
    @builtin.composite(original)
    def diags(diagonals: Any, *args: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind(None, *_plain(args), **_plain(options)).arguments
        dtype = given.pop("dtype", None)
        del given["diagonals"]
        if isinstance(diagonals, (list, tuple)):
            parts = [as_array(part) for part in diagonals]
            starts = np.cumsum([0] + [part.size for part in parts])
            numbers = [_numbered(part)[()] + n for part, n in zip(parts, starts, strict=False)]
            values = np.concatenate([np.ravel(part) for part in parts])
        else:
            values = as_array(diagonals)
            numbers = _numbered(values)[()]
        return _placed(values, original(numbers, **given), dtype)


_declare_diagonals(sparse.diags)
_declare_diagonals(sparse.diags_array)


@builtin.composite(sparse.spdiags)
def _spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: Any = None) -> Any:
    data = as_array(data)
    return _placed(data, sparse.spdiags(_numbered(data), *_plain((diags, m, n, format))))


def _any_array(blocks: Any) -> bool:
    return any(isinstance(block, sparse.sparray) for block in blocks)


@builtin.composite(sparse.kron)
def _kron(A: Any, B: Any, format: Any = None) -> Any:
    a, b = as_sparse(A), as_sparse(B)
    (m, n), values = b.shape, np.ravel(np.outer(a._values, b._values))
    row, col = np.add.outer(a._at.row * m, b._at.row), np.add.outer(a._at.col * n, b._at.col)
    at = Places(row.ravel(), col.ravel(), (a.shape[0] * m, a.shape[1] * n))
    return _result(TrackedSparse(values, at, "coo", False), format, _any_array((A, B)))


def _declare_join(original: Any, nested: bool) -> None:
    first = next(iter(inspect.signature(original).parameters))

    @builtin.composite(original)
    def join(*args: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind(*args, **options).arguments
        blocks, dtype = given.pop(first), given.pop("dtype", None)
        parts: list[Any] = []

        def numbered(block: Any) -> Any:
            if block is None:
                return None
            matrix = as_sparse(block)
            whole = matrix._merged()
            filled = whole._at.filled(_numbered(whole._values) + sum(part.size for part in parts))
            parts.append(whole._values)
            return matrix._scipy_class()(filled) if sparse.issparse(block) else filled.toarray()

        numbers = [[numbered(b) for b in row] if nested else numbered(row) for row in blocks]
        return _placed(np.concatenate(parts), original(numbers, **given), dtype)


for _join in (sparse.hstack, sparse.vstack, sparse.block_diag, sparse.bmat, sparse.block_array):
    _declare_join(_join, nested=_join in (sparse.bmat, sparse.block_array))


def _solve(matrix: TrackedSparse, b: Any) -> Any:
    if matrix.shape[0] != matrix.shape[1] or b.ndim not in (1, 2) or len(b) != matrix.shape[0]:
        raise ValueError(f"cannot solve a system of shape {matrix.shape} for one of {b.shape}")
    dtype = np.result_type(matrix.dtype, b.dtype, np.float32)
    values, b = (x if x.dtype == dtype else x.astype(dtype) for x in (matrix._values, b))
    return sparse_solve.bind(values, b, at=matrix._at)


@builtin.composite(linalg.spsolve)
def _spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True) -> Any:
    """The options choose only how the same solution is found."""
    if sparse.issparse(b):
        if b.shape[1:] != (1,):
            raise refusal("spsolve with a sparse right side of several columns")
        b = as_sparse(b).toarray()
    b = as_array(b)
    return _solve(as_sparse(A), b[:, 0] if b.shape[1:] == (1,) else b)


@dataclasses.dataclass
class _Factors:
    matrix: Any

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        matrix = as_sparse(self.matrix)
        if trans not in ("N", "T", "H"):
            raise ValueError("trans must be N, T, or H")
        matrix = matrix if trans == "N" else matrix.T if trans == "T" else matrix.T.conj()
        return _solve(matrix, as_array(rhs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refusal(f".{name} of splu of a tracked matrix")


@builtin.composite(linalg.splu)
def _splu(A: Any, permc_spec: Any = None) -> Any:
    return _Factors(as_sparse(A).copy())


@builtin.composite(linalg.factorized)
def _factorized(A: Any) -> Any:
    return _splu(A).solve


@builtin.composite(linalg.SuperLU.solve)
def _solve_factored(self: Any, rhs: Any, trans: str = "N") -> Any:
    return factored_solve.bind(as_array(rhs), lu=self, trans=trans)
