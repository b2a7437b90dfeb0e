"""Matrices that are arrangements of their arguments."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.tangents import conjugate


def _vector(value: Any) -> Any:
    return np.atleast_1d(as_array(value))


def _joined(first: Any, second: Any) -> Any:
    stack = np.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    return np.concatenate([np.broadcast_to(x, (*stack, x.shape[-1])) for x in (first, second)], -1)


@builtin.composite(linalg.toeplitz)
def _toeplitz(c: Any, r: Any = None) -> Any:
    c = _vector(c)
    r = conjugate(c) if r is None else _vector(r)
    index = np.arange(c.shape[-1])[::-1, None] + np.arange(r.shape[-1])
    return _joined(c[..., ::-1], r[..., 1:])[..., index]


@builtin.composite(linalg.hankel)
def _hankel(c: Any, r: Any = None) -> Any:
    c = _vector(c)
    r = np.zeros(c.shape, c.dtype) if r is None else _vector(r)
    if c.ndim > 1 or r.ndim > 1:  # some versions of SciPy flatten them
        raise unsupported(linalg.hankel, "arguments with more than one axis")
    return _joined(c, r[1:])[np.arange(len(c))[:, None] + np.arange(len(r))]


@builtin.composite(linalg.circulant)
def _circulant(c: Any) -> Any:
    c = _vector(c)
    index = np.arange(c.shape[-1])
    return c[..., index[:, None] - index]


@builtin.composite(linalg.block_diag)
def _block_diag(*arrs: Any) -> Any:
    blocks = [np.atleast_2d(as_array(block)) for block in arrs]
    stack = np.broadcast_shapes(*[block.shape[:-2] for block in blocks])
    rows, before, width = [], 0, sum(block.shape[-1] for block in blocks)
    for block in blocks:
        after = width - before - block.shape[-1]
        block = np.broadcast_to(block, (*stack, *block.shape[-2:]))
        left, right = (np.zeros((*block.shape[:-1], n), block.dtype) for n in (before, after))
        rows.append(np.concatenate([left, block, right], -1))
        before += block.shape[-1]
    return np.concatenate(rows, -2)
