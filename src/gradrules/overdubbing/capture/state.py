"""What interpreted code has assigned, kept apart from the objects that it means."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

from gradrules.core.levels import Box, concrete
from gradrules.core.linear_maps import holds_pythons
from gradrules.core.reachable import MISSING
from gradrules.core.values import DType, Plain
from gradrules.program.doubts import cast_doubt, doubt_about
from gradrules.program.outside.tracing import Outside
from gradrules.program.region import Cell, Origin, Steps
from gradrules.program.regions.tracer import NeedsConstant, RegionTracer, Uncapturable

if TYPE_CHECKING:
    from gradrules.overdubbing.capture.memory import ArrayRef, Memory

T = TypeVar("T")
Kind = Literal["variable", "attribute", "item", "items", "assigned"]
_FUEL = 150_000  # operations that one capture may interpret


class Unsettled(NeedsConstant):
    """What a loop carries has no one form. It may have after the first turn."""


class Raised(Uncapturable):
    """The code raises an error. In an arm, that makes the branch a guard."""

    def __init__(self, reason: str, error: Exception | None) -> None:
        super().__init__(reason)
        self.error = error


class Replan(BaseException):
    """The capture must begin again, now that its plan says more."""


class ListKey(NamedTuple):
    """Names a list that grows, in a way that holds from one try of a capture to the next."""

    line: str  # of the construct that fills it
    row_size: int


@dataclass
class Plan:
    """What earlier tries of a capture have learnt too late, for the next to do from the start."""

    # Places outside the call that are read after a path has assigned them.
    reads: set[Spot] = field(default_factory=set)
    rooms: dict[ListKey, int] = field(default_factory=dict)  # the least, in items
    grids: dict[tuple[int, ...], tuple[Any, Any]] = field(default_factory=dict)  # rows and form
    has_reached_rest: bool = False  # the statements after the construct


class Spot(NamedTuple):
    """Where a value can be assigned: a variable, an attribute, a dict's item or a list's items."""

    holder: int  # its id
    kind: Kind
    key: Any = None
    counts: bool = False  # it holds only what has been added to a counter


class Either(NamedTuple):
    """A value, or where the flag is false `absent`, which is None or MISSING."""

    flag: Any
    absent: object
    value: Any


def may_be_missing(value: object) -> bool:
    return value is MISSING or (type(value) is Either and value.absent is MISSING)


class Lost(NamedTuple):
    """In place of a value that no region can hold. That matters only if it is used."""

    reason: str


@dataclass(eq=False)
class OneOf:
    """A string, or a member of an enum, that varies."""

    index: Any
    options: tuple[object, ...]
    reason: ClassVar[str] = "it needs the value of a string that varies"


@dataclass(eq=False)
class Stretch:
    """A vector whose length varies."""

    count: Any
    dtype: DType
    item: Callable[[Any], Any]
    place: Callable[[Any], ArrayRef] | None  # where an element is, if it is a view
    moment: tuple[object, int] | None = None  # if not, the block and the writes at its making
    padded: ArrayRef | None = None  # if a loop has carried it, the array that it is the start of
    reason: ClassVar[str] = "the length of a slice varies"


class Status(NamedTuple):
    """Of an array's memory, at one point of the code."""

    contents: Plain  # an example, flat
    is_known: bool  # those are the contents in every run
    is_stale: bool = False  # what may be the same array has been written to


class Snapshot(NamedTuple):
    values: dict[Spot, Any]
    arrays: dict[Memory, Status]
    is_real: bool


@dataclass
class RegionScope:
    """One region that is being recorded. A function given to an operator has its own."""

    tracer: RegionTracer
    start: int  # the time at which it began
    outer: RegionScope | None = None
    operands: list[Any] = field(default_factory=list)
    prologue: Steps = field(default_factory=list)
    scalars: dict[int, tuple[Box, Any]] = field(default_factory=dict)  # from outside, by id
    arrays: dict[object, ArrayRef] = field(default_factory=dict)
    moves: dict[Cell, tuple[Cell, int]] = field(default_factory=dict)  # into pools

    def __post_init__(self) -> None:
        self.tracer.doubts.objection = _unsettle


def _unsettle(origin: object, reason: str) -> None:
    raise Unsettled(reason)


