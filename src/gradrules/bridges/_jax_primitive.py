"""One JAX primitive for all flat functions. Its derivative, transpose and batch bind it again.

Operands have the leading axes `batch`, each of which may have length 1 instead.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from gradrules.bridges._batches import on_batch
from gradrules.bridges._common import ArrayFunction, ExportedCall, replaced
from gradrules.bridges._derivatives import NO_TICKET, LinearisedCall, RecordedCall, float_positions
from gradrules.callstack import frame_package, stack
from gradrules.core.operands import dtype_of, is_inexact
from gradrules.core.tangents import Spec
from gradrules.core.telling import tell
from gradrules.core.values import Plain, Shape
from gradrules.errors import ArgumentError, NoRuleError

ENABLE_X64 = 'Call jax.config.update("jax_enable_x64", True) first'


def is_narrowed(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" and jax.dtypes.canonicalize_dtype(dtype) != dtype


def check_integers(value: Plain, dtype: np.dtype[Any]) -> None:
    if dtype.kind in "iu" and value.dtype != dtype and np.any(value.astype(dtype) != value):
        raise ArgumentError(
            f"an integer does not fit {dtype}, because JAX's x64 mode is off. {ENABLE_X64}."
        )


def _check_rounded_arguments(name: str) -> None:
    """With x64 off, `jit` and `grad` round their arguments. Only their frames show what came in.

    Whoever passes them a single-precision array has chosen that precision.
    """
    given: list[Any] = []
    for frame in stack():
        is_entry = frame.f_back is not None and frame_package(frame.f_back) != "jax"
        if is_entry and frame_package(frame) == "jax":
            call = inspect.getargvalues(frame)
            given += [call.locals.get(part or "") for part in (call.varargs, call.keywords)]
    leaves = [x for x in jax.tree.leaves(given) if not isinstance(x, jax.core.Tracer)]
    dtypes = [x.dtype if isinstance(x, jax.Array) else dtype_of(x) for x in leaves if _is_data(x)]
    narrowed = [is_narrowed(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    if narrowed and all(narrowed):
        tell(
            f"JAX has rounded the arguments of {name} to single precision, because its x64 mode "
            "is off",
            f"{ENABLE_X64}, or pass float32 values.",
        )


def _is_data(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) or is_inexact(leaf)


def conjugated(values: Sequence[Any]) -> list[Any]:
    """JAX's cotangents are the conjugates of ours."""
    return [jnp.conj(value) if jnp.iscomplexobj(value) else value for value in values]


class Typed:
    """A flat function, and the specs of its outputs once they are known."""

    def __init__(self, flat: ArrayFunction, outputs: list[Spec] | None = None) -> None:
        self.flat, self.outputs = flat, outputs
        # An int has no derivative, so only a run can show that a guess of that type was wrong.
        self.must_run = False

    def __repr__(self) -> str:
        return self.flat.name

    def learn(self, specs: list[Spec]) -> list[Spec]:
        if narrowed := [spec.dtype for spec in specs if is_narrowed(spec.dtype)]:
            tell(
                f"the {narrowed[0]} result of {self} is rounded to single precision, because "
                "JAX's x64 mode is off",
                f"{ENABLE_X64}, or return float32 values.",
            )
        self.outputs = [Spec(s.shape, jax.dtypes.canonicalize_dtype(s.dtype)) for s in specs]
        return self.outputs

    def specs(self, inputs: list[Spec]) -> list[Spec]:
        """Where JAX has no values yet, the function is tried on made-up ones."""
        if self.outputs is not None:
            return self.outputs
        errors = []
        found: list[Spec] | None = None
        for point in _probes(inputs):
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    results = self.flat(*point)
            except Exception as error:
                errors.append(error)
                continue
            if found is None:
                found, integers = [*map(Spec.of, results)], _python_integers(results)
            elif len(results) == len(found):  # the 0 of `max(0, x)` is a float on another branch
                for i in integers.intersection(float_positions(results)):
                    found[i] = Spec(found[i].shape, dtype_of(results[i]))
                    integers.remove(i)
            if not integers:
                break
        if found is not None:
            own = found[:-1] if type(self.flat) is RecordedCall else found  # without the ticket
            self.must_run = any(spec.dtype.kind not in "fc" for spec in own)
            return self.learn(found)
        errors[0].add_note(
            f"gradrules: JAX needs the shapes of the result of {self} before it has values, and "
            "every made-up argument failed. Let it return NaN outside its domain, and make "
            "integers that decide shapes static."
        )
        raise errors[0]

    def run(self, values: Sequence[Any], batch: Shape) -> list[Any]:
        if 0 in batch:
            return [np.empty(batch + s.shape, s.dtype) for s in self.specs(_inner(values, batch))]
        results = [np.asarray(y) for y in on_batch(self.flat, values, batch)]
        specs = self.learn(_inner(results, batch)) if self.outputs is None else self.outputs
        found, expected = [y.shape for y in results], [batch + spec.shape for spec in specs]
        pairs = list(zip(results, specs, strict=False))
        if found != expected or not all(
            np.can_cast(y.dtype, s.dtype, "same_kind") for y, s in pairs
        ):
            raise ArgumentError(
                f"{self} returned {_inner(results, batch)}, but for other values {specs}. In "
                "JAX, shapes and dtypes must not depend on traced values: make those static, and "
                "write 0.0 for 0."
            )
        for y, spec in pairs:
            check_integers(y, spec.dtype)
        return [y.astype(spec.dtype) for y, spec in pairs]


