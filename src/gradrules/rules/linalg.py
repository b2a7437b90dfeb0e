"""Linear systems and determinants."""

from typing import Any

import numpy as np

from gradrules.builtin import traits
from gradrules.decorators import grad
from gradrules.rules.products import adjoint
from gradrules.tangents import Thunk, conjugate


@grad(of=np.linalg.solve)
@traits(linear_in=(1,))
def _solve(a: Any, b: Any) -> Any:
    x = np.linalg.solve(a, b)

    def pullback(g: Any) -> Any:
        if b.ndim > 1:
            in_b = np.linalg.solve(adjoint(a), g)
            return Thunk(lambda: -in_b @ adjoint(x)), in_b
        in_b = np.linalg.solve(adjoint(a), g[..., None])
        return Thunk(lambda: -in_b * conjugate(x)[..., None, :]), in_b[..., 0]

    return x, pullback


@grad(of=np.linalg.inv)
def _inv(a: Any) -> Any:
    y = np.linalg.inv(a)
    return y, lambda g: (-adjoint(y) @ g @ adjoint(y),)


@grad(of=np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    result = np.linalg.slogdet(a)

    def pullback(g: Any) -> Any:
        in_sign, in_log = g
        weight = 0 if in_log is None else in_log
        if in_sign is not None and a.dtype.kind == "c":
            weight = weight + 1j * np.imag(np.conjugate(result.sign) * in_sign)
        elif in_log is None:
            return (None,)
        return (np.expand_dims(weight, (-1, -2)) * adjoint(np.linalg.inv(a)),)

    return result, pullback
