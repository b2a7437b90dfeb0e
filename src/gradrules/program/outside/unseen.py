"""What code that is not followed may read, of the values that it is handed."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from gradrules.callstack import package_of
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
        self.named: list[Read] = []  # those that only the user's functions lead to
        self.code: list[object] = []  # the user's functions and classes
        self.made: dict[int, object] = {}
        self._visited: set[int] = set()
        self._in_closures: list[object] = []
        self._visit(reader, list(values), into_objects, self.reads)
        self._visit(reader, self._in_closures, into_objects, self.named)

    def _visit(
        self, reader: Reader, waiting: list[Any], into_objects: bool, found: list[Read]
    ) -> None:
        visited = self._visited
        while waiting:
            kind = type(value := waiting.pop())
            if contents.is_atom(value) or id(value) in visited or issubclass(kind, Box):
                continue
            visited.add(id(value))
            if (read := reader.known.get(id(value))) is not None:
                found += [] if read.is_input and value is read.shown else [read]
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
            self._in_closures += parts + [load(cell, "") for cell in cells]
            return []
        self.made[id(value)] = value
        if contents.is_record(value):
            self.code.append(type(value))
            if isinstance(value, threading.Thread):  # what it runs reports to no one
                self.code.append(type(value).run)
            parts += (instance_dict(value) or {}).values()
        return parts


def hand_over(reader: Reader, values: Iterable[object], deep: bool) -> None:
    """To compiled or library code. With `deep` it may look into objects, and call functions."""
    handed = _Handed(reader, values, deep)
    for read in handed.reads:
        reader.fix(read, deep)
    functions = [each for each in handed.code if type(each) is FunctionType]
    if functions or reader.functions_handed:
        _fix_named(reader, functions, handed, may_count=True)


def run_as_it_is(
    reader: Reader, function: object, arguments: Iterable[object], is_rule: bool = False
) -> None:
    """A function of the user's that has no source, or a rule that is inlined.

    Such a rule gave the same twice, so the variables that it assigns are only its workspace.
    """
    handed = _Handed(reader, (function, *arguments), into_objects=True)
    _fix_named(reader, handed.code, handed, may_count=is_rule, has_workspace=is_rule)


def _fix_named(
    reader: Reader,
    code: Iterable[object],
    handed: _Handed,
    may_count: bool,
    has_workspace: bool = False,
) -> None:
    """All that some code names, for want of reports from it."""
    given = [*handed.reads, *handed.named]
    roots = [*code, *reader.functions_handed, *[read.value for read in given]]
    reader.functions_handed.clear()
    if not roots:
        return
    known = len(reader.reads)
    for read in given:
        reader.fix(read, deep=False)
    found = Reachable(*roots, known=handed.made.values(), watching=True)
    workspace = Usage(found).assigned if has_workspace else ()
    for owner, holder, key, _ in found.references:
        if holder is not None and type(holder) is not FunctionType:
            # The generator behind a context manager gives no data.
            if (id(holder), key) not in workspace and package_of(type(owner)) != "contextlib":
                _fix_variable(reader, owner, holder, key)
    for function in found.functions:
        reader.note_run(function)
        for name, default in fixed_parts(function) if has_users_code(function) else ():
            if not contents.is_atom(default) and id(default) not in handed.made:
                reader.fix(reader.root(default, name), deep=False)
    for read in itertools.islice(reversed(reader.reads.values()), len(reader.reads) - known):
        read.may_count = may_count and read.is_unseen


def _fix_variable(reader: Reader, owner: object, holder: object, key: str) -> None:
    """The walk itself goes into the objects that it holds."""
    if isinstance(holder, type):
        if attribute(holder, key) is MISSING:
            return  # a method
        # Instances may shadow it. `isinstance` would ask the metaclass, and a protocol's raises.
        owners = [read for read in reader.before if holder in type(read.value).__mro__]
    else:
        owners = [read for read in [reader.known.get(id(owner))] if read and read in reader.before]
    places = [Place(attribute, read.value, key) for read in owners]
    for read in owners:
        reader.attribute(read, read.value, key, seen=False)
    if not owners or isinstance(holder, type):
        places.append(Place(load, holder, key))
        reader.variable(key, places[-1], seen=False)
    for place in places:
        if (found := reader.reads.get(place.identity)) is not None:
            reader.fix(found, deep=False)
