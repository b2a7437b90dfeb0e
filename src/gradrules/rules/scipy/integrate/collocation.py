"""One step of Radau collocation, for a state and its sensitivities, and that step's transpose.

The method is stable however stiff the problem, and its polynomial gives the state between steps.
A *state* here is a matrix: its first column is the solution, and the others are its derivatives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre, polynomial
from scipy import sparse
from scipy.sparse.linalg import splu

from gradrules.core.values import Function, Plain

STAGES = 5
_MAX_ITERATIONS = 12  # or the step is too long
_MAX_ADJOINT_ITERATIONS = 60
_POWERS = np.arange(STAGES + 1)

# The nodes are 0 and the stages. Polynomials are in 2x - 1, which is better conditioned than x.
# From NumPy 2.5, the roots have a complex dtype even if they are real.
_ROOTS = np.append(np.sort(legendre.legroots([0] * (STAGES - 1) + [-1, 1]).real)[:-1], 1)
NODES = np.append(0, (_ROOTS + 1) / 2)
_BASIS = np.linalg.inv(np.append(-1, _ROOTS)[:, None] ** _POWERS)
_SLOPE_BASIS = 2 * polynomial.polyder(_BASIS)


def weights(x: Any) -> Any:
    """The weights of the nodes in the polynomial at `x`, which runs from 0 to 1 in a step."""
    return np.power.outer(2 * x - 1, _POWERS) @ _BASIS


def slope_weights(x: Any) -> Any:
    return np.power.outer(2 * x - 1, _POWERS[:-1]) @ _SLOPE_BASIS


_A = np.linalg.inv(slope_weights(NODES[1:])[:, 1:])  # Butcher's matrix
# Its eigenvalues are one real number and conjugate pairs, of which one each will do.
_values, _vectors = np.linalg.eig(_A)
_kept = _values.imag >= 0
_SHIFTS, _INTO = _values[_kept], np.linalg.inv(_vectors)[_kept]
_OUT_OF = _vectors[:, _kept] * np.where(_SHIFTS.imag > 0, 2, 1)
# The polynomial's slope misses the equation by a multiple of the stages' product, to leading order.
# So its miss at the start of a step, times this, bounds its error anywhere in the step.
_product = polynomial.Polynomial.fromroots(NODES[1:])
ERROR_PER_DEFECT = float(np.abs(_product.integ()(NODES)).max() / abs(_product(0)))


def combined(matrix: Plain, nodes: Plain) -> Plain:
    """Sums of the nodes' or the stages' states."""
    flat = matrix @ nodes.reshape(len(nodes), -1)
    return flat.reshape(*matrix.shape[:-1], *nodes.shape[1:])


class NewtonMatrix:
    """Solves a step's linear equations as if all stages had one Jacobian. None stands for zero."""

    def __init__(self, jacobian: Any, h: float) -> None:
        self._inverses: Any = None
        if sparse.issparse(jacobian):
            one = sparse.eye_array(jacobian.shape[0])
            self._inverses = [_factorised(one - h * s * jacobian) for s in _SHIFTS]
        elif jacobian is not None:  # SciPy's LU would have its threads fight with NumPy's
            shifted = np.multiply.outer(-h * _SHIFTS, np.where(np.isfinite(jacobian), jacobian, 0))
            self._inverses = np.linalg.inv(shifted + np.eye(len(jacobian)))

    def solve(self, residuals: Plain, transposed: bool = False) -> Any:
        if (inverses := self._inverses) is None:
            return residuals
        into, out_of = (_OUT_OF.T, _INTO.T) if transposed else (_INTO, _OUT_OF)
        parts = (into @ residuals.reshape(STAGES, -1)).reshape(len(into), residuals.shape[1], -1)
        if type(inverses) is list:
            pairs = zip(inverses, parts, strict=True)
            parts = np.array([lu.solve(part, "T" if transposed else "N") for lu, part in pairs])
        else:
            parts = (inverses.transpose(0, 2, 1) if transposed else inverses) @ parts
        return (out_of @ parts.reshape(len(into), -1)).real.reshape(residuals.shape)


