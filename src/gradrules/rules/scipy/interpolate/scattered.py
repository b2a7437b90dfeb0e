"""Scattered data, interpolated over triangles, by the nearest point, or by radial functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import interpolate, spatial

from gradrules.core import builtin
from gradrules.core.levels import concrete, decide, holds_tracked, is_tracked
from gradrules.core.operands import as_array, first_box
from gradrules.core.telling import for_check
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.overdubbing.compiled import call_compiled, tied
from gradrules.overdubbing.contents import boxes_in, opaque
from gradrules.overdubbing.leftovers import storing_on
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.rules.numpy.tied_values import depth
from gradrules.rules.scipy._formulas import (
    column,
    differentiated_as,
    doubles,
    on_copies,
    rows_at,
    with_formula,
)
from gradrules.rules.scipy.interpolate.grids import as_points
from gradrules.traces.kinks import irregular, note_jump

_LINEAR: Any = interpolate.LinearNDInterpolator
_NEAREST: Any = interpolate.NearestNDInterpolator
_CUBIC: Any = interpolate.CloughTocher2DInterpolator
_MOVED = (
    "the triangulation or tree of an interpolator has no derivative. Compute with the points "
    "themselves, or pass them through gr.stop_gradient."
)


def _constructor(cls: type) -> Callable[[Function], Function]:
    def declare(build: Function) -> Function:
        @builtin.composite(cls, hides_boxes=True)
        def call(*args: Any, **kwargs: Any) -> Any:
            meshes = [x for x in (*args, *kwargs.values()) if isinstance(x, spatial.Delaunay)]
            if boxes_in(meshes):  # what it was made from is not at hand
                return call_compiled(cls, None, args, kwargs)
            return (cls if first_box((args, kwargs)) is None else build)(*args, **kwargs)

        return build

    return declare


def _with_sites(cls: type, points: Any, values: Any, **options: Any) -> Any:
    """An interpolator of the present values, which holds the points as they were given.

    Its triangles or its tree are no arrays, so a replay with other points must trace again.
    """
    is_mesh = isinstance(points, spatial.Delaunay)
    sites = points if is_mesh else as_points(points)
    plain = cls(
        sites if is_mesh else np.array(decide(sites)), np.array(concrete(values)), **options
    )
    storing_on(plain)
    if is_tracked(sites):
        plain.points = doubles(sites)
        if plain.scale is not None:
            spans = np.ptp(sites, axis=0)
            plain.offset, plain.scale = np.mean(sites, axis=0), np.where(spans > 0, spans, 1.0)
            plain.points = (plain.points - plain.offset) / plain.scale
        tied(getattr(plain, "tree" if cls is _NEAREST else "tri"), [sites], _MOVED)
    return plain


@_constructor(_NEAREST)
def _nearest(x: Any, y: Any, rescale: bool = False, tree_options: Any = None) -> Any:
    y = as_array(y)
    plain = _with_sites(_NEAREST, x, y, rescale=rescale, tree_options=tree_options)
    plain.values = y
    return plain


def _on_triangles(
    cls: type, points: Any, values: Any, fill_value: Any = np.nan, **options: Any
) -> Any:
    values = doubles(values)
    plain = _with_sites(cls, points, values, fill_value=concrete(fill_value), **options)
    plain.values = np.reshape(values, plain.values.shape)
    plain.fill_value = as_array(fill_value).astype(values.dtype)
    return plain


@_constructor(_LINEAR)
def _linear(points: Any, values: Any, fill_value: Any = np.nan, rescale: bool = False) -> Any:
    return _on_triangles(_LINEAR, points, values, fill_value, rescale=rescale)


@_constructor(_CUBIC)
def _cubic(
    points: Any,
    values: Any,
    fill_value: Any = np.nan,
    tol: float = 1e-6,
    maxiter: int = 400,
    rescale: bool = False,
) -> Any:
    options = {"tol": decide(tol), "maxiter": maxiter}
    plain = _on_triangles(_CUBIC, points, values, fill_value, rescale=rescale, **options)
    plain.grad = on_copies(_slopes, plain.tri, plain.values, **options)
    return plain


def _slopes(mesh: Any, values: Any, **options: Any) -> Any:
    return _CUBIC(mesh, values, **options).grad


def _cubic_values(mesh: Any, values: Any, slopes: Any, q: Any, **options: Any) -> Any:
    plain = _CUBIC(mesh, np.zeros_like(values))
    plain.values, plain.grad = values, slopes
    return plain(q, **options)


def _cubic_weights(mesh: Any, q: Any, **options: Any) -> Any:
    """The interpolant is linear in the values, once the search for its slopes has converged."""
    return _CUBIC(mesh, np.eye(mesh.npoints), fill_value=0, tol=1e-13, maxiter=10_000)(q, **options)


def _cubic_at(self: Any, points: Any, values: Any, q: Any, **options: Any) -> Any:
    if holds_tracked((points, q)):
        raise NoRuleError(
            "cubic interpolation over triangles has a derivative only in its values. Keep the "
            "points and queries constant, or use method='linear' or RBFInterpolator."
        )
    value = on_copies(_cubic_values, self.tri, values, self.grad, q, **options)
    return with_formula(value, on_copies(_cubic_weights, self.tri, q, **options) @ values)


def _linear_at(points: Any, values: Any, q: Any, corners: Any) -> Any:
    vertices = rows_at(points, corners)
    edges = np.swapaxes(vertices[:, :-1] - vertices[:, -1:], 1, 2)
    shares = np.linalg.solve(edges, (q - vertices[:, -1])[..., None])
    shares = np.concatenate([shares, 1 - np.sum(shares, axis=1, keepdims=True)], axis=1)
    return np.sum(shares * rows_at(values, corners), axis=1)


def _queries(self: Any, xi: Any) -> Any:
    xi = doubles(xi)
    if xi.shape[-1] != self.points.shape[1]:
        raise ValueError("number of dimensions in xi does not match x")
    return xi if self.scale is None else (xi - self.offset) / self.scale


def _simplices(mesh: Any, q: Any, simplex_tolerance: float = 1.0) -> Any:
    """Each query's simplex, or -1, and its corners, or those of one that is not flat."""
    found = mesh.find_simplex(q, tol=100 * np.finfo(float).eps * simplex_tolerance)
    sound = np.argmax(np.isfinite(mesh.transform[:, 0, 0]))
    return found, mesh.simplices[np.where(found < 0, sound, found)]


