"""Fitting the `in_axes` and `out_axes` of `vmap` to containers, and moving those axes."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from gradrules.callstack import user_site
from gradrules.core.containers import LEAF, Structure, flatten_data, open_level
from gradrules.core.forms import is_sparse
from gradrules.core.levels import concrete, is_tracked
from gradrules.core.operands import as_array, is_number, shape_of, unbox_objects
from gradrules.core.snapshots import own_copy
from gradrules.core.stopping import stop_gradient
from gradrules.errors import ArgumentError, count
from gradrules.traces.kinks import hand_down
from gradrules.traces.ties import Topic

Stack = Any  # an array or a box, with the members along its first axis


class Part(NamedTuple):
    """A leaf with its axis, or anything at all with None."""

    value: Any
    axis: int | None
    path: str

    def axis_among(self, ndim: int, name: str) -> int:
        assert self.axis is not None
        if not -ndim <= self.axis < ndim:
            raise ArgumentError(
                f"{name} gives the axis {self.axis} for {self.path}, which has "
                f"{count(ndim, 'dimension')}. Give None for what is the same in every member."
            )
        return self.axis % ndim


def _is_axis(axes: object) -> bool:
    return axes is None or (isinstance(axes, numbers.Integral) and not isinstance(axes, bool))


def check_axes(axes: object, name: str) -> None:
    for axis in flatten_data(axes)[0]:
        if not _is_axis(axis):
            raise ArgumentError(
                f"{name} must be an int, None or a container of those, but it has {axis!r}."
            )


def with_axes(value: Any, axes: Any, name: str, path: str) -> tuple[list[Part], Structure]:
    """The parts of a value. `axes` is a container like it, in which a leaf stands for all below."""
    if axes is None or value is None:
        return [Part(value, None, path)], LEAF
    if is_sparse(value):
        raise ArgumentError(f"{path} is a sparse matrix, which vmap cannot map. Make it dense.")
    opened = open_level(value, as_data=True)
    if opened is None and _is_axis(axes):
        return [Part(value, int(axes), path)], LEAF
    if opened is None:
        raise ArgumentError(f"{name} has {axes!r} for {path}, which is no container. Give an int.")
    structure, children = opened[0]._replace(children=(LEAF,) * len(opened[1])), opened[1]
    each = [axes] * len(children) if _is_axis(axes) else _for_children(axes, structure)
    if each is None:
        raise ArgumentError(
            f"{name} has {axes!r} for {path}, which is {structure.described()}. Give an int or "
            "None for each part, in a container like that, or one for them all."
        )
    labelled = zip(children, each, structure.labels(), strict=True)
    found = [with_axes(child, axis, name, path + label) for child, axis, label in labelled]
    parts = [part for inside, _ in found for part in inside]
    return parts, structure._replace(children=tuple(inner for _, inner in found))


def _for_children(axes: object, structure: Structure) -> list[object] | None:
    opened = open_level(axes, as_data=True)
    if opened is None or len(opened[1]) != len(structure.children):
        return None
    keys, parts = opened[0].keys, opened[1]
    if keys is None:
        return parts if issubclass(structure.kind or object, (tuple, list)) else None
    if structure.keys is None or set(keys) != set(structure.keys):
        return None
    return [parts[keys.index(key)] for key in structure.keys]


def stack_of(part: Part) -> Stack:
    """A mapped argument, with its members along the first axis."""
    value = unbox_objects(part.value)
    array: Stack = as_array(value) if is_number(value) or hasattr(value, "__array__") else None
    if not is_number(array):
        raise ArgumentError(
            f"vmap maps arrays of numbers, but {part.path} is {part.value!r:.60}. Give None for it "
            "in in_axes. A keyword argument is always mapped: fix it with functools.partial."
        )
    axis = part.axis_among(len(shape_of(array)), "in_axes")
    return np.moveaxis(array, axis, 0) if axis else array


def _placed_leaf(part: Part, size: int) -> Any:
    stack = part.value
    if not is_number(stack):
        return stack
    if part.axis is not None:
        axis = part.axis_among(stack.ndim, "out_axes")
        stack = stack if size else stack[:0]
        return np.copy(np.moveaxis(stack, 0, axis) if axis else stack, order="C")
    plain = stop_gradient(stack)
    if not np.all((plain == plain[:1]) | (np.isnan(plain) & np.isnan(plain[:1]))):
        raise ArgumentError(
            f"out_axes has None for {part.path}, which differs between members. Give it an axis."
        )
    if is_tracked(stack):  # they may agree only at this point
        noise = np.finfo(stack.dtype).eps ** 0.57 * np.max(np.abs(concrete(plain)), initial=1e-3)
        everywhere = np.ones(stack.shape, bool)
        hand_down(Topic(user_site(), "unshared"), stack - stack[:1], everywhere, noise)
    return own_copy(stack[0])


def placed(part: Part, size: int) -> Any:
    """Part of a result, from stacks of `size` members, with those along its own axis."""
    leaves, structure = flatten_data(part.value)
    return structure.build(_placed_leaf(part._replace(value=leaf), size) for leaf in leaves)
