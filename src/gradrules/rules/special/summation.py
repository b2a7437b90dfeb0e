"""Series, continued fractions and integrals in formulas. Each converges, or raises."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.rules.special.jets import largest_part, mapped, parts, plain, shape_of

COUNTS = range(1, 100_000)  # the indices that the terms of a series may use
_ROUNDING = 2.0**-53
_MAX_CANCELLATION = 1e7  # which leaves nine digits
_MAX_HALVINGS = 10
_BLOCK = 256  # terms that are computed together


def out_of_reach(reason: str) -> NoRuleError:
    return NoRuleError(
        "A derivative in a parameter of a function of scipy.special cannot be computed at these "
        f"arguments: {reason}. Keep that parameter constant, or declare a rule that covers it."
    )


def recurrence_length(steps: Any) -> int:
    """The most steps that any element needs."""
    longest: int = math.ceil(np.max(plain(steps), initial=0, where=np.isfinite(steps)))
    if longest >= COUNTS.stop:
        raise out_of_reach("its recurrence is too long")
    return longest


def summed(terms: Iterable[Any], least: float = 1) -> Any:
    """The sum of a series whose terms, after the `least` first, stay small once they are small."""
    total = size = 0.0
    for count, term in enumerate(terms):
        total, size = total + term, size + (last := mapped(np.abs, term))
        if count >= least and not any((p > 0).any() for p in parts(last - _ROUNDING * size)):
            if np.any(largest_part(size) > _MAX_CANCELLATION * largest_part(total)):
                raise out_of_reach("the terms of its series cancel")
            return total
    raise out_of_reach("its series converges too slowly")


def by_ratios(ratio: Callable[[int], Any], least: float = 1) -> Any:
    """1 + ratio(0) + ratio(0) ratio(1) + ..."""

    def terms() -> Iterator[Any]:
        yield (term := 1.0)
        for k in COUNTS:
            yield (term := term * ratio(k - 1))

    return summed(terms(), least)


def continued_fraction(level: Callable[[int], tuple[Any, Any]]) -> Any:
    """a1 / (b1 + a2 / (b2 + ...)), where `level(k)` gives ak and bk, by Steed's differences."""

    def differences() -> Iterator[Any]:
        ratio, difference = 0.0, -1.0
        for k in COUNTS:
            a, b = level(k)
            carried = a * ratio if k > 1 else a
            ratio = 1 / (b + carried if k > 1 else b)
            yield (difference := -carried * ratio * difference)

    return summed(differences())


def _rows(k: Any, term: Function, *args: Any) -> Any:
    """The terms with these indices, along a new first axis."""
    shape = shape_of(*args)
    terms = term(k.reshape(-1, *[1] * len(shape)), *args)
    return mapped(lambda x: np.broadcast_to(x, (len(k), *shape)), terms)


def summed_to(count: float, term: Function, *args: Any) -> Any:
    """The sum of `term(k, *args)` over 0 <= k < count."""
    blocks = (np.arange(k, min(k + _BLOCK, count), 1.0) for k in range(0, int(count), _BLOCK))
    return sum(mapped(lambda x: x.sum(0), _rows(k, term, *args)) for k in blocks)


def outward(term: Function, *args: Any) -> Any:
    """The sum of `term(k, *args)` over all integers, for terms that fall away from k = 0."""

    def blocks() -> Iterator[Any]:
        start = 0
        while start < COUNTS.stop:
            k = np.arange(start, start := start + 8 + min(start // 4, _BLOCK), dtype=float)
            rows = _rows(np.stack([k, -1 - k], axis=1).ravel(), term, *args)
            yield mapped(lambda x: x[:-4].sum(0), rows)
            yield mapped(lambda x: x[-4:].sum(0), rows)  # if these are small, no block need follow

    return summed(blocks())


def from_peak(term: Function, peak: Any, *args: Any) -> Any:
    """The sum of `term(k, *args)` over k >= 0, for terms that fall away from about `peak`."""
    centre = np.rint(np.maximum(peak, 0))
    return outward(
        lambda k, *args: np.where(centre + k < 0, 0, term(np.maximum(centre + k, 0), *args)), *args
    )


def integral(integrand: Function, centre: Any, step: Any, *args: Any) -> Any:
    """Over the whole line, of a smooth `integrand(t, *args)` that falls away from `centre`.

    Each halving of the step squares the error of the trapezoidal rule.
    """

    def trapezoids(first: Any, step: Any) -> Any:
        return step * outward(lambda k, *args: integrand(first + k * step, *args), *args)

    coarse = trapezoids(centre, step)
    for _ in range(_MAX_HALVINGS):
        step = step / 2
        fine = (coarse + trapezoids(centre + step, 2 * step)) / 2
        if not np.any(largest_part(fine - coarse) > 1e-9 * largest_part(fine) + 1e-300):
            return fine
        coarse = fine
    raise out_of_reach("its integral converges too slowly")
