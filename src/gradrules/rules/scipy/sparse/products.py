"""The product of a sparse matrix and a dense one."""

import copy
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.levels import recording_trace
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.rules.scipy.sparse.entries import Places, added_at

_MANY_TERMS = 4000  # from here on, SciPy's loop gains more than it costs to call


def times_dense(values: Any, at: Places, x: Any) -> Any:
    if x.ndim not in (1, 2) or x.shape[0] != at.shape[1]:
        raise ValueError(f"matmul: dimension mismatch between {at.shape} and {x.shape}")
    # A program that `prepare` does not replay may be exported, and C has no SciPy.
    may_export = (recorder := recording_trace()) is not None and not recorder.checks
    if may_export or len(at) * x.size < _MANY_TERMS * len(x) or values.dtype.char not in "fdFD":
        return _spelled(values, x, at)
    return sparse_product.bind(values, x, at=at)


def _spelled(values: Any, x: Any, at: Places) -> Any:
    terms = (values if x.ndim == 1 else values[:, None]) * x[at.col]
    return added_at((at.shape[0], *x.shape[1:]), at.row, terms)


@operation
def sparse_product(values: Any, x: Any, *, at: Places) -> Any:
    matrix = copy.copy(at.template)
    matrix.data = values
    return matrix @ x


def outer_at(at: Places, left: Any, right: Any) -> Any:
    """The entries of `left @ right^H`."""
    terms = left[at.row] * conjugate(right)[at.col]
    return terms if terms.ndim == 1 else np.sum(terms, axis=1)


@builtin.grad(
    sparse_product,
    multilinear=True,
    batch=lambda trace, values, x, at: _spelled(values, x, at),
    sparsity=lambda trace, op, value, args, kwargs: trace.numbers(_spelled(*args, **kwargs)),
)
def _product_rule(values: Any, x: Any, *, at: Places) -> Any:
    def pullback(g: Any) -> Any:
        in_x = Thunk(lambda: sparse_product.bind(conjugate(values), g, at=at.transposed))
        return Thunk(lambda: outer_at(at, g, x)), in_x

    return sparse_product.bind(values, x, at=at), pullback
