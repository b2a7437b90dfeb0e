"""Matrix products."""

from typing import Any

import numpy as np

from gradrules.builtin import composite, traits, unsupported
from gradrules.decorators import grad
from gradrules.operands import as_array
from gradrules.tangents import Thunk, conjugate


def adjoint(a: Any) -> Any:
    """The conjugate transpose of a matrix, or of each in a stack."""
    return conjugate(a.T if a.ndim == 2 else np.swapaxes(a, -1, -2))


@grad(of=np.matmul)
@traits(multilinear=True)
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


@composite(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if b.ndim > 2:
        raise unsupported(np.dot, "a second argument of more than 2 dimensions")
    return a @ b if a.ndim and b.ndim else a * b
