"""Solving with a residual's Jacobian, on plain values. Vectors are in real coordinates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.values import Parts, Plain
from gradrules.custom.maps import as_vector, from_vector, real_size
from gradrules.errors import ArgumentError, NoRuleError
from gradrules.operators.products import Recording, push
from gradrules.ready_made.krylov import gmres

DENSE = 1000  # unknowns up to which the matrix is formed at once
DENSE_AT_NEED = 5000  # and up to which it is formed when the iteration fails
_CHUNK = 128


class UnsolvedError(NoRuleError, ArgumentError):
    """A result that is no solution. Forward mode raises it only if the result's tangent is used."""


def matrix_of(recording: Recording) -> Plain:
    """The Jacobian of a recorded function. It may hold NaN."""
    columns, rows = recording.inputs.specs, recording.outputs.specs
    size = real_size(rows)
    matrix = np.empty((size, real_size(columns)))
    for start in range(0, size, _CHUNK):
        count = min(_CHUNK, size - start)
        units = [from_vector(unit, rows) for unit in np.eye(count, size, start)]
        seeds = [np.stack(parts) for parts in zip(*units, strict=True)]
        found = recording.pull(seeds, count, zeros_drop=True, tells=False)
        for i in range(count):
            matrix[start + i] = as_vector([None if s is None else s[i] for s in found], columns)
    return matrix


class Jacobian:
    """The derivative of `equations(unknowns)` at a root. Both are lists of arrays."""

    def __init__(self, equations: Callable[[Parts], Parts], root: Parts, name: str) -> None:
        self.equations, self.root, self.name = equations, root, name
        self.recording = recording = Recording(equations, root)
        self.columns, self.rows = recording.inputs.specs, recording.outputs.specs
        self.point = as_vector(root, self.columns)
        self.residual = as_vector(recording.outputs.values, self.rows)
        self.size = self.point.size
        if self.residual.size != self.size:
            raise ArgumentError(
                f"{name} gives {self.residual.size} real equations for {self.size} real unknowns. "
                "Return one residual for each element of the solution."
            )
        if not np.all(np.isfinite(self.residual) & np.isfinite(self.point)):
            raise self._unconverged("it is not finite")
        specs = [*self.columns, *self.rows]
        self.eps = max(float(np.finfo(spec.dtype).eps) for spec in specs)
        self.field = complex if all(spec.dtype.kind == "c" for spec in specs) else float
        self.inverse: Any = None
        self.diagonal = self._diagonal()
        if self.diagonal is not None:
            if not np.all(self.diagonal != 0):
                raise self.singular()
        elif self.size <= DENSE:
            self._invert()
        else:  # a singular matrix can reach a special right-hand side, but not a random one
            self._solve(np.random.default_rng(0).normal(size=self.size), True, 1e-6)

    def check_root(self, scale: float) -> None:
        """A Newton step measures the solution's error, however the equations are scaled.

        `scale`, the size of the parameters, says what is small for a solution near zero.
        """
        step = np.abs(self._solve(self.residual, False, 1e-3).view(self.field))
        size = np.abs(self.point.view(self.field))
        if self.diagonal is None:
            size = np.max(size)
        if not np.all(step <= max(1e-4, 3 * self.eps**0.5) * size + self.eps**0.5 * scale):
            raise self._unconverged(f"a Newton step would move the solution by {step.max():.2g}")

    def solve(self, parts: Parts, adjoint: bool) -> Parts:
        given, found = (self.columns, self.rows) if adjoint else (self.rows, self.columns)
        return from_vector(self._solve(as_vector(parts, given), adjoint, 1e-12), found)

    def _solve(self, b: Plain, adjoint: bool, tolerance: float) -> Any:
        if self.diagonal is not None:
            divisor = self.diagonal if adjoint else self.diagonal.conj()
            return (b.view(self.field) / divisor).view(float)
        if self.inverse is None:
            if not np.all(np.isfinite(b)):
                return np.full_like(b, np.nan)
            product = self._pull if adjoint else self._push
            x, left = gmres(product, b, max(tolerance, 10 * self.eps))
            if left <= max(1e-9, tolerance, 1000 * self.eps):
                return x
            if self.size > DENSE_AT_NEED:
                raise NoRuleError(
                    f"the linear solve with the Jacobian of {self.name} did not converge (relative "
                    f"residual {left:.2g}): it is singular or ill-conditioned. Precondition the "
                    "residual, or write a rule that uses your own linear solver."
                )
            self._invert()
        matrix, inverse = (a.T if adjoint else a for a in (self.matrix, self.inverse))
        x = inverse @ b
        return x + inverse @ (b - matrix @ x)

    def _pull(self, vector: Plain) -> Any:
        tangents = self.recording.pull(from_vector(vector, self.rows), tells=False)
        return as_vector(tangents, self.columns)

    def _push(self, vector: Plain) -> Plain:
        seeds = from_vector(vector, self.columns)
        _, tangents = push(self.equations, self.root, seeds, tells=False)
        return as_vector(tangents, self.rows)

    def _diagonal(self) -> Any:
        """The adjoint's diagonal, if random probes show nothing off it.

        Their entries are powers of two, which pass through a pullback without rounding.
        """
        ones = np.ones_like(self.point.view(self.field))
        diagonal = self._pull(ones.view(float)).view(self.field)
        units = [1, -1, 1j, -1j] if self.field is complex else [1, -1]
        choices, random = np.outer(units, 2.0 ** np.arange(-8, 8)).ravel(), np.random.default_rng(0)
        for _ in range(5):
            probe = random.choice(choices, ones.size)
            found = self._pull(probe.view(float)).view(self.field) / probe
            with np.errstate(invalid="ignore"):
                if not np.all(np.abs(found - diagonal) <= 16 * self.eps * np.abs(diagonal)):
                    return None
        return diagonal

    def _invert(self) -> None:
        matrix = matrix_of(self.recording)
        # Equilibrated, so that the units of equations and unknowns do not look like singularity.
        with np.errstate(all="ignore"):
            rows = np.abs(matrix).max(axis=1, keepdims=True)
            columns = np.abs(matrix / rows).max(axis=0, keepdims=True)
            scaled = matrix / rows / columns
            try:
                inverse = np.linalg.inv(scaled)
            except np.linalg.LinAlgError:
                raise self.singular() from None
            if not np.linalg.norm(scaled, 1) * np.linalg.norm(inverse, 1) * self.eps < 0.1:
                raise self.singular()
        self.matrix, self.inverse = matrix, inverse / columns.T / rows.T

    def singular(self) -> NoRuleError:
        return NoRuleError(
            f"the Jacobian of {self.name} in the solution is singular or not finite, so it does "
            "not determine a derivative. Use equations whose root is simple and isolated."
        )

    def _unconverged(self, evidence: str) -> UnsolvedError:
        return UnsolvedError(
            f"the solution does not satisfy the residual {self.name}: {evidence}. The solver did "
            "not converge, or solves another equation. Tighten its tolerance, or fix the residual."
        )
