"""Restarted GMRES, which needs only products with the matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.values import Plain

_MAX_BASIS = 300
_MAX_ENTRIES = 30_000_000
_MAX_RESTARTS = 50


def gmres(product: Callable[[Any], Any], b: Plain, tolerance: float) -> tuple[Any, float]:
    """A solution of `product(x) = b`, and the norm of its true residual relative to that of `b`."""
    x = np.zeros_like(b)
    if not (scale := np.abs(b).max()):
        return x, 0.0
    residual = b = b / scale
    norm = left = float(np.linalg.norm(b))
    steps = min(_MAX_BASIS, max(20, _MAX_ENTRIES // b.size))
    for _ in range(_MAX_RESTARTS):
        x += _correction(product, residual, steps, tolerance * norm)
        residual = b - product(x)
        before, left = left, float(np.linalg.norm(residual))
        if not tolerance * norm < left < 0.7 * before:  # done, or too slow to get there
            break
    return x * scale, left / norm


def _correction(product: Callable[[Any], Any], residual: Plain, steps: int, goal: float) -> Any:
    basis = np.empty((steps + 1, residual.size))
    hessenberg, rotation = np.zeros((steps + 1, steps)), np.eye(steps + 1)
    norm = np.linalg.norm(residual)
    basis[0] = residual / norm
    for k in range(steps):
        w, known = product(basis[k]), basis[: k + 1]
        if not np.all(np.isfinite(w)):
            return np.zeros_like(residual)
        for _ in range(2):  # once leaves the basis short of orthogonal
            overlap = known @ w
            w = w - overlap @ known
            hessenberg[: k + 1, k] += overlap
        below = hessenberg[k + 1, k] = np.linalg.norm(w)
        if below <= 1e-15 * np.abs(hessenberg[:, k]).max():
            break
        basis[k + 1] = w / below
        # Givens rotations give the least-squares residual without solving.
        above = rotation[k] @ hessenberg[:, k]
        turn = np.array([[above, below], [-below, above]]) / np.hypot(above, below)
        rotation[k : k + 2] = turn @ rotation[k : k + 2]
        if abs(rotation[k + 1, 0]) * norm <= goal:
            break
    weights = np.linalg.lstsq(hessenberg[: k + 2, : k + 1], norm * np.eye(k + 2)[0], rcond=None)[0]
    return weights @ basis[: k + 1]
