"""`mutates=`: a function that writes into its arguments, seen as one that returns their contents.

Traces only meet that *pure* form, whose result is `(value, *final contents)`. The call that the
user wrote then assigns those contents, as `y[...] = final` would.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.arrays.loans import able_to_hold, is_array, overlaps, private_copy
from gradrules.arrays.views import write
from gradrules.core.containers import flatten, flatten_data, holds_live, map_data, map_leaves
from gradrules.core.levels import (
    Box,
    concrete,
    decide,
    is_object_array,
    is_tracked,
    recording_trace,
    top_trace,
)
from gradrules.core.operands import is_number
from gradrules.core.values import Function
from gradrules.errors import (
    ArgumentError,
    EscapeError,
    SignatureError,
    describe,
    name_of,
    overdub_advice,
)
from gradrules.signature import Signature

Mutates = str | int | Sequence[str | int]  # as a user gives it
Source = int | str | None  # a position or a keyword in a call; None if the default is used


class Mutated(NamedTuple):
    """A parameter that a function writes into. A compiled function's may lack a name or a place."""

    name: str | None
    position: int | None

    def __str__(self) -> str:
        return self.name or f"argument {self.position}"

    @property
    def key(self) -> object:
        """A function and its rule may give one position two names."""
        return self.name if self.position is None else self.position

    def source(self, count: int, keywords: Container[object]) -> Source:
        if self.position is not None and self.position < count:
            return self.position
        return self.name if self.name in keywords else None


def declared(mutates: Mutates, signature: Signature | None) -> tuple[Mutated, ...]:
    """The parameters that `mutates=` names in a signature."""
    items = [mutates] if isinstance(mutates, (str, int)) else mutates
    if not isinstance(items, (tuple, list)) or not all(type(item) in (str, int) for item in items):
        raise SignatureError(
            f"mutates= takes a parameter's name or position, or a tuple of them, not {mutates!r}."
        )
    found = tuple(_parameter(item, signature) for item in items)
    if len(set(found)) < len(found):
        raise SignatureError(f"mutates={mutates!r} names a parameter twice.")
    return found


def _parameter(item: str | int, signature: Signature | None) -> Mutated:
    if signature is None:
        return Mutated(item, None) if isinstance(item, str) else Mutated(None, item)
    names = [parameter.name for parameter in signature.positional]
    if isinstance(item, int):
        if 0 <= item < len(names):
            return Mutated(names[item], item)
        if item >= 0 and signature.variadic is not None:
            return Mutated(None, item)
    elif item in names:
        return Mutated(item, names.index(item))
    elif item in signature.keyword_only or (signature.variadic and not names):
        return Mutated(item, None)  # behind `*args`, a rule's signature will give its place
    raise SignatureError(
        f"mutates= names {item!r}, but the parameters of {describe(signature.function)} are "
        f"{', '.join([*names, *signature.keyword_only])}."
    )


def placed(mutated: Mutated, signatures: Iterable[Signature]) -> Mutated:
    """With the name or the position that it lacks, from the signature of a rule."""
    for signature in signatures:
        for position, parameter in enumerate(signature.positional):
            if mutated in (Mutated(parameter.name, None), Mutated(None, position)):
                return Mutated(parameter.name, position)
    return mutated


