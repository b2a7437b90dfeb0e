"""From a call's arguments to a program: which of them are inputs, and running the function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.scratch import Scratch
from gradrules.core.containers import COMMON_LEAVES, flatten, map_leaves
from gradrules.core.levels import Box, Fence, concrete, decide
from gradrules.core.operands import unbox_objects
from gradrules.core.values import Function
from gradrules.errors import ArgumentError
from gradrules.program.ir import axis_order
from gradrules.program.passes.pipeline import run_passes
from gradrules.program.program import Program
from gradrules.program.tracer import Tracer, VerbatimTracer

_ARRAY = np.ndarray


def read_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """What a trace depends on, and the inputs of its replay."""
    key: list[Any] = []
    inputs: list[Any] = []
    for arg in args:
        if type(arg) is _ARRAY and arg.dtype.kind == "f" and arg.dtype.isnative:
            key += arg.shape, arg.dtype
            inputs.append(arg)
        else:
            _read_argument(arg, key, inputs)
    for name, value in kwargs.items():
        key.append(name)
        _read_argument(value, key, inputs)
    return tuple(key), inputs


def _read_argument(argument: object, key: list[Any], inputs: list[Any]) -> None:
    leaves, structure = flatten(argument)
    if type(argument) not in COMMON_LEAVES:
        key.append(structure)
    for leaf in leaves:
        value = _input_of(leaf)
        if value is None:
            try:
                hash(leaf)
            except TypeError:
                raise ArgumentError(
                    f"a prepared function cannot take a {type(leaf).__name__}: an argument is a "
                    "float, a NumPy array of numbers, something hashable, or a container of these. "
                    "Convert it with np.asarray, or close over it."
                ) from None
            key.append((type(leaf), leaf))
        else:
            value = np.asarray(value)[()] if type(value) in (float, complex) else value
            key += type(leaf), value.shape, value.dtype
            inputs.append(value)


def _input_of(leaf: object) -> Any:
    """A leaf's value if it is an input, and None if it is static."""
    value = decide(leaf.buffer if type(leaf) is Scratch else leaf)
    if type(value) in (_ARRAY, np.memmap) and value.dtype.kind in "biufc":
        return np.asarray(value, value.dtype.newbyteorder("="))
    return value if type(value) in (float, complex) or isinstance(value, np.inexact) else None


def _as_traced(argument: object, tracer: Tracer) -> object:
    leaves, structure = flatten(argument)
    traced = list(leaves)
    for i, leaf in enumerate(leaves):
        value = _input_of(leaf)
        if value is None:
            continue
        if type(value) is _ARRAY:
            value = value.copy("K")
            value.setflags(write=type(leaf) is Scratch)
        traced[i] = tracer.input(value)
        if type(leaf) is Scratch:
            traced[i]._scratch = True
    unchanged = all(new is old for new, old in zip(traced, leaves, strict=True))
    return argument if unchanged else structure.build(traced)


def record(
    tracer: Tracer, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Program, Any]:
    args = tuple([_as_traced(arg, tracer) for arg in args])
    kwargs = {name: _as_traced(value, tracer) for name, value in kwargs.items()}
    leaves, structure = flatten((args, dict(sorted(kwargs.items()))))
    refs = [leaf._node if isinstance(leaf, Box) else leaf for leaf in leaves]
    orders = {x._node: axis_order(x._value) for x in leaves if isinstance(x, Box)}
    result = map_leaves(unbox_objects, function(*args, **kwargs))
    block = tracer.finish(result)
    parameters = refs, structure, orders if tracer.layout_matters else {}
    return Program(block.inputs, block.steps, block.outputs, block.structure, parameters), result


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """The operations of one call, as a program for arguments of the same shapes and dtypes."""
    if not callable(function):
        raise ArgumentError(f"trace takes a function, not {function!r}.")
    args, kwargs = map_leaves(lambda leaf: concrete(unbox_objects(leaf)), (args, kwargs))
    read_arguments(args, kwargs)  # refuses what is neither an input nor static
    # A tracked value of its closure would become a constant, and lose its derivative.
    with Fence(function, None), VerbatimTracer() as tracer:
        return run_passes(record(tracer, function, args, kwargs)[0], ())
