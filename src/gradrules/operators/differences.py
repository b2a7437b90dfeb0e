"""The backends that see only values. They use no rules, so they can check them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrules.core.layout import copy_in_layout, laid_out_as
from gradrules.core.operands import as_array
from gradrules.core.telling import for_check, suspects, tell
from gradrules.core.values import Array
from gradrules.errors import ArgumentError, name_of
from gradrules.operators.backend import Backend


def at_step(
    f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any], step: object
) -> Any:
    """`f` at new arrays, which it may write to."""
    point = []
    for x, t in zip(args, tangents, strict=True):
        moved = (x + step * t).astype(np.result_type(x, step) if type(step) is complex else x.dtype)
        point.append(laid_out_as(x, np.copy(moved)) if isinstance(x, np.ndarray) else moved)
    return as_array(f(*point)).copy()


def _precision(values: Sequence[Any]) -> float:
    return max(float(np.finfo(value.dtype).eps) for value in values)


def safe_step(args: Sequence[Any], tangents: Sequence[Any], floor: float) -> Array:
    """The step that moves no element by more than its size, taken as at least `floor`."""
    rates = [
        np.max(np.abs(t) / np.where(x == 0, 1, np.maximum(np.abs(x), floor)), initial=0)
        for x, t in zip(args, tangents, strict=True)
    ]
    fastest = np.max(np.stack([as_array(0.0), *rates]))
    return 1 / np.where(fastest > 0, fastest, 1)[()]


def slope(
    f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any], value: Any
) -> tuple[Any, ...]:
    """A directional derivative by extrapolated central differences, with a bound on its error.

    Small arguments may or may not set the scale on which `f` varies, so both are tried.
    """
    eps = _precision([*args, value])
    best: Any = value * np.nan
    best_error: Any = np.inf
    with np.errstate(all="ignore"):
        for floor in (1.0, 0.0):
            h = eps**0.2 * safe_step(args, tangents, floor)
            try:
                a, b, c, d = (at_step(f, args, tangents, k * h) for k in (-1, -0.5, 0.5, 1))
            except (ValueError, ArithmeticError):  # the longer step may leave the domain
                if floor:
                    continue
                raise
            wide, narrow = (d - a) / (2 * h), (c - b) / h
            estimate = narrow + (narrow - wide) / 3
            change = np.abs(narrow - wide)
            truncation = change * np.minimum(1, change / (np.abs(narrow) + change + 1e-300) * 10)
            error = truncation + 4 * eps * (np.abs(a) + np.abs(d)) / h
            better = (error < best_error) | np.isnan(best)
            best, best_error = np.where(better, estimate, best), np.where(better, error, best_error)
    return best[()], best_error[()]


def tell_if_rough(
    f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any], name: str, *found: Array
) -> None:
    """`found` is the value, the slope and the bound on its error."""
    value, estimate, error = map(for_check, found)
    reach = for_check(safe_step(args, tangents, 1.0))
    noise = _precision([*args, value]) ** 0.3 / reach

    def is_rough(size: Array) -> bool:
        return suspects(np.any(error > 0.01 * np.abs(estimate) + noise * size))

    with np.errstate(all="ignore"):
        if not is_rough(np.abs(value)):
            return
        try:  # where value and slope both vanish, only values further off say what is small
            far = [for_check(at_step(f, args, tangents, k * reach)) for k in (-0.5, 0.5)]
        except (ValueError, ArithmeticError):
            far = [as_array(1.0)] * 2
        if is_rough(np.abs(value) + 4 * np.nan_to_num(np.fmax(*map(np.abs, far)), nan=1.0)):
            tell(
                f"finite differences of {name} have fewer than two sure digits: it has a jump or "
                "a kink nearby, is noisy, or varies too fast",
                "Use another backend, or write a rule.",
            )


def _value(f: Callable[..., Any], args: Sequence[Any]) -> Any:
    return as_array(f(*map(copy_in_layout, args))).copy()


@dataclass(frozen=True)
class FiniteDifference(Backend):
    """Central differences of fourth order: nine calls, and about 11 digits, for each direction."""

    mode = "forward"
    _takes_differences = True

    def jvp(self, f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any], /) -> Any:
        args, tangents = list(map(as_array, args)), list(map(as_array, tangents))
        value = _value(f, args)
        found, error = slope(f, args, tangents, value)
        tell_if_rough(f, args, tangents, "the function", value, found, error)
        return value, found


@dataclass(frozen=True)
class ComplexStep(Backend):
    """An imaginary step, exact to rounding for real functions that are analytic in NumPy."""

    mode = "forward"
    _takes_differences = True

    def jvp(self, f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any], /) -> Any:
        args, tangents = list(map(as_array, args)), list(map(as_array, tangents))
        value = _value(f, args)
        if any(x.dtype.kind == "c" for x in (*args, value)):
            raise ArgumentError(
                "ComplexStep needs real arguments and results, and cannot be nested in itself. Use "
                "another backend."
            )
        h = _precision(args) ** 2
        tangent = np.imag(at_step(f, args, tangents, 1j * h)) / h
        # abs, real and the like spoil the step without a word, so it is checked.
        rough, error = slope(f, args, tangents, value)
        if np.any(np.abs(tangent - rough) > 100 * error + 1e-4 * np.max(np.abs(rough), initial=0)):
            raise ArgumentError(
                f"the complex step disagrees with finite differences, so {name_of(f)} is not "
                "analytic here: it may use abs, a norm, real or conj. Use another backend."
            )
        return value, tangent

    def _outer(self) -> Backend:
        return FiniteDifference()  # one complex step cannot differentiate another
