"""A NumPy function and its derivatives of every order, as flat functions for a framework to call.

Complex cotangents follow gradrules' convention here. A bridge conjugates them if it must.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.bridges._repeats import Repeats
from gradrules.core.containers import LEAF, flatten
from gradrules.core.levels import is_tracked
from gradrules.core.operands import is_inexact, is_number
from gradrules.core.tangents import NotImplementedTangent
from gradrules.errors import ArgumentError, name_of
from gradrules.operators.api import jvp, vjp
from gradrules.operators.arguments import as_output


def missing(framework: str, extra: str) -> ImportError:
    return ImportError(f"this bridge needs {framework}: pip install 'gradrules[{extra}]'")


def check_callable(function: object, who: str) -> None:
    if not callable(function):
        raise ArgumentError(f"{who} takes a function, not {function!r}.")


def own_tangent(f: Any) -> Any:
    """The first tangent of an imported rule, whose function never sees the fields of `f`."""
    if not dataclasses.is_dataclass(type(f)):
        return None
    return NotImplementedTangent("rule_from does not receive fields: pass them as arguments")


def replaced(values: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    result = list(values)
    for position, other in zip(positions, others, strict=True):
        result[position] = other
    return result


class ArrayFunction:
    """A function from arrays to a list of arrays."""

    name: str

    def __call__(self, *values: Any) -> list[Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


class ExportedCall(ArrayFunction):
    """One call of `f`, as a function of the leaves of its arguments that are a framework's.

    It returns the numbers in the result. The other leaves are constants.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        arguments: tuple[Sequence[Any], dict[str, Any]],
        is_operand: Callable[[Any], bool],
    ) -> None:
        self.f, self.name = f, name_of(f)
        leaves, self._structure = flatten(arguments)
        self._positions = [i for i, leaf in enumerate(leaves) if is_operand(leaf)]
        self._operands = [leaves[i] for i in self._positions]
        self._leaves = replaced(leaves, self._positions, [None] * len(self._positions))
        self._result: tuple[list[Any], list[int], Any] = [], [], LEAF
        self._repeats = Repeats(self.name)

    def take_operands(self) -> list[Any]:
        """They are handed over, since a framework's tracers must not outlive their trace."""
        operands, self._operands = self._operands, []
        return operands

    def __call__(self, *values: Any) -> list[Any]:
        leaves = replaced(self._leaves, self._positions, values)
        # `f` may write to its arguments, and is run again for each derivative.
        args, kwargs = self._structure.build(
            leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf for leaf in leaves
        )
        result = as_output(self.f(*args, **kwargs), self.f)
        positions = [i for i, leaf in enumerate(result.leaves) if is_number(leaf)]
        others = replaced(result.leaves, positions, [None] * len(positions))
        self._result = others, positions, result.structure
        outputs = [result.leaves[i] for i in positions]
        note = self._repeats.again if any(map(is_tracked, values)) else self._repeats.first
        note(values, outputs)
        return outputs

    def result(self, outputs: Sequence[Any]) -> Any:
        """What `f` last returned, with `outputs` for its numbers."""
        others, positions, structure = self._result
        return structure.build(replaced(others, positions, outputs))


class LinearisedCall(ArrayFunction):
    """The derivative of `base`, which takes `count` arrays, in those at the positions `moving`.

    It takes base's arguments, and then a tangent for each moving one; it gives a tangent for each
    float output. If `pulls`, it takes the cotangents of the latter and gives those of the former.
    """

    def __init__(self, base: ArrayFunction, count: int, moving: Sequence[int], pulls: bool) -> None:
        self.base, self.count, self.moving, self.pulls = base, count, tuple(moving), pulls
        self.name = f"{'vjp' if pulls else 'jvp'} of {base.name}"

    def __call__(self, *values: Any) -> list[Any]:
        point, vectors = values[: self.count], values[self.count :]

        def floats(*moving: Any) -> list[Any]:
            return list(filter(is_inexact, self.base(*replaced(point, self.moving, moving))))

        floats.__qualname__ = self.base.name
        moving = [point[i] for i in self.moving]
        if self.pulls:
            return list(vjp(floats, *moving)[1](list(vectors)))
        return list(jvp(floats, moving, vectors)[1])
