"""The names that a function's code mentions, read from its instructions."""

import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_DOTTED = {"STORE_ATTR", *_ATTRIBUTE_LOADS}
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
# With these, code can read an attribute that it does not mention.
_REFLECTION = {"getattr", "vars", "attrgetter", "methodcaller", "astuple", "asdict", "__dict__"}


class Mentions(NamedTuple):
    """Of some code and the code nested in it. An attribute is written with its dot, as `.x`."""

    loaded: frozenset[str]
    used: frozenset[str]  # loaded for more than an `append`, as a log is not
    assigned: frozenset[str]
    updated: frozenset[str]  # loaded and then assigned, as a counter or a cache is
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    assigns_globals: bool
    reflects: bool


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    loaded: set[str] = set()
    used, assigned, updated, global_names, imports = (set[str]() for _ in range(5))
    assigns_globals = False
    for part in nested_code(code):
        instructions = [i for i in dis.get_instructions(part) if i.opname != "EXTENDED_ARG"]
        for this, following in itertools.pairwise(instructions):
            kind = this.opname
            name = f".{this.argval}" if kind in _DOTTED else this.argval
            if kind in _ATTRIBUTE_LOADS or kind in _GLOBAL_LOADS or kind in _CELL_LOADS:
                loaded.add(name)
                if (following.opname in _ATTRIBUTE_LOADS, following.argval) != (True, "append"):
                    used.add(name)
                if kind in _GLOBAL_LOADS:
                    global_names.add(name)
            elif kind in _STORES:
                if name in loaded and name not in assigned:
                    updated.add(name)
                assigned.add(name)
                assigns_globals |= kind == "STORE_GLOBAL"
            elif kind == "IMPORT_NAME":
                imports.add(name)
    reflects = any(
        not _REFLECTION.isdisjoint(part.co_names) or _matches_classes(part)
        for part in nested_code(code)
    )
    return Mentions(
        frozenset(loaded),
        frozenset(used),
        frozenset(assigned),
        frozenset(updated),
        tuple(sorted(global_names)),
        tuple(sorted(imports)),
        assigns_globals,
        reflects,
    )


def _matches_classes(code: CodeType) -> bool:
    return any(instruction.opname == "MATCH_CLASS" for instruction in dis.get_instructions(code))


def nested_code(code: CodeType) -> list[CodeType]:
    """The code, and that of the functions, classes and comprehensions in it."""
    inner = [constant for constant in code.co_consts if type(constant) is CodeType]
    return [code, *[part for constant in inner for part in nested_code(constant)]]
