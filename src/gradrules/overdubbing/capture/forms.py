"""The forms that a value may take where paths join, and cells that hold values of a form."""

from __future__ import annotations

import copy
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradrules.core.levels import Box, concrete
from gradrules.core.linear_maps import holds_pythons
from gradrules.core.operands import dtype_of
from gradrules.core.reachable import MISSING
from gradrules.core.values import DType, Shape
from gradrules.overdubbing.capture import containers
from gradrules.overdubbing.capture.memory import (
    ArrayRef,
    Pool,
    entered,
    example_of,
    in_order,
    is_array,
    loaded,
    may_be,
    on_cell,
    status_of,
)
from gradrules.overdubbing.capture.state import Capture, Either, Lost, OneOf, Stretch
from gradrules.program.doubts import BY_WIDTH, cast_doubt, doubt_about
from gradrules.program.region import BOOL, FLOAT, INT, Access, Affine, Cell
from gradrules.program.regions.integers import LARGEST, Bounds
from gradrules.program.regions.tracer import fitted
from gradrules.tracked import TrackedScalar

Path: TypeAlias = tuple[object, ...]
_ATOMS = (int, float, complex, bool, str, bytes, np.generic, range)
_DEEPEST = 12
_MOST_OPTIONS = 256


@dataclass(frozen=True, eq=False)
class Same:
    value: Any


@dataclass(frozen=True)
class Number:
    dtype: DType
    is_weak: bool
    example: Any = field(compare=False)
    narrow: type | None = None  # another type that it has on some path

    @property
    def kind(self) -> type:
        return type(self.dtype.type(0).item()) if self.is_weak else self.dtype.type


@dataclass(frozen=True)
class Options:
    """Of a `OneOf`. A wider form only adds to them, so their numbers stay."""

    options: tuple[object, ...]

    @functools.cached_property
    def numbers(self) -> dict[object, int]:
        return {option: i for i, option in enumerate(self.options)}


@dataclass(frozen=True)
class Elements:
    """Of an array."""

    shape: Shape
    dtype: DType
    order: Shape
    example: Any = field(compare=False)


@dataclass(frozen=True)
class Offset:
    pool: Pool
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Parts:
    """Of a container, which is built anew."""

    kind: type
    keys: tuple[object, ...]
    parts: tuple[Form, ...]


@dataclass(frozen=True)
class Maybe:
    absent: object
    form: Form


class Packed:
    """Of a value that is held as another one, whose form is `inner`."""

    @property
    def inner(self) -> Form:
        raise NotImplementedError

    def pack(self, capture: Capture, value: Any) -> object:
        raise NotImplementedError

    def unpack(self, capture: Capture, packed: Any) -> object:
        raise NotImplementedError


Form: TypeAlias = Same | Number | Options | Elements | Offset | Parts | Maybe | Packed | Lost
# Extension point for `packing`: each may find a form for a value, and for those of another form.
packings: list[Callable[[Joiner, Form | None, Any], Form | None]] = []


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is ArrayRef:
        return a.memory is b.memory and a.access == b.access
    return issubclass(type(a), _ATOMS) and repr(a) == repr(b) and (a == b or a != a)


def is_number(value: object) -> bool:
    is_numpys = issubclass(type(value), (np.number, np.bool_))
    return is_numpys or type(value) in (TrackedScalar, int, float, complex, bool)


def _is_option(value: object) -> bool:
    """No two of these are equal unless they are the same."""
    return type(value) is str or (
        isinstance(value, enum.Enum) and not isinstance(value, (str, int))
    )


