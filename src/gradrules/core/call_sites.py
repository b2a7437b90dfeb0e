"""The call that a frame is making, as its author wrote it, so that a message can show code.

Only messages depend on this. Nothing of the user's is run: names are looked up, no more.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType

from gradrules.callstack import package_of
from gradrules.core.source_text import source_lines

UNKNOWN = object()  # the value of an expression that would have to be run
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class CallSite:
    """An instruction of a frame. It may be a call, or a part of one's arguments."""

    def __init__(self, frame: FrameType, offset: int) -> None:
        self.frame = frame
        linecache.lazycache(frame.f_code.co_filename, frame.f_globals)
        self._around, self.call, self.is_discarded = _read(frame.f_code, offset)

    @property
    def has_source(self) -> bool:
        return bool(self._around)

    @property
    def callee(self) -> object:
        return UNKNOWN if self.call is None else self.value(self.call.func)

    @property
    def function(self) -> ast.FunctionDef | ast.Lambda | None:
        """The def or lambda that it stands in, if there is source."""
        return next((node for node in self._around if isinstance(node, _FUNCTIONS)), None)

    def calls_around(self) -> Iterator[ast.Call]:
        """Those that it is a part of, from the innermost."""
        nodes = itertools.takewhile(lambda node: not isinstance(node, _FUNCTIONS), self._around)
        return (node for node in nodes if isinstance(node, ast.Call))

    @functools.cached_property
    def _names(self) -> dict[str, object]:
        return {**self.frame.f_builtins, **self.frame.f_globals, **self.frame.f_locals}

    def value(self, node: ast.expr) -> object:
        """What a dotted name stands for."""
        if isinstance(node, ast.Name):
            return self._names.get(node.id, UNKNOWN)
        if not isinstance(node, ast.Attribute) or (owner := self.value(node.value)) is UNKNOWN:
            return UNKNOWN
        if package_of(type(owner)) == "_cffi_backend":  # its modules keep no dictionary
            return getattr(owner, node.attr, UNKNOWN)
        found = inspect.getattr_static(owner, node.attr, UNKNOWN)
        is_computed = inspect.isdatadescriptor(found) or type(found) is functools.cached_property
        return UNKNOWN if is_computed else found

    def variable(self, value: object) -> str | None:
        return next((n for n, v in self._names.items() if v is value and n.isidentifier()), None)

    def spelling(self, function: object) -> str | None:
        """A way to write a function here: its variable, or an attribute such as `lib.solve`."""
        attribute = str(getattr(function, "__name__", "")).rpartition(" ")[2]  # f2py's has words
        dotted = (
            f"{name}.{attribute}"
            for name, value in self._names.items()
            if name.isidentifier() and inspect.getattr_static(value, attribute, None) is function
        )
        return self.variable(function) or next(dotted, None)


@functools.lru_cache(maxsize=256)
def _read(code: CodeType, offset: int) -> tuple[list[ast.AST], ast.Call | None, bool]:
    """The syntax around an instruction from the inside, its call, and if its result is unused."""
    instructions = list(dis.get_instructions(code))
    index = max(i for i, instruction in enumerate(instructions) if instruction.offset <= offset)
    index += instructions[index].opname == "PRECALL"  # Python 3.11 makes some calls from there
    at, rest = instructions[index], instructions[index + 1 : index + 2]
    is_discarded = any(instruction.opname == "POP_TOP" for instruction in rest)
    around = _nodes_around(code, at.positions)
    if not at.opname.startswith("CALL"):
        return around, None, False
    if around and isinstance(call := around[0], ast.Call):
        return around, call, is_discarded
    return around, None if around else _from_bytecode(instructions[:index], at), is_discarded


def _nodes_around(code: CodeType, where: dis.Positions | None) -> list[ast.AST]:
    if where is None or None in where:
        return []
    start = (where.lineno or 0, where.col_offset or 0)
    end = (where.end_lineno or 0, where.end_col_offset or 0)
    found: list[ast.AST] = []
    for node in ast.walk(_parsed("".join(source_lines(code)))):  # the outer ones come first
        if isinstance(node, ast.expr | ast.FunctionDef):
            last = (node.end_lineno or 0, node.end_col_offset or 0)
            if (node.lineno, node.col_offset) <= start and end <= last:
                found.insert(0, node)
    return found


@functools.lru_cache(maxsize=4)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed, or is not Python
        return ast.Module([], [])


def _from_bytecode(before: list[dis.Instruction], call: dis.Instruction) -> ast.Call | None:
    """With no source, a callee that is a dotted name shows in what starts where the call does."""

    def start(instruction: dis.Instruction) -> object:
        where = instruction.positions
        return where and (where.lineno, where.col_offset)

    parts = [i for i in before if start(i) == start(call) and i.positions != call.positions]
    parts = [i for i in parts if i.opname not in ("PUSH_NULL", "EXTENDED_ARG", "RESUME")]
    if not parts or not parts[0].opname.startswith(_LOADS) or type(parts[0].argval) is not str:
        return None
    callee: ast.expr = ast.Name(parts[0].argval)
    for part in parts[1:]:
        if part.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return None
        callee = ast.Attribute(callee, part.argval)
    return ast.Call(callee, [], [])
