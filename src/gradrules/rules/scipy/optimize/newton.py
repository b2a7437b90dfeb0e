"""Newton's equations at a point where some levels are held, on plain values.

They are solved in the directions that keep those levels, in units that make the curvatures alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradrules.core.values import Array, Plain
from gradrules.errors import NoRuleError
from gradrules.operators.products import Recording
from gradrules.ready_made.jacobian import DENSE, matrix_of

FLAT = 1e-13  # a curvature, in those units, that rounding could have made
DEPENDENT = 1e-9  # what may be left of a unit vector that others span


def probe(size: int, seed: int = 0) -> Plain:
    """A direction that is special to no problem."""
    return np.random.default_rng(seed).normal(size=size)


class Hessian:
    """The derivative of a gradient: as a matrix if it is small, and else by its products."""

    def __init__(self, slope: Callable[[Array], Array], x: Plain) -> None:
        self._recording = Recording(slope, x)
        self.matrix = matrix_of(self._recording) if x.size <= DENSE else None

    def __matmul__(self, v: Plain) -> Plain:
        if self.matrix is not None:
            return np.asarray(self.matrix[:, v != 0] @ v[v != 0])
        (found,) = self._recording.pull([v], zeros_drop=True, tells=False)
        return np.zeros_like(v) if found is None else np.asarray(found)

    def bound(self, v: Plain) -> Plain:
        """About how large the product is with a vector whose elements have these sizes."""
        if self.matrix is not None:
            return np.asarray(np.abs(self.matrix[:, v != 0]) @ np.abs(v[v != 0]))
        products = [self @ (v * np.sign(probe(v.size, seed))) for seed in range(4)]
        return np.asarray(np.max(np.abs(products), axis=0))

    def stiffness(self, size: Plain, free: Plain) -> Plain:
        """The curvature in each free variable. One that has none gets the largest, for its size."""
        coupled = self.bound(np.where(free, size, 0))[free] * size[free]
        own = self.bound(1.0 * free) if self.matrix is None else np.abs(np.diag(self.matrix))
        own, size, largest = own[free], size[free], np.max(coupled, initial=0) or 1.0
        return np.where(own * size**2 > 1e-20 * largest, own, largest / size**2)


def by_differences(slope: Callable[[Plain], Plain], x: Plain, low: Plain, high: Plain) -> Hessian:
    """From the slopes at each variable's `low` and `high`."""
    matrix = np.zeros((x.size, x.size))
    for i in np.flatnonzero(high > low):
        below, above = (slope(np.where(np.arange(x.size) == i, end, x)) for end in (low, high))
        matrix[i] = (above - below) / (high[i] - low[i])
    return Hessian(lambda u: (matrix + matrix.T) @ u / 2, x)


class Move(NamedTuple):
    x: Plain
    multipliers: Plain
    ray: Plain  # the part of the force that meets no curvature, as a direction
    unbalanced: float  # its length
    force: float  # and that of the whole


class NewtonSystem:
    """`H dx + A' dm = force` in the free variables, and `A dx = shift`. A has full rank."""

    def __init__(self, hessian: Hessian, rows: Plain, free: Plain, size: Plain) -> None:
        self.hessian, self.rows, self.free = hessian, rows, free
        self.units = hessian.stiffness(size, free) ** -0.5
        self._normals, self._triangle = np.linalg.qr((rows[:, free] * self.units).T)
        self.lowest = np.inf  # of the curvatures, as far as they have been seen
        self.is_singular = False
        self._axes: Plain | None = None
        if hessian.matrix is not None:
            scaled = hessian.matrix[np.ix_(free, free)] * np.outer(self.units, self.units)
            reduced = self._along(self._along(scaled).T) + self._normals @ self._normals.T
            self._curvatures, self._axes = np.linalg.eigh(reduced)
            sizes = np.abs(self._curvatures)
            self._is_flat = sizes <= FLAT * np.max(sizes, initial=1)
            self.lowest = np.min(self._curvatures, initial=np.inf)
            self.is_singular = bool(self._is_flat.any())

    def _along(self, v: Plain) -> Plain:
        return np.asarray(v - self._normals @ (self._normals.T @ v))

    def unscaled(self, v: Plain | float) -> Plain:
        x = np.zeros(self.free.size)
        x[self.free] = v * self.units
        return x

    def _scaled_product(self, v: Plain) -> Plain:
        return np.asarray((self.hessian @ self.unscaled(v))[self.free] * self.units)

    def length(self, force: Plain) -> float:
        return float(np.linalg.norm(force[self.free] * self.units))

    def spans(self, row: Plain) -> bool:
        """Whether a level with this gradient is decided by those that are held."""
        left = self._along(row[self.free] * self.units)
        return bool(np.linalg.norm(left) <= DEPENDENT * self.length(row))

    def solve(self, force: Plain, shift: Plain) -> Move:
        """A negative curvature counts as positive, so that a step goes downhill."""
        scaled = force[self.free] * self.units
        across = self._normals @ np.linalg.solve(self._triangle.T, shift)
        remaining = scaled - self._scaled_product(across) if shift.size else scaled
        along, ray = self._reduced(self._along(remaining))
        pressure = remaining - self._scaled_product(along) if shift.size else remaining
        multipliers = np.linalg.solve(self._triangle, self._normals.T @ pressure)
        lengths = float(np.linalg.norm(ray)), float(np.linalg.norm(remaining))
        return Move(self.unscaled(across + along), multipliers, self.unscaled(ray), *lengths)

    def response(self) -> Move:
        """To a force in no special direction, which meets every curvature."""
        force = self.unscaled(probe(self.units.size) / self.units**2)
        return self.solve(force, np.zeros(len(self.rows)))

    def _reduced(self, force: Plain) -> tuple[Plain, Plain]:
        if self._axes is None:
            return self._conjugate_gradients(force)
        parts = self._axes.T @ force
        stiffness = np.where(self._is_flat, np.inf, np.abs(self._curvatures))
        return self._axes @ (parts / stiffness), self._axes @ (parts * self._is_flat)

    def _conjugate_gradients(self, force: Plain) -> tuple[Plain, Plain]:
        x, left, direction = np.zeros_like(force), force, force
        if not np.all(np.isfinite(force)):
            return x + np.nan, x
        for _ in range(10 * force.size + 1):
            if left @ left <= 1e-24 * (force @ force):
                return x, np.zeros_like(x)
            product = self._along(self._scaled_product(direction))
            curvature = direction @ product / (direction @ direction)
            self.lowest = min(self.lowest, curvature)
            if not curvature > FLAT:
                self.is_singular = not curvature < -FLAT
                return x, direction * (direction @ force) / (direction @ direction)
            stride = left @ left / (direction @ product)
            x, earlier, left = x + stride * direction, left, self._along(left - stride * product)
            direction = left + (left @ left) / (earlier @ earlier) * direction
        raise NoRuleError(
            f"the linear solve with the Hessian of an objective in {force.size} variables did not "
            "converge: it is singular or ill-conditioned. Scale the variables, or add a penalty."
        )
