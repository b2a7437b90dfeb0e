"""What goes into an operator and what comes out: checks, copies and containers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays import objects
from gradrules.core.containers import (
    LEAF,
    Structure,
    flatten,
    flatten_data,
    holds,
    is_live,
)
from gradrules.core.forms import form_of, is_sparse
from gradrules.core.levels import (
    Box,
    Trace,
    concrete,
    is_object_array,
    recording_trace,
    this_thread,
)
from gradrules.core.operands import (
    as_array,
    dtype_of,
    is_inexact,
    is_number,
    shape_of,
    unbox_objects,
)
from gradrules.core.registering import Registered
from gradrules.core.snapshots import own_copy
from gradrules.core.tangents import NoTangent, Spec, ZeroTangent, project
from gradrules.core.transformed import HoldsUsersValues
from gradrules.core.values import Array, Function, Parts
from gradrules.errors import ArgumentError, EscapeError, TangentError, name_of


class Leaves(HoldsUsersValues):
    """A container of values. `values` are the float and complex ones, which have derivatives."""

    def __init__(self, leaves: list[Any], structure: Structure) -> None:
        self.leaves, self.structure = leaves, structure
        self._is_bare = structure is LEAF and _is_float(leaves[0])
        if self._is_bare:
            self.positions, self.values = [0], leaves
        else:
            self.positions = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
            self.values = [as_array(leaves[i]) for i in self.positions]

    @staticmethod
    def of(value: object) -> Leaves:
        """An object with no float in it stays whole, since it may be a log."""
        return Leaves(*flatten_data(value, _holds_floats))

    def opened(self, trace: Trace) -> Leaves:
        """Copies of the leaves, with the trace's boxes opened."""
        if self._is_bare:
            return Leaves([own_copy(trace.open(self.leaves[0]))], LEAF)
        return Leaves([own_copy(trace.open(leaf)) for leaf in self.leaves], self.structure)

    @property
    def specs(self) -> list[Spec]:
        return [Spec.of(value) for value in self.values]

    def replaced(self, values: Sequence[Any]) -> Any:
        """The container, with other `values`."""
        if self._is_bare:
            return values[0]
        pairs = zip(self.positions, values, strict=True)
        return self._build(list(self.leaves), [_in_place_of(self.leaves[i], v) for i, v in pairs])

    def like(self, parts: Sequence[Any]) -> Any:
        """The container with `parts` for the values, and None for the other leaves."""
        return self._build([None] * len(self.leaves), parts)

    def _build(self, leaves: list[Any], parts: Sequence[Any]) -> object:
        for position, part in zip(self.positions, parts, strict=True):
            leaves[position] = part
        return leaves[0] if self.structure is LEAF else self.structure.build(leaves)

    def tangent(self, parts: Sequence[Any], are_new: Sequence[bool] = ()) -> Any:
        """A result for the user, from tangents that may be None or, unless new, share memory."""
        if self._is_bare:
            return fresh(parts[0], self.values[0], *are_new)
        are_new = are_new or [False] * len(parts)
        return self.like([fresh(*row) for row in zip(parts, self.values, are_new, strict=True)])

    def read_direction(self, tangent: object, what: str) -> list[Any]:
        """`read_tangent`, for one that is to be pushed forward."""
        return self.read_tangent(tangent, what, is_direction=True)

    def read_tangent(self, tangent: object, what: str, is_direction: bool = False) -> list[Any]:
        """The parts of a user's tangent or cotangent for this container. None is zero."""
        leaves: list[Any] = []
        _match(tangent, self.structure, leaves, what, is_direction)
        parts = []
        for position, value in zip(self.positions, self.values, strict=True):
            part = leaves[position]
            if part is not None:
                part = as_array(part) if isinstance(part, (list, tuple)) else unbox_objects(part)
                if not is_number(part) or np.shape(part) != value.shape:
                    found = f"shape {np.shape(part)}" if is_number(part) else type(part).__name__
                    raise TangentError(
                        f"{self.structure.paths(what)[position]} must be a number or array of "
                        f"shape {value.shape}, like the value that it belongs to, but has {found}."
                    )
                part = project(as_array(part), dtype_of(value))
            parts.append(part)
        return parts


def floats(value: object) -> Parts:
    """The float and complex leaves of a container, as arrays."""
    return [as_array(leaf) for leaf in flatten_data(value)[0] if is_inexact(leaf)]


def _holds_floats(value: object) -> bool:
    return holds(value, lambda leaf: is_inexact(leaf) or is_live(leaf))


def own_copies(x: object) -> Any:
    """An argument, with copies of its arrays."""
    leaves, structure = flatten_data(x, _holds_floats)
    return structure.build(map(own_copy, leaves))


def _in_place_of(leaf: object, value: Array) -> Array:
    is_python = type(concrete(leaf)) is float or (isinstance(leaf, Box) and leaf._is_python)
    return value._as(python=True) if is_python and isinstance(value, Box) else value


def _is_float(leaf: object) -> bool:
    """A quick test for the usual leaves."""
    plain = leaf._value if isinstance(leaf, Box) and not leaf._is_python else leaf
    return type(plain) is np.float64 or (type(plain) is np.ndarray and plain.dtype.kind == "f")


def _match(
    tangent: object, structure: Structure, leaves: list[Any], path: str, is_direction: bool
) -> None:
    if tangent is None or type(tangent) in (ZeroTangent, NoTangent):
        leaves += [None] * structure.size()
    elif structure.kind is None:
        leaves.append(tangent)
    else:
        parts = structure.parts_of(tangent, is_direction)
        if parts is None:
            raise TangentError(
                f"{path} must be {structure.described()}, like the value that it belongs to."
            )
        for part, child, label in zip(parts, structure.children, structure.labels(), strict=True):
            _match(part, child, leaves, path + label, is_direction)


