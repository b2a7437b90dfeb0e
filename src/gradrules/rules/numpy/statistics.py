"""Covariance and correlation."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import conjugate
from gradrules.rules.numpy.common import cast
from gradrules.rules.numpy.moments import variance


def _weights(weights: Any, name: str, n: int) -> Any:
    weights = cast(as_array(weights), float)
    if weights.ndim > 1:
        raise RuntimeError(f"cannot handle multidimensional {name}")
    if weights.shape[0] != n:
        raise RuntimeError(f"incompatible numbers of samples and {name}")
    if np.any(weights < 0):
        raise ValueError(f"{name} cannot be negative")
    return weights


@builtin.composite(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    ddof = int(not bias) if ddof is None else int(ddof)
    arrays = [as_array(m)] if y is None else [as_array(m), as_array(y)]
    if any(a.ndim > 2 for a in arrays):
        raise ValueError("m or y has more than 2 dimensions")
    dtype = np.result_type(*[a.dtype for a in arrays], np.float64) if dtype is None else dtype
    rows = [cast(a if a.ndim == 2 else np.reshape(a, (1, a.size)), dtype) for a in arrays]
    if not rowvar:
        rows = [rows[0].T if arrays[0].ndim != 1 else rows[0]] + [
            r.T if len(r) != 1 else r for r in rows[1:]
        ]
    if not len(rows[0]):
        return np.zeros((0, 0))
    x = np.concatenate(rows)
    n, w = x.shape[1], None
    if fweights is not None:
        w = _weights(fweights, "fweights", n)
        if is_tracked(w):
            raise unsupported(np.cov, "fweights, which are whole numbers (aweights may vary)")
        if np.any(w != np.rint(w)):
            raise TypeError("fweights must be integer")
    if aweights is not None:
        aweights = _weights(aweights, "aweights", n)
        w = aweights if w is None else w * aweights
    x = cast(x - np.average(x, 1, w, keepdims=True), dtype)
    if w is None:
        c = variance(x @ conjugate(x).T, n - ddof)
    else:
        total = np.sum(w)
        lost = ddof if aweights is None else ddof * np.sum(w * aweights) / total
        c = variance(x @ conjugate(x * w).T, total - lost)
    return np.reshape(c, ()) if len(c) == 1 else c


def within_one(c: Any) -> Any:
    """Correlations, less the rounding error that took them past 1."""
    c = c.copy()
    for part in (c.real, c.imag) if c.dtype.kind == "c" else (c,):
        np.clip(part, -1, 1, out=part)
    return c


WITHIN_ONE = operation(within_one)


# Not np.clip's rule: perfect correlation is no kink.
@builtin.grad(WITHIN_ONE, pull_mask=lambda live, c: (live,))
def _within_one(c: Any) -> Any:
    return WITHIN_ONE.bind(c), lambda g: (g,)


@builtin.composite(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = _cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    each = np.arange(len(c))
    deviations = np.sqrt(np.real(c[each, each]))
    return WITHIN_ONE.bind(c / deviations[:, None] / deviations)
