"""The matrix equations of Sylvester, Lyapunov and Riccati."""

import functools
from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.common import on_values
from gradrules.rules.numpy.matrices import resolution
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy._known import with_pullback
from gradrules.rules.scipy.linalg.common import floats, hermitian_part
from gradrules.rules.scipy.linalg.original import derivative_of


def sylvester(a: Any, b: Any, q: Any, *, checked: bool = False) -> Any:
    if checked and q.size:  # LAPACK perturbs a singular equation without a word
        sums = np.abs(np.linalg.eigvals(a)[..., None] + np.linalg.eigvals(b)[..., None, :])
        size = np.abs(a).max((-2, -1), keepdims=True) + np.abs(b).max((-2, -1), keepdims=True)
        if np.any(sums <= 4 * np.finfo(a.dtype).eps * size):
            raise NoRuleError(
                "a singular Sylvester or Lyapunov equation has no derivative: two eigenvalues of "
                "its matrices add up to zero. Shift one matrix by a multiple of the identity."
            )
    return linalg.solve_sylvester(a, b, q)


def stein(a: Any, q: Any, *, method: str | None) -> Any:
    finite = np.all(np.isfinite(q), axis=(-2, -1), keepdims=True)  # a cotangent may not be
    x = linalg.solve_discrete_lyapunov(a, np.where(finite, q, 0), method=method)
    return np.where(finite, x, np.nan)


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


def _gain(x: Any, a: Any, b: Any, r: Any, e: Any, s: Any, discrete: bool) -> Any:
    """The optimal feedback K, which closes the loop as A - B K."""
    weight = hermitian_part(r) + adjoint(b) @ x @ b if discrete else hermitian_part(r)
    return np.linalg.solve(weight, adjoint(b) @ x @ (a if discrete else e) + adjoint(s))


def is_stabilising(
    x: Any, a: Any, b: Any, q: Any, r: Any, e: Any, s: Any, *, discrete: bool
) -> bool:
    """Whether `x` solves the equation, with a closed loop that is strictly stable."""
    try:
        k = _gain(x, a, b, r, e, s, discrete)
        poles = np.linalg.eigvals(np.linalg.solve(e, a - b @ k))
    except np.linalg.LinAlgError:
        return False
    drift = adjoint(a) @ x @ (a if discrete else e)
    other = -adjoint(e) @ x @ e if discrete else adjoint(drift)
    terms = drift, other, q, -(adjoint(a if discrete else e) @ x @ b + s) @ k
    size = np.max(sum(map(np.abs, terms)), axis=(-2, -1), keepdims=True)
    precision = float(np.finfo(np.result_type(np.float32, a, b, q, r)).eps)
    margin = 1 - np.abs(poles) if discrete else -poles.real
    is_stable = margin > resolution(x) * np.max(np.abs(poles), axis=-1, keepdims=True)
    return bool(np.all(np.abs(sum(terms)) <= precision**0.25 * size) and np.all(is_stable))


def _pull_riccati(
    g: Any, x: Any, a: Any, b: Any, q: Any, r: Any, e: Any, s: Any, *, discrete: bool
) -> Any:
    """K is optimal, so it may be held fixed. That leaves a Lyapunov equation in the closed loop."""
    k = _gain(x, a, b, r, e, s, discrete)
    closed = a - b @ k
    loop = np.linalg.solve(e, closed)
    g = np.linalg.solve(e, adjoint(np.linalg.solve(e, hermitian_part(g))))
    y = STEIN.bind(loop, g, method=None) if discrete else SYLVESTER.bind(loop, adjoint(loop), -g)
    in_a = 2 * x @ (closed if discrete else e) @ y
    in_e = Thunk(lambda: 2 * x @ (-e if discrete else closed) @ y)
    return in_a, -in_a @ adjoint(k), y, k @ y @ adjoint(k), in_e, -2 * y @ adjoint(k)


def _riccati(function: Any, discrete: bool) -> None:
    @derivative_of(function)
    def formula(
        x: Any, a: Any, b: Any, q: Any, r: Any, e: Any = None, s: Any = None, balanced: bool = True
    ) -> Any:
        a, b, q, r = (np.atleast_2d(as_array(m)) for m in (a, b, q, r))
        e = np.eye(a.shape[-1], dtype=x.dtype) if e is None else np.atleast_2d(as_array(e))
        s = np.zeros(b.shape, x.dtype) if s is None else np.atleast_2d(as_array(s))
        if not on_values(is_stabilising, x, a, b, q, r, e, s, discrete=discrete):
            raise NoRuleError(
                f"scipy.linalg.{function.__name__} found no solution whose closed loop is strictly "
                "stable, so its result has no derivative. Let q weigh, and b reach, every mode "
                "that is not stable."
            )
        pullback = functools.partial(_pull_riccati, discrete=discrete)
        return with_pullback(x, pullback, a, b, q, r, e, s)


_riccati(linalg.solve_continuous_are, discrete=False)
_riccati(linalg.solve_discrete_are, discrete=True)
