"""The matrices that SciPy makes with raw strides, which cannot be followed."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.core.tangents import conjugate
from gradrules.core.values import Function
from gradrules.rules.scipy._followed import follow


def _vector(value: Any) -> Any:
    return np.atleast_1d(as_array(value))


def _arranged(function: Function, *vectors: Any) -> Any:
    """The elements where SciPy puts their numbers. Its versions differ over stacks of vectors."""
    ends = np.cumsum([vector.size for vector in vectors])
    numbers = [
        np.arange(e - v.size, e).reshape(v.shape) for v, e in zip(vectors, ends, strict=True)
    ]
    elements = np.concatenate([np.ravel(vector) for vector in vectors])
    return elements[function(*numbers).astype(np.intp)]


@builtin.composite(linalg.toeplitz)
def _toeplitz(c: Any, r: Any = None) -> Any:
    c = _vector(c)
    return _arranged(linalg.toeplitz, c, conjugate(c) if r is None else _vector(r))


@builtin.composite(linalg.hankel)
def _hankel(c: Any, r: Any = None) -> Any:
    c = _vector(c)
    return _arranged(linalg.hankel, c, np.zeros(c.shape, c.dtype) if r is None else _vector(r))


@builtin.composite(linalg.circulant)
def _circulant(c: Any) -> Any:
    return _arranged(linalg.circulant, _vector(c))


follow(linalg, "block_diag")
