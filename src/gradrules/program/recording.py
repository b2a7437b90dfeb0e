"""From a call's arguments to a program: which of them are inputs, and running the function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.scratch import Scratch
from gradrules.core.containers import COMMON_LEAVES, flatten, map_leaves
from gradrules.core.layout import copy_in_layout
from gradrules.core.levels import Box, Fence, concrete, decide
from gradrules.core.operands import unbox_objects
from gradrules.core.registering import Static
from gradrules.errors import ArgumentError
from gradrules.program.ir import axis_order
from gradrules.program.outside.contents import is_followed_argument
from gradrules.program.passes.pipeline import run_passes
from gradrules.program.program import Program
from gradrules.program.tracer import Tracer, VerbatimTracer

_ARRAY, _FLOAT = np.ndarray, np.dtype(float)
_NUMPYS = {float: np.float64, complex: np.complex128}
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def read_arguments(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[Any], list[object]]:
    """What a trace depends on, the inputs of its replay, and the objects that it looks into."""
    key: list[Any] = []
    inputs: list[Any] = []
    objects: list[object] = []
    for arg in args:
        if type(arg) is _ARRAY and arg.dtype is _FLOAT:
            key.append(arg.shape)
            inputs.append(arg)
        else:
            _read_argument(arg, key, inputs, objects)
    for name in kwargs:
        key.append(name)
        _read_argument(kwargs[name], key, inputs, objects)
    if (count := len(inputs)) > 1:
        if inputs[0] is inputs[1] if count == 2 else len(set(map(id, inputs))) < count:
            key += _repeats(inputs)
    return tuple(key), inputs, objects


def _repeats(inputs: Sequence[object]) -> list[tuple[int, int]]:
    """The arrays that are given a second time, each with its first position."""
    first: dict[int, int] = {}
    arrays = [(i, first.setdefault(id(x), i)) for i, x in enumerate(inputs) if type(x) is _ARRAY]
    return [pair for pair in arrays if pair[0] != pair[1]]


def _read_argument(
    argument: object, key: list[Any], inputs: list[Any], objects: list[object]
) -> None:
    leaves, structure = flatten(argument)
    if type(argument) not in COMMON_LEAVES:
        key.append(structure)
        objects += [
            x
            for node in structure.nodes()
            if type(node.static) is Static
            for x in node.static.objects()
        ]
    for leaf in leaves:
        value = _input_of(leaf)
        if value is not None:
            value = _NUMPYS[type(value)](value) if type(value) in _NUMPYS else value
            is_usual = type(leaf) is _ARRAY and value.dtype == _FLOAT
            key += [value.shape] if is_usual else (type(leaf), value.shape, value.dtype)
            inputs.append(value)
        elif type(leaf) in COMMON_LEAVES and type(leaf) not in (slice, _ARRAY):
            key.append((type(leaf), leaf))
        elif is_followed_argument(leaf):
            key.append(type(leaf))
            objects.append(leaf)
        else:
            try:
                hash(leaf)
            except TypeError:
                raise ArgumentError(
                    f"a prepared function cannot take a {type(leaf).__name__}: an argument is a "
                    "float, a NumPy array of numbers, an object, something hashable, or a "
                    "container of these. Convert it with np.asarray, or close over it."
                ) from None
            key.append((type(leaf), leaf))
            objects.append(leaf)


def _input_of(leaf: object) -> Any:
    """A leaf's value if it is an input, and None if it is static."""
    value = decide(leaf.buffer.view() if type(leaf) is Scratch else leaf)  # each is its own copy
    if type(value) in (_ARRAY, np.memmap) and value.dtype.kind in "biufc":
        is_fit = type(value) is _ARRAY and value.dtype.isnative
        return value if is_fit else np.asarray(value, value.dtype.newbyteorder("="))
    return value if type(value) in (float, complex) or isinstance(value, np.inexact) else None


def as_traced(
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tracer: Tracer,
    shown: Callable[[object], object] | None = None,
) -> Arguments:
    """The arguments, with their inputs boxed.

    `shown` gives what stands for any other leaf. With it, an array that is given twice is one box.
    """
    boxes: dict[int, object] = {}

    def traced(leaf: object) -> object:
        if (value := _input_of(leaf)) is None:
            return leaf if shown is None else shown(leaf)
        is_shared = shown is not None and value is leaf and type(leaf) is _ARRAY
        if type(value) is _ARRAY:
            value = copy_in_layout(value)
            value.setflags(write=type(leaf) is Scratch)
        box = tracer.input(value)
        if type(leaf) is Scratch:
            box._scratch = True
        return boxes.setdefault(id(leaf), box) if is_shared else box

    def whole(argument: object) -> object:
        leaves, structure = flatten(argument)
        new = list(map(traced, leaves))
        is_same = all(a is b for a, b in zip(new, leaves, strict=True))
        return argument if is_same else structure.build(new)

    return tuple(map(whole, args)), {name: whole(value) for name, value in kwargs.items()}


def parameters_of(arguments: Arguments) -> tuple[list[object], object, dict[object, list[int]]]:
    """`Block.parameters`, from before the function can assign into its containers."""
    leaves, structure = flatten((arguments[0], dict(sorted(arguments[1].items()))))
    refs = [leaf._node if isinstance(leaf, Box) else leaf for leaf in leaves]
    return refs, structure, {x._node: axis_order(x._value) for x in leaves if isinstance(x, Box)}


def as_program(tracer: Tracer, result: object, parameters: Sequence[object]) -> Program:
    block = tracer.finish(result)
    parameters = parameters if tracer.layout_matters else (*parameters[:2], {})
    return Program(block.inputs, block.steps, block.outputs, block.structure, parameters)


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """The operations of one call, as a program for arguments of the same shapes and dtypes."""
    if not callable(function):
        raise ArgumentError(f"trace takes a function, not {function!r}.")
    args, kwargs = map_leaves(lambda leaf: concrete(unbox_objects(leaf)), (args, kwargs))
    read_arguments(args, kwargs)  # refuses what is neither an input nor static
    # A tracked value of its closure would become a constant, and lose its derivative.
    with Fence(function, None), VerbatimTracer() as tracer:
        parameters = parameters_of(traced := as_traced(args, kwargs, tracer))
        result = map_leaves(unbox_objects, function(*traced[0], **traced[1]))
        return run_passes(as_program(tracer, result, parameters), ())
