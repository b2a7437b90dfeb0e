"""What the rules of `scipy.linalg` share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.levels import concrete
from gradrules.core.operands import as_array
from gradrules.core.operation import Operation, operation
from gradrules.core.telling import for_check, suspects
from gradrules.rules.numpy.products import adjoint


def constant(function: Callable[..., Any]) -> Operation:
    """A core operation through which no derivative passes."""
    op = operation(function)
    builtin.constant(op)
    return op


def floats(*values: Any, check_finite: bool = True) -> list[Any]:
    """Arrays in the one dtype that LAPACK would use for them."""
    arrays = [as_array(value) for value in values]
    if check_finite:
        for array in arrays:
            if not suspects(np.all(np.isfinite(for_check(array)))):
                np.asarray_chkfinite(concrete(array))
    dtype = np.result_type(np.float32, *[array.dtype for array in arrays])
    return [array if array.dtype == dtype else array.astype(dtype) for array in arrays]


def matrix(value: Any, check_finite: bool = True) -> Any:
    (a,) = floats(value, check_finite=check_finite)
    return a if a.ndim > 1 else np.atleast_2d(a)


def transposed(a: Any) -> Any:
    return np.swapaxes(a, -1, -2)


def hermitian_part(a: Any) -> Any:
    return (a + adjoint(a)) / 2


def take_rows(a: Any, order: Any) -> Any:
    if order.ndim == 1:
        return np.take(a, order, axis=-2)
    ndim = max(a.ndim, order.ndim + 1)
    order = order[(None,) * (ndim - 1 - order.ndim) + (..., None)]
    return np.take_along_axis(a[(None,) * (ndim - a.ndim)], order, -2)


def by_columns(solve: Callable[[Any], Any], b: Any) -> Any:
    """Apply a solver of matrices to a right-hand side that may be a vector."""
    return solve(b) if b.ndim > 1 else solve(np.reshape(b, (-1, 1)))[..., 0]
