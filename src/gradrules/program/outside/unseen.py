"""What code that is not followed may read, of the values that it is handed."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from gradrules.core.levels import Box
from gradrules.core.ownership import has_users_code
from gradrules.core.reachable import MISSING, Reachable, instance_dict, load
from gradrules.core.rebinding import Usage
from gradrules.program.outside import contents
from gradrules.program.outside.reader import Reader, fixed_parts
from gradrules.program.outside.reads import Place, Read, attribute


class _Handed:
    """The outside values among some, and inside what the call itself has made of them."""

    def __init__(self, reader: Reader, values: Iterable[object], into_objects: bool) -> None:
        self.reads: list[Read] = []
        self.code: list[object] = []  # the user's functions and classes
        self.made: dict[int, object] = {}
        waiting: list[Any] = list(values)
        visited: set[int] = set()
        while waiting:
            kind = type(value := waiting.pop())
            if contents.is_atom(value) or id(value) in visited or issubclass(kind, Box):
                continue
            visited.add(id(value))
            if (read := reader.known.get(id(value))) is not None:
                self.reads += [] if read.is_input and value is read.shown else [read]
            elif kind in (list, tuple, dict):
                self.made[id(value)] = value
                waiting += [*value, *value.values()] if kind is dict else value
            elif into_objects and kind is not ModuleType and not issubclass(kind, type):
                waiting += self._parts(reader, value)

    def _parts(self, reader: Reader, value: Any) -> list[object]:
        parts = [part for _, part in fixed_parts(value)]
        if type(value) is FunctionType and has_users_code(value):
            self.code.append(value)
            cells = [cell for cell in value.__closure__ or () if id(cell) in reader.born]
            return parts + [load(cell, "") for cell in cells]
        self.made[id(value)] = value
        if contents.is_record(value):
            self.code.append(type(value))
            parts += (instance_dict(value) or {}).values()
        return parts


def hand_over(reader: Reader, values: Iterable[object], deep: bool) -> None:
    """To compiled or library code. With `deep` it may look into objects, and call functions."""
    handed = _Handed(reader, values, deep)
    for read in handed.reads:
        reader.fix(read, deep)
    functions = [each for each in handed.code if type(each) is FunctionType]
    if functions or reader.functions_handed:
        _fix_named(reader, functions, handed)


def run_as_it_is(
    reader: Reader, function: object, arguments: Iterable[object], is_rule: bool = False
) -> None:
    """A function of the user's that has no source, or a rule that is inlined.

    Such a rule gave the same twice, so the variables that it assigns are only its workspace.
    """
    handed = _Handed(reader, (function, *arguments), into_objects=True)
    for read in handed.reads:
        reader.fix(read, deep=False)
    _fix_named(reader, handed.code, handed, is_rule)


def _fix_named(
    reader: Reader, code: Iterable[object], handed: _Handed, is_rule: bool = False
) -> None:
    """All that some code names, for want of reports from it."""
    roots = [*code, *reader.functions_handed, *[read.value for read in handed.reads]]
    reader.functions_handed.clear()
    if not roots:
        return
    found = Reachable(*roots, known=handed.made.values(), watching=True)
    workspace = Usage(found).assigned if is_rule else ()
    for _, holder, key, _ in found.references:
        if holder is not None and (id(holder), key) in workspace:
            continue
        is_method = isinstance(holder, type) and attribute(holder, key) is MISSING
        if holder is None or is_method or type(holder) is FunctionType:
            continue
        if isinstance(holder, type):  # an instance may come to have its own
            for each in [r for r in reader.before if isinstance(r.value, holder)]:
                reader.attribute(each, each.value, key, seen=False)
        reader.variable(key, place := Place(load, holder, key), seen=False)
        if (read := reader.reads.get(place.identity)) is not None:
            reader.fix(read, deep=False)  # the walk itself goes into objects
    for function in found.functions:
        for name, default in fixed_parts(function) if has_users_code(function) else ():
            if not contents.is_atom(default) and id(default) not in handed.made:
                reader.fix(reader.root(default, name), deep=False)
