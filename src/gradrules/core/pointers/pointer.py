"""What is known of a compiled function, whichever tool made it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradrules.core.values import DType, Function

Kind = DType | type  # of an argument: a dtype, or the class of a Python number
Convention = Literal["c", "numba", "loop"]


@dataclass(frozen=True, eq=False)
class Pointer:
    """A function's address, which is valid while this object lives."""

    convention: Convention  # plain C; Numba's, which returns a status; or a ufunc's inner loop
    address: int
    parameters: tuple[DType, ...]
    results: tuple[DType, ...]
    call: Function  # the same code, called from Python on one element
    owner: object = None  # what else keeps the code loaded
    name: str | None = None  # which may be a symbol of its library
    extras: tuple[tuple[str, int], ...] = ()  # the C types and values of what else a call needs
    needs_gil: bool = False
    is_packed: bool = False  # it takes a count and an array, as `scipy.integrate.quad` allows
    checks_range: bool = False  # the plain call refuses an integer that does not fit
    mirrors_python: bool = False  # the plain call runs the source that this was compiled from


class PointerCall(NamedTuple):
    pointer: Pointer
    # For each parameter: its place among the arguments and keywords, or None and its default.
    sources: tuple[tuple[int | None, object], ...]
    example: list[float]  # one element of each argument, as it was traced


class NoPointer(Exception):
    """This call must go through Python. The message follows the word "since"."""


class BadPointer(NoPointer):
    """And so must any other: it is no function of scalars."""
