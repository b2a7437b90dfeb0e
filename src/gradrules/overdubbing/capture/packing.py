"""What a loop carries in another form: lists that it has filled, and vectors that shrink."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrules.overdubbing.capture import containers, rows, stretches
from gradrules.overdubbing.capture.containers import Items
from gradrules.overdubbing.capture.forms import (
    Elements,
    Form,
    Joiner,
    Number,
    Packed,
    Parts,
    Same,
    is_number,
    packings,
    wider_number,
)
from gradrules.overdubbing.capture.memory import entered, is_array, loaded, new_array
from gradrules.overdubbing.capture.rows import Rows
from gradrules.overdubbing.capture.state import Capture, Stretch
from gradrules.program.region import INT
from gradrules.program.regions.tracer import NeedsConstant, ones


def _vector(length: int, dtype: np.dtype[Any]) -> Elements:
    return Elements((length,), dtype, (0,), ones((length,), dtype))


@dataclass(frozen=True)
class FilledList(Packed):
    """Of numbers, as one array."""

    length: int
    item: Number

    @property
    def inner(self) -> Form:
        return _vector(self.length, self.item.dtype)

    def pack(self, capture: Capture, value: Any) -> object:
        contents = containers.contents_of(capture, value)
        if type(contents) is not Rows:
            contents = rows.as_rows(capture, contents, self.item, self.length)
        return new_array(capture, rows.stacked(capture, contents))

    def unpack(self, capture: Capture, packed: Any) -> object:
        table = rows.Table(capture, self.item, self.length)
        capture.tracer.store(table.storage.cells[()], loaded(capture, packed))
        new = containers.new_list(capture, ())
        capture.values[capture.spot(new, "items")] = Rows(
            table, self.length, self.length, self.length
        )
        return new


@packings.append
def _as_filled_list(joiner: Joiner, form: Form | None, value: object) -> Form | None:
    if type(value) is not list:
        return None
    contents = containers.contents_of(joiner.capture, value)
    if type(contents) is Rows and type(contents.length) is int and contents.start is None:
        length, items = contents.length, [contents.table.form]
    elif type(contents) is Items and type(form) is FilledList:
        length, items = len(contents), list(map(Same, contents))
    else:
        return None
    if type(form) is FilledList and form.length == length:
        items.insert(0, form.item)
    elif type(form) is Parts and form.kind is list and len(form.parts) == length:
        items += form.parts
    elif form is not None:
        return None
    item = _one_number(joiner, items) if length else None
    if item is None:
        return None
    return form if FilledList(length, item) == form else FilledList(length, item)


def _one_number(joiner: Joiner, forms: list[Form]) -> Number | None:
    common: Any = None
    for form in forms:
        if type(form) is Same and is_number(form.value):
            form = joiner.general(form.value)
        if type(form) is not Number:
            return None
        if type(common := wider_number(common or form, form, None, None)) is not Number:
            return None
    return common  # type: ignore[no-any-return]


@dataclass(frozen=True)
class ShrinkingVector(Packed):
    """As its length, and an array with room for the longest."""

    room: int
    dtype: np.dtype[Any]

    @property
    def inner(self) -> Form:
        length = Number(INT, True, self.room)
        return Parts(tuple, (0, 1), (length, _vector(self.room, self.dtype)))

    def pack(self, capture: Capture, value: Any) -> object:
        return stretches.packed(capture, value, self.room)

    def unpack(self, capture: Capture, packed: Any) -> object:
        return stretches.unpacked(capture, *packed)


@packings.append
def _as_shrinking_vector(joiner: Joiner, form: Form | None, value: Any) -> Form | None:
    capture = joiner.capture
    if type(value) is Stretch:
        try:
            room = stretches.room_to_carry(capture, value)
        except NeedsConstant:
            return None
    elif is_array(value) and len((value := entered(capture, value)).shape) == 1:
        (room,) = value.shape
        if value.memory.narrow is not None:
            return None
    else:
        return None
    if type(form) is ShrinkingVector and form.dtype == value.dtype:
        return form if room <= form.room else None
    if type(form) is Elements and form.narrow is not None:  # this form would lose the doubt
        return None
    if type(form) is Elements and len(form.shape) == 1 and form.dtype == value.dtype:
        room = max(room, *form.shape)
    elif form is not None:
        return None
    capture.has_met_lengths = True
    return ShrinkingVector(room, value.dtype) if capture.carries_lengths and room else None
