"""Outside objects that an operator takes apart, or that are returned: all their parts are read."""

from __future__ import annotations

from typing import Any

from gradrules.core.containers import LEAF, Structure, flatten_data, open_level
from gradrules.core.forms import DICTS, SEQUENCES, SparseForm
from gradrules.errors import ArgumentError
from gradrules.program.outside.reader import Reader
from gradrules.program.outside.reads import Place, attribute, outline, part


def read_through(reader: Reader, value: object) -> object:
    """A copy of a value with objects in it, whose parts are what the function would read."""
    try:
        structure = flatten_data(value)[1]
    except ArgumentError:  # it contains itself, which the caller will say if it matters
        return value
    return _read(reader, value, structure) if structure.has_objects() else value


def _read(reader: Reader, value: Any, structure: Structure) -> object:
    is_whole = structure.kind is None or isinstance(structure.form, SparseForm)
    if is_whole or (opened := open_level(value)) is None:
        return value
    level, parts = opened
    shown = parts
    if (holder := reader.known.get(id(value))) is not None and holder in reader.before:
        if level.form in (SEQUENCES, DICTS):
            reader.form(holder)
            shown = [reader.item(holder, value, key) for key in level.keys or range(len(parts))]
        else:
            if (place := Place(outline, value, None)).identity not in reader.reads:
                reader.add(holder.name, place, place.load(), holder, None)
            names, labels = level.keys or [None] * len(parts), structure.labels()
            shown = [
                reader.attribute(holder, value, name)
                if name is not None and attribute(value, name) is parts[i]
                else reader.read(holder.name + labels[i], Place(part, value, i), holder)
                for i, name in enumerate(names)
            ]
    elif holder is not None:
        reader.fix(holder, deep=True)
    new = [_read(reader, *pair) for pair in zip(shown, structure.children, strict=True)]
    if all(a is b for a, b in zip(new, parts, strict=True)):
        return value
    return level._replace(children=(LEAF,) * len(new)).build(new)
