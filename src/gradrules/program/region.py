"""A region: steps with loops and branches among them, which together are a pure function.

A `Var` is still defined once, and is known in the rest of its block and in the blocks inside that.
Values leave a block, and pass from one turn of a loop to the next, only through *cells*.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from gradrules.callstack import Site
from gradrules.core.containers import COMMON_LEAVES, flatten
from gradrules.core.operation import NO_KEYWORDS
from gradrules.core.values import DType, Function, Shape
from gradrules.errors import GradRulesError
from gradrules.program.ir import GuardMiss, Result, Step, Var, guard

INT, BOOL, FLOAT = np.dtype(np.int64), np.dtype(bool), np.dtype(float)
STACK_LIMIT = 2 << 30  # bytes
USUAL_TRIPS = 16  # of a loop whose count is not known, for estimates
S = TypeVar("S", bound=Step)
Steps: TypeAlias = list[Step]
Ref: TypeAlias = Any  # a Var or a constant
Renaming: TypeAlias = Callable[[Ref], Ref]


class Cell:
    """Memory that steps change in place. Its elements are in C's order."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype


class Stack:
    """Where a forward pass leaves values for its reverse."""

    __slots__ = ("line", "outside")

    def __init__(self, line: str) -> None:
        self.line = line  # of the loop, for the error if it grows too large
        self.outside: Var | None = None  # if one region fills it, and others read it


class StackLimitError(GradRulesError, MemoryError):
    def __init__(self, stack: Stack) -> None:
        super().__init__(
            f"the derivative of the loop at {stack.line} would store more than "
            f"{STACK_LIMIT >> 30} GiB. See that the loop ends, wrap runs of its steps in "
            "gr.checkpoint, or use forward mode, which stores nothing."
        )


class Channel:
    """One value's way through a stack: it joins a `Push` with the `Pop`s that undo it."""

    __slots__ = ("stack",)

    def __init__(self, stack: Stack) -> None:
        self.stack = stack


class Affine:
    """`constant + sum(scale * var)`, over integers."""

    __slots__ = ("constant", "terms")

    def __init__(self, constant: int = 0, terms: Iterable[tuple[Ref, int]] = ()) -> None:
        scales: dict[Var, int] = {}
        for ref, scale in terms:
            if type(ref) is Var:
                scales[ref] = scales.get(ref, 0) + scale
            else:
                constant += int(ref) * scale
        self.constant, self.terms = constant, {var: n for var, n in scales.items() if n}

    def __add__(self, other: Affine | int) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.constant + other, self.terms.items())
        return Affine(self.constant + other.constant, [*self.terms.items(), *other.terms.items()])

    def __mul__(self, factor: int) -> Affine:
        return Affine(self.constant * factor, [(v, n * factor) for v, n in self.terms.items()])

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Affine) and self.constant == other.constant
        return is_alike and self.terms == other.terms  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    def renamed(self, new: Renaming) -> Affine:
        return Affine(self.constant, [(new(var), scale) for var, scale in self.terms.items()])

    def text(self, name: Callable[[Var], str]) -> str:
        """As an expression of Python or of C."""
        parts = [name(v) if n == 1 else f"{n} * {name(v)}" for v, n in self.terms.items()]
        return " + ".join([*parts, str(self.constant)] if self.constant or not parts else parts)


