"""`Rotation`. SciPy computes each value, and a formula in `quaternions` gives its derivative."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial.transform import Rotation

from gradrules.arrays.views import assign, getitem
from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.forms import Form, Keys, Opened, declare_form
from gradrules.core.levels import Box, decide, is_tracked
from gradrules.core.operands import as_array, unbox_objects
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.errors import NoRuleError
from gradrules.overdubbing.leftovers import storing_on
from gradrules.overdubbing.promotion import twins_inside
from gradrules.rules.numpy.kinks import root
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy.spatial import quaternions
from gradrules.rules.scipy.spatial.quaternions import dot, product, sign_of, unit


@dataclasses.dataclass(eq=False, repr=False)
class TrackedRotation:
    """It has the methods that `_rule` declares."""

    _quaternion: Any
    __array_ufunc__ = None

    if not TYPE_CHECKING:
        __class__ = property(lambda self: Rotation)  # for isinstance

    def __repr__(self) -> str:
        return f"<tracked Rotation of shape {self.shape}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_quat", "_xp", "_backend"):
            raise AttributeError(name)
        if not isinstance(self._quaternion, Box):  # it was kept after its trace had ended
            return getattr(_rotation(self._quaternion), name)
        if name in ("identity", "random", "create_group"):
            return getattr(Rotation, name)
        raise NoRuleError(
            f"a tracked Rotation has no derivative rule for .{name}, which this code reads. Work "
            "with its as_matrix() or as_quat()."
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._quaternion.shape[:-1]  # type: ignore[no-any-return]

    @property
    def single(self) -> bool:
        return not self.shape

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self.single:
            raise TypeError("Single rotation has no len().")
        return self.shape[0]

    def __iter__(self) -> Any:
        return (_getitem(self, i) for i in range(len(self)))

    def __setitem__(self, indexer: Any, value: Any) -> None:
        if self.single or not isinstance(value, Rotation):
            raise TypeError("Only a Rotation can be assigned, and only into a stack of them.")
        storing_on(self)
        self._quaternion = assign(self._quaternion.copy(), indexer, _quaternion(value))


def _rotation(q: Any) -> Any:
    return TrackedRotation(q) if isinstance(q, Box) else Rotation(q, normalize=False)


def _quaternion(rotation: Any) -> Any:
    return rotation._quaternion if type(rotation) is TrackedRotation else rotation.as_quat()


class _Rotations(Form):
    is_one_array = True

    def open(self, value: Any) -> Opened:
        return Opened(("as_quat()",), [value._quaternion])

    def build(self, kind: Any, keys: Keys, static: Any, parts: list[Any]) -> object:
        (q,) = parts
        if type(q) is not np.ndarray:
            return None if q is None else TrackedRotation(q)
        is_rotation = q.shape[-1:] == (4,) and np.allclose(dot(q, q), 1, 0, 1e-12)  # no tangent
        return _rotation(q) if is_rotation else TrackedRotation(q)

    def label(self, key: object) -> str:
        return f".{key}"


declare_form(TrackedRotation, _Rotations())


@dataclasses.dataclass
class _Marked:
    """A rotation on its way to or from SciPy's own call, as an array that a program can carry."""

    quaternion: Any


