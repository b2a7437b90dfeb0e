"""The multivariate normal cdf: the probability of a box, whose slopes are those of its faces."""

import functools
import itertools
from typing import Any

import numpy as np
from scipy import stats

from gradrules.core import builtin
from gradrules.core.levels import holds_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.rules.numpy.common import on_values
from gradrules.rules.scipy._formulas import with_formula

_NORMAL: Any = type(stats.multivariate_normal)


def _integrated(low: Any, high: Any, cov: Any) -> Any:
    cdf = stats.multivariate_normal(cov=cov, allow_singular=True, seed=0).cdf
    return np.reshape(cdf(high, lower_limit=low), len(high))


def probability(value: Any, low: Any, high: Any, cov: Any) -> Any:
    """The known `value` for each row of the limits, as a function of them and of the covariance."""
    return np.copy(value)


def _faces(low: Any, high: Any, cov: Any, axes: tuple[int, ...], corner: list[Any]) -> Any:
    """The density of some coordinates at a corner, times the chance that the rest are inside."""
    fixed, rest = list(axes), [i for i in range(len(cov)) if i not in axes]
    is_finite = np.all(np.isfinite(np.stack(corner)), axis=0)
    at = np.where(is_finite, np.stack(corner), 0)
    own, across = cov[np.ix_(fixed, fixed)], cov[np.ix_(fixed, rest)]
    exponent = np.sum(at * np.linalg.solve(own, at), axis=0)
    mass = np.exp(-exponent / 2) / np.sqrt(np.linalg.det(2 * np.pi * own))
    if rest:
        slopes = np.linalg.solve(own, across)
        mean = at.T @ slopes
        box = low[:, rest] - mean, high[:, rest] - mean, cov[np.ix_(rest, rest)] - across.T @ slopes
        mass = mass * operation(probability).bind(on_values(_integrated, *box), *box)
    return np.where(is_finite, mass, 0)


@builtin.grad(probability)
def _probability(value: Any, low: Any, high: Any, cov: Any) -> Any:
    limits, count = {-1: low, 1: high}, len(cov)

    def in_limit(side: int) -> Any:
        faces = [_faces(low, high, cov, (i,), [limits[side][:, i]]) for i in range(count)]
        return side * np.stack(faces, axis=1)

    def mixed(i: int, j: int) -> Any:
        return sum(
            s * t * _faces(low, high, cov, (i, j), [limits[s][:, i], limits[t][:, j]])
            for s, t in itertools.product(limits, repeat=2)
        )

    def in_cov(g: Any) -> Any:
        """Half the Hessian in a shift of the box, since the density obeys the heat equation."""
        hessian = np.zeros((count, count))
        for i, j in itertools.combinations(range(count), 2):
            pair = np.zeros((count, count))
            pair[i, j] = pair[j, i] = 1
            hessian = hessian + pair * np.sum(g * mixed(i, j))
        stretch = sum(g @ (np.where(np.isfinite(x), x, 0) * in_limit(s)) for s, x in limits.items())
        return (hessian - np.diag((stretch + np.sum(cov * hessian, axis=1)) / np.diag(cov))) / 2

    def pullback(g: Any) -> Any:
        in_limits = [
            Thunk(functools.partial(lambda s: g[:, None] * in_limit(s), s)) for s in limits
        ]
        return None, *in_limits, Thunk(lambda: in_cov(g))

    return operation(probability).bind(value, low, high, cov), pullback


@functools.cache
def _reads_upper_triangle(dim: int) -> bool:
    """Some versions do, in two dimensions."""
    low, high, upper = np.full((1, 2), -np.inf), np.zeros((1, 2)), [[1, 0.5], [0, 1]]
    return dim == 2 and bool(_integrated(low, high, upper) > 0.3)  # 1/4 without correlation


@builtin.composite(getattr(_NORMAL, "_cdf", None))
def _cdf(dist: Any, x: Any, mean: Any, cov: Any, *options: Any) -> Any:
    """The options are `maxpts`, `abseps`, `releps`, `lower_limit`, and in later versions `rng`."""
    value = on_values(_NORMAL._cdf, dist, x, mean, cov, *options)
    lower_limit = -np.inf if options[3] is None else as_array(options[3])
    if not holds_tracked((x, mean, cov, lower_limit)):
        return value
    dim = len(cov)
    limits = np.broadcast_arrays(lower_limit - mean, x - mean)
    low, high = (np.reshape(limit, (-1, dim)) for limit in limits)
    triangle = np.tril(cov.T if _reads_upper_triangle(dim) else cov)
    cov = triangle + np.tril(triangle, -1).T
    return with_formula(value, operation(probability).bind(np.ravel(value), low, high, cov))