def fresh(part: Any, value: Any, is_new: bool = False) -> Array:
    """A tangent of `value` that is new, and an array or a number as `value` is."""
    if part is None:
        part = Spec.of(value).zeros()
    if isinstance(value, np.ndarray):
        if type(part) is not np.ndarray:
            return np.copy(part, order="C")
        return part if is_new and part.base is None and part.flags.c_contiguous else part.copy()
    return part[()] if isinstance(part, np.ndarray) else part


def as_input(argument: Any, name: str) -> object:
    """An argument to differentiate, with integers as floats and anything unfit refused."""
    if type(argument) is np.ndarray and argument.dtype.kind == "f" and argument.dtype.isnative:
        return argument
    if is_sparse(argument) and argument.dtype.kind in "iu":
        argument = argument.astype(float)
    if (recorder := recording_trace()) is not None:
        argument = recorder.read_through(argument)
    leaves, structure = flatten_data(argument, _holds_floats)
    for i, leaf in enumerate(leaves):
        leaf = leaves[i] = unbox_objects(leaf)
        if isinstance(leaf, Box):
            if leaf._trace.closed is not None:
                leaf = leaves[i] = leaf._trace.release(leaf)
        elif base := _registered_base(type(leaf)):
            raise ArgumentError(
                f"{structure.paths(name)[i]} is a {type(leaf).__name__}, and only its base "
                f"{base.__name__} is registered. Call gr.register_container for the subclass too."
            )
        elif hasattr(leaf, "__array__") and not isinstance(leaf, np.generic):
            if type(leaf) not in (np.ndarray, np.memmap):
                raise ArgumentError(
                    f"{structure.paths(name)[i]} is a {type(leaf).__name__}, which does not "
                    "compute as a NumPy array does. Pass np.asarray of it."
                )
            leaves[i] = np.asarray(leaf, leaf.dtype.newbyteorder("="))
    if structure is not LEAF:
        return structure.build(leaves)
    (leaf,) = leaves
    if not is_number(leaf) or dtype_of(leaf).kind == "b":
        kind = f"an array of {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"{leaf!r}"
        raise ArgumentError(
            f"{name} cannot be differentiated: it is {kind}, a "
            f"{concrete(leaf).__class__.__name__}. Pass a float, an array of floats or a container "
            "of them, or choose another argument with argnums=. A class of your own needs "
            "gr.register_container, and no container may contain itself."
        )
    if is_inexact(leaf):
        return leaf
    return float(leaf) if type(leaf) is int else as_array(leaf).astype(float)


def _registered_base(kind: type) -> type | None:
    return next((base for base in kind.__mro__[1:] if type(form_of(base)) is Registered), None)


def as_output(result: object, function: Function) -> Leaves:
    """A function's result, taken apart. What could hide a tracked value is refused."""
    if this_thread.traces and this_thread.traces[-1].made_object_arrays:
        objects.check_result(result, function)
    if isinstance(result, Box) and result._trace.closed is None:
        return Leaves([result], LEAF)
    if (recorder := recording_trace()) is not None:
        result = recorder.read_through(result)
    leaves, structure = flatten_data(result)
    for i, leaf in enumerate(leaves):
        if type(leaf) is np.ndarray and leaf.dtype.kind == "O":
            leaf = leaves[i] = as_array(leaf)
        if isinstance(leaf, Box):
            if leaf._trace.closed is not None:
                raise EscapeError(str(leaf._trace.closed))
        elif not is_number(leaf) and leaf is not None and not isinstance(leaf, (str, bytes)):
            raise ArgumentError(
                f"{structure.paths(f'the result of {name_of(function)}')[i]} is a "
                f"{type(leaf).__name__}, which has no derivative. Return numbers and arrays, in "
                "tuples, lists, dicts or dataclasses, or call gr.register_container for its class."
            )
    return Leaves(leaves, structure)


def untracked(value: object, trace: Trace) -> object:
    """A copy of a container with the trace's boxes opened."""
    leaves, structure = flatten(value, lambda x: holds(x, lambda leaf: _is_of(trace, leaf)))
    opened = [trace.open(unbox_objects(leaf)) for leaf in leaves]
    return structure.build(x.copy("K") if isinstance(x, np.ndarray) else x for x in opened)


def _is_of(trace: Trace, leaf: Any) -> bool:
    return any(map(trace.owns, leaf.flat)) if is_object_array(leaf) else trace.owns(leaf)


def real_scalar(value: Any, f: Function) -> Any:
    if type(value) is np.float64:
        return value
    if is_number(value) and not shape_of(value) and dtype_of(value).kind in "fiu":
        return value[()] if isinstance(value, np.ndarray) else as_array(value)
    if flatten_data(value)[1] is not LEAF:
        found, fix = f"a {type(value).__name__}", "Pass has_aux=True if it returns (value, aux)"
    elif not is_number(value):
        found, fix = repr(value), "Return the value to differentiate"
    elif shape_of(value):
        found, fix = f"an array of shape {value.shape}", "Sum it, or use gr.jacobian or gr.vjp"
    else:
        found, fix = f"a {dtype_of(value)}", "Return a real number, such as its np.abs"
    raise ArgumentError(
        f"a gradient needs a real scalar, but {name_of(f)} returned {found}. {fix}."
    )