@operation
def by_scipy(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def given(value: Any) -> Any:
        if type(value) is _Marked:
            return Rotation(np.array(value.quaternion), normalize=False)
        if type(value) in (list, tuple):
            return type(value)(map(given, value))
        return np.array(value) if type(value) is np.ndarray else value  # Cython wants it writable

    result = function(*given(args), **{name: given(value) for name, value in kwargs.items()})
    return map_leaves(lambda x: x.as_quat() if isinstance(x, Rotation) else x, result)


builtin.constant(by_scipy)


def _marked(value: Any) -> Any:
    if isinstance(value, Rotation):
        return _Marked(stop_gradient(_quaternion(value)))
    if type(value) in (list, tuple):
        return type(value)(map(_marked, value))
    return stop_gradient(unbox_objects(value))


def _rule(name: str) -> Callable[[Any], Any]:
    """Declare `define(known, *args)`, where `known` is SciPy's result with quaternions in it."""
    original, member = getattr(Rotation, name), vars(Rotation)[name]
    is_static = isinstance(member, (staticmethod, classmethod))

    def declare(define: Any) -> Any:
        @functools.wraps(define)
        def method(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = twins_inside((args, kwargs))
            options = {key: _marked(value) for key, value in kwargs.items()}
            known = by_scipy.run_whole((original, _marked(args), options), {})
            try:
                inspect.signature(define).bind(known, *args, **kwargs)
            except TypeError as error:
                raise builtin.unsupported(original, f"these arguments ({error})") from None
            return define(known, *args, **kwargs)

        setattr(TrackedRotation, name, staticmethod(method) if is_static else method)
        if isinstance(member, classmethod):  # before SciPy 1.17
            builtin.composite(member.__func__)(lambda cls, *args, **kwargs: method(*args, **kwargs))
        else:
            builtin.composite(original)(method)
        return define

    return declare


def _like(known: Any, q: Any) -> Any:
    """The rotation, where SciPy may have chosen -q."""
    q = np.reshape(q, known.shape)
    return _rotation(with_formula(known, q * sign_of(dot(q, known))))


def _radians(angles: Any, degrees: bool) -> Any:
    return np.deg2rad(as_array(angles)) if degrees else as_array(angles)


def _construct(quat: Any, normalize: bool = True, copy: bool = True, **options: Any) -> Any:
    known = by_scipy.run_whole((Rotation, (_marked(quat), normalize), options), {})
    q = np.roll(as_array(quat), -1, axis=-1) if options.get("scalar_first") else as_array(quat)
    return _like(known, unit(q) if normalize else q)


builtin.composite(Rotation)(_construct)


@_rule("from_quat")
def _from_quat(known: Any, quat: Any, *, scalar_first: bool = False) -> Any:
    return _like(known, unit(np.roll(as_array(quat), -scalar_first, axis=-1)))


@_rule("from_rotvec")
def _from_rotvec(known: Any, rotvec: Any, degrees: bool = False) -> Any:
    return _like(known, quaternions.from_vector(_radians(rotvec, degrees)))


@_rule("from_mrp")
def _from_mrp(known: Any, mrp: Any) -> Any:
    p = as_array(mrp)
    return _like(known, quaternions.joined(2 * p, 1 - dot(p, p)) / (1 + dot(p, p)))


@functools.cache
def _orthogonalises() -> bool:
    """Whether `from_matrix` finds the nearest rotation, as it does in recent versions."""
    turn = Rotation.from_rotvec([0, 0, 0.5])
    return bool(Rotation.from_matrix(2 * turn.as_matrix()).approx_equal(turn))


@_rule("from_matrix")
def _from_matrix(known: Any, matrix: Any, *, assume_valid: bool = False) -> Any:
    K = quaternions.fitness(as_array(matrix))
    if _orthogonalises() and not assume_valid:
        return _rotation(quaternions.fittest(known, K))
    # For a true rotation K + I is 4 q q', and SciPy takes the row with the largest diagonal.
    best = np.argmax(np.diagonal(stop_gradient(K), axis1=-2, axis2=-1), axis=-1)
    is_chosen = np.arange(4)[:, None] == np.reshape(best, (*K.shape[:-2], 1, 1))
    return _like(known, unit(np.sum(np.where(is_chosen, K + np.eye(4), 0), axis=-2)))


def _named_axes(seq: str) -> Any:
    return np.eye(3)[["xyz".index(letter) for letter in seq.lower()]]


def _from_angles(known: Any, axes: Any, angles: Any, is_extrinsic: bool) -> Any:
    angles = np.reshape(angles, (*known.shape[:-1], axes.shape[-2]))
    return _like(known, quaternions.from_angles(axes, angles, is_extrinsic))


@_rule("from_euler")
def _from_euler(known: Any, seq: str, angles: Any, degrees: bool = False) -> Any:
    return _from_angles(known, _named_axes(seq), _radians(angles, degrees), seq.islower())


@_rule("from_davenport")
def _from_davenport(known: Any, axes: Any, order: str, angles: Any, degrees: bool = False) -> Any:
    axes = unit(np.atleast_2d(as_array(axes)))
    return _from_angles(known, axes, _radians(angles, degrees), order.startswith("e"))


@_rule("as_quat")
def _as_quat(known: Any, self: Any, canonical: bool = False, *, scalar_first: bool = False) -> Any:
    q = np.roll(_quaternion(self), int(scalar_first), axis=-1)
    return with_formula(known, q * sign_of(dot(q, known)))


@_rule("as_matrix")
def _as_matrix(known: Any, self: Any) -> Any:
    return with_formula(known, quaternions.to_matrix(_quaternion(self)))


def _toward(known: Any, q: Any) -> Any:
    """The one of q and -q that gives this vector. Its scalar does not tell at half a turn."""
    return q * sign_of(q[..., 3:] + dot(q[..., :3], known))


@_rule("as_rotvec")
def _as_rotvec(known: Any, self: Any, degrees: bool = False) -> Any:
    vector = quaternions.to_vector(_toward(known, _quaternion(self)))
    return with_formula(known, np.rad2deg(vector) if degrees else vector)


@_rule("as_mrp")
def _as_mrp(known: Any, self: Any) -> Any:
    q = _toward(known, _quaternion(self))
    return with_formula(known, q[..., :3] / (1 + q[..., 3:]))


def _as_angles(known: Any, self: Any, axes: Any, is_extrinsic: bool, degrees: bool) -> Any:
    angles = quaternions.to_angles(_radians(known, degrees), _quaternion(self), axes, is_extrinsic)
    return with_formula(known, np.rad2deg(angles)) if degrees else angles


@_rule("as_euler")
def _as_euler(
    known: Any, self: Any, seq: str, degrees: bool = False, *, suppress_warnings: bool = False
) -> Any:
    return _as_angles(known, self, _named_axes(seq), seq.islower(), degrees)


@_rule("as_davenport")
def _as_davenport(
    known: Any,
    self: Any,
    axes: Any,
    order: str,
    degrees: bool = False,
    *,
    suppress_warnings: bool = False,
) -> Any:
    if is_tracked(axes := as_array(axes)):
        raise builtin.unsupported(Rotation.as_davenport, "tracked axes")
    return _as_angles(known, self, unit(decide(axes)), order.startswith("e"), degrees)


@_rule("magnitude")
def _magnitude(known: Any, self: Any) -> Any:
    """As a norm, so that its square is smooth at zero."""
    return np.linalg.norm(self.as_rotvec(), axis=-1)


@_rule("apply")
def _apply(known: Any, self: Any, vectors: Any, inverse: bool = False) -> Any:
    q = quaternions.inverse(_quaternion(self)) if inverse else _quaternion(self)
    return with_formula(known, np.reshape(quaternions.rotated(q, as_array(vectors)), known.shape))


@_rule("inv")
def _inv(known: Any, self: Any) -> Any:
    return _like(known, quaternions.inverse(_quaternion(self)))


@_rule("__mul__")
def _compose(known: Any, self: Any, other: Any) -> Any:
    if known is NotImplemented:
        return known
    return _like(known, unit(product(_quaternion(self), _quaternion(other))))


@_rule("__pow__")
def _power(known: Any, self: Any, n: Any, modulus: None = None) -> Any:
    return _like(known, quaternions.from_vector(as_array(n) * self.as_rotvec()))


@_rule("approx_equal")
def _approx_equal(
    known: Any, self: Any, other: Any, atol: Any = None, degrees: bool = False
) -> Any:
    return known


@_rule("concatenate")
def _concatenate(known: Any, rotations: Any) -> Any:
    rotations = [rotations] if isinstance(rotations, Rotation) else rotations
    return _like(known, np.concatenate([np.atleast_2d(_quaternion(each)) for each in rotations]))


@builtin.composite(Rotation.__getitem__)
def _getitem(self: Any, indexer: Any) -> Any:
    if self.single:
        raise TypeError("Single rotation is not subscriptable.")
    return _rotation(getitem(_quaternion(self), indexer).copy())


setattr(TrackedRotation, "__getitem__", _getitem)  # noqa: B010
builtin.refuse(
    "a plain stack cannot keep it. Join rotations with Rotation.concatenate.", Rotation.__setitem__
)


@_rule("mean")
def _mean(known: Any, self: Any, weights: Any = None, axis: Any = None) -> Any:
    q = np.atleast_2d(_quaternion(self))
    weighted = q if weights is None else np.atleast_1d(as_array(weights))[..., None] * q
    axes = np.arange(q.ndim - 1) if axis is None else np.array(axis, int).ravel() % (q.ndim - 1)
    K = np.sum(weighted[..., None] * q[..., None, :], axis=tuple(axes.tolist()))
    return _rotation(quaternions.fittest(known, np.reshape(K, (*known.shape, 4))))


@_rule("reduce")
def _reduce(
    known: Any, self: Any, left: Any = None, right: Any = None, return_indices: bool = False
) -> Any:
    found = known
    if not return_indices:
        found = by_scipy.run_whole((Rotation.reduce, _marked((self, left, right, True)), {}), {})
    q = np.atleast_2d(_quaternion(self))
    if left is not None:
        q = product(getitem(np.atleast_2d(_quaternion(left)), found[1]), q)
    if right is not None:
        q = product(q, getitem(np.atleast_2d(_quaternion(right)), found[2]))
    return (_like(found[0], q), *found[1:]) if return_indices else _like(known, q)


@_rule("align_vectors")
def _align_vectors(
    known: Any, a: Any, b: Any, weights: Any = None, return_sensitivity: bool = False
) -> Any:
    a, b = np.atleast_2d(as_array(a)), np.atleast_2d(as_array(b))
    weights = np.ones(len(a)) if weights is None else as_array(weights)
    is_exact = decide(np.isinf(stop_gradient(weights)))
    weights = np.where(is_exact, 0, weights)
    B = (weights[:, None] * a).T @ b
    if len(a) == 1:
        q = quaternions.shortest_turn(unit(b[0]), unit(a[0]))
    elif is_exact.any():
        q = quaternions.twisted_to_fit(known[0], a, b, weights, int(np.argmax(is_exact)))
    else:
        q = quaternions.fittest(known[0], quaternions.fitness(B))
    misfit = a - quaternions.rotated(q, b)
    # SciPy subtracts two large sums, whose noise would spoil the derivatives of a square.
    rssd = root.bind(np.sum(weights[:, None] * misfit**2), 2)
    if not return_sensitivity:
        return _like(known[0], q), rssd
    S = quaternions.to_matrix(q).T @ B  # symmetric, with the signed singular values of B
    pairs = (np.trace(S) ** 2 - np.sum(S * S.T)) / 2
    sums = np.linalg.det(np.trace(S) * np.eye(3) - S)
    sensitivity = np.mean(weights) / sums * (pairs * np.eye(3) + B @ B.T)
    return _like(known[0], q), rssd, with_formula(known[2], sensitivity)
