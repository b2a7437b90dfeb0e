"""A user's pullback or pushforward as a linear map, applied forwards or transposed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradrules.callstack import user_site
from gradrules.core import builtin
from gradrules.core.levels import Fence, concrete, unrecorded
from gradrules.core.operation import operation
from gradrules.core.tangents import Spec, project
from gradrules.core.values import Handle, Plain
from gradrules.custom.foreign import FAILED, attempt
from gradrules.custom.rule import Rule
from gradrules.errors import NoRuleError, Notice
from gradrules.traces.transpose import transpose

MAX_BASIS = 4096
_MANY_CALLS = 100
_told: weakref.WeakSet[Rule] = weakref.WeakSet()  # the rules whose cost has been warned of
is_checking = ContextVar("is_checking", default=False)  # `check_rule` tries both modes unasked


class LinearMap(Handle):
    """From a list of `sources` to a list of `targets`. None is zero, or has no derivative."""

    _matrix: Any = None

    @property
    def sources(self) -> Sequence[Spec | None]:
        raise NotImplementedError

    @property
    def targets(self) -> Sequence[Spec | None]:
        raise NotImplementedError

    def __call__(self, parts: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def origin(self) -> tuple[Rule, str]:
        """The rule that returned it, and the user's line that called the rule."""
        raise NotImplementedError

    def transposed_by_tracing(self, parts: Sequence[Any]) -> list[Any]:
        # A random point, since code may branch at zero.
        result, surely_linear = transpose(self, self._random(0), parts)
        if not surely_linear:
            self.check_transposable()
        return result

    def check_transposable(self) -> None:
        """A map can be linear and still hide from the tape, by rounding or by `stop_gradient`."""
        self.check_linear()
        v = self._random(0)
        u = np.random.default_rng(2).normal(size=real_size(self.targets))
        with unrecorded():
            pulled, pushed = transpose(self, v, from_vector(u, self.targets))[0], self(v)
        terms = np.append(
            u * as_vector(list(map(concrete, pushed)), self.targets),
            -as_vector(v, self.sources) * as_vector(list(map(concrete, pulled)), self.sources),
        )
        if abs(terms.sum()) > 1e-4 * np.sqrt(np.sum(terms**2)):
            raise NoRuleError(f"{self.describe()} has a step through which no derivative passes.")

    def transposed(self, parts: Sequence[Any]) -> list[Any]:
        """On plain values: by tracing if that works, else from basis vectors."""
        if self._matrix is None:
            causes: list[Exception] = []
            result = attempt(lambda: self.transposed_by_tracing(parts), causes=causes)
            if result is not FAILED:
                return result
            self.check_linear()
            self._matrix = self._from_basis(causes)
        vector = as_vector(parts, self.targets)
        used = vector != 0
        return from_vector(self._matrix[:, used] @ vector[used], self.sources)

    def _from_basis(self, causes: list[Exception]) -> Plain:
        size = real_size(self.sources)
        if size > MAX_BASIS:
            raise NoRuleError(
                f"{self.describe()} cannot be traced, so the other mode would need a call for each "
                f"of {size} elements, and the limit is {MAX_BASIS}. Declare a rule for that mode "
                "as well, or write this one in NumPy."
            ) from (causes[0] if causes else None)
        if size > _MANY_CALLS:
            self._tell_cost(size)
        matrix = np.empty((size, real_size(self.targets)))
        for i in range(size):
            unit = np.zeros(size)
            unit[i] = 1
            matrix[i] = as_vector(self(from_vector(unit, self.sources)), self.targets)
        return matrix

    def _tell_cost(self, calls: int) -> None:
        """Once for each rule. The result is right, so this is no `DerivativeWarning`."""
        rule, line = self.origin()
        if rule in _told or is_checking.get():
            return
        _told.add(rule)
        if rule.kind == "forward":
            mode, other, forms = "reverse", "pullback", ("@library.rrule(f)", "@gr.grad(of=f)")
        else:
            mode, other = "forward", "pushforward"
            forms = "@library.frule(f)", '@gr.grad(of=f, mode="forward")'
        message = (
            f"at {line}, {mode} mode needs {calls} calls of {self.describe()}, one for each "
            "element, because it cannot be traced. The result is right, but slow. To need one "
            f"call, declare a {other} as well, with {forms[not rule.takes_function]}."
        )
        Notice(message, user_site(), RuntimeWarning).issue()

    def _random(self, seed: int, scale: float = 1.0) -> list[Any]:
        vector = np.random.default_rng(seed).normal(size=real_size(self.sources))
        return from_vector(scale * vector, self.sources)

    def check_linear(self) -> None:
        """Additivity, and scaling by a factor so large that any clipping shows."""
        specs = [spec for spec in (*self.sources, *self.targets) if spec is not None]
        precision = max((float(np.finfo(spec.dtype).eps) for spec in specs), default=0.0)
        factor = -(2.0 ** (100 if precision < 1e-10 else 40 if precision < 1e-5 else 6))
        a, b = self._random(0), self._random(1)
        both = [None if x is None else x + y for x, y in zip(a, b, strict=True)]
        with unrecorded(), np.errstate(all="ignore"):
            fa, fb, fsum, fscaled = (
                as_vector(list(map(concrete, self(point))), self.targets)
                for point in (a, b, both, self._random(0, factor))
            )
            errors = np.fmax(abs(fsum - fa - fb), abs(fscaled / factor - fa))
            finite = np.isfinite(fa + fb) & np.isfinite(errors)
            scale = np.max(abs(fa) + abs(fb), where=finite, initial=0.0)
        if np.any(errors[finite] > max(1e-4, 100 * precision) * scale):
            raise NoRuleError(
                f"{self.describe()} is not linear in what it is given, so the other mode cannot be "
                "derived from it. Declare a rule for each mode, or use only this one."
            )