def _factorised(matrix: Any) -> Any:
    matrix = sparse.csc_array(matrix)
    matrix.data[~np.isfinite(matrix.data)] = 0
    try:
        return splu(matrix)
    except RuntimeError as error:
        raise np.linalg.LinAlgError from error


class Interval(NamedTuple):
    start: float
    length: float

    @property
    def times(self) -> Any:
        """The times of the stages."""
        return self.start + self.length * NODES[1:]


def solve_stages(
    slope: Function,
    step: Interval,
    first: Plain,
    guess: Plain,
    newton: NewtonMatrix,
    allowed: Plain,
) -> Plain | None:
    """The states at the stages, to a small share of the `allowed` error, or else None."""
    stages, slopes, times, last = guess.copy(), np.empty_like(guess), step.times, np.inf
    scaled = step.length * _A
    for _ in range(_MAX_ITERATIONS):
        for k, t in enumerate(times):
            slopes[k] = slope(t, stages[k])
        change = newton.solve(first + combined(scaled, slopes) - stages)
        stages += change
        size = (np.abs(change) / allowed).max()
        if size < 0.01 or (last < np.inf and size * size < 0.01 * (last - size)):
            return stages
        if not size < last:
            break
        last = size
    return None


def solve_sensitivities(derivatives: Plain, h: float, first: Plain, allowed: Plain) -> Plain:
    """The stages' derivatives in all parameters, from each stage's Jacobian in state and those."""
    n = derivatives.shape[1]
    units = allowed[:, :1]  # in which no state's rounding swamps another
    in_state, in_parameters = derivatives[:, :, :n] * (units.T / units), derivatives[:, :, n:]
    is_steep = ~np.isfinite(in_state)
    if is_steep.any():
        in_state = np.where(is_steep, 0, in_state)
    matrix = (-h * _A[:, None, :, None] * in_state.transpose(1, 0, 2)).reshape(STAGES * n, -1)
    matrix.flat[:: STAGES * n + 1] += 1
    known = (first + combined(h * _A, in_parameters)) / units
    found = units * np.linalg.solve(matrix, known.reshape(STAGES * n, -1)).reshape(known.shape)
    # An infinite slope, as that of a root at zero, does no harm in a state that does not move.
    if is_steep.any() and np.any((np.abs(found) > allowed[:, 1:])[is_steep.any(axis=1)]):
        found[:] = np.nan
    return found


def pull_stages(
    pullback: Callable[[float, Plain, Plain], tuple[Plain, Plain]],
    step: Interval,
    stages: Plain,
    seeds: Plain,
    newton: NewtonMatrix,
    sizes: tuple[Plain, Plain],
    tolerance: float,
) -> tuple[Plain, Plain] | None:
    """The cotangents of the step's first state and of the parameters, from those of its stages.

    `sizes` are the usual ones of the state and the parameters. None if it does not converge.
    """
    earlier: Any = 0.0
    found, last = newton.solve(seeds, True), np.inf
    for _ in range(_MAX_ADJOINT_ITERATIONS):
        parts = list(map(pullback, step.times, stages, step.length * _A.T @ found))
        in_state = np.array([p[0] for p in parts])
        in_parameters = np.sum([p[1] for p in parts], axis=0)
        found = found + (change := newton.solve(seeds + in_state - found, True))
        whole, size = (
            max((np.abs(a) * sizes[0]).max(), (np.abs(b) * sizes[1]).max(initial=0))
            for a, b in ((found, in_parameters), (change, in_parameters - earlier))
        )
        if size <= tolerance * whole or last <= size <= 1e-6 * whole:  # the rest is rounding
            return found.sum(axis=0), in_parameters
        earlier, last = in_parameters, size
    return None