@builtin.composite(_LINEAR.__call__, hides_boxes=True)  # the cubic class has the same method
def _call(self: Any, *args: Any, **options: Any) -> Any:
    if id(self) in opaque:  # compiled code made it from tracked values
        return call_compiled(self, self, args, options)
    points, values, filling = map(twin_or_self, (self.points, self.values, self.fill_value))
    if first_box((args, points, values, filling)) is None:
        return _LINEAR.__call__(self, *args, **options)
    xi = _queries(self, as_points(args, points.shape[1]))
    q = np.reshape(xi, (-1, xi.shape[-1]))
    found, corners = on_copies(_simplices, self.tri, q, **options)
    if isinstance(self, _CUBIC):
        result = _cubic_at(self, points, values, q, **options)
    else:
        result = _linear_at(points, values, np.where(found[:, None] < 0, 0, q), corners)
    result = np.where(column(found < 0, result), filling, result)
    return np.reshape(result, (*xi.shape[:-1], *self.values_shape))


@builtin.composite(_NEAREST.__call__, hides_boxes=True)
def _call_nearest(self: Any, *args: Any, **options: Any) -> Any:
    if id(self) in opaque:
        return call_compiled(self, self, args, options)
    values = twin_or_self(self.values)
    if first_box((args, self.points, values)) is None:
        return _NEAREST.__call__(self, *args, **options)
    xi = _queries(self, as_points(args, self.points.shape[1]))
    distances, i = on_copies(self.tree.query, np.reshape(xi, (-1, xi.shape[-1])), **options)
    values = values if values.dtype.kind == "c" else doubles(values)
    is_found = np.isfinite(distances)
    result = np.where(column(is_found, values), rows_at(values, np.where(is_found, i, 0)), np.nan)
    return np.reshape(result, (*xi.shape[:-1], *values.shape[1:]))


_OF_SQUARES = {
    "multiquadric": lambda s: -np.sqrt(s + 1),
    "inverse_multiquadric": lambda s: 1 / np.sqrt(s + 1),
    "inverse_quadratic": lambda s: 1 / (s + 1),
    "gaussian": lambda s: np.exp(-s),
}
_OF_DISTANCES = {
    "linear": lambda r: -r,
    "thin_plate_spline": lambda r: r * r * np.log(np.where(r == 0, 1, r)),
    "cubic": lambda r: r**3,
    "quintic": lambda r: -(r**5),
}


def _radial(name: str) -> Any:
    modules = ("scipy.interpolate._rbfinterp_np", "scipy.interpolate._rbfinterp")
    return builtin.optional(modules[0], name) or builtin.optional(modules[1], name)


@differentiated_as(_radial("_build_evaluation_coefficients"))
def _radial_basis(
    x: Any, y: Any, kernel: str, epsilon: Any, powers: Any, shift: Any, scale: Any, xp: Any = None
) -> Any:
    """For each point of `x`, the kernel around each of `y`, and then the monomials."""
    gaps = epsilon * (x[:, None] - y)
    if kernel in _OF_SQUARES:
        bumps = _OF_SQUARES[kernel](np.sum(gaps * gaps, axis=-1))
    else:
        bumps = _OF_DISTANCES[kernel](np.linalg.norm(gaps, axis=-1))
    if kernel == "thin_plate_spline" and depth(gaps) > 1:  # its curvature is infinite at zero
        place = gaps @ irregular(gaps.shape[-1:], np.dtype(float))
        note_jump(bumps, place, np.all(for_check(gaps) == 0, axis=-1), "kink")
    monomials = np.prod(((x - shift) / scale)[:, None] ** decide(powers), axis=-1)
    return np.concatenate([bumps, monomials], axis=1)


@differentiated_as(_radial("_build_and_solve_system"))
def _radial_fit(
    y: Any, d: Any, smoothing: Any, kernel: str, epsilon: Any, powers: Any, xp: Any = None
) -> Any:
    # The interpolant does not depend on the shift and the scale, so they may stay constant.
    shift, scale = on_copies(_frame, y)
    top, extra = _radial_basis(y, y, kernel, epsilon, powers, shift, scale), len(powers)
    bottom = np.pad(top[:, len(y) :].T, [(0, 0), (0, extra)])
    matrix = np.concatenate([top, bottom]) + np.diag(np.pad(smoothing, (0, extra)))
    return shift, scale, np.linalg.solve(matrix, np.pad(d, [(0, extra), (0, 0)]))


def _frame(y: Any) -> Any:
    """The centre and the half widths of the box around the points."""
    low, high = y.min(axis=0), y.max(axis=0)
    return (high + low) / 2, np.where(high == low, 1, (high - low) / 2)
