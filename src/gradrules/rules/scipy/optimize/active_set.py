"""Which limits hold a minimum in place, on plain values. A solver's own report is too rough."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg, optimize

from gradrules.core.values import Plain
from gradrules.operators.api import gradient, jacobian
from gradrules.rules.scipy.optimize.newton import DEPENDENT
from gradrules.rules.scipy.optimize.problem import Conditions


class Linearised:
    """The objective and the levels near a point."""

    def __init__(self, conditions: Conditions, x: Plain, values: list[Any]) -> None:
        self.n = n = x.size
        self.slope = gradient(conditions.objective)(x, values)
        self.levels, self.lower, self.upper = conditions.levels(x, values)
        self.rows = np.zeros((0, n))  # the constraints' gradients
        if self.levels.size > n:
            self.rows = jacobian(lambda x: conditions.levels(x, values)[0][n:])(x)
        below, above = self.levels - self.lower, self.upper - self.levels
        self.gaps, self.nearer = np.minimum(below, above), np.where(below <= above, -1, 1)

    def is_finite(self) -> bool:
        return all(np.all(np.isfinite(part)) for part in (self.slope, self.levels, self.rows))

    def reach(self, size: Plain) -> Plain:
        """How far each level moves when the variables move by their sizes."""
        moves = np.concatenate([size, np.abs(self.rows) @ size])
        return np.asarray(moves + 1e-5 * np.abs(self.levels))

    def change(self, step: Plain) -> Plain:
        return np.concatenate([step, self.rows @ step])

    def normals(self, places: Plain) -> Plain:
        """The gradients of the levels at these sorted places."""
        variables = places[places < self.n, None] == np.arange(self.n)
        return np.concatenate([variables, self.rows[places[places >= self.n] - self.n]])

    def shortfall(self, sides: Plain) -> Plain:
        """What each level that is held must gain to be at its limit."""
        return np.where(sides == 0, 0, np.where(sides < 0, self.lower, self.upper) - self.levels)

    def multipliers(self, sides: Plain, size: Plain) -> Plain:
        """Those of the constraints, which best balance the slope in the free variables."""
        free, held = sides[: self.n] == 0, sides[self.n :] != 0
        found = np.zeros(held.size)
        if held.any():
            normals, lengths = _of_unit_length((self.rows[held] * size)[:, free])
            found[held] = np.linalg.lstsq(normals.T, -(self.slope * size)[free])[0] / lengths
        return found

    def holding(self, near: Plain, size: Plain, noise: Plain) -> Plain:
        """The sides: independent equalities, and those of the `near` limits that are pressed on.

        `noise` is what rounding may leave of each element of the slope.
        """
        is_equality = self.lower == self.upper
        holds = near | is_equality
        if not holds[self.n :].any():
            is_pressed = -self.slope * self.nearer[: self.n] > noise
            holds[: self.n] &= is_equality[: self.n] | is_pressed
            return np.where(holds, self.nearer, 0)
        equalities, others = np.flatnonzero(is_equality), np.flatnonzero(near & ~is_equality)
        chosen, basis = independent(self.normals(equalities) * size)
        outward = _of_unit_length(self.normals(others) * size * self.nearer[others, None])[0]
        beside = outward - outward @ basis @ basis.T
        beside[np.linalg.norm(beside, axis=1) <= DEPENDENT] = 0
        force = -self.slope * size
        pressures = _pressures(beside, force - basis @ (basis.T @ force))
        is_pressed = pressures > np.abs(outward) @ (noise * size) + 1e-13 * np.max(np.abs(force))
        holds[:] = False
        holds[equalities[chosen]] = holds[others[is_pressed]] = True
        return np.where(holds, self.nearer, 0)


def _of_unit_length(rows: Plain) -> tuple[Plain, Plain]:
    lengths = np.linalg.norm(rows, axis=1)
    lengths[lengths == 0] = 1
    return rows / lengths[:, None], lengths


def independent(rows: Plain) -> tuple[Plain, Plain]:
    """The places of as many independent rows as there are, and a basis of their span."""
    if not rows.size:
        return np.zeros(0, int), np.zeros((rows.shape[1], 0))
    basis, triangle, order = linalg.qr(_of_unit_length(rows)[0].T, mode="economic", pivoting=True)
    rank = np.count_nonzero(np.abs(np.diag(triangle)) > DEPENDENT)
    return order[:rank], basis[:, :rank]


def _pressures(normals: Plain, force: Plain) -> Plain:
    """Non-negative weights of the normals, whose sum is nearest the force. They use few."""
    length = np.linalg.norm(force)
    if not len(normals) or not length:
        return np.zeros(len(normals))
    return np.asarray(length * optimize.nnls(normals.T, force / length, maxiter=30 * force.size)[0])