def real_size(specs: Sequence[Spec | None]) -> int:
    return sum(int(np.prod(s.shape)) * (1 + (s.dtype.kind == "c")) for s in specs if s is not None)


def as_vector(parts: Sequence[Any], specs: Sequence[Spec | None]) -> Plain:
    """Real coordinates, in which a conjugate transpose is a plain one."""
    pieces = [
        np.ravel(part).astype(complex if spec.dtype.kind == "c" else float).view(float)
        for part, spec in zip(dense(parts, specs), filter(None, specs), strict=True)
    ]
    return np.concatenate([np.zeros(0), *pieces])


def from_vector(vector: Plain, specs: Sequence[Spec | None]) -> list[Any]:
    parts: list[Any] = []
    start = 0
    for spec in specs:
        if spec is None:
            parts.append(None)
            continue
        piece = vector[start : (start := start + real_size([spec]))]
        piece = piece.view(complex) if spec.dtype.kind == "c" else piece
        parts.append(piece.astype(spec.dtype).reshape(spec.shape)[()])
    return parts


def dense(parts: Sequence[Any], specs: Sequence[Spec | None]) -> list[Any]:
    """The parts that have a spec, with real zeros."""
    return [
        spec.zeros() if part is None else project(part, spec.dtype)
        for part, spec in zip(parts, specs, strict=True)
        if spec is not None
    ]


def scattered(values: Sequence[Any], specs: Sequence[Spec | None]) -> list[Any]:
    """The inverse of `dense`."""
    remaining = iter(values)
    return [None if spec is None else next(remaining) for spec in specs]


def _ends(linear: Any, transposed: bool) -> tuple[Sequence[Spec | None], Sequence[Spec | None]]:
    linear = concrete(linear)
    return (linear.targets, linear.sources) if transposed else (linear.sources, linear.targets)


def _apply_map(linear: LinearMap, *values: object, transposed: bool) -> tuple[Any, ...]:
    sources, targets = _ends(linear, transposed)
    parts = scattered(values, sources)
    if not transposed:
        return tuple(dense(linear(parts), targets))
    # The rule closes only the traces above the tape that transposes it. A recorder below that would
    # take the primitives that it calls for steps of its own, with this call's values as constants.
    with Fence(linear.origin()[0].function, None):
        return tuple(dense(linear.transposed(parts), targets))


def _apply_map_rule(linear: object, *values: object, transposed: bool) -> tuple[Any, Any]:
    targets = list(filter(None, _ends(linear, transposed)[1]))

    def pullback(g: Sequence[Any]) -> tuple[Any, ...]:
        return None, *APPLY_MAP.bind(linear, *dense(g, targets), transposed=not transposed)

    return APPLY_MAP.bind(linear, *values, transposed=transposed), pullback


APPLY_MAP = operation(_apply_map)
builtin.grad(APPLY_MAP)(_apply_map_rule)


def apply_sealed(linear: object, parts: Sequence[Any], transposed: bool) -> list[Any]:
    """Apply a map that only takes plain values, to values that may be boxed."""
    sources, targets = _ends(linear, transposed)
    return scattered(APPLY_MAP.bind(linear, *dense(parts, sources), transposed=transposed), targets)