class Access(NamedTuple):
    """Strided elements of an array, all of which are within it whatever the Vars hold."""

    start: Affine
    shape: Shape
    strides: Shape

    @staticmethod
    def of(shape: Shape, start: Affine | None = None) -> Access:
        """Elements that follow each other."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Access(start or Affine(), shape, strides)

    def is_all_of(self, shape: Shape) -> bool:
        if self.shape != shape or self.start != Affine():
            return False
        rows = zip(shape, self.strides, Access.of(shape).strides, strict=True)
        return all(n == 1 or a == b for n, a, b in rows)

    def renamed(self, new: Renaming) -> Access:
        return self._replace(start=self.start.renamed(new)) if self.start.terms else self


class Statement(Step):
    """A step that is no call."""

    __slots__ = ()

    def __init__(self, args: Sequence[Ref] = (), outputs: Sequence[Var] = ()) -> None:
        super().__init__(type(self), args, NO_KEYWORDS, outputs)


class Transfer(Statement):
    __slots__ = ("access",)
    access: Access

    def inputs(self) -> list[Var]:
        return [*[arg for arg in self.args if type(arg) is Var], *self.access.start.terms]


class Load(Transfer):
    """A copy of some elements of a cell, of a Var or of a constant array."""

    __slots__ = ()

    def __init__(self, source: Cell | Ref, access: Access, output: Var) -> None:
        super().__init__((source,), (output,))
        self.access = access

    @property
    def source(self) -> Cell | Ref:
        return self.args[0]


class Store(Transfer):
    """The value has the cell's dtype, and the shape of the access."""

    __slots__ = ("add", "cell")

    def __init__(self, cell: Cell, access: Access, value: Ref, add: bool = False) -> None:
        super().__init__((value,))
        self.cell, self.access, self.add = cell, access, add

    @property
    def replaces_all(self) -> bool:
        return not self.add and self.access.is_all_of(self.cell.shape)


class Push(Statement):
    __slots__ = ("channel",)

    def __init__(self, channel: Channel, value: Ref) -> None:
        super().__init__((value,))
        self.channel = channel


class Pop(Statement):
    __slots__ = ("channel",)

    def __init__(self, channel: Channel, output: Var) -> None:
        super().__init__((), (output,))
        self.channel = channel


class Compound(Statement):
    """A step with blocks. Its copies share its `token`, and so does its reverse."""

    __slots__ = ("blocks", "token")
    blocks: Sequence[Steps]
    token: object

    def with_blocks(self, blocks: Sequence[Steps]) -> Self:
        step = copy_of(self)
        step.blocks = blocks
        return step


class If(Compound):
    __slots__ = ()

    def __init__(self, condition: Ref, then: Steps, otherwise: Steps) -> None:
        super().__init__((condition,))
        self.blocks, self.token = (then, otherwise), object()


class Loop(Compound):
    """`count` turns, or with None any number. It stops before a turn if `until` holds true.

    Its output, if it has one, is the number of turns that it made.
    """

    __slots__ = ("backwards", "index", "most", "recomputes", "until")

    def __init__(self, count: Ref, index: Var, body: Steps, most: int | None) -> None:
        super().__init__((count,))
        self.index, self.most, self.blocks, self.token = index, most, (body,), object()
        self.until: Cell | None = None
        self.backwards = False  # the index counts down to 0
        self.recomputes = False  # its reverse runs each turn again, and stores nothing of it

    @property
    def count(self) -> Ref:
        return self.args[0]

    @property
    def likely_trips(self) -> int:
        if self.until is None and self.most is not None:
            return self.most
        return min(USUAL_TRIPS, USUAL_TRIPS if self.most is None else self.most)


UNCAPTURED_ARM = "uncaptured arm"  # the `kind` of the guard that stands for one


class Require(Step):
    """A guard that says why it is there. Plain Python would raise `error`, if that is known.

    The reason is for people. Code that must tell one guard from the others looks at its `kind`.
    """

    __slots__ = ("error", "kind", "reason")

    def __init__(
        self, condition: Ref, reason: str, line: str, error: Exception | None, kind: object
    ) -> None:
        super().__init__(guard, (condition, np.True_), NO_KEYWORDS, ())
        self.reason, self.line, self.error, self.keep = reason, line, error, True
        self.kind = kind


class Unmet(GuardMiss):
    """A guard of a region has failed."""

    def __init__(self, step: Step) -> None:
        self.step = step


class Unroll(BaseException):
    """A region cannot do what is asked of it, so its source must run as it is.

    It passes through the user's code, which must not catch it.
    """

    restarts = False  # the whole trace must begin again, even if the region is not yet a part of it
    is_dear = False  # the unrolled code would take long to come to its error
    guard_kind: object = None  # of the `Require` that has failed

    def __init__(self, origin: Origin, reason: str, error: Exception | None = None) -> None:
        super().__init__(reason)
        self.origin, self.reason, self.error = origin, reason, error


@dataclass(eq=False)
class Runs:
    """What has been learnt from running regions while a function is traced."""

    largest_stack: int = 0  # in bytes
    are_long: bool = False  # too long for Python