def _python_integers(results: Sequence[object]) -> set[int]:
    return {i for i, result in enumerate(results) if type(result) is int}


def _probes(inputs: list[Spec]) -> Iterator[list[Any]]:
    """Points in common domains: positive, increasing, positive definite, normalised, negative."""

    def made_up(spec: Spec, scale: float, integer: int, normalised: bool) -> Any:
        if spec.dtype.kind not in "fc":
            return np.full(spec.shape, integer, spec.dtype)[()]
        size = int(np.prod(spec.shape))
        value = np.linspace(0.25, 0.75, size + 2)[1:-1].reshape(spec.shape)
        if value.ndim > 1 and spec.shape[-1] == spec.shape[-2]:
            value = (value + value.swapaxes(-1, -2)) / 2 + spec.shape[-1] * np.eye(spec.shape[-1])
        if normalised and value.ndim:
            value = value / value.sum(-1, keepdims=True)
        return np.asarray(scale * value, spec.dtype)[()]

    for scale, integer in ((1, 1), (1, 0), (5, 2), (100, 1), (0.01, 0), (-1, 1), (0, 0)):
        yield [made_up(spec, scale, integer, False) for spec in inputs]
    yield [made_up(spec, 1, 0, True) for spec in inputs]
    for step in (1, -1):  # for arguments that must be in order, such as bounds
        scales = range(1, len(inputs) + 1)[::step]
        yield [made_up(spec, k, 0, False) for spec, k in zip(inputs, scales, strict=True)]


def _inner(values: Sequence[Any], batch: Shape) -> list[Spec]:
    return [Spec(tuple(value.shape[len(batch) :]), np.dtype(value.dtype)) for value in values]


def _on_host(*operands: object, function: Typed, batch: Shape) -> list[Any]:
    return function.run([np.asarray(operand) for operand in operands], batch)


def _evaluate(*operands: object, **params: Any) -> list[Any]:
    return [jnp.asarray(result) for result in _on_host(*operands, **params)]


def _abstract(*operands: object, function: Typed, batch: Shape) -> tuple[list[Any], Any]:
    specs = function.specs(_inner(operands, batch))
    effects = _keeping_effects() if function.must_run else frozenset()
    return [jax.core.ShapedArray(batch + spec.shape, spec.dtype) for spec in specs], effects


