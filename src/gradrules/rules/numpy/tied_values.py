"""Repeated eigenvalues and singular values. `traces/splitting.py` explains second derivatives."""

from typing import Any

import numpy as np

from gradrules.callstack import user_place
from gradrules.core.levels import Box
from gradrules.core.stopping import stop_gradient
from gradrules.core.telling import for_check
from gradrules.rules.numpy.matrices import hermitian, identity, resolution
from gradrules.rules.numpy.products import adjoint
from gradrules.traces.kinks import irregular
from gradrules.traces.splitting import Splitting, running
from gradrules.traces.ties import has_ties


def gaps(w: Any) -> Any:
    """The matrix of `w[j] - w[i]`."""
    return w[..., None, :] - w[..., None]


def negligible(w: Any) -> Any:
    """The size below which a gap between the values `w` is noise, with their axis kept."""
    size = np.abs(stop_gradient(w))
    return resolution(w) * np.max(size, axis=-1, keepdims=True) if w.shape[-1] else size


def _tied(w: Any) -> Any:
    return np.abs(gaps(stop_gradient(w))) <= negligible(w)[..., None]


def repeated(w: Any) -> Any:
    return np.any(_tied(w) & ~identity(w), axis=-1)


def _total(x: Any, tied: Any) -> Any:
    """For each value, the sum over those that it is tied with, itself among them."""
    return np.sum(np.where(tied, x[..., None, :], 0), axis=-1)


def _mean(x: Any, tied: Any) -> Any:
    return _total(x, tied) / np.sum(tied.astype(np.finfo(x.dtype).dtype), axis=-1)


def shared(g: Any, w: Any) -> Any:
    """The cotangent of `w`, split evenly at ties."""
    w = stop_gradient(w)
    return _mean(g, np.abs(gaps(w)) <= resolution(w) * np.abs(w)[..., None])


def depth(value: Any) -> int:
    """Under how many derivatives a value is, or its program will be."""
    if not isinstance(value, Box):
        return 0
    trace = value._trace
    return (trace.differentiates or trace.is_differentiated) + depth(trace.below(value))


def _splitting_for(w: Any) -> Splitting | None:
    """The run that will complete a second derivative of these values, if they need one."""
    run = running.splitting
    if run is None or not isinstance(w, Box):
        return None
    is_second = run.amounts is not None or depth(w) == 2
    # A region or a batch cannot split a tie. There `has_ties` sends one back to run by itself.
    is_in_a_region = getattr(w._trace, "has_stand_ins", False)
    is_due = is_in_a_region or (is_second and (w._trace is run.trace or w._trace.has_members))
    return run if is_due and has_ties(repeated(for_check(w))) else None


def eigenvalues_through_ties(w: Any, a: Any, UPLO: str) -> Any:
    """The eigenvalues `w` of `a`, ready for a second derivative."""
    if (run := _splitting_for(w)) is None:
        return w
    a, w = hermitian(a, lower=UPLO.upper() == "L"), stop_gradient(w)
    v = np.linalg.eigh(stop_gradient(a)).eigenvectors
    return w + _motion(run, w, adjoint(v) @ (a - stop_gradient(a)) @ v, _tied(w))


def singular_values_through_ties(s: Any, a: Any) -> Any:
    """The same, from the eigenvalues of a Gram matrix. A zero is a kink, and stays one."""
    if (run := _splitting_for(s)) is None or has_ties(for_check(s) <= negligible(for_check(s))):
        return s
    a, s = a if a.shape[-2] >= a.shape[-1] else adjoint(a), stop_gradient(s)
    turned = a @ adjoint(np.linalg.svd(stop_gradient(a), full_matrices=False).Vh)
    gram = adjoint(turned) @ turned
    return s * np.sqrt(1 + _motion(run, s * s, gram - stop_gradient(gram), _tied(s)) / (s * s))


def _motion(run: Splitting, w: Any, change: Any, tied: Any) -> Any:
    """How the eigenvalues of `diag(w) + change` move, to second order in that tracked zero.

    Tied ones move with their mean, and apart by the run's `Amounts`, which names a, b, u and q.
    """
    run.place = user_place()
    squares, first_order = np.real(change * np.conjugate(change)), np.linalg.diagonal(change).real
    second_order = np.sum(np.where(tied, 0, squares / np.where(tied, 1, -gaps(w))), axis=-1)
    motion = _mean(first_order + second_order, tied)
    if (amounts := run.amounts) is None:
        return motion

    def balanced(x: Any) -> Any:
        return x - _mean(x, tied)

    a, b = map(balanced, irregular((2, *w.shape), w.dtype, run.numbers_used))
    run.numbers_used += 2 * w.size
    u = balanced(np.arange(w.shape[-1], dtype=w.dtype))
    u = u / np.sqrt(np.where(u == 0, 1, _total(u * u, tied)))
    q = _total(np.sum(np.where(tied, squares, 0), axis=-1), tied)
    q = q - _total(first_order, tied) * _mean(first_order, tied)
    size = np.max(np.abs(w), axis=-1, keepdims=True)
    size = np.where(size == 0, 1, size)
    along_u = amounts.unit + amounts.spread * (q / 2 / size / size)
    along_u = along_u + amounts.overlap * _total(a * b, tied)
    split = size * (u * along_u + a * amounts.first + b * amounts.second)
    # What rounding has put between equal values must not look like a lack of symmetry.
    return motion + (shared(w, w) - w) + split.astype(w.dtype)
