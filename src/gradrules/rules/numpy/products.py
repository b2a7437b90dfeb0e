"""Products of vectors, matrices and tensors. `np.matmul` is the core that they share."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradrules.core import builtin
from gradrules.core.layout import as_it_would_lie
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.linear_algebra import by_blas
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.ir import Step
from gradrules.rules.numpy.creation import lifted
from gradrules.traces.batch import Batch
from gradrules.traces.dependence import Dependence

_MATMUL = operation(np.matmul)
_THIN = 4  # a product with no more rows, columns or terms is fused with the loops around it
_FEW_PRODUCTS = 1 << 11
_FITS_CACHE = 1 << 16  # elements of the smallest matrix, above which BLAS is better


def adjoint(a: Any) -> Any:
    """The conjugate transpose of a matrix, or of each in a stack."""
    return conjugate(a.T if a.ndim == 2 else np.swapaxes(a, -1, -2))


def _batch_matmul(batch: Batch, a: Any, b: Any) -> Any:
    if not batch.owns(b) and b.ndim <= 2:
        return a._node @ b
    if not batch.owns(a) and a.ndim <= 2 and b.ndim == 1:
        return b._node @ a.T
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    ndim = max(left.ndim, right.ndim)
    product = batch.aligned(left, ndim) @ batch.aligned(right, ndim)
    return product[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


def _lower_matmul(low: Lowering, step: Step, a: Any, b: Any) -> GraphNode:
    out = step.outputs[0]
    rows, inner, columns = a.shape[-2:-1], a.shape[-1], b.shape[1:][-1:]
    batch = out.shape[: len(out.shape) - len(rows) - len(columns)]
    sizes = sorted((math.prod(rows), inner, math.prod(columns)))
    is_fused = sizes[0] <= _THIN or math.prod(sizes) <= _FEW_PRODUCTS or low.inline_products
    fits = out.dtype == float and sizes[0] * sizes[1] <= _FITS_CACHE
    if not (is_fused or fits) or out.dtype.kind != "f":
        return by_blas(low, step, a, b)
    loops, axis = (*batch, *rows, inner, *columns), len(batch) + len(rows)
    left = low.reshape(low.operand(a, out.dtype), a.shape + (1,) * len(columns))
    right_shape = b.shape[:-2] + (1,) * len(rows) + b.shape[-2:] if columns else b.shape
    right = low.reshape(low.operand(b, out.dtype), right_shape)
    product = low.map("{0} * {1}", out.dtype, left, right, shape=loops)
    if is_fused:
        return low.reduce("sum", product, (axis,), out.shape)
    return low.product(product, axis, out.shape)


@builtin.grad(
    np.matmul,
    multilinear=True,
    batch=_batch_matmul,
    sparsity=Dependence.rows_by_columns,
    lower=_lower_matmul,
)
def _matmul(a: Any, b: Any) -> Any:
    def left(g: Any) -> Any:
        if b.ndim == 1:
            return (g if a.ndim == 1 else g[..., None]) * conjugate(b)
        if a.ndim == 1:
            return conjugate(b) @ g if b.ndim == 2 else (conjugate(b) @ g[..., None])[..., 0]
        return g @ adjoint(b)

    def right(g: Any) -> Any:
        if a.ndim == 1:
            return g * conjugate(a) if b.ndim == 1 else conjugate(a)[:, None] * g[..., None, :]
        if b.ndim == 1:
            return g @ conjugate(a) if a.ndim == 2 else (g[..., None, :] @ conjugate(a))[..., 0, :]
        return adjoint(a) @ g

    return a @ b, lambda g: (Thunk(lambda: left(g)), Thunk(lambda: right(g)))


def _with_core_axes(
    product: Callable[[Any, Any], Any], a: Any, b: Any, axes: Any, ranks: tuple[int, int, int]
) -> Any:
    """A ufunc's `axes=`. `ranks` counts the core axes of the two operands and of the result."""
    if min(a.ndim - ranks[0], b.ndim - ranks[1]) < 0:
        raise ValueError(f"operands of shapes {a.shape} and {b.shape} have too few dimensions")
    if axes is None:
        return product(a, b)
    if not isinstance(axes, list):
        raise TypeError("axes should be a list.")
    if len(axes) != 3 and (len(axes) != 2 or ranks[2]):
        raise ValueError("axes should be a list with an entry for all 3 inputs and outputs")
    first, second, third = (tuple(range(-rank, 0)) for rank in ranks)
    result = product(np.moveaxis(a, axes[0], first), np.moveaxis(b, axes[1], second))
    return np.moveaxis(result, third, axes[2]) if third else result


