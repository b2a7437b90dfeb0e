"""The backends that use rules: the tape, duals, and their combinations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradrules.core.values import Parts
from gradrules.errors import ArgumentError
from gradrules.operators import dense
from gradrules.operators.arguments import Leaves, real_scalar
from gradrules.operators.backend import Backend, Pullback
from gradrules.operators.products import Recording, Unary, push
from gradrules.operators.reruns import repeated, telling_once
from gradrules.operators.sizing import FirstRun

IN_CHUNKS = "for the rest of its derivatives"


class _Native(Backend):
    """A backend on our own traces, whose products take containers as they are."""

    _uses_traces = True

    def jvp(self, f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any], /) -> Any:
        seeds = Leaves.of(tuple(args)).read_direction(tuple(tangents), "tangents")
        value, parts = self._push(lambda xs: f(*xs), tuple(args), seeds)
        return value, Leaves.of(value).tangent(parts)

    def _push(self, f: Unary, x: object, seeds: Parts) -> tuple[Any, Parts]:
        return push(f, x, seeds)


@dataclass(frozen=True)
class Reverse(_Native):
    """Reverse mode, on a tape. One pass serves any number of inputs."""

    mode = "reverse"

    def vjp(self, f: Callable[..., Any], /, *args: Any) -> tuple[Any, Pullback]:
        return pullback_of(self, lambda xs: f(*xs), args)

    def _pullback(self, f: Unary, x: object) -> tuple[Any, Callable[[Parts], Parts]]:
        recording = Recording(f, x)
        return recording.value, recording.pull

    def _push(self, f: Unary, x: object, seeds: Parts) -> tuple[Any, Parts]:
        recording = Recording(f, x)
        return recording.value, recording.push(seeds)

    def value_and_gradient(self, f: Unary, x: Any, /) -> tuple[Any, Any]:
        recording = Recording(f, x, once=True)
        try:
            value = real_scalar(recording.value, f)
            seeds = [value.dtype.type(1)] * len(recording.outputs.values)
            return value, recording.gradient(seeds)
        finally:
            recording.tape.clear()

    def value_and_jacobian(self, f: Unary, x: Any, /) -> tuple[Any, Any]:
        recording = Recording(f, x)
        return _from_tape(recording, x, chunk_on(recording))


def chunk_on(recording: Recording) -> int:
    shapes = [getattr(entry, "shape", ()) for entry in recording.tape.entries]
    largest = max(map(math.prod, shapes), default=1)
    return dense.chunk_for(largest + dense.coordinates(recording.inputs.specs))


def _from_tape(
    recording: Recording, x: object, chunk: int, forward: bool = False
) -> tuple[Any, Any]:
    value = recording.value
    with telling_once():
        if forward:
            return dense.by_columns(lambda *seeds: (value, recording.push(*seeds)), x, chunk)
        pull = functools.partial(recording.pull, zeros_drop=True)
        return value, dense.by_rows(pull, value, x, chunk)


@dataclass(frozen=True)
class Forward(_Native):
    """Forward mode, with no tape. Each pass carries `chunk` tangents; by default, all that fit."""

    chunk: int | None = None
    mode = "forward"

    def __post_init__(self) -> None:
        if self.chunk is not None and not (hasattr(self.chunk, "__index__") and self.chunk > 0):
            raise ArgumentError(f"chunk must be a positive int or None, not {self.chunk!r}.")

    def value_and_jacobian(self, f: Unary, x: Any, /) -> tuple[Any, Any]:
        columns = dense.coordinates(Leaves.of(x).specs)
        chunk = self.chunk or dense.chunk_for(columns)
        if columns <= chunk:
            return dense.by_columns(functools.partial(push, f, x), x, chunk)
        with repeated(f, x, IN_CHUNKS) as again:
            return dense.by_columns(functools.partial(push, again, x), x, chunk)


@dataclass(frozen=True)
class SecondOrder(Backend):
    """`outer` differentiates the gradient from `inner`, which also serves for first derivatives."""

    outer: Backend
    inner: Backend

    def __post_init__(self) -> None:
        check_backend_type(self.outer)
        object.__setattr__(self, "mode", check_backend_type(self.inner).mode)
        object.__setattr__(
            self, "_uses_traces", self.outer._uses_traces and self.inner._uses_traces
        )
        by_values = self.outer._takes_differences or self.inner._takes_differences
        object.__setattr__(self, "_takes_differences", by_values)
        for name in FIRST_ORDER:
            object.__setattr__(self, name, getattr(self.inner, name))

    def _outer(self) -> Backend:
        # A gradient is a NumPy function, which another framework cannot follow itself.
        gradient = self.inner.gradient
        return self.outer if self.outer._imported(gradient) is gradient else self.outer._outer()

    def fallback(self) -> Backend:
        return SecondOrder(self.outer.fallback(), self.inner.fallback())


FIRST_ORDER = (
    *("vjp", "jvp", "_push", "_pullback", "gradient", "jacobian", "derivative"),
    *("value_and_gradient", "value_and_jacobian", "value_and_derivative", "_imported"),
)


class Automatic(Reverse):
    """What runs when no backend is given: the mode that needs the fewer passes."""

    _push = _Native._push

    def value_and_jacobian(self, f: Unary, x: Any, /) -> tuple[Any, Any]:
        columns = dense.coordinates(Leaves.of(x).specs)
        if columns <= 1:
            return Forward().value_and_jacobian(f, x)
        with repeated(f, x, IN_CHUNKS) as again:
            run = FirstRun(again, x)
            if run.recording is not None:
                return _from_tape(run.recording, x, run.chunk, run.is_forward)
            backend = Forward(run.chunk) if run.is_forward else Reverse()
            return backend.value_and_jacobian(again, x)

    def _along(self, gradient: Unary, x: object, v: object) -> object:
        return Forward()._along(gradient, x, v)


def pullback_of(backend: Backend, f: Unary, x: tuple[Any, ...]) -> tuple[Any, Pullback]:
    """The value and the pullback as users get them, in containers."""
    value, pull = backend._pullback(f, x)
    inputs, outputs = Leaves.of(x), Leaves.of(value)

    def pullback(cotangent: object) -> Any:
        return inputs.tangent(pull(outputs.read_tangent(cotangent, "the cotangent")))

    return value, pullback


def check_backend_type(backend: object) -> Backend:
    if not isinstance(backend, Backend):
        raise ArgumentError(
            f"a backend is an instance of gr.Backend, such as gr.Forward(), not {backend!r}."
        )
    if getattr(backend, "mode", None) not in ("reverse", "forward"):
        raise ArgumentError(f'{type(backend).__name__} must set mode to "reverse" or "forward".')
    return backend