@functools.cache
def _keeping_effects() -> Any:
    """Those of a debugging callback, which JAX keeps even where no result is used."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _lower(context: Any, *operands: object, **params: Any) -> Any:
    if params["function"] is _NOT_RECORDED:
        tickets = mlir.lower_fun(lambda: [jnp.full(params["batch"], NO_TICKET)])
        return tickets(context)
    # jax.pure_callback would first make JAX arrays of the operands, at several times the cost.
    results, _, _ = mlir.emit_python_callback(
        context,
        lambda *values: tuple(_on_host(*values, **params)),
        None,
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=params["function"].must_run,
    )
    return results


def _jvp(operands: Any, tangents: Any, *, function: Typed, batch: Shape) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    moving = [i for i in moving if jax.typeof(tangents[i]).dtype != jax.dtypes.float0]
    flat, recorded, ticket = function.flat, None, []
    # Tangents that have values are forward mode's, which has no use for a tape.
    if type(flat) is ExportedCall and any(isinstance(tangents[i], jax.core.Tracer) for i in moving):
        recorded = RecordedCall(flat, moving, is_reused=True)
        specs = None if function.outputs is None else [*function.outputs, Spec.of(NO_TICKET)]
        typed = Typed(recorded, specs)
        typed.must_run = function.must_run
        *outputs, last = _PRIMITIVE.bind(*operands, function=typed, batch=batch)
        ticket, recorded.is_reused = [last], isinstance(last, jax.core.Tracer)
    else:
        outputs = _PRIMITIVE.bind(*operands, function=function, batch=batch)
    floats = [i for i, y in enumerate(outputs) if moving and np.dtype(y.dtype).kind in "fc"]
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    if not floats:
        return outputs, zeros
    point = [*operands, *ticket]
    linear = LinearisedCall(flat, len(point), moving, pulls=False, chosen=floats, recorded=recorded)
    typed = Typed(linear, _inner([outputs[i] for i in floats], batch))
    found = _PRIMITIVE.bind(*point, *[tangents[i] for i in moving], function=typed, batch=batch)
    return outputs, replaced(zeros, floats, found)


def _transpose(cotangents: Any, *operands: Any, function: Typed, batch: Shape) -> list[Any]:
    flat = function.flat
    if not isinstance(flat, LinearisedCall) or any(
        map(ad.is_undefined_primal, operands[: flat.count])
    ):
        raise NoRuleError(f"{function} is not known to be linear. Transpose it with jax.vjp.")
    point, vectors = operands[: flat.count], operands[flat.count :]
    avals = [v.aval if ad.is_undefined_primal(v) else jax.typeof(v) for v in vectors]
    # A zero in place of an unused output's cotangent would give NaN at an infinite slope.
    given = [i for i, g in enumerate(cotangents) if flat.pulls or type(g) is not ad.Zero]
    if not given:
        return [None] * len(operands)
    typed = Typed(flat.transposed(given), _inner(avals, batch))
    seeds = conjugated([ad.instantiate_zeros(cotangents[i]) for i in given])
    found = conjugated(_PRIMITIVE.bind(*point, *seeds, function=typed, batch=batch))
    tangents: list[Any] = [None] * flat.count
    for vector, aval, tangent in zip(vectors, avals, found, strict=True):
        if axes := [axis for axis, n in enumerate(batch) if aval.shape[axis] != n]:
            tangent = jnp.sum(tangent, axes, keepdims=True)
        tangents.append(tangent if ad.is_undefined_primal(vector) else None)
    return tangents


def _without_unused(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """A tape is kept only where both the value and the ticket are needed."""
    count, function = len(equation.invars), equation.params["function"]
    if function.must_run:
        return [True] * count, equation
    if not any(used):
        return [False] * count, None
    if type(function.flat) is not RecordedCall or (used[-1] and any(used[:-1])):
        return [True] * count, equation
    if used[-1]:  # the derivative will run the function itself
        params = {**equation.params, "function": _NOT_RECORDED}
        return [False] * count, equation.replace(
            invars=[], outvars=equation.outvars[-1:], params=params
        )
    params = {**equation.params, "function": Typed(function.flat.base, function.outputs[:-1])}
    return [True] * count, equation.replace(outvars=equation.outvars[:-1], params=params)


class _NoTicket(ArrayFunction):
    name = "no ticket"

    def __call__(self, *values: object) -> list[Any]:
        return [NO_TICKET]


_NOT_RECORDED = Typed(_NoTicket(), [Spec.of(NO_TICKET)])


def _batch(operands: Any, axes: Any, *, function: Typed, batch: Shape) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    leading = [jnp.expand_dims(x, 0) if a is None else jnp.moveaxis(x, a, 0) for x, a in pairs]
    outputs = _PRIMITIVE.bind(*leading, function=function, batch=(size, *batch))
    return outputs, [0] * len(outputs)


def apply(flat: ArrayFunction, operands: Sequence[Any]) -> Any:
    if operands and is_narrowed(np.dtype(float)):
        _check_rounded_arguments(flat.name)
    bind = _PRIMITIVE.bind if operands else _evaluate
    return bind(*operands, function=Typed(flat), batch=())


_PRIMITIVE = Primitive("gradrules")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_evaluate)
_PRIMITIVE.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(_PRIMITIVE, _lower, cacheable=False)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
partial_eval.dce_rules[_PRIMITIVE] = _without_unused