class Origin(NamedTuple):
    """The loop or the branch that a region, and each of its derivatives, was made from."""

    key: str
    kind: str
    site: Site
    compiles: bool  # it may be run as C while the function is traced
    runs: Runs

    def note_stack(self, size: int) -> None:
        self.runs.largest_stack = max(self.runs.largest_stack, size)


class Region:
    results: int | None = None  # how many outputs, if those after them are only for finding ties

    def __init__(self, inputs: list[Var], body: Steps, outputs: list[Ref], origin: Origin) -> None:
        self.inputs, self.body, self.outputs, self.origin = inputs, body, outputs, origin
        self.extends: Region | None = None  # whose inputs and outputs its own begin with
        self.derived: dict[object, Any] = {}  # what has been made of it, by what for

    def __repr__(self) -> str:
        return f"<the {self.origin.kind} at {self.origin.site}>"


COMMON_LEAVES.update((Cell, Region))


def as_step(
    op: Function, region: Region, args: Sequence[Ref], outputs: Sequence[Var] | None = None
) -> Step:
    if outputs is None:
        outputs = [Var(ref.shape, ref.dtype, bool(ref.shape)) for ref in region.outputs]
    step = Step(op, args, {"region": region}, outputs)
    step.result = Result(flatten(tuple(outputs))[1], tuple(outputs), False)
    return step


def region_of(step: Step) -> Region | None:
    """The region that a step of a straight program runs, if any."""
    region = step.kwargs.get("region") if step.kwargs else None
    return region if type(region) is Region else None


def blocks_of(step: Step) -> Sequence[Steps]:
    return step.blocks if isinstance(step, Compound) else ()


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps and those inside them, in the order of the text."""
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from walk(block)


def every_step(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps of a straight program, and of the regions that it keeps."""
    for step in steps:
        yield step
        if step.keep and (region := region_of(step)) is not None:
            yield from walk(region.body)


def has_loop(steps: Iterable[Step]) -> bool:
    return Loop in map(type, walk(steps))


def stored_cells(steps: Iterable[Step]) -> set[Cell]:
    return {step.cell for step in walk(steps) if type(step) is Store}


def cell_read_by(step: Step) -> Cell | None:
    if type(step) is Load and type(step.source) is Cell:
        return step.source
    return step.until if type(step) is Loop else None


def free_vars(steps: Iterable[Step]) -> dict[Var, None]:
    """The Vars that the steps use without having defined them, in order."""
    found: dict[Var, None] = {}
    defined: set[Var] = set()
    for step in steps:
        used = step.inputs()
        for block in blocks_of(step):
            used += [var for var in free_vars(block) if var is not getattr(step, "index", None)]
        found.update({var: None for var in used if var not in defined})
        defined.update(step.outputs)
    return found


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


def size_of(value: Shaped) -> int:
    return math.prod(value.shape)


def unrolled_length(steps: Iterable[Step]) -> int:
    """About how many steps a straight program of the same would have."""
    total = 0
    for step in steps:
        inside = max(map(unrolled_length, blocks_of(step)), default=1)
        total += inside * step.likely_trips if type(step) is Loop else inside
    return total


def work_of(steps: Steps) -> int:
    """About how many operations on elements they make."""
    total = 0
    for step in steps:
        inside = max(map(work_of, blocks_of(step)), default=0)
        sizes = [step.access] if isinstance(step, Transfer) else [*step.outputs, *step.inputs()]
        total += inside * step.likely_trips if type(step) is Loop else inside
        total += max(map(size_of, sizes), default=1)
    return total


@functools.cache
def _copier(kind: type) -> tuple[list[str], Callable[[object], tuple[object, ...]]]:
    names = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    return names, operator.attrgetter(*names)


def copy_of(step: S, kind: type[Step] | None = None) -> S:
    """Many times as quick as `copy.copy`. `kind` is a subclass, whose own slots stay empty."""
    own: type = type(step)
    names, values = _copier(own)
    new: S = object.__new__(kind or own)
    for name, value in zip(names, values(step), strict=True):
        setattr(new, name, value)
    return new