class Joiner:
    """Finds one form for values from several paths, which parted at the time `start`."""

    def __init__(self, capture: Capture, start: int, pools: bool = False) -> None:
        self.capture, self.start, self.pools = capture, start, pools
        self.has_swaps = False

    def _packed(self, form: Form | None, value: object, reason: str) -> Form:
        """The last resort, but not for the items of a list, whose paths part at no time."""
        found = (packing(self, form, value) for packing in packings if self.start)
        return next(filter(None, found), Lost(reason))

    def first(self, value: Any, depth: int = 0) -> Form:
        """The narrowest form of a value that holds after the path has ended."""
        if type(value) in (TrackedScalar, ArrayRef, Either, OneOf):
            return self.general(value, depth)
        is_tuple = issubclass(type(value), tuple) and type(value) is not Lost
        if is_tuple or self.capture.birth(id(value)) > self.start:
            return self.general(value, depth)
        return value if type(value) is Lost else Same(value)

    def general(
        self, value: Any, depth: int = 0, part: Callable[[Any], Form] | None = None
    ) -> Form:
        if type(value) is Lost:
            return value
        if type(value) is Either:
            return Maybe(value.absent, self.first(value.value, depth))
        if type(value) is OneOf or _is_option(value):
            return Options(value.options if type(value) is OneOf else (value,))
        if is_number(value):
            if type(value) is int and abs(value) > 2**53:
                return Lost("it carries a very large integer")
            is_weak = holds_pythons(value) or type(getattr(value, "_value", value)) is bool
            is_weak = is_weak or getattr(value, "_is_python", False)
            doubt = doubt_about(value)
            return Number(dtype_of(value), is_weak, concrete(value), doubt and doubt.narrow)
        if is_array(value):
            ref = entered(self.capture, value)
            if status_of(self.capture, ref.memory).is_stale:
                return Lost("it writes to an array that may or may not be another that it uses")
            return Elements(ref.shape, ref.dtype, ref.order, example_of(self.capture, ref))
        if depth > _DEEPEST or (parts := containers.parts_of(self.capture, value)) is None:
            reason = f"a variable holds different objects, such as a {type(value).__name__}"
            return self._packed(None, value, Stretch.reason if type(value) is Stretch else reason)
        part = part or (lambda each: self.first(each, depth + 1))
        return Parts(type(value), tuple(parts), tuple(map(part, parts.values())))

    def widened(self, form: Form, value: Any, depth: int = 0) -> Form:
        """A form for the value too: the one that is given, if that will do."""
        if type(form) is Lost or (type(form) is Same and is_same(form.value, value)):
            return form
        if type(value) is Lost:
            return value
        if type(form) is Maybe:
            if value is form.absent:
                return form
            is_like = type(value) is Either and value.absent is form.absent
            if is_like or not (form.absent is None and _may_be(value, MISSING)):
                inner = self.widened(form.form, value.value if is_like else value, depth)
                return form if inner is form.form else Maybe(form.absent, inner)
        if type(form) is Same and (form.value is MISSING or form.value is None):
            if form.value is MISSING or not _may_be(value, MISSING):
                is_like = type(value) is Either and value.absent is form.value
                return Maybe(form.value, self.first(value.value if is_like else value, depth))
        if type(form) is Same and type(form.value) is Either:
            return self.widened(Maybe(form.value.absent, Same(form.value.value)), value, depth)
        if value is MISSING or value is None:
            return Maybe(value, form)
        if type(value) is Either:
            return Maybe(value.absent, self.widened(form, value.value, depth))
        if (pointer := self._pointer(form, value)) is not None:
            return pointer
        if type(form) is Same:
            if is_array(form.value) and is_array(value):
                if is_same(*[entered(self.capture, x) for x in (form.value, value)]):
                    return form
            return self._joined(self.general(form.value, depth, Same), value, depth, form.value)
        return self._joined(form, value, depth)

    def _joined(self, form: Form, value: Any, depth: int, constant: object = None) -> Form:
        if type(form) is Parts:
            parts = containers.parts_of(self.capture, value) if type(value) is form.kind else None
            if parts is None or tuple(parts) != form.keys:
                reason = f"a variable holds a {form.kind.__name__} whose form changes"
                return self._packed(form, value, reason)
            pairs = zip(form.parts, parts.values(), strict=True)
            new = tuple(self.widened(old, part, depth + 1) for old, part in pairs)
            is_kept = all(a is b for a, b in zip(new, form.parts, strict=True))
            return form if is_kept else Parts(form.kind, form.keys, new)
        other = self.general(value, depth)
        if type(form) is Number and type(other) is Number:
            return wider_number(form, other, constant, value)
        if type(form) is Options and type(other) is Options:
            more = [option for option in other.options if option not in form.numbers]
            if len(form.options) + len(more) <= _MOST_OPTIONS:
                return Options((*form.options, *more)) if more else form
        if type(form) is Elements and type(other) is Elements:
            if form == other:
                return form
        if type(form) is Lost:
            return form
        changes = "a variable changes its type, shape, dtype or layout"
        return self._packed(form, value, other.reason if type(other) is Lost else changes)

    def _pointer(self, form: Form, value: object) -> Offset | None:
        """For arrays from before the loop, among which a variable moves."""
        if not is_array(value) or not (type(form) is Offset or is_array(getattr(form, "value", 0))):
            return None
        ref = entered(self.capture, value)
        other: Any = form if type(form) is Offset else entered(self.capture, form.value)  # type: ignore[union-attr]
        layout = (other.shape, other.strides) if type(form) is Offset else other.access[1:]
        memories = [ref.memory, other.pool if type(form) is Offset else other.memory]
        pools = {memory.pool for memory in memories if memory.pool is not None}
        is_alike = ref.access[1:] == layout and ref.dtype == memories[1].cell.dtype
        if not is_alike or len(pools) > 1 or ref.memory.birth > self.start or is_same(ref, other):
            return None
        self.has_swaps = True
        if not self.pools:
            return None
        pool = pools.pop() if pools else Pool(self.capture, ref.memory)
        for memory in memories:
            pool.take_in(memory)
        return form if type(form) is Offset else Offset(pool, *layout)