def given(sources: Iterable[Source], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [None if s is None else args[s] if isinstance(s, int) else kwargs[s] for s in sources]


def _token(index: int) -> str:
    """Stands in a pure result's value for one of the mutated arrays. It has no cotangent."""
    return f"<mutated array {index}>"


class Copies:
    """The arguments of a call, with private copies of the arrays that it mutates."""

    def __init__(
        self, sources: Sequence[Source], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        top = top_trace(flatten((self.args, kwargs))[0])

        def copy(leaf: object) -> object:
            return able_to_hold(top or recording_trace(), private_copy(leaf))

        for source in sources:
            if isinstance(source, int):
                self.args[source] = map_data(copy, args[source])
            elif source is not None:
                self.kwargs[source] = map_data(copy, kwargs[source])
        self._finals = given(sources, self.args, self.kwargs)
        self.leaves = flatten_data(self._finals)[0]

    def pure_result(self, function: Function, value: object) -> tuple[Any, ...]:
        """From the value that `function` returned for these arguments."""
        if list(map(id, flatten_data(self._finals)[0])) != list(map(id, self.leaves)):
            raise ArgumentError(
                f"{describe(function)} replaced an item of a container that it mutates. Write into "
                "its arrays in place, or return the new item."
            )
        tokens = {id(leaf): _token(i) for i, leaf in enumerate(self.leaves) if is_array(leaf)}

        def pure(part: object) -> object:
            for leaf in self.leaves if is_array(part) else ():
                if part is leaf or (is_array(leaf) and _is_view(part, leaf)):
                    if _placement(part) == _placement(leaf):
                        return tokens[id(leaf)]
                    raise ArgumentError(
                        f"{describe(function)} returns a view of an array that it mutates, which "
                        "the caller would get as a copy. Return that whole array, or a copy."
                    )
            return part

        return map_leaves(pure, value), *self._finals


def _is_view(part: Any, array: Any) -> bool:
    if isinstance(part, Box) and isinstance(array, Box):
        return part._root is array._root  # type: ignore[attr-defined]
    return overlaps(part, [array])


def _placement(array: object) -> object:
    plain = concrete(array)
    return plain.ctypes.data, plain.shape, plain.strides, plain.dtype


def call_on_copies(
    function: Function, sources: Sequence[Source], /, *args: object, **kwargs: object
) -> tuple[Any, ...]:
    """The pure form of the function itself."""
    copies = Copies(sources, args, kwargs)
    return copies.pure_result(function, function(*copies.args, **copies.kwargs))


def check_targets(
    function: Function, targets: dict[Mutated, Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Copies can stand for the arrays only if no write to one would show in another."""
    opened = set(map(id, targets.values()))
    everything = flatten_data(
        (*args, *kwargs.values()), lambda x: id(x) in opened or holds_live(x)
    )[0]
    for parameter, target in targets.items():
        for leaf in flatten_data(target)[0]:
            if is_object_array(leaf):
                raise ArgumentError(
                    f"{name_of(function)} cannot write into {parameter}, an object array such as "
                    "np.array makes of tracked values. Make it with np.stack or np.copy."
                )
            if is_array(leaf):
                others = [other for other in everything if other is not leaf]
                if len(others) < len(everything) - 1 or overlaps(leaf, others):
                    raise ArgumentError(
                        f"{name_of(function)} writes into {parameter}, which shares its memory "
                        "with another argument, so its rule would not hold. Pass a copy as the "
                        "other one."
                    )
            elif not (leaf is None or is_number(leaf) or isinstance(leaf, str)):
                raise ArgumentError(
                    f"{name_of(function)} mutates {parameter}, which must be a plain or tracked "
                    f"array, or a container of them, not a {type(leaf).__name__}."
                )


def assign_finals(function: Function, targets: dict[Mutated, Any], result: Sequence[Any]) -> Any:
    """Finish the user's call with the result of the pure form. Returns the value."""
    value, *finals = result
    arrays = []
    for (parameter, target), final in zip(targets.items(), finals, strict=True):
        for array, contents in zip(flatten_data(target)[0], flatten_data(final)[0], strict=True):
            arrays.append(array)
            if type(array) is np.ndarray:
                if is_tracked(contents):
                    raise EscapeError(
                        f"{name_of(function)} writes tracked values into {parameter}, which is a "
                        f"plain array, so their derivative would be lost. {overdub_advice()} Or "
                        "make that array with np.zeros_like(x) or np.zeros(shape, like=x), where "
                        "x is the argument being differentiated."
                    )
                array[...] = decide(contents)
            elif isinstance(array, Box) and is_array(array):
                write(array, ..., contents)
    tokens = {_token(i): array for i, array in enumerate(arrays)}
    return map_leaves(lambda leaf: tokens.get(leaf, leaf) if type(leaf) is str else leaf, value)
