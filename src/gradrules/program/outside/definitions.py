"""Watching the definitions of the functions that a trace has run.

A function that is defined again is a new object in a variable, which is a read like any other. But
a reloader, such as IPython's `%autoreload`, gives the old function new code. And a class may be
given a new member, which Python finds with no load that rewritten code could report.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import FunctionType

from gradrules.callstack import user_site
from gradrules.core.reachable import load
from gradrules.errors import name_of
from gradrules.program.outside import contents
from gradrules.program.outside.reader import Reader
from gradrules.program.outside.reads import Care, Place, Read, code_of

# Where each kind of member of a class keeps its function.
_INSIDE = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.cached_property: "func",
}


def watch_definitions(reader: Reader) -> None:
    """Add a read for the code of each function that has run, and for its place in a class."""
    for function in reader.functions_run:
        if "<" not in function.__code__.co_qualname:  # a reloader finds functions by their names
            _watch(reader, f"the code of {name_of(function)}", Place(code_of, function, "code"))
    for kind in _classes(reader):
        bases = list(filter(contents.is_namespace, kind.__mro__))
        for i, base in enumerate(bases):
            for name in _members_run(reader, base):
                for cls in bases[: i + 1]:  # any of these may be given one in its place
                    _watch(reader, f"{name_of(cls)}.{name}", Place(load, cls, name))


def _classes(reader: Reader) -> list[type]:
    """The classes that were read, or whose instances were."""
    values = [read.value for read in reader.known.values()]
    kinds = [x if issubclass(type(x), type) else type(x) for x in values]
    return list({id(kind): kind for kind in kinds}.values())


def _members_run(reader: Reader, cls: type) -> Iterator[str]:
    for name, member in list(vars(cls).items()):
        inside = _INSIDE.get(type(member))
        function = getattr(member, inside) if inside else member
        if type(function) is FunctionType and function in reader.functions_run:
            yield name


def _watch(reader: Reader, name: str, place: Place) -> None:
    if place.identity not in reader.reads:
        value, care = place.load(), Care.FOLLOWED if reader.follows else Care.WATCHED
        read = Read(name, user_site(), place, None, care, reader.follows, value, value)
        read.is_pinned = True  # equal code may have come with new defaults
        reader.reads[place.identity] = read
