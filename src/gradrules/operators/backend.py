"""The interface of a backend, with every operator spelled in terms of one product."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from gradrules.core.containers import LEAF, flatten_data, map_leaves
from gradrules.core.operands import as_array, is_inexact, unbox_objects
from gradrules.core.tangents import Spec, project
from gradrules.core.transformed import HoldsUsersValues
from gradrules.core.values import Array, Parts
from gradrules.errors import ArgumentError, TangentError, name_of
from gradrules.operators import dense
from gradrules.operators.arguments import Leaves, own_copies, real_scalar
from gradrules.operators.products import Unary
from gradrules.operators.reruns import telling_once

Pullback = Callable[[Any], tuple[Any, ...]]


class Backend:
    """A way to differentiate.

    Set `mode`, and implement `vjp` if it is "reverse" or `jvp` if it is "forward". That method is
    only given functions from float arrays or numbers to one of them. Every other method has a
    generic version to override; there, `f` takes the one argument `x`, which may be a container.
    """

    mode: Literal["reverse", "forward"]
    _uses_traces = False  # it calls `f` only at `x`, and only on our own boxes
    _takes_differences = False  # it calls `f` at `x` first, and then on plain values nearby

    def vjp(self, f: Callable[..., Any], /, *args: Any) -> tuple[Any, Pullback]:
        """`f(*args)`, and a function from its cotangent to a tuple of the arguments' tangents."""
        self._require("forward")
        inputs = Leaves.of(args)
        value = map_leaves(unbox_objects, f(*own_copies(args)))
        outputs = Leaves.of(value)
        jacobian = self.jacobian(lambda xs: _real_vector(f(*xs), outputs.specs), args)

        def pullback(cotangent: Any) -> Any:
            g = outputs.tangent(outputs.read_tangent(cotangent, "the cotangent"))
            weights, blocks = _real_vector(g, outputs.specs), Leaves.of(jacobian).values
            return inputs.tangent([np.tensordot(weights, block, 1) for block in blocks])

        return value, pullback

    def jvp(self, f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any], /) -> Any:
        """`f(*args)`, and its tangent."""
        self._require("reverse")
        args = tuple(args)
        inputs = Leaves.of(args)
        value, pull = self._pullback(lambda xs: f(*xs), args)
        outputs = Leaves.of(value)
        direction = inputs.read_direction(tuple(tangents), "tangents")

        def slope(seeds: Parts, size: int | None) -> Parts:
            pairs = zip(pull(seeds), direction, strict=True)
            terms = [np.real(np.vdot(g, t)) for g, t in pairs if g is not None and t is not None]
            return [as_array(sum(terms, 0.0))]

        return value, outputs.tangent(dense.gradient_of(slope, outputs.specs))

    def value_and_jacobian(self, f: Unary, x: object, /) -> tuple[Any, Any]:
        if self.mode == "forward":
            return dense.by_columns(lambda seeds, _: self._push(f, x, seeds), x, chunk=1)
        value, pull = self._pullback(f, x)
        return value, dense.by_rows(lambda seeds, _: pull(seeds), value, x, chunk=1)

    def value_and_gradient(self, f: Unary, x: object, /) -> tuple[Any, Any]:
        if self.mode == "forward":
            value, gradient = self.value_and_jacobian(_scalar_valued(f), x)
            return real_scalar(value, f), gradient
        value, pull = self._pullback(f, x)
        seeds = [spec.dtype.type(1) for spec in Leaves.of(value).specs]
        return real_scalar(value, f), Leaves.of(x).tangent(pull(seeds))

    def value_and_derivative(self, f: Unary, x: object, /) -> tuple[Any, Any]:
        return self.value_and_jacobian(f, x)

    def jacobian(self, f: Unary, x: object, /) -> Any:
        return self.value_and_jacobian(f, x)[1]

    def gradient(self, f: Unary, x: object, /) -> Any:
        return self.value_and_gradient(f, x)[1]

    def derivative(self, f: Unary, x: object, /) -> Any:
        return self.value_and_derivative(f, x)[1]

    def hessian(self, f: Unary, x: object, /) -> Any:
        with telling_once():  # both levels may meet the same NaN
            return self._outer().jacobian(lambda point: self.gradient(f, point), x)

    def hvp(self, f: Unary, x: object, v: object, /) -> Any:
        with telling_once():
            return self._outer()._along(lambda point: self.gradient(f, point), x, v)

    def fallback(self) -> Backend:
        """This backend with only its `vjp` or `jvp`, and the generic version of all the rest."""
        return _Fallback(self)

    def _outer(self) -> Backend:
        """What differentiates this backend's gradients."""
        return self

    def _imported(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """`f` as a NumPy function, if this backend takes those of another framework."""
        return f

    def _computes_in_numpy(self) -> bool:
        """Another backend may call `f` on plain values first, and then on its own arrays."""
        return self._uses_traces or self._takes_differences

    def _require(self, mode: str) -> None:
        if getattr(self, "mode", None) != mode:
            method = "vjp(f, *args)" if mode == "forward" else "jvp(f, args, tangents)"
            raise ArgumentError(
                f"{type(self).__name__} must implement {method}, or set mode = {mode!r} and "
                "implement the other product."
            )

    def _along(self, gradient: Unary, x: object, v: object) -> object:
        """A Hessian is symmetric, so either product with it will do."""
        inputs = Leaves.of(x)
        seeds = inputs.read_direction(v, "v")
        if self.mode == "forward":
            return inputs.tangent(self._push(gradient, x, seeds)[1])
        return inputs.tangent(self._pullback(gradient, x)[1](seeds))

    def _push(self, f: Unary, x: object, seeds: Parts) -> tuple[Any, Parts]:
        """`jvp` for containers, and with its result checked."""
        pieces = _Pieces(f, x, self._computes_in_numpy())
        args = tuple(pieces.inputs.values)
        tangents = tuple(
            Spec.of(arg).zeros() if seed is None else seed
            for arg, seed in zip(args, seeds, strict=True)
        )
        found = pieces.each(lambda piece: self.jvp(piece, args, tangents))
        parts = [self._fitted(tangent, value, "jvp") for value, tangent in found]
        return pieces.value([value for value, _ in found]), pieces.split(parts)

    def _pullback(self, f: Unary, x: object) -> tuple[Any, Callable[[Parts], Parts]]:
        """`vjp` for containers, and with its results checked."""
        if self.mode == "forward" and type(self).vjp is Backend.vjp:
            # The generic one takes containers itself, and must see the result's true dtypes.
            value, whole = self.vjp(f, x)
            outputs = Leaves.of(value)
            return value, lambda seeds: Leaves.of(whole(outputs.like(seeds))).values
        pieces = _Pieces(f, x, self._computes_in_numpy())
        args = pieces.inputs.values
        found = pieces.each(lambda piece: self.vjp(piece, *args))

        def pull(seeds: Parts) -> Parts:
            totals: Parts = [None] * len(args)
            for (_, pullback), seed in zip(found, pieces.joined(seeds), strict=True):
                if seed is None:
                    continue
                tangents = pullback(seed)
                if type(tangents) is not tuple or len(tangents) != len(args):
                    raise TangentError(
                        f"the pullback from {type(self).__name__}.vjp must return a tuple with a "
                        f"tangent for each of its {len(args)} arguments."
                    )
                for i, tangent in enumerate(tangents):
                    if (part := self._fitted(tangent, args[i], "vjp")) is not None:
                        totals[i] = part if totals[i] is None else totals[i] + part
            return totals

        return pieces.value([value for value, _ in found]), pull

    def _fitted(self, tangent: Array, value: Array, method: str) -> Array:
        if tangent is None:
            return None
        tangent, spec = as_array(tangent), Spec.of(as_array(value))
        if tangent.shape != spec.shape:
            raise TangentError(
                f"{type(self).__name__}.{method} gave a tangent of shape {tangent.shape} for a "
                f"value of shape {spec.shape}. They must be the same."
            )
        return project(tangent, spec.dtype)


class _Pieces(HoldsUsersValues):
    """`f` as functions from the float leaves of `x` to one float leaf of its result each.

    With `may_join`, leaves of one dtype are joined, so that one call serves them all.
    """

    def __init__(self, f: Unary, x: object, may_join: bool) -> None:
        self.f, self.inputs, self._may_join = f, Leaves.of(x), may_join
        self.leaves: list[Any] = []
        self.structure = LEAF
        self.positions: list[int] | None = None  # of the float leaves, known from the first call
        self._joins: list[Spec] = []  # the leaves, if they are joined

    def piece(self, number: int) -> Callable[..., Any]:
        def call(*args: Any) -> object:
            leaves, structure = flatten_data(self.f(self.inputs.replaced(args)))
            if self.positions is None:
                self.leaves, self.structure = leaves, structure
                self.positions = [i for i, leaf in enumerate(leaves) if _has_derivative(leaf)]
                if self._may_join:
                    self._joins = _joinable([leaves[i] for i in self.positions])
            if self._joins:
                return _ravelled([leaves[i] for i in self.positions])
            if not self.positions:
                return 0.0 * sum(args[:1])
            leaf = leaves[self.positions[number]]
            return as_array(leaf) if type(leaf) is np.ndarray else leaf

        call.__name__ = call.__qualname__ = name_of(self.f)
        return call

    def each(self, product: Callable[[Callable[..., Any]], Any]) -> list[Any]:
        """The product with each piece. Only the first call shows how many there are, if any."""
        first = product(self.piece(0))
        count = 1 if self._joins else len(self.positions or ())
        return [first, *[product(self.piece(number)) for number in range(1, count)]][:count]

    def joined(self, parts: Parts) -> Parts:
        """One for each piece, from one for each leaf."""
        if not self._joins:
            return parts
        pairs = zip(parts, self._joins, strict=True)
        return [_ravelled([spec.zeros() if part is None else part for part, spec in pairs])]

    def split(self, parts: Parts) -> Parts:
        """One for each leaf, from one for each piece."""
        if not self._joins or parts[0] is None:
            return parts * max(len(self._joins), 1)
        ends = np.cumsum([math.prod(spec.shape) for spec in self._joins]).tolist()
        return [
            np.copy(np.reshape(parts[0][start:end], spec.shape)) if spec.shape else parts[0][start]
            for start, end, spec in zip([0, *ends], ends, self._joins, strict=False)
        ]

    def value(self, floats: list[Any]) -> Any:
        leaves = list(self.leaves)
        for position, value in zip(self.positions or (), self.split(floats), strict=True):
            leaves[position] = as_array(value)
        return self.structure.build(leaves)


def _joinable(leaves: list[Any]) -> list[Spec]:
    if len(leaves) < 2 or not all(map(is_inexact, leaves)):
        return []
    specs = [Spec.of(as_array(leaf)) for leaf in leaves]
    return specs if len({spec.dtype for spec in specs}) == 1 else []


def _ravelled(leaves: list[Any]) -> Array:
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def _has_derivative(leaf: object) -> bool:
    """Also true of object arrays, and of the arrays of another framework."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "fcO"
    return not isinstance(leaf, (int, str, bytes, type(None)))


def _scalar_valued(f: Unary) -> Unary:
    def checked(x: object) -> object:
        value = f(x)
        if flatten_data(value)[1] is not LEAF or getattr(value, "shape", ()) != () or value is None:
            real_scalar(value, f)  # raises, before a whole Jacobian is computed
        return value

    return checked


def _real_vector(value: object, specs: list[Spec]) -> Array:
    """The real coordinates of a value. ComplexStep makes real leaves complex, so `specs` decide."""
    floats = zip(Leaves.of(map_leaves(unbox_objects, value)).values, specs, strict=True)
    parts = [[y.real, y.imag] if spec.dtype.kind == "c" else [y] for y, spec in floats]
    return np.concatenate([np.zeros(0, np.float16), *[np.ravel(p) for two in parts for p in two]])


class _Fallback(Backend):
    def __init__(self, original: Backend) -> None:
        self.mode, self._original = original.mode, original
        product = "vjp" if self.mode == "reverse" else "jvp"
        setattr(self, product, getattr(original, product))

    def _outer(self) -> Backend:
        outer = self._original._outer()
        return self if outer is self._original else outer.fallback()

    def _imported(self, f: Callable[..., Any]) -> Callable[..., Any]:
        return self._original._imported(f)

    def _computes_in_numpy(self) -> bool:
        return self._original._computes_in_numpy()

    def __repr__(self) -> str:
        return f"{self._original!r}.fallback()"
