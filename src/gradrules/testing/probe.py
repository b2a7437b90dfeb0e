"""A call as a function of its float leaves, and the users' rules that it reaches."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import concrete, is_tracked, this_thread
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.snapshots import own_copy
from gradrules.core.values import Function, Plain
from gradrules.operators.products import Parts


def plain(leaf: Any) -> Any:
    return own_copy(concrete(leaf))


def floats(value: object) -> Parts:
    return [as_array(leaf) for leaf in flatten(value)[0] if is_inexact(leaf)]


def vector(parts: Sequence[Any]) -> Any:
    """Real coordinates, in which a conjugate transpose is a plain one."""
    pieces = [np.ravel(p).astype(complex if np.iscomplexobj(p) else float) for p in parts]
    return np.concatenate([np.zeros(0), *[piece.view(float) for piece in pieces]])


def unvector(coordinates: Plain, like: Sequence[Any]) -> Parts:
    parts, start = [], 0
    for x in like:
        piece = coordinates[start : (start := start + vector([x]).size)].copy()
        piece = (piece.view(complex) if np.iscomplexobj(x) else piece).astype(x.dtype)
        parts.append(piece.reshape(x.shape) if isinstance(x, np.ndarray) else piece[0])
    return parts


def precision(parts: Sequence[Any]) -> float:
    return max([2.0**-52, *[float(np.finfo(part.dtype).eps) for part in parts]])


class Reached(NamedTuple):
    """One call of a user's rule, with plain copies of what it was given."""

    body: Any
    leaves: Parts
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tracked: list[bool]  # for each leaf of (callee, args, kwargs)
    callee: Any


def listen(log: list[Reached]) -> None:
    """Log the rules that the innermost operator calls from now on."""

    def listener(
        rules: Any, callee: Function, args: Sequence[Any], kwargs: dict[str, Any], call: Any
    ) -> None:
        def function(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (
                callee(*args, **kwargs) if rules.op.is_numpy else rules.call(args, kwargs, callee)
            )

        written = (callee, *args, *kwargs.values())
        tracked = [is_tracked(leaf) for leaf in flatten(written)[0]]
        callee, args, kwargs = map_leaves(plain, (callee, tuple(args), kwargs))
        leaves = list(map(plain, call.leaves))
        log.append(Reached(call.body, leaves, function, args, kwargs, tracked, callee))

    if this_thread.traces:
        this_thread.traces[-1].listener = listener


class Probe:
    """`point` holds the float leaves of a call, and `names` how its author would spell them."""

    def __init__(
        self, f: Any, args: Sequence[Any], kwargs: dict[str, Any], invoke: Any = None
    ) -> None:
        self.f, self.invoke, self.keywords = f, invoke, list(kwargs)
        self.given = [f, *args, *kwargs.values()]
        self.flat = [flatten(value) for value in self.given]
        if invoke is None and not dataclasses.is_dataclass(type(f)):
            self.flat[0] = [f], flatten(None)[1]
        labels = ["self", *_parameter_names(f, len(args)), *kwargs]
        paths = [p for (_, s), name in zip(self.flat, labels, strict=True) for p in s.paths(name)]
        self.leaves = [leaf for leaves, _ in self.flat for leaf in leaves]
        self.places = [i for i, leaf in enumerate(self.leaves) if is_inexact(leaf)]
        self.point = [plain(as_array(self.leaves[i])) for i in self.places]
        self.names = [paths[i] for i in self.places]
        first_keyword = sum(len(leaves) for leaves, _ in self.flat[: 1 + len(args)])
        self.is_keyword = [i >= first_keyword for i in self.places]

    def at(self, point: Parts) -> Probe:
        moved = copy.copy(self)
        moved.point = point
        return moved

    def __call__(self, changed: dict[int, Any]) -> Any:
        """The call on copies, with some float leaves replaced."""
        leaves = list(map(own_copy, self.leaves))
        for i, place in enumerate(self.places):
            value = own_copy(changed.get(i, self.point[i]))
            is_python = type(leaves[place]) in (float, complex) and isinstance(value, np.generic)
            leaves[place] = value.item() if is_python else value
        remaining = iter(leaves)
        values = []
        for given, (own, structure) in zip(self.given, self.flat, strict=True):
            rebuilt = structure.build(remaining)
            values.append(rebuilt if any(map(is_number, own)) else given)
        count = len(values) - len(self.keywords)
        kwargs = dict(zip(self.keywords, values[count:], strict=True))
        if self.invoke is not None:
            return self.invoke(*values[:count], **kwargs)
        return values[0](*values[1:count], **kwargs)

    def of(self, subset: Sequence[int], log: list[Reached] | None = None) -> Callable[..., Any]:
        """The call as a function of a list of some leaves."""

        def function(parts: Parts) -> object:
            if log is not None:
                listen(log)
            return self(dict(zip(subset, parts, strict=True)))

        return function


def _parameter_names(f: Function, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *[f"{rest}[{i}]" for i in range(count)]][:count]