class Capture:
    """The state of one try. `snapshot` has the parts that differ between paths.

    A clock dates each new object and each join, so a path knows which objects are older than it.
    """

    def __init__(self, tracer: RegionTracer, outside: Outside, origin: Origin, plan: Plan) -> None:
        self.plan = plan
        self.scope, self.outside, self.origin = RegionScope(tracer, 0), outside, origin
        self.values: dict[Spot, Any] = {}
        self.arrays: dict[Memory, Status] = {}  # those whose status has changed
        self.is_real = True  # the examples are values that the call really has at this point
        self.holders: dict[int, Any] = {}  # by id, which keeps each alive and its id its own
        self.originals: dict[Spot, Any] = {}  # what each spot of an older holder held
        self.merged: list[Memory] = []  # those that may be another
        self.copies: dict[int, list[object]] = {}  # of containers, with those that each may be
        self.frozen: set[int] = set()  # the ids of all those containers
        self.unseen: list[object] = []  # code that reads the real objects
        self.unread: set[Spot] = set()  # outside, and assigned with no look at what they held
        self.writes = 0  # to arrays
        self.depth = 0  # of the loops that are being interpreted
        self.has_met_lengths = False  # a variable has held vectors of different lengths
        self.carries_lengths = False  # a loop may now carry those as a length and an array
        self.is_at_start = True  # no loop has begun
        self.stacked: list[object] = []  # arrays that were read as the rows of one
        self._births: dict[int, int] = {}
        self._clock = itertools.count(1)
        self._fuel = _FUEL

    @property
    def tracer(self) -> RegionTracer:
        return self.scope.tracer

    def now(self) -> int:
        return next(self._clock)

    def spend(self) -> None:
        self._fuel -= 1
        if self._fuel < 0:
            raise Uncapturable("it is too long")

    def made(self, value: T) -> T:
        """Note that an object is new. Any other is taken to be older than the capture."""
        self.holders[id(value)], self._births[id(value)] = value, self.now()
        return value

    def birth(self, holder: int) -> int:
        return self._births.get(holder, 0)

    def spot(self, holder: object, kind: Kind, key: object = None, counts: bool = False) -> Spot:
        self.holders[id(holder)] = holder
        return Spot(id(holder), kind, key, counts)

    def assign(self, spot: Spot, value: object) -> None:
        if self.birth(spot.holder) < self.scope.start:
            raise Uncapturable("a function that is differentiated in it has a side effect")
        if spot.holder in self.frozen:
            raise Unsettled("it changes a container that may be one of several")
        self.values[spot] = value

    def note_copy(self, copy: object, sources: list[object]) -> None:
        """Of a container that stands for any of some others, none of which may change now."""
        self.copies.setdefault(id(copy), []).extend(sources)
        self.frozen.update(map(id, (copy, *sources)))

    def earlier(self, spot: Spot, values: dict[Spot, Any]) -> Any:
        """What a spot holds in some state."""
        return values.get(spot, self.originals.get(spot, 0 if spot.counts else MISSING))

    def snapshot(self) -> Snapshot:
        return Snapshot(dict(self.values), dict(self.arrays), self.is_real)

    def restore(self, snapshot: Snapshot) -> None:
        self.values, self.arrays = dict(snapshot.values), dict(snapshot.arrays)
        self.is_real = snapshot.is_real

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """If this fails, its steps and assignments are undone."""
        before, steps = self.snapshot(), self.tracer.steps
        length, guards, frozen = len(steps), dict(self.tracer._guards), set(self.frozen)
        try:
            yield
        except BaseException:
            self.restore(before)
            self.tracer._guards, self.frozen = guards, frozen
            del steps[length:]
            raise

    @contextlib.contextmanager
    def within(self, scope: RegionScope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    def operand(self, value: Any, example: Any) -> Any:
        """The stand-in of a new input."""
        stand_in = self.tracer.stand_in(example)
        self.scope.operands.append(value)
        self.tracer.inputs.append(stand_in._node)
        if (doubt := doubt_about(value)) is not None:
            cast_doubt(stand_in, doubt.narrow)
        return stand_in

    def scalar(self, value: Box) -> Any:
        """A scalar box as one of the present region."""
        if value._trace is self.tracer:
            return value
        if value._trace.closed is not None:
            raise Uncapturable("it uses a value whose trace has ended")
        if id(value) not in self.scope.scalars:
            given, outer = value._as(python=False), self.scope.outer
            if outer is not None and value._trace.level < outer.tracer.level:
                with self.within(outer):
                    given = self.scalar(value)
            stand_in = self.operand(given, concrete(value))
            if value._is_python or holds_pythons(value):
                stand_in = self.tracer.as_python_number(stand_in)
            self.scope.scalars[id(value)] = value, stand_in
        return self.scope.scalars[id(value)][1]

    def present(self, value: Any) -> Any:
        """A value that is about to be used."""
        while type(value) is Either:
            self.tracer.require(self.scalar(value.flag), "a variable has no value, or is None")
            value = value.value
        if type(value) is Lost:
            raise Unsettled(value.reason)
        if type(value) is OneOf or type(value) is Stretch:  # which only some code can use
            raise NeedsConstant(value.reason)
        return value
