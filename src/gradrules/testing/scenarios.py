"""Small functions whose derivatives are known in closed form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrules.arrays.scratch import Scratch
from gradrules.operators.api import from_inplace


@dataclass(frozen=True)
class Scenario:
    """`jacobian` and `hessian` take `f`'s arguments, and return what the operators should."""

    name: str
    f: Callable[..., Any]
    x: Any
    jacobian: Callable[..., Any]
    hessian: Callable[..., Any] | None = None  # for a real scalar result
    constants: tuple[Any, ...] = ()
    sparse: bool = False  # also check it through gr.Sparse


_VECTOR = np.array([0.7, -1.3, 0.4])
_MATRIX = np.array([[0.5, -1.1, 0.8], [1.4, 0.3, -0.6]])


def scenarios(xp: Any) -> list[Scenario]:
    """Written in the array module `xp`. Only NumPy's arrays can be written to."""
    found = [
        Scenario(
            "scalar to scalar",
            lambda x: xp.sin(x) * x,
            0.8,
            lambda x: np.cos(x) * x + np.sin(x),
            lambda x: 2 * np.cos(x) - x * np.sin(x),
        ),
        Scenario(
            "scalar to vector",
            lambda x: xp.stack([x**3, xp.exp(x)]),
            0.8,
            lambda x: np.array([3 * x**2, np.exp(x)]),
        ),
        Scenario(
            "scalar to matrix",
            lambda x: xp.reshape(xp.stack([x, x**2, x**3, x**4]), (2, 2)),
            0.8,
            lambda x: np.array([[1, 2 * x], [3 * x**2, 4 * x**3]]),
        ),
        Scenario(
            "vector to scalar, with constants",
            lambda x, k, name: k * xp.sum(x**3) + len(name) * x[0] * x[1],
            _VECTOR,
            lambda x, k, name: 3 * k * x**2 + 2 * np.array([x[1], x[0], 0]),
            lambda x, k, name: np.diag(6 * k * x) + 2 * np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]]),
            constants=(1.5, "ab"),
            sparse=True,
        ),
        Scenario(
            "vector to vector",
            lambda x: x[1:] * xp.exp(x[:-1]),
            _VECTOR,
            lambda x: np.exp(x[:-1, None]) * (np.eye(2, 3) * x[1:, None] + np.eye(2, 3, 1)),
            sparse=True,
        ),
        Scenario(
            "vector to matrix",
            lambda x: x[:2, None] * x**2,
            _VECTOR,
            lambda x: (
                np.einsum("ik,j->ijk", np.eye(2, 3), x**2)
                + np.einsum("i,jk->ijk", x[:2], np.diag(2 * x))
            ),
        ),
        Scenario(
            "matrix to scalar",
            lambda x: xp.sum(x[0] * x[1] ** 2),
            _MATRIX[:, :2].copy(),
            lambda x: np.stack([x[1] ** 2, 2 * x[0] * x[1]]),
            lambda x: np.einsum("abi,ij->aibj", [[0 * x[0], x[1]], [x[1], x[0]]], 2 * np.eye(2)),
        ),
        Scenario(
            "matrix to vector",
            lambda x: x[0] * x[1],
            _MATRIX,
            lambda x: np.stack([np.diag(x[1]), np.diag(x[0])], axis=1),
        ),
        Scenario(
            "matrix to matrix",
            lambda x: x.T**2,
            _MATRIX,
            lambda x: np.einsum("il,jk,kl->ijkl", np.eye(3), np.eye(2), 2 * x),
        ),
        Scenario(
            "tuple to tuple",
            lambda x: (x[0] * x[1], xp.sum(x[1] ** 2)),
            (0.8, _VECTOR),
            lambda x: ((x[1], x[0] * np.eye(3)), (0.0, 2 * x[1])),
        ),
    ]
    return found + (_WRITING if xp is np else [])


def _through_scratch(x: Any, work: Any) -> Any:
    work[:] = x**2
    work[0] *= x[1]
    return np.sum(work)


def _fill(y: Any, x: Any) -> None:
    y[0] = x[0] * x[1]
    y[1:] += np.sin(x[2:])


_WRITING = [
    Scenario(
        "scratch buffer",
        _through_scratch,
        _VECTOR,
        lambda x, _: np.array([2 * x[0] * x[1], x[0] ** 2 + 2 * x[1], 2 * x[2]]),
        lambda x, _: 2 * np.array([[x[1], x[0], 0], [x[0], 1, 0], [0, 0, 1]]),
        constants=(Scratch(np.zeros(3)),),
    ),
    Scenario(
        "in place",
        from_inplace(_fill, np.empty(2)),
        _VECTOR,
        lambda x: np.array([[x[1], x[0], 0], [0, 0, np.cos(x[2])]]),
    ),
]
