"""Comparing a pullback with finite differences in one argument, and saying how they differ."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.values import Array, Parts, Plain
from gradrules.operators.arguments import floats
from gradrules.testing.probe import precision, unvector, vector
from gradrules.testing.settings import Settings

_MAX_BASIS = 24  # larger arguments are moved along random directions
_RATIO = 4.0


class Differences:
    """Slopes of `f` at `x`, in real coordinates, with bounds on their errors.

    Nothing says on what scale `f` varies, so steps of every size are tried. A longer step is
    believed only while it agrees with the shorter ones. If `coarse`, a value that moves in tiny
    stairs, from cancellation or a solver's tolerance, is taken for the smooth one that it follows.
    """

    def __init__(self, f: Callable[[Any], Any], x: Any, coarse: bool) -> None:
        self.coarse = coarse
        self.f, self.like, self.outputs = f, x, floats(f(x))
        self.x, self.y = vector([x]), vector(self.outputs)
        self.eps = self.step_eps = precision([x, *self.outputs])
        if precision([x]) > 1e-10:
            self._try_double_precision()
        self.sizes = np.where((self.x == 0) | ~np.isfinite(self.x), 1, np.abs(self.x))

    def _try_double_precision(self) -> None:
        wide = self.like.astype(np.result_type(self.like, np.float64))
        try:
            outputs = floats(self.f(wide))
        except Exception:  # the function takes only its own dtype
            return
        y = vector(outputs)
        if y.shape != self.y.shape:
            return
        cancelled = (self.y == 0) & (np.abs(y) < self.eps)
        if np.all(cancelled | np.isclose(y, self.y, 1e-2, 1e-2 * _largest(y), True)):
            self.like, self.y, self.step_eps = wide, y, precision(outputs)

    def _at(self, step: Plain) -> Any:
        try:
            y = vector(floats(self.f(unvector(self.x + step, [self.like])[0])))
        except (ValueError, ArithmeticError, RuntimeError, AssertionError):  # outside the domain
            return self.y * np.nan
        return y if y.shape == self.y.shape else self.y * np.nan

    def moves(self, v: Plain) -> Plain:
        """Which results change at all along a direction."""
        return np.asarray(self._at(1e-4 * v) != self.y)

    def along(self, v: Any) -> tuple[Any, Any]:
        eps, length = self.step_eps, _largest(v)
        shortest, longest = eps**0.75, 0.2 / min(1, max(length, 1e-12))
        steps = shortest * _RATIO ** np.arange(int(np.log(longest / shortest) / np.log(_RATIO)) + 1)
        ends = np.array([[self._at(-h * v), self._at(h * v)] for h in steps])
        central = (ends[:, 1] - ends[:, 0]) / (2 * steps[:, None])
        rounding = eps * (np.abs(ends).sum(axis=1) + np.abs(central)) / steps[:, None]
        best, bound = self._extrapolated(central, rounding, length)
        if self.coarse:
            stair = self._stair(v, steps, ends)
            rounding = rounding + stair / steps[:, None]
            smooth, doubt = self._extrapolated(central, rounding, length)
            settled = (stair > 0) & (doubt < 0.01 * np.abs(smooth))
            best, bound = np.where(settled, smooth, best), np.where(settled, doubt, bound)
        return best, bound

    def _stair(self, v: Plain, steps: Plain, ends: Plain) -> Plain:
        """The first move of each value that is flat here and, unlike past a kink, flat again."""
        moves, each = np.abs(ends[:, 1] - self.y), np.arange(self.y.size)
        first = np.argmax(moves > 0, axis=0)
        past = np.minimum(first + np.array([[0], [1], [2]]), len(steps) - 1)
        is_flat = np.array([self._at((h + steps[0]) * v) for h in steps]) == ends[:, 1]
        return np.where(is_flat[past, each].any(axis=0), moves[first, each], 0)

    def _extrapolated(self, central: Plain, rounding: Plain, length: float) -> tuple[Any, Any]:
        slopes = central[:-1] + (central[:-1] - central[1:]) / (_RATIO**2 - 1)
        errors = np.abs(slopes[1:] - slopes[:-1]) + rounding[:-2]
        best, bound = self.y * np.nan, np.full(self.y.shape, np.inf)
        for slope, error in zip(slopes, errors, strict=False):
            better = (error < bound) & ~(np.abs(slope - best) > 30 * (bound + error))
            best, bound = np.where(better, slope, best), np.where(better, error, bound)
        # A right formula may cancel, as 1 - tanh(x)**2 does.
        return best, 10 * (bound + self.eps * np.abs(self.y) * min(1, length))

    def bend(self, v: Plain, w: Plain) -> float:
        """How much the slopes on the two sides differ, unless that shrinks with the step."""
        wide, narrow = (
            float(abs(np.nan_to_num(self._at(h * v) + self._at(-h * v) - 2 * self.y) @ w) / h)
            for h in self.step_eps**0.45 / np.array([1, _RATIO**2])
        )
        return wide if narrow > wide / _RATIO else 0.0


def _largest(values: Plain) -> float:
    return float(np.max(np.abs(values), initial=0, where=np.isfinite(values)))


class Comparison:
    """The truth about one argument, to hold any number of pullbacks against."""

    def __init__(
        self, f: Callable[[Any], Any], x: Any, name: str, settings: Settings, coarse: bool = False
    ) -> None:
        self.x, self.name, self.settings = x, name, settings
        self.differences = d = Differences(f, x, coarse)
        self.is_whole = d.x.size <= _MAX_BASIS
        rng = np.random.default_rng(0)
        directions = np.eye(d.x.size) if self.is_whole else rng.uniform(-1, 1, (3, d.x.size))
        self.directions = directions * d.sizes
        found = np.array([d.along(v) for v in self.directions])
        self.slopes, self.errors = found.reshape(len(directions), 2, d.y.size).swapaxes(0, 1)
        self.unknown = d.y.size > 0 and d.x.size > 0 and not np.isfinite(self.slopes).any()

    def is_noise(self, tangent: Array) -> bool:
        """Whether a tangent of this size is within the error of the differences."""
        sizes = np.repeat(np.ravel(tangent), 1 + np.iscomplexobj(self.x))
        return bool(np.all(np.abs(self.directions) @ sizes <= self.errors.sum(axis=1)))

    def cotangents(self) -> list[Parts]:
        """Random ones, and one for each of several outputs, lest a large one hide a small one."""
        outputs, rng = self.differences.outputs, np.random.default_rng(1)
        found = [unvector(rng.normal(size=vector(outputs).size), outputs) for _ in range(2)]
        if len(outputs) > 1:
            for i in range(min(len(outputs), _MAX_BASIS)):
                found.append([g if j == i else g * 0 for j, g in enumerate(found[0])])
        if self.differences.eps < 1e-10:
            # Elementwise results share no rounding, so the small ones can count as much.
            sure = np.abs(self.slopes) > 1e4 * self.errors
            sure = sure.any(axis=0) & self._is_elementwise()
            sizes = np.where(sure, np.abs(self.slopes).sum(axis=0), np.inf)
            if _largest(sizes) > 1e3 * (least := sizes.min(initial=np.inf)):
                found.append(unvector(vector(found[0]) * (least / sizes), outputs))
        return found

    def _is_elementwise(self) -> Plain:
        """For each result, whether it depends on one element. Of many, two halves are tried."""
        if self.is_whole:
            return np.asarray(np.count_nonzero(self.slopes, axis=0) == 1)
        d, odd = self.differences, np.arange(self.differences.x.size) % 2
        halves = [d.moves(self.directions[0] * (odd == side)) for side in (0, 1)]
        return np.full(d.y.size, not np.any(halves[0] & halves[1]))

    def _excess(self, tangent: Plain, w: Plain, v: Plain, slopes: Plain, errors: Array) -> Plain:
        """The error along each direction, as a multiple of what is allowed."""
        eps, used = self.differences.eps, w != 0
        slopes, errors, w = slopes[:, used], errors[:, used], w[used]
        size = np.abs(slopes) @ np.abs(w)
        allowed = self.settings.for_differences(eps) * size + errors @ np.abs(w) + 1e-300
        allowed += self.settings.atol * _largest(w) * np.abs(v).sum(axis=1)
        lengths = np.abs(v).max(axis=1, initial=0)
        allowed += 100 * eps * _largest(size / lengths) * lengths
        excess = np.abs(np.where(v != 0, v * tangent, 0).sum(axis=1) - slopes @ w) / allowed
        return np.where(np.isfinite(allowed), np.nan_to_num(excess, nan=1e300), 0)

    def fault(self, pull: Callable[[Parts], Any]) -> str | None:
        """How `pull`, from a cotangent to this argument's tangent, is wrong."""
        for cotangent in self.cotangents():
            tangent, w = vector([pull(cotangent)]), vector(cotangent)
            excess = self._excess(tangent, w, self.directions, self.slopes, self.errors)
            if np.any(excess > 1):
                if not self.differences.coarse:
                    return self._coarse.fault(pull)
                return self._explain(pull, tangent, w, excess)
        return None

    @functools.cached_property
    def _coarse(self) -> Comparison:
        return Comparison(self.differences.f, self.x, self.name, self.settings, coarse=True)

    def _worst(self, tangent: Array, w: Plain, excess: Plain) -> int:
        d = self.differences
        if self.is_whole:
            gaps = np.nan_to_num(np.abs(tangent - self.slopes @ w / d.sizes), nan=np.inf)
            return int(np.argmax(np.where(excess > 1, gaps, -1)))
        entries, direction = np.arange(d.x.size), self.directions[np.argmax(excess)]

        def gap(half: Plain) -> float:
            v = np.zeros(d.x.size)
            v[half] = direction[half]
            return float(np.nan_to_num(abs(v[half] @ tangent[half] - d.along(v)[0] @ w), nan=1e300))

        while entries.size > 1:
            entries = max(np.array_split(entries, 2), key=gap)
        return int(entries[0])

    def _explain(
        self, pull: Callable[[Parts], Any], tangent: Plain, w: Plain, excess: Plain
    ) -> str:
        d, k = self.differences, self._worst(tangent, w, excess)
        v = np.where(np.arange(d.x.size) == k, d.sizes, 0)
        w = w / w[0] if w.size == 1 else w  # so that a scalar's derivative is shown as it is
        tangent = vector([pull(unvector(w, d.outputs))])
        expected = np.nan_to_num(d.along(v)[0]) @ w / d.sizes[k]
        is_complex = np.iscomplexobj(self.x)
        index = np.unravel_index(k // (1 + is_complex), self.x.shape)
        entry = self.name + (f"[{', '.join(map(str, index))}]" if index else "")
        entry += f".{('real', 'imag')[k % 2]}" if is_complex else ""
        text = (
            f"The worst entry is {entry}: got {tangent[k]:.9g}, where finite differences give "
            f"{expected:.9g}{'' if w.size == 1 else ', under a random cotangent'}."
        )
        if d.bend(v, w) > abs(tangent[k] - expected) * d.sizes[k] > 0:
            return f"{text} The function has a kink or a jump here: check it at another point."
        return f"{text} {self._pattern(pull, tangent, w, tangent[k] / expected)}".rstrip()

    def _pattern(self, pull: Callable[[Parts], Any], tangent: Any, w: Any, ratio: Any) -> str:
        outputs, x = self.differences.outputs, self.x
        if not np.isfinite(tangent).all():
            return "The tangent is NaN or infinite."
        if not tangent.any():
            return "The tangent is zero or None, but the value depends on this argument."

        def fits(candidate: Plain) -> bool:
            return bool(
                np.all(self._excess(candidate, w, self.directions, self.slopes, self.errors) <= 1)
            )

        cotangent = unvector(w, outputs)
        shaped = unvector(tangent, [x])[0]
        if fits(-tangent):
            return "The sign is wrong."
        if any(map(np.iscomplexobj, (x, *outputs))):
            other = pull([np.conj(g) for g in cotangent])
            if any(fits(vector([t])) for t in (np.conj(other), np.conj(shaped), other)):
                return "A conjugate is missing or extra: a pullback conjugates the partials."
        got, expected = self.directions @ tangent, self.slopes @ w
        factor = np.nansum(got * expected) / np.nansum(expected * expected)
        # Along a few random directions, one wrong entry can pass for a factor near 1.
        explains = abs(ratio - factor) < 0.5 * abs(factor - 1)
        if got.size > 1 and explains and factor != 0 and fits(tangent / factor):
            return f"It is off by a constant factor: {factor:.6g} times the truth."
        transposed = "A transpose is missing or extra."
        if x.ndim > 1 and x.shape[-1] == x.shape[-2] and fits(vector([shaped.swapaxes(-1, -2)])):
            return transposed
        if w.size == tangent.size:  # a pullback that applies the Jacobian itself
            slope, error = self.differences.along(w * self.differences.sizes.min())
            slope, error = (a / self.differences.sizes.min() for a in (slope, error))
            if np.all(np.abs(slope - tangent) <= error + 1e-3 * _largest(slope)):
                return transposed
        return f"It is off by a factor of {factor:.6g}." if got.size == 1 and explains else ""
