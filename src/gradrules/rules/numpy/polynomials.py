"""Polynomials, and the convolutions that multiply them."""

import warnings
from typing import Any

import numpy as np
from numpy.polynomial import polynomial as power_series

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array, as_operand
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.errors import NoRuleError, name_of
from gradrules.rules.numpy.common import with_leading_axes
from gradrules.rules.numpy.creation import lifted

_MODES = {"valid": "valid", "same": "same", "full": "full", 0: "valid", 1: "same", 2: "full"}
_NEGLIGIBLE = 1e-8  # np.polydiv drops leading terms of the remainder up to this size


@builtin.grad(np.convolve, multilinear=True)
def _convolve(a: Any, v: Any, *, mode: Any) -> Any:
    """`a` is the longer, and the mode is "full" or "valid"."""

    def pullback(g: Any) -> Any:
        return (
            Thunk(lambda: np.correlate(g, v, "valid" if mode == "full" else "full")),
            Thunk(lambda: np.correlate(g, a, "valid")),
        )

    return np.convolve(a, v, mode), pullback


def _at_least_1d(a: Any) -> Any:
    return with_leading_axes(as_array(a), 1)


def _convolved(a: Any, v: Any, mode: Any, late: bool = False) -> Any:
    """With `late`, mode "same" leans the other way when it cannot be centred."""
    if mode not in _MODES:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ValueError("the two sequences must be one-dimensional, and cannot be empty")
    a, v = (a, v) if len(a) >= len(v) else (v, a)
    if _MODES[mode] != "same":
        return operation(np.convolve).bind(a, v, mode=_MODES[mode])
    start = (len(v) - 1 + late) // 2
    return operation(np.convolve).bind(a, v, mode="full")[start : start + len(a)]


@builtin.composite(np.convolve)
def _convolve_form(a: Any, v: Any, mode: Any = "full") -> Any:
    return _convolved(_at_least_1d(a), _at_least_1d(v), mode)


