"""What the ready-made rules share: parting a call's tracked leaves from the rest."""

from collections.abc import Sequence
from typing import Any

from gradrules.core.containers import LEAF, Structure, flatten
from gradrules.core.operands import as_array
from gradrules.core.values import Function
from gradrules.custom.both_modes import TrackedFlags
from gradrules.errors import SignatureError


class Layout:
    """A call without its tracked leaves, which can be put back."""

    def __init__(self, structures: list[Structure], tracked: list[bool]) -> None:
        self.structures, self.tracked = structures, tracked

    def join(self, moving: Sequence[Any], fixed: Sequence[Any]) -> tuple[Any, ...]:
        sources = iter(fixed), iter(moving)
        leaves = (next(sources[flag]) for flag in self.tracked)
        return tuple(structure.build(leaves) for structure in self.structures)

    def tangents(self, parts: Sequence[Any]) -> tuple[Any, ...]:
        """What a pullback returns, from a tangent for each tracked leaf."""
        return self.join(parts, [None] * len(self.tracked))

    def moving(self, tangents: Sequence[Any]) -> list[Any]:
        """The tracked leaves' parts of what a pushforward is given."""
        leaves = [
            leaf
            for tangent, structure in zip(tangents, self.structures, strict=True)
            for leaf in ([tangent] if structure is LEAF else flatten(tangent)[0])
        ]
        return [leaf for leaf, flag in zip(leaves, self.tracked, strict=True) if flag]


def split(call: Sequence[Any], flags: TrackedFlags) -> tuple[Layout, list[Any], list[Any]]:
    """The layout of a call, its tracked leaves, and the rest."""
    layout, moving, fixed = Layout([], []), [], []
    for argument, marks in zip(call, flags, strict=True):
        leaves, structure = flatten(argument) if any(marks) else ([argument], LEAF)
        layout.structures.append(structure)
        for leaf, flag in zip(leaves, marks if any(marks) else [False], strict=True):
            layout.tracked.append(flag)
            if flag:
                moving.append(as_array(leaf))
            else:
                fixed.append(leaf)
    return layout, moving, fixed


def check_callable(function: Function, usage: str) -> None:
    if not callable(function):
        raise SignatureError(f"{usage}, not {function!r}.")