@builtin.composite(np.matmul)
def _matmul_form(x1: Any, x2: Any, /, *, axes: Any = None) -> Any:
    if axes is None:
        return _MATMUL.bind(x1, x2)
    a, b = as_array(x1), as_array(x2)
    left, right = (1 if x.ndim < 2 else 2 for x in (a, b))
    return _with_core_axes(np.matmul, a, b, axes, (left, right, left + right - 2))


@builtin.composite(getattr(np, "matvec", None))
def _matvec(x1: Any, x2: Any, /, *, axes: Any = None) -> Any:
    def product(a: Any, x: Any) -> Any:
        return a @ x if x.ndim == 1 else (a @ x[..., None])[..., 0]

    return _with_core_axes(product, as_array(x1), as_array(x2), axes, (2, 1, 1))


@builtin.composite(getattr(np, "vecmat", None))
def _vecmat(x1: Any, x2: Any, /, *, axes: Any = None) -> Any:
    def product(x: Any, a: Any) -> Any:
        return x @ a if x.ndim == 1 else (x[..., None, :] @ a)[..., 0, :]

    return _with_core_axes(product, conjugate(as_array(x1)), as_array(x2), axes, (1, 2, 1))


@builtin.composite(np.vecdot)
def _vecdot(
    x1: Any, x2: Any, /, *, axes: Any = None, axis: Any = None, keepdims: bool = False
) -> Any:
    def product(a: Any, b: Any) -> Any:
        if a.shape[-1] != b.shape[-1]:
            raise ValueError(f"vecdot: the lengths {a.shape[-1]} and {b.shape[-1]} differ")
        terms = conjugate(a) * b
        return np.sum(terms, -1, keepdims=keepdims).astype(terms.dtype, copy=False)

    if axis is not None:
        if axes is not None:
            raise TypeError("cannot specify both 'axis' and 'axes'")
        axes = [axis] * (3 if keepdims else 2)
    elif keepdims and isinstance(axes, list) and len(axes) == 2:
        axes = [*axes, -1]
    return _with_core_axes(product, as_array(x1), as_array(x2), axes, (1, 1, int(keepdims)))


@builtin.composite(np.dot)
def _dot(a: Any, b: Any, out: None = None) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return as_it_would_lie(a * b, np.dot, (a, b), {})
    return a @ b if b.ndim <= 2 else np.tensordot(a, b, (-1, -2))


@builtin.composite(np.vdot)
def _vdot(a: Any, b: Any, /) -> Any:
    return conjugate(np.reshape(as_array(a), -1)) @ np.reshape(as_array(b), -1)


