"""Functions of a matrix. SciPy spells the trigonometric ones with `expm`."""

from typing import Any

import numpy as np
from scipy import linalg

from gradrules.core import builtin
from gradrules.core.levels import decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.common import on_values
from gradrules.rules.numpy.matrices import live_matrices, resolution
from gradrules.rules.numpy.products import adjoint
from gradrules.rules.scipy._known import with_pullback
from gradrules.rules.scipy.linalg.common import matrix
from gradrules.rules.scipy.linalg.equations import SYLVESTER
from gradrules.rules.scipy.linalg.original import derivative_of, has_parts


def matrix_function(a: Any, *, name: str) -> Any:
    return getattr(linalg, name)(a)


def _blocks(diagonal: Any, corner: Any) -> Any:
    zeros = np.zeros(corner.shape, corner.dtype)
    return np.block([[diagonal, corner], [zeros, diagonal]])


def is_on_branch_cut(a: Any) -> Any:
    w = np.linalg.eigvals(a)
    noise = 8 * a.shape[-1] * np.finfo(a.dtype).eps * np.max(np.abs(w), axis=-1, keepdims=True)
    return np.any((w.real <= noise) & (np.abs(w.imag) <= noise))


def _refuse_branch_cut(a: Any, name: str) -> None:
    if on_values(is_on_branch_cut, a):
        raise NoRuleError(
            f"scipy.linalg.{name} has no derivative at a matrix with a zero or negative "
            "eigenvalue. Add a multiple of the identity to it."
        )


def frechet(a: Any, e: Any, *, name: str) -> Any:
    """The derivative along `e`, which is the corner of f([[a, e], [0, a]]) (Mathias, 1996)."""
    if not e.size:
        return e.copy()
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


EXPONENTIAL = operation(exponential)
MATRIX_FUNCTION = operation(matrix_function)
FRECHET = operation(frechet)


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


def _with_error_estimate(name: str, check_finite: bool) -> None:
    """In some versions, `disp=False` asks for one. It is of rounding, and so is a constant."""

    @builtin.composite(function := getattr(linalg, name))
    def form(A: Any, *args: Any, **options: Any) -> Any:
        y = MATRIX_FUNCTION.bind(matrix(A, check_finite), name=name)
        found = on_values(function, A, *args, **options) if args or options else y
        return (y, found[1]) if has_parts(found) else y


_with_error_estimate("sqrtm", check_finite=False)
_with_error_estimate("logm", check_finite=True)


@derivative_of(linalg.fractional_matrix_power)
def _fractional_matrix_power(found: Any, A: Any, t: Any) -> Any:
    a = matrix(A, check_finite=False)
    if not is_tracked(t) and np.floor(t) == t:
        return np.linalg.matrix_power(a, int(decide(t)))
    _refuse_branch_cut(a, "fractional_matrix_power")
    return EXPONENTIAL.bind(as_array(t) * MATRIX_FUNCTION.bind(a, name="logm"))


def is_sign_of(s: Any, a: Any) -> Any:
    """Whether `s` is a root of the identity that gives all eigenvalues positive real parts."""
    if not np.all(np.isfinite(s)):
        return np.False_
    w = np.linalg.eigvals(s @ a)
    is_right = w.real > resolution(a) * np.max(np.abs(w), axis=-1, keepdims=True)
    allowed = np.finfo(a.dtype).eps ** (1 / 3) * np.max(np.abs(s)) ** 2
    return np.all(is_right) & np.all(np.abs(s @ s - np.eye(a.shape[-1])) <= allowed)


def _pull_sign(g: Any, s: Any, a: Any) -> Any:
    """With N = S A, the change of S solves N dS + dS N = dA - S dA S (Kenney and Laub, 1991)."""
    y = SYLVESTER.bind(n := adjoint(s @ a), n, g)
    return (y - adjoint(s) @ y @ adjoint(s),)


@derivative_of(linalg.signm)
def _signm(found: Any, A: Any, disp: bool = True) -> Any:
    a, s = matrix(A, check_finite=False), found[0] if has_parts(found) else found
    if not on_values(is_sign_of, s, a):
        raise NoRuleError(
            "scipy.linalg.signm has no derivative at a matrix with an eigenvalue on the imaginary "
            "axis, or where its own result is inaccurate. Add a multiple of the identity."
        )
    s = with_pullback(s, _pull_sign, a)
    return (s, None) if has_parts(found) else s
