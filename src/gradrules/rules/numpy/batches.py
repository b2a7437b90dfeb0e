"""The batched forms that whole families of operations share."""

import math
from typing import Any

import numpy as np

from gradrules.arrays.views import bind_view
from gradrules.core import builtin
from gradrules.core.containers import flatten
from gradrules.core.operands import shape_of
from gradrules.core.operation import Operation, permanent_operation
from gradrules.core.values import Function
from gradrules.rules.numpy.cumulative import PRODUCTS_OF_OTHERS
from gradrules.rules.numpy.determinants import COFACTORS, COFACTORS_ALONG
from gradrules.rules.numpy.einsum import MERGE_AXES
from gradrules.rules.numpy.matrices import UNDEFINED_AT
from gradrules.rules.numpy.sorting import MEANS_OF_RUNS
from gradrules.rules.numpy.spectra import PHASE_FREE
from gradrules.traces.batch import Batch


def _declare(form: Function, *functions: Function | Operation) -> None:
    for each in functions:
        op = each if isinstance(each, Operation) else permanent_operation(each)
        builtin.describe(op, batch=lambda batch, *args, op=op, **kw: form(op, batch, *args, **kw))


def _on_last_axes(op: Operation, batch: Batch, *arrays: Any, **options: Any) -> Any:
    """It takes stacks of matrices or of rows already."""
    if any(map(batch.owns, options.values())):
        return None
    ndim = max(len(shape_of(a)) for a in arrays)
    stacks = [batch.aligned(batch.member(batch.stack(a)), ndim) for a in arrays]
    return op.bind(*stacks, **options)


def _on_matrices(op: Operation, batch: Batch, a: Any, *others: Any, **options: Any) -> Any:
    """A stack of vectors must not pass for a matrix."""
    return _on_last_axes(op, batch, a, *others, **options) if a.ndim > 1 else None


def _norm(op: Operation, batch: Batch, x: Any, *, ord: Any, axis: Any) -> Any:
    if axis is None:
        return op.bind(np.reshape(x._node, (batch.size, x.size)), ord=ord, axis=1)
    shifted = tuple(i % x.ndim + 1 for i in axis) if type(axis) is tuple else axis % x.ndim + 1
    return op.bind(x._node, ord=ord, axis=shifted)


def _reduction(op: Operation, batch: Batch, a: Any, *, axis: Any, keepdims: bool) -> Any:
    axes = range(a.ndim) if axis is None else axis if type(axis) is tuple else (axis,)
    return op.bind(a._node, axis=tuple(i % a.ndim + 1 for i in axes), keepdims=keepdims)


def _search(op: Operation, batch: Batch, a: Any, axis: Any = None, *more: Any, **kw: Any) -> Any:
    if more or kw or batch.owns(axis):
        return None
    if axis is None:
        return op.function(np.reshape(a._node, (batch.size, math.prod(a.shape))), axis=1)
    return op.function(a._node, axis=axis + (axis >= 0)) if -a.ndim <= axis < a.ndim else None


def _ranks(op: Operation, batch: Batch, a: Any, axis: Any = -1, *more: Any, **kw: Any) -> Any:
    if more or type(axis) is not int or not -a.ndim <= axis < a.ndim:
        return None
    return op.function(a._node, axis + (axis >= 0), **kw)


def _elementwise(op: Operation, batch: Batch, *args: Any, **options: Any) -> Any:
    if any(map(batch.owns, options.values())) or any(type(x) in (list, tuple) for x in args):
        return None
    ndim = max(len(shape_of(x)) for x in args)
    return op.function(*[batch.aligned(x, ndim) for x in args], **options)


def _bisection(op: Operation, batch: Batch, a: Any, v: Any, *more: Any, **options: Any) -> Any:
    """With one table for all members."""
    if not batch.owns(v) or any(map(batch.owns, flatten((a, more, options))[0])):
        return None
    return op.function(a, v._node, *more, **options)


def _merged_axes(op: Operation, batch: Batch, a: Any, *, into: tuple[int, ...]) -> Any:
    return bind_view(op, a._node, into=(0, *[axis + 1 for axis in into]))


_declare(_on_matrices, np.linalg.inv, np.linalg.cholesky, np.linalg.qr, np.linalg.svd)
_declare(_on_matrices, np.linalg.eigh, np.linalg.eigvalsh, np.linalg.svdvals)
_declare(_on_matrices, np.linalg.det, np.linalg.slogdet, COFACTORS, COFACTORS_ALONG)
_declare(_on_last_axes, PRODUCTS_OF_OTHERS, MEANS_OF_RUNS, UNDEFINED_AT, PHASE_FREE)
_declare(_bisection, np.searchsorted)
_declare(_merged_axes, MERGE_AXES)
_declare(_norm, np.linalg.norm)
_declare(_reduction, np.sum, np.prod, np.max, np.min, np.any, np.all)
_declare(_search, np.argmax, np.argmin)
_declare(_ranks, np.argsort)
_declare(_elementwise, np.round, np.around, np.fix, np.isclose, np.isposinf, np.isneginf)