@builtin.composite(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    a, b = as_array(a), as_array(b)
    return np.dot(a, np.swapaxes(b, -1, -2) if a.ndim and b.ndim > 1 else b)


@builtin.composite(np.outer)
def _outer(a: Any, b: Any, out: None = None) -> Any:
    return np.reshape(as_array(a), (-1, 1)) * np.reshape(as_array(b), (1, -1))


@builtin.composite(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    of_a, of_b = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    if (summed := [a.shape[i] for i in of_a]) != [b.shape[i] for i in of_b]:
        raise ValueError("shape-mismatch for sum")
    free_a = [i for i in range(a.ndim) if i not in of_a]
    free_b = [i for i in range(b.ndim) if i not in of_b]
    rows, columns = [a.shape[i] for i in free_a], [b.shape[i] for i in free_b]
    a = np.reshape(np.transpose(a, [*free_a, *of_a]), (math.prod(rows), math.prod(summed)))
    b = np.reshape(np.transpose(b, [*of_b, *free_b]), (math.prod(summed), math.prod(columns)))
    return np.reshape(a @ b, rows + columns)


@builtin.composite(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return a * b
    blocks, block = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    a = np.reshape(a, [size for n in blocks for size in (n, 1)])
    b = np.reshape(b, [size for n in block for size in (1, n)])
    return np.reshape(a * b, list(map(operator.mul, blocks, block)))


@builtin.composite(np.cross)
def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(as_array(a), axisa, -1), np.moveaxis(as_array(b), axisb, -1)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        # Vectors in the plane are deprecated or refused, depending on NumPy's version.
        np.cross(np.zeros(a.shape[-1]), np.zeros(b.shape[-1]))
    u, v = ([x[..., i] for i in range(x.shape[-1])] for x in (a, b))
    if len(u) == len(v) == 2:
        return np.copy(u[0] * v[1] - u[1] * v[0])
    u, v = [*u, 0], [*v, 0]
    return np.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


@builtin.composite(np.trace)
def _trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Any:
    diagonal = np.diagonal(as_array(a), offset, axis1, axis2)
    return np.sum(diagonal, -1) if dtype is None else np.sum(diagonal, -1, dtype)


@builtin.composite(np.linalg.matmul)
def _linalg_matmul(x1: Any, x2: Any, /) -> Any:
    return np.matmul(as_array(x1), as_array(x2))


@builtin.composite(np.linalg.vecdot)
def _linalg_vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return operation(np.vecdot).call((x1, x2), {"axis": axis})


@builtin.composite(np.linalg.tensordot)
def _linalg_tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
    return np.tensordot(as_array(x1), as_array(x2), axes)


@builtin.composite(np.linalg.trace)
def _linalg_trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return np.trace(as_array(x), offset, -2, -1, dtype)


@builtin.composite(np.linalg.outer)
def _linalg_outer(x1: Any, x2: Any, /) -> Any:
    a, b = as_array(x1), as_array(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"Input arrays must be one-dimensional, not {a.shape} and {b.shape}.")
    return np.outer(a, b)


@builtin.composite(np.linalg.cross)
def _linalg_cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    a, b = as_array(x1), as_array(x2)
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors.")
    return np.cross(a, b, axis=axis)


@builtin.composite(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    arrays = [as_array(array) for array in arrays]
    if len(arrays) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(arrays) == 2:
        return np.dot(*arrays)
    first, *middle, last = arrays
    if {first.ndim, last.ndim} - {1, 2} or any(array.ndim != 2 for array in middle):
        raise np.linalg.LinAlgError("Arrays must be two-dimensional, or vectors at the two ends")
    sizes = [math.prod(first.shape[:-1]), *[a.shape[0] for a in arrays[1:]]]
    sizes.append(math.prod(last.shape[1:]))

    @functools.cache
    def cheapest(i: int, j: int) -> tuple[int, int]:
        """The cost of the product of `arrays[i:j]`, and where to split it."""
        splits = [
            (cheapest(i, k)[0] + cheapest(k, j)[0] + sizes[i] * sizes[k] * sizes[j], k)
            for k in range(i + 1, j)
        ]
        return min(splits, default=(0, i))

    def product(i: int, j: int) -> Any:
        k = cheapest(i, j)[1]
        return arrays[i] if k == i else product(i, k) @ product(k, j)

    return product(0, len(arrays))


@builtin.composite(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    a, n = as_array(a), operator.index(n)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    if n == 0:
        return lifted(np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape).copy(), a)
    result = a = a if n > 0 else np.linalg.inv(a)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result if bit == "0" else result @ result @ a
    return result
