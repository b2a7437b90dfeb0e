"""A call as a function of its float leaves, and the users' rules that it reaches."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.arrays.loans import private_copy
from gradrules.core.containers import flatten, flatten_data, holds, map_leaves
from gradrules.core.levels import concrete, is_tracked, this_thread
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.snapshots import identical, own_copy
from gradrules.core.telling import gathering
from gradrules.core.values import Array, Function, Parts, Plain
from gradrules.operators.api import vjp


def plain(leaf: Any) -> Any:
    """A copy, which lies in memory as one that is lent to a rule does."""
    leaf = concrete(leaf)
    return private_copy(leaf) if type(leaf) is np.ndarray else own_copy(leaf)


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


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For a call that the user did not choose, and so should hear nothing of."""
    with warnings.catch_warnings(action="ignore"), gathering():
        yield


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
    """`point` holds the float leaves of a call, and `names` how its author would spell them.

    A *place* is a position among all its `leaves`. The final contents of the arrays at the places
    `written` are results too: a call then returns `(value, *contents)`.
    """

    def __init__(
        self, f: Any, args: Sequence[Any], kwargs: dict[str, Any], invoke: Any = None
    ) -> None:
        self.f, self.invoke, self.keywords = f, invoke, list(kwargs)
        self.given = [f, *args, *kwargs.values()]
        self.flat = [flatten_data(value, _holds_data) for value in self.given]
        if invoke is None and not dataclasses.is_dataclass(type(f)):
            self.flat[0] = [f], flatten(None)[1]
        labelled = zip(self.flat, ["self", *_parameter_names(f, len(args)), *kwargs], strict=True)
        self.paths = [path for (_, structure), name in labelled for path in structure.paths(name)]
        self.leaves = [leaf for leaves, _ in self.flat for leaf in leaves]
        self.places = [i for i, leaf in enumerate(self.leaves) if is_inexact(leaf)]
        self.point = [plain(as_array(self.leaves[i])) for i in self.places]
        self.names = [self.paths[i] for i in self.places]
        first_keyword = sum(len(leaves) for leaves, _ in self.flat[: 1 + len(args)])
        self.is_keyword = [i >= first_keyword for i in self.places]
        self.written: list[int] = []
        self._layouts: dict[int, Callable[[Array], Array]] = {}

    def at(self, point: Parts) -> Probe:
        moved = copy.copy(self)
        moved.point = point
        return moved

    def arranged(self, layouts: dict[int, Callable[[Array], Array]]) -> Probe:
        """The same call, with the arrays at some places put through a function first."""
        other = copy.copy(self)
        other._layouts = layouts
        return other

    def __call__(self, changed: dict[int, Any]) -> Any:
        """The call on copies, with some float leaves replaced."""
        leaves = self._copies(changed)
        value = self._call(leaves)
        return (value, *[leaves[place] for place in self.written]) if self.written else value

    def find_writes(self) -> list[int]:
        """The places of the arrays that the call writes into.

        Only a tracked array shows a write that changes nothing here, as `y += 0 * x` does.
        """
        found, everything = self._writes({}), range(len(self.point))

        def track(subset: Sequence[int]) -> bool:
            def function(parts: Parts) -> None:
                found.update(self._writes(dict(zip(subset, parts, strict=True))))

            try:
                with quietly():
                    vjp(function, [self.point[i] for i in subset])
            except Exception:  # a leaf must stay constant, or the check will meet this error too
                return False
            return True

        if not track(everything):
            for i in everything:
                track([i])
        return sorted(found)

    def _writes(self, changed: dict[int, Any]) -> set[int]:
        before, leaves = self._copies({}), self._copies(changed)
        self._call(leaves)
        arrays = [i for i, leaf in enumerate(before) if isinstance(leaf, np.ndarray)]
        return {i for i in arrays if _was_written(leaves[i], before[i])}

    def _copies(self, changed: dict[int, Any]) -> list[Any]:
        leaves = list(map(own_copy, self.leaves))
        tracked = next(filter(is_tracked, changed.values()), None)
        for i, place in enumerate(self.places):
            value, example = changed.get(i, self.point[i]), leaves[place]
            if type(example) in (float, complex) and isinstance(value, np.generic):
                value = value.item()
            elif isinstance(example, np.ndarray) and isinstance(value, np.ndarray):
                if place in self.written and tracked is not None and not is_tracked(value):
                    contents, value = value, np.zeros(value.shape, value.dtype, like=tracked)
                    value[...] = contents  # a plain array could not take what is written
                value = value.copy("F" if concrete(example).flags.fnc else "C")
            leaves[place] = own_copy(value)
        for place, arrange in self._layouts.items():
            leaves[place] = arrange(leaves[place])
        return leaves

    def _call(self, leaves: list[Any]) -> object:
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

    def result_paths(self, result: Any) -> list[str]:
        """What to call each leaf of a call's result."""
        paths = flatten_data(result[0] if self.written else result)[1].paths("value")
        return paths + [f"the final {self.paths[place]}" for place in self.written]

    def float_paths(self, result: object) -> list[str]:
        pairs = zip(self.result_paths(result), flatten_data(result)[0], strict=True)
        return [path for path, leaf in pairs if is_inexact(leaf)]

    def of(self, subset: Sequence[int], log: list[Reached] | None = None) -> Callable[..., Any]:
        """The call as a function of a list of some leaves."""

        def function(parts: Parts) -> object:
            if log is not None:
                listen(log)
            return self(dict(zip(subset, parts, strict=True)))

        return function


def _was_written(array: Any, before: Plain) -> bool:
    if is_tracked(array):
        return bool(array._version)
    return not identical(np.asarray(array), np.asarray(before))


def _holds_data(value: object) -> bool:
    """An object with no float and no array stays whole, since it may be a log."""
    return holds(value, lambda leaf: is_inexact(leaf) or isinstance(leaf, np.ndarray))


def _parameter_names(f: Function, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *[f"{rest}[{i}]" for i in range(count)]][:count]
