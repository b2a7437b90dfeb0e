"""Distances. Where one is zero, so is its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.spatial
from scipy import special
from scipy.spatial import distance

from gradrules.arrays.views import getitem
from gradrules.core import builtin
from gradrules.core.levels import decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.errors import NoRuleError
from gradrules.overdubbing.calls import resolve
from gradrules.rules.numpy.kinks import root
from gradrules.rules.numpy.matrices import UNDEFINED_AT
from gradrules.rules.scipy._followed import follow
from gradrules.rules.scipy._formulas import on_copies, with_formula


def _inexact(x: Any) -> Any:
    x = as_array(x)
    return x if x.dtype.kind in "fc" else x.astype(float)


def _weighted(terms: Any, w: Any) -> Any:
    if w is None:
        return terms
    w = as_array(w)
    if w.shape != terms.shape[-1:] or np.any(w < 0):
        raise ValueError("Weights must be non-negative, with one for each coordinate.")
    return terms * w


def _root(total: Any, p: float = 2) -> Any:
    return root.bind(total, p)


def minkowski(u: Any, v: Any, p: Any = 2, w: Any = None) -> Any:
    if p <= 0:
        raise ValueError("p must be greater than 0")
    if p == np.inf:
        return _chebyshev(u, v, w)
    if is_tracked(p):
        size = np.abs(u - v)
        powers = np.where(size == 0, 0, np.where(size == 0, 1, size) ** p)
        total = np.sum(_weighted(powers, w), axis=-1)
        return np.where(total == 0, 0, np.where(total == 0, 1, total) ** (1 / p))[()]
    p = decide(p)
    if p == 1:
        return np.sum(_weighted(np.abs(u - v), w), axis=-1)
    if p == 2:
        return _root(_sqeuclidean(u, v, w))
    size = np.abs(u - v)
    powers = size**p if p > 2 else _root(size, 1 / p)
    return _root(np.sum(_weighted(powers, w), axis=-1), p)


def _sqeuclidean(u: Any, v: Any, w: Any = None) -> Any:
    return np.sum(_weighted(np.square(u - v), w), axis=-1)


def _chebyshev(u: Any, v: Any, w: Any = None) -> Any:
    size = np.abs(u - v)
    return np.max(size if w is None else np.where(as_array(w) > 0, size, 0), axis=-1)


def _correlation(u: Any, v: Any, w: Any = None, centered: bool = True) -> Any:
    def inner(a: Any, b: Any) -> Any:
        return np.sum(_weighted(a * b, w), axis=-1)

    if centered:
        total = u.shape[-1] if w is None else np.sum(as_array(w))
        u, v = (x - np.expand_dims(inner(x, 1) / total, -1) for x in (u, v))
    found = 1 - inner(u, v) / np.sqrt(inner(u, u) * inner(v, v))
    # Only rounding leaves [0, 2], so the clip must not change any derivative.
    return found + stop_gradient(np.clip(found, 0, 2) - found)


def _mahalanobis(u: Any, v: Any, VI: Any) -> Any:
    delta = u - v
    return _root(np.sum((delta @ np.atleast_2d(as_array(VI))) * delta, axis=-1))


def _canberra(u: Any, v: Any, w: Any = None) -> Any:
    v = v.astype(float)
    scale = np.abs(u) + np.abs(v)
    return np.sum(_weighted(np.abs(u - v) / np.where(scale == 0, 1, scale), w), axis=-1)


def _jensenshannon(u: Any, v: Any) -> Any:
    u, v = (x / np.sum(x, axis=-1, keepdims=True) for x in (u, v))
    mean = (u + v) / 2
    total = np.sum(special.rel_entr(u, mean) + special.rel_entr(v, mean), axis=-1)
    return _root(np.maximum(total, 0) / 2)


_METRICS: dict[str, Callable[..., Any]] = {
    "euclidean": lambda u, v, w=None: minkowski(u, v, 2, w),
    "sqeuclidean": _sqeuclidean,
    "cityblock": lambda u, v, w=None: minkowski(u, v, 1, w),
    "minkowski": minkowski,
    "chebyshev": _chebyshev,
    "cosine": lambda u, v, w=None: _correlation(u, v, w, centered=False),
    "correlation": _correlation,
    "mahalanobis": _mahalanobis,
    "seuclidean": lambda u, v, V: _root(np.sum(np.square(u - v) / as_array(V), axis=-1)),
    "canberra": _canberra,
    "braycurtis": lambda u, v, w=None: minkowski(u, v, 1, w) / minkowski(u, -v, 1, w),
}


def _declare(name: str) -> None:
    @builtin.composite(getattr(distance, name))
    def between(u: Any, v: Any, *args: Any, **options: Any) -> Any:
        u, v = _inexact(u), _inexact(v)
        if u.ndim != 1 or v.ndim != 1 or "c" in (u.dtype.kind, v.dtype.kind):
            raise NoRuleError(f"scipy.spatial.distance.{name} has a rule for real vectors only.")
        return _METRICS[name](u, v, *args, **options)


# The others are followed. SciPy's own formulas for these have no slope where they divide or clip.
for _name in ("cosine", "correlation", "mahalanobis", "seuclidean", "canberra"):
    _declare(_name)


@builtin.composite(distance.minkowski)
def _minkowski(u: Any, v: Any, p: Any = 2, w: Any = None) -> Any:
    u, v = _inexact(u), _inexact(v)
    if u.ndim != 1 or v.ndim != 1:
        raise ValueError("Input vector should be 1-D.")
    if w is None and not is_tracked(p) and p > 0:
        return resolve(scipy.linalg.norm)(u - v, decide(p))  # which does not overflow
    return minkowski(np.abs(u - v) if "c" in (u.dtype.kind, v.dtype.kind) else u - v, 0, p, w)


_PAIRWISE = _METRICS | {"jensenshannon": _jensenshannon}
_ALIASES = {
    alias: name
    for name, aliases in {
        "euclidean": "euclid eu e",
        "sqeuclidean": "sqe sqeuclid",
        "cityblock": "cblock cb c",
        "minkowski": "mi m pnorm",
        "chebyshev": "chebychev cheby cheb ch",
        "cosine": "cos",
        "correlation": "co",
        "mahalanobis": "mahal mah",
        "seuclidean": "se s",
        "jensenshannon": "js",
    }.items()
    for alias in aliases.split()
}


@builtin.composite(distance.yule)
def _yule(u: Any, v: Any, w: Any = None) -> Any:
    """SciPy returns a constant where the numerator is zero, though it has a slope there."""
    known = on_copies(distance.yule, u, v, w)
    u, v = _inexact(u), _inexact(v)
    (nff, nft), (ntf, ntt) = ([np.sum(_weighted(a * b, w)) for b in (1 - v, v)] for a in (1 - u, u))
    total = ntt * nff + ntf * nft
    why = "the Yule dissimilarity is 0/0 at these vectors. Use another measure."
    formula = 2 * ntf * nft / np.where(total == 0, 1, total)
    return UNDEFINED_AT.bind(with_formula(known, formula), total == 0, why=why)


@builtin.composite(distance.directed_hausdorff)
def _directed_hausdorff(u: Any, v: Any, *args: Any, **options: Any) -> Any:
    _, i, j = on_copies(distance.directed_hausdorff, u, v, *args, **options)
    return minkowski(getitem(_points(u), i), getitem(_points(v), j)), i, j


def _points(x: Any) -> Any:
    x = as_array(x)
    if x.ndim != 2:
        raise ValueError("A 2-dimensional array must be passed.")
    if x.dtype.kind == "c":
        raise NoRuleError("pdist and cdist have no derivative rule for complex points.")
    return x if x.dtype == float else x.astype(float)


def _pairs(u: Any, v: Any, sets: list[Any], metric: Any, out: Any, options: dict[str, Any]) -> Any:
    if out is not None:
        raise NoRuleError("pdist and cdist have no derivative rule for out=. Use the result.")
    if callable(metric):
        u, v = np.broadcast_arrays(u, v)
        call = resolve(metric)
        found = [call(u[i], v[i], **options) for i in np.ndindex(u.shape[:-1])]
        return np.reshape(as_array(found), u.shape[:-1]).astype(float)
    if (name := _ALIASES.get(metric.lower(), metric.lower())) not in _PAIRWISE:
        raise NoRuleError(
            f"pdist and cdist have no derivative rule for the metric {metric!r}. Use one of "
            f"{', '.join(_PAIRWISE)}, or a function."
        )
    if name == "seuclidean" and options.get("V") is None:
        options["V"] = np.var(np.vstack(sets), axis=0, ddof=1)
    if name == "mahalanobis" and options.get("VI") is None:
        points = np.vstack(sets)
        if len(points) <= points.shape[1]:
            raise ValueError("The number of observations is too small for a covariance matrix.")
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(points.T))).T
    return _PAIRWISE[name](u, v, **options)


@builtin.composite(distance.pdist)
def _pdist(X: Any, metric: Any = "euclidean", *, out: Any = None, **options: Any) -> Any:
    X = _points(X)
    i, j = np.triu_indices(len(X), 1)
    return _pairs(X[i], X[j], [X], metric, out, options)


@builtin.composite(distance.cdist)
def _cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **options: Any) -> Any:
    XA, XB = _points(XA), _points(XB)
    if XA.shape[1] != XB.shape[1]:
        raise ValueError("XA and XB must have the same number of columns.")
    return _pairs(XA[:, None], XB[None], [XA, XB], metric, out, options)


@builtin.composite(getattr(scipy.spatial, "distance_matrix", None))  # SciPy 1.18 deprecates it
def _distance_matrix(x: Any, y: Any, p: Any = 2, threshold: int = 1000000) -> Any:
    return _cdist(x, y, "minkowski", p=p)


@builtin.composite(distance.squareform)
def _squareform(X: Any, force: str = "no", checks: bool = True) -> Any:
    X = as_array(X)
    if X.ndim != {"tomatrix": 1, "tovector": 2}.get(force.lower(), X.ndim) or X.ndim not in (1, 2):
        raise ValueError(f"squareform cannot take {X.ndim} dimensions with force={force!r}.")
    if X.ndim == 1:
        places = distance.squareform(np.arange(1, len(X) + 1))
        return np.concatenate([np.zeros(1, X.dtype), X])[places]
    if X.shape[0] != X.shape[1]:
        raise ValueError("The matrix argument must be square.")
    if checks and (np.any(X != X.T) or np.any(np.diagonal(X) != 0)):
        raise ValueError("Distance matrix 'X' must be symmetric, with a zero diagonal.")
    return X[np.triu_indices(len(X), 1)]


follow(distance, "braycurtis chebyshev cityblock euclidean sqeuclidean")