def _may_be(value: object, absent: object) -> bool:
    return value is absent or (type(value) is Either and value.absent is absent)


def wider_number(form: Number, other: Number, *values: Any) -> Form:
    """Python's numbers give way to NumPy's, and integers to floats, where no result changes."""
    if form == other:
        return form
    kinds = form.dtype.kind + other.dtype.kind
    strong = [x.dtype for x in (form, other) if not x.is_weak]
    dtype = np.result_type(
        *[x.dtype.type(0).item() if x.is_weak else x.dtype for x in (form, other)]
    )
    is_exact = kinds == "bb" or all(x in (INT, FLOAT, complex) for x in (dtype, *strong))
    if strong == [dtype] and not is_exact:  # as a sum of singles that starts from 0.0
        constant = values[not form.is_weak]
        is_exact = type(constant) in (int, float) and abs(constant) < 99 and constant % 0.125 == 0
    if not is_exact or (dtype.kind == "c" and kinds != "cc"):
        return Lost("a variable changes its dtype")
    wider = Number(dtype, not strong, form.example)
    wider = replace(wider, narrow=_narrowest(wider, form, other))
    return form if wider == form else wider


def _narrowest(wide: Number, *numbers: Number) -> type | None:
    kinds = {kind for each in numbers for kind in (each.narrow, each.kind)} - {wide.kind}
    return next((kind for kind in BY_WIDTH if kind in kinds and wide.kind in BY_WIDTH), None)


class Leaf(NamedTuple):
    """What is to go into one cell."""

    value: Any
    sources: frozenset[object] = frozenset()


def leaves_of(capture: Capture, form: Form, value: Any, path: Path) -> Iterator[tuple[Path, Leaf]]:
    """The parts of a value that vary, loaded. A container among them is only a source."""
    if type(form) is Maybe:
        is_like = type(value) is Either and value.absent is form.absent
        yield (
            (*path, Maybe),
            Leaf(capture.scalar(value.flag) if is_like else value is not form.absent),
        )
        if value is not form.absent:
            yield from leaves_of(capture, form.form, value.value if is_like else value, (*path, 0))
    elif type(form) is Number:
        yield path, Leaf(entered(capture, value))
    elif type(form) is Options:
        yield path, Leaf(_number_among(capture, form, value))
    elif type(form) is Elements:
        ref = entered(capture, value)
        yield path, Leaf(loaded(capture, ref), ref.memory.sources)
    elif type(form) is Offset:
        ref = entered(capture, value)
        start = ref.access.start + form.pool.offsets.get(ref.memory, 0)
        terms = [capture.tracer.boxed(var) * scale for var, scale in start.terms.items()]
        yield path, Leaf(sum(terms, np.int64(start.constant)))
    elif isinstance(form, Packed):
        if type(value) is list:
            yield path, _as_source(capture, value)
        yield from leaves_of(capture, form.inner, form.pack(capture, value), (*path, 0))
    elif type(form) is Parts:
        if not issubclass(form.kind, tuple):
            yield path, _as_source(capture, value)
        parts = containers.parts_of(capture, value) or {}
        for i, (part, each) in enumerate(zip(form.parts, parts.values(), strict=True)):
            yield from leaves_of(capture, part, each, (*path, i))


def _as_source(capture: Capture, container: object) -> Leaf:
    capture.holders[id(container)] = container
    return Leaf(None, frozenset(map(id, [container, *capture.copies.get(id(container), [])])))


def _number_among(capture: Capture, form: Options, value: object) -> Any:
    if type(value) is not OneOf:
        return np.int64(form.numbers[value])
    index, numbers = capture.scalar(value.index), [form.numbers[x] for x in value.options]
    if numbers == list(range(len(numbers))):
        return index
    access = Access.of((), capture.tracer.integers.affine(index._node))
    return capture.tracer.load(np.array(numbers), access, np.int64(numbers[0]))


