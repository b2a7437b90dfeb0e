"""The forms that a value may take where paths join. A form says what varies, and what does not."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from gradrules.core.levels import concrete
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
    is_array,
    status_of,
)
from gradrules.overdubbing.capture.state import Capture, Either, Lost, OneOf, Stretch
from gradrules.program.doubts import BY_WIDTH, doubt_about
from gradrules.program.region import FLOAT, INT
from gradrules.tracked import TrackedScalar

_ATOMS = (int, float, complex, bool, str, bytes, np.generic, range)
_DEEPEST = 12
_MOST_OPTIONS = 256


@dataclass(frozen=True, eq=False)
class Same:
    """Of a value that every path has, and which so needs no cell."""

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
    narrow: type | None = field(default=None, compare=False)  # as that of a `Number`


@dataclass(frozen=True)
class Offset:
    """Of an array that is one of those in a pool. Only its place there varies."""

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
    """Of an `Either`."""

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
    """Finds one form for values from several paths, which parted at the time `start`.

    With `pools`, arrays that a variable moves among share a pool. `has_swaps` says that some could.
    """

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
        """A form that other values of its kind have too. `part` gives that of each part."""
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
            example = example_of(self.capture, ref)
            return Elements(ref.shape, ref.dtype, ref.order, example, ref.memory.narrow)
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
        if type(form) is Elements and type(other) is Elements and form == other:
            return replace(form, narrow=other.narrow) if other.narrow and not form.narrow else form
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
    wider = replace(wider, narrow=narrowest(wider, form, other))
    return form if wider == form else wider


def narrowest(wide: Number, *numbers: Number) -> type | None:
    """Of the other types that these numbers may have, when they are held as `wide`."""
    kinds = {kind for each in numbers for kind in (each.narrow, each.kind)} - {wide.kind}
    return next((kind for kind in BY_WIDTH if kind in kinds and wide.kind in BY_WIDTH), None)
