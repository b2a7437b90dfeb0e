"""Rotations as quaternions (x, y, z, w), in formulas that are smooth at the zero rotation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradrules.core.stopping import stop_gradient
from gradrules.rules.numpy.matrices import UNDEFINED_AT
from gradrules.rules.scipy._known import with_pullback
from gradrules.rules.special.formulas import series

# Below this square a series takes over, whose further terms are far below rounding.
_SMALL, _TERMS = 0.01, range(10)
_HALF_SINE = [(-0.25) ** k / (2 * math.factorial(2 * k + 1)) for k in _TERMS]
_HALF_COSINE = [(-0.25) ** k / math.factorial(2 * k) for k in _TERMS]
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in _TERMS]
_LOCKED = (
    "Euler angles have no derivative in gimbal lock, where the first and third axes coincide. Use "
    "as_rotvec, as_matrix, or another sequence of axes."
)
_AMBIGUOUS = (
    "several rotations fit these data equally well, so the chosen one has no derivative. Add a "
    "vector that is not parallel to the others, or change the weights."
)


def dot(a: Any, b: Any) -> Any:
    """With the last axis kept."""
    return np.sum(a * b, axis=-1, keepdims=True)


def unit(a: Any) -> Any:
    return a / np.sqrt(dot(a, a))


def sign_of(x: Any) -> Any:
    return np.where(stop_gradient(x) < 0, -1.0, 1.0)


def joined(vector: Any, scalar: Any) -> Any:
    return np.concatenate([vector, scalar], axis=-1)


def inverse(q: Any) -> Any:
    return q * np.array([-1.0, -1, -1, 1])


def product(p: Any, q: Any) -> Any:
    u, s, v, t = p[..., :3], p[..., 3:], q[..., :3], q[..., 3:]
    return joined(s * v + t * u + np.cross(u, v), s * t - dot(u, v))


def rotated(q: Any, x: Any) -> Any:
    v, w = q[..., :3], q[..., 3:]
    return (w * w - dot(v, v)) * x + 2 * (dot(v, x) * v + w * np.cross(v, x))


def to_matrix(q: Any) -> Any:
    return np.swapaxes(rotated(q[..., None, :], np.eye(3)), -1, -2)


def from_vector(v: Any) -> Any:
    is_small = stop_gradient(square := dot(v, v)) < _SMALL
    angle, small = np.sqrt(np.where(is_small, 1, square)), np.where(is_small, square, 0)
    sine = np.where(is_small, series(small, _HALF_SINE), np.sin(angle / 2) / angle)
    return joined(sine * v, np.where(is_small, series(small, _HALF_COSINE), np.cos(angle / 2)))


def to_vector(q: Any) -> Any:
    """For the one of q and -q whose scalar is not negative."""
    v, w = q[..., :3], q[..., 3:]
    is_small = stop_gradient(square := dot(v, v)) < _SMALL * stop_gradient(w) ** 2
    sine, cosine = np.sqrt(np.where(is_small, 1, square)), np.where(is_small, w, 1)
    near = series(np.where(is_small, square, 0) / cosine**2, _ARCTANGENT) / cosine
    return 2 * v * np.where(is_small, near, np.arctan2(sine, w) / sine)


def _turn(axis: Any, angle: Any) -> Any:
    vector = axis * np.sin(angle / 2)
    return joined(vector, np.broadcast_to(np.cos(angle / 2), (*vector.shape[:-1], 1)))


def from_angles(axes: Any, angles: Any, is_extrinsic: bool) -> Any:
    """Turns about the unit vectors in the rows of `axes`."""
    q = _turn(axes[..., 0, :], angles[..., :1])
    for i in range(1, angles.shape[-1]):
        turn = _turn(axes[..., i, :], angles[..., i : i + 1])
        q = product(turn, q) if is_extrinsic else product(q, turn)
    return q


def to_angles(known: Any, q: Any, axes: Any, is_extrinsic: bool) -> Any:
    """The angles that `from_angles` takes to q. Their rates, along their axes, sum to its spin."""
    order = slice(None, None, -1 if is_extrinsic else 1)
    axes = axes[..., order, :]

    def moved_axes(angles: Any) -> Any:
        angles = angles[..., order]
        first, second = (from_angles(axes, angles[..., :n], False) for n in (1, 2))
        moved = axes[..., 0, :], rotated(first, axes[..., 1, :]), rotated(second, axes[..., 2, :])
        return np.stack(np.broadcast_arrays(*moved)[order], axis=-2)

    def pullback(g: Any, angles: Any, q: Any, is_locked: Any) -> tuple[Any, None]:
        rows = np.where(is_locked[..., None], np.eye(3), moved_axes(angles))
        torque = np.linalg.solve(rows, g[..., None])[..., 0]
        return 2 * product(joined(torque, np.zeros_like(torque[..., :1])), q) / dot(q, q), None

    volume = np.abs(np.linalg.det(moved_axes(known)))
    is_locked = np.expand_dims(volume, -1) <= 2e-7  # SciPy's own threshold is 1e-7
    return UNDEFINED_AT.bind(with_pullback(known, pullback, q, is_locked), is_locked, why=_LOCKED)


def fitness(matrix: Any) -> Any:
    """The symmetric K for which q K q is the inner product of `matrix` and the rotation q."""
    transposed = np.swapaxes(matrix, -1, -2)
    trace = np.expand_dims(np.trace(matrix, axis1=-2, axis2=-1), -1)
    twist = (matrix - transposed)[..., [2, 0, 1], [1, 2, 0]]
    top = joined(matrix + transposed - trace[..., None] * np.eye(3), twist[..., None])
    return np.concatenate([top, joined(twist, trace)[..., None, :]], axis=-2)


def fittest(known: Any, K: Any) -> Any:
    """The unit q that makes q K q largest. Unlike `eigh`, it lets the other eigenvalues tie."""

    def pullback(g: Any, q: Any, K: Any, is_tied: Any) -> tuple[Any, None]:
        outer = q[..., None] * q[..., None, :]
        largest = np.sum(K * outer, axis=(-2, -1), keepdims=True)
        gaps = np.where(is_tied[..., None], np.eye(4), largest * (np.eye(4) + outer) - K)
        return np.linalg.solve(gaps, (g - q * dot(q, g))[..., None]) * q[..., None, :], None

    w = np.linalg.eigvalsh(stop_gradient(K))
    is_tied = w[..., 3:] - w[..., 2:3] <= 1e-12 * w[..., 3:]
    return UNDEFINED_AT.bind(with_pullback(known, pullback, K, is_tied), is_tied, why=_AMBIGUOUS)


def shortest_turn(b: Any, a: Any) -> Any:
    """From one unit vector to another."""
    halfway = joined(np.cross(b, a), 1 + dot(a, b))
    is_opposite = stop_gradient(halfway[..., 3:]) <= 1e-14
    return UNDEFINED_AT.bind(unit(halfway + is_opposite), is_opposite, why=_AMBIGUOUS)


def twisted_to_fit(known: Any, a: Any, b: Any, weights: Any, first: int) -> Any:
    """The rotation that takes `b[first]` along `a[first]`, and fits the others best."""
    axis = unit(a[first])
    q = product(shortest_turn(unit(rotated(known, b[first])), axis), known)
    c = rotated(q, b)
    sine = np.sum(weights[:, None] * dot(np.cross(c, a), axis))
    cosine = np.sum(weights[:, None] * (dot(c, a) - dot(c, axis) * dot(a, axis)))
    size = np.sum(stop_gradient(weights[:, None] * np.sqrt(dot(a, a) * dot(b, b))))
    is_free = stop_gradient(cosine) <= 1e-12 * size
    twist = _turn(axis, np.reshape(np.arctan2(sine, cosine + is_free), 1))
    return UNDEFINED_AT.bind(product(twist, q), is_free, why=_AMBIGUOUS)