class Cells:
    """A cell for each leaf of some forms. With `room`, each holds that many in rows."""

    def __init__(self, capture: Capture, room: int | None = None) -> None:
        self.capture, self.room = capture, room
        self.cells: dict[Path, Cell] = {}
        self.forms: dict[Path, Number | Elements] = {}
        self.examples: dict[Path, Any] = {}
        self.sources: dict[Path, frozenset[object]] = {}
        self.narrow: dict[Path, type | None] = {}  # where more is known than a form says

    def surely_hold(self, leaves: dict[Path, Leaf]) -> None:
        """No earlier contents are left in their cells."""
        for path, leaf in leaves.items():
            self.sources[path] = leaf.sources
            if type(form := self.forms.get(path)) is Number:
                own: Any = Joiner(self.capture, 0).general(leaf.value)
                self.narrow[path] = _narrowest(form, own) if type(own) is Number else form.narrow

    def provide(self, form: Form, path: Path) -> None:
        if type(form) is Maybe:
            self.provide(Number(BOOL, False, np.True_), (*path, Maybe))
            self.provide(form.form, (*path, 0))
        elif type(form) is Offset or type(form) is Options:
            self.provide(Number(INT, False, np.int64(0)), path)
        elif isinstance(form, Packed):
            self.provide(form.inner, (*path, 0))
        elif type(form) is Parts:
            for i, part in enumerate(form.parts):
                self.provide(part, (*path, i))
        elif type(form) is Number or type(form) is Elements:
            shape = tuple(form.shape[axis] for axis in form.order) if type(form) is Elements else ()
            self.cells[path] = Cell(shape if self.room is None else (self.room, *shape), form.dtype)
            self.forms[path], self.examples[path] = form, form.example

    def access(self, path: Path, row: Affine | None) -> Access:
        shape = self.cells[path].shape[row is not None :]
        return Access.of(shape, row and row * int(np.prod(shape, dtype=int)))

    def put(self, leaves: dict[Path, Leaf], is_example: bool, row: Affine | None = None) -> None:
        for path, (value, sources) in leaves.items():
            self.sources[path] = self.sources.get(path, frozenset()) | sources
            if value is not None:
                form = self.forms[path]
                if is_example:
                    self.examples[path] = concrete(value)
                if type(value) is int and abs(value) > LARGEST:
                    value = float(value)
                value = in_order(value, form.order) if type(form) is Elements else value
                self.capture.tracer.store(self.cells[path], value, self.access(path, row))

    def get(self, form: Form, path: Path, row: Affine | None = None) -> Any:
        capture = self.capture
        if type(form) is Same:
            return form.value
        if type(form) is Maybe:
            flag = self._number((*path, Maybe), row)
            return Either(flag, form.absent, self.get(form.form, (*path, 0), row))
        if type(form) is Number:
            cast_doubt(number := self._number(path, row), self.narrow.get(path, form.narrow))
            return capture.tracer.as_python_number(number) if form.is_weak else number
        if type(form) is Options:
            index = self._number(path, row)
            capture.tracer.integers.bound(index._node, Bounds(0, len(form.options) - 1))
            return OneOf(index, form.options)
        if type(form) is Offset:
            start = Affine(0, [(self._number(path, row)._node, 1)])
            return ArrayRef(form.pool, Access(start, form.shape, form.strides))
        if type(form) is Elements:
            return may_be(
                capture, self._array(form, path, row), self.sources.get(path, frozenset())
            )
        if isinstance(form, Packed):
            built = form.unpack(capture, self.get(form.inner, (*path, 0), row))
        elif type(form) is Parts:
            parts = [self.get(part, (*path, i), row) for i, part in enumerate(form.parts)]
            built = containers.built(capture, form.kind, dict(zip(form.keys, parts, strict=True)))
        else:
            return form
        if not issubclass(type(built), (tuple, Stretch)):
            capture.note_copy(built, [capture.holders[x] for x in self.sources.get(path, ())])  # type: ignore[index]
        return built

    def _number(self, path: Path, row: Affine | None) -> Box:
        cell = self.cells[path]
        example = fitted(self.examples[path], (), cell.dtype)
        return self.capture.tracer.load(cell, self.access(path, row), example)  # type: ignore[no-any-return]

    def _array(self, form: Elements, path: Path, row: Affine | None) -> ArrayRef:
        tracer, cell, example = self.capture.tracer, self.cells[path], self.examples[path]
        if row is not None:
            access, rows, cell = self.access(path, row), cell, copy.copy(cell)
            cell.shape = access.shape
            tracer.store(cell, tracer.load(rows, access, np.transpose(example, form.order)))
        ref = on_cell(self.capture, cell, form.order, example, False)
        ref.memory.is_writable = row is None and all(
            getattr(source, "is_writable", True) for source in self.sources.get(path, ())
        )
        return ref
