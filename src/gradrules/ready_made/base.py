"""What the ready-made rules share: parting a call's tracked leaves from the rest."""

from collections.abc import Sequence
from typing import Any

from gradrules.core.containers import LEAF, Structure
from gradrules.core.operands import as_array
from gradrules.core.values import Function
from gradrules.custom.both_modes import Marks, TrackedFlags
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
        remaining = iter(parts)
        leaves = (next(remaining) if flag else None for flag in self.tracked)
        return tuple(structure.shell(leaves) for structure in self.structures)

    def moving(self, tangents: Sequence[Any]) -> list[Any]:
        """The tracked leaves' parts of what a pushforward is given."""
        pairs = zip(tangents, self.structures, strict=True)
        leaves = [leaf for tangent, structure in pairs for leaf in structure.leaves_like(tangent)]
        return [leaf for leaf, flag in zip(leaves, self.tracked, strict=True) if flag]


def split(call: Sequence[Any], flags: TrackedFlags) -> tuple[Layout, list[Any], list[Any]]:
    """The layout of a call, its tracked leaves, and the rest."""
    layout, moving, fixed = Layout([], []), [], []
    for argument, given in zip(call, flags, strict=True):
        marks = given if any(given) else Marks(LEAF, [False])
        layout.structures.append(marks.structure)
        layout.tracked += marks
        for leaf, flag in zip(marks.structure.leaves_like(argument), marks, strict=True):
            if flag:
                moving.append(as_array(leaf))
            else:
                fixed.append(leaf)
    return layout, moving, fixed


def check_callable(function: Function, usage: str) -> None:
    if not callable(function):
        raise SignatureError(f"{usage}, not {function!r}.")
