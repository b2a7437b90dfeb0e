"""The options that NumPy's functions share, such as `out=`, reduced to a bare call and a write."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gradrules.arrays import labelled
from gradrules.arrays.views import write
from gradrules.core.containers import COMMON_LEAVES, map_leaves
from gradrules.core.levels import Box, concrete, decide, is_object_array, is_tracked, top_trace
from gradrules.core.numpy_signatures import signature_of
from gradrules.core.operands import as_array, as_operand, dtype_of, overrides_ufuncs, shape_of
from gradrules.core.operation import operation
from gradrules.core.values import Array, Function, Operand
from gradrules.errors import EscapeError, NoRuleError, name_of, overdub_advice


def into_plain() -> EscapeError:
    return EscapeError(
        "a tracked value was written into a plain array, so its derivative would be lost. "
        f"{overdub_advice()} Or write `y = y + t` instead of `y += t`, or make the array with "
        "np.zeros_like(x) or np.zeros(shape, like=x), where x is tracked."
    )


def call_function(
    function: Function, receiver: Box, args: Sequence[Any], kwargs: dict[str, Any]
) -> object:
    op = operation(function)
    if not op.is_numpy:
        # np.zeros(3, like=x): NumPy has taken `like` out of the call.
        return op.call(args, {**kwargs, "like": receiver})
    if not COMMON_LEAVES.issuperset(map(type, args)) and any(map(labelled.has_labels, args)):
        if function is np.clip or type(args[0]) is labelled.Labelled:
            return labelled.call_function(function, args, kwargs)
        args = [as_operand(arg) if labelled.has_labels(arg) else arg for arg in args]
    out = kwargs.pop("out", None) if kwargs else None
    if len(args) > (position := position_of_out(function)):
        out, args = args[position], (*args[:position], None, *args[position + 1 :])
    result = op.call(args, kwargs)
    if out is None:
        return result
    if shape_of(result) != out.shape:
        raise ValueError(f"a result of shape {shape_of(result)} does not fit out= of {out.shape}")
    return store(out, result)


@functools.cache
def position_of_out(function: Function) -> int:
    try:
        parameters = list(signature_of(function).parameters.values())
    except ValueError:  # it is in C, and private or refused
        return sys.maxsize
    found = [i for i, p in enumerate(parameters) if p.name == "out" and p.kind < p.VAR_POSITIONAL]
    return found[0] if found else sys.maxsize


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
) -> object:
    if not COMMON_LEAVES.issuperset(map(type, inputs)):
        if any(map(overrides_ufuncs, inputs)):
            return NotImplemented
        if method == "__call__" and any(map(labelled.has_labels, inputs)):
            return labelled.call_ufunc(ufunc, *inputs, **options)
    if options.get("out") is ...:  # an array, even if it has no axes
        del options["out"]
        return map_leaves(np.copy, call_ufunc(ufunc, method, inputs, options))
    if method != "__call__":
        return _call_method(ufunc, method, inputs, options)
    operands = [as_operand(value) for value in inputs]
    if not options:
        return operation(ufunc).call(operands, options)
    outs = options.pop("out", None) or (None,) * ufunc.nout
    where = options.pop("where", True)
    casting = options.pop("casting", "same_kind")
    options.pop("subok", None)  # there are no subclasses to keep
    if options.get("order") in ("K", None):
        options.pop("order", None)
    if (dtype := options.pop("dtype", None)) is not None or casting != "same_kind":
        operands = _cast(ufunc, operands, dtype, casting)
    order = options.pop("order", None)
    if "signature" in options:
        raise NoRuleError(f"{name_of(ufunc)} is not differentiated with signature=. Use dtype=.")
    if where is True:
        results = operation(ufunc).call(operands, options)
    else:
        where = as_array(where)
        with np.errstate(all="ignore"):  # NumPy does not compute the elements that are left out
            results = operation(ufunc).call(operands, options)
    stored = [
        _deliver(result, out, where, casting, order)
        for result, out in zip(results if ufunc.nout > 1 else (results,), outs, strict=True)
    ]
    return tuple(stored) if ufunc.nout > 1 else stored[0]


def _cast(ufunc: np.ufunc, operands: list[Any], dtype: DTypeLike, casting: Any) -> list[Any]:
    """The operands in the dtypes of the loop that NumPy would run."""
    given = [
        type(value) if type(value) in (int, float, complex) else dtype_of(value)
        for value in map(concrete, operands)
    ]
    wanted = [None] * ufunc.nin + [None if dtype is None else np.dtype(dtype)] * ufunc.nout
    loop = ufunc.resolve_dtypes(
        (*given, *[None] * ufunc.nout), signature=tuple(wanted), casting=casting
    )
    return [as_array(value).astype(to) for value, to in zip(operands, loop, strict=False)]


def _deliver(result: Array, out: Array | None, where: Operand, casting: str, order: Any) -> Any:
    if out is not None:
        return store(out, result, where, casting)
    if where is not True:
        result = np.where(where, result, result.dtype.type(0))  # NumPy leaves these unset
    return result if order is None or not result.shape else np.copy(result, order=order)


def _call_method(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
) -> Any:
    outs = options.pop("out", None)
    result = operation(getattr(ufunc, method)).call(inputs, options)
    if outs is None:
        return result
    pairs = zip(outs, result if ufunc.nout > 1 else (result,), strict=True)
    stored = [part if out is None else store(out, part, casting="unsafe") for out, part in pairs]
    return tuple(stored) if ufunc.nout > 1 else stored[0]


def store(out: Any, result: Any, where: Any = True, casting: Any = "same_kind") -> Any:
    """Honour `out=`."""
    if np.broadcast_shapes(shape_of(result), out.shape) != out.shape:
        raise ValueError(f"a result of shape {result.shape} does not fit out= of {out.shape}")
    if is_object_array(out):
        np.copyto(out, np.asarray(result, dtype=object), where=map_leaves(decide, where))
        return out
    if not np.can_cast(dtype_of(result), dtype_of(out), casting):
        raise TypeError(
            f"Cannot cast output from {dtype_of(result)!r} to {dtype_of(out)!r} with casting rule "
            f"{casting!r}"
        )
    if top_trace((out,)) is not None:
        write(out, ..., result if where is True else np.where(where, result, out))
    elif is_tracked(result):
        raise into_plain()
    else:
        np.copyto(out, decide(result), casting="unsafe", where=map_leaves(decide, where))
    return out