@builtin.composite(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = as_array(a), as_array(v)
    return _convolved(a, conjugate(v[::-1] if v.ndim else v), mode, late=v.size > a.size)


def _coefficients(function: Any, p: Any) -> Any:
    if isinstance(p, np.poly1d):
        raise unsupported(function, "a poly1d (pass its .coeffs instead)")
    return _at_least_1d(p)


def _horner(coefficients: Any, x: Any) -> Any:
    y = np.zeros(x.shape, x.dtype)
    for coefficient in coefficients:
        y = y * x + coefficient
    return y


@builtin.composite(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    if isinstance(x, np.poly1d):
        raise unsupported(np.polyval, "a poly1d as x")
    p, x = as_array(p), as_array(x)
    return _horner(p, x) if len(p) else np.zeros_like(x)


def _aligned(function: Any, a: Any, b: Any) -> list[Any]:
    both = [_coefficients(function, p) for p in (a, b)]
    n = max(map(len, both))
    return [p if len(p) == n else np.concatenate([np.zeros(n - len(p), p.dtype), p]) for p in both]


@builtin.composite(np.polyadd)
def _polyadd(a1: Any, a2: Any) -> Any:
    return np.add(*_aligned(np.polyadd, a1, a2))


@builtin.composite(np.polysub)
def _polysub(a1: Any, a2: Any) -> Any:
    return np.subtract(*_aligned(np.polysub, a1, a2))


def _trimmed(function: Any, p: Any, fix: str, tolerance: float = 0.0) -> Any:
    """Without the leading zeros that NumPy drops. A tracked zero may still have a derivative."""
    while len(p) > 1 and abs(p[0]) <= tolerance:
        if is_tracked(p):
            raise NoRuleError(
                f"{name_of(function)} drops a leading coefficient that is zero here, so its "
                f"derivative would be lost. {fix}"
            )
        p = p[1:]
    return p


@builtin.composite(np.polymul)
def _polymul(a1: Any, a2: Any) -> Any:
    factors = [_coefficients(np.polymul, p) for p in (a1, a2)]
    fix = "Use np.convolve, which keeps it."
    a, b = (_trimmed(np.polymul, p, fix) if p.size else np.zeros(1, p.dtype) for p in factors)
    return np.convolve(a, b)


@builtin.composite(np.polydiv)
def _polydiv(u: Any, v: Any) -> Any:
    u, v = (_coefficients(np.polydiv, p) + 0.0 for p in (u, v))
    dtype = np.result_type(u, v)
    rest, scale, quotient = u.astype(dtype), 1.0 / v[0], []
    noise: list[Any] = []
    while len(rest) >= len(v):
        quotient.append(scale * rest[0])
        head = rest[: len(v)] - quotient[-1] * v
        rest = np.concatenate([head[1:], rest[len(v) :]])
        if noise or abs(head[0]) > _NEGLIGIBLE:  # NumPy keeps what rounding fails to cancel
            noise.append(head[:1])
    if noise or not len(rest):
        rest = np.concatenate([*noise, rest]) if noise else head
    else:
        fix = "To avoid such a remainder, divide by one linear factor at a time."
        rest = _trimmed(np.polydiv, rest, fix, _NEGLIGIBLE)
    return np.stack(quotient) if quotient else lifted(np.zeros(1, dtype), u), rest


@builtin.composite(np.polyder)
def _polyder(p: Any, m: Any = 1) -> Any:
    if (m := int(m)) < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    p = as_array(p)
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@builtin.composite(np.polyint)
def _polyint(p: Any, m: Any = 1, k: Any = None) -> Any:
    if (m := int(m)) < 0:
        raise ValueError("Order of integral must be positive (see polyder)")
    p, k = _coefficients(np.polyint, p), np.zeros(m) if k is None else _at_least_1d(k)
    if len(k) == 1 and m > 1:
        k = k * np.ones(m)
    if len(k) < m:
        raise ValueError("k must be a scalar or a rank-1 array of length 1 or >m.")
    for i in range(m):
        p = np.concatenate([p / np.arange(len(p), 0, -1), k[i : i + 1]])
    return p


@builtin.composite(np.poly)
def _poly(seq_of_zeros: Any) -> Any:
    zeros = _at_least_1d(seq_of_zeros)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] != 0:
        zeros = np.linalg.eigvals(zeros)
    elif zeros.ndim != 1:
        raise ValueError("input must be 1d or non-empty square 2d array.")
    if not len(zeros):
        return 1.0
    zeros = zeros.astype(np.mintypecode(zeros.dtype.char), copy=False)
    p = one = np.ones(1, zeros.dtype)
    for i in range(len(zeros)):
        p = np.convolve(p, np.concatenate([one, -zeros[i : i + 1]]))
    # The dtype of NumPy's result depends on whether the zeros come in conjugate pairs.
    if p.dtype.kind == "c" and np.all(np.sort(zeros) == np.sort(np.conjugate(zeros))):
        return np.copy(p.real)
    return p


@builtin.grad(np.roots, varies=True)
def _roots(p: Any) -> Any:
    roots = np.roots(p)

    def pullback(g: Any) -> Any:
        slope, bend = (np.polyval(np.polyder(p, m), roots) for m in (1, 2))
        # Rounding splits a repeated root, until the slope there is about this large.
        noise = np.finfo(p.dtype).eps * np.polyval(abs(p), abs(roots))
        if np.any(abs(slope) ** 2 <= 100 * noise * abs(bend)):
            raise NoRuleError(
                "np.roots has no derivative at a repeated root. Divide that root out, or write "
                "the result in terms of the coefficients."
            )
        return (g @ conjugate(np.vander(roots, len(p)) / -slope[:, None]),)

    return roots, pullback


@builtin.composite(np.roots)
def _roots_form(p: Any) -> Any:
    if (p := _at_least_1d(p)).ndim != 1:
        raise ValueError("Input must be a rank-1 array.")
    return operation(np.roots).bind(_trimmed(np.roots, p, "Leave it out: pass p[1:]."))


@builtin.composite(np.vander)
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    if (x := as_array(x)).ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    x, n = x.astype(np.promote_types(x.dtype, int), copy=False), len(x) if N is None else N
    if n < 2:
        return lifted(np.ones((len(x), n), x.dtype), x)
    powers = [np.ones(len(x), x.dtype), x]
    while len(powers) < n:
        powers.append(powers[-1] * x)
    return np.stack(powers if increasing else powers[::-1], 1)


@builtin.composite(np.polyfit)
def _polyfit(
    x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, order = as_array(x) + 0.0, as_array(y) + 0.0, int(deg) + 1
    w = None if w is None else as_array(w) + 0.0
    if deg < 0:
        raise ValueError("expected deg >= 0")
    if x.ndim != 1 or not x.size or y.ndim > 2 or y.shape[:1] != x.shape:
        raise TypeError("expected a non-empty 1D x, and a 1D or 2D y of the same length")
    if w is not None and w.shape != x.shape:
        raise TypeError("expected a 1D w of the same length as y")
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    basis = np.vander(x, order)
    if w is not None:
        basis, y = basis * w[:, None], (y.T * w).T.astype(y.dtype, copy=False)
    scale = np.sqrt(np.sum(basis * basis, 0))
    basis = basis / scale
    scaled, residuals, rank, singular_values = np.linalg.lstsq(basis, y, rcond)
    p = (scaled.T / scale).T
    if full:
        return p, residuals, rank, singular_values, rcond
    if rank != order:
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=2)
    if not cov:
        return p
    covariance = np.linalg.inv(basis.T @ basis) / np.outer(scale, scale)
    covariance = covariance if y.ndim == 1 else covariance[:, :, None]
    if cov == "unscaled":
        return p, covariance
    if len(x) <= order:
        raise ValueError("the number of data points must exceed order to scale the covariance")
    return p, covariance * (residuals / (len(x) - order))


def _series(c: Any, points: Any, grid: bool) -> Any:
    """A power series in several variables, whose `c[i, j]` multiplies `x**i * y**j`."""
    c = _at_least_1d(c)
    c = c if c.dtype.kind in "fc" else c + 0.0
    points = [as_operand(x) if grid else as_array(x) for x in points]
    if not grid and len({x.shape for x in points}) > 1:
        raise ValueError("the ordinates are incompatible")
    for i, x in enumerate(points):
        c = _at_least_1d(c)
        c = np.reshape(c, c.shape + (1,) * np.ndim(x)) if grid or i == 0 else c
        total = c[-1] + x * 0
        for coefficient in c[-2::-1] if len(c) > 1 else ():
            total = coefficient + total * x
        c = total
    return c


@builtin.composite(power_series.polyval2d)
def _polyval2d(x: Any, y: Any, c: Any) -> Any:
    return _series(c, (x, y), grid=False)


@builtin.composite(power_series.polygrid2d)
def _polygrid2d(x: Any, y: Any, c: Any) -> Any:
    return _series(c, (x, y), grid=True)


if (_POLYVALND := getattr(power_series, "polyvalnd", None)) is not None:  # new in NumPy 2.5

    @builtin.composite(_POLYVALND)
    def _polyvalnd(pts: Any, c: Any) -> Any:
        return _series(c, pts, grid=False)
