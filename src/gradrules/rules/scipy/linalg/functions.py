"""Functions of a matrix, and matrix equations."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.matrices import live_matrices
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy.linalg.common import floats, matrix


def matrix_function(a: Any, *, name: str) -> Any:
    return getattr(linalg, name)(a)


def _blocks(diagonal: Any, corner: Any) -> Any:
    zeros = np.zeros(corner.shape, corner.dtype)
    return np.block([[diagonal, corner], [zeros, diagonal]])


def _refuse_branch_cut(a: Any, name: str) -> None:
    w = np.linalg.eigvals(a)
    noise = 8 * a.shape[-1] * np.finfo(a.dtype).eps * np.max(np.abs(w), axis=-1, keepdims=True)
    if np.any((w.real <= noise) & (np.abs(w.imag) <= noise)):
        raise NoRuleError(
            f"scipy.linalg.{name} has no derivative at a matrix with a zero or negative "
            "eigenvalue. Add a multiple of the identity to it."
        )


def frechet(a: Any, e: Any, *, name: str) -> Any:
    """The derivative along `e`, which is the corner of f([[a, e], [0, a]]) (Mathias, 1996)."""
    finite = np.all(np.isfinite(a) & np.isfinite(e), axis=(-2, -1), keepdims=True)
    n = a.shape[-1]
    # SciPy 1.13's sqrtm returns extended precision, but given that, it computes in single.
    a, e = (x.astype(complex) if x.dtype == np.clongdouble else x for x in (a, e))
    a, e = np.where(finite, a, np.eye(n, dtype=a.dtype)), np.where(finite, e, 0)
    if name != "expm":
        _refuse_branch_cut(a, name)
    # The corner is accurate only if it is about as large as the rest.
    size, length = (np.max(np.abs(x), axis=(-2, -1), keepdims=True) for x in (a, e))
    size = np.maximum(size, 1) if name == "expm" else size
    direction = e / np.where(length == 0, 1, length) * size
    corner = matrix_function(_blocks(a, direction), name=name)[..., :n, n:] / size * length
    dtype = np.result_type(a, e)
    return np.where(finite, corner if dtype.kind == "c" else corner.real, np.nan).astype(dtype)


def exponential(a: Any) -> Any:
    return linalg.expm(a)


EXPONENTIAL, MATRIX_FUNCTION, FRECHET = (
    operation(exponential),
    operation(matrix_function),
    operation(frechet),
)


@builtin.grad(EXPONENTIAL, pull_mask=live_matrices)
def _exponential(a: Any) -> Any:
    return EXPONENTIAL.bind(a), lambda g: (FRECHET.bind(adjoint(a), g, name="expm"),)


@builtin.grad(MATRIX_FUNCTION, varies=True, pull_mask=live_matrices)
def _matrix_function(a: Any, *, name: str) -> Any:
    return MATRIX_FUNCTION.bind(a, name=name), lambda g: (FRECHET.bind(adjoint(a), g, name=name),)


@builtin.grad(FRECHET, linear_in=(1,))
def _frechet(a: Any, e: Any, *, name: str) -> Any:
    def pullback(g: Any) -> Any:
        def in_a() -> Any:
            n, corner = a.shape[-1], _blocks(np.zeros(g.shape, g.dtype), g)
            whole = FRECHET.bind(adjoint(_blocks(a, e)), corner, name=name)
            return whole[..., :n, :n] + whole[..., n:, n:]

        return Thunk(in_a), Thunk(lambda: FRECHET.bind(adjoint(a), g, name=name))

    return FRECHET.bind(a, e, name=name), pullback


builtin.composite(linalg.expm)(lambda A: EXPONENTIAL.bind(matrix(A, check_finite=False)))
builtin.composite(linalg.sqrtm)(
    lambda A: MATRIX_FUNCTION.bind(matrix(A, check_finite=False), name="sqrtm")
)
builtin.composite(linalg.logm)(lambda A: MATRIX_FUNCTION.bind(matrix(A), name="logm"))


def sylvester(a: Any, b: Any, q: Any, *, checked: bool = False) -> Any:
    if checked:  # LAPACK perturbs a singular equation without a word
        sums = np.abs(np.linalg.eigvals(a)[..., None] + np.linalg.eigvals(b)[..., None, :])
        size = np.abs(a).max((-2, -1), keepdims=True) + np.abs(b).max((-2, -1), keepdims=True)
        if np.any(sums <= 4 * np.finfo(a.dtype).eps * size):
            raise NoRuleError(
                "a singular Sylvester or Lyapunov equation has no derivative: two eigenvalues of "
                "its matrices add up to zero. Shift one matrix by a multiple of the identity."
            )
    return linalg.solve_sylvester(a, b, q)


def stein(a: Any, q: Any, *, method: str | None) -> Any:
    return linalg.solve_discrete_lyapunov(a, q, method=method)


SYLVESTER, STEIN = operation(sylvester), operation(stein)


@builtin.grad(SYLVESTER, linear_in=(2,))
def _sylvester(a: Any, b: Any, q: Any, *, checked: bool = False) -> Any:
    x = SYLVESTER.bind(a, b, q, checked=checked)

    def pullback(g: Any) -> Any:
        y = SYLVESTER.bind(adjoint(a), adjoint(b), g, checked=True)
        return Thunk(lambda: -y @ adjoint(x)), Thunk(lambda: -adjoint(x) @ y), y

    return x, pullback


@builtin.grad(STEIN, linear_in=(1,))
def _stein(a: Any, q: Any, *, method: str | None) -> Any:
    x = STEIN.bind(a, q, method=method)

    def pullback(g: Any) -> Any:
        y = STEIN.bind(adjoint(a), g, method=method)
        return Thunk(lambda: y @ a @ adjoint(x) + adjoint(y) @ a @ x), y

    return x, pullback


@builtin.composite(linalg.solve_sylvester)
def _solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    return SYLVESTER.bind(*floats(a, b, q))


@builtin.composite(linalg.solve_continuous_lyapunov)
def _solve_continuous_lyapunov(a: Any, q: Any) -> Any:
    a, q = np.atleast_2d(*floats(a, q))
    return SYLVESTER.bind(a, adjoint(a), q)


@builtin.composite(linalg.solve_discrete_lyapunov)
def _solve_discrete_lyapunov(a: Any, q: Any, method: str | None = None) -> Any:
    return STEIN.bind(*np.atleast_2d(*floats(a, q)), method=method)
